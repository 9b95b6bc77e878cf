"""The one error that a user's data can cause, and the usual ways to it."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from types import ModuleType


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


def library(name: str, extra: str, path: object) -> ModuleType:
    """The module `name`, which Sennit's `extra` installs, for the file at `path`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DataError(f"{path} needs {name}, from Sennit's {extra} extra. Run: pip install {name}") from None


MISSING_HINT = "If values are missing, fill them first, or pass `missing=`."
