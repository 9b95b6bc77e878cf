"""A fixed number of FISTA steps for the convolutional lasso, skipping the codes that are zero."""

import numpy as np

from sennit.unsup.kernels.canvas import Filters, blank_canvas, correlate_pair, nonzeros, paint
from sennit.unsup.kernels.simd import kernel


@kernel
def take_steps(
    filters: Filters,
    beta: float,
    nonnegative: bool,
    steps: int,
    rates: np.ndarray,
    images: np.ndarray,
    weights: np.ndarray,
    anchors: np.ndarray,
    codes: np.ndarray,
) -> None:
    """The problem is that of `working_set.descend`, with the valid boundary. `rates` is `(n, atoms)`."""
    canvas, real = blank_canvas(images, filters), codes.dtype.type
    _, rows, columns, atoms = codes.shape
    _, kh, left = filters.rows.shape
    members = np.empty((codes[0].size, 3), np.int32)
    pair, slopes = np.empty((2, filters.taps.shape[1]), codes.dtype), np.empty_like(codes[0])
    for sample in range(len(codes)):
        ahead, t = codes[sample].copy(), 1.0
        rate = (np.zeros_like(ahead) + rates[sample]).ravel()
        z, point, slope, anchor = codes[sample].ravel(), ahead.ravel(), slopes.ravel(), anchors[sample].ravel()
        floor = np.full_like(rate, -np.finfo(codes.dtype).max) if nonnegative else -rate
        for _ in range(steps):
            paint(canvas, filters, images[sample], weights[sample], ahead, members[: nonzeros(ahead, members)])
            for y in range(rows):
                strip = canvas.residual[kh + y : 2 * kh + y]
                for x in range(0, columns, 2):
                    at, length = left + x * filters.channels, filters.width * filters.channels
                    correlate_pair(strip, at, filters.channels, length, filters.taps, pair)
                    for side in range(min(2, columns - x)):
                        for k in range(atoms):
                            slopes[y, np.uintp(x + side), k] = pair[side, k]
            next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
            momentum, t = real((t - 1) / next_t), next_t
            for j in range(len(z)):
                free = point[j] + rate[j] * (slope[j] + real(beta) * (anchor[j] - point[j]))
                new = free - min(max(free, floor[j]), rate[j])
                point[j], z[j] = new + momentum * (new - z[j]), new
