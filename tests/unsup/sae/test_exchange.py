"""`load_sae` and `save_sae`, against folders and forward passes that are written by hand."""

import errno
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import sennit as sn
from sennit import unsup
from sennit.unsup.sae.exchange import folders
from tests.models import assert_same
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import CASES, MODELS, N_CODE, N_IN, K, X, assert_gives, usual


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(np.float32)


def write(folder, file, settings, tensors):
    """A value of `...` leaves an entry out."""
    (folder / "cfg.json").write_text(json.dumps({name: value for name, value in settings.items() if value is not ...}))
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not ...}, folder / file)
    return folder


def saelens(folder, tensors=None, dtype=np.float32, **settings):
    usual = {"architecture": "standard", "d_in": N_IN, "d_sae": N_CODE, "apply_b_dec_to_input": True}
    shapes = {"W_enc": (N_IN, N_CODE), "b_enc": (N_CODE,), "W_dec": (N_CODE, N_IN), "b_dec": (N_IN,)}
    arrays = {name: normal(*shape).astype(dtype) for name, shape in shapes.items()}
    return write(folder, "sae_weights.safetensors", usual | settings, arrays | (tensors or {}))


def sparsify(folder, tensors=None, **settings):
    usual = {"d_in": N_IN, "num_latents": 0, "expansion_factor": 3, "k": K, "transcode": False}
    arrays = {"encoder.weight": normal(12, N_IN), "encoder.bias": normal(12), "W_dec": normal(12, N_IN) ** 3}
    return write(folder, "sae.safetensors", usual | settings, arrays | {"b_dec": normal(N_IN)} | (tensors or {}))


