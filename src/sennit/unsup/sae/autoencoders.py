"""The autoencoder: an encoder, a sparsifier, a decoder and a list of loss terms."""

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
from sennit.core.param import Param, as_array
from sennit.core.random import next_key
from sennit.core.types import ArrayInput
from sennit.data.hookpoints import Hookpoint
from sennit.devices.meshes import cut_last_axis
from sennit.devices.placement import on_device_of, to
from sennit.layers.conv import ConvTranspose
from sennit.layers.dense import Dense
from sennit.unsup.coding.atoms import Linear, as_dictionary, atom_layer, atom_norms, normalise_atoms, on_sphere
from sennit.unsup.sae.passes import Pass, along_units, difference
from sennit.unsup.sae.row_scaling import RowScaling
from sennit.unsup.sae.sparse_codes import DenseScores, SparseCodes, decode_entries, is_plain_dense
from sennit.unsup.sae.sparsifiers import Penalized, ReLU, Sparsifier, TopK, selects
from sennit.unsup.sae.terms import CodePenalty, DeadUnits, Nested, Term, can_revive
from sennit.unsup.solvers.lassos import lasso
from sennit.unsup.solvers.penalties import Penalty, is_built_in

Criterion = Callable[[Array, Array], Array]

_DEFAULT_LAM = 0.1
_DEFAULT_IDLE_STEPS = 200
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
        penalty: A `Penalty`, which is averaged over the samples. Or a function or a module that gives one number for a
            batch of codes.
        normalize: Keep the decoder's atoms at unit norm under `train`.
        terms: Further terms of the loss: functions or modules that take a `Pass` and return one number.

    Example:
        >>> model = sn.unsup.AutoEncoder(sn.Dense(10, 5, jax.nn.relu))
        >>> sn.ties(model), model(jnp.ones((2, 10))).shape
        ([['encoder.weight', 'decoder.weight']], (2, 10))
    """

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        loss: Criterion | None = None,
        beta: float = 1.0,
        lam: float = 0.0,
        penalty: Penalty | Callable[[Array], Array] | None = None,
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
        if bool(lam) != (penalty is not None):
            raise ValueError(f"{name}: give both lam and penalty, or neither. SparseAutoEncoder has an L1 penalty.")
        if normalize and atom_layer(decoder) is None:
            raise TypeError(f"{name}: only a decoder that starts with a Dense or a convolution has atoms to normalize.")
        self.encoder = encoder
        self.decoder = decoder
        self.criterion = loss
        self.beta = float(beta)
        self.normalize = bool(normalize)
        self.training = False
        self.terms: tuple[Term, ...] = tuple(terms) if penalty is None else (CodePenalty(lam, penalty), *terms)
        self.sparsifier: Sparsifier | None = None
        self.center = False
        self.skip: Callable[[Array], Array] | None = None
        self.transcoder = False
        self.row_scaling: RowScaling | None = None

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
        return self.sparsify(self.scores(_as_input(x)))

    def encode_sparse(self, x: ArrayInput) -> SparseCodes:
        """Find codes a block of rows at a time, and keep only their entries. `decode` takes the result.

        Under `jit` this needs a sparsifier that selects a fixed number of entries, such as `TopK`.

        Args:
            x: Rows `(..., n_in)`, for a `Dense` encoder.

        Returns:
            The codes, without ever an array `(rows, n_code)`.
        """
        if not isinstance(self.encoder, Dense):
            raise TypeError("encode_sparse needs a Dense encoder. Use encode.")
        x = as_array(x)
        rows, n_code = x.reshape(-1, x.shape[-1]), self.encoder.weight.shape[1]
        # In training mode, a sparsifier may rank the whole batch.
        size = max(1, len(rows) if getattr(self.sparsifier, "training", False) else _SCORES_AT_ONCE // n_code)
        parts = []
        for first in range(0, max(len(rows), 1), size):
            block = rows[first : first + size]
            entries = self.select(block) or nonzero_entries(self.encode(block))
            parts.append((entries.rows + first, entries.units, entries.values))
        of_rows, units, values = map(jnp.concatenate, zip(*parts))
        return SparseCodes(of_rows, units, values, (*x.shape[:-1], n_code))

    def infer(self, x: ArrayInput, *, known: ArrayInput | None = None) -> Array:
        """Solve for the codes that the encoder was trained to approach, with `lasso`.

        Args:
            x: Rows `(n, features)`.
            known: Which of their entries to fit. The others may hold anything.

        Returns:
            Codes `(n, n_code)`, which are never negative if those of `encode` are not.

        Raises:
            ValueError: Unless the model has a linear `Dense` decoder, and a penalty is all that makes it sparse.
        """
        rule = self.sparsifier
        is_lasso = type(rule) in (Penalized, ReLU) and is_plain_dense(self.decoder) and self.skip is None
        is_plain = not self.transcoder and self.row_scaling is None
        if not (isinstance(rule, Penalized | ReLU) and is_lasso and rule.lam and is_plain):
            raise ValueError(
                "Only an autoencoder that an L1 penalty alone makes sparse has an exact solver. One with a top-k rule, "
                "a threshold or a gate has none, nor has one whose folder gives no penalty."
            )
        penalty = None if rule.regularizer is None else rule.regularizer.unpacked()
        is_rectified = isinstance(rule, ReLU) or getattr(self.encoder, "activation", None) is jax.nn.relu
        norms = atom_norms(self.decoder)
        norms = jnp.where(norms > 0, norms, 1)
        x = on_device_of(x, norms)
        if self.decoder.bias is not None:
            x = x - self.decoder.bias[None]
        nonnegative = is_rectified and (penalty is None or is_built_in(penalty))
        atoms, lam = self.atoms / norms[:, None], rule.lam / self.beta
        return lasso(x, atoms, lam, mask=known, nonnegative=nonnegative, penalty=penalty) / norms[None]

    def decode(
        self, codes: ArrayInput | SparseCodes, x: ArrayInput | None = None, *, like: ArrayInput | None = None
    ) -> Array:
        """Find what codes stand for.

        Args:
            codes: Dense codes `(..., n_code)`, or `SparseCodes`.
            x: The input that they were made from. Without it a skip connection is left out. A model that
                scales each row needs it.
            like: An array of the size that a strided convolution should give. By default `x`, or else the least size
                that fits.

        Returns:
            The reconstruction.
        """
        like = x if like is None else like
        if isinstance(codes, SparseCodes) and is_plain_dense(self.decoder):
            output = decode_entries(self.decoder, jax.tree.map(lambda a: on_device_of(a, self.decoder.weight), codes))
        else:
            dense = codes.todense() if isinstance(codes, SparseCodes) else _as_input(codes)
            is_strided = isinstance(self.decoder, ConvTranspose) and max(self.decoder.stride) > 1
            output = (
                self.decoder(dense, np.shape(like)[1:-1]) if is_strided and like is not None else self.decoder(dense)
            )
        if self.row_scaling is not None:
            output = self.row_scaling.undone(output, None if x is None else as_array(x))
        if self.skip is None or x is None:
            return output
        return output + on_device_of(self.skip(_as_input(x)), output)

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
        terms = model.terms if model.sparsifier is None else (model.sparsifier.penalty, *model.terms)
        for term in terms:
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

    # The stages of `encode`, which a `Pass` computes once each.

    def centered(self, x: Array) -> Array:
        if self.row_scaling is not None:
            x = self.row_scaling(x)
        if not self.center:
            return x
        bias = self.decoder.bias
        if x.shape[-1] != len(bias):
            raise ValueError(f"The autoencoder needs {len(bias)} features on the last axis, but got shape {x.shape}.")
        return on_device_of(x, bias) - along_units(bias.value, x)

    def scores(self, x: Array) -> Array:
        return cut_last_axis(self.encoder(self.centered(x)))

    def sparsify(self, scores: Array) -> Array:
        return scores if self.sparsifier is None else self.sparsifier(scores)

    def select(self, x: Array) -> SparseCodes | None:
        # The sparse path, on which only the encoder's one product is dense. None where the parts do not allow it.
        if self.sparsifier is None or not selects(self.sparsifier) or self.overrides("encode"):
            return None
        if not is_plain_dense(self.encoder, may_rectify=True) or x.shape[-1] != self.encoder.weight.shape[0]:
            return None
        if self.center and x.shape[-1] != len(self.decoder.bias):  # The dense path says what is wrong.
            return None
        x = on_device_of(x if self.row_scaling is None else self.row_scaling(x), self.encoder.weight)
        centre = on_device_of(self.decoder.bias.value, x) if self.center else None
        return self.sparsifier.select(DenseScores(self.encoder, x, centre))

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(AutoEncoder, method)

    def _pass(self, x: ArrayInput, target: ArrayInput | None) -> Pass:
        batch = _as_input(x)
        wanted = batch if target is None or target is x else _as_input(target)
        if self.sparsifier is None or not isinstance(self.encoder, Dense):
            return Pass(self, batch, wanted)
        if batch.shape[:-1] != wanted.shape[:-1]:
            raise ValueError(f"The input has shape {batch.shape}, but the target {wanted.shape}.")
        rows = batch.reshape(-1, batch.shape[-1])
        return Pass(self, rows, rows if wanted is batch else wanted.reshape(len(rows), -1))


class SparseAutoEncoder(AutoEncoder):
    """An `AutoEncoder` whose codes are z = sparsifier(e(x)). `sparse_autoencoder` builds the usual one.

    `lam`, `k` and `penalty` are short for a sparsifier, so they cannot be given with one: `lam=` alone builds
    `Penalized(lam)`, and `k=` builds `TopK(k, signed=True)`. With a `Dense` encoder, every leading axis counts as rows.

    Args:
        encoder: Any layer.
        decoder: Any layer. By default `encoder.transposed()`, which is tied to the encoder.
        sparsifier: Such as `TopK(32)`.
        lam: The weight of an L1 penalty. By default 0.1, or 0 with `k`.
        k: How many entries along the last axis to keep, the largest in magnitude.
        penalty: A `Penalty` in place of L1.
        loss: `loss(reconstruction, target)`, in place of the mean of ½‖·‖² over samples.
        beta: The weight of that loss.
        normalize: Keep the atoms at unit norm; this is the default for a decoder that has atoms. Otherwise each
            entry's penalty is weighted by its atom's norm, so that scaling cannot evade it.
        revive_after: Short for the term `DeadUnits(n_code, after=revive_after)`. Without `sparsifier` it is 200 by
            default, if the layers allow that term. 0 leaves it out.
        terms: Further terms of the loss: functions or modules that take a `Pass` and return one number.
        center: Subtract the decoder's bias from the input before encoding it.
        skip: A layer whose output for the input is added to the decoder's.
        transcoder: Marks a model whose output stands for something other than its input, for `save_sae` and the
            command line. It changes no result.
        hookpoint: Where in another library's model the input comes from. Exports carry it. It changes no result.

    Example:
        >>> model = sn.unsup.SparseAutoEncoder(sn.Dense(6, 24), sparsifier=sn.unsup.TopK(3))
        >>> (model.encode(jnp.eye(6)) > 0).sum(1).tolist()
        [3, 3, 3, 3, 3, 3]
    """

    sparsifier: Sparsifier

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        sparsifier: Sparsifier | None = None,
        lam: float | None = None,
        k: int | None = None,
        penalty: Penalty | None = None,
        loss: Criterion | None = None,
        beta: float = 1.0,
        normalize: bool | None = None,
        revive_after: int | None = None,
        terms: Sequence[Term] = (),
        center: bool = False,
        skip: Callable[[Array], Array] | None = None,
        transcoder: bool = False,
        hookpoint: Hookpoint | None = None,
    ) -> None:
        if normalize is None:
            normalize = atom_layer(encoder if decoder is None else decoder) is not None
        super().__init__(encoder, decoder, loss=loss, beta=beta, normalize=normalize, terms=terms)
        if center and getattr(self.decoder, "bias", None) is None:
            raise ValueError("SparseAutoEncoder: center=True needs a decoder that has a bias.")
        self.terms += self._revival(revive_after, by_default=sparsifier is None)
        self.sparsifier = self._for_own_units(_chosen_sparsifier(sparsifier, lam, k, penalty))
        self.center = bool(center)
        self.skip = skip
        self.transcoder = bool(transcoder)
        self.hookpoint = hookpoint
        self.peer: str | None = None  # What the folder that it was loaded from says besides, for `save_sae`.

    @property
    def lam(self) -> float:
        """The weight of the sparsifier's penalty, or 0 if it has none."""
        return getattr(self.sparsifier, "current_lam", getattr(self.sparsifier, "lam", None)) or 0.0

    def _for_own_units(self, sparsifier: Sparsifier) -> Sparsifier:
        if atom_layer(self.decoder) is not None:
            atoms = jax.eval_shape(as_dictionary, self.decoder)
            return sparsifier.for_units(atoms.shape[0] if atoms.ndim == 2 else atoms.shape[-1])
        if isinstance(self.encoder, Linear):
            return sparsifier.for_units(self.encoder.weight.shape[-1])
        return sparsifier

    def _revival(self, after: int | None, *, by_default: bool) -> tuple[Term, ...]:
        has_term = any(isinstance(term, DeadUnits) for term in self.terms)
        is_possible = can_revive(self.encoder, self.decoder)
        if after is None:
            after = _DEFAULT_IDLE_STEPS if by_default and is_possible and not has_term else 0
        if after < 0:
            raise ValueError(f"SparseAutoEncoder: revive_after must not be negative, got {after}.")
        if not after:
            return ()
        if has_term:
            raise ValueError("SparseAutoEncoder: revive_after is short for a DeadUnits term. Give one or the other.")
        if not is_possible:
            raise TypeError("SparseAutoEncoder: revive_after needs one plain Dense or convolution on each side.")
        term, device = (
            DeadUnits(self.encoder.weight.shape[-1], after=after),
            committed_device(self.encoder.weight.stored),
        )
        return (term if device is None else to(term, device),)


