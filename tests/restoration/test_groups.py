"""The kernels against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import idctn
from scipy.linalg import block_diag

from sennit.restoration.kernels import find_groups
from sennit.restoration.patch_groups import Grouping, PatchNoise, like_patches, reference_corners, shrink_groups

NOISY, PILOT = np.random.default_rng(0).normal(size=(2, 3, 5, 23, 30)).astype(np.float32)


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(4, 8), st.integers(2, 40), st.tuples(*(st.integers(0, n) for n in (2, 15, 22))))
def test_a_group_holds_the_nearest_patches_in_its_window(depth, size, count, reference):
    patches = sliding_window_view(np.float64(NOISY[0]), (depth, size, size))
    distances = ((patches - patches[reference]) ** 2).sum(axis=(3, 4, 5))
    first = np.clip(np.subtract(reference, (1, 3, 3)), 0, np.subtract(distances.shape, (3, 7, 7)))
    window = distances[first[0] :, first[1] :, first[2] :][:3, :7, :7]
    expected = np.argwhere(window <= np.sort(window, axis=None)[count - 1]) + first

    [group] = find_groups(NOISY[0], np.array([reference]), depth, size, 1, 3, count)
    assert tuple(group[0]) == reference
    assert sorted(group.tolist()) == expected.tolist()


@pytest.mark.parametrize(("shape", "count"), [((1, 20, 20), 30), ((1, 8, 10), 3), ((1, 8, 8), 1)])
def test_equal_patches_fill_a_group_once_each(shape, count):
    [group] = find_groups(np.zeros(shape, np.float32), np.array([[0, 0, 0]]), 1, 8, 0, 5, 30)
    assert len(np.unique(group, axis=0)) == len(group) == count
    assert (group + np.array([1, 8, 8]) <= np.array([shape])).all()


@pytest.mark.parametrize(
    ("jointly", "sharpenings", "depth", "is_white"),
    [(False, 0, 1, True), (True, 0, 1, True), (False, 3, 2, True), (True, 0, 2, False), (False, 3, 1, False)],
)
def test_a_pass_is_a_wiener_filter_in_the_basis_of_each_group(jointly, sharpenings, depth, is_white):
    noisy, pilot = NOISY[:, :depth, :14, :16].copy(), PILOT[:, :depth, :14, :16].copy()
    rng = np.random.default_rng(1)
    spectra = np.ones((3, 8, 8)) if is_white else rng.uniform(0.2, 3, (3, 8, 8))
    variances = np.float32(np.ones(noisy.shape) if is_white else rng.uniform(0.5, 2, noisy.shape))
    size = 8 if is_white and not jointly else 5
    cosines = idctn(np.eye(64).reshape(64, 8, 8), axes=(1, 2), norm="ortho")
    cosines = (cosines if size == 8 else cosines[:, 1:6, 1:6]).reshape(64, -1)
    grouping = Grouping(size=size, members=12, stride=3, radius=4, depth=depth, jointly=jointly)
    bands = like_patches(pilot[0], reference_corners(noisy.shape[1:], grouping, 1), grouping)
    taper = np.outer(np.kaiser(size, 1.5), np.kaiser(size, 1.5))

    sums, weights = np.zeros((2, *noisy.shape))
    for corners in np.concatenate(bands):
        for channels in [slice(3)] if jointly else [slice(c, c + 1) for c in range(3)]:
            places = [np.s_[channels, :, y : y + size, x : x + size] for _, y, x in corners]
            z, p, v = (np.float64([volume[at].ravel() for at in places]) for volume in (noisy, pilot, variances))
            blocks = [cosines.T @ np.diag(s.ravel()) @ cosines for s in spectra[channels] for _ in range(depth)]
            root = np.sqrt(v[::4].mean(0))[:, None] * np.linalg.cholesky(block_diag(*blocks))
            z_white, p_white = (np.linalg.solve(root, (x - x.mean(0)).T).T for x in (z, p))
            energies, basis = np.linalg.eigh(np.cov(p_white.T, bias=True))
            kept = energies / (energies + 2)
            for _ in range(sharpenings):
                kept = 3 * kept**2 - 2 * kept**3
            for at, patch in zip(places, z.mean(0) + z_white @ basis * kept @ basis.T @ root.T):
                sums[at] += taper * patch.reshape(-1, depth, size, size) / np.sqrt(1 + kept.sum())
                weights[at] += taper / np.sqrt(1 + kept.sum())

    noise = PatchNoise() if is_white else PatchNoise(variances, spectra)
    found = shrink_groups(noisy, pilot, bands, grouping, 2.0, noise, sharpenings=sharpenings)
    np.testing.assert_allclose(found, sums / weights, atol=1e-4)
