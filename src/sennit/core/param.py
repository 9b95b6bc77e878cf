"""`Param` and `State`: the only ways in which a module holds an array."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sennit.core.arrays import X64_SWITCH, is_array, is_inexact, is_traced, signature, snapshot, without_torch
from sennit.core.cell import Cell, Slot
from sennit.core.sparse import Pattern, is_sparse, split_sparse
from sennit.core.types import ArrayInput
from sennit.core.views import Step, View, apply_view, compose, describe_view, invert, view_shape

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO

_ARRAY_METHODS = frozenset(
    "all any argmax argmin astype at block_until_ready clip conj cumsum device devices dot flatten imag item "  # noqa: SIM905
    "max mean min prod ravel real round sharding squeeze std sum take tolist var".split()
)


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: operation(self.value, *map(value_of, others))


def _reflect(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: operation(other, self.value)


class Variable:
    """What `Param` and `State` have in common: a cell, seen through a view."""

    __slots__ = ("_cell", "_view")
    __array_priority__ = 101
    _cell: Cell
    _view: View

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda self: ((self._cell.array,), (self._cell.slot, self._view)),
            lambda static, leaves: variable(Cell(leaves[0], static[0]), static[1]),
        )

    def _hold(self, array: Any, slot: Slot) -> None:
        if isinstance(array, Variable):
            raise TypeError(
                f"{type(self).__name__}(p) of an existing parameter would be an untied copy. "
                "Use p itself for a tie, or sn.clone(p) for a copy."
            )
        if is_sparse(array):
            array, pattern = split_sparse(array)
            slot = slot._replace(pattern=pattern)
        if not isinstance(array, jax.Array):
            array = _converted(array)
        if jax.typeof(array).weak_type:  # It would turn strong at the first update and force a second compilation.
            array = array.astype(array.dtype)
        self._cell = Cell(array, slot)
        self._view = ()

    @property
    def value(self) -> Any:
        """The array, or the `BCOO` matrix of a sparse parameter."""
        pattern = self.pattern
        return pattern.matrix(self.stored) if pattern else apply_view(self.stored, self._view)

    @value.setter
    def value(self, new: Any) -> None:
        cell = self._cell
        new = new.data if is_sparse(new) else as_array(new)
        expected = cell.array.shape if cell.slot.pattern else self.shape
        if new.shape != expected:
            raise ValueError(f"Cannot write shape {new.shape} into a {type(self).__name__} of shape {expected}.")
        if new.dtype != self.dtype:
            if _kind(new.dtype) > _kind(self.dtype):
                raise TypeError(f"Cannot write {new.dtype} into a {type(self).__name__} of {self.dtype}.")
            new = new.astype(self.dtype)
        cell.write(new if cell.slot.pattern else apply_view(new, invert(self._view)))

    @property
    def stored(self) -> jax.Array:
        """The array before any view; of a sparse parameter, the vector of its stored values."""
        cell = self._cell
        array = cell.read()
        if isinstance(array, np.ndarray):  # As `jax.device_get` leaves a model.
            return jnp.asarray(array)
        if is_traced(array) and not (cell.slot.trainable or cell.written):
            return jax.lax.stop_gradient(array)
        return array

    @property
    def pattern(self) -> Pattern | None:
        """Where the values of a sparse parameter lie; None for a dense one."""
        pattern = self._cell.slot.pattern
        return pattern and pattern.viewed(self._view)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `value`."""
        shape, pattern = self._cell.array.shape, self._cell.slot.pattern
        if pattern:
            shape = shape[:-1] + pattern.shape
        return view_shape(shape, self._view)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `value`."""
        return self._cell.array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries, the zeros of a sparse parameter included."""
        return int(np.prod(self.shape))

    @property
    def T(self) -> Self:
        """A tied view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """A tied view with the axes permuted.

        Args:
            *axes: The new order, as for a NumPy array. By default, the reverse.

        Returns:
            The same parameter, seen in that order.
        """
        rank = self.ndim
        order = normalize_axis_tuple(_unpack(axes) or range(rank)[::-1], rank)
        if len(order) != rank:
            raise ValueError(f"transpose needs {rank} axes for shape {self.shape}, got {order}.")
        if order == tuple(range(rank)):
            return self
        return self._through(Step("transpose", tuple(axis - rank for axis in order)))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """A tied view with another shape.

        Args:
            *shape: The new shape, in which one length may be -1.

        Returns:
            The same parameter, seen in that shape.
        """
        new_shape = np.broadcast_to(False, self.shape).reshape(_unpack(shape)).shape
        return self if new_shape == self.shape else self._through(Step("reshape", new_shape, self.shape))

    def flip(self, axis: int | Sequence[int] | None = None) -> Self:
        """A tied view that runs backwards along some axes.

        Args:
            axis: One axis or several. By default, all.

        Returns:
            The same parameter, seen reversed.
        """
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        return self._through(Step("flip", tuple(sorted(index - self.ndim for index in axes))))

    def _through(self, step: Step) -> Self:
        return variable(self._cell, compose(self._view, (step,)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name) if name in _ARRAY_METHODS else object.__getattribute__(self, name)

    def __jax_array__(self) -> jax.Array:
        if self._cell.slot.pattern:
            raise TypeError("This parameter is sparse. Use its .value, a BCOO matrix, or .value.todense().")
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype, copy=copy)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __copy__(self) -> Self:
        return variable(Cell(self._cell.array, self._cell.slot), self._view)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({signature(self._cell.array)}){describe_view(self._view)}"

    __add__, __radd__ = _forward(operator.add), _reflect(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflect(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflect(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflect(operator.truediv)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflect(operator.floordiv)
    __mod__, __rmod__ = _forward(operator.mod), _reflect(operator.mod)
    __pow__, __rpow__ = _forward(operator.pow), _reflect(operator.pow)
    __matmul__, __rmatmul__ = _forward(operator.matmul), _reflect(operator.matmul)
    __neg__, __pos__, __abs__ = _forward(operator.neg), _forward(operator.pos), _forward(abs)
    __lt__, __le__, __eq__ = _forward(operator.lt), _forward(operator.le), _forward(operator.eq)
    __gt__, __ge__, __ne__ = _forward(operator.gt), _forward(operator.ge), _forward(operator.ne)
    __bool__, __int__, __float__ = _forward(bool), _forward(int), _forward(float)
    __getitem__, __len__ = _forward(operator.getitem), _forward(len)
    __hash__ = object.__hash__


class Param(Variable):
    """A trained array. The same `Param`, or a view of it, in two places is a tie.

    It works in arithmetic and in `jax.numpy` calls; `jax.lax` and `jax.nn` need `.value`.

    Args:
        array: Floating or complex values of any shape. Of a `BCOO` matrix, only the stored values are parameters.

    Example:
        >>> w = sn.Param(jnp.ones((2, 3)))
        >>> sn.ties(sn.Group(up=w, down=w.T))
        [['up', 'down']]
    """

    __slots__ = ()

    def __init__(self, array: "ArrayInput | BCOO") -> None:
        self._hold(array, Slot())
        if not is_inexact(self):
            raise TypeError(
                f"A Param must be floating or complex, not {self.dtype}. "
                "Convert it with .astype(float), or use sn.State for an array that is not trained."
            )

    @property
    def frozen(self) -> bool:
        """Whether training leaves this parameter alone."""
        return self._cell.slot.frozen


class State(Variable):
    """An array that is moved and saved with its model, but never trained.

    Assign to `.value` inside `sn.apply` or a `Trainer`.

    Args:
        array: The first value, of any shape and dtype. Later values must have the same shape.
        full_precision: Stay float32 when the model is cast to half precision.
    """

    __slots__ = ()

    def __init__(self, array: ArrayInput, *, full_precision: bool = False) -> None:
        self._hold(array, Slot(is_state=True, full_precision=full_precision))


def variable(cell: Cell, view: View = ()) -> Any:
    """The `Param` or `State` that shows `cell` through `view`."""
    result = object.__new__(State if cell.slot.is_state else Param)
    result._cell, result._view = cell, view
    return result


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, Variable) else value


def as_array(value: ArrayInput) -> jax.Array:
    """An input as a JAX array, which later changes to a NumPy array do not reach."""
    value = without_torch(value_of(value))
    return jnp.asarray(snapshot(value) if isinstance(value, np.ndarray) else value)


def is_bare(value: object) -> bool:
    """Whether it is a dense or sparse array that no `Param` or `State` holds."""
    return is_array(value) or is_sparse(value)


def bare_array_error(path: str, array: Any) -> TypeError:
    return TypeError(
        f"{path} is a bare array of shape {array.shape}, which would be neither trained nor tied. Write "
        "sn.Param(w) for a new parameter, other.weight.T for a tie, or sn.State(w) for an array that is not trained. "
        "Wrap another library's model in sn.Adopt."
    )


def _converted(values: Any) -> jax.Array:
    """As `jnp.array`, which may round, but without letting a value overflow."""
    if isinstance(values, np.ndarray):
        values = snapshot(values)
    with np.errstate(over="ignore"):
        array = jnp.array(values)
    if isinstance(values, np.ndarray) and array.dtype != values.dtype and not is_traced(array):
        found = np.asarray(array)
        overflowed = np.isfinite(values) & ~np.isfinite(found) if is_inexact(array) else found != values
        if overflowed.any():
            raise ValueError(f"The array holds values beyond the range of {array.dtype}. Rescale it, or {X64_SWITCH}.")
    return array


def _unpack(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Accept both `f(1, 0)` and `f((1, 0))`, as arrays do."""
    if len(arguments) == 1 and not isinstance(arguments[0], int | np.integer):
        return tuple(arguments[0] or ())
    return arguments


def _kind(dtype: Any) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex: a cast downwards loses more than precision."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.inexact, jnp.complexfloating))