GATES = {"b_enc": ..., "b_gate": normal(N_CODE), "b_mag": normal(N_CODE) ** 2, "r_mag": normal(N_CODE)[::-1].copy()}
RESCALED = {"k": K, "rescale_acts_by_decoder_norm": True}
FOLDERS = {
    "standard": lambda f: saelens(f, apply_b_dec_to_input=False, l1_coefficient=5),
    "rescaled": lambda f: saelens(f, architecture="topk", **RESCALED),
    "abstopk": lambda f: saelens(f, architecture="abstopk", **RESCALED),
    "batchtopk": lambda f: saelens(f, {"topk_threshold": np.array(0.7)}, architecture="batchtopk", **RESCALED),
    "jumprelu": lambda f: saelens(f, {"threshold": 2 * normal(N_CODE)}, architecture="jumprelu"),
    "gated": lambda f: saelens(f, GATES, architecture="gated"),
    "float16": lambda f: saelens(f, dtype=np.float16),
    "bfloat16": lambda f: saelens(f, dtype=jnp.bfloat16),
    "sparsify": sparsify,
    "skip": lambda f: sparsify(f, {"W_skip": normal(N_IN, N_IN)}, transcode=True, skip_connection=True),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_loaded_model_computes_what_its_folder_says(name, tmp_path):
    assert_gives(unsup.load_sae(FOLDERS[name](tmp_path)), *forward(tmp_path, X))


@pytest.mark.parametrize("name", ["sparsify", "jumprelu", "abstopk"])
def test_a_step_at_rate_0_changes_nothing(name, tmp_path):
    model = unsup.load_sae(FOLDERS[name](tmp_path))
    assert_same(sn.testmode(sn.train(lambda m, x: m.loss(x), model, [X], optax.adam(0.0)).model), model)


def test_a_folder_from_before_saelens_6(tmp_path):
    expected = forward(saelens(tmp_path, architecture="topk", k=K), X)
    old = {"hook_point": "resid", "lr": 1e-4, "activation_fn_str": "topk", "activation_fn_kwargs": {"k": K}}
    saelens(tmp_path, {"scaling_factor": np.ones(N_CODE)}, normalize_activations=False, **old)
    assert_gives(unsup.load_sae(tmp_path), *expected)


@pytest.mark.parametrize(("name", "format"), CASES)
def test_a_saved_model_computes_the_same_and_comes_back(name, format, tmp_path):
    model = MODELS[name][0]()
    unsup.save_sae(tmp_path, model, format)
    expected, loaded = forward(tmp_path, X), unsup.load_sae(tmp_path)
    assert_gives(model, *expected)
    assert_gives(loaded, *expected)
    assert (sn.ties(loaded), loaded.transcoder) == (sn.ties(model), model.transcoder)


@pytest.mark.parametrize(
    ("name", "format", "setting", "value"),
    [
        ("relu-square", "saelens", "architecture", "transcoder"),
        ("topk-transcoder", "saelens", "architecture", "topk_transcoder"),
        ("topk-skip", "saelens", "architecture", "topk_skip_transcoder"),
        ("topk-transcoder", "sparsify", "transcode", True),
        ("not-centred", "sparsify", "transcode", False),
    ],
)
def test_a_peer_is_told_the_kind_of_a_model_as_wide_as_its_input(name, format, setting, value, tmp_path):
    unsup.save_sae(tmp_path, MODELS[name][0](), format)
    assert json.loads((tmp_path / "cfg.json").read_text())[setting] == value


def test_matrices_that_merely_start_equal_are_not_tied_and_half_precision_is_widened(tmp_path):
    model = sn.fmap(lambda a: a.astype(jnp.bfloat16), unsup.sparse_autoencoder(N_IN, N_CODE, unsup.TopK(K)))
    unsup.save_sae(tmp_path, model)
    loaded = unsup.load_sae(tmp_path)
    assert (sn.ties(loaded), loaded.atoms.dtype) == ([], np.float32)
    np.testing.assert_array_equal(loaded.atoms, model.atoms.astype(np.float32))


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


BAD_FOLDERS = [
    ('architecture to "temporal"', lambda f: saelens(f, architecture="temporal")),
    ("architecture to []", lambda f: saelens(f, architecture=[])),
    ('normalize_activations to "layer_norm"', lambda f: saelens(f, normalize_activations="layer_norm")),
    ('reshape_activations to "hook_z"', lambda f: saelens(f, reshape_activations="hook_z")),
    ("does not know, and that may change the output: 'a\\nb'", lambda f: saelens(f, **{"a\nb": 1})),
    ("does not know, and that may change the output: 'gain'", lambda f: sparsify(f, gain=2)),
    ('apply_b_dec_to_input to "false"', lambda f: saelens(f, apply_b_dec_to_input="false")),
    ("apply_b_dec_to_input to true", lambda f: saelens(f, architecture="transcoder", d_out=N_IN)),
    ("k to 2.5", lambda f: saelens(f, architecture="batchtopk", k=2.5)),
    ("only 12 units", lambda f: sparsify(f, k=13)),
    ("lacks the setting d_sae", lambda f: saelens(f, d_sae=...)),
    ('activation to "groupmax"', lambda f: sparsify(f, activation="groupmax")),
    ("signed to true", lambda f: sparsify(f, signed=True)),
    ('activation_fn to "tanh-relu"', lambda f: saelens(f, hook_name="resid", activation_fn="tanh-relu")),
    ("normalize_activations to true", lambda f: saelens(f, hook_name="resid", normalize_activations=True)),
    ("scaling_factor other than 1", lambda f: saelens(f, {"scaling_factor": normal(N_CODE)}, hook_name="resid")),
    ("W_enc of shape (10, 4), but its settings call for (4, 10)", lambda f: saelens(f, {"W_enc": normal(10, 4)})),
    ("lacks the tensor threshold", lambda f: saelens(f, architecture="jumprelu")),
    ("no use for: 'W_skip'", lambda f: sparsify(f, {"W_skip": normal(N_IN, N_IN)})),
    ("W_enc as int8", lambda f: saelens(f, dtype=np.int8)),
    ("b_dec holds values that are not finite", lambda f: saelens(f, {"b_dec": np.full(N_IN, 1e300)})),
    ("truncated", lambda f: cut(sparsify(f) / "sae.safetensors")),
    ("not JSON", lambda f: cut(sparsify(f) / "cfg.json")),
    ("no JSON object", lambda f: (sparsify(f) / "cfg.json").write_text("[]")),
    ("cfg.json is missing", lambda f: (sparsify(f) / "cfg.json").unlink()),
    ("holds both", lambda f: sparsify(saelens(f))),
    ("does not open ae.pt", lambda f: (f / "ae.pt").touch()),
    ("layers.3.", lambda f: unsup.save_sae(f / "layers.3", usual(unsup.TopK(K)))),
]


@pytest.mark.parametrize(("cause", "make"), BAD_FOLDERS, ids=[cause for cause, _ in BAD_FOLDERS])
def test_a_bad_folder_gets_one_line(cause, make, tmp_path):
    make(tmp_path)
    with pytest.raises(sn.FormatError) as caught:
        unsup.load_sae(tmp_path)
    (line,) = str(caught.value).splitlines()
    assert cause in line
    assert str(tmp_path) in line


class Doubled(unsup.TopK):
    def select(self, scores):
        entries = super().select(scores)
        return entries.with_values(2 * entries.values)


@pytest.mark.parametrize(
    ("cause", "format", "build"),
    [
        ("only TopK, but this model has Gated", "sparsify", lambda: usual(unsup.Gated(0.1))),
        ("as wide as the input", "sparsify", lambda: usual(unsup.TopK(K), n_out=5)),
        ("Gated transcoder with a skip", "saelens", lambda: usual(unsup.Gated(0.1), n_out=N_IN, skip=True)),
        ("Gated transcoder with an output of another width", "saelens", lambda: usual(unsup.Gated(0.1), n_out=5)),
        ("Train it first", "saelens", lambda: unsup.sparse_autoencoder(N_IN, N_CODE, unsup.BatchTopK(K))),
        ("no sparsifier Doubled", "saelens", lambda: usual(Doubled(K))),
        ("no activation gelu", "saelens", lambda: unsup.SparseAutoEncoder(sn.Dense(N_IN, N_CODE, jax.nn.gelu))),
        ("no linear encoder", "saelens", lambda: unsup.SparseAutoEncoder(sn.Dense(N_IN, N_CODE))),
        ("not a Dense", "saelens", lambda: sn.Dense(N_IN, N_CODE)),
        ("not finite", "saelens", lambda: sn.fmap(lambda a: a * jnp.nan, usual(unsup.TopK(K)))),
        ("saelens or sparsify, got 'onnx'", "onnx", lambda: usual(unsup.TopK(K))),
    ],
)
def test_a_model_that_a_format_cannot_hold_is_refused(cause, format, build, tmp_path):
    with pytest.raises(ValueError, match=cause):
        unsup.save_sae(tmp_path / "sae", build(), format)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_is_never_overwritten_nor_half_written(tmp_path, monkeypatch):
    model = usual(unsup.TopK(K))
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="never overwritten"):
            unsup.save_sae(taken, model)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folders, "write_json", full_disk)
    with pytest.raises(OSError, match="No space.*sae'"):
        unsup.save_sae(tmp_path / "sae", model)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
