"""Multi-head attention."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, overload

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable
from sennit.core.random import next_key
from sennit.core.types import ArrayInput
from sennit.layers.dense import Dense
from sennit.layers.dropout import Dropout
from sennit.layers.weights import (
    Bias,
    Initializer,
    as_input,
    building,
    checked_bias,
    checked_weight,
    glorot_uniform,
    new_weight,
)

_NAME = "MultiHeadAttention"
_PROJECTIONS = ("query", "key", "value", "output")


class MultiHeadAttention(Module):
    """`softmax(QKᵀ / √d) V` in each of `heads` heads of width `d = n / heads`, joined and projected.

    The four projections are the `Dense` layers `query`, `key`, `value` and `output`. Scores are computed in at
    least float32.

    Args:
        n: The number of features of the input and of the output.
        heads: The number of heads, which must divide `n`.
        n_context: The number of features of the sequence that is attended to. By default, `n`.
        n_values: The number of features of the sequence that is mixed. By default, `n_context`.
        causal: Whether a position attends only to itself and to earlier ones.
        dropout: The probability of dropping an attention weight in training mode.
        bias: Whether the projections have biases.
        init: Draws the four weights. Glorot uniform by default.
        key: A random key for `init` and for dropout. By default, the next of `sn.seed`'s stream.

    Example:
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
        key: Array | None = None,
    ) -> None:
        if n_context is None:
            n_context = n
        if n_values is None:
            n_values = n_context
        require_sizes(_NAME, n=n, n_context=n_context, n_values=n_values)
        *weight_keys, dropout_key = jax.random.split(next_key(key), 5)
        widths = (n, n_context, n_values, n)
        weights = [new_weight((width, n), init, weight_key) for width, weight_key in zip(widths, weight_keys)]
        self._set_up(weights, bias, heads, causal, dropout, dropout_key)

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
        key: Array | None = None,
    ) -> Self:
        """Build a layer around four existing parameters, or views of them.

        Args:
            query_weight: A `Param` of shape `(n, heads·d)`.
            key_weight: A `Param` of shape `(n_context, heads·d)`.
            value_weight: A `Param` of shape `(n_values, heads·e)`.
            output_weight: A `Param` of shape `(heads·e, n_out)`.
            bias: True, False, or one bias for each of the four.
            heads: The number of heads.
            causal: Whether a position attends only to itself and to earlier ones.
            dropout: The probability of dropping an attention weight in training mode.
            key: A random key for dropout.

        Returns:
            A layer that is tied to every other user of those parameters.
        """
        with building(cls) as layer:
            layer._set_up([query_weight, key_weight, value_weight, output_weight], bias, heads, causal, dropout, key)
        return layer

    def _set_up(
        self,
        weights: Sequence[Variable],
        bias: bool | Sequence[Bias],
        heads: int,
        causal: bool,
        dropout: float,
        key: Array | None,
    ) -> None:
        require_sizes(_NAME, heads=heads)
        biases = [bias] * 4 if isinstance(bias, bool | None) else bias
        if not isinstance(biases, tuple | list) or len(biases) != 4:
            raise TypeError(f"{_NAME}: bias must be True, False, or four biases for {', '.join(_PROJECTIONS)}.")
        self.query, self.key, self.value, self.output = map(_projection, _PROJECTIONS, weights, biases)
        _require_fit([weight.shape for weight in weights], heads)
        self.dropout = Dropout(dropout, key=key) if dropout else None
        self.heads = int(heads)
        self.causal = bool(causal)

    @overload
    def __call__(
        self,
        x: ArrayInput,
        context: ArrayInput | None = ...,
        values: ArrayInput | None = ...,
        *,
        mask: ArrayInput | None = ...,
        causal: bool | None = ...,
        return_weights: Literal[False] = ...,
        key: Array | None = ...,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        x: ArrayInput,
        context: ArrayInput | None = ...,
        values: ArrayInput | None = ...,
        *,
        mask: ArrayInput | None = ...,
        causal: bool | None = ...,
        return_weights: Literal[True],
        key: Array | None = ...,
    ) -> tuple[Array, Array]: ...

    def __call__(
        self,
        x: ArrayInput,
        context: ArrayInput | None = None,
        values: ArrayInput | None = None,
        *,
        mask: ArrayInput | None = None,
        causal: bool | None = None,
        return_weights: bool = False,
        key: Array | None = None,
    ) -> Array | tuple[Array, Array]:
        """Attend from `x` to `context`, and mix `values`.

        Args:
            x: The sequence that asks, of shape `(batch, queries, n)`.
            context: The sequence that is attended to, `(batch, keys, n_context)`. By default, `x`.
            values: The sequence that is mixed, `(batch, keys, n_values)`. By default, `context`.
            mask: True where a query may attend to a key. Its shape is `(queries, keys)`, `(batch, queries, keys)`
                or `(batch, heads, queries, keys)`, and any of those axes may be 1. For padding, pass
                `is_real[:, None, :]`. A query that may attend to nothing gets zero weights, not NaN.
            causal: Overrides the layer's setting. Causal attention needs as many queries as keys.
            return_weights: Whether to return the attention weights too.
            key: A random key for dropout, in place of the layer's own random state.

        Returns:
            An array of shape `(batch, queries, n)`. With `return_weights`, that and the weights, of shape
            `(batch, heads, queries, keys)`.
        """
        if key is not None and jnp.issubdtype(key.dtype, jnp.floating):
            raise TypeError(f"{_NAME}: key= is a random key for dropout. Pass the sequence to attend to as context=.")
        if context is None:
            context = x
        if values is None:
            values = context
        if causal is None:
            causal = self.causal
        q, k, v = self._project(x, context, values)
        allowed = self._allowed(q, k, mask, causal)

        is_dropping = self.dropout is not None and self.dropout.training
        if not return_weights and not is_dropping and _suits_jax_attention(q, k, v):
            return self._join_heads(_jax_attention(q, k, v, allowed, has_empty_rows=mask is not None))

        weights = _attention_weights(q, k, allowed).astype(v.dtype)
        if self.dropout is not None:
            weights = self.dropout(weights, key=key)
        y = self._join_heads(jnp.einsum("...hqk,...khd->...qhd", weights, v))
        return (y, weights) if return_weights else y

    def _project(self, x: ArrayInput, context: ArrayInput, values: ArrayInput) -> tuple[Array, Array, Array]:
        """The queries, keys and values, each of shape `(batch, length, heads, width)`."""
        q = self._split_heads(self.query, x, "x")
        k = self._split_heads(self.key, context, "context")
        v = self._split_heads(self.value, values, "values")
        if q.shape[:-3] != k.shape[:-3] or k.shape[:-2] != v.shape[:-2]:
            raise ValueError(
                f"{_NAME} needs one batch size for all inputs and one length for context and values, "
                f"but their batches and lengths are {q.shape[:-2]}, {k.shape[:-2]} and {v.shape[:-2]}."
            )
        return q, k, v

    def _split_heads(self, projection: Callable[[ArrayInput], Array], x: ArrayInput, name: str) -> Array:
        # A projection may have been replaced by a user's own layer, such as a low-rank adapter.
        if isinstance(projection, Dense):
            x = as_input(x, projection.weight)
            n_in = projection.weight.shape[-2]
            if x.ndim < 2 or x.shape[-1] != n_in:
                raise ValueError(f"{_NAME} needs {name} of shape (batch, length, {n_in}), got shape {x.shape}.")
        y = projection(x)
        return y.reshape(*y.shape[:-1], self.heads, y.shape[-1] // self.heads)

    def _join_heads(self, mixed: Array) -> Array:
        return self.output(mixed.reshape(*mixed.shape[:-2], self.heads * mixed.shape[-1]))

    def _allowed(self, q: Array, k: Array, mask: ArrayInput | None, causal: bool) -> Array | None:
        """Which scores count, with as many axes as the scores have; None if all do."""
        queries, keys = q.shape[-3], k.shape[-3]
        scores_shape = (*q.shape[:-3], self.heads, queries, keys)
        allowed = None
        if mask is not None:
            allowed = _aligned_mask(as_input(mask, q), scores_shape)
        if not causal:
            return allowed
        if queries != keys:
            raise ValueError(
                f"{_NAME}: causal attention from {queries} queries to {keys} keys could align their starts or "
                "their ends. Pass causal=False and a mask."
            )
        earlier = jnp.expand_dims(jnp.tri(queries, dtype=bool), range(len(scores_shape) - 2))
        return earlier if allowed is None else allowed & earlier


def _suits_jax_attention(q: Array, k: Array, v: Array) -> bool:
    """Whether `jax.nn.dot_product_attention` gives the same result on every device.

    It narrows float64 scores, and for half precision asks for a kind of product that some devices lack.
    """
    are_float32 = q.dtype == k.dtype == v.dtype == jnp.float32
    return are_float32 and q.ndim <= 4 and k.shape == v.shape


def _jax_attention(q: Array, k: Array, v: Array, allowed: Array | None, *, has_empty_rows: bool) -> Array:
    mixed = jax.nn.dot_product_attention(q, k, v, mask=allowed)
    if allowed is None or not has_empty_rows:
        return mixed
    # JAX gives a query that may attend to nothing the mean of all values, the masked ones included.
    sees_something = allowed.any(-1, keepdims=True).swapaxes(-2, -3)
    return jnp.where(sees_something, mixed, 0)


def _attention_weights(q: Array, k: Array, allowed: Array | None) -> Array:
    # Scores overflow float16 easily.
    wide = jnp.result_type(q, k, jnp.float32)
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=wide) * q.shape[-1] ** -0.5
    if allowed is None:
        return jax.nn.softmax(scores)
    # A finite fill, so that a row with nothing allowed makes no NaN on its way to zero.
    weights = jax.nn.softmax(jnp.where(allowed, scores, jnp.finfo(wide).min))
    return jnp.where(allowed, weights, 0)


