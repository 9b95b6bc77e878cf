"""Every layer survives a move, a cast, the flat vector and a file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import normal, randomised
from tests.models import assert_same

ROWS, SEQUENCES, IMAGES = normal(2, 4), normal(2, 3, 4), normal(2, 4, 4, 4)


def dense():
    return sn.Dense(4, 4, jnp.tanh)


def tied_convolutions():
    encoder = sn.Conv((2, 2), 4, 4, table=sn.random_table(4, 4, 2))
    return sn.Chain(encoder, encoder.transposed(bias=False))


# How to build each layer, and an input. Those without one are not callable.
LAYERS = {
    "AdaptiveMaxPool": (lambda: sn.AdaptiveMaxPool((3, 2)), IMAGES),
    "AdaptiveMeanPool": (lambda: sn.AdaptiveMeanPool(3), IMAGES),
    "Adopt": (lambda: sn.Adopt(dict.fromkeys("ab", jnp.ones(4))), None),
    "BatchNorm": (lambda: sn.BatchNorm(4, jax.nn.relu), ROWS),
    "Bilinear": (lambda: sn.Bilinear(4, 4, 2), ROWS),
    "Chain": (tied_convolutions, IMAGES),
    "Conv": (lambda: sn.Conv((2, 2), 4, 2, jax.nn.relu, padding=[(1, 0), 1], groups=2), IMAGES),
    "ConvTranspose": (lambda: sn.ConvTranspose(2, 4, 2, bias=False, stride=2, dilation=2), SEQUENCES),
    "Dense": (dense, ROWS),
    "Dropout": (lambda: sn.Dropout(0.5), ROWS),
    "Embedding": (lambda: sn.Embedding(4, 4), np.array([[0, 3]], np.int32)),
    "GRU": (lambda: sn.GRU(4, 4, reverse=True), SEQUENCES),
    "GRUCell": (lambda: sn.GRUCell(4, 4), ROWS),
    "GlobalMaxPool": (sn.GlobalMaxPool, IMAGES),
    "GlobalMeanPool": (sn.GlobalMeanPool, IMAGES),
    "Group": (lambda: sn.Group(first=dense(), second=dense()), None),
    "GroupNorm": (lambda: sn.GroupNorm(4, 2), IMAGES),
    "InstanceNorm": (lambda: sn.InstanceNorm(4, affine=True, track_stats=True), IMAGES),
    "LSTM": (lambda: sn.LSTM(4, 4), SEQUENCES),
    "LSTMCell": (lambda: sn.LSTMCell(4, 4), ROWS),
    "LayerNorm": (lambda: sn.LayerNorm(4), ROWS),
    "MaxPool": (lambda: sn.MaxPool(2), IMAGES),
    "Maxout": (lambda: sn.Maxout(dense(), dense()), ROWS),
    "MeanPool": (lambda: sn.MeanPool((3, 2), stride=1, padding=[(1, 0), 1]), IMAGES),
    "MoveTo": (lambda: sn.MoveTo("cpu"), ROWS),
    "MultiHeadAttention": (lambda: sn.MultiHeadAttention(4, 2, causal=True, dropout=0.1), SEQUENCES),
    "ODE": (lambda: sn.ODE(dense(), [0.5], solver="euler", step=0.25), ROWS),
    "Parallel": (lambda: sn.Parallel(jnp.concatenate, dense(), dense()), ROWS),
    "PixelShuffle": (lambda: sn.PixelShuffle(2), IMAGES),
    "RMSNorm": (lambda: sn.RMSNorm(4), ROWS),
    "RNN": (lambda: sn.RNN(4, 4), SEQUENCES),
    "RNNCell": (lambda: sn.RNNCell(4, 4), ROWS),
    "Remat": (lambda: sn.Remat(dense()), ROWS),
    "Scale": (lambda: sn.Scale(4), ROWS),
    "SkipConnection": (lambda: sn.SkipConnection(dense()), ROWS),
    "Split": (lambda: sn.Split(dense(), sn.flatten), ROWS),
    "Upsample": (lambda: sn.Upsample(2, mode="linear"), IMAGES),
}


def test_no_exported_layer_is_missing():
    exported = {name: getattr(sn, name) for name in sn.__all__}
    modules = {name for name, value in exported.items() if isinstance(value, type) and issubclass(value, sn.Module)}
    assert modules - {"Module"} == set(LAYERS)


@pytest.mark.parametrize("name", LAYERS)
def test_move_cast_destructure_save_and_load(name, device, tmp_path):
    build, x = LAYERS[name]
    layer = randomised(build())
    assert type(layer) is getattr(sn, name)

    moved = sn.to(layer, device)
    half = sn.f16(moved)
    assert all(array.dtype == jnp.float16 for array in sn.params(half).values())
    vector, rebuild = sn.destructure(half)
    assert vector.size == sum(array.size for array in sn.params(layer).values())
    rebuilt = rebuild(np.asarray(vector))
    sn.save(tmp_path / "layer.safetensors", rebuilt)
    loaded, filled = (sn.load(tmp_path / "layer.safetensors", like) for like in (None, moved))

    assert_same(moved, layer)
    for copy in (rebuilt, loaded, filled):
        assert_same(copy, half)
        assert sn.ties(copy) == sn.ties(layer)
    for copy in (moved, half, rebuilt, filled):
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(copy))

    if x is not None:
        call = jax.jit(lambda layer, x: layer(x))
        found, expected = call(filled, sn.f16(x)), call(layer, x)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert a.dtype == jnp.float16
            np.testing.assert_allclose(a, b, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", [name for name, (_, x) in LAYERS.items() if x is not None and name != "ODE"])
def test_export_with_any_batch_size(name):
    build, x = LAYERS[name]
    assert_exports(sn.trainmode(randomised(build())), x)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [sn.Conv((3, 3), 4, 1, padding="same"), sn.GlobalMaxPool()],
        lambda: [sn.Conv((1, 5), 4, 2, padding="same"), sn.MaxPool(3, stride=1), sn.Upsample(2), sn.flatten],
    ],
)
def test_export_of_the_other_ways_through_convolution_and_pooling(layers):
    assert_exports(sn.Chain(*layers()), IMAGES)


def assert_exports(layer, x):
    def call(x):
        y, changed = sn.apply(layer, x)
        return y, jax.tree.leaves(changed)

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, ...", like=x.shape), x.dtype)
    exported = jax.export.export(jax.jit(call))(any_batch)
    larger = np.concatenate([x, x[::-1], x[:1]])
    for a, b in zip(jax.tree.leaves(exported.call(larger)), jax.tree.leaves(jax.jit(call)(larger)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("first", [lambda: sn.GRUCell(4, 4), lambda: sn.Split(jnp.sin, jnp.cos)])
def test_a_tuple_of_outputs_is_not_stacked_in_silence(first):
    model = sn.Chain(first(), sn.Dense(4, 2))
    with pytest.warns(UserWarning, match="tuple of 2"):
        jax.eval_shape(sn.apply, model, ROWS)
