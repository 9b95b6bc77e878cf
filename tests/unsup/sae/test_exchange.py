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
from sennit.interpret import Hookpoint
from sennit.unsup.sae.exchange import folders
from tests.models import assert_same
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import CASES, MODELS, N_CODE, N_IN, K, X, assert_gives, usual


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(np.float32)


def write(folder, file, settings, tensors):
    """A value of `...` leaves an entry out."""
    folder.mkdir(parents=True, exist_ok=True)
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
THRESHOLDS = {"threshold": 2 * normal(N_CODE)}
TRANSCODER = {"architecture": "transcoder", "d_out": N_IN, "apply_b_dec_to_input": False}
RESCALED = {"k": K, "rescale_acts_by_decoder_norm": True}
FOLDERS = {
    "standard": lambda f: saelens(f, apply_b_dec_to_input=False, l1_coefficient=5),
    "rescaled": lambda f: saelens(f, architecture="topk", **RESCALED),
    "abstopk": lambda f: saelens(f, architecture="abstopk", **RESCALED),
    "batchtopk": lambda f: saelens(f, {"topk_threshold": np.array(0.7)}, architecture="batchtopk", **RESCALED),
    "jumprelu": lambda f: saelens(f, THRESHOLDS, architecture="jumprelu", l0_coefficient=1),
    "gated": lambda f: saelens(f, GATES, architecture="gated"),
    "float16": lambda f: saelens(f, dtype=np.float16),
    "bfloat16": lambda f: saelens(f, dtype=jnp.bfloat16),
    "rescaled-before-6": lambda f: saelens(f, architecture="topk", hook_name="blocks.0.hook_resid_pre", **RESCALED),
    "layer-norm": lambda f: saelens(f, architecture="topk", k=K, normalize_activations="layer_norm"),
    "constant-norm": lambda f: saelens(f, normalize_activations="constant_norm_rescale"),
    "layer-norm-transcoder": lambda f: saelens(f, normalize_activations="layer_norm", **TRANSCODER),
    "hook-z": lambda f: saelens(f, reshape_activations="hook_z"),
    "sparsify": sparsify,
    "multi-topk": lambda f: sparsify(f, k=1, multi_topk=True),
    "groupmax": lambda f: sparsify(f, activation="groupmax"),
    "skip": lambda f: sparsify(f, {"W_skip": normal(N_IN, N_IN)}, transcode=True, skip_connection=True),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_loaded_model_computes_what_its_folder_says(name, tmp_path):
    model = unsup.load_sae(FOLDERS[name](tmp_path))
    codes, output = forward(tmp_path, X)
    assert_gives(model, codes, output)
    sequences = X[:6].reshape(2, 3, N_IN)
    decoded = model.decode(model.encode_sparse(sequences), sequences)
    np.testing.assert_allclose(decoded, output[:6].reshape(2, 3, -1), rtol=1e-4, atol=1e-4)
    unsup.save_sae(tmp_path / "again", model, "sparsify" if (tmp_path / "sae.safetensors").exists() else "saelens")
    assert_gives(model, *forward(tmp_path / "again", X))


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
    ("No activation_whitening.safetensors", lambda f: saelens(f, normalize_activations="covariance_whitening")),
    ('reshape_activations to "hook_q"', lambda f: saelens(f, reshape_activations="hook_q")),
    ("leave the skip out", lambda f: sparsify(f, multi_topk=True, skip_connection=True)),
    ("takes 16 units, and there are 12", lambda f: sparsify(f, multi_topk=True, k=4)),
    ("does not know, and that may change the output: 'a\\nb'", lambda f: saelens(f, **{"a\nb": 1})),
    ("does not know, and that may change the output: 'gain'", lambda f: sparsify(f, gain=2)),
    ('apply_b_dec_to_input to "false"', lambda f: saelens(f, apply_b_dec_to_input="false")),
    ("apply_b_dec_to_input to true", lambda f: saelens(f, architecture="transcoder", d_out=N_IN)),
    ("k to 2.5", lambda f: saelens(f, architecture="batchtopk", k=2.5)),
    ("only 12 units", lambda f: sparsify(f, k=13)),
    ("lacks the setting d_sae", lambda f: saelens(f, d_sae=...)),
    ("equal groups", lambda f: sparsify(f, activation="groupmax", k=5)),
    ("signed to true", lambda f: sparsify(f, signed=True)),
    ('activation_fn to "tanh-relu"', lambda f: saelens(f, hook_name="resid", activation_fn="tanh-relu")),
    ("No activation_scaler.json", lambda f: saelens(f, hook_name="resid", normalize_activations=True)),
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


def settings_in(folder, name="cfg.json"):
    return json.loads((folder / name).read_text())


def test_signed_top_k_from_before_saelens_6(tmp_path):
    expected = forward(saelens(tmp_path, architecture="abstopk", k=K), X)
    saelens(tmp_path, hook_name="resid", activation_fn_str="topk", activation_fn_kwargs={"k": K, "signed": True})
    assert_gives(unsup.load_sae(tmp_path), *expected)


def test_a_checkpoint_is_read_with_the_scale_or_the_whitening_beside_it(tmp_path):
    saelens(tmp_path, normalize_activations="expected_average_only_in", l1_coefficient=3)
    (tmp_path / "activation_scaler.json").write_text('{"scaling_factor": 0.25}')
    (codes, output), model = forward(tmp_path, X / 4), unsup.load_sae(tmp_path)
    assert_gives(model, codes, 4 * output)
    assert model.lam == 4 * 3 / 2

    saelens(tmp_path, normalize_activations="covariance_whitening")
    mean, matrix = normal(N_IN) + 1, normal(N_IN, N_IN)
    back = np.ascontiguousarray(np.linalg.inv(matrix))
    save_file({"mean": mean, "matrix": matrix, "inverse_matrix": back}, tmp_path / "activation_whitening.safetensors")
    codes, output = forward(tmp_path, (X - mean) @ matrix)
    assert_gives(unsup.load_sae(tmp_path), codes, output @ back + mean)


def test_a_model_that_scales_each_row_needs_the_rows_to_decode(tmp_path):
    model = unsup.load_sae(FOLDERS["layer-norm"](tmp_path))
    pipeline = unsup.Pipeline(unsup.Preprocessor.unchanged(N_IN), model)
    np.testing.assert_allclose(pipeline.decode(pipeline.encode(X), X), forward(tmp_path, X)[1], atol=1e-4)
    with pytest.raises(ValueError, match=r"decode\(codes, x\)"):
        model.decode(model.encode(X))
    with pytest.raises(ValueError, match="cannot scale each row"):
        unsup.save_sae(tmp_path / "other", model, "sparsify")
    with pytest.raises(ValueError, match="no preprocessing can be folded"):
        unsup.save_sae(tmp_path / "other", sn.replace(pipeline, "preprocess.scale.scale", sn.State(2.0)))


@pytest.mark.parametrize(
    ("host", "layer", "hook", "back", "module"),
    [
        ("distilbert/distilgpt2", "3", "blocks.3.hook_resid_post", "3", "h.3"),
        ("distilbert/distilgpt2", "h.3", "blocks.3.hook_resid_post", "3", "h.3"),
        ("distilbert/distilgpt2", "3:input", "blocks.3.hook_resid_pre", "3:input", "h.2"),
        ("distilbert/distilgpt2", "3.heads", "blocks.3.attn.hook_z", "3.heads", None),
        ("distilbert/distilgpt2", "3.mlp.act", "transformer.h.3.mlp.act", "transformer.h.3.mlp.act", "h.3.mlp.act"),
        ("EleutherAI/pythia-70m", "3.attn", "blocks.3.hook_attn_out", "3.attn", "layers.3.attention"),
        ("org/llama", "model.layers.3.mlp", "blocks.3.hook_mlp_out", "3.mlp", "layers.3.mlp"),
        ("org/llama", "norm", "model.norm", "model.norm", "norm"),
        ("google/gemma-2-2b", "3.mlp", "blocks.3.mlp.hook_out", "3.mlp", "layers.3.mlp"),
    ],
)
def test_a_layer_is_named_in_each_peers_terms_and_read_back(host, layer, hook, back, module, tmp_path):
    model = sn.replace(usual(unsup.TopK(K)), "hookpoint", Hookpoint(host, layer, context=64, prepend_bos=False))
    unsup.save_sae(tmp_path / "lens", model)
    settings = settings_in(tmp_path / "lens")
    assert settings["metadata"]["hook_name"] == hook
    assert settings["metadata"]["model_name"] == host.removeprefix("distilbert/")
    assert (settings["metadata"]["model_class_name"] == "TransformerBridge") == hook.startswith("blocks")
    assert settings["reshape_activations"] == ("hook_z" if layer == "3.heads" else "none")
    expected = Hookpoint(host, back, context=64, prepend_bos=False)
    assert unsup.load_sae(tmp_path / "lens").hookpoint.as_json() == expected.as_json()

    unsup.save_sae(tmp_path / "flat", model, "sparsify")
    assert [path.name for path in (tmp_path / "flat").iterdir() if path.is_dir()] == ([module] if module else [])
    for folder in (tmp_path / "flat", tmp_path / "flat" / (module or "")):
        point = unsup.load_sae(folder).hookpoint
        assert (point.host, point.layer, point.context) == (host, module, 64)


@pytest.mark.parametrize(
    ("metadata", "host", "layer"),
    [
        ({"model_name": "gpt2-small", "hook_name": "blocks.8.hook_resid_pre"}, "openai-community/gpt2", "8:input"),
        ({"model_name": "gpt2", "hook_name": "blocks.8.hook_resid_mid"}, "openai-community/gpt2", None),
        ({"model_name": "pythia-70m", "hook_name": "blocks.1.hook_out"}, "EleutherAI/pythia-70m", "1"),
        ({"model_name": "qwen3-0.6b", "hook_name": ["odd"]}, "Qwen/Qwen3-0.6B", None),
        ({"model_name": "a/b", "hook_name": "blocks.1.attn.hook_z", "hook_head_index": 0}, "a/b", None),
        (
            {"model_name": "gemma-2-2b", "hook_name": "blocks.1.hook_mlp_out"},
            "google/gemma-2-2b",
            "1.post_feedforward_layernorm",
        ),
    ],
)
def test_saelens_names_a_host_and_a_layer_or_else_keeps_its_own(metadata, host, layer, tmp_path):
    for version, settings in {"6": {"metadata": metadata}, "5": metadata}.items():
        model = unsup.load_sae(saelens(tmp_path / version, **settings))
        assert (model.hookpoint.host, model.hookpoint.layer) == (host, layer)
        unsup.save_sae(tmp_path / version / "again", model)
        assert metadata.items() <= settings_in(tmp_path / version / "again")["metadata"].items()


def test_sparsify_names_the_layer_by_a_folder_and_the_host_above_it(tmp_path):
    run = {"model": "org/host", "ctx_len": 9, "hookpoints": ["embed", "layers.3.mlp"], "sae": {}, "lr": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(run))
    for name, layer in {"embed": "embed", "layers.3.mlp/seed1": "layers.3.mlp"}.items():
        point = unsup.load_sae(sparsify(tmp_path / name)).hookpoint
        assert (point.host, point.layer, point.context) == ("org/host", layer, 9)
    assert unsup.load_sae(sparsify(tmp_path / "run.3")).hookpoint is None
    assert unsup.load_sae(sparsify(tmp_path / "alone/h.2", transcode=True)).hookpoint.layer == "h.2:input"


def test_a_transcoder_hooks_only_across_a_module(tmp_path, caplog):
    model = usual(unsup.TopK(K), n_out=N_IN)
    unsup.save_sae(tmp_path / "across", model, hookpoint=Hookpoint("gpt2", "2.mlp:input"))
    metadata = settings_in(tmp_path / "across")["metadata"]
    assert (metadata["hook_name"], metadata["hook_name_out"]) == ("blocks.2.mlp.hook_in", "blocks.2.hook_mlp_out")
    unsup.save_sae(tmp_path / "other", unsup.load_sae(tmp_path / "across"), "sparsify")
    assert (tmp_path / "other/h.2.mlp/sae.safetensors").is_file()
    unsup.save_sae(tmp_path / "nowhere", model, hookpoint=Hookpoint("gpt2", 2))
    assert "cannot hook it" in caplog.text
    assert unsup.load_sae(tmp_path / "nowhere").hookpoint.layer is None


METADATA = {
    "sae_lens_version": "6.12.0",
    "sae_lens_training_version": "6.12.0",
    "model_name": "gpt2-small",
    "hook_name": "blocks.8.hook_resid_pre",
    "model_from_pretrained_kwargs": {"center_writing_weights": True},
    "prepend_bos": True,
    "neuronpedia_id": "gpt2-small/8-res",
    "dataset_path": "some/text",
    "training_architecture": "standard",
    "training_architecture_details": {"l1_coefficient": 5, "l1_warm_up_steps": 7},
    "mine": [1, {"é": None}],
}


def one_step(model):
    return sn.train(lambda m, x: m.loss(x), model, [X], optax.sgd(0.001)).model


def test_metadata_and_training_settings_survive_a_round_trip(tmp_path):
    saelens(tmp_path, metadata=METADATA, l1_coefficient=5, l1_warm_up_steps=7)
    (tmp_path / "runner_cfg.json").write_text('{"lr": 0.5}')
    sn.save(tmp_path / "model.safetensors", unsup.load_sae(tmp_path))
    model = sn.load(tmp_path / "model.safetensors")
    assert model.hookpoint.centered
    unsup.save_sae(tmp_path / "again", model)
    assert settings_in(tmp_path).items() <= settings_in(tmp_path / "again").items()
    assert settings_in(tmp_path / "again", "runner_cfg.json") == {"lr": 0.5}


@pytest.mark.parametrize("is_folded", [False, True])
def test_what_training_or_folding_makes_false_does_not_come_back(is_folded, tmp_path):
    model = unsup.load_sae(saelens(tmp_path, metadata=METADATA, l1_warm_up_steps=7))
    doubling = unsup.Preprocessor((N_IN,), None, None, unsup.Standardize(None, sn.State(2.0)))
    unsup.save_sae(tmp_path / "again", unsup.Pipeline(doubling, model) if is_folded else one_step(model))
    settings = settings_in(tmp_path / "again")
    expected = {name: value for name, value in METADATA.items() if name not in ("neuronpedia_id", "dataset_path")}
    details = {"l1_coefficient": 10 if is_folded else 5}
    expected |= {"sae_lens_training_version": None, "training_architecture_details": details}
    assert settings["metadata"] == expected
    assert "l1_warm_up_steps" not in settings


def test_sparsifys_settings_survive_until_the_model_is_trained(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model": "org/host", "sae": {}, "lr": 0.5}))
    model = unsup.load_sae(sparsify(tmp_path / "layers.3", k=1, multi_topk=True))
    unsup.save_sae(tmp_path / "same", model, "sparsify")
    assert settings_in(tmp_path / "same/layers.3") == settings_in(tmp_path / "layers.3")
    assert settings_in(tmp_path / "same", "config.json")["lr"] == 0.5
    unsup.save_sae(tmp_path / "trained", one_step(model), "sparsify")
    assert (settings_in(tmp_path / "trained")["k"], settings_in(tmp_path / "trained").get("multi_topk")) == (4, None)
    assert settings_in(tmp_path / "trained", "config.json").keys() == {"model", "sae", "hookpoints"}


@pytest.mark.parametrize("name", ["relu", "jumprelu", "gated", "steered-jumprelu", "steered-gated"])
def test_an_export_has_the_same_loss_in_the_datas_units(name, tmp_path):
    model = sn.replace(MODELS[name][0](), "normalize", False)
    tripling = unsup.Preprocessor((N_IN,), None, None, unsup.Standardize(None, sn.State(3.0)))
    unsup.save_sae(tmp_path, unsup.Pipeline(tripling, model))
    np.testing.assert_allclose(unsup.load_sae(tmp_path).loss(3 * X), 9 * model.loss(X), rtol=1e-4)


def test_a_loaded_jump_relu_learns_its_thresholds_as_it_did_before_its_scale_was_folded_in(tmp_path):
    model = unsup.sparse_autoencoder(N_IN, N_CODE, unsup.JumpReLU(0.1))
    unsup.save_sae(
        tmp_path,
        unsup.Pipeline(unsup.Preprocessor((N_IN,), None, None, unsup.Standardize(None, sn.State(30.0))), model),
    )
    slope = jax.grad(lambda m, x: m.loss(x))
    raw, own = slope(unsup.load_sae(tmp_path), 30 * X).sparsifier.threshold, slope(model, X).sparsifier.threshold
    np.testing.assert_allclose(np.asarray(raw) / 900, own, rtol=1e-3, atol=1e-6)


def test_a_batch_top_k_comes_back_as_one(tmp_path):
    unsup.save_sae(tmp_path, MODELS["batch-topk"][0]())
    rule = unsup.load_sae(tmp_path).sparsifier
    assert (type(rule), rule.k) == (unsup.BatchTopK, K)


def scaled_in_training(folder):
    (folder / "runner_cfg.json").write_text('{"sae": {"normalize_activations": "expected_average_only_in"}}')
    return saelens(folder, metadata=METADATA)


@pytest.mark.parametrize(
    "make",
    [
        saelens,
        scaled_in_training,
        FOLDERS["gated"],
        lambda f: saelens(f, l1_coefficient=5, lp_norm=0.5),
        lambda f: saelens(f, THRESHOLDS, architecture="jumprelu", l0_coefficient=5, jumprelu_sparsity_loss_mode="tanh"),
    ],
)
def test_a_model_whose_penalty_is_not_known_is_not_trained_without_one(make, tmp_path):
    sn.save(tmp_path / "model.safetensors", unsup.load_sae(make(tmp_path)))
    model = sn.load(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match='sn.replace.model, "sparsifier.lam"'):
        one_step(model)
    light, heavy = (sn.replace(model, "sparsifier.lam", lam).loss(X) for lam in (0.1, 0.2))
    assert light < heavy
