"""A small causal transformer, whose output head is its embedding, learns to write a sequence backwards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn

SYMBOLS = 10


def block(width, heads):
    attend = sn.Chain(sn.LayerNorm(width), sn.MultiHeadAttention(width, heads, causal=True))
    mix = sn.Chain(sn.LayerNorm(width), sn.Dense(width, 2 * width, jax.nn.gelu), sn.Dense(2 * width, width))
    return sn.Chain(sn.SkipConnection(attend), sn.SkipConnection(mix))


class Transformer(sn.Module):
    def __init__(self, length, depth, width=32, heads=4):
        small = jax.nn.initializers.normal(width**-0.5)
        self.embed = sn.Embedding(SYMBOLS, width, init=small)
        self.position = sn.Embedding(length, width, init=small)
        self.body = sn.Chain(*(block(width, heads) for _ in range(depth)), sn.LayerNorm(width))
        self.head = self.embed.transposed(bias=False)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1])[None])
        return self.head(self.body(x))


def answer_logits(model, texts):
    """The predictions for the second half of each text, each from the tokens before it."""
    return model(texts[:, :-1])[:, texts.shape[1] // 2 - 1 :]


def loss(model, texts):
    return sn.losses.logit_crossentropy(answer_logits(model, texts), texts[:, texts.shape[1] // 2 :])


def main(steps=600, length=6, depth=2):
    """Return the model, and the share of unseen sequences that it reverses without a mistake."""
    # Drawn without replacement, so that no test sequence is trained on.
    numbers = np.random.default_rng(0).choice(SYMBOLS**length, 5000, replace=False)
    prompts = np.stack(np.unravel_index(numbers, (SYMBOLS,) * length), 1)
    test, train = np.split(np.concatenate([prompts, prompts[:, ::-1]], 1), [500])

    sn.seed(0)
    model = sn.gpu(Transformer(2 * length, depth))
    batches = sn.DataLoader(train, batch_size=32, shuffle=True, drop_last=True)
    model = sn.train(loss, model, batches, optax.adam(optax.cosine_decay_schedule(5e-3, steps)), steps=steps).model

    guesses = np.asarray(jax.jit(answer_logits)(model, test)).argmax(-1)
    accuracy = float((guesses == test[:, length:]).all(1).mean())
    print(f"Tied: {sn.ties(model)}\nUnseen sequences reversed without a mistake: {accuracy:.1%}")
    return model, accuracy


if __name__ == "__main__":
    main()
