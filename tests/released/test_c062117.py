"""Files that the release c062117 wrote from `cases.py`, with the outputs that it gave. They are never regenerated.

The paths in each `settings.json` have been made relative.
"""

import functools
import json
import pickle
import shutil
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn

import sennit as sn
from sennit.cli.main import run
from sennit.core.traversal import flatten
from sennit.data import DataError
from sennit.files.structure import with_stored_names
from tests.models import assert_same, import_nnx, slow_except
from tests.released import cases
from tests.released.pickles import unpickle

FOLDER = Path(__file__).parent.parent / "fixtures" / "v1-c062117"
ROWS = np.load(FOLDER / "rows.npy")
RUNS = sorted(path.name for path in (FOLDER / "finished").iterdir())


@functools.cache
def loaded(name):
    return sn.load(FOLDER / f"{name}.safetensors")


@functools.cache
def unpickled(name):
    return unpickle(FOLDER / "pickles" / f"{name}.pickle")


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["SAE tied=True {'k': 2, 'lam': 0.3}", "SAE ReLU and lam", "Pipeline of patches", "transcoder", "Chain"],
        loaded("outputs"),
    ),
)
def test_a_model_gives_the_outputs_and_the_loss_that_it_gave(name):
    inputs, expected = loaded("outputs")[name]
    found = jax.jit(lambda model: cases.outputs(name, model, inputs, expected))(loaded("models")[name])
    assert found.keys() == expected.keys()
    for now, then in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(now, then, rtol=1e-4, atol=2e-3 if "Dictionary" in name or "table" in name else 1e-4)


def stored_fields(tree):
    """For each class in a tree, the lists of fields that a file would give its modules."""
    found = defaultdict(set)
    for node in with_stored_names(flatten(tree).layout).modules:
        found[node.kind.detail.__name__].add(" ".join(node.kind.keys))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", slow_except(["pipelines"], cases.FAMILIES))
def test_what_files_hold_of_a_class_changes_only_with_a_migration(family):
    """If this fails: for a renamed field, set the class's `_stored_as`. For any other change, write a row."""
    today = {name: model for name, (model, _) in cases.FAMILIES[family]().items()}
    built, migrated = stored_fields(today), stored_fields([loaded("models")[name] for name in today])
    shared = built.keys() & migrated.keys()
    assert shared >= {type(model).__name__ for model in today.values()} - {"Adopt"}
    assert {name: built[name] for name in shared} == {name: migrated[name] for name in shared}


def test_pickled_models_are_the_models_that_were_saved():
    assert unpickled("models").keys() == loaded("models").keys()
    for name, model in unpickled("models").items():
        assert_same(model, loaded("models")[name])


def test_a_users_subclass_of_a_built_in_opens_from_a_pickle_and_into_a_template():
    model, output = unpickled("subclass")
    np.testing.assert_allclose(model(cases.ROWS), output, atol=1e-5)
    filled = sn.load(FOLDER / "subclass.safetensors", like=sn.Group(part=cases.Wider()))
    np.testing.assert_allclose(filled.part(cases.ROWS), output, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_except(["k"], ["k", "tied", "gated", "subclass"]))
def test_a_checkpoint_goes_on_as_it_did_in_its_own_release(name, tmp_path):
    path = shutil.copy(FOLDER / "checkpoints" / f"{name}.safetensors", tmp_path)
    result, stop, average = cases.train_with_everything(cases.trained_models()[name], ROWS, path, steps=8)
    found = {
        "losses": result.losses,
        "twice": result.metrics["twice"],
        "best": stop.best,
        "output": result.model(cases.ROWS),
        "average": average.model(cases.ROWS),
    }
    for what, expected in loaded("checkpoints/at-step-8")[name].items():
        np.testing.assert_allclose(found[what], expected, rtol=1e-4, atol=1e-4, err_msg=what)
    assert list(result.validation_steps) == [2, 4, 6, 8]


