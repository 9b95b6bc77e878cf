"""Files that the first release, e27306d, wrote. They are never regenerated."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn

import sennit as sn
from sennit.cli.main import run
from tests.models import assert_same, reconstruction

FOLDER = Path(__file__).parent.parent / "fixtures" / "v1"


@pytest.mark.slow
def test_every_built_in_model_still_gives_the_output_that_was_saved_with_it():
    cases = sn.load(FOLDER / "models.safetensors")
    assert len(cases) > 40
    outputs = jax.jit(lambda cases: {name: model(x) for name, (model, x, _) in cases.items()})(cases)
    for name, (_, _, expected) in cases.items():
        for found, saved in zip(jax.tree.leaves(outputs[name]), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(found, saved, atol=0.02 if "solver" in name else 1e-4, err_msg=name)


def test_a_checkpoint_still_resumes(tmp_path):
    # It holds two steps of SGD at rate 1 and momentum 0.5 down a slope of 1: w = −1 − 1.5, and the next step is 1.75.
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    shared = sn.Param(jnp.zeros((1, 2)))
    model, resume = sn.Group(w=shared, tied=shared.T), sn.Checkpoint(path, resume=True)
    result = sn.train(lambda m: m.w.sum(), model, [()] * 3, optax.sgd(1.0, momentum=0.5), callbacks=[resume])
    assert (result.losses.tolist(), result.model.tied.tolist()) == ([0, -2, -5], [[-4.25], [-4.25]])


@pytest.mark.slow
def test_a_run_of_the_command_line_still_encodes_and_resumes(tmp_path):
    out = shutil.copytree(FOLDER / "run", tmp_path / "run")
    rows = str(FOLDER / "rows.npy")
    assert run(["encode", str(out), rows, "--out", str(tmp_path / "codes.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "codes.npy"), np.load(FOLDER / "codes.npy"), atol=1e-4)
    assert run(["train", rows, "--out", str(out), "--resume", "--steps", "12"]) == 0


@pytest.mark.parametrize("kind", ["tied", "topk", "dictionary", "psd", "conv-psd"])
@pytest.mark.slow
def test_a_run_of_each_model_goes_on_from_its_checkpoint(kind, tmp_path):
    out = shutil.copytree(FOLDER / "runs" / kind, tmp_path / "run")
    data = str(FOLDER / json.loads((out / "settings.json").read_text())["data"][0])
    assert run(["encode", str(out), data, "--out", str(tmp_path / "codes.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "codes.npy"), np.load(out / "codes.npy"), atol=0.02)
    assert run(["train", data, "--out", str(out), "--resume", "--steps", "12"]) == 0
    atoms, then = sn.load(out / "model.safetensors").model.atoms, np.load(out / "atoms-at-12.npy")
    if kind == "dictionary":  # The online learner goes much further in a step than Adam did.
        now, before = (sn.load(at / "model.safetensors").loss(np.load(data)) for at in (out, FOLDER / "runs" / kind))
        assert now < before
    else:  # Today's training takes other batches, but new weights would be at right angles to these.
        assert np.vdot(atoms, then) > 0.9 * np.linalg.norm(atoms) * np.linalg.norm(then)
    assert json.loads((out / "metrics.json").read_text())["steps"] == 12


@pytest.mark.slow
def test_a_checkpoint_with_dropout_and_early_stopping_goes_on_as_the_unbroken_run_did(tmp_path):
    path, expected = shutil.copy(FOLDER / "stopping.safetensors", tmp_path), np.load(FOLDER / "stopping-losses.npy")
    model = sn.Chain(sn.Dense(4, 3), sn.BatchNorm(3), sn.Dropout(0.25), sn.Dense(3, 4))
    data = sn.DataLoader(np.load(FOLDER / "rows.npy"), batch_size=8, shuffle=True, drop_last=True)
    stop = sn.EarlyStopping(patience=50, every=2)
    callbacks = [stop, sn.Checkpoint(path, resume=True)]
    result = sn.train(reconstruction, model, data, optax.adam(0.01), steps=12, callbacks=callbacks)
    np.testing.assert_allclose(result.losses, expected, rtol=1e-4)
    assert stop.best == pytest.approx(expected.reshape(6, 2).mean(1).min(), rel=1e-4)


def unpickled(name):
    return pickle.loads((FOLDER / "pickles" / f"{name}.pickle").read_bytes())


def test_pickled_models_are_the_models_that_were_saved():
    saved, models = sn.load(FOLDER / "models.safetensors"), unpickled("models")
    assert models.keys() == saved.keys()
    for name, model in models.items():
        assert_same(model, saved[name][0])


@pytest.mark.slow
def test_pickled_estimators_still_transform():
    for estimator, codes in unpickled("estimators").values():
        np.testing.assert_allclose(estimator.transform(np.load(FOLDER / "rows.npy")[:4]), codes, atol=0.01)
        assert sklearn.clone(estimator).get_params() == estimator.get_params()


def test_other_pickles_still_open():
    found = unpickled("others")
    assert sn.ties(found["pair"]) == [["[0].weight", "[1].weight"]]
    assert found["rebuild"](jnp.arange(8.0)).bias.tolist() == [6, 7]
    assert found["minimum"].model["w"].tolist() == pytest.approx([3, 3])
    assert float(found["fista"].x) == pytest.approx(2)
    assert found["info"].converged.all()
    assert isinstance(found["pca"], sn.unsup.PCA)
    assert found["curvature"].every == 7
    assert sorted(np.concatenate(list(found["loader"]))) == [0, 1, 2, 3, 4]
    assert list(map(type, found["errors"]))[:3] == [sn.TieError, sn.FormatError, sn.NonFiniteError]
    assert {sn.cpu, sn.train, sn.load, sn.minimize, sn.jit, sn.unsup.lasso} < set(found["functions"])


def test_pickled_callbacks_still_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callbacks = unpickled("callbacks")
    result = sn.train(lambda m: 0 * m.weight.sum(), sn.Dense(1, 1), [()], optax.sgd(1), epochs=9, callbacks=callbacks)
    assert result.step == 5  # The first check, and four with no improvement.
    assert (tmp_path / "run.safetensors").exists()
