import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit.unsup.preprocessing.gaussian import conditional_mean, fit_gaussian


def with_holes(x, share, rng):
    return np.where(rng.random(x.shape) < share, np.nan, x)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 8), st.floats(0, 1), st.integers(0, 999))
def test_conditional_mean_is_the_regression_on_the_known_cells(width, share, seed):
    rng = np.random.default_rng(seed)
    root, mean = rng.normal(size=(width + 2, width)), rng.normal(size=width)
    covariance, x = root.T @ root, with_holes(rng.normal(size=(9, width)), share, rng)
    for row, found in zip(x, conditional_mean(x, mean, covariance)):
        known = ~np.isnan(row)
        expected = mean + covariance[:, known] @ np.linalg.solve(covariance[known][:, known], (row - mean)[known])
        np.testing.assert_allclose(found, expected, atol=1e-8)
        np.testing.assert_array_equal(found[known], row[known])


def test_complete_rows_give_the_sample_moments():
    x = np.random.default_rng(0).normal(size=(50, 3)) @ np.triu(np.ones((3, 3)))
    mean, covariance = fit_gaussian(x, prior_rows=0)
    np.testing.assert_allclose(mean, x.mean(0))
    np.testing.assert_allclose(covariance, np.cov(x.T, bias=True))


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_em_finds_the_covariance_of_incomplete_rows(share):
    rng = np.random.default_rng(0)
    true = 0.8 ** np.abs(np.subtract.outer(range(5), range(5)))
    mean, covariance = fit_gaussian(with_holes(rng.multivariate_normal(np.arange(5), true, 6000), share, rng))
    np.testing.assert_allclose(mean, np.arange(5), atol=0.06)
    np.testing.assert_allclose(covariance, true, atol=0.08)


@pytest.mark.parametrize("rows", [2, 5, 200])
def test_copied_constant_and_empty_columns(rows):
    a = np.random.default_rng(0).normal(size=rows)
    x = np.c_[a, 1e9 + 3 * a, np.full(rows, 0.1), np.full(rows, np.nan)]
    x[0, 1:3] = np.nan
    filled = conditional_mean(x, *fit_gaussian(x))
    np.testing.assert_array_equal(filled[:, 2:], np.tile([0.1, 0], (rows, 1)))
    assert abs(filled[0, 1] - 1e9 - 3 * a[0]) < (0.02 if rows == 200 else 3)
