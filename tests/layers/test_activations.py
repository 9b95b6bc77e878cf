import jax
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

X = normal(6, 3)


def shrunk(x, threshold):
    return np.sign(x) * np.maximum(np.abs(x) - threshold, 0)


def test_tanh_shrink():
    assert_agrees(sn.Chain(sn.tanh_shrink), lambda p, x: x - np.sinh(x) / np.cosh(x), X)


def test_soft_shrink_with_a_threshold_for_each_feature():
    thresholds = np.float32([0.1, 0.5, 1])
    assert_agrees(sn.Chain(), lambda p, x, t: shrunk(x, t), X, thresholds, call=lambda _, x, t: sn.soft_shrink(x, t))


def test_soft_shrink_gives_exact_zeros_and_keeps_nan_and_dtype():
    x = np.float16([-0.5, 0.1, 0.5, 2, np.nan])
    np.testing.assert_array_equal(jax.jit(sn.soft_shrink)(x), np.float16([0, 0, 0, 1.5, np.nan]), strict=True)


def test_a_negative_threshold_is_refused():
    with pytest.raises(ValueError, match="negative"):
        sn.soft_shrink(X, -1)
