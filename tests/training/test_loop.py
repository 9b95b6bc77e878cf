import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sennit as sn
from sennit.training import callbacks
from tests.models import assert_same, normal, reconstruction, tied_autoencoder

DATA = normal(22, 10)


def loader(**options):
    return sn.DataLoader(DATA, batch_size=4, shuffle=True, seed=3, **options)


@given(st.integers(1, 3000), st.integers(1, 500), st.none() | st.integers(1, 2000))
def test_each_epoch_holds_every_row_once_and_keeps_arrays_in_step(rows, batch_size, window):
    numbers = np.arange(rows)
    batches = list(sn.DataLoader(numbers, -numbers, batch_size=batch_size, shuffle=True, window=window))
    first, second = map(np.concatenate, zip(*batches))
    assert [len(batch[0]) for batch in batches[:-1]] == [batch_size] * (-(-rows // batch_size) - 1)
    assert sorted(first) == list(numbers)
    assert (first == -second).all()


def test_shuffling_follows_the_seed_and_changes_with_the_epoch():
    one, twin = loader(), loader()
    epochs = [np.concatenate(list(source)) for source in (one, one, twin)]
    assert (epochs[0] == epochs[2]).all()
    assert (epochs[0] != epochs[1]).any()
    with pytest.raises(ValueError, match=r"same number of rows.*\[22, 3\]"):
        sn.DataLoader(DATA, DATA[:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [loader, pytest.param(lambda: loader(drop_last=True), marks=pytest.mark.slow), lambda: list(loader())]
)
def test_train_equals_single_steps_in_fewer_calls(source, monkeypatch):
    model, data, calls, run = tied_autoencoder(), source(), [], sn.Trainer.step_many
    trainer = sn.Trainer(reconstruction, model, optax.adam(0.01))
    losses = [trainer.step(x) for _ in range(4) for x in data]
    monkeypatch.setattr(
        sn.Trainer, "step_many", lambda self, stack, count: calls.append(count) or run(self, stack, count)
    )
    monkeypatch.setattr("sennit.training.loop._SECONDS_PER_CALL", 1e6)
    result = sn.train(reconstruction, model, source(), optax.adam(0.01), epochs=4)
    assert max(calls) >= 5
    np.testing.assert_allclose(result.losses, losses, rtol=1e-5)
    assert_same(result.model, trainer.model, atol=1e-6)


def test_a_generator_may_reuse_its_buffer_but_cannot_last_two_epochs():
    def reusing():
        buffer = np.zeros(1, np.float32)
        for value in range(5):
            buffer[:] = value
            yield buffer

    def run(**options):
        return sn.train(lambda m, x: (x + 0 * m["w"]).sum(), {"w": jnp.ones(1)}, reusing(), optax.sgd(1), **options)

    assert run().losses.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="only once"):
        run(epochs=2)


@pytest.mark.slow
def test_callbacks_come_at_their_intervals_and_can_stop():
    each, fourth, epochs = [], [], []
    hooks = [
        sn.Callback(lambda p: fourth.append(p.step), every=4),
        sn.Callback(lambda p: epochs.append((p.epoch, p.step)), every="epoch"),
    ]
    assert (
        len(sn.train(reconstruction, tied_autoencoder(), loader(), optax.sgd(0.1), steps=14, callbacks=hooks).losses)
        == 14
    )
    assert (fourth, epochs) == ([4, 8, 12], [(1, 6), (2, 12)])
    hooks = [lambda p: each.append(p.loss), lambda p: p.step == 3 and p.stop()]
    result = sn.train(reconstruction, tied_autoencoder(), loader(), optax.sgd(0.1), callbacks=hooks)
    assert (result.losses.tolist(), len(each), result.stopped) == (each, 3, True)


def test_throttle(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(callbacks.time, "monotonic", lambda: clock[0])
    throttled = sn.throttle(calls.append, 10)
    for clock[0] in (0, 5, 9, 11, 20, 21):
        throttled(clock[0])
    assert calls == [0, 11, 21]


def test_early_stopping_keeps_the_best_model():
    stopper = sn.EarlyStopping(lambda m: abs(m["w"] + 3), patience=2)
    result = sn.train(lambda m: m["w"], {"w": jnp.array(0.0)}, [()], optax.sgd(1.0), epochs=99, callbacks=[stopper])
    assert (result.step, stopper.best, stopper.best_model["w"]) == (5, 0, -3)


def test_early_stopping_sees_what_an_earlier_callback_has_measured():
    history = []
    validate = sn.Callback(lambda progress: history.append(abs(progress.model["w"] + 3)), every="epoch")
    stopper = sn.EarlyStopping(lambda _: history[-1], patience=2)
    sn.train(lambda m: m["w"], {"w": jnp.array(0.0)}, [()], optax.sgd(1.0), epochs=99, callbacks=[validate, stopper])
    assert stopper.best_model["w"] == -3


def test_a_loader_that_makes_two_passes_in_an_epoch_repeats_no_order():
    orders = []

    class Twice(sn.DataLoader):
        def __iter__(self):
            for _ in range(2):
                orders.append(next(super().__iter__()))
                yield orders[-1]

    data = Twice(np.arange(20.0), shuffle=True)
    sn.train(lambda m, x: m["w"] * x[0], {"w": jnp.array(0.0)}, data, optax.sgd(1.0), epochs=3)
    assert len(set(map(tuple, orders))) == 6


def test_a_bad_batch_in_the_middle_of_a_call_gives_its_step_and_the_model_before_it():
    model, batches = tied_autoencoder(), [DATA] * 30
    good = sn.train(reconstruction, model, batches[:17], optax.adam(0.01)).model
    batches[17] = DATA.at[0, 0].set(jnp.inf)
    with pytest.raises(sn.NonFiniteError, match="step 18") as caught:
        sn.train(reconstruction, model, batches, optax.adam(0.01))
    assert_same(caught.value.model, good)


def test_the_progress_bar_shows_steps_and_loss(capsys):
    result = sn.train(reconstruction, tied_autoencoder(), loader(), optax.sgd(0.1), progress_bar=True)
    assert f"6/6 loss {result.loss:.4g}" in capsys.readouterr().err
