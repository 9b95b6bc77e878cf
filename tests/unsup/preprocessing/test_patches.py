import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.unsup import assemble_patches, grid_patches, sample_patches

# Each value says where it lies: 1000 × image + 100 × row + 10 × column + channel.
STACK = np.tensordot([1000, 100, 10, 1], np.indices((2, 5, 6, 3)), 1)


@pytest.mark.parametrize(("images", "positions"), [(STACK, 24), (STACK[0], 12), ([STACK[0], STACK[1, :3, :4]], 14)])
def test_patches_are_whole_and_every_position_is_equally_likely(images, positions):
    patches = sample_patches(images, 3, 500 * positions)
    assert (patches - patches[:, :1, :1, :1] == STACK[0, :3, :3]).all()
    _, counts = np.unique(patches[:, 0, 0, 0], return_counts=True)
    assert len(counts) == positions
    assert 400 < counts.min() <= counts.max() < 600


def test_the_images_of_a_list_come_mixed():
    assert 30 < (sample_patches(list(STACK), 2, 1000)[:100, 0, 0, 0] < 1000).sum() < 70


def test_a_two_dimensional_image_has_one_channel():
    image = np.float32(STACK[0, ..., 0])
    assert sample_patches(image, 5, 7).shape == (7, 5, 5, 1)
    assert sample_patches(image, 5, 0, min_std=1).shape == (0, 5, 5, 1)
    assert sample_patches(image, 5, 7).dtype == np.float32


def test_a_seed_repeats_and_a_generator_moves_on():
    rng = np.random.default_rng(3)
    first = sample_patches(STACK, 2, 20, seed=3)
    np.testing.assert_array_equal(sample_patches(STACK, 2, 20, seed=rng), first)
    assert (sample_patches(STACK, 2, 20, seed=rng) != first).any()


def test_min_std_keeps_only_the_few_patches_with_contrast():
    image = np.zeros((21, 21))
    image[10, 10] = 1
    np.testing.assert_array_equal(sample_patches(image, 2, 300, min_std=0.4).sum(axis=(1, 2, 3)), np.ones(300))
    with pytest.raises(ValueError, match="Only 0 of .* above 0.45"):
        sample_patches(image, 2, 10**9, min_std=0.45)


@pytest.mark.parametrize(("stride", "corners"), [(None, [0, 20, 40, 200, 220, 240]), (3, [0, 30, 300, 330])])
def test_the_grid_runs_row_by_row(stride, corners):
    np.testing.assert_array_equal(grid_patches(STACK[0], 2, stride), np.add.outer(corners, STACK[0, :2, :2]))


def test_grid_patches_are_a_copy():
    assert not np.shares_memory(grid_patches(STACK[0], 1), STACK)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: sample_patches([STACK[0], STACK[0, :2]], 3, 1), "Image 1 is 2×6, smaller than a patch of 3×3"),
        (lambda: sample_patches([STACK[0], STACK[0, ..., 0]], 3, 1), r"channels, but have \[1, 3\]"),
        (lambda: sample_patches([], 3, 1), "at least one image"),
        (lambda: sample_patches(np.ones(9), 3, 1), r"\(h, w\)"),
        (lambda: sample_patches(STACK, 3, -1), "count"),
        (lambda: grid_patches(STACK[0], 6), "smaller than a patch"),
        (lambda: grid_patches(STACK[0], 2, 0), "stride"),
        (lambda: grid_patches(np.ma.masked_less(STACK[0], 9), 2), "masked entries"),
        (lambda: sample_patches([STACK[1], np.ma.masked_less(STACK[0], 9)], 2, 1), "Image 1 has masked entries"),
        (lambda: assemble_patches(grid_patches(STACK[0], 2), (5, 6, 3)), "takes 9 patches.*there are 6.*cover=True"),
        (lambda: assemble_patches(grid_patches(STACK[0], 2, 3), (5, 6, 3), 3), "leaves gaps"),
        (lambda: assemble_patches(grid_patches(STACK[0], 1), (5, 6, 1)), "3 channels"),
        (lambda: assemble_patches(np.ones((6, 4)), (4, 6)), r"\(patches, size, size, c\)"),
    ],
)
def test_impossible_requests(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_covering_grid_ends_at_the_edges():
    corners = grid_patches(STACK[0], 4, 3, cover=True)[:, 0, 0, 0]
    assert corners.tolist() == [0, 20, 100, 120]


def test_overlaps_are_averaged():
    patches = np.stack([np.full((2, 2), 1), np.full((2, 2), 4)])
    assert assemble_patches(patches, (2, 3), 1).tolist() == [[1, 2.5, 4]] * 2


@pytest.mark.parametrize("image", [STACK, STACK[0], STACK[0, ..., 0]], ids=["stack", "colour", "grey"])
@given(size=st.integers(1, 5), stride=st.integers(1, 5))
def test_assembling_undoes_cutting(image, size, stride):
    stride = min(stride, size)
    patches = grid_patches(image, size, stride, cover=True)
    np.testing.assert_array_equal(assemble_patches(patches, image.shape, stride), image)


def test_the_contrast_of_complex_patches_counts_both_parts():
    assert sample_patches(STACK[0] * 1j, 2, 3, min_std=1).shape == (3, 2, 2, 3)
