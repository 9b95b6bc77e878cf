"""Names for the kinds of value that Sennit's functions take."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from jax.typing import ArrayLike


class ConvertsToArray(Protocol):
    """Such as a `Param`, or a table."""

    def __array__(self) -> Any: ...


ArrayInput: TypeAlias = ArrayLike | ConvertsToArray | Sequence[Any]
"""An array, a number, a nested list or a `Param`."""

PyTree: TypeAlias = Any
"""A module, an array, or any nesting of containers around those. Python's types cannot say more."""

Model = TypeVar("Model")
"""A `PyTree` that a function gives back with the same type."""
