import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X = normal(3, 5, 4)


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def grouped(x):
    return np.concatenate([standard(x[..., :2], (1, 2)), standard(x[..., 2:], (1, 2))], -1)


CASES = {
    "batch": (lambda **kw: sn.BatchNorm(4, **kw), lambda x: standard(x, (0, 1))),
    "instance": (lambda **kw: sn.InstanceNorm(4, affine=True, **kw), lambda x: standard(x, 1)),
    "group": (lambda **kw: sn.GroupNorm(4, 2, **kw), grouped),
    "layer": (lambda **kw: sn.LayerNorm(4, **kw), lambda x: standard(x, 2)),
    "layer over two axes": (lambda **kw: sn.LayerNorm((5, 4), **kw), lambda x: standard(x, (1, 2))),
    "rms": (lambda **kw: sn.RMSNorm(4, **kw), lambda x: x / np.sqrt((x**2).mean(2, keepdims=True))),
}
every_norm = pytest.mark.parametrize(("build", "formula"), CASES.values(), ids=CASES)
apply = jax.jit(sn.apply)


@every_norm
def test_output_and_gradients(build, formula):
    assert_agrees(
        sn.trainmode(build(activation=jnp.tanh, bias=True)),
        lambda p, x: np.tanh(formula(x) * p["weight"] + p["bias"]),
        X,
        call=lambda layer, x: sn.apply(layer, x)[0],
    )


@every_norm
def test_half_precision_has_wide_statistics(build, formula):
    x = (1000 * X).astype(np.float16)  # Its squares overflow float16.
    y, layer = apply(sn.trainmode(sn.f16(build(bias=False))), x)
    assert y.dtype == jnp.float16
    assert layer.bias is None
    np.testing.assert_allclose(y, formula(x.astype(float)), atol=3e-3)


@every_norm
def test_a_wrong_shape_names_the_layer(build, formula):
    layer = build()
    with pytest.raises(ValueError, match=rf"{type(layer).__name__}\(.*\(3, 5, 1\)"):
        layer(X[..., :1])


@pytest.mark.parametrize("cls", [sn.BatchNorm, sn.InstanceNorm, sn.GroupNorm, sn.LayerNorm, sn.RMSNorm])
def test_from_weights(cls):
    extra = {"groups": 2} if cls is sn.GroupNorm else {}
    gain = sn.Param(np.ones(4, np.float32))
    assert sn.ties(sn.Group(gain=gain, norm=cls.from_weights(gain, **extra))) == [["gain", "norm.weight"]]
    with pytest.raises(TypeError, match="bare array"):
        cls.from_weights(np.ones(4), **extra)
    with pytest.raises(ValueError, match="bias"):
        cls.from_weights(gain, sn.Param(np.ones(1, np.float32)), **extra)


def test_running_statistics_are_unbiased_and_used_in_test_mode():
    _, layer = apply(sn.trainmode(sn.BatchNorm(4)), X)
    mean, var = 0.1 * X.mean((0, 1)), 0.9 + 0.1 * X.var((0, 1), ddof=1)
    np.testing.assert_allclose(layer.running_mean, mean, atol=1e-6)
    np.testing.assert_allclose(layer.running_var, var, atol=1e-6)
    assert list(sn.params(layer)) == ["weight", "bias"]
    assert_agrees(sn.testmode(layer), lambda p, x: (x - mean) / np.sqrt(var + 1e-5) * p["weight"] + p["bias"], X)


def test_instance_statistics_are_averaged_over_the_batch():
    assert not jax.tree.leaves(sn.InstanceNorm(4))
    _, layer = apply(sn.trainmode(sn.InstanceNorm(4, track_stats=True, momentum=1)), X)
    np.testing.assert_allclose(layer.running_var, X.var(1, ddof=1).mean(0), atol=1e-6)


def test_without_running_statistics_test_mode_uses_the_batch():
    assert_agrees(sn.BatchNorm(4, affine=False, track_stats=False), lambda p, x: standard(x, (0, 1)), X)


@pytest.mark.parametrize("cast", [sn.f16, sn.bf16])
def test_running_statistics_stay_float32(cast):
    y, layer = jax.eval_shape(sn.apply, sn.trainmode(cast(sn.BatchNorm(4))), X)
    assert y.dtype == layer.running_mean.dtype == layer.running_var.dtype == jnp.float32
    assert layer.weight.dtype.itemsize == 2


def test_a_large_mean_does_not_swamp_the_variance():
    y, _ = apply(sn.LayerNorm(2), np.array([[9999, 10001]]))
    np.testing.assert_allclose(y, [[-1, 1]], atol=1e-4)


def test_the_input_moves_to_the_statistics(device):
    layer = sn.to(sn.BatchNorm(4, affine=False), device)
    assert layer(sn.cpu(X)).devices() == {device}


def test_mistakes():
    training = sn.trainmode(sn.BatchNorm(4))
    with pytest.raises(ValueError, match="more than one value per channel"):
        sn.apply(training, X[0, :1])
    with pytest.raises(RuntimeError, match="sn.apply"):
        jax.eval_shape(lambda x: training(x), X)
    with pytest.raises(ValueError, match=r"InstanceNorm\(4\).*\*size"):
        sn.InstanceNorm(4)(X[0])
    with pytest.raises(ValueError, match=r"GroupNorm\(32, groups=8\)"):
        sn.GroupNorm(8, 32)
    with pytest.raises(ValueError, match="6 channels cannot be divided into 4"):
        sn.GroupNorm(6, 4)
    with pytest.raises(ValueError, match="momentum"):
        sn.BatchNorm(4, momentum=2)
    with pytest.raises(ValueError, match="affine=True"):
        sn.InstanceNorm(4, init=jax.nn.initializers.zeros)


@every_norm
@pytest.mark.parametrize(
    ("inputs", "weights"), [("bfloat16", "float32"), ("float16", "float32"), ("bfloat16", "float16")]
)
def test_mixed_precision_returns_the_inputs_dtype(build, formula, inputs, weights):
    x = (100 * X + 300).astype(jnp.dtype(inputs))
    y, layer = apply(sn.trainmode(sn.to(build(), dtype=jnp.dtype(weights))), x)
    assert y.dtype == inputs
    np.testing.assert_allclose(np.asarray(y, float), formula(x.astype(float)), rtol=jnp.finfo(y.dtype).eps, atol=1e-4)
    if isinstance(layer, sn.BatchNorm):
        assert layer.running_var.dtype == jnp.float32
        np.testing.assert_allclose(layer.running_var, 0.9 + 0.1 * x.astype(float).var((0, 1), ddof=1), rtol=1e-5)
        assert jax.eval_shape(sn.apply, sn.testmode(layer), x)[0].dtype == inputs


def test_an_argument_that_has_no_effect_is_reported():
    with pytest.warns(UserWarning, match="momentum=0.5.*track_stats=True"):
        sn.InstanceNorm(4, momentum=0.5)
    with pytest.warns(UserWarning, match="bias=True.*affine=True"):
        sn.RMSNorm(4, affine=False, bias=True)
