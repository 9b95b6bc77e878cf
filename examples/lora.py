"""Adapt a frozen, tied autoencoder to new data with a low-rank correction (LoRA), and merge that back in.

The decoder's weight is Wᵀ. It gets the transpose of the encoder's correction, so that W + AB is one matrix at both
sites, and the merged model is tied as the first one was. Separate corrections could be merged only by untying.
"""

import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn

FEATURES, UNITS = 16, 4


class LoRA(sn.Module):
    """`base(x) + x @ down @ up`, for a `Dense` layer with no activation."""

    def __init__(self, base, down, up):
        self.base = base
        self.down = down
        self.up = up

    def __call__(self, x):
        return self.base(x) + x @ self.down @ self.up


def with_adapters(model, rank):
    """A model that computes the same, in which only the correction can be trained."""
    model = sn.freeze(model)
    down = sn.Dense(FEATURES, rank).weight
    up = sn.Param(jnp.zeros((rank, UNITS)))
    # (AB)ᵀ = BᵀAᵀ, and `.T` is a tied view.
    return sn.Chain(encoder=LoRA(model.encoder, down, up), decoder=LoRA(model.decoder, up.T, down.T))


def merged(adapted):
    """A plain, trainable model that computes what `adapted` does."""
    encoder, decoder = adapted
    plain = sn.thaw(sn.Chain(encoder=encoder.base, decoder=decoder.base))
    # Replacing a tied parameter replaces it at every site.
    return sn.replace(plain, "encoder.weight", sn.Param(encoder.base.weight + encoder.down @ encoder.up))


def loss(model, x):
    return sn.losses.mse(model(x), x)


def old_and_new_rows():
    """Rows from two subspaces that share all their directions but one."""
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(FEATURES, UNITS + 1))).Q.T
    codes = rng.normal(size=(256, UNITS))
    return (codes @ directions[:-1]).astype(np.float32), (codes @ directions[1:]).astype(np.float32)


def main(steps=500, rank=1):
    """Return the model that was trained on the old rows, the one adapted to the new rows, and that one merged."""
    old, new = old_and_new_rows()
    sn.seed(0)
    encoder = sn.Dense(FEATURES, UNITS)
    model = sn.Chain(encoder=encoder, decoder=encoder.transposed())
    base = sn.train(loss, model, [old], optax.adam(0.02), steps=steps).model

    adapted = sn.train(loss, with_adapters(base, rank), [new], optax.adamw(0.02), steps=steps).model
    final = merged(adapted)

    print(f"Trained: {list(sn.params(adapted))}")
    print(f"Loss on the new rows: {loss(base, new):.1e} before, {loss(final, new):.1e} after")
    print(f"Tied after merging: {sn.ties(final)}")
    return base, adapted, final


if __name__ == "__main__":
    main()
