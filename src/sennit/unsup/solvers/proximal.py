"""FISTA and ADMM for a lasso `Problem`, in JAX, so that they run under `jit`, on a GPU and across devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sennit.unsup.solvers.problem import Problem, SolverInfo, for_samples, is_within, per_sample

# The gap costs as much as an iteration, so it is taken only this often.
_CHECK_EVERY = 10
_RELAXATION = 1.8


def rescaled(solver: Callable[..., tuple[jax.Array, SolverInfo]]) -> Callable[..., tuple[jax.Array, SolverInfo]]:
    """The solver, working in units of the data. An objective that underflowed would pass for a solved problem."""

    @functools.wraps(solver)
    def solve(problem: Problem, start: jax.Array, tol: Any, max_iter: Any) -> tuple[jax.Array, SolverInfo]:
        sizes = [jnp.abs(array).max() for array in (problem.x, problem.anchor) if array is not None]
        # A power of two, so that nothing is rounded.
        unit = jnp.ldexp(jnp.ones((), start.dtype), jnp.frexp(functools.reduce(jnp.maximum, sizes))[1])
        x, lam, anchor, start = jax.tree.map(lambda a: a / unit, (problem.x, problem.lam, problem.anchor, start))
        lam = jnp.minimum(lam, jnp.finfo(start.dtype).max ** 0.5)
        codes, info = solver(dataclasses.replace(problem, x=x, lam=lam, anchor=anchor), start, tol, max_iter)
        return codes * unit, info._replace(objective=info.objective * unit**2, gap=info.gap * unit**2)

    return solve


def solve_fista(problem: Problem, start: jax.Array, tol: Any, max_iter: Any) -> tuple[jax.Array, SolverInfo]:
    """FISTA with a step for each atom, restarting a sample's momentum when it points uphill."""
    return _until_certified(problem, *_fista(problem, start, restarts=True), tol, max_iter)


def fista_steps(problem: Problem, start: jax.Array, steps: int) -> jax.Array:
    """A fixed number of plain FISTA steps, with no test of convergence."""
    return jax.lax.fori_loop(0, steps, *_fista(problem, start, restarts=False))[0]


def _fista(problem: Problem, start: jax.Array, *, restarts: bool) -> tuple[Callable[[Any, Any], Any], Any]:
    """One iteration, and the state to begin with."""
    step = step_sizes(problem)

    def iterate(_: Any, state: Any) -> Any:
        codes, ahead, t = state
        new = problem.shrink(ahead + step * problem.downhill(ahead)[0], step * problem.lam)
        if restarts:
            t = jnp.where(per_sample((ahead - new) * (new - codes) / step) > 0, 1, t)
        next_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        return new, new + for_samples((t - 1) / next_t, new) * (new - codes), next_t

    return iterate, (start, start, jnp.ones(len(start), start.dtype))


def solve_admm(problem: Problem, start: jax.Array, tol: Any, max_iter: Any) -> tuple[jax.Array, SolverInfo]:
    """Over-relaxed ADMM on unit atoms, with each sample's penalty ρ balanced as it goes.

    By the Woodbury identity the linear step needs only (DDᵀ + ρ)⁻¹, which acts on signals, not on codes. A mask is
    handled by filling in what it hides from the previous iterate, which makes this a proximal ADMM.
    """
    norms, weight = problem.atom_norms(), problem.largest_weight()
    resolvent = _resolvent(problem)
    anchor = 0 if problem.anchor is None else problem.beta * problem.anchor
    beta = 0 if problem.anchor is None else problem.beta
    is_padded = problem.boundary == "valid"
    # The valid boundary is the circular one with the codes that would wrap around held at zero.
    whole = Problem(problem.x, problem.atoms, problem.lam, boundary="circular") if is_padded else problem
    inside = tuple(map(slice, start.shape))

    def widen(codes: jax.Array) -> jax.Array:
        return jnp.pad(codes, [(0, full - part) for full, part in zip(whole.code_shape, codes.shape)])

    def iterate(number: Any, state: Any) -> Any:
        codes, dual, fitted, rho = state
        codes = widen(codes)
        target = fitted + problem.weighted(problem.x - fitted) / for_samples(weight, fitted)
        correction = resolvent(target - whole.synthesise(codes - dual), rho)
        free = codes - dual + whole.analyse(correction) / norms**2
        relaxed = _RELAXATION * free + (1 - _RELAXATION) * codes
        stiffness = for_samples(weight * rho, codes) * norms**2
        new = problem.shrink(stiffness * (relaxed + dual)[inside] + anchor, problem.lam) / (stiffness + beta)
        dual += relaxed - widen(new)

        def size(values: jax.Array) -> jax.Array:
            return jnp.sqrt(per_sample((norms * values) ** 2)) + jnp.finfo(values.dtype).tiny ** 0.25

        def balance() -> jax.Array:
            ratio = size(free - widen(new)) / size(free) / (size(widen(new) - codes) / size(dual))
            return jnp.clip(rho * jnp.clip(jnp.sqrt(ratio), 0.5, 2), 1e-4, 1e4)

        # Convergence is guaranteed only if ρ settles in the end.
        is_due = (number % _CHECK_EVERY == _CHECK_EVERY - 1) & (number < 300)
        new_rho = jax.lax.cond(is_due, balance, lambda: rho)
        fitted = target - for_samples(rho, target) * correction
        return new, dual * for_samples(rho / new_rho, dual), fitted, new_rho

    state = (start, jnp.zeros(whole.code_shape, start.dtype), problem.synthesise(start), jnp.ones_like(weight))
    return _until_certified(problem, iterate, state, tol, max_iter)


