import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import sklearn.decomposition

import sennit as sn
from sennit.data.arrays import Rows
from sennit.unsup.preprocessing import moments
from sennit.unsup.preprocessing.whitening import Whitening, pca, pca_whitening, standardization, zca_whitening

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(200, 6)) @ (np.eye(6) + 0.3 * RNG.normal(size=(6, 6))) + np.arange(6))
IMAGES = X.reshape(200, 3, 2, 1)
FITS = [pca_whitening, zca_whitening, standardization]


def test_pca_agrees_with_scikit_learn():
    expected = sklearn.decomposition.PCA(4, svd_solver="full").fit(np.float64(X))
    mean, variances, components = pca(X, 4)
    np.testing.assert_allclose(mean, expected.mean_)
    np.testing.assert_allclose(variances, expected.explained_variance_)
    np.testing.assert_allclose(components, expected.components_, atol=1e-10)


@pytest.mark.parametrize("form", ["array", "rows", "generator", "list of chunks", "list of rows", "jax"])
def test_each_form_of_data_gives_the_covariance(form, tmp_path, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK_VALUES", 6 * 64)
    np.save(tmp_path / "x.npy", X)
    chunks = np.split(X, [1, 1, 90])
    data = {
        "array": X,
        "rows": Rows([tmp_path / "x.npy"]),
        "generator": iter(chunks),
        "list of chunks": chunks,
        "list of rows": X.tolist(),
        "jax": jnp.asarray(X),
    }[form]
    _, variances, components = pca(data)
    np.testing.assert_allclose(components.T * variances @ components, np.cov(X.T), atol=1e-12)


def test_a_large_mean_costs_no_digits():
    shifted = pca(np.split(np.float64(X) + 1e9, 4))
    np.testing.assert_allclose(shifted.variances, np.linalg.eigvalsh(np.cov(X.T))[::-1], rtol=1e-6)


@pytest.mark.parametrize("relative", [False, True])
def test_zca_is_the_inverse_root_of_the_covariance(relative):
    covariance = np.cov(X.T)
    root = scipy.linalg.sqrtm(covariance + 0.5 * (np.trace(covariance) / 6 if relative else 1) * np.eye(6))
    expected = np.linalg.solve(root, (X - X.mean(0)).T).T
    np.testing.assert_allclose(zca_whitening(X, ridge=0.5, relative=relative)(X), expected, atol=1e-5)


def test_fewer_components_agree_with_scikit_learn():
    expected = sklearn.decomposition.PCA(2, whiten=True, svd_solver="full").fit(np.float64(X))
    layer = pca_whitening(IMAGES, ridge=0, n_components=2)
    np.testing.assert_allclose(codes := layer(IMAGES), expected.transform(X), atol=1e-5)
    projected = expected.inverse_transform(expected.transform(X)).reshape(IMAGES.shape)
    np.testing.assert_allclose(layer.inverse()(codes), projected, atol=1e-5)


@pytest.mark.parametrize("fit", FITS)
def test_images_keep_their_shape_and_come_back_under_jit(fit):
    layer = fit(X)
    call = jax.jit(lambda model, x: model(x))
    np.testing.assert_allclose(call(layer, IMAGES), layer(X).reshape(IMAGES.shape), atol=1e-5)
    np.testing.assert_allclose(call(sn.Chain(layer, layer.inverse()), IMAGES), IMAGES, atol=1e-4)
    np.testing.assert_allclose(jax.vmap(layer.inverse().inverse())(X), layer(X), atol=1e-5)


@pytest.mark.parametrize("fit", FITS)
def test_the_arrays_are_state_that_the_inverse_shares(fit, device):
    layer = fit(X)
    both = sn.Chain(layer, layer.inverse())
    assert sn.params(both) == {}
    assert len(jax.tree.leaves(both)) == len(jax.tree.leaves(layer))
    assert sn.to(both, device)(sn.cpu(X)).devices() == {device}


@pytest.mark.parametrize("fit", FITS)
def test_half_precision_keeps_the_statistics(fit):
    layer = fit(X)
    np.testing.assert_array_equal(sn.bf16(layer)(X), layer(X))
    assert sn.bf16(layer)(sn.bf16(X)).dtype == jnp.bfloat16


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
@pytest.mark.parametrize("center", [True, False])
def test_standardization_uses_one_scale_in_any_units(unit, center):
    expected = (X - center * X.mean(0)) / np.sqrt(X.var(0).mean())
    layer = standardization(X * unit, center=center)
    np.testing.assert_allclose(layer(X * unit), expected, atol=1e-5)
    np.testing.assert_allclose(layer.inverse()(expected) / unit, X, atol=1e-5)


def test_standardization_builds_no_square_matrix():
    tracemalloc.start()
    standardization(np.eye(2, 4000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000**2


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.tile([0.1, 0.7], (33, 1)), "constant"),
        (X[:1], "at least two samples"),
        (X[:0], "at least two samples"),
        (X[0], r"\(n, features\)"),
        ([X, X * np.nan], "NaN"),
        ([X, X[:, :2]], r"shape \(6,\).*shape \(2,\)"),
        (np.float64(X) * 1e60, "beyond the range of float32"),
    ],
)
def test_unusable_data(fit, data, message):
    with pytest.raises(ValueError, match=message):
        fit(data)


def test_a_flat_direction_needs_a_ridge():
    data = X - X.mean(axis=1, keepdims=True, dtype=float)
    assert np.abs(zca_whitening(data)(data)).max() < 6
    with pytest.raises(ValueError, match="positive ridge"):
        zca_whitening(data, ridge=0)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="only 6 features"):
        pca(X, 7)
    with pytest.raises(ValueError, match="zero or positive"):
        zca_whitening(X, ridge=-1)
    with pytest.raises(TypeError, match="bare array"):
        Whitening(np.zeros(2), np.eye(2), np.eye(2))
    for fit in FITS:
        with pytest.raises(ValueError, match=r"needs 6 features.*\(200, 3\)"):
            fit(X)(X[:, :3])


def test_importing_loads_no_heavy_library():
    code = "import sys, sennit.unsup;print({'sklearn', 'skimage', 'PIL', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
