"""`load_sae`, `save_sae` and `sennit export` against the real SAELens and sparsify."""

import json
import os
import warnings

import numpy as np
import pytest

import sennit as sn
from sennit import unsup
from sennit.cli.main import run
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import CASES, MODELS, N_CODE, N_IN, K, X, assert_gives

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
with warnings.catch_warnings(action="ignore"):
    torch = pytest.importorskip("torch")
    sae_lens = pytest.importorskip("sae_lens")
    sparsify = pytest.importorskip("sparsify")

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
    assert_gives(unsup.load_sae(tmp_path), *outputs(module.float()))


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


def test_both_read_a_folder_from_before_saelens_6_alike(tmp_path):
    randomised(sae_lens.SAE.from_dict(SIZES | {"architecture": "standard"})).save_model(tmp_path)
    old = {"hook_point": "resid", "dtype": "torch.float32", "activation_fn_str": "topk", "lr": 1e-4}
    (tmp_path / "cfg.json").write_text(json.dumps(SIZES | old | {"activation_fn_kwargs": {"k": K}}))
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
