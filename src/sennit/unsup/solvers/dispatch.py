"""Solving a `Problem`: choosing the algorithm and the device, and making the result differentiable."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from sennit.core.arrays import committed_device, is_traced
from sennit.core.types import PyTree
from sennit.cpu.bridge import numba_works
from sennit.cpu.threads import jax_is_lost, require_jax
from sennit.devices.placement import find_devices
from sennit.unsup.solvers.admm import FEW_CHANNELS
from sennit.unsup.solvers.arguments import (
    AnyArray,
    cast,
    penalty_weight,
    require_finite,
    without_hidden,
    working_dtype,
)
from sennit.unsup.solvers.certified import ALGORITHMS, Solution, jax_solver
from sennit.unsup.solvers.convergence import MOST_ITERATIONS, depending_on, warn_unless
from sennit.unsup.solvers.derivative import changes_at_minimum
from sennit.unsup.solvers.fista import fista_steps
from sennit.unsup.solvers.kernel_calls import call_kernel, is_under_jit, may_use_kernel
from sennit.unsup.solvers.lasso_cpu import MOST_ATOMS_FOR_GRAM, conv_fista_steps, has_kernel, solve_descent
from sennit.unsup.solvers.penalties import L1
from sennit.unsup.solvers.problem import SINGLE_PRECISION_REACH, Problem, SolverInfo

METHODS = ("auto", "cd", *ALGORITHMS)
_CODES_AT_ONCE = 1 << 22
# Rounding in float32 hides the gap from a smaller tol than this.
_SINGLE_PRECISION_TOL = 5e-5
# How far a solver goes on for a derivative. In float32 the JAX methods may never certify this.
_POLISH_TOL, _POLISH_ITERATIONS = 1e-7, 1000

Devices: TypeAlias = Mesh | Sequence[jax.Device | str]


class _Plan(NamedTuple):
    """How to solve.

    Attributes:
        uses_kernel: Whether Numba solves on the CPU.
        insists: Whether the user named that method, so that other devices send their arrays to the CPU.
        algorithm: The method in JAX, for wherever Numba is not used.
        warns: Whether compiled code may call the host to warn.
    """

    uses_kernel: bool
    insists: bool
    algorithm: str
    tol: float
    max_iter: int
    warns: bool


def solve(
    problem: Problem,
    start: AnyArray | None,
    tol: float,
    max_iter: float,
    method: str = "auto",
    devices: Devices | None = None,
    *,
    returns_info: bool = False,
) -> Solution:
    """Solve a problem whose shapes are known to fit, and warn if that fails.

    With `returns_info`, the user will see the `SolverInfo`, so compiled code holds no callback to warn by.
    """
    _check_options(problem, tol, max_iter, method, devices)
    problem, start = prepared(problem, start)
    if problem.x.shape[0] == 0:
        return at_home(_no_samples(problem), problem)

    insists = method == "cd" and numba_works()
    uses_kernel = insists or (method == "auto" and devices is None and _suits_kernel(problem, start))
    if not uses_kernel:
        require_jax("This solver")
    is_compiled = any(map(is_traced, jax.tree.leaves((problem, start)))) or (not uses_kernel and is_under_jit())
    algorithm = _best_algorithm(problem, is_compiled) if method in ("auto", "cd") else method
    warns = not (returns_info and is_compiled)
    plan = _Plan(uses_kernel, insists, algorithm, float(tol), int(min(max_iter, MOST_ITERATIONS)), warns)

    if is_compiled:
        if devices is not None:
            raise ValueError("devices= cannot split samples under jit, vmap or grad. Shard the input instead.")
        codes, info = _solve_traced(plan, varying_like_samples(problem), start)
    else:
        require_sound(problem, start)
        if uses_kernel:
            found = solve_descent(problem, start, plan.tol, plan.max_iter)
            return warn_unless(found[1].converged.all(), _shortfall(problem, plan), at_home(found, problem))
        codes, info = _solve_in_chunks(plan, problem, start, devices)
    return warn_unless(info.converged.all(), _shortfall(problem, plan), (codes, info)) if warns else (codes, info)


def take_steps(problem: Problem, start: Array | None, steps: int) -> Array:
    """A fixed number of FISTA steps, which cannot be differentiated."""
    problem, _ = prepared(problem, None)
    dtype = problem.x.dtype
    start = jnp.zeros(problem.code_shape, dtype) if start is None else start.astype(dtype)
    is_valid_convolution = problem.is_convolution and problem.operator.boundary == "valid"
    if not (is_valid_convolution and type(problem.penalty) is L1 and _suits_kernel(problem, start)):
        return fista_steps(problem, start, steps)

    step_sizes = problem.step_sizes().reshape(-1, start.shape[-1])
    rates = jnp.broadcast_to(step_sizes, (start.shape[0], start.shape[-1]))
    return call_kernel(
        lambda problem, rows: conv_fista_steps(problem, rows[0], rows[1], steps),
        lambda problem, rows: fista_steps(problem, rows[0], steps),
        start,
        problem,
        (start, rates),
    )


def prepared(problem: Problem, start: AnyArray | None) -> tuple[Problem, AnyArray | None]:
    """The problem and its start in one floating dtype, with zeros for the entries that the mask hides."""
    dtype = working_dtype(problem.x, *filter(_is_floating, jax.tree.leaves(problem.operator)))
    numbers = {name: getattr(problem, name) for name in ("x", "mask", "beta", "anchor")}
    numbers, start = jax.tree.map(lambda value: cast(value, dtype), (numbers, start))
    numbers["x"] = without_hidden(numbers["x"], numbers["mask"])
    if problem.has_atoms:
        operator = jax.tree.map(lambda atoms: cast(atoms, dtype), problem.operator)
    else:
        operator = _cast_floats(problem.operator, dtype)
    penalty = _cast_floats(problem.penalty, dtype)
    if start is not None and problem.is_l1 and penalty.nonnegative:
        start = start.clip(0)
    lam = penalty_weight(problem.lam, dtype)
    return dataclasses.replace(problem, operator=operator, penalty=penalty, lam=lam, **numbers), start


def require_sound(problem: Problem, start: AnyArray | None) -> None:
    """Refuse a problem that is not traced if its answer would mean nothing."""
    require_finite(problem.x, "x")
    require_finite(problem.mask, "The mask")
    require_finite(problem.anchor, "The encoder's prediction")
    require_finite(start, "init")
    if problem.has_atoms:
        require_finite(problem.operator.atoms, "The dictionary")
    else:
        _require_adjoint(problem)


def at_home(result: PyTree, problem: Problem) -> PyTree:
    """NumPy arrays, moved to the device of the problem. Where JAX cannot run, they stay as they are."""
    return result if jax_is_lost() else jax.device_put(result, _home(problem))


def varying_like_samples(problem: Problem) -> Problem:
    """Under `shard_map`, JAX's linear solve needs all its arrays to have the type of those that differ by device."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return problem
    return depending_on(jnp.any(problem.x != 0), problem)


