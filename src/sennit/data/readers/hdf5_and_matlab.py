"""HDF5 files, through h5py, and MATLAB's `.mat` files: through SciPy, or as HDF5 from version 7.3 on."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import scipy.io
import scipy.sparse

from sennit.data.errors import DataError, library
from sennit.data.stored import Header, StoredArray, choose_member, require_numbers, stretches, unpacked

if TYPE_CHECKING:
    from h5py import Dataset, File

_NUMBERS = {"double", "single", "logical", "sparse"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}


def open_hdf5(path: Path, member: str | None = None) -> StoredArray:
    """Find one dataset. A chunked or compressed one is unpacked into a temporary file."""
    h5py = library("h5py", "hdf5", path)
    with h5py.File(path, "r", locking=False) as file:
        found = _datasets_in(file, h5py.Dataset)
        shapes = {name: dataset.shape or () for name, dataset in found.items()}
        dataset = found[choose_member(path, shapes, member and member.lstrip("/"))]
        require_numbers(path, dataset.shape or (), dataset.dtype)
        header = Header(dataset.shape, "C", dataset.dtype)
        start = dataset.id.get_offset()
        is_as_in_memory = dataset.id.get_storage_size() and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        if start is not None and is_as_in_memory:
            return StoredArray(path, start, *header)
        blocks = (dataset[rows] for rows in stretches(dataset.shape, dataset.chunks))
        return unpacked(blocks, dataset.shape[1:], dataset.dtype)


def _datasets_in(file: "File", dataset_type: type) -> dict[str, "Dataset"]:
    """Every dataset, by its path in the file."""
    found = {}

    def note(name: str, item: "Dataset") -> None:
        if isinstance(item, dataset_type):
            found[name] = item

    file.visititems(note)
    return found


def open_matlab(path: Path, member: str | None = None) -> StoredArray:
    """Unpack one variable into a temporary file, in the shape that it has in MATLAB."""
    with path.open("rb") as file:
        major, _ = scipy.io.matlab.matfile_version(file)
        if major >= 2:
            return _open_newer(path, member)
        shapes = {name: shape for name, shape, kind in scipy.io.whosmat(file) if kind in _NUMBERS}
        name = _choose(path, shapes, member)
        array = scipy.io.loadmat(file, variable_names=[name])[name]
    require_numbers(path, array.shape, array.dtype)
    if scipy.sparse.issparse(array):
        array = array.tocsr()
        blocks = (array[rows].toarray() for rows in stretches(array.shape))
    else:
        blocks = (array[rows] for rows in stretches(array.shape))
    return unpacked(blocks, array.shape[1:], array.dtype)


def _open_newer(path: Path, member: str | None) -> StoredArray:
    """These are HDF5 files in which each array's axes are in reverse order."""
    h5py = library("h5py", "hdf5", path)
    with h5py.File(path, "r", locking=False) as file:
        found = _datasets_in(file, h5py.Dataset)
        shapes = {
            name: dataset.shape[::-1]
            for name, dataset in found.items()
            if not name.startswith("#") and bytes(dataset.attrs.get("MATLAB_class", b"")).decode() in _NUMBERS
        }
        name = _choose(path, shapes, member)
        dataset, shape = found[name], shapes[name]
        require_numbers(path, shape, dataset.dtype)
        blocks = (dataset[..., rows].T for rows in stretches(shape, dataset.chunks and dataset.chunks[::-1]))
        return unpacked(blocks, shape[1:], dataset.dtype)


def _choose(path: Path, shapes: Mapping[str, tuple[int, ...]], member: str | None) -> str:
    """In MATLAB even a number has two axes, so numbers and vectors are passed over here."""
    if not shapes:
        raise DataError(f"{path} holds no plain array of numbers. Save a table as CSV, or convert it with table2array.")
    matrices = [name for name, shape in shapes.items() if sum(size > 1 for size in shape) >= 2]
    if member is None and len(matrices) == 1:
        return matrices[0]
    return choose_member(path, shapes, member)
