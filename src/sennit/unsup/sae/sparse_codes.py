"""Codes as a list of entries, and the scores from which a sparsifier picks them."""

import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from sennit.layers.dense import Dense
from sennit.unsup.solvers.sparse_products import row_products, weighted_rows
from sennit.unsup.solvers.top_k import largest, largest_scores


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseCodes:
    """Codes without their zeros, or with few of them. No place occurs twice.

    Attributes:
        rows: The row of each entry, `(entries,)`. Several leading axes count as one.
        units: The unit of each entry, `(entries,)`.
        values: The value of each entry, `(entries,)`.
        shape: That of the dense codes, `(..., n_code)`.
    """

    rows: Array
    units: Array
    values: Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def with_values(self, values: Array) -> Self:
        """The same places with other values.

        Args:
            values: `(entries,)`.

        Returns:
            Codes of the same shape.
        """
        return dataclasses.replace(self, values=values)

    def todense(self) -> Array:
        """The codes with their zeros.

        Returns:
            An array of `shape`.
        """
        matrix = jnp.zeros((math.prod(self.shape[:-1]), self.shape[-1]), self.values.dtype)
        return matrix.at[self.rows, self.units].set(self.values, unique_indices=True).reshape(self.shape)


class Scores:
    """An encoder's scores as a matrix, from which `Sparsifier.select` picks entries.

    Only the entries that are picked are differentiated, so with a `Dense` encoder the backward pass costs nothing for
    the other units.

    Args:
        scores: `(..., n_code)`. Every leading axis counts as rows.

    Attributes:
        shape: `(rows, n_code)`.

    Example:
        >>> scores = sn.unsup.Scores(jnp.array([[1.0, -5.0, 2.0]]))
        >>> scores.top(1).todense().tolist(), scores.at(jnp.array([0]), jnp.array([1])).values.tolist()
        ([[0.0, 0.0, 2.0]], [-5.0])
    """

    def __init__(self, scores: Array) -> None:
        self._code_shape = scores.shape
        self._scores = scores.reshape(-1, scores.shape[-1])
        self.shape = self._scores.shape

    @functools.cached_property
    def matrix(self) -> Array:
        """All the scores, `(rows, n_code)`, to choose by. They have no derivative."""
        return jax.lax.stop_gradient(self._scores)

    def at(self, rows: Array, units: Array) -> SparseCodes:
        """The scores at some places.

        Args:
            rows: Row numbers, which broadcast against `units`.
            units: Unit numbers. No pair of a row and a unit may occur twice.

        Returns:
            Those entries, with their derivative.
        """
        rows, units = (jnp.ravel(numbers) for numbers in jnp.broadcast_arrays(rows, units))
        return SparseCodes(rows, units, self._values(rows, units), self._code_shape)

    def top(self, k: int, *, signed: bool = False) -> SparseCodes:
        """The `k` largest scores of each row. This is quicker than choosing from `matrix`.

        Args:
            k: How many entries each row gets.
            signed: Rank the scores by magnitude and keep their signs. Otherwise a negative one becomes 0.

        Returns:
            `rows · k` entries, row by row.
        """
        units = largest(jnp.abs(self.matrix) if signed else self.matrix, None, k)
        entries = self.at(_row_numbers(units), units)
        return entries if signed else entries.with_values(jax.nn.relu(entries.values))

    def top_of_batch(self, k: int) -> SparseCodes:
        """The `k · rows` largest scores of the whole matrix. A negative one becomes 0.

        Args:
            k: How many entries a row gets on average.

        Returns:
            `rows · k` entries.
        """
        rows, n_code = self.shape
        if isinstance(rows, int) and rows * n_code >= 1 << 31:
            raise ValueError(f"BatchTopK ranks at most 2³¹ scores, not {rows} rows of {n_code}. Use smaller batches.")
        places = largest(self.matrix.reshape(1, -1), None, rows * k)[0]
        entries = self.at(*jnp.divmod(places, n_code))
        return entries.with_values(jax.nn.relu(entries.values))

    def _values(self, rows: Array, units: Array) -> Array:
        return self._scores[rows, units]


class DenseScores(Scores):
    """The scores of a `Dense` layer that `is_plain_dense`, of which no more are computed or stored than must be."""

    def __init__(self, encoder: Dense, x: Array) -> None:
        n_in, n_code = encoder.weight.shape
        self._code_shape = (*x.shape[:-1], n_code)
        self._x = x.reshape(-1, n_in)
        self._filters = encoder.weight.T.value
        self._bias = None if encoder.bias is None else encoder.bias.value
        self._is_rectified = encoder.activation is not None
        self.shape = (self._x.shape[0], n_code)

    @functools.cached_property
    def matrix(self) -> Array:
        x, filters, bias = jax.lax.stop_gradient((self._x, self._filters, self._bias))
        scores = x @ filters.T if bias is None else x @ filters.T + bias[None]
        return jax.nn.relu(scores) if self._is_rectified else scores

    def top(self, k: int, *, signed: bool = False) -> SparseCodes:
        if signed and not self._is_rectified:
            return super().top(k, signed=True)
        units, values = largest_scores(self._x, self._filters, self._bias, k)
        rows, units = _row_numbers(units).ravel(), units.ravel()
        values = _known_entries(values.ravel(), self._x, self._filters, self._bias, rows, units)
        return SparseCodes(rows, units, jax.nn.relu(values), self._code_shape)

    def _values(self, rows: Array, units: Array) -> Array:
        values = _known_entries(self.matrix[rows, units], self._x, self._filters, self._bias, rows, units)
        return jax.nn.relu(values) if self._is_rectified else values


def is_plain_dense(layer: object, *, may_rectify: bool = False) -> bool:
    """Whether a layer is x @ weight + bias and no more, so that single entries of it can be computed."""
    if not isinstance(layer, Dense) or type(layer) is not Dense:
        return False
    is_real = jnp.issubdtype(layer.weight.dtype, jnp.floating)
    is_linear = layer.activation is None or (may_rectify and layer.activation is jax.nn.relu)
    return is_real and is_linear and not layer.weight.pattern and layer.weight.ndim == 2


def decode_entries(decoder: Dense, codes: SparseCodes) -> Array:
    """`decoder(codes.todense())`, for a plain dense layer."""
    n_code = decoder.weight.shape[0]
    if codes.shape[-1] != n_code:
        raise ValueError(f"The decoder needs codes of {n_code} units, but got shape {codes.shape}.")
    count = math.prod(codes.shape[:-1])
    output = weighted_rows(codes.values, decoder.weight.value, codes.units, codes.rows, count)
    if decoder.bias is not None:
        output += decoder.bias.value[None]
    return output.reshape(*codes.shape[:-1], output.shape[-1])


def _row_numbers(units: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, units.shape, 0)


@jax.custom_jvp
def _known_entries(values: Array, x: Array, weight: Array, bias: Array | None, rows: Array, units: Array) -> Array:
    """Some entries of `x @ weight.T + bias`, whose `values` are known, with the derivative of those entries alone."""
    return values


@_known_entries.defjvp
def _derivative(arguments: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    values, x, weight, bias, rows, units = arguments
    _, x_change, weight_change, bias_change, _, _ = tangents
    change = row_products(x_change, weight, rows, units) + row_products(x, weight_change, rows, units)
    if bias is not None:
        change += bias_change[units]
    return _known_entries(*arguments), change.astype(values.dtype)
