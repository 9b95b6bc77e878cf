"""What a contributor can do to a class without losing users' files, tried with rows and classes made up here."""

import copy
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import sennit as sn
from sennit.cli.main import run
from sennit.files import container, pickles, version1
from sennit.files.migrate import read_current
from sennit.files.rewriting import part
from tests.models import assert_same, param, reconstruction
from tests.released.pickles import unpickle

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_row_can_nest_add_and_move_arrays_and_the_optimiser_follows(tmp_path, monkeypatch):
    def row(old):
        old["layer"] = part("Dense", weight=old.pop("w"), bias=param(5, 5), activation=None)
        old.rename(tied="back")
        old["count"] = sn.State(3)
        old.arrange("count layer back")

    monkeypatch.setitem(version1.MODULES, "Group", row)
    path = shutil.copy(FIXTURES / "v1" / "checkpoint.safetensors", tmp_path)
    layer = sn.Dense(1, 2)
    like = sn.Group(count=sn.State(0), layer=layer, back=layer.weight.T)
    assert {"count", "layer.weight", "layer.bias"} < read_current(path).tensors.keys()
    assert jax.tree.structure(sn.load(path)) == jax.tree.structure(like)
    assert_same(sn.load(path, like=like), sn.load(path))

    # The file holds two steps of SGD with momentum 0.5 down a slope of 1: w = −2.5, and its next step is 1.75.
    # The new bias has no momentum yet, so its step is 1.
    optimizer, resume = optax.sgd(1.0, momentum=0.5), sn.Checkpoint(path, resume=True)
    model = sn.train(lambda m: m.back.sum() + m.layer.bias.sum(), like, [()] * 3, optimizer, callbacks=[resume]).model
    assert (model.back.tolist(), model.layer.bias.tolist(), int(model.count)) == ([[-4.25], [-4.25]], [4, 4], 3)


@pytest.mark.slow
def test_moments_and_the_best_model_follow_a_new_order_of_arrays(tmp_path, monkeypatch):
    class Backwards(sn.Dense):
        def __init__(self, n_in, n_out):
            self.bias = None
            super().__init__(n_in, n_out)

    def resumed(layer, name):
        path = shutil.copy(FIXTURES / "v1" / "stopping.safetensors", tmp_path / name)
        model = sn.Chain(layer(4, 3), sn.BatchNorm(3), sn.Dropout(0.25), layer(3, 4))
        data = sn.DataLoader(np.load(FIXTURES / "v1" / "rows.npy"), batch_size=8, shuffle=True, drop_last=True)
        stop = sn.EarlyStopping(patience=50, every=2, min_delta=100, restore_best=True)
        callbacks = [stop, sn.Checkpoint(path, resume=True)]
        return sn.train(reconstruction, model, data, optax.adam(0.01), steps=12, callbacks=callbacks)

    best = sn.params(resumed(sn.Dense, "plain").model)
    monkeypatch.setitem(version1.MODULES, "Dense", lambda old: old.arrange("bias weight"))
    result = resumed(Backwards, "backwards")
    np.testing.assert_allclose(result.losses, np.load(FIXTURES / "v1" / "stopping-losses.npy"), rtol=1e-4)
    assert list(sn.params(result.model)) != list(best)
    assert_same(dict(sn.params(result.model)), dict(best))


@pytest.mark.parametrize("release", ["v1", "v1-c062117"])
def test_pickles_go_through_the_same_rows(release, monkeypatch):
    monkeypatch.setitem(version1.MODULES, "Dense", lambda old: old.update(gain=sn.State(7)))
    pair = unpickle(FIXTURES / release / "pickles" / "others.pickle")["pair"]
    assert [int(layer.gain) for layer in pair] == [7, 7]
    assert sn.ties(pair) == [["[0].weight", "[1].weight"]]
    # What is written today is not migrated again.
    assert not hasattr(pickle.loads(pickle.dumps(sn.Dense(1, 1))), "gain")


def test_a_class_that_is_gone_opens_as_the_one_that_its_row_names(tmp_path, monkeypatch):
    tensors, document = container.read_file(FIXTURES / "v1" / "checkpoint.safetensors")
    monkeypatch.setattr(container, "FORMAT_VERSION", 1)
    container.write_file(tmp_path / "old", tensors, document | {"tree": document["tree"] | {"class": "sennit.Gone"}})
    with pytest.raises(sn.FormatError, match="'sennit.Gone', which this Sennit does not have"):
        sn.load(tmp_path / "old")
    monkeypatch.setitem(version1.MODULES, "Gone", lambda old: old.become("Group"))
    assert sn.load(tmp_path / "old")["w"].tolist() == [[-2.5, -2.5]]


