"""The format of SAELens."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sennit.core.param import Param, State
from sennit.core.surgery import replace
from sennit.files.container import FormatError, JsonObject, Tensors
from sennit.unsup.sae.exchange.reading import Arrays, Settings
from sennit.unsup.sae.exchange.weights import Weights
from sennit.unsup.sae.sparsifiers import BatchTopK, Gated, JumpReLU, ReLU, Sparsifier, TopK

FILE = "sae_weights.safetensors"
# A BatchTopK that has had this many steps moves its threshold at its slowest rate.
_MANY_UPDATES = 10_000.0


class _Written(NamedTuple):
    """A sparsifier in SAELens's terms: the name of its rule, and its own settings and tensors."""

    rule: str
    settings: JsonObject
    tensors: Tensors


def _read_top_k(settings: Settings, arrays: Arrays, bias: np.ndarray, *, signed: bool = False) -> Sparsifier:
    return TopK(settings.k(100, len(bias)), signed=signed)


def _write_top_k(rule: TopK, bias: np.ndarray) -> _Written:
    settings = {"k": rule.k, "rescale_acts_by_decoder_norm": False}
    return _Written("abstopk" if rule.signed else "topk", settings, {"b_enc": bias})


def _read_batch_top_k(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    rule, threshold = BatchTopK(settings.k(100, len(bias))), arrays.take("topk_threshold")
    rule = replace(rule, "threshold", State(threshold, full_precision=True))
    return replace(rule, "updates", State(_MANY_UPDATES if threshold > 0 else 0.0, full_precision=True))


def _write_batch_top_k(rule: BatchTopK, bias: np.ndarray) -> _Written:
    # SAELens opens its own batchtopk only to train it.
    if not rule.updates.value > 0:
        raise ValueError("A BatchTopK is saved as the threshold that it learns, and has none yet. Train it first.")
    return _Written("jumprelu", {}, {"b_enc": bias, "threshold": np.full(len(bias), _array(rule.threshold))})


def _read_jump_relu(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    if "log_threshold" in arrays.left:  # As SAELens trains it.
        threshold = np.exp(arrays.take("log_threshold", len(bias)))
    else:  # Only positive scores pass, so a threshold below zero acts as zero.
        threshold = arrays.take("threshold", len(bias)).clip(0)
    return replace(JumpReLU(0.0), "threshold", Param(threshold))


def _read_gated(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    log_gain = arrays.take("r_mag", len(bias))
    shift = arrays.take("b_mag", len(bias)) - bias * np.exp(log_gain, dtype=float)
    return replace(replace(Gated(0.0), "log_gain", Param(log_gain)), "shift", Param(_array(shift)))


def _write_gated(rule: Gated, bias: np.ndarray) -> _Written:
    log_gain = _array(rule.log_gain)
    magnitude_bias = _array(rule.shift) + bias * np.exp(log_gain, dtype=float)
    return _Written("gated", {}, {"b_gate": bias, "r_mag": log_gain, "b_mag": magnitude_bias})


# A built-in sparsifier has a row in each of these two. The array that they take is the encoder's bias.
_READERS: dict[str, Callable[[Settings, Arrays, np.ndarray], Sparsifier]] = {
    "standard": lambda *_: ReLU(0.0),
    "topk": _read_top_k,
    "abstopk": lambda *arguments: _read_top_k(*arguments, signed=True),
    "batchtopk": _read_batch_top_k,
    "matryoshka_batchtopk": _read_batch_top_k,
    "jumprelu": _read_jump_relu,
    "gated": _read_gated,
}
_WRITERS: dict[type, Callable[[Any, np.ndarray], _Written]] = {
    ReLU: lambda _, bias: _Written("standard", {}, {"b_enc": bias}),
    TopK: _write_top_k,
    BatchTopK: _write_batch_top_k,
    JumpReLU: lambda rule, bias: _Written("jumprelu", {}, {"b_enc": bias, "threshold": _array(rule.threshold)}),
    Gated: _write_gated,
}
# The architectures that are transcoders, each with its rule and whether it has a skip.
_TRANSCODERS = {
    f"{prefix}{'skip_' * has_skip}transcoder": (rule, has_skip)
    for rule, prefix in {"standard": "", "topk": "topk_", "jumprelu": "jumprelu_"}.items()
    for has_skip in (False, True)
}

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
    architecture = settings.choice("architecture", [*_READERS, *_TRANSCODERS])
    (rule, has_skip), is_transcoder = (
        _TRANSCODERS.get(architecture, (architecture, False)),
        architecture in _TRANSCODERS,
    )
    n_in, n_code = settings.size("d_in"), settings.size("d_sae")
    n_out = settings.size("d_out", 768) if is_transcoder else n_in
    center = settings.flag("apply_b_dec_to_input", not is_transcoder)
    if center and is_transcoder:
        raise settings.refusal("apply_b_dec_to_input", center, "A transcoder's bias lies in its output's space.")
    settings.choice("normalize_activations", ["none"], "Fold a fixed scale into the weights in SAELens first.")
    settings.choice("reshape_activations", ["none"], 'Set it to "none", and join the heads in your input.')
    rescales = "topk" in rule and settings.flag("rescale_acts_by_decoder_norm", "batchtopk" in rule)
    encoder = arrays.take("W_enc", n_in, n_code)
    bias = arrays.take("b_gate" if rule == "gated" else "b_enc", n_code)
    weights = Weights(
        _READERS[rule](settings, arrays, bias),
        encoder,
        bias,
        arrays.take("W_dec", n_code, n_out),
        arrays.take("b_dec", n_out),
        center=center,
        is_transcoder=is_transcoder,
        skip=arrays.take("W_skip", n_out, n_in).T if has_skip else None,
    )
    settings.finish(_OF_THE_RECORD | _OF_TRAINING)
    return _with_unit_atoms(weights) if rescales else weights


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
    write = _WRITERS.get(type(weights.sparsifier))
    if write is None:
        raise ValueError(
            f"SAELens has no sparsifier {type(weights.sparsifier).__name__}. Keep this model with sn.save."
        )
    architecture = _architecture_of(weights, write(weights.sparsifier, weights.bias).rule)
    settings: JsonObject = {"architecture": architecture, "d_in": n_in, "d_sae": n_code}
    if architecture in _TRANSCODERS:
        weights = weights.with_center(False)
        settings["d_out"] = len(weights.offset)
    own = write(weights.sparsifier, weights.bias)
    settings |= own.settings
    settings |= {
        "apply_b_dec_to_input": weights.center,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "dtype": "float32",
        "device": "cpu",
        "metadata": {"sae_lens_version": _LAYOUT_VERSION, "sae_lens_training_version": None},
    }

    tensors = {"W_enc": weights.encoder, "W_dec": weights.atoms, "b_dec": weights.offset, **own.tensors}
    if weights.skip is not None:
        tensors["W_skip"] = weights.skip.T
    return settings, tensors


def _architecture_of(weights: Weights, rule: str) -> str:
    has_skip = weights.skip is not None
    is_square = len(weights.encoder) == len(weights.offset)
    as_transcoder = next((name for name, kind in _TRANSCODERS.items() if kind == (rule, has_skip)), None)
    if is_square and not has_skip and not (weights.is_transcoder and as_transcoder):
        return rule
    if as_transcoder:
        return as_transcoder
    name, obstacle = type(weights.sparsifier).__name__, "a skip" if is_square else "an output of another width"
    raise ValueError(f"The saelens format has no {name} transcoder with {obstacle}. Use another sparsifier.")


def _array(value: object) -> np.ndarray:
    return np.asarray(value).astype(np.float32)
