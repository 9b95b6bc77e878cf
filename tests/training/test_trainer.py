import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import sennit as sn
from sennit.devices.staging import equations
from tests.models import Counter, assert_same, import_nnx, normal, param, reconstruction, tied_autoencoder

X = normal(8, 10)


def small():
    return tied_autoencoder()


def wide():
    return sn.Chain(sn.Dense(10, 300), sn.Dense(300, 10))


def deep():
    return sn.Chain(*[sn.Dense(10, 10) for _ in range(12)])


# One packed buffer; separate buffers; and so many that the step does not wait for its result.
SIZES = pytest.mark.parametrize("build", [small, pytest.param(wide, marks=pytest.mark.slow), deep])


@pytest.mark.slow
@SIZES
def test_every_model_stays_valid_and_the_loss_is_traced_once(build):
    model, traces = build(), []
    trainer = sn.Trainer(lambda m, x: traces.append(1) or reconstruction(m, x), model, optax.adam(1e-3))
    models, losses = [model], []
    for _ in range(3):
        losses.append(trainer.step(X))
        models.append(trainer.model)
    np.testing.assert_allclose([reconstruction(m, X) for m in models[:3]], losses, rtol=1e-5)
    assert (len(traces), trainer.steps, int(trainer.optimizer_state[0].count)) == (1, 3, 3)


@pytest.mark.slow
def test_the_step_donates_its_buffers():
    trainer = sn.Trainer(reconstruction, wide(), optax.adam(1e-3))
    before = trainer._engine.carry
    trainer.step(X)
    assert all(array.is_deleted() for array in before)


@SIZES
def test_a_loss_that_is_not_finite_stops_training_and_leaves_the_last_good_model(build):
    trainer = sn.Trainer(reconstruction, build(), optax.adam(1e-3))
    trainer.step(X)
    good = trainer.model
    with pytest.raises(sn.NonFiniteError, match="loss is not finite at step 2") as caught:
        [trainer.step(x) for x in (X * jnp.nan, X)]
    with pytest.raises(sn.NonFiniteError, match="step 2"):
        trainer.step(X)
    assert_same(caught.value.model, good)
    assert_same(trainer.model, good)


def test_a_finite_loss_with_an_infinite_gradient_does_not_reach_the_model():
    trainer = sn.Trainer(lambda m: jnp.sqrt(m["w"]).sum(), {"w": jnp.array([0.0, 1.0])}, optax.sgd(0.1))
    with pytest.raises(sn.NonFiniteError, match="gradient or the update.*step 1"):
        trainer.step()
    assert trainer.model["w"].tolist() == [0, 1]


OPTIMIZERS = {
    "adamw": lambda: optax.adamw(0.01, mask=lambda m: jax.tree.map(lambda a: a.ndim > 1, m)),
    "adafactor": lambda: optax.adafactor(0.01),
    "lbfgs": optax.lbfgs,
    "sophia": lambda: optax.contrib.sophia(0.01),
    "polyak": optax.polyak_sgd,
    "accumulated": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "scheduled": lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 10)),
    "schedule-free": lambda: optax.contrib.schedule_free_adamw(0.01, warmup_steps=1),
    "plateau": lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
}


@pytest.mark.parametrize("name", [n if n == "adamw" else pytest.param(n, marks=pytest.mark.slow) for n in OPTIMIZERS])
def test_any_optax_optimiser_trains_and_leaves_frozen_parts_alone(name):
    model = sn.freeze(sn.fmap(lambda a: a + 0.1, tied_autoencoder()), "layers[0].bias")
    result = sn.train(reconstruction, model, [X] * 6, OPTIMIZERS[name]())
    assert result.losses[-1] < result.losses[0]
    np.testing.assert_array_equal(result.model[0].bias, model[0].bias)


def test_trainable_only_stops_steps_and_weight_decay_in_a_plain_loop():
    model = sn.freeze(sn.Group(a=param(1), b=param(1), count=sn.State(1.0)), "b")
    gradient = jax.tree.map(jnp.ones_like, model)
    for inner, a in ((optax.sgd(0.1), 0.9), (optax.adamw(0.1, weight_decay=1.0), 0.8)):
        optimizer = sn.trainable_only(inner)
        updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(model), model)
        np.testing.assert_allclose(np.hstack(jax.tree.leaves(optax.apply_updates(model, updates))), [a, 1, 1], 1e-5)


def test_a_complex_parameter_goes_downhill():
    trainer = sn.Trainer(lambda m: jnp.abs(m["z"] - (1 + 2j)) ** 2, {"z": jnp.array(0j)}, optax.sgd(0.25))
    trainer.step()
    np.testing.assert_allclose(trainer.model["z"], 0.5 + 1j, rtol=1e-6)


