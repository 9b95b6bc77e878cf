"""Moving and casting."""

import functools
import logging
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from sennit.core.arrays import X64_SWITCH, as_jax_array, committed_device, is_traced, snapshot
from sennit.core.cell import Cell
from sennit.core.names import built_in
from sennit.core.param import Variable, as_array
from sennit.core.traversal import Flat, flatten
from sennit.core.types import ArrayInput, Model

Device: TypeAlias = jax.Device | Sharding | str
"""A JAX device or sharding, or a name: `"cpu"`, `"gpu"`, `"gpu:1"`."""


def to(tree: Model, device: Device | None = None, dtype: DTypeLike | None = None) -> Model:
    """Move a model or a batch to a device, cast it, or both.

    Args:
        tree: Any model, or arrays.
        device: A JAX device or sharding, or a name: `"cpu"`, `"gpu"`, `"gpu:1"`.
        dtype: A floating dtype for the floating arrays. A cast that would turn a finite value into infinity raises.

    Returns:
        The moved and cast model. Its parameters keep their identity, so parts that are moved apart stay tied.

    Example:
        >>> sn.to(sn.Dense(2, 3), "cpu", jnp.bfloat16).weight.dtype
        dtype(bfloat16)
    """
    target = None if device is None else find_device(device)
    layout, cells = flatten(tree)
    if dtype is not None:
        floating = _floating_dtype(dtype)
        cells = [_cast(cell, floating, path) for cell, path in zip(cells, layout.paths)]
    if target is not None:
        if isinstance(tree, np.ndarray) and cells[0].array is tree:  # Data enters JAX in the usual way.
            arrays: list[Any] = [snapshot(tree)]
        else:
            arrays = Flat(layout, cells).device_arrays()
        cells = [cell.holding(_moved(array, target)) for cell, array in zip(cells, arrays)]
    return Flat(layout, cells).build()


@built_in
def cpu(tree: Model) -> Model:
    """Move to the CPU. This is also a stage of a `Chain`.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, "cpu")`.
    """
    return to(tree, "cpu")


@built_in
def gpu(tree: Model) -> Model:
    """Move to the first GPU, or with none to the default device, which is logged once. Also a stage of a `Chain`.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, "gpu")`.
    """
    return to(tree, "gpu")


@built_in
def f16(tree: Model) -> Model:
    """Cast floating arrays to float16.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, dtype=jnp.float16)`.
    """
    return to(tree, dtype=jnp.float16)


@built_in
def bf16(tree: Model) -> Model:
    """Cast floating arrays to bfloat16.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, dtype=jnp.bfloat16)`.
    """
    return to(tree, dtype=jnp.bfloat16)


@built_in
def f32(tree: Model) -> Model:
    """Cast floating arrays to float32.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, dtype=jnp.float32)`.
    """
    return to(tree, dtype=jnp.float32)


@built_in
def f64(tree: Model) -> Model:
    """Cast floating arrays to float64, which needs `jax_enable_x64`.

    Args:
        tree: Any model, or arrays.

    Returns:
        `to(tree, dtype=jnp.float64)`.
    """
    return to(tree, dtype=jnp.float64)


def find_device(device: Device) -> jax.Device | Sharding:
    if isinstance(device, jax.Device | Sharding):
        return device
    if not isinstance(device, str):
        raise TypeError(f"Expected a device or its name, got {device!r}. For a cast, pass dtype=.")
    if device == "gpu":
        return _gpu_or_default()
    platform, _, number = device.partition(":")
    number = number or "0"
    candidates = _local_devices(platform) if platform else []
    if not number.isdecimal() or int(number) >= len(candidates):
        known = ", ".join(f"{kind}:{i}" for kind in ("cpu", "gpu", "tpu") for i in range(len(_local_devices(kind))))
        raise ValueError(f"There is no device {device!r}. This machine has {known}.")
    return candidates[int(number)]


def find_devices(devices: Mesh | Iterable[Device]) -> list[jax.Device]:
    """The devices of a mesh, or of a list of devices and names."""
    listed = list(devices.devices.flat if isinstance(devices, Mesh) else map(find_device, devices))
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"devices must list one or more distinct devices, got {listed}.")
    return listed


def on_device_of(x: ArrayInput, other: object) -> jax.Array:
    """`x` as an array, moved to the device on which a parameter or another array was put."""
    array = as_array(x)
    home = committed_device(other._cell.array if isinstance(other, Variable) else other)
    if home is None or committed_device(array) in (None, home):
        return array
    return jax.device_put(array, home)


def _moved(array: jax.Array, target: jax.Device | Sharding) -> jax.Array:
    moved = jax.device_put(array, target)
    if isinstance(target, jax.Device) and not is_traced(moved) and jax.typeof(moved).sharding.mesh.size > 1:
        return moved.addressable_data(0)  # The same buffer, with a type that no longer names the mesh it left.
    return moved


def _local_devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def _gpu_or_default() -> jax.Device:
    if gpus := _local_devices("gpu"):
        return gpus[0]
    default = jax.local_devices()[0]
    logging.getLogger("sennit").warning("No GPU was found, so 'gpu' means the default device, %s.", default)
    return default


def _floating_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Models are cast to a floating dtype, not to {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"JAX would give float32 in place of {dtype}. To use {dtype}, {X64_SWITCH}.")
    return dtype


def _cast(cell: Cell, dtype: np.dtype, path: str) -> Cell:
    array = cell.array
    claim = cell.claim()
    keeps_precision = cell.slot.full_precision or (claim is not None and claim.origin.keeps_precision)
    if keeps_precision and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype == dtype:
        return cell
    with np.errstate(over="ignore"):
        cast = as_jax_array(array.astype(dtype), path)
    if not is_traced(cast) and jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp:
        finite = np.isfinite(array) if isinstance(array, np.ndarray) else jnp.isfinite(array)
        if (finite & jnp.isinf(cast)).any():
            raise ValueError(
                f"{path or 'The array'} holds values beyond ±{float(jnp.finfo(dtype).max):g}, the range of "
                f"{dtype}. Rescale it, or use a dtype with more range."
            )
    precisions = cell.precisions or (array.dtype,)
    if jnp.promote_types(precisions[-1], dtype) != dtype:
        precisions += (dtype,)
    return cell.holding(cast, precisions)
