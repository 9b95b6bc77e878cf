"""Errors that every folder raises."""

from typing import Any

import numpy as np


class TieError(ValueError):
    """A tie between parameters cannot be kept."""


def require_sizes(layer: str, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{layer}: {name} must be a positive integer, got {size!r}.")
