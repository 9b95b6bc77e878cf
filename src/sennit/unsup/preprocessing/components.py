"""Principal component analysis."""

from typing import NamedTuple

import numpy as np

from sennit.core.errors import require_sizes
from sennit.unsup.preprocessing.moments import Data, moments


class PCA(NamedTuple):
    """The result of `pca`, in NumPy float64.

    Attributes:
        mean: The mean sample, in the shape of a sample.
        variances: The variance along each component, `(k,)`, from the largest down.
        components: Unit directions over the flattened features, `(k, features)`.
    """

    mean: np.ndarray
    variances: np.ndarray
    components: np.ndarray


def pca(data: Data, n_components: int | None = None) -> PCA:
    """The directions in which the data varies most: the eigenvectors of its covariance.

        Σᵢ (xᵢ − μ)ᵀ(xᵢ − μ) / (n − 1) = V Λ Vᵀ

    Args:
        data: An array `(n, ...)`, anything with `len` and slices, or an iterable of such chunks. It is read once,
            a chunk at a time, in float64.
        n_components: How many directions to keep; by default, all.

    Returns:
        The mean μ, the variances Λ and the components Vᵀ, each with its largest entry positive.

    Example:
        >>> pca([[1.0, 0.0], [-1.0, 0.0], [0.0, 3.0], [0.0, -3.0]], 1).variances
        array([6.])
    """
    if n_components is not None:
        require_sizes("pca", n_components=n_components)
    count, mean, scatter = moments(data)
    return leading_components(mean, scatter / (count - 1), n_components)


def leading_components(mean: np.ndarray, covariance: np.ndarray, n_components: int | None) -> PCA:
    """`pca` of the data that has these moments."""
    if n_components is not None and n_components > mean.size:
        raise ValueError(f"pca: n_components is {n_components}, but the data has only {mean.size} features.")
    variances, vectors = np.linalg.eigh(covariance)
    variances = variances[::-1][:n_components].clip(min=0)
    components = vectors.T[::-1][:n_components]

    # Where entries are equally large, as symmetry often makes them, rounding must not choose the sign.
    sizes = np.abs(components)
    is_largest = sizes >= (1 - 1e-5) * sizes.max(axis=1, keepdims=True)
    first_largest = components[np.arange(len(components)), is_largest.argmax(axis=1)]
    return PCA(mean, variances, components * np.sign(first_largest)[:, None])
