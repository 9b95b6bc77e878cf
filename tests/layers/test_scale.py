import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X = normal(2, 5, 3)


def test_output_and_gradients():
    assert_agrees(sn.Scale(3, jnp.tanh), lambda p, x: np.tanh(x @ np.diag(p["weight"]) + p["bias"]), X)


def test_it_starts_as_the_identity():
    layer = sn.f16(sn.Scale(3, bias=False))
    assert layer.bias is None
    np.testing.assert_array_equal(layer(X.astype(np.float16)), X.astype(np.float16), strict=True)


def test_mistakes():
    with pytest.raises(ValueError, match=r"Scale\(3\) needs 3 features"):
        sn.Scale(3)(X[..., :1])
    with pytest.raises(TypeError, match="bare array"):
        sn.Scale.from_weights(normal(3))
