"""Joining arrays into a vector and splitting it again."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def real_if(values: Any, dtype: Any) -> Any:
    """The real part of complex `values` where `dtype` is real."""
    return values.real if values.dtype.kind == "c" and dtype.kind != "c" else values


@jax.jit
def join_arrays(arrays: Sequence[Any]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])


@functools.partial(jax.jit, static_argnums=(1, 2))
def split_vector(vector: Any, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[Any, ...]) -> list[jax.Array]:
    pieces = jax.lax.split(vector, [math.prod(shape) for shape in shapes]) if shapes else []
    return [real_if(piece, dtype).astype(dtype).reshape(shape) for piece, shape, dtype in zip(pieces, shapes, dtypes)]
