"""Libraries that only some formats need."""

import importlib
from pathlib import Path
from types import ModuleType

from sennit.data.errors import DataError


def library(name: str, extra: str, path: Path) -> ModuleType:
    """The module `name`, which Sennit's `extra` installs, for the file at `path`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DataError(f"{path} needs {name}, from Sennit's {extra} extra. Run: pip install {name}") from None
