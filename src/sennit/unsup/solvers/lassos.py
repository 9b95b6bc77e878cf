"""The lasso and the convolutional lasso: checking the input, choosing a solver and differentiating the result."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sennit.core.arrays import committed_device, is_traced
from sennit.core.param import value_of
from sennit.devices.placement import find_devices
from sennit.unsup.solvers.convergence import MOST_ITERATIONS, warn_unless
from sennit.unsup.solvers.derivative import change_in_codes, change_in_objective
from sennit.unsup.solvers.descent import MOST_ATOMS_FOR_GRAM, conv_fista_steps, solve_descent
from sennit.unsup.solvers.host import call_numpy, is_for_host, on_each_device
from sennit.unsup.solvers.problem import SINGLE_PRECISION_REACH, Problem, SolverInfo
from sennit.unsup.solvers.proximal import fista_steps, rescaled, solve_admm, solve_fista, step_sizes

METHODS = ("auto", "cd", "fista", "admm")
_IN_JAX = {"fista": jax.jit(rescaled(solve_fista)), "admm": jax.jit(rescaled(solve_admm))}
_CODES_AT_ONCE = 1 << 22
# Rounding in float32 hides the gap from a smaller tol than this.
_SINGLE_PRECISION_TOL = 5e-5
# How far a solver goes on for a derivative. In float32 the JAX methods may never certify this.
_POLISH_TOL, _POLISH_ITERATIONS = 1e-7, 1000


def lasso(
    x: Any,
    dictionary: Any,
    lam: float,
    *,
    tol: float = 1e-3,
    max_iter: int = 10_000,
    method: str = "auto",
    init: Any = None,
    mask: Any = None,
    nonnegative: bool = False,
    devices: Any = None,
    return_info: bool = False,
) -> Any:
    """The codes z that minimise ½‖mask ⊙ (x − zD)‖² + λ‖z‖₁ for each row of `x`, with D of shape `(atoms, features)`.

    It works under `jit`, `vmap` and `grad`; the derivative is that of the exact solution on its support.

    Args:
        tol: A bound, certified by the duality gap, on the relative error of each sample's objective.
        max_iter: If a sample needs more iterations, there is a `ConvergenceWarning`.
        method: `"cd"` is coordinate descent in Numba, which `"auto"` picks on the CPU. `"fista"` and `"admm"` are
            in JAX and run on any device.
        init: Codes to start from.
        mask: Weights of the shape of `x` or of one sample. Where one is 0, `x` may hold anything, NaN too.
        nonnegative: Allow no negative codes.
        devices: A mesh or a list of devices to split the samples over. Sharded input stays sharded.
        return_info: Return `(codes, SolverInfo)`.

    >>> sn.unsup.lasso(jnp.array([[3.0, -0.5]]), jnp.eye(2), 1.0, tol=1e-8).tolist()
    [[2.0, 0.0]]
    """
    x, dictionary = _array(x), _array(dictionary)
    if dictionary.ndim != 2 or x.shape[-1:] != dictionary.shape[1:] or not dictionary.size:
        raise ValueError(
            f"lasso needs x of shape (samples, features) and a dictionary (atoms, features), got {x.shape} and "
            f"{dictionary.shape}."
        )
    batch, (atoms, features) = x.shape[:-1], dictionary.shape
    mask = None if mask is None else checked_mask(mask, x.shape, 1).reshape(-1, features)
    init = None if init is None else _checked_init(init, (*batch, atoms)).reshape(-1, atoms)
    problem = Problem(x.reshape(-1, features), dictionary, lam, mask, nonnegative=bool(nonnegative))
    codes, info = solve(problem, init, tol, max_iter, method, devices)
    if len(batch) != 1:
        codes, info = codes.reshape(*batch, atoms), jax.tree.map(lambda values: values.reshape(batch), info)
    return (codes, info) if return_info else codes


def conv_lasso(
    x: Any,
    filters: Any,
    lam: float,
    *,
    boundary: str = "valid",
    tol: float = 1e-3,
    max_iter: int = 10_000,
    method: str = "auto",
    init: Any = None,
    mask: Any = None,
    nonnegative: bool = False,
    devices: Any = None,
    return_info: bool = False,
) -> Any:
    """`lasso` for images `(n, h, w, c)` and filters `(kh, kw, c, atoms)`.

    The code at `[i, j, k]` adds filter `k` to the image with its first corner at `[i, j]`. With the `"valid"`
    boundary, codes are `(n, h − kh + 1, w − kw + 1, atoms)`. With `"circular"`, filters wrap around, and codes are
    `(n, h, w, atoms)`.
    """
    x, filters = _array(x), _array(filters)
    if boundary not in ("valid", "circular"):
        raise ValueError(f"boundary must be 'valid' or 'circular', not {boundary!r}.")
    if x.ndim != 4 or filters.ndim != 4 or x.shape[3] != filters.shape[2] or not filters.size:
        raise ValueError(
            f"conv_lasso needs images (n, h, w, c) and filters (kh, kw, c, atoms), got {x.shape} and {filters.shape}."
        )
    if x.shape[1] < filters.shape[0] or x.shape[2] < filters.shape[1]:
        raise ValueError(f"The images, {x.shape[1:3]}, are smaller than the filters, {filters.shape[:2]}.")
    mask = None if mask is None else checked_mask(mask, x.shape, 3)
    problem = Problem(x, filters, lam, mask, boundary=boundary, nonnegative=bool(nonnegative))
    init = None if init is None else _checked_init(init, problem.code_shape)
    codes, info = solve(problem, init, tol, max_iter, method, devices)
    return (codes, info) if return_info else codes


def solve(
    problem: Problem, start: Any, tol: float, max_iter: int, method: str = "auto", devices: Any = None
) -> tuple[jax.Array, SolverInfo]:
    """Solve a problem whose shapes are known to fit, and warn if that fails."""
    problem, start = _prepared(problem, start, tol, max_iter, method)
    max_iter = int(min(max_iter, MOST_ITERATIONS))
    if devices is not None and method == "cd":
        raise ValueError("method='cd' runs on the host and cannot use devices=. Use 'auto', 'fista' or 'admm'.")
    if not len(problem.x):
        empty = np.zeros(0, problem.x.dtype)
        info = SolverInfo(empty.astype(np.int32), empty, empty, empty > 0)
        return jax.device_put((empty.reshape(problem.code_shape), info), _home(problem))
    if any(map(is_traced, jax.tree.leaves((problem, start)))):
        if devices is not None:
            raise ValueError("devices= cannot split samples under jit, vmap or grad. Shard the input instead.")
        method = _chosen(method, problem, start, None)
        start = jnp.zeros(problem.code_shape, problem.x.dtype) if start is None else start
        codes, info = _differentiable(method, tol, max_iter, problem, start)
    else:
        _require_finite(problem, start)
        codes, info = _solve_concrete(problem, start, tol, max_iter, method, devices)
    warn_unless(
        info.converged.all(),
        f"The solver did not reach tol={tol:g} for every sample in {max_iter} iterations, or met NaN under jit or "
        "grad. Raise max_iter or tol; return_info=True shows each sample's gap.",
    )
    return codes, info


def take_steps(problem: Problem, start: Any, steps: int) -> jax.Array:
    """A fixed number of FISTA steps, which cannot be differentiated."""
    dtype = problem.x.dtype
    start = jnp.zeros(problem.code_shape, dtype) if start is None else start.astype(dtype)
    if problem.boundary != "valid" or _chosen("auto", problem, start, None) != "cd":
        return fista_steps(problem, start, steps)

    def call(problem: Problem, start: jax.Array) -> jax.Array:
        return call_numpy(functools.partial(conv_fista_steps, steps=steps), start, problem, start, step_sizes(problem))

    return on_each_device(call, problem, start)


def _array(value: Any) -> Any:
    value = value_of(value)
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (value.dtype.kind in "biu" or jnp.issubdtype(value.dtype, jnp.floating)):
        raise TypeError(f"The solvers take real arrays, not {value.dtype}.")
    return value


def checked_mask(mask: Any, shape: tuple[int, ...], sample_rank: int) -> Any:
    mask = _array(mask)
    if mask.ndim not in (sample_rank, len(shape)) or any(
        m not in (1, n) for m, n in zip(mask.shape[::-1], shape[::-1])
    ):
        raise ValueError(f"The mask must have the shape of x, {shape}, or of one sample, but has {mask.shape}.")
    return (jnp if isinstance(mask, jax.Array) else np).broadcast_to(mask, shape)


def _checked_init(init: Any, shape: tuple[int, ...]) -> Any:
    if (init := _array(init)).shape != shape:
        raise ValueError(f"init must have the shape of the codes, {shape}, but has {init.shape}.")
    return init


def _prepared(problem: Problem, start: Any, tol: float, max_iter: int, method: str) -> tuple[Problem, Any]:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if np.ndim(problem.lam) or not (is_traced(problem.lam) or 0 < problem.lam < math.inf):
        raise ValueError(f"lam must be one positive number, got {problem.lam}. For λ = 0, use least squares.")
    if not tol > 0 or max_iter < 0:
        raise ValueError(f"tol must be positive and max_iter not negative, got {tol} and {max_iter}.")
    dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, (problem.x.dtype, problem.atoms.dtype)), jnp.float32)
    problem, start = jax.tree.map(
        lambda value: value.astype(dtype, copy=False) if hasattr(value, "astype") else np.asarray(value, dtype),
        (problem, start),
    )
    if problem.mask is not None:
        xp = jnp if isinstance(problem.x, jax.Array) or is_traced(problem.mask) else np
        mask = problem.mask if is_traced(problem.mask) else np.asarray(problem.mask)
        problem = dataclasses.replace(problem, x=xp.where(mask != 0, problem.x, 0))
    return problem, start if start is None or not problem.nonnegative else start.clip(0)


def _require_finite(problem: Problem, start: Any) -> None:
    for name, array in {
        "x": problem.x,
        "The dictionary": problem.atoms,
        "The mask": problem.mask,
        "init": start,
    }.items():
        if array is not None and not (np if is_for_host(array) else jnp).isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity. Missing values in x need a mask that is 0 there.")


def _chosen(method: str, problem: Problem, start: Any, devices: Any) -> str:
    if method != "auto":
        return method
    on_cpu = devices is None and is_for_host(problem.x) and is_for_host(problem.atoms)
    # A start or an anchor may be dense, and then needs the whole Gram matrix.
    is_cold = start is None and problem.anchor is None
    if on_cpu and (problem.boundary or is_cold or len(problem.atoms) <= MOST_ATOMS_FOR_GRAM):
        return "cd"
    # ADMM needs a half to a tenth of FISTA's iterations. But for a dense problem a mask undoes that, few atoms make
    # each iteration costly, and a small λ needs float64 sooner, which a trace cannot switch to.
    suits_admm = problem.mask is None and len(problem.atoms) > problem.atoms.shape[-1] and not is_traced(problem.x)
    return "admm" if problem.boundary or suits_admm else "fista"


def _home(problem: Problem) -> Any:
    return committed_device(problem.atoms) or committed_device(problem.x)


def _solve_concrete(
    problem: Problem, start: Any, tol: float, max_iter: int, method: str, devices: Any
) -> tuple[jax.Array, SolverInfo]:
    """Solve in chunks, so that memory beyond the input and the result does not grow with the samples."""
    if devices is None and isinstance(problem.x, jax.Array) and len(problem.x.devices()) > 1:
        devices = sorted(problem.x.devices(), key=lambda device: device.id)
    method, count = _chosen(method, problem, start, devices), len(problem.x)
    home = _home(problem)
    if method == "cd":
        return jax.device_put(solve_descent(problem, start, tol, max_iter), home)
    rows = whole = home
    multiple = 1
    if devices is not None:
        listed = find_devices(devices)
        mesh, multiple = Mesh(np.array(listed), ("samples",)), len(listed)
        rows, whole = NamedSharding(mesh, PartitionSpec("samples")), NamedSharding(mesh, PartitionSpec())
    size = multiple * math.ceil(min(count / multiple, _CODES_AT_ONCE / math.prod(problem.code_shape[1:])))
    dtype, parts = problem.x.dtype, []
    is_fine = _needs_double(problem, tol)
    for first in range(0, count, size):
        # The last chunk repeats its last sample, so that all chunks share one compilation.
        part = np.minimum(np.arange(first, first + size), count - 1)
        chunk = problem.rows(part)
        codes = np.zeros(chunk.code_shape, dtype) if start is None else start[part]
        with jax.enable_x64() if is_fine else contextlib.nullcontext(), jax.default_matmul_precision("highest"):
            places = chunk.places(rows, whole)
            placed = jax.device_put((chunk, codes), (places, rows)) if rows is not None else (chunk, codes)
            chunk, codes = jax.tree.map(lambda array: array.astype(np.float64 if is_fine else dtype), placed)
            result = _IN_JAX[method](chunk, codes, tol, max_iter)
            parts.append(jax.tree.map(lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, result))
    if len(parts) == 1 and size == count:
        return parts[0]
    return jax.tree.map(lambda *chunks: jnp.concatenate(chunks)[:count], *parts)


def _needs_double(problem: Problem, tol: float) -> bool:
    size = float(abs(problem.x).max()) * float(problem.atom_norms().max())
    return tol < _SINGLE_PRECISION_TOL or tol * float(problem.lam) < SINGLE_PRECISION_REACH * size


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(method: str, tol: float, max_iter: int, problem: Problem, start: Any) -> tuple[Any, SolverInfo]:
    if method != "cd":
        with jax.default_matmul_precision("highest"):
            return _IN_JAX[method](problem, start, tol, max_iter)

    def call(problem: Problem, start: jax.Array) -> Any:
        dtypes = (np.int32, start.dtype, start.dtype, np.bool_)
        info = SolverInfo(*(jax.ShapeDtypeStruct(start.shape[:1], dtype) for dtype in dtypes))
        return call_numpy(functools.partial(solve_descent, tol=tol, max_iter=max_iter), (start, info), problem, start)

    return on_each_device(call, problem, start)


@_differentiable.defjvp
def _implicit_derivative(method: str, tol: float, max_iter: int, primals: Any, tangents: Any) -> Any:
    problem, tangent = primals[0], tangents[0]
    codes, info = _differentiable(method, tol, max_iter, *primals)
    # Codes that are within the usual `tol` often have an atom too many or too few, which the derivative would show.
    polished = codes
    if tol > _POLISH_TOL:
        polished, _ = _differentiable(method, _POLISH_TOL, min(max_iter, _POLISH_ITERATIONS), problem, codes)
    none = np.zeros(len(codes), jax.dtypes.float0)
    info_change = SolverInfo(none, change_in_objective(problem, tangent, polished), jnp.zeros_like(info.gap), none)
    return (codes, info), (change_in_codes(problem, tangent, polished), info_change)
