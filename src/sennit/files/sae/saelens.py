"""The format of SAELens."""

import dataclasses
from typing import NamedTuple

import numpy as np

from sennit.files.container import FormatError, JsonObject, Tensors
from sennit.files.sae.reading import Arrays, Settings
from sennit.files.sae.weights import Rule, Weights

FILE = "sae_weights.safetensors"


class _Architecture(NamedTuple):
    rule: Rule
    is_transcoder: bool = False
    has_skip: bool = False


_ARCHITECTURES = {
    "standard": _Architecture("ReLU"),
    "topk": _Architecture("TopK"),
    "abstopk": _Architecture("top-k by magnitude"),
    "jumprelu": _Architecture("JumpReLU"),
    "gated": _Architecture("Gated"),
    "transcoder": _Architecture("ReLU", is_transcoder=True),
    "skip_transcoder": _Architecture("ReLU", is_transcoder=True, has_skip=True),
    "topk_transcoder": _Architecture("TopK", is_transcoder=True),
    "topk_skip_transcoder": _Architecture("TopK", is_transcoder=True, has_skip=True),
    "jumprelu_transcoder": _Architecture("JumpReLU", is_transcoder=True),
    "jumprelu_skip_transcoder": _Architecture("JumpReLU", is_transcoder=True, has_skip=True),
    # SAELens opens these two only to train them, so they are read and never written.
    "batchtopk": _Architecture("BatchTopK"),
    "matryoshka_batchtopk": _Architecture("BatchTopK"),
}
_RULES_WITH_K = ("TopK", "BatchTopK", "top-k by magnitude")

_OF_THE_RECORD = {"dtype", "device", "metadata", "sae_lens_version", "sae_lens_training_version"}
_OF_TRAINING = {
    "aux_loss_coefficient",
    "decoder_init_norm",
    "jumprelu_bandwidth",
    "jumprelu_init_threshold",
    "jumprelu_sparsity_loss_mode",
    "jumprelu_ste_to_input",
    "jumprelu_tanh_scale",
    "l0_coefficient",
    "l0_warm_up_steps",
    "l1_coefficient",
    "l1_warm_up_steps",
    "lp_norm",
    "matryoshka_widths",
    "pre_act_loss_coefficient",
    "target_l0",
    "topk_threshold_lr",
    "use_matryoshka_aux_loss",
    "use_sparse_activations",
}
_KEPT_FROM_BEFORE_6 = ("d_in", "d_sae", "architecture", "apply_b_dec_to_input", "normalize_activations")
# SAELens goes by this to tell which layout a cfg.json has.
_LAYOUT_VERSION = "6.0.0"


def read(settings: Settings, arrays: Arrays) -> Weights:
    """What a folder holds. An absent setting has SAELens's default."""
    if "metadata" not in settings.left and {"hook_name", "hook_point"} & settings.left.keys():
        _update_from_before_6(settings, arrays)
    rule, is_transcoder, has_skip = _ARCHITECTURES[settings.choice("architecture", list(_ARCHITECTURES))]
    n_in, n_code = settings.size("d_in"), settings.size("d_sae")
    n_out = settings.size("d_out", 768) if is_transcoder else n_in
    center = settings.flag("apply_b_dec_to_input", not is_transcoder)
    if center and is_transcoder:
        raise settings.refusal("apply_b_dec_to_input", center, "A transcoder's bias lies in its output's space.")
    settings.choice("normalize_activations", ["none"], "Fold a fixed scale into the weights in SAELens first.")
    settings.choice("reshape_activations", ["none"], 'Set it to "none", and join the heads in your input.')
    k, rescales = None, False
    if rule in _RULES_WITH_K:
        k = settings.k(100, n_code)
        rescales = settings.flag("rescale_acts_by_decoder_norm", rule == "BatchTopK")
    settings.finish(_OF_THE_RECORD | _OF_TRAINING)

    weights = Weights(
        rule,
        arrays.take("W_enc", n_in, n_code),
        arrays.take("b_gate" if rule == "Gated" else "b_enc", n_code),
        arrays.take("W_dec", n_code, n_out),
        arrays.take("b_dec", n_out),
        center=center,
        is_transcoder=is_transcoder,
        skip=arrays.take("W_skip", n_out, n_in).T if has_skip else None,
        k=k,
    )
    weights = _with_arrays_of_rule(weights, arrays)
    return _with_unit_atoms(weights) if rescales else weights


