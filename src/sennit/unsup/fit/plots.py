"""PNG pictures of what a model has learned."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHEET_WIDTH = 900
_GAP = 3
_MOST_CURVES = 64
_MOST_CHARTS = 32
_CHARTS_ACROSS = 8
_MOST_POINTS = 1000
_LONGEST_LABEL = 30
# These come with Matplotlib, and draw placeholders or mathematics in the places of other characters.
_SYMBOL_FONTS = ("Last Resort", "cm", "STIX")
_LEGEND = ("original", "reconstruction")
_COLORS = ("0.2", "tab:orange")


def save_filters(path: str | Path, filters: ArrayLike) -> None:
    """A grid of `(n, h, w, c)` filters, row by row. Zero is mid-grey, and each filter's peak is black or white."""
    filters = _images("filters", filters)
    peak = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    tiles = 0.5 + 0.5 * filters / np.where(peak > 0, peak, 1)
    _save_sheet(path, tiles[:, None], columns=_side_of_square(len(tiles)))


def save_pairs(path: str | Path, originals: ArrayLike, reconstructions: ArrayLike) -> None:
    """Each of the `(n, h, w, c)` originals above its reconstruction, on a scale that the two share."""
    originals = _images("originals", originals)
    reconstructions = _like(originals, _images("reconstructions", reconstructions))
    pairs = np.stack([originals, reconstructions], axis=1)
    low = pairs.min(axis=(1, 2, 3, 4), keepdims=True)
    span = pairs.max(axis=(1, 2, 3, 4), keepdims=True) - low
    tiles = np.divide(pairs - low, span, out=np.full_like(pairs, 0.5), where=span > 0)
    _save_sheet(path, tiles, columns=min(len(tiles), 2 * _side_of_square(len(tiles))))


def save_curves(path: str | Path, rows: ArrayLike, reconstructions: ArrayLike | None = None) -> None:
    """A line plot for each of the first 64 rows, `(n, length)` or `(n, length, channels)`, with its reconstruction."""
    series = _series(rows, reconstructions)
    count, features, *_ = series[0].shape
    figure, plots = _small_plots(min(count, _MOST_CURVES))
    marker = "." if features <= 16 else ""
    for number, axes in enumerate(plots):
        for values, color in zip(series, _COLORS):
            is_by_channel = len(series) == 1 and values[number].size > features
            axes.plot(values[number], color=None if is_by_channel else color, linewidth=1, marker=marker)
    if reconstructions is not None:
        figure.legend([plots[0].lines[0], plots[0].lines[-1]], _LEGEND, loc="upper left", ncols=2, frameon=False)
    if len(plots) < count:
        top = 1 - 0.1 / figure.get_figheight()
        figure.suptitle(f"first {len(plots)} of {count}", x=0.99, y=top, ha="right", fontsize="medium")
    figure.savefig(path, format="png", dpi=100)


def save_bars(
    path: str | Path, labels: Sequence[str], rows: ArrayLike, reconstructions: ArrayLike | None = None
) -> None:
    """A bar chart for each of the first 32 `(n, features)` rows, with a label for each feature."""
    series = _series(rows, reconstructions)
    count = min(len(series[0]), _MOST_CHARTS)
    columns = min(count, _CHARTS_ACROSS)
    lines = math.ceil(count / columns)
    figure = _figure(figsize=(2.5 + 1.3 * columns, 0.5 + lines * (0.4 + 0.17 * len(labels))), layout="constrained")
    grid = figure.add_gridspec(lines, columns)
    places = np.arange(len(labels))
    names, fonts = _legible(labels)
    thickness = 0.8 / len(series)
    reach = 1.05 * max(np.abs(values[:count]).max() for values in series) or 1
    for number in range(count):
        axes = figure.add_subplot(grid[number], xlim=(-reach, reach), ylim=(len(labels), -0.2), xticks=[], yticks=[])
        axes.spines[:].set_color("0.8")
        axes.axvline(0, color="0.8", linewidth=0.8)
        axes.set_title(str(number), fontsize="small")
        for level, (values, color) in enumerate(zip(series, _COLORS)):
            axes.barh(places + level * thickness, values[number], thickness, align="edge", color=color)
        if number % columns == 0:
            # A name with dollar signs is no formula.
            axes.set_yticks(places + 0.4, names, fontsize=8, fontfamily=fonts, parse_math=False)
    if reconstructions is not None:
        figure.legend(axes.patches[:: len(labels)], _LEGEND, loc="outside upper left", ncols=2, frameon=False)
    if count < len(series[0]):
        figure.suptitle(f"first {count} of {len(series[0])}", x=0.99, ha="right", fontsize="medium")
    figure.savefig(path, format="png", dpi=100)


