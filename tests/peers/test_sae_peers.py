"""`load_sae`, `save_sae` and `sennit export` against the real SAELens and sparsify."""

import json
import os
import warnings

import numpy as np
import pytest

import sennit as sn
from sennit import unsup
from sennit.cli.main import run
from sennit.interpret import Hookpoint
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import CASES, MODELS, N_CODE, N_IN, K, X, assert_gives

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
with warnings.catch_warnings(action="ignore"):
    torch = pytest.importorskip("torch")
    sae_lens = pytest.importorskip("sae_lens")
    sparsify = pytest.importorskip("sparsify")
    import tokenizers
    import transformers
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
    from sae_lens.load_model import load_model
    from sae_lens.saes.sae import TrainStepInput
    from sae_lens.training.activation_scaler import ActivationScaler

# SAELens says so of any options for loading the host, even its own default ones.
pytestmark = pytest.mark.filterwarnings("ignore:\\s*This SAE has non-empty model_from_pretrained_kwargs")

SIZES = {"d_in": N_IN, "d_sae": N_CODE}
TRANSCODER = {"d_out": 5, "apply_b_dec_to_input": False}


def randomised(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if "threshold" in name:
            tensor.uniform_(0.5, 1)
        else:
            tensor.normal_()
    return module


def outputs(module, x=X):
    """The dense codes and the output."""
    x = torch.from_numpy(x)
    with torch.no_grad():
        if isinstance(module, sparsify.SparseCoder):
            result = module(x)
            codes = torch.zeros(len(x), module.num_latents).scatter(1, result.latent_indices, result.latent_acts)
            return codes.numpy(), result.sae_out.numpy()
        return module.encode(x).numpy(), module(x).numpy()


def opened(folder, format):
    return {"saelens": sae_lens.SAE, "sparsify": sparsify.SparseCoder}[format].load_from_disk(folder)


@pytest.mark.parametrize(("name", "format"), CASES)
def test_a_peer_loads_what_sennit_saves(name, format, tmp_path):
    model = MODELS[name][0]()
    unsup.save_sae(tmp_path, model, format)
    theirs = outputs(opened(tmp_path, format))
    assert_gives(model, *theirs)
    for by_hand, real in zip(forward(tmp_path, X), theirs):
        np.testing.assert_allclose(by_hand, real, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "standard"},
        {"architecture": "standard", "apply_b_dec_to_input": False},
        {"architecture": "standard", "dtype": "float16"},
        {"architecture": "standard", "normalize_activations": "layer_norm"},
        {"architecture": "topk", "k": K, "normalize_activations": "constant_norm_rescale"},
        {"architecture": "skip_transcoder", "normalize_activations": "layer_norm", **TRANSCODER},
        {"architecture": "gated"},
        {"architecture": "jumprelu"},
        {"architecture": "jumprelu", "dtype": "bfloat16"},
        {"architecture": "topk", "k": K},
        {"architecture": "topk", "k": K, "rescale_acts_by_decoder_norm": True},
        {"architecture": "abstopk", "k": K, "rescale_acts_by_decoder_norm": True},
        {"architecture": "transcoder", **TRANSCODER},
        {"architecture": "skip_transcoder", **TRANSCODER, "d_out": N_IN},
        {"architecture": "topk_transcoder", "k": K, **TRANSCODER},
        {"architecture": "topk_skip_transcoder", "k": K, "rescale_acts_by_decoder_norm": True, **TRANSCODER},
        {"architecture": "jumprelu_transcoder", **TRANSCODER},
        {"architecture": "jumprelu_skip_transcoder", **TRANSCODER},
    ],
    ids=str,
)
def test_sennit_loads_what_saelens_saves(settings, tmp_path):
    module = randomised(sae_lens.SAE.from_dict(SIZES | settings))
    module.save_model(tmp_path)
    model = unsup.load_sae(tmp_path)
    assert_gives(model, *outputs(module.float()))
    unsup.save_sae(tmp_path / "again", model)
    assert_gives(model, *outputs(opened(tmp_path / "again", "saelens")))


