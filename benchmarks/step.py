"""Adam steps on dense networks, and `train` on arrays in memory."""

import functools
import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn
from benchmarks import peers
from benchmarks.families import between, generator, optional, summarise
from benchmarks.timing import race, show

torch, eqx, nnx = optional("torch"), optional("equinox"), optional("flax.nnx")


def loss(model: Any, x: Any) -> jax.Array:
    return jnp.mean((model(x) - x) ** 2)


def network(sizes: list[int], ties: int = 0) -> sn.Chain:
    """The last `ties` layers use the transposes of the first ones' weights, in reverse order."""
    activations = [jnp.tanh] * (len(sizes) - 2) + [None]
    layers = [sn.Dense(a, b, f) for (a, b), f in zip(itertools.pairwise(sizes), activations)]
    for first in range(ties):
        layers[-1 - first] = sn.Dense.from_weights(layers[first].weight.T, activation=activations[-1 - first])
    return sn.Chain(*layers)


def step_by_hand(model: sn.Chain, ties: int, x: jax.Array) -> peers.Stepper:
    def forward(parameters: tuple[list[jax.Array], list[jax.Array]], x: jax.Array) -> jax.Array:
        weights, biases = parameters
        weights = weights + [weight.T for weight in reversed(weights[:ties])]
        for weight, bias in zip(weights[:-1], biases):
            x = jnp.tanh(x @ weight + bias)
        return x @ weights[-1] + biases[-1]

    parameters = [layer.weight.value for layer in model][: len(model) - ties], [layer.bias.value for layer in model]
    return peers.jax_step(lambda parameters, x: loss(functools.partial(forward, parameters), x), parameters, x)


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


def in_torch(model: sn.Chain) -> Any:
    layers = []
    for layer in model:
        linear = torch.nn.Linear(*layer.weight.shape)
        linear.weight.data, linear.bias.data = peers.tensor(layer.weight.T).contiguous(), peers.tensor(layer.bias)
        layers += [linear, torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1])


def mlps(cases: int = 12) -> None:
    """Every second one is tied."""
    rng, races = generator(), []
    for case in range(cases):
        depth, width, batch = between(rng, 2, 50), between(rng, 16, 1024), between(rng, 8, 128)
        ties = depth // 2 * (case % 2)
        model, x = network([width] * (depth + 1), ties), jax.random.normal(jax.random.key(0), (batch, width))
        steppers = {
            "Sennit Trainer.step": peers.sennit_step(loss, model, x),
            "hand-written JAX, donated": step_by_hand(model, ties, x),
        }
        title = f"S1. Adam step, {depth} layers of {width}, {ties} of them tied, batch {batch}"
        races.append(race(title, steppers, peers.same_training(steppers)))
    summarise("S1. Time over Sennit's", races)


def autoencoders(cases: int = 4) -> None:
    rng, races = generator(), []
    for _ in range(cases):
        width, hidden, batch = between(rng, 512, 1024), between(rng, 128, 512), between(rng, 64, 256)
        model, x = network([width, hidden, width]), jax.random.normal(jax.random.key(0), (batch, width))
        steppers = {
            "Sennit Trainer.step": peers.sennit_step(loss, model, x),
            "hand-written JAX, donated": step_by_hand(model, 0, x),
        }
        if torch:
            steppers["PyTorch, fused Adam"] = torch_step(model, itertools.repeat(peers.tensor(x)))
        if eqx:
            steppers["Equinox filter_jit"] = peers.equinox_step(lambda m, x: loss(jax.vmap(m), x), in_equinox(model), x)
        if nnx:
            steppers["Flax NNX, split once"] = nnx_step(in_nnx(model), x)
        title = f"S3. Adam step, autoencoder {width}-{hidden}-{width}, batch {batch}"
        races.append(race(title, steppers, peers.same_training(steppers)))
    summarise("S3. Time over Sennit's", races)


def torch_step(model: sn.Chain, batches: Any) -> peers.Stepper:
    twin = in_torch(model)
    return peers.torch_step(lambda: torch.nn.functional.mse_loss(twin(x := next(batches)), x), twin.parameters())


def whole_run(sizes: list[int], batch: int, steps: int = 2000, rounds: int = 5) -> dict[str, float]:
    """Each call of `train` compiles, so only the epochs after the first are timed."""
    model, data = network(sizes), np.random.default_rng(0).normal(size=(batch * steps, sizes[0])).astype(np.float32)
    times: dict[str, list[float]] = {"Sennit train": []}
    their_step = torch_step(model, itertools.cycle(peers.tensor(data).split(batch))) if torch else None
    their_losses, clock = [], [time.perf_counter()]

    def lap(name: str) -> None:
        clock.append(time.perf_counter())
        times.setdefault(name, []).append((clock[-1] - clock[-2]) / steps)

    def after_epoch(_: Any) -> None:
        lap("Sennit train")
        if their_step:
            their_losses.append(float([their_step() for _ in range(steps)][-1]))
            lap("PyTorch, fused Adam")

    loader, callbacks = sn.DataLoader(data, batch_size=batch), [sn.Callback(after_epoch, every="epoch")]
    result = sn.train(loss, model, loader, optax.adam(peers.RATE), epochs=1 + rounds, callbacks=callbacks)
    if their_step:
        np.testing.assert_allclose(result.losses[steps - 1], their_losses[0], rtol=0.02)
    medians = {name: float(np.median(laps[1:])) for name, laps in times.items()}
    print(f"\nS2. `train` on arrays in memory, MLP {'-'.join(map(str, sizes))}, batch {batch}, per step")
    for name, median in medians.items():
        print(f"  {name:34}{show(median):>10}")
    return medians


def whole_runs(cases: int = 4) -> None:
    rng = generator()
    shapes = [(between(rng, 8, 32), between(rng, 4, 32), between(rng, 2, 16)) for _ in range(cases)]
    summarise("S2. Time over Sennit's", [whole_run([width, hidden, width], batch) for width, hidden, batch in shapes])


PARTS = {"mlps": mlps, "train": whole_runs, "autoencoders": autoencoders}
