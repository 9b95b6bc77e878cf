"""The diagonal of the Gauss-Newton matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import first_device, is_traced, narrowed, widened
from sennit.core.gradient_trees import gradient_tree, substituted
from sennit.core.paths import Where
from sennit.core.traversal import Flat, flatten, unflatten
from sennit.core.types import Model, PyTree

Residuals = Callable[..., PyTree]
Arrays = list[jax.Array]

# The exact diagonal takes a backward pass for each output of each sample. This bounds outputs × samples × parameters.
_CHEAP = 2e8
# Gradients of single samples are held this many values at a time.
_VALUES_AT_ONCE = 1 << 22


def diag_hessian(
    model: Model,
    *batch: PyTree,
    residuals: Residuals | None = None,
    exact: bool | None = None,
    probes: int = 1,
    key: jax.Array | None = None,
    where: Where = None,
) -> Model:
    """The Gauss-Newton diagonal of ½‖r‖², averaged over the batch: G = mean Σᵢ (∂rᵢ/∂θ)². It is never negative.

    Args:
        model: Any model.
        *batch: Arrays with a sample in each row.
        residuals: `residuals(model, *batch)` gives r, as an array or a tuple of arrays. The default is
            `model.residuals(*batch)` if the model has that method, and otherwise `model(*batch)`. For a softmax
            with cross-entropy, r = 2√p gives its Gauss-Newton matrix.
        exact: By default the result is exact if that is cheap, and otherwise an unbiased estimate.
        probes: For the estimate, how many vectors of random signs to draw for each sample.
        key: What they are drawn from.
        where: Only these paths; the others get zeros.

    Returns:
        A tree in the shape of `model`. A tie's derivatives are summed before they are squared.

    Example:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> sn.diag_hessian(sn.Dense(2, 1), x).weight.tolist()
        [[5.0], [10.0]]
    """
    flat = flatten(model)
    indices = flat.layout.trainable(where)
    if key is None:
        key = jax.random.key(0)
    with jax.default_matmul_precision("highest"):
        values = diagonal_by_slot(flat, indices, batch, residuals, exact, probes, key)
    return gradient_tree(flat.layout, flat.arrays, indices, values)


def diagonal_by_slot(
    flat: Flat,
    indices: list[int],
    batch: Sequence[PyTree],
    residuals: Residuals | None,
    exact: bool | None,
    probes: int,
    key: jax.Array,
) -> Arrays:
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths & {(), (0,)} or probes < 1:
        raise ValueError("diag_hessian needs a batch whose arrays share a first axis, and at least one probe.")
    (count,) = lengths.pop()
    arrays = flat.device_arrays()
    batch = jax.tree.map(lambda leaf: narrowed(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)
    if not any(map(is_traced, jax.tree.leaves((arrays, batch)))):
        # One loop over samples runs on one device.
        arrays, batch = jax.device_put((arrays, batch), first_device(arrays[0]))
    values = [widened(arrays[index]) for index in indices]

    def residual_vector(values: Arrays, sample: Sequence[PyTree]) -> jax.Array:
        cast = [value.astype(arrays[index].dtype) for index, value in zip(indices, values)]
        model = unflatten(flat.layout, substituted(arrays, indices, cast))
        batch_of_one = jax.tree.map(lambda leaf: leaf[None], sample)
        if residuals is None:
            own: Any = getattr(model, "residuals", model)
            result = own(*batch_of_one)
        else:
            result = residuals(model, *batch_of_one)
        vector = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result)])
        return jnp.concatenate([vector.real, vector.imag]) if jnp.iscomplexobj(vector) else vector

    output = jax.eval_shape(lambda: residual_vector(values, jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], batch)))
    size = max(1, sum(value.size for value in values))
    if exact is None:
        exact = output.size <= probes or output.size * count * size <= _CHEAP
    zeros = [jnp.zeros_like(value.real) for value in values]

    def of_sample(sample: Sequence[PyTree], key: jax.Array) -> Arrays:
        _, pull_back = jax.vjp(lambda values: residual_vector(values, sample), values)

        def add_pass(number: jax.Array, totals: Arrays) -> Arrays:
            if exact:
                direction = jax.nn.one_hot(number, output.size, dtype=output.dtype)
            else:
                direction = jax.random.rademacher(jax.random.fold_in(key, number), output.shape, output.dtype)
            (rows,) = pull_back(direction)
            return [total + jnp.abs(row) ** 2 for total, row in zip(totals, rows)]

        return jax.lax.fori_loop(0, output.size if exact else probes, add_pass, zeros)

    width = max(1, min(count, _VALUES_AT_ONCE // (size + output.size)))
    keys = jax.random.split(key, count)

    def add_chunk(number: jax.Array, totals: Arrays) -> Arrays:
        rows = number * width + jnp.arange(width)
        chunk = jax.tree.map(lambda leaf: jnp.asarray(leaf)[jnp.minimum(rows, count - 1)], (batch, keys))
        squares = jax.vmap(of_sample)(*chunk)
        is_real = (rows < count).astype(jnp.float32)
        return [total + jnp.tensordot(is_real, square, 1) for total, square in zip(totals, squares)]

    totals = jax.lax.fori_loop(0, math.ceil(count / width), add_chunk, zeros)
    terms = count if exact else count * probes
    return [total / terms for total in totals]
