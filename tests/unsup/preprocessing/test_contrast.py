import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from scipy.signal import correlate2d

from sennit.unsup.preprocessing.contrast import LocalContrastNorm, PatchNorm
from tests.unsup.units import OFFSETS, SCALES

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 11, 14, 3), np.uint8)
call = jax.jit(lambda layer, x: layer(x))


def by_scipy(image, size=5, sigma=1.25, floor=1.0, standardize=True):
    image = (image - image.mean()) / image.std() if standardize else image.astype(float)
    edge = size // 2
    rows, columns = np.mgrid[-edge : edge + 1, -edge : edge + 1]
    window = np.exp(-(rows**2 + columns**2) / (2 * sigma**2))
    mean, square = (correlate2d(x.mean(-1), window / window.sum(), "valid")[..., None] for x in (image, image**2))
    return (image[edge:-edge, edge:-edge] - mean) / np.maximum(np.sqrt(square - mean**2), floor)


@pytest.mark.parametrize(
    ("channels", "options"),
    [(1, {}), (3, {"size": 7, "sigma": 2, "floor": 0.1}), (1, {"floor": 70, "standardize": False})],
)
def test_local_contrast_agrees_with_scipy(channels, options):
    images = IMAGES[..., :channels]
    expected = [by_scipy(image, **options) for image in images]
    np.testing.assert_allclose(call(LocalContrastNorm(**options), images), expected, atol=1e-5)


def test_patch_norm_by_hand():
    patches = np.reshape([[1, 1, 3, 3], [7, 7, 7, 7]], (2, 2, 2, 1))
    expected = np.reshape([[-1, -1, 1, 1], [0, 0, 0, 0]], patches.shape) / 3
    np.testing.assert_allclose(call(PatchNorm(eps=5), patches), expected, rtol=1e-6)


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm(), PatchNorm(eps=0)])
def test_flat_images_give_zeros_and_finite_gradients(layer):
    value, gradient = jax.jit(jax.value_and_grad(lambda x: jnp.abs(layer(x)).sum()))(jnp.ones((1, 8, 8, 1)))
    assert value == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm()])
def test_half_precision_does_not_overflow(layer):
    result = call(layer, IMAGES.astype(np.float16) * 8)
    assert result.dtype == jnp.float16
    np.testing.assert_allclose(result, call(layer, IMAGES), atol=2e-3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: LocalContrastNorm(4), "odd"),
        (lambda: LocalContrastNorm(sigma=0), "sigma must be positive"),
        (lambda: LocalContrastNorm(floor=0), "floor must be positive"),
        (lambda: LocalContrastNorm(13)(IMAGES), "at least 13×13"),
        (lambda: LocalContrastNorm()(IMAGES[0]), r"\(n, h, w, c\)"),
        (lambda: PatchNorm(-1), "eps"),
        (lambda: PatchNorm()(np.ones(3)), "batch axis"),
    ],
)
def test_wrong_arguments(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm(eps=0)])
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(layer, scale, offset):
    moved = (IMAGES / 255 + offset) * scale
    np.testing.assert_allclose(call(layer, moved), call(layer, IMAGES), atol=1e-4)


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm(eps=0)])
@pytest.mark.parametrize("scale", [1e-30, 1e30, 1.3e36])
def test_squares_beyond_the_range_of_float32_do_no_harm(layer, scale):
    np.testing.assert_allclose(call(layer, IMAGES * scale), call(layer, IMAGES), atol=1e-5)


@given(scale=SCALES)
def test_eps_is_in_the_units_of_the_data_squared(scale):
    np.testing.assert_allclose(PatchNorm(1e6 * scale**2)(IMAGES * scale), PatchNorm(1e6)(IMAGES), atol=1e-6)


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm()])
def test_float64_images_lose_nothing_to_an_offset_and_are_refused_past_the_range(layer):
    np.testing.assert_allclose(layer(np.float64(IMAGES) + 1e10), layer(IMAGES), atol=1e-5)
    with pytest.raises(ValueError, match="too large for float32"):
        layer(np.float64(IMAGES) * 1e40)


def test_rounding_gives_a_flat_patch_no_contrast():
    flat = np.linspace(0.1, 100, 50, dtype=np.float32)[:, None].repeat(49, axis=1)
    assert not PatchNorm(eps=0)(flat).any()


@pytest.mark.parametrize("layer", [LocalContrastNorm(), PatchNorm()])
def test_masked_and_complex_images_are_refused(layer):
    with pytest.raises(ValueError, match="masked entries"):
        layer(np.ma.masked_less(IMAGES, 9))
    with pytest.raises(TypeError, match="must be real"):
        layer(IMAGES * 1j)


@pytest.mark.slow
def test_local_contrast_keeps_its_precision_on_any_device(tf32, device):
    result = call(LocalContrastNorm(), jax.device_put(IMAGES, device))
    assert result.devices() == {device}
    np.testing.assert_allclose(result, [by_scipy(image) for image in IMAGES], atol=1e-5)
