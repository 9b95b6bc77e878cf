"""The lasso problem that every solver is given, dense or convolutional, and its duality gap."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sennit.layers.correlation import Geometry, correlate, correlate_adjoint

# Float32 resolves a gap only if tol × λ is at least this share of the data's size.
SINGLE_PRECISION_REACH = 1e-5


class SolverInfo(NamedTuple):
    """For each sample: how a solver fared. The objective exceeds its minimum by at most `gap`."""

    iterations: Any
    objective: Any
    gap: Any
    converged: Any


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["x", "atoms", "lam", "mask", "beta", "anchor"],
    meta_fields=["boundary", "nonnegative"],
)
@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise ½‖mask ⊙ (x − Dz)‖² + ½β‖z − anchor‖² + λ‖z‖₁ for each sample.

    With no `boundary`, `atoms` is `(atoms, features)`; with one, it is filters `(kh, kw, c, atoms)`. `mask` and
    `anchor` are None or have a batch axis.
    """

    x: Any
    atoms: Any
    lam: Any
    mask: Any = None
    beta: Any = 0.0
    anchor: Any = None
    boundary: str | None = None
    nonnegative: bool = False

    @property
    def code_shape(self) -> tuple[int, ...]:
        if self.boundary is None:
            return len(self.x), len(self.atoms)
        (n, height, width, _), (kh, kw, _, atoms) = self.x.shape, self.atoms.shape
        return (n, height, width, atoms) if self.boundary == "circular" else (n, height - kh + 1, width - kw + 1, atoms)

    def rows(self, part: Any) -> "Problem":
        """The same problem for some of the samples."""
        batched = {"x": self.x, "mask": self.mask, "anchor": self.anchor}
        return dataclasses.replace(self, **jax.tree.map(lambda array: array[part], batched))

    def places(self, rows: Any, whole: Any) -> "Problem":
        """For sharding: `rows` in place of each array that has a batch axis, and `whole` in place of the others."""
        return dataclasses.replace(jax.tree.map(lambda _: rows, self), atoms=whole, lam=whole, beta=whole)

    def analyse(self, signal: jax.Array) -> jax.Array:
        """Dᵀ signal."""
        if self.boundary is None:
            return signal @ self.atoms.T
        if self.boundary == "circular":
            kh, kw = self.atoms.shape[:2]
            signal = jnp.pad(signal, [(0, 0), (0, kh - 1), (0, kw - 1), (0, 0)], mode="wrap")
        return correlate(signal, self.atoms, _VALID)

    def synthesise(self, codes: jax.Array) -> jax.Array:
        """D codes."""
        if self.boundary is None:
            return codes @ self.atoms
        if self.boundary == "valid":
            return correlate_adjoint(codes, self.atoms, _VALID, self.x.shape[1:3])
        return jax.vjp(self.analyse, jnp.zeros(self.x.shape, codes.dtype))[1](codes)[0]

    def weighted(self, residual: jax.Array) -> jax.Array:
        return residual if self.mask is None else self.mask**2 * residual

    def downhill(self, codes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Minus the gradient of the smooth part, and its value for each sample."""
        residual = self.x - self.synthesise(codes)
        weighted = self.weighted(residual)
        slope, energy = self.analyse(weighted), per_sample(weighted * residual)
        if self.anchor is not None:
            slope += self.beta * (self.anchor - codes)
            energy += self.beta * per_sample((self.anchor - codes) ** 2)
        return slope, energy / 2

    def shrink(self, values: jax.Array, threshold: jax.Array) -> jax.Array:
        return values - jnp.clip(values, None if self.nonnegative else -threshold, threshold)

    def objective_and_gap(self, codes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The dual point is the residual, scaled until it is feasible."""
        slope, energy = self.downhill(codes)
        steepest = (slope if self.nonnegative else jnp.abs(slope)).max(tuple(range(1, codes.ndim)))
        scale = self.lam / jnp.maximum(steepest, self.lam)
        penalty = self.lam * jnp.abs(codes)
        gap = (1 - scale) ** 2 * energy + per_sample(penalty - for_samples(scale, codes) * codes * slope)
        return energy + per_sample(penalty), jnp.maximum(gap, 0)

    def atom_norms(self) -> jax.Array:
        """Shaped to broadcast against codes. A zero atom counts as 1, so that it can be divided by."""
        squares = (self.atoms**2).sum(1 if self.boundary is None else (0, 1, 2))
        return jnp.sqrt(jnp.where(squares > 0, squares, 1)).reshape(*[1] * (self.x.ndim - 1), -1)

    def unit_atoms(self) -> jax.Array:
        norms = self.atom_norms()
        return self.atoms / (norms.T if self.boundary is None else norms)

    def spectra(self) -> jax.Array:
        """The unit filters' transforms, `(h, w // 2 + 1, c, atoms)`. Both boundaries are parts of one circular map."""
        return jnp.fft.rfft2(self.unit_atoms(), self.x.shape[1:3], axes=(0, 1))

    def largest_weight(self) -> Any:
        """For each sample, the greatest factor on a squared residual."""
        if self.mask is None:
            return jnp.ones(len(self.x), self.x.dtype)
        largest = (self.mask**2).max(tuple(range(1, self.x.ndim)))
        return jnp.where(largest > 0, largest, 1)


_VALID = Geometry((1, 1), ((0, 0), (0, 0)), (1, 1))


def per_sample(values: jax.Array) -> jax.Array:
    return values.sum(tuple(range(1, values.ndim)))


def for_samples(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value for each sample, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def is_within(tol: Any, objective: Any, gap: Any) -> Any:
    """Whether the relative error is certainly at most `tol`: objective − gap is a lower bound on the minimum."""
    return gap <= tol * (objective - gap)
