"""HDF5, MATLAB and sparse matrices."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from sennit.data import DataError, open_data, stored

X = np.arange(120.0).reshape(20, 6) * (np.arange(120).reshape(20, 6) % 13 > 6)
INDEX = np.array([19, 0, 7, 7, 8, 3])


@pytest.fixture(autouse=True)
def _in_small_blocks_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stored, "_VALUES_AT_ONCE", 20)


@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize("options", [{}, {"dtype": ">i2"}, {"dtype": "f2"}, {"chunks": (3, 2), "compression": "gzip"}])
def test_hdf5(userblock, options):
    with h5py.File("x.h5", "w", userblock_size=userblock) as file:
        file["labels"] = np.arange(20)
        file.create_dataset("run/x", data=X, **options)
    np.testing.assert_array_equal(open_data("x.h5")[INDEX], X[INDEX])


def test_one_of_several_hdf5_datasets_is_picked_by_its_path():
    with h5py.File("x.hdf5", "w", userblock_size=512) as file:
        file["a/x"], file["a/stack"], file["words"] = X, np.ones((2, 8, 8), "u1"), [["a"], ["b"]]
        file.create_dataset("unwritten", (2, 2), "f4", fillvalue=3)
    with pytest.raises(DataError, match=r"several arrays.*a/x \(20, 6\)"):
        open_data("x.hdf5")
    with pytest.raises(DataError, match="not real numbers"):
        open_data("x.hdf5:words")
    assert (open_data("x.hdf5:/a/x").shape, open_data("x.hdf5:a/stack").read(1).shape) == ((20, 6), (8, 8, 1))
    assert open_data("x.hdf5:unwritten")[:].tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_matrix])
def test_matlab(options, form):
    scipy.io.savemat("x.mat", {"X": form(X), "y": np.arange(20.0), "n": 3.0, "note": "text"}, **options)
    np.testing.assert_array_equal(open_data("x.mat")[INDEX], X[INDEX])
    assert open_data("x.mat:y").shape == (1, 20)


def test_a_matlab_array_of_version_7_3_has_its_axes_in_matlabs_order(tmp_path):
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=X.T, chunks=(2, 3)).attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("names", data=np.ones((4, 20), "u2")).attrs["MATLAB_class"] = np.bytes_("char")
    with (tmp_path / "x.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_array_equal(open_data("x.mat")[INDEX], X[INDEX])


@pytest.mark.parametrize(
    ("contents", "message"),
    [({"z": X * 1j}, "complex"), ({"s": {"x": X}}, "no plain array"), ({"a": X, "b": X}, "several arrays")],
)
def test_matlab_files_that_hold_no_one_real_matrix(contents, message):
    scipy.io.savemat("x.mat", contents)
    with pytest.raises(DataError, match=f"x.mat .*{message}"):
        open_data("x.mat")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_csr_matrix_is_read_as_dense_rows(compressed):
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(X), compressed)
    for index in (INDEX, [0], slice(None)):
        np.testing.assert_array_equal(open_data("x.npz")[index], X[index])
    scipy.sparse.save_npz("x.npz", scipy.sparse.csc_array(X), compressed)
    with pytest.raises(DataError, match="format csc.*tocsr"):
        open_data("x.npz")
