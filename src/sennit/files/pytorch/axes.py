"""The weights whose axes PyTorch orders differently."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sennit.core.constants import Constant
from sennit.core.layout import Branch, Layout, is_module
from sennit.core.paths import join
from sennit.core.traversal import Flat
from sennit.files.pytorch.parts import parameter_at
from sennit.layers.bilinear import Bilinear
from sennit.layers.cells import GRUCell, LSTMCell, RNNCell
from sennit.layers.conv import Conv, ConvTranspose, swap_channels
from sennit.layers.dense import Dense


class Reordering(NamedTuple):
    """The same numbers in PyTorch's order, and back in Sennit's."""

    to_torch: Callable[[np.ndarray], np.ndarray]
    from_torch: Callable[[np.ndarray], np.ndarray]


def _matrix_transpose(weight: np.ndarray) -> np.ndarray:
    return weight.swapaxes(-1, -2)


_MATRIX = Reordering(_matrix_transpose, _matrix_transpose)
# (n_x, n_y, out) and (out, n_x, n_y).
_BILINEAR = Reordering(lambda weight: np.moveaxis(weight, -1, 0), lambda weight: np.moveaxis(weight, 0, -1))
# (*size, in / groups, out) and (out, in / groups, *size).
_KERNEL = Reordering(
    lambda kernel: np.moveaxis(kernel, (-1, -2), (0, 1)), lambda kernel: np.moveaxis(kernel, (0, 1), (-1, -2))
)


def _transposed_kernel(groups: int) -> Reordering:
    """PyTorch stores the kernel of the convolution that the layer is the adjoint of."""
    return Reordering(
        lambda kernel: _KERNEL.to_torch(swap_channels(kernel, groups)),
        lambda kernel: swap_channels(_KERNEL.from_torch(kernel), groups),
    )


def reorderings(layout: Layout) -> dict[str, Reordering]:
    """By path, every such weight of a model's built-in layers."""
    found: dict[str, Reordering] = {}
    for path, node in layout.nodes.items():
        if isinstance(node, Branch) and is_module(node):
            found |= {join(path, f".{field}"): reordering for field, reordering in _of_layer(node).items()}
    return found


def _of_layer(node: Branch) -> dict[str, Reordering]:
    cls = node.kind.detail
    if issubclass(cls, Dense):
        return {"weight": _MATRIX}
    if issubclass(cls, RNNCell | LSTMCell | GRUCell):
        return {"input_weight": _MATRIX, "hidden_weight": _MATRIX}
    if issubclass(cls, Bilinear):
        return {"weight": _BILINEAR}
    if issubclass(cls, Conv):
        return {"weight": _KERNEL}
    if issubclass(cls, ConvTranspose):
        groups = node.children[node.kind.keys.index("groups")]
        assert isinstance(groups, Constant)
        return {"weight": _transposed_kernel(groups.value)}
    return {}


def ambiguous_weights(template: Flat) -> list[str]:
    """The paths of the weights that have one shape in both orders, so that a mix-up would pass unnoticed."""
    paths = []
    for path, reordering in reorderings(template.layout).items():
        shape = parameter_at(template, path).shape
        has_an_order = sum(length > 1 for length in shape) > 1
        if has_an_order and reordering.to_torch(np.empty(shape, bool)).shape == shape:
            paths.append(path)
    return paths
