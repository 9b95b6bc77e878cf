import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy.special import expit

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal
from tests.models import assert_same

X, H, C = normal(2, 5, 3), normal(2, 4, seed=5), normal(2, 4, seed=6)


def rnn(p, x, h):
    return (np.tanh(x @ p["input_weight"] + h @ p["hidden_weight"] + p.get("bias", 0)),)


def lstm(p, x, h, c):
    a = x @ p["input_weight"] + h @ p["hidden_weight"] + p.get("bias", 0)
    c = expit(a[:, 4:8]) * c + expit(a[:, :4]) * np.tanh(a[:, 8:12])
    return expit(a[:, 12:]) * np.tanh(c), c


def gru(p, x, h):
    a, b = x @ p["input_weight"] + p.get("bias", 0), h @ p["hidden_weight"]
    reset, update = expit(a + b)[:, :4], expit(a + b)[:, 4:8]
    candidate = np.tanh(a[:, 8:] + reset * (b[:, 8:] + p.get("hidden_bias", 0)))
    return (candidate + update * (h - candidate),)


def unrolled(step, p, x, *state):
    """The outputs, followed along the time axis by the final state."""
    p, outputs = {path.removeprefix("cell."): array for path, array in p.items()}, []
    for t in range(x.shape[1]):
        state = step(p, x[:, t], *state)
        outputs.append(state[0])
    return np.stack([*outputs, *state], 1)


families = pytest.mark.parametrize(
    ("layer", "cell", "step", "state"),
    [(sn.RNN, sn.RNNCell, rnn, (H,)), (sn.LSTM, sn.LSTMCell, lstm, (H, C)), (sn.GRU, sn.GRUCell, gru, (H,))],
    ids=["RNN", "LSTM", "GRU"],
)


@families
def test_a_sequence_from_a_given_state(layer, cell, step, state):
    def call(layer, x, *state):
        outputs, final = layer(x, state if len(state) == 2 else state[0], return_state=True)
        return jnp.concatenate([outputs, jnp.stack(jax.tree.leaves(final), 1)], 1)

    assert_agrees(layer(3, 4), lambda *args: unrolled(step, *args), X, *state, call=call)


@families
def test_reversed_without_bias_from_zeros(layer, cell, step, state):
    model = layer(3, 4, bias=False, reverse=True)
    assert list(sn.params(model)) == ["cell.input_weight", "cell.hidden_weight"]
    assert_agrees(model, lambda p, x: unrolled(step, p, x[:, ::-1], *np.zeros_like(state))[:, 4::-1], X)


@families
def test_one_step(layer, cell, step, state):
    def call(cell, x, *state):
        return jnp.stack(jax.tree.leaves(cell(x, state if len(state) == 2 else state[0])), 1)

    assert_agrees(cell(3, 4), lambda p, x, *state: unrolled(step, p, x[:, None], *state), X[:, 0], *state, call=call)


@families
def test_dtypes_are_promoted(layer, cell, step, state):
    model = sn.bf16(layer(3, 4))
    for dtype in (jnp.bfloat16, jnp.float32):
        assert jax.eval_shape(sn.apply, model, X.astype(dtype))[0].dtype == dtype


@families
def test_from_weights_ties(layer, cell, step, state):
    first = cell(3, 4)
    both = sn.Group(a=first, b=layer.from_weights(first.input_weight, first.hidden_weight, first.bias))
    assert len(sn.ties(both)) == 3
    with pytest.raises(TypeError, match="bare array"):
        cell.from_weights(first.input_weight, first.hidden_weight.value)
    with pytest.raises(ValueError, match=f"{cell.__name__}.*columns"):
        cell.from_weights(first.input_weight.T, first.hidden_weight)


def test_a_sparse_reservoir_with_one_initial_state_for_the_batch():
    coupling = np.diag(np.float32([0.5, -1, 2]), 1)
    sparse = BCOO((np.float32([0.5, -1, 2]), np.argwhere(coupling)), shape=(4, 4))
    model = sn.RNN.from_weights(sn.Param(normal(3, 4)), sn.Param(sparse), False)
    expected = unrolled(rnn, {"input_weight": normal(3, 4), "hidden_weight": coupling}, X, H[0])[:, :5]
    np.testing.assert_allclose(jax.jit(sn.apply)(model, X, H[0])[0], expected, atol=1e-5)


def test_hidden_init():
    cell = sn.RNNCell(3, 4, init=jax.nn.initializers.ones, hidden_init=jax.nn.initializers.zeros)
    assert np.asarray(cell.input_weight).all()
    assert not np.asarray(cell.hidden_weight).any()


def test_mistakes():
    def trace(layer, *args):
        return jax.eval_shape(sn.apply, layer, *args)

    with pytest.raises(ValueError, match=r"GRU\(3, 4\) needs 3 features"):
        trace(sn.GRU(3, 4), H)
    with pytest.raises(ValueError, match="batch, time, features"):
        trace(sn.GRU(3, 4), X[0, 0])
    with pytest.raises(ValueError, match=r"state of shape \(2, 4\)"):
        trace(sn.RNN(3, 4), X, H[:, :1])
    with pytest.raises(TypeError, match=r"pair \(h, c\)"):
        trace(sn.LSTM(3, 4), X, H)


@pytest.mark.parametrize("reverse", [False, True])
def test_state_in_the_activation_advances_as_in_a_loop_over_the_cell(reverse):
    layer = sn.trainmode(sn.RNN(3, 4, sn.Chain(sn.BatchNorm(4, jnp.tanh), sn.Dropout(0.5)), reverse=reverse))
    outputs, advanced = jax.jit(sn.apply)(layer, X, H)
    cell, h = layer.cell, H
    for t in range(5)[:: -1 if reverse else 1]:
        (y, h), cell = jax.jit(sn.apply)(cell, X[:, t], h)
        np.testing.assert_allclose(outputs[:, t], y, atol=1e-3)
    assert_same(advanced.cell, cell, atol=1e-3)
    assert len({(np.asarray(outputs[:, t]) == 0).tobytes() for t in range(5)}) > 1
    with pytest.raises(RuntimeError, match="sn.apply"):
        jax.eval_shape(lambda x: layer(x), X)


def test_state_in_the_activation_does_not_widen_the_output():
    layer = sn.bf16(sn.RNN(3, 4, sn.Dropout(0.5)))
    assert jax.eval_shape(sn.apply, layer, X.astype(jnp.bfloat16))[0].dtype == jnp.bfloat16
