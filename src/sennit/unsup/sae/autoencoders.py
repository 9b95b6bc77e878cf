"""Autoencoders: an encoder, a sparsifier, a decoder and a list of loss terms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import committed_device, is_traced
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State, as_array
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.layers.conv import ConvTranspose
from sennit.layers.dense import Dense
from sennit.unsup.coding.atoms import Linear, as_dictionary, atom_layer, normalise_atoms, on_sphere
from sennit.unsup.sae import revival
from sennit.unsup.sae.passes import Pass, along_units, difference
from sennit.unsup.sae.sparse_codes import SparseCodes, decode_entries, is_plain_dense, known_entries
from sennit.unsup.sae.sparsifiers import BatchTopK, Sparsifier
from sennit.unsup.sae.terms import Term

Criterion = Callable[[Array, Array], Array]

DEFAULT_LAM = 0.1
DEFAULT_IDLE_STEPS = 200
# `encode_sparse` holds about this many scores at a time.
_SCORES_AT_ONCE = 1 << 22


class AutoEncoder(Module):
    """An encoder e and a decoder d, with the loss β · ½‖d(e(x)) − target‖² + λ · penalty(e(x)) + Σ terms.

    Args:
        encoder: Any layer.
        decoder: Any layer. By default `encoder.transposed()`, which is tied to the encoder.
        loss: `loss(reconstruction, target)`, a function or a module, in place of the mean of ½‖·‖² over samples.
        beta: β.
        lam: λ.
        penalty: A function or a module that gives one number for a batch of codes.
        normalize: Keep the decoder's atoms at unit norm under `train`.
        terms: Further terms of the loss: functions or modules that take a `Pass` and return one number.

    Example:
        >>> model = sn.unsup.AutoEncoder(sn.Dense(10, 5, jax.nn.relu))
        >>> sn.ties(model), model(jnp.ones((2, 10))).shape
        ([['encoder.weight', 'decoder.weight']], (2, 10))
    """

    # A field that older files lack has its default here.
    terms: tuple[Term, ...] = ()

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        loss: Criterion | None = None,
        beta: float = 1.0,
        lam: float = 0.0,
        penalty: Callable[[Array], Array] | None = None,
        normalize: bool = False,
        terms: Sequence[Term] = (),
    ) -> None:
        name = type(self).__name__
        if decoder is None:
            if not hasattr(encoder, "transposed"):
                raise TypeError(f"{name}: a {type(encoder).__name__} has no .transposed() to tie. Pass a decoder.")
            decoder = encoder.transposed()
        if not (0 <= beta < math.inf and 0 <= lam < math.inf):
            raise ValueError(f"{name}: beta and lam must be zero or positive, got {beta} and {lam}.")
        if type(self) is AutoEncoder and bool(lam) != (penalty is not None):
            raise ValueError("AutoEncoder: give both lam and penalty, or neither. SparseAutoEncoder has an L1 penalty.")
        if normalize and atom_layer(decoder) is None:
            raise TypeError(f"{name}: only a decoder that starts with a Dense or a convolution has atoms to normalize.")
        self.encoder = encoder
        self.decoder = decoder
        self.criterion = loss
        self.penalty = penalty
        self.beta = float(beta)
        self.lam = float(lam)
        self.normalize = bool(normalize)
        self.training = False
        if terms:
            self.terms = tuple(terms)

    @property
    def atoms(self) -> Array:
        """What each unit adds to the reconstruction: `(atoms, features)`, or filters `(*size, c, atoms)`."""
        return as_dictionary(self.decoder)

    def encode(self, x: ArrayInput) -> Array:
        """Find codes.

        Args:
            x: A batch of what the encoder takes.

        Returns:
            Dense codes, `(..., n_code)`.
        """
        return self.encoder(x)

    def decode(self, codes: ArrayInput | SparseCodes, x: ArrayInput | None = None) -> Array:
        """Find what codes stand for.

        Args:
            codes: Dense codes `(..., n_code)`, or `SparseCodes`.
            x: The input that they were made from. Without it a skip connection is left out, and a strided convolution
                gives the least size that fits.

        Returns:
            The reconstruction.
        """
        x = None if x is None else as_array(x)
        return self._decode(codes if isinstance(codes, SparseCodes) else as_array(codes), x, x)

    def __call__(self, x: ArrayInput) -> Array:
        """The reconstruction of `x`."""
        x = _as_input(x)
        return Pass(self, x, x).reconstruction

    def loss(self, x: ArrayInput, target: ArrayInput | None = None) -> Array:
        """The sum of the loss's terms.

        Args:
            x: A batch.
            target: What the output should be, as for denoising or a transcoder. By default `x`.

        Returns:
            One number, which is a mean over samples.
        """
        model = on_sphere(self) if self.normalize else self
        batch = model._pass(x, target)
        total = self.beta * batch.misfit(batch.reconstruction)
        for term in model._terms():
            value = term(batch)
            if np.shape(value) != ():
                raise TypeError(f"A loss term must return one number, but {term!r:.80} gave shape {np.shape(value)}.")
            total += on_device_of(value, total)
        return total

    def residuals(self, x: ArrayInput, target: ArrayInput | None = None) -> Array:
        """For `diag_hessian`: the reconstruction's errors, each scaled by the root of the loss's curvature there.

        Args:
            x: A batch.
            target: What the output should be. By default `x`.

        Returns:
            An array in the shape of the target.
        """
        batch = self._pass(x, target)
        if self.criterion is None:
            return math.sqrt(self.beta) * batch.error
        # Exact for a loss that is a sum over entries, whose Hessian is diagonal.
        fixed = jax.lax.stop_gradient(batch.reconstruction)
        _, curvature = jax.jvp(jax.grad(batch.misfit), (fixed,), (jnp.ones_like(fixed),))
        weights = jnp.sqrt(self.beta * len(fixed) * jax.lax.stop_gradient(curvature).clip(0))
        return weights * difference(batch.reconstruction, batch.target)

    def after_step(self) -> None:
        if self.normalize:
            normalise_atoms(self.decoder)

    # The parts of a `Pass`.

    def _pass(self, x: ArrayInput, target: ArrayInput | None) -> Pass:
        batch = _as_input(x)
        return Pass(self, batch, batch if target is None or target is x else _as_input(target))

    def _terms(self) -> list[Term]:
        if self.penalty is None:
            return list(self.terms)
        penalty = self.penalty
        return [lambda batch: self.lam * penalty(batch.codes), *self.terms]

    def _centred(self, x: Array) -> Array:
        return x

    def _scores(self, x: Array) -> Array:
        return self.encoder(self._centred(x))

    def _codes(self, batch: Pass) -> Array:
        return self.encode(batch.input)

    def _entries(self, x: Array) -> SparseCodes | None:
        return None

    def _decode(self, codes: Array | SparseCodes, x: Array | None, like: Array | None) -> Array:
        if isinstance(codes, SparseCodes):
            if is_plain_dense(self.decoder):
                return decode_entries(self.decoder, jax.tree.map(lambda a: on_device_of(a, self.decoder.weight), codes))
            codes = codes.todense()
        # With a stride, only the image says which size it had.
        if like is not None and isinstance(self.decoder, ConvTranspose) and max(self.decoder.stride) > 1:
            return self.decoder(codes, like.shape[1:-1])
        return self.decoder(codes)


class SparseAutoEncoder(AutoEncoder):
    """An autoencoder whose codes are z = sparsifier(e(x)). `sparse_autoencoder` builds the usual one.

    Without a sparsifier, `lam` adds the penalty λ‖z‖₁, and `k` keeps the entries that are largest in magnitude.

    Args:
        encoder: Any layer.
        decoder: Any layer. By default `encoder.transposed()`, which is tied to the encoder.
        lam: λ. By default 0.1, or 0 if there is a `k` or a sparsifier.
        k: How many entries along the last axis to keep.
        loss: `loss(reconstruction, target)`, in place of the mean of ½‖·‖² over samples.
        beta: The weight of that loss.
        normalize: Keep the atoms at unit norm; this is the default for a decoder that has atoms. Otherwise each
            entry's L1 penalty is weighted by its atom's norm, so that scaling cannot evade it.
        revive_after: A unit that has been zero for this many steps is pointed at the batch's worst error, or at that
            sample's input if there is a separate target, one unit a step. It needs one `Dense` or convolution on each
            side, for which the default without a sparsifier is 200. 0 turns it off.
        sparsifier: Such as `TopK(32)`. With a `Dense` encoder, every leading axis then counts as rows.
        terms: Further terms of the loss: functions or modules that take a `Pass` and return one number.
        center: Subtract the decoder's bias from the input before encoding it.
        skip: A layer whose output for the input is added to the decoder's.
        transcoder: Marks a model whose output stands for something other than its input, for `save_sae` and the
            command line. It changes no result.

    Example:
        >>> model = sn.unsup.SparseAutoEncoder(sn.Dense(6, 24), sparsifier=sn.unsup.TopK(3))
        >>> (model.encode(jnp.eye(6)) > 0).sum(1).tolist()
        [3, 3, 3, 3, 3, 3]
    """

    sparsifier: Sparsifier | None = None
    center: bool = False
    skip: Callable[[Array], Array] | None = None
    transcoder: bool = False

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        lam: float | None = None,
        k: int | None = None,
        loss: Criterion | None = None,
        beta: float = 1.0,
        normalize: bool | None = None,
        revive_after: int | None = None,
        sparsifier: Sparsifier | None = None,
        terms: Sequence[Term] = (),
        center: bool = False,
        skip: Callable[[Array], Array] | None = None,
        transcoder: bool = False,
    ) -> None:
        if lam is None:
            lam = DEFAULT_LAM if k is None and sparsifier is None else 0.0
        if normalize is None:
            normalize = atom_layer(encoder if decoder is None else decoder) is not None
        super().__init__(encoder, decoder, loss=loss, beta=beta, lam=lam, normalize=normalize, terms=terms)
        if k is not None:
            require_sizes("SparseAutoEncoder", k=k)
        self.k = k
        self._set_up_revival(revive_after, by_default=sparsifier is None)
        if sparsifier is not None:
            self.sparsifier = self._fitted(sparsifier)
        if center:
            if getattr(self.decoder, "bias", None) is None:
                raise ValueError("SparseAutoEncoder: center=True needs a decoder that has a bias.")
            self.center = True
        if skip is not None:
            self.skip = skip
        if transcoder:
            self.transcoder = True

    def encode(self, x: ArrayInput) -> Array:
        """Find codes.

        Args:
            x: A batch of what the encoder takes.

        Returns:
            Dense codes, `(..., n_code)`.
        """
        return self._sparsified(self._scores(_as_input(x)))

    def encode_sparse(self, x: ArrayInput) -> SparseCodes:
        """Find codes a block of rows at a time, and keep only their entries. `decode` takes the result.

        Under `jit` this needs `TopK`, since for other rules the number of entries depends on the data.

        Args:
            x: Rows `(..., n_in)`, for a `Dense` encoder.

        Returns:
            The codes, without ever an array `(rows, n_code)`.
        """
        if not isinstance(self.encoder, Dense):
            raise TypeError("encode_sparse needs a Dense encoder. Use encode.")
        x = as_array(x)
        rows, n_code = x.reshape(-1, x.shape[-1]), self.encoder.weight.shape[1]
        goes_by_batch = isinstance(self.sparsifier, BatchTopK) and self.sparsifier.training
        size = max(1, len(rows) if goes_by_batch else _SCORES_AT_ONCE // n_code)
        parts = []
        for first in range(0, max(len(rows), 1), size):
            block = self._entries(rows[first : first + size]) or _nonzero(self.encode(rows[first : first + size]))
            parts.append((block.rows + first, block.units, block.values))
        of_rows, units, values = map(jnp.concatenate, zip(*parts))
        return SparseCodes(of_rows, units, values, (*x.shape[:-1], n_code))

    def after_step(self) -> None:
        if self.idle is not None and self.worst_error is not None:
            direction, competes = self.worst_error.value, self.k is not None
            revival.revive(self.encoder, self.decoder, self.idle, direction, after=self.revive_after, competes=competes)
        super().after_step()

    def _fitted(self, sparsifier: Sparsifier) -> Sparsifier:
        if not isinstance(sparsifier, Sparsifier):
            raise TypeError(f"The sparsifier must be an unsup.Sparsifier, such as unsup.TopK(32), not {sparsifier!r}.")
        if self.k is not None:
            raise ValueError("SparseAutoEncoder: give k or a sparsifier, not both.")
        if atom_layer(self.decoder) is not None:
            atoms = jax.eval_shape(as_dictionary, self.decoder)
            return sparsifier.for_units(atoms.shape[0] if atoms.ndim == 2 else atoms.shape[-1])
        if isinstance(self.encoder, Linear):
            return sparsifier.for_units(self.encoder.weight.shape[-1])
        return sparsifier

    def _set_up_revival(self, revive_after: int | None, *, by_default: bool) -> None:
        can_revive = revival.can_revive(self.encoder, self.decoder)
        if revive_after is None:
            revive_after = DEFAULT_IDLE_STEPS if can_revive and by_default else 0
        if revive_after < 0:
            raise ValueError(f"SparseAutoEncoder: revive_after must not be negative, got {revive_after}.")
        if revive_after and not can_revive:
            raise TypeError("SparseAutoEncoder: revive_after needs one plain Dense or convolution on each side.")
        self.revive_after = revive_after
        self.idle: State | None = None
        self.worst_error: State | None = None
        if revive_after:
            *filter_shape, n_code = self.encoder.weight.shape
            device = committed_device(self.encoder.weight.stored)
            self.idle = State(jnp.zeros(n_code, device=device), full_precision=True)
            self.worst_error = State(jnp.zeros(filter_shape, device=device), full_precision=True)

    def _sparsified(self, scores: Array) -> Array:
        if self.sparsifier is not None:
            return self.sparsifier(scores)
        if self.k is None:
            return scores
        if self.k > scores.shape[-1]:
            raise ValueError(f"SparseAutoEncoder: k is {self.k}, but the code has only {scores.shape[-1]} units.")
        _, kept = jax.lax.top_k(jax.lax.stop_gradient(jnp.abs(scores)), self.k)
        return scores * jnp.put_along_axis(jnp.zeros_like(scores), kept, 1, axis=-1, inplace=False)

    # The parts of a `Pass`.

    def _pass(self, x: ArrayInput, target: ArrayInput | None) -> Pass:
        batch = super()._pass(x, target)
        if self.sparsifier is None or not isinstance(self.encoder, Dense):
            return batch
        if batch.input.shape[:-1] != batch.target.shape[:-1]:
            raise ValueError(f"The input has shape {batch.input.shape}, but the target {batch.target.shape}.")
        rows = batch.input.reshape(-1, batch.input.shape[-1])
        return Pass(self, rows, rows if batch.target is batch.input else batch.target.reshape(len(rows), -1))

    def _terms(self) -> list[Term]:
        terms: list[Term] = []
        if self.lam:
            terms.append(lambda batch: self.lam * batch.l1(batch.codes))
        if self.sparsifier is not None:
            terms.append(self.sparsifier.penalty)
        if self.training and self.revive_after:
            terms.append(self._observe)
        return [*terms, *self.terms]

    def _observe(self, batch: Pass) -> float:
        assert self.idle is not None
        assert self.worst_error is not None
        revival.observe(batch, self.idle, self.worst_error)
        return 0.0

    def _centred(self, x: Array) -> Array:
        if not self.center:
            return x
        bias = self.decoder.bias
        if x.shape[-1] != len(bias):
            raise ValueError(f"The autoencoder needs {len(bias)} features on the last axis, but got shape {x.shape}.")
        return on_device_of(x, bias) - along_units(bias.value, x)

    def _codes(self, batch: Pass) -> Array:
        return self._sparsified(batch.scores) if self._encodes_as_usual else self.encode(batch.input)

    @property
    def _encodes_as_usual(self) -> bool:
        return type(self).encode is SparseAutoEncoder.encode

    def _entries(self, x: Array) -> SparseCodes | None:
        """Only the encoder's one product is dense, and it is not differentiated."""
        sparsifier, encoder = self.sparsifier, self.encoder
        if sparsifier is None or not (is_plain_dense(encoder) and self._encodes_as_usual):
            return None
        n_in, n_code = encoder.weight.shape
        if x.shape[-1] != n_in or sparsifier._entry_count(math.prod(x.shape[:-1]), n_code) is None:
            return None
        rows = on_device_of(self._centred(x), encoder.weight).reshape(-1, n_in)
        filters = encoder.weight.T.value
        bias = None if encoder.bias is None else encoder.bias.value
        of_rows, units, values = sparsifier._choose_scores(rows, filters, bias)
        scores = known_entries(values, rows, filters, bias, of_rows, units)
        return SparseCodes(of_rows, units, jax.nn.relu(scores), (*x.shape[:-1], n_code))

    def _decode(self, codes: Array | SparseCodes, x: Array | None, like: Array | None) -> Array:
        output = super()._decode(codes, x, like)
        if self.skip is None or x is None:
            return output
        return output + on_device_of(self.skip(x), output)


def _as_input(x: Any) -> Any:
    """An encoder of the user's may take a tuple or a dict of arrays."""
    return x if isinstance(x, tuple | dict) else as_array(x)


def _nonzero(codes: Array) -> SparseCodes:
    if is_traced(codes):
        raise TypeError("Under jit, encode_sparse needs the TopK sparsifier. Call it outside, or use encode.")
    dense = np.asarray(codes)
    rows, units = np.nonzero(dense)
    return SparseCodes(jnp.asarray(rows, jnp.int32), jnp.asarray(units, jnp.int32), jnp.asarray(dense[rows, units]), ())
