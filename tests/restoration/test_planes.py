"""Stacks: their axes, what neighbouring planes add, and how few are held at once."""

import numpy as np
import pytest

from benchmarks.instruments import microscope, specimen
from sennit.restoration.denoising import denoise_planes
from sennit.unsup import denoise, estimate_noise, inpaint


def decibels_ahead(result, other, clean):
    return 10 * np.log10(np.mean((other - clean) ** 2) / np.mean((result - clean) ** 2))


def one_by_one(stack):
    return np.stack([denoise(plane) for plane in stack])


@pytest.mark.parametrize(("planes", "lead"), [(2, 0.5), (3, 1), pytest.param(8, 1.5, marks=pytest.mark.slow)])
def test_neighbouring_planes_help(planes, lead):
    noisy, clean = microscope(specimen((8, 64, 64))[:planes], 20)
    assert decibels_ahead(denoise(noisy, axes="ZYX"), one_by_one(noisy), clean) > lead
    assert estimate_noise(noisy, axes="ZYX") == pytest.approx(np.std(noisy - clean), rel=0.15)


@pytest.mark.parametrize("kind", ["unrelated", "repeated", "unequal noise"])
def test_planes_that_cannot_help_do_no_harm(grey, kind):
    noise = np.random.default_rng(0).normal(0, 15, (3, 48, 48))
    stack = {
        "unrelated": noise + np.stack([grey[:48, :48], grey[48:, 48:], grey[:48, 48:]]),
        "repeated": noise[[0, 0, 0]] + grey[:48, :48],
        "unequal noise": noise * np.reshape([0.3, 1, 3], (3, 1, 1)) + grey[:48, :48],
    }[kind]
    np.testing.assert_array_equal(denoise(stack), one_by_one(stack))


def test_axes_may_come_in_any_order():
    stack = np.stack([microscope(specimen((3, 24, 32), seed), 20 + 80 * seed)[0] for seed in range(2)], axis=1)
    expected = np.stack([denoise(stack[:, channel], axes="ZYX") for channel in range(2)], axis=1)
    assert expected.dtype == stack.dtype
    assert np.abs(np.diff(np.int32(expected))).mean() < 0.7 * np.abs(np.diff(np.int32(stack))).mean()
    np.testing.assert_array_equal(denoise(stack, axes="ZCYX"), expected)
    np.testing.assert_array_equal(denoise(stack.T, axes="XYCZ"), expected.T)
    np.testing.assert_array_equal(denoise(np.stack([stack] * 2), axes="TZCYX"), [expected] * 2)


def test_a_long_stack_is_read_as_its_results_are_taken():
    class Lazy:
        reads = 0

        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            self.reads += 1
            return np.random.default_rng(index).normal(50, 5, (16, 16))

    planes, shares = Lazy(), []
    denoised = denoise_planes(planes, advance=shares.append)
    assert denoised.deviation == pytest.approx(5, rel=0.2)
    assert next(denoised.planes).std() < 2.5
    assert planes.reads < 20
    assert sum(shares) == pytest.approx(12 / 10_000)


def test_each_plane_of_a_stack_is_filled(grey):
    stack = grey[:48, :24].reshape(2, 24, 24)
    known = np.random.default_rng(0).random((24, 24)) < 0.7
    expected = [inpaint(plane, known) for plane in stack]
    np.testing.assert_array_equal(inpaint(stack, known), expected)
    np.testing.assert_array_equal(inpaint(np.where(known, stack, np.nan), axes="TYX"), expected)


@pytest.mark.parametrize("axes", ["YX", "ZZX", "ZCX", "TZYX"])
def test_wrong_axes_are_named(axes):
    with pytest.raises(ValueError, match=r"`axes=`.*\(2, 9, 9\)"):
        denoise(np.ones((2, 9, 9)), axes=axes)
