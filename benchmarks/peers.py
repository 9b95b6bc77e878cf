"""One Adam step in each library, written as its own documentation advises for speed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import sennit as sn

RATE = 1e-3
Loss = Callable[..., Any]
Stepper = Callable[[], Any]


def sennit_step(loss: Loss, model: Any, *batch: Any) -> Stepper:
    return functools.partial(sn.Trainer(loss, model, optax.adam(RATE)).step, *batch)


def jax_step(
    loss: Loss,
    model: Any,
    *batch: Any,
) -> Stepper:
    optimizer, model = optax.adam(RATE), jax.tree.map(jax.numpy.copy, model)
    state = optimizer.init(model)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(model: Any, state: Any, *batch: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(model, *batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, value

    def step() -> Any:
        nonlocal model, state
        model, state, value = update(model, state, *batch)
        return value

    return step


def equinox_step(loss: Loss, model: Any, *batch: Any) -> Stepper:
    import equinox as eqx

    optimizer, model = optax.adam(RATE), sn.clone(model)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit(donate="all-except-first")
    def update(batch: Any, model: Any, state: Any) -> Any:
        value, gradient = eqx.filter_value_and_grad(loss)(model, *batch)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    def step() -> Any:
        nonlocal model, state
        model, state, value = update(batch, model, state)
        return value

    return step


def torch_step(loss: Loss, parameters: Any, *batch: Any, rate: float = RATE) -> Stepper:
    import torch

    optimizer = torch.optim.Adam(parameters, rate, fused=True)

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        value = loss(*batch)
        value.backward()
        optimizer.step()
        return Finished(value.detach())

    return step


class Finished:
    """A PyTorch result that `jax.block_until_ready` can wait for."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def block_until_ready(self) -> "Finished":
        self.value.cpu()
        return self

    def __float__(self) -> float:
        return float(self.value)


def tensor(array: Any) -> Any:
    import torch

    is_on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return torch.tensor(np.array(array), device="cuda" if is_on_gpu else "cpu")


def same_training(steppers: dict[str, Stepper]) -> Callable[[dict[str, Any]], None]:
    """A check that all contenders give the same first loss, and the same loss after three updates."""

    def check(first: dict[str, Any]) -> None:
        later = {name: [float(step()) for _ in range(3)][-1] for name, step in steppers.items()}
        for losses in (first, later):
            values = [float(value) for value in losses.values()]
            np.testing.assert_allclose(values, values[0], rtol=5e-3, err_msg=str(list(losses)))

    return check
