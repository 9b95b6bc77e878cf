"""`fit`: the command's training from Python, and a fitted model in the data's units."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data as photos
from sklearn.datasets import load_wine

import sennit as sn
from sennit.cli.main import run as sennit
from sennit.data import DataError, open_data
from sennit.unsup import FitError, fit
from tests.models import assert_same
from tests.unsup.fit.samples import planted_rows

ROWS = 500 + 100 * planted_rows(300)
QUICK = {"atoms": 8, "steps": 30}


def wine():
    return load_wine(as_frame=True).data


def test_an_array_its_file_and_the_command_give_the_same_bits_and_only_out_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ROWS)
    runs = [fit(data, "topk", **QUICK) for data in (ROWS, "x.npy", open_data("x.npy"))]
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
    assert sennit(["train", "x.npy", "--model", "topk", "--atoms", "8", "--steps", "30", "--out", "run"]) == 0
    for run in runs:
        assert_same(run.model, sn.load("run/model.safetensors"), atol=0, rtol=0)
        assert run.metrics == json.loads((tmp_path / "run/metrics.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tied", "dictionary"])
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(tmp_path, model):
    fit(ROWS, model, atoms=8, steps=30, out=tmp_path / "whole")
    fit(ROWS, model, atoms=8, steps=17, out=tmp_path / "parts")
    with pytest.raises(ValueError, match="data was in memory"):
        fit(out=tmp_path / "parts", resume=True)
    sn.seed(7)
    assert len(fit(ROWS, out=tmp_path / "parts", resume=True, steps=30).losses) == 30
    drawn = sn.Dense(2, 2)
    sn.seed(7)
    assert_same(drawn, sn.Dense(2, 2))
    assert (tmp_path / "parts/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [("tied", {"whiten": True}), ("topk", {"standardize": True}), ("dictionary", {}), ("relu", {})],
)
def test_a_fitted_model_has_an_autoencoders_methods_in_the_units_of_the_data(model, options):
    fitted, x = fit(ROWS, model, **QUICK, **options).model, ROWS[:12].reshape(3, 4, 16)
    codes, entries = fitted.encode(x), fitted.encode_sparse(x)
    assert codes.any()
    np.testing.assert_allclose(entries.todense(), codes, atol=1e-4)
    expected = np.asarray(codes) @ np.asarray(fitted.atoms) + np.asarray(fitted.decode(np.zeros((1, 8))))
    for found in (fitted.decode(codes), fitted.decode(entries), fitted(x)):
        np.testing.assert_allclose(found, expected, atol=0.01)
    assert np.std(expected - x) < np.std(x)


@pytest.mark.slow
def test_topk_is_one_architecture_and_patches_decode_with_their_own_contrast():
    images = photos.camera()[100:160, 200:260].reshape(1, 60, 60)
    of_patches, of_rows = fit(images, "topk", patch=4, samples=300, **QUICK).model, fit(ROWS, "topk", **QUICK).model
    assert sn.summary(of_patches.model) == sn.summary(of_rows.model)
    patches = images[:, :4, :4]
    np.testing.assert_allclose(of_patches.decode(of_patches.encode(patches), patches), of_patches(patches), atol=1e-3)
    with pytest.raises(ValueError, match="Pass the raw patches"):
        of_patches.decode(of_patches.encode(patches))


def test_the_dictionary_is_that_of_the_fast_learner():
    x = planted_rows(600)
    found = fit(x, "dictionary", atoms=32, lam=0.1, steps=60, preprocess=False, validation=x[:50]).model
    learned = sn.unsup.learn_dictionary(x, 32, 0.1, steps=60)
    assert found.model.loss(x) == pytest.approx(float(learned.loss(x)), rel=0.02)


@pytest.mark.slow
def test_a_penalty_takes_the_place_of_l1(tmp_path):
    pairs = sn.unsup.GroupL1(np.arange(8) // 2)
    fit(ROWS, "dictionary", penalty=pairs, lam=2.0, out=tmp_path, **QUICK)
    is_active = np.asarray(sn.load(tmp_path / "model.safetensors").encode(ROWS)) != 0
    assert 0 < is_active.mean() < 0.9
    np.testing.assert_array_equal(is_active[:, ::2], is_active[:, 1::2])
    with pytest.raises(ValueError, match="without its `penalty=`"):
        fit(ROWS, out=tmp_path, resume=True)
    for other in (sn.unsup.GroupL1(np.arange(8) % 4), sn.unsup.GroupL1(np.arange(8) // 2, nonnegative=True)):
        with pytest.raises(ValueError, match="it was run with `penalty=GroupL1"):
            fit(ROWS, penalty=other, out=tmp_path, resume=True)
    assert fit(ROWS, penalty=sn.unsup.GroupL1(np.arange(8) // 2), out=tmp_path, resume=True).metrics["steps"] == 30


@pytest.mark.slow
def test_without_preprocessing_the_mean_does_not_count_as_variance_explained():
    x = 1 + planted_rows(300) / planted_rows(300).std()
    run = fit(x, "topk", k=4, preprocess=False, validation=x[:50], keep_outliers=True, **QUICK)
    expected = 1 - np.square(run.model(x[:50]) - x[:50]).sum() / np.square(x[:50] - x[:50].mean(0)).sum()
    assert run.metrics["variance_explained"] == pytest.approx(float(expected), abs=1e-3)


def test_an_estimator_fails_only_if_it_diverges_and_names_its_own_arguments():
    x = 3 + np.random.default_rng(0).normal(size=(60, 2))
    coder = sn.unsup.DictionaryEstimator(1, alpha=2.0, center=False, steps=3, random_state=0).fit(x)
    assert x.var(0).sum() < np.square(coder.inverse_transform(coder.transform(x)) - x).sum(1).mean() < 7
    assert not coder.set_params(alpha=1e3).fit_transform(x).any()
    with pytest.raises(FitError, match="lower `alpha=` or `learning_rate=`"):
        sn.unsup.SparseAutoEncoderEstimator(4, steps=3, learning_rate=100, random_state=0).fit(x)


@pytest.mark.slow
def test_a_fitted_model_takes_one_row_and_what_fit_takes(tmp_path):
    table = pd.DataFrame(ROWS).add_prefix("x")
    model, rows = fit(table, "topk", **QUICK).model, table.to_numpy()[:4]
    codes = np.asarray(model.encode(rows))
    table[:4].iloc[:, ::-1].to_csv(tmp_path / "x.csv", index=False)
    for given_as in (tmp_path / "x.csv", scipy.sparse.csr_array(rows)):
        np.testing.assert_allclose(model.encode(given_as), codes, atol=1e-4)
    np.testing.assert_allclose(model.encode(rows[1]), codes[1], atol=1e-4, strict=True)
    np.testing.assert_allclose(model.decode(model.encode_sparse(rows[1])), model(rows[1]), atol=0.01, strict=True)
    np.testing.assert_array_equal(model.decode(scipy.sparse.csr_array(codes)), model.decode(codes))
    hidden = np.eye(4, 16, dtype=bool)
    masked = np.ma.array(np.where(hidden, -9999, rows), mask=hidden)
    np.testing.assert_array_equal(model.encode(masked), model.encode(np.where(hidden, np.nan, rows)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"atom": 4}, TypeError, "Did you mean atoms"),
        ({"steps": 2.5}, TypeError, "`steps=` must be of type int"),
        ({"atoms": 0}, ValueError, "`atoms=` must be at least 1"),
        ({"model": "pca"}, ValueError, "no model 'pca'"),
        ({"model": "dictionary", "rate": 0.1}, ValueError, "`rate=` is for"),
        ({"model": "dictionary", "k": 2, "lam": 1}, ValueError, "in its place"),
        ({"resume": True}, ValueError, "`out=`"),
        ({"validation": 0.2}, TypeError, "`validation=` takes paths"),
        ({"devices": 2}, TypeError, "`devices=` takes"),
        ({"device": 1}, TypeError, "`device=` takes"),
        ({"data": []}, DataError, "empty"),
        ({"data": np.where(ROWS > 600, np.nan, ROWS)}, DataError, "NaN.*missing="),
        ({"data": ROWS[:, 0]}, DataError, "one column.*`model='conv-psd'` `kernel=64`"),
    ],
)
def test_errors_name_the_argument(options, error, words):
    with pytest.raises(error, match=words):
        fit(**{"data": ROWS, **options})


def test_open_validation_data_must_have_the_columns_in_the_same_order():
    table = pd.DataFrame(ROWS).add_prefix("x")
    backwards = open_data(table.iloc[:, ::-1])
    with pytest.raises(DataError, match="other columns than the training data"):
        fit(table, validation=backwards)
    with pytest.raises(DataError, match="other columns than the training data"):
        fit(ROWS, "topk", target=table, validation=ROWS, validation_target=backwards)


def test_a_table_needs_no_option():
    table = wine()
    run = fit(table)
    assert (run.settings["standardize"], run.settings["atoms"]) == (True, 8 * 13)
    assert run.metrics["variance_explained"] > 0.9
    errors = (np.asarray(run.model(table)) - table.to_numpy()) / table.to_numpy().std(0)
    assert np.square(errors).mean(0).max() < 0.1
    np.testing.assert_array_equal(run.model.encode(table.iloc[:, ::-1]), run.model.encode(table.to_numpy()))


@pytest.mark.slow
def test_every_incomplete_row_is_learned_from_and_encoded():
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 8))
    gaps = whole.copy()
    gaps[np.arange(400), rng.integers(8, size=400)] = np.nan
    for data, options in [(pd.DataFrame(gaps, columns=list("abcdefgh")), {}), (gaps, {"missing": True, "lam": 0.1})]:
        run = fit(data, atoms=16, steps=600, **options)
        assert run.metrics["training_samples"] + run.metrics["held_out_samples"] == 400
        assert np.std((run.model(gaps) - whole)[np.isnan(gaps)]) < 0.2 * whole.std()


@pytest.mark.slow
@pytest.mark.parametrize("origin", [1.7e9, -3e12])
def test_a_column_far_from_zero_keeps_its_digits(origin, tmp_path):
    seconds = np.random.default_rng(0).uniform(0, 60, 300)
    x = np.stack([origin + seconds, seconds / 7, np.sin(seconds)], 1)
    fit(x, standardize=True, atoms=12, lam=0.01, steps=600, out=tmp_path)
    model = sn.load(tmp_path / "model.safetensors")
    assert np.abs(model.decode(model.encode(x)) - x)[:, 0].mean() < 1


def spectra(rng):
    peaks = np.exp(-np.square((np.arange(120) - np.array([[30], [60], [85]])) / 6))
    return rng.uniform(0, 1, (400, 3)) @ peaks + 0.005 * rng.normal(size=(400, 120))


@pytest.mark.slow
@pytest.mark.parametrize("as_table", [False, True])
def test_training_on_a_few_directions_of_many_does_not_get_worse(as_table):
    x = spectra(np.random.default_rng(0))
    run = fit(pd.DataFrame(x).add_prefix("nm") if as_table else x)
    means = run.losses.reshape(30, 100).mean(1)
    assert (means < 1.05 * np.minimum.accumulate(means)).all()
    # In the data's units, since standardising gives a table's columns of pure noise as much weight as its peaks.
    assert 1 - np.square(np.asarray(run.model(x)) - x).mean() / x.var(0).mean() > (0.995 if as_table else 0.95)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    rows=st.sampled_from([5, 12, 40, 300]),
    width=st.sampled_from([2, 3, 13, 70]),
    conditioning=st.sampled_from([1, 1e2, 1e6]),
    scale=st.sampled_from([1e-12, 1, 1e12]),
    offset=st.sampled_from([0, 1e7]),
    as_table=st.booleans(),
)
def test_no_default_run_diverges(rows, width, conditioning, scale, offset, as_table):
    rng = np.random.default_rng([rows, width])
    mixing = np.geomspace(1, 1 / conditioning, width)[:, None] * np.linalg.qr(rng.normal(size=(width, width)))[0]
    x = scale * (offset + rng.normal(size=(rows, width)) @ mixing)
    run = fit(pd.DataFrame(x).add_prefix("x") if as_table else x)
    means = run.losses.reshape(30, 100).mean(1)
    assert means[-1] < min(means[0], 1.1 * means.min())
    assert run.metrics["variance_explained"] > 0


@pytest.mark.slow
def test_a_run_that_ends_worse_than_the_mean_fails_and_the_earlier_one_stands(tmp_path):
    fit(ROWS, out=tmp_path, **QUICK)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FitError, match="no better than the mean"):
        fit(ROWS, out=tmp_path, overwrite=True, rate=30.0, **QUICK)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FitError):
        fit(ROWS, out=tmp_path / "new", rate=30.0, **QUICK)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [".next"]


def recording(length=6000):
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 12)
    shapes = np.stack([np.exp(-8 * t**2), np.sin(3 * np.pi * t) * np.exp(-2 * t**2)])
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    clean = sum(np.convolve(rng.random(length) < 0.01, shape)[:length] for shape in shapes)
    return shapes, 40 + 1000 * (clean + rng.normal(0, 0.03, length))


@pytest.mark.slow
def test_the_shapes_in_a_signal_are_found_and_its_clock_is_no_channel():
    shapes, signal = recording()
    model = fit(pd.DataFrame({"time": np.arange(6000) / 360, "mV": signal}), "conv-psd", kernel=20, steps=600).model
    assert model.preprocess.columns == ("mV",)
    filters = np.asarray(model.model.atoms[:, 0].T)
    for shape in shapes:
        assert max(np.abs(np.correlate(found, shape, "full")).max() for found in filters) > 0.95
    assert np.std(model.decode(model.infer(signal))[:, 0] - signal) < 0.6 * signal.std()


@pytest.mark.slow
def test_a_signal_is_encoded_in_blocks_as_it_is_whole(monkeypatch):
    from sennit.unsup.fit import encoding

    _, signal = recording(500)
    model = fit(signal, "conv-psd", kernel=8, steps=10).model
    monkeypatch.setattr(encoding, "_MOMENTS_AT_ONCE", 130)
    coder = encoding.Coder(model)
    codes = np.concatenate([block.codes for block in coder.blocks(open_data(signal))])
    assert codes.shape == (500, 4)
    np.testing.assert_allclose(codes[:493], model.encode(signal), atol=1e-4)
    decoded = np.concatenate(list(coder.decoded(open_data(codes))))
    np.testing.assert_allclose(decoded[:493], model.decode(codes[:493])[:493], atol=0.01)
