"""Sparse coding models: a decoder, and codes found by a solver. Training one is dictionary learning."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sennit.core.arrays import is_traced, widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Param, State, as_array
from sennit.core.stateful import testmode
from sennit.core.surgery import replace
from sennit.core.types import ArrayInput, PyTree
from sennit.cpu.threads import require_jax
from sennit.devices.placement import on_device_of
from sennit.layers.connection_tables import Table
from sennit.layers.conv import ConvTranspose
from sennit.layers.dense import Dense
from sennit.layers.windows import Sizes, per_axis
from sennit.unsup.coding.atoms import as_dictionary, atom_count, atom_layer, normalise_atoms, on_sphere, unit_atoms
from sennit.unsup.solvers.arguments import (
    AnyArray,
    checked_mask,
    owned_array,
    penalty_weight,
    real_array,
    require_finite,
)
from sennit.unsup.solvers.backtracking import run_fista
from sennit.unsup.solvers.convergence import for_training, warn_unless
from sennit.unsup.solvers.dispatch import solve, take_steps
from sennit.unsup.solvers.omp import omp, require_stopping_rule
from sennit.unsup.solvers.operators import ConvOperator, DenseOperator
from sennit.unsup.solvers.penalties import (
    Penalty,
    StoredPenalty,
    chosen_penalty,
    for_solver,
    is_nonnegative,
    require_atoms,
)
from sennit.unsup.solvers.problem import Problem, finite_samples, per_sample, where_samples

_MAX_ITER = 10_000

Layer: TypeAlias = Callable[[Array], Array]
"""An encoder or a decoder: usually a `Module`."""


class SparseCoder(Module):
    """A decoder d with the energy ½‖M ⊙ (x − d(z))‖² + λ g(z), whose minimiser is the code of `x`.

    Under `train`, the decoder's atoms stay at unit norm, and the gradient has no part that would only lengthen one.

    Args:
        decoder: A map from codes to samples. A linear `Dense` or a plain `ConvTranspose` is solved by `lasso` or
            `conv_lasso`, and any other by `fista`. If its layers do not show the shape of the codes, it needs `init=`
            or an encoder (`PSD`).
        lam: λ.
        penalty: A `Penalty` g, by default the L1 norm. A model with one of your own is loaded with `like=`.
        tol: The solver's tolerance while training. A rough code gives nearly the same gradient.
        steps: While training, take this many FISTA steps in place of solving to `tol`.
        nonnegative: Allow no negative codes. It is short for `penalty=L1(nonnegative=True)`.
        mask: Weights M of the shape of a sample.
        border: For a convolutional decoder, weigh each pixel by the share of filter positions that cover it.

    Example:
        >>> decoder = sn.Dense.from_weights(sn.Param(jnp.eye(2)), bias=False)
        >>> sn.unsup.SparseCoder(decoder, lam=1.0).infer(jnp.array([[3.0, 0.5]])).tolist()
        [[2.0, 0.0]]
    """

    decoder: Any  # Any layer, whose attributes are read once its type is known.

    def __init__(
        self,
        decoder: Layer,
        *,
        lam: float = 0.1,
        penalty: Penalty | None = None,
        tol: float = 0.05,
        steps: int | None = None,
        nonnegative: bool = False,
        mask: ArrayInput | State | None = None,
        border: bool = False,
    ) -> None:
        name = type(self).__name__
        if not (0 < lam < math.inf and tol > 0):
            raise ValueError(f"{name}: lam and tol must be positive, got {lam} and {tol}.")
        if steps is not None:
            require_sizes(name, steps=steps)
        if border and not _is_plain_convolution(decoder):
            raise ValueError(f"{name}: border weights need a linear ConvTranspose with default options.")
        if steps and not _is_linear(decoder):
            raise ValueError(f"{name}: steps= needs a linear Dense or ConvTranspose decoder. Use tol=.")
        if mask is not None and not isinstance(mask, State):
            mask = State(jnp.asarray(owned_array(mask, "the mask"), float))
        if mask is not None and isinstance(decoder, Dense) and mask.shape != decoder.weight.shape[1:]:
            raise ValueError(f"{name}: the mask must have shape {decoder.weight.shape[1:]}, not {mask.shape}.")
        penalty = chosen_penalty(penalty, nonnegative)
        if (layer := atom_layer(decoder)) is not None:
            require_atoms(penalty, atom_count(layer))
        self.decoder = decoder
        self.mask = mask
        self.lam = float(lam)
        self.tol = float(tol)
        self.steps = steps
        self.stored_penalty = StoredPenalty(penalty)
        self.border = bool(border)
        self.training = False

    @property
    def atoms(self) -> Array:
        """The dictionary `(atoms, features)`, or the filters `(*size, channels, atoms)`."""
        return as_dictionary(self.decoder)

    @property
    def penalty(self) -> Penalty:
        """g, as `lasso` takes it."""
        return self.stored_penalty.unpacked()

    @property
    def nonnegative(self) -> bool:
        """Whether the penalty is a built-in one that allows no negative codes."""
        return is_nonnegative(self.penalty)

    def infer(self, x: ArrayInput, *, tol: float = 1e-3, init: ArrayInput | None = None) -> Array:
        """Find the codes that minimise the energy.

        Args:
            x: A batch of samples.
            tol: The relative error of the energy at which to stop.
            init: Codes to start from.

        Returns:
            The codes, `(batch, atoms)` or `(batch, *positions, atoms)`.
        """
        return self._solve(self._samples(x), init, tol)

    def encode(self, x: ArrayInput) -> Array:
        """The same as `infer`: this model has no encoder.

        Args:
            x: A batch of samples.

        Returns:
            Their codes.
        """
        return self.infer(x)

    def __call__(self, x: ArrayInput) -> Array:
        """The reconstruction of a batch `x` from `encode(x)`."""
        return self.decoder(self.encode(x))

    def energy(self, x: ArrayInput, codes: ArrayInput) -> Array:
        """½‖M ⊙ (x − d(codes))‖² + λ g(codes).

        Args:
            x: A batch of samples.
            codes: A code for each.

        Returns:
            The energy of each sample, `(batch,)`.
        """
        samples = self._samples(x)
        codes = on_device_of(codes, samples)
        # An infinite λ times a code of zero would be NaN.
        lam = min(self.lam, float(jnp.finfo(samples.dtype).max))
        return per_sample(self._misfit(samples, codes) ** 2) / 2 + lam * jax.vmap(self.penalty.value)(codes)

    def loss(self, x: ArrayInput) -> Array:
        """The mean energy at the inferred codes, which count as constants.

        Args:
            x: A batch of samples.

        Returns:
            A scalar to train on.
        """
        return on_sphere(self).energy(x, self._training_codes(x)).mean()

    def residuals(self, x: ArrayInput) -> PyTree:
        """The terms that `loss` squares, for `diag_hessian`.

        Args:
            x: A batch of samples.

        Returns:
            M ⊙ (d(z) − x) at the inferred codes.
        """
        return self._misfit(self._samples(x), self._training_codes(x))

    def after_step(self) -> None:
        """Bring the atoms back to unit norm."""
        normalise_atoms(self.decoder)

    def _samples(self, x: ArrayInput) -> Array:
        """`x`, checked, on the decoder's device, and in at least float32."""
        require_jax(type(self).__name__)
        x, layer = real_array(x, "x"), atom_layer(self.decoder)
        x = as_array(x) if layer is None else on_device_of(x, layer.weight)
        if _is_linear(self.decoder):
            *size, _, width = self.decoder.weight.shape
            is_too_small = any(length < taps for length, taps in zip(x.shape[1:], size))
            if x.ndim != len(size) + 2 or x.shape[-1] != width or is_too_small:
                expected = ", ".join(["batch", *(f"≥{taps}" for taps in size), str(width)])
                raise ValueError(f"{type(self).__name__} needs the shape ({expected}), got {x.shape}.")
        return widened(x)

    def _weights(self, x: Array) -> AnyArray | None:
        """M for a batch, or None if it is all ones."""
        weights = None if self.mask is None else checked_mask(self.mask.value, x.shape, x.ndim - 1)
        if not self.border:
            return weights
        border = jnp.broadcast_to(border_weights(x.shape[1:-1], self.decoder.weight.shape[:-2]), x.shape)
        return border if weights is None else weights * border

    def _masked(self, mask: Array) -> Self:
        """A copy for one batch, which also ignores the entries where `mask`, of the batch's shape, is zero."""
        if self.mask is not None:
            mask = mask * self.mask.value[None]
        return replace(self, "mask", State(mask.astype(float)))

    def _without_hidden(self, x: Array) -> Array:
        """`x` with zeros where M is zero, since it may hold NaN there."""
        weights = self._weights(x)
        return x if weights is None else jnp.where(weights != 0, x, 0)

    def _misfit(self, x: Array, codes: Array) -> Array:
        reconstruction, weights = self.decoder(codes), self._weights(x)
        if reconstruction.shape != x.shape:
            raise ValueError(f"The decoder gives shape {reconstruction.shape} for samples of shape {x.shape}.")
        misfit = reconstruction - self._without_hidden(x)
        return misfit if weights is None else weights * misfit

    def _without_bias(self, x: Array) -> Array:
        """What the atoms of a linear decoder must add up to."""
        x, bias = self._without_hidden(x), self.decoder.bias
        return x if bias is None else x - jnp.broadcast_to(bias.value, x.shape)

    def _training_codes(
        self, x: ArrayInput, start: Array | None = None, beta: float | None = None, anchor: Array | None = None
    ) -> Array:
        model, x, start, anchor = jax.lax.stop_gradient((self, self._samples(x), start, anchor))
        with for_training():
            return testmode(model)._solve(x, start, self.tol, self.steps, beta, anchor)

    def _solve(
        self,
        x: Array,
        init: ArrayInput | None,
        tol: float,
        steps: int | None = None,
        beta: float | None = None,
        anchor: Array | None = None,
    ) -> Array:
        """The codes that minimise the energy, plus ½β‖z − anchor‖² if there is an anchor."""
        start = None if init is None else jnp.asarray(real_array(init, "init"))
        beta = None if anchor is None else beta
        if not _is_linear(self.decoder):
            return self._solve_by_backtracking(x, start, tol, beta, anchor)
        atoms = self.atoms.astype(x.dtype)
        operator = DenseOperator(atoms) if atoms.ndim == 2 else ConvOperator(atoms)
        lam, penalty = for_solver(self.lam, self.penalty)
        problem = Problem(self._without_bias(x), operator, lam, penalty, self._weights(x), beta, anchor)
        if start is not None and start.shape != problem.code_shape:
            raise ValueError(f"The decoder needs codes of shape {problem.code_shape}, but was given {start.shape}.")
        if steps is not None:
            return take_steps(problem, start, steps)
        return solve(problem, start, tol, _MAX_ITER)[0]

    def _solve_by_backtracking(
        self, x: Array, init: Array | None, tol: float, beta: float | None, anchor: Array | None
    ) -> Array:
        if not tol > 0:
            raise ValueError(f"{type(self).__name__}: tol must be positive, got {tol}.")
        x = self._without_hidden(x)
        start = jnp.zeros(self._code_shape(x), x.dtype) if init is None else init.astype(x.dtype)
        if not is_traced(x):
            require_finite(x, "x")
        # The whole batch is one problem, which a single NaN would spoil.
        is_sound = finite_samples(x, start, anchor)
        x, start, anchor = jax.tree.map(lambda array: where_samples(is_sound, array, 0), (x, start, anchor))
        lam, penalty = penalty_weight(self.lam, x.dtype), self.penalty

        def smooth_part(codes: Array) -> Array:
            squares = jnp.sum(self._misfit(x, codes) ** 2)
            if beta is not None and anchor is not None:
                squares += beta * jnp.sum((codes - anchor) ** 2)
            return squares / 2

        def prox(points: Array, step: Array) -> Array:
            return jax.vmap(lambda point: penalty.prox(point, step * lam))(points).astype(points.dtype)

        result = run_fista(smooth_part, prox, start, tol, _MAX_ITER)
        message = f"{type(self).__name__} did not find its codes to tol={tol:g}, or met NaN under jit."
        return warn_unless(result.converged & is_sound.all(), message, where_samples(is_sound, result.x, jnp.nan))

    def _code_shape(self, x: Array) -> tuple[int, ...]:
        layer = atom_layer(self.decoder)
        if isinstance(layer, Dense):
            return x.shape[0], layer.weight.shape[0]
        if isinstance(self.decoder, ConvTranspose):
            return jax.eval_shape(lambda: self.decoder.transposed(bias=False)(x)).shape
        raise ValueError("The shape of this decoder's codes is not known. Pass init=, or use a PSD model.")


