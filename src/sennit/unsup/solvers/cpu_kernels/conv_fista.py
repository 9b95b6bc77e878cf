"""A fixed number of FISTA steps for the convolutional lasso, skipping the codes that are zero."""

import numpy as np

from sennit.cpu.compiling import inner_kernel, kernel
from sennit.cpu.simd import LANES, fma, load, splat, store
from sennit.unsup.solvers.cpu_kernels.conv_windows import RUN, Filters, correlate_run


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
    real = codes.dtype.type
    _, height, span = images.shape
    columns, padded = codes.shape[2], filters.rows.shape[2]
    residual = np.zeros((height, span + padded + RUN * filters.channels), codes.dtype)
    unfolded = np.empty((columns, height, padded), codes.dtype)
    run = np.empty((RUN, filters.taps.shape[1]), codes.dtype)
    slopes = np.empty_like(codes[0])
    for sample in range(len(codes)):
        ahead, t = codes[sample].copy(), 1.0
        rate = (np.zeros_like(ahead) + rates[sample]).ravel()
        z, point, slope, anchor = codes[sample].ravel(), ahead.ravel(), slopes.ravel(), anchors[sample].ravel()
        floor = np.full_like(rate, -np.finfo(codes.dtype).max) if nonnegative else -rate
        for _ in range(steps):
            _synthesise(ahead, filters, unfolded, residual)
            for y in range(height):
                for j in range(span):
                    residual[y, j] = weights[sample, y, j] * (images[sample, y, j] - residual[y, j])
            _analyse(residual, filters, run, slopes)
            next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
            momentum, t = real((t - 1) / next_t), next_t
            for j in range(len(z)):
                free = point[j] + rate[j] * (slope[j] + real(beta) * (anchor[j] - point[j]))
                new = free - min(max(free, floor[j]), rate[j])
                point[j], z[j] = new + momentum * (new - z[j]), new


@inner_kernel
def _analyse(residual: np.ndarray, filters: Filters, run: np.ndarray, slopes: np.ndarray) -> None:
    """Set `slopes` to the product of every filter with the residual, at every position."""
    rows, columns, atoms = slopes.shape
    kh, channels = filters.rows.shape[1], filters.channels
    for y in range(rows):
        for x in range(0, columns, RUN):
            correlate_run(residual[y : y + kh], x * channels, channels, filters.width * channels, filters.taps, run)
            for n in range(min(RUN, columns - x)):
                for k in range(atoms):
                    slopes[y, np.uintp(x + n), k] = run[n, k]


@inner_kernel
def _synthesise(z: np.ndarray, filters: Filters, unfolded: np.ndarray, image: np.ndarray) -> None:
    """Set `image` to the sum of the filters, each times its code.

    Each column of codes is summed apart first, since a load that straddles a recent store stalls the CPU.
    """
    rows, columns, atoms = z.shape
    _, height, padded = unfolded.shape
    size, one = filters.rows.shape[1] * padded, splat(z, 1)
    unfolded.fill(0)
    image.fill(0)
    for y in range(rows):
        for x in range(columns):
            for k in range(atoms):
                if z[y, x, k] != 0:
                    code, at = splat(z, z[y, x, k]), (x * height + y) * padded
                    for j in range(0, size, LANES):
                        store(unfolded, at + j, fma(code, load(filters.rows, k * size + j), load(unfolded, at + j)))
    for x in range(columns):
        for y in range(height):
            for j in range(0, padded, LANES):
                at = y * image.shape[1] + x * filters.channels + j
                store(image, at, fma(one, load(unfolded, (x * height + y) * padded + j), load(image, at)))
