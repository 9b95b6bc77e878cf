"""Models with random weights, of every kind that SAELens or sparsify can hold."""

import jax
import numpy as np

import sennit as sn
from sennit import unsup

N_IN, N_CODE, K = 4, 10, 3
X = np.random.default_rng(0).normal(size=(7, N_IN)).astype(np.float32)


def randomised(model):
    rng = np.random.default_rng(1)
    return sn.fmap(lambda array: rng.normal(size=array.shape).astype(np.float32), model)


def usual(sparsifier, **options):
    return randomised(unsup.sparse_autoencoder(N_IN, N_CODE, sparsifier, **options))


def batch_topk(**options):
    model = sn.replace(usual(unsup.BatchTopK(K), **options), "sparsifier.threshold", sn.State(0.8))
    return sn.replace(model, "sparsifier.updates", sn.State(5.0))


def steered(rule):
    return sn.replace(usual(rule(1.0, k=K)), "sparsifier.control.cutoff", sn.State(0.7))


def with_k(activation):
    return randomised(unsup.SparseAutoEncoder(sn.Dense(N_IN, N_CODE, activation, bias=False), k=K))


def of_layers(sparsifier, **options):
    layers = sn.Dense(N_IN, N_CODE), sn.Dense(N_CODE, N_IN)
    return randomised(unsup.SparseAutoEncoder(*layers, sparsifier=sparsifier, **options))


def centred_with_skip(sparsifier):
    return of_layers(sparsifier, center=True, skip=sn.Dense(N_IN, N_IN, bias=False), transcoder=True)


# A name, how to build the model, and the formats that hold it.
MODELS = {
    "topk": (lambda: usual(unsup.TopK(K)), "saelens sparsify"),
    "tied": (lambda: usual(unsup.TopK(K), tied=True), "saelens sparsify"),
    "relu": (lambda: usual(unsup.ReLU(0.1)), "saelens"),
    "jumprelu": (lambda: usual(unsup.JumpReLU(0.1)), "saelens"),
    "gated": (lambda: usual(unsup.Gated(0.1)), "saelens"),
    "steered-jumprelu": (lambda: steered(unsup.JumpReLU), "saelens"),
    "steered-gated": (lambda: steered(unsup.Gated), "saelens"),
    "batch-topk": (batch_topk, "saelens"),
    "k-after-relu": (lambda: with_k(jax.nn.relu), "saelens sparsify"),
    "k-by-magnitude": (lambda: with_k(None), "saelens"),
    "topk-transcoder": (lambda: usual(unsup.TopK(K), n_out=N_IN), "saelens sparsify"),
    "topk-skip": (lambda: usual(unsup.TopK(K), n_out=N_IN, skip=True), "saelens sparsify"),
    "topk-wider": (lambda: usual(unsup.TopK(K), n_out=5), "saelens"),
    "topk-wider-skip": (lambda: usual(unsup.TopK(K), n_out=5, skip=True), "saelens"),
    "relu-square": (lambda: usual(unsup.ReLU(0.1), n_out=N_IN), "saelens"),
    "gated-square": (lambda: usual(unsup.Gated(0.1), n_out=N_IN), "saelens"),
    "not-centred": (lambda: of_layers(unsup.TopK(K)), "saelens sparsify"),
    "relu-transcoder": (lambda: usual(unsup.ReLU(0.1), n_out=5), "saelens"),
    "relu-skip": (lambda: usual(unsup.ReLU(0.1), n_out=5, skip=True), "saelens"),
    "jumprelu-transcoder": (lambda: usual(unsup.JumpReLU(0.1), n_out=5), "saelens"),
    "batch-topk-skip": (lambda: batch_topk(n_out=N_IN, skip=True), "saelens"),
    "centred-relu-skip": (lambda: centred_with_skip(unsup.ReLU(0.1)), "saelens"),
    "centred-topk-skip": (lambda: centred_with_skip(unsup.TopK(K)), "saelens sparsify"),
}
CASES = [(name, format) for name, (_, formats) in MODELS.items() for format in formats.split()]


def assert_gives(model, codes, output, x=X):
    assert 0 < np.count_nonzero(codes) < codes.size
    np.testing.assert_allclose(model.encode(x), codes, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model(x), output, rtol=1e-4, atol=1e-4)
