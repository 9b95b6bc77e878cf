"""`impute`: accuracy beside scikit-learn, what stays as it was, units, and odd tables."""

import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets

from sennit.unsup import impute
from sennit.unsup.preprocessing import blending, imputation
from sennit.unsup.preprocessing.gaussian import Gaussian

with warnings.catch_warnings(action="ignore"):  # From scikit-learn 1.10 on, it warns that it is not needed.
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer, KNNImputer


def with_holes(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def error(filled, x, holed):
    deviation = x.std(axis=0)
    cells = np.isnan(holed) & (deviation > 0)
    return np.sqrt(np.mean(((filled - x) / np.where(deviation > 0, deviation, 1))[cells] ** 2))


def low_rank(rows, columns, noise=0.1, rank=2):
    rng = np.random.default_rng(1)
    return rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns)) + noise * rng.normal(size=(rows, columns))


TABLES = {
    "wine": lambda: datasets.load_wine().data,
    "breast cancer": lambda: datasets.load_breast_cancer().data,
    "diabetes": lambda: datasets.load_diabetes().data,
    "digits": lambda: datasets.load_digits().data[:300, 16:40],
    "curved": lambda: np.sin(1.5 * low_rank(400, 8, 0.02)),
    "clustered": lambda: datasets.make_blobs(400, 10, centers=15, random_state=0)[0],
    "heavy tails": lambda: low_rank(400, 10, 0.3, 5) / np.random.default_rng(2).chisquare(3, (400, 1)) ** 0.5,
    "wide": lambda: low_rank(25, 60, 0.5),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["wine", *(pytest.param(name, marks=pytest.mark.slow) for name in list(TABLES)[1:])])
def test_the_error_is_below_both_of_scikit_learns_imputers(name):
    x = TABLES[name]()
    holed = with_holes(x, 0.25)
    mean, deviation = np.nanmean(holed, axis=0), np.nanstd(holed, axis=0) + 1e-12
    peers = (peer.fit_transform((holed - mean) / deviation) for peer in (KNNImputer(), IterativeImputer()))
    assert error(impute(holed), x, holed) < min(error(z * deviation + mean, x, holed) for z in peers)


def test_the_reported_error_is_that_of_the_columns_with_gaps(caplog):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 3))
    x[:, 0] = 0.8 * x[:, 1] + 0.6 * x[:, 0]
    x[::5, 0] = np.nan
    with caplog.at_level(logging.INFO, "sennit"):
        impute(x)
    assert float(caplog.text.split(" is ")[1].split()[0]) == pytest.approx(0.6, abs=0.03)
    assert impute(x[:200], return_error=True)[1] == pytest.approx(0.6, abs=0.08)


def test_a_total_is_recovered_from_its_parts():
    parts = np.random.default_rng(0).normal(size=(60, 3))
    x = np.c_[parts, parts.sum(axis=1)]
    holed = x.copy()
    holed[range(8), [0, 1, 2, 3] * 2] = np.nan
    np.testing.assert_allclose(impute(holed), x, atol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [([1e-150, -3, 1, 1e150], 0), (1, [1e9, -7, 0, 1e6])])
def test_units_do_not_matter(scale, shift):
    holed = with_holes(low_rank(30, 4), 0.2)
    np.testing.assert_allclose((impute(holed * scale + shift) - shift) / scale, impute(holed), atol=1e-4)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 14), st.integers(1, 6), st.floats(0, 0.9), st.booleans(), st.integers(0, 99))
def test_any_small_table_is_filled_and_keeps_its_known_cells(rows, columns, share, is_whole, seed):
    x = low_rank(rows, columns)
    holed = with_holes(x.round() if is_whole else x, share, seed)
    holed[0] = np.nan_to_num(holed[0])
    before = holed.copy()
    filled = impute(holed)
    np.testing.assert_array_equal(holed, before)
    np.testing.assert_array_equal(filled[~np.isnan(holed)], holed[~np.isnan(holed)])
    spans = np.nanmax(holed, axis=0) - np.nanmin(holed, axis=0)
    assert np.all(np.abs(filled - np.nanmean(holed, axis=0)) <= 20 * spans + 1e-12)


