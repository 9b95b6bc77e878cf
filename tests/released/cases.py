"""A small model of every built-in class, made only by calls that the last release documents, and an input for each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn
from sennit import unsup
from tests.models import normal

ROWS, TARGETS, IMAGES, STEPS = normal(5, 4), normal(5, 3, seed=1), normal(2, 4, 4, 2), normal(2, 3, 4)


class Wider(unsup.SparseAutoEncoder):
    """A user's subclass of a built-in, with a field of its own."""

    def __init__(self):
        super().__init__(sn.Dense(4, 6), sn.Dense(6, 4), k=2)
        self.gain = sn.Param(jnp.full(4, 2.0))

    def __call__(self, x):
        return self.gain[None] * super().__call__(x)


def layers():
    dense, hidden = functools.partial(sn.Dense, 4, 4), jnp.zeros((5, 2))
    shared = dense(jax.nn.relu)
    on_rows = {
        "Adopt": sn.Adopt(dense()),
        "BatchNorm": sn.BatchNorm(4, jax.nn.relu),
        "Chain": sn.Chain(shared, shared.transposed(), sn.soft_shrink),
        "Chain by name": sn.Chain(first=dense(), move=sn.MoveTo("cpu"), second=sn.freeze(dense())),
        "Dense": dense(functools.partial(jax.nn.leaky_relu, negative_slope=0.5), bias=False),
        "Dropout": sn.Dropout(0.25),
        "LayerNorm": sn.LayerNorm(4),
        "Maxout": sn.Maxout(dense(), dense()),
        "ODE": sn.ODE(dense(jnp.tanh), (0.5, 1.0)),
        "Parallel": sn.Parallel(jnp.add, dense(), dense()),
        "RMSNorm": sn.RMSNorm(4),
        "Remat": sn.Remat(dense()),
        "Scale": sn.Scale(4),
        "SkipConnection": sn.SkipConnection(dense()),
        "Split": sn.Split(dense(), sn.tanh_shrink),
    }
    on_images = {
        "AdaptiveMaxPool": sn.AdaptiveMaxPool((2, 2)),
        "AdaptiveMeanPool": sn.AdaptiveMeanPool((2, 2)),
        "Conv": sn.Conv((2, 2), 2, 2, padding="same", groups=2),
        "Conv with a table": sn.Conv((2, 2), 2, 2, table=sn.one_to_one_table(2)),
        "ConvTranspose": sn.ConvTranspose((2, 2), 2, 1, stride=2),
        "GlobalMaxPool": sn.GlobalMaxPool(),
        "GlobalMeanPool": sn.GlobalMeanPool(),
        "GroupNorm": sn.GroupNorm(2, 1),
        "InstanceNorm": sn.InstanceNorm(2, affine=True, track_stats=True),
        "MaxPool": sn.MaxPool((2, 2)),
        "MeanPool": sn.MeanPool((2, 2), stride=1),
        "PixelShuffle": sn.Chain(sn.Dense(2, 4), sn.PixelShuffle(2), sn.flatten),
        "Upsample": sn.Upsample(2),
    }
    on_steps = {
        "GRU": sn.GRU(4, 2),
        "LSTM": sn.LSTM(4, 2, reverse=True),
        "MultiHeadAttention": sn.MultiHeadAttention(4, 2, causal=True, dropout=0.1),
        "RNN": sn.RNN(4, 2),
    }
    return {
        **{name: (model, (ROWS,)) for name, model in on_rows.items()},
        **{name: (model, (IMAGES,)) for name, model in on_images.items()},
        **{name: (model, (STEPS,)) for name, model in on_steps.items()},
        "Bilinear": (sn.Bilinear(4, 2, 3), (ROWS, hidden + 1)),
        "Embedding": (sn.Embedding(3, 2), (jnp.array([2, 0]),)),
    }


