"""Noise as cameras and microscopes make it, with default settings."""

import io

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from benchmarks.instruments import camera, microscope, specimen
from sennit.unsup import denoise, estimate_noise

slow = pytest.mark.slow


def error(image, clean):
    return np.sqrt(np.mean((np.float64(image) - clean) ** 2))


def gain(noisy, clean, **options):
    """In decibels."""
    return 20 * np.log10(error(noisy, clean) / error(denoise(noisy, **options), clean))


def white(shape, sigma):
    return np.random.default_rng(0).normal(0, sigma, shape)


def portrait(side, **settings):
    return camera(skimage.data.astronaut()[20 : 20 + side, 130 : 130 + side], **settings)


def fibres(side, **settings):
    return microscope(specimen((6, side, side))[3], **settings)


def smeared(side, blur):
    clean = np.float64(skimage.data.camera()[60 : 60 + side, 130 : 130 + side])
    noise = gaussian_filter(white(clean.shape, 1), blur)
    return clean + 12 * noise / noise.std(), clean


def smooth(side, blur=0, quality=None):
    clean = np.float64(skimage.data.moon()[:side, :side])
    noise = gaussian_filter(white(clean.shape, 1), blur)
    noisy = clean + 10 * noise / noise.std()
    if quality:
        Image.fromarray(np.uint8(noisy.round().clip(0, 255))).save(file := io.BytesIO(), "JPEG", quality=quality)
        noisy = np.array(Image.open(file))
    return noisy, clean


def blob(background, side=128):
    rows, columns = np.indices((side, side)) - side / 2
    return background + 20 * np.exp(-(rows**2 + columns**2) / 200), np.hypot(rows, columns) > 45


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (portrait, {"photons": 400}),
        (portrait, {"photons": 1500, "sharpening": 0}),
        (portrait, {"photons": 400, "quality": 80}),
        (portrait, {"photons": 400, "quality": 95}),
        (fibres, {"photons": 5}),
        (fibres, {"photons": 100, "lag": 0.35}),
        (smeared, {"blur": 0.8}),
        (smeared, {"blur": (0, 1.2)}),
        (smooth, {"blur": 1.4}),
        (smooth, {"quality": 40}),
    ],
)
def test_the_true_deviation_is_found(source, settings):
    noisy, clean = source(192, **settings)
    assert estimate_noise(noisy) == pytest.approx(error(noisy, clean), rel=0.25)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (fibres, {"photons": 40, "lag": 0.3}),
        pytest.param(smeared, {"blur": 0.8}, marks=slow),
        pytest.param(portrait, {"photons": 400}, marks=slow),
    ],
)
def test_the_default_is_level_with_the_best_sigma(source, settings):
    noisy, clean = source(128, **settings)
    best = max(gain(noisy, clean, sigma=factor * error(noisy, clean)) for factor in (1, 1.5, 2))
    assert gain(noisy, clean) > max(best - 0.1, 3)


@slow
def test_on_a_small_jpeg_the_default_is_near_the_best_sigma():
    noisy, clean = portrait(128, photons=400, quality=80)
    assert gain(noisy, clean) > max(gain(noisy, clean, sigma=sigma) for sigma in (10, 14, 18)) - 0.3


def test_the_noise_of_an_enlarged_picture_is_removed(grey):
    noisy, clean = (np.kron(x[:64, :64], np.ones((2, 2))) for x in (grey + white(grey.shape, 20), grey))
    assert gain(noisy, clean) > 3


@pytest.mark.parametrize("lines", [(96, 1), (1, 96)])
@pytest.mark.parametrize("bar", [0, 20])
def test_the_row_or_column_noise_of_a_sensor_is_removed(lines, bar):
    rng = np.random.default_rng(0)
    clean = 100 + blob(5, 96)[0]
    noisy = np.uint16(100.5 + rng.poisson(clean - 100) + rng.normal(0, 3, lines))
    noisy[:, :bar] = 0
    result = denoise(noisy)
    assert not result[:, :bar].any()
    before, after = (error(x[:, bar:], clean[:, bar:]) for x in (noisy, result))
    assert estimate_noise(noisy) == pytest.approx(before, rel=0.2)
    assert after < 0.4 * before


