"""Telling which encoding a table in text was saved in."""

import codecs
import logging
from pathlib import Path

from sennit.data.errors import DataError

_CHARACTERS_AT_ONCE = 1 << 20


def encoding_of(path: Path) -> str:
    """One of those that spreadsheets write, in which the whole file can be read."""
    with path.open("rb") as file:
        mark = file.read(2)
    if mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        if _is_text_in("utf-16", path):
            return "utf-16"
    elif _is_text_in("utf-8-sig", path):
        return "utf-8-sig"
    elif _is_text_in("cp1252", path):
        # Digits are the same in every such code page, so a wrong guess spoils only names.
        logging.getLogger("sennit").warning(
            f"{path} is not UTF-8, and is read as Windows-1252. If its names look wrong, save it as 'CSV UTF-8'."
        )
        return "cp1252"
    raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8'.")


def _is_text_in(encoding: str, path: Path) -> bool:
    try:
        with path.open(encoding=encoding, newline="") as file:
            while text := file.read(_CHARACTERS_AT_ONCE):
                if "\0" in text:
                    return False
    except UnicodeError:
        return False
    return True
