"""PNG pictures of what a model has learned."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

_SHEET_WIDTH = 900
_GAP = 3
_MOST_CURVES = 64
_MOST_POINTS = 1000


def save_filters(path: str | Path, filters: Any) -> None:
    """A grid of `(n, h, w, c)` filters, row by row. Zero is mid-grey, and each filter's peak is black or white."""
    filters = _images("filters", filters)
    peak = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    tiles = 0.5 + 0.5 * filters / np.where(peak > 0, peak, 1)
    _save_sheet(path, tiles[:, None], math.ceil(math.sqrt(len(tiles))))


def save_pairs(path: str | Path, originals: Any, reconstructions: Any) -> None:
    """Each of the `(n, h, w, c)` originals above its reconstruction, on a scale that the two share."""
    originals = _images("originals", originals)
    pairs = np.stack([originals, _like(originals, _images("reconstructions", reconstructions))], axis=1)
    low, span = pairs.min(axis=(1, 2, 3, 4), keepdims=True), np.ptp(pairs, axis=(1, 2, 3, 4), keepdims=True)
    tiles = np.divide(pairs - low, span, out=np.full_like(pairs, 0.5), where=span > 0)
    _save_sheet(path, tiles, min(len(tiles), 2 * math.ceil(math.sqrt(len(tiles)))))


def save_curves(path: str | Path, rows: Any, reconstructions: Any = None) -> None:
    """A small line plot for each of the first 64 `(n, features)` rows, with its reconstruction over it."""
    rows = np.asarray(rows, float)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"rows must have shape (n, features), got {rows.shape}.")
    series = [rows] if reconstructions is None else [rows, _like(rows, np.asarray(reconstructions, float))]
    count = min(len(rows), _MOST_CURVES)
    columns = math.ceil(math.sqrt(count))
    lines = math.ceil(count / columns)
    height = 1.1 * lines + 0.4
    figure = Figure(figsize=(max(1.6 * columns, 4), height))
    grid = figure.add_gridspec(lines, columns, left=0.01, right=0.99, bottom=0.1 / height, top=1 - 0.35 / height)
    for i in range(count):
        axes = figure.add_subplot(grid[i], xticks=[], yticks=[])
        axes.spines[:].set_color("0.8")
        for values, color in zip(series, ("0.2", "tab:orange")):
            axes.plot(values[i], color=color, linewidth=1, marker="." if rows.shape[1] <= 16 else "")
    if reconstructions is not None:
        figure.legend(axes.lines, ["original", "reconstruction"], loc="upper left", ncols=2, frameon=False)
    if count < len(rows):
        figure.suptitle(f"first {count} of {len(rows)}", x=0.99, y=1 - 0.1 / height, ha="right", fontsize="medium")
    figure.savefig(path, format="png", dpi=100)


def save_loss_curve(path: str | Path, losses: Any) -> None:
    """The loss against the step. A long run is drawn as means over groups of steps, with their range shaded."""
    losses = np.asarray(losses, float).ravel()
    steps: np.ndarray = np.flatnonzero(np.isfinite(losses)) + 1
    losses = losses[steps - 1]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    if len(losses) and 0 < 20 * losses.min() < losses.max():
        axes.set_yscale("log")
    if len(losses) > _MOST_POINTS:
        starts = np.linspace(0, len(losses), _MOST_POINTS // 2, endpoint=False).astype(int)
        low, high = np.minimum.reduceat(losses, starts), np.maximum.reduceat(losses, starts)
        sizes = np.diff(starts, append=len(losses))
        steps, losses = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(losses, starts) / sizes
        axes.fill_between(steps, low, high, alpha=0.25, linewidth=0)
    axes.plot(steps, losses, linewidth=1.2, marker="o" if len(losses) <= 30 else "")
    axes.xaxis.set(major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    figure.savefig(path, format="png", dpi=120)


def _images(name: str, images: Any) -> np.ndarray:
    images = np.asarray(images, float)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(f"{name} must have shape (n, h, w, 1) or (n, h, w, 3), got {images.shape}.")
    if not np.isfinite(images).all():
        raise ValueError(f"{name} hold NaN or infinity, which cannot be drawn.")
    return images


def _like(originals: np.ndarray, reconstructions: np.ndarray) -> np.ndarray:
    if reconstructions.shape != originals.shape:
        raise ValueError(f"The reconstructions have shape {reconstructions.shape}, the originals {originals.shape}.")
    return reconstructions


def _save_sheet(path: str | Path, cells: np.ndarray, columns: int) -> None:
    """Lay out `(n, tiles, h, w, c)` values in 0..1 on white, with each cell's tiles one above the other."""
    count, depth, height, width, channels = cells.shape
    # A whole number, so that every pixel becomes a sharp square.
    zoom = max(_SHEET_WIDTH // (columns * max(height, width)), 2 if max(height, width) <= 32 else 1)
    across, down = width * zoom + _GAP, height * zoom + _GAP
    line = depth * down + (depth - 1) * 4 * _GAP
    lines = math.ceil(count / columns)
    sheet = Image.new(
        "L" if channels == 1 else "RGB", (columns * across + _GAP, (lines - 1) * line + depth * down + _GAP), "white"
    )
    levels = np.rint(255 * cells).astype(np.uint8)
    for i, j in np.ndindex(count, depth):
        tile = levels[i, j].repeat(zoom, axis=0).repeat(zoom, axis=1)
        corner = (_GAP + i % columns * across, _GAP + i // columns * line + j * down)
        sheet.paste(Image.fromarray(tile[..., 0] if channels == 1 else tile), corner)
    sheet.save(path, format="PNG")