@pytest.mark.parametrize("name", slow_except(["topk"], RUNS))
def test_a_finished_run_gives_the_codes_that_it_gave(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)
    folder = FOLDER / "finished" / name
    (data,) = json.loads((folder / "settings.json").read_text())["data"]
    assert run(["encode", str(folder), data, "--out", str(tmp_path / "codes.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "codes.npy"), np.load(folder / "codes.npy"), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_except(["tied"], RUNS))
def test_an_unfinished_run_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)
    folder = shutil.copytree(FOLDER / "unfinished" / name, tmp_path / "run")
    (data,) = json.loads((folder / "settings.json").read_text())["data"]
    if name == "jumprelu":  # After its 8 steps it was worse than the mean in its own release too.
        assert run(["train", data, "--out", str(folder), "--resume"]) == 1
        assert run(["train", data, "--out", str(folder), "--resume", "--steps", "300"]) == 0
        return
    assert run(["train", data, "--out", str(folder), "--resume"]) == 0
    found, then = (sn.load(at / "model.safetensors").model.atoms for at in (folder, FOLDER / "finished" / name))
    # Training may have changed, but it must have gone on from the checkpoint, and not from new weights.
    assert np.vdot(found, then) > 0.9 * np.linalg.norm(found) * np.linalg.norm(then)


@pytest.mark.parametrize("name", slow_except(["k"], ["dictionary", "elastic", "pursuit", "psd", "sparse", "k"]))
def test_a_pickled_estimator_gives_what_it_gave(name):
    estimator, codes, rows = unpickled("estimators")[name]
    for one in (estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(one.transform(ROWS[:4]), codes, atol=0.01)
        np.testing.assert_allclose(one.inverse_transform(codes), rows, atol=1e-4)
    assert sklearn.clone(estimator).get_params() == estimator.get_params()


def test_a_pickled_estimator_that_was_not_fitted_has_its_settings():
    for estimator in unpickled("unfitted"):
        settings = sklearn.clone(estimator).get_params()
        assert (settings["n_components"], settings["alpha"]) == (5, 0.5)


def test_pickled_parts_of_models():
    found = unpickled("others")
    assert sn.ties(found["pair"]) == [["[0].weight", "[1].weight"]]
    assert sn.ties(found["view"]) == [["[0]", "[1]"]]
    rebuild, vector, output = found["rebuild"]
    np.testing.assert_allclose(rebuild(vector)(cases.ROWS), output, atol=1e-5)
    moments = found["optimizer"].inner.fast_state[0].mu
    assert [leaf.shape for leaf in jax.tree.leaves(moments)] == [(4, 6), (6,), (6, 4), (4,)]


def test_pickled_results():
    found = unpickled("others")
    assert found["minimum"].model["w"].tolist() == pytest.approx([3, 3])
    assert float(found["fista"].x) == pytest.approx(2)
    assert found["info"].converged.all()
    np.testing.assert_allclose(found["pca"].mean, ROWS.mean(0), atol=1e-5)
    np.testing.assert_allclose(found["codes"][0].todense(), found["codes"][1], atol=1e-5)
    assert unpickled("reports")[1].metrics == {"accuracy": 0.5}
    kinds = [sn.TieError, sn.FormatError, sn.NonFiniteError, sn.unsup.ConvergenceWarning, DataError]
    assert list(zip(map(type, found["errors"]), map(str, found["errors"]))) == list(zip(kinds, "tfncd"))


def test_pickled_tools(tmp_path, monkeypatch):
    found = unpickled("others")
    assert found["curvature"].every == 7
    assert [unpickled("reports")[0].function(-2) for _ in range(2)] == [2, None]
    assert sorted(np.concatenate(list(found["loader"]))) == [0, 1, 2, 3, 4]
    codes = sn.unsup.lasso(jnp.array([[3.0, -3.0]]), found["operator"], 2.0, penalty=found["penalty"], tol=1e-6)
    np.testing.assert_allclose(codes, [[1, 0]], atol=1e-3)  # (2 × 3 − 2) / 2²
    assert isinstance(found["convolution"], sn.unsup.ConvOperator)
    assert found["classes"] == [sn.Dense, sn.unsup.TopK, sn.DataLoader]
    assert {sn.cpu, sn.train, sn.load, sn.minimize, sn.unsup.denoise, sn.unsup.load_sae} < set(found["functions"])

    monkeypatch.chdir(tmp_path)
    callbacks = [found["stopping"], found["callback"], found["checkpoint"]]
    result = sn.train(lambda m: 0 * m.weight.sum(), sn.Dense(1, 1), [()], optax.sgd(1), epochs=9, callbacks=callbacks)
    assert result.step == 5  # The first check, and four with no improvement.
    assert (tmp_path / "run.safetensors").exists()


def test_a_checkpoint_with_moments_for_nnx_statistics_resumes(tmp_path):
    nnx = import_nnx()
    model, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), jnp.arange(12.0).reshape(4, 3)
    train = functools.partial(
        sn.train, lambda m, x: ((m(x) - x) ** 2).mean(), model, [x] * 2, optax.adam(0.1), epochs=2
    )
    path = shutil.copy(FOLDER / "nnx-checkpoint.safetensors", tmp_path)  # After the first epoch.
    np.testing.assert_allclose(train(callbacks=[sn.Checkpoint(path, resume=True)]).losses, train().losses, rtol=1e-5)


def test_the_first_releases_models_are_migrated_to_the_same_fields():
    first, second = stored_fields(loaded("../v1/models")), stored_fields(loaded("models"))
    for name in first.keys() & second.keys() - {"Chain"}:  # A chain's fields are the user's names for its layers.
        assert first[name] <= second[name], name
