"""The Gauss-Newton diagonal, and the training rule that turns it into a rate for each parameter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sennit.core.arrays import first_device, is_traced, widened
from sennit.core.paths import Where
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.training.gradients import gradient_tree, substituted

Residuals = Callable[..., Any]

# The exact diagonal takes a backward pass for each output of each sample. This bounds outputs × samples × parameters.
_CHEAP = 2e8
# Gradients of single samples are held this many values at a time.
_VALUES_AT_ONCE = 1 << 22


def diag_hessian(
    model: Any,
    *batch: Any,
    residuals: Residuals | None = None,
    exact: bool | None = None,
    probes: int = 1,
    key: jax.Array | None = None,
    where: Where = None,
) -> Any:
    """The Gauss-Newton diagonal of ½‖r‖², averaged over the batch: G = mean Σᵢ (∂rᵢ/∂θ)². It is never negative.

    The result has the shape of `model`. A tie's derivatives are summed before they are squared.

    Args:
        residuals: `residuals(model, *batch)` gives r, as an array or a tuple of arrays. The default is
            `model.residuals(*batch)` if the model has that method, and otherwise `model(*batch)`. For a softmax
            with cross-entropy, r = 2√p gives its Gauss-Newton matrix.
        exact: By default the result is exact if that is cheap, and otherwise an unbiased estimate.
        probes: For the estimate, how many vectors of random signs to draw from `key` for each sample.

    >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> sn.diag_hessian(sn.Dense(2, 1), x).weight.tolist()
    [[5.0], [10.0]]
    """
    flat = flatten(model)
    indices = flat.layout.trainable(where)
    key = jax.random.key(0) if key is None else key
    values = _diagonal(flat, indices, batch, residuals, exact, probes, key)
    return gradient_tree(flat.layout, flat.arrays, indices, values)


def _diagonal(
    flat: Flat,
    indices: list[int],
    batch: Sequence[Any],
    residuals: Residuals | None,
    exact: bool | None,
    probes: int,
    key: jax.Array,
) -> list[jax.Array]:
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths & {(), (0,)} or probes < 1:
        raise ValueError("diag_hessian needs a batch whose arrays share a first axis, and at least one probe.")
    (count,) = lengths.pop()
    arrays = flat.device_arrays()
    if not any(map(is_traced, jax.tree.leaves((arrays, batch)))):
        # One loop over samples runs on one device.
        arrays, batch = jax.device_put((arrays, batch), first_device(arrays[0]))
    values = [widened(arrays[i]) for i in indices]

    def outputs(values: list[jax.Array], sample: Any) -> jax.Array:
        cast = [value.astype(arrays[i].dtype) for i, value in zip(indices, values)]
        model = unflatten(flat.layout, substituted(arrays, indices, cast))
        one = jax.tree.map(lambda leaf: leaf[None], sample)
        result = residuals(model, *one) if residuals else getattr(model, "residuals", model)(*one)
        vector = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])
        return jnp.concatenate([vector.real, vector.imag]) if jnp.iscomplexobj(vector) else vector

    output = jax.eval_shape(lambda: outputs(values, jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], batch)))
    size = max(1, sum(value.size for value in values))
    if exact is None:
        exact = output.size <= probes or output.size * count * size <= _CHEAP
    passes = output.size if exact else probes

    def of_sample(sample: Any, key: jax.Array) -> list[jax.Array]:
        pull_back = jax.vjp(lambda values: outputs(values, sample), values)[1]

        def add_pass(number: Any, totals: list[jax.Array]) -> list[jax.Array]:
            if exact:
                seed = jax.nn.one_hot(number, output.size, dtype=output.dtype)
            else:
                seed = jax.random.rademacher(jax.random.fold_in(key, number), output.shape, output.dtype)
            return [total + jnp.abs(row) ** 2 for total, row in zip(totals, pull_back(seed)[0])]

        return jax.lax.fori_loop(0, passes, add_pass, [jnp.zeros_like(value.real) for value in values])

    width = max(1, min(count, _VALUES_AT_ONCE // (size + output.size)))
    keys = jax.random.split(key, count)

    def add_chunk(number: Any, totals: list[jax.Array]) -> list[jax.Array]:
        rows = number * width + jnp.arange(width)
        chunk = jax.tree.map(lambda leaf: jnp.asarray(leaf)[jnp.minimum(rows, count - 1)], (batch, keys))
        squares = jax.vmap(of_sample)(*chunk)
        is_real = (rows < count).astype(jnp.float32)
        return [total + jnp.tensordot(is_real, square, 1) for total, square in zip(totals, squares)]

    totals = jax.lax.fori_loop(0, math.ceil(count / width), add_chunk, [jnp.zeros_like(v.real) for v in values])
    return [total / (count if exact else count * probes) for total in totals]


class _Rates(NamedTuple):
    steps: jax.Array
    diagonal: Any


@dataclass(frozen=True, eq=False)
class Curvature:
    """The rule of Torch7's `unsup` trainer, as `Trainer(..., curvature=Curvature())`.

    Each update is divided, entry by entry, by the clipped `diag_hessian`. With `optax.sgd(η)` that is
    θ ← θ − η ∇E / h.

    Args:
        every: Estimate before the first step, and again after this many steps.
        clip: The least and the greatest curvature that is used.
        anneal: δ in η / (1 + δ k), where k counts the periods of `every` steps that have passed.
        samples: A batch (an array or a tuple) to estimate on. The default is the step's own batch.
        residuals: As for `diag_hessian`.
    """

    every: int = 100
    clip: tuple[float, float] = (0.02, 50.0)
    anneal: float = 0.0
    samples: Any = None
    residuals: Residuals | None = None

    def __post_init__(self) -> None:
        if self.every < 1 or self.anneal < 0 or not 0 < self.clip[0] <= self.clip[1]:
            raise ValueError(f"Curvature needs every ≥ 1, anneal ≥ 0 and 0 < clip[0] ≤ clip[1], got {self}.")

    def _estimate(self, model: Any, batch: Sequence[Any], indices: list[int], key: jax.Array) -> list[jax.Array]:
        if self.samples is not None:
            batch = self.samples if isinstance(self.samples, tuple) else (self.samples,)
        return _diagonal(flatten(model), indices, batch, self.residuals, None, 1, key)

    def _rates(self) -> optax.GradientTransformationExtraArgs:
        def init(params: Any) -> _Rates:
            return _Rates(jnp.zeros((), jnp.int32), jax.tree.map(lambda leaf: jnp.ones_like(leaf.real), params))

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, _Rates]:
            def estimate() -> Any:
                diagonal = extra["diagonal_fn"](jax.random.key(state.steps))
                return jax.tree.map(lambda h: jnp.clip(h, *self.clip), diagonal)

            diagonal = jax.lax.cond(state.steps % self.every == 0, estimate, lambda: state.diagonal)
            slowing = 1 + self.anneal * (state.steps // self.every)
            return jax.tree.map(lambda u, h: u / (h * slowing), updates, diagonal), _Rates(state.steps + 1, diagonal)

        return optax.GradientTransformationExtraArgs(init, update)
