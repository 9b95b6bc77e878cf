"""A generative adversarial network learns a cloud of points in the plane, with one `Trainer` for each network.

A trainer puts its own network in training mode. The opponent is an argument of the loss, like the data: it stays in
test mode, so its dropout is off, its `BatchNorm` statistics do not move, and it gets no update.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn

NOISE, WIDTH, BATCH = 4, 32, 128
MEAN, COVARIANCE = np.array([2.0, -1.0]), np.array([[1.0, 0.6], [0.6, 0.5]])


def sample(generator, key, count):
    return generator(jax.random.normal(key, (count, NOISE)))


def discriminator_loss(discriminator, generator, real, *, key):
    fake = sample(generator, key, len(real))
    # One batch of both: normalising the two apart would hide any difference in their means and scales.
    on_real, on_fake = jnp.split(discriminator(jnp.concatenate([real, fake])), 2)
    return jax.nn.softplus(-on_real).mean() + jax.nn.softplus(on_fake).mean()


def generator_loss(generator, discriminator, *, key):
    return jax.nn.softplus(-discriminator(sample(generator, key, BATCH))).mean()


def build():
    """A generator and a discriminator, in test mode as all new layers are."""
    generator = sn.Chain(sn.Dense(NOISE, WIDTH, bias=False), sn.BatchNorm(WIDTH, jax.nn.leaky_relu), sn.Dense(WIDTH, 2))
    discriminator = sn.Chain(
        sn.Dense(2, WIDTH, bias=False), sn.BatchNorm(WIDTH, jax.nn.leaky_relu), sn.Dropout(0.1), sn.Dense(WIDTH, 1)
    )
    return generator, discriminator


def main(steps=3000):
    """Return the generator and the discriminator."""
    sn.seed(0)
    rng = np.random.default_rng(0)
    generator, discriminator = build()
    forger = sn.Trainer(generator_loss, generator, optax.adam(optax.linear_schedule(2e-3, 0, steps), b1=0.5))
    judge = sn.Trainer(discriminator_loss, discriminator, optax.adam(optax.linear_schedule(1e-2, 0, steps), b1=0.5))

    for _ in range(steps):
        real = rng.multivariate_normal(MEAN, COVARIANCE, BATCH).astype(np.float32)
        # `.model` comes in the mode that its trainer was given, which is test mode.
        judge.step(forger.model, real)
        forger.step(judge.model)

    points = np.asarray(sample(forger.model, jax.random.key(0), 10_000), np.float64)
    print(f"Mean {points.mean(0).round(2).tolist()}, for {MEAN.tolist()}")
    print(f"Covariance {np.cov(points.T).round(2).tolist()}, for {COVARIANCE.tolist()}")
    return forger.model, judge.model


if __name__ == "__main__":
    main()
