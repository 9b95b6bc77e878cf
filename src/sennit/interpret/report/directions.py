"""What the weights alone say of each unit: the units most like it, and the tokens that it raises and lowers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from sennit.data.streams import Stream
from sennit.devices.placement import on_device_of
from sennit.files.container import JsonObject

_NEAREST = 8
_LOGITS = 10
_PRODUCTS_AT_ONCE = 1 << 23


def nearest_units(atoms: jax.Array) -> JsonObject:
    """For each unit, the others whose atoms have the largest cosines with its own. An atom of zeros has none."""
    atoms = atoms / jnp.maximum(jnp.abs(atoms).max(1, keepdims=True), np.finfo(np.float32).tiny)
    lengths = jnp.linalg.norm(atoms, axis=1, keepdims=True)
    directions = atoms / jnp.where(lengths > 0, lengths, 1)
    (real,) = np.nonzero(np.asarray(lengths)[:, 0])
    found: JsonObject = {"units": [[] for _ in range(len(atoms))], "cosines": [[] for _ in range(len(atoms))]}
    if len(real) > 1:
        directions = directions[real]
        ((cosines, places),) = _largest_products(directions, directions, _NEAREST + 1, signs=(1,))
        for unit, others, own in zip(real.tolist(), real[places], cosines.astype(float).round(3)):
            kept = np.flatnonzero(others != unit)[:_NEAREST]
            found["units"][unit], found["cosines"][unit] = others[kept].tolist(), own[kept].tolist()
    return found


def logit_effects(atoms: jax.Array, weights: np.ndarray, stream: Stream) -> JsonObject:
    """For each unit, the tokens whose logits an activation of 1 changes most each way, and by how much."""
    # A change that all tokens share changes no probability, and is often larger than the rest.
    centred = on_device_of(weights - weights.mean(0, dtype=float).astype(np.float32), atoms)
    (raised, up), (lowered, down) = _largest_products(atoms, centred, _LOGITS, signs=(1, -1))
    distinct, places = np.unique(np.stack([up, down]), return_inverse=True)
    return {
        "vocabulary": stream.token_texts(distinct.tolist()),
        "raises": {"tokens": places[0].tolist(), "effects": [rounded(row, 3) for row in raised]},
        "lowers": {"tokens": places[1].tolist(), "effects": [rounded(row, 3) for row in -lowered]},
    }


def rounded(values: np.ndarray, digits: int) -> list[float]:
    """With so many significant digits, which is all that they then take in JSON."""
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def _largest_products(
    rows: jax.Array, others: jax.Array, count: int, signs: tuple[int, ...]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each sign, the values and the places of the largest entries in each row of `sign * rows @ others.T`."""
    size = max(1, _PRODUCTS_AT_ONCE // len(others))
    blocks = [
        jax.device_get(_largest_in_block(rows[first : first + size], others, min(count, len(others)), signs))
        for first in range(0, len(rows), size)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _largest_in_block(rows: jax.Array, others: jax.Array, count: int, signs: tuple[int, ...]) -> list:
    products = jnp.einsum("id,jd->ij", rows, others, precision="highest", preferred_element_type=jnp.float32)
    return [jax.lax.top_k(sign * products, count) for sign in signs]
