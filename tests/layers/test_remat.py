import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X = normal(7, 3)


def test_output_and_gradients():
    layer = sn.Remat(sn.Dense(3, 4, jnp.tanh))
    assert_agrees(layer, lambda p, x: np.tanh(x @ p["layer.weight"] + p["layer.bias"]), X)


def test_inner_values_are_not_stored():
    def stored(model):
        pull_back = jax.eval_shape(lambda m, x: jax.vjp(lambda m, x: m(x), m, x)[1], model, X)
        return [leaf.shape for leaf in jax.tree.leaves(pull_back)]

    block = sn.Chain(sn.Dense(3, 4, jnp.tanh), sn.Dense(4, 3))
    assert (7, 4) in stored(block)
    assert (7, 4) not in stored(sn.Remat(block))


@pytest.mark.slow
def test_state_and_dropout_are_those_of_the_layer():
    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return jnp.sum(sn.apply(model, X)[0] ** 3)

    block = sn.trainmode(sn.Chain(sn.Dropout(0.5), sn.BatchNorm(3)))
    for run in (loss, jax.jit(lambda model: sn.apply(model, X))):
        for a, b in zip(jax.tree.leaves(run(sn.Remat(block))), jax.tree.leaves(run(block)), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_flags_are_not_traced():
    layer = sn.Remat(sn.RNN(3, 4))
    outputs, state = jax.eval_shape(lambda x: layer(x, return_state=True), X[None])
    assert (outputs.shape, state.shape) == ((1, 7, 4), (1, 4))


def test_the_input_moves_to_the_layer(device):
    layer = sn.to(sn.Remat(sn.Chain(jnp.tanh, sn.Dense(3, 4))), device)
    assert layer(sn.cpu(X)).devices() == {device}
