import signal

import jax
import numpy as np
import optax
import pytest

import sennit as sn
from sennit.training import checkpoints
from tests.models import assert_same, normal, reconstruction, tied_autoencoder


class Batches:
    """An iterable that has no length and no index."""

    def __iter__(self):
        return (normal(4, 10, seed=seed) for seed in range(6))


class Doubled(sn.DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class OwnLoader(Batches, sn.DataLoader):
    def __init__(self):
        pass


def loader(batch_size=4, kind=sn.DataLoader):
    return kind(normal(22, 10), batch_size=batch_size, shuffle=True)


def run(data, *callbacks, optimizer=None, **options):
    sn.seed(0)
    model = sn.Chain(tied_autoencoder(), sn.BatchNorm(10), sn.Dropout(0.3))
    return sn.train(
        reconstruction, model, data, optimizer or optax.adam(0.01), epochs=4, callbacks=callbacks, **options
    )


@pytest.mark.parametrize(
    ("source", "number", "error"),
    [
        pytest.param(lambda: loader(np.int64(4)), signal.SIGINT, KeyboardInterrupt, marks=pytest.mark.slow),
        (Batches, signal.SIGTERM, SystemExit),
        pytest.param(OwnLoader, signal.SIGTERM, SystemExit, marks=pytest.mark.slow),
        pytest.param(lambda: loader(kind=Doubled), signal.SIGTERM, SystemExit, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_and_the_resumed_run_equals_an_unbroken_one(tmp_path, source, number, error):
    path, handler = tmp_path / "run.safetensors", signal.getsignal(number)
    with pytest.raises(error):
        run(source(), sn.Callback(lambda _: signal.raise_signal(number), every=9), sn.Checkpoint(path))
    steps = []
    resumed = run(source(), sn.Checkpoint(path, resume=True), sn.Callback(lambda p: steps.append(p.step), every=5))
    unbroken = run(source())
    assert (steps, signal.getsignal(number)) == ([10, 15, 20], handler)
    np.testing.assert_array_equal(resumed.losses, unbroken.losses)
    assert_same(resumed.model, unbroken.model)
    assert_same(sn.load(path), unbroken.model)


@pytest.mark.slow
def test_a_periodic_checkpoint_from_a_mesh_resumes_on_one_device(tmp_path):
    path, optimizer = tmp_path / "run.safetensors", optax.sgd(0.05, 0.9)
    crash = sn.Callback(lambda _: 1 / 0, every=11)
    with pytest.raises(ZeroDivisionError):
        run(loader(), sn.Checkpoint(path, every=4), crash, optimizer=optimizer, devices=jax.devices("cpu"), shard=True)
    steps = []
    resumed = run(loader(), sn.Checkpoint(path, resume=True), lambda p: steps.append(p.step), optimizer=optimizer)
    assert steps[0] == 9
    assert_same(resumed.model, run(loader(), optimizer=optimizer).model, atol=1e-4)


def test_a_checkpoint_is_neither_overwritten_nor_resumed_by_another_run(tmp_path):
    path = tmp_path / "run.safetensors"
    run(loader(), sn.Checkpoint(path), steps=0)
    saved = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        run(loader(), sn.Checkpoint(path))
    with pytest.raises(ValueError, match="batch size was 4, not 5"):
        run(loader(5), sn.Checkpoint(path, resume=True))
    with pytest.raises(ValueError, match="another optimiser"):
        run(loader(), sn.Checkpoint(path, resume=True), optimizer=optax.sgd(0.1))
    assert path.read_bytes() == saved


@pytest.mark.parametrize("crash_at", [1, 3, 4, 5])
def test_early_stopping_goes_on_from_its_count_and_keeps_its_best_model(tmp_path, device, crash_at):
    def fit(*callbacks, patience=3):
        # The weight equals the step, so the metric is least at step 3.
        stopping = sn.EarlyStopping(lambda m: abs(m.w - 3) + 0.5, patience=patience, every=1)
        callbacks = [sn.Checkpoint(tmp_path / "run.safetensors", every=1, resume=True), *callbacks, stopping]
        data, model = [np.ones(1, np.float32)], sn.to(sn.Group(w=sn.Param(0.0)), device)
        result = sn.train(lambda m, x: -m.w, model, data, optax.sgd(1.0), steps=20, callbacks=callbacks)
        assert (stopping.best, float(stopping.best_model.w), result.stopped) == (0.5, 3, True)
        assert stopping.best_model.w.value.devices() == {device}
        return result.step

    with pytest.raises(ZeroDivisionError):
        fit(sn.Callback(lambda _: 1 / 0, every=crash_at))
    assert [fit(), fit(), fit(patience=5)] == [6, 6, 8]


def test_early_stopping_that_is_added_later_judges_only_the_steps_since_resuming(tmp_path):
    def fit(steps, *callbacks):
        saving = sn.Checkpoint(tmp_path / "run.safetensors", resume=True)
        data, model = [np.ones(1, np.float32)], sn.Group(w=sn.Param(0.0))
        return sn.train(lambda m, x: -m.w, model, data, optax.sgd(1.0), steps=steps, callbacks=[*callbacks, saving])

    fit(4)
    fit(6, stopping := sn.EarlyStopping(every=2))
    assert stopping.best == (-4 - 5) / 2


def count(steps, *callbacks, data=None):
    """A run whose weight is the number of steps that were really taken."""
    model = sn.Group(w=sn.Param(0.0))
    return sn.train(lambda m, x: -m.w, model, data or Batches(), optax.sgd(1.0), steps=steps, callbacks=callbacks)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_checkpoints_resume_from_the_later_one(tmp_path, order):
    saving = {name: sn.Checkpoint(tmp_path / name, resume=True) for name in order}
    count(2, *saving.values())
    count(4, saving["a"])
    steps = []
    result = count(7, *saving.values(), lambda progress: steps.append(progress.step))
    assert (steps, (-result.losses).tolist()) == ([5, 6, 7], list(range(7)))
    assert [float(sn.load(tmp_path / name).w) for name in order] == [7, 7]


def test_early_stopping_does_not_judge_an_epoch_that_ended_before_the_resume(tmp_path):
    count(6, saving := sn.Checkpoint(tmp_path / "run", resume=True))
    assert count(9, saving, sn.EarlyStopping(patience=1)).step == 9


def test_what_would_change_the_meaning_of_a_checkpoint_is_refused(tmp_path):
    def saving(**settings):
        return sn.Checkpoint(tmp_path / "run", resume=True, settings=settings)

    count(4, saving(depth=2), sn.EarlyStopping(), sn.EarlyStopping())
    with pytest.raises(ValueError, match="depth was 2, not None"):
        count(5, saving())
    with pytest.raises(ValueError, match="EarlyStopping callbacks was 2, not 1"):
        count(5, saving(depth=2), sn.EarlyStopping())
    with pytest.raises(ValueError, match="after batch 4 of an epoch: the data yields only 2"):
        count(5, saving(depth=2), data=iter([normal(1)] * 2))


def test_a_tie_that_is_stored_transposed_is_not_resumed(tmp_path):
    weight, saving = sn.Param(normal(2, 2)), sn.Checkpoint(tmp_path / "run", resume=True)

    def fit(model):
        sn.train(lambda m: m.a.value.sum(), model, [()], optax.adam(0.1), callbacks=saving)

    fit(sn.Group(a=weight, b=weight.T))
    with pytest.raises(ValueError, match="another optimiser or model"):
        fit(sn.Group(a=weight.T, b=weight))


def test_a_signal_during_the_last_save_reaches_the_programs_own_handler(tmp_path, monkeypatch):
    path, seen, write = tmp_path / "run.safetensors", [], checkpoints.write_file

    def interrupted(*arguments, **options):
        if path.exists():
            path.chmod(0o600)
            signal.raise_signal(signal.SIGTERM)
        write(*arguments, **options)

    monkeypatch.setattr(checkpoints, "write_file", interrupted)
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        with pytest.raises(SystemExit):
            sn.train(lambda m: m.w * 1, sn.Group(w=sn.Param(0.0)), [()], optax.sgd(1.0), callbacks=sn.Checkpoint(path))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, float(sn.load(path).w), path.stat().st_mode & 0o777) == ([signal.SIGTERM], -1, 0o600)


class Average:
    """A user's callback, which knows only `state` and `restore`."""

    def __init__(self):
        self.model, self.seen = None, {"steps": [], "name": "mean"}

    def __call__(self, progress):
        self.seen["steps"].append(progress.step)
        old = progress.model if self.model is None else self.model
        self.model = jax.tree.map(lambda a, b: (a + b) / 2, old, progress.model)

    def state(self):
        return self.model, self.seen

    def restore(self, state):
        self.model, self.seen = state


class AsSubclass(Average, sn.Callback):
    pass


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Average, lambda average: average),
        (Average, lambda average: sn.Callback(average.__call__)),
        (Average, lambda average: sn.throttle(average, 0)),
        (AsSubclass, lambda average: average),
    ],
)
def test_a_users_callback_resumes(tmp_path, kind, wrap):
    for steps in (2, 3):
        average = kind()
        count(steps, wrap(average), sn.Checkpoint(tmp_path / "run", resume=True))
    assert (float(average.model.w), average.seen) == (2.25, {"steps": [1, 2, 3], "name": "mean"})


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    average = Average()
    average.seen["file"] = tmp_path
    with pytest.raises(TypeError, match=r"Average.state\(\) holds a .*Path"):
        count(1, average, sn.Checkpoint(tmp_path / "run"))
    assert not average.seen["steps"]


