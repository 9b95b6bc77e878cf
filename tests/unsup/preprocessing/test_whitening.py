import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import sklearn.decomposition
from hypothesis import given

import sennit as sn
from sennit.core.arrays import host_buffer
from sennit.data import Rows
from sennit.unsup import Whitening, pca, pca_whitening, standardization, zca_whitening
from sennit.unsup.preprocessing import moments
from tests.unsup.units import OFFSETS, SCALES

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


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    code = "import sys, sennit.unsup;print({'sklearn', 'skimage', 'PIL', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


A, B, C = np.float32(RNG.uniform(0, 65535, (3, 200)))
DEPENDENT = {
    "a repeated feature": np.c_[A, A, B],
    "a sum of two others": np.c_[A / 2, B / 2, (A + B) / 2],
    "a nearly repeated feature": np.c_[A, A + C / 10_000, B],
    "a constant feature": np.c_[A, 0 * A + 7, B],
    "fewer samples than features": A.reshape(10, 20),
}


@pytest.mark.parametrize("fit", [pca_whitening, zca_whitening])
@pytest.mark.parametrize("ridge", [None, 1e-5])
@pytest.mark.parametrize("data", DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_features_come_back(fit, ridge, data):
    layer = fit(data, ridge=ridge)
    np.testing.assert_allclose(layer.inverse()(layer(data)), data, rtol=0, atol=0.02)


def test_a_repeated_feature_is_whitened_in_the_directions_that_vary():
    data = DEPENDENT["a repeated feature"]
    expected = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]]
    np.testing.assert_allclose(np.cov(zca_whitening(data)(data).T), expected, atol=1e-4)


def test_a_difference_too_faint_for_one_matrix_is_reported():
    with pytest.warns(UserWarning, match="nearly dependent"):
        zca_whitening(np.c_[A, A + C / 100_000], ridge=0)


def test_refinements_are_saved(tmp_path):
    data = DEPENDENT["a repeated feature"]
    sn.save(tmp_path / "layer.safetensors", layer := zca_whitening(data))
    np.testing.assert_array_equal(sn.load(tmp_path / "layer.safetensors")(data), layer(data))


@pytest.mark.parametrize("fit", [pca_whitening, zca_whitening])
def test_features_in_very_different_units_are_all_whitened(fit):
    data = X * np.float32([1e-3, 1e-2, 1, 1, 10, 100])
    np.testing.assert_allclose(np.cov(fit(data)(data).T), np.eye(6), atol=1e-3)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("data", [X, X[:, [0, 1, 2, 3, 4, 4]]], ids=["independent", "dependent"])
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(fit, data, scale, offset):
    moved = (np.float64(data) + offset) * scale
    layer = fit(moved)
    np.testing.assert_allclose(layer(moved), fit(data)(data), atol=2e-3)
    np.testing.assert_allclose(layer.inverse()(layer(moved)) / scale - offset, data, atol=1e-4)


@pytest.mark.parametrize("fit", FITS)
def test_an_offset_that_float32_cannot_see_past_is_refused(fit):
    with pytest.raises(ValueError, match="Subtract the mean first"):
        fit(np.float64(X) + 1e9)


@pytest.mark.parametrize("fit", [pca_whitening, zca_whitening])
def test_whitening_refuses_one_such_feature_among_wider_ones(fit):
    with pytest.raises(ValueError, match="Subtract the mean first"):
        fit(np.c_[1e4 * np.float64(X), 1.7e9 + np.linspace(0, 60, len(X))])


@pytest.mark.parametrize("fit", [pca, *FITS])
def test_masked_and_complex_data_are_refused(fit):
    masked = np.ma.masked_greater(X, 8)
    for data in (masked, [X, masked], list(masked)):
        with pytest.raises(ValueError, match="masked entries"):
            fit(data)
    with pytest.raises(TypeError, match="must be real"):
        fit([*X.tolist(), [1j] * 6])
    fit(np.ma.masked_invalid(X))


@pytest.mark.parametrize("fit", FITS)
def test_a_layer_does_not_misread_its_input(fit):
    layer = fit(IMAGES)
    for direction in (layer, layer.inverse()):
        with pytest.raises(ValueError, match="masked entries"):
            direction(np.ma.masked_greater(IMAGES, 8))
    with pytest.raises(ValueError, match="another order"):
        layer(IMAGES.transpose(0, 3, 2, 1))
    wide = np.int64(np.float64(X) * 1e12)
    np.testing.assert_allclose(fit(wide)(wide), fit(X)(X), atol=1e-4)


def test_a_layer_sees_a_buffer_as_it_was_at_the_call():
    layer = zca_whitening(X)
    buffer = host_buffer((200_000, 6), np.float32)
    for _ in range(5):
        buffer[:] = X[0]
        result = layer(buffer)
        buffer[::-1] = np.nan
        assert np.isfinite(np.asarray(result)).all()


@pytest.mark.slow
def test_whitening_keeps_its_precision_on_any_device(tf32, device):
    covariance = np.cov(X.T)
    expected = np.linalg.solve(scipy.linalg.sqrtm(covariance), (X - X.mean(0)).T).T
    x = jax.device_put(X, device)
    layer = zca_whitening(x, ridge=0)
    back = layer.inverse()(y := layer(x))
    assert y.devices() == back.devices() == {device}
    np.testing.assert_allclose(y, expected, atol=2e-5)
    np.testing.assert_allclose(back, X, atol=2e-5)
