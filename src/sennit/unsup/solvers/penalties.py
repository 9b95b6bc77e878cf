"""Penalties: what a sparse problem charges for a code."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sennit.core.arrays import is_traced
from sennit.core.module import Module
from sennit.core.names import built_in
from sennit.core.param import State, value_of
from sennit.core.types import ArrayInput
from sennit.unsup.solvers.arguments import AnyArray, library_of, owned_array, penalty_weight, working_dtype
from sennit.unsup.solvers.pytrees import ArrayHolder

# An atom whose λ is this many times the least is never used. The square of a greater ratio would overflow.
_LARGEST_RATIO = 1e15


class Penalty(ArrayHolder):
    """A convex function g ≥ 0 of one sample's code. With it, `lasso` minimises ½‖x − zD‖² + λ g(z).

    Subclass it, and write `value`, `prox` and `dual` in `jax.numpy`. Each sees the code of one sample: `(atoms,)`, or
    `(*positions, atoms)` for a convolution. The solvers, the duality gap and the gradients follow from those three.
    Arrays that are stored as attributes move with the problem, and can be differentiated. The models and
    `learn_dictionary` take a penalty too.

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


@built_in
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


@built_in
class WeightedL1(L1):
    """g(z) = Σ wᵢ |zᵢ|, which makes some atoms cheaper than others. An array for `lasso`'s `lam` is short for it.

    Args:
        weights: A positive weight for each atom.
        nonnegative: Allow no negative codes.

    Example:
        >>> sn.unsup.WeightedL1([1.0, 2.0]).prox(jnp.array([3.0, 3.0]), 1.0).tolist()
        [2.0, 1.0]
    """

    def __init__(self, weights: ArrayInput, nonnegative: bool = False) -> None:
        super().__init__(nonnegative)
        self.weights = _checked_weights(weights)

    def _weights_like(self, code: Array) -> Array:
        return for_atoms(self.weights, code)


@built_in
class GroupL1(Penalty):
    """g(z) = Σ w_g ‖z_g‖₂, under which the atoms of a group are used together. `lasso`'s `groups=` is short for it.

    For a convolution, the sum is over positions too.

    Args:
        groups: A label for each atom.
        weights: A positive weight for each group, in the sorted order of the labels. By default all are 1.
        nonnegative: Allow no negative codes.

    Example:
        >>> sn.unsup.GroupL1([0, 0, 1]).prox(jnp.array([6.0, 8.0, 4.0]), 5.0).tolist()
        [3.0, 4.0, 0.0]
    """

    def __init__(self, groups: ArrayInput, weights: ArrayInput | None = None, nonnegative: bool = False) -> None:
        if is_traced(groups):
            raise TypeError("`groups=` sets the problem's shape, so it cannot be traced. Pass a NumPy array or a list.")
        if np.ma.is_masked(groups):
            raise ValueError(f"`groups=` must hold one label for each atom, such as [0, 0, 1, 1], got {groups!r}.")
        names, labels = np.unique(np.asarray(groups), return_inverse=True)
        self.labels = labels.astype(np.int32)
        self.weights = np.ones(len(names)) if weights is None else _checked_weights(weights)
        self.nonnegative = bool(nonnegative)
        if len(self.weights) != len(names):
            raise ValueError(f"`weights=` must have an entry for each of {len(names)} groups, not {len(self.weights)}.")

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


class StoredPenalty(Module):
    """A penalty as a field of a model: its arrays are `State`, which is moved and saved, and never trained."""

    def __init__(self, penalty: Penalty) -> None:
        def stored(part: Any) -> Any:
            if isinstance(part, Penalty):
                return StoredPenalty(part)
            return State(part, full_precision=True) if isinstance(part, jax.Array | np.ndarray) else part

        self.penalty_class = type(penalty)
        for name, value in penalty._attributes().items():
            setattr(self, name, jax.tree.map(stored, value, is_leaf=lambda part: isinstance(part, Penalty)))

    def unpacked(self) -> Penalty:
        """The penalty again, with plain arrays."""

        def plain(part: Any) -> Any:
            return part.unpacked() if isinstance(part, StoredPenalty) else value_of(part)

        parts = jax.tree.map(plain, dict(self._fields()), is_leaf=lambda part: isinstance(part, StoredPenalty | State))
        return parts.pop("penalty_class")._from_attributes(parts)