def _chosen_sparsifier(
    sparsifier: Sparsifier | None, lam: float | None, k: int | None, penalty: Penalty | None
) -> Sparsifier:
    if sparsifier is None:
        if k is None:
            return Penalized(_DEFAULT_LAM if lam is None else lam, penalty=penalty)
        return TopK(k, signed=True, lam=lam or 0.0, penalty=penalty)
    if not isinstance(sparsifier, Sparsifier):
        raise TypeError(f"The sparsifier must be an unsup.Sparsifier, such as unsup.TopK(32), not {sparsifier!r}.")
    for name, value in {"lam": lam, "k": k, "penalty": penalty}.items():
        if value is not None:
            raise ValueError(
                f"SparseAutoEncoder: give {name} or a sparsifier, not both. Each built-in sparsifier takes its own, "
                "as in TopK(32, lam=0.1)."
            )
    return sparsifier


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


def nonzero_entries(codes: Array) -> SparseCodes:
    """The entries of dense codes `(..., n_code)` that are not zero."""
    if is_traced(codes):
        raise TypeError("Under jit, encode_sparse needs the TopK sparsifier. Call it outside, or use encode.")
    dense = np.asarray(codes).reshape(-1, codes.shape[-1])
    rows, units = np.nonzero(dense)
    entries = jnp.asarray(rows, jnp.int32), jnp.asarray(units, jnp.int32), jnp.asarray(dense[rows, units])
    return SparseCodes(*entries, codes.shape)


def _as_input(x: Any) -> Any:
    """An encoder of the user's may take a tuple or a dict of arrays."""
    return x if isinstance(x, tuple | dict) else as_array(x)
