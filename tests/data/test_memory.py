"""Data in memory opens as its file does."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.io import wavfile
from sklearn.datasets import load_wine

from sennit.data import open_data

X = np.array([[1.0, 0.0, 2.5], [0.0, -3.0, 4.0]])


@pytest.mark.parametrize("make", [np.array, jnp.array, scipy.sparse.coo_matrix, np.ndarray.tolist, open_data])
def test_a_matrix_in_memory(make):
    rows = open_data(make(X))
    assert rows[[1, 0]].tolist() == X[::-1].tolist()
    assert (rows.is_table, rows.has_gaps, rows.file_lengths) == (False, False, (2,))


def test_pictures_in_memory_are_scaled_as_in_a_file():
    assert open_data(np.full((2, 8, 8, 3), 51, np.uint8), missing="keep").read(1) == pytest.approx(0.2)


def test_a_signal_has_a_column_for_each_channel(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    wavfile.write(tmp_path / "a.wav", 8000, np.array([[16384, 0], [-32768, 8192]], np.int16))
    wavfile.write(tmp_path / "b.wav", 8000, np.array([128, 0, 192], np.uint8))
    assert open_data(tmp_path / "a.npy")[:].tolist() == open_data(np.arange(3))[:].tolist() == [[0], [1], [2]]
    assert open_data(tmp_path / "a.wav")[:].tolist() == [[0.5, 0], [-1, 0.25]]
    assert open_data(tmp_path / "b.wav")[:].tolist() == [[0], [-1], [0.5]]


def test_a_data_frame_is_a_table_with_all_its_digits(tmp_path):
    frame = pd.DataFrame({"site": ["a", "b"], "t": [1700000000.25, 1700000001.5], "x": [1.5, None]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    for data in (frame, tmp_path / "a.csv"):
        rows = open_data(data, missing="keep")
        assert (rows.columns, rows.is_table, rows.has_gaps) == (("t", "x"), True, True)
        np.testing.assert_array_equal(rows.precise(slice(None)), [[1700000000.25, 1.5], [1700000001.5, np.nan]])


def test_a_frames_statistics_are_left_out_as_its_files_are(tmp_path):
    frame = load_wine(as_frame=True).data
    pd.concat([frame, frame.agg(["mean", "std"]).round(2)]).to_csv(tmp_path / "a.csv", index=False)
    for data in (pd.concat([frame, frame.describe()]), tmp_path / "a.csv"):
        np.testing.assert_array_equal(open_data(data).precise(slice(None)), frame)
