"""From a table to codes, and back."""

import csv
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile
from sklearn.datasets import load_wine

import sennit as sn
from sennit.cli.main import run
from sennit.data import open_data
from sennit.unsup.fit import plots
from sennit.unsup.fit.signal_samples import clock_columns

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npy", pytest.param(".csv", marks=pytest.mark.slow)])
def test_unix_times_come_back_to_the_second(tmp_path, suffix):
    times = 1.7e9 + np.linspace(0, 60, 200)
    np.savetxt(tmp_path / "t.csv", np.c_[times, (times - 1.7e9) / 2], "%.3f", ",", header="t,x", comments="")
    model = sn.unsup.fit(tmp_path / "t.csv", steps=300).model
    sn.unsup.encode_file(model, tmp_path / "t.csv", tmp_path / "codes.csv")
    sn.unsup.decode_file(model, tmp_path / "codes.csv", tmp_path / f"rows{suffix}")
    np.testing.assert_allclose(open_data(tmp_path / f"rows{suffix}").precise(slice(None))[:, 0], times, rtol=0, atol=4)


def correlated():
    rng = np.random.default_rng(0)
    return pd.DataFrame(7 + rng.normal(size=(120, 2)) @ rng.normal(size=(2, 5)), columns=list("abcde"))


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "mistyped"), [(0, 7000), (0, -999), (1.7e9, 0)])
def test_one_mistyped_cell_spoils_neither_the_filling_nor_the_digits_of_its_column(origin, mistyped):
    whole = correlated() + np.array([0, 0, 0, 0, origin])
    given = whole.copy()
    given.iloc[3, 4], given.iloc[10::5, 4] = mistyped, np.nan
    fitted = sn.unsup.fit(given, steps=300)
    assert fitted.metrics["outliers"] == 1
    assert np.abs(np.asarray(fitted.model(given))[10:, 4] - whole.e[10:]).mean() < 0.2 * whole.e.std()


@pytest.mark.slow
def test_the_unit_of_a_column_that_varies_only_in_held_out_rows_does_not_matter():
    def explained(rare):
        held = correlated()[:12].assign(e=[rare] + [0] * 11)
        return sn.unsup.fit(correlated().assign(e=0), validation=held, keep_outliers=True, steps=300).metrics

    assert explained(1000)["variance_explained"] == pytest.approx(explained(1)["variance_explained"], abs=1e-3)


def test_decode_says_what_is_wrong_with_a_table(sennit, wine_run, tmp_path):
    out = ("--out", tmp_path / "rows.csv")
    assert "not codes. Encode it first" in sennit("decode", wine_run, wine_run.parent / "wine.csv", *out)[1]
    (tmp_path / "codes.csv").write_text("unit_0,unit_1\n0.5,\n1,2\n")
    assert "empty cells among its codes" in sennit("decode", wine_run, tmp_path / "codes.csv", *out)[1]


def test_one_column_is_refused_with_the_command_for_a_signal(sennit, wine_run, tmp_path):
    status, printed = sennit("train", wine_run.parent / "wine.csv", "--columns", "ash", "--out", tmp_path / "run")
    assert (status, "--model conv-psd --kernel 64" in printed) == (1, True)


def test_a_name_that_no_font_has_is_drawn_as_its_number(tmp_path, monkeypatch):
    from matplotlib.font_manager import fontManager

    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if font.name == "DejaVu Sans"])
    for name in ("温度", "column 1"):
        plots.save_bars(tmp_path / f"{len(name)}.png", ["Größe", name], [[1, -1]])
    assert (tmp_path / "2.png").read_bytes() == (tmp_path / "8.png").read_bytes()


TIMES = np.arange(400) / 360


@pytest.mark.parametrize("times", [TIMES.round(2), TIMES + 60 * (TIMES > 0.5), np.where(TIMES == 0.5, np.nan, TIMES)])
def test_a_clock_may_be_rounded_paused_or_have_a_gap(times):
    assert clock_columns(
        open_data(pd.DataFrame({"t": times, "mV": np.sin(9 * TIMES), "on": TIMES > 0.5}), missing="keep")
    ) == ["t"]


@pytest.mark.slow
def test_a_sound_that_ends_in_silence_is_judged_on_its_events(sennit, tmp_path):
    rng = np.random.default_rng(0)
    onsets = (rng.random(2000) < 0.02) & (np.arange(2000) < 1500)
    sound = np.convolve(onsets, np.hanning(10) * np.sin(np.arange(10)), "same") + rng.normal(0, 0.01, 2000)
    wavfile.write(tmp_path / "a.wav", 8000, (9000 * sound).astype(np.int16))
    fitted = sn.unsup.fit(tmp_path / "a.wav", "conv-psd", kernel=12, steps=300, out=tmp_path / "run")
    assert fitted.metrics["variance_explained"] > 0.6
    assert sennit("encode", tmp_path / "run", tmp_path / "a.wav", "--out", tmp_path / "events.csv")[0] == 0
    assert open_data(tmp_path / "events.csv").shape == (2000, 4)
