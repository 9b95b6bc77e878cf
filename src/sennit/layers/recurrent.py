"""Layers that run a recurrent cell along a sequence."""

from typing import Generic, Literal, Self, overload

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.stateful import private_copy, written
from sennit.core.traversal import flatten
from sennit.core.types import ArrayInput
from sennit.layers.cells import GRUCell, Hidden, LSTMCell, Pair, RNNCell, _Cell
from sennit.layers.weights import Activation, Bias, Initializer, building, glorot_uniform


class _Recurrence(Module, Generic[Hidden]):
    """A cell scanned along the last axis but one."""

    cell: _Cell[Hidden]
    reverse: bool

    @classmethod
    def _around(cls, cell: _Cell[Hidden], reverse: bool) -> Self:
        with building(cls) as layer:
            layer.cell = cell
            layer.reverse = bool(reverse)
        return layer

    @overload
    def __call__(
        self, x: ArrayInput, state: ArrayInput | None = ..., *, return_state: Literal[False] = ...
    ) -> Array: ...

    @overload
    def __call__(
        self, x: ArrayInput, state: ArrayInput | None = ..., *, return_state: Literal[True]
    ) -> tuple[Array, Hidden]: ...

    def __call__(
        self, x: ArrayInput, state: ArrayInput | None = None, *, return_state: bool = False
    ) -> Array | tuple[Array, Hidden]:
        """Run the cell over a sequence.

        Args:
            x: The inputs, of shape `(batch, time, n_in)`.
            state: The first state: `h`, or for an LSTM `(h, c)`, each of shape `(batch, n_hidden)`, or
                `(n_hidden,)` for the whole batch. Zeros by default.
            return_state: Whether to return the last state too.

        Returns:
            Every step's output, of shape `(batch, time, n_hidden)`. With `return_state`, that and the last state.
        """
        # The inputs of all steps go through one product, outside the loop.
        drives = self.cell._drive(self, x)
        if drives.ndim < 2:
            shape = (self.cell.input_weight.shape[0],)
            raise ValueError(f"{self.cell._label(self)} needs shape (batch, time, features), got shape {shape}.")
        first = self.cell._start(self, state, drives.shape[:-2], drives.dtype)
        outputs, last = _scan(self.cell, jnp.moveaxis(drives, -2, 0), first, self.reverse)
        outputs = jnp.moveaxis(outputs, 0, -2)
        return (outputs, last) if return_state else outputs


def _scan(cell: _Cell[Hidden], drives: Array, first: Hidden, reverse: bool) -> tuple[Array, Hidden]:
    """The outputs and the last state. The loop also carries the cell's `State`, as of a `Dropout` in its activation."""
    flat = flatten(cell)
    written_slots: set[int] = set()

    def step(carry: tuple[Hidden, dict[int, Array]], drive: Array) -> tuple[tuple[Hidden, dict[int, Array]], Array]:
        hidden, states = carry
        arrays = [states.get(slot, array) for slot, array in enumerate(flat.arrays)]
        with private_copy(flat.layout, arrays) as copy:
            output, hidden = copy.build()._step(drive, hidden)
        writes = written(copy)
        written_slots.update(writes)
        return (hidden, states | writes), output

    states = {index: flat.arrays[index] for index, slot in enumerate(flat.layout.slots) if slot.is_state}
    (last, states), outputs = jax.lax.scan(step, (first, states), drives, reverse=reverse)
    for slot in written_slots:
        flat.cells[slot].write(states[slot])
    return outputs, last


class RNN(_Recurrence[Array]):
    """An `RNNCell` run over a sequence: `hₜ = activation(xₜ @ input_weight + hₜ₋₁ @ hidden_weight + bias)`.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        activation: A function or a layer. A `Dropout` in it draws a new mask at every step.
        bias: True for a bias of zeros, False for none, or a `Param` to share.
        reverse: Whether to start at the last step. Each output stays beside its input.
        init: Draws `cell.input_weight`. Glorot uniform by default.
        hidden_init: Draws `cell.hidden_weight`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
        >>> outputs, h = sn.RNN(3, 5)(jnp.ones((2, 7, 3)), return_state=True)
        >>> outputs.shape, h.shape
        ((2, 7, 5), (2, 5))
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        activation: Activation = jnp.tanh,
        *,
        bias: Bias = True,
        reverse: bool = False,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: Array | None = None,
    ) -> None:
        self.cell = RNNCell(n_in, n_hidden, activation, bias=bias, init=init, hidden_init=hidden_init, key=key)
        self.reverse = bool(reverse)

    @classmethod
    def from_weights(
        cls,
        input_weight: Variable,
        hidden_weight: Variable,
        bias: Bias = True,
        activation: Activation = jnp.tanh,
        *,
        reverse: bool = False,
    ) -> Self:
        """Build a layer around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_hidden,)`.
            activation: A function or a layer.
            reverse: Whether to start at the last step.

        Returns:
            A layer that is tied to every other user of those parameters.
        """
        return cls._around(RNNCell.from_weights(input_weight, hidden_weight, bias, activation), reverse)


class LSTM(_Recurrence[Pair]):
    """An `LSTMCell` run over a sequence. Its state is a pair `(h, c)`.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        bias: True for a bias of zeros, False for none, or a `Param` to share.
        reverse: Whether to start at the last step. Each output stays beside its input.
        init: Draws `cell.input_weight`. Glorot uniform by default.
        hidden_init: Draws `cell.hidden_weight`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
        >>> sn.LSTM(3, 5)(jnp.ones((2, 7, 3))).shape
        (2, 7, 5)
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        bias: Bias = True,
        reverse: bool = False,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: Array | None = None,
    ) -> None:
        self.cell = LSTMCell(n_in, n_hidden, bias=bias, init=init, hidden_init=hidden_init, key=key)
        self.reverse = bool(reverse)

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, *, reverse: bool = False
    ) -> Self:
        """Build a layer around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, 4·n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, 4·n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(4·n_hidden,)`.
            reverse: Whether to start at the last step.

        Returns:
            A layer that is tied to every other user of those parameters.
        """
        return cls._around(LSTMCell.from_weights(input_weight, hidden_weight, bias), reverse)


class GRU(_Recurrence[Array]):
    """A `GRUCell` run over a sequence.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        bias: True for biases of zeros, False for none, or a `Param` to share.
        reverse: Whether to start at the last step. Each output stays beside its input.
        init: Draws `cell.input_weight`. Glorot uniform by default.
        hidden_init: Draws `cell.hidden_weight`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
        >>> both_ways = sn.Parallel(jnp.concatenate, sn.GRU(3, 5), sn.GRU(3, 5, reverse=True))
        >>> both_ways(jnp.ones((2, 7, 3))).shape
        (2, 7, 10)
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        bias: Bias = True,
        reverse: bool = False,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: Array | None = None,
    ) -> None:
        self.cell = GRUCell(n_in, n_hidden, bias=bias, init=init, hidden_init=hidden_init, key=key)
        self.reverse = bool(reverse)

    @classmethod
    def from_weights(
        cls,
        input_weight: Variable,
        hidden_weight: Variable,
        bias: Bias = True,
        hidden_bias: Bias = None,
        *,
        reverse: bool = False,
    ) -> Self:
        """Build a layer around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, 3·n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, 3·n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(3·n_hidden,)`.
            hidden_bias: As for `GRUCell.from_weights`.
            reverse: Whether to start at the last step.

        Returns:
            A layer that is tied to every other user of those parameters.
        """
        return cls._around(GRUCell.from_weights(input_weight, hidden_weight, bias, hidden_bias), reverse)
