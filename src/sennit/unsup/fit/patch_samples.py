"""Samples from images: square patches. One that touches a hole in its image is never used."""

import logging
import math
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sennit.data.errors import DataError
from sennit.data.images import Images
from sennit.devices.processes import from_all, own_share
from sennit.unsup.fit import datasets
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.settings import Settings
from sennit.unsup.preprocessing.patches import grid_patches, sample_patches

_MOST_PATCH_VALUES = 1 << 30
# From this many images on, whole images are held out. With fewer, a strip of each is.
_MANY_IMAGES = 20


class PatchSampler(Sampler):
    """Random patches to train on, equally many from each image."""

    kind = "images"
    foreign_options = datasets.MATRIX_OPTIONS
    refusal = "{option} is for a matrix, but {data} holds images."

    def __init__(self, images: Images, name: str | None = None) -> None:
        super().__init__(name or datasets.first_and_count(images.name(0), len(images)))
        self.images = images
        self.defaults = {"whiten": True, "color": False, "samples": 50_000}

    def outline(self) -> object:
        return [PurePath(self.images.name(index)).name for index in range(len(self.images))]

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        assert settings.patch is not None
        return settings.patch, settings.patch, 3 if settings.color else 1

    def dataset(self, settings: Settings, validation: Sampler | None = None) -> Dataset:
        """No held-out patch overlaps one that is trained on."""
        assert settings.samples is not None
        shape, count = self.sample_shape(settings), settings.samples
        if count * math.prod(shape) > _MOST_PATCH_VALUES:
            side = shape[0]
            raise ValueError(f"{count:,} patches of {side}×{side} take more than 4 GiB. Lower `samples=` or `patch=`.")
        most = datasets.rows_in_memory(shape)
        held_count = max(16, min(datasets.MOST_HELD_OUT, count // 5, most))
        if validation is None:
            training, held_out = self._draw_and_hold_out(shape, count, held_count, settings.seed)
        elif isinstance(validation, PatchSampler):
            training = self._draw(shape, count, settings.seed)
            held_out = validation._draw(shape, held_count, settings.seed)
        else:
            raise DataError(f"{validation.name} is a matrix, but {self.name} holds images.")
        fitting = training[:: math.ceil(len(training) / min(datasets.MOST_FITTED, most))]
        return Dataset(self.name, shape, training, held_out, fitting, datasets.checksum(training))

    def _draw(self, shape: tuple[int, ...], count: int, seed: int) -> np.ndarray:
        patches = _Quota(shape, count, np.ones(len(self.images), bool))
        for index in own_share(len(self.images)):
            patches.fill(index, _read(self.images, index, shape), np.random.default_rng([seed, index]))
        return patches.gathered(self.name)

    def _draw_and_hold_out(
        self, shape: tuple[int, ...], count: int, held_count: int, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        images = len(self.images)
        by_strips = images < _MANY_IMAGES and self._all_have_two_strips(shape)
        if by_strips:
            is_trained = is_held = np.ones(images, bool)
        elif images > 1:
            is_held = np.random.default_rng(seed).permutation(images) < math.ceil(images / 10)
            is_trained = ~is_held
        else:
            side = shape[0]
            raise DataError(f"{self.name} is too small to hold out a patch of {side}×{side}. Lower `patch=`.")
        training = _Quota(shape, count, is_trained)
        held_out = _Quota(shape, held_count, is_held)
        for index in own_share(images):
            image = _read(self.images, index, shape)
            rng = np.random.default_rng([seed, index])
            trained_part, held_part = _strips(image, shape[0]) if by_strips else (image, image)
            training.fill(index, trained_part, rng)
            held_out.fill(index, held_part, rng)
        return training.gathered(self.name), held_out.gathered(self.name)

    def _all_have_two_strips(self, shape: tuple[int, ...]) -> bool:
        lengths = (max(_read(self.images, index, shape).shape[:2]) for index in own_share(len(self.images)))
        own_do = all(length >= 2 * shape[0] for length in lengths)
        return bool(from_all(np.array(own_do)).all())


def grid_blocks(images: Images, sample_shape: tuple[int, ...], stride: int | None) -> Iterator[np.ndarray]:
    """The patches on a grid over each image, in order, as rows, in blocks of any length."""
    features, side = math.prod(sample_shape), sample_shape[0]
    if len(sample_shape) == 1:
        name = datasets.first_and_count(images.name(0), len(images))
        raise DataError(f"{name}: the model was trained on a matrix of width {features}, not on images.")
    for index in range(len(images)):
        image = _read(images, index, sample_shape)
        left_out = 0
        for top in range(0, len(image) - side + 1, stride or side):
            patches = grid_patches(image[top : top + side], side, stride).reshape(-1, features)
            whole = _without_holes(patches)
            left_out += len(patches) - len(whole)
            yield whole
        if left_out:
            logging.getLogger("sennit").warning(
                f"{left_out:,} patches of {images.name(index)} touch a hole, and are left out of its grid."
            )


def _read(images: Images, index: int, shape: tuple[int, ...]) -> np.ndarray:
    side, _, channels = shape
    image = images.read(index, color=channels == 3)
    height, width, _ = image.shape
    if min(height, width) < side:
        name = images.name(index)
        raise DataError(f"{name} is {width}×{height} pixels, smaller than a patch of {side}×{side} (see `patch=`).")
    return image


class _Quota:
    """Room for `count` patches, shared equally among the images that `is_used` marks."""

    def __init__(self, shape: tuple[int, ...], count: int, is_used: np.ndarray) -> None:
        self._side = shape[0]
        self._bounds = np.append(0, np.cumsum(is_used) * count // is_used.sum())
        self._patches = np.zeros((count, math.prod(shape)), np.float32)

    def fill(self, index: int, image: np.ndarray, rng: np.random.Generator) -> None:
        room = self._patches[self._bounds[index] : self._bounds[index + 1]]
        if len(room):
            room[:] = _random_patches(image, self._side, len(room), rng).reshape(room.shape)

    def gathered(self, name: str) -> np.ndarray:
        patches = _without_holes(from_all(self._patches).sum(0))
        if not len(patches):
            raise DataError(f"{name} has too few patches of {self._side}×{self._side} between holes. Lower `patch=`.")
        return patches


def _random_patches(image: np.ndarray, side: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`(count, side, side, c)`. They touch no hole, unless every patch of the image does."""
    if not np.isnan(image).any():
        return sample_patches(image, side, count, seed=rng)
    is_whole = _whole_patches(image, side)
    if not is_whole.any():
        return np.full((count, side, side, image.shape[-1]), np.nan, np.float32)
    corners = zip(*np.unravel_index(rng.choice(np.flatnonzero(is_whole), count), is_whole.shape))
    return np.stack([image[top : top + side, left : left + side] for top, left in corners])


def _whole_patches(image: np.ndarray, side: int) -> np.ndarray:
    """For each place of a patch's top left corner, whether the patch touches no hole."""
    is_known = ~np.isnan(image).any(-1)
    for axis in (0, 1):
        is_known = sliding_window_view(is_known, side, axis).all(-1)
    return is_known


def _strips(image: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The image cut across its longer side, with the last tenth to hold out."""
    axis = int(image.shape[1] > image.shape[0])
    length = image.shape[axis]
    cut = length - max(side, length // 10)
    if np.isnan(image).any():
        # Holes often line an edge, so the tenth is of the whole patches.
        so_far = np.cumsum(_whole_patches(image, side).sum(axis=1 - axis))
        cut = max(side, int(np.searchsorted(so_far, 0.9 * so_far[-1])))
    first, last = np.split(image, [cut], axis)
    return first, last


def _without_holes(patches: np.ndarray) -> np.ndarray:
    has_hole = np.isnan(patches).any(1)
    return patches[~has_hole] if has_hole.any() else patches
