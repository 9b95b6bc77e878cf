"""Iterative solvers for linear systems that differ from sample to sample, and may be singular."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.convergence import repeat_while, warn_unless
from sennit.unsup.solvers.problem import for_samples, largest_per_sample, per_sample, where_samples

_MOST_ITERATIONS = 10_000

LinearMap: TypeAlias = Callable[[Array], Array]


class _Descent(NamedTuple):
    """`size` is the squared length of the slope, and `gain` the largest curvature met so far."""

    iterations: Array
    is_open: Array
    solution: Array
    residual: Array
    direction: Array
    size: Array
    gain: Array

    def goes_on(self) -> Array:
        return (self.iterations < _MOST_ITERATIONS) & self.is_open.any()

    def moved(self, image: Array, curvature: Array, slope_of: LinearMap) -> "_Descent":
        """A conjugate gradient step, given what the map makes of the direction and the curvature along it."""
        step = jnp.where(self.is_open, self.size / curvature, 0)
        solution = self.solution + for_samples(step, self.solution) * self.direction
        residual = self.residual - for_samples(step, image) * image
        slope = slope_of(residual)
        size = per_sample(slope**2)
        direction = slope + for_samples(jnp.where(self.is_open, size / self.size, 0), slope) * self.direction
        gain = jnp.where(self.is_open, jnp.maximum(self.gain, 1 / step), self.gain)
        return _Descent(self.iterations + 1, self.is_open, solution, residual, direction, size, gain)


def least_squares(forward: LinearMap, adjoint: LinearMap, target: Array, warns: bool) -> Array:
    """For each sample, the shortest v that minimises ‖forward(v) − target‖, by the CGLS iteration.

    If that does not converge there is a warning, or without `warns` the sample gets NaN.
    """
    target, unit = _in_units(target)
    rounding = _squared_rounding(target)

    def iterate(descent: _Descent) -> _Descent:
        image = forward(descent.direction)
        descent = descent.moved(image, per_sample(image**2), adjoint)
        # The gain estimates ‖forward‖², which says how small rounding lets the slope become.
        return descent._replace(is_open=descent.is_open & (descent.size > rounding * descent.gain))

    descent = repeat_while(_Descent.goes_on, iterate, _begin(target, adjoint(target)))
    solution = descent.solution * for_samples(unit, descent.solution)
    if not warns:
        return where_samples(~descent.is_open, solution, jnp.nan)
    message = "The derivative of the codes did not converge: the active atoms are nearly dependent."
    return warn_unless(~descent.is_open.any(), message, solution)


def solve_symmetric(matrix: LinearMap, target: Array, warns: bool) -> Array:
    """For each sample, the pseudo-inverse of a symmetric map with eigenvalues from 0 to about 1, times `target`.

    Conjugate gradients are quick and accurate, but diverge on a singular system. The samples for which they meet a
    flat direction go to `least_squares`.
    """
    scaled, unit = _in_units(target)
    rounding = _squared_rounding(scaled)
    flat = 8 * jnp.finfo(target.dtype).eps

    def iterate(descent: _Descent) -> _Descent:
        image = matrix(descent.direction)
        curvature = per_sample(descent.direction * image)
        is_curved = curvature > flat * per_sample(descent.direction**2)
        descent = descent._replace(is_open=descent.is_open & is_curved).moved(image, curvature, lambda slope: slope)
        return descent._replace(is_open=descent.is_open & (descent.size > rounding))

    descent = repeat_while(_Descent.goes_on, iterate, _begin(scaled, scaled))
    has_failed = descent.size > rounding
    shortest = least_squares(matrix, matrix, where_samples(has_failed, target, 0), warns)
    return where_samples(has_failed, shortest, descent.solution * for_samples(unit, target))


def _begin(target: Array, slope: Array) -> _Descent:
    size = per_sample(slope**2)
    return _Descent(jnp.int32(0), size > 0, 0 * slope, target, slope, size, gain=jnp.zeros_like(size))


def _in_units(target: Array) -> tuple[Array, Array]:
    unit = largest_per_sample(target)
    return target / for_samples(jnp.where(unit > 0, unit, 1), target), unit


def _squared_rounding(target: Array) -> Array:
    return (2 * jnp.finfo(target.dtype).eps) ** 2 * per_sample(target**2)
