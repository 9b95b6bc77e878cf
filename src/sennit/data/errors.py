"""The one error that a user's data can cause."""

import contextlib
import warnings
from collections.abc import Iterator


class DataError(ValueError):
    """Data that cannot be used.

    Args:
        message: The file and the cause. It is kept to one line.
    """

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a decoder's failure on the file `name` into a `DataError`, and silence its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Decoders raise almost any type on damaged input.
        cause = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
        raise DataError(f"{name} cannot be read: {cause}.") from error
