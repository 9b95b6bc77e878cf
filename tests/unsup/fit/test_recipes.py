import json

import jax
import numpy as np
import pytest
from skimage import data as photos

import sennit as sn
from sennit.cli.main import run
from sennit.unsup.fit.defaults import RECIPES
from sennit.unsup.fit.scaling import fit_preprocessor
from tests.unsup.fit.samples import chosen, planted_rows

DATA = {
    "matrix": (planted_rows(200), {}),
    "whitened matrix": (planted_rows(200), {"whiten": True}),
    "images": (photos.camera()[100:160, 200:230].reshape(2, 30, 30) / 255, {"patch": 4, "samples": 200}),
}
CASES = [(model, data) for model in RECIPES for data in DATA if data == "images" or not RECIPES[model].slides]


@pytest.mark.parametrize(
    ("model", "data"), [case for case in CASES if case[1] != "whitened matrix" or case[0] == "tied"]
)
def test_neither_the_units_nor_the_offset_of_the_data_matter(tmp_path, model, data):
    values, options = DATA[data]

    def outcome(scale, offset):
        np.save(tmp_path / "x.npy", scale * (values + offset))
        recipe, settings, sampler = chosen(tmp_path / "x.npy", model=model, atoms=4, lam=0.3, **options)
        dataset = sampler.dataset(settings)
        pipeline = recipe.pipeline(settings, dataset)
        # Every later step depends on the data only through what the model is shown.
        shown = pipeline.prepare_centered(dataset.training[:])
        restored = pipeline.preprocess.restore(shown / 2, dataset.training[:]) / scale - offset
        return shown, restored, jax.tree.leaves(pipeline.model)

    expected = outcome(1, 0)
    for scale, offset in [(1e-8, 0), (1e8, 0), (3, 100)]:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01), outcome(scale, offset), expected)


def test_standardized_columns_may_each_have_their_own_units(tmp_path):
    rows = np.hstack([planted_rows(200), np.full((200, 1), 0.1), np.zeros((200, 1))])
    rows[7, 0] = 500

    def shown(scales):
        np.save(tmp_path / "x.npy", scales * (rows + 1))
        _, settings, sampler = chosen(tmp_path / "x.npy", standardize=True)
        dataset = sampler.dataset(settings)
        assert dataset.outliers == 1
        return fit_preprocessor(dataset, settings).transform(dataset.training[:])

    prepared = shown(1)
    np.testing.assert_allclose(prepared.var(0), [18 / 16] * 16 + [0, 0], atol=1e-4)
    np.testing.assert_allclose(shown(np.geomspace(1e-9, 1e9, 18)), prepared, atol=1e-4)


@pytest.mark.slow
def test_outliers_neither_set_the_scale_nor_flatter_the_figure(tmp_path, capsys):
    rows = planted_rows()
    rows[::100, 0] += 100 * np.median(np.linalg.norm(rows, axis=1))
    np.save(tmp_path / "x.npy", rows)
    ordinary = np.delete(rows, np.s_[::100], axis=0)

    def reported_and_true(*flags):
        options = ["--out", str(tmp_path / "run"), "--overwrite", "--atoms", "32", "--steps", "600", *flags]
        assert run(["train", str(tmp_path / "x.npy"), *options]) == 0
        assert "20 of the 2,000 rows" in capsys.readouterr().err
        metrics = json.loads((tmp_path / "run/metrics.json").read_text())
        assert metrics["outliers"] == 20
        errors = sn.load(tmp_path / "run/model.safetensors")(ordinary) - ordinary
        return metrics["variance_explained"], 1 - float(np.square(errors).mean() / ordinary.var(0).mean())

    reported, true = reported_and_true()
    assert true > 0.5
    assert reported == pytest.approx(true, abs=0.05)
    assert reported_and_true("--keep-outliers")[1] < 0.3
