import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from PIL import Image, ImageDraw
from skimage.restoration import inpaint_biharmonic

from sennit.restoration import inpainting, tiles
from sennit.unsup import inpaint
from tests.unsup.units import OFFSETS, SCALES


def half_of(shape):
    return np.random.default_rng(0).random(shape) < 0.5


def scribbled(shape):
    canvas = Image.new("1", shape[::-1], 1)
    draw = ImageDraw.Draw(canvas)
    for top in range(2, shape[0], 16):
        draw.text((2, top), "A caption in the way", fill=0)
    draw.line([(0, 10), (shape[1], shape[0] - 10)], fill=0, width=3)
    return np.array(canvas)


def decibels_ahead(result, other, clean):
    return 10 * np.log10(np.mean((other - clean) ** 2) / np.mean((result - clean) ** 2))


@pytest.mark.parametrize("mask", [half_of, scribbled])
def test_it_is_a_decibel_ahead_of_the_biharmonic_method_on_average(grey, color, mask):
    leads = []
    for clean in (grey[..., None], color, np.float64(skimage.data.coffee()[200:264, 280:344])):
        known = mask(clean.shape[:2])
        damaged = np.where(known[..., None], clean, np.nan)
        result = inpaint(damaged, known)
        np.testing.assert_array_equal(result[known], clean[known])
        peer = inpaint_biharmonic(np.nan_to_num(damaged), ~known, channel_axis=-1)
        leads.append(decibels_ahead(result, peer, clean))
    assert np.mean(leads) > 1


def test_holes_far_apart_are_each_filled_from_their_own_surroundings(monkeypatch):
    areas, filled = [], inpainting._filled
    monkeypatch.setattr(inpainting, "_filled", lambda box, *rest: areas.append(box.size) or filled(box, *rest))
    rows, columns = np.indices((203, 250))
    clean = 100 * np.sin(0.7 * rows + 0.3 * columns)
    damaged = clean.copy()
    damaged[:3, :4] = damaged[100:104, 120:124] = damaged[-3:, -4:] = np.nan
    assert np.abs(inpaint(damaged) - clean).max() < 10
    assert sum(areas) < clean.size / 4


def test_each_way_of_marking_the_holes_gives_the_same_result(grey):
    clean = grey[:24, :24]
    known = half_of(clean.shape)
    expected = inpaint(clean * known, known)
    np.testing.assert_array_equal(inpaint(np.where(known, clean, np.inf), np.uint8(known) * 255), expected)
    np.testing.assert_array_equal(inpaint(np.where(known, clean, np.nan)), expected)
    np.testing.assert_array_equal(inpaint(np.ma.array(clean, mask=~known), np.ones_like(known)), expected)
    np.testing.assert_array_equal(inpaint(clean[..., None], known[..., None])[..., 0], expected)
    np.testing.assert_array_equal(known, half_of(clean.shape))


def test_each_channel_may_have_holes_of_its_own(color):
    clean = color[:40, :40]
    known = half_of(clean.shape)
    result = inpaint(clean * known, known)
    np.testing.assert_array_equal(result[known], clean[known])
    apart = np.dstack([inpaint(clean[..., c], known[..., c]) for c in range(3)])
    assert decibels_ahead(result, apart, clean) > 1


@settings(max_examples=4)
@given(scale=SCALES, offset=OFFSETS)
def test_units_do_not_matter(grey, scale, offset):
    clean = grey[:24, :24] / 255
    known = half_of(clean.shape)
    found = inpaint((clean + offset) * scale, known) / scale - offset
    np.testing.assert_allclose(found, inpaint(clean, known), atol=2e-3)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f2", 1)])
def test_type_range_and_alpha_are_kept(color, dtype, white):
    clean = (np.dstack([color, color[..., :1]])[:24, :24] * (white / 255)).astype(dtype)
    known = half_of(clean.shape[:2])
    damaged = clean.copy()
    damaged[~known, :3] = 0
    damaged.flags.writeable = False
    result = inpaint(damaged, known, alpha=True)
    assert result.dtype == clean.dtype
    np.testing.assert_array_equal(result[..., 3], clean[..., 3])
    assert clean[known, :3].min() <= result[..., :3].min() <= result[..., :3].max() <= clean[known, :3].max()
    assert np.abs(np.float64(result) - clean).mean() < 0.02 * white


def test_nothing_missing_and_nearly_everything_missing(grey):
    np.testing.assert_array_equal(inpaint(grey, np.ones(grey.shape, bool)), grey)
    image = np.zeros((9, 20))
    image[3, 4] = 5
    np.testing.assert_array_equal(inpaint(image, image != 0), np.full((9, 20), 5))


def test_a_hole_that_swallows_whole_tiles_has_no_seams(monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 32)
    monkeypatch.setattr(tiles, "MARGIN", 8)
    slope = np.tile(np.linspace(0, 1, 24)[:, None], (1, 128))
    known = np.ones(slope.shape, bool)
    known[:, :80] = False
    result = inpaint(np.where(known, slope, np.nan), known)
    assert np.abs(np.diff(result, axis=1)).max() < 0.1


@pytest.mark.parametrize(
    ("image", "known", "message"),
    [
        (np.ones((9, 12)), np.ones((12, 9), bool), r"mask has shape \(12, 9\), but the image is 9×12"),
        (np.ones((9, 12)), np.ones(12, bool), "mask has shape"),
        (np.ones((5, 12)), np.ones((5, 12), bool), "smaller than a patch"),
        (np.ones((9, 9)), np.zeros((9, 9), bool), "No pixel is known"),
        (np.ones((9, 9)), np.eye(9) + 0.5, "true or false"),
        (np.full((9, 9), np.nan), None, "No pixel is known"),
        (np.full((9, 9), np.inf), np.eye(9), "known pixel holds infinity"),
    ],
)
def test_what_cannot_be_done_is_named(image, known, message):
    with pytest.raises(ValueError, match=message):
        inpaint(image, known)


def test_neither_a_hot_pixel_nor_extreme_units_change_the_rest(grey):
    known = half_of(grey.shape)
    usual = inpaint(grey, known)
    for scale in (1e-300, 1e300):
        assert abs(decibels_ahead(inpaint(grey * scale, known) / scale, usual, grey)) < 0.05
    hot = grey.copy()
    hot[0, known[0].argmax()] = 1e5
    assert abs(decibels_ahead(inpaint(hot, known)[40:], usual[40:], grey[40:])) < 0.2


def test_invisible_pixels_are_not_smeared_into_a_hole():
    cut_out = np.zeros((32, 32, 4), np.uint8)
    cut_out[:, :16] = 200, 50, 30, 255
    known = np.ones((32, 32), bool)
    known[:, 13:16] = False
    damaged = cut_out.copy()
    damaged[~known, :3] = 255
    np.testing.assert_array_equal(inpaint(damaged, known, alpha=True), cut_out)


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_every_channel_is_filled_in_its_own_units(grey, channels):
    clean = np.dstack([np.roll(grey, 20 * c, axis=0)[:24, :24] * 10**c for c in range(channels)])
    known = half_of((24, 24))
    expected = np.dstack([inpaint(clean[..., c], known) for c in range(channels)])
    np.testing.assert_array_equal(inpaint(np.where(known[..., None], clean, np.nan)), expected)
