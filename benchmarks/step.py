"""Adam steps on dense networks, and `train` on arrays in memory."""

import functools
import itertools
import time
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import sennit as sn
from benchmarks import peers
from benchmarks.families import optional
from benchmarks.timing import race, show

nnx = optional("flax.nnx")


def loss(model: Any, x: Any) -> jax.Array:
    return jnp.mean((model(x) - x) ** 2)


def network(sizes: list[int]) -> sn.Chain:
    activations = [jnp.tanh] * (len(sizes) - 2) + [None]
    return sn.Chain(*(sn.Dense(a, b, f) for (a, b), f in zip(itertools.pairwise(sizes), activations)))


def by_hand(weights: list[Any], x: jax.Array) -> jax.Array:
    for weight, bias in weights[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ weights[-1][0] + weights[-1][1]


def in_equinox(model: sn.Chain) -> Any:
    layers = []
    for layer in model:
        linear = eqx.nn.Linear(*layer.weight.shape, key=jax.random.key(0))
        layers += [eqx.tree_at(lambda m: (m.weight, m.bias), linear, (layer.weight.T.value, layer.bias.value))]
        layers += [eqx.nn.Lambda(jnp.tanh)]
    return eqx.nn.Sequential(layers[:-1])


def in_nnx(model: sn.Chain) -> Any:
    layers = []
    for layer in model:
        linear = nnx.Linear(*layer.weight.shape, rngs=nnx.Rngs(0))
        linear.kernel[...] = layer.weight.value
        layers += [linear, jnp.tanh]
    return nnx.Sequential(*layers[:-1])


def nnx_step(model: Any, *batch: Any) -> peers.Stepper:
    """Split once and keep the state flat, so that no step walks the object graph."""
    graph, state = nnx.split(model)
    leaves, treedef = jax.tree.flatten(state)
    return peers.jax_step(
        lambda leaves, *batch: loss(nnx.merge(graph, treedef.unflatten(leaves)), *batch), leaves, *batch
    )


def in_torch(model: sn.Chain) -> torch.nn.Module:
    layers = []
    for layer in model:
        linear = torch.nn.Linear(*layer.weight.shape)
        linear.weight.data, linear.bias.data = peers.tensor(layer.weight.T).contiguous(), peers.tensor(layer.bias)
        layers += [linear, torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1])


def adam_step(title: str, sizes: list[int], batch_size: int, calls: int) -> None:
    model, x = network(sizes), jax.random.normal(jax.random.key(0), (batch_size, sizes[0]))
    weights, twin = [(layer.weight.value, layer.bias.value) for layer in model], in_torch(model)
    steppers = {
        "Sennit Trainer.step": peers.sennit_step(loss, model, x),
        "hand-written JAX, donated": peers.jax_step(lambda w, x: loss(functools.partial(by_hand, w), x), weights, x),
        "Equinox filter_jit": peers.equinox_step(lambda m, x: loss(jax.vmap(m), x), in_equinox(model), x),
        "PyTorch, fused Adam": peers.torch_step(
            lambda x: torch.nn.functional.mse_loss(twin(x), x), twin.parameters(), peers.tensor(x)
        ),
    }
    if nnx:
        steppers["Flax NNX, split once"] = nnx_step(in_nnx(model), x)
    race(title, steppers, peers.same_training(steppers), calls=calls, rounds=15)


def whole_run(steps: int = 5000) -> None:
    """Each call of `train` compiles, so both are timed from the end of a first epoch to the end of a second."""
    model, data = network([10, 5, 10]), np.random.default_rng(0).normal(size=(2 * steps, 10)).astype(np.float32)
    clock: list[float] = []

    def tick(*_: Any) -> None:
        clock.append(time.perf_counter())

    def with_sennit() -> float:
        loader, each_epoch = sn.DataLoader(data, batch_size=2), sn.Callback(tick, every="epoch")
        return sn.train(loss, model, loader, optax.adam(peers.RATE), epochs=2, callbacks=[each_epoch]).loss

    def with_torch() -> float:
        twin, batches = in_torch(model), itertools.cycle(peers.tensor(data).split(2))
        step = peers.torch_step(lambda: torch.nn.functional.mse_loss(twin(x := next(batches)), x), twin.parameters())
        for _ in range(2):
            last = float([step() for _ in range(steps)][-1])
            tick()
        return last

    for _ in range(5):
        np.testing.assert_allclose(with_sennit(), with_torch(), rtol=0.02)
    ours, theirs = np.median(np.diff(clock)[::2].reshape(-1, 2), axis=0) / steps
    print(f"\nS2. `train` on arrays in memory, MLP 10-5-10, batch 2, per step\n  {'Sennit train':34}{show(ours):>10}")
    print(f"  {'PyTorch, fused Adam':34}{show(theirs):>10}{theirs / ours:>9.2f}")


PARTS = {
    "tiny": lambda: adam_step("S1. Adam step, MLP 10-5-10, batch 2", [10, 5, 10], 2, 500),
    "deep": lambda: adam_step("S1. Adam step, 50 layers of 32, batch 32", [32] * 51, 32, 40),
    "train": whole_run,
    "wide": lambda: adam_step("S3. Adam step, autoencoder 784-256-784, batch 128", [784, 256, 784], 128, 40),
}
