"""Calling the CPU solvers from compiled code, on one device or on a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import PartitionSpec

from sennit.core.arrays import is_traced
from sennit.unsup.solvers.problem import Problem


def is_for_host(array: Any) -> bool:
    """Whether NumPy can be given the array, or each device's part of it, where it lies."""
    if is_traced(array):
        is_whole = jax.typeof(array).sharding.mesh.size <= 1
        return jax.default_backend() == "cpu" and (is_whole or _current_mesh() is not None)
    return isinstance(array, np.ndarray) or [device.platform for device in array.devices()] == ["cpu"]


def call_numpy(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, whose result has the shapes and dtypes of `like`."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    if jax.default_backend() != "cpu":
        return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")

    # `pure_callback` has XLA's threads copy its arguments, and waits for ever if they are all in callbacks.
    def fill(_: Any, outputs: Any, *buffers: Any) -> None:
        results = function(*jax.tree.map(np.asarray, buffers))
        jax.tree.map(lambda output, result: np.copyto(np.asarray(output), result), outputs, results)

    return buffer_callback(fill, shapes, vmap_method="sequential")(*arguments)


def on_each_device(function: Callable[[Problem, Any], Any], problem: Problem, start: Any) -> Any:
    """On a mesh, call `function` for each device's samples. A bare callback would gather them all."""
    if (mesh := _current_mesh()) is None:
        return function(problem, start)
    rows = PartitionSpec() if len(problem.x) % mesh.size else PartitionSpec(mesh.axis_names)
    specs = problem.places(rows, PartitionSpec()), rows
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False))(problem, start)


def _current_mesh() -> Any:
    """That of a `Trainer` or of `jax.set_mesh`. An array's type can name a mesh that the array has since left."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None
