import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from sennit.data import DataError, Rows, open_data, stored

X = np.arange(120.0).reshape(20, 6)
WRITERS = {
    "x.npy": np.save,
    "stored.npz": lambda path, x: np.savez(path, labels=np.arange(20), x=x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, labels=np.arange(20), x=x),
    "x.safetensors": lambda path, x: save_file({"labels": np.arange(20), "x": x}, path, {"note": "a"}),
}


@pytest.fixture
def write(tmp_path):
    def write(x, name="x.npy"):
        WRITERS.get(name, np.save)(tmp_path / name, x)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [bool, "i1", "u1", "i2", "u4", "i8", "f2", "f4", "f8", jnp.bfloat16])
def test_each_dtype_in_each_format(write, name, dtype):
    rows = Rows([write(X.astype(dtype), name)])
    assert (rows.shape, len(rows)) == ((20, 6), 20)
    np.testing.assert_array_equal(rows[:], np.float32(X > 0 if dtype is bool else X), strict=True)


@pytest.mark.parametrize("name", list(WRITERS)[:3])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("window", [16, 200, 2**23])
def test_byte_order_and_memory_order_across_windows(write, monkeypatch, name, order, window):
    monkeypatch.setattr(stored, "WINDOW_BYTES", window)
    index = np.array([19, 0, 7, 7, 8, 3])
    np.testing.assert_array_equal(Rows([write(X.astype(">f4", order), name)])[index], X[index])


@pytest.mark.parametrize(
    "index",
    [slice(None), slice(5, 14), slice(15, 99), slice(None, None, -3), slice(4, 4), [], [19, 0, -1, 7, 6, 7, 12]],
)
def test_files_are_joined_in_order(write, index):
    paths = [write(part, name) for part, name in zip(np.split(X, [7, 8, 13]), WRITERS)]
    rows = Rows(paths)
    assert rows.names == tuple(map(str, paths))
    np.testing.assert_array_equal(rows[index], np.float32(X[index]), strict=True)


@pytest.mark.parametrize("name", WRITERS)
def test_scattered_rows_of_each_format_across_windows(write, monkeypatch, name):
    monkeypatch.setattr(stored, "WINDOW_BYTES", 2**12)
    many = np.arange(3000 * 6).reshape(-1, 6) % 251
    rows = Rows([write(many.astype(jnp.bfloat16), name)])
    for index in (np.arange(0, 3000, 301), np.arange(0, 3000, 2)):
        np.testing.assert_array_equal(rows[index], many[index])


@pytest.mark.parametrize("shape", [(4, 5, 6), (20, 1, 6), (2, 2, 5, 6)])
@pytest.mark.parametrize(("dtype", "order"), [("f2", "C"), ("f2", "F"), (jnp.bfloat16, "C")])
def test_sequences_are_read_as_rows(write, shape, dtype, order):
    paths = [write(X.reshape(shape).astype(dtype, order)), write(-X.reshape(shape), "compressed.npz")]
    rows, index = open_data(paths, rows=True), np.array([39, 0, 7, 7, 8, 3, 19, 20])
    assert (rows.shape, rows.sequence_length) == ((40, 6), 20 // shape[0])
    np.testing.assert_array_equal(rows[index], np.vstack([X, -X])[index])


@pytest.mark.parametrize(
    ("values", "is_warned"),
    [
        (np.zeros((5, 8, 12), "f2"), True),
        (np.full((5, 8, 8), -1, jnp.bfloat16), True),
        (np.full((5, 8, 8), 2.5), True),
        (np.full((5, 8, 8), 0.5), False),
        (np.full((5, 8, 8), 200.0), False),
        (np.zeros((5, 8, 12), "u1"), False),
        (np.zeros((8, 12, 3)), False),
    ],
)
def test_what_may_be_activations_is_read_as_pictures_only_with_a_warning(write, caplog, values, is_warned):
    open_data(write(values), rows=False)
    assert not caplog.text
    open_data(write(values))
    assert ("`rows=True`" in caplog.text) == is_warned


def test_several_compressed_files_do_not_mix(tmp_path):
    for i in range(3):
        np.savez_compressed(tmp_path / f"{i}.npz", X + i)
    np.testing.assert_array_equal(Rows(sorted(tmp_path.iterdir()))[:], np.vstack([X, X + 1, X + 2]))


def test_bad_indices(write):
    rows = Rows([write(X)])
    with pytest.raises(IndexError, match="no row 20"):
        rows[np.array([0, 20])]
    for index in (3, (0, 1), np.ones(20, bool), np.ones((2, 2), int), [0.5]):
        with pytest.raises(TypeError, match="slice or a 1-D array"):
            rows[index]


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e39, "too large for float32")])
def test_a_bad_value_is_reported_with_its_file_and_row(write, value, cause):
    bad = X.copy()
    bad[13, 2] = value
    rows = Rows([write(X), write(bad, "bad.npy")])
    assert rows[:33].shape == (33, 6)
    with pytest.raises(DataError, match=f"bad.npy holds .*{cause}.* row 13, column 2"):
        rows[np.array([39, 33, 0])]


@pytest.mark.parametrize("name", ["x.npy", "compressed.npz"])
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (X * 1j, "complex"),
        (X.astype(object), "Python objects"),
        (X.astype(str), "text"),
        (np.zeros((2, 2), [("a", "u1"), ("b", "u1")]), "structured"),
        (np.zeros((2, 2), "M8[s]"), "datetime"),
        (np.float32(1), r"\(\)"),
        (X[:0], "empty"),
        (X[:, :0], "empty"),
        (X[None], "two axes"),
    ],
)
def test_arrays_that_are_no_real_matrix(write, name, array, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        Rows([write(array, name)])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("end", [0, 20, -8])
def test_truncated_files(write, name, end):
    path = write(X, name)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(DataError, match=f"{name}.*truncated") as caught:
        Rows([path])
    assert "\n" not in str(caught.value)


def test_a_file_that_vanishes_after_opening(write):
    rows = Rows([path := write(X)])
    path.unlink()
    with pytest.raises(DataError, match="x.npy cannot be read: No such file"):
        rows[:2]


def test_widths_must_match(write):
    with pytest.raises(DataError, match="narrow.npy has 4 columns, but .*x.npy has 6"):
        Rows([write(X), write(X[:, :4], "narrow.npy")])


@pytest.mark.parametrize("name", ["two.npz", "two.safetensors"])
def test_one_of_several_matrices_is_picked_by_name(tmp_path, name):
    path, arrays = tmp_path / name, {"train": X, "test": -X[:5]}
    np.savez(path, **arrays) if name.endswith("npz") else save_file(arrays, path)
    with pytest.raises(DataError, match=rf"{name} has several arrays.*train \(20, 6\).*{name}:NAME"):
        Rows([path])
    with pytest.raises(DataError, match=r"no array named 'val'.*test \(5, 6\)"):
        Rows([f"{path}:val"])
    np.testing.assert_array_equal(Rows([f"{path}:test"])[:], -X[:5])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("fortran_order", [False, True])
def test_peak_memory_does_not_follow_the_file(tmp_path, fortran_order):
    def peak_megabytes():
        return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    shape = (2**20, 64)  # 256 MB, as a sparse file.
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, shape, fortran_order)
    rows = Rows([tmp_path / "big.npy"])
    try:
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = peak_megabytes()
    except (OSError, IndexError):
        pytest.skip("this kernel cannot reset the peak")
    assert not rows[np.arange(0, len(rows), 128)].any()
    assert not any(rows[start : start + 2**14].any() for start in range(0, len(rows), 2**14))
    assert peak_megabytes() - before < 80
