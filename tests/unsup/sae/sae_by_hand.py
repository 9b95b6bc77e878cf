"""What SAELens and sparsify compute from a folder, in NumPy. `tests/peers` checks this against the real ones."""

import json

import numpy as np
from safetensors.numpy import load_file


def forward(folder, x):
    """The codes and the output."""
    settings = json.loads((folder / "cfg.json").read_text())
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.astype(float) for name, tensor in load_file(file).items()}
    if file.name == "sae.safetensors":
        centred = x if settings["transcode"] else x - tensors["b_dec"]
        codes = largest((centred @ tensors["encoder.weight"].T + tensors["encoder.bias"]).clip(0), settings["k"])
    else:
        codes = saelens_codes(settings, tensors, x - tensors["b_dec"] if settings["apply_b_dec_to_input"] else x)
    atoms = tensors["W_dec"]
    if settings.get("rescale_acts_by_decoder_norm"):
        atoms = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
    output = codes @ atoms + tensors["b_dec"]
    return codes, output + x @ tensors["W_skip"].T if "W_skip" in tensors else output


def saelens_codes(settings, tensors, x):
    products, architecture = x @ tensors["W_enc"], settings["architecture"]
    if architecture == "gated":
        return (products + tensors["b_gate"] > 0) * (products * np.exp(tensors["r_mag"]) + tensors["b_mag"]).clip(0)
    scores = products + tensors["b_enc"]
    if settings.get("rescale_acts_by_decoder_norm"):
        scores *= np.linalg.norm(tensors["W_dec"], axis=1)
    if architecture == "abstopk":
        return largest(scores, settings["k"])
    if architecture.startswith("topk"):
        return largest(scores.clip(0), settings["k"])
    return scores.clip(0) * (scores > tensors.get("threshold", tensors.get("topk_threshold", 0)))


def largest(scores, k):
    return scores * (np.abs(scores) >= np.sort(np.abs(scores))[:, -k, None])
