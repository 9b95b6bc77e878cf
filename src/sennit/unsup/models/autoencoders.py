"""Autoencoders, plain and sparse."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import committed_device, widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State
from sennit.devices.placement import on_device_of
from sennit.layers.conv import Conv, ConvTranspose
from sennit.layers.dense import Dense
from sennit.unsup.models.atoms import as_dictionary, atom_layer, atom_norms, normalise_atoms, on_sphere
from sennit.unsup.solvers.problem import per_sample


class AutoEncoder(Module):
    """An encoder e and a decoder d, with the energy β · ½‖d(e(x)) − target‖² + λ · penalty(e(x)).

    Args:
        decoder: By default `encoder.transposed()`, which is tied to the encoder.
        loss: `loss(reconstruction, target)`, a function or a module, in place of the mean of ½‖·‖² over samples.
        penalty: A function or a module that gives one number for a batch of codes.
        normalize: Keep the decoder's atoms at unit norm under `train`.

    >>> model = sn.unsup.AutoEncoder(sn.Dense(10, 5, jax.nn.relu))
    >>> sn.ties(model), model(jnp.ones((2, 10))).shape
    ([['encoder.weight', 'decoder.weight']], (2, 10))
    """

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        beta: float = 1.0,
        lam: float = 0.0,
        penalty: Callable[[Any], Any] | None = None,
        normalize: bool = False,
    ) -> None:
        name = type(self).__name__
        if decoder is None and not hasattr(encoder, "transposed"):
            raise TypeError(f"{name}: a {type(encoder).__name__} has no .transposed() to tie. Pass a decoder.")
        self.encoder, self.decoder = encoder, encoder.transposed() if decoder is None else decoder
        if not (0 <= beta < math.inf and 0 <= lam < math.inf):
            raise ValueError(f"{name}: beta and lam must be zero or positive, got {beta} and {lam}.")
        if type(self) is AutoEncoder and bool(lam) != (penalty is not None):
            raise ValueError("AutoEncoder: give both lam and penalty, or neither. SparseAutoEncoder has an L1 penalty.")
        if normalize and atom_layer(self.decoder) is None:
            raise TypeError(f"{name}: only a decoder that starts with a Dense or a convolution has atoms to normalize.")
        self.criterion, self.penalty = loss, penalty
        self.beta, self.lam, self.normalize = float(beta), float(lam), bool(normalize)
        self.training = False

    @property
    def atoms(self) -> jax.Array:
        """What each unit adds to the reconstruction: `(atoms, features)`, or filters `(*size, c, atoms)`."""
        return as_dictionary(self.decoder)

    def encode(self, x: Any) -> jax.Array:
        """The codes of `x`."""
        return self.encoder(x)

    def __call__(self, x: Any) -> jax.Array:
        """The reconstruction of `x`."""
        return self._decode(self.encode(x), x)

    def loss(self, x: Any, target: Any = None) -> jax.Array:
        """The mean energy of a batch. The target is `x` unless another is given, as for denoising."""
        model = on_sphere(self) if self.normalize else self
        codes, target = model.encode(x), x if target is None else target
        reconstruction = model._decode(codes, target)
        if self.criterion is not None:
            misfit = self.criterion(reconstruction, target)
        else:
            misfit = per_sample(jnp.square(jnp.abs(_difference(reconstruction, target)))).mean() / 2
        self._observe(codes, reconstruction, target)
        return self.beta * misfit + (self.lam * on_device_of(self._penalty(codes), misfit) if self.lam else 0)

    def residuals(self, x: Any, target: Any = None) -> jax.Array:
        """For `diag_hessian`: the reconstruction's errors, each scaled by the root of the loss's curvature there."""
        target = x if target is None else target
        reconstruction = self._decode(self.encode(x), target)
        if self.criterion is None:
            return math.sqrt(self.beta) * _difference(reconstruction, target)
        # Exact for a loss that is a sum over entries, whose Hessian is diagonal.
        slope = jax.grad(lambda output: self.criterion(output, target))  # type: ignore[misc]
        fixed = jax.lax.stop_gradient(reconstruction)
        curvature = jax.lax.stop_gradient(jax.jvp(slope, (fixed,), (jnp.ones_like(fixed),))[1])
        return jnp.sqrt(self.beta * len(fixed) * curvature.clip(0)) * _difference(reconstruction, target)

    def after_step(self) -> None:
        if self.normalize:
            normalise_atoms(self.decoder)

    def _decode(self, codes: jax.Array, like: Any) -> jax.Array:
        # With a stride, only the image says which size it had.
        is_ambiguous = isinstance(self.decoder, ConvTranspose) and max(self.decoder.stride) > 1
        return self.decoder(codes, np.shape(like)[1:-1]) if is_ambiguous else self.decoder(codes)

    def _penalty(self, codes: jax.Array) -> jax.Array:
        return self.penalty(codes)  # type: ignore[misc]

    def _observe(self, codes: jax.Array, reconstruction: jax.Array, target: Any) -> None:
        pass


class SparseAutoEncoder(AutoEncoder):
    """An autoencoder with the penalty λ‖e(x)‖₁, or with only the `k` largest entries of each code, or both.

    Args:
        lam: 0.1 by default, or 0 if `k` is given.
        k: How many entries along the last axis to keep.
        normalize: Keep the atoms at unit norm; this is the default for a decoder that has atoms. Otherwise each
            entry's penalty is weighted by its atom's norm, so that scaling cannot evade it.
        revive_after: A unit that has been zero for this many steps is pointed at the batch's worst error, one
            unit a step. It needs an encoder and a decoder of one `Dense` or convolution each, for which the
            default is 200. 0 turns it off.
    """

    def __init__(
        self,
        encoder: Any,
        decoder: Any = None,
        *,
        lam: float | None = None,
        k: int | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        beta: float = 1.0,
        normalize: bool | None = None,
        revive_after: int | None = None,
    ) -> None:
        lam = (0.0 if k else 0.1) if lam is None else lam
        normalize = atom_layer(encoder if decoder is None else decoder) is not None if normalize is None else normalize
        super().__init__(encoder, decoder, loss=loss, beta=beta, lam=lam, normalize=normalize)
        if k is not None:
            require_sizes("SparseAutoEncoder", k=k)
        if (revive_after or 0) < 0:
            raise ValueError(f"SparseAutoEncoder: revive_after must not be negative, got {revive_after}.")
        can_revive = _are_mirror_layers(self.encoder, self.decoder)
        if revive_after and not can_revive:
            raise TypeError("SparseAutoEncoder: revive_after needs one plain Dense or convolution on each side.")
        self.k, self.revive_after = k, (200 if can_revive else 0) if revive_after is None else revive_after
        self.idle = self.worst_error = None
        if self.revive_after:
            shape, device = self.encoder.weight.shape, committed_device(self.encoder.weight.stored)
            self.idle = State(jnp.zeros(shape[-1], device=device), full_precision=True)
            self.worst_error = State(jnp.zeros(shape[:-1], device=device), full_precision=True)

    def encode(self, x: Any) -> jax.Array:
        """The codes of `x`, with at most `k` entries that are not zero."""
        codes = self.encoder(x)
        if self.k is None:
            return codes
        if self.k > codes.shape[-1]:
            raise ValueError(f"SparseAutoEncoder: k is {self.k}, but the code has only {codes.shape[-1]} units.")
        kept = jax.lax.top_k(jax.lax.stop_gradient(jnp.abs(codes)), self.k)[1]
        return codes * jnp.put_along_axis(jnp.zeros_like(codes), kept, 1, axis=-1, inplace=False)

    def after_step(self) -> None:
        if self.idle is not None and self.worst_error is not None:
            self._revive(self.idle, self.worst_error.value)
        super().after_step()

    def _penalty(self, codes: jax.Array) -> jax.Array:
        # sign(0) is 0, where the gradient of abs is 1.
        sizes, layer = codes * jnp.sign(codes), atom_layer(self.decoder)
        if layer is not None and not self.normalize:
            sizes *= jnp.broadcast_to(on_device_of(atom_norms(layer), sizes), sizes.shape)
        return per_sample(sizes).mean()

    def _observe(self, codes: jax.Array, reconstruction: jax.Array, target: Any) -> None:
        if not self.training or self.idle is None or self.worst_error is None:
            return
        codes, errors = jax.lax.stop_gradient((codes, -_difference(reconstruction, target)))
        is_active = (codes != 0).reshape(-1, codes.shape[-1]).any(0)
        self.idle.value = jnp.where(is_active, 0, self.idle.value + 1)
        window = self.worst_error.shape
        errors = errors.reshape(-1, *window) if len(window) == 1 else errors
        if all(length >= span for length, span in zip(errors.shape[1:], window)):
            sample, *centre = jnp.unravel_index(jnp.argmax((errors**2).sum(-1)), errors.shape[:-1])
            corner = [jnp.maximum(position - span // 2, 0) for position, span in zip(centre, window)]
            self.worst_error.value = jax.lax.dynamic_slice(errors[sample], [*corner, 0], window)

    def _revive(self, idle: State, error: jax.Array) -> None:
        length = jnp.linalg.norm(error.ravel())
        chosen = jnp.arange(idle.size) == jnp.argmax(idle.value)
        chosen &= (idle.value >= self.revive_after) & (length > 0)
        direction = error / jnp.where(length > 0, length, 1)
        # An untied encoder starts quietly, so that the new unit does not upset the others.
        for weight, scale in ((self.encoder.weight, 0.2), (self.decoder.transposed().weight, 1.0)):
            weight.value = jnp.where(jnp.broadcast_to(chosen, weight.shape), scale * direction[..., None], weight.value)
        if self.encoder.bias is not None:
            self.encoder.bias.value = jnp.where(chosen, 0, self.encoder.bias.value)
        idle.value = jnp.where(chosen, 0, idle.value)


def _difference(reconstruction: jax.Array, target: Any) -> jax.Array:
    if reconstruction.shape != np.shape(target):
        raise ValueError(f"The reconstruction has shape {reconstruction.shape}, but the target {np.shape(target)}.")
    return widened(reconstruction) - on_device_of(target, reconstruction)


def _are_mirror_layers(encoder: Any, decoder: Any) -> bool:
    is_dense = isinstance(encoder, Dense) and isinstance(decoder, Dense)
    is_convolution = isinstance(encoder, Conv) and isinstance(decoder, ConvTranspose) and encoder.groups == 1
    if not (is_dense or is_convolution) or encoder.weight.pattern or decoder.weight.pattern:
        return False
    return encoder.weight.shape == decoder.transposed().weight.shape
