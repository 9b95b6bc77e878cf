"""Predictive sparse decomposition: sparse coding, with an encoder that learns to predict the codes in one pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.param import Param
from sennit.devices.placement import on_device_of
from sennit.layers.activations import tanh_shrink
from sennit.layers.chain import Chain
from sennit.layers.scale import Scale
from sennit.layers.tables import Table
from sennit.layers.windows import Sizes
from sennit.unsup.models.atoms import atom_layer, on_sphere
from sennit.unsup.models.coding import SparseCoder, conv_decoder, dense_decoder
from sennit.unsup.models.lista import LISTA
from sennit.unsup.solvers.problem import per_sample

_NONLINEARITIES = {"linear": None, "tanh": jnp.tanh, "tanh_shrink": tanh_shrink}


class PSD(SparseCoder):
    """Any encoder e and decoder d, with the energy ½‖M ⊙ (x − d(z))‖² + λ‖z‖₁ + ½β‖z − e(x)‖².

    Inference starts from e(x). With `joint=False` it leaves out the last term, as Torch7's `unsup` did. Other
    options are as for `SparseCoder`.
    """

    def __init__(self, encoder: Any, decoder: Any, *, beta: float = 1.0, joint: bool = True, **options: Any) -> None:
        if not 0 <= beta < math.inf:
            raise ValueError(f"{type(self).__name__}: beta must be zero or positive, got {beta}.")
        self.encoder = encoder
        super().__init__(decoder, **options)
        self.beta, self.joint = float(beta), bool(joint)

    def encode(self, x: Any) -> jax.Array:
        """The encoder's prediction of the codes, in one pass. It is rectified if the model is `nonnegative`."""
        return self._rectified(self._prediction(x))

    def infer(self, x: Any, *, tol: float = 1e-3, init: Any = None, joint: bool | None = None) -> jax.Array:
        """The codes from the solver. `joint=False` gives the plain lasso codes, whatever the model was built with."""
        predicted = self._by_decoder(self.encode(x))
        anchor = predicted if (self.joint if joint is None else joint) else None
        return self._solve(self._samples(x), predicted if init is None else init, self.beta, anchor, tol, None)

    def loss(self, x: Any) -> jax.Array:
        """The mean energy at the inferred codes, which count as constants. Active codes meet e(x) unrectified."""
        model = on_sphere(self)
        predicted, codes = model._predicted_and_inferred(x)
        return jnp.mean(model.energy(x, codes) + self.beta / 2 * per_sample((predicted - codes) ** 2))

    def residuals(self, x: Any) -> Any:
        """The terms that `loss` squares, for `diag_hessian`."""
        predicted, codes = self._predicted_and_inferred(x)
        return self._misfit(self._samples(x), codes), math.sqrt(self.beta) * (predicted - codes)

    def _prediction(self, x: Any) -> jax.Array:
        x = self._samples(x)
        return self.encoder(x if self.mask is None else jnp.where(jnp.isnan(x) & (self._weights(x) == 0), 0, x))

    def _rectified(self, codes: jax.Array) -> jax.Array:
        return jax.nn.relu(codes) if self.nonnegative else codes

    def _by_decoder(self, codes: jax.Array) -> jax.Array:
        layer = atom_layer(self.decoder)
        return codes if layer is None else on_device_of(codes, layer.weight)

    def _predicted_and_inferred(self, x: Any) -> tuple[jax.Array, jax.Array]:
        raw = self._by_decoder(self._prediction(x))
        predicted = self._rectified(raw)
        codes = self._training_codes(x, predicted, self.beta, predicted if self.joint else None)
        # Behind the rectifier, a unit that is negative for every sample would never learn again.
        return jnp.where(codes > 0, raw, predicted) if self.nonnegative else predicted, codes


class LinearPSD(PSD):
    """PSD with a dense dictionary. `encoder` is `"linear"`, `"tanh"`, `"tanh_shrink"` or `"lista"`.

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
        key: jax.Array | None = None,
        **options: Any,
    ) -> None:
        decoder = dense_decoder(n_in, n_code, key)
        predictor = LISTA(decoder.weight, lam) if encoder == "lista" else _encoder(encoder, decoder)
        super().__init__(predictor, decoder, lam=lam, beta=beta, **options)


class ConvPSD(PSD):
    """PSD with `n_code` filters over `n_in` channels, for images of any size, with border weights.

    `encoder` is `"linear"`, `"tanh"` or `"tanh_shrink"`. `table` lists the `(channel, code map)` pairs that are
    connected, in the encoder and the decoder alike. `bias=False` drops the decoder's bias.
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
        key: jax.Array | None = None,
        **options: Any,
    ) -> None:
        decoder = conv_decoder(size, n_in, n_code, table, bias, key)
        super().__init__(_encoder(encoder, decoder), decoder, lam=lam, beta=beta, border=border, **options)


def _encoder(kind: str, decoder: Any) -> Any:
    """An encoder that starts from a small, untied copy of the decoder's transpose."""
    if kind not in _NONLINEARITIES:
        raise ValueError(f"encoder must be one of {', '.join(_NONLINEARITIES)} or, if dense, lista; not {kind!r}.")
    tied = decoder.transposed()
    affine = type(tied).from_weights(Param(tied.weight.value * 0.25), True, _NONLINEARITIES[kind])
    return affine if kind == "linear" else Chain(affine, Scale(decoder.weight.shape[-2], bias=False))
