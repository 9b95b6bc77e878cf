"""Calling the CPU kernels from compiled code, on one device or on a mesh."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from sennit.core.arrays import is_traced
from sennit.core.types import PyTree
from sennit.cpu.bridge import call_for_target, call_numpy, may_call_host, numba_works, runs_numba
from sennit.cpu.primitives import Target
from sennit.unsup.solvers.arguments import AnyArray, is_in_host_memory
from sennit.unsup.solvers.problem import Problem

Solver: TypeAlias = Callable[[Problem, PyTree], PyTree]
"""Takes a problem, and arrays with a row for each sample or None. Every array that it returns has such rows too."""


def _may_be_for_host(array: AnyArray) -> bool:
    """Whether NumPy can be given the array, or each device's part of it. A traced array may yet be on a GPU."""
    if is_traced(array):
        return jax.typeof(array).sharding.mesh.size <= 1 or _current_mesh() is not None
    return is_in_host_memory(array)


def may_use_kernel(problem: Problem) -> bool:
    """Whether a Numba kernel may yet solve a problem with atoms. For a traced one, `call_kernel` has the last word."""
    arrays = problem.x, problem.operator.atoms
    return all(map(_may_be_for_host, arrays)) and (any(map(is_traced, arrays)) or numba_works())


def is_under_jit() -> bool:
    """Whether JAX would record an operation even on arrays that are not traced."""
    return is_traced(jax.device_put(0))


def call_kernel(
    in_numpy: Solver, in_jax: Solver, like: PyTree, problem: Problem, rows: PyTree, *, insists: bool = False
) -> PyTree:
    """Solve by `in_numpy` in a program that may call Numba, and otherwise by `in_jax`.

    `like` gives the result's shapes and dtypes. With `insists`, other devices send their arrays to the host.
    """

    def fill(results: PyTree, problem: Problem, rows: PyTree) -> None:
        jax.tree.map(np.copyto, results, in_numpy(problem, rows))

    def on_copies(*arguments: PyTree) -> PyTree:
        return in_numpy(*jax.tree.map(np.asarray, arguments))

    def solve(shapes: PyTree, target: Target, problem: Problem, rows: PyTree) -> PyTree:
        if runs_numba(target):
            return call_numpy(fill, shapes, problem, rows)
        if insists and target.is_exported:
            raise ValueError("`method='cd'` calls back into Python, which jax.export cannot keep. Use `method='auto'`.")
        if insists and not target.is_cpu and may_call_host():
            return jax.pure_callback(on_copies, shapes, problem, rows, vmap_method="sequential")
        return in_jax(problem, rows)

    def call(problem: Problem, rows: PyTree) -> PyTree:
        count = problem.x.shape[0]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), like)
        return call_for_target(functools.partial(solve, shapes), shapes, problem, rows)

    mesh = _current_mesh()
    if mesh is None:
        return call(problem, rows)
    # Each device solves its own samples. A bare callback would gather them all.
    split = PartitionSpec() if problem.x.shape[0] % mesh.size else PartitionSpec(mesh.axis_names)
    specs = problem.places(split, PartitionSpec()), split
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False))(problem, rows)


def _current_mesh() -> AbstractMesh | None:
    """That of a `Trainer` or of `jax.set_mesh`. An array's type can name a mesh that the array has since left."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None