@pytest.mark.parametrize("profile", [np.arange(96) % 2, np.arange(96) % 5 == 0, white(24, 1).repeat(4)])
def test_the_lines_of_a_scene_are_no_row_noise(profile):
    clean = 10.0 * profile[:, None] * np.ones(96)
    assert error(denoise(clean + white(clean.shape, 5)), clean) < 1.5


def test_a_photo_keeps_its_colours():
    noisy, clean = portrait(64, photons=400, quality=80)
    result = denoise(noisy)
    assert error(result, clean) < 0.75 * error(noisy, clean)
    np.testing.assert_allclose(result.mean(axis=(0, 1)), noisy.mean(axis=(0, 1)), atol=0.3)


@pytest.mark.parametrize(
    "name",
    ["grass", "gravel", "brick", "text", *(pytest.param(x, marks=slow) for x in ("chelsea", "immunohistochemistry"))],
)
def test_clean_texture_is_not_taken_for_noise(name):
    clean = getattr(skimage.data, name)()[:128, :128]
    assert error(denoise(clean), clean) < 2.55  # 40 dB.


@pytest.mark.parametrize("photons", [4000, pytest.param(1000, marks=slow)])
@pytest.mark.parametrize("name", ["grass", pytest.param("immunohistochemistry", marks=slow)])
def test_a_scene_with_no_flat_area_ends_no_worse(name, photons):
    scene = np.atleast_3d(getattr(skimage.data, name)()[:160, :160]) * np.ones(3)
    assert gain(*camera(scene, photons)) >= 0


@pytest.mark.parametrize("pattern", [lambda y, x: np.sin(0.9 * x + 1.7 * y), lambda y, x: (x // 2 + y // 3) % 2])
def test_a_regular_pattern_is_not_taken_for_noise(pattern):
    clean = 100.0 * pattern(*np.indices((64, 64)))
    assert error(denoise(clean), clean) < 1


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_a_page_of_text_is_not_taken_for_noise(mode):
    page = Image.new(mode, (128, 96), "white")
    for top in range(0, 96, 11):
        ImageDraw.Draw(page).text((-top, top), "The quick brown fox jumps over the lazy dog, twice", fill="navy")
    clean = np.array(page.convert("L") if mode == "1" else page)
    assert error(denoise(clean), clean) < 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 3), (257, -1e4)])
@pytest.mark.parametrize(
    ("source", "settings"), [(fibres, {"photons": 40, "lag": 0.3}), (portrait, {"photons": 400, "quality": 70})]
)
def test_units_do_not_matter(source, settings, scale, offset):
    noisy = np.float64(source(56, **settings)[0])
    found = denoise((noisy + offset) * scale) / scale - offset
    assert error(found, denoise(noisy)) < 0.02 * estimate_noise(noisy)


@pytest.mark.parametrize("level", [0, 128, 400])
@pytest.mark.parametrize("shape", ["bars", "disc"])
def test_blank_areas_do_not_hide_the_noise(shape, level):
    clean = np.float64(skimage.data.camera()[:128, 300:428])
    rows, columns = np.indices(clean.shape) - 63.5
    is_shown = np.abs(rows) < 20 if shape == "bars" else np.hypot(rows, columns) < 40
    noisy = np.where(is_shown, clean + white(clean.shape, 15), level)
    result = denoise(noisy)
    assert estimate_noise(noisy) == pytest.approx(15, rel=0.1)
    assert error(result[is_shown], clean[is_shown]) < 4
    assert error(result[~is_shown], level) < 0.5


@pytest.mark.parametrize(
    ("background", "dtype", "sigma"),
    [(1, "f4", None), (1, "u2", None), (0.3, "u1", None), (0.1, "f8", None), (4.4, "i4", None), (1, "f4", 2)],
)
def test_photon_counts_keep_their_sum_and_their_background(background, dtype, sigma):
    expected, is_far = blob(background)
    counts = np.random.default_rng(0).poisson(expected).astype(dtype)
    result = denoise(counts, sigma)
    assert result.mean() == pytest.approx(counts.mean(), rel=0.02)
    assert result[is_far].mean() == pytest.approx(counts[is_far].mean(), rel=0.02)
    assert error(result, expected) < 0.55 * error(counts, expected)


