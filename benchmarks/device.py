"""A short race on the default device, against the same work in plain JAX. Only `sparsify` needs more."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sennit as sn
from benchmarks import peers
from benchmarks.timing import race


def tied_step(width: int, batch: int) -> None:
    encoder = sn.Dense(width, 2 * width, jax.nn.relu, bias=False)
    model = sn.Chain(encoder, sn.Dense.from_weights(encoder.weight.T, bias=False))
    x = jax.random.normal(jax.random.key(0), (batch, width))

    def by_hand(weight: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.mean((jax.nn.relu(x @ weight) @ weight.T - x) ** 2)

    steppers = {
        "Sennit Trainer.step": peers.sennit_step(lambda m, x: jnp.mean((m(x) - x) ** 2), model, x),
        "hand-written JAX, donated": peers.jax_step(by_hand, encoder.weight.value, x),
    }
    race(f"Tied autoencoder {width} → {2 * width}, batch {batch}", steppers, peers.same_training(steppers))


def top_k_step(width: int, batch: int, k: int = 32) -> None:
    model = sn.unsup.sparse_autoencoder(width, 16 * width, sn.unsup.TopK(k))
    x = jax.random.normal(jax.random.key(0), (batch, width))

    def by_hand(weights: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
        filters, bias, atoms, centre = weights
        scores = (x - centre[None]) @ filters + bias[None]
        least = jax.lax.top_k(jax.lax.stop_gradient(scores), k)[0][:, -1:]
        codes = jnp.where(scores >= least, jax.nn.relu(scores), 0)
        output = codes @ (atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)) + centre[None]
        return jnp.square(output - x).sum(1).mean() / 2

    weights = tuple(part.value for layer in (model.encoder, model.decoder) for part in (layer.weight, layer.bias))
    steppers = {
        "Sennit Trainer.step": peers.sennit_step(lambda m, x: m.loss(x), model, x),
        "hand-written JAX, dense": peers.jax_step(by_hand, weights, x),
    }
    title = f"Top-k autoencoder {width} → {16 * width:,}, k = {k}, batch {batch}"
    race(title, steppers, peers.same_training(steppers))


def lasso(width: int, batch: int, lam: float = 0.5) -> None:
    rng = np.random.default_rng(0)
    x, atoms = rng.normal(size=(batch, width)), rng.normal(size=(2 * width, width)) / width**0.5

    def check(results: dict[str, Any]) -> None:
        codes = [np.asarray(found, float) for found in results.values()]
        objectives = [np.square(x - z @ atoms).sum() / 2 + lam * np.abs(z).sum() for z in codes]
        np.testing.assert_allclose(objectives, min(objectives), rtol=1e-3)

    solve = functools.partial(sn.unsup.lasso, jnp.asarray(x, jnp.float32), jnp.asarray(atoms, jnp.float32), lam)
    contenders = {f"method={name!r}": functools.partial(solve, method=name) for name in ("auto", "admm", "fista")}
    race(f"Lasso, {batch} rows of {width}, {2 * width} atoms", contenders, check, rounds=5)


def against_sparsify(width: int, batch: int) -> None:
    from benchmarks import autoencoders

    if autoencoders.sparsify is None:
        print("For this race, pip install '.[peers]'.")
        return
    autoencoders.torch.set_float32_matmul_precision("high")  # TF32, as in sparsify's trainer and in JAX.
    decoder = autoencoders.sparsify.utils.decoder_impl.__name__
    if jax.default_backend() == "gpu" and decoder != "triton_decode":
        sys.exit("sparsify would run without its Triton decoder. Install triton, and a PyTorch that finds the GPU.")
    print(f"sparsify decodes with {decoder}.")
    autoencoders.top_k(width, 32 * width, 32, batch)


def everything(width: int, batch: int) -> None:
    tied_step(width, batch)
    top_k_step(width, batch)
    lasso(width // 4, batch)


PARTS = {
    "small": lambda: everything(32, 64),
    "large": lambda: everything(768, 4096),
    "sparsify-small": lambda: against_sparsify(32, 64),
    "sparsify": lambda: against_sparsify(768, 4096),
}
