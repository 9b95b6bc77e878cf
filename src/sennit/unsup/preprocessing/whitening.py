"""Fitting the layers that whiten or standardise data."""

import math
import warnings

import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.param import State
from sennit.unsup.preprocessing.affine import Standardize, Whitening
from sennit.unsup.preprocessing.components import PCA, leading_components
from sennit.unsup.preprocessing.moments import Data, moments, require_visible_spread

DEFAULT_RIDGE = 1e-5
# Below this share of its features' variance, all that a direction holds is the rounding of float32 data.
_EMPTY = 1e-12
# The share of a whitened value that rounding may spoil, if two refinements are to repair it.
_REPAIRABLE_ERROR = 4e-3


def pca_whitening(data: Data, *, ridge: float | None = None, n_components: int | None = None) -> Whitening:
    """Fit the layer that gives each sample's principal components, scaled to a variance of 1.

        y = (x − μ) V (Λ + ridge)^(−½)

    Args:
        data: Samples `(n, ...)`, as for `pca`, which gives μ, V and Λ.
        ridge: A variance, in the data's units, that keeps the weakest directions from being amplified without limit.
            By default it is 10⁻⁵ of the variance of the features that a direction mixes, so units do not matter.
        n_components: How many components to keep; by default, all.

    Returns:
        A `Whitening` layer, whose outputs run from the strongest component to the weakest.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (100, 4, 4, 1))
        >>> pca_whitening(x, n_components=5)(x).shape
        (100, 5)
    """
    if n_components is not None:
        require_sizes("pca_whitening", n_components=n_components)
    _require_valid_ridge(ridge)
    (mean, variances, components), mixed_variances = _spectrum(data, n_components, ridge is None)
    deviations = np.sqrt(_with_ridge(variances, mixed_variances, ridge))
    matrix = components.T / deviations
    inverse_matrix = deviations[:, None] * components
    return Whitening(as_state(mean), as_state(matrix), as_state(inverse_matrix))


def zca_whitening(data: Data, *, ridge: float | None = None, relative: bool = False) -> Whitening:
    """Fit the whitening that changes the samples least, so that pictures stay pictures.

        y = (x − μ) V (Λ + ridge)^(−½) Vᵀ

    Args:
        data: Samples `(n, ...)`, as for `pca`, which gives μ, V and Λ.
        ridge: As for `pca_whitening`. In float32, Λ + ridge is kept above 10⁻⁹ of the variance of the features that
            a direction mixes, with a warning if that weakens a direction in which the data varies.
        relative: Measure the ridge in multiples of the mean eigenvalue. For photos, 1 is a good value.

    Returns:
        A `Whitening` layer that keeps the shape of its input.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (100, 4, 4, 1))
        >>> whiten = zca_whitening(x)
        >>> bool(jnp.allclose(whiten.inverse()(whiten(x)), x, atol=1e-4))
        True
    """
    _require_valid_ridge(ridge)
    (mean, variances, components), mixed_variances = _spectrum(data, None, ridge is None and not relative)
    if relative:
        ridge = variances.mean() * (DEFAULT_RIDGE if ridge is None else ridge)
    divisors = _with_ridge(variances, mixed_variances, ridge)

    # One matrix adds the large gains of weak directions to the small gains of strong ones, which rounding then hides.
    precision = float(np.finfo(jnp.result_type(float)).eps)
    floor = mixed_variances * (precision / _REPAIRABLE_ERROR) ** 2
    if np.any((divisors < floor) & (variances > _EMPTY * mixed_variances)):
        warnings.warn(
            "zca_whitening: some features are so nearly dependent that their difference cannot be whitened in full. "
            "Use pca_whitening, or a larger ridge.",
            stacklevel=2,
        )
    divisors = np.maximum(divisors, floor)
    amplification = math.sqrt(np.max(mixed_variances / divisors))

    deviations = np.sqrt(divisors)
    matrix = components.T / deviations @ components
    inverse_matrix = components.T * deviations @ components
    refinements = _refinements(amplification, precision)
    return Whitening(as_state(mean), as_state(matrix), as_state(inverse_matrix), refinements=refinements)


