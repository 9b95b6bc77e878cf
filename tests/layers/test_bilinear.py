import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X, Y = normal(2, 3), normal(2, 4, seed=5)


def bilinear(p, x, y):
    return np.array([[a @ matrix @ b for matrix in np.moveaxis(p["weight"], 2, 0)] for a, b in zip(x, y)])


@pytest.mark.parametrize("call", [lambda m, x, y: m(x, y), lambda m, x, y: m((x, y))], ids=["two", "tuple"])
def test_output_and_gradients(call):
    layer = sn.Bilinear(3, 4, 5, jnp.tanh)
    assert_agrees(layer, lambda p, x, y: np.tanh(bilinear(p, x, y) + p["bias"]), X, Y, call=call)


def test_one_input_is_used_twice():
    assert_agrees(sn.Bilinear.from_weights(sn.Param(normal(3, 3, 2)), False), lambda p, x: bilinear(p, x, x), X)


@pytest.mark.parametrize("inputs", [(Y, X), (X, Y[:1]), ((X, Y, Y),)])
def test_wrong_inputs_name_the_layer(inputs):
    with pytest.raises(ValueError, match=r"Bilinear\(3, 4, 5\)"):
        sn.Bilinear(3, 4, 5)(*inputs)
