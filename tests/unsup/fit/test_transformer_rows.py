"""What a transformer's activations need of `fit`: units for outliers, no padding, a true L0, and a way to go on."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sennit as sn
from sennit.data.padding import padding_in
from sennit.unsup.fit.outliers import OutlierUnits
from sennit.unsup.fit.settings import Settings

WIDTH = 32
ATOMS = np.random.default_rng(0).normal(size=(48, WIDTH)) / np.sqrt(WIDTH)


def sequences(count, seed, length=16):
    """Each row is a sum of three atoms and a little noise, far from the origin."""
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(1, 2, (count, length, 3, 1))
    rows = (sizes * ATOMS[rng.integers(len(ATOMS), size=(count, length, 3))]).sum(2)
    return np.float32(40 * (rows + 0.02 * rng.normal(size=rows.shape)) + 100)


def with_outliers(count, seed):
    """Every first token is huge in one direction, and a third of the second tokens in another."""
    x, rng = sequences(count, seed), np.random.default_rng(seed)
    x[:, 0] += rng.uniform(10_000, 30_000, (count, 1)) * (ATOMS[0] + ATOMS[1])
    x[::3, 1, 7] -= 50_000
    return x


def explained(model, rows):
    return 1 - np.square(model(rows) - rows).sum() / np.square(rows - rows.mean(0)).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"model": "topk", "k": 8},
        pytest.param({"model": "topk", "k": 8, "whiten": True}, marks=pytest.mark.slow),
        pytest.param({"model": "batch-topk", "k": 8}, marks=pytest.mark.slow),
        pytest.param({"model": "jumprelu", "k": 8}, marks=pytest.mark.slow),
        pytest.param({"model": "gated", "lam": 0.3}, marks=pytest.mark.slow),
        pytest.param({"model": "relu", "lam": 0.2}, marks=pytest.mark.slow),
        pytest.param({"model": "tied", "lam": 0.2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_export_reconstructs_outliers_which_do_not_flatter_the_figures(tmp_path, options):
    x = with_outliers(60, seed=2)
    run = sn.unsup.fit(with_outliers(200, seed=1), validation=x, rows=True, atoms=128, steps=400, **options)
    sn.unsup.save_sae(tmp_path / "sae", run.model)
    errors = np.linalg.norm(sn.unsup.load_sae(tmp_path / "sae")(x) - x, axis=-1)
    is_outlier = np.linalg.norm(x, axis=-1) > 5000
    usual = np.linalg.norm(x[~is_outlier] - 100, axis=-1).mean()
    assert errors[is_outlier].max() < 2 * usual  # They lie 100 to 500 times as far out.
    assert run.metrics["variance_explained"] == pytest.approx(explained(run.model, x[~is_outlier]), abs=1e-4)
    assert run.metrics["variance_explained"] > 0.8
    assert bool(sn.ties(run.model)) == (options["model"] == "tied")


@given(st.integers(0, 100), st.integers(1, 3), st.floats(-6, 6))
def test_the_outliers_units_leave_ordinary_rows_alone_and_bring_outliers_among_them(seed, rank, power):
    rng, scale = np.random.default_rng(seed), 10.0**power
    ordinary, far = rng.normal(size=(2, 1000, WIDTH))
    far = far[:40] + 300 * rng.normal(size=(40, rank)) @ rng.normal(size=(rank, WIDTH))
    ordinary, far = (np.float32(scale * (rows + 7)) for rows in (ordinary, far))
    settings = Settings(model="topk", data=[], seed=0, steps=1, atoms=256, lam=0, batch_size=1, whiten=False, k=16)
    units = OutlierUnits.of(ordinary, far, settings)
    assert len(units.directions) == rank
    assert np.mean((units.rest_of(ordinary) == ordinary).all(1)) > 0.99
    assert np.linalg.norm(units.rest_of(far) / scale - 7, axis=1).max() < 2 * np.sqrt(WIDTH)
    unrelated = np.float32(300 * scale * rng.normal(size=(400, WIDTH)))
    assert OutlierUnits.of(ordinary, unrelated, settings) is None


@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.slow)])
def test_padding_is_neither_learned_nor_counted(tmp_path, side):
    real, other = sequences(64, seed=1, length=20), sequences(10, seed=2, length=20)
    widths = [(0, 0), (0, 108) if side == "right" else (108, 0), (0, 0)]
    options = {"model": "topk", "rows": True, "atoms": 16, "k": 1, "steps": 60}
    padded = sn.unsup.fit(np.pad(real, widths), validation=np.pad(other, widths), out=tmp_path, **options)
    assert [padded.metrics[name] for name in ("training_samples", "held_out_samples", "outliers")] == [1280, 200, 0]
    assert padded.metrics["variance_explained"] == pytest.approx(
        explained(padded.model, other.reshape(-1, WIDTH)), abs=1e-4
    )
    assert padded.metrics["variance_explained"] < 0.5
    assert json.loads((tmp_path / "metrics.json").read_text())["l0"] == 1
    assert not list(tmp_path.glob("filters.png"))


def test_only_rows_of_one_value_at_either_end_of_a_sequence_are_padding():
    x = sequences(3, seed=0, length=5)
    x[0, 3:], x[1, 2], x[2, :1] = 0, 0, -1
    assert padding_in(sn.data.open_data(x, rows=True), are_tokens=True).tolist() == [3, 4, 10]
    matrix = sn.data.open_data(x.reshape(15, WIDTH))
    assert padding_in(matrix, are_tokens=True).tolist() == [3, 4, 7, 10]
    assert padding_in(matrix, are_tokens=False).tolist() == []


@pytest.mark.slow
@pytest.mark.parametrize("model", ["batch-topk", "jumprelu", "gated"])
def test_new_rows_use_k_units(model):
    run = sn.unsup.fit(sequences(1500, seed=1), model, rows=True, atoms=128, k=5, steps=400)
    assert (run.model.encode(sequences(400, seed=2)) != 0).sum(-1).mean() == pytest.approx(5, rel=0.03)


@pytest.mark.slow
def test_the_figure_of_a_whitened_model_is_in_the_datas_units_and_about_the_rows_own_mean():
    x, other = (sequences(100, seed).reshape(-1, WIDTH) * np.geomspace(1, 30, WIDTH) for seed in (1, 2))
    run = sn.unsup.fit(x, "topk", validation=other + 50, whiten=True, atoms=64, k=4, steps=200)
    assert run.metrics["variance_explained"] == pytest.approx(explained(run.model, np.float32(other + 50)), abs=1e-4)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    run = sn.unsup.fit(with_outliers(200, seed=1), "topk", rows=True, atoms=128, k=8, steps=150, out=folder / "run")
    sn.unsup.save_sae(folder / "peer", run.model, "sparsify")
    return folder, run.model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "peer"])
def test_a_start_goes_on_and_does_no_harm(earlier, name):
    folder, before = earlier
    new, judged = with_outliers(300, seed=3), with_outliers(60, seed=2)
    ordinary = judged[:, 2:].reshape(-1, WIDTH)
    briefly, longer = (sn.unsup.fit(new, rows=True, start=folder / name, steps=steps).model for steps in (3, 600))
    assert explained(briefly, ordinary) > explained(before, ordinary) - 0.003
    assert 1 - explained(longer, ordinary) < 0.9 * (1 - explained(before, ordinary))
    assert np.linalg.norm(longer(judged[:, 0]) - judged[:, 0], axis=1).max() < 300


@pytest.mark.slow
def test_a_start_revives_dead_units_in_any_units_of_the_data(tmp_path):
    results = []
    for scale in (1e-4, 1e3):
        x = scale * (sequences(300, seed=1) - 100)
        model = sn.unsup.sparse_autoencoder(WIDTH, 64, sn.unsup.TopK(3), key=jax.random.key(0))
        model = sn.replace(model, "encoder.bias", sn.Param(np.float32(-50 * scale * (np.arange(64) >= 32))))
        sn.unsup.save_sae(tmp_path / str(scale), model)
        assert (model.encode(x)[..., 32:] != 0).mean() < 1e-3
        results.append(sn.unsup.fit(x, rows=True, start=tmp_path / str(scale), steps=1500).metrics)
    assert results[0]["variance_explained"] == pytest.approx(results[1]["variance_explained"], abs=0.03)
    assert max(metrics["dead_fraction"] for metrics in results) < 0.3  # The data needs 48 of the 64.


@pytest.mark.parametrize(
    ("sparsifier", "width", "options", "message"),
    [
        (sn.unsup.TopK(2), 8, {}, "has a width of 32, but .* needs 8 features"),
        (sn.unsup.TopK(2), WIDTH, {"atoms": 99}, "has `atoms=16`, not 99"),
        (sn.unsup.TopK(2), WIDTH, {"model": "relu"}, "has `model=topk`, not relu"),
        (sn.unsup.ReLU(0.0), WIDTH, {}, "does not say what penalty made it sparse. Give it with `lam=`"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(tmp_path, sparsifier, width, options, message):
    sn.unsup.save_sae(tmp_path / "sae", sn.unsup.sparse_autoencoder(width, 16, sparsifier))
    with pytest.raises(ValueError, match=message):
        sn.unsup.fit(sequences(20, seed=0), rows=True, start=tmp_path / "sae", **options)


@pytest.mark.slow
def test_a_model_that_beats_the_training_mean_is_kept_though_the_held_out_rows_are_all_alike():
    x = sequences(100, seed=1)
    alike = x[:1, :1] + np.random.default_rng(0).normal(size=(1, 40, WIDTH))
    run = sn.unsup.fit(x, "topk", rows=True, validation=alike, atoms=64, k=3, steps=100)
    assert run.metrics["variance_explained"] == pytest.approx(explained(run.model, np.float32(alike[0])), rel=1e-3)
    assert run.metrics["variance_explained"] < 0
