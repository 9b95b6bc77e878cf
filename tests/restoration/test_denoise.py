from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from skimage.restoration import denoise_nl_means

import sennit as sn
from sennit.restoration import tiles
from sennit.restoration.dictionaries import patch_atoms, sparse_estimate
from sennit.unsup import denoise, estimate_noise
from tests.unsup.units import OFFSETS, SCALES


def with_noise(image, sigma):
    return image + np.random.default_rng(0).normal(0, sigma, image.shape)


def psnr(image, clean):
    return 10 * np.log10(255**2 / np.mean((np.float64(image) - clean) ** 2))


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [10, 25, 50])
@pytest.mark.parametrize("kind", ["grey", "color"])
def test_it_is_well_ahead_of_non_local_means(kind, sigma, request):
    clean = request.getfixturevalue(kind)
    noisy = with_noise(clean, sigma)
    axis = -1 if kind == "color" else None
    peers = [denoise_nl_means(noisy, 5, 6, h * sigma, sigma=sigma, channel_axis=axis) for h in (0.4, 0.6, 0.8)]
    assert psnr(denoise(noisy, sigma), clean) > max(psnr(peer, clean) for peer in peers) + 0.8


@pytest.mark.parametrize("sigma", [10, 20, 60])
@pytest.mark.parametrize("kind", ["grey", "color"])
def test_the_noise_is_estimated(kind, sigma, request):
    assert estimate_noise(with_noise(request.getfixturevalue(kind), sigma)) == pytest.approx(sigma, rel=0.15)


def test_clipped_and_blank_parts_do_not_hide_the_noise():
    noisy = with_noise(skimage.data.camera(), 30).clip(0, 255)
    noisy[:150] = 128
    assert estimate_noise(noisy) == pytest.approx(30, rel=0.05)


def test_an_estimated_sigma_does_nearly_as_well(grey):
    noisy = with_noise(grey, 25)
    assert psnr(denoise(noisy), grey) > psnr(denoise(noisy, 25), grey) - 0.1


def test_a_clean_image_comes_back_nearly_unchanged(grey):
    assert psnr(denoise(grey), grey) > 42
    drawing = np.uint8(skimage.data.horse()) * 255
    for image, sigma in [(drawing, None), (grey, 0), (np.full((9, 9), 7), 3), (np.full((9, 9), 7), None)]:
        np.testing.assert_array_equal(denoise(image, sigma), image)
    for sigma in (1e-3, 1e-30):
        np.testing.assert_allclose(denoise(grey, sigma), grey, rtol=0, atol=3 * sigma)


@pytest.mark.slow
@settings(max_examples=6)
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(grey, scale, offset):
    noisy = with_noise(grey[:40, :40], 20) / 255
    found = denoise((noisy + offset) * scale) / scale - offset
    np.testing.assert_allclose(found, denoise(noisy), atol=2e-3)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), (">u2", 65535), ("i2", 1000), ("f2", 1), ("f4", 1e6)])
def test_type_range_and_alpha_are_kept(color, channels, dtype, white):
    clean = np.dstack([color, color[..., :1]])[:32, :40, :channels]
    noisy = (with_noise(clean, 20).clip(0, 255) * (white / 255)).astype(dtype)
    noisy.flags.writeable = False
    result = denoise(noisy, 20 * white / 255, alpha=channels in (2, 4))
    assert (result.shape, result.dtype) == (noisy.shape, noisy.dtype)
    assert noisy.min() <= result.min() <= result.max() <= noisy.max()
    colors = 1 if channels < 3 else 3
    np.testing.assert_array_equal(result[..., colors:], noisy[..., colors:])
    assert psnr(np.float64(result[..., :colors]) * 255 / white, clean[..., :colors]) > 28


def test_grey_stored_as_rgb_is_denoised_as_grey(grey):
    noisy = with_noise(grey[:40, :40], 20)
    np.testing.assert_allclose(denoise(np.dstack([noisy] * 3)), np.dstack([denoise(noisy)] * 3), atol=0.5)


def test_clipped_noise_does_not_lighten_the_shadows():
    noisy = with_noise(np.full((64, 64), 10), 30).clip(0, 255)
    assert noisy.mean() > 16
    assert denoise(noisy, 30).mean() == pytest.approx(10, abs=1.5)


def test_one_wild_pixel_spoils_nothing_far_from_it(grey):
    noisy = with_noise(grey, 20)
    expected = psnr(denoise(noisy, 20)[30:], grey[30:])
    noisy[2, 2] = 1e30
    assert psnr(denoise(noisy, 20)[30:], grey[30:]) > expected - 0.2


@pytest.mark.parametrize("shape", [(8, 8), (8, 50), (50, 9, 3)])
def test_the_smallest_images_get_no_worse(shape):
    noisy = with_noise(np.zeros(shape), 1)
    assert denoise(noisy).std() < noisy.std()


