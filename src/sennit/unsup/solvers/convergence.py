"""Telling the user that a solver stopped short, also from compiled code."""

import inspect
import warnings
from typing import Any

import jax

from sennit.core.arrays import is_traced

# Iterations are counted in 32 bits, so a greater limit means none.
MOST_ITERATIONS = 1 << 30


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance."""


def warn_unless(converged: Any, message: str) -> None:
    """Python shows a warning once for each line, so it must name the user's line and not one of ours."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("sennit", "jax"):
        frame = frame.f_back
    file, line, module = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    shown = frame.f_globals.setdefault("__warningregistry__", {})

    def check(converged: Any) -> None:
        if not converged:
            warnings.warn_explicit(message, ConvergenceWarning, file, line, module, shown)

    jax.debug.callback(check, converged) if is_traced(converged) else check(converged)
