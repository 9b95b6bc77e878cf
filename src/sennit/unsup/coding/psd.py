"""Predictive sparse decomposition: sparse coding, with an encoder that learns to predict the codes in one pass."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from sennit.core.param import Param
from sennit.core.types import ArrayInput, PyTree
from sennit.devices.placement import on_device_of
from sennit.layers.activations import tanh_shrink
from sennit.layers.chain import Chain
from sennit.layers.connection_tables import Table
from sennit.layers.conv import ConvTranspose
from sennit.layers.dense import Dense
from sennit.layers.scale import Scale
from sennit.layers.windows import Sizes
from sennit.unsup.coding.atoms import atom_layer, on_sphere
from sennit.unsup.coding.coding import Layer, SparseCoder, conv_decoder, dense_decoder
from sennit.unsup.coding.lista import LISTA
from sennit.unsup.solvers.penalties import chosen_penalty, nearest_allowed
from sennit.unsup.solvers.problem import per_sample

_NONLINEARITIES = {"linear": None, "tanh": jnp.tanh, "tanh_shrink": tanh_shrink}


class PSD(SparseCoder):
    """Any encoder e and decoder d, with the energy ½‖M ⊙ (x − d(z))‖² + λ g(z) + ½β‖z − e(x)‖².

    Args:
        encoder: A map from samples to codes. Inference starts from its prediction.
        decoder: A map from codes to samples.
        beta: β.
        joint: With False, inference leaves out the last term, as Torch7's `unsup` did.
        **options: As for `SparseCoder`, such as `lam` and `penalty`.
    """

    def __init__(
        self, encoder: Layer, decoder: Layer, *, beta: float = 1.0, joint: bool = True, **options: Any
    ) -> None:
        if not 0 <= beta < math.inf:
            raise ValueError(f"{type(self).__name__}: beta must be zero or positive, got {beta}.")
        self.encoder = encoder
        super().__init__(decoder, **options)
        self.beta = float(beta)
        self.joint = bool(joint)

    def encode(self, x: ArrayInput) -> Array:
        """Predict the codes in one pass.

        Args:
            x: A batch of samples.

        Returns:
            e(x), moved to the nearest code that the penalty allows: rectified, if the model is `nonnegative`.
        """
        return nearest_allowed(self.penalty, self._prediction(x))

    def infer(
        self, x: ArrayInput, *, tol: float = 1e-3, init: ArrayInput | None = None, joint: bool | None = None
    ) -> Array:
        """Find the codes that minimise the energy.

        Args:
            x: A batch of samples.
            tol: The relative error of the energy at which to stop.
            init: Codes to start from, in place of the prediction.
            joint: False gives the plain lasso's codes. By default it is as the model was built.

        Returns:
            The codes, `(batch, atoms)` or `(batch, *positions, atoms)`.
        """
        if joint is None:
            joint = self.joint
        predicted = self.encode(x)
        start = predicted if init is None else init
        return self._solve(self._samples(x), start, tol, beta=self.beta, anchor=predicted if joint else None)

    def loss(self, x: ArrayInput) -> Array:
        """The mean energy at the inferred codes, which count as constants. Active codes meet e(x) unrectified.

        Args:
            x: A batch of samples.

        Returns:
            A scalar to train on.
        """
        model = on_sphere(self)
        predicted, codes = model._predicted_and_inferred(x)
        return jnp.mean(model.energy(x, codes) + self.beta / 2 * per_sample((predicted - codes) ** 2))

    def residuals(self, x: ArrayInput) -> PyTree:
        """The terms that `loss` squares, for `diag_hessian`.

        Args:
            x: A batch of samples.

        Returns:
            The pair of M ⊙ (d(z) − x) and √β (e(x) − z), at the inferred codes.
        """
        predicted, codes = self._predicted_and_inferred(x)
        return self._misfit(self._samples(x), codes), math.sqrt(self.beta) * (predicted - codes)

    def _prediction(self, x: ArrayInput) -> Array:
        """The encoder sees the samples unmasked, except for missing values."""
        samples = self._samples(x)
        if self.mask is not None:
            samples = jnp.where(jnp.isfinite(samples), samples, self._without_hidden(samples))
        codes, layer = self.encoder(samples), atom_layer(self.decoder)
        return codes if layer is None else on_device_of(codes, layer.weight)

    def _predicted_and_inferred(self, x: ArrayInput) -> tuple[Array, Array]:
        raw = self._prediction(x)
        predicted = nearest_allowed(self.penalty, raw)
        codes = self._training_codes(x, predicted, self.beta, anchor=predicted if self.joint else None)
        # Behind a constraint, such as the rectifier, a unit that breaks it for every sample would never learn again.
        return jnp.where(codes == predicted, predicted, raw), codes


class LinearPSD(PSD):
    """`PSD` with a dense dictionary of unit atoms, at first random.

    Args:
        n_in: The number of features.
        n_code: The number of atoms.
        lam: λ.
        beta: β.
        encoder: `"linear"` is an affine map a(x). `"tanh"` is g ⊙ tanh a(x), and `"tanh_shrink"` is
            g ⊙ (a(x) − tanh a(x)), with a learned gain g. `"lista"` is a `LISTA`.
        key: A random key for the atoms. By default it comes from `sn.seed`.
        **options: As for `PSD` and `SparseCoder`, such as `penalty`.

    Example:
        >>> model = sn.unsup.LinearPSD(8, 16, lam=0.5, encoder="tanh_shrink")
        >>> model = sn.train(lambda m, x: m.loss(x), model, [jnp.eye(8)] * 3, optax.adam(0.01)).model
        >>> bool(jnp.allclose(jnp.linalg.norm(model.atoms, axis=1), 1))
        True
    """

    def __init__(
        self,
        n_in: int,
        n_code: int,
        *,
        lam: float = 1.0,
        beta: float = 1.0,
        encoder: str = "linear",
        key: Array | None = None,
        **options: Any,
    ) -> None:
        decoder = dense_decoder(n_in, n_code, key)
        penalty = chosen_penalty(options.get("penalty"), options.get("nonnegative", False))
        predictor = LISTA(decoder.weight, lam, penalty=penalty) if encoder == "lista" else _encoder(encoder, decoder)
        super().__init__(predictor, decoder, lam=lam, beta=beta, **options)


class ConvPSD(PSD):
    """`PSD` with unit filters, for signals, images or volumes of any size.

    Args:
        size: The filters' size: `(t,)` for signals, `(h, w)` for images or `(d, h, w)` for volumes. One number means
            square filters for images.
        n_in: The number of channels.
        n_code: The number of filters.
        lam: λ.
        beta: β.
        encoder: `"linear"`, `"tanh"` or `"tanh_shrink"`, as for `LinearPSD`.
        table: The `(channel, code map)` pairs that are connected, in the encoder and the decoder alike.
        bias: Give the decoder a bias for each channel.
        border: Weigh each pixel by the share of filter positions that cover it.
        key: A random key for the filters. By default it comes from `sn.seed`.
        **options: As for `PSD` and `SparseCoder`, such as `penalty`.
    """

    def __init__(
        self,
        size: Sizes,
        n_in: int,
        n_code: int,
        *,
        lam: float = 1.0,
        beta: float = 1.0,
        encoder: str = "linear",
        table: Table | None = None,
        bias: bool = True,
        border: bool = True,
        key: Array | None = None,
        **options: Any,
    ) -> None:
        decoder = conv_decoder(size, n_in, n_code, table, bias, key)
        super().__init__(_encoder(encoder, decoder), decoder, lam=lam, beta=beta, border=border, **options)


def _encoder(kind: str, decoder: Dense | ConvTranspose) -> Layer:
    """An encoder that starts from a small, untied copy of the decoder's transpose."""
    if kind not in _NONLINEARITIES:
        raise ValueError(f"encoder must be one of {', '.join(_NONLINEARITIES)} or, if dense, lista; not {kind!r}.")
    tied = decoder.transposed()
    affine = type(tied).from_weights(Param(tied.weight.value * 0.25), True, _NONLINEARITIES[kind])
    if kind == "linear":
        return affine
    return Chain(affine, Scale(decoder.weight.shape[-2], bias=False))
