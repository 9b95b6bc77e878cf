"""What a one-pass encoder gives up against the solver, on held-out patches. Draws LISTA's picture in the docs."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import sennit as sn
from benchmarks import photos
from benchmarks.timing import race
from sennit.unsup.fit.plots import save_filters
from sennit.unsup.solvers.fista import fista_steps
from sennit.unsup.solvers.problem import Problem

LAM, STEPS = 0.1, 2000
PICTURES = Path(__file__).parent.parent / "docs" / "pictures"


def fit(loss: Any, model: Any, rate: float) -> Any:
    data = sn.DataLoader(photos.patches(whitened=True)[0], batch_size=256, shuffle=True, drop_last=True)
    return sn.train(loss, model, data, optax.adam(optax.cosine_decay_schedule(rate, STEPS)), steps=STEPS).model


def objectives(model: Any, x: Any) -> Any:
    return lambda results: {name: f"objective {model.energy(x, codes).mean():.4f}" for name, codes in results.items()}


def draw(name: str, filters: Any) -> None:
    save_filters(PICTURES / f"{name}.png", filters[:64])


def psd() -> None:
    x = jax.device_put(photos.patches(whitened=True)[1])
    for encoder in ("linear", "tanh", "tanh_shrink", "lista"):
        model = fit(lambda m, x: m.loss(x), sn.unsup.LinearPSD(144, 256, lam=LAM, encoder=encoder), 0.01)
        contenders = {
            "encode": functools.partial(jax.jit(type(model).encode), model, x),
            "lasso": functools.partial(sn.unsup.lasso, x, model.atoms, LAM),
        }
        title = f"LinearPSD, {encoder} encoder, 10,000 patches; zero codes give {(x**2).sum(1).mean() / 2:.4f}"
        race(title, contenders, objectives(model, x))


def lista() -> None:
    x, atoms = jax.device_put((photos.patches(whitened=True)[1], photos.dictionary(whitened=True)))
    coder = sn.unsup.SparseCoder(sn.Dense.from_weights(sn.Param(atoms), bias=False), lam=LAM)
    start = jax.numpy.zeros((len(x), len(atoms)))
    fista = jax.jit(
        lambda x, start, steps: fista_steps(Problem(x, sn.unsup.DenseOperator(atoms), LAM), start, steps),
        static_argnums=2,
    )
    contenders = {"lasso": functools.partial(sn.unsup.lasso, x, atoms, LAM)}
    for steps in (1, 3, 10):
        model = fit(lambda m, x: coder.energy(x, m(x)).mean(), sn.unsup.LISTA(atoms, LAM, steps=steps), 0.001)
        contenders[f"LISTA, {steps} steps"] = functools.partial(jax.jit(type(model).__call__), model, x)
        contenders[f"FISTA, {steps} steps"] = functools.partial(fista, x, start, steps)
    race("LISTA against FISTA on one dictionary, 10,000 patches", contenders, objectives(coder, x))
    draw("lista", np.reshape(model.drive.weight.T, (-1, 12, 12, 1)))


PARTS = {"psd": psd, "lista": lista}