def preprocessing():
    data = normal(30, 4, seed=2)
    zca = unsup.zca_whitening(data)
    on_rows = {
        "KMeans": unsup.kmeans(data, 3),
        "KMeans on a grid": unsup.topographic_kmeans(data, (2, 2), iterations=2),
        "PatchNorm": unsup.PatchNorm(),
        "Standardize": unsup.standardization(data),
        "Inverse": zca.inverse(),
        "Whitening": unsup.Whitening(zca.mean, zca.matrix, zca.inverse_matrix),
        "Whitening refined": unsup.Whitening(zca.mean, zca.matrix, zca.inverse_matrix, refinements=1),
    }
    return {
        **{name: (model, (ROWS,)) for name, model in on_rows.items()},
        "LocalContrastNorm": (unsup.LocalContrastNorm(3), (IMAGES,)),
    }


def coders():
    exact = {"lam": 0.3, "tol": 1e-6}
    on_rows = {
        "Dictionary": unsup.Dictionary(4, 6, **exact),
        "Dictionary nonnegative": unsup.Dictionary(4, 6, nonnegative=True, **exact),
        "LISTA": unsup.LISTA(normal(6, 4), 0.2, steps=2),
        "LinearPSD": unsup.LinearPSD(4, 6, encoder="tanh_shrink", beta=0.5, **exact),
        "OMPCoder": unsup.OMPCoder(sn.Dense(6, 4), k=2),
        "OMPCoder by error": unsup.OMPCoder(sn.Dense(6, 4, bias=False), error=0.5),
        "PSD": unsup.PSD(sn.Dense(4, 6), sn.Dense(6, 4), joint=False, **exact),
        "SparseCoder": unsup.SparseCoder(sn.Dense(6, 4), mask=np.array([1.0, 1, 0, 1]), **exact),
    }
    on_images = {
        "ConvDictionary": unsup.ConvDictionary((2, 2), 2, 2, **exact),
        "ConvPSD": unsup.ConvPSD((2, 2), 2, 2, **exact),
    }
    return {
        **{name: (model, (ROWS,)) for name, model in on_rows.items()},
        **{name: (model, (IMAGES,)) for name, model in on_images.items()},
    }


def sparse(*, tied=False, activation=None, **options):
    return unsup.SparseAutoEncoder(sn.Dense(4, 6, activation), None if tied else sn.Dense(6, 4), **options)


def sparsifiers():
    return [unsup.TopK(2), unsup.BatchTopK(2), unsup.ReLU(0.2), unsup.JumpReLU(0.2), unsup.Gated(0.2)]


def autoencoders():
    models = {
        "AutoEncoder": unsup.AutoEncoder(sn.Dense(4, 2, jnp.tanh)),
        "AutoEncoder with all": unsup.AutoEncoder(
            sn.Dense(4, 6), sn.Dense(6, 4), loss=sn.losses.mae, beta=2, lam=0.3, penalty=jnp.mean, normalize=True
        ),
        "AutoEncoder with terms": unsup.AutoEncoder(sn.Dense(4, 6), terms=[unsup.Nested((2, 4))]),
        "SAE not normalized": sparse(normalize=False, activation=jax.nn.relu),
        "SAE with lam 0": sparse(lam=0.0),
        "SAE with a loss": sparse(loss=sn.losses.huber, beta=0.5),
        "SAE with k, centred": sparse(k=2, center=True, terms=[unsup.Nested((2, 4))]),
        "SAE with terms": sparse(lam=0.3, terms=[unsup.DeadUnits(6, after=1)]),
        "SAE of chains": unsup.SparseAutoEncoder(sn.Chain(sn.Dense(4, 6), jax.nn.relu), sn.Chain(sn.Dense(6, 4))),
    }
    for tied in (False, True):
        for flags in ({}, {"lam": 0.3}, {"k": 2}, {"k": 2, "lam": 0.3}):
            for revival in ({}, {"revive_after": 0}, {"revive_after": 5}):
                models[f"SAE tied={tied} {flags | revival}"] = sparse(tied=tied, **flags, **revival)
    for rule in sparsifiers():
        name = type(rule).__name__
        models[f"SAE {name}"] = sparse(sparsifier=rule)
        models[f"SAE {name} revived"] = sparse(sparsifier=rule, tied=True, revive_after=5)
        models[f"usual {name}"] = unsup.sparse_autoencoder(4, 6, rule)
    models["usual tied, nested"] = unsup.sparse_autoencoder(4, 6, unsup.TopK(2), tied=True, nested=(2, 4))
    transcoder = unsup.sparse_autoencoder(4, 6, unsup.TopK(2), n_out=3, skip=True)
    return {
        **{name: (model, (ROWS,)) for name, model in models.items()},
        "SAE convolutional": (unsup.SparseAutoEncoder(sn.Conv((2, 2), 2, 3, jax.nn.relu), k=1), (IMAGES,)),
        "transcoder": (transcoder, (ROWS,)),
        "square transcoder": (unsup.sparse_autoencoder(4, 6, unsup.ReLU(0.2), n_out=4), (ROWS,)),
    }