@pytest.mark.parametrize(
    "architecture", ["standard", "gated", "jumprelu", "topk", "abstopk", "batchtopk", "matryoshka_batchtopk"]
)
def test_sennit_loads_what_saelens_trains(architecture, tmp_path):
    settings = {"architecture": architecture, "k": K, "matryoshka_widths": [5, N_CODE]}
    module = randomised(sae_lens.TrainingSAE.from_dict(SIZES | settings))
    module.save_model(tmp_path / "training")
    module.save_inference_model(tmp_path / "inference")
    assert_gives(sn.trainmode(unsup.load_sae(tmp_path / "training")), *outputs(module))
    for name in ("training", "inference"):
        assert_gives(unsup.load_sae(tmp_path / name), *outputs(opened(tmp_path / "inference", "saelens")))


@pytest.mark.parametrize(("rescales", "signed"), [(False, False), (True, False), (False, True)])
def test_both_read_a_folder_from_before_saelens_6_alike(rescales, signed, tmp_path):
    randomised(sae_lens.SAE.from_dict(SIZES | {"architecture": "standard"})).save_model(tmp_path)
    old = {"hook_point": "resid", "dtype": "torch.float32", "activation_fn_str": "topk", "lr": 1e-4}
    old |= {"activation_fn_kwargs": {"k": K, "signed": signed}, "rescale_acts_by_decoder_norm": rescales}
    (tmp_path / "cfg.json").write_text(json.dumps(SIZES | old))
    assert_gives(unsup.load_sae(tmp_path), *outputs(opened(tmp_path, "saelens")))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transcode", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_sennit_loads_what_sparsify_saves(dtype, transcode, skip, tmp_path):
    settings = sparsify.SparseCoderConfig(expansion_factor=3, k=K, transcode=transcode, skip_connection=skip)
    module = randomised(sparsify.SparseCoder(N_IN, settings, dtype=getattr(torch, dtype)))
    module.save_to_disk(tmp_path)
    assert_gives(unsup.load_sae(tmp_path), *outputs(module.float()))


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ("--model topk --k 3 --whiten --standardize", "saelens"),
        ("--model topk --k 3", "sparsify"),
        ("--model batch-topk --k 3", "saelens"),
        ("--model gated --lam 0.1", "saelens"),
        ("--model tied --lam 0.1", "saelens"),
        ("--model topk --k 3 --target y.npy --skip", "sparsify"),
        ("--model topk --k 3 --target y.npy --skip", "saelens"),
        ("--model jumprelu --lam 0.1 --target y.npy --skip", "saelens"),
    ],
)
def test_a_peer_takes_raw_rows_from_an_exported_run(options, format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.float32(5 + np.random.default_rng(0).normal(size=(100, N_IN)) * [1, 2, 3, 4])
    np.save("x.npy", x)
    np.save("y.npy", np.square(x))
    assert run(["train", "x.npy", *options.split(), "--atoms", "10", "--steps", "20", "--out", "run"]) == 0
    assert run(["export", "run", "--format", format, "--out", "sae"]) == 0
    assert_gives(sn.load("run/model.safetensors"), *outputs(opened("sae", format), x), x)


@pytest.mark.parametrize("options", [{"k": 1, "multi_topk": True}, {"k": K, "activation": "groupmax"}], ids=str)
def test_sparsifys_other_rules_go_both_ways(options, tmp_path):
    module = randomised(sparsify.SparseCoder(N_IN, sparsify.SparseCoderConfig(expansion_factor=3, **options)))
    module.save_to_disk(tmp_path)
    assert_gives(unsup.load_sae(tmp_path), *outputs(module))
    assert run(["export", str(tmp_path), "--format", "sparsify", "--out", str(tmp_path / "again")]) == 0
    assert opened(tmp_path / "again", "sparsify").cfg == module.cfg


@pytest.mark.parametrize("scaling", ["expected_average_only_in", "covariance_whitening"])
def test_a_checkpoint_gives_what_saelenss_trainer_does(scaling, tmp_path):
    module = randomised(
        sae_lens.TrainingSAE.from_dict(SIZES | {"architecture": "gated", "normalize_activations": scaling})
    )
    x, scaler = torch.from_numpy(3 * X + 1), ActivationScaler()
    estimate = scaler.estimate_whitening if "whitening" in scaling else scaler.estimate_scaling_factor
    estimate(N_IN, iter([x]), 1)
    module.save_model(tmp_path)
    scaler.save(str(tmp_path / "activation_scaler.json"))
    codes, output = outputs(module, scaler(x).numpy())
    assert_gives(unsup.load_sae(tmp_path), codes, scaler.unscale(torch.from_numpy(output)).numpy(), x.numpy())


@pytest.mark.parametrize("scaling", ["none", "layer_norm"])
@pytest.mark.parametrize("architecture", ["standard", "gated", "jumprelu"])
def test_a_loaded_model_has_half_of_saelenss_loss_and_gives_it_back(architecture, scaling, tmp_path):
    settings = {
        "architecture": architecture,
        "normalize_activations": scaling,
        "l1_coefficient": 3,
        "l0_coefficient": 7,
    }
    module = randomised(sae_lens.TrainingSAE.from_dict(SIZES | settings))
    module.save_inference_model(tmp_path)
    model = unsup.load_sae(tmp_path)
    unsup.save_sae(tmp_path / "again", sn.replace(model, "peer", None))
    for each in (module, sae_lens.TrainingSAE.load_from_disk(tmp_path / "again")):
        weights = {name: coefficient.value for name, coefficient in each.get_coefficients().items()}
        theirs = each.training_forward_pass(TrainStepInput(torch.from_numpy(X), weights, None, 0, False)).loss
        np.testing.assert_allclose(2 * model.loss(X), theirs.item(), rtol=1e-4)


def test_saelens_gets_its_metadata_back(tmp_path):
    metadata = {"model_name": "gpt2-small", "hook_name": "blocks.1.attn.hook_z", "prepend_bos": False, "mine": [1]}
    settings = {"architecture": "topk", "k": K, "reshape_activations": "hook_z", "metadata": metadata}
    randomised(sae_lens.TrainingSAE.from_dict(SIZES | settings)).save_inference_model(tmp_path)
    assert run(["export", str(tmp_path), "--out", str(tmp_path / "again")]) == 0
    first, second = opened(tmp_path, "saelens"), opened(tmp_path / "again", "saelens")
    assert second.cfg.metadata == first.cfg.metadata
    codes, output = outputs(second, X.reshape(-1, 2, 2))
    assert_gives(unsup.load_sae(tmp_path), codes, output.reshape(X.shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_tensor_gives_its_codes(dtype):
    tensor = torch.from_numpy(np.tile(X, 2)).to(getattr(torch, dtype)).requires_grad_()[None, :, ::2]
    rows, model = tensor.detach().float().numpy(), MODELS["topk"][0]()
    scaling = unsup.Preprocessor((N_IN,), None, None, unsup.standardization(X), origin=[1.0] * N_IN)
    pipelines = [unsup.Pipeline(each, model) for each in (scaling, sn.replace(scaling, "origin", None))]
    for each in (model, MODELS["topk-skip"][0](), MODELS["jumprelu-transcoder"][0](), *pipelines):
        np.testing.assert_allclose(each.encode(tensor), each.encode(rows), atol=1e-5)
        np.testing.assert_allclose(each.decode(each.encode_sparse(tensor), tensor), each(rows), atol=1e-4)
        np.testing.assert_allclose(each(tensor), each(rows), atol=1e-4)


TOKENS = [[1, 5, 2, 7, 3, 3, 9]]
WIDTH = 8


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def host(request, tmp_path_factory):
    """A tiny random host's folder, the model itself, and SAELens's form of it."""
    folder, sizes = tmp_path_factory.mktemp("host"), {"num_hidden_layers": 3, "num_attention_heads": 2}
    if request.param == "gemma2":
        sizes |= {"num_key_value_heads": 2, "head_dim": WIDTH // 2, "intermediate_size": WIDTH}
    else:
        sizes |= {"n_inner": WIDTH, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(
        request.param, vocab_size=10, hidden_size=WIDTH, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefghij")}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="a", eos_token="a").save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        return str(folder), model, SAETransformerBridge.boot_transformers(str(folder), device="cpu")


def spliced_by_hand(host, path, model, *, is_input=False):
    def through(tensor):
        return torch.tensor(np.asarray(model(tensor)))

    def after(_, inputs, output):
        if isinstance(output, tuple):
            return through(output[0]), *output[1:]
        return through(inputs[0] if model.transcoder else output)

    module = host.base_model.get_submodule(path)
    if is_input:
        handle = module.register_forward_pre_hook(lambda _, inputs: (through(inputs[0]), *inputs[1:]))
    else:
        handle = module.register_forward_hook(after)
    with handle, torch.no_grad():
        return host(torch.tensor(TOKENS)).logits


@pytest.mark.parametrize(
    ("layer", "paths", "is_input"),
    [
        ("1", "h.1 layers.1", False),
        ("1:input", "h.1 layers.1", True),
        ("1.mlp", "h.1.mlp layers.1.mlp", False),
        ("1.mlp:input", "h.1.mlp layers.1.mlp", True),
        ("1.attn", "h.1.attn layers.1.self_attn", False),
        ("1.heads", "h.1.attn.c_proj layers.1.self_attn.o_proj", True),
        ("transcoder", "h.1.mlp layers.1.mlp", False),
    ],
)
def test_an_export_hooks_into_saelens_with_no_edit(host, layer, paths, is_input, tmp_path):
    folder, own, bridge = host
    model = unsup.sparse_autoencoder(WIDTH, 16, unsup.TopK(K), n_out=WIDTH if layer == "transcoder" else None)
    unsup.save_sae(tmp_path, model, hookpoint=Hookpoint(folder, "1.mlp:input" if model.transcoder else layer))
    expected = spliced_by_hand(own, paths.split()[own.config.model_type == "gemma2"], model, is_input=is_input)
    with torch.no_grad():
        assert not torch.allclose(bridge(torch.tensor(TOKENS)), expected, atol=0.01)
        logits = bridge.run_with_saes(torch.tensor(TOKENS), saes=[opened(tmp_path, "saelens")])
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_an_export_with_no_layer_fails_where_it_is_hooked(host, tmp_path):
    unsup.save_sae(tmp_path, unsup.sparse_autoencoder(WIDTH, 16, unsup.TopK(K)))
    module = opened(tmp_path, "saelens")
    with pytest.raises(TypeError):
        host[2].run_with_saes(torch.tensor(TOKENS), saes=[module])


def test_a_module_that_transformer_lens_does_not_name_is_found_by_both_peers(host, tmp_path):
    folder, own, _ = host
    part = "mlp.act" if own.config.model_type == "gpt2" else "mlp.act_fn"
    model = unsup.sparse_autoencoder(WIDTH, 16, unsup.TopK(K))
    for format in ("saelens", "sparsify"):
        unsup.save_sae(tmp_path / format, model, format, hookpoint=Hookpoint(folder, f"1.{part}"))
    ((path, module),) = sparsify.SparseCoder.load_many(tmp_path / "sparsify", local=True).items()
    rows = np.tile(X, 2)
    assert_gives(model, *outputs(module, rows), rows)
    assert_gives(model, *outputs(opened(tmp_path / "sparsify", "sparsify"), rows), rows)

    module = opened(tmp_path / "saelens", "saelens")
    metadata = module.cfg.metadata
    options = metadata.model_from_pretrained_kwargs | {"attn_implementation": "eager"}
    proxy = load_model(metadata.model_class_name, metadata.model_name, "cpu", options)
    with torch.no_grad():
        logits = proxy.run_with_hooks(torch.tensor(TOKENS), fwd_hooks=[(metadata.hook_name, lambda x, hook: module(x))])
    np.testing.assert_allclose(logits, spliced_by_hand(own, path, model), atol=1e-3)
