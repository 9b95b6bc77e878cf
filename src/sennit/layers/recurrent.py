"""Recurrent cells, and layers that run them along a sequence. The equations and gate order are PyTorch's."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.random import next_key
from sennit.devices.placement import on_device_of
from sennit.layers.dense import matmul
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    assemble,
    checked_activation,
    checked_bias,
    checked_weight,
    finish,
    glorot_uniform,
    new_weight,
    require_unstacked,
)


class _Cell(Module):
    """One step, split into the part that depends on the input alone and the part that needs the state."""

    _gates: ClassVar[int]
    _state_is_pair: ClassVar[bool] = False
    input_weight: Variable
    hidden_weight: Variable
    bias: Variable | None

    @classmethod
    def _new_weights(
        cls, n_in: int, n_hidden: int, init: Initializer, hidden_init: Initializer | None, key: jax.Array | None
    ) -> tuple[Variable, Variable]:
        require_sizes(cls.__name__, n_in=n_in, n_hidden=n_hidden)
        first, second = jax.random.split(next_key(key))
        width = cls._gates * n_hidden
        return new_weight((n_in, width), init, first), new_weight((n_hidden, width), hidden_init or init, second)

    @classmethod
    def _checked(cls, input_weight: Any, hidden_weight: Any, bias: Bias) -> dict[str, Any]:
        name = cls.__name__
        input_weight = checked_weight(name, input_weight, (2,), "input_weight")
        hidden_weight = checked_weight(name, hidden_weight, (2,), "hidden_weight")
        width = cls._gates * hidden_weight.shape[0]
        if input_weight.shape[1] != width or hidden_weight.shape[1] != width:
            raise ValueError(
                f"{name}: with {hidden_weight.shape[0]} hidden units both weights must have {width} columns, but "
                f"input_weight has shape {input_weight.shape} and hidden_weight {hidden_weight.shape}."
            )
        bias = checked_bias(name, bias, width, input_weight)
        return {"input_weight": input_weight, "hidden_weight": hidden_weight, "bias": bias}

    def _label(self, layer: Module) -> str:
        return f"{type(layer).__name__}({self.input_weight.shape[-2]}, {self.hidden_weight.shape[-2]})"

    def _drive(self, layer: Module, x: Any) -> jax.Array:
        """The input's contribution to every gate."""
        x = on_device_of(x, self.input_weight)
        require_unstacked(self._label(layer), self.input_weight, 2)
        n_in = self.input_weight.shape[0]
        if x.shape[-1:] != (n_in,):
            raise ValueError(f"{self._label(layer)} needs {n_in} features on the last axis, got shape {x.shape}.")
        return finish(matmul(x, self.input_weight), self.bias, None)

    def _start(self, layer: Module, state: Any, batch: tuple[int, ...], dtype: Any) -> Any:
        """The state with the batch's shape, and with the dtype that a step will give it."""
        shape = (*batch, self.hidden_weight.shape[0])
        if state is None:
            parts = [jnp.zeros(shape, dtype)] * (1 + self._state_is_pair)
        elif self._state_is_pair and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"{self._label(layer)}: the state must be a pair (h, c), not {type(state).__name__}.")
        else:
            parts = [on_device_of(part, self.hidden_weight) for part in (state if self._state_is_pair else [state])]
        for part in parts:
            if part.shape not in (shape, shape[-1:]):
                raise ValueError(
                    f"{self._label(layer)} needs a state of shape {shape}, or {shape[-1:]} for the whole batch, "
                    f"got shape {part.shape}."
                )
        dtype = jnp.result_type(dtype, *jax.tree.leaves(self), *parts)
        parts = [jnp.broadcast_to(part.astype(dtype), shape) for part in parts]
        return tuple(parts) if self._state_is_pair else parts[0]

    def _step(self, drive: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        raise NotImplementedError

    def __call__(self, x: Any, state: Any = None) -> tuple[jax.Array, Any]:
        drive = self._drive(self, x)
        return self._step(drive, self._start(self, state, drive.shape[:-1], drive.dtype))


class RNNCell(_Cell):
    """`h′ = activation(x @ input_weight + h @ hidden_weight + bias)`. A call returns `(output, state)`.

    >>> y, h = sn.RNNCell(3, 5)(jnp.ones((2, 3)))
    >>> h.shape
    (2, 5)
    """

    _gates = 1
    activation: Activation

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        activation: Activation = jnp.tanh,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: jax.Array | None = None,
    ) -> None:
        fields = self._checked(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias)
        vars(self).update(fields, activation=checked_activation("RNNCell", activation))

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, activation: Activation = jnp.tanh
    ) -> Self:
        """A cell around `Param`s of shapes `(n_in, n_hidden)` and `(n_hidden, n_hidden)`, dense or sparse."""
        fields = cls._checked(input_weight, hidden_weight, bias)
        return assemble(cls, **fields, activation=checked_activation("RNNCell", activation))

    def _step(self, drive: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        h = finish(drive + matmul(state, self.hidden_weight), None, self.activation)
        return h, h


class LSTMCell(_Cell):
    """`c′ = σ(f)·c + σ(i)·tanh(g)` and `h′ = σ(o)·tanh(c′)`. A call returns `(h′, (h′, c′))`.

    `i, f, g, o` are the four quarters of `x @ input_weight + h @ hidden_weight + bias`.

    >>> y, (h, c) = sn.LSTMCell(3, 5)(jnp.ones((2, 3)))
    >>> c.shape
    (2, 5)
    """

    _gates = 4
    _state_is_pair = True

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: jax.Array | None = None,
    ) -> None:
        vars(self).update(self._checked(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias))

    @classmethod
    def from_weights(cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True) -> Self:
        """A cell around `Param`s of shapes `(n_in, 4·n_hidden)` and `(n_hidden, 4·n_hidden)`."""
        return assemble(cls, **cls._checked(input_weight, hidden_weight, bias))

    def _step(self, drive: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        h, c = state
        i, f, g, o = jnp.split(drive + matmul(h, self.hidden_weight), 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h, (h, c)


class GRUCell(_Cell):
    """`h′ = (1 − z)·n + z·h`. A call returns `(output, state)`.

    With `x @ input_weight + bias` in thirds `xr, xz, xn` and `h @ hidden_weight` in thirds `hr, hz, hn`:
    `r = σ(xr + hr)`, `z = σ(xz + hz)` and `n = tanh(xn + r·(hn + hidden_bias))`.

    >>> y, h = sn.GRUCell(3, 5)(jnp.ones((2, 3)))
    >>> h.shape
    (2, 5)
    """

    _gates = 3
    hidden_bias: Variable | None

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: jax.Array | None = None,
    ) -> None:
        vars(self).update(self._with_biases(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias, None))

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, hidden_bias: Bias = None
    ) -> Self:
        """A cell around `Param`s of shapes `(n_in, 3·n_hidden)` and `(n_hidden, 3·n_hidden)`.

        Unless it is given, `hidden_bias` is zeros if there is a `bias`, and absent if there is none.
        """
        return assemble(cls, **cls._with_biases(input_weight, hidden_weight, bias, hidden_bias))

    @classmethod
    def _with_biases(cls, input_weight: Any, hidden_weight: Any, bias: Bias, hidden_bias: Bias) -> dict[str, Any]:
        fields = cls._checked(input_weight, hidden_weight, bias)
        if hidden_bias is None:
            hidden_bias = fields["bias"] is not None
        hidden_bias = checked_bias("GRUCell (hidden_bias)", hidden_bias, hidden_weight.shape[0], hidden_weight)
        return {**fields, "hidden_bias": hidden_bias}

    def _step(self, drive: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        xr, xz, xn = jnp.split(drive, 3, axis=-1)
        hr, hz, hn = jnp.split(matmul(state, self.hidden_weight), 3, axis=-1)
        r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        h = (1 - z) * jnp.tanh(xn + r * finish(hn, self.hidden_bias, None)) + z * state
        return h, h


class _Recurrence(Module):
    """A cell scanned along the last axis but one."""

    cell: _Cell
    reverse: bool

    def __call__(self, x: Any, state: Any = None, *, return_state: bool = False) -> Any:
        cell = self.cell
        # The inputs of all steps go through one product, outside the loop.
        drives = cell._drive(self, x)
        if drives.ndim < 2:
            raise ValueError(f"{cell._label(self)} needs shape (batch, time, features), got shape {jnp.shape(x)}.")
        state = cell._start(self, state, drives.shape[:-2], drives.dtype)
        state, outputs = jax.lax.scan(
            lambda carry, drive: cell._step(drive, carry)[::-1],
            state,
            jnp.moveaxis(drives, -2, 0),
            reverse=self.reverse,
        )
        outputs = jnp.moveaxis(outputs, 0, -2)
        return (outputs, state) if return_state else outputs


class RNN(_Recurrence):
    """An `RNNCell` run over `(batch, time, n_in)`, giving `(batch, time, n_hidden)`.

    A call takes an initial `state`, zeros by default, and with `return_state=True` returns
    `(outputs, final state)`. `reverse=True` starts at the last step, and keeps outputs beside their inputs.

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
        key: jax.Array | None = None,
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
        """A layer around `RNNCell.from_weights`."""
        cell = RNNCell.from_weights(input_weight, hidden_weight, bias, activation)
        return assemble(cls, cell=cell, reverse=bool(reverse))


class LSTM(_Recurrence):
    """An `LSTMCell` run over a sequence. It is called like `RNN`, and its state is a pair `(h, c)`.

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
        key: jax.Array | None = None,
    ) -> None:
        self.cell = LSTMCell(n_in, n_hidden, bias=bias, init=init, hidden_init=hidden_init, key=key)
        self.reverse = bool(reverse)

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, *, reverse: bool = False
    ) -> Self:
        """A layer around `LSTMCell.from_weights`."""
        return assemble(cls, cell=LSTMCell.from_weights(input_weight, hidden_weight, bias), reverse=bool(reverse))


class GRU(_Recurrence):
    """A `GRUCell` run over a sequence. It is called like `RNN`.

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
        key: jax.Array | None = None,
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
        """A layer around `GRUCell.from_weights`."""
        cell = GRUCell.from_weights(input_weight, hidden_weight, bias, hidden_bias)
        return assemble(cls, cell=cell, reverse=bool(reverse))
