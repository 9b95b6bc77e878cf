"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Releasing the GIL lets threads share out the samples. The kernels are never given NaN.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "nnan", "arcp"}}


def kernel(function: Function, **options: bool) -> Function:
    """Compile on first use, and keep the result on disk if there is a place for it."""
    njit: Any = numba.njit
    try:
        return njit(function, cache=True, **(_OPTIONS | options))
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written to.
        return njit(function, **(_OPTIONS | options))


def kernel_for_nan(function: Function) -> Function:
    """For a function that must see NaN, and so cannot have fast arithmetic."""
    return kernel(function, fastmath=False)


def inner_kernel(function: Function) -> Function:
    """For a function that allocates nothing. Counting references to its arrays would cost more than its arithmetic."""
    return kernel(function, _nrt=False)


def inlined_kernel(function: Function) -> Function:
    """An `inner_kernel` that is called so often that passing its arrays, seven words each, would count."""
    return kernel(function, _nrt=False, forceinline=True)