class Gain(sn.Module):
    def __init__(self):
        self.g = param(1)


def renamed_gain():
    def init(self):
        self.gain = param(1)

    return type(Gain)("Gain", (sn.Module,), {"__init__": init, "__module__": __name__, "_stored_as": {"gain": "g"}})


def test_a_renamed_field_changes_no_file(tmp_path, monkeypatch):
    def train(model, name, steps):
        checkpoint = sn.Checkpoint(tmp_path / name, resume=True)
        loss, optimizer = lambda m: jax.tree.leaves(m)[0].sum(), optax.sgd(1.0, momentum=0.5)
        return sn.train(loss, {"a": [model]}, [()] * steps, optimizer, callbacks=[checkpoint]).model["a"][0]

    old_pickle, renamed = pickle.dumps(Gain()), renamed_gain()
    sn.seed(0)
    train(Gain(), "before", 2)
    train(renamed(), "after", 2)
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    assert "a[0].g" in safetensors.numpy.load_file(tmp_path / "after")
    assert sn.load(tmp_path / "before", like={"a": [renamed()]})["a"][0].gain.tolist() == [1 - 1 - 1.5]

    monkeypatch.setitem(globals(), "Gain", renamed)
    for model in (pickle.loads(old_pickle), pickle.loads(pickle.dumps(renamed())), copy.deepcopy(renamed())):
        assert list(sn.params(model)) == ["gain"]


def public_objects():
    codes = sn.unsup.sparse_autoencoder(2, 4, sn.unsup.TopK(1))
    return [
        sn.Chain(codes, jax.nn.relu),
        sn.destructure(codes)[1],
        sn.unsup.SparseCodes(jnp.zeros(1, int), jnp.zeros(1, int), jnp.ones(1), (1, 2)),
        sn.unsup.pca(np.eye(2)),
        sn.unsup.L1(),
        sn.unsup.PSDEstimator(3),
        sn.DataLoader(np.arange(3)),
        sn.NonFiniteError("n", 3),
    ]


def test_a_pickle_names_no_file_of_the_package():
    for value in public_objects():
        data = pickle.dumps(value, 2)
        modules = {name.split()[0] for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
        assert {name for name in modules if name.startswith("sennit")} == {"sennit"}
        assert type(pickle.loads(data)) is type(copy.copy(value)) is type(copy.deepcopy(value)) is type(value)


def test_whatever_a_newer_release_wrote_is_refused_in_one_line(tmp_path, monkeypatch, capsys):
    def train():
        checkpoint = sn.Checkpoint(tmp_path / "run.safetensors", resume=True)
        sn.train(lambda m: m.weight.sum(), sn.Dense(1, 1), [()], optax.sgd(1.0), callbacks=[checkpoint])

    with monkeypatch.context() as future:
        future.setattr(container, "FORMAT_VERSION", 3)
        future.setattr(pickles, "_CURRENT", pickles._Version(3))
        train()
        newer = [pickle.dumps(value).replace(b"layout", b"future") for value in public_objects()]
    line = r"^[^\n]* is from a newer Sennit: it has format version 3, [^\n]* Upgrade Sennit\.$"
    for opening in (train, lambda: sn.load(tmp_path / "run.safetensors")):
        with pytest.raises(sn.FormatError, match=line):
            opening()
    for data in newer:
        with pytest.raises(sn.FormatError, match=line):
            pickle.loads(data)
    assert run(["inspect", str(tmp_path / "run.safetensors")]) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert message.endswith("Upgrade Sennit.")


@pytest.mark.slow
def test_old_pickles_open_in_a_new_process_with_no_import_hook():
    program = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    pickle.load(file)
assert not any("sennit" in type(finder).__module__ for finder in sys.meta_path)
"""
    for path in ("v1/pickles/estimators.pickle", "v1-c062117/pickles/others.pickle"):
        subprocess.run([sys.executable, "-c", program, FIXTURES / path], check=True)


def test_a_pickled_optimiser_state_gains_no_leaf_for_what_is_not_trained(monkeypatch):
    old = FIXTURES / "v1-c062117" / "pickles" / "others.pickle"
    before = jax.tree.leaves(unpickle(old)["optimizer"])
    released = version1.MODULES.get("AutoEncoder", lambda old: None)

    def row(old):
        if old["idle"] is not None:
            old["count"] = sn.State(jnp.zeros(old["idle"].shape, old["idle"].dtype))
        released(old)

    monkeypatch.setitem(version1.MODULES, "SparseAutoEncoder", row)
    assert_same(jax.tree.leaves(unpickle(old)["optimizer"]), before)
