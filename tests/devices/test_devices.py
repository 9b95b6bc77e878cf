import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import sennit as sn
from sennit.devices import staging
from tests.models import Counter, assert_same, normal, reconstruction, tied_autoencoder

CPU = jax.devices("cpu")[0]
X = normal(8, 1)


def homes(model):
    return [next(iter(leaf.devices())) for leaf in jax.tree.leaves(model)]


class TwoParts(sn.Module):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, x):
        return self.second(self.first(x))


def first_layer(kind):
    if kind == "sparse":
        return sn.Dense.from_weights(sn.Param(BCOO.fromdense(jnp.array([[0.7]]))))
    return sn.f16(sn.Dense(1, 1)) if kind == "half" else sn.Dense(1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "half", "sparse"])
@pytest.mark.parametrize("join", [lambda a, b: sn.Chain(a, sn.cpu, b), TwoParts])
def test_one_model_on_two_devices(device, kind, join):
    first, second = first_layer(kind), sn.Dense(1, 1)
    model, whole = join(sn.to(first, device), sn.cpu(second)), sn.cpu(sn.Chain(first, second))
    placed = [device, device, CPU, CPU]

    vector, rebuild = sn.destructure(model)
    assert (vector.shape, vector.devices(), homes(rebuild(np.asarray(vector)))) == ((4,), {device}, placed)
    assert_same(rebuild(vector), model)
    np.testing.assert_allclose(rebuild(vector)(X), whole(X), rtol=1e-5)

    gradient, expected = sn.gradient(reconstruction, model, X), sn.destructure(jax.grad(reconstruction)(whole, X))[0]
    assert homes(gradient) == placed
    through_rebuild = jax.grad(lambda v: reconstruction(rebuild(v), X))
    compiled = jax.grad(sn.jit(reconstruction))(model, X)
    for found in (
        rebuild.flatten(gradient),
        through_rebuild(vector),
        sn.jit(through_rebuild)(vector),
        rebuild.flatten(compiled),
    ):
        np.testing.assert_allclose(found, expected, rtol=2e-3)

    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))
    split, single = (sn.train(reconstruction, m, [X] * 4, optimizer).model for m in (model, whole))
    assert homes(split) == placed
    np.testing.assert_allclose(sn.destructure(split)[0], sn.destructure(single)[0], rtol=2e-3)


@pytest.mark.slow
def test_each_stage_is_compiled_once_and_its_products_run_beside_its_weights(device, monkeypatch):
    schedules, compile_stages = [], staging._compile
    monkeypatch.setattr(staging, "_compile", lambda j, groups: schedules.append(groups) or compile_stages(j, groups))
    model = sn.Chain(sn.to(sn.Dense(3, 5, jnp.tanh), device), sn.MoveTo(CPU), sn.cpu(sn.Dense(5, 7)))
    trainer = sn.Trainer(lambda m, x: jnp.sum(m(x) ** 2), model, optax.adam(0.1))
    for _ in range(3):
        trainer.step(np.ones((2, 3), np.float32))
    (groups,) = schedules
    for place, steps in groups:
        for step in steps:
            if step.primitive.name == "dot_general":
                sizes = {length for var in step.invars for length in var.aval.shape}
                assert place == (CPU if 7 in sizes else device)
    assert len(groups) <= 8


def test_an_unused_parameter_gets_its_zeros_on_its_own_device(device):
    model = sn.Group(used=sn.cpu(sn.Dense(1, 1)), unused=sn.to(sn.Dense(1, 1), device))
    assert homes(sn.gradient(lambda m: m.used(X).sum(), model)) == homes(model)
    assert homes(sn.train(lambda m, x: m.used(x).sum(), model, [X], optax.adam(0.1)).model) == homes(model)


def test_a_stage_without_parameters_is_honoured_and_state_crosses_stages(device):
    model = sn.Chain(sn.to(Counter(), device), sn.cpu, jnp.tanh)
    result = sn.train(lambda m, x: m(x).sum(), model, [X[0]] * 3, optax.adam(0.1))
    assert type(result.trainer._engine).__name__ == "SplitEngine"
    assert float(sn.apply(sn.trainmode(result.model), X[0])[1][0].calls) == 4


