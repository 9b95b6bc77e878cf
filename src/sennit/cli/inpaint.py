"""`sennit inpaint`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from sennit.cli import editing
from sennit.cli.messages import say, warn
from sennit.data.folders import data_files
from sennit.data.images import Images
from sennit.data.photos import read_photo, require_format_for, write_photo
from sennit.restoration import inpainting

# A mask that asks for more than this share of the pixels is probably the wrong way round.
_SUSPICIOUS_SHARE = 0.7
# Their ringing marks nothing, so these are cut halfway between black and white.
_LOSSY = (".jpg", ".jpeg", ".jfif")
# In the others, so little of the way to white counts as marked: the faint edge of a letter spoils a fill too.
_FAINTEST = 0.01


def inpaint(
    image: Annotated[Path, Argument(help="The damaged picture.")],
    mask: Annotated[Path, Option(help="A picture of the same size: white where pixels are to be filled, else black.")],
    out: Annotated[Path, Option(help="The file to write, or a folder for it.")],
    invert: Annotated[bool, Option("--invert", help="Fill where the mask is black, and keep the white.")] = False,
    overwrite: editing.Overwrite = False,
) -> None:
    """Fill the marked pixels of a picture, and leave the others exactly as they are."""
    for path in (image, mask):
        if path.is_dir():
            raise ValueError(f"{path} is a folder, and inpaint takes one picture and one mask.")
    [target] = editing.targets(out, data_files([image]), overwrite=overwrite, also_read=data_files([mask]))
    photo = read_photo(image)
    require_format_for(target, photo.pixels)
    missing = _marked_pixels(mask, photo.pixels.shape[:2], invert)
    with editing.naming(image):
        pixels = inpainting.inpaint(photo.pixels, ~missing)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_photo(target, photo._replace(pixels=pixels))

    say(f"Wrote {target}, with {missing.mean():.1%} of the pixels filled.")
    if missing.mean() > _SUSPICIOUS_SHARE:
        warn("most of the picture was filled. If the mask is the other way round, --invert swaps its meaning.")


def _marked_pixels(mask: Path, size: tuple[int, ...], invert: bool) -> np.ndarray:
    """The pixels to fill. The mask's own extremes stand for black and white, which suits one of 0 and 1."""
    if mask.suffix.lower() == ".npy":
        return (read_photo(mask).pixels != 0) != invert
    levels = Images([mask]).read(0, color=False)[..., 0]
    if levels.shape != size:
        raise ValueError(f"{mask}: The mask has shape {levels.shape}, but the image is {'×'.join(map(str, size))}.")
    if levels.min() == levels.max():
        return (levels > 0.5) != invert
    levels = (levels - levels.min()) / np.ptp(levels)
    if invert:
        levels = 1 - levels
    if np.mean((levels > 0.1) & (levels < 0.9)) > 0.5:
        raise ValueError(f"{mask} is mostly grey, so it is no mask. Paint the pixels to fill white, on black.")
    return levels > (0.5 if mask.suffix.lower() in _LOSSY else _FAINTEST)
