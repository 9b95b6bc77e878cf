"""From the user's files to training, held-out and fitting samples. Each process reads only its share."""

import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from sennit.data.arrays import Rows
from sennit.data.errors import DataError
from sennit.data.samples import TrainingRows, checksum, rows_at_once
from sennit.data.sources import Images
from sennit.devices.processes import from_all, own_share
from sennit.unsup.preprocessing.patches import grid_patches, sample_patches

HELD_OUT, FITTED = 5000, 20_000
MAX_PATCH_VALUES = 1 << 30
# The most values that the held-out and the fitting samples may each have.
_SAMPLE_VALUES = 1 << 24
# From this many images on, whole images are held out. With fewer, a strip of each is.
_MANY_IMAGES = 20


class Dataset(NamedTuple):
    """Samples are flat rows. `fitting` is the part of `training` that preprocessing is fitted on."""

    training: Any
    held_out: np.ndarray
    fitting: np.ndarray
    sample_shape: tuple[int, ...]
    checksum: int


def describe(data: Rows | Images) -> str:
    count = len(data.names) if isinstance(data, Rows) else len(data)
    first = data.names[0] if isinstance(data, Rows) else data.name(0)
    return first if count == 1 else f"{first} and {count - 1:,} more"


def outline(data: Rows | Images) -> Any:
    """Enough to tell that two processes have different data, at little cost."""
    if isinstance(data, Rows):
        return data.shape, data[np.linspace(0, len(data) - 1, 3).astype(int)].tobytes()
    return [PurePath(data.name(index)).name for index in range(len(data))]


def from_matrix(rows: Rows) -> Dataset:
    if len(rows) < 3:
        raise DataError(f"{describe(rows)} has {len(rows)} rows, but training and holding out need at least 3.")
    total = checksum(rows)
    most = max(16, _SAMPLE_VALUES // rows.shape[1])
    training = TrainingRows(rows, max(min(10, len(rows)), math.ceil(len(rows) / min(HELD_OUT, most))))
    fitted = np.sort(np.random.default_rng(0).choice(len(training), min(len(training), FITTED, most), replace=False))
    return Dataset(training, _shared(rows, training.held_out), _shared(training, fitted), rows.shape[1:], total)


def _shared(matrix: Any, indices: np.ndarray) -> np.ndarray:
    result, share = np.zeros((len(indices), matrix.shape[1]), np.float32), own_share(len(indices))
    result[share.start : share.stop] = matrix[indices[share.start : share.stop]]
    return from_all(result).sum(0)


def from_images(images: Images, patch: int, color: bool, count: int, seed: int) -> Dataset:
    """`count` random patches, equally many from each image. No held-out patch overlaps one that is trained on."""
    shape = (patch, patch, 3 if color else 1)
    if count * math.prod(shape) > MAX_PATCH_VALUES:
        raise ValueError(f"{count:,} patches of {patch}×{patch} take more than 4 GiB. Lower --samples or --patch.")
    held_count = max(16, min(HELD_OUT, count // 5, _SAMPLE_VALUES // math.prod(shape)))
    share = own_share(len(images))
    by_strips = len(images) < _MANY_IMAGES and from_all(np.array(_all_split(images, share, patch))).all()
    if len(images) == 1 and not by_strips:
        raise DataError(f"{images.name(0)} is too small to hold out a patch of {patch}×{patch}. Lower --patch.")
    is_held = np.random.default_rng(seed).permutation(len(images)) < math.ceil(len(images) / 10)
    users = [np.ones(len(images), bool)] * 2 if by_strips else [~is_held, is_held]
    # Each image's patches end at these rows of the two results.
    ends = [np.cumsum(uses) * total // uses.sum() for uses, total in zip(users, (count, held_count))]
    results = [np.zeros((total, math.prod(shape)), np.float32) for total in (count, held_count)]
    for index in share:
        image, rng = _read(images, index, patch, color), np.random.default_rng([seed, index])
        for part, end, result in zip(_strips(image, patch) if by_strips else (image, image), ends, results):
            start = end[index - 1] if index else 0
            if end[index] > start:
                patches = sample_patches(part, patch, int(end[index] - start), seed=rng)
                result[start : end[index]] = patches.reshape(len(patches), -1)
    training, held_out = (from_all(result).sum(0) for result in results)
    most = min(FITTED, max(16, _SAMPLE_VALUES // math.prod(shape)))
    return Dataset(training, held_out, training[:: math.ceil(count / most)], shape, checksum(training))


def _all_split(images: Images, share: range, patch: int) -> bool:
    return all(max(_read(images, index, patch, False).shape[:2]) >= 2 * patch for index in share)


def _strips(image: np.ndarray, patch: int) -> list[np.ndarray]:
    """The image cut across its longer side, with the last tenth to hold out."""
    axis = int(image.shape[1] > image.shape[0])
    return np.split(image, [image.shape[axis] - max(patch, image.shape[axis] // 10)], axis)


def _read(images: Images, index: int, patch: int, color: bool) -> np.ndarray:
    image = images.read(index, color=color)
    if min(image.shape[:2]) < patch:
        height, width, _ = image.shape
        raise DataError(
            f"{images.name(index)} is {width}×{height} pixels, smaller than a patch of {patch}×{patch} (see --patch)."
        )
    return image


def stream(data: Rows | Images, sample_shape: tuple[int, ...], stride: int | None, size: int) -> Iterator[np.ndarray]:
    """Every row of a matrix, or every patch on a grid over each image, in order, in chunks of `size` rows."""
    pending = np.zeros((0, math.prod(sample_shape)), np.float32)
    for block in _blocks(data, sample_shape, stride):
        pending = np.concatenate([pending, block])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if len(pending):
        yield pending


def _blocks(data: Rows | Images, sample_shape: tuple[int, ...], stride: int | None) -> Iterator[np.ndarray]:
    features = math.prod(sample_shape)
    if isinstance(data, Rows):
        if data.shape[1] != features:
            raise DataError(
                f"{describe(data)} has a width of {data.shape[1]}, but the model takes {features} features."
            )
        step = rows_at_once(data)
        yield from (data[start : start + step] for start in range(0, len(data), step))
        return
    if len(sample_shape) == 1:
        raise DataError(f"{describe(data)}: the model was trained on a matrix of width {features}, not on images.")
    patch, _, channels = sample_shape
    for index in range(len(data)):
        image = _read(data, index, patch, channels == 3)
        for top in range(0, len(image) - patch + 1, stride or patch):
            yield grid_patches(image[top : top + patch], patch, stride).reshape(-1, features)
