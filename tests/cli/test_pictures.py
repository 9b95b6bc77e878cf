import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from sennit.unsup.fit.plots import save_bars, save_curves, save_filters, save_loss_curve, save_pairs

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


@pytest.fixture
def draw(tmp_path):
    def draw(save, *arrays):
        save(tmp_path / "picture.tmp", *arrays)
        with Image.open(tmp_path / "picture.tmp", formats=["PNG"]) as image:
            return np.asarray(image.convert("RGB")).astype(int)

    return draw


def where(picture, color):
    return np.nonzero(np.abs(picture - color).max(axis=-1) < 30)


def test_filters_are_crisp_tiles_in_rows_each_scaled_about_grey(draw):
    shape = np.reshape([-5.0, 0, 1, 3], (2, 2, 1))
    picture = draw(save_filters, [shape, 1e-9 * shape, 0 * shape])[..., 0]
    tiles = ndimage.find_objects(ndimage.label(picture < 255)[0])
    assert len(tiles) == 3
    assert tiles[0][0] == tiles[1][0]
    assert tiles[0][1] == tiles[2][1]
    zoom = len(picture[tiles[0]]) // 2
    assert zoom > 10
    for tile, levels in zip(tiles, [[[0, 128], [153, 204]]] * 2 + [[[128, 128]] * 2]):
        np.testing.assert_array_equal(picture[tile], np.kron(levels, np.ones((zoom, zoom))))


def test_colour_filters_share_a_scale_across_channels(draw):
    picture = draw(save_filters, np.reshape([5.0, -5, 1], (1, 1, 1, 3)))
    assert picture[50, 50].tolist() == [255, 0, 153]


def test_an_original_lies_above_its_reconstruction_on_one_scale(draw):
    original = np.reshape([10.0, 20], (1, 1, 2, 1))
    picture = draw(save_pairs, original, np.reshape([12.0, 16], original.shape))[..., 0]
    height, width = picture.shape
    assert picture[height // 4 :: height // 2, width // 4 :: width // 2].tolist() == [[0, 255], [51, 153]]


def test_a_flat_pair_is_grey(draw):
    assert draw(save_pairs, np.ones((1, 3, 3, 1)), np.ones((1, 3, 3, 1)))[50, 50, 0] == 128


def test_curves_show_reconstructions_only_if_given(draw):
    rows = np.sin(np.arange(120).reshape(3, 40) / 5)
    assert len(where(draw(save_curves, rows), ORANGE)[0]) == 0
    assert len(where(draw(save_curves, rows, -rows), ORANGE)[0]) > 200


def test_bars_point_the_way_of_their_sign_under_labels_that_stay_text(draw):
    labels = ["$\\nonsense$", "温度", "a\x1bb"]
    up, down = (where(draw(save_bars, labels, [[1, 1, 1]], [[sign, 0, 0]]), ORANGE) for sign in (1, -1))
    assert down[1].mean() + 50 < up[1].mean()
    last = where(draw(save_bars, labels, [[1, 1, 1]], [[0, 0, 1]]), ORANGE)
    assert last[0].mean() > up[0].mean()


@pytest.mark.parametrize("steps", [2, 500, 1_000_000])
def test_a_falling_loss_is_drawn_falling(draw, steps):
    down, across = where(draw(save_loss_curve, np.geomspace(100, 0.1, steps)), BLUE)
    assert np.corrcoef(down, across)[0, 1] > 0.99


@pytest.mark.parametrize("losses", [[0.5], [0.0, 0.0], [-1, np.nan, np.inf]])
def test_a_lone_loss_is_visible(draw, losses):
    assert len(where(draw(save_loss_curve, losses), BLUE)[0]) > 20


@pytest.mark.parametrize(
    ("save", "arrays", "message"),
    [
        (save_filters, [np.ones((4, 9))], r"\(n, h, w, 1\)"),
        (save_filters, [np.full((1, 2, 2, 1), np.nan)], "NaN"),
        (save_pairs, [np.ones((2, 3, 3, 1)), np.ones((1, 3, 3, 1))], "reconstructions have shape"),
        (save_curves, [np.ones(4)], r"\(n, features\)"),
    ],
)
def test_wrong_arrays(draw, save, arrays, message):
    with pytest.raises(ValueError, match=message):
        draw(save, *arrays)
