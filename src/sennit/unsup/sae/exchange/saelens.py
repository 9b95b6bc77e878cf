"""The format of SAELens."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sennit.core.param import Param, State
from sennit.core.surgery import replace
from sennit.files.container import FormatError, JsonObject, Tensors
from sennit.unsup.sae.exchange import saelens_metadata
from sennit.unsup.sae.exchange.reading import Arrays, Settings, notes_in, typed
from sennit.unsup.sae.exchange.weights import Contents, Weights
from sennit.unsup.sae.row_scaling import RowScaling
from sennit.unsup.sae.sparsifiers import BatchTopK, Gated, JumpReLU, ReLU, Sparsifier, TopK

FORMAT = "saelens"
FILE = "sae_weights.safetensors"
RUN_FILE = "runner_cfg.json"
# A checkpoint has these beside it, until the end of training folds them into the weights.
_SCALE_FILE = "activation_scaler.json"
_WHITENING_FILE = "activation_whitening.safetensors"
_FIXED_SCALINGS = ("expected_average_only_in", "covariance_whitening")
_ROW_SCALINGS = ("layer_norm", "constant_norm_rescale")
# A BatchTopK that has had this many steps moves its threshold at its slowest rate.
_MANY_UPDATES = 10_000.0


class _Written(NamedTuple):
    """A sparsifier in SAELens's terms: the name of its rule, and its settings and tensors, and how it is trained."""

    rule: str
    settings: JsonObject
    tensors: Tensors
    training: Mapping[str, Any] = {}


def _read_top_k(settings: Settings, arrays: Arrays, bias: np.ndarray, *, signed: bool = False) -> Sparsifier:
    return TopK(settings.k(100, len(bias)), signed=signed)


def _write_top_k(rule: TopK, bias: np.ndarray) -> _Written:
    settings = {"k": rule.k, "rescale_acts_by_decoder_norm": False}
    return _Written("abstopk" if rule.signed else "topk", settings, {"b_enc": bias})


