"""Moving and casting."""

import dataclasses
import functools
import logging
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import X64_SWITCH, as_jax_array, committed_device, is_traced
from sennit.core.cell import Cell
from sennit.core.names import built_in
from sennit.core.param import Variable, as_array
from sennit.core.traversal import Flat, flatten

T = TypeVar("T")
Device = Any  # A `jax.Device`, a `Sharding` or a name.


def to(tree: T, device: Device | None = None, dtype: Any = None) -> T:
    """Move every array to `device` and cast the floating ones to `dtype`. Parameters keep their identity.

    `device` is a JAX device or sharding, or a name: `"cpu"`, `"gpu"`, `"gpu:1"`. A cast that would turn a
    finite value into infinity raises.

    >>> sn.to(sn.Dense(2, 3), "cpu", jnp.bfloat16).weight.dtype
    dtype(bfloat16)
    """
    target = None if device is None else find_device(device)
    dtype = None if dtype is None else _floating_dtype(dtype)
    layout, cells = flatten(tree)
    if dtype is not None:
        cells = [_cast(cell, dtype, path) for cell, path in zip(cells, layout.paths)]
    if target is not None:
        # A lone NumPy array is data, which enters JAX in the usual way.
        arrays = [cells[0].array] if isinstance(tree, np.ndarray) else Flat(layout, cells).device_arrays()
        moved = [_moved(array, target) for array in arrays]
        cells = [dataclasses.replace(cell, array=array, scope=None) for cell, array in zip(cells, moved)]
    return Flat(layout, cells).build()


@built_in
def cpu(tree: T) -> T:
    """`to(tree, "cpu")`. Also a stage of a `Chain`."""
    return to(tree, "cpu")


@built_in
def gpu(tree: T) -> T:
    """`to(tree, "gpu")`. Also a stage of a `Chain`. With no GPU it means the default device, and logs that once."""
    return to(tree, "gpu")


@built_in
def f16(tree: T) -> T:
    """Cast floating arrays to float16."""
    return to(tree, dtype=jnp.float16)


@built_in
def bf16(tree: T) -> T:
    """Cast floating arrays to bfloat16."""
    return to(tree, dtype=jnp.bfloat16)


@built_in
def f32(tree: T) -> T:
    """Cast floating arrays to float32."""
    return to(tree, dtype=jnp.float32)


@built_in
def f64(tree: T) -> T:
    """Cast floating arrays to float64, which needs `jax_enable_x64`."""
    return to(tree, dtype=jnp.float64)


def find_device(device: Device) -> Any:
    if isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    if not isinstance(device, str):
        raise TypeError(f"Expected a device or its name, got {device!r}. For a cast, pass dtype=.")
    if device == "gpu":
        return _gpu_or_default()
    platform, _, number = device.partition(":")
    candidates = _local_devices(platform) if platform else []
    if not (number or "0").isdecimal() or int(number or 0) >= len(candidates):
        known = ", ".join(f"{kind}:{i}" for kind in ("cpu", "gpu", "tpu") for i in range(len(_local_devices(kind))))
        raise ValueError(f"There is no device {device!r}. This machine has {known}.")
    return candidates[int(number or 0)]


def find_devices(devices: Any) -> list[Any]:
    """The devices of a mesh, or of a list of devices and names."""
    listed = list(devices.devices.flat if isinstance(devices, jax.sharding.Mesh) else map(find_device, devices))
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"devices must list one or more distinct devices, got {listed}.")
    return listed


def on_device_of(x: Any, other: Any) -> jax.Array:
    """`x` as an array, moved to the device on which a parameter or another array was put."""
    x = as_array(x)
    home = committed_device(other._cell.array if isinstance(other, Variable) else other)
    return x if home is None or committed_device(x) in (None, home) else jax.device_put(x, home)


def _moved(array: Any, target: Any) -> jax.Array:
    moved = jax.device_put(array, target)
    if isinstance(target, jax.Device) and not is_traced(moved) and jax.typeof(moved).sharding.mesh.size > 1:
        return moved.addressable_data(0)  # The same buffer, with a type that no longer names the mesh it left.
    return moved


def _local_devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def _gpu_or_default() -> Any:
    if gpus := _local_devices("gpu"):
        return gpus[0]
    default = jax.local_devices()[0]
    logging.getLogger("sennit").warning("No GPU was found, so 'gpu' means the default device, %s.", default)
    return default


def _floating_dtype(dtype: Any) -> np.dtype:
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Models are cast to a floating dtype, not to {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"JAX would give float32 in place of {dtype}. To use {dtype}, {X64_SWITCH}.")
    return dtype


def _cast(cell: Cell, dtype: np.dtype, path: str) -> Cell:
    array = cell.array
    if cell.slot.full_precision and dtype.itemsize < 4:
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
    return dataclasses.replace(cell, array=cast, precisions=precisions, scope=None)
