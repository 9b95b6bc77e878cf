"""Adam steps on four kinds of convolutional network, against the same networks in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.nn import relu

import sennit as sn
from benchmarks import peers
from benchmarks.families import between, generator, optional, summarise
from benchmarks.timing import race

torch = optional("torch")
CLASSES = 10


def lenet(rng: np.random.Generator, channels: int, length: int) -> sn.Chain:
    first, second, left = between(rng, 6, 20), between(rng, 16, 50), ((length - 4) // 2 - 4) // 2
    features = [sn.Conv((5, 5), channels, first, relu), sn.MaxPool(2), sn.Conv((5, 5), first, second, relu)]
    head = [sn.Dense(left**2 * second, 120, relu), sn.Dense(120, 84, relu), sn.Dense(84, CLASSES)]
    return sn.Chain(*features, sn.MaxPool(2), sn.flatten, *head)


def normalised(size: int, n_in: int, n_out: int, groups: int = 1) -> list[sn.Module]:
    return [sn.Conv((size, size), n_in, n_out, bias=False, padding=size // 2, groups=groups), sn.BatchNorm(n_out, relu)]


def stack(rng: np.random.Generator, channels: int, length: int) -> sn.Chain:
    narrow = between(rng, 16, 64, 8)
    wide = 2 * narrow
    fine = normalised(3, channels, narrow) + normalised(3, narrow, narrow)
    coarse = normalised(3, narrow, wide) + normalised(3, wide, wide)
    return sn.Chain(*fine, sn.MaxPool(2), *coarse, sn.GlobalMeanPool(), sn.flatten, sn.Dense(wide, CLASSES))


def depthwise(rng: np.random.Generator, channels: int, length: int) -> sn.Chain:
    narrow = between(rng, 16, 64, 8)
    wide = 2 * narrow
    layers = normalised(3, channels, narrow)
    for n_in in (narrow, wide):
        layers += normalised(3, n_in, n_in, groups=n_in) + normalised(1, n_in, wide)
    return sn.Chain(*layers, sn.GlobalMeanPool(), sn.flatten, sn.Dense(wide, CLASSES))


def autoencoder(rng: np.random.Generator, channels: int, length: int) -> sn.Chain:
    narrow, halving = between(rng, 16, 64, 8), {"stride": 2, "padding": 1}
    return sn.Chain(
        sn.Conv((4, 4), channels, narrow, relu, **halving),
        sn.Conv((4, 4), narrow, 2 * narrow, relu, **halving),
        sn.ConvTranspose((4, 4), 2 * narrow, narrow, relu, **halving),
        sn.ConvTranspose((4, 4), narrow, channels, **halving),
    )


def loss(model: Callable[[jax.Array], jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
    y = model(x)
    if y.shape == x.shape:
        return jnp.mean((y - x) ** 2)
    return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean()


def in_torch(layer: Any) -> list[Any]:
    """The same layer with the same weights."""
    nn = torch.nn
    if isinstance(layer, sn.MaxPool):
        return [nn.MaxPool2d(layer.size)]
    if isinstance(layer, sn.GlobalMeanPool):
        return [nn.AdaptiveAvgPool2d(1)]
    if layer is sn.flatten:
        flatten = nn.Module()
        flatten.forward = lambda x: x.permute(0, 2, 3, 1).flatten(1)
        return [flatten]
    if isinstance(layer, sn.BatchNorm):
        twin, weight = nn.BatchNorm2d(*layer.shape), layer.weight
    elif isinstance(layer, sn.Dense):
        twin, weight = nn.Linear(*layer.weight.shape), layer.weight.T
    else:
        size, _, n_in, n_out = layer.weight.shape
        kind, order = (nn.Conv2d, (3, 2, 0, 1)) if isinstance(layer, sn.Conv) else (nn.ConvTranspose2d, (2, 3, 0, 1))
        options = {"groups": layer.groups, "bias": layer.bias is not None}
        padding = 0 if layer.padding == "valid" else layer.padding[0][0]
        twin = kind(n_in * layer.groups, n_out, size, layer.stride, padding, **options)
        weight = layer.weight.transpose(*order)
    twin.weight.data = peers.tensor(weight).contiguous()
    if layer.bias is not None:
        twin.bias.data = peers.tensor(layer.bias)
    return [twin, *([nn.ReLU(inplace=True)] if layer.activation else [])]


def torch_step(model: sn.Chain, x: jax.Array, labels: jax.Array) -> peers.Stepper:
    twin = torch.nn.Sequential(*(part for layer in model for part in in_torch(layer)))
    twin = twin.to(peers.tensor(x).device, memory_format=torch.channels_last)

    def torch_loss(x: Any, labels: Any) -> Any:
        y = twin(x)
        if y.shape == x.shape:
            return torch.nn.functional.mse_loss(y, x)
        return torch.nn.functional.cross_entropy(y, labels)

    batch = peers.tensor(x).permute(0, 3, 1, 2), peers.tensor(labels).long()
    return peers.torch_step(torch_loss, twin.parameters(), *batch)


def compare(rng: np.random.Generator, build: Callable[..., sn.Chain]) -> dict[str, float]:
    batch, length, channels = between(rng, 16, 64, 8), between(rng, 28, 64, 4), int(rng.choice([1, 3]))
    model = build(rng, channels, length)
    values = np.random.default_rng(0)
    x = jnp.asarray(values.normal(size=(batch, length, length, channels)), jnp.float32)
    labels = jnp.asarray(values.integers(CLASSES, size=batch))
    steppers = {"Sennit Trainer.step": peers.sennit_step(loss, model, x, labels)}
    if torch:
        steppers["PyTorch, channels last"] = torch_step(model, x, labels)
    widths = [layer.weight.shape[-1] for layer in model if isinstance(layer, sn.Conv | sn.ConvTranspose)]
    title = f"S5. Adam step, {build.__name__} with {widths} channels, {batch} images of {length}×{length}×{channels}"
    return race(title, steppers, peers.same_training(steppers), rounds=5)


def family(cases_of_each: int = 2) -> None:
    rng = generator()
    races = [compare(rng, build) for build in (lenet, stack, autoencoder, depthwise) for _ in range(cases_of_each)]
    summarise("S5. Time over Sennit's", races)


PARTS = {"steps": family}
