"""Orthogonal matching pursuit in JAX, by Gram-Schmidt on the chosen atoms."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.convergence import repeat_while
from sennit.unsup.solvers.omp_cpu import NOISE
from sennit.unsup.solvers.problem import Problem, finite_samples, largest_per_sample, per_sample, where_samples

# The samples are taken in chunks whose bases hold about this many values.
_VALUES_AT_ONCE = 1 << 25


class _Pursuit(NamedTuple):
    """For each sample, the `chosen` unit atoms are `triangle @ basis`, and the fit is `amounts @ basis`."""

    taken: Array
    is_open: Array
    residual: Array
    basis: Array
    triangle: Array
    amounts: Array
    chosen: Array


@functools.partial(jax.jit, static_argnames="limit")
def pursue_in_jax(problem: Problem, errors: Array, limit: int) -> tuple[Array, Array]:
    """The codes, and the share of each sample's energy that they leave. A sample that is not finite gets NaN."""
    count, features = problem.x.shape
    size = max(1, _VALUES_AT_ONCE // (limit * (features + limit)))
    with jax.default_matmul_precision("highest"):
        if not isinstance(count, int) or count <= size:
            return _pursue(problem, errors, limit)
        # The last chunk repeats its last sample.
        parts = jnp.minimum(jnp.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)
        chunks = jax.lax.map(lambda part: _pursue(problem.rows(part), errors[part], limit), parts)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], chunks)


def _pursue(problem: Problem, errors: Array, limit: int) -> tuple[Array, Array]:
    (count, features), dtype = problem.x.shape, problem.x.dtype
    atoms = problem.operator.atoms
    mask = jnp.ones((1, features), dtype) if problem.mask is None else problem.mask
    lengths = jnp.sqrt(mask**2 @ (atoms**2).T)
    scales = jnp.broadcast_to(jnp.where(lengths > 0, 1 / lengths, 0), problem.code_shape)
    unit = largest_per_sample(mask * problem.x)
    unit = jnp.where(unit > 0, unit, 1)
    target = mask * problem.x / unit[:, None]
    goal = (jnp.sqrt(errors) / unit) ** 2
    energy = per_sample(target**2)
    rounding = NOISE * jnp.finfo(dtype).eps
    samples = jnp.arange(count)

    def add_atom(state: _Pursuit) -> _Pursuit:
        correlations = jnp.abs((mask * state.residual) @ atoms.T) * scales
        best = correlations.argmax(1)
        overlaps, rest = _orthogonalised(mask * atoms[best] * scales[samples, best, None], state.basis)
        pivot = jnp.linalg.norm(rest, axis=1)
        is_useful = (correlations[samples, best] > rounding * jnp.sqrt(energy)) & (pivot > rounding)
        is_open = state.is_open & is_useful & (per_sample(state.residual**2) > goal) & (state.taken < limit)

        direction = where_samples(is_open, rest / pivot[:, None], 0)
        amount = per_sample(direction * state.residual)
        row = where_samples(is_open, overlaps, 0).at[:, state.taken].set(jnp.where(is_open, pivot, 1), mode="drop")
        records = jax.tree.map(
            lambda record, entry: record.at[:, state.taken].set(entry, mode="drop"),
            (state.basis, state.triangle, state.amounts, state.chosen),
            (direction, row, amount, best.astype(jnp.int32)),
        )
        return _Pursuit(state.taken + 1, is_open, state.residual - amount[:, None] * direction, *records)

    state = _Pursuit(
        taken=jnp.int32(0),
        is_open=jnp.ones(count, bool),
        residual=target,
        basis=jnp.zeros((count, limit, features), dtype),
        triangle=jnp.broadcast_to(jnp.eye(limit, dtype=dtype), (count, limit, limit)),
        amounts=jnp.zeros((count, limit), dtype),
        chosen=jnp.zeros((count, limit), jnp.int32),
    )
    state = repeat_while(lambda state: state.is_open.any() & (state.taken < limit), add_atom, state)
    values = jax.lax.linalg.triangular_solve(state.triangle, state.amounts[:, None], lower=True)[:, 0]
    codes = jnp.zeros(problem.code_shape, dtype).at[samples[:, None], state.chosen].add(values) * scales * unit[:, None]
    left = per_sample(state.residual**2) / jnp.where(energy > 0, energy, 1)
    is_sound = finite_samples(target, lengths * jnp.ones_like(scales)) & (errors >= 0)
    return where_samples(is_sound, codes, jnp.nan), jnp.where(is_sound, left, jnp.nan)


def _orthogonalised(vectors: Array, basis: Array) -> tuple[Array, Array]:
    """Each sample's vector as its products with that sample's basis, and the rest. One pass would lose accuracy."""
    total = jnp.zeros(basis.shape[:2], basis.dtype)
    for _ in range(2):
        overlaps = jnp.einsum("nkf,nf->nk", basis, vectors)
        vectors -= jnp.einsum("nkf,nk->nf", basis, overlaps)
        total += overlaps
    return total, vectors
