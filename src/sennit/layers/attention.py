"""Multi-head attention."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.random import next_key
from sennit.devices.placement import on_device_of
from sennit.layers.dense import Dense
from sennit.layers.dropout import Dropout
from sennit.layers.weights import (
    Bias,
    Initializer,
    assemble,
    checked_bias,
    checked_weight,
    glorot_uniform,
    new_weight,
)

_NAME = "MultiHeadAttention"
_PROJECTIONS = ("query", "key", "value", "output")


class MultiHeadAttention(Module):
    """`softmax(QKᵀ / √d) V` in each of `heads` heads of width `d = n / heads`, joined and projected.

    The four projections are the `Dense` layers `query`, `key`, `value` and `output`. `n_context` and
    `n_values` are the widths of the second and third inputs, if they differ from `n`. `dropout` acts on
    the attention weights.

    >>> attention = sn.MultiHeadAttention(8, heads=2, causal=True)
    >>> y, weights = attention(jnp.ones((1, 2, 8)), return_weights=True)
    >>> y.shape, weights[0, 0].tolist()
    ((1, 2, 8), [[1.0, 0.0], [0.5, 0.5]])
    """

    query: Dense
    key: Dense
    value: Dense
    output: Dense
    dropout: Dropout | None
    heads: int
    causal: bool

    def __init__(
        self,
        n: int,
        heads: int,
        *,
        n_context: int | None = None,
        n_values: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        init: Initializer = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        n_context = n if n_context is None else n_context
        n_values = n_context if n_values is None else n_values
        require_sizes(_NAME, n=n, n_context=n_context, n_values=n_values)
        *keys, last = jax.random.split(next_key(key), 5)
        weights = [new_weight((n_in, n), init, key) for n_in, key in zip((n, n_context, n_values, n), keys)]
        vars(self).update(_fields(weights, bias, heads, causal, dropout, last))

    @classmethod
    def from_weights(
        cls,
        query_weight: Variable,
        key_weight: Variable,
        value_weight: Variable,
        output_weight: Variable,
        bias: bool | Sequence[Bias] = True,
        *,
        heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        key: jax.Array | None = None,
    ) -> Self:
        """A layer around four `Param`s of shape `(in, out)`. `bias` is True, False or one bias for each."""
        weights = [query_weight, key_weight, value_weight, output_weight]
        return assemble(cls, **_fields(weights, bias, heads, causal, dropout, key))

    def __call__(
        self,
        x: Any,
        context: Any = None,
        values: Any = None,
        *,
        mask: Any = None,
        causal: bool | None = None,
        return_weights: bool = False,
        key: jax.Array | None = None,
    ) -> Any:
        """Attend from `x` to `context` (by default `x`) and mix `values` (by default `context`).

        Each has shape `(batch, length, features)`. `mask` is True where a query may attend to a key, with
        shape `(queries, keys)`, `(batch, queries, keys)` or `(batch, heads, queries, keys)`; any of those axes
        may be 1. A query that may attend to nothing gets zero weights. `key` is a random key for dropout.
        """
        if key is not None and jnp.issubdtype(key.dtype, jnp.floating):
            raise TypeError(f"{_NAME}: key= is a random key for dropout. Pass the sequence to attend to as context=.")
        context = x if context is None else context
        values = context if values is None else values
        q = self._split_heads(self.query, x, "x")
        k = self._split_heads(self.key, context, "context")
        v = self._split_heads(self.value, values, "values")
        if q.shape[:-3] != k.shape[:-3] or k.shape[:-2] != v.shape[:-2]:
            raise ValueError(
                f"{_NAME} needs one batch size for all inputs and one length for context and values, "
                f"got shapes {jnp.shape(x)}, {jnp.shape(context)} and {jnp.shape(values)}."
            )
        # Scores overflow float16 easily.
        wide = jnp.result_type(q, k, jnp.float32)
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=wide) * q.shape[-1] ** -0.5
        allowed = self._allowed(scores.shape, mask, self.causal if causal is None else causal)
        if allowed is None:
            weights = jax.nn.softmax(scores)
        else:
            # A finite fill, so that a row with nothing allowed makes no NaN on its way to zero.
            weights = jnp.where(allowed, jax.nn.softmax(jnp.where(allowed, scores, jnp.finfo(wide).min)), 0)
        weights = weights.astype(v.dtype)
        if self.dropout is not None:
            weights = self.dropout(weights, key=key)
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, v)
        y = self.output(mixed.reshape(*mixed.shape[:-2], self.heads * v.shape[-1]))
        return (y, weights) if return_weights else y

    def _split_heads(self, projection: Dense, x: Any, name: str) -> jax.Array:
        x = on_device_of(x, projection.weight)
        n_in, n_out = projection.weight.shape[-2:]
        if x.ndim < 2 or x.shape[-1] != n_in:
            raise ValueError(f"{_NAME} needs {name} of shape (batch, length, {n_in}), got shape {x.shape}.")
        return projection(x).reshape(*x.shape[:-1], self.heads, n_out // self.heads)

    def _allowed(self, shape: tuple[int, ...], mask: Any, causal: bool) -> jax.Array | None:
        """Which scores count, with as many axes as the scores."""
        *batch, _, queries, keys = shape
        if mask is not None:
            mask = on_device_of(mask, self.query.weight)
            if mask.dtype != bool:
                raise TypeError(
                    f"{_NAME}: the mask must be boolean, True where attention is allowed, not {mask.dtype}."
                )
            given = mask.shape
            if mask.ndim == 2:
                mask = jnp.expand_dims(mask, range(len(shape) - 2))
            elif mask.ndim == len(shape) - 1:
                mask = jnp.expand_dims(mask, -3)
            if mask.ndim != len(shape) or any(size not in (1, full) for size, full in zip(mask.shape, shape)):
                raise ValueError(
                    f"{_NAME} needs a mask of shape {(queries, keys)}, {(*batch, queries, keys)} or {shape}, "
                    f"in which any axis may be 1, got shape {given}. For padding, pass is_real[:, None, :]."
                )
        if not causal:
            return mask
        if queries != keys:
            raise ValueError(
                f"{_NAME}: causal attention from {queries} queries to {keys} keys could align their starts or "
                "their ends. Pass causal=False and a mask."
            )
        earlier = jnp.expand_dims(jnp.tri(queries, dtype=bool), range(len(shape) - 2))
        return earlier if mask is None else mask & earlier


def _fields(
    weights: Sequence[Any], bias: Any, heads: int, causal: bool, dropout: float, key: jax.Array | None
) -> dict[str, Any]:
    require_sizes(_NAME, heads=heads)
    biases = [bias] * 4 if isinstance(bias, bool | None) else bias
    if not isinstance(biases, tuple | list) or len(biases) != 4:
        raise TypeError(f"{_NAME}: bias must be True, False, or four biases for {', '.join(_PROJECTIONS)}.")
    fields: dict[str, Any] = {}
    for name, weight, offset in zip(_PROJECTIONS, weights, biases):
        weight = checked_weight(_NAME, weight, (2,), f"{name} weight")
        fields[name] = Dense.from_weights(weight, checked_bias(f"{_NAME}.{name}", offset, weight.shape[1], weight))
    shapes = [weight.shape for weight in weights]
    (_, n_query), (_, n_key), (_, n_value), (n_mixed, _) = shapes
    if n_query != n_key or n_value != n_mixed:
        raise ValueError(
            f"{_NAME}: the query and key weights must have equal outputs, and the output weight must take the "
            f"value weight's outputs, but their shapes are {shapes}."
        )
    for width in (n_query, n_value):
        if width % heads:
            raise ValueError(f"{_NAME}: {width} features cannot be divided among {heads} heads.")
    dropping = Dropout(dropout, key=key) if dropout else None
    return {**fields, "dropout": dropping, "heads": int(heads), "causal": bool(causal)}