def _with_arrays_of_rule(weights: Weights, arrays: Arrays) -> Weights:
    n_code = len(weights.bias)
    if weights.rule == "BatchTopK":
        return dataclasses.replace(weights, threshold=arrays.take("topk_threshold"))
    if weights.rule == "JumpReLU":
        if "log_threshold" in arrays.left:  # As earlier releases trained it.
            return dataclasses.replace(weights, threshold=np.exp(arrays.take("log_threshold", n_code)))
        # Only positive scores pass, so a threshold below zero acts as zero.
        return dataclasses.replace(weights, threshold=arrays.take("threshold", n_code).clip(0))
    if weights.rule == "Gated":
        log_gain = arrays.take("r_mag", n_code)
        shift = arrays.take("b_mag", n_code) - weights.bias * np.exp(log_gain, dtype=float)
        return dataclasses.replace(weights, log_gain=log_gain, shift=shift)
    return weights


def _with_unit_atoms(weights: Weights) -> Weights:
    """`rescale_acts_by_decoder_norm` moves each atom's length into its score."""
    norms = np.linalg.norm(weights.atoms, axis=1)
    atoms = weights.atoms / np.where(norms > 0, norms, 1)[:, None]
    return dataclasses.replace(weights, encoder=weights.encoder * norms, bias=weights.bias * norms, atoms=atoms)


def _update_from_before_6(settings: Settings, arrays: Arrays) -> None:
    """Those releases wrote every option of the training run, of which only these few bear on the output."""
    old = settings.left
    activation = settings.choice(
        "activation_fn_str" if "activation_fn_str" in old else "activation_fn", ["relu", "topk"]
    )
    settings.left = new = {name: old[name] for name in _KEPT_FROM_BEFORE_6 if name in old}
    if activation == "topk" or new.get("architecture") == "topk":
        options = old.get("activation_fn_kwargs")
        new["architecture"] = "topk"
        new["k"] = options.get("k") if isinstance(options, dict) else old.get("k")
    if not new.get("normalize_activations"):
        new["normalize_activations"] = "none"
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in arrays.left and not (arrays.left.pop(name) == 1).all():
            raise FormatError(f"{arrays.path} has a {name} other than 1, which Sennit cannot honour.")


def written(weights: Weights) -> tuple[JsonObject, Tensors]:
    """The settings and the tensors of a folder."""
    n_in, n_code = weights.encoder.shape
    if weights.rule == "BatchTopK":
        weights = dataclasses.replace(weights, rule="JumpReLU", k=None, threshold=np.full(n_code, weights.threshold))
    architecture = _architecture_of(weights)
    settings: JsonObject = {"architecture": architecture, "d_in": n_in, "d_sae": n_code}
    if _ARCHITECTURES[architecture].is_transcoder:
        weights = weights.with_center(False)
        settings["d_out"] = len(weights.offset)
    if weights.k is not None:
        settings |= {"k": weights.k, "rescale_acts_by_decoder_norm": False}
    settings |= {
        "apply_b_dec_to_input": weights.center,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "dtype": "float32",
        "device": "cpu",
        "metadata": {"sae_lens_version": _LAYOUT_VERSION, "sae_lens_training_version": None},
    }

    tensors = {"W_enc": weights.encoder, "W_dec": weights.atoms, "b_dec": weights.offset}
    if weights.log_gain is None:
        tensors["b_enc"] = weights.bias
    else:
        tensors["b_gate"] = weights.bias
        tensors["r_mag"] = weights.log_gain
        tensors["b_mag"] = weights.shift + weights.bias * np.exp(weights.log_gain, dtype=float)
    if weights.threshold is not None:
        tensors["threshold"] = weights.threshold
    if weights.skip is not None:
        tensors["W_skip"] = weights.skip.T
    return settings, tensors


def _architecture_of(weights: Weights) -> str:
    names = {architecture: name for name, architecture in _ARCHITECTURES.items()}
    has_skip = weights.skip is not None
    is_square = len(weights.encoder) == len(weights.offset)
    as_transcoder = names.get(_Architecture(weights.rule, is_transcoder=True, has_skip=has_skip))
    if is_square and not has_skip and not (weights.is_transcoder and as_transcoder):
        return names[_Architecture(weights.rule)]
    if as_transcoder:
        return as_transcoder
    obstacle = "a skip" if is_square else "an output of another width"
    raise ValueError(f"The saelens format has no {weights.rule} transcoder with {obstacle}. Use another sparsifier.")
