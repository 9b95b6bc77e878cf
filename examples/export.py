"""Export a trained model with `jax.export`, as one file that takes any batch size and runs without Sennit.

Serialising needs `pip install flatbuffers`.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import sennit as sn

IMAGE = (8, 8, 1)


def export(model, path):
    """Write the model's computation in test mode, with its weights as constants, for CPUs and NVIDIA GPUs."""
    model = sn.testmode(model)
    (batch,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, *IMAGE), np.float32)
    # The model is closed over: as an argument, it would need its classes wherever the file is read.
    exported = jax.export.export(jax.jit(lambda x: model(x)), platforms=["cpu", "cuda"])(images)
    Path(path).write_bytes(exported.serialize())


def load(path):
    """The exported function. This needs only JAX. The file is a program, so read only one that you trust."""
    return jax.export.deserialize(bytearray(Path(path).read_bytes())).call


def loss(model, images, labels):
    return sn.losses.logit_crossentropy(model(images), labels)


def main(path, steps=100):
    """Train a model to tell which half of an image is brighter, export it to `path`, and return it."""
    images = np.random.default_rng(0).random((256, *IMAGE), np.float32)
    labels = np.int32(images[:, :4].sum((1, 2, 3)) > images[:, 4:].sum((1, 2, 3)))

    sn.seed(0)
    model = sn.Chain(
        sn.Conv((3, 3), 1, 4, padding="same", bias=False),
        sn.BatchNorm(4, jax.nn.relu),
        sn.MaxPool(2),
        sn.flatten,
        sn.Dropout(0.1),
        sn.Dense(64, 2),
    )
    batches = sn.DataLoader(images, labels, batch_size=32, shuffle=True)
    model = sn.train(loss, model, batches, optax.adam(0.01), steps=steps).model

    export(model, path)
    predict = load(path)
    for count in (1, 5):
        print(f"A batch of {count} gives the classes {np.argmax(predict(images[:count]), -1).tolist()}")
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "classifier.jax")
