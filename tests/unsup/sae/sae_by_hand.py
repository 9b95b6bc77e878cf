"""What SAELens and sparsify compute from a folder, in NumPy. `tests/peers` checks this against the real ones."""

import json

import numpy as np
from safetensors.numpy import load_file


def forward(folder, x):
    """The codes and the output."""
    settings = json.loads((folder / "cfg.json").read_text())
    (file,) = folder.glob("sae*.safetensors")
    tensors = {name: tensor.astype(float) for name, tensor in load_file(file).items()}
    rows, mean, size = x, 0, 1
    if settings.get("normalize_activations") == "layer_norm":
        mean, size = x.mean(1, keepdims=True), x.std(1, ddof=1, keepdims=True)
        rows = (x - mean) / (size + 1e-5)
    elif settings.get("normalize_activations") == "constant_norm_rescale":
        size = np.sqrt(np.square(x).mean(1, keepdims=True))
        rows = x / size
    if file.name == "sae.safetensors":
        codes = sparsify_codes(settings, tensors, x if settings["transcode"] else x - tensors["b_dec"])
    else:
        codes = saelens_codes(settings, tensors, rows - tensors["b_dec"] if settings["apply_b_dec_to_input"] else rows)
    atoms = tensors["W_dec"]
    if settings.get("rescale_acts_by_decoder_norm"):
        atoms = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
    output = codes @ atoms + tensors["b_dec"]
    if "transcoder" not in settings.get("architecture", ""):
        output = output * size + mean
    return codes, output + x @ tensors["W_skip"].T if "W_skip" in tensors else output


def sparsify_codes(settings, tensors, x):
    scores = (x @ tensors["encoder.weight"].T + tensors["encoder.bias"]).clip(0)
    if settings.get("multi_topk"):
        return largest(scores, 4 * settings["k"])
    if settings.get("activation") == "groupmax":
        return np.hstack([largest(group, 1) for group in np.split(scores, settings["k"], axis=1)])
    return largest(scores, settings["k"])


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
