"""The one error that a user's data can cause."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

_DECODER_LOGS = ("tifffile", "imagecodecs", "PIL.TiffImagePlugin")


class DataError(ValueError):
    """Data that cannot be used. The message is one line, which names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a decoder's failure on the file `name` into a `DataError`, and silence its lesser remarks."""

    def raise_logged_error(record: logging.LogRecord) -> bool:
        # tifffile only logs that a file ends early, and goes on with the pages that it has.
        if record.levelno >= logging.ERROR:
            raise ValueError(record.getMessage())
        return False

    logs = [logging.getLogger(log) for log in _DECODER_LOGS]
    for log in logs:
        log.addFilter(raise_logged_error)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Decoders raise almost any type on damaged input.
        cause = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
        raise DataError(f"{name} cannot be read: {cause}.") from error
    finally:
        for log in logs:
            log.removeFilter(raise_logged_error)
