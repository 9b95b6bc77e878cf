"""`sennit denoise`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import editing, runs
from sennit.cli.messages import say
from sennit.data.folders import data_files
from sennit.data.photos import read_photo, require_format_for, write_photo
from sennit.restoration import denoising
from sennit.restoration.noise import estimate_noise


def denoise(
    images: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    out: Annotated[Path, Option(help="A file for one image, or a folder.")],
    sigma: Annotated[
        float | None,
        Option(min=0, help="The noise's deviation in the file's units, such as 0..255.", show_default="estimated"),
    ] = None,
    model: Annotated[Path | None, Option(help="A run of `sennit train`, whose atoms are used too.")] = None,
    overwrite: editing.Overwrite = False,
) -> None:
    """Remove the noise from pictures, keeping their size, bit depth and alpha."""
    files = data_files(images, skip=runs.files_of_run)
    targets = editing.targets(out, files, overwrite=overwrite)
    pipeline = None if model is None else runs.load_pipeline(runs.model_file(model))
    for file, target in zip(files, targets):
        photo = read_photo(file)
        require_format_for(target, photo.pixels)
        with editing.naming(file):
            level = estimate_noise(photo.pixels) if sigma is None else sigma
            pixels = denoising.denoise(photo.pixels, level, model=pipeline)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_photo(target, photo._replace(pixels=pixels))
        say(f"Wrote {target}, with noise of deviation {level:.4g} removed.")