def save_loss_curve(path: str | Path, losses: ArrayLike) -> None:
    """The loss against the step. A long run is drawn as means over groups of steps, with their range shaded."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    losses = np.asarray(losses, float).ravel()
    steps: np.ndarray = np.flatnonzero(np.isfinite(losses)) + 1
    values = losses[steps - 1]
    figure = _figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    if len(values) and 0 < 20 * values.min() < values.max():
        axes.set_yscale("log")
    if len(values) > _MOST_POINTS:
        starts = np.linspace(0, len(values), _MOST_POINTS // 2, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(values))
        steps = np.add.reduceat(steps, starts) / sizes
        lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        axes.fill_between(steps, lowest, highest, alpha=0.25, linewidth=0)
        values = np.add.reduceat(values, starts) / sizes
    axes.plot(steps, values, linewidth=1.2, marker="o" if len(values) <= 30 else "")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    figure.savefig(path, format="png", dpi=120)


def _legible(labels: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each label if the machine's fonts can draw it, or else its column's number; and those fonts."""
    from matplotlib import font_manager

    labels = [label[:_LONGEST_LABEL] for label in labels]
    lacking = {ord(character) for label in labels for character in label}
    fonts = []
    for family in dict.fromkeys(["DejaVu Sans", *sorted(font.name for font in font_manager.fontManager.ttflist)]):
        if not lacking:
            break
        if family.startswith(_SYMBOL_FONTS):
            continue
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        if font.scalable and (found := lacking & font.get_charmap().keys()):
            fonts.append(family)
            lacking -= found
    are_legible = [label.isprintable() and lacking.isdisjoint(map(ord, label)) for label in labels]
    return [label if are_legible[number] else f"column {number}" for number, label in enumerate(labels)], fonts


def _side_of_square(count: int) -> int:
    return math.ceil(math.sqrt(count))


def _images(name: str, images: ArrayLike) -> np.ndarray:
    images = np.asarray(images, float)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(f"{name} must have shape (n, h, w, 1) or (n, h, w, 3), got {images.shape}.")
    if not np.isfinite(images).all():
        raise ValueError(f"{name} hold NaN or infinity, which cannot be drawn.")
    return images


def _series(rows: ArrayLike, reconstructions: ArrayLike | None) -> list[np.ndarray]:
    rows = np.asarray(rows, float)
    if rows.ndim not in (2, 3) or not rows.size:
        raise ValueError(f"rows must have shape (n, features), got {rows.shape}.")
    if reconstructions is None:
        return [rows]
    return [rows, _like(rows, np.asarray(reconstructions, float))]


def _like(originals: np.ndarray, reconstructions: np.ndarray) -> np.ndarray:
    if reconstructions.shape != originals.shape:
        raise ValueError(f"The reconstructions have shape {reconstructions.shape}, the originals {originals.shape}.")
    return reconstructions


def _figure(**options: Any) -> "Figure":
    from matplotlib.figure import Figure  # It takes 0.4 s to load, which most commands can spare.

    return Figure(**options)


def _small_plots(count: int) -> tuple["Figure", list["Axes"]]:
    """A grid of bare plots, with room for a line of text above."""
    columns = _side_of_square(count)
    lines = math.ceil(count / columns)
    height = 1.1 * lines + 0.4
    figure = _figure(figsize=(max(1.6 * columns, 4), height))
    grid = figure.add_gridspec(lines, columns, left=0.01, right=0.99, bottom=0.1 / height, top=1 - 0.35 / height)
    plots = [figure.add_subplot(grid[number], xticks=[], yticks=[]) for number in range(count)]
    for axes in plots:
        axes.spines[:].set_color("0.8")
    return figure, plots


def _save_sheet(path: str | Path, cells: np.ndarray, columns: int) -> None:
    """Lay out `(n, tiles, h, w, c)` values in 0..1 on white, with each cell's tiles one above the other."""
    from PIL import Image

    count, depth, height, width, channels = cells.shape
    side = max(height, width)
    # A whole number, so that every pixel becomes a sharp square.
    zoom = max(_SHEET_WIDTH // (columns * side), 2 if side <= 32 else 1)
    across = width * zoom + _GAP
    down = height * zoom + _GAP
    line_height = depth * down + (depth - 1) * 4 * _GAP
    lines = math.ceil(count / columns)
    sheet_shape = ((lines - 1) * line_height + depth * down + _GAP, columns * across + _GAP, channels)
    sheet = np.full(sheet_shape, 255, np.uint8)
    for cell, level in np.ndindex(count, depth):
        line, column = divmod(cell, columns)
        top = _GAP + line * line_height + level * down
        left = _GAP + column * across
        tile = np.rint(255 * cells[cell, level]).repeat(zoom, axis=0).repeat(zoom, axis=1)
        sheet[top : top + height * zoom, left : left + width * zoom] = tile
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(path, format="PNG")
