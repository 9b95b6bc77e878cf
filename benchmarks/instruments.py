"""A simulated camera and microscope, for the benchmark and the tests of denoising."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

_WHITE_BALANCE = np.array([2.0, 1.0, 1.6])
_GAMMA = 2.2
_BILINEAR = np.outer([1, 2, 1], [1, 2, 1])


def camera(
    scene: np.ndarray, photons: float, *, sharpening: float = 0.5, quality: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """An 8-bit photo of an RGB scene from 0 to 255, and the same photo without noise or JPEG.

    The sensor has a Bayer mosaic, and counts `photons` for white in green, with a read noise of 2.
    """
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(scene.shape[:2])
    is_sensed = (rows % 2 + columns % 2)[..., None] == np.arange(3)
    light = ndimage.gaussian_filter((0.04 + 0.96 * scene / 255) ** _GAMMA, (0.6, 0.6, 0))
    expected = (light * is_sensed / _WHITE_BALANCE).sum(axis=-1) * photons

    def interpolated(values: np.ndarray, channel: int) -> np.ndarray:
        at = is_sensed[..., channel]
        between = ndimage.convolve(values * at, _BILINEAR) / ndimage.convolve(1.0 * at, _BILINEAR)
        return np.where(at, values, between)

    def developed(counts: np.ndarray) -> np.ndarray:
        raw = counts / photons * (is_sensed @ _WHITE_BALANCE)
        green = interpolated(raw, 1)
        linear = np.dstack([green + interpolated(raw - green, channel) for channel in range(3)])
        encoded = 255 * np.where(linear < 0.0031, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)
        return (encoded + sharpening * (encoded - ndimage.gaussian_filter(encoded, (1, 1, 0)))).clip(0, 255)

    photo = np.uint8(developed(rng.poisson(expected) + rng.normal(0, 2, expected.shape)).round())
    if quality is not None:
        file = io.BytesIO()
        Image.fromarray(photo).save(file, "JPEG", quality=quality)
        photo = np.array(Image.open(file))
    return photo, developed(expected)


def microscope(
    scene: np.ndarray, photons: float, *, gain: float = 8, offset: float = 100, lag: float = 0, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """A 16-bit scan `(..., h, w)` of a scene that gives `photons` where it is brightest, and its expected value.

    The detector has a read noise of a fifth of a photon, and carries the share `lag` of each pixel into the next.
    """
    rng = np.random.default_rng(seed)
    expected = photons * np.float64(scene) / scene.max()
    counts = rng.poisson(expected) + rng.normal(0, 0.2, scene.shape)
    scan, clean = (offset + gain * ndimage.convolve1d(x, [0, 1 - lag, lag], axis=-1) for x in (counts, expected))
    return np.uint16(scan.round().clip(0)), clean


def specimen(shape: tuple[int, int, int], seed: int = 0) -> np.ndarray:
    """A stack `(z, h, w)` of fibres and beads on a dim background, as a lens would show them."""
    rng = np.random.default_rng(seed)
    dye = np.zeros(shape)
    for _ in range(max(shape[1] * shape[2] // 800, 4)):
        turns = rng.normal(0, 0.03, (300, 3)).cumsum(axis=0) + rng.normal(0, 1, 3)
        steps = turns / np.linalg.norm(turns, axis=1, keepdims=True) * [0.15, 0.5, 0.5]
        path = np.int64(rng.random(3) * shape + steps.cumsum(axis=0)) % shape
        np.add.at(dye, tuple(path.T), rng.uniform(0.2, 1))
    dye += 12 * (rng.random(shape) < 2e-4)
    focused = ndimage.gaussian_filter(dye, (1.5, 1.3, 1.3)) + ndimage.gaussian_filter(dye, (3, 6, 6))
    return 0.02 + focused / focused.max()
