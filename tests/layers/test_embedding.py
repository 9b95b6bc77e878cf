import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal

TOKENS = np.array([[0, 4, 4], [2, 0, 1]])


def test_a_tied_head_sums_both_gradients():
    embed = sn.Embedding(5, 3)
    assert_agrees(
        sn.Chain(embed=embed, head=embed.transposed()),
        lambda p: np.eye(5)[TOKENS] @ p["embed.weight"] @ p["embed.weight"].T + p["head.bias"],
        call=lambda model: model(TOKENS),
    )


@pytest.mark.parametrize("index", [-1, 5, 2**32])
def test_an_index_outside_the_table_raises(index):
    with pytest.raises(IndexError, match=rf"Embedding\(5, 3\).*{index}"):
        sn.Embedding(5, 3)(np.array([0, index]))


@pytest.mark.parametrize("cast", [sn.f32, sn.bf16])
def test_under_jit_it_gives_nan(cast):
    embed = cast(sn.Embedding(5, 3))
    y, _ = jax.jit(sn.apply)(embed, np.array([-1, 4, 5]))
    assert y.dtype == embed.weight.dtype
    assert np.isnan(np.asarray(y, float)).tolist() == [[True] * 3, [False] * 3, [True] * 3]


def test_narrow_indices_into_a_long_table(device):
    table = normal(300, 2)
    y = sn.to(sn.Embedding.from_weights(sn.Param(table)), device)(np.uint8([255, 0]))
    np.testing.assert_array_equal(y, table[[255, 0]])
    assert y.devices() == {device}


def test_mistakes():
    with pytest.raises(TypeError, match="integer indices"):
        sn.Embedding(5, 3)(jnp.asarray([1.0]))
    with pytest.raises(TypeError, match="bare array"):
        sn.Embedding.from_weights(normal(5, 3))