def test_tiles_leave_no_seams(monkeypatch):
    clean = np.float64(skimage.data.camera()[100:260, 150:330])
    noisy = with_noise(clean, 25)
    whole = denoise(noisy, 25)
    monkeypatch.setattr(tiles, "TILE", 100)
    tiled = denoise(noisy, 25)
    assert not np.array_equal(tiled, whole)
    for seam in (np.s_[78:82], np.s_[:, 88:92]):
        assert psnr(tiled[seam], clean[seam]) > psnr(whole[seam], clean[seam]) - 0.2


def test_threads_get_the_same_bits(grey):
    noisy = with_noise(grey, 25)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(denoise, [noisy, noisy])
    np.testing.assert_array_equal(first, second)


def test_the_bar_shows_progress_only_when_asked(grey, capsys):
    denoise(grey[:20, :20], 5)
    assert not capsys.readouterr().err
    denoise(grey[:20, :20], 5, progress_bar=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "channels"), [("grey", 1), ("color", 1), ("color", 3)])
def test_a_model_lends_its_atoms(kind, channels, request):
    clean = np.atleast_3d(request.getfixturevalue(kind))
    patches = sn.unsup.sample_patches(clean[..., :channels], 6, 2000)
    rows = (patches - patches.mean(axis=(1, 2), keepdims=True)).reshape(2000, -1)
    model = sn.unsup.learn_dictionary(rows, 64, 40.0, steps=20)
    noisy = with_noise(clean, 25)
    alone, helped = denoise(noisy, 25), denoise(noisy, 25, model=model)
    assert not np.allclose(helped, alone, atol=0.5)
    assert psnr(helped, clean) > psnr(alone, clean) - 0.1
    np.testing.assert_array_equal(denoise(noisy, 25, model=model.atoms), helped)


def test_the_atoms_of_a_pipeline_are_taken_back_to_pixels(grey):
    rows = sn.unsup.sample_patches(grey, 4, 500).reshape(500, 16)
    whiten = sn.unsup.zca_whitening(rows)
    preprocess = sn.unsup.Preprocessor((4, 4, 1), None, whiten, sn.unsup.standardization(whiten(rows)))
    model = sn.unsup.Dictionary(16, 5)
    unscale = sn.unsup.standardization(whiten(rows)).inverse()
    pixels = np.asarray(whiten.inverse()(unscale(model.atoms)) - whiten.inverse()(unscale(0 * model.atoms)))
    found = patch_atoms(sn.unsup.Pipeline(preprocess, model), (96, 96, 1))
    np.testing.assert_allclose(found.reshape(5, 16), pixels - pixels.mean(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.slow
def test_a_picture_made_of_the_atoms_is_found_by_them():
    board = np.float32(np.indices((1, 24, 24)).sum(axis=0) % 2 * 10)
    atoms = patch_atoms(board[:, :6, :6].reshape(1, 36), (24, 24, 1))
    assert np.std(sparse_estimate(np.float32(with_noise(board, 1)), atoms) - board) < 0.25


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: denoise(np.ones((7, 30))), ValueError, "7×30, smaller than a patch of 8×8"),
        (lambda: denoise(np.ones((2, 20, 20, 1))), ValueError, "one image"),
        (lambda: denoise(np.eye(9), -1), ValueError, "sigma"),
        (lambda: denoise(np.eye(9), np.nan), ValueError, "sigma"),
        (lambda: denoise(np.eye(9), [1, 2, 3]), ValueError, "one number"),
        (lambda: denoise(np.eye(9), alpha=True), ValueError, "is alpha, and the image has no other"),
        (lambda: denoise(np.ma.masked_equal(np.eye(9), 1)), ValueError, "masked entries"),
        (lambda: denoise(np.eye(9) * 1j), TypeError, "must be real"),
        (lambda: denoise(np.eye(9, dtype=bool)), TypeError, "integers or floats"),
        (lambda: denoise("photo.png"), TypeError, "integers or floats"),
        (lambda: denoise(np.eye(9), model=np.ones((4, 12))), ValueError, "no square patch"),
        (lambda: denoise(np.eye(9), model=np.ones((4, 144))), ValueError, "model's patch of 12×12"),
        (lambda: denoise(np.eye(9), model=np.ones((3, 3, 1, 4))), ValueError, "dense atoms"),
        (lambda: denoise(np.eye(9), model=sn.Dense(2, 2)), TypeError, "model with atoms"),
    ],
)
def test_what_cannot_be_done_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_no_data_value_does_not_hide_the_noise():
    image = np.random.default_rng(0).normal(100, 5, (64, 64)).astype(np.float32)
    image[0, 0] = np.finfo(np.float32).min
    assert estimate_noise(image) == pytest.approx(5, rel=0.1)


def test_a_sigma_in_other_units_is_questioned(grey, caplog):
    denoise(grey[:16, :16] / 255, 25)
    assert "own units" in caplog.text
