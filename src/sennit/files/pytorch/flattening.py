"""The layers that read a flattened image. PyTorch flattens channel by channel, and Sennit pixel by pixel.

The weights of such a layer have the same shape in both libraries, so a mistake here would pass unnoticed.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.constants import Constant
from sennit.core.names import name_of
from sennit.core.traversal import Flat
from sennit.files.pytorch.axes import Reordering
from sennit.files.pytorch.parts import Part, parameter_at
from sennit.layers.activations import soft_shrink, tanh_shrink
from sennit.layers.branches import SkipConnection
from sennit.layers.chain import Chain, MoveTo, Remat
from sennit.layers.conv import Conv, ConvTranspose
from sennit.layers.dense import Dense
from sennit.layers.dropout import Dropout
from sennit.layers.normalisation import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from sennit.layers.pooling import AdaptiveMaxPool, AdaptiveMeanPool, GlobalMaxPool, GlobalMeanPool, MaxPool, MeanPool
from sennit.layers.reshaping import Upsample, flatten
from sennit.layers.scale import Scale

_READS_FEATURES = Dense | BatchNorm | LayerNorm | RMSNorm | Scale
_KEEPS_CHANNELS = (
    MaxPool | MeanPool | AdaptiveMaxPool | AdaptiveMeanPool | Upsample | GroupNorm | InstanceNorm | Dropout | MoveTo
)


class _Image(NamedTuple):
    """What is known of the latest convolution's output, on its way through the model. 0 channels: unknown."""

    channels: int
    is_flat: bool = False
    is_certain: bool = True


def feature_orders(flat: Flat, given: Mapping[str, int]) -> dict[str, Reordering]:
    """By path, the arrays whose first axis runs over a flattened image. `given` is the `channels=` of `from_torch`."""
    root = Part(flat.layout.root)
    readers = _Readers(flat)
    readers.follow(root, None)
    if doubtful := {name: guess for name, guess in readers.doubtful.items() if name not in given}:
        guesses = ", ".join(f"{name!r}: {guess or 3}" for name, guess in doubtful.items())
        raise ValueError(
            f"{' and '.join(map(repr, doubtful))} may read a flattened image, whose features PyTorch orders by channel "
            f"first and Sennit by channel last. Give the image's channels, as in `channels={{{guesses}}}`, or 1 if "
            "the image is grey or the input is no image."
        )

    layers = {part.name: part for part in root.descend() if part.is_a(_READS_FEATURES)}
    orders = {}
    for name, channels in {**readers.certain, **given}.items():
        if name not in layers:
            raise ValueError(f"channels= names {name!r}, but the layers that read features are {list(layers)}.")
        for array in _arrays_over_features(layers[name]):
            features = parameter_at(flat, array.path).shape[0]
            if channels < 1 or features % channels:
                raise ValueError(f"The {features} features of {name!r} are no image with {channels} channels.")
            orders[array.path] = _by_channels(channels)
    return orders


class _Readers:
    """The channels of the image that each layer reads, or may read, by the layer's name."""

    def __init__(self, flat: Flat) -> None:
        self._flat = flat
        self._is_at_input = True
        self.certain: dict[str, int] = {}
        self.doubtful: dict[str, int] = {}

    def follow(self, part: Part, image: _Image | None) -> _Image | None:
        """What is known of the output of `part`, given what is known of its input."""
        children = part.children()
        if part.is_array or part.is_a(Dense | Conv | ConvTranspose | GlobalMaxPool | GlobalMeanPool):
            self._is_at_input = False
        if self._is_at_input and part.constant is flatten:
            return _Image(0, is_flat=True, is_certain=False)
        if part.is_a(Conv | ConvTranspose):
            convolved = _Image(parameter_at(self._flat, children["weight"].path).shape[-1])
            return self.follow(children["activation"], convolved)
        if part.is_a(GlobalMaxPool | GlobalMeanPool):
            return None
        if part.is_a(_KEEPS_CHANNELS):
            return image
        if part.is_a(_READS_FEATURES):
            self._note(part, image)
            return None if part.is_a(Dense) else image
        if isinstance(part.node, Constant):
            return _after_function(part.constant, image) if callable(part.constant) else image
        if _runs_in_order(part):
            for layer in _layers_of(part):
                image = self.follow(layer, image)
            return image
        # Code that cannot be followed, such as a user's. Its fields are most likely in the order of their use.
        for child in children.values():
            image = self.follow(child, _in_doubt(image))
        return _in_doubt(image)

    def _note(self, layer: Part, image: _Image | None) -> None:
        arrays = _arrays_over_features(layer)
        if image is None or not arrays:
            return
        features = parameter_at(self._flat, arrays[0].path).shape[0]
        if features == image.channels:
            return
        fits = image.channels > 0 and features % image.channels == 0
        if image.is_flat and image.is_certain and fits:
            self.certain[layer.name] = image.channels
        elif image.is_flat or (fits and image.channels > 1 and not image.is_certain):
            self.doubtful[layer.name] = image.channels


def _runs_in_order(part: Part) -> bool:
    if part.is_a(SkipConnection):
        return part.children()["connection"].constant is jnp.add
    return part.is_a(Chain | Remat)


def _layers_of(container: Part) -> list[Part]:
    children = container.children()
    if not container.is_a(Chain):
        return [children["layer"]]
    if "names" in children:
        return [child for key, child in children.items() if key != "names"]
    return list(children["layers"].children().values())


def _after_function(function: object, image: _Image | None) -> _Image | None:
    if image is not None and function is flatten:
        return image._replace(is_flat=True)
    if isinstance(function, functools.partial):
        function = function.func
    is_from_jax_nn = (name_of(function) or "").startswith("jax.nn.") and function is not jax.nn.glu
    keeps_shape = is_from_jax_nn or function in (jnp.tanh, jnp.abs, tanh_shrink, soft_shrink)
    return image if keeps_shape else _in_doubt(image)


def _in_doubt(image: _Image | None) -> _Image | None:
    return None if image is None else image._replace(is_certain=False)


def _arrays_over_features(layer: Part) -> list[Part]:
    children = layer.children()
    if layer.is_a(Dense):
        return [children["weight"]]
    return [child for child in children.values() if child.is_array]


def _by_channels(channels: int) -> Reordering:
    def regrouped(array: np.ndarray, groups: tuple[int, int]) -> np.ndarray:
        return array.reshape(*groups, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)

    return Reordering(lambda array: regrouped(array, (-1, channels)), lambda array: regrouped(array, (channels, -1)))
