"""Codes as a list of entries, and the scores from which a sparsifier picks them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.types import ArrayInput
from sennit.devices.meshes import on_each_shard, shard_count
from sennit.layers.dense import Dense
from sennit.layers.weights import activate, add_bias, as_input
from sennit.unsup.solvers.sparse_products import row_products, rows_of, weighted_rows
from sennit.unsup.solvers.top_k import largest, largest_scores

# The filters, `(n_code, n_in)`, and the bias.
_Tables: TypeAlias = tuple[Array, Array | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseCodes:
    """Codes without their zeros, or with few of them. No place occurs twice.

    Attributes:
        rows: The row of each entry, `(entries,)`. Several leading axes count as one.
        units: The unit of each entry, `(entries,)`.
        values: The value of each entry, `(entries,)`.
        shape: That of the dense codes, `(..., n_code)`.
        is_even: Whether the entries lie row by row, as many for each. A GPU decodes such codes more quickly.
    """

    rows: Array
    units: Array
    values: Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    is_even: bool = dataclasses.field(default=False, metadata={"static": True})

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
        entries = dataclasses.replace(self.at(_row_numbers(units), units), is_even=True)
        return entries if signed else entries.with_values(jax.nn.relu(entries.values))

    def top_of_batch(self, k: int) -> SparseCodes:
        """The `k · rows` largest scores of the whole matrix. A negative one becomes 0.

        Args:
            k: How many entries a row gets on average.

        Returns:
            `rows · k` entries.
        """
        entries = self.at(*_largest_of_batch(self.matrix, k))
        return entries.with_values(jax.nn.relu(entries.values))

    def _values(self, rows: Array, units: Array) -> Array:
        return self._scores[rows, units]


class Bfloat16Dense(Dense):
    """A dense layer that rounds both factors of its product to bfloat16, and sums in float32."""

    def __call__(self, x: ArrayInput) -> Array:
        product = _bfloat16_product(as_input(x, self.weight), self.weight.value)
        return activate(add_bias(product, self.bias), self.activation)


class DenseScores(Scores):
    """The scores of a `Dense` layer that `is_plain_dense`, of which no more are computed or stored than must be.

    If the layer is cut into shards, each device scores and ranks its own units, and only its best ones travel.
    """

    def __init__(self, encoder: Dense, x: Array, centre: Array | None = None) -> None:
        n_in, n_code = encoder.weight.shape
        self._code_shape = (*x.shape[:-1], n_code)
        self._input = x.reshape(-1, n_in).astype(jnp.result_type(x, encoder.weight.dtype)), centre
        self._x = self._input[0] if centre is None else self._input[0] - centre[None]
        self._tables = encoder.weight.T.value, None if encoder.bias is None else encoder.bias.value
        self._is_rectified = encoder.activation is not None
        self._is_bfloat16 = isinstance(encoder, Bfloat16Dense)
        self.shape = (self._x.shape[0], n_code)

    @functools.cached_property
    def matrix(self) -> Array:
        return self._matrix(*jax.lax.stop_gradient((self._tables, self._x)))

    def top(self, k: int, *, signed: bool = False) -> SparseCodes:
        signed = signed and not self._is_rectified

        def choose(first: Array | int, tables: _Tables, x: Array) -> tuple[Array, Array]:
            count = min(k, len(tables[0]))
            if not (signed or self._is_bfloat16):
                units, values = largest_scores(x, *tables, count)
                return first + units, values
            scores = self._matrix(tables, x)
            units = largest(jnp.abs(scores) if signed else scores, None, count)
            return first + units, jnp.take_along_axis(scores, units, 1)

        def merge(*candidates: Array) -> list[Array]:
            units, values = map(jnp.hstack, candidates)
            places = largest(jnp.abs(values) if signed else values, None, k)
            return [jnp.take_along_axis(array, places, 1) for array in (units, values)]

        units, values = self._chosen(choose, merge)
        entries = self._entries(_row_numbers(units).ravel(), units.ravel(), values.ravel(), is_even=True)
        return entries if signed else entries.with_values(jax.nn.relu(entries.values))

    def top_of_batch(self, k: int) -> SparseCodes:
        def choose(first: Array | int, tables: _Tables, x: Array) -> tuple[Array, Array, Array]:
            scores = self._matrix(tables, x)
            rows, units = _largest_of_batch(scores, min(k, scores.shape[1]))
            return rows, first + units, scores[rows, units]

        def merge(*candidates: Array) -> list[Array]:
            # In the order of the whole matrix, which decides ties.
            rows, order = jax.lax.sort_key_val(candidates[0].ravel(), jnp.arange(candidates[0].size))
            units, values = (array.ravel()[order] for array in candidates[1:])
            (places,) = largest(values[None], None, k * self.shape[0])
            return [rows[places], units[places], values[places]]

        entries = self._entries(*self._chosen(choose, merge), is_even=False)
        return entries.with_values(jax.nn.relu(entries.values))

    def _chosen(self, choose: Callable[..., Any], merge: Callable[..., Any]) -> Any:
        arguments = jax.lax.stop_gradient((self._tables, self._x))
        if shard_count(self.shape[1]) == 1:
            return choose(0, *arguments)
        return merge(*on_each_shard(choose, self.shape[1], *arguments))

    def _matrix(self, tables: _Tables, x: Array) -> Array:
        filters, bias = tables
        scores = _bfloat16_product(x, filters.T) if self._is_bfloat16 else x @ filters.T
        scores = scores if bias is None else scores + bias[None]
        return jax.nn.relu(scores) if self._is_rectified else scores

    def _entries(self, rows: Array, units: Array, values: Array, *, is_even: bool) -> SparseCodes:
        values = _known_entries(is_even, values, *self._input, self._tables, rows, units)
        return SparseCodes(rows, units, values, self._code_shape, is_even)

    def _values(self, rows: Array, units: Array) -> Array:
        values = self._entries(rows, units, self.matrix[rows, units], is_even=False).values
        return jax.nn.relu(values) if self._is_rectified else values


def is_plain_dense(layer: object, *, may_rectify: bool = False) -> bool:
    """Whether a layer is x @ weight + bias and no more, so that single entries of it can be computed."""
    if not isinstance(layer, Dense) or type(layer) not in (Dense, Bfloat16Dense):
        return False
    is_real = jnp.issubdtype(layer.weight.dtype, jnp.floating)
    is_linear = layer.activation is None or (may_rectify and layer.activation is jax.nn.relu)
    return is_real and is_linear and not layer.weight.pattern and layer.weight.ndim == 2


def decode_entries(decoder: Dense, codes: SparseCodes) -> Array:
    """`decoder(codes.todense())`, for a plain dense layer."""
    n_code = decoder.weight.shape[0]
    if codes.shape[-1] != n_code:
        raise ValueError(f"The decoder needs codes of {n_code} units, but got shape {codes.shape}.")

    def decode(units: Array, atoms: Array, values: Array, rows: Array) -> Array:
        return weighted_rows(values, atoms, units, rows, math.prod(codes.shape[:-1]), codes.is_even)

    output = _summed_over_shards(decode, codes.units, decoder.weight.value, codes.values, codes.rows)
    if decoder.bias is not None:
        output += decoder.bias.value[None]
    return output.reshape(*codes.shape[:-1], output.shape[-1])


def _summed_over_shards(function: Callable[..., Array], units: Array, tables: Any, *others: Any) -> Array:
    """`function(units, tables, *others)`, to which units past the end of the tables must add nothing."""
    n_code = len(jax.tree.leaves(tables)[0])
    if shard_count(n_code) == 1:
        return function(units, tables, *others)

    def for_own_units(first: Array, tables: Any, units: Array, *others: Any) -> Array:
        return function(jnp.where(units < first, n_code, units - first), tables, *others)

    return on_each_shard(for_own_units, n_code, tables, units, *others).sum(0)


def _largest_of_batch(scores: Array, k: int) -> tuple[Array, Array]:
    """The rows and the units of the `k · rows` largest scores."""
    rows, n_code = scores.shape
    if isinstance(rows, int) and rows * n_code >= 1 << 31:
        raise ValueError(f"BatchTopK ranks at most 2³¹ scores, not {rows} rows of {n_code}. Use smaller batches.")
    return jnp.divmod(largest(scores.reshape(1, -1), None, rows * k)[0], n_code)


def _bfloat16_product(x: Array, weight: Array) -> Array:
    return jnp.matmul(x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _row_numbers(units: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, units.shape, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _known_entries(
    is_even: bool, values: Array, x: Array, centre: Array | None, tables: _Tables, rows: Array, units: Array
) -> Array:
    """Some entries of `(x − centre) @ filters.T + bias`, whose `values` are known, with only their derivative."""
    return values


@_known_entries.defjvp
def _derivative(is_even: bool, arguments: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    values, x, centre, (filters, _), rows, units = arguments
    _, x_change, centre_change, (filter_change, bias_change), _, _ = tangents
    if centre is not None:  # As a change of the bias, which spares a product for every entry.
        x, shift = x - centre[None], filters @ centre_change
        bias_change = -shift if bias_change is None else bias_change - shift

    def change(units: Array, tables: Any, x: Array, x_change: Array, rows: Array) -> Array:
        filters, filter_change, bias_change = tables
        total = row_products(x_change, filters, rows, units, is_even)
        total += row_products(x, filter_change, rows, units, is_even)
        return total if bias_change is None else total + rows_of(bias_change, units)

    total = _summed_over_shards(change, units, (filters, filter_change, bias_change), x, x_change, rows)
    return _known_entries(is_even, *arguments), total.astype(values.dtype)
