"""Errors that every folder raises."""

import numpy as np


class TieError(ValueError):
    """A tie between parameters cannot be kept. The message names both paths and the repair."""


def require_sizes(layer: str, **sizes: object) -> None:
    """Refuse any of the named arguments of `layer` that is not a positive integer."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{layer}: {name} must be a positive integer, got {size!r}.")
