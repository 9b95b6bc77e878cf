"""From a table to codes, and back."""

import csv
from pathlib import Path

import duckdb
import numpy as np
import pytest
from sklearn.datasets import load_wine

import sennit as sn
from sennit.cli.main import run
from sennit.data import open_data
from sennit.unsup.fit import plots

WINE = load_wine()
NAMES = ("=1+1", "Äpfel; Säure", *WINE.feature_names[2:])


def write(path, order=slice(None)):
    rows = [[f"wine {n}", *values, kind] for n, (values, kind) in enumerate(zip(WINE.data, WINE.target))]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(row[order] for row in [["name", *NAMES, "class"], *rows])
    return path


@pytest.fixture(scope="module")
def wine_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    options = ["--steps", "800"]
    assert run(["train", str(write(folder / "wine.csv")), *options, "--out", str(folder / "run")]) == 0
    return folder / "run"


def test_the_model_finds_its_columns_in_any_order(sennit, wine_run, tmp_path):
    model = sn.load(wine_run / "model.safetensors")
    assert model.preprocess.columns == NAMES
    np.save(tmp_path / "bare.npy", WINE.data)
    for data in (write(tmp_path / "reversed.csv", slice(None, None, -1)), tmp_path / "bare.npy"):
        status, printed = sennit("encode", wine_run, data, "--out", tmp_path / "codes.npy")
        assert (status, "warning" in printed) == (0, False)
        np.testing.assert_allclose(np.load(tmp_path / "codes.npy"), model.encode(WINE.data), atol=1e-4)
    fewer = write(tmp_path / "fewer.csv", slice(-2))
    assert "no column 'proline'" in sennit("encode", wine_run, fewer, "--out", tmp_path / "codes.npy")[1]


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".csv", ".xlsx", ".parquet"])
def test_codes_in_each_format_decode_to_every_column_in_its_own_units(sennit, wine_run, tmp_path, suffix):
    codes, rebuilt = tmp_path / f"codes[1]{suffix}", tmp_path / f"rebuilt{suffix}"
    assert sennit("encode", wine_run, wine_run.parent / "wine.csv", "--out", codes)[0] == 0
    assert sennit("decode", wine_run, codes, "--out", rebuilt)[0] == 0
    rows = open_data(rebuilt)
    assert rows.columns == (None if suffix.startswith(".np") else NAMES)
    assert (np.square(rows[:] - WINE.data).mean(0) < 0.1 * WINE.data.var(0)).all()
    np.testing.assert_allclose(rows[:], sn.load(wine_run / "model.safetensors")(WINE.data), rtol=1e-4, atol=1e-4)
    assert sorted(tmp_path.iterdir()) == [codes, rebuilt]
    if suffix == ".csv":
        assert rebuilt.read_text("utf-8").startswith('\ufeff"name","class","\'=1+1","Äpfel; Säure",')
    if suffix == ".parquet":
        assert duckdb.read_parquet(str(rebuilt)).columns == ["name", "class", *NAMES]


@pytest.mark.slow
def test_atoms_are_labelled_bars(sennit, wine_run, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "save_bars", lambda path, labels, *_: drawn.append(labels) or path.touch())
    table, options = wine_run.parent / "wine.csv", ("--atoms", 2, "--steps", 100, "--out", tmp_path)
    other = write(tmp_path / "other.csv", slice(None, None, -1))
    assert sennit("train", table, "--columns", "proline,ash", "--validation", other, *options)[0] == 0
    assert drawn == [("proline", "ash")] * 2
    assert sennit("train", "--out", tmp_path, "--resume", "--steps", 101)[0] == 0


def test_incomplete_rows_are_encoded_from_the_cells_that_they_have(sennit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gaps.csv").write_text("a,b\n13,\n,-20\n13,60\n7,-60\n9,-20\n")
    # The one atom lies along the line b = 20 (a - 10).
    scale = sn.unsup.standardization(np.array([[9.0, -20], [11, 20]]))
    decoder = sn.Dense.from_weights(sn.Param(np.array([[1, 20]]) / 401**0.5), bias=False)
    preprocess = sn.unsup.Preprocessor((2,), None, None, scale, columns=("a", "b"))
    sn.save("line.safetensors", sn.unsup.Pipeline(preprocess, sn.unsup.SparseCoder(decoder, lam=1e-5)))
    assert sennit("encode", "line.safetensors", "gaps.csv", "--out", "codes.csv")[0] == 0
    assert sennit("decode", "line.safetensors", "codes.csv", "--out", "filled.csv")[0] == 0
    np.testing.assert_allclose(open_data("filled.csv")[:3], [[13, 60], [9, -20], [13, 60]], rtol=2e-3)


@pytest.mark.slow
def test_an_autoencoder_ignores_what_is_not_known_and_whitening_is_refused(wine_run):
    pipeline = sn.load(wine_run / "model.safetensors")
    known = np.random.default_rng(0).random(WINE.data.shape) < 0.9
    filled = np.asarray(pipeline.decode(pipeline.infer(np.where(known, WINE.data, np.nan), known=known)))
    assert np.square((filled - WINE.data) / WINE.data.std(0))[~known].mean() < 0.9  # The mean would give 1.
    whitened = sn.replace(pipeline, "preprocess.whiten", sn.unsup.zca_whitening(WINE.data))
    with pytest.raises(ValueError, match="whiten"):
        whitened.infer(WINE.data, known=known)


@pytest.mark.parametrize("suffix", [".npy", pytest.param(".csv", marks=pytest.mark.slow)])
def test_unix_times_come_back_to_the_second(tmp_path, suffix):
    times = 1.7e9 + np.linspace(0, 60, 200)
    np.savetxt(tmp_path / "t.csv", np.c_[times, (times - 1.7e9) / 2], "%.3f", ",", header="t,x", comments="")
    model = sn.unsup.fit(tmp_path / "t.csv", steps=300).model
    sn.unsup.encode_file(model, tmp_path / "t.csv", tmp_path / "codes.csv")
    sn.unsup.decode_file(model, tmp_path / "codes.csv", tmp_path / f"rows{suffix}")
    np.testing.assert_allclose(open_data(tmp_path / f"rows{suffix}").precise(slice(None))[:, 0], times, rtol=0, atol=4)
