"""Sparse autoencoders from and to the folders of SAELens and sparsify."""

import dataclasses
from typing import Literal, Protocol, runtime_checkable

import jax
import numpy as np

from sennit.core.maps import ties
from sennit.core.param import Param
from sennit.core.surgery import replace
from sennit.data.hookpoints import Hookpoint
from sennit.files.writing import PathLike
from sennit.layers.conv import dense_value
from sennit.layers.dense import Dense
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.exchange.folders import read_folder, write_folder
from sennit.unsup.sae.exchange.places import require_layer
from sennit.unsup.sae.exchange.weights import Weights
from sennit.unsup.sae.sparsifiers import Gated, JumpReLU, Penalized, ReLU, Sparsifier, TopK


@runtime_checkable
class Preprocessed(Protocol):
    """A model behind preprocessing that it can fold into the model's weights, as a `Pipeline` is."""

    def folded_weights(self) -> Weights: ...


def load_sae(folder: PathLike) -> SparseAutoEncoder:
    """Load a sparse autoencoder or a transcoder that SAELens or sparsify saved. Neither need be installed.

    The model is in float32, and gives that library's codes and outputs. Its atoms keep their lengths in training.
    It has the `hookpoint` and the penalty that the folder gives. A ReLU, JumpReLU or gated model whose folder gives no
    penalty has no `loss` until `"sparsifier.lam"` is replaced.

    Args:
        folder: It holds `cfg.json`, and `sae_weights.safetensors` or `sae.safetensors`.

    Returns:
        The model, in test mode.

    Raises:
        FormatError: If a file is damaged, a tensor does not fit, or a setting is unknown or cannot be honoured.
    """
    return model_of(read_folder(folder))


def save_sae(
    folder: PathLike,
    model: SparseAutoEncoder | Preprocessed,
    format: Literal["saelens", "sparsify"] = "saelens",
    *,
    hookpoint: Hookpoint | None = None,
) -> None:
    """Save a sparse autoencoder or a transcoder for SAELens or sparsify, which then give its outputs in test mode.

    Args:
        folder: A new or empty folder. It is written whole or not at all.
        model: One with a `Dense` on each side and a built-in sparsifier. A `Pipeline` has its preprocessing folded into
            the weights, so that they take raw rows.
        format: `"saelens"`, or for `TopK` also `"sparsify"`.
        hookpoint: Where the library is to hook it. What this leaves as None is taken from the model's own.

    Raises:
        ValueError: If the format cannot express the model.
        FileExistsError: If the folder holds anything.

    Example:
        >>> import tempfile
        >>> model = sn.unsup.sparse_autoencoder(6, 24, sn.unsup.TopK(3))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sn.unsup.save_sae(f"{folder}/sae", model, "sparsify")
        ...     loaded = sn.unsup.load_sae(f"{folder}/sae")
        >>> bool(jnp.allclose(loaded(jnp.eye(6)), model(jnp.eye(6))))
        True
    """
    weights = model.folded_weights() if isinstance(model, Preprocessed) else weights_of(model)
    if hookpoint is not None:
        weights = dataclasses.replace(weights, hookpoint=_merged(weights.hookpoint or Hookpoint(), hookpoint))
    write_folder(folder, weights, format)


def _merged(own: Hookpoint, given: Hookpoint) -> Hookpoint:
    facts = own.as_json()
    if given.layer is not None:
        require_layer(given.layer)
        if given.layer != own.layer:
            facts["module"] = None
    facts |= {name: value for name, value in given.as_json().items() if value is not None}
    facts["centered"] |= own.centered
    return Hookpoint(**facts)


def model_of(weights: Weights) -> SparseAutoEncoder:
    """The model that computes what `weights` describe."""
    atoms = _param(weights.atoms)
    filters = atoms if weights.is_tied else _param(weights.encoder.T)
    rule = weights.sparsifier
    if isinstance(rule, JumpReLU):
        rule = replace(rule, "atom_length", float(np.median(np.linalg.norm(weights.atoms, axis=1))) or 1.0)
    model = SparseAutoEncoder(
        Dense.from_weights(filters.T, _param(weights.bias)),
        Dense.from_weights(atoms, _param(weights.offset)),
        sparsifier=rule,
        normalize=False,  # Rescaling the atoms alone would change the output.
        center=weights.center,
        skip=None if weights.skip is None else Dense.from_weights(_param(weights.skip), bias=False),
        transcoder=weights.is_transcoder,
        hookpoint=weights.hookpoint,
    )
    return replace(replace(model, "row_scaling", weights.row_scaling), "peer", weights.peer)


