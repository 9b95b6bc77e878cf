"""The table from a file's extension to its reader."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.readers.arrays import open_npy, open_npz, open_safetensors, open_wav
from sennit.data.readers.delimited import open_delimited
from sennit.data.readers.excel import open_excel
from sennit.data.readers.hdf5_and_matlab import open_hdf5, open_matlab
from sennit.data.readers.parquet import open_parquet
from sennit.data.sources import ImageSource, Opened, RowSource
from sennit.data.stored import require_numbers

Family = Literal["images", "arrays", "datasets", "tables", "workbooks", "sounds", "text"]
FAMILIES: tuple[Family, ...] = get_args(Family)
"""A folder stands for its files of the first of these that it has any of."""


class Format(NamedTuple):
    """`read(path)` opens a file. If the format `has_members`, `read(path, name)` opens one of the arrays in it."""

    read: Callable[..., RowSource | ImageSource]
    family: Family
    has_members: bool = False


def _read_pictures(path: Path) -> ImageSource:
    from sennit.data.pictures.loading import Pictures  # The decoders are slow to import.

    return Pictures(path)


FORMATS = {
    ".png": Format(_read_pictures, "images"),
    ".jpg": Format(_read_pictures, "images"),
    ".jpeg": Format(_read_pictures, "images"),
    ".jfif": Format(_read_pictures, "images"),
    ".tif": Format(_read_pictures, "images"),
    ".tiff": Format(_read_pictures, "images"),
    ".webp": Format(_read_pictures, "images"),
    ".bmp": Format(_read_pictures, "images"),
    ".gif": Format(_read_pictures, "images"),
    ".ppm": Format(_read_pictures, "images"),
    ".pgm": Format(_read_pictures, "images"),
    ".pbm": Format(_read_pictures, "images"),
    ".npy": Format(open_npy, "arrays"),
    ".npz": Format(open_npz, "arrays", has_members=True),
    ".safetensors": Format(open_safetensors, "arrays", has_members=True),
    ".h5": Format(open_hdf5, "datasets", has_members=True),
    ".hdf5": Format(open_hdf5, "datasets", has_members=True),
    ".mat": Format(open_matlab, "datasets", has_members=True),
    ".csv": Format(open_delimited, "tables"),
    ".tsv": Format(open_delimited, "tables"),
    ".parquet": Format(open_parquet, "tables"),
    ".xlsx": Format(open_excel, "workbooks", has_members=True),
    ".xlsm": Format(open_excel, "workbooks", has_members=True),
    ".wav": Format(open_wav, "sounds"),
    ".txt": Format(open_delimited, "text"),
}
_REPAIRS = dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save it as .xlsx, or as 'CSV UTF-8'.")


def register_reader(
    extension: str, reader: Callable[[Path], RowSource | ImageSource], *, family: Family = "arrays"
) -> None:
    """Teach `open_data`, `Rows` and the command line another format, for the rest of this process.

    Args:
        extension: The last suffix of the format's files, such as `".fits"`. Its case does not matter.
        reader: A function from a path to a `RowSource`, such as a NumPy array, or to an `ImageSource`. Whatever it
            raises reaches the user as a `DataError` that names the file.
        family: Which files these are taken together with when a folder is walked: `"images"`,
            `"arrays"`, `"datasets"`, `"tables"`, `"workbooks"`, `"sounds"` or `"text"`. A folder stands for the
            first of those that it holds.

    Raises:
        ValueError: If the extension already has another reader.
    """
    if not re.fullmatch(r"\.[^./\\:]+", extension):
        raise ValueError(f"An extension is a dot and one word, such as '.fits', not {extension!r}.")
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    if not callable(reader):
        raise TypeError(f"A reader is a function of a path, not {reader!r}.")
    wanted = Format(reader, family)
    if FORMATS.setdefault(extension.lower(), wanted) != wanted:
        raise ValueError(f"{extension} files already have a reader. Give yours another extension.")


def split_member(path: Path) -> tuple[Path, str | None]:
    """The file and the array's name in `FILE.npz:name`."""
    containers = "|".join(re.escape(extension) for extension, known in FORMATS.items() if known.has_members)
    match = re.fullmatch(rf"(.+?(?:{containers})):(.+)", str(path), re.IGNORECASE)
    if match and not path.exists():
        return Path(match[1]), match[2]
    return path, None


def format_of(file: Path) -> Format:
    """The row of the table for this file's extension."""
    if file.suffix.lower() not in FORMATS:
        repair = _REPAIRS.get(file.suffix.lower(), f"The known ones are {' '.join(FORMATS)}.")
        raise DataError(f"{file} has an unknown format. {repair}")
    return FORMATS[file.suffix.lower()]


def open_file(path: str | os.PathLike[str]) -> Opened:
    """One file, or one array in it, as its reader opens it."""
    name = str(path)
    file, member = split_member(Path(path))
    read = format_of(file).read
    with reading(name):
        source = read(file) if member is None else read(file, member)
    return checked(name, source)


def checked(name: str, source: object) -> Opened:
    """A source of pictures, or of real numbers with two or more axes."""
    if isinstance(source, ImageSource):
        return Opened(name, source)
    if not isinstance(source, RowSource):
        raise DataError(f"The reader of {name} gave a {type(source).__name__}, not a RowSource or an ImageSource.")
    require_numbers(name, source.shape, source.dtype)
    return Opened(name, _OneChannel(source) if len(source.shape) == 1 else source)


class _OneChannel:
    """A 1-D array as a matrix of one column."""

    def __init__(self, source: RowSource) -> None:
        self._source = source
        self.shape = (source.shape[0], 1)
        self.dtype = source.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._source[index][:, None]