def standardization(data: Data, *, center: bool = True) -> Standardize:
    """Fit the layer that removes each feature's mean, and makes the mean of their variances (divisor n) 1.

        y = (x − μ) / s

    One scale s serves all features, so they keep their proportions.

    Args:
        data: Samples `(n, ...)`, as for `pca`.
        center: Whether to subtract μ.

    Returns:
        A `Standardize` layer.

    Example:
        >>> standardization([[0.0, 10.0], [2.0, 24.0]]).scale.item()
        5.0
    """
    count, mean, scatter = moments(data, diagonal=True)
    variances = scatter / count
    _require_variation(mean, variances)
    scale = as_state(np.sqrt(variances.mean()))
    return Standardize(as_state(mean) if center else None, scale)


def as_state(array: np.ndarray) -> State:
    """A fitted float64 array as `State` in JAX's float type, whose range must hold it."""
    limits = np.finfo(jnp.result_type(float))
    peak = np.abs(array).max()
    if not (peak == 0 or limits.tiny <= peak <= limits.max):
        raise ValueError(f"The data's units need a value of {peak:g}, beyond the range of {limits.dtype}. Rescale it.")
    return State(np.array(array, limits.dtype), full_precision=True)


def _spectrum(data: Data, n_components: int | None, whitens_all: bool) -> tuple[PCA, np.ndarray]:
    """The principal components, and for each the variance of the features that it mixes.

    That is the variance that the component would have if the features were uncorrelated: its natural unit.
    """
    count, mean, scatter = moments(data)
    covariance = scatter / (count - 1)
    by_feature = covariance.diagonal()
    _require_variation(mean, by_feature)
    if whitens_all:  # Even the weakest feature is then amplified, unless it is constant but for float64's rounding.
        for offset, variance in zip(mean.reshape(-1, 1), by_feature[:, None]):
            if np.sqrt(variance) > _EMPTY * np.abs(offset):
                require_visible_spread(offset, variance)
    found = leading_components(mean, covariance, n_components)

    # A constant feature has no unit of its own, so it borrows that of the others.
    by_feature = np.where(by_feature > 0, by_feature, by_feature.mean())
    mixed_variances = found.components**2 @ by_feature
    # Any rotation of the empty directions is as good as another, so all must be treated alike.
    is_empty = found.variances <= _EMPTY * mixed_variances
    if is_empty.any():
        mixed_variances[is_empty] = mixed_variances[is_empty].mean()
    return found, mixed_variances


def _with_ridge(variances: np.ndarray, mixed_variances: np.ndarray, ridge: float | None) -> np.ndarray:
    if ridge is None:
        return variances + DEFAULT_RIDGE * mixed_variances
    is_singular = variances[-1] <= variances[0] * len(variances) * np.finfo(float).eps
    if ridge == 0 and is_singular:
        raise ValueError("The data has no variance in some direction, which cannot be whitened. Use a positive ridge.")
    return variances + ridge


def _refinements(amplification: float, precision: float) -> int:
    """The product's relative error is `amplification` × `precision`, and each refinement multiplies it by as much."""
    if amplification <= 16:
        return 0
    error = amplification * precision
    return 1 if error**2 <= precision / 16 else 2


def _require_valid_ridge(ridge: float | None) -> None:
    if ridge is not None and not 0 <= ridge < math.inf:
        raise ValueError(f"The ridge must be zero or positive, got {ridge}.")


def _require_variation(mean: np.ndarray, variances: np.ndarray) -> None:
    if not variances.any():
        raise ValueError("The data is constant: every sample is the same, so there is no variance to scale.")
    require_visible_spread(mean, variances)