def _check_options(problem: Problem, tol: float, max_iter: float, method: str, devices: Devices | None) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if not (0 < tol < math.inf and max_iter >= 0):
        raise ValueError(f"tol must be positive and max_iter not negative, got {tol} and {max_iter}.")
    if method == "cd" and devices is not None:
        raise ValueError("method='cd' runs on the host and cannot use devices=. Use 'auto', 'fista' or 'admm'.")
    if method == "cd" and not has_kernel(problem):
        raise ValueError(
            "method='cd' takes an L1 penalty, with a dictionary or with filters for signals or images. Use 'auto'."
        )
    if method == "admm" and not problem.has_atoms:
        raise ValueError("method='admm' takes a dictionary or filters, and no other operator. Use 'auto' or 'fista'.")


def _require_adjoint(problem: Problem) -> None:
    """With a wrong adjoint, the gap would certify wrong codes."""
    rng, dtype = np.random.default_rng(0), problem.x.dtype
    one_sample = problem.rows(slice(1))
    codes, signals = (
        jnp.asarray(rng.normal(size=shape), dtype) for shape in (one_sample.code_shape, one_sample.x.shape)
    )
    with jax.default_matmul_precision("highest"):
        _, transpose = jax.vjp(one_sample.synthesise, codes)
        expected, found = transpose(signals)[0], one_sample.analyse(signals)
    if not jnp.abs(found - expected).max() <= 1e-3 * jnp.abs(expected).max():
        raise ValueError(
            f"{type(problem.operator).__name__}.adjoint is not the transpose of its apply, or one of them is not "
            "finite. jax.linear_transpose gives the right one."
        )


def _suits_kernel(problem: Problem, start: AnyArray | None) -> bool:
    if not (has_kernel(problem) and may_use_kernel(problem)):
        return False
    # A start or an anchor may be dense, and then needs the whole Gram matrix.
    is_cold = start is None and problem.anchor is None
    return problem.is_convolution or is_cold or len(problem.operator.atoms) <= MOST_ATOMS_FOR_GRAM


def _best_algorithm(problem: Problem, is_compiled: bool) -> str:
    """ADMM needs a half to a tenth of FISTA's iterations, so it is chosen unless something speaks against it.

    A compiled step should call no eigensolver, for which a GPU waits on the host. For a dense problem, a mask undoes
    ADMM's lead, and few atoms make its iterations costly.
    """
    if problem.is_convolution:
        suits_admm = not is_compiled or problem.x.shape[-1] <= FEW_CHANNELS
    elif problem.is_dense:
        count, features = problem.operator.atoms.shape
        suits_admm = not is_compiled and problem.mask is None and count > features
    else:
        suits_admm = False
    return "admm" if suits_admm else "fista"


