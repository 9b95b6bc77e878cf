"""One pass over a picture: group like patches, shrink each group, and average the results."""

import math
from typing import NamedTuple

import numpy as np

from sennit.cpu.threads import one_blas_thread, share_out

# The groups are cut into this many bands whatever the number of cores, so that the sums round alike everywhere.
_BANDS = 32
_FEWEST_GROUPS_IN_A_BAND = 64
_KAISER_BETA = 1.5


class Grouping(NamedTuple):
    """How a pass forms its groups."""

    size: int  # The side of a patch.
    members: int  # Patches in a group.
    stride: int  # Pixels from one group's reference patch to the next.
    radius: int  # How far from its reference a patch may lie.


def reference_corners(shape: tuple[int, ...], grouping: Grouping, turn: int) -> np.ndarray:
    """The corners `(n, 2)` of a grid of patches that covers the picture. Each `turn` shifts the grid."""
    size, _, stride, _ = grouping
    offset = 2 * turn % stride
    tops, lefts = (np.unique([0, *range(offset, length - size, stride), length - size]) for length in shape)
    return np.stack(np.meshgrid(tops, lefts, indexing="ij"), axis=-1).reshape(-1, 2)


def shrink_groups(
    noisy: np.ndarray,
    pilot: np.ndarray,
    guide: np.ndarray,
    references: np.ndarray,
    grouping: Grouping,
    variance: float,
    *,
    sharpenings: int = 0,
    jointly: bool = False,
) -> np.ndarray:
    """Shrink `noisy` along the principal components that each group of like patches has in `pilot`.

    Args:
        noisy: Float32 planes `(channels, h, w)`.
        pilot: An estimate of the clean planes, which may be `noisy` itself.
        guide: The plane `(h, w)` in which patches are compared.
        references: The corners of the patches that each get a group, row by row.
        grouping: How to form the groups.
        variance: A component with the variance v is multiplied by v / (v + variance).
        sharpenings: How often to push that factor towards 0 or 1.
        jointly: Whether a patch holds all channels, or each channel is shrunk alone.

    Returns:
        The average of all shrunk patches. Pixels in no patch keep their values.
    """
    from sennit.restoration.kernels import find_groups, sum_noise

    size, members, _, radius = grouping
    taper = np.kaiser(size, _KAISER_BETA).astype(np.float32)
    patch_taper = np.outer(taper, taper)
    channel_sets = [slice(None)] if jointly else [slice(c, c + 1) for c in range(len(noisy))]
    bands = np.array_split(references, min(_BANDS, math.ceil(len(references) / _FEWEST_GROUPS_IN_A_BAND)))
    band_sums: dict[int, tuple[int, np.ndarray]] = {}

    def sum_band(part: slice) -> None:
        groups = find_groups(guide, bands[part.start], size, radius, members)
        top, bottom = int(groups[..., 0].min()), int(groups[..., 0].max()) + size
        ridge = variance * groups.shape[1]
        sums = _zero_sums(noisy[:, top:bottom], len(channel_sets))
        for channels, totals in zip(channel_sets, sums):
            sum_noise(noisy[channels], pilot[channels], groups, patch_taper, ridge, sharpenings, top, totals)
        band_sums[part.start] = top, sums

    with one_blas_thread():
        share_out(sum_band, len(bands), 1)

    whole = _zero_sums(noisy, len(channel_sets))
    for band in range(len(bands)):
        top, sums = band_sums.pop(band)
        whole[:, :, top : top + sums.shape[2]] += sums
    weights = _spread(whole[:, -1:], taper)
    noise = whole[:, :-1] / np.where(weights > 0, weights, 1)
    return noisy - noise.reshape(noisy.shape)


def _zero_sums(planes: np.ndarray, sets: int) -> np.ndarray:
    """For each set of channels that are shrunk together, a plane for each channel and one for the weights."""
    channels, height, width = planes.shape
    return np.zeros((sets, channels // sets + 1, height, width), np.float32)


def _spread(at_corners: np.ndarray, taper: np.ndarray) -> np.ndarray:
    """Each patch's weight, moved from its top left corner to all its pixels."""
    from scipy.ndimage import convolve1d

    down = convolve1d(at_corners, taper, axis=-2, mode="constant", origin=-(len(taper) // 2))
    return convolve1d(down, taper, axis=-1, mode="constant", origin=-(len(taper) // 2))
