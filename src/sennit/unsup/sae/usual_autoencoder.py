"""The sparse autoencoder that is usual for a language model's activations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.param import Param
from sennit.core.random import next_key
from sennit.layers.dense import Dense
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.sparsifiers import Sparsifier
from sennit.unsup.sae.terms import DeadUnits, Nested, Term


def sparse_autoencoder(
    n_in: int,
    n_code: int,
    sparsifier: Sparsifier,
    *,
    n_out: int | None = None,
    tied: bool = False,
    skip: bool = False,
    nested: Sequence[int] = (),
    dead_after: int | None = 100,
    key: Array | None = None,
) -> SparseAutoEncoder:
    """Build a sparse autoencoder: z = sparsifier((x − c) E + b), and the output is z D + c.

    The atoms, which are the rows of D, stay at unit norm, and E starts as Dᵀ. Every leading axis counts as rows.

    Args:
        n_in: The width of the input.
        n_code: The number of units.
        sparsifier: `TopK`, `BatchTopK`, `JumpReLU`, `Gated`, `ReLU`, or your own `Sparsifier`.
        n_out: The width of the output of a transcoder, which is trained by `.loss(x, target)`. Give it even if it
            equals `n_in`. A transcoder does not subtract c from its input.
        tied: Keep E = Dᵀ.
        skip: Add a linear map of the input to the output. It starts at zero.
        nested: The sizes of smaller dictionaries, made of the first units, that should also reconstruct; see `Nested`.
        dead_after: The steps without use after which `DeadUnits` trains a unit; None leaves that term out.
        key: A random key for the atoms. By default, the next of `sn.seed`'s stream.

    Returns:
        The untrained model.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (4, 8, 6))
        >>> model = sn.unsup.sparse_autoencoder(6, 24, sn.unsup.TopK(3))
        >>> model = sn.train(lambda m, x: m.loss(x), model, [x] * 5, optax.adam(0.01)).model
        >>> model.encode(x).shape, model.decode(model.encode_sparse(x)).shape
        ((4, 8, 24), (4, 8, 6))
    """
    is_transcoder = n_out is not None
    if n_out is None:
        n_out = n_in
    require_sizes("sparse_autoencoder", n_in=n_in, n_code=n_code, n_out=n_out)
    if tied and n_out != n_in:
        raise ValueError(f"sparse_autoencoder: a tie needs n_out to equal n_in, but they are {n_out} and {n_in}.")
    if skip and not is_transcoder:
        raise ValueError("sparse_autoencoder: a skip would copy the input. It is for a transcoder, which has an n_out.")
    if isinstance(nested, int):
        raise TypeError(f"sparse_autoencoder: nested is a list of sizes, such as [{nested}].")
    if any(size > n_code for size in nested):
        raise ValueError(f"sparse_autoencoder: nested sizes {list(nested)} go past n_code, which is {n_code}.")

    atom_key, filter_key = jax.random.split(next_key(key))
    atoms = Param(_unit_rows(atom_key, n_code, n_out))
    if tied:
        filters = atoms
    elif is_transcoder:
        filters = Param(_unit_rows(filter_key, n_code, n_in))
    else:
        filters = Param(atoms.value)
    terms: list[Term] = []
    if smaller := [size for size in nested if size < n_code]:
        terms.append(Nested(smaller))
    if dead_after is not None:
        terms.append(DeadUnits(n_code, after=dead_after))
    return SparseAutoEncoder(
        Dense.from_weights(filters.T),  # Each unit's filter lies in one piece, as its sparse gradient needs.
        Dense.from_weights(atoms),
        sparsifier=sparsifier,
        terms=terms,
        center=not is_transcoder,
        skip=Dense.from_weights(Param(jnp.zeros((n_in, n_out))), bias=False) if skip else None,
        transcoder=is_transcoder,
    )


def _unit_rows(key: Array, count: int, width: int) -> Array:
    rows = jax.random.normal(key, (count, width))
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
