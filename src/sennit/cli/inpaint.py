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
from sennit.unsup.restoration import inpainting

# A mask that asks for more than this share of the pixels is probably the wrong way round.
_SUSPICIOUS_SHARE = 0.7


def inpaint(
    image: Annotated[Path, Argument(help="The damaged picture.")],
    mask: Annotated[Path, Option(help="A picture of the same size: white where pixels are to be filled, else black.")],
    out: Annotated[Path, Option(help="The file to write, or a folder for it.")],
    invert: Annotated[bool, Option("--invert", help="Fill where the mask is black, and keep the white.")] = False,
    overwrite: editing.Overwrite = False,
) -> None:
    """Fill the marked pixels of a picture, and leave the others exactly as they are."""
    for path in (image, mask):
        if data_files([path]) != [path]:
            raise ValueError(f"{path} is a folder, and inpaint takes one picture and one mask.")
    [target] = editing.targets(out, [image], overwrite=overwrite, also_read=[mask])
    photo = read_photo(image)
    require_format_for(target, photo.pixels)
    missing = _white_pixels(mask) != invert
    with editing.naming(image):
        pixels = inpainting.inpaint(photo.pixels, ~missing)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_photo(target, photo._replace(pixels=pixels))

    say(f"Wrote {target}, with {missing.mean():.1%} of the pixels filled.")
    if missing.mean() > _SUSPICIOUS_SHARE:
        warn("most of the picture was filled. If the mask is the other way round, --invert swaps its meaning.")


def _white_pixels(mask: Path) -> np.ndarray:
    """Halfway between its extremes, the threshold suits masks of 0 and 1, and ones that were saved as JPEG."""
    if mask.suffix.lower() == ".npy":
        return read_photo(mask).pixels != 0
    levels = Images([mask]).read(0, color=False)[..., 0]
    if levels.min() == levels.max():
        return levels > 0.5
    return levels > (levels.min() + levels.max()) / 2
