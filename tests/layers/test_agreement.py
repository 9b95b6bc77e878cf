"""The check that the layers' tests share, and proof that it can fail."""

import jax
import numpy as np
import pytest

import sennit as sn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def randomised(layer):
    """The layer with parameters that are neither zeros nor ones, which would hide mistakes."""
    rng = np.random.default_rng(1)
    trained = {id(array) for array in sn.params(layer).values()}
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(np.float32) if id(a) in trained else a, layer)


def assert_agrees(layer, reference, *inputs, call=lambda layer, *inputs: layer(*inputs), tol=2e-4):
    """Compare with `reference(parameters, *inputs)` in float64: the output, and each gradient by differences."""
    layer = randomised(layer)
    parameters = {path: np.asarray(array, float) for path, array in sn.params(layer).items()}
    arrays = {**parameters, **{index: np.asarray(x, float) for index, x in enumerate(inputs)}}

    def expected(arrays):
        return reference({path: arrays[path] for path in parameters}, *(arrays[i] for i in range(len(inputs))))

    cotangent = normal(*expected(arrays).shape, seed=2)

    @jax.jit
    def run(layer, *inputs):
        y, pull_back = jax.vjp(call, layer, *inputs)
        return y, pull_back(cotangent)

    y, (layer_gradient, *input_gradients) = run(layer, *inputs)
    np.testing.assert_allclose(np.asarray(y, float), expected(arrays), rtol=tol, atol=tol, strict=True)
    gradients = {**sn.params(layer_gradient), **dict(enumerate(input_gradients))}
    for name, array in arrays.items():
        step = 1e-6 * normal(*array.shape, seed=3).astype(float)
        change = expected({**arrays, name: array + step}) - expected({**arrays, name: array - step})
        slope = np.sum(np.asarray(gradients[name], float) * step)
        np.testing.assert_allclose(
            slope * 1e6, np.sum(change * cotangent) / 2e-6, rtol=5 * tol, atol=5 * tol, err_msg=f"gradient of {name}"
        )


def dense(p, x):
    return x @ p["weight"] + p["bias"]


def test_a_wrong_output_is_noticed():
    assert_agrees(sn.Dense(3, 2), dense, normal(4, 3))
    with pytest.raises(AssertionError):
        assert_agrees(sn.Dense(3, 2), lambda p, x: x @ p["weight"], normal(4, 3))


def test_a_wrong_gradient_is_noticed():
    with pytest.raises(AssertionError, match="gradient of weight"):
        assert_agrees(sn.Dense(3, 2), dense, normal(4, 3), call=lambda m, x: jax.lax.stop_gradient(m)(x))
