"""Recurrent cells, which take one step of a sequence. The equations and the order of the gates are PyTorch's."""

import abc
from typing import ClassVar, Generic, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from jax.typing import DTypeLike

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.random import next_key
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.layers import weights
from sennit.layers.weights import (
    Activation,
    Bias,
    Initializer,
    add_bias,
    as_input,
    building,
    glorot_uniform,
    matmul,
    require_features,
)

Pair: TypeAlias = tuple[Array, Array]
Hidden = TypeVar("Hidden", Array, Pair)
"""What a cell carries from one step to the next: `h`, or an LSTM's `(h, c)`."""


class _Cell(Module, Generic[Hidden]):
    """One step, split into the part that depends on the input alone and the part that needs the state.

    Errors name `caller`, which is the cell itself or the layer that runs it.
    """

    _gates: ClassVar[int]
    input_weight: Variable
    hidden_weight: Variable
    bias: Variable | None

    @classmethod
    def _new_weights(
        cls, n_in: int, n_hidden: int, init: Initializer, hidden_init: Initializer | None, key: Array | None
    ) -> tuple[Variable, Variable]:
        require_sizes(cls.__name__, n_in=n_in, n_hidden=n_hidden)
        input_key, hidden_key = jax.random.split(next_key(key))
        width = cls._gates * n_hidden
        input_weight = weights.new_weight((n_in, width), init, input_key)
        hidden_weight = weights.new_weight((n_hidden, width), hidden_init or init, hidden_key)
        return input_weight, hidden_weight

    def _set_up(self, input_weight: Variable, hidden_weight: Variable, bias: Bias) -> None:
        name = type(self).__name__
        self.input_weight = weights.checked_weight(name, input_weight, (2,), "input_weight")
        self.hidden_weight = weights.checked_weight(name, hidden_weight, (2,), "hidden_weight")
        n_hidden = hidden_weight.shape[0]
        width = self._gates * n_hidden
        if input_weight.shape[1] != width or hidden_weight.shape[1] != width:
            raise ValueError(
                f"{name}: with {n_hidden} hidden units both weights must have {width} columns, but "
                f"input_weight has shape {input_weight.shape} and hidden_weight {hidden_weight.shape}."
            )
        self.bias = weights.checked_bias(name, bias, (width,), input_weight)

    def _label(self, caller: Module) -> str:
        return f"{type(caller).__name__}({self.input_weight.shape[-2]}, {self.hidden_weight.shape[-2]})"

    def _drive(self, caller: Module, x: ArrayInput) -> Array:
        """The input's contribution to every gate."""
        x = as_input(x, self.input_weight)
        weights.require_unstacked(self._label(caller), self.input_weight, 2)
        require_features(self._label(caller), x, self.input_weight.shape[0])
        return add_bias(matmul(x, self.input_weight), self.bias)

    def _start_parts(
        self, caller: Module, parts: list[ArrayInput | None], batch: tuple[int, ...], dtype: DTypeLike
    ) -> list[Array]:
        """Each part of the state with the batch's shape, and with the dtype that a step will give it."""
        shape = (*batch, self.hidden_weight.shape[0])
        zeros = jnp.zeros(shape, dtype)
        arrays = [zeros if part is None else on_device_of(part, self.hidden_weight) for part in parts]
        for array in arrays:
            if array.shape not in (shape, shape[-1:]):
                raise ValueError(
                    f"{self._label(caller)} needs a state of shape {shape}, or {shape[-1:]} for the whole batch, "
                    f"got shape {array.shape}."
                )
        dtype = jnp.result_type(dtype, *weights.parameter_dtypes(self), self.hidden_weight.dtype, *arrays)
        return [jnp.broadcast_to(array.astype(dtype), shape) for array in arrays]

    @abc.abstractmethod
    def _start(self, caller: Module, state: ArrayInput | None, batch: tuple[int, ...], dtype: DTypeLike) -> Hidden:
        """The first state, for drives with these leading axes and this dtype."""

    @abc.abstractmethod
    def _step(self, drive: Array, state: Hidden) -> tuple[Array, Hidden]:
        """The output and the next state."""

    def __call__(self, x: ArrayInput, state: ArrayInput | None = None) -> tuple[Array, Hidden]:
        """Take one step.

        Args:
            x: The input, of shape `(batch, n_in)`.
            state: `h`, or for an LSTM `(h, c)`, each of shape `(batch, n_hidden)`, or `(n_hidden,)` for the whole
                batch. Zeros by default.

        Returns:
            The output, of shape `(batch, n_hidden)`, and the next state.
        """
        drive = self._drive(self, x)
        return self._step(drive, self._start(self, state, drive.shape[:-1], drive.dtype))


