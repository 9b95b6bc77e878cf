"""What stored samples mean, and the one conversion from them to light, which gives each lossless form the same bits."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from sennit.data.errors import DataError

MAX_PIXELS = 120_000_000
# Not white or black, either of which would hide some drawings on a clear ground.
BACKGROUND = 0.5

_COLOR_SAMPLES = {"rgb": 3, "inks": 4}


class Encoding(NamedTuple):
    """What the samples of a pixel mean. Those that are neither part of a colour nor alpha are channels of grey."""

    colors: Literal["grey", "white-is-zero", "rgb", "inks"] = "grey"
    white: int | None = None  # The largest value, if the file says that it is not the type's.
    alphas: tuple[int, ...] = ()  # Which samples the file marks as alpha.
    premultiplied: bool = False
    no_data: float | None = None
    lookup_table: np.ndarray | None = None  # `(values, 3)`: the colour in which to show each grey value.

    def views(self, samples: int) -> list[list[int]]:
        """The samples of each picture that a page shows: its colour, or else each of its channels."""
        if self.colors in _COLOR_SAMPLES:
            return [list(range(_COLOR_SAMPLES[self.colors]))]
        return [[sample] for sample in range(samples) if sample not in self.alphas]

    def holes(self, samples: np.ndarray) -> np.ndarray:
        """Which of `samples`, `(h, w, c)` without alpha, hold the value that the file sets aside for "no data"."""
        if self.no_data is None:
            return np.zeros((*samples.shape[:2], 1), bool)
        if math.isnan(self.no_data):
            return np.isnan(samples)
        if abs(self.no_data) > 1e38:  # The largest float is a usual marker, and writers round its digits.
            return np.sign(self.no_data) * samples > 1e38
        is_marked = samples == self.no_data
        # With unsigned samples the marker is black or white, which one channel of a real colour may be too.
        return is_marked.all(-1, keepdims=True) if samples.dtype.kind == "u" else is_marked

    def light(self, name: object, page: np.ndarray, white: int, view: int = 0) -> np.ndarray:
        """One of a page's `views` as float32 grey or RGB, then straight alpha if it has any. A hole is NaN."""
        samples = page[..., self.views(page.shape[-1])[view]]
        holes = self.holes(samples).any(-1)
        samples[holes] = 0
        if self.lookup_table is not None:
            pixels = _scaled(name, self.lookup_table[samples[..., 0]], np.iinfo(self.lookup_table.dtype).max)
        elif self.colors in ("white-is-zero", "inks"):
            if samples.dtype.kind == "i":
                raise DataError(f"{name} has signed {self.colors} samples, which have no black. Convert it.")
            pixels = _scaled(name, white - samples.astype(np.float64 if samples.itemsize > 2 else np.float32), white)
            if self.colors == "inks":
                pixels = pixels[..., :3] * pixels[..., 3:]
        else:
            pixels = _scaled(name, samples, white)
        if self.alphas:
            alpha = _scaled(name, page[..., self.alphas[:1]], white)
            if alpha.min() < 0 or alpha.max() > 1:
                raise DataError(f"{name} has a channel that should be alpha, but has values outside 0..1.")
            if self.premultiplied:
                np.divide(pixels, alpha, out=pixels, where=alpha > 0)
            pixels = np.concatenate([pixels, alpha], axis=-1)
        pixels[holes] = np.nan
        return pixels


def plain_encoding(channels: int) -> Encoding:
    """Grey or RGB, and then alpha if there are two or four channels."""
    return Encoding("rgb" if channels >= 3 else "grey", alphas=(channels - 1,) if channels in (2, 4) else ())


def too_large(name: object) -> DataError:
    """The error for a picture of more than `MAX_PIXELS`."""
    return DataError(
        f"{name} has more than {MAX_PIXELS:,} pixels, the limit for one image. Scale it down or cut it up."
    )


def require_size(name: object, height: int, width: int) -> None:
    """Refuse a picture from its header, before it takes any memory."""
    if height * width > MAX_PIXELS:
        raise too_large(name)


def white_level(dtype: np.dtype, largest: Callable[[], int]) -> int:
    """The stored value that means 1. `largest` gives the file's largest value, and is called only if needed."""
    if dtype.kind not in "iu":
        return 1
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return np.iinfo(dtype).max
    # Other integer types are mostly containers for 8- or 16-bit pixels, which their own range would turn black.
    top = largest()
    return next(level for level in (255, 65535, max(top, np.iinfo(dtype).max)) if top <= level)


def over_background(pixels: np.ndarray) -> np.ndarray:
    """Composite the result of `Encoding.light` in place, if it has alpha."""
    if pixels.shape[-1] not in (2, 4):
        return pixels
    colors, alpha = pixels[..., :-1], pixels[..., -1:]
    colors *= alpha
    colors += BACKGROUND * (1 - alpha)
    return colors


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Apply an EXIF or TIFF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


def with_channels(pixels: np.ndarray, *, color: bool) -> np.ndarray:
    """Grey or RGB pixels with three channels if `color`, else with one."""
    if color and pixels.shape[-1] == 1:
        pixels = pixels.repeat(3, axis=-1)
    elif not color and pixels.shape[-1] == 3:
        red, green, blue = np.split(pixels, 3, axis=-1)
        # Rec. 601 luma, arranged so that three equal channels give that very value.
        pixels = green + 0.299 * (red - green) + 0.114 * (blue - green)
    return pixels


def _scaled(name: object, samples: np.ndarray, white: int) -> np.ndarray:
    """`samples / white` as float32, all finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        pixels = samples.astype(np.float32, order="C")
        pixels /= np.float32(white)
    if not np.isfinite(pixels).all():
        raise DataError(f"{name} holds NaN, infinity or a value too large for float32.")
    return pixels
