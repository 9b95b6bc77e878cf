"""Nothing is shared by accident: between threads, an ensemble's members, or with the caller's NumPy arrays."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit.core.arrays import host_buffer


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_threads_draw_different_weights(threads):
    built = threads.map(lambda _: [sn.Dense(2, 2) for _ in range(40)], range(4))
    assert len({np.asarray(layer.weight).tobytes() for layers in built for layer in layers}) == 160


def test_threads_see_one_set_of_parameters_in_a_model_from_jax(threads):
    template = sn.Chain(*[sn.Dense(1, 1) for _ in range(30)])
    for _ in range(30):
        model = jax.tree.map(lambda array: array, template)
        firsts = list(threads.map(lambda _: model[0], range(4)))  # noqa: B023
        assert len(jax.tree.leaves(sn.Group(firsts=firsts, whole=model))) == 60


@pytest.mark.parametrize("build", [lambda: sn.Dense(2, 2), lambda: sn.Dropout(0.5), lambda: sn.GRUCell(2, 2)])
def test_members_that_are_built_under_vmap_without_a_key_differ(build):
    ensemble = jax.vmap(jax.vmap(lambda _: build()))(jnp.zeros((2, 3)))
    values = np.hstack([leaf.reshape(6, -1) for leaf in jax.tree.leaves(ensemble)])
    assert len(np.unique(values, axis=0)) == 6


@pytest.mark.parametrize("repeat", [jax.jit, lambda f: jax.jit(jax.vmap(f)), lambda f: lambda xs: jax.lax.map(f, xs)])
def test_a_layer_that_is_built_in_compiled_code_needs_a_key(repeat):
    with pytest.raises(RuntimeError, match="built without key="):
        repeat(lambda _: sn.Dense(2, 2))(jnp.arange(2))
    assert repeat(lambda n: sn.Dense(2, 2, key=jax.random.key(n.sum())))(jnp.arange(2)).weight.any()


def test_a_layer_whose_draw_is_never_used_needs_no_key():
    assert jax.eval_shape(lambda: sn.Dense(2, 3)).weight.shape == (2, 3)
    assert jax.jit(lambda x: sn.Dropout(0.5)(x))(1.0) == 1


def aligned_ones(*shape):
    """JAX reads such an array in place."""
    array = host_buffer(shape, np.float32)
    array[...] = 1
    return array


@pytest.mark.parametrize("options", [{}, {"devices": jax.devices("cpu")}])
def test_a_step_sees_its_batch_as_it_was_at_the_call(options):
    def loss(m, x):
        return (m["w"] @ m["w"] @ m["w"]).mean() + x.mean()

    trainer = sn.Trainer(loss, {"w": jnp.zeros((512, 512))}, optax.sgd(0.0), **options)
    buffer, losses = aligned_ones(256, 1024), []
    for value in range(6):
        buffer[...] = value
        losses.append(trainer.step(buffer))
    buffer[...] = -1
    assert list(map(float, losses)) == list(range(6))


@pytest.mark.parametrize(
    "keep",
    [
        lambda a: sn.Param(a).value,
        lambda a: sn.cpu(a),
        lambda a: sn.cpu({"w": a})["w"],
        lambda a: sn.Adopt({"w": a}).tree["w"],
        lambda a: sn.Dropout(0.5)(a),
        lambda a: sn.destructure({"w": jnp.zeros(1024)})[1](a)["w"],
        lambda a: sn.destructure({"v": jnp.zeros(1), "w": a}, where="v")[1](jnp.ones(1))["w"],
    ],
)
def test_a_result_does_not_change_with_the_array_that_it_was_made_from(keep):
    array = aligned_ones(1024)
    result = keep(array)
    array[...] = 0
    assert np.asarray(result).all()


@pytest.mark.parametrize(
    "use",
    [
        sn.Param,
        sn.Dense(2, 1),
        lambda a: next(iter(sn.DataLoader(a))),
        lambda a: sn.onehot(a, 2),
        lambda a: sn.from_torch({"weight": a}, sn.Dense(2, 1, bias=False)),
        lambda a: sn.train(lambda m, x: m(x).sum(), sn.Dense(2, 1), [a, a], optax.sgd(0.1)),
    ],
)
def test_a_mask_is_not_dropped(use):
    with pytest.raises(TypeError, match="masked array"):
        use(np.ma.masked_array(np.ones((1, 2), np.float32), [[True, False]]))