def _shortfall(problem: Problem, plan: _Plan) -> str:
    message = (
        f"The solver did not reach tol={plan.tol:g} for every sample in {plan.max_iter} iterations, or met NaN under "
        "jit or grad. Raise max_iter or tol; return_info=True shows each sample's gap."
    )
    if problem.has_built_in_penalty:
        return message
    return f"{message} If it does not fall, check {type(problem.penalty).__name__}'s prox and dual against its value."


def _no_samples(problem: Problem) -> tuple[np.ndarray, SolverInfo]:
    empty = np.zeros(0, problem.x.dtype)
    return empty.reshape(problem.code_shape), SolverInfo(empty.astype(np.int32), empty, empty, empty.astype(bool))


def _home(problem: Problem) -> jax.Device | None:
    devices = map(committed_device, jax.tree.leaves((problem.operator, problem.x)))
    return next((device for device in devices if device is not None), None)


def _is_floating(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _cast_floats(tree: PyTree, dtype: DTypeLike) -> PyTree:
    return jax.tree.map(lambda array: cast(array, dtype) if _is_floating(array) else array, tree)


def _solve_in_chunks(plan: _Plan, problem: Problem, start: AnyArray | None, devices: Devices | None) -> Solution:
    """Memory beyond the input and the result does not grow with the samples."""
    if devices is None and isinstance(problem.x, Array) and len(problem.x.devices()) > 1:
        devices = sorted(problem.x.devices(), key=lambda device: device.id)
    rows: jax.Device | NamedSharding | None
    if devices is None:
        rows = whole = _home(problem)
        device_count = 1
    else:
        mesh = Mesh(np.array(find_devices(devices)), ("samples",))
        rows, whole = NamedSharding(mesh, PartitionSpec("samples")), NamedSharding(mesh, PartitionSpec())
        device_count = mesh.size

    count, dtype = len(problem.x), problem.x.dtype
    most_per_device = _CODES_AT_ONCE / math.prod(problem.code_shape[1:])
    size = device_count * math.ceil(min(count / device_count, most_per_device))
    needs_double = _needs_double(problem, plan.tol)
    solver = jax_solver(problem, plan.algorithm, plan.tol, plan.max_iter)

    def solve_chunk(first: int) -> Solution:
        # The last chunk repeats its last sample, so that all chunks share one compilation.
        part = np.minimum(np.arange(first, first + size), count - 1)
        chunk = problem.rows(part)
        codes = np.zeros(chunk.code_shape, dtype) if start is None else start[part]
        with jax.enable_x64() if needs_double else contextlib.nullcontext():
            arguments = chunk, codes
            if rows is not None:
                arguments = jax.device_put(arguments, (chunk.places(rows, whole), rows))
            return _cast_floats(solver(*_cast_floats(arguments, np.float64 if needs_double else dtype)), dtype)

    solutions = [solve_chunk(first) for first in range(0, count, size)]
    if size == count:
        return solutions[0]
    return jax.tree.map(lambda *chunks: jnp.concatenate(chunks)[:count], *solutions)


def _needs_double(problem: Problem, tol: float) -> bool:
    if tol < _SINGLE_PRECISION_TOL:
        return True
    size = float(abs(problem.x).max()) * float(problem.atom_lengths().max())
    return tol * float(problem.lam) < SINGLE_PRECISION_REACH * size


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_traced(plan: _Plan, problem: Problem, start: Array | None) -> Solution:
    in_jax = jax_solver(problem, plan.algorithm, plan.tol, plan.max_iter)
    if not plan.uses_kernel:
        return in_jax(problem, start)
    count, dtype = problem.x.shape[0], problem.x.dtype
    info = SolverInfo._make(jax.ShapeDtypeStruct((count,), kind) for kind in (np.int32, dtype, dtype, np.bool_))
    like = jax.ShapeDtypeStruct(problem.code_shape, dtype), info
    in_numpy = functools.partial(solve_descent, tol=plan.tol, max_iter=plan.max_iter)
    return call_kernel(in_numpy, in_jax, like, problem, start, insists=plan.insists)


@_solve_traced.defjvp
def _solve_with_derivative(
    plan: _Plan, primals: tuple[Problem, Array | None], tangents: tuple[Problem, Array | None]
) -> tuple[Solution, Solution]:
    (problem, start), (tangent, _) = primals, tangents
    codes, info = _solve_traced(plan, problem, start)
    # Codes that are within the usual `tol` often have an atom too many or too few, which the derivative would show.
    polished = codes
    if plan.tol > _POLISH_TOL:
        polishing = plan._replace(tol=_POLISH_TOL, max_iter=min(plan.max_iter, _POLISH_ITERATIONS))
        polished, _ = _solve_traced(polishing, problem, codes)
    code_change, objective_change = changes_at_minimum(problem, tangent, polished, plan.warns)
    # A count or a flag has no derivative.
    no_change = jax.custom_derivatives.zero_from_primal(info.converged)
    return (codes, info), (code_change, SolverInfo(no_change, objective_change, jnp.zeros_like(info.gap), no_change))
