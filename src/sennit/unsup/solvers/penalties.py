"""Penalties: what a sparse problem charges for a code."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sennit.unsup.solvers.inputs import AnyArray
from sennit.unsup.solvers.pytrees import ArrayHolder


class Penalty(ArrayHolder):
    """A convex function g ≥ 0 of one sample's code. With it, `lasso` minimises ½‖x − zD‖² + λ g(z).

    Subclass it, and write `value`, `prox` and `dual` in `jax.numpy`. Each sees the code of one sample: `(atoms,)`, or
    `(*positions, atoms)` for a convolution. The solvers, the duality gap and the gradients follow from those three.
    Arrays that are stored as attributes move with the problem, and can be differentiated.

    Attributes:
        separable: Set it to True if g is a sum over the entries of a code. `prox` then gets a step for each atom,
            which is quicker when the atoms differ in length.

    Example:
        >>> class Ridge(sn.unsup.Penalty):
        ...     def value(self, code):
        ...         return jnp.sum(code**2) / 2
        ...
        ...     def prox(self, point, step):
        ...         return point / (1 + step)
        ...
        ...     def dual(self, slope):
        ...         return 1.0, jnp.sum(slope**2) / 2
        >>> sn.unsup.lasso(jnp.array([3.0, -1.0]), jnp.eye(2), 1.0, penalty=Ridge()).round(2).tolist()
        [1.5, -0.5]
    """

    separable: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, code: Array) -> Array:
        """The penalty g(code).

        Args:
            code: One sample's code. It has come from `prox`, so it meets any constraint that g stands for.

        Returns:
            A scalar.
        """

    @abc.abstractmethod
    def prox(self, point: Array, step: Array) -> Array:
        """The proximal map: the z that minimises step · g(z) + ½‖z − point‖².

        Args:
            point: An array of the shape of a code.
            step: A positive scalar or, if the penalty is `separable`, an array that broadcasts against `point`.

        Returns:
            A code.
        """

    @abc.abstractmethod
    def dual(self, slope: Array) -> tuple[ArrayLike, ArrayLike]:
        """What the duality gap needs of the convex conjugate g*(u) = max over z of ⟨u, z⟩ − g(z).

        Args:
            slope: An array of the shape of a code.

        Returns:
            Two scalars: the largest scale up to 1 at which g*(scale · slope) is finite, and that value of g*. For a
                norm they are 1 / max(1, the dual norm of `slope`) and 0.
        """

    def _shared_lengths(self, lengths: Array) -> Array:
        """The atoms' lengths, made equal among the atoms that `prox` must give the same step."""
        return lengths if self.separable else lengths.max(keepdims=True)


class L1(Penalty):
    """The lasso's penalty, g(z) = Σ |zᵢ|. On the CPU it has solvers of its own, in Numba.

    Args:
        nonnegative: Allow no negative codes.

    Example:
        >>> sn.unsup.L1().prox(jnp.array([3.0, -0.5]), 1.0).tolist()
        [2.0, 0.0]
    """

    separable = True

    def __init__(self, nonnegative: bool = False) -> None:
        self.nonnegative = bool(nonnegative)

    def value(self, code: Array) -> Array:
        """Σ |codeᵢ|."""
        return jnp.sum(self._weights_like(code) * jnp.abs(code))

    def prox(self, point: Array, step: Array) -> Array:
        """Each entry of `point`, moved `step` towards zero and no further."""
        threshold = step * self._weights_like(point)
        return point - jnp.clip(point, None if self.nonnegative else -threshold, threshold)

    def dual(self, slope: Array) -> tuple[ArrayLike, ArrayLike]:
        """The scale that brings the steepest entry of `slope` down to 1, and 0."""
        steepness = slope if self.nonnegative else jnp.abs(slope)
        return 1 / jnp.maximum(jnp.max(steepness / self._weights_like(slope)), 1), 0.0

    def _weights_like(self, code: Array) -> Array | float:
        return 1.0


class WeightedL1(L1):
    """g(z) = Σ wᵢ |zᵢ|, with a weight of at least 1 for each atom."""

    def __init__(self, weights: AnyArray, nonnegative: bool) -> None:
        super().__init__(nonnegative)
        self.weights = weights

    def _weights_like(self, code: Array) -> Array:
        return for_atoms(self.weights, code)


class GroupNorms(Penalty):
    """g(z) = Σ w_g ‖z_g‖₂ over groups of atoms and, for a convolution, over positions.

    Args:
        labels: Each atom's group, numbered from 0.
        weights: A weight of at least 1 for each group.
        nonnegative: Allow no negative codes.
    """

    def __init__(self, labels: np.ndarray, weights: AnyArray, nonnegative: bool) -> None:
        self.labels = labels
        self.weights = weights
        self.nonnegative = nonnegative

    def value(self, code: Array) -> Array:
        lengths = self._group_lengths(code)
        return jnp.sum(for_atoms(self.weights, lengths) * lengths)

    def prox(self, point: Array, step: Array) -> Array:
        point = self._allowed_part(point)
        lengths = self._group_lengths(point)[..., self.labels]
        threshold = step * for_atoms(self.weights[self.labels], point)
        is_active = lengths > threshold
        shrinkage = jnp.where(is_active, threshold, 1) / jnp.where(is_active, lengths, 1)
        return jnp.where(is_active, (1 - shrinkage) * point, 0)

    def dual(self, slope: Array) -> tuple[ArrayLike, ArrayLike]:
        lengths = self._group_lengths(self._allowed_part(slope))
        return 1 / jnp.maximum(jnp.max(lengths / for_atoms(self.weights, lengths)), 1), 0.0

    def _shared_lengths(self, lengths: Array) -> Array:
        return jax.ops.segment_max(lengths, self.labels, len(self.weights))[self.labels]

    def _allowed_part(self, code: Array) -> Array:
        return jax.nn.relu(code) if self.nonnegative else code

    def _group_lengths(self, code: Array) -> Array:
        squares = jax.ops.segment_sum(jnp.moveaxis(code**2, -1, 0), self.labels, len(self.weights))
        # The root has no derivative at zero.
        is_zero = squares == 0
        return jnp.moveaxis(jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares))), 0, -1)


def for_atoms(values: AnyArray, like: AnyArray) -> Array:
    """One value for each atom, shaped to broadcast against the codes `like`."""
    return jnp.reshape(values, (1,) * (like.ndim - 1) + (-1,))