@slow
def test_photon_counts_in_colour_keep_their_background():
    expected, is_far = blob(0.4)
    counts = np.uint16(np.random.default_rng(0).poisson(expected[..., None] * [1, 1.5, 0.7]))
    np.testing.assert_allclose(denoise(counts)[is_far].mean(axis=0), counts[is_far].mean(axis=0), rtol=0.02)


@pytest.mark.parametrize("sigmas", [(5, 30), (5, 15, 30), (30, 5, 0, 15, 10)])
def test_each_channel_has_its_own_noise(color, sigmas):
    clean = np.dstack([color, color[::-1]])[..., : len(sigmas)]
    noisy = clean + white(clean.shape, 1) * sigmas
    result = denoise(noisy)
    assert estimate_noise(noisy) == pytest.approx(error(noisy, clean), rel=0.1)
    for channel, sigma in enumerate(sigmas):
        assert error(result[..., channel], clean[..., channel]) < max(0.75 * sigma, 2.55)


def test_unrelated_channels_do_not_bleed_into_each_other():
    channels = [microscope(specimen((4, 64, 64), seed)[2], 30, gain=1 + 9 * seed, seed=seed)[0] for seed in range(3)]
    np.testing.assert_array_equal(denoise(np.dstack(channels)), np.dstack([denoise(x) for x in channels]))


@pytest.mark.parametrize("share", [0.001, 0.3])
def test_nan_and_infinity_stay_and_spoil_nothing(grey, share):
    noisy = grey + white(grey.shape, 20)
    is_valid = np.random.default_rng(1).random(grey.shape) > share
    is_valid[:20, :30] = False
    holed = np.where(is_valid, noisy, np.nan)
    holed[0, 0] = np.inf
    result = denoise(holed)
    np.testing.assert_array_equal(result[~is_valid], holed[~is_valid])
    assert estimate_noise(holed) == pytest.approx(20, rel=0.15)
    assert error(result[is_valid], grey[is_valid]) < (1.05 + share) * error(denoise(noisy)[is_valid], grey[is_valid])
    assert np.isnan(denoise(np.full((9, 9), np.nan))).all()


def test_invisible_pixels_are_kept_and_teach_nothing(grey):
    is_visible = np.tri(*grey.shape, dtype=bool)
    noisy, results = grey + white(grey.shape, 20), []
    for hidden in (0, white(grey.shape, 500)):
        cut_out = np.dstack([np.where(is_visible, noisy, hidden), 255 * is_visible])
        results.append(denoise(cut_out, alpha=True))
        np.testing.assert_array_equal(results[-1][~is_visible], cut_out[~is_visible])
    np.testing.assert_array_equal(results[0][is_visible], results[1][is_visible])
    assert error(results[0][is_visible, 0], grey[is_visible]) < 10


@pytest.mark.slow
@hypothesis_settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(8, 24), st.integers(8, 24), st.integers(1, 4)),
    rate=st.sampled_from([0.003, 0.1, 2, 500]),
    missing=st.sampled_from([0, 0.1, 0.97]),
    blur=st.sampled_from([0, 1, (0, 0, 50, 0), (50, 0, 0, 50)]),
    sigma=st.sampled_from([None, None, 1]),
)
def test_any_small_stack_keeps_its_range_and_its_holes(shape, rate, missing, blur, sigma):
    rng = np.random.default_rng(0)
    stack = gaussian_filter(np.float64(rng.poisson(rate, shape)), blur)
    is_valid = rng.random(shape) >= missing
    result = denoise(np.where(is_valid, stack, np.nan), sigma, axes="ZYXC")
    np.testing.assert_array_equal(np.isfinite(result), is_valid)
    assert ((stack.min() <= result[is_valid]) & (result[is_valid] <= stack.max())).all()
