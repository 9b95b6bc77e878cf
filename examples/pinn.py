"""Solve Bratu's problem, u'' + exp(u) = 0 with u(0) = u(1) = 0, with a network: Adam first, then L-BFGS."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import brentq

import sennit as sn


def solution(network, x):
    """u at one point. The factor makes both boundary values exact."""
    # By default a GPU multiplies matrices to about three digits, and this answer is good to five.
    with jax.default_matmul_precision("highest"):
        return x * (1 - x) * network(jnp.reshape(2 * x - 1, (1, 1)))[0, 0]


def loss(network, points):
    def residual(x):
        return jax.grad(jax.grad(solution, 1), 1)(network, x) + jnp.exp(solution(network, x))

    return jnp.mean(jax.vmap(residual)(points) ** 2)


def exact(x):
    """The lower of the problem's two solutions."""
    theta = brentq(lambda t: t - np.sqrt(2) * np.cosh(t / 4), 0, 4)
    return -2 * np.log(np.cosh((x - 0.5) * theta / 2) / np.cosh(theta / 4))


def main(adam_steps=500, width=16):
    """Return the network after Adam, and after L-BFGS."""
    sn.seed(0)
    network = sn.Chain(sn.Dense(1, width, jnp.tanh), sn.Dense(width, width, jnp.tanh), sn.Dense(width, 1))
    points = jnp.linspace(0, 1, 64)
    rough = sn.train(loss, network, [points], optax.adam(3e-3), steps=adam_steps).model
    result = sn.minimize(loss, rough, points, method="L-BFGS-B", tol=1e-12)

    x = np.linspace(0, 1, 201)
    for name, model in {"Adam": rough, "L-BFGS": result.model}.items():
        error = np.abs(jax.jit(jax.vmap(solution, (None, 0)))(model, x) - exact(x)).max()
        print(f"Largest error after {name}: {error:.1e}")
    print(result.message)
    return rough, result.model


if __name__ == "__main__":
    main()
