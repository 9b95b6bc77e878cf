"""The problem that every solver is given: samples, an operator and a penalty."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sennit.unsup.solvers.arguments import AnyArray
from sennit.unsup.solvers.convergence import duality_gap
from sennit.unsup.solvers.operators import ConvOperator, DenseOperator, Operator
from sennit.unsup.solvers.penalties import L1, WeightedL1, for_atoms, is_built_in

# Float32 resolves a gap only if tol × λ is at least this share of the data's size.
SINGLE_PRECISION_REACH = 1e-5
# Rounding cannot take a gap further below zero than this share of the objective.
_IMPOSSIBLE_GAP = -1e-3
_CLEAR_EXCESS = 1e-2


class SolverInfo(NamedTuple):
    """How a solver fared. Each field has one entry for each sample.

    Attributes:
        iterations: How many iterations the sample took.
        objective: The objective at its codes.
        gap: The duality gap. The objective exceeds its minimum by at most this.
        converged: Whether the gap shows that the relative error of the objective is at most `tol`.
    """

    iterations: AnyArray
    objective: AnyArray
    gap: AnyArray
    converged: AnyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise ½‖mask ⊙ (x − Dz)‖² + ½β‖z − anchor‖² + λ g(z) for each sample.

    Attributes:
        x: The samples.
        operator: D.
        lam: λ: a scalar or, with `unit`, one for each sample.
        penalty: g.
        mask: Weights of the shape of `x`, or None for ones.
        beta: A scalar, or None for zero.
        anchor: An array of the shape of the codes, or None for zeros. It needs `beta`.
        unit: What each sample, its λ, its anchor and its codes have been divided by, or None. The penalty still sees
            codes in the user's units.
    """

    # A field may hold anything that a pytree can: NumPy arrays for the kernels, JAX arrays, tangents or shardings.
    x: Any
    operator: Any
    lam: Any
    penalty: Any = dataclasses.field(default_factory=L1)
    mask: Any = None
    beta: Any = None
    anchor: Any = None
    unit: Any = None

    # A subclass may compute anything, so shortcuts are taken only for the exact classes.

    @property
    def is_dense(self) -> bool:
        return type(self.operator) is DenseOperator

    @property
    def is_convolution(self) -> bool:
        return type(self.operator) is ConvOperator

    @property
    def has_atoms(self) -> bool:
        return self.is_dense or self.is_convolution

    @property
    def is_l1(self) -> bool:
        return type(self.penalty) in (L1, WeightedL1)

    @property
    def has_built_in_penalty(self) -> bool:
        return is_built_in(self.penalty)

    @property
    def code_shape(self) -> tuple[int, ...]:
        kind = type(self.operator) if self.has_atoms else Operator
        return kind._code_shape(self.operator, self.x.shape)

    def rows(self, part: slice | AnyArray) -> "Problem":
        """The same problem for some of the samples."""
        batched = {"x": self.x, "mask": self.mask, "anchor": self.anchor}
        return dataclasses.replace(self, **jax.tree.map(lambda array: array[part], batched))

    def places(self, rows: object, whole: object) -> "Problem":
        """For sharding: `rows` in place of each part that has a batch axis, and `whole` in place of the others."""
        return Problem(rows, whole, whole, whole, mask=rows, beta=whole, anchor=rows, unit=rows)

    def synthesise(self, codes: Array) -> Array:
        """D codes."""
        signals = self.operator.apply(codes)
        if signals.shape != self.x.shape:
            raise ValueError(
                f"The operator gives signals of shape {signals.shape} for samples of shape {self.x.shape}."
            )
        return signals.astype(codes.dtype)

    def analyse(self, signals: Array) -> Array:
        """Dᵀ signals."""
        return self.operator.adjoint(signals).astype(signals.dtype)

    def weighted(self, residual: Array) -> Array:
        return residual if self.mask is None else self.mask**2 * residual

    def slope_and_energy(self, codes: Array) -> tuple[Array, Array]:
        """Minus the gradient of the smooth part, and the value of that part for each sample."""
        residual = self.x - self.synthesise(codes)
        weighted = self.weighted(residual)
        slope = self.analyse(weighted)
        squares = per_sample(weighted * residual)
        if self.beta is not None:
            pull = -codes if self.anchor is None else self.anchor - codes
            slope += self.beta * pull
            squares += self.beta * per_sample(pull**2)
        return slope, squares / 2

    def slope(self, codes: Array) -> Array:
        return self.slope_and_energy(codes)[0]

    def charge(self, codes: Array) -> Array:
        """λ g(codes) for each sample."""
        unit = self._penalty_unit()
        values = jax.vmap(self.penalty.value)(codes * for_samples(unit, codes))
        self._require_shape("value", values, codes.shape[:1])
        return self.lam * values.astype(codes.dtype) / unit

    def prox(self, points: Array, steps: Array) -> Array:
        """The proximal map of λ g. `steps` has the shape of `atom_lengths`, or that with a row for each sample."""
        unit = for_samples(self._penalty_unit(), points)
        steps = steps * for_samples(self.lam, points) * unit
        steps = jnp.broadcast_to(steps, (points.shape[0], *steps.shape[1:]))
        if steps.shape[-1] == 1:
            steps = steps.reshape(points.shape[0])
        codes = jax.vmap(self.penalty.prox)(points * unit, steps)
        self._require_shape("prox", codes, points.shape)
        return codes.astype(points.dtype) / unit

    def objective_and_gap(self, codes: Array) -> tuple[Array, Array]:
        """For each sample, the objective, and the most by which it can be above its minimum."""
        slope, energy = self.slope_and_energy(codes)
        charge = self.charge(codes)
        dual = jax.vmap(self.penalty.dual)(slope / for_samples(self.lam, slope))
        if not isinstance(dual, tuple | list) or len(dual) != 2:
            raise TypeError(f"{type(self.penalty).__name__}.dual must return a pair, (scale, conjugate).")
        scale, conjugate = map(jnp.asarray, dual)
        self._require_shape("dual", scale, energy.shape)
        self._require_shape("dual", conjugate, energy.shape)
        owed = self.lam * conjugate / self._penalty_unit()
        gap = duality_gap(energy, charge, per_sample(codes * slope), scale, owed).astype(codes.dtype)
        objective = energy + charge
        if not self.has_built_in_penalty:
            # Only a wrong `dual` gives such a gap, which must not pass for a certificate.
            is_wrong = gap < _IMPOSSIBLE_GAP * objective
            is_wrong |= self._exceeds_conjugate(slope / for_samples(self.lam, slope), scale, conjugate)
            gap = jnp.where(is_wrong, jnp.nan, gap)
        return objective, jnp.maximum(gap, 0)

    def _exceeds_conjugate(self, slopes: Array, scale: Array, conjugate: Array) -> Array:
        """Whether a trial code z has ⟨scale · slope, z⟩ − g(z) clearly above what `dual` gave as the greatest.

        The gap alone misses a scale that is too large, since at codes of zero that makes it exactly zero.
        """
        trial = jax.vmap(self.penalty.prox)(slopes, jnp.ones(len(slopes), slopes.dtype))
        products = for_samples(scale, slopes) * slopes * trial
        excess = per_sample(products) - jax.vmap(self.penalty.value)(trial) - conjugate
        return excess > _CLEAR_EXCESS * (1 + per_sample(jnp.abs(products)))

    def atom_lengths(self) -> Array:
        """The scale of each atom, shaped to broadcast against codes. Solvers divide by it, so it is never zero.

        Atoms that the penalty ties together share the largest of their lengths. An operator that does not show its
        atoms gives its norm.
        """
        if not self.has_atoms:
            norm = jnp.asarray(self.operator.norm(self.x.shape[1:]), self.x.dtype)
            return jnp.where(norm > 0, norm, 1).reshape((1,) * len(self.code_shape))
        squares = self.penalty._shared_lengths(self.operator._squared_lengths())
        return for_atoms(jnp.sqrt(jnp.where(squares > 0, squares, 1)), self.x)

    def largest_weight(self) -> Array:
        """For each sample, the greatest factor on a squared residual."""
        if self.mask is None:
            return jnp.ones(self.x.shape[0], self.x.dtype)
        largest = largest_per_sample(self.mask**2)
        return jnp.where(largest > 0, largest, 1)

    def step_sizes(self) -> Array:
        """Safe gradient steps 1 / L for each atom and, under a mask, each sample."""
        lengths = self.atom_lengths()
        lipschitz = lengths**2
        if self.has_atoms:
            lipschitz *= jnp.maximum(self.operator._divided(lengths).norm(self.x.shape[1:]), 1) ** 2
        if self.mask is not None:
            lipschitz *= for_samples(self.largest_weight(), lengths)
        if self.beta is not None:
            lipschitz += self.beta
        return 1 / lipschitz

    def _penalty_unit(self) -> Array:
        """A norm is the same function in any units."""
        if self.unit is None or self.has_built_in_penalty:
            return jnp.ones((), self.x.dtype)
        return self.unit

    def _require_shape(self, method: str, found: Array, expected: tuple[int, ...]) -> None:
        if found.shape != expected:
            raise ValueError(
                f"{type(self.penalty).__name__}.{method} sees one sample's code, and must give shape {expected[1:]} "
                f"for it, not {found.shape[1:]}."
            )


def per_sample(values: Array) -> Array:
    """The sum over all axes but the first."""
    return values.sum(tuple(range(1, values.ndim)))


def largest_per_sample(values: Array) -> Array:
    """The largest magnitude over all axes but the first."""
    return jnp.abs(values).max(tuple(range(1, values.ndim)))


def finite_samples(*arrays: Array | None) -> Array:
    """For each sample, whether it is finite in all the arrays."""
    flags = [jnp.isfinite(array).all(tuple(range(1, array.ndim))) for array in arrays if array is not None]
    return jnp.stack(flags).all(0)


def where_samples(condition: AnyArray, chosen: Array, otherwise: Array | float) -> Array:
    """`jnp.where` with one condition for each sample."""
    return jnp.where(for_samples(condition, chosen), chosen, otherwise)


def for_samples(values: AnyArray, like: Array) -> Array:
    """One value for each sample, or one for all, shaped to broadcast against `like`."""
    return jnp.reshape(values, (-1,) + (1,) * (like.ndim - 1))