def test_half_precision_survives_adam_with_a_zero_gradient():
    trainer = sn.Trainer(lambda m: m["w"][0], {"w": jnp.ones(2, jnp.float16)}, optax.adam(0.25))
    trainer.step()
    assert (trainer.model["w"].tolist(), trainer.model["w"].dtype) == ([0.75, 1], jnp.float16)


def test_state_advances_in_training_mode_and_the_given_mode_comes_back():
    result = sn.train(lambda m, x: m(x).sum(), Counter(), [jnp.ones(1)] * 5, optax.adamw(0.1, weight_decay=1.0))
    assert (float(result.model.calls), result.model.training) == (5, False)


def test_after_step_constrains_a_parameter_through_a_view_unless_it_is_frozen():
    class FirstRowZero(sn.Module):
        def __init__(self, weight):
            self.weight = weight

        def after_step(self):
            self.weight.value = self.weight.at[0].set(0)

    weight = sn.Param(jnp.ones((2, 3)))
    model = sn.Group(w=weight, rule=FirstRowZero(weight.T), fixed=sn.freeze(FirstRowZero(param(1))))
    trained = sn.train(lambda m: m.w.sum(), model, [()], optax.sgd(0.5)).model
    assert (trained.w.tolist(), trained.fixed.weight.tolist()) == ([[0, 0.5, 0.5]] * 2, [1])


@pytest.mark.slow
def test_a_sparse_layer_trains_like_a_masked_dense_one_and_keeps_its_pattern():
    dense = normal(10, 10) * (normal(10, 10, seed=1) > 0.5)
    model = sn.Dense.from_weights(sn.Param(BCOO.fromdense(dense)), bias=False)
    trained = sn.train(reconstruction, sn.to(model, "cpu:1"), [X], optax.sgd(0.1)).model.weight.value
    gradient = jax.grad(lambda w: jnp.mean((X @ w - X) ** 2))(dense)
    np.testing.assert_allclose(trained.todense(), dense - 0.1 * gradient * (dense != 0), atol=1e-6)
    assert (trained.nse, sn.bf16(model).weight.value.dtype) == (np.count_nonzero(dense), jnp.bfloat16)


def test_a_sparse_layer_is_never_made_dense():
    n = 200_000
    matrix = BCOO((jnp.ones(3), jnp.array([[0, 1], [5, 5], [n - 1, 0]])), shape=(n, n))
    layer = sn.Dense.from_weights(sn.Param(matrix))
    trace = jax.make_jaxpr(jax.grad(reconstruction))(sn.Chain(layer, layer.transposed()), jnp.ones((2, n)))
    assert max(var.aval.size for step in equations(trace) for var in step.outvars) == 2 * n


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"one number.*\(8, 10\)"):
        sn.Trainer(lambda m, x: m(x), small(), optax.sgd(0.1)).step(X)
    with pytest.raises(ValueError, match="no trainable parameters"):
        sn.Trainer(reconstruction, sn.freeze(small()), optax.sgd(0.1))
    with pytest.raises(TypeError, match="Optax optimiser"):
        sn.Trainer(reconstruction, small(), optax.sgd)
    with pytest.raises(TypeError, match="jnp.array"):
        sn.gradient(lambda m: m["a"] ** 2, {"a": 1.0})


@pytest.mark.parametrize("mode", [lambda m: m, sn.trainmode])
def test_a_loss_written_for_a_plain_loop_keeps_its_state_in_a_trainer(mode):
    def loss(model, x):
        y, model = sn.apply(mode(model), x)
        return sn.apply(model, y)[0].sum()

    assert float(sn.train(loss, Counter(), [jnp.ones(1)] * 3, optax.sgd(0.01)).model.calls) == 6


def test_a_plain_loop_that_has_untied_a_dict_is_stopped():
    s, optimizer = jnp.ones(2), sn.trainable_only(optax.sgd(0.1))
    tree = {"a": s, "b": s}
    updates, state = optimizer.update(tree, optimizer.init(tree), tree)
    untied = optax.apply_updates(tree, updates)
    with pytest.raises(sn.TieError, match="untied a and b.*sn.Adopt"):
        optimizer.update(untied, state, untied)