class Dictionary(SparseCoder):
    """A `SparseCoder` with a dense dictionary of unit atoms, at first random.

    Args:
        n_in: The number of features.
        n_code: The number of atoms.
        key: A random key for the atoms. By default it comes from `sn.seed`.
        **options: As for `SparseCoder`, such as `lam`.

    Example:
        >>> model = sn.unsup.Dictionary(8, 16, lam=0.5)
        >>> model.atoms.shape, model.infer(jnp.ones((3, 8))).shape
        ((16, 8), (3, 16))
    """

    def __init__(self, n_in: int, n_code: int, *, key: Array | None = None, **options: Any) -> None:
        super().__init__(dense_decoder(n_in, n_code, key), **options)


class ConvDictionary(SparseCoder):
    """A `SparseCoder` with unit filters, for signals, images or volumes of any size.

    Args:
        size: The filters' size: `(t,)` for signals, `(h, w)` for images or `(d, h, w)` for volumes. One number means
            square filters for images.
        n_in: The number of channels.
        n_code: The number of filters.
        table: The `(channel, code map)` pairs that are connected. By default all are.
        bias: Learn a bias for each channel.
        border: Weigh each pixel by the share of filter positions that cover it.
        key: A random key for the filters. By default it comes from `sn.seed`.
        **options: As for `SparseCoder`, such as `lam`.

    Example:
        >>> sn.unsup.ConvDictionary((5,), 2, 3).infer(jnp.ones((4, 20, 2))).shape
        (4, 16, 3)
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
        key: Array | None = None,
        **options: Any,
    ) -> None:
        super().__init__(conv_decoder(size, n_in, n_code, table, bias, key), border=border, **options)


class OMPCoder(SparseCoder):
    """A dictionary whose codes come from `omp`. Its energy is ½‖M ⊙ (x − d(z))‖², with no penalty.

    Args:
        decoder: A linear `Dense` layer, whose weight holds the atoms.
        k: The most atoms for a sample.
        error: The squared residual at which a sample takes no more atoms.
        mask: Weights M of the shape of a sample.

    Example:
        >>> decoder = sn.Dense.from_weights(sn.Param(jnp.eye(3)), bias=False)
        >>> sn.unsup.OMPCoder(decoder, k=1).encode(jnp.array([[0.0, -4.0, 3.0]])).round(3).tolist()
        [[0.0, -4.0, 0.0]]
    """

    def __init__(
        self,
        decoder: Dense,
        *,
        k: int | None = None,
        error: float | None = None,
        mask: ArrayInput | State | None = None,
    ) -> None:
        require_stopping_rule("OMPCoder", k, error)
        if not (isinstance(decoder, Dense) and _is_linear(decoder)):
            raise ValueError("OMPCoder needs a Dense decoder with no activation.")
        super().__init__(decoder, mask=mask)
        self.lam = 0.0
        self.k = None if k is None else int(k)
        self.error = None if error is None else float(error)

    def _solve(self, x: Array, init: ArrayInput | None, *_: object, **__: object) -> Array:
        if init is not None:
            raise ValueError("OMPCoder builds each code from nothing, so it cannot use init=.")
        atoms = self.atoms.astype(x.dtype)
        return omp(self._without_bias(x), atoms, k=self.k, error=self.error, mask=self._weights(x))


def dense_decoder(n_in: int, n_code: int, key: Array | None) -> Dense:
    """A linear layer of `n_code` random unit atoms with `n_in` features."""
    require_sizes("The decoder", n_in=n_in, n_code=n_code)
    random = Dense(n_code, n_in, init=jax.nn.initializers.normal(), key=key)
    return Dense.from_weights(Param(unit_atoms(random)), bias=False)


def conv_decoder(
    size: Sizes, n_in: int, n_code: int, table: Table | None, bias: bool, key: Array | None
) -> ConvTranspose:
    """A linear layer of `n_code` random unit filters over `n_in` channels."""
    require_sizes("The decoder", n_in=n_in, n_code=n_code)
    reversed_table = None if table is None else [(code, channel) for channel, code in table]
    size = per_axis("The decoder", "size", size, len(size) if isinstance(size, Sequence) else 2)
    random = ConvTranspose(size, n_code, n_in, table=reversed_table, init=_centred_noise, key=key)
    values, pattern = unit_atoms(random), random.weight.pattern
    return ConvTranspose.from_weights(Param(pattern.matrix(values) if pattern else values), bias)


def border_weights(image: Sequence[int], kernel: Sequence[int]) -> np.ndarray:
    """How many filter positions cover each pixel, as a share of the most, with shape `(*image, 1)`."""
    counts = [np.convolve(np.ones(length - taps + 1), np.ones(taps)) for length, taps in zip(image, kernel)]
    covering = functools.reduce(np.multiply.outer, counts)
    return (covering / covering.max()).astype(np.float32)[..., None]


def _centred_noise(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A filter stays near where it first grows, and at the kernel's edge it would be cut off."""
    bells = [np.exp(-2 * np.linspace(-1, 1, length) ** 2) for length in shape[:-2]]
    window = functools.reduce(np.multiply.outer, bells).astype(dtype)
    return jax.random.normal(key, shape, dtype) * window[..., None, None]


def _is_plain_convolution(decoder: Layer) -> bool:
    if not isinstance(decoder, ConvTranspose) or decoder.activation is not None:
        return False
    return {*decoder.stride, *decoder.dilation, decoder.groups} == {1} and decoder.padding == "valid"


def _is_linear(decoder: Layer) -> bool:
    return _is_plain_convolution(decoder) or (isinstance(decoder, Dense) and decoder.activation is None)
