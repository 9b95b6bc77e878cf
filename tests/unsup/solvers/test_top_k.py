"""Every path to the largest scores chooses what a stable sort does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import unsup
from sennit.unsup.solvers import top_k
from sennit.unsup.solvers.top_k import _by_groups, largest, largest_scores


def by_sorting(scores, k):
    return np.sort(np.argsort(-np.where(np.isnan(scores), 2.0**30, scores), -1, kind="stable")[..., :k])


def under_vmap(function, rows):
    return jax.vmap(lambda row: function(row[None])[0])(rows)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 900), st.integers(1, 40), st.integers(-4, 1), st.booleans())
def test_the_lowest_index_wins_a_tie(rows, width, k, least, has_offsets):
    rng, k = np.random.default_rng(width), min(k, width)
    scores, offsets = (np.float32(rng.integers(least, least + 3, shape)) for shape in [(rows, width), width])
    scores[0, -1], scores[-1, width // 2] = np.nan, -np.nan
    identity = np.eye(width, dtype=np.float32)

    @jax.jit
    def every_path(scores):
        def choose(scores):
            return largest(scores, offsets if has_offsets else None, k)

        def fused(x):
            return largest_scores(x, identity, offsets if has_offsets else None, k)[0]

        finite = jnp.nan_to_num(scores)
        halves = choose(scores.astype(jnp.bfloat16))
        return (choose(scores), under_vmap(choose, scores), halves), (fused(finite), under_vmap(fused, finite))

    shifted = offsets * has_offsets
    for paths, values in zip(every_path(scores), (scores, np.nan_to_num(scores))):
        for places in paths:
            np.testing.assert_array_equal(np.sort(places), by_sorting(values + shifted, k))


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from([(1, 1, 1), (3, 7, 7), (4, 50, 9), (3, 1001, 5), (2, 4099, 2), (1, 5000, 300)]),
    st.sampled_from(["ties", "normal", "at the end", "in one group", "infinite", "integers"]),
    st.integers(0, 2**16),
)
def test_a_gpu_chooses_what_a_stable_sort_does(sizes, kind, seed):
    (rows, width, k), rng = sizes, np.random.default_rng(seed)
    scores = np.float32(rng.normal(size=(rows, width)))
    if kind in ("ties", "integers"):
        scores = rng.integers(-3, 2, scores.shape).astype(np.float32 if kind == "ties" else np.int32)
    elif kind == "infinite":
        scores = np.float32(rng.choice([-np.inf, np.inf, np.nan, -np.nan], scores.shape, p=[0.994, *[0.002] * 3]))
    elif kind != "normal":
        first = width - k if kind == "at the end" else rng.integers(width - k + 1)
        scores[:, first : first + k] += 9
    expected = np.lexsort((-np.nan_to_num(np.float64(scores)), ~np.isnan(scores)))[:, :k]
    np.testing.assert_array_equal(jax.jit(_by_groups, static_argnums=1)(scores, k), np.sort(expected))


@pytest.mark.parametrize("call", [lambda layer, x: layer(x), lambda layer, x: jax.jit(layer)(x), under_vmap])
def test_top_k_keeps_the_first_of_equal_units(call):
    scores = np.float32(np.random.default_rng(0).integers(1, 4, (200, 64)))
    codes = call(lambda x: unsup.TopK(2)(x), jnp.asarray(scores))
    np.testing.assert_array_equal(np.nonzero(codes)[1].reshape(200, 2), by_sorting(scores, 2))


def test_batch_top_k_keeps_the_first_of_equal_scores():
    scores = np.float32(np.random.default_rng(0).integers(1, 4, (20, 64)))
    np.testing.assert_array_equal(np.flatnonzero(unsup.BatchTopK(2)(scores)), by_sorting(scores.ravel(), 40))


def spoilt(kind, x, filters, bias):
    """Input on which rounding is least to be trusted."""
    if kind == "huge columns":
        x[:, :3] *= 300
    elif kind == "huge entries":
        x[np.arange(len(x)), np.arange(len(x)) % x.shape[1]] = 500
    elif kind == "near twins":
        filters[100:] = filters[:-100] + 1e-3 * filters[:99:-1]
    elif kind == "ties":
        x, filters, bias = np.sign(x), np.sign(filters), 0 * bias
        x[::7] = 0
    elif kind == "other units":
        x, filters, bias = 1e9 * x, 1e-20 * filters, 1e-11 * bias
    elif kind == "not finite":
        x[3, 5], x[40, 0] = np.nan, 1e30
    return x, filters, bias


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["plain", "huge columns", "huge entries", "near twins", "ties", "other units", "not finite"]
)
@given(st.integers(64, 150), st.integers(64, 131), st.integers(1, 9), st.integers(0, 99))
def test_screening_chooses_the_units_of_the_exact_product(kind, rows, width, k, seed):
    rng = np.random.default_rng(seed)
    shapes = (rows, width), (601 + seed, width), 601 + seed
    x, filters, bias = spoilt(kind, *(rng.standard_normal(shape, np.float32) for shape in shapes))
    units, values = results = [np.zeros((rows, k), np.int32), np.zeros((rows, k), np.float32)]
    top_k._largest_scores_in_numba(results, x, filters, bias)
    scores = x.astype(float) @ filters.T + bias
    rounding = 0 if kind == "ties" else 1e-6 * (np.abs(x.astype(float)) @ np.abs(filters).T).max(1, keepdims=True)
    best = np.argsort(-scores, kind="stable")[:, :k]
    chosen = np.take_along_axis(scores, units, 1)
    assert not (np.abs(np.sort(chosen)[:, ::-1] - np.take_along_axis(scores, best, 1)) > rounding).any()
    assert not (np.abs(values - chosen) > rounding).any()
    assert (np.isnan(values) == np.isnan(chosen)).all()
    assert np.mean(np.sort(units) == np.sort(best)) > (0.999999 if kind == "ties" else 0.98)
