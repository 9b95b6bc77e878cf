"""From the paths that a user names to one matrix or one sequence of images."""

import bisect
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from sennit.cli import runs
from sennit.data.arrays import Rows
from sennit.data.errors import DataError, reading
from sennit.data.images import IMAGE_SUFFIXES, image_pages, read_image
from sennit.data.stacks import Stack
from sennit.data.stored import ARRAY_SUFFIXES, open_arrays, split_member

_PHOTOS = ("camera.png", "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "grass.png")
_FORMATS = " ".join(IMAGE_SUFFIXES + ARRAY_SUFFIXES)


class _ImageFile:
    def __init__(self, path: Path) -> None:
        self._path, self._pages = path, image_pages(path)

    def __len__(self) -> int:
        return len(self._pages)

    def name(self, i: int) -> str:
        return str(self._path) if len(self) == 1 else f"{self._path} (page {self._pages[i] + 1})"

    def read(self, i: int, *, color: bool) -> np.ndarray:
        return read_image(self._path, color=color, page=self._pages[i])


class Images:
    """Image files, pages of TIFF files and stacks in array files, in order. Each is decoded when it is read."""

    def __init__(self, files: Iterable[_ImageFile | Stack]) -> None:
        self._files = list(files)
        self._starts = list(itertools.accumulate(map(len, self._files), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, i: int) -> str:
        """The file of image `i`, with its page or its index in a stack."""
        file, place = self._find(i)
        return file.name(place)

    def read(self, i: int, *, color: bool) -> np.ndarray:
        """Image `i` as `read_image` gives it."""
        file, place = self._find(i)
        return file.read(place, color=color)

    def _find(self, i: int) -> tuple[_ImageFile | Stack, int]:
        i = range(len(self))[i]
        file = bisect.bisect_right(self._starts, i) - 1
        return self._files[file], i - self._starts[file]


def open_data(files: Sequence[Path]) -> Rows | Images:
    """The data in these `data_files`, in order: matrices as `Rows`, pictures and stacks of them as `Images`."""
    if not files:
        raise DataError("No data files were named.")
    array_files = [file for file in files if not _has_suffix(split_member(file)[0], IMAGE_SUFFIXES)]
    arrays = dict(zip(array_files, open_arrays(array_files)))
    matrices = {file for file, array in arrays.items() if len(array.shape) == 2}
    if not matrices:
        return Images(Stack(arrays[file]) if file in arrays else _ImageFile(file) for file in files)
    if others := [file for file in files if file not in matrices]:
        raise DataError(f"{min(matrices)} is a matrix, but {others[0]} holds images. Give one kind or the other.")
    return Rows(arrays[file] for file in files)


def data_files(paths: Sequence[Path]) -> list[Path]:
    """The files that these files and folders stand for, each of a known format."""
    return [file for path in paths for file in _files(Path(path))]


def is_among(path: Path, files: Sequence[Path]) -> bool:
    """Whether writing to `path` would overwrite one of these `data_files`."""
    return path.exists() and any(path.samefile(split_member(file)[0]) for file in files)


def bundled_photos() -> Images:
    """Six photos that are installed with scikit-image: camera, astronaut, chelsea, coffee, rocket and grass."""
    return Images(_ImageFile(Path(str(resources.files("skimage") / "data" / name))) for name in _PHOTOS)


def _files(path: Path) -> list[Path]:
    with reading(path):
        if path.is_dir():
            found = list(_walk(path, ()))
            images, arrays = (
                [file for file in found if _has_suffix(file, s)] for s in (IMAGE_SUFFIXES, ARRAY_SUFFIXES)
            )
            if images and arrays:
                logging.getLogger("sennit").warning(
                    "%r and any other arrays beside the images are skipped.", str(arrays[0])
                )
            if images or arrays:
                return images or arrays
            raise DataError(f"{path} is a folder with no images or arrays in it ({_FORMATS}).")
        file, _ = split_member(path)
        if not file.exists():
            raise DataError(f"{file} does not exist.")
    if not _has_suffix(file, IMAGE_SUFFIXES + ARRAY_SUFFIXES):
        raise DataError(f"{path} has an unknown format. The known ones are {_FORMATS}.")
    return [path]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Visible files in the order of their names, following links unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    # The results of a run are not data, even if they were written into the data's folder.
    results = runs.FILES if runs.is_run(folder) else ()
    for name, is_folder in entries:
        if not name.startswith(".") and name != "__MACOSX" and name not in results:
            yield from _walk(folder / name, (*above, real)) if is_folder else [folder / name]


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.suffix.lower() in suffixes
