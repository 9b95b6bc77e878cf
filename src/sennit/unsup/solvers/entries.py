"""Arithmetic on codes that are lists of entries, at a cost that does not grow with the number of units.

Two products suffice, since the derivatives of each are again these two. In float32 on one CPU they are Numba kernels;
on any other device, on a mesh and for export they are plain JAX.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sennit.cpu.threads import share_out


def largest(scores: Array, offsets: Array | None, count: int) -> Array:
    """Where the `count` largest of each row of `scores + offsets` lie, `(rows, count)`, in no order.

    If a row has fewer positive values than that, the rest of its places may be any others.
    """
    offsets = jnp.zeros(0, scores.dtype) if offsets is None else offsets.astype(scores.dtype)
    return _largest.bind(*jax.lax.stop_gradient((scores, offsets)), count=count)


def largest_scores(x: Array, filters: Array, bias: Array | None, count: int) -> tuple[Array, Array]:
    """The places and the values of the `count` largest in each row of `x @ filters.T + bias`, with no derivative."""
    dtype = jnp.result_type(x, filters, *([] if bias is None else [bias]))
    arrays = x, filters, jnp.zeros(len(filters)) if bias is None else bias
    return _largest_scores.bind(*(jax.lax.stop_gradient(array).astype(dtype) for array in arrays), count=count)


def weighted_rows(weights: Array, table: Array, sources: Array, targets: Array, count: int) -> Array:
    """`(count, width)`, in which row t is the sum of weights[e] · table[sources[e]] over the e with targets[e] = t."""
    dtype = jnp.result_type(weights, table)
    return _weighted_rows.bind(weights.astype(dtype), table.astype(dtype), sources, targets, count=count)


def row_products(left: Array, right: Array, of_left: Array, of_right: Array) -> Array:
    """`(entries,)`, in which entry e is left[of_left[e]] · right[of_right[e]]."""
    dtype = jnp.result_type(left, right)
    return _row_products.bind(left.astype(dtype), right.astype(dtype), of_left, of_right)


# In plain JAX.


def largest_in_jax(scores: Array, offsets: Array, *, count: int) -> Array:
    return jax.lax.top_k(scores + offsets[None] if offsets.size else scores, count)[1]


def largest_scores_in_jax(x: Array, filters: Array, bias: Array, *, count: int) -> tuple[Array, Array]:
    scores = x @ filters.T + bias[None]
    places = jax.lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), count)[1]
    return places, jnp.take_along_axis(scores, places, 1)


def weighted_rows_in_jax(weights: Array, table: Array, sources: Array, targets: Array, *, count: int) -> Array:
    return jax.ops.segment_sum(weights[:, None] * table[sources], targets, count)


def row_products_in_jax(left: Array, right: Array, of_left: Array, of_right: Array) -> Array:
    return (left[of_left] * right[of_right]).sum(1)


# On the CPU's buffers.


def _largest_on_host(out: np.ndarray, scores: np.ndarray, offsets: np.ndarray) -> None:
    from sennit.unsup.solvers.kernels.entries import find_largest

    _on_all_cores(functools.partial(find_largest, scores, offsets, out), len(out), scores.size)


def _largest_scores_on_host(
    places: np.ndarray, values: np.ndarray, x: np.ndarray, filters: np.ndarray, bias: np.ndarray
) -> None:
    from sennit.unsup.solvers.kernels.selection import find_largest_scores

    work = functools.partial(find_largest_scores, x, filters, bias, places, values)
    _on_all_cores(work, len(x), len(x) * filters.size // 16)


def _weighted_rows_on_host(
    out: np.ndarray, weights: np.ndarray, table: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> None:
    from sennit.unsup.solvers.kernels.entries import add_weighted_rows, link_entries

    _require_within(sources, len(table))
    _require_within(targets, len(out))
    work = functools.partial(add_weighted_rows, weights, table, sources, *link_entries(targets, len(out)), out)
    _on_all_cores(work, len(out), len(weights) * out.shape[1])


def _row_products_on_host(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, of_left: np.ndarray, of_right: np.ndarray
) -> None:
    from sennit.unsup.solvers.kernels.entries import multiply_rows

    _require_within(of_left, len(left))
    _require_within(of_right, len(right))
    work = functools.partial(multiply_rows, left, of_left, right, of_right, out)
    _on_all_cores(work, len(out), len(out) * left.shape[1])


def _require_within(indices: np.ndarray, count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise IndexError(f"Sparse codes name a row or a unit outside 0 to {count - 1}.")


def _on_all_cores(work: Callable[[int, int], None], count: int, values: int) -> None:
    if values < 1 << 18:  # Waking the threads would take longer.
        work(0, count)
    else:
        share_out(lambda part: work(part.start, min(part.stop, count)), count, count)


# As operations of JAX.


def _operation(name: str, in_jax: Callable[..., Any], on_host: Callable[..., None], results: int = 1) -> Primitive:
    operation = Primitive(name)
    operation.multiple_results = results > 1

    def run(*arrays: Array, **options: int) -> Array:
        with jax.disable_jit(False):
            return compiled(*arrays, options=tuple(options.items()))

    @functools.partial(jax.jit, static_argnames="options")
    def compiled(*arrays: Array, options: tuple[tuple[str, int], ...]) -> Array:
        return operation.bind(*arrays, **dict(options))

    def result_type(*arguments: Any, **options: int) -> Any:
        specs = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in arguments]
        result = jax.eval_shape(functools.partial(in_jax, **options), *specs)
        return jax.tree.map(lambda spec: jax.core.ShapedArray(spec.shape, spec.dtype), result)

    def by_kernel(*arrays: Array, **options: int) -> Array:
        from jax.experimental.buffer_callback import buffer_callback

        result = jax.eval_shape(functools.partial(in_jax, **options), *arrays)
        return buffer_callback(lambda _, *buffers: on_host(*map(np.asarray, jax.tree.leaves(buffers))), result)(*arrays)

    def lower(context: mlir.LoweringRuleContext, *values: Any, **options: int) -> Any:
        implementation = by_kernel if _suits_a_kernel(context) else in_jax
        return mlir.lower_fun(implementation, multiple_results=results > 1)(context, *values, **options)

    def batch(arrays: Sequence[Array], axes: Sequence[int | None], **options: int) -> tuple[Any, Any]:
        result = jax.vmap(functools.partial(in_jax, **options), tuple(axes))(*arrays)
        return result, jax.tree.map(lambda _: 0, result)

    operation.def_impl(run)
    operation.def_abstract_eval(result_type)
    mlir.register_lowering(operation, lower)
    batching.primitive_batchers[operation] = batch
    return operation


def _suits_a_kernel(context: mlir.LoweringRuleContext) -> bool:
    module = context.module_context
    is_one_cpu = tuple(module.platforms) == ("cpu",) and getattr(module.axis_context, "num_devices", None) == 1
    if not is_one_cpu or module.lowering_parameters.for_export:
        return False
    first: Any = context.avals_in[0]
    return first.dtype == np.float32 and first.size > 0


def _make_bilinear(operation: Primitive, transposed: Callable[..., tuple[Array | None, Array | None]]) -> None:
    """The first two arguments are the factors, and the others are indices."""

    def along_first(tangent: Array, _: Array, second: Array, *indices: Array, **options: int) -> Array:
        return operation.bind(tangent, second, *indices, **options)

    def along_second(tangent: Array, first: Array, _: Array, *indices: Array, **options: int) -> Array:
        return operation.bind(first, tangent, *indices, **options)

    def transpose(cotangent: Any, *arguments: Any, **options: int) -> list[Array | None]:
        if isinstance(cotangent, ad.Zero):
            return [None] * len(arguments)
        return [*transposed(cotangent, *arguments), None, None]

    ad.defjvp(operation, along_first, along_second, None, None)
    ad.primitive_transposes[operation] = transpose


def _transposed_weighted_rows(
    cotangent: Array, weights: Any, table: Any, sources: Array, targets: Array
) -> tuple[Array | None, Array | None]:
    if ad.is_undefined_primal(weights):
        return row_products(cotangent, table, targets, sources), None
    return None, weighted_rows(weights, cotangent, targets, sources, table.aval.shape[0])


def _transposed_row_products(
    cotangent: Array, left: Any, right: Any, of_left: Array, of_right: Array
) -> tuple[Array | None, Array | None]:
    if ad.is_undefined_primal(left):
        return weighted_rows(cotangent, right, of_right, of_left, left.aval.shape[0]), None
    return None, weighted_rows(cotangent, left, of_left, of_right, right.aval.shape[0])


_largest = _operation("largest_entries", largest_in_jax, _largest_on_host)
_largest_scores = _operation("largest_scores", largest_scores_in_jax, _largest_scores_on_host, results=2)
_weighted_rows = _operation("weighted_rows", weighted_rows_in_jax, _weighted_rows_on_host)
_row_products = _operation("row_products", row_products_in_jax, _row_products_on_host)
_make_bilinear(_weighted_rows, _transposed_weighted_rows)
_make_bilinear(_row_products, _transposed_row_products)
