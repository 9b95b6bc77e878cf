"""Reading the solvers' arguments, so that none is misread."""

import math
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sennit.core.arrays import X64_SWITCH, is_traced
from sennit.core.param import value_of
from sennit.core.types import ArrayInput
from sennit.cpu.threads import jax_is_lost

AnyArray: TypeAlias = jax.Array | np.ndarray
"""NumPy arrays stay so until a solver needs JAX, which the CPU kernels do not."""


def real_array(value: ArrayInput, name: str) -> AnyArray:
    """`value` as an array, without dropping an imaginary part or a NumPy mask."""
    array = value_of(value)
    if masked_entries(array) is not None:
        raise ValueError(
            f"{name} is a masked array, whose mask cannot be honoured here. Fill it in with .filled(value), or give "
            "it to lasso, conv_lasso or omp as x."
        )
    if hasattr(array, "toarray"):
        raise TypeError(
            f"The solvers take dense arrays, but {name} is sparse. Call .toarray() on it, or on each batch."
        )
    if isinstance(array, list | tuple) and any(map(is_traced, array)):
        array = jnp.asarray(array)
    if not isinstance(array, jax.Array) or jax_is_lost():
        array = np.asarray(array)
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"The solvers take real arrays, not {array.dtype}, which {name} is.")
    return array


def owned_array(value: ArrayInput, name: str) -> AnyArray:
    """`real_array`, which later writes to the caller's buffer do not reach."""
    array = real_array(value, name)
    return array.copy() if isinstance(array, np.ndarray) else array


def masked_entries(value: object) -> np.ndarray | None:
    """Which entries of a `np.ma` array, or of a list of them, are masked. None if none is."""
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = np.ma.array(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.getmaskarray(value)
    return None


def samples_and_mask(
    x: ArrayInput, mask: ArrayInput | None, sample_rank: int | None = None
) -> tuple[AnyArray, AnyArray | None]:
    """The samples, and a weight for each of their entries or None. What a `np.ma` array masks gets no weight.

    A sample has `sample_rank` axes, by default all but the first.
    """
    hidden = masked_entries(x)
    samples = real_array(x if hidden is None else np.ma.array(x).filled(0), "x")
    weights = None if mask is None else checked_mask(mask, samples.shape, sample_rank or samples.ndim - 1)
    if hidden is None:
        return samples, weights
    return samples, ~hidden if weights is None else weights * ~hidden


def checked_mask(mask: ArrayInput, shape: tuple[int, ...], sample_rank: int) -> AnyArray:
    """A mask for all samples or for one, broadcast to `shape`."""
    weights = real_array(mask, "the mask")
    lengths_fit = all(length in (1, wanted) for length, wanted in zip(weights.shape[::-1], shape[::-1]))
    if weights.ndim not in (sample_rank, len(shape)) or not lengths_fit:
        raise ValueError(f"The mask must have the shape of x, {shape}, or of one sample, but has {weights.shape}.")
    return library_of(weights).broadcast_to(weights, shape)


def without_hidden(x: AnyArray, mask: AnyArray | None) -> AnyArray:
    """`x` with zeros where the mask is zero, since NaN times zero is NaN."""
    if mask is None:
        return x
    if is_traced(mask):
        return jnp.where(mask != 0, x, 0)
    # As a NumPy array, the mask follows x to its device.
    return library_of(x).where(np.asarray(mask) != 0, x, 0)


def as_rows(x: AnyArray, dictionary: AnyArray, solver: str) -> AnyArray:
    """Samples with any batch axes, as a matrix that fits the dictionary."""
    if dictionary.ndim != 2 or x.shape[-1:] != dictionary.shape[1:] or not dictionary.size:
        raise ValueError(
            f"{solver} needs x of shape (samples, features) and a dictionary (atoms, features), got {x.shape} and "
            f"{dictionary.shape}."
        )
    return x.reshape(-1, x.shape[-1])


def working_dtype(*arrays: AnyArray) -> np.dtype:
    """Float64 if an array is so and JAX allows it, and otherwise float32."""
    return jnp.result_type(*(jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays), jnp.float32)


def cast(value: AnyArray | float, dtype: DTypeLike) -> AnyArray:
    """What overflows becomes infinite, for `require_finite` to report."""
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def penalty_weight(lam: AnyArray | float, dtype: DTypeLike) -> AnyArray:
    """λ in `dtype`. One that is too large for it gives the same codes as the largest that fits."""
    limits = jnp.finfo(dtype)
    if isinstance(lam, jax.Array) and is_traced(lam):
        return jnp.minimum(lam.astype(dtype), limits.max)
    weight = np.asarray(lam, np.float64)
    is_valid = (weight > 0) & (weight < math.inf)
    if weight.size > 1 and not is_valid.all():
        atom = np.flatnonzero(~is_valid)[0]
        raise ValueError(
            f"lam must be positive and finite, but atom {atom} has {weight.flat[atom]:g}. To leave an atom nearly "
            "free, give it a small weight."
        )
    if not is_valid.all():
        raise ValueError(f"lam must be positive and finite, got {lam}. For λ = 0, use least squares.")
    if weight.min() < limits.tiny:
        raise ValueError(f"lam = {weight.min():g} is too small for {limits.dtype}. Rescale the data, or {X64_SWITCH}.")
    return np.asarray(np.minimum(weight, float(limits.max)), dtype)


def require_finite(array: AnyArray | None, name: str) -> None:
    """For arrays that are not traced."""
    if array is None:
        return
    library = np if is_in_host_memory(array) else jnp
    if not library.isfinite(array).all():
        raise ValueError(
            f"{name} holds NaN or infinity, or a value too large for {array.dtype}. Missing values in x need a mask "
            "that is 0 there."
        )


def is_in_host_memory(array: AnyArray) -> bool:
    """Whether NumPy can read an array that is not traced where it lies."""
    return not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]


def library_of(array: AnyArray) -> ModuleType:
    """`jax.numpy` or `numpy`."""
    return jnp if isinstance(array, jax.Array) else np
