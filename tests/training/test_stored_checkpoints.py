"""A checkpoint of format 1 that uses every part of a run. `run(path, 5)` wrote it, under the release c062117."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn

STORED = Path(__file__).parent.parent / "fixtures" / "v1" / "validated-checkpoint.safetensors"


class Numbers:
    def __init__(self):
        self.last = 0

    def __iter__(self):
        while True:
            self.last += 1
            yield np.float32([self.last])

    def state(self):
        return self.last

    def restore(self, state):
        self.last = state


class Wrapped(sn.EarlyStopping):
    def state(self):
        return {"inner": super().state()}

    def restore(self, state):
        super().restore(state["inner"])


def loss(model, x, *, key):
    noise = jax.random.uniform(key)
    return (model["w"] + noise - x[0]) ** 2, {"noise": noise}


def run(path, steps, seed=7):
    stops = [sn.EarlyStopping(patience=9), Wrapped("noise", patience=9)]
    callbacks = [*stops, sn.Checkpoint(path, resume=True, settings={"depth": 2})]
    options = {"validation": [np.float32([1])], "validate_every": 2, "key": jax.random.key(seed)}
    result = sn.train(
        loss, {"w": jnp.zeros(())}, Numbers(), optax.adam(0.2), steps=steps, callbacks=callbacks, **options
    )
    records = result.losses, result.metrics["noise"], result.validation_steps, result.validation_losses
    return np.hstack([*records, *[(stop.best, stop.best_model["w"]) for stop in stops], result.model["w"]])


def test_it_goes_on_as_an_unbroken_run_does(tmp_path):
    resumed = run(shutil.copy(STORED, tmp_path), 8, seed=0)  # Only the file knows the key.
    np.testing.assert_allclose(resumed, run(tmp_path / "unbroken", 8), rtol=1e-4)


def test_a_part_of_the_state_that_only_one_of_the_runs_uses_is_no_obstacle(tmp_path):
    def fit(loss, steps):
        saving, key = sn.Checkpoint(tmp_path / "run", resume=True), {"key": jax.random.key(3)} if steps == 2 else {}
        return sn.train(loss, {"w": jnp.zeros(())}, [()], optax.sgd(1.0), steps=steps, callbacks=saving, **key).model

    fit(lambda m: m["w"], 1)
    fit(lambda m, *, key: m["w"] * jax.random.uniform(key), 2)
    noise = jax.random.uniform(jax.random.fold_in(jax.random.key(3), 1))
    np.testing.assert_allclose(fit(lambda m: m["w"], 3)["w"], -2 - noise, rtol=1e-6)
