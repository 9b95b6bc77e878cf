"""Joining arrays into a vector and splitting it again, with as little compilation as can be."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import AnyArray, SameArray, is_traced

Shapes = tuple[tuple[int, ...], ...]
Dtypes = tuple[np.dtype, ...]


def real_if(values: SameArray, dtype: np.dtype) -> SameArray:
    """The real part of complex `values` where `dtype` is real."""
    return values.real if values.dtype.kind == "c" and dtype.kind != "c" else values  # type: ignore[return-value]


@jax.jit
def join_arrays(arrays: Sequence[AnyArray]) -> jax.Array:
    dtype = jnp.result_type(*{array.dtype for array in arrays})  # By dtype, since a weak type would be narrowed.
    return jnp.concatenate([array.ravel().astype(dtype) for array in arrays])


@functools.partial(jax.jit, static_argnums=(1, 2))
def split_vector(vector: jax.Array, shapes: Shapes, dtypes: Dtypes) -> list[jax.Array]:
    if not shapes:
        return []
    return _shaped(jax.lax.split(vector, list(map(math.prod, shapes))), shapes, dtypes)


@functools.lru_cache(maxsize=64)
def splitter(shapes: Shapes, dtypes: Dtypes, placement: jax.Device | None) -> Callable[[jax.Array], list[jax.Array]]:
    """`split_vector` for concrete vectors.

    With its offsets as arguments, all pieces of one shape share a kernel, and it compiles ten times sooner.
    """
    sizes = list(map(math.prod, shapes))
    starts = list(itertools.accumulate(sizes, initial=0))
    with jax.ensure_compile_time_eval():
        offsets = jax.device_put([np.int32(start) for start in starts[:-1]], placement)

    @jax.jit
    def split(vector: jax.Array, offsets: list[jax.Array]) -> list[jax.Array]:
        take = functools.partial(jax.lax.dynamic_slice, vector, allow_negative_indices=False)
        return _shaped([take([offset], [size]) for offset, size in zip(offsets, sizes)], shapes, dtypes)

    return lambda vector: split_vector(vector, shapes, dtypes) if is_traced(vector) else split(vector, offsets)


def _shaped(pieces: Sequence[jax.Array], shapes: Shapes, dtypes: Dtypes) -> list[jax.Array]:
    return [real_if(piece, dtype).astype(dtype).reshape(shape) for piece, shape, dtype in zip(pieces, shapes, dtypes)]
