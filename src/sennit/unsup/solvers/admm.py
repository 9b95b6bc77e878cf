"""Over-relaxed ADMM, for dictionaries and filters."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.operators import ConvOperator
from sennit.unsup.solvers.problem import Problem, for_samples, per_sample

_RELAXATION = 1.8
# Convergence is guaranteed only if ρ settles in the end.
_LAST_BALANCING = 300
_RHO_RANGE = (1e-4, 1e4)
# Up to this many channels, the system at each frequency is solved by plain arithmetic, with no eigensolver.
FEW_CHANNELS = 4

Resolvent: TypeAlias = Callable[[Array, Array], Array]
"""(signals, ρ) ↦ (DDᵀ + ρ)⁻¹ signals, with a ρ for each sample."""


class AdmmState(NamedTuple):
    """`x` holds the sparse codes, `dual` the multipliers over ρ, and `fitted` the last linear step's signals."""

    x: Array
    dual: Array
    fitted: Array
    rho: Array


class Admm:
    """ADMM on unit atoms, with each sample's ρ balanced as it goes.

    By the Woodbury identity the linear step needs only (DDᵀ + ρ)⁻¹, which acts on signals, not on codes. A mask is
    handled by filling in what it hides from the previous iterate, which makes this a proximal ADMM. The valid boundary
    is the circular one with the codes that would wrap around held at zero.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.lengths = problem.atom_lengths()
        self.weight = problem.largest_weight()
        if problem.is_dense:
            self.whole = problem.operator
            self.resolvent = _dense_resolvent(self.whole._divided(self.lengths).atoms)
        else:
            self.whole = ConvOperator(problem.operator.atoms, "circular")
            self.resolvent = _circular_resolvent(self.whole._divided(self.lengths), problem.x.shape[1:-1])
        self.whole_shape = self.whole._code_shape(problem.x.shape)

    def begin(self, codes: Array) -> AdmmState:
        dual = jnp.zeros(self.whole_shape, codes.dtype)
        return AdmmState(codes, dual, self.problem.synthesise(codes), rho=jnp.ones_like(self.weight))

    def advance(self, state: AdmmState, count: int, done: Array | int) -> AdmmState:
        before = jax.lax.fori_loop(0, count - 1, lambda _, state: self._iterate(state)[0], state)
        after, free = self._iterate(before)
        rho = jnp.where(done < _LAST_BALANCING, self._balanced_rho(before, after, free), after.rho)
        return after._replace(dual=after.dual * for_samples(after.rho / rho, after.dual), rho=rho)

    def _iterate(self, state: AdmmState) -> tuple[AdmmState, Array]:
        """The next state, and the codes from the linear step, which are not sparse."""
        problem, codes = self.problem, self._widened(state.x)
        target = state.fitted + problem.weighted(problem.x - state.fitted) / for_samples(self.weight, problem.x)
        correction = self.resolvent(target - self.whole.apply(codes - state.dual), state.rho)
        free = codes - state.dual + self.whole.adjoint(correction) / self.lengths**2
        relaxed = _RELAXATION * free + (1 - _RELAXATION) * codes
        inside = (slice(None), *map(slice, state.x.shape[1:]))
        new = self._sparse_step((relaxed + state.dual)[inside], state.rho)
        dual = state.dual + relaxed - self._widened(new)
        fitted = target - for_samples(state.rho, target) * correction
        return AdmmState(new, dual, fitted, state.rho), free

    def _sparse_step(self, points: Array, rho: Array) -> Array:
        """The codes that minimise the penalty, the anchor's pull and a pull of strength ρ towards `points`."""
        problem = self.problem
        stiffness = for_samples(self.weight * rho, points) * self.lengths**2
        if problem.beta is None:
            return problem.prox(points, 1 / stiffness)
        pull = stiffness * points
        if problem.anchor is not None:
            pull += problem.beta * problem.anchor
        steps = 1 / (stiffness + problem.beta)
        return problem.prox(steps * pull, steps)

    def _balanced_rho(self, before: AdmmState, after: AdmmState, free: Array) -> Array:
        """A ρ that brings the relative primal and dual residuals closer together."""

        def size(codes: Array) -> Array:
            return jnp.sqrt(per_sample((self.lengths * codes) ** 2)) + jnp.finfo(codes.dtype).tiny ** 0.25

        primal_residual = size(free - self._widened(after.x)) / size(free)
        dual_residual = size(after.x - before.x) / size(after.dual)
        factor = jnp.clip(jnp.sqrt(primal_residual / dual_residual), 0.5, 2)
        return jnp.clip(after.rho * factor, *_RHO_RANGE)

    def _widened(self, codes: Array) -> Array:
        return jnp.pad(codes, [(0, whole - part) for whole, part in zip(self.whole_shape, codes.shape)])


def _dense_resolvent(atoms: Array) -> Resolvent:
    """One eigendecomposition serves every ρ."""
    values, vectors = jnp.linalg.eigh(atoms.T @ atoms)
    return lambda signals, rho: (signals @ vectors / (values.clip(0)[None] + rho[:, None])) @ vectors.T


def _circular_resolvent(operator: ConvOperator, lengths: tuple[int, ...]) -> Resolvent:
    """A circular map acts on each frequency apart, and there it only mixes the channels."""
    spectra = operator._spectra(lengths)
    covariance = (spectra @ spectra.mT.conj())[None]
    solve = _by_elimination(covariance) if covariance.shape[-1] <= FEW_CHANNELS else _by_eigenvectors(covariance)
    axes = range(1, len(lengths) + 1)

    def resolvent(signals: Array, rho: Array) -> Array:
        spectrum = solve(jnp.fft.rfftn(signals, axes=axes), for_samples(rho, signals))
        return jnp.fft.irfftn(spectrum, lengths, axes=axes)

    return resolvent


def _by_elimination(covariance: Array) -> Resolvent:
    """Gauss-Jordan elimination, entry by entry. The matrices are positive definite, so it needs no pivoting."""
    channels = range(covariance.shape[-1])

    def solve(spectrum: Array, rho: Array) -> Array:
        rho = rho[..., 0]
        rows = [[covariance[..., i, j] for j in channels] + [spectrum[..., i]] for i in channels]
        for i in channels:
            # The pivot is at least ρ, whatever rounding has done to it.
            pivot = jnp.maximum(rows[i][i].real, 0) + rho
            rows[i] = [entry / pivot for entry in rows[i]]
            for other in channels:
                if other != i:
                    rows[other] = [entry - rows[other][i] * taken for entry, taken in zip(rows[other], rows[i])]
        return jnp.stack([row[-1] for row in rows], -1)

    return solve


def _by_eigenvectors(covariance: Array) -> Resolvent:
    values, vectors = jnp.linalg.eigh(covariance)

    def solve(spectrum: Array, rho: Array) -> Array:
        weights = (spectrum[..., None] * vectors.conj()).sum(-2) / (values.clip(0) + rho)
        return (weights[..., None, :] * vectors).sum(-1)

    return solve