def _param(array: np.ndarray) -> Param:
    return Param(np.asarray(array, np.float32))


def weights_of(model: object) -> Weights:
    """What a model computes in test mode, if it is of a kind that `Weights` can describe."""
    if not isinstance(model, SparseAutoEncoder):
        raise ValueError(
            f"Only a SparseAutoEncoder can be saved for SAELens or sparsify, not a {type(model).__name__}."
        )
    for method in ("encode", "decode", "__call__"):
        if getattr(type(model), method) is not getattr(SparseAutoEncoder, method):
            raise _no_such_part(f"{type(model).__name__}.{method}")
    encoder, bias = _affine("encoder", model.encoder, may_rectify=True)
    atoms, offset = _affine("decoder", model.decoder)
    skip = None
    if model.skip is not None:
        skip, skip_bias = _affine("skip", model.skip)
        if skip_bias.any():
            raise _no_such_part("bias in a skip")
    is_shared = any({"encoder.weight", "decoder.weight"} <= set(paths) for paths in ties(model))
    weights = Weights(
        sparsifier=_rule_of(model),
        encoder=encoder,
        bias=bias,
        atoms=atoms,
        offset=offset,
        center=model.center,
        is_transcoder=model.transcoder or len(encoder) != len(offset),
        is_tied=is_shared and np.array_equal(encoder.T, atoms),
        skip=skip,
        hookpoint=model.hookpoint,
        row_scaling=model.row_scaling,
        peer=model.peer,
    )
    # The peers know only the squared error, and the penalty that each sparsifier has by default.
    is_usual = model.criterion is None and getattr(model.sparsifier, "regularizer", None) is None and model.beta
    return _without_control(weights).with_lam(model.lam / model.beta if is_usual and model.lam else None)


def _without_control(weights: Weights) -> Weights:
    """The same function, with the cutoff that holds L0 at k moved into the parameters."""
    rule = weights.sparsifier
    if not isinstance(rule, JumpReLU | Gated) or rule.control is None:
        return weights
    cutoff, fixed = float(rule.control.cutoff.value), replace(replace(rule, "control", None), "k", None)
    if isinstance(rule, JumpReLU):
        fixed = replace(fixed, "threshold", Param(cutoff * _array(rule.threshold)))
        return dataclasses.replace(weights, sparsifier=fixed)
    fixed = replace(fixed, "shift", Param(_array(rule.shift) + cutoff * np.exp(_array(rule.log_gain))))
    return dataclasses.replace(weights, sparsifier=fixed, bias=weights.bias - cutoff)


def _affine(role: str, layer: object, *, may_rectify: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A `Dense` layer's matrix and bias."""
    if type(layer) is not Dense:
        raise _no_such_part(f"{type(layer).__name__} as the {role}, but only a Dense")
    if layer.activation is not None and not (may_rectify and layer.activation is jax.nn.relu):
        raise _no_such_part(f"activation {getattr(layer.activation, '__name__', 'of this kind')} in the {role}")
    if layer.weight.ndim != 2 or layer.weight.dtype.kind == "c":
        raise _no_such_part(f"{layer.weight.dtype} weight of shape {layer.weight.shape} in the {role}")
    matrix = _array(dense_value(layer.weight))
    return matrix, np.zeros(matrix.shape[1], np.float32) if layer.bias is None else _array(layer.bias)


def _rule_of(model: SparseAutoEncoder) -> Sparsifier:
    """The sparsifier, together with a ReLU that comes before it. That changes nothing for the other built-in ones."""
    rule, is_rectified = model.sparsifier, model.encoder.activation is not None
    if type(rule) is Penalized:
        if not is_rectified:
            raise _no_such_part("linear encoder without a sparsifier")
        return ReLU(model.lam)
    return TopK(rule.k) if type(rule) is TopK and is_rectified else rule


def _array(value: object) -> np.ndarray:
    return np.asarray(value).astype(np.float32, copy=False)


def _no_such_part(part: str) -> ValueError:
    return ValueError(f"SAELens and sparsify have no {part}. Keep this model with sn.save.")
