"""What image decoders say in their logs."""

import contextlib
import logging
from collections.abc import Callable, Iterator

_LOGS = ("tifffile", "imagecodecs", "PIL.TiffImagePlugin")


@contextlib.contextmanager
def decoder_logs(is_fatal: Callable[[str], bool] = lambda message: False) -> Iterator[None]:
    """Silence the decoders, but raise a logged error if it `is_fatal`: some only log that a file ends early."""

    def judge(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and is_fatal(record.getMessage()):
            raise ValueError(record.getMessage())
        return False

    with contextlib.ExitStack() as stack:
        for log in map(logging.getLogger, _LOGS):
            log.addFilter(judge)
            stack.callback(log.removeFilter, judge)
        yield
