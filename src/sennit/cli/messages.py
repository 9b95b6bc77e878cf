"""Lines for the terminal."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator

_PLAIN_BRANCHES = str.maketrans("├└│─", "|`|-")
_ARGUMENT = re.compile(r"`([a-z_]+)=([^`]*)`")


def printable(text: str) -> str:
    """File names and the contents of files may hold control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def with_flags(text: str) -> str:
    """The library's messages name arguments, as in `batch_size=8`, where a command's user knows flags."""

    def flag(argument: re.Match[str]) -> str:
        name, value = argument[1].replace("_", "-"), argument[2].strip("'\"")
        if value == "False":
            return f"--no-{name}"
        return f"--{name}" if value in ("", "True") else f"--{name} {value}"

    return _ARGUMENT.sub(flag, text)


def say(text: str) -> None:
    """One line of news, on standard error."""
    print(printable(with_flags(text)), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """One line of warning, on standard error."""
    say(f"sennit: warning: {text}")


def show(lines: Iterable[str]) -> None:
    """A command's result, on standard output, in such characters as that can take."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(printable, lines))
    if not "├".encode(encoding, "ignore"):
        text = text.translate(_PLAIN_BRANCHES)
    print(text.encode(encoding, "backslashreplace").decode(encoding))


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (warn if record.levelno >= logging.WARNING else say)(record.getMessage())


@contextlib.contextmanager
def log_shown() -> Iterator[None]:
    """Show the news and the warnings that the library logs as the command's own."""
    log, handler = logging.getLogger("sennit"), _Lines(logging.INFO)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
