"""The kernels against plain NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from sennit.restoration.groups import Grouping, reference_corners, shrink_groups
from sennit.restoration.kernels import find_groups

NOISY, PILOT = np.random.default_rng(0).normal(size=(2, 3, 23, 30)).astype(np.float32)


@pytest.mark.parametrize("size", [4, 6, 8])
@pytest.mark.parametrize("reference", [(0, 0), (8, 11), (15, 22)])
def test_a_group_holds_the_nearest_patches_in_its_window(size, reference):
    patches = sliding_window_view(NOISY[0], (size, size))
    distances = ((patches - patches[reference][None, None]) ** 2).sum(axis=(2, 3))
    top, left = np.clip(np.subtract(reference, 3), 0, np.subtract(distances.shape, 7))
    window = distances[top : top + 7, left : left + 7]
    expected = np.argwhere(window <= np.sort(window, axis=None)[9]) + np.array([top, left])

    [group] = find_groups(NOISY[0], np.array([reference]), size, 3, 10)
    assert tuple(group[0]) == reference
    assert sorted(group.tolist()) == expected.tolist()


@pytest.mark.parametrize(("shape", "count"), [((20, 20), 30), ((8, 10), 3), ((8, 8), 1)])
def test_equal_patches_fill_a_group_once_each(shape, count):
    [group] = find_groups(np.zeros(shape, np.float32), np.array([[0, 0]]), 8, 5, 30)
    assert len(np.unique(group, axis=0)) == len(group) == count
    assert (group + 8 <= np.array([[*shape]])).all()


@pytest.mark.parametrize(("jointly", "sharpenings"), [(False, 0), (True, 0), (False, 3)])
def test_a_pass_is_a_wiener_filter_in_the_basis_of_each_group(jointly, sharpenings):
    grouping = Grouping(size=5, members=12, stride=2, radius=4)
    references = reference_corners((23, 30), grouping, 1)
    taper = np.outer(np.kaiser(5, 1.5), np.kaiser(5, 1.5))
    sums, weights = np.zeros((2, *NOISY.shape))
    for corners in find_groups(PILOT[0], references, 5, 4, 12):
        for channels in [slice(3)] if jointly else [slice(c, c + 1) for c in range(3)]:
            places = [np.s_[channels, y : y + 5, x : x + 5] for y, x in corners]
            noisy, pilot = (np.float64([planes[at].ravel() for at in places]) for planes in (NOISY, PILOT))
            variances, basis = np.linalg.eigh(np.cov(pilot.T, bias=True))
            kept = variances / (variances + 2)
            for _ in range(sharpenings):
                kept = 3 * kept**2 - 2 * kept**3
            shrunk = noisy.mean(0) + (noisy - noisy.mean(0)) @ basis * kept @ basis.T
            for at, patch in zip(places, shrunk):
                sums[at] += taper * patch.reshape(-1, 5, 5) / np.sqrt(1 + kept.sum())
                weights[at] += taper / np.sqrt(1 + kept.sum())

    found = shrink_groups(NOISY, PILOT, PILOT[0], references, grouping, 2.0, sharpenings=sharpenings, jointly=jointly)
    np.testing.assert_allclose(found, sums / weights, atol=1e-4)