def _aligned_mask(mask: Array, scores_shape: tuple[int, ...]) -> Array:
    """`mask` with an axis of length 1 for each axis of the scores that it leaves out."""
    if mask.dtype != bool:
        raise TypeError(f"{_NAME}: the mask must be boolean, True where attention is allowed, not {mask.dtype}.")
    rank = len(scores_shape)
    aligned = mask
    if mask.ndim == 2:
        aligned = jnp.expand_dims(mask, range(rank - 2))
    elif mask.ndim == rank - 1:
        aligned = jnp.expand_dims(mask, -3)
    if aligned.ndim != rank or any(size not in (1, full) for size, full in zip(aligned.shape, scores_shape)):
        *batch, _, queries, keys = scores_shape
        raise ValueError(
            f"{_NAME} needs a mask of shape {(queries, keys)}, {(*batch, queries, keys)} or {scores_shape}, "
            f"in which any axis may be 1, got shape {mask.shape}. For padding, pass is_real[:, None, :]."
        )
    return aligned


def _projection(name: str, weight: Variable, bias: Bias) -> Dense:
    weight = checked_weight(_NAME, weight, (2,), f"{name} weight")
    return Dense.from_weights(weight, checked_bias(f"{_NAME}.{name}", bias, weight.shape[1:], weight))


def _require_fit(shapes: list[tuple[int, ...]], heads: int) -> None:
    (_, n_query), (_, n_key), (_, n_value), (n_mixed, _) = shapes
    if n_query != n_key or n_value != n_mixed:
        raise ValueError(
            f"{_NAME}: the query and key weights must have equal outputs, and the output weight must take the "
            f"value weight's outputs, but their shapes are {shapes}."
        )
    for width in (n_query, n_value):
        if width % heads:
            raise ValueError(f"{_NAME}: {width} features cannot be divided among {heads} heads.")