class RNNCell(_Cell[Array]):
    """`h′ = activation(x @ input_weight + h @ hidden_weight + bias)`.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        activation: A function or a layer, or None for a linear recurrence.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_hidden,)` to share.
        init: Draws `input_weight`, of shape `(n_in, n_hidden)`. Glorot uniform by default.
        hidden_init: Draws `hidden_weight`, of shape `(n_hidden, n_hidden)`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        self._set_up(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias)
        self.activation = weights.checked_activation("RNNCell", activation)

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, activation: Activation = jnp.tanh
    ) -> Self:
        """Build a cell around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(n_hidden,)`.
            activation: A function or a layer.

        Returns:
            A cell that is tied to every other user of those parameters.
        """
        with building(cls) as cell:
            cell._set_up(input_weight, hidden_weight, bias)
            cell.activation = weights.checked_activation("RNNCell", activation)
        return cell

    def _start(self, caller: Module, state: ArrayInput | None, batch: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._start_parts(caller, [state], batch, dtype)[0]

    def _step(self, drive: Array, state: Array) -> tuple[Array, Array]:
        h = weights.activate(drive + matmul(state, self.hidden_weight), self.activation)
        return h, h


class LSTMCell(_Cell[Pair]):
    """`c′ = σ(f)·c + σ(i)·tanh(g)` and `h′ = σ(o)·tanh(c′)`.

    `i, f, g, o` are the four quarters of `x @ input_weight + h @ hidden_weight + bias`. PyTorch's two biases are
    summed into this one.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        bias: True for a bias of zeros, False for none, or a `Param` of shape `(4·n_hidden,)` to share.
        init: Draws `input_weight`, of shape `(n_in, 4·n_hidden)`. Glorot uniform by default.
        hidden_init: Draws `hidden_weight`, of shape `(n_hidden, 4·n_hidden)`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
        >>> y, (h, c) = sn.LSTMCell(3, 5)(jnp.ones((2, 3)))
        >>> c.shape
        (2, 5)
    """

    _gates = 4

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        *,
        bias: Bias = True,
        init: Initializer = glorot_uniform,
        hidden_init: Initializer | None = None,
        key: Array | None = None,
    ) -> None:
        self._set_up(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias)

    @classmethod
    def from_weights(cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True) -> Self:
        """Build a cell around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, 4·n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, 4·n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(4·n_hidden,)`.

        Returns:
            A cell that is tied to every other user of those parameters.
        """
        with building(cls) as cell:
            cell._set_up(input_weight, hidden_weight, bias)
        return cell

    def _start(self, caller: Module, state: ArrayInput | None, batch: tuple[int, ...], dtype: DTypeLike) -> Pair:
        if state is None:
            state = (None, None)
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(f"{self._label(caller)}: the state must be a pair (h, c), not {type(state).__name__}.")
        h, c = self._start_parts(caller, list(state), batch, dtype)
        return h, c

    def _step(self, drive: Array, state: Pair) -> tuple[Array, Pair]:
        h, c = state
        i, f, g, o = jnp.split(drive + matmul(h, self.hidden_weight), 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return h, (h, c)


class GRUCell(_Cell[Array]):
    """`h′ = (1 − z)·n + z·h`, where `r = σ(xr + hr)`, `z = σ(xz + hz)` and `n = tanh(xn + r·(hn + hidden_bias))`.

    `xr, xz, xn` are the thirds of `x @ input_weight + bias`, and `hr, hz, hn` those of `h @ hidden_weight`. PyTorch's
    two biases are summed into `bias`, except for the last third of its `bias_hh`, which is `hidden_bias`.

    Args:
        n_in: The number of input features.
        n_hidden: The number of hidden units.
        bias: True for biases of zeros, False for none, or a `Param` of shape `(3·n_hidden,)` to share.
        init: Draws `input_weight`, of shape `(n_in, 3·n_hidden)`. Glorot uniform by default.
        hidden_init: Draws `hidden_weight`, of shape `(n_hidden, 3·n_hidden)`. By default, `init`.
        key: A random key for both. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        self._set_up(*self._new_weights(n_in, n_hidden, init, hidden_init, key), bias)
        self._set_hidden_bias(None)

    @classmethod
    def from_weights(
        cls, input_weight: Variable, hidden_weight: Variable, bias: Bias = True, hidden_bias: Bias = None
    ) -> Self:
        """Build a cell around existing parameters, dense or sparse.

        Args:
            input_weight: A `Param` of shape `(n_in, 3·n_hidden)`, or a view of one.
            hidden_weight: A `Param` of shape `(n_hidden, 3·n_hidden)`, or a view of one.
            bias: True for a bias of zeros, False for none, or a `Param` of shape `(3·n_hidden,)`.
            hidden_bias: The same, of shape `(n_hidden,)`. By default, zeros if there is a `bias`, and otherwise none.

        Returns:
            A cell that is tied to every other user of those parameters.
        """
        with building(cls) as cell:
            cell._set_up(input_weight, hidden_weight, bias)
            cell._set_hidden_bias(hidden_bias)
        return cell

    def _set_hidden_bias(self, hidden_bias: Bias) -> None:
        if hidden_bias is None:
            hidden_bias = self.bias is not None
        shape = self.hidden_weight.shape[:1]
        self.hidden_bias = weights.checked_bias("GRUCell (hidden_bias)", hidden_bias, shape, self.hidden_weight)

    def _start(self, caller: Module, state: ArrayInput | None, batch: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._start_parts(caller, [state], batch, dtype)[0]

    def _step(self, drive: Array, state: Array) -> tuple[Array, Array]:
        xr, xz, xn = jnp.split(drive, 3, axis=-1)
        hr, hz, hn = jnp.split(matmul(state, self.hidden_weight), 3, axis=-1)
        reset = sigmoid(xr + hr)
        update = sigmoid(xz + hz)
        candidate = jnp.tanh(xn + reset * add_bias(hn, self.hidden_bias))
        h = (1 - update) * candidate + update * state
        return h, h
