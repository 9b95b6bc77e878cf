import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal, randomised

# As many batch items as heads, so that a mask put on the wrong axis would still broadcast.
X = normal(2, 3, 4)


def attention(p, x, context, values, allowed=True):
    def project(name, x):
        return x @ p[f"{name}.weight"] + p.get(f"{name}.bias", 0)

    q, k, v = project("query", x), project("key", context), project("value", values)
    allowed, heads = np.broadcast_to(allowed, (2, 2, x.shape[1], context.shape[1])), []
    for head, part in enumerate((slice(0, 2), slice(2, 4))):
        weights = np.exp(q[..., part] @ k[..., part].swapaxes(1, 2) / np.sqrt(2)) * allowed[:, head]
        heads.append(weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v[..., part])
    return project("output", np.concatenate(heads, -1))


def test_cross_attention():
    layer = sn.MultiHeadAttention(4, 2, n_context=3, n_values=6)
    assert_agrees(layer, attention, X, normal(2, 5, 3, seed=7), normal(2, 5, 6, seed=8))


def test_causal_self_attention_without_bias():
    layer = sn.MultiHeadAttention(4, 2, causal=True, bias=False)
    assert len(sn.params(layer)) == 4
    assert_agrees(layer, lambda p, x: attention(p, x, x, x, np.tri(3)), X)


@pytest.mark.parametrize("shape", [(3, 3), (2, 1, 3), (2, 2, 3, 3)])
def test_masks_with_a_row_that_sees_nothing(shape):
    mask = normal(*shape, seed=4) > -0.5
    mask.reshape(-1, 3)[0] = False
    allowed = (mask[:, None] if mask.ndim == 3 else mask) * np.tri(3)
    assert_agrees(
        sn.MultiHeadAttention(4, 2),
        lambda p, x: attention(p, x, x, x, allowed),
        X,
        call=lambda layer, x: layer(x, mask=mask, causal=True),
    )


def test_dropout_acts_on_the_weights():
    layer = sn.MultiHeadAttention(4, 2, dropout=0.5)
    call = jax.jit(lambda layer: sn.apply(layer, X, return_weights=True))
    (_, plain), _ = call(layer)
    (_, dropped), advanced = call(sn.trainmode(layer))
    assert set(np.round(np.asarray(dropped) / np.asarray(plain), 4).ravel()) == {0, 2}
    assert not np.array_equal(call(advanced)[0][1], dropped)


def test_large_scores_in_half_precision():
    y, _ = jax.jit(sn.apply)(sn.f16(sn.MultiHeadAttention(4, 2)), (1000 * X).astype(np.float16))
    assert y.dtype == jnp.float16
    assert np.isfinite(np.asarray(y)).all()


def test_from_weights_ties():
    a, b = sn.Param(normal(4, 6)), sn.Param(normal(4, 2))
    layer = sn.MultiHeadAttention.from_weights(a, a, b, b.T, (False, False, False, True), heads=2)
    assert list(sn.params(layer)) == ["query.weight", "value.weight", "output.bias"]
    assert jax.eval_shape(sn.apply, layer, X)[0].shape == X.shape
    with pytest.raises(ValueError, match="MultiHeadAttention.*equal outputs"):
        sn.MultiHeadAttention.from_weights(a, b, b, b.T, heads=2)
    with pytest.raises(TypeError, match="bare array"):
        sn.MultiHeadAttention.from_weights(a, a.value, b, b.T, heads=2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"context": X[..., :3]}, ValueError, "context of shape"),
        ({"context": X[:1]}, ValueError, "one batch size"),
        ({"mask": np.zeros((3, 3))}, TypeError, "boolean"),
        ({"mask": np.ones((2, 3), bool)}, ValueError, "For padding"),
        ({"context": X[:, :2], "causal": True}, ValueError, "3 queries to 2 keys"),
        ({"key": X}, TypeError, "context="),
    ],
)
def test_mistakes(arguments, error, message):
    layer = sn.MultiHeadAttention(4, 2)
    with pytest.raises(error, match=f"MultiHeadAttention.*{message}"):
        jax.eval_shape(lambda: layer(X, **arguments))


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="4 features cannot be divided among 3 heads"):
        sn.MultiHeadAttention(4, 3)


@pytest.mark.parametrize("x", [X, X[0], np.stack([X, -X])], ids=["batch", "no batch", "two batch axes"])
def test_asking_for_the_weights_does_not_change_the_output(x):
    layer = randomised(sn.MultiHeadAttention(4, 2))
    mask = np.array([[False, False, False], [True, False, True], [True, True, False]])
    plain, (with_weights, _) = jax.jit(lambda m: (m(x, mask=mask), m(x, mask=mask, return_weights=True)))(layer)
    np.testing.assert_allclose(plain, with_weights, atol=1e-5)


def test_float64_keeps_its_digits():
    with jax.enable_x64():
        layer, x = sn.f64(sn.MultiHeadAttention(4, 2)), X.astype(float)
        parameters = {path: np.asarray(array) for path, array in sn.params(layer).items()}
        np.testing.assert_allclose(jax.jit(sn.apply)(layer, x)[0], attention(parameters, x, x, x), atol=1e-12)


def test_a_projection_can_be_replaced_by_any_layer():
    layer = sn.MultiHeadAttention(4, 2)
    wrapped = sn.replace(layer, "query", sn.Chain(layer.query))
    np.testing.assert_allclose(*jax.jit(lambda: (wrapped(X), layer(X)))(), atol=1e-6)
