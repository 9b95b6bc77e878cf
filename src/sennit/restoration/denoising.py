"""`denoise`: a few passes of shrinkage over groups of like patches."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.restoration.dictionaries import patch_atoms, sparse_estimate
from sennit.restoration.groups import Grouping, reference_corners, shrink_groups
from sennit.restoration.noise import noise_level, value_range, without_noise
from sennit.restoration.pictures import (
    Planes,
    Stack,
    checked_plane,
    colors_of,
    from_opponents,
    numbers,
    to_opponents,
    to_pixels,
    to_planes,
)
from sennit.restoration.tiles import Advance, progress, tiles
from sennit.unsup.preprocessing.samples import require_unmasked


class _Refinement(NamedTuple):
    """A pass that gives the estimate back some of what was removed, and shrinks that with the estimate as its pilot."""

    grouping: Grouping
    feedback: float  # The share that is given back.
    caution: float  # The variance to remove, as a multiple of that of the noise given back.
    jointly: bool = False


_FIRST_GROUPING = Grouping(size=7, members=64, stride=6, radius=12)
_FIRST_SHARPENINGS = 5
_GREY = (
    _Refinement(Grouping(size=8, members=48, stride=6, radius=26), feedback=0.6, caution=1.4),
    _Refinement(Grouping(size=7, members=56, stride=6, radius=26), feedback=0.3, caution=2.0),
    _Refinement(Grouping(size=6, members=64, stride=6, radius=26), feedback=0.15, caution=2.8),
)
_COLOR = (
    _Refinement(Grouping(size=8, members=48, stride=6, radius=26), feedback=0.6, caution=1.4),
    _Refinement(Grouping(size=5, members=64, stride=5, radius=26), feedback=0.3, caution=2.0, jointly=True),
    _Refinement(Grouping(size=4, members=64, stride=4, radius=20), feedback=0.15, caution=2.8, jointly=True),
)
# Patches are compared in a blend of the estimate and this much of the pass's noisier input.
_NOISE_IN_THE_GUIDE = 0.3


def denoise(
    image: ArrayInput,
    sigma: float | None = None,
    *,
    axes: str | None = None,
    alpha: bool = False,
    model: Module | ArrayInput | None = None,
    progress_bar: bool | None = None,
) -> np.ndarray:
    """Remove white noise from a picture, with atoms learned from the picture itself.

    Like patches are gathered into groups, and each group's principal components serve as its atoms. A first pass keeps
    only the components that stand above the noise. Three more multiply a component of variance v by v / (v + s²),
    with v taken from the last estimate and a falling noise level s. It runs on all cores of the CPU.

    Args:
        image: Integers or floats, `(h, w)` or `(h, w, c)`, at least 8×8. The channels are grey or RGB, and a second
            or fourth is alpha.
        sigma: The noise's deviation in each channel, in the image's own units. By default, `estimate_noise(image)`.
        model: Atoms for square patches, which then share in the first estimate: a dense `Dictionary` or another model
            with `.atoms`, a `Pipeline` from `sennit train`, or an array `(atoms, size * size * channels)`.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        A new NumPy array with the shape, dtype and alpha of `image`, and no value outside its range.

    Example:
        >>> stripes = jnp.tile(jnp.arange(64) // 8 % 2, (64, 1))
        >>> noisy = stripes + 0.2 * jax.random.normal(jax.random.key(0), (64, 64))
        >>> bool(jnp.std(denoise(noisy) - stripes) < 0.05)
        True
    """
    require_unmasked("The image", image)
    array = numbers("denoise", image)
    result = np.empty_like(array)
    source, target = Stack(array, axes), Stack(result, axes)
    with progress("Denoising", progress_bar) as advance:
        denoised = denoise_planes(source, sigma, shape=source.shape, alpha=alpha, model=model, advance=advance)
        for index, plane in enumerate(denoised.planes):
            target[index] = plane
    return result


class Denoised(NamedTuple):
    """The deviation of the noise, and the planes without it, each made when it is asked for."""

    deviation: float
    planes: Iterator[np.ndarray]


def denoise_planes(
    planes: Planes,
    sigma: float | None = None,
    *,
    shape: tuple[int, ...] | None = None,
    alpha: bool = False,
    model: Module | ArrayInput | None = None,
    advance: Advance = lambda share: None,
) -> Denoised:
    """`denoise` for a stack that need not fit in memory."""
    colors = colors_of(checked_plane("denoise", planes[len(planes) // 2], alpha), alpha)
    if sigma is not None and not (np.ndim(sigma) == 0 and 0 <= sigma < math.inf):
        raise ValueError(f"denoise: sigma must be one number that is zero or positive, got {sigma}.")
    atoms = None if model is None else patch_atoms(model, colors.shape)
    level = noise_level(colors, value_range(colors)) if sigma is None else float(sigma)
    count = len(planes)
    results = (_denoised(planes[i], level, alpha, atoms, lambda share: advance(share / count)) for i in range(count))
    return Denoised(level, results)


def _denoised(picture: np.ndarray, sigma: float, alpha: bool, atoms: np.ndarray | None, advance: Advance) -> np.ndarray:
    colors = colors_of(picture, alpha)
    limits = value_range(colors)
    result = picture.copy()
    if sigma == 0 or limits.low == limits.high:
        return result
    if sigma > limits.high - limits.low:
        logging.getLogger("sennit").warning(
            f"sigma is {sigma:g}, but the image runs only from {limits.low:g} to {limits.high:g}. Give it in the "
            "image's own units."
        )

    parts = tiles(*colors.shape[:2])
    # Grey that is stored as RGB has the same noise in each channel, where colour has three independent ones.
    if atoms is None or atoms.shape[1] == 1:
        is_grey = all((colors[tile.core] == colors[tile.core][..., :1]).all() for tile in parts)
        colors = colors[..., :1] if is_grey else colors
    for tile in parts:
        values = colors[tile.context].astype(np.float64)
        noisy = to_opponents(to_planes(values, float(np.median(values[::4, ::4])), sigma))
        noise = from_opponents(noisy - _clean_planes(noisy, atoms, lambda: advance(0.25 / len(parts))))
        noise = sigma * np.moveaxis(noise, 0, -1).astype(np.float64)
        values = without_noise(values, noise, sigma, limits)[tile.core_in_context]
        colors_of(result, alpha)[tile.core] = to_pixels(values, result.dtype, limits.low, limits.high)
    return result


def _clean_planes(noisy: np.ndarray, atoms: np.ndarray | None, advance: Callable[[], None]) -> np.ndarray:
    """Denoise planes `(channels, h, w)` whose noise has a deviation of 1, and of which the first is brightness."""
    estimate = _first_estimate(noisy)
    if atoms is not None:
        estimate = (estimate + sparse_estimate(noisy, atoms)) / 2
    advance()

    refinements = _COLOR if len(noisy) == 3 else _GREY
    for turn, (grouping, feedback, caution, jointly) in enumerate(refinements, 1):
        given_back = feedback * (noisy - estimate)
        guide = estimate[0] + _NOISE_IN_THE_GUIDE * given_back[0]
        references = reference_corners(guide.shape, grouping, turn)
        variance = caution * feedback**2
        estimate = shrink_groups(
            estimate + given_back, estimate, guide, references, grouping, variance, jointly=jointly
        )
        advance()
    return estimate


def _first_estimate(noisy: np.ndarray) -> np.ndarray:
    """Keep each group's components that are stronger than noise alone would make any."""
    grouping = _FIRST_GROUPING
    # The largest variance that n samples of white noise show in d dimensions is about (1 + √(d/n))².
    strongest_noise = (1 + grouping.size / math.sqrt(grouping.members)) ** 2
    references = reference_corners(noisy.shape[1:], grouping, 0)
    return shrink_groups(noisy, noisy, noisy[0], references, grouping, strongest_noise, sharpenings=_FIRST_SHARPENINGS)
