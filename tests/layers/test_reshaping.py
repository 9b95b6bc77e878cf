import itertools

import jax
import numpy as np
import pytest
from scipy import ndimage

import sennit as sn
from tests.layers.test_agreement import assert_agrees, normal


@pytest.mark.parametrize(
    ("options", "old", "new"),
    [
        ({"scale": 3}, (4,), (12,)),
        ({"scale": (2, 3)}, (3, 2), (6, 6)),
        ({"size": (7, 3), "align_corners": True}, (3, 4), (7, 3)),
        ({"size": (3, 5, 2)}, (2, 3, 1), (3, 5, 2)),
    ],
)
def test_linear_upsampling(options, old, new):
    def zoom(_, x):
        factors = (1, *np.divide(new, old), 1)
        return ndimage.zoom(x, factors, order=1, mode="nearest", grid_mode="align_corners" not in options)

    assert_agrees(sn.Upsample(mode="linear", **options), zoom, normal(2, *old, 2))


def test_nearest_upsampling():
    assert_agrees(sn.Upsample((2, 3)), lambda _, x: np.kron(x, np.ones((1, 2, 3, 1))), normal(2, 3, 2, 2))
    assert_agrees(sn.Upsample(size=5), lambda _, x: x[:, [0, 0, 1, 1, 2]], normal(2, 3, 2))


def test_integer_images():
    x = np.uint8([[[255], [0]]])
    np.testing.assert_array_equal(sn.Upsample(2)(x), np.uint8([[[255], [255], [0], [0]]]), strict=True)
    assert jax.jit(sn.apply)(sn.Upsample(2, "linear"), x)[0].ravel().tolist() == [255, 191.25, 63.75, 0]


@pytest.mark.parametrize("factors", [(3,), (2, 3), (2, 2, 2)])
def test_pixel_shuffle(factors):
    block = int(np.prod(factors))

    def shuffle(_, x):
        y = np.empty((2, *(2 * factor for factor in factors), 2))
        for channel, offsets in enumerate(itertools.product(*map(range, factors))):
            y[:, *(slice(offset, None, factor) for offset, factor in zip(offsets, factors))] = x[..., channel::block]
        return y

    assert_agrees(sn.PixelShuffle(factors), shuffle, normal(2, *[2] * len(factors), 2 * block))


def test_flatten():
    assert_agrees(sn.Chain(sn.flatten), lambda _, x: np.array([item.ravel() for item in x]), normal(2, 3, 4))
    assert sn.flatten(np.zeros((0, 3, 4))).shape == (0, 12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sn.Upsample(), "scale or a size"),
        (lambda: sn.Upsample(1.5), "Upsample: scale"),
        (lambda: sn.Upsample(2, "cubic"), "Upsample: mode"),
        (lambda: sn.Upsample((2, 2))(normal(2, 3, 4)), "Upsample.*2 spatial axes"),
        (lambda: sn.Upsample(2)(normal(2, 3)), "Upsample.*1 to 3 spatial axes"),
        (lambda: sn.PixelShuffle(2)(normal(1, 2, 2, 6)), "PixelShuffle.*multiple of 4"),
        (lambda: sn.flatten(1.0), "batch axis"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
