"""What Sennit needs to know about a single array."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

X64_SWITCH = 'call jax.config.update("jax_enable_x64", True) at start-up'


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.number | np.bool_ | jax.ShapeDtypeStruct)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def concrete(value: Any) -> jax.Array | None:
    """The JAX array behind `value`, which exists under `grad` but not under `jit`."""
    if is_traced(value):
        value = value.to_concrete_value()
    return value if isinstance(value, jax.Array) else None


def committed_device(value: Any) -> jax.Device | None:
    """The one device that `value` was put on; None if JAX is free to move it, or it is sharded."""
    array = concrete(value)
    if array is None or not array.committed or len(array.devices()) != 1:
        return None
    return next(iter(array.devices()))


def first_device(array: Any) -> jax.Device:
    return min(array.sharding.addressable_devices, key=lambda device: device.id)


def is_on_cpu(array: Any) -> bool:
    """True of a NumPy array too."""
    return not isinstance(array, jax.Array) or all(device.platform == "cpu" for device in array.devices())


def widened(array: Any) -> Any:
    """`array` in at least float32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def device_name(device: jax.Device) -> str:
    return f"{device.platform}:{device.id}"


def location(value: Any) -> str | None:
    """Where an array lies, in words."""
    array = concrete(value)
    return None if array is None else "+".join(sorted(map(device_name, array.devices())))


def host_buffer(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty NumPy array with the alignment at which XLA's CPU back end adopts memory without a copy."""
    length = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(length + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + length].view(dtype).reshape(shape)


def signature(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if is_array(value) else repr(value)


def as_jax_array(value: Any, path: str) -> jax.Array:
    """`value` as a JAX array, refusing a NumPy array whose values JAX would change."""
    if isinstance(value, jax.Array):
        return value
    array = jnp.asarray(value)
    if array.dtype != value.dtype and not np.array_equal(array, value, equal_nan=True):
        raise ValueError(
            f"{path or 'The array'} is NumPy {value.dtype}, and JAX would round it to {array.dtype}. "
            f"Convert it first (sn.f32(tree) or .astype), or {X64_SWITCH}."
        )
    return array
