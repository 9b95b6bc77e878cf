"""HDF5 files, through h5py."""

from pathlib import Path
from typing import TYPE_CHECKING

from sennit.data.errors import library
from sennit.data.stored import Header, StoredArray, choose_member, require_numbers, stretches, unpacked

if TYPE_CHECKING:
    from h5py import Dataset, File


def open_hdf5(path: Path, member: str | None = None) -> StoredArray:
    """Find one dataset. A chunked or compressed one is unpacked into a temporary file."""
    h5py = library("h5py", "hdf5", path)
    with h5py.File(path, "r", locking=False) as file:
        found = datasets_in(file, h5py.Dataset)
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


def datasets_in(file: "File", dataset_type: type) -> dict[str, "Dataset"]:
    """Every dataset, by its path in the file."""
    found = {}

    def note(name: str, item: "Dataset") -> None:
        if isinstance(item, dataset_type):
            found[name] = item

    file.visititems(note)
    return found
