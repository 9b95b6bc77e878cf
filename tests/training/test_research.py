"""Metrics, keys, steps, evaluation, validation and mixed precision."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from tests.models import Counter, assert_same, normal

ROWS = np.arange(24, dtype=np.float32).reshape(12, 2)


class Stream:
    def __iter__(self):
        return iter(ROWS.reshape(6, 2, 2))


# Many steps to a call; one step to a call; split over devices; a model on two devices.
PATHS = {
    "scanned": lambda: (weight(), sn.DataLoader(ROWS, batch_size=2), {}),
    "stepped": lambda: (weight(), Stream(), {}),
    "sharded": lambda: (weight(), sn.DataLoader(ROWS, batch_size=2), {"devices": jax.devices("cpu"), "shard": True}),
    "staged": lambda: ({**sn.cpu(weight()), "far": sn.to(jnp.ones(2), "cpu:1")}, Stream(), {}),
}


def weight():
    return {"w": jnp.zeros(2)}


def noisy_loss(model, x, *, key, step):
    noise = jax.random.uniform(key)
    return (model["w"] * noise).sum(), {"noise": noise, "step": step, "first": x[0, 0], "is early": step < 2}


def run(path, steps, *callbacks, **more):
    model, data, options = PATHS[path]()
    return sn.train(noisy_loss, model, data, optax.sgd(1.0), steps=steps, callbacks=callbacks, **options, **more)


@pytest.mark.parametrize("path", PATHS)
def test_the_loss_gets_its_step_and_a_new_key_and_resumes_exactly(path, tmp_path):
    key = jax.random.key(7)
    run(path, 3, sn.Checkpoint(tmp_path / "run"), key=key)
    result = run(path, 8, sn.Checkpoint(tmp_path / "run", resume=True))
    noise = [float(jax.random.uniform(jax.random.fold_in(key, step))) for step in range(8)]
    assert {name: values.tolist() for name, values in result.metrics.items()} == {
        "noise": noise,
        "step": list(range(8)),
        "first": [0, 4, 8, 12, 16, 20, 0, 4],
        "is early": [1, 1, 0, 0, 0, 0, 0, 0],
    }
    np.testing.assert_allclose(result.model["w"], [-sum(noise)] * 2, rtol=1e-6)


def test_keys_follow_the_seed_and_a_trainer_can_be_restored_with_its_key():
    def trainer(seed):
        sn.seed(seed)
        return sn.Trainer(noisy_loss, weight(), optax.sgd(1.0))

    def noise(trainer):
        trainer.step(ROWS)
        return float(trainer.metrics["noise"])

    first, twin, other = trainer(0), trainer(0), trainer(1)
    assert noise(first) == noise(twin) != noise(other)
    other.restore(first.model, first.optimizer_state, first.steps, first.key)
    assert noise(other) == noise(first)


def test_a_key_or_step_that_has_a_value_already_is_left_alone():
    def loss(model, *, step=5, key):
        return model["w"].sum() + step + key

    assert sn.Trainer(functools.partial(loss, key=2), weight(), optax.sgd(1.0)).step() == 7


def test_callbacks_and_the_progress_bar_see_the_metrics(capsys):
    seen = []

    def loss(model, x):
        return model["w"].sum(), {"[red]": x[0, 0]}

    log = sn.Callback(lambda p: seen.append((p.latest_metrics["[red]"], len(p.metrics["[red]"]))), every=3)
    sn.train(loss, weight(), sn.DataLoader(ROWS, batch_size=2), optax.sgd(0.0), callbacks=[log], progress_bar=True)
    assert seen == [(8, 3), (20, 6)]
    assert "loss 0  [red] 20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda m: (m["w"].sum(), m["w"]), "dict of scalars"),
        (lambda m: (m["w"].sum(), {"w": m["w"]}), r"metric 'w' must be one number.*\(2,\)"),
        (lambda m: (m["w"], {}), "Take its mean"),
        (lambda m, key: m["w"].sum(), r"by name alone"),
    ],
)
def test_a_misshapen_loss_is_named(loss, words):
    with pytest.raises(TypeError, match=words):
        sn.Trainer(loss, weight(), optax.sgd(1.0)).step()


def test_a_loss_that_ignores_its_model_is_refused():
    model, x = sn.Dense(2, 1), jnp.ones((1, 2))
    with pytest.raises(ValueError, match="no gradient with respect to any trainable parameter"):
        sn.train(lambda m, x: model(x).sum(), model, [x], optax.adam(0.1))
    with pytest.raises(ValueError, match="no gradient with respect to any trainable parameter"):
        sn.train(lambda m, x: m.a(x).sum(), sn.Group(a=model, b=sn.clone(model)), [x], optax.adam(0.1), where="b")
    with pytest.raises(ValueError, match="no gradient"):
        sn.minimize(lambda m: model(x).sum(), model)


def test_evaluate_weights_each_batch_by_its_size_in_test_mode(device):
    model = sn.to(sn.trainmode(sn.Chain(sn.Dropout(0.5), Counter())), device)
    data = sn.DataLoader(ROWS, batch_size=5)
    assert sn.evaluate(lambda m, x: m(x[:, 0]).mean(), model, data) == pytest.approx(2 * 11)

    def loss(m, x, *, key, step):
        return x.mean(), {"step": step, "noise": jax.random.normal(key)}

    result = sn.evaluate(loss, model, data, step=4)
    assert (float(result), result.metrics["step"]) == (pytest.approx(11.5), 4)
    assert result == sn.evaluate(loss, model, data, step=4) != sn.evaluate(loss, model, data, key=jax.random.key(1))
    with pytest.raises(ValueError, match="no samples"):
        sn.evaluate(loss, model, [])


def towards_eight(*callbacks, **options):
    """The weight goes 4, 6, 7, 7.5 and so on, and 6 is best on the validation data."""

    def loss(m, target):
        return (m["w"].mean() - target.mean()) ** 2, {"closeness": -jnp.abs(m["w"].mean() - target.mean())}

    options = {"epochs": 20, "validation": [jnp.full(2, 6.0)]} | options
    return sn.train(loss, weight(), [jnp.full(2, 8.0)], optax.sgd(0.5), callbacks=callbacks, **options)


@pytest.mark.parametrize("options", [{}, {"devices": jax.devices("cpu"), "shard": True}])
def test_early_stopping_watches_the_validation_loss_and_returns_the_best_model(options):
    result = towards_eight(stop := sn.EarlyStopping(patience=2, restore_best=True), **options)
    assert (result.validation_steps.tolist(), result.validation_losses.tolist()) == ([1, 2, 3, 4], [4, 0, 1, 2.25])
    assert result.validation_metrics["closeness"].tolist() == [-2, 0, -1, -1.5]
    assert (stop.best, result.model["w"].tolist(), result.trainer.model["w"].tolist()) == (0, [6, 6], [7.5, 7.5])


def test_early_stopping_watches_a_metric_by_name_and_resumes_with_the_validation(tmp_path):
    def fit(steps):
        stop = sn.EarlyStopping("closeness", mode="max", patience=3, restore_best=True)
        return towards_eight(sn.Checkpoint(tmp_path / "run", resume=True), stop, steps=steps)

    fit(3)
    result = fit(20)
    assert (result.validation_steps.tolist(), result.model["w"].tolist()) == ([1, 2, 3, 4, 5], [6, 6])
    assert sn.load(tmp_path / "run")["w"].tolist() == [7.75, 7.75]
    with pytest.raises(ValueError, match=r"'accuracy'.*\['loss', 'closeness'\]"):
        towards_eight(sn.EarlyStopping("accuracy"))


def test_validation_comes_at_its_interval_and_at_the_end():
    assert towards_eight(steps=7, validate_every=3).validation_steps.tolist() == [3, 6, 7]
    with pytest.raises(ValueError, match="only once"):
        towards_eight(validation=iter([]))


@pytest.mark.slow
@pytest.mark.parametrize("cast", [sn.bf16, pytest.param(sn.f16, marks=pytest.mark.slow)])
def test_mixed_precision_keeps_float32_weights_and_statistics(cast, device):
    x = normal(64, 4) + 1
    model = sn.to(sn.Chain(sn.Dense(4, 8), sn.BatchNorm(8), sn.Dropout(0.25), sn.Dense(8, 1)), device)

    def loss(m, x, cast):
        y, _ = sn.apply(cast(m), cast(x))
        assert y.dtype == cast(x).dtype
        return sn.losses.mse(sn.f32(y), x[:, :1])

    mixed, full = (sn.train(functools.partial(loss, cast=c), model, [x] * 10, optax.sgd(0.05)) for c in (cast, sn.f32))
    assert_same(mixed.model, full.model, atol=0.03)
    np.testing.assert_allclose(mixed.losses, full.losses, rtol=0.05)


def test_a_loss_with_no_derivative_is_refused_unless_it_gathers_statistics():
    with pytest.raises(ValueError, match="no gradient.*argmax, a comparison"):
        sn.train(lambda m: jnp.float32(m["w"] > 0), {"w": jnp.ones(())}, [()], optax.sgd(1.0))

    def loss(model, x):
        return jnp.float32(model(x).argmax())

    with pytest.raises(ValueError, match="no gradient"):
        sn.train(loss, sn.Chain(sn.Dense(2, 2), sn.Dropout(0.5)), [ROWS], optax.sgd(1.0))
    assert sn.train(loss, sn.BatchNorm(2), [ROWS], optax.sgd(1.0)).model.running_mean.all()


def test_evaluate_finds_the_samples_in_a_dict():
    def mean(batches):
        return sn.evaluate(lambda m, batch: m["w"] * batch["x"].mean(), {"w": jnp.ones(())}, batches)

    assert mean([{"classes": np.ones(5), "x": np.ones(3)}, {"classes": np.ones(5), "x": np.full(1, 5.0)}]) == 2
    with pytest.raises(ValueError, match="unclear how many samples"):
        mean([{"edges": np.ones(5), "x": np.ones(3)}, {"edges": np.ones(9), "x": np.ones(1)}])


def test_a_pair_of_arrays_is_not_taken_for_two_batches():
    with pytest.raises(TypeError, match=r"write \[\(x, y\)\]"):
        sn.evaluate(lambda m, x, y: (m["w"] * x - y).mean(), {"w": jnp.ones(())}, (np.ones(3), np.ones(3)))


def test_early_stopping_checks_an_endless_stream_whenever_it_is_validated():
    def loss(m, target):
        return (m["w"] - target).mean() ** 2

    stream, stop = itertools.repeat(np.float32([8])), sn.EarlyStopping(patience=2, restore_best=True)
    options = {"steps": 50, "validation": [np.float32([6])], "validate_every": 1, "callbacks": [stop]}
    result = sn.train(loss, {"w": jnp.zeros(())}, stream, optax.sgd(0.25), **options)
    assert (result.step, result.model["w"]) == (4, 6)


def test_a_mask_in_a_later_batch_is_not_dropped():
    batches = [np.ones(2, np.float32), np.ma.array(np.ones(2, np.float32), mask=[True, False])]
    with pytest.raises((TypeError, ValueError), match="mask"):
        sn.train(lambda m, x: (m["w"] * x).sum(), {"w": jnp.ones(())}, batches, optax.sgd(0.1))


def test_state_that_is_infinite_on_purpose_is_written_under_a_skipping_optimiser():
    def loss(m, x):
        m.lowest.value = m.lowest.value.at[0].min(x)
        return m.w * x

    model = sn.Group(w=sn.Param(1.0), lowest=sn.State(jnp.full(2, jnp.inf)))
    result = sn.train(loss, model, [np.float32(3)], optax.apply_if_finite(optax.sgd(0.1), 3))
    assert result.model.lowest.tolist() == [3, np.inf]