def test_what_the_loss_writes_into_a_mutable_tree_is_kept_and_not_decayed():
    def loss(tree, x):
        tree["mean"] = (tree["mean"] + x.mean(0)) / 2
        return tree["weight"].sum()

    tree = {"weight": jnp.ones(1), "mean": jnp.zeros(10)}
    trained = sn.train(loss, tree, [X] * 2, optax.adamw(0.1, weight_decay=1.0)).model
    np.testing.assert_allclose(trained["mean"], 0.75 * X.mean(0), atol=1e-6)
    np.testing.assert_allclose(trained["weight"], [0.62], atol=1e-5)
    assert not tree["mean"].any()


def test_flax_statistics_are_kept_and_not_decayed():
    nnx = import_nnx()
    model = nnx.BatchNorm(10, momentum=0.5, rngs=nnx.Rngs(0))
    trained = sn.train(reconstruction, model, [X] * 2, optax.adamw(0.1, weight_decay=1.0)).model
    np.testing.assert_allclose(trained.mean[...], 0.75 * X.mean(0), atol=1e-6)
    assert not model.mean[...].any()


def test_updates_too_small_for_half_precision_add_up():
    model = {"w": jnp.ones(1, jnp.bfloat16), "mask": jnp.array([-jnp.inf])}
    result = sn.train(lambda m, _: (m["w"] + jnp.exp(m["mask"])).sum(), model, [X] * 250, optax.sgd(1e-3))
    assert (result.model["w"], result.model["mask"]) == (0.75, -jnp.inf)


def test_optax_labels_can_be_made_by_path_beside_frozen_parts():
    def labels(model):
        return sn.fmap_with_path(lambda path, array: "matrix" if array.ndim > 1 else path, model)

    model = sn.freeze(small(), "layers[0].bias")
    optimizer = optax.partition({"matrix": optax.set_to_zero(), "layers[1].bias": optax.sgd(0.1)}, labels)
    trained = sn.train(reconstruction, model, [X], optimizer).model
    assert (trained[0].weight == model[0].weight).all()
    assert trained[1].bias.all()


class Clipped(sn.Module):
    def __init__(self, start):
        self.w = sn.Param(start)

    def after_step(self):
        self.w.value = jnp.where(self.w > -5, self.w, -5)


@pytest.mark.parametrize("build", [lambda start: sn.Group(w=sn.Param(start)), Clipped])
def test_a_large_array_is_guarded_and_restored_like_a_small_one(build):
    start = jnp.ones(1 << 20).at[0].set(-jnp.inf)
    trainer = sn.Trainer(lambda m, x: jnp.sqrt(m.w[1] * x), build(start), optax.sgd(1.0))
    trainer.step(1.0)
    trainer.restore(trainer.model, trainer.optimizer_state, 1)
    trainer.step(0.0)  # The loss is 0, and its gradient NaN.
    with pytest.raises(sn.NonFiniteError) as caught:
        trainer.step(1.0)
    assert (caught.value.step, caught.value.model.w[1:3].tolist()) == (2, [0.5, 1])


def test_after_a_fault_the_optimisers_state_cannot_be_used_until_it_is_restored():
    trainer = sn.Trainer(reconstruction, small(), optax.adam(0.01))
    earlier = trainer.model, trainer.optimizer_state, trainer.steps
    uses = [
        lambda: trainer.step(X * np.nan),
        lambda: trainer.optimizer_state,
        lambda: trainer.state,
        lambda: trainer.model_from(lambda state, params: params),
        lambda: trainer.step(X),
    ]
    for use in uses:
        with pytest.raises(sn.NonFiniteError, match="step 1"):
            use()
    trainer.restore(*earlier)
    trainer.step(X)
    assert_same(trainer.model, sn.train(reconstruction, earlier[0], [X], optax.adam(0.01)).model, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "dtype", "top"),
    [(1, jnp.float32, 3e38), (20_000, jnp.float32, 3e38), (2, jnp.float16, 6e4), (2, jnp.bfloat16, 3e38)],
)
def test_a_finite_update_whose_sum_with_the_weight_overflows_is_a_fault(size, dtype, top):
    def loss(model, slope):  # Its value is 0.
        w = model["w"].astype(jnp.float32)
        return ((w - jax.lax.stop_gradient(w)) * slope).sum() + 0 * model["other"].sum()

    trainer = sn.Trainer(loss, {"w": jnp.full(size, top, dtype), "other": jnp.ones(2, dtype)}, optax.sgd(1.0))
    trainer.step(top / 3)
    trainer.step(-top / 3)
    with pytest.raises(sn.NonFiniteError, match="update is not.*step 3") as caught:
        trainer.step(-top / 3), trainer.finish()
    np.testing.assert_allclose(caught.value.model["w"].astype(jnp.float32), top, rtol=0.01)
