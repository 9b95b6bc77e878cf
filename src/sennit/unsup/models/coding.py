"""Sparse coding models: a decoder, and codes found by a solver. Training one is dictionary learning."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Param, State, as_array
from sennit.core.stateful import testmode
from sennit.devices.placement import on_device_of
from sennit.layers.activations import soft_shrink
from sennit.layers.conv import ConvTranspose
from sennit.layers.dense import Dense
from sennit.layers.tables import Table
from sennit.layers.windows import Sizes, per_axis
from sennit.unsup.models.atoms import as_dictionary, atom_layer, normalise_atoms, on_sphere, unit_atoms
from sennit.unsup.solvers.backtracking import run_fista
from sennit.unsup.solvers.convergence import warn_unless
from sennit.unsup.solvers.lassos import checked_mask, solve, take_steps
from sennit.unsup.solvers.problem import Problem, per_sample

_MAX_ITER = 10_000


class SparseCoder(Module):
    """A decoder d with the energy ½‖M ⊙ (x − d(z))‖² + λ‖z‖₁, whose minimiser is the code of `x`.

    Under `train`, the decoder's atoms stay at unit norm, and the gradient has no part that would only lengthen one.
    A linear `Dense` or plain 2-D `ConvTranspose` is solved by `lasso` or `conv_lasso`. Any other decoder is solved
    by `fista`, and needs `init=` or an encoder (`PSD`).

    Args:
        tol: The solver's tolerance while training. A rough code gives nearly the same gradient.
        steps: While training, take this many FISTA steps in place of solving to `tol`.
        mask: Weights M of the shape of a sample.
        border: For a convolutional decoder, weigh each pixel by the share of filter positions that cover it.
    """

    def __init__(
        self,
        decoder: Any,
        *,
        lam: float = 0.1,
        tol: float = 0.05,
        steps: int | None = None,
        nonnegative: bool = False,
        mask: Any = None,
        border: bool = False,
    ) -> None:
        name = type(self).__name__
        if not (0 < lam < math.inf and tol > 0):
            raise ValueError(f"{name}: lam and tol must be positive, got {lam} and {tol}.")
        if steps is not None:
            require_sizes(name, steps=steps)
        if border and not _is_plain_convolution(decoder):
            raise ValueError(f"{name}: border weights need a linear 2-D ConvTranspose with default options.")
        if steps and not _is_linear(decoder):
            raise ValueError(f"{name}: steps= needs a linear Dense or ConvTranspose decoder. Use tol=.")
        self.decoder = decoder
        self.mask = mask if mask is None or isinstance(mask, State) else State(jnp.asarray(mask, float))
        if self.mask is not None and isinstance(decoder, Dense) and self.mask.shape != decoder.weight.shape[1:]:
            raise ValueError(f"{name}: the mask must have shape {decoder.weight.shape[1:]}, not {self.mask.shape}.")
        self.lam, self.tol, self.steps = float(lam), float(tol), steps
        self.nonnegative, self.border = bool(nonnegative), bool(border)
        self.training = False

    @property
    def atoms(self) -> jax.Array:
        """The dictionary `(atoms, features)`, or the filters `(kh, kw, c, atoms)`."""
        return as_dictionary(self.decoder)

    def infer(self, x: Any, *, tol: float = 1e-3, init: Any = None) -> jax.Array:
        """The codes that minimise the energy, to a relative error of `tol`."""
        return self._solve(self._samples(x), init, 0.0, None, tol, None)

    def encode(self, x: Any) -> jax.Array:
        """The same as `infer`: this model has no encoder."""
        return self.infer(x)

    def __call__(self, x: Any) -> jax.Array:
        """The reconstruction of `x` from `encode(x)`."""
        return self.decoder(self.encode(x))

    def energy(self, x: Any, codes: Any) -> jax.Array:
        """½‖M ⊙ (x − d(codes))‖² + λ‖codes‖₁ for each sample."""
        x = self._samples(x)
        codes = on_device_of(codes, x)
        return per_sample(self._misfit(x, codes) ** 2) / 2 + self.lam * per_sample(jnp.abs(codes))

    def loss(self, x: Any) -> jax.Array:
        """The mean energy at the inferred codes, which count as constants."""
        return on_sphere(self).energy(x, self._training_codes(x, None, 0.0, None)).mean()

    def residuals(self, x: Any) -> Any:
        """The terms that `loss` squares, for `diag_hessian`."""
        return self._misfit(self._samples(x), self._training_codes(x, None, 0.0, None))

    def after_step(self) -> None:
        normalise_atoms(self.decoder)

    def _samples(self, x: Any) -> jax.Array:
        layer = atom_layer(self.decoder)
        x = as_array(x) if layer is None else on_device_of(x, layer.weight)
        if _is_linear(self.decoder):
            *size, _, width = layer.weight.shape
            if x.ndim != len(size) + 2 or x.shape[-1] != width or any(n < k for n, k in zip(x.shape[1:], size)):
                expected = ", ".join(["batch", *(f"≥{k}" for k in size), str(width)])
                raise ValueError(f"{type(self).__name__} needs the shape ({expected}), got {x.shape}.")
        return widened(x)

    def _weights(self, x: jax.Array) -> Any:
        weights = None if self.mask is None else checked_mask(self.mask.value, x.shape, x.ndim - 1)
        if self.border:
            border = jnp.broadcast_to(border_weights(x.shape[1:3], self.decoder.weight.shape[:2]), x.shape)
            weights = border if weights is None else weights * border
        return weights

    def _misfit(self, x: jax.Array, codes: jax.Array) -> jax.Array:
        reconstruction, weights = self.decoder(codes), self._weights(x)
        if reconstruction.shape != x.shape:
            raise ValueError(f"The decoder gives shape {reconstruction.shape} for samples of shape {x.shape}.")
        return reconstruction - x if weights is None else weights * (reconstruction - jnp.where(weights != 0, x, 0))

    def _training_codes(self, x: Any, start: Any, beta: float, anchor: Any) -> jax.Array:
        model, x, start, anchor = jax.lax.stop_gradient((self, self._samples(x), start, anchor))
        return testmode(model)._solve(x, start, beta, anchor, self.tol, self.steps)

    def _solve(self, x: jax.Array, start: Any, beta: float, anchor: Any, tol: float, steps: int | None) -> jax.Array:
        start = None if start is None else jnp.asarray(start)
        if not _is_linear(self.decoder):
            return self._solve_generally(x, start, beta, anchor, tol)
        bias, weights = self.decoder.bias, self._weights(x)
        x = x if weights is None else jnp.where(weights != 0, x, 0)
        target = x if bias is None else x - jnp.broadcast_to(bias.value, x.shape)
        boundary = "valid" if x.ndim == 4 else None
        problem = Problem(
            target, self.atoms.astype(x.dtype), self.lam, weights, beta, anchor, boundary, self.nonnegative
        )
        if start is not None and start.shape != problem.code_shape:
            raise ValueError(f"The decoder needs codes of shape {problem.code_shape}, but was given {start.shape}.")
        return solve(problem, start, tol, _MAX_ITER)[0] if steps is None else take_steps(problem, start, steps)

    def _solve_generally(self, x: jax.Array, start: Any, beta: float, anchor: Any, tol: float) -> jax.Array:
        if start is None:
            layer = atom_layer(self.decoder)
            if not isinstance(layer, Dense):
                raise ValueError("The shape of this decoder's codes is not known. Pass init=, or use a PSD model.")
            start = jnp.zeros((len(x), layer.weight.shape[0]), x.dtype)

        def smooth(codes: jax.Array) -> jax.Array:
            pull = 0 if anchor is None else beta * jnp.sum((codes - anchor) ** 2)
            return (jnp.sum(self._misfit(x, codes) ** 2) + pull) / 2

        def prox(codes: jax.Array, step: jax.Array) -> jax.Array:
            return soft_shrink(codes.clip(0) if self.nonnegative else codes, step * self.lam)

        result = run_fista(smooth, prox, start.astype(x.dtype), tol, _MAX_ITER)
        warn_unless(result.converged, f"{type(self).__name__} did not find its codes to tol={tol:g}.")
        return result.x


class Dictionary(SparseCoder):
    """`n_code` unit atoms of `n_in` features, at first random. Other options are as for `SparseCoder`.

    >>> model = sn.unsup.Dictionary(8, 16, lam=0.5)
    >>> model.atoms.shape, model.infer(jnp.ones((3, 8))).shape
    ((16, 8), (3, 16))
    """

    def __init__(self, n_in: int, n_code: int, *, key: jax.Array | None = None, **options: Any) -> None:
        super().__init__(dense_decoder(n_in, n_code, key), **options)


class ConvDictionary(SparseCoder):
    """`n_code` unit filters over `n_in` channels, for images of any size, with a bias for each channel.

    `table` lists the `(channel, code map)` pairs that are connected. Other options are as for `SparseCoder`.
    """

    def __init__(
        self,
        size: Sizes,
        n_in: int,
        n_code: int,
        *,
        table: Table | None = None,
        bias: bool = True,
        border: bool = True,
        key: jax.Array | None = None,
        **options: Any,
    ) -> None:
        super().__init__(conv_decoder(size, n_in, n_code, table, bias, key), border=border, **options)


def dense_decoder(n_in: int, n_code: int, key: jax.Array | None) -> Dense:
    require_sizes("The decoder", n_in=n_in, n_code=n_code)
    random = Dense(n_code, n_in, init=jax.nn.initializers.normal(), key=key)
    return Dense.from_weights(Param(unit_atoms(random)), bias=False)


def conv_decoder(
    size: Sizes, n_in: int, n_code: int, table: Table | None, bias: bool, key: jax.Array | None
) -> ConvTranspose:
    require_sizes("The decoder", n_in=n_in, n_code=n_code)
    reversed_table = None if table is None else [(code, channel) for channel, code in table]
    size = per_axis("The decoder", "size", size, 2)
    random = ConvTranspose(size, n_code, n_in, table=reversed_table, init=_centred_noise, key=key)
    values, pattern = unit_atoms(random), random.weight.pattern
    return ConvTranspose.from_weights(Param(pattern.matrix(values) if pattern else values), bias)


def _centred_noise(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """A filter stays near where it first grows, and at the kernel's edge it would be cut off."""
    rows, columns = (np.exp(-2 * np.linspace(-1, 1, length) ** 2) for length in shape[:2])
    return jax.random.normal(key, shape, dtype) * np.outer(rows, columns).astype(dtype)[..., None, None]


def border_weights(image: tuple[int, ...], kernel: tuple[int, ...]) -> np.ndarray:
    """How many filter positions cover each pixel, as a share of the most, with shape `(h, w, 1)`."""
    rows, columns = (np.convolve(np.ones(n - k + 1), np.ones(k)) for n, k in zip(image, kernel))
    return (np.outer(rows, columns) / rows.max() / columns.max()).astype(np.float32)[..., None]


def _is_plain_convolution(decoder: Any) -> bool:
    if not isinstance(decoder, ConvTranspose) or decoder.activation is not None:
        return False
    return (decoder.stride, decoder.dilation, decoder.padding, decoder.groups) == ((1, 1), (1, 1), "valid", 1)


def _is_linear(decoder: Any) -> bool:
    return _is_plain_convolution(decoder) or (isinstance(decoder, Dense) and decoder.activation is None)
