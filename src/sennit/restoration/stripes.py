"""Row and column noise: an offset that a sensor adds to a whole line, and which a patch would take for detail."""

import math
from typing import NamedTuple

import numpy as np

_FEWEST_LINES = 32
_MOST_PIXELS_OF_A_LINE = 512
# Stripes over this many deviations of the pixels' own noise belong to the scene.
_STRONGEST = 3.0
_MEDIAN_OF_NORMAL = 0.6745  # Of its absolute value.


class Stripes(NamedTuple):
    """The offsets in a volume `(planes, h, w, c)`, which are zero where none are found."""

    rows: np.ndarray  # `(planes, h, c)`
    columns: np.ndarray  # `(planes, w, c)`
    deviations: np.ndarray  # Of each channel, with the slow part that cannot be told from the picture.

    def at(self, planes: np.ndarray | slice, rows: np.ndarray | slice, columns: np.ndarray | slice) -> np.ndarray:
        """`(n, h, w, c)` for indices that choose `(n, h)` rows and `(n, w)` columns."""
        return self.rows[planes, rows][:, :, None] + self.columns[planes, columns][:, None]


def no_stripes(shape: tuple[int, ...], channels: int) -> Stripes:
    """For a volume of this shape."""
    rows, columns = (np.zeros((shape[0], length, channels)) for length in shape[1:3])
    return Stripes(rows, columns, np.zeros(channels))


def find_stripes(volume: np.ndarray, is_valid: np.ndarray, channels: list[int]) -> Stripes:
    """In these channels of a volume `(planes, h, w, c)`."""
    found = no_stripes(volume.shape, len(channels))
    for plane, index in np.ndindex(len(volume), len(channels)):
        values, valid = (array[plane, ..., channels[index]] for array in (volume, is_valid))
        found.rows[plane, :, index], of_rows = _row_offsets(values, valid)
        found.columns[plane, :, index], of_columns = _row_offsets(values.T, valid.T)
        found.deviations[index] = math.hypot(
            found.deviations[index], math.hypot(of_rows, of_columns) / math.sqrt(len(volume))
        )
    return found


def _row_offsets(plane: np.ndarray, is_valid: np.ndarray) -> tuple[np.ndarray | float, float]:
    """The offsets and their deviation, if they are white from row to row and alike in both halves of the picture."""
    from scipy.fft import dct, idct
    from scipy.ndimage import uniform_filter1d

    if min(plane.shape) < _FEWEST_LINES:
        return 0.0, 0.0
    some = np.s_[:, :: math.ceil(plane.shape[1] / _MOST_PIXELS_OF_A_LINE)]
    steps = np.diff(np.where(is_valid[some], plane[some], np.nan).astype(np.float64), axis=0)
    is_level = np.pad(steps == 0, [(1, 1), (0, 0)], mode="edge")
    is_live = np.isfinite(steps) & ~(is_level[1:-1] & (is_level[:-2] | is_level[2:]))  # Not in a bar or a mask.
    crossed = np.diff(steps[::4])[is_live[::4, 1:] & is_live[::4, :-1]]  # Free of rows and columns alike.
    noise = _spread(crossed) / 2 if crossed.size else 0.0
    if not noise:
        return 0.0, 0.0
    steps = np.where(is_live, steps / noise, 0).clip(-6 * _STRONGEST, 6 * _STRONGEST)

    sums, counts = (np.array([half.sum(axis=1) for half in np.array_split(x, 2, axis=1)]) for x in (steps, is_live))
    left, right = (sums / counts.clip(1))[:, counts.min(axis=0) >= _FEWEST_LINES // 4]
    if len(left) < _FEWEST_LINES - 1:
        return 0.0, 0.0
    shared, chance = (_spread(np.diff(left + sign * right)) / 2 / math.sqrt(6) for sign in (1, -1))
    if shared < chance * max(2, 1 + 12 / math.sqrt(len(left))):
        return 0.0, 0.0
    # The scene's own lines are coarser than white noise, or regular, and then most frequencies hold nothing.
    means = sums.sum(axis=0) / counts.sum(axis=0).clip(1)
    means[np.abs(means) > 6 * shared] = 0  # An edge across the picture would hide the stripes at every frequency.
    waves = dct(np.cumsum([0, *means]), norm="ortho")
    coarse, fine = _spread(left + right) / 2 / math.sqrt(2), _spread(np.diff(left + right, 3)) / 2 / math.sqrt(70)
    typical = _spread(waves[len(waves) // 2 :]) * math.sqrt(len(means) / len(left))
    if not 0.65 * fine < coarse < min(1.4 * fine, _STRONGEST) or typical < 0.65 * shared:
        return 0.0, 0.0

    variance = max(min(shared, 1.2 * typical) ** 2 - chance**2, 0)
    waves[0] = 0
    # A Wiener filter, but complete where the energy may be high by chance: patches would keep what it left.
    shares = variance / np.maximum(uniform_filter1d(waves**2, 9), 1e-12)
    shares = np.maximum(shares, (2.2 * shares) ** 3).clip(max=1)
    return noise * idct(waves * shares, norm="ortho"), noise * math.sqrt(variance)


def _spread(values: np.ndarray) -> float:
    """The deviation about zero of normal values, whatever a few others are."""
    return float(np.median(np.abs(values))) / _MEDIAN_OF_NORMAL
