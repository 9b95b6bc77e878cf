"""Sparse autoencoders from and to the folders of SAELens and sparsify."""

from typing import Any, Literal

import jax
import numpy as np

from sennit.core.maps import ties
from sennit.core.param import Param, State
from sennit.core.surgery import replace
from sennit.files.sae.folders import read_folder, write_folder
from sennit.files.sae.weights import Weights
from sennit.files.writing import PathLike
from sennit.layers.conv import dense_value
from sennit.layers.dense import Dense
from sennit.unsup.fit.folding import folded
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.sparsifiers import BatchTopK, Gated, JumpReLU, ReLU, Sparsifier, TopK

# A BatchTopK that has had this many steps moves its threshold at its slowest rate.
_MANY_UPDATES = 10_000.0


def load_sae(folder: PathLike) -> SparseAutoEncoder:
    """Load a sparse autoencoder or a transcoder that SAELens or sparsify saved. Neither need be installed.

    The model is in float32, and gives that library's codes and outputs. Its atoms keep their lengths in training, and
    a sparsifier that has a `lam` has it at 0.

    Args:
        folder: It holds `cfg.json`, and `sae_weights.safetensors` or `sae.safetensors`.

    Returns:
        The model, in test mode.

    Raises:
        FormatError: If a file is damaged, a tensor does not fit, or a setting is unknown or cannot be honoured.
    """
    return model_of(read_folder(folder))


def save_sae(
    folder: PathLike, model: SparseAutoEncoder | Pipeline, format: Literal["saelens", "sparsify"] = "saelens"
) -> None:
    """Save a sparse autoencoder or a transcoder for SAELens or sparsify, which then give its outputs in test mode.

    Args:
        folder: A new or empty folder. It is written whole or not at all.
        model: One with a `Dense` on each side and a built-in sparsifier. A `Pipeline` has its preprocessing folded into
            the weights, so that they take raw rows.
        format: `"saelens"`, or for `TopK` also `"sparsify"`.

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
    if isinstance(model, Pipeline):
        weights = folded(weights_of(model.model), model)
    else:
        weights = weights_of(model)
    write_folder(folder, weights, format)


def model_of(weights: Weights) -> SparseAutoEncoder:
    """The model that computes what `weights` describe."""
    atoms = _param(weights.atoms)
    filters = atoms if weights.is_tied else _param(weights.encoder.T)
    sparsifier = _sparsifier_of(weights)
    return SparseAutoEncoder(
        Dense.from_weights(filters.T, _param(weights.bias)),
        Dense.from_weights(atoms, _param(weights.offset)),
        sparsifier=sparsifier,
        k=weights.k if sparsifier is None else None,
        normalize=False,  # Rescaling the atoms alone would change the output.
        revive_after=0,
        center=weights.center,
        skip=None if weights.skip is None else Dense.from_weights(_param(weights.skip), bias=False),
        transcoder=weights.is_transcoder,
    )


def _sparsifier_of(weights: Weights) -> Sparsifier | None:
    if weights.rule == "ReLU":
        return ReLU(0.0)
    if weights.rule == "JumpReLU":
        return replace(JumpReLU(0.0), "threshold", _param(weights.threshold))
    if weights.rule == "Gated":
        return replace(replace(Gated(0.0), "log_gain", _param(weights.log_gain)), "shift", _param(weights.shift))
    assert weights.k is not None
    if weights.rule == "TopK":
        return TopK(weights.k)
    if weights.rule == "BatchTopK":
        assert weights.threshold is not None
        updates = State(_MANY_UPDATES if weights.threshold > 0 else 0.0, full_precision=True)
        threshold = State(weights.threshold, full_precision=True)
        return replace(replace(BatchTopK(weights.k), "threshold", threshold), "updates", updates)
    return None


def _param(array: np.ndarray | None) -> Param:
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
    return Weights(
        encoder=encoder,
        bias=bias,
        atoms=atoms,
        offset=offset,
        center=model.center,
        is_transcoder=model.transcoder or len(encoder) != len(offset),
        is_tied=is_shared and np.array_equal(encoder.T, atoms),
        skip=skip,
        **_rule_of(model),
    )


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


def _rule_of(model: SparseAutoEncoder) -> dict[str, Any]:
    """The fields of `Weights` that describe the sparsifier. A ReLU before a built-in one changes nothing."""
    sparsifier = model.sparsifier
    if sparsifier is None:
        is_rectified = model.encoder.activation is not None
        if model.k is not None:
            return {"rule": "TopK" if is_rectified else "top-k by magnitude", "k": int(model.k)}
        if is_rectified:
            return {"rule": "ReLU"}
        raise _no_such_part("linear encoder without a sparsifier")
    if type(sparsifier) is ReLU:
        return {"rule": "ReLU"}
    if type(sparsifier) is TopK:
        return {"rule": "TopK", "k": sparsifier.k}
    if type(sparsifier) is BatchTopK:
        if not sparsifier.updates.value > 0:
            raise ValueError("A BatchTopK is saved as the threshold that it learns, and has none yet. Train it first.")
        return {"rule": "BatchTopK", "k": sparsifier.k, "threshold": _array(sparsifier.threshold)}
    if type(sparsifier) is JumpReLU:
        return {"rule": "JumpReLU", "threshold": _array(sparsifier.threshold)}
    if type(sparsifier) is Gated:
        return {"rule": "Gated", "log_gain": _array(sparsifier.log_gain), "shift": _array(sparsifier.shift)}
    raise _no_such_part(f"sparsifier {type(sparsifier).__name__}")


def _array(value: object) -> np.ndarray:
    return np.asarray(value).astype(np.float32, copy=False)


def _no_such_part(part: str) -> ValueError:
    return ValueError(f"SAELens and sparsify have no {part}. Keep this model with sn.save.")