def test_a_batch_on_the_wrong_device_is_moved(device):
    model, x = sn.to(sn.Dense(1, 1), device), sn.cpu(X)
    assert model(x).devices() == {device}
    assert homes(sn.train(reconstruction, model, iter([x]), optax.sgd(0.1)).model) == [device] * 2


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("as_mesh", [False, True])
def test_data_parallel_training_equals_one_device(shard, as_mesh):
    devices = jax.devices("cpu")
    devices = jax.make_mesh((2,), ("data",), devices=devices) if as_mesh else devices
    model = sn.Chain(tied_autoencoder(), sn.BatchNorm(10), sn.Dropout(0.2))
    data = sn.DataLoader(normal(21, 10), batch_size=6, shuffle=True)
    single = sn.train(reconstruction, model, data, optax.sgd(0.1, 0.9), epochs=2)
    spread = sn.train(reconstruction, model, data, optax.sgd(0.1, 0.9), epochs=2, devices=devices, shard=shard)
    np.testing.assert_allclose(spread.losses, single.losses, rtol=1e-4)
    assert_same(spread.model, single.model, atol=1e-5)
    for tree in (spread.model, spread.trainer.optimizer_state):
        assert jax.tree.leaves(tree)[0].addressable_shards[0].data.shape == ((5, 5) if shard else (10, 5))
    vector, rebuild = sn.destructure(spread.model)
    assert_same(rebuild(vector), spread.model)
    assert rebuild(vector)(normal(3, 10)).shape == (3, 10)


def test_sennits_jit_keeps_ties_in_plain_trees_and_honours_a_move_of_several_arrays(device):
    s = jnp.ones(1)
    gradient = sn.jit(sn.gradient)(lambda m: (3 * m["x"] + 13 * m["z"]).sum(), {"x": s, "z": s})
    assert gradient["x"] is gradient["z"]
    assert gradient["x"] == 16
    assert homes(sn.jit(lambda x: jax.device_put([x + 1, x + 2], [device, CPU]))(s)) == [device, CPU]


@pytest.mark.slow
def test_an_optimiser_that_joins_all_parameters_trains_on_two_devices(device):
    model = sn.Chain(sn.to(sn.Dense(1, 1), device), sn.cpu, sn.cpu(sn.Dense(1, 1)))
    joined, apart = (
        sn.train(reconstruction, model, [X] * 2, wrap(optax.adam(0.1))).model for wrap in (optax.flatten, optax.chain)
    )
    assert homes(joined) == homes(model)
    assert_same(joined, apart, atol=1e-6)


def test_a_users_layer_with_an_input_on_the_wrong_device_is_named():
    with pytest.raises(ValueError, match=r"Counter combines.*\[1\] on platform CPU and .*\[0\].*sn.jit"):
        sn.Chain(sn.to(Counter(), "cpu:1"))(sn.cpu(X[0]))


def test_a_stage_may_hold_a_function_that_cannot_be_compiled():
    assert sn.Chain(sn.cpu, lambda x: np.asarray(x).tolist())(jnp.ones(1)) == [1]


def test_training_on_a_mesh_leaves_what_it_was_given_valid():
    model, x = sn.Dense(3, 3), np.ones((4, 3), np.float32)
    before = np.asarray(model(x))
    trainer = sn.Trainer(lambda m, x: m(x).sum(), model, optax.adam(0.1), devices=jax.devices())
    state = optax.adam(0.1).init(model)
    for _ in range(2):
        trainer.step(x)
        np.testing.assert_array_equal(model(x), before)
        trainer.restore(model, state, 0)


@pytest.mark.parametrize("call", [lambda m, x: m.far(x), lambda m, x: (m.far.weight.T @ jnp.tanh(x).T).T])
def test_a_layer_without_a_bias_is_computed_where_it_is_and_not_where_the_batch_is(device, call, monkeypatch):
    used, compile_stages = set(), staging._compile

    def watch(jaxpr, groups):
        used.update(place for place, steps in groups if any(step.primitive.name == "dot_general" for step in steps))
        return compile_stages(jaxpr, groups)

    monkeypatch.setattr(staging, "_compile", watch)
    model, x = sn.Group(far=sn.to(sn.Dense(1, 3, bias=False), device), near=sn.cpu(sn.Param(1.0))), sn.cpu(X)
    assert sn.jit(call)(model, x).devices() == {device}
    sn.Trainer(lambda m, x: m.near * jnp.sum(call(m, x) ** 2), model, optax.sgd(0.1)).step(x)
    assert used == {device}


@pytest.mark.parametrize("batch", [3, 4])
def test_a_gradient_from_sennits_jit_lies_where_its_parameter_does(device, batch):
    far, near = sn.to(sn.Chain(sn.Dense(4, 4, jnp.tanh), sn.BatchNorm(4)), device), sn.cpu(sn.Dense(4, 4))
    model = sn.Chain(far, sn.cpu, near, sn.MoveTo(device), sn.to(sn.Scale(4), device), sn.cpu)
    _, gradient = sn.jit(jax.value_and_grad(lambda m, x: (m(x) ** 2).sum()))(model, jnp.ones((batch, 4)))
    assert [leaf.device for leaf in jax.tree.leaves(gradient)] == [leaf.device for leaf in jax.tree.leaves(model)]


def test_a_model_that_the_function_moves_stays_moved(device):
    moved = sn.jit(lambda m: sn.fmap(jnp.negative, sn.to(m, device)))(sn.cpu(sn.Dense(2, 2)))
    assert {leaf.device for leaf in jax.tree.leaves(moved)} == {device}