def _until_certified(
    problem: Problem, iterate: Callable[[Any, Any], Any], state: Any, tol: Any, max_iter: Any
) -> tuple[jax.Array, SolverInfo]:
    """Iterate until every sample's gap has been small enough. Each keeps the first codes for which it was."""

    def certify(codes: jax.Array, count: Any) -> tuple[jax.Array, SolverInfo]:
        objective, gap = problem.objective_and_gap(codes)
        return codes, SolverInfo(jnp.full(len(codes), count, jnp.int32), objective, gap, is_within(tol, objective, gap))

    def goes_on(loop: Any) -> jax.Array:
        count, _, (_, info) = loop
        return (count < max_iter) & jnp.any(~info.converged & jnp.isfinite(info.objective))

    def advance(loop: Any) -> Any:
        count, state, best = loop
        stop = jnp.minimum(count + _CHECK_EVERY, max_iter).astype(jnp.int32)
        state = jax.lax.fori_loop(count, stop, iterate, state)
        done = best[1].converged
        best = jax.tree.map(lambda old, new: jnp.where(for_samples(done, new), old, new), best, certify(state[0], stop))
        return stop, state, best

    return jax.lax.while_loop(goes_on, advance, (jnp.int32(0), state, certify(state[0], 0)))[2]


def step_sizes(problem: Problem) -> jax.Array:
    """1 / L for each sample and atom. Scaling by the norms makes their spread harmless."""
    if problem.boundary is None:
        atoms = problem.unit_atoms()
        largest = jnp.linalg.eigvalsh(atoms.T @ atoms if atoms.shape[1] < len(atoms) else atoms @ atoms.T)[-1]
    elif problem.atoms.shape[2] == 1:
        largest = (jnp.abs(problem.spectra()) ** 2).sum(-1).max()
    else:
        largest = jnp.linalg.eigvalsh(_spectral_covariance(problem)).max()
    lipschitz = jnp.maximum(largest, 1) * problem.atom_norms() ** 2
    if problem.mask is not None:
        lipschitz *= for_samples(problem.largest_weight(), problem.x)
    return 1 / (lipschitz if problem.anchor is None else lipschitz + problem.beta)


def _spectral_covariance(problem: Problem) -> jax.Array:
    spectra = problem.spectra()
    return jnp.einsum("hwik,hwjk->hwij", spectra, spectra.conj())


def _resolvent(problem: Problem) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """(signal, ρ) → (DDᵀ + ρ)⁻¹ signal, for unit atoms. One eigendecomposition serves every ρ."""
    if problem.boundary is None:
        atoms = problem.unit_atoms()
        values, vectors = jnp.linalg.eigh(atoms.T @ atoms)
        return lambda signal, rho: (signal @ vectors / (values.clip(0)[None] + rho[:, None])) @ vectors.T
    values, vectors = jnp.linalg.eigh(_spectral_covariance(problem))

    def by_frequency(signal: jax.Array, rho: jax.Array) -> jax.Array:
        spectrum = (jnp.fft.rfft2(signal, axes=(1, 2))[..., None] * vectors.conj()[None]).sum(-2)
        spectrum /= values.clip(0)[None] + for_samples(rho, signal)
        return jnp.fft.irfft2((spectrum[..., None, :] * vectors[None]).sum(-1), signal.shape[1:3], axes=(1, 2))

    return by_frequency
