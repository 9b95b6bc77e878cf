"""What the commands that edit pictures share: where each result goes, and errors that name the picture."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from sennit.data.errors import DataError
from sennit.data.folders import is_among
from sennit.data.formats import format_of, split_member
from sennit.data.photos import WRITERS

Overwrite = Annotated[bool, Option("--overwrite", help="Allow a result to replace an input.")]


def targets(out: Path, images: Sequence[Path], *, overwrite: bool, also_read: Sequence[Path] = ()) -> list[Path]:
    """A file for each image's result: `out` itself, or one of the image's name if `out` is a folder."""
    for file in [*images, *also_read]:
        if file.suffix.lower() != ".npy" and format_of(split_member(file)[0]).family != "images":
            raise ValueError(f"{file} is no picture. Give an image file, or a .npy file that holds one image.")
    if out.is_dir() or not out.suffix:
        files = [out / _name_of_result(image) for image in images]
    elif len(images) == 1:
        files = [out]
    else:
        raise ValueError(f"There are {len(images)} images, so --out must be a folder, not {out}.")

    sources: dict[str, Path] = {}
    for image, file in zip(images, files):
        name = file.name.casefold()  # Many file systems ignore case.
        if name in sources:
            raise ValueError(f"{sources[name]} and {image} would both be written to {file}. Do them one at a time.")
        sources[name] = image
        if not overwrite and is_among(file, [*images, *also_read]):
            raise ValueError(f"{file} is an input. Choose another --out, or pass --overwrite to replace it.")
    return files


@contextlib.contextmanager
def naming(image: Path) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise DataError(f"{image}: {error}") from error


def _name_of_result(image: Path) -> str:
    return image.name if image.suffix.lower() in WRITERS else f"{image.stem}.png"
