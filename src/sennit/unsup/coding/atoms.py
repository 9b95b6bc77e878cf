"""The atoms of a decoder: what each unit of a code adds to the reconstruction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.surgery import with_value
from sennit.layers.chain import Chain
from sennit.layers.conv import Conv, ConvTranspose, dense_value
from sennit.layers.dense import Dense

Linear = Dense | Conv | ConvTranspose


def atom_layer(decoder: object) -> Linear | None:
    """The layer whose weight holds the atoms: the decoder, or the first layer of a `Chain`. None if there is none."""
    while isinstance(decoder, Chain) and len(decoder):
        decoder = decoder[0]
    return decoder if isinstance(decoder, Linear) else None


def atom_count(layer: Linear) -> int:
    return layer.weight.shape[-2] * _groups(layer)


def atom_norms(layer: Linear) -> jax.Array:
    """The length of each atom, taken over all its taps and channels together."""
    weight = layer.weight
    if weight.pattern:
        squares = jax.ops.segment_sum(weight.stored.astype(float) ** 2, _owners(layer), atom_count(layer))
    elif weight.ndim == 2:  # A training step can fuse a plain sum of rows with its update.
        squares = jnp.square(jnp.abs(widened(weight.value))).sum(1)
    else:
        *_, n_in, n_out = weight.shape
        groups = _groups(layer)
        by_group = jnp.abs(widened(weight.value) ** 2).reshape(-1, n_in, groups, n_out // groups)
        squares = by_group.sum((0, 3)).T.ravel()
    # The root has no gradient at zero.
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def unit_atoms(layer: Linear) -> jax.Array:
    """The layer's weight, or its stored values if it is sparse, with every atom that is not zero at length 1."""
    return _entries(layer) / _norms_by_entry(layer)


def normalise_atoms(decoder: object) -> None:
    """For `after_step`."""
    if (layer := atom_layer(decoder)) is not None:
        layer.weight.value = unit_atoms(layer)


def on_sphere(model: Any) -> Any:
    """In training mode, the same model with no gradient along its decoder's atoms, at any site of their tie.

    That part, which `normalise_atoms` undoes, is large and never vanishes. Adam scales it entry by entry, and so
    would bend every atom towards its signs.
    """
    if not model.training or (layer := atom_layer(model.decoder)) is None:
        return model
    if layer.weight.ndim == 2 and not layer.weight.pattern and not jnp.iscomplexobj(layer.weight.value):
        return with_value(model, layer.weight, _across_rows(layer.weight.value))
    constant = jax.lax.stop_gradient
    unit = unit_atoms(layer)
    zero = (unit - constant(unit)) * constant(_norms_by_entry(layer))
    return with_value(model, layer.weight, constant(_entries(layer)) + zero.astype(layer.weight.dtype))


@jax.custom_jvp
def _across_rows(matrix: jax.Array) -> jax.Array:
    """`matrix`, which can change only across each of its rows. That costs nothing on the way forwards."""
    return matrix


@_across_rows.defjvp
def _change_across_rows(matrices: tuple[jax.Array], changes: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    rows, change = widened(matrices[0]), changes[0]
    squares = jnp.square(rows).sum(1, keepdims=True)
    along = (rows * change).sum(1, keepdims=True) / jnp.where(squares > 0, squares, 1)
    return matrices[0], change - (along * rows).astype(change.dtype)


def sampled_atoms(data: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    """Unit atoms that are samples, with a little noise so that repeated and zero samples do no harm."""
    atoms = np.asarray(data[rng.choice(len(data), count, replace=count > len(data))], np.float64)
    atoms = np.nan_to_num(atoms, posinf=0, neginf=0)
    atoms = atoms + rng.normal(size=atoms.shape) * (0.05 * np.abs(atoms).mean() or 1)
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True)


def as_dictionary(decoder: object) -> jax.Array:
    """A decoder's atoms as the solvers take them: `(atoms, features)`, or filters `(kh, kw, c, atoms)`."""
    if (layer := atom_layer(decoder)) is None:
        raise TypeError("Only a decoder that starts with a Dense or a convolution has atoms.")
    weight, groups = dense_value(layer.weight), _groups(layer)
    if groups > 1:  # Each group's atoms are zero in the channels of the others.
        owner = np.broadcast_to(np.arange(weight.shape[-1]) * groups // weight.shape[-1], weight.shape)
        weight = jnp.concatenate([jnp.where(owner == group, weight, 0) for group in range(groups)], -2)
    return weight if weight.ndim == 2 else weight.swapaxes(-1, -2)


def _entries(layer: Linear) -> jax.Array:
    return layer.weight.stored if layer.weight.pattern else layer.weight.value


def _norms_by_entry(layer: Linear) -> jax.Array:
    """For each of `_entries`, the length of its atom, or 1 if that is zero."""
    weight, norms = layer.weight, atom_norms(layer)
    norms = jnp.where(norms > 0, norms, 1)
    if weight.pattern:
        return norms[_owners(layer)]
    if _groups(layer) == 1:
        return jnp.broadcast_to(norms[:, None], weight.shape)
    by_channel = jnp.repeat(norms.reshape(_groups(layer), -1).T, weight.shape[-1] // _groups(layer), axis=1)
    return jnp.broadcast_to(by_channel, weight.shape)


def _groups(layer: Linear) -> int:
    return getattr(layer, "groups", 1)


def _owners(layer: Linear) -> np.ndarray:
    """The atom that each stored value of a sparse weight belongs to."""
    assert layer.weight.pattern is not None
    *_, rows, columns = layer.weight.pattern.indices.T
    *_, n_in, n_out = layer.weight.shape
    return columns // (n_out // _groups(layer)) * n_in + rows
