"""The scikit-learn estimators."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from sklearn.base import clone
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, orthogonal_mp
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import sennit as sn
from sennit.unsup import DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator
from tests.unsup.units import OFFSETS, SCALES

every_estimator = pytest.mark.parametrize("kind", [DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator])


def planted_rows():
    """Centred rows of 16 features, each a sum of 3 of 32 unit atoms."""
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(32, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    chosen = rng.random((2000, 32)).argsort(axis=1) < 3
    rows = (chosen * rng.uniform(0.5, 1.5, chosen.shape)) @ atoms
    return rows - rows.mean(axis=0)


ROWS = planted_rows()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def explained(estimator, x):
    error = estimator.inverse_transform(estimator.transform(x)) - x
    return 1 - np.mean(error**2) / x.var(axis=0).mean()


@pytest.mark.slow
@every_estimator
def test_passes_the_checks_of_scikit_learn(kind):
    results = check_estimator(kind(3, steps=3, batch_size=8), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.slow
@every_estimator
def test_learns_useful_codes_in_a_pipeline(kind):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=300)
    x = 3 * np.linalg.qr(rng.normal(size=(5, 5)))[0][labels] + 0.05 * rng.normal(size=(300, 5))
    pipeline = make_pipeline(kind(8, alpha=0.2, steps=300, batch_size=32, random_state=0), LogisticRegression())
    assert pipeline.fit(x, labels).score(x, labels) > 0.98
    coder = pipeline[0]
    codes = coder.transform(x)
    assert np.mean((coder.inverse_transform(codes) - x) ** 2) < 0.03 * np.mean(x**2)
    np.testing.assert_allclose(codes, coder.model_.encode(x), atol=0.05)
    np.testing.assert_allclose(np.linalg.norm(coder.components_, axis=1), np.ones(8), rtol=1e-5)
    assert coder.get_feature_names_out()[-1] == f"{kind.__name__.lower()}7"
    with pytest.raises(ValueError, match="8 components"):
        coder.inverse_transform(x)

    # Later fits must carry nothing over, and must leave the first model alone.
    assert not np.allclose(clone(coder).set_params(random_state=1).fit(x).components_, coder.components_)
    np.testing.assert_array_equal(clone(coder).fit(x).components_, coder.components_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(coder)).transform(x), codes)


@every_estimator
@pytest.mark.parametrize("setting", [{"n_components": 0}, {"alpha": -1}, {"alpha": np.nan}, {"steps": 0}])
def test_bad_settings_are_named(kind, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        kind(**setting).fit(np.eye(3))


@pytest.mark.slow
def test_importing_sennit_loads_neither_scikit_learn_nor_numba():
    code = "import sys, sennit; print({'sklearn', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert not hasattr(sn.unsup, "Estimator")


@pytest.mark.slow
@every_estimator
@settings(max_examples=4)
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(kind, scale, offset):
    x = ROWS[:200]
    moved = (x + offset) * scale
    expected, found = (kind(8, steps=10, random_state=0).fit(rows) for rows in (x, moved))
    codes = expected.transform(x)
    assert codes.any()
    rebuilt = found.inverse_transform(codes * scale) / scale - offset
    # Rounding can end a rough solve one step sooner, so the fits are close but not equal.
    assert relative_error(found.components_, expected.components_) < 0.03
    assert relative_error(found.transform(moved) / scale, codes) < 0.05
    assert relative_error(rebuilt, expected.inverse_transform(codes)) < 0.03


@pytest.mark.slow
def test_a_top_k_autoencoder_learns_rows_far_from_the_origin():
    estimator = SparseAutoEncoderEstimator(32, k=3, random_state=0).fit(ROWS + 10)
    assert explained(estimator, ROWS + 10) > 0.85
    assert estimator.transform(ROWS + 10).any(axis=0).sum() >= 30


@pytest.mark.slow
@every_estimator
def test_a_given_alpha_is_in_the_units_of_the_data(kind):
    moved = (ROWS + 10) * 1e4
    expected = kind(8, alpha=0.1, steps=10, random_state=0).fit(ROWS)
    found = kind(8, alpha=1e3, steps=10, random_state=0).fit(moved)
    assert found.alpha_ == found.model_.lam == 1e3
    assert relative_error(found.transform(moved) / 1e4, expected.transform(ROWS)) < 0.05


@pytest.mark.parametrize("center", [None, False, True])
def test_dictionary_codes_are_those_of_the_lasso(center):
    x = ROWS[:100] + 0.3
    estimator = DictionaryEstimator(8, alpha=0.2, center=center, steps=10, tol=1e-6, random_state=0).fit(x)
    np.testing.assert_allclose(estimator.intercept_, x.mean(axis=0) * bool(center), atol=1e-6)
    lasso = Lasso(0.2 / 16, fit_intercept=False, tol=1e-10, max_iter=100_000)
    expected = lasso.fit(np.float64(estimator.components_.T), (x - estimator.intercept_).T).coef_
    np.testing.assert_allclose(estimator.transform(x), expected, atol=5e-3)
    rebuilt = expected @ estimator.components_ + estimator.intercept_
    np.testing.assert_allclose(estimator.inverse_transform(expected), rebuilt, atol=1e-5)


def test_elastic_net_codes_are_those_of_scikit_learn():
    x = ROWS[:100] + 10
    estimator = DictionaryEstimator(8, alpha=0.2, l2=0.6, steps=10, tol=1e-6, random_state=0).fit(x)
    net = ElasticNet(0.8 / 16, l1_ratio=0.25, fit_intercept=False, tol=1e-10)
    expected = net.fit(np.float64(estimator.components_.T), (x - x.mean(axis=0)).T).coef_
    np.testing.assert_allclose(estimator.transform(x), expected, atol=2e-3)


@pytest.mark.parametrize(("ours", "theirs"), [({"k": 3}, {"n_nonzero_coefs": 3}), ({"error": 0.3}, {"tol": 0.3})])
def test_greedy_codes_are_those_of_scikit_learn(ours, theirs):
    x = ROWS[:100] + 10
    estimator = DictionaryEstimator(32, steps=10, random_state=0, **ours).fit(x)
    expected = orthogonal_mp(np.float64(estimator.components_.T), (x - x.mean(axis=0)).T, **theirs).T
    np.testing.assert_allclose(estimator.transform(x), expected, atol=1e-3)
    with pytest.raises(ValueError, match="alpha and l2 must be left out"):
        estimator.set_params(alpha=1.0).fit(x)


@pytest.mark.slow
def test_greedy_codes_pass_the_checks_of_scikit_learn():
    results = check_estimator(DictionaryEstimator(3, k=2, steps=3, batch_size=8), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("atoms_too", [True, False])
def test_codes_and_atoms_are_kept_nonnegative(atoms_too):
    x = ROWS + 0.1
    estimator = DictionaryEstimator(8, nonnegative=True, nonnegative_atoms=atoms_too, steps=10, random_state=0).fit(x)
    assert estimator.transform(x).min() == 0
    assert not estimator.intercept_.any()
    assert (estimator.components_.min() >= 0) == atoms_too


def test_a_few_outliers_do_not_set_the_default_alpha():
    x = ROWS.copy()
    x[::100, 0] += 200
    assert DictionaryEstimator(4, steps=1).fit(x).alpha_ == pytest.approx(ROWS.std(), rel=0.01)


@every_estimator
def test_masked_rows_are_refused(kind):
    estimator = kind(8, steps=10).fit(ROWS)
    masked = np.ma.masked_greater(ROWS, 1)
    for method, x in [("fit", masked), ("transform", masked), ("inverse_transform", masked[:, :8])]:
        with pytest.raises(ValueError, match="masked entries"):
            getattr(estimator, method)(x)


@every_estimator
def test_fits_in_threads_do_not_disturb_each_other(kind):
    def atoms(seed):
        return kind(8, steps=10, random_state=seed).fit(ROWS).components_

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(atoms, [0, 1]))
    np.testing.assert_allclose(together, [atoms(0), atoms(1)], atol=1e-5)


@pytest.mark.slow
def test_estimators_keep_their_precision_on_any_device(tf32, device):
    x = np.float32(ROWS[:200] + 100)
    for kind in (DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator):
        estimator = kind(8, steps=10, random_state=0).fit(jax.device_put(x, device))
        assert estimator.model_.atoms.devices() == {device}
        codes = estimator.transform(x)
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(codes, estimator.model_.encode(x), atol=2e-3)
        rebuilt = np.float64(codes) @ estimator.components_ + estimator.intercept_
        np.testing.assert_allclose(estimator.inverse_transform(codes), rebuilt, rtol=0, atol=3e-5)


@every_estimator
def test_a_pickle_does_not_name_the_module_that_the_class_lives_in(kind):
    stored = pickle.dumps(kind())
    assert (b"sennit.unsup.fit" in stored, type(pickle.loads(stored))) == (False, kind)
