"""One pass of a batch through an autoencoder, as its loss terms see it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.arrays import widened
from sennit.devices.placement import on_device_of
from sennit.unsup.coding.atoms import atom_layer, atom_norms
from sennit.unsup.sae.sparse_codes import SparseCodes
from sennit.unsup.solvers.penalties import Penalty, require_atoms


class Pass:
    """What a loss term is given. Each part is computed when it is first asked for.

    A loss term is any function or module that takes a `Pass` and returns one number.

    Args:
        model: The autoencoder.
        input: The batch, with a sample in each row.
        target: What the reconstruction should be.
    """

    def __init__(self, model: Any, input: Array, target: Array) -> None:
        self.model = model
        self.input = input
        self.target = target

    @functools.cached_property
    def scores(self) -> Array:
        """The encoder's output before the sparsifier, `(rows, ..., n_code)`."""
        return self.model.scores(self.input)

    @functools.cached_property
    def entries(self) -> SparseCodes | None:
        """The codes as a list of entries, if the model can work on those alone; otherwise None."""
        return self.model.select(self.input)

    @functools.cached_property
    def codes(self) -> Array:
        """The dense codes, `(rows, ..., n_code)`."""
        if self.entries is not None:
            return self.entries.todense()
        return self.model.encode(self.input) if self.model.overrides("encode") else self.model.sparsify(self.scores)

    @functools.cached_property
    def reconstruction(self) -> Array:
        """The model's output, in the shape of `target`."""
        return self.decode(self.codes if self.entries is None else self.entries)

    @functools.cached_property
    def error(self) -> Array:
        """`reconstruction − target`, in at least float32."""
        return difference(self.reconstruction, self.target)

    @functools.cached_property
    def is_active(self) -> Array:
        """Whether each unit is in use anywhere in the batch, `(n_code,)`."""
        if self.entries is None:
            return (self.codes != 0).reshape(-1, self.codes.shape[-1]).any(0)
        entries = self.entries
        return jnp.zeros(entries.shape[-1], bool).at[entries.units].max(entries.values != 0)

    def decode(self, codes: Array | SparseCodes) -> Array:
        """What the model would put out for other codes of this batch.

        Args:
            codes: In the shape of `codes`.

        Returns:
            An array in the shape of `target`.
        """
        if self.model.overrides("decode"):
            return self.model.decode(codes.todense() if isinstance(codes, SparseCodes) else codes, self.input)
        return self.model.decode(codes, self.input, like=self.target)

    def misfit(self, output: Array) -> Array:
        """The model's own measure of how far an output is from the target.

        Args:
            output: An array in the shape of `target`.

        Returns:
            By default, the mean over samples of ½‖output − target‖².
        """
        if self.model.criterion is not None:
            return self.model.criterion(output, self.target)
        return mean_of_sums(jnp.square(jnp.abs(difference(output, self.target)))) / 2

    def l1(self, codes: Array | SparseCodes) -> Array:
        """The mean over samples of Σᵢ |zᵢ| ‖atomᵢ‖, which scaling the atoms cannot evade.

        Args:
            codes: In the shape of `codes`.

        Returns:
            One number.
        """
        sizes = self._in_unit_atoms(codes)
        total = widened(sizes * jnp.sign(sizes)).sum()  # sign(0) is 0, where the gradient of abs is 1.
        return total / codes.shape[0]

    def penalty(self, penalty: Penalty, codes: Array) -> Array:
        """The mean over samples of another penalty than `l1`, likewise on the codes that unit atoms would have.

        Args:
            penalty: An `unsup.Penalty`.
            codes: In the shape of `codes`.

        Returns:
            One number.
        """
        return mean_penalty(penalty, self._in_unit_atoms(codes))

    def first_units(self, count: int) -> Array | SparseCodes:
        """The codes with all but the first `count` units at zero.

        Args:
            count: How many units to keep.

        Returns:
            Codes for `decode`.
        """
        if self.entries is None:
            return jnp.where(along_units(jnp.arange(self.codes.shape[-1]) < count, self.codes), self.codes, 0)
        return self.entries.with_values(jnp.where(self.entries.units < count, self.entries.values, 0))

    def _in_unit_atoms(self, codes: Array | SparseCodes) -> Array:
        values = codes.values if isinstance(codes, SparseCodes) else codes
        layer = atom_layer(self.model.decoder)
        if layer is None or self.model.normalize:
            return values
        norms = on_device_of(atom_norms(layer), values)
        return values * (norms[codes.units] if isinstance(codes, SparseCodes) else along_units(norms, values))


def mean_penalty(penalty: Penalty, codes: Array) -> Array:
    """The mean of a penalty over the first axis."""
    require_atoms(penalty, codes.shape[-1])
    return jax.vmap(penalty.value)(widened(codes)).mean()


def along_units(values: Array, like: Array) -> Array:
    """One value for each unit, shaped to broadcast against codes."""
    return jax.lax.broadcast_to_rank(jnp.asarray(values), like.ndim)


def mean_of_sums(values: Array) -> Array:
    """The mean over the first axis of the sum over the others."""
    return widened(values).sum(tuple(range(1, values.ndim))).mean()


def difference(output: Array, target: Array) -> Array:
    if output.shape != target.shape:
        raise ValueError(f"The reconstruction has shape {output.shape}, but the target {target.shape}.")
    return widened(output) - on_device_of(target, output)
