"""From the paths that a user names to one matrix or one sequence of images."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from sennit.data.errors import DataError
from sennit.data.folders import data_files
from sennit.data.formats import open_file
from sennit.data.images import Images
from sennit.data.memory import is_frame, open_object
from sennit.data.rows import Missing, Rows
from sennit.data.sequences import Sequences, may_be_sequences
from sennit.data.sources import ImageSource, Opened

_PHOTOS = ("camera.png", "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "grass.png")


def open_data(
    data: Any,
    *,
    rows: bool | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    missing: Missing = "error",
) -> Rows | Images:
    """Open files, folders or data in memory as the command line does. Values are read only when they are asked for.

    Args:
        data: One path or several. A folder is walked, and `FILE.npz:NAME` picks one array of a file. Or an array,
            a SciPy sparse matrix, a data frame of pandas or Polars, or a `RowSource`, each taken as its file would
            be. A 1-D array is one column. `Rows` and `Images` are returned as they are.
        rows: What an array of three or more axes holds. With True, every axis but the last counts rows, as in
            activations `(sequences, positions, width)`. With False it is a stack of images, and so it is by
            default, with a warning if it does not look like one.
        columns: The columns of a table to take, as for `Rows`.
        exclude: Columns to leave out.
        missing: What becomes of a row with an empty cell or NaN: `"error"`, `"skip"` or `"keep"`, as for `Rows`.

    Returns:
        `Rows` if every file holds a matrix or a table, or `Images` if every file holds pictures or a stack of them.

    Raises:
        DataError: If a file cannot be used, or the files are of both kinds.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/a.npy", np.zeros((2, 3)))
        ...     np.save(f"{folder}/b.npy", np.ones((5, 3)))
        ...     open_data(folder)[1:3].tolist()
        [[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]
    """
    if isinstance(data, Rows | Images):
        if columns is not None or exclude:
            raise ValueError("`columns=` and `exclude=` cannot change data that is already open. Open it with them.")
        return data
    files = open_sources(data, rows)
    if not files:
        raise DataError("No data files were named.")
    if rows:
        files = list(map(_as_matrix, files))
    matrices = [file for file in files if _is_matrix(file)]
    pictures = [file for file in files if not _is_matrix(file)]
    if matrices and pictures:
        raise DataError(
            f"{matrices[0].name} is a matrix, but {pictures[0].name} holds images. Give one kind or the other."
        )
    if matrices:
        return Rows(matrices, columns=columns, exclude=exclude, missing=missing)
    if columns is not None or exclude:
        raise DataError(f"{pictures[0].name} holds images, which have no columns to choose.")
    if missing == "skip":
        raise DataError(f"`missing=` is for matrices, but {pictures[0].name} holds images.")
    images = Images(pictures)
    if rows is None:
        _warn_if_no_picture(pictures[0])
    return images


def read_image(path: str | os.PathLike[str], *, color: bool, page: int = 0) -> np.ndarray:
    """One picture of one file, as `Images.read` gives it."""
    return Images([path]).read(page, color=color)


def bundled_photos() -> Images:
    """Six photos that are installed with scikit-image: camera, astronaut, chelsea, coffee, rocket and grass."""
    folder = Path(str(resources.files("skimage") / "data"))
    return Images(folder / name for name in _PHOTOS)


def open_sources(data: Any, rows: bool | None) -> list[Opened]:
    """Each file of `data`, before any columns are chosen. `open_data` takes the result."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, Iterable) and not (hasattr(data, "shape") or is_frame(data) or isinstance(data, Mapping)):
        data = list(data)
        if all(isinstance(file, Opened) for file in data):
            return data
        if all(isinstance(path, str | os.PathLike) for path in data):
            return [open_file(file) for file in data_files(data, rows=rows)]
    return [open_object(data)]


def _is_matrix(file: Opened) -> bool:
    return not isinstance(file.source, ImageSource) and len(file.source.shape) == 2


def _as_matrix(file: Opened) -> Opened:
    if isinstance(file.source, ImageSource) or _is_matrix(file):
        return file
    return Opened(file.name, Sequences(file.source))


def _warn_if_no_picture(file: Opened) -> None:
    if not isinstance(file.source, ImageSource) and may_be_sequences(file.source):
        logging.getLogger("sennit").warning(
            f"{file.name} of shape {file.source.shape} is read as grey pictures. If it is (sequences, positions, "
            "width), pass `rows=True`; if it is pictures, `rows=False` says so."
        )