def _read_batch_top_k(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    return _batch_top_k(settings.k(100, len(bias)), float(arrays.take("topk_threshold")))


def _batch_top_k(k: int, threshold: float) -> Sparsifier:
    rule = replace(BatchTopK(k), "threshold", State(threshold, full_precision=True))
    return replace(rule, "updates", State(_MANY_UPDATES if threshold > 0 else 0.0, full_precision=True))


def _write_batch_top_k(rule: BatchTopK, bias: np.ndarray) -> _Written:
    # SAELens opens its own batchtopk only to train it.
    if not rule.updates.value > 0:
        raise ValueError("A BatchTopK is saved as the threshold that it learns, and has none yet. Train it first.")
    tensors = {"b_enc": bias, "threshold": np.full(len(bias), _array(rule.threshold))}
    return _Written("jumprelu", {}, tensors, {"k": rule.k})


def _read_jump_relu(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    if "log_threshold" in arrays.left:  # As SAELens trains it.
        threshold = np.exp(arrays.take("log_threshold", len(bias)))
    else:  # Only positive scores pass, so a threshold below zero acts as zero.
        threshold = arrays.take("threshold", len(bias)).clip(0)
    return replace(JumpReLU(0.0), "threshold", Param(threshold))


def _write_jump_relu(rule: JumpReLU, bias: np.ndarray) -> _Written:
    training = _coefficient("l0_coefficient", rule.lam, jumprelu_sparsity_loss_mode="step")
    return _Written("jumprelu", {}, {"b_enc": bias, "threshold": _array(rule.threshold)}, training)


def _read_gated(settings: Settings, arrays: Arrays, bias: np.ndarray) -> Sparsifier:
    log_gain = arrays.take("r_mag", len(bias))
    shift = arrays.take("b_mag", len(bias)) - bias * np.exp(log_gain, dtype=float)
    return replace(replace(Gated(0.0), "log_gain", Param(log_gain)), "shift", Param(_array(shift)))


def _write_gated(rule: Gated, bias: np.ndarray) -> _Written:
    log_gain = _array(rule.log_gain)
    magnitude_bias = _array(rule.shift) + bias * np.exp(log_gain, dtype=float)
    tensors = {"b_gate": bias, "r_mag": log_gain, "b_mag": magnitude_bias}
    return _Written("gated", {}, tensors, _coefficient("l1_coefficient", rule.lam))


def _coefficient(name: str, lam: float | None, **others: object) -> JsonObject:
    """SAELens does not halve the squared error, so its coefficient is 2λ."""
    return {name: 2 * lam, **others} if lam else {}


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
    ReLU: lambda rule, bias: _Written("standard", {}, {"b_enc": bias}, _coefficient("l1_coefficient", rule.lam)),
    TopK: _write_top_k,
    BatchTopK: _write_batch_top_k,
    JumpReLU: _write_jump_relu,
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
_KEPT_FROM_BEFORE_6 = ("d_in", "d_sae", "architecture", "apply_b_dec_to_input", "reshape_activations")


def read(settings: Settings, arrays: Arrays) -> Weights:
    """What a folder holds. An absent setting has SAELens's default."""
    if "metadata" not in settings.left and {"hook_name", "hook_point"} & settings.left.keys():
        _update_from_before_6(settings, arrays)
    metadata, run = typed(settings.left, "metadata", dict) or {}, notes_in(settings.path.with_name(RUN_FILE))
    kept = {name: value for name, value in settings.left.items() if name in _OF_TRAINING}
    architecture = settings.choice("architecture", [*_READERS, *_TRANSCODERS])
    rule, has_skip = _TRANSCODERS.get(architecture, (architecture, False))
    is_transcoder = architecture in _TRANSCODERS
    n_in, n_code = settings.size("d_in"), settings.size("d_sae")
    n_out = settings.size("d_out", 768) if is_transcoder else n_in
    center = settings.flag("apply_b_dec_to_input", not is_transcoder)
    if center and is_transcoder:
        raise settings.refusal("apply_b_dec_to_input", center, "A transcoder's bias lies in its output's space.")
    scaling: Any = settings.choice("normalize_activations", ["none", *_ROW_SCALINGS, *_FIXED_SCALINGS])
    reshape = settings.choice("reshape_activations", ["none", "hook_z"])  # Sennit's rows have the heads side by side.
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
        hookpoint=saelens_metadata.hookpoint_in(metadata, is_transcoder=is_transcoder),
        row_scaling=RowScaling(scaling, restores=not is_transcoder) if scaling in _ROW_SCALINGS else None,
    )
    settings.finish(_OF_THE_RECORD | _OF_TRAINING)
    training = (typed(run, "sae", dict) or {}) | (typed(metadata, "training_architecture_details", dict) or {}) | kept
    if training.get("normalize_activations") in _FIXED_SCALINGS and scaling == "none":
        # The coefficient is in units that were folded into the weights, and then forgotten.
        training = {name: value for name, value in training.items() if not name.endswith("_coefficient")}
    weights = _as_trained(_with_unit_atoms(weights) if rescales else weights, metadata, training)
    if scaling in _FIXED_SCALINGS:
        weights = _for_raw_rows(weights, settings, scaling)
    notes = {"metadata": metadata, "training": kept, "reshape": reshape, "run": run}
    return weights.keeping(FORMAT, notes, is_unchanged=scaling not in _FIXED_SCALINGS)


def _as_trained(weights: Weights, metadata: JsonObject, training: JsonObject) -> Weights:
    """With the penalty that made it sparse, if Sennit has the same; or as the `BatchTopK` that it was."""
    rule, name, is_same = weights.sparsifier, "l1_coefficient", training.get("lp_norm", 1) == 1
    if isinstance(rule, JumpReLU):
        k, thresholds = training.get("k"), np.unique(_array(rule.threshold))
        has_one_cutoff = len(thresholds) == 1 and thresholds[0] > 0 and k in range(1, len(weights.bias) + 1)
        if "batchtopk" in str(metadata.get("training_architecture")) and has_one_cutoff:
            return dataclasses.replace(weights, sparsifier=_batch_top_k(int(training["k"]), float(thresholds[0])))
        name, is_same = "l0_coefficient", training.get("jumprelu_sparsity_loss_mode", "step") == "step"
    coefficient = typed(training, name, float) or typed(training, name, int)
    return weights.with_lam(coefficient / 2 if is_same and coefficient and 0 < coefficient < math.inf else None)


def _with_unit_atoms(weights: Weights) -> Weights:
    """`rescale_acts_by_decoder_norm` moves each atom's length into its score."""
    norms = np.linalg.norm(weights.atoms, axis=1)
    atoms = weights.atoms / np.where(norms > 0, norms, 1)[:, None]
    return dataclasses.replace(weights, encoder=weights.encoder * norms, bias=weights.bias * norms, atoms=atoms)


def _for_raw_rows(weights: Weights, settings: Settings, scaling: str) -> Weights:
    """Fold in what SAELens's trainer does to each row before the model sees it, and undoes afterwards."""
    is_whitened = scaling == "covariance_whitening"
    path = settings.path.with_name(_WHITENING_FILE if is_whitened else _SCALE_FILE)
    factor = None if is_whitened else typed(notes_in(path), "scaling_factor", float)
    if weights.is_transcoder or not (path.is_file() if is_whitened else factor and 0 < factor < math.inf):
        reason = f"No {path.name} gives it for this model. Fold it into the weights in SAELens first."
        raise settings.refusal("normalize_activations", scaling, reason)
    if factor:
        scaled = {
            "encoder": weights.encoder * factor,
            "atoms": weights.atoms / factor,
            "offset": weights.offset / factor,
        }
        return dataclasses.replace(weights, **scaled).with_lam_for(1 / factor)
    arrays, width, plain = Arrays(path), len(weights.offset), weights.with_center(False)
    mean = arrays.take("mean", width).astype(float)
    forward, back = (arrays.take(name, width, width).astype(float) for name in ("matrix", "inverse_matrix"))
    encoder = forward @ plain.encoder
    raw = dataclasses.replace(plain, encoder=encoder, bias=plain.bias - mean @ encoder)
    raw = dataclasses.replace(raw, atoms=plain.atoms @ back, offset=plain.offset @ back + mean)
    return raw.with_center(weights.center).with_lam(None)


def _update_from_before_6(settings: Settings, arrays: Arrays) -> None:
    """Those releases wrote every option of the training run, of which only these few bear on the output."""
    old = settings.left
    activation = settings.choice(
        "activation_fn_str" if "activation_fn_str" in old else "activation_fn", ["relu", "topk"]
    )
    settings.left = new = {name: old.pop(name) for name in _KEPT_FROM_BEFORE_6 if name in old}
    options = typed(old, "activation_fn_kwargs", dict) or {}
    if activation == "topk":
        new["architecture"] = "abstopk" if options.get("signed") else "topk"
    if "topk" in str(new.get("architecture")):
        new["k"] = options.get("k", old.get("k"))
        new["rescale_acts_by_decoder_norm"] = old.pop("rescale_acts_by_decoder_norm", False)
    if str(new.get("architecture")) in _TRANSCODERS and "d_out" in old:
        new["d_out"] = old.pop("d_out")
    scaling = old.pop("normalize_activations", None)
    new["normalize_activations"] = _FIXED_SCALINGS[0] if scaling is True else scaling or "none"
    new["metadata"] = saelens_metadata.from_before_6(old)
    new.setdefault("reshape_activations", "hook_z" if "hook_z" in str(new["metadata"].get("hook_name")) else "none")
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in arrays.left and not (arrays.left.pop(name) == 1).all():
            raise FormatError(f"{arrays.path} has a {name} other than 1, which Sennit cannot honour.")


def written(weights: Weights) -> Contents:
    """What a folder is to hold."""
    n_in, n_code = weights.encoder.shape
    write = _WRITERS.get(type(weights.sparsifier))
    if write is None:
        raise ValueError(
            f"SAELens has no sparsifier {type(weights.sparsifier).__name__}. Keep this model with sn.save."
        )
    kept, is_unchanged = weights.kept(FORMAT)
    architecture = _architecture_of(weights, write(weights.sparsifier, weights.bias).rule)
    settings: JsonObject = {"architecture": architecture, "d_in": n_in, "d_sae": n_code}
    if architecture in _TRANSCODERS:
        weights = weights.with_center(False)
        settings["d_out"] = len(weights.offset)
    if weights.row_scaling is not None and weights.row_scaling.restores == (architecture in _TRANSCODERS):
        raise ValueError("SAELens undoes the scaling of each row for every autoencoder, and for no transcoder.")
    own = write(weights.sparsifier, weights.bias)
    metadata = saelens_metadata.written(
        kept.get("metadata", {}), weights.hookpoint, is_transcoder=weights.is_transcoder, is_unchanged=is_unchanged
    )
    training = kept["training"] if is_unchanged else {name: own.training[name] for name in own.training if name != "k"}
    if own.training and not (is_unchanged and {"training_architecture", "training_before_6"} & metadata.keys()):
        metadata["training_architecture"] = "batchtopk" if "k" in own.training else own.rule
        metadata["training_architecture_details"] = dict(own.training)
    hook, reshape = metadata["hook_name"], kept.get("reshape", "none")
    if hook is saelens_metadata.NO_HOOK and reshape == "hook_z":  # SAELens would ask how the name ends.
        metadata["hook_name"] = None
    elif hook != kept.get("metadata", {}).get("hook_name"):
        reshape = "hook_z" if str(hook).endswith("hook_z") else "none"
    settings |= own.settings | training
    settings |= {
        "apply_b_dec_to_input": weights.center,
        "normalize_activations": "none" if weights.row_scaling is None else weights.row_scaling.kind,
        "reshape_activations": reshape,
        "dtype": "float32",
        "device": "cpu",
        "metadata": metadata,
    }

    tensors = {"W_enc": weights.encoder, "W_dec": weights.atoms, "b_dec": weights.offset, **own.tensors}
    if weights.skip is not None:
        tensors["W_skip"] = weights.skip.T
    return Contents(settings, tensors, {RUN_FILE: kept["run"]} if is_unchanged and kept["run"] else {})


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
