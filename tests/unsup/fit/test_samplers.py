import itertools

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import sennit as sn
from sennit.data import DataError, open_data
from sennit.unsup.fit.patch_samples import grid_blocks
from sennit.unsup.fit.row_samples import Without
from tests.unsup.fit.samples import dataset_of, planted_rows


def saved(folder, values):
    np.save(folder / "x.npy", values)
    return folder / "x.npy"


@pytest.mark.parametrize(("count", "side"), [(1, 30), (3, 7), (25, 30)])
def test_no_held_out_pixel_is_trained_on(tmp_path, count, side):
    stack = np.arange(count * side * side, dtype=np.float32).reshape(count, side, side, 1)
    dataset = dataset_of(saved(tmp_path, stack), patch=5, samples=300)
    assert len(dataset.training) == 300
    assert np.ptp(dataset.training, axis=1).all()
    assert not np.intersect1d(dataset.training, dataset.held_out).size


@pytest.mark.parametrize("count", [3, 10, 19, 1009])
def test_every_row_is_trained_on_or_held_out_and_no_class_is_lost(tmp_path, count):
    dataset = dataset_of(saved(tmp_path, np.arange(count)[:, None] * [1, 1]))
    trained = dataset.training[:][:, 0]
    assert sorted([*trained, *dataset.held_out[:, 0]]) == list(range(count))
    assert count < 100 or len(set(trained % 10)) == 10


@pytest.mark.parametrize("shape", [(10, 7), (95, 16), (300, 400)])
def test_whole_sequences_are_held_out(tmp_path, shape):
    sequences, positions = np.indices(shape)
    dataset = dataset_of(saved(tmp_path, np.dstack([sequences, positions])), rows=True)
    held = np.unique(dataset.held_out[:, 0])
    assert len(held) == min(shape[0] // 10, 20)
    assert not np.isin(dataset.training[:][:, 0], held).any()
    assert len(dataset.training) + len(dataset.held_out) == sequences.size


def test_whole_sequences_are_held_out_of_files_of_several_lengths(tmp_path):
    for length in range(3, 9):
        sequences, positions = np.indices((10, length))
        np.save(tmp_path / f"{length}.npy", np.dstack([10 * length + sequences, positions]))
    dataset = dataset_of(tmp_path, rows=True)
    held, counts = np.unique(dataset.held_out[:, 0], return_counts=True)
    assert (held // 10).tolist() == counts.tolist() == [3, 4, 5, 6, 7, 8]
    assert not np.isin(dataset.training[:][:, 0], held).any()


@pytest.mark.parametrize("length", [2, 4])
def test_first_tokens_are_outliers_however_short_the_sequences(tmp_path, length):
    sequences = np.random.default_rng(0).normal(size=(100, length, 8))
    sequences[:, 0] *= 1000
    assert dataset_of(saved(tmp_path, sequences), rows=True).outliers == 100


@pytest.mark.parametrize("shape", [(20_000, 1), (2, 10_000, 1)])
def test_other_rows_are_held_out_in_blocks_from_all_over_the_data(tmp_path, shape):
    held = dataset_of(saved(tmp_path, np.arange(20_000).reshape(shape).repeat(2, -1)), rows=True).held_out[:, 0]
    assert np.bincount(held.astype(int) // 1000).tolist() == [100] * 20
    assert (np.diff(held) > 1).sum() < 20


@pytest.mark.slow
def test_the_first_batches_of_activations_come_from_all_over_the_file(tmp_path):
    activations = np.zeros((400, 64, 1024), np.float16)
    activations[..., 0] = np.arange(400)[:, None]
    dataset = dataset_of(saved(tmp_path, activations), rows=True)
    batches = itertools.islice(sn.DataLoader(dataset.training, batch_size=32, shuffle=True, window=dataset.window), 50)
    counts = np.bincount(np.concatenate([batch[:, 0] for batch in batches]).astype(int))
    # Drawn freely, 1,600 rows reach 356 of the 360 sequences on average.
    assert (counts > 0).sum() > 345


@given(st.sets(st.integers(0, 29), max_size=29))
def test_a_matrix_less_some_rows_is_what_numpy_deletes(skipped):
    rows, skipped = np.arange(60).reshape(30, 2), np.array(sorted(skipped), int)
    np.testing.assert_array_equal(Without(rows, skipped)[::-1], np.delete(rows, skipped, axis=0)[::-1])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e20, 0), (1, 1e4)])
@pytest.mark.parametrize(("every", "norms"), [(100, 100), (8, 15), (1999, 1e12)])
def test_outliers_are_counted_and_left_out_in_any_units(tmp_path, scale, offset, every, norms):
    rows = planted_rows()
    rows[::every, 0] += norms * np.median(np.linalg.norm(rows, axis=1))
    dataset = dataset_of(saved(tmp_path, rows * scale + offset))
    assert dataset.outliers == len(rows[::every])
    assert len(dataset.training) + len(dataset.held_out) + dataset.outliers == len(rows)
    for part in (dataset.training[:], dataset.held_out, dataset.fitting):
        assert np.abs((part - offset) / scale).max() < 6


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=(3000, 1)) * [1, 0],
        lambda rng: rng.laplace(size=(3000, 20)),
        lambda rng: np.eye(50)[rng.integers(50, size=3000)],
        lambda rng: rng.normal(size=(3000, 4)) * (rng.random((3000, 1)) < 0.05),
        lambda rng: rng.normal(size=(3000, 4)) + 1000 * (rng.random((3000, 1)) < 0.3),
    ],
    ids=["gaussian", "heavy tails", "one-hot", "mostly zero", "two clusters"],
)
def test_ordinary_data_has_no_outliers(tmp_path, draw):
    assert dataset_of(saved(tmp_path, draw(np.random.default_rng(0)))).outliers == 0


def terrain(folder, holes, name="x.tif"):
    heights = np.arange(1, 60 * 80 + 1, dtype=np.float32).reshape(60, 80)
    heights[holes] = -9999
    tifffile.imwrite(folder / name, heights, extratags=[(42113, "s", 0, "-9999")])
    return folder / name


@pytest.mark.parametrize("holes", [np.s_[20:30, 30:50], np.s_[:, 50:], np.s_[:, :50], np.s_[::9, ::9]])
def test_no_patch_touches_a_hole(tmp_path, holes):
    dataset = dataset_of(terrain(tmp_path, holes), patch=5, samples=300)
    assert (len(dataset.training), len(dataset.held_out)) == (300, 60)
    assert min(dataset.training.min(), dataset.held_out.min()) >= 1
    assert not np.intersect1d(dataset.training, dataset.held_out).size


def test_an_image_that_is_all_hole_gives_no_patches(tmp_path):
    with pytest.raises(DataError, match="x.tif has too few patches of 5×5 between holes"):
        dataset_of(terrain(tmp_path, np.s_[:]), patch=5)
    terrain(tmp_path, np.s_[:0], "y.tif")
    assert len(dataset_of(tmp_path, patch=5, samples=300).training) == 150


def test_the_grid_of_patches_leaves_out_those_at_a_hole(tmp_path, caplog):
    images = open_data(terrain(tmp_path, np.s_[0, 19:21]))
    patches = np.concatenate(list(grid_blocks(images, (20, 20, 1), None)))
    assert patches[:3, 0].tolist() == [41, 61, 1601]
    assert (len(patches), "2 patches of" in caplog.text) == (10, True)
