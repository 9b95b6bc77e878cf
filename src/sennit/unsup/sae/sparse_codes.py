"""Codes as a list of entries, and a dense layer's products with them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from sennit.layers.dense import Dense
from sennit.unsup.solvers.sparse_products import row_products, weighted_rows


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

    def todense(self) -> Array:
        """The codes with their zeros.

        Returns:
            An array of `shape`.
        """
        matrix = jnp.zeros((math.prod(self.shape[:-1]), self.shape[-1]), self.values.dtype)
        return matrix.at[self.rows, self.units].set(self.values, unique_indices=True).reshape(self.shape)


def is_plain_dense(layer: object) -> bool:
    """Whether a layer is x @ weight + bias and no more, so that single entries of it can be computed."""
    if not isinstance(layer, Dense) or type(layer) is not Dense:
        return False
    is_real = jnp.issubdtype(layer.weight.dtype, jnp.floating)
    return is_real and layer.activation is None and not layer.weight.pattern and layer.weight.ndim == 2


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


@jax.custom_jvp
def known_entries(values: Array, x: Array, weight: Array, bias: Array | None, rows: Array, units: Array) -> Array:
    """Some entries of `x @ weight.T + bias`, whose `values` are known, with the derivative of those entries alone."""
    return values


@known_entries.defjvp
def _derivative(arguments: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    values, x, weight, bias, rows, units = arguments
    _, x_change, weight_change, bias_change, _, _ = tangents
    change = row_products(x_change, weight, rows, units) + row_products(x, weight_change, rows, units)
    if bias is not None:
        change += bias_change[units]
    return known_entries(*arguments), change.astype(values.dtype)
