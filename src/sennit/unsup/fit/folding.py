"""Folding a pipeline's preprocessing into its weights, so that they take raw rows and give the same codes."""

import dataclasses

import numpy as np

from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.sae.exchange.weights import Weights


def folded(weights: Weights, before: Preprocessor, target: Preprocessor | None) -> Weights:
    """What a model with these `weights` computes behind its preprocessing. The arithmetic is in float64."""
    after = target or before
    if before.contrast is not None or len(before.sample_shape) > 1:
        raise ValueError("A model of images normalises each patch's contrast, which SAELens and sparsify cannot do.")
    if _is_identity(before) and _is_identity(after):
        return dataclasses.replace(weights, is_transcoder=target is not None)
    if weights.row_scaling is not None:
        raise ValueError("This model scales each row by its own size, so no preprocessing can be folded into it.")
    weights = weights.with_center(False).with_lam_for(_common_scale(after))
    encoder, bias = _taking_raw(before, weights.encoder, weights.bias)
    skip, offset = None, weights.offset
    if weights.skip is not None:
        skip, offset = _taking_raw(before, weights.skip, offset)
        skip, _ = _giving_raw(after, skip, offset)
    atoms, offset = _giving_raw(after, weights.atoms, offset)
    raw = dataclasses.replace(weights, is_tied=weights.is_tied and np.array_equal(encoder.T, atoms))
    raw = dataclasses.replace(raw, encoder=encoder, bias=bias, atoms=atoms, offset=offset, skip=skip)
    if target is not None:
        return dataclasses.replace(raw, is_transcoder=True)
    # Centring first keeps the digits of data that lies far from the origin.
    return dataclasses.replace(raw.with_center(True), is_transcoder=False)


def _common_scale(preprocess: Preprocessor) -> float | None:
    """The one factor by which raw errors are larger than the model's, if there is one."""
    is_uniform = preprocess.whiten is None and preprocess.column_scale is None
    return float(_exact(preprocess.scale.scale)) if is_uniform else None


def _is_identity(preprocess: Preprocessor) -> bool:
    return _common_scale(preprocess) == 1 and preprocess.scale.mean is None and preprocess.origin is None


def _taking_raw(preprocess: Preprocessor, matrix: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the bias of x ↦ preprocess(x) · matrix + bias."""
    matrix = matrix / _exact(preprocess.scale.scale)
    if preprocess.scale.mean is not None:
        bias = bias - _exact(preprocess.scale.mean).ravel() @ matrix
    if (whiten := preprocess.whiten) is not None:
        forward, back = _exact(whiten.matrix), _exact(whiten.inverse_matrix)
        refined = forward
        for _ in range(whiten.refinements):
            refined = refined + forward - refined @ back @ forward
        matrix = refined @ matrix
        bias = bias - _exact(whiten.mean).ravel() @ matrix
    if preprocess.column_scale is not None:
        matrix = matrix / _exact(preprocess.column_scale)[:, None]
    return matrix, bias if preprocess.origin is None else bias - np.array(preprocess.origin) @ matrix


def _giving_raw(preprocess: Preprocessor, matrix: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the bias of z ↦ preprocess⁻¹(z · matrix + bias)."""
    scale = _exact(preprocess.scale.scale)
    matrix, bias = matrix * scale, bias * scale
    if preprocess.scale.mean is not None:
        bias = bias + _exact(preprocess.scale.mean).ravel()
    if (whiten := preprocess.whiten) is not None:
        back = _exact(whiten.inverse_matrix)
        matrix, bias = matrix @ back, bias @ back + _exact(whiten.mean).ravel()
    if preprocess.column_scale is not None:
        column_scale = _exact(preprocess.column_scale)
        matrix, bias = matrix * column_scale, bias * column_scale
    return matrix, bias if preprocess.origin is None else bias + np.array(preprocess.origin)


def _exact(variable: object) -> np.ndarray:
    return np.asarray(variable).astype(float)
