import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X, Y = normal(2, 3), normal(2, 3, seed=5)


def three():
    return [sn.Dense(3, 3, bias=False) for _ in range(3)]


def outputs(p, x):
    return [x @ weight for weight in p.values()]


@pytest.mark.parametrize(
    ("connection", "formula"),
    [
        (jnp.add, sum),
        (jnp.concatenate, np.hstack),
        (functools.partial(jnp.stack, axis=0), np.array),
        (lambda a, b, c: a * b - c, lambda ys: ys[0] * ys[1] - ys[2]),
    ],
)
def test_parallel(connection, formula):
    assert_agrees(sn.Parallel(connection, *three()), lambda p, x: formula(outputs(p, x)), X)


def test_parallel_with_several_inputs():
    each = sn.Parallel(jnp.subtract, jnp.square, jnp.negative)
    np.testing.assert_allclose(each(X, Y), X**2 + Y, atol=1e-6)
    np.testing.assert_allclose(each((X, Y)), X**2 + Y, atol=1e-6)
    np.testing.assert_allclose(sn.Parallel(jnp.subtract, jnp.square)(X, Y), X**2 - Y**2, atol=1e-6)


def test_skip_connection():
    assert_agrees(sn.SkipConnection(three()[0]), lambda p, x: outputs(p, x)[0] + x, X)
    assert_agrees(sn.SkipConnection(three()[0], jnp.concatenate), lambda p, x: np.hstack([*outputs(p, x), x]), X)


def test_maxout():
    assert_agrees(sn.Maxout(*three()), lambda p, x: np.max(outputs(p, x), 0), X)


def test_paths_on_two_devices_meet(device):
    layer = three()[0]
    y = sn.SkipConnection(sn.to(layer, device))(sn.cpu(X))
    assert y.devices() == {device}
    np.testing.assert_allclose(y, X @ np.asarray(layer.weight) + X, atol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sn.Parallel(jnp.add, *three())(X, Y), "Parallel has 3 layers but got 2 inputs"),
        (lambda: sn.Parallel(jnp.add, jnp.asarray)(X, X[:, :2]), "Parallel cannot add"),
        (lambda: sn.Parallel(jnp.add, jnp.asarray)(X, X[0]), "Parallel cannot add"),
        (lambda: sn.Parallel(jnp.add), "at least one layer"),
        (lambda: sn.SkipConnection(lambda x: x[:, :1])(X), r"SkipConnection.*\(2, 1\), \(2, 3\)"),
        (lambda: sn.Maxout(jnp.asarray, lambda x: x[:, :1])(X), "Maxout needs one shape"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("container", [sn.Split, sn.Maxout, functools.partial(sn.Parallel, jnp.add)])
def test_state_in_every_branch_advances(container):
    shared = sn.BatchNorm(3, momentum=0.5)
    _, model = jax.jit(sn.apply)(sn.trainmode(container(shared, sn.BatchNorm(3, momentum=0.5), shared)), X)
    np.testing.assert_allclose(model[0].running_mean, 0.75 * X.mean(0), atol=1e-6)
    np.testing.assert_allclose(model[1].running_mean, 0.5 * X.mean(0), atol=1e-6)
