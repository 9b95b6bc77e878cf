import jax
import numpy as np
import pytest
import sklearn.cluster
from hypothesis import given, settings

import sennit as sn
from sennit.unsup.coding.clustering import kmeans, topographic_kmeans
from sennit.unsup.preprocessing import moments
from tests.unsup.units import OFFSETS, SCALES

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))


@pytest.mark.parametrize("iterations", [1, 100])
def test_lloyd_agrees_with_scikit_learn(iterations):
    expected = sklearn.cluster.KMeans(5, init=X[:5], max_iter=iterations, tol=0).fit(X)
    losses = []
    model = kmeans(X, 5, init=X[:5], iterations=iterations, callback=lambda i, model, loss: losses.append(loss))
    np.testing.assert_allclose(model.centers, expected.cluster_centers_, atol=1e-6)
    np.testing.assert_array_equal(model(X), expected.labels_)
    np.testing.assert_array_equal(model.counts, np.bincount(expected.labels_))
    assert losses[-1] == pytest.approx(expected.inertia_ / 600)
    assert len(losses) <= expected.n_iter_


def test_sorted_clusters_far_from_the_origin_are_found():
    data = 1e6 + np.repeat([0.0, 10, 20], 5000)[:, None] + RNG.uniform(-1, 1, (15000, 2))
    model = kmeans(np.split(data, 3), 3)
    np.testing.assert_allclose(np.sort(model.centers[:, 0]) - 1e6, [0, 10, 20], atol=0.1)
    np.testing.assert_array_equal(np.bincount(model(data)), [5000] * 3)


def test_the_result_depends_on_the_seed_and_not_on_the_chunks(monkeypatch):
    whole = kmeans(X, 5, seed=1).centers
    assert not np.allclose(kmeans(X, 5, seed=2).centers, whole)
    monkeypatch.setattr(moments, "CHUNK_VALUES", 4 * 128)
    np.testing.assert_allclose(kmeans(X, 5, seed=1).centers, whole, atol=1e-6)


def test_an_empty_cluster_stays_put():
    model = kmeans([[0.0], [2.0]], 2, init=[[0.0], [99.0]])
    assert model.centers.tolist() == [[1], [99]]
    assert model.counts.tolist() == [2, 0]


def test_the_callback_stops_the_fit():
    stopped = kmeans(X, 5, callback=lambda iteration, model, loss: iteration == 2)
    np.testing.assert_array_equal(stopped.centers, kmeans(X, 5, iterations=2).centers)
    assert not np.allclose(stopped.centers, kmeans(X, 5).centers)


def test_the_result_is_an_ordinary_module(device):
    images = X.reshape(-1, 2, 2, 1)
    model = kmeans(images, 3)
    assert sn.params(model) == {}
    np.testing.assert_array_equal(jax.jit(lambda m, x: m(x))(model, images), jax.vmap(model)(X))
    assert sn.to(model, device)(sn.cpu(np.float32(X))).devices() == {device}


def test_a_topographic_step_by_hand():
    weight = np.exp(-0.5)
    model = topographic_kmeans([[0.0], [2.0], [10.0]], 2, radius=1, iterations=1, init=[[0.0], [10.0]])
    expected = [(2 + 10 * weight) / (2 + weight), (2 * weight + 10) / (2 * weight + 1)]
    np.testing.assert_allclose(model.centers.ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_topographic_grid_unfolds_over_a_square(seed):
    model = topographic_kmeans(np.random.default_rng(seed).random((1000, 2)), (4, 5), seed=seed)
    assert model.grid == (4, 5)
    places = np.c_[np.indices((4, 5)).reshape(2, -1).T, np.ones(20)]
    centers = np.asarray(model.centers)
    assert np.abs(places @ np.linalg.lstsq(places, centers)[0] - centers).max() < 0.1
    assert np.ptp(centers, axis=0).min() > 0.6


def test_wrong_arguments():
    with pytest.raises(ValueError, match="the data has 3"):
        kmeans(X[:3], 4)
    with pytest.raises(ValueError, match="k must be a positive integer"):
        kmeans(X, 0)
    with pytest.raises(ValueError, match="3 features, but the data has 4"):
        kmeans(X, 2, init=X[:2, :3])
    with pytest.raises(ValueError, match=r"grid\[1\]"):
        topographic_kmeans(X, (2, 0))
    with pytest.raises(TypeError, match="iterator runs out"):
        kmeans(iter([X]), 2)


@pytest.mark.parametrize("fit", [kmeans, topographic_kmeans])
@settings(max_examples=8)
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(fit, scale, offset):
    moved = (X + offset) * scale
    model, expected = fit(moved, 4, iterations=6), fit(X, 4, iterations=6)
    np.testing.assert_allclose(np.float64(model.centers) / scale - offset, expected.centers, atol=1e-4)
    np.testing.assert_array_equal(model(moved), expected(X))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_beyond_the_range_of_float32_do_no_harm(scale):
    model = kmeans(X * scale, 5, iterations=3)
    np.testing.assert_array_equal(model(X * scale), kmeans(X, 5, iterations=3)(X))


def test_one_distant_centre_does_not_blur_the_others():
    data = np.r_[X, np.full((1, 4), 1e6)]
    model = kmeans(data, 5, iterations=3)
    distances = np.linalg.norm(data[:, None] - np.float64(model.centers)[None], axis=2)
    np.testing.assert_array_equal(model(data), distances.argmin(axis=1))


def test_a_sample_that_is_not_finite_has_no_nearest_centre():
    model = kmeans([[0.0], [2.0]], 2, init=[[0.0], [2.0]])
    assert model([[np.nan], [1.5], [np.inf]]).tolist() == [-1, 1, -1]


def test_input_that_would_be_misread_is_loud():
    model, masked = kmeans(X, 2, iterations=1), np.ma.masked_greater(X, 0)
    for action in (lambda x: kmeans(x, 2), lambda x: kmeans(X, 2, init=x[:2]), model):
        with pytest.raises(ValueError, match="masked entries"):
            action(masked)
        with pytest.raises(TypeError, match="must be real"):
            action(X * 1j)
    with pytest.raises(ValueError, match="init holds NaN"):
        kmeans(X, 2, init=X[:2] * np.nan)
    with pytest.raises(ValueError, match="Subtract the mean first"):
        kmeans(X + 1e9, 2, iterations=1)


@pytest.mark.slow
def test_labels_keep_their_precision_on_any_device(tf32, device):
    # Each sample is a hair's breadth to one side of the border between the centres.
    sides = np.tile([0, 1], 50)
    samples = np.float32(1 / 3 + 1e-5 * (2 * sides - 1))[:, None]
    model = kmeans([[0.0], [2 / 3]], 2, init=[[0.0], [2 / 3]])
    labels = model(jax.device_put(samples, device))
    assert labels.devices() == {device}
    np.testing.assert_array_equal(labels, sides)