def test_a_users_data_resumes_from_its_own_state_and_is_not_read_again(tmp_path):
    class Numbers:
        def __init__(self):
            self.rng, self.given = np.random.default_rng(0), 0

        def __iter__(self):
            while True:
                self.given += 1
                yield self.rng.normal(size=1).astype(np.float32)

        def state(self):
            return self.rng.bit_generator.state

        def restore(self, state):
            self.rng.bit_generator.state = state

    for steps in (3, 5):
        data, saving = Numbers(), sn.Checkpoint(tmp_path / "run", resume=True)
        model = sn.Group(w=sn.Param(1.0))
        result = sn.train(lambda m, x: m.w * x[0], model, data, optax.sgd(0.0), steps=steps, callbacks=saving)
    np.testing.assert_allclose(result.losses, np.random.default_rng(0).normal(size=5), rtol=1e-6)
    assert data.given == 2


def test_a_callback_that_could_not_be_restored_is_refused(tmp_path):
    average = Average()
    average.restore = None
    with pytest.raises(TypeError, match=r"Average has state\(\) but no restore"):
        count(1, average, sn.Checkpoint(tmp_path / "run"))


def test_early_stopping_does_not_resume_with_another_aim(tmp_path):
    saving = sn.Checkpoint(tmp_path / "run", resume=True)
    count(2, saving, sn.EarlyStopping(every=1))
    with pytest.raises(ValueError, match="looked for the min of loss, not the max of loss"):
        count(3, saving, sn.EarlyStopping(every=1, mode="max"))
