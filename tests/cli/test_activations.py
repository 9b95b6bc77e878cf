"""From a model's activations to sparse codes."""

import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from safetensors.numpy import save_file

import sennit as sn
from sennit.cli.main import run
from sennit.data.writers import growing_csr
from tests.unsup.fit.samples import planted_rows

ACTIVATIONS = (planted_rows(1920) + 3).reshape(120, 16, 16)
ACTIVATIONS[:, 0, 5] += 80  # First tokens.
HELD_OUT = ACTIVATIONS[100:].astype(np.float16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("activations")
    np.save(folder / "0.npy", ACTIVATIONS[:50].astype(np.float16))
    save_file({"resid": ACTIVATIONS[50:100].astype(jnp.bfloat16)}, folder / "1.safetensors")
    np.save(folder / "held-out.npy", HELD_OUT)
    Image.new("L", (20, 20)).save(folder / "norms.png")
    options = ["--rows", "--model", "topk", "--atoms", "32", "--k", "3", "--steps", "500", "--batch-size", "64"]
    validation = ["--validation", str(folder / "held-out.npy")]
    assert run(["train", str(folder), *options, *validation, "--out", str(folder / "run")]) == 0
    return folder


@pytest.mark.slow
def test_the_figure_is_that_of_the_ordinary_rows_of_the_validation_file(folder):
    metrics, model = json.loads((folder / "run/metrics.json").read_text()), sn.load(folder / "run/model.safetensors")
    assert [metrics[name] for name in ("training_samples", "held_out_samples", "outliers")] == [1600, 300, 120]
    ordinary = np.float32(HELD_OUT[:, 1:]).reshape(-1, 16)
    explained = 1 - np.square(model(ordinary) - ordinary).sum() / np.square(ordinary - ordinary.mean(0)).sum()
    assert explained > 0.7
    assert metrics["variance_explained"] == pytest.approx(float(explained), abs=1e-3)


@pytest.mark.slow
def test_the_sparse_codes_are_the_dense_ones(sennit, folder, tmp_path):
    for name in ("codes.npy", "codes.npz"):
        assert sennit("encode", folder / "run", folder / "held-out.npy", "--out", tmp_path / name)[0] == 0
    codes = scipy.sparse.load_npz(tmp_path / "codes.npz")
    assert (codes.format, codes.dtype, codes.shape, codes.getnnz(1).max()) == ("csr", np.float32, (320, 32), 3)
    np.testing.assert_array_equal(codes.toarray(), np.load(tmp_path / "codes.npy"))
    expected = sn.load(folder / "run/model.safetensors").encode(np.float32(HELD_OUT[7]))
    np.testing.assert_allclose(codes[7 * 16 : 8 * 16].toarray(), expected, atol=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["codes.npy", "codes.npz"]


@pytest.mark.slow
def test_a_resumed_run_remembers_its_rows_and_its_validation(sennit, folder, matrix_run):
    status, printed = sennit("train", "--out", folder / "run", "--resume")
    assert (status, "on 1,600 samples" in printed) == (0, True)
    printed = sennit("train", "--out", matrix_run, "--resume", "--validation", folder / "held-out.npy")[1]
    assert "it was run without --validation" in printed


@pytest.mark.slow
def test_pictures_can_be_judged_on_other_pictures(sennit, tmp_path):
    stripes = np.tile(np.float32([0, 1]), (2, 12, 6))
    np.save(tmp_path / "upright.npy", stripes[:, :, :, None] + np.float32([0, 1])[:, None, None, None])
    np.save(tmp_path / "level.npy", stripes.swapaxes(1, 2))
    options = ("--patch", 4, "--samples", 100, "--atoms", 1, "--steps", 1, "--model", "dictionary", "--no-whiten")
    out = ("--out", tmp_path / "run", "--validation", tmp_path / "level.npy")
    status, printed = sennit("train", tmp_path / "upright.npy", *options, *out)
    assert (status, "it explains 0.0% of the held-out variance" in printed.replace("-0.0", "0.0")) == (1, True)


def test_a_csr_file_grows_in_constant_memory_from_rows_of_any_shape(tmp_path):
    block = np.random.default_rng(0).normal(size=(100, 10, 50)).clip(0).astype(np.float32)
    block[[0, 50, 99]] = 0
    tracemalloc.start()
    try:
        with growing_csr(tmp_path / "x.npz", (10, 50)) as append:
            for _ in range(100):
                append(block)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "x.npz").stat().st_size / 10
    found = scipy.sparse.load_npz(tmp_path / "x.npz")
    assert found.shape == (10_000, 500)
    np.testing.assert_array_equal(found[-100:].toarray(), block.reshape(100, 500))
