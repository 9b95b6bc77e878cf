import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([2, 0], 3),
        (np.array([2, 0]), np.int64(3)),
        (np.array([2**40, -5]), [-5, 0, 2**40]),
        (["eel", "cat"], ["cat", "dog", "eel"]),
        (np.array(["eel", "cat"]), np.array(["cat", "dog", "eel"])),
        (["1", 1], [1, None, "1"]),
        ([(1, 1), (0, 0)], [(0, 0), (0, 1), (1, 1)]),
        (["c", "a"], "abc"),
    ],
)
def test_there_and_back(labels, classes):
    hot = sn.onehot(labels, classes)
    np.testing.assert_array_equal(hot, np.float32([[0, 0, 1], [1, 0, 0]]), strict=True)
    assert sn.onecold(hot, classes).tolist() == list(labels)


def test_shapes_and_dtype():
    assert sn.onehot("b", "abc").tolist() == [0, 1, 0]
    assert sn.onehot([], 3).shape == (0, 3)
    assert sn.onehot(jnp.zeros((2, 4), int), 3, dtype=bool).shape == (2, 4, 3)
    assert sn.onecold(np.array([1, 1 + 1e-12])) == 1


@pytest.mark.parametrize(("labels", "classes"), [([3], 3), ([-1], 3), ([0.5], 3), (["ab"], "abc"), ([None], 3)])
def test_an_unknown_label_raises(labels, classes):
    with pytest.raises(ValueError, match=f"label {labels[0]!r} is not among"):
        sn.onehot(labels, classes)


def test_under_jit():
    hot = jax.jit(lambda labels: sn.onehot(labels, [7, 5]))(np.array([5, 6]))
    np.testing.assert_array_equal(hot, [[0, 1], [np.nan, np.nan]])
    assert jax.jit(lambda scores: sn.onecold(scores, [7, 5]))(np.eye(2)).tolist() == [7, 5]
    with pytest.raises(TypeError, match="must be numbers"):
        jax.jit(lambda scores: sn.onecold(scores, "ab"))(np.eye(2))


def test_mistakes():
    with pytest.raises(ValueError, match="distinct"):
        sn.onehot([1], [1, 1])
    with pytest.raises(TypeError, match="sorted"):
        sn.onehot(["a"], {"a", "b"})
    with pytest.raises(ValueError, match="3 classes on the last axis"):
        sn.onecold(np.eye(2), 3)
    with pytest.raises(ValueError, match="NaN"):
        sn.onecold(np.array([0, np.nan]))


def test_classes_are_not_wrapped_around_under_jit():
    with pytest.raises(ValueError, match="must fit int32"):
        jax.jit(lambda labels: sn.onehot(labels, [2**32, 1]))(np.array([0]))
