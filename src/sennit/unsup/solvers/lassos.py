"""The lasso and the convolutional lasso: from the user's arguments to a `Problem`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import is_traced
from sennit.core.types import ArrayInput
from sennit.unsup.solvers.arguments import (
    AnyArray,
    as_rows,
    penalty_weight,
    real_array,
    samples_and_mask,
)
from sennit.unsup.solvers.dispatch import Devices, solve
from sennit.unsup.solvers.operators import ConvOperator, DenseOperator, Operator
from sennit.unsup.solvers.penalties import L1, GroupL1, Penalty, WeightedL1, chosen_penalty, for_solver, require_atoms
from sennit.unsup.solvers.problem import Problem


def lasso(
    x: ArrayInput,
    dictionary: ArrayInput | Operator,
    lam: ArrayInput,
    *,
    l2: ArrayInput = 0,
    groups: ArrayInput | None = None,
    penalty: Penalty | None = None,
    tol: float = 1e-3,
    max_iter: int = 10_000,
    method: str = "auto",
    init: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    nonnegative: bool = False,
    devices: Devices | None = None,
    return_info: bool = False,
) -> Any:
    """The codes z that minimise ½‖mask ⊙ (x − zD)‖² + λ‖z‖₁ + ½ l2 ‖z‖² for each row of `x`.

    It works under `jit`, `vmap`, `grad` and `jax.export`. The derivative is that of the exact solution.

    Args:
        x: The samples, `(..., features)`. The masked entries of a `np.ma` array count as missing.
        dictionary: D, `(atoms, features)`. Or any `Operator`, for which `x` has one batch axis.
        lam: λ, which must be positive: one number, or a weight for each atom, `(atoms,)`.
        l2: The weight of the squared term, which makes this the elastic net.
        groups: A label for each atom, `(atoms,)`. The penalty is then λ Σ‖z_g‖₂, under which atoms with the same
            label are used together or not at all. The atoms of a group must have the same λ.
        penalty: A `Penalty` g, for λ g(z) in place of λ‖z‖₁.
        tol: A bound, certified by the duality gap, on the relative error of each sample's objective.
        max_iter: If a sample needs more iterations, there is a `ConvergenceWarning`.
        method: `"cd"` is coordinate descent in Numba, which `"auto"` picks for an L1 penalty on the CPU. `"fista"`
            and `"admm"` are in JAX, and take any penalty on any device.
        init: Codes to start from, `(..., atoms)`.
        mask: Weights of the shape of `x` or of one sample. Where one is 0, `x` may hold anything, NaN too.
        nonnegative: Allow no negative codes.
        devices: A mesh or a list of devices to split the samples over. Sharded input stays sharded.
        return_info: Also return how the solver fared. Compiled code then gives no warning, which would call the host.

    Returns:
        The codes, `(..., atoms)`, or with `return_info` the pair of them and a `SolverInfo`.

    Example:
        >>> sn.unsup.lasso(jnp.array([[3.0, -0.5]]), jnp.eye(2), 1.0, tol=1e-8).tolist()
        [[2.0, 0.0]]
    """
    if isinstance(dictionary, Operator):
        samples, weights = samples_and_mask(x, mask)
        if samples.ndim < 2 and not isinstance(dictionary, ConvOperator):
            raise ValueError(f"With an Operator, x needs a batch axis first, but has shape {samples.shape}.")
        operator, batch = dictionary, samples.shape[:1]
    else:
        samples, weights = samples_and_mask(x, mask, sample_rank=1)
        atoms, batch = real_array(dictionary, "the dictionary"), samples.shape[:-1]
        samples = as_rows(samples, atoms, "lasso")
        weights = None if weights is None else weights.reshape(samples.shape)
        operator = DenseOperator(atoms)

    code_shape = Problem(samples, operator, lam).code_shape
    weight, penalty = _weight_and_penalty(lam, groups, penalty, bool(nonnegative), code_shape[-1])
    problem = Problem(samples, operator, weight, penalty, weights, beta=_ridge(l2))
    start = None if init is None else _checked_start(init, (*batch, *code_shape[1:])).reshape(code_shape)
    codes, info = solve(problem, start, tol, max_iter, method, devices, returns_info=return_info)
    if len(batch) != 1:
        codes, info = jax.tree.map(lambda array: array.reshape(batch + array.shape[1:]), (codes, info))
    return (codes, info) if return_info else codes


def conv_lasso(
    x: ArrayInput,
    filters: ArrayInput,
    lam: ArrayInput,
    *,
    boundary: str = "valid",
    l2: ArrayInput = 0,
    groups: ArrayInput | None = None,
    penalty: Penalty | None = None,
    tol: float = 1e-3,
    max_iter: int = 10_000,
    method: str = "auto",
    init: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    nonnegative: bool = False,
    devices: Devices | None = None,
    return_info: bool = False,
) -> Any:
    """The codes z that minimise ½‖mask ⊙ (x − Σ filter_k ∗ z_k)‖² + λ‖z‖₁ + ½ l2 ‖z‖² for each sample.

    The code at `[*position, k]` adds filter `k` to the sample, with its first corner at `position`.

    Args:
        x: Signals `(n, t, c)`, images `(n, h, w, c)` or volumes `(n, d, h, w, c)`.
        filters: `(*size, c, atoms)`, with a size for each spatial axis of `x`.
        lam: λ: one positive number, or one for each filter.
        boundary: With `"valid"`, filters lie wholly inside a sample, so an axis of length n has n − size + 1
            positions. With `"circular"` they wrap around, and it has n.
        l2: The weight of the squared term.
        groups: A label for each filter. At each position, filters with the same label are used together.
        penalty: A `Penalty` g, for λ g(z) in place of λ‖z‖₁.
        tol: A bound, certified by the duality gap, on the relative error of each sample's objective.
        max_iter: If a sample needs more iterations, there is a `ConvergenceWarning`.
        method: As for `lasso`. `"cd"` does not take volumes.
        init: Codes to start from.
        mask: Weights of the shape of `x` or of one sample. Where one is 0, `x` may hold anything, NaN too.
        nonnegative: Allow no negative codes.
        devices: A mesh or a list of devices to split the samples over.
        return_info: Also return how the solver fared. Compiled code then gives no warning, which would call the host.

    Returns:
        The codes, `(n, *positions, atoms)`, or with `return_info` the pair of them and a `SolverInfo`.

    Example:
        >>> signal, bump = jnp.array([0.0, 3.0, 4.0, 0.0]), jnp.array([0.6, 0.8])
        >>> codes = sn.unsup.conv_lasso(signal.reshape(1, 4, 1), bump.reshape(2, 1, 1), 1.0, tol=1e-8)
        >>> codes.ravel().round(2).tolist()
        [0.0, 4.0, 0.0]
    """
    return lasso(
        x,
        ConvOperator(filters, boundary),
        lam,
        l2=l2,
        groups=groups,
        penalty=penalty,
        tol=tol,
        max_iter=max_iter,
        method=method,
        init=init,
        mask=mask,
        nonnegative=nonnegative,
        devices=devices,
        return_info=return_info,
    )


def _lambdas(lam: ArrayInput, count: int) -> AnyArray:
    """One λ, or one for each of `count` atoms."""
    # An integer past 64 bits is no NumPy number.
    lambdas = real_array(float(lam) if isinstance(lam, int) else lam, "lam")
    if lambdas.shape not in ((), (count,)):
        raise ValueError(
            f"lam must be one positive number, or one for each of {count} atoms, got shape {lambdas.shape}."
        )
    return lambdas


def _weight_and_penalty(
    lam: ArrayInput, groups: ArrayInput | None, penalty: Penalty | None, nonnegative: bool, count: int
) -> tuple[AnyArray | float, Penalty]:
    """A scalar λ and a penalty. `nonnegative=`, `groups=` and a λ for each atom are short for built-in penalties."""
    lambdas, penalty = _lambdas(lam, count), chosen_penalty(penalty, nonnegative)
    if groups is not None or lambdas.ndim:
        if type(penalty) is not L1:
            raise ValueError(
                "`penalty=` cannot be combined with `groups=` or a `lam=` for each atom. Make them part of the penalty."
            )
        if not is_traced(lambdas):
            lambdas = penalty_weight(lambdas, np.float64)
        nonnegative = penalty.nonnegative
        penalty = WeightedL1(lambdas, nonnegative) if groups is None else GroupL1(groups, None, nonnegative)
    require_atoms(penalty, count)
    if lambdas.ndim and isinstance(penalty, GroupL1):
        penalty.weights = _group_weights(lambdas, penalty.labels)
    return for_solver(1.0 if lambdas.ndim else lambdas, penalty)


def _group_weights(weights: AnyArray, labels: np.ndarray) -> AnyArray:
    """Each group's weight, which all its atoms must have. Under `jit`, a mismatch cannot be refused and gives NaN."""
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    are_equal = (weights == weights[firsts][labels]).all()
    if is_traced(weights):
        return jnp.where(are_equal, jax.ops.segment_sum(weights / sizes[labels], labels, len(sizes)), jnp.nan)
    if not are_equal:
        raise ValueError("With `groups=`, the atoms of a group must have the same lam. Pass per_group[groups].")
    return weights[firsts]


def _ridge(l2: ArrayInput) -> AnyArray | None:
    """β, or None if there is no squared term."""
    beta = real_array(l2, "l2")
    if beta.ndim or not (is_traced(beta) or 0 <= float(beta) < math.inf):
        raise ValueError(f"l2 must be one number that is zero or positive, got {l2}.")
    return beta if is_traced(beta) or float(beta) > 0 else None


def _checked_start(init: ArrayInput, shape: tuple[int, ...]) -> AnyArray:
    start = real_array(init, "init")
    if start.shape != shape:
        raise ValueError(f"init must have the shape of the codes, {shape}, but has {start.shape}.")
    return start
