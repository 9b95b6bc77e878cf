"""A variational autoencoder of 8×8 digits: noise from the loss's `key`, a warm-up from its `step`, and metrics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sennit as sn

PIXELS = 64


class VAE(sn.Module):
    def __init__(self, latent=8, width=128):
        self.encoder = sn.Chain(sn.Dense(PIXELS, width, jax.nn.relu), sn.Dense(width, 2 * latent))
        self.decoder = sn.Chain(sn.Dense(latent, width, jax.nn.relu), sn.Dense(width, PIXELS))


def loss(model, images, *, key, step, warm_up):
    """The negative evidence lower bound, with a weight on its KL term that rises from 0 to 1 in `warm_up` steps."""
    mean, log_variance = jnp.split(model.encoder(images), 2, axis=-1)
    code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)

    reconstruction = optax.sigmoid_binary_cross_entropy(model.decoder(code), images).sum(-1).mean()
    kl = 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1).mean()
    # `step` is a traced array, so Python's `min` and `if` cannot take it.
    kl_weight = jnp.minimum(step / warm_up, 1.0)
    return reconstruction + kl_weight * kl, {"elbo": -(reconstruction + kl), "kl": kl, "kl_weight": kl_weight}


def black_and_white_digits():
    """Rows to train on, and rows to hold out."""
    return train_test_split((load_digits().data > 8).astype(np.float32), random_state=0)


def main(steps=4000, warm_up=500):
    """Return the result of training, whose `.model` has the best bound on the held-out digits."""
    images, held_out = black_and_white_digits()
    sn.seed(0)
    # The loss changes its meaning during the warm-up, so it is the bound itself that is watched.
    stop = sn.EarlyStopping("elbo", mode="max", patience=20, restore_best=True)
    result = sn.train(
        functools.partial(loss, warm_up=warm_up),
        sn.gpu(VAE()),
        sn.DataLoader(images, batch_size=64, shuffle=True, drop_last=True),
        optax.adam(3e-3),
        steps=steps,
        validation=[held_out],
        callbacks=[stop],
    )
    print(f"After {result.step} steps, log p(image) is at least {stop.best:.1f} on held-out digits")
    return result


if __name__ == "__main__":
    main()
