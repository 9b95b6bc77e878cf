"""Classify scikit-learn's 8×8 digits with a convolutional network."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sennit as sn


def loss(model, images, labels):
    return sn.losses.logit_crossentropy(model(images), labels)


def main(epochs=30):
    """Return the accuracy on a quarter of the images, which training never sees."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

    sn.seed(0)
    model = sn.Chain(
        sn.Conv((3, 3), 1, 16, padding="same", bias=False),
        sn.BatchNorm(16, jax.nn.relu),
        sn.Conv((3, 3), 16, 32, jax.nn.relu, padding="same"),
        sn.MaxPool(2),
        sn.flatten,
        sn.Dropout(0.3),
        sn.Dense(4 * 4 * 32, 10),
    )
    batches = sn.DataLoader(x, y, batch_size=32, shuffle=True, drop_last=True)
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, epochs * len(batches)))
    model = sn.train(loss, sn.gpu(model), batches, optimizer, epochs=epochs).model

    guesses = jax.jit(lambda model, x: model(x).argmax(-1))(model, x_test)
    accuracy = float(np.mean(guesses == y_test))
    print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
