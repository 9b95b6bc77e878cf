"""From stored samples to float32 pixels, by arithmetic that gives the same bits for each lossless form."""

from collections.abc import Callable

import numpy as np

from sennit.data.errors import DataError

MAX_PIXELS = 120_000_000
# Not white or black, either of which would hide some drawings on a clear ground.
BACKGROUND = 0.5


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
    return next(level for level in (255, 65535, np.iinfo(dtype).max) if top <= level)


def scaled(name: object, samples: np.ndarray, white: int) -> np.ndarray:
    """`samples / white` as float32, all finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        pixels = samples.astype(np.float32, order="C")
        pixels /= np.float32(white)
    if not np.isfinite(pixels).all():
        raise DataError(f"{name} holds NaN, infinity or a value too large for float32.")
    return pixels


def from_inks(name: object, inks: np.ndarray, white: int) -> np.ndarray:
    """RGB from CMYK, with no colour profile."""
    light = scaled(name, white - inks, white)
    return light[..., :3] * light[..., 3:]


def over_background(name: object, pixels: np.ndarray, *, premultiplied: bool = False) -> np.ndarray:
    """Composite pixels with two or four channels, of which the last is alpha. Others are opaque already."""
    if pixels.shape[-1] not in (2, 4):
        return pixels
    colors, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() < 0 or alpha.max() > 1:
        raise DataError(f"{name} has a last channel that should be alpha, but has values outside 0..1.")
    if not premultiplied:
        colors = colors * alpha
    return colors + BACKGROUND * (1 - alpha)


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
