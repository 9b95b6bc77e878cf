"""A top-k autoencoder's Adam step with unit atoms, against sparsify and SAELens."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sennit as sn
from benchmarks import peers
from benchmarks.families import between, generator, optional, summarise
from benchmarks.timing import race

torch = optional("torch")
if torch and not torch.cuda.is_available():
    os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")
sparsify, sae_lens = optional("sparsify"), optional("sae_lens")

PRODUCT = "the encoder's product alone"


def sparsify_step(model: Any, x: Any) -> peers.Stepper:
    """What sparsify's trainer does with a batch, here with fused Adam."""
    n_code, width = model.atoms.shape
    twin = sparsify.SparseCoder(width, sparsify.SparseCoderConfig(num_latents=n_code, k=model.sparsifier.k), x.device)
    twin.encoder.weight.data, twin.W_dec.data = peers.tensor(model.encoder.weight.T), peers.tensor(model.atoms)
    optimizer = torch.optim.Adam(twin.parameters(), peers.RATE, fused=True)
    twice_the_rows = torch.tensor(2.0 * len(x))  # In place of the variance, so that the losses can be compared.

    def step() -> peers.Finished:
        twin.set_decoder_norm_to_unit_norm()
        loss = twin(x, total_variance=twice_the_rows).fvu
        loss.backward()
        twin.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        return peers.Finished(loss.detach())

    return step


def sae_lens_step(model: Any, x: Any) -> peers.Stepper:
    """SAELens's forward pass and Adam. It keeps no unit atoms, and is spared its trainer's clipping and statistics."""
    n_code, width = model.atoms.shape
    config = sae_lens.TopKTrainingSAEConfig(width, n_code, k=model.sparsifier.k, device=str(x.device))
    twin = sae_lens.TopKTrainingSAE(config)
    twin.W_enc.data, twin.W_dec.data = peers.tensor(model.encoder.weight).contiguous(), peers.tensor(model.atoms)
    return peers.torch_step(lambda: (twin.decode(twin.encode(x)) - x).square().sum(1).mean() / 2, twin.parameters())


def top_k(width: int, n_code: int, k: int, batch: int) -> dict[str, float]:
    model = sn.unsup.sparse_autoencoder(width, n_code, sn.unsup.TopK(k))
    x = jax.random.normal(jax.random.key(0), (batch, width))
    steppers = {"Sennit Trainer.step": peers.sennit_step(lambda m, x: m.loss(x), model, x)}
    if sparsify:
        steppers["sparsify"] = sparsify_step(model, peers.tensor(x))
    if sae_lens:
        steppers["SAELens"] = sae_lens_step(model, peers.tensor(x))

    def check(first: dict[str, Any]) -> None:
        np.testing.assert_allclose(
            [float(first[name]) for name in steppers], float(first[next(iter(first))]), rtol=5e-3
        )
        alike = {name: step for name, step in steppers.items() if name != "SAELens"}
        peers.same_training(alike)({name: first[name] for name in alike})

    product, weight = jax.jit(jnp.matmul), jnp.array(model.encoder.weight)
    contenders = steppers | {PRODUCT: lambda: product(x, weight)}
    return race(f"S10. {width} → {n_code:,} units, k = {k}, batch {batch:,}", contenders, check, rounds=5)


def family(cases: int = 6) -> None:
    rng, races = generator(), []
    for _ in range(cases):
        width = between(rng, 256, 1024, 64)
        races.append(top_k(width, width * between(rng, 8, 32), between(rng, 16, 64), between(rng, 512, 4096, 128)))
    summarise("S10. Time over Sennit's", races)


PARTS = {"top-k": family}
