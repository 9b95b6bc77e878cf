"""Adam steps on convolutional networks, one at a time and inside `train`."""

import functools
import time
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import sennit as sn
from benchmarks import peers
from benchmarks.timing import race, show


def one_convolution() -> sn.Chain:
    return sn.Chain(sn.Conv((3, 3), 3, 64, bias=False), sn.GlobalMaxPool(), sn.flatten, sn.Dense(64, 10))


def two_convolutions() -> sn.Chain:
    first, second = sn.Conv((3, 3), 3, 32, jax.nn.relu), sn.Conv((3, 3), 32, 64, jax.nn.relu)
    return sn.Chain(first, sn.MaxPool(2), second, sn.MaxPool(2), sn.flatten, sn.Dense(6 * 6 * 64, 10))


def loss(model: Callable[[jax.Array], jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


def in_equinox(layer: object) -> list[eqx.Module]:
    """The same layer with the same weights, for one image with its channels first."""
    key = jax.random.key(0)
    if isinstance(layer, sn.Conv):
        twin = eqx.nn.Conv2d(*layer.weight.shape[2:], 3, use_bias=layer.bias is not None, key=key)
        twin = eqx.tree_at(
            lambda m: m.weight, jax.tree.map(jnp.zeros_like, twin), layer.weight.value.transpose(3, 2, 0, 1)
        )
        return [twin, *([eqx.nn.Lambda(jax.nn.relu)] if layer.activation else [])]
    if isinstance(layer, sn.Dense):
        twin = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(*layer.weight.shape, key=key))
        return [eqx.tree_at(lambda m: m.weight, twin, layer.weight.value.T)]
    if isinstance(layer, sn.MaxPool):
        return [eqx.nn.MaxPool2d(2, 2)]
    if isinstance(layer, sn.GlobalMaxPool):
        return [eqx.nn.Lambda(lambda x: x.max((1, 2), keepdims=True))]
    return [eqx.nn.Lambda(lambda x: x.transpose(1, 2, 0).ravel())]


class FlattenChannelsLast(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def in_torch(layer: object) -> list[torch.nn.Module]:
    """The same layer with the same weights."""
    if isinstance(layer, sn.MaxPool):
        return [torch.nn.MaxPool2d(2)]
    if isinstance(layer, sn.GlobalMaxPool):
        return [torch.nn.AdaptiveMaxPool2d(1)]
    if not isinstance(layer, sn.Conv | sn.Dense):
        return [FlattenChannelsLast()]
    if isinstance(layer, sn.Conv):
        twin = torch.nn.Conv2d(*layer.weight.shape[2:], 3, bias=layer.bias is not None)
        twin.weight.data = peers.tensor(layer.weight.transpose(3, 2, 0, 1)).contiguous()
    else:
        twin = torch.nn.Linear(*layer.weight.shape)
        twin.weight.data = peers.tensor(layer.weight.T).contiguous()
    if layer.bias is not None:
        twin.bias.data = peers.tensor(layer.bias)
    return [twin, *([torch.nn.ReLU(inplace=True)] if layer.activation else [])]


def compare(title: str, build: Callable[[], sn.Chain]) -> None:
    """Time one network's step in Sennit, PyTorch and Equinox, once all three are seen to train alike."""
    model = build()
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(64, 32, 32, 3)), jnp.float32)
    labels = jnp.asarray(rng.integers(10, size=64))
    twin = torch.nn.Sequential(*(part for layer in model for part in in_torch(layer)))
    twin = twin.to(memory_format=torch.channels_last)
    sequential = eqx.nn.Sequential([part for layer in model for part in in_equinox(layer)])
    steppers = {
        "Sennit Trainer.step": peers.sennit_step(loss, model, x, labels),
        "PyTorch, channels last": peers.torch_step(
            lambda x, labels: torch.nn.functional.cross_entropy(twin(x), labels),
            twin.parameters(),
            peers.tensor(x).permute(0, 3, 1, 2),
            peers.tensor(labels).long(),
        ),
        "Equinox": peers.equinox_step(
            lambda m, *batch: loss(jax.vmap(m), *batch), sequential, x.transpose(0, 3, 1, 2), labels
        ),
    }
    race(f"S5. Adam step, 64 images of 32×32×3: {title}", steppers, peers.same_training(steppers), calls=10, rounds=11)

    clock: list[float] = []
    every = sn.Callback(lambda _: clock.append(time.perf_counter()), every=10)
    sn.train(loss, model, [(x, labels)] * 100, optax.adam(peers.RATE), callbacks=[every])
    print(f"  {'Sennit train, per step':34}{show(np.median(np.diff(clock)) / 10):>10}")


PARTS = {
    "one": functools.partial(compare, "conv 3→64, global max pool, dense", one_convolution),
    "two": functools.partial(compare, "conv 3→32, pool, conv 32→64, pool, dense", two_convolutions),
}
