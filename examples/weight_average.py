"""Average the weights along a run, in a callback that a `Checkpoint` saves and restores.

At a constant rate, SGD wanders around the minimum. The mean of the places that it visits lies much nearer.
"""

import tempfile
from pathlib import Path

import numpy as np
import optax

import sennit as sn


class WeightAverage(sn.Callback):
    """The mean of the model's parameters, taken every `every` steps after step `start`.

    `State` is not averaged: `BatchNorm`'s statistics are those of the latest model.
    """

    def __init__(self, start, every):
        super().__init__(every=every)
        self.start = start
        self.count = 0
        self.model = None

    def __call__(self, progress):
        if progress.step <= self.start:
            return
        self.count += 1
        if self.model is None:
            self.model = progress.model
        else:
            self.model = sn.fmap(lambda new, mean: mean + (new - mean) / self.count, progress.model, self.model)

    def state(self):
        return {"count": self.count, "model": self.model}

    def restore(self, state):
        self.count = state["count"]
        self.model = state["model"]


def loss(model, x, y):
    return sn.losses.mse(model(x), y)


def noisy_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1024, 8))
    y = x.sum(1, keepdims=True) + rng.normal(size=(1024, 1))
    return x.astype(np.float32), y.astype(np.float32)


def main(checkpoint, steps=1000):
    """Train up to step `steps`, from the file `checkpoint` if it exists. Return the last model and the mean one."""
    x, y = noisy_line()
    sn.seed(0)
    average = WeightAverage(start=50, every=5)
    batches = sn.DataLoader(x, y, batch_size=16, shuffle=True)
    callbacks = [average, sn.Checkpoint(checkpoint, resume=True)]
    last = sn.train(loss, sn.Dense(8, 1), batches, optax.sgd(0.2), steps=steps, callbacks=callbacks).model

    print(f"Loss of the model at step {steps}: {loss(last, x, y):.3f}")
    print(f"Loss of the mean of {average.count} models: {loss(average.model, x, y):.3f}")
    return last, average.model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "run.safetensors", steps=500)
        main(Path(folder) / "run.safetensors", steps=1000)