def is_built_in(penalty: Penalty) -> bool:
    """Each built-in penalty is a norm. A subclass may compute anything, so it does not count."""
    return type(penalty) in (L1, WeightedL1, GroupL1)


def chosen_penalty(penalty: Penalty | None, nonnegative: bool = False) -> Penalty:
    """The penalty that the arguments `penalty=` and `nonnegative=` describe."""
    if penalty is None:
        return L1(nonnegative)
    if not isinstance(penalty, Penalty):
        raise TypeError(f"`penalty=` must be an instance of sn.unsup.Penalty, such as L1(), not {penalty!r}.")
    if not nonnegative:
        return penalty
    if not is_built_in(penalty):
        raise ValueError("Your own `penalty=` cannot be combined with `nonnegative=True`. Make that part of it.")
    return _changed(penalty, nonnegative=True)


def is_nonnegative(penalty: Any) -> bool:
    """Whether this is a built-in penalty that allows no negative codes."""
    return is_built_in(penalty) and penalty.nonnegative


def require_atoms(penalty: Any, count: int) -> None:
    """Refuse a built-in penalty that was made for another number of atoms."""
    if type(penalty) is WeightedL1 and len(penalty.weights) != count:
        raise ValueError(f"`weights=` must have an entry for each of {count} atoms, not {len(penalty.weights)}.")
    if type(penalty) is GroupL1 and penalty.labels.shape != (count,):
        raise ValueError(f"`groups=` must hold one label for each of {count} atoms, got shape {penalty.labels.shape}.")


def for_solver(lam: AnyArray | float, penalty: Any) -> tuple[AnyArray | float, Penalty]:
    """The same λ g with a least weight of 1, since the solvers take their units from λ."""
    if type(penalty) not in (WeightedL1, GroupL1):
        return lam, penalty
    if is_traced(penalty.weights):
        weights = penalty_weight(penalty.weights, working_dtype(penalty.weights))
        least = jax.lax.stop_gradient(weights.min())
    else:
        weights = np.asarray(penalty.weights, np.float64)
        least = np.asarray(weights.min())
    return lam * least, _changed(penalty, weights=library_of(weights).minimum(weights / least, _LARGEST_RATIO))


def nearest_allowed(penalty: Penalty, codes: Array) -> Array:
    """For each of a batch of codes, the nearest at which the penalty is finite."""
    if is_built_in(penalty):
        return jax.nn.relu(codes) if is_nonnegative(penalty) else codes
    vanishing_step = jnp.asarray(float(jnp.finfo(codes.dtype).tiny) ** 0.25, codes.dtype)
    return jax.vmap(lambda code: penalty.prox(code, vanishing_step))(codes)


def _changed(penalty: Penalty, **attributes: object) -> Penalty:
    return penalty._from_attributes(penalty._attributes() | attributes)


def _checked_weights(weights: ArrayInput) -> AnyArray:
    array = owned_array(weights, "`weights=`")
    if array.ndim != 1 or not (is_traced(array) or np.all(np.isfinite(array) & (np.asarray(array) > 0))):
        raise ValueError(f"`weights=` must be a vector of positive, finite numbers, got {weights!r}.")
    return array if is_traced(array) else np.asarray(array, np.float64)


def for_atoms(values: AnyArray, like: AnyArray) -> Array:
    """One value for each atom, shaped to broadcast against the codes `like`."""
    return jnp.reshape(values, (1,) * (like.ndim - 1) + (-1,))
