"""Calling the CPU kernels from compiled code, on one device or on a mesh."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from sennit.core.arrays import is_traced
from sennit.core.types import PyTree
from sennit.unsup.solvers.inputs import AnyArray, is_in_host_memory
from sennit.unsup.solvers.lowering import Target, call_for_target
from sennit.unsup.solvers.problem import Problem

Solver: TypeAlias = Callable[[Problem, PyTree], PyTree]
"""Takes a problem, and arrays with a row for each sample or None. Every array that it returns has such rows too."""


def may_be_for_host(array: AnyArray) -> bool:
    """Whether NumPy can be given the array, or each device's part of it. A traced array may yet be on a GPU."""
    if is_traced(array):
        return jax.typeof(array).sharding.mesh.size <= 1 or _current_mesh() is not None
    return is_in_host_memory(array)


def is_under_jit() -> bool:
    """Whether JAX would record an operation even on arrays that are not traced."""
    return is_traced(jax.device_put(0))


def call_kernel(in_numpy: Solver, in_jax: Solver | None, like: PyTree, problem: Problem, rows: PyTree) -> PyTree:
    """Solve by `in_numpy` in a program that is compiled for the CPU, and by `in_jax` on other devices and for export.

    With no `in_jax`, other devices send their arrays to the host. `like` gives the result's shapes and dtypes.
    """

    def call(problem: Problem, rows: PyTree) -> PyTree:
        count = problem.x.shape[0]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), like)
        return call_for_target(functools.partial(_implementation, in_numpy, in_jax, shapes), shapes, problem, rows)

    mesh = _current_mesh()
    if mesh is None:
        return call(problem, rows)
    # Each device solves its own samples. A bare callback would gather them all.
    split = PartitionSpec() if problem.x.shape[0] % mesh.size else PartitionSpec(mesh.axis_names)
    specs = problem.places(split, PartitionSpec()), split
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False))(problem, rows)


def _implementation(in_numpy: Solver, in_jax: Solver | None, shapes: PyTree, target: Target) -> Solver:
    if target.is_cpu and not target.is_exported:
        return _on_buffers(in_numpy, shapes)
    if in_jax is not None:
        return in_jax
    if target.is_exported:
        raise ValueError("method='cd' calls back into Python, which jax.export cannot keep. Use method='auto'.")

    def on_copies(*arguments: PyTree) -> PyTree:
        return in_numpy(*jax.tree.map(np.asarray, arguments))

    return functools.partial(jax.pure_callback, on_copies, shapes, vmap_method="sequential")


def _on_buffers(in_numpy: Solver, shapes: PyTree) -> Solver:
    """`pure_callback` has XLA's threads copy its arguments, and waits for ever if they are all in callbacks."""
    from jax.experimental.buffer_callback import buffer_callback

    def call(*arguments: PyTree) -> PyTree:
        arrays, structure = jax.tree.flatten(arguments)

        def fill(_: object, outputs: PyTree, *buffers: PyTree) -> None:
            results = in_numpy(*jax.tree.unflatten(structure, map(np.asarray, buffers)))
            jax.tree.map(lambda output, result: np.copyto(np.asarray(output), result), outputs, results)

        return buffer_callback(fill, shapes, vmap_method="sequential")(*arrays)

    return call


def _current_mesh() -> AbstractMesh | None:
    """That of a `Trainer` or of `jax.set_mesh`. An array's type can name a mesh that the array has since left."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None
