"""`sennit denoise` and `sennit inpaint`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.restoration.files import denoise_files, inpaint_file
from sennit.unsup.fit.saved_models import open_model

Axes = Annotated[str | None, Option(help="A letter for each axis of a .npy file, such as ZCYX.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Allow a result to replace an input.")]


def denoise(
    images: Annotated[list[Path], Argument(help="Images and stacks, or folders of them.")],
    out: Annotated[Path, Option(help="A file for one image, or a folder.")],
    sigma: Annotated[
        float | None,
        Option(min=0, help="White noise's deviation in the file's units, such as 0..255.", show_default="estimated"),
    ] = None,
    model: Annotated[Path | None, Option(help="A run of `sennit train`, whose atoms are used too.")] = None,
    axes: Axes = None,
    overwrite: Overwrite = False,
) -> None:
    """Remove the noise from pictures and stacks, keeping their type, axes and metadata."""
    pipeline = None if model is None else open_model(model)[0]
    denoise_files(images, out, sigma, model=pipeline, axes=axes, overwrite=overwrite)


def inpaint(
    image: Annotated[Path, Argument(help="The damaged picture or stack.")],
    out: Annotated[Path, Option(help="The file to write, or a folder for it.")],
    mask: Annotated[
        Path | None,
        Option(help="A picture of the same size: white where pixels are to be filled.", show_default="the NaN pixels"),
    ] = None,
    invert: Annotated[bool, Option("--invert", help="Fill where the mask is black, and keep the white.")] = False,
    axes: Axes = None,
    overwrite: Overwrite = False,
) -> None:
    """Fill the marked pixels of a picture, and leave the others exactly as they are."""
    inpaint_file(image, out, mask, invert=invert, axes=axes, overwrite=overwrite)
