"""What a folder of SAELens says besides its function: where it hooks, and how it was trained."""

import logging

from sennit.data.hookpoints import Hookpoint
from sennit.files.container import JsonObject
from sennit.unsup.sae.exchange import places
from sennit.unsup.sae.exchange.reading import typed

# SAELens passes over a hook whose name it does not find, and the host's own loss then reads as the autoencoder's.
# It cannot look a list up at all.
NO_HOOK = ["This export has no layer. Set cfg.metadata.hook_name, or export it with --host and --layer."]
# SAELens goes by this to tell which layout a cfg.json has.
_LAYOUT_VERSION = "6.0.0"
_OPTIONS = "model_from_pretrained_kwargs"

_OF_THE_PLACE = {"hook_name", "hook_name_out", "hook_head_index", "hook_head_index_out", "model_class_name", _OPTIONS}
_OF_THE_PLACE |= {"hf_hook_name", "hf_hook_name_out"}
_OF_THE_DATA = {"dataset_path", "seqpos_slice", "exclude_special_tokens", "sequence_separator_token"}
_OF_THE_DATA |= {"disable_concat_sequences"}
_OF_THE_WEIGHTS = {"neuronpedia_id", "sae_lens_training_version", "training_architecture", "training_before_6"}
_OF_THE_WEIGHTS |= {"training_architecture_details"}


def from_before_6(settings: JsonObject) -> JsonObject:
    """The metadata among the settings of those releases, with the options of their training run under one name."""
    renamed = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index"}
    old = {"prepend_bos": True} | {renamed.get(name, name): value for name, value in settings.items()}
    known = {"model_name", "context_size", "prepend_bos", *_OF_THE_PLACE, *_OF_THE_DATA, *_OF_THE_WEIGHTS}
    others = {name: value for name, value in old.items() if name not in known}
    return {name: value for name, value in old.items() if name in known} | {"training_before_6": others}


def hookpoint_in(metadata: JsonObject, *, is_transcoder: bool) -> Hookpoint | None:
    """As much of the place as Sennit has a name for."""
    host, options = typed(metadata, "model_name", str), typed(metadata, _OPTIONS, dict) or {}
    host = host and places.hub_name(host)

    def layer_of(key: str) -> str | None:
        name = typed(metadata, key, str)
        if name and metadata.get("model_class_name") == "AutoModelForCausalLM":
            return name
        return name and places.layer_of_lens_hook(name, host)

    layer = layer_of("hook_name")
    if is_transcoder and layer != f"{layer_of('hook_name_out')}{places.INPUT}":
        layer = None
    is_heads = bool(layer and layer.endswith(".heads"))
    are_heads_changed = options.get("fold_value_biases") or options.get("refactor_factored_attn_matrices")
    if metadata.get("hook_head_index") is not None or (is_heads and are_heads_changed):
        layer = None
    if not (host or layer):
        return None
    return Hookpoint(
        host,
        layer,
        context=typed(metadata, "context_size", int),
        prepend_bos=typed(metadata, "prepend_bos", bool),
        centered=bool(options.get("center_writing_weights")) and not is_heads,
    )


def written(kept: JsonObject, point: Hookpoint | None, *, is_transcoder: bool, is_unchanged: bool) -> JsonObject:
    """The metadata that a model came with, less what is no longer true, and with what its hookpoint now says."""
    before, point = hookpoint_in(kept, is_transcoder=is_transcoder) or Hookpoint(), point or Hookpoint()
    stale = set() if is_unchanged else _OF_THE_WEIGHTS | _OF_THE_DATA
    facts: JsonObject = {"context_size": point.context, "prepend_bos": point.prepend_bos}
    if point.host and point.host != before.host:
        facts["model_name"] = places.lens_name(point.host)
    if point.layer and (point.layer, point.centered) != (before.layer, before.centered):
        stale = stale | _OF_THE_PLACE
        facts |= _place(point, is_transcoder)
    metadata = {"sae_lens_version": _LAYOUT_VERSION, "sae_lens_training_version": None}
    metadata |= {name: value for name, value in kept.items() if name not in stale}
    metadata |= {name: value for name, value in facts.items() if value is not None}
    major = str(metadata["sae_lens_version"]).partition(".")[0]
    if not (major.isdigit() and int(major) >= 6):
        metadata["sae_lens_version"] = _LAYOUT_VERSION
    return metadata | {"hook_name": metadata.get("hook_name") or NO_HOOK}


def _place(point: Hookpoint, is_transcoder: bool) -> JsonObject:
    end = places.output_of(point) if is_transcoder else point
    hook, hook_out = places.lens_hook(point), end and places.lens_hook(end)
    if hook and hook_out:
        options = {"center_writing_weights": point.centered}
        if hook.endswith("hook_z"):
            options["fold_value_biases"] = False
        facts = {"hook_name": hook, "model_class_name": "TransformerBridge", _OPTIONS: options}
        return facts | {"hook_name_out": hook_out if is_transcoder else None}
    if not is_transcoder and not point.centered and (path := places.whole_path(point)):
        return {"hook_name": path, "model_class_name": "AutoModelForCausalLM", _OPTIONS: {}}
    logging.getLogger("sennit").warning(
        f"SAELens has no name for this use of layer {point.layer}, so it cannot hook it."
    )
    return {}
