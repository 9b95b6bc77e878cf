"""A new format needs one function and one call, with only public names."""

import json
import runpy
import sys
import warnings

import numpy as np
import pytest

import sennit as sn
from sennit.data import DataError, ImageSource, Rows, RowSource, open_data, register_reader

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


class Triples:
    """Rows of three floats with no header, read on demand."""

    dtype = np.dtype(np.float32)

    def __init__(self, path):
        self.path, self.shape = path, (path.stat().st_size // 12, 3)

    def __getitem__(self, index):
        assert (np.diff(index) > 0).all()
        return np.stack([np.fromfile(self.path, self.dtype, 3, offset=12 * row) for row in index])


class Drawings:
    """Pictures in ASCII, with an empty line between two."""

    def __init__(self, path):
        self.path, self.drawings = path, path.read_text().split("\n\n")

    def __len__(self):
        return len(self.drawings)

    def name(self, index):
        return f"{self.path}#{index}"

    def read(self, index):
        return np.array([[[float(mark == "#")] for mark in line] for line in self.drawings[index].split()])


register_reader(".xyz", Triples)
register_reader(".Art", Drawings, family="images")
register_reader(".numbers", np.loadtxt)
register_reader(".masked", lambda path: np.ma.masked_less(np.loadtxt(path), 0))
register_reader(".wrong", lambda path: [[1.0]])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_new_matrices_join_the_built_in_ones_in_a_folder(tmp_path):
    X[:10].tofile("a.xyz")
    np.save("b.npy", X[10:30])
    np.savetxt("c.NUMBERS", X[30:])
    rows, index = open_data("."), np.array([39, 3, 3, 12, 0])
    assert (type(rows), isinstance(rows, RowSource)) == (Rows, True)
    np.testing.assert_array_equal(rows[index], X[index], strict=True)


def test_new_images_get_the_channels_that_are_asked_for(tmp_path):
    (tmp_path / "a.art").write_text("#.\n.#\n\n###")
    images = open_data(tmp_path)
    assert (isinstance(images, ImageSource), len(images), images.name(1)) == (True, 2, f"{tmp_path}/a.art#1")
    np.testing.assert_array_equal(images.read(0), np.eye(2, dtype=np.float32)[..., None], strict=True)
    assert images.read(1, color=True).shape == (1, 3, 3)


@pytest.mark.slow
def test_the_command_line_trains_on_a_new_format(tmp_path, monkeypatch):
    X.tofile("a.xyz")
    monkeypatch.setattr(sys, "argv", ["sennit", "train", "a.xyz", "--out", "run", "--atoms", "2", "--steps", "2"])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_module("sennit", run_name="__main__")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["training_samples"] == 36
    assert sn.load("run/model.safetensors").encode(X).shape == (40, 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.numbers", "1 two", "a.numbers cannot be read.*two"),
        ("a.numbers", "1 2\n3 nan", "a.numbers holds NaN in row 1, column 1"),
        ("a.masked", "1 2\n-3 4", "a.masked holds NaN in row 1, column 0"),
        ("a.wrong", "", "reader of a.wrong gave a list"),
    ],
)
def test_a_new_reader_gets_the_checks_and_messages_of_the_others(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=message):
        open_data(name)[:]


def test_no_reader_silently_replaces_another():
    register_reader(".xyz", Triples)
    with pytest.raises(ValueError, match="already have a reader"):
        register_reader(".NPY", np.load)
    with pytest.raises(ValueError, match="a dot and one word"):
        register_reader("xyz", Triples)