def pipelines():
    data = 3 + 2 * normal(30, 4, seed=3)
    scale, spread = unsup.standardization(data), sn.State(jnp.array([1.0, 2, 4, 8]))
    rows = unsup.Preprocessor((4,), None, None, scale)
    table = unsup.Preprocessor((4,), None, None, scale, columns=["a", "b", "c", "d"], column_scale=spread)
    patches = unsup.Preprocessor((2, 2, 1), unsup.PatchNorm(), unsup.zca_whitening(data), scale)
    target = unsup.Preprocessor((3,), None, None, unsup.standardization(data[:, :3]))
    transcoder = unsup.sparse_autoencoder(4, 6, unsup.TopK(2), n_out=3)
    return {
        "Preprocessor": (table, (ROWS,)),
        "Pipeline of rows": (unsup.Pipeline(rows, unsup.sparse_autoencoder(4, 6, unsup.TopK(2))), (ROWS,)),
        "Pipeline of a table": (unsup.Pipeline(table, unsup.Dictionary(4, 6, tol=1e-6)), (ROWS,)),
        "Pipeline of patches": (unsup.Pipeline(patches, sparse(tied=True)), (ROWS.reshape(5, 2, 2, 1),)),
        "TranscoderPipeline": (unsup.TranscoderPipeline(rows, transcoder, target), (ROWS,)),
    }


FAMILIES = {family.__name__: family for family in (layers, preprocessing, coders, autoencoders, pipelines)}


def outputs(name, model, inputs, methods=("__call__", "encode", "loss")):
    """What some methods give, by their names."""
    targets = (TARGETS,) if name in ("transcoder", "TranscoderPipeline") else ()
    return {
        method: getattr(model, method)(*inputs, *(targets if method == "loss" else ()))
        for method in methods
        if hasattr(model, method)
    }


def train_with_everything(model, rows, path, steps):
    """Training with callbacks, validation, metrics, a key and data that has a state. Returns it, and the callbacks."""

    def loss(model, x, *, key):
        value = model.loss(x + 0.1 * jax.random.normal(key, x.shape))
        return value, {"twice": 2 * value}

    stop, average = sn.EarlyStopping(patience=50, every=2, restore_best=True), Average(model)
    callbacks = [stop, average, sn.Checkpoint(path, resume=True, settings={"rate": 0.01})]
    options = {"validation": [rows[:8]], "validate_every": 2, "key": jax.random.key(7), "callbacks": callbacks}
    return sn.train(loss, model, Batches(rows), optax.adam(0.01), steps=steps, **options), stop, average


class Average:
    """A callback whose state holds a copy of the model."""

    def __init__(self, model):
        self.model = model

    def __call__(self, progress):
        self.model = jax.tree.map(lambda a, b: ((a + b) / 2).astype(b.dtype), self.model, progress.model)

    def state(self):
        return {"model": self.model}

    def restore(self, state):
        self.model = state["model"]


class Batches:
    def __init__(self, rows):
        self.rows, self.count = rows, 0

    def __iter__(self):
        while True:
            self.count += 1
            yield np.roll(self.rows, 3 * self.count, axis=0)[:8]

    def state(self):
        return self.count

    def restore(self, state):
        self.count = state


def trained_models():
    return {
        "k": sparse(k=2, lam=0.1, revive_after=50),
        "tied": sparse(tied=True, activation=jax.nn.relu),
        "gated": unsup.sparse_autoencoder(4, 6, unsup.Gated(0.2)),
        "subclass": Wider(),
    }
