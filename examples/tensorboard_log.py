"""Log the loss and the metrics to TensorBoard through a callback.

Needs `pip install tensorboardX`. To see the curves, install `tensorboard` and run `tensorboard --logdir runs`.
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorboardX import SummaryWriter

import sennit as sn


class TensorBoard(sn.Callback):
    """Every `every` steps, writes the means over those steps, and the result of a validation at that step.

    It keeps no state, so a run that resumes from a checkpoint goes on with the same curves.
    """

    def __init__(self, writer, every):
        super().__init__(every=every)
        self.writer = writer

    def __call__(self, progress):
        for name, values in {"loss": progress.losses, **progress.metrics}.items():
            self.writer.add_scalar(f"train/{name}", values[-self.every :].mean(), progress.step)
        if progress.step in progress.validation_steps:
            for name, values in {"loss": progress.validation_losses, **progress.validation_metrics}.items():
                self.writer.add_scalar(f"validation/{name}", values[-1], progress.step)


def loss(model, images, labels):
    logits = model(images)
    return sn.losses.logit_crossentropy(logits, labels), {"accuracy": (logits.argmax(-1) == labels).mean()}


def main(folder="runs/digits", steps=1000):
    """Write an event file into `folder`, and return the result of training."""
    digits = load_digits()
    x, x_held_out, y, y_held_out = train_test_split(np.float32(digits.data / 16), digits.target, random_state=0)

    sn.seed(0)
    with SummaryWriter(str(folder)) as writer:
        result = sn.train(
            loss,
            sn.Chain(sn.Dense(64, 32, jax.nn.relu), sn.Dense(32, 10)),
            sn.DataLoader(x, y, batch_size=32, shuffle=True, drop_last=True),
            optax.adam(0.01),
            steps=steps,
            validation=[(x_held_out, y_held_out)],
            validate_every=100,
            callbacks=[TensorBoard(writer, every=20)],
        )
    print(f"Held-out accuracy {result.validation_metrics['accuracy'][-1]:.1%}. The curves are in {folder}")
    return result


if __name__ == "__main__":
    main()
