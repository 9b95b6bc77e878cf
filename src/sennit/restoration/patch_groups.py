"""One pass over a picture: group like patches, shrink each group, and average the results."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sennit.cpu.threads import share_out
from sennit.restoration.pictures import LARGEST_PATCH

# The groups are cut into this many bands whatever the number of cores, so that the sums round alike everywhere.
_BANDS = 32
_FEWEST_GROUPS_IN_A_BAND = 64
_KAISER_BETA = 1.5


class Grouping(NamedTuple):
    """How a pass forms its groups."""

    size: int  # The side of a patch.
    members: int  # Patches in a group.
    stride: int  # Pixels from one group's reference patch to the next.
    radius: int  # How many pixels from its reference a patch may lie.
    depth: int = 1  # Planes in a patch.
    reach: int = 0  # How many planes from its reference a patch may lie.
    jointly: bool = False  # Whether a patch holds all channels, or each channel is shrunk alone.


class PatchNoise(NamedTuple):
    """How the noise in a volume differs from white noise of variance 1. None stands for no difference."""

    variances: np.ndarray | None = None  # At each pixel of the volume.
    spectra: np.ndarray | None = None  # `(channels, 8, 8)`: the relative variance of each cosine pattern.


def reference_corners(shape: tuple[int, ...], grouping: Grouping, turn: int) -> np.ndarray:
    """The corners `(n, 3)` of a grid of patches that covers `(planes, h, w)`. Each `turn` shifts the grid."""

    def starts(length: int, size: int, stride: int, shift: int) -> np.ndarray:
        return np.unique([0, *range(shift % stride, length - size, stride), length - size])

    fronts = starts(shape[0], grouping.depth, grouping.depth, turn)
    tops, lefts = (starts(length, grouping.size, grouping.stride, 2 * turn) for length in shape[1:])
    top, front, left = np.meshgrid(tops, fronts, lefts, indexing="ij")
    return np.stack([front, top, left], axis=-1).reshape(-1, 3)


def like_patches(guide: np.ndarray, references: np.ndarray, grouping: Grouping) -> list[np.ndarray]:
    """The corners `(groups, members, 3)` of the patches in `guide` most like each reference, in bands of rows."""
    from sennit.restoration.kernels import find_groups

    guide = np.ascontiguousarray(guide)  # The kernel indexes it as flat.
    size, members, _, radius, depth, reach, _ = grouping
    if not len(references):
        return []
    bands = np.array_split(references, min(_BANDS, math.ceil(len(references) / _FEWEST_GROUPS_IN_A_BAND)))

    def search(part: slice) -> None:
        bands[part.start] = find_groups(guide, bands[part.start], depth, size, reach, radius, members)

    share_out(search, len(bands), 1)
    return bands


def shrink_groups(
    noisy: np.ndarray,
    pilot: np.ndarray,
    bands: list[np.ndarray],
    grouping: Grouping,
    variance: float,
    noise: PatchNoise = PatchNoise(),  # noqa: B008
    *,
    sharpenings: int = 0,
) -> np.ndarray:
    """Shrink `noisy` along the principal components that each group of like patches has in `pilot`.

    Args:
        noisy: A float32 volume `(channels, planes, h, w)`.
        pilot: An estimate of the clean volume, which may be `noisy` itself.
        bands: The groups, from `like_patches`.
        grouping: How they were formed.
        variance: A component with v times the variance of the noise is multiplied by v / (v + variance).
        noise: The noise in `noisy`.
        sharpenings: How often to push that factor towards 0 or 1.

    Returns:
        The average of all shrunk patches. Pixels in no patch keep their values.
    """
    from sennit.restoration.kernels import sum_noise

    noisy, pilot = np.ascontiguousarray(noisy), np.ascontiguousarray(pilot)  # The kernels index them as flat.
    size, depth = grouping.size, grouping.depth
    patch_taper = _taper(size)
    channel_sets = [slice(None)] if grouping.jointly else [slice(c, c + 1) for c in range(len(noisy))]
    variances = (
        np.empty((len(noisy), 0, 0, 0), np.float32)
        if noise.variances is None
        else np.ascontiguousarray(noise.variances)
    )
    correlations = [_correlation(noise.spectra, channels, grouping) for channels in channel_sets]
    band_sums: dict[int, tuple[int, np.ndarray]] = {}

    def sum_band(part: slice) -> None:
        groups = bands[part.start]
        top, bottom = int(groups[..., 1].min()), int(groups[..., 1].max()) + size
        ridge = variance * groups.shape[1]
        sums = _zero_sums(noisy[:, :, top:bottom], len(channel_sets))
        for channels, correlation, totals in zip(channel_sets, correlations, sums):
            volumes = noisy[channels], pilot[channels], variances[channels]
            sum_noise(*volumes, correlation, groups, depth, patch_taper, ridge, sharpenings, top, totals)
        band_sums[part.start] = top, sums

    share_out(sum_band, len(bands), 1)

    whole = _zero_sums(noisy, len(channel_sets))
    for band in range(len(bands)):
        top, sums = band_sums.pop(band)
        whole[..., top : top + sums.shape[-2], :] += sums
    sums = whole[..., : noisy.shape[-1]]
    removed = sums[:, :-1] / np.maximum(sums[:, -1:], np.float32(1e-20))
    return noisy - removed.reshape(noisy.shape)


@functools.cache
def _taper(size: int) -> np.ndarray:
    window = np.kaiser(size, _KAISER_BETA).astype(np.float32)
    return np.outer(window, window)


def _correlation(spectra: np.ndarray | None, channels: slice, grouping: Grouping) -> np.ndarray:
    """Between the pixels of a patch, as `sum_noise` takes it. Channels and planes are independent."""
    from scipy.fft import dct
    from scipy.linalg import block_diag

    from sennit.cpu.simd import LANES

    if spectra is None:
        return np.empty((0, 0), np.float32)
    side = spectra.shape[-1]
    cosines = dct(np.eye(side), norm="ortho", axis=0)[:, (side - grouping.size) // 2 :][:, : grouping.size]
    patterns = np.kron(cosines, cosines)
    blocks = [patterns.T * spectrum.ravel() @ patterns for spectrum in spectra[channels].repeat(grouping.depth, 0)]
    return block_diag(*blocks, np.eye(-len(blocks) * grouping.size**2 % LANES)).astype(np.float32)


def _zero_sums(volume: np.ndarray, sets: int) -> np.ndarray:
    """For each set of channels that are shrunk together, a volume for each channel and one for the weights."""
    channels, planes, height, width = volume.shape
    return np.zeros((sets, channels // sets + 1, planes, height, width + LARGEST_PATCH), np.float32)
