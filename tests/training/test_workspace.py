"""A large step on the CPU keeps the memory for its intermediate results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit.cpu import ffi

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or ffi.registers(np.dtype(np.float32)) is None, reason="no workspace here"
)
ROWS = 1 << 17


def loss(model, x):
    return jnp.mean((model(x) - x) ** 2)


def network():
    return sn.Chain(sn.Dense(2, 16, jnp.tanh), *(sn.Dense(16, 16, jnp.tanh) for _ in range(3)), sn.Dense(16, 2))


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 2)).astype(np.float32)


@pytest.mark.slow
def test_steps_on_batches_of_any_size_equal_plain_gradient_descent():
    model = network()
    trainer = sn.Trainer(loss, model, optax.sgd(0.1))
    for x in map(rows, (ROWS, 5, ROWS)):
        value, gradient = jax.jit(jax.value_and_grad(loss))(model, x)
        model = jax.tree.map(lambda weight, slope: weight - 0.1 * slope, model, gradient)
        np.testing.assert_allclose(trainer.step(x), value, rtol=1e-4)
        trainer.restore(trainer.model, trainer.optimizer_state, trainer.steps)
    np.testing.assert_allclose(sn.destructure(trainer.model)[0], sn.destructure(model)[0], atol=1e-5)


@pytest.mark.parametrize("looped", [False, True])
def test_xla_allocates_next_to_nothing_for_each_step(looped):
    x = rows(ROWS)
    engine = sn.train(loss, network(), [x], optax.sgd(0.1)).trainer._engine
    run, arguments = (engine.many, ((x[None],), 1)) if looped else (engine.one, (x,))

    def allocated(carry):
        return run.lower(carry, *arguments).compile().memory_analysis().temp_size_in_bytes

    assert allocated(engine.carry[: engine._state_buffers]) > 32 << 20
    assert allocated(engine.carry) < 4 << 20


def test_no_room_is_kept_for_a_huge_result_that_is_never_formed():
    def loss_with_every_pair(model, x):
        return loss(model, x) + (x[:, None] - x[None])[0, 1, 0]

    trainer = sn.Trainer(loss_with_every_pair, network(), optax.sgd(0.1))
    assert np.isfinite(trainer.step(rows(ROWS)))
    assert sum(buffer.nbytes for buffer in trainer._engine.carry) < 1 << 30
