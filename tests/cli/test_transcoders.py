"""`train --target`."""

import json

import numpy as np
import pytest

import sennit as sn
from sennit.cli.main import run
from sennit.data import open_data
from sennit.unsup.fit.defaults import choose
from sennit.unsup.fit.row_samples import RowSampler
from tests.models import assert_same

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 10, 6)).astype(np.float32)
Y = (500 + 100 * X @ RNG.normal(size=(6, 4))).astype(np.float32)
X[3, 0] += 100  # Outliers of only one side each.
Y[7, 0] += 1e5
OPTIONS = ["--rows", "--model", "topk", "--atoms", "8", "--k", "1", "--batch-size", "32", "--skip"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The two sides are cut into files at different places, and the validation files lie among them."""
    folder = tmp_path_factory.mktemp("transcoder")
    for side, values, cut in [("x", X, 20), ("y", Y, 35)]:
        (folder / side).mkdir()
        for name, part in zip(("0", "1", "held"), np.split(values, [cut, 50])):
            np.save(folder / side / f"{name}.npy", part)
    np.save(folder / "swapped.npy", Y.swapaxes(0, 1))
    return folder


def train(folder, out, *flags):
    held = ["--validation", folder / "x/held.npy", "--validation-target", folder / "y/held.npy"]
    return run(list(map(str, ["train", folder / "x", "--target", folder / "y", *held, *OPTIONS, "--out", out, *flags])))


@pytest.fixture(scope="module")
def trained(folder):
    assert train(folder, folder / "run", "--steps", 600) == 0
    return folder / "run"


def test_rows_and_targets_stay_together(folder):
    sampler = RowSampler(*(open_data(folder / side, rows=True) for side in "xy"))
    _, settings = choose({"model": "topk", "rows": True, "batch_size": 16}, sampler)
    dataset = sampler.dataset(settings)
    target_of = {x.tobytes(): y for x, y in zip(X.reshape(-1, 6), Y.reshape(-1, 4))}
    pairs = [*dataset.loader(settings), *zip(*[(side.held_out[:], side.fitting) for side in dataset.sides])]
    for xs, ys in pairs:
        np.testing.assert_array_equal([target_of[x.tobytes()] for x in xs], ys)
        assert (xs.max() < 10, ys.max() < 1e4) == (True, True)
    assert (dataset.outliers, len(dataset.training) + len(dataset.held_out)) == (2, 598)


@pytest.mark.slow
def test_a_transcoder_predicts_its_targets_in_their_own_units(trained):
    metrics, model = json.loads((trained / "metrics.json").read_text()), sn.load(trained / "model.safetensors")
    x, y = X[50:].reshape(-1, 6), Y[50:].reshape(-1, 4)
    mean = np.delete(Y[:50].reshape(-1, 4), [30, 70], axis=0).mean(0)
    explained = 1 - np.square(model(x) - y).sum() / np.square(y - mean).sum()
    assert explained > 0.95
    assert metrics["variance_explained"] == pytest.approx(float(explained), abs=1e-4)
    assert [metrics[name] for name in ("training_samples", "held_out_samples", "outliers")] == [498, 100, 2]
    without_skip = sn.replace(model, "model.skip", None)
    np.testing.assert_allclose(model.decode(model.encode(x)), without_skip(x), atol=1e-2)


@pytest.mark.slow
def test_a_transcoder_resumes_but_only_with_its_own_targets(sennit, folder, trained, tmp_path):
    assert train(folder, tmp_path / "run", "--steps", 100) == 0
    assert sennit("train", "--out", tmp_path / "run", "--resume", "--steps", 600)[0] == 0
    assert_same(sn.load(tmp_path / "run/model.safetensors"), sn.load(trained / "model.safetensors"))
    np.save(tmp_path / "other.npy", Y[:50][::-1])
    status, printed = sennit("train", "--out", tmp_path / "run", "--resume", "--target", tmp_path / "other.npy")
    assert (status, "checksum of the target" in printed) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target y/0.npy", "has 600 rows, but its target y/0.npy has 350"),
        ("--target swapped.npy", "sequences of 10 rows, but its target swapped.npy of 60"),
        ("--target x", "--target names all of the data"),
        ("--target y --model tied", "--target is for --model topk or"),
        ("--skip", "needs --target"),
        ("--target y --validation swapped.npy", "Give them with --validation-target"),
        ("--target y --validation-target swapped.npy", "needs both"),
    ],
)
def test_targets_that_do_not_fit_are_refused_in_one_line(sennit, folder, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(folder)
    status, printed = sennit("train", "x", "--rows", "--model", "topk", "--out", tmp_path / "run", *flags.split())
    assert (status, printed.count("\n")) == (1, 1)
    assert words in printed