def test_empty_rows_get_the_means_and_constant_columns_their_value():
    holed = with_holes(np.c_[low_rank(20, 3), np.full(20, 0.1)], 0.1)
    holed[4] = np.nan
    filled = impute(holed)
    np.testing.assert_allclose(filled[4], np.nanmean(holed, axis=0))
    assert (filled[:, 3] == 0.1).all()


def test_a_mistyped_cell_is_kept_and_spoils_nothing():
    x = low_rank(60, 5)
    holed = with_holes(x, 0.1)
    holed[0, 0] = 1e6
    filled = impute(holed)
    assert filled[0, 0] == 1e6
    assert error(filled, x, holed) < 0.3


def test_counts_are_not_filled_below_zero():
    x = np.linspace(-3, 3, 20)[:, None] * [1, 1]
    x[:, 1] = x[:, 1].clip(min=0)
    x[0] = -30, np.nan
    assert impute(x)[0, 1] >= 0


def test_a_frame_keeps_its_labels_types_and_other_columns():
    steps = np.arange(20)
    columns = {
        "name": [None, *"abcdefghijklmnopqrs"],
        "day": pd.date_range("2024-01-01", periods=20),
        "id": 2**60 + steps**2,
        "length": np.float32(steps / 10),
        "count": pd.array(3 * steps, "Int64"),
        "weight": pd.array(steps + 0.5, "Float64"),
    }
    whole = pd.DataFrame(columns, index=[7] * 20).rename(columns={"weight": "length"})
    holed = whole.copy()
    holed.iloc[5, 3], holed.iloc[9, 4], holed.iloc[12, 5] = np.nan, pd.NA, pd.NA
    filled = impute(holed)
    pd.testing.assert_frame_equal(filled, whole, atol=0.02)
    assert filled["id"].tolist() == whole["id"].tolist()
    assert holed.isna().sum().sum() == 4


def test_arrays_keep_their_kind_and_type():
    x = np.arange(16)[:, None] * [1, 2]
    holed = np.where(x == 14, [[14, np.nan]], x)
    masked = impute(np.ma.array(np.where(np.isnan(holed), 999, x), mask=np.isnan(holed)))
    np.testing.assert_array_equal(masked, x, strict=True)
    assert isinstance(impute(jnp.asarray(holed)), jax.Array)
    assert impute(np.float32(holed)).dtype == np.float32
    complete, unknown = impute(x, return_error=True)
    assert (complete == x).all()
    assert np.isnan(unknown)


def test_a_table_past_the_limits_is_fitted_in_part_and_filled_whole(monkeypatch):
    for name, value in {"_MOST_ROWS": 60, "_ROWS_AT_ONCE": 50, "_MOST_REFERENCES": 30}.items():
        monkeypatch.setattr(blending, name, value)
    monkeypatch.setattr(imputation, "_MOST_COLUMNS", 4)
    x = low_rank(200, 8, 0.02)
    holed = with_holes(x, 0.1)
    holed[:50, :4] = np.nan
    assert error(impute(holed), x, holed) < 0.35  # The means would give 1.


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_a_gaussian_gives_the_density_of_each_rows_known_cells(share):
    covariance = np.cov(low_rank(30, 6, 0.5).T)
    x = with_holes(low_rank(8, 6), share).repeat(2, axis=0)
    x[:, 0] = np.arange(16)
    found = Gaussian(np.zeros(6), covariance).condition(x)
    for row, distance, log_determinant in zip(x, found.distances, found.log_determinants):
        known = ~np.isnan(row)
        expected = scipy.stats.multivariate_normal(cov=covariance[known][:, known]).logpdf(row[known])
        assert -(distance + log_determinant + known.sum() * np.log(2 * np.pi)) / 2 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "b": np.nan}), ValueError, "column 'b' has no known cell"),
        ([[1, np.inf], [np.nan, 2]], ValueError, "column 1 holds an infinity"),
        (pd.DataFrame({"a": ["1", None]}), ValueError, "numeric type"),
        ([1, np.nan], ValueError, r"\(rows, columns\)"),
        ([[1j, np.nan]], TypeError, "real numbers"),
        ([["a", "b"]], TypeError, "real numbers"),
        (scipy.sparse.eye_array(3), TypeError, "dense"),
    ],
)
def test_errors_name_the_fault(x, kind, message):
    with pytest.raises(kind, match=message):
        impute(x)
