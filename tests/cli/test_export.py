"""`sennit export`, and other libraries' folders as MODEL."""

import json

import numpy as np
import pytest
import scipy.sparse
from safetensors.numpy import load_file

import sennit as sn
from sennit import unsup
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import MODELS, N_CODE, N_IN, X, assert_gives

RAW = np.float32(20 + X * [1, 2, 3, 4])


def preprocessor(width, seed):
    """Every step, with arbitrary numbers. The inverse is a little off, so that its refinement matters."""
    rng = np.random.default_rng(seed)
    matrix = np.eye(width) + rng.normal(size=(width, width)) / 5
    mean, matrix, inverse, offset, scale, columns = (
        sn.State(np.float32(a))
        for a in (
            np.full(width, 10),
            matrix,
            np.linalg.inv(matrix) * 1.1,
            rng.normal(size=width),
            3,
            rng.uniform(1, 3, width),
        )
    )
    whiten = unsup.Whitening(mean, matrix, inverse, refinements=1)
    return unsup.Preprocessor((width,), None, whiten, unsup.Standardize(offset, scale), column_scale=columns)


@pytest.mark.parametrize(
    ("name", "format", "n_out"),
    [("tied", "sparsify", None), ("gated", "saelens", None), ("topk-skip", "sparsify", 4), ("relu-skip", "saelens", 5)],
)
def test_exported_weights_take_raw_rows(sennit, name, format, n_out, tmp_path):
    parts = preprocessor(N_IN, 0), MODELS[name][0]()
    pipeline = unsup.TranscoderPipeline(*parts, preprocessor(n_out, 1)) if n_out else unsup.Pipeline(*parts)
    sn.save(tmp_path / "model.safetensors", pipeline)
    command = ("export", tmp_path, "--format", format, "--out", tmp_path / "sae")
    assert sennit(*command)[0] == 0
    assert_gives(pipeline, *forward(tmp_path / "sae", RAW), RAW)
    assert (', "transcode": true' in " ".join((tmp_path / "sae/cfg.json").read_text().split())) == (name == "topk-skip")
    assert sennit(*command) == (
        1,
        f"sennit: error: {command[-1]} already exists, and is never overwritten. Name a new folder.\n",
    )


@pytest.mark.parametrize(("name", "n_out"), [("topk", None), ("relu-skip", 5)])
def test_a_pipeline_keeps_the_leading_axes_of_sequences(name, n_out):
    parts = preprocessor(N_IN, 0), MODELS[name][0]()
    pipeline = unsup.TranscoderPipeline(*parts, preprocessor(n_out, 1)) if n_out else unsup.Pipeline(*parts)
    rows = RAW[:6]
    for method, x in [(pipeline, rows), (pipeline.encode, rows), (pipeline.decode, pipeline.encode(rows))]:
        expected = method(x).reshape(2, 3, -1)
        np.testing.assert_allclose(method(x.reshape(2, 3, -1)), expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.slow
def test_sequences_with_gaps_are_solved_as_their_rows_are():
    unchanged = unsup.Preprocessor((N_IN,), None, None, unsup.Standardize(None, sn.State(1.0)))
    pipeline = unsup.Pipeline(unchanged, unsup.SparseAutoEncoder(sn.Dense(N_IN, N_CODE)))
    rows, known = X[:6], X[1:] > -1
    codes = pipeline.infer(rows.reshape(2, 3, -1), known=known.reshape(2, 3, -1))
    np.testing.assert_array_equal(codes, pipeline.infer(rows, known=known).reshape(2, 3, N_CODE), strict=True)


@pytest.mark.parametrize("format", ["sparsify", "saelens"])
def test_a_peers_folder_is_inspected(sennit, format, tmp_path):
    unsup.save_sae(tmp_path / "sae", MODELS["topk"][0](), format)
    status, text = sennit("inspect", tmp_path / "sae")
    assert status == 0
    assert "TopK" in text


def test_a_model_of_images_is_refused(sennit, tmp_path):
    preprocess = unsup.Preprocessor((2, 2, 1), unsup.PatchNorm(0.1), None, unsup.Standardize(None, sn.State(1.0)))
    sn.save(tmp_path / "model.safetensors", unsup.Pipeline(preprocess, MODELS["topk"][0]()))
    assert "each patch's contrast" in sennit("export", tmp_path, "--out", tmp_path / "sae")[1]
    assert "features is for rows" in sennit("features", tmp_path, tmp_path, "--out", tmp_path / "x.html")[1]
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(("name", "format"), [("topk", "sparsify"), ("relu-skip", "saelens")])
def test_a_peers_folder_among_the_data_encodes_and_decodes(sennit, name, format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, model = tmp_path / "data/sae", MODELS[name][0]()
    unsup.save_sae(folder, model, format)
    rows = np.random.default_rng(0).normal(size=(1100, N_IN))  # More than two blocks.
    np.save("data/rows.npy", rows)
    assert sennit("encode", folder, "data", "--out", "codes.npz")[0] == 0
    codes, expected = scipy.sparse.load_npz("codes.npz"), forward(folder, rows)[0]
    assert (codes.shape, codes.nnz, codes.has_canonical_format) == ((1100, N_CODE), np.count_nonzero(expected), True)
    np.testing.assert_allclose(codes.toarray(), expected, atol=1e-5)

    status, printed = sennit("decode", folder / "cfg.json", "codes.npz", "--out", "rows.npy")
    assert (status, "skip connection" in printed) == (0, name == "relu-skip")
    by_hand = expected @ np.asarray(model.atoms) + np.asarray(model.decoder.bias)
    np.testing.assert_allclose(np.load("rows.npy"), by_hand, atol=1e-4)
    assert "such as data/sae" in sennit("encode", "data", "data", "--out", "codes.npz")[1]


def metadata_in(folder):
    return json.loads((folder / "cfg.json").read_text())["metadata"]


def test_flags_say_where_an_export_hooks_and_a_peers_folder_keeps_it(sennit, tmp_path):
    sn.save(tmp_path / "model.safetensors", MODELS["relu"][0]())
    assert "pass --host and --layer" in sennit("export", tmp_path, "--out", tmp_path / "bare")[1]
    assert sennit("export", tmp_path / "bare", "--host", "org/host", "--layer", "2", "--out", tmp_path / "a")[0] == 0
    first = metadata_in(tmp_path / "a")
    assert (first["model_name"], first["hook_name"]) == ("org/host", "blocks.2.hook_resid_post")
    assert sennit("export", tmp_path / "a", "--out", tmp_path / "b")[0] == 0
    for name in ("cfg.json", "sae_weights.safetensors"):
        same = load_file if name.endswith("tensors") else lambda path: json.loads(path.read_text())
        np.testing.assert_equal(same(tmp_path / "b" / name), same(tmp_path / "a" / name))
    assert sennit("export", tmp_path / "b", "--layer", "4.mlp", "--out", tmp_path / "c")[0] == 0
    assert metadata_in(tmp_path / "c") == first | {"hook_name": "blocks.4.hook_mlp_out"}


@pytest.mark.parametrize("layer", ["3,6", "-1", "../up", ""])
def test_what_is_not_one_layer_is_refused(sennit, layer, tmp_path):
    sn.save(tmp_path / "model.safetensors", MODELS["topk"][0]())
    status, text = sennit("export", tmp_path, f"--layer={layer}", "--format", "sparsify", "--out", tmp_path / "sae")
    assert (status, "--layer must be a block's number" in text, (tmp_path / "sae").exists()) == (1, True, False)
