"""Lines for the terminal."""

import sys


def printable(text: str) -> str:
    """File names and the contents of files may hold control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
