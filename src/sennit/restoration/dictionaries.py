"""Denoising with the atoms of a model that was trained beforehand."""

import math

import numpy as np

from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.restoration.pictures import OPPONENTS, mixed
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.preprocessing.moments import finite_floats
from sennit.unsup.preprocessing.patches import assemble_patches, grid_patches
from sennit.unsup.solvers.omp import omp

# A patch is fitted until what is left has at most this variance, as a multiple of the noise's.
_ALLOWED_VARIANCE = 1.25
_CODES_AT_ONCE = 1 << 22


def patch_atoms(model: Module | ArrayInput, picture_shape: tuple[int, ...]) -> np.ndarray:
    """A model's atoms as patterns of pixels `(atoms, channels, size, size)`, in opponent colours and with no mean."""
    height, width, picture_channels = picture_shape
    atoms = finite_floats("The model", _atoms_of(model))
    if atoms.ndim != 2 or not atoms.size:
        raise ValueError(f"denoise needs a model with dense atoms (atoms, features), not of shape {atoms.shape}.")

    features = atoms.shape[1]
    channels = 1 if math.isqrt(features) ** 2 == features or picture_channels != 3 else 3
    size = math.isqrt(features // channels)
    if channels * size * size != features or size < 2:
        raise ValueError(
            f"The model's atoms have {features} features, which is no square patch of an image with "
            f"{picture_channels} channel(s)."
        )
    if size > min(height, width):
        raise ValueError(f"The image is {height}×{width}, smaller than the model's patch of {size}×{size}.")
    planes = np.moveaxis(atoms.reshape(-1, size, size, channels), -1, 0)
    planes = mixed(OPPONENTS, planes) if channels == 3 else planes
    planes = planes - planes.mean(axis=(2, 3), keepdims=True)
    return planes.swapaxes(0, 1).astype(np.float32)


def sparse_estimate(noisy: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """Fit overlapping patches of planes `(channels, h, w)` with as few atoms as unit noise allows, and average them."""
    count, channels, size, _ = atoms.shape
    if channels < len(noisy):
        return np.concatenate([sparse_estimate(plane[None], atoms) for plane in noisy])

    picture = np.moveaxis(noisy, 0, -1)
    dictionary = np.moveaxis(atoms, 1, -1).reshape(count, -1)
    features = dictionary.shape[1]
    stride = max(size // 3, 1)
    patches = grid_patches(picture, size, stride, cover=True)
    for block in np.array_split(patches, math.ceil(len(patches) * count / _CODES_AT_ONCE)):
        means = block.mean(axis=(1, 2), keepdims=True)
        rows = (block - means).reshape(len(block), features)
        codes = omp(rows, dictionary, k=features // 2, error=_ALLOWED_VARIANCE * features)
        block[:] = means + (np.asarray(codes) @ dictionary).reshape(block.shape)
    return np.moveaxis(assemble_patches(patches, picture.shape, stride), -1, 0)


def _atoms_of(model: Module | ArrayInput) -> ArrayInput:
    if isinstance(model, Pipeline) and len(model.preprocess.sample_shape) == 1:
        raise ValueError("denoise needs a model that was trained on images, and this one was trained on rows.")
    if not isinstance(model, Module):
        return model
    if not hasattr(model, "atoms"):
        raise TypeError(f"denoise needs a model with atoms, such as a Dictionary, not a {type(model).__name__}.")
    return model.atoms
