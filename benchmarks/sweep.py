"""A few hundred Adam steps against hand-written JAX, each timed briefly, to find any shape that is slow.

Half of the sizes are a power of two or lie next to one, since that is where thresholds in the code and in XLA lie.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sennit as sn
from benchmarks import peers, step
from benchmarks.families import between, generator
from benchmarks.timing import show, timed

Case = tuple[str, peers.Stepper, peers.Stepper]

_SECONDS_A_ROUND, _ROUNDS = 0.02, 5
_DOUBTFUL = 0.8
_SHOWN = 8


def size(rng: np.random.Generator, low: int, high: int) -> int:
    drawn = between(rng, low, high)
    near_a_power = 2 ** round(np.log2(drawn)) + int(rng.integers(-1, 2))
    return int(np.clip(near_a_power if rng.random() < 0.5 else drawn, low, high))


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def dense_cases(count: int = 200) -> Iterator[Case]:
    rng = generator()
    shapes = [(4, width, 16) for width in (120, 127, 128, 132)]
    shapes += [(between(rng, 1, 12), size(rng, 4, 768), size(rng, 1, 256)) for _ in range(count - len(shapes))]
    for number, (depth, width, batch) in enumerate(shapes):
        ties = depth // 2 * (number % 4 == 1)
        model, x = step.network([width] * (depth + 1), ties), normal(batch, width)
        name = f"{depth} layers of {width}, {ties} tied, batch {batch}"
        yield name, peers.sennit_step(step.loss, model, x), step.step_by_hand(model, ties, x)


def convolutional_cases(count: int = 40) -> Iterator[Case]:
    rng = generator()
    for _ in range(count):
        side, batch, channels, hidden = size(rng, 8, 64), size(rng, 1, 32), size(rng, 1, 16), size(rng, 4, 64)
        taps, stride = int(rng.choice([1, 3, 3, 5, 7])), int(rng.choice([1, 1, 2]))
        first = sn.Conv((taps, taps), channels, hidden, jnp.tanh, stride=stride, padding="same")
        model, x = (
            sn.Chain(first, sn.Conv((3, 3), hidden, channels, padding="same")),
            normal(batch, side, side, channels),
        )

        def by_hand(layers: Any, x: jax.Array, stride: int = stride) -> jax.Array:
            def convolved(x: jax.Array, weight: jax.Array, bias: jax.Array, stride: int) -> jax.Array:
                axes = ("NHWC", "HWIO", "NHWC")
                return jax.lax.conv_general_dilated(x, weight, (stride, stride), "SAME", dimension_numbers=axes) + bias

            return jnp.mean(convolved(jnp.tanh(convolved(x, *layers[0], stride)), *layers[1], 1) ** 2)

        layers = [(layer.weight.value, layer.bias.value) for layer in model]
        name = f"{taps}×{taps}, stride {stride}, {channels} → {hidden} channels, {batch} images of {side}"
        yield name, peers.sennit_step(lambda m, x: jnp.mean(m(x) ** 2), model, x), peers.jax_step(by_hand, layers, x)


def top_k_cases(count: int = 40) -> Iterator[Case]:
    rng = generator()
    for _ in range(count):
        width, batch = size(rng, 8, 512), size(rng, 8, 1024)
        units = width * between(rng, 2, 16)
        k = min(size(rng, 1, 64), units // 2)
        model, x = sn.unsup.sparse_autoencoder(width, units, sn.unsup.TopK(k)), normal(batch, width)

        def by_hand(weights: Any, x: jax.Array, k: int = k) -> jax.Array:
            filters, bias, atoms, offset = weights
            scores = (x - offset) @ filters + bias
            least = jax.lax.top_k(jax.lax.stop_gradient(scores), k)[0][:, -1:]
            codes = jnp.where(scores >= least, jax.nn.relu(scores), 0)
            output = codes @ (atoms / jnp.linalg.norm(atoms, axis=1, keepdims=True)) + offset
            return jnp.square(output - x).sum(1).mean() / 2

        weights = [each.value for layer in (model.encoder, model.decoder) for each in (layer.weight, layer.bias)]
        name = f"{width} → {units} units, k = {k}, batch {batch}"
        yield name, peers.sennit_step(lambda m, x: m.loss(x), model, x), peers.jax_step(by_hand, weights, x)


def medians(steppers: tuple[peers.Stepper, ...], seconds: float) -> list[float]:
    calls = [max(2, round(seconds / timed(stepper, 3)[0])) for stepper in steppers]
    rounds = [[timed(stepper, count)[0] for stepper, count in zip(steppers, calls)] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def sweep(title: str, cases: Callable[[], Iterator[Case]]) -> None:
    found = []
    for name, *steppers in cases():
        np.testing.assert_allclose(*(float(stepper()) for stepper in steppers), rtol=5e-3, err_msg=name)
        ours, theirs = medians(tuple(steppers), _SECONDS_A_ROUND)
        if theirs < _DOUBTFUL * ours:  # A brief timing is rough, so a slow shape gets a longer one.
            ours, theirs = medians(tuple(steppers), 5 * _SECONDS_A_ROUND)
        found.append((theirs / ours, ours, name))
    mean = statistics.geometric_mean(ratio for ratio, *_ in found)
    print(f"\n{len(found)} {title} steps: {mean:.2f} of hand-written JAX's speed. The slowest:")
    for ratio, seconds, name in sorted(found)[:_SHOWN]:
        print(f"  {ratio:.2f}{show(seconds):>10}  {name}")


PARTS = {
    "dense": lambda: sweep("dense", dense_cases),
    "conv": lambda: sweep("convolutional", convolutional_cases),
    "top-k": lambda: sweep("top-k", top_k_cases),
}
