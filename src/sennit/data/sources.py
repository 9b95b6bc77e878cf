"""The two things that a reader can make of a file."""

from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np


@runtime_checkable
class RowSource(Protocol):
    """An array that is read a few rows at a time. A NumPy array, a memory map or an HDF5 dataset is one as it stands.

    With two axes it is a matrix that has a sample in each row. With more, it is a stack of images.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""

    @property
    def dtype(self) -> np.dtype:
        """Any type of real number."""

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        """The rows `(n, ...)` at the `n` integers in `index`, which ascend and do not repeat."""


@runtime_checkable
class ImageSource(Protocol):
    """Pictures of any sizes, each decoded only when it is asked for."""

    def __len__(self) -> int:
        """The number of pictures."""

    def name(self, index: int, /) -> str:
        """What to call a picture in a message.

        Args:
            index: The picture's number, from 0.

        Returns:
            Its file, and its place in the file if that holds several.
        """

    def read(self, index: int, /) -> np.ndarray:
        """Decode a picture.

        Args:
            index: The picture's number, from 0.

        Returns:
            Floats `(h, w, 1)` or `(h, w, 3)`, in which white is 1 if there is a white. NaN marks a hole.
        """


Source = TypeVar("Source", bound=RowSource | ImageSource, covariant=True)


class Opened(NamedTuple, Generic[Source]):
    """What a reader made of a file, and the name by which the user knows that file."""

    name: str
    source: Source
