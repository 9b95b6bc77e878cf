"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import sennit as sn
from sennit.unsup import DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator

every_estimator = pytest.mark.parametrize("kind", [DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator])


@every_estimator
def test_passes_the_checks_of_scikit_learn(kind):
    results = check_estimator(kind(3, steps=3, batch_size=8), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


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

    # Later fits may reuse a trainer, which must carry nothing over and leave the first model alone.
    assert not np.allclose(clone(coder).set_params(random_state=1).fit(x).components_, coder.components_)
    np.testing.assert_array_equal(clone(coder).fit(x).components_, coder.components_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(coder)).transform(x), codes)


@every_estimator
@pytest.mark.parametrize("setting", [{"n_components": 0}, {"alpha": -1}, {"steps": 0}])
def test_bad_settings_are_named(kind, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        kind(**setting).fit(np.eye(3))


def test_importing_sennit_loads_neither_scikit_learn_nor_numba():
    code = "import sys, sennit; print({'sklearn', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert not hasattr(sn.unsup, "Estimator")
