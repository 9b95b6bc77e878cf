"""The data of the sparse coding benchmarks, from scikit-image's photos."""

import functools

import numpy as np
import optax
from scipy import ndimage

import sennit as sn
from sennit.data.opening import bundled_photos

TRAINING, HELD_OUT = 50_000, 10_000


@functools.cache
def photos() -> list[np.ndarray]:
    images = bundled_photos()
    return [images.read(index, color=False) for index in range(len(images))]


@functools.cache
def patches(whitened: bool = False, size: int = 12) -> tuple[np.ndarray, np.ndarray]:
    """Contrast-normalised square patches: from the left four fifths of each photo, and held out from the rest."""
    cuts = [4 * photo.shape[1] // 5 for photo in photos()]
    left = sn.unsup.sample_patches([photo[:, :cut] for photo, cut in zip(photos(), cuts)], size, TRAINING)
    right = sn.unsup.sample_patches([photo[:, cut:] for photo, cut in zip(photos(), cuts)], size, HELD_OUT)
    parts = [sn.unsup.PatchNorm()(part.reshape(-1, size**2)) for part in (left, right)]
    if whitened:
        whiten = sn.unsup.zca_whitening(parts[0], ridge=1.0, relative=True)
        parts = [whiten(part) / np.sqrt((whiten(parts[0]) ** 2).sum(1).mean()) for part in parts]
    return np.array(parts[0]), np.array(parts[1])


@functools.cache
def dictionary(whitened: bool = False, size: int = 12, count: int = 256) -> np.ndarray:
    return np.array(sn.unsup.learn_dictionary(patches(whitened, size)[0], count, 0.1, steps=600).atoms)


def high_passed(photo: np.ndarray) -> np.ndarray:
    return photo - ndimage.gaussian_filter(photo, (3, 3, 0))


@functools.cache
def filters(size: int, count: int) -> np.ndarray:
    """Square filters, learned from every photo but the first."""
    crops = sn.unsup.sample_patches([high_passed(photo) for photo in photos()[1:]], 32, 4000, min_std=0.02)
    model = sn.unsup.ConvDictionary(size, 1, count, lam=0.1, bias=False, border=False, tol=0.2)
    data = sn.DataLoader(crops, batch_size=8, shuffle=True)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.04, 400))
    return np.array(sn.train(lambda m, x: m.loss(x), model, data, optimizer, steps=400).model.atoms)
