"""What Sennit needs to know about a single array."""

import math
import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

X64_SWITCH = 'call jax.config.update("jax_enable_x64", True) at start-up'

AnyArray = jax.Array | np.ndarray
SameArray = TypeVar("SameArray", bound=AnyArray)

# NumPy's types that JAX never narrows.
JAX_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4", "c8"]))

# XLA's CPU back end adopts memory with this alignment in place of copying it.
_ALIGNMENT = 64


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.number | np.bool_ | jax.ShapeDtypeStruct)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_inexact(value: Any) -> bool:
    """Whether anything with a dtype is floating or complex."""
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def concrete(value: object) -> jax.Array | None:
    """The JAX array behind `value`, which exists under `grad` but not under `jit`."""
    if isinstance(value, jax.core.Tracer):
        value = value.to_concrete_value()
    return value if isinstance(value, jax.Array) else None


def committed_device(value: object) -> jax.Device | None:
    """The one device that `value` was put on; None if JAX is free to move it, or it is sharded."""
    array = concrete(value)
    if array is None or not array.committed or len(array.devices()) != 1:
        return None
    return next(iter(array.devices()))


def first_device(array: jax.Array) -> jax.Device:
    return min(array.sharding.addressable_devices, key=operator.attrgetter("id"))


def is_on_cpu(array: object) -> bool:
    """True of a NumPy array too."""
    return not isinstance(array, jax.Array) or all(device.platform == "cpu" for device in array.devices())


def widened(array: SameArray) -> SameArray:
    """`array` in at least float32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))  # type: ignore[return-value]


def device_name(device: jax.Device) -> str:
    return f"{device.platform}:{device.id}"


def location(value: object) -> str | None:
    """Where an array lies, in words."""
    array = concrete(value)
    return None if array is None else "+".join(sorted(map(device_name, array.devices())))


def signature(value: Any) -> str:
    """The dtype and shape of an array, such as `float32[2, 3]`."""
    return f"{value.dtype}{list(value.shape)}" if is_array(value) else repr(value)


def host_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty NumPy array that XLA's CPU back end can adopt without a copy."""
    length = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + length].view(dtype).reshape(shape)


def refuse_mask(array: object) -> None:
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise TypeError(
            "A NumPy masked array would lose its mask here. Fill it with .filled(value), or drop the masked rows."
        )


def snapshot(array: np.ndarray) -> np.ndarray:
    """A copy to hand to JAX, which may go on reading a NumPy array after the call that was given it has returned."""
    refuse_mask(array)
    if array.dtype.kind in "OSUMm" or not array.nbytes:  # JAX says what is wrong with the first kind.
        return array
    copy = host_buffer(array.shape, array.dtype)
    copy[...] = array
    return copy


def without_torch(value: Any) -> Any:
    """A PyTorch tensor's values, by DLPack, since NumPy's protocol has no bfloat16. Anything else is left as it is."""
    if isinstance(value, AnyArray) or not (hasattr(value, "__dlpack__") and hasattr(value, "detach")):
        return value
    tensor = value.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_cuda and jax.default_backend() == "gpu":
        return jnp.from_dlpack(tensor, copy=True)
    tensor = tensor.cpu()
    # JAX would narrow 64 bits, which some callers have a use for.
    return np.from_dlpack(tensor) if tensor.element_size() > 2 else np.asarray(jnp.from_dlpack(tensor))


def narrowed(array: np.ndarray) -> np.ndarray:
    """`array` in the dtype that JAX would give it. It may be rounded, but nothing wraps around or overflows."""
    if array.dtype in JAX_DTYPES:
        return array
    if array.dtype.kind in "OSUMm":
        held = "dates or times" if array.dtype.kind in "Mm" else "text, missing values or other objects"
        raise TypeError(f"The data must hold numbers, but an array of dtype {array.dtype} holds {held}.")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    try:
        with np.errstate(over="raise", under="ignore"):
            result = array.astype(dtype)
        if dtype.kind not in "iu" or (result == array).all():
            return result
    except FloatingPointError:
        pass
    finite = array[np.isfinite(array)]
    raise ValueError(
        f"The data holds the {array.dtype} value {finite[np.abs(finite / 2).argmax()]}, which is beyond the range of "
        f"{dtype}, the type that JAX would give it. {'Use floats' if dtype.kind in 'iu' else 'Rescale it'}, "
        f"or {X64_SWITCH}."
    )


def as_jax_array(value: Any, path: str) -> jax.Array:
    """A JAX or NumPy array as a JAX array, unless JAX would change its values. `path` names it in the error."""
    if isinstance(value, jax.Array):
        return value
    array = jnp.asarray(snapshot(value) if isinstance(value, np.ndarray) else value)
    if array.dtype != value.dtype and not np.array_equal(array, value, equal_nan=True):
        raise ValueError(
            f"{path or 'The array'} is NumPy {value.dtype}, and JAX would round it to {array.dtype}. "
            f"Convert it first (sn.f32(tree) or .astype), or {X64_SWITCH}."
        )
    return array
