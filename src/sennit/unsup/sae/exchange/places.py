"""What TransformerLens and sparsify call a host and its layers. Nothing here opens the host, or asks the hub."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from sennit.core.surgery import replace
from sennit.data.hookpoints import Hookpoint

INPUT = ":input"
_PATH = re.compile(r"\w+(\.\w+)*", re.ASCII)
_ROOTS = r"(?:transformer|model|gpt_neox|bert)\."
_BLOCKS = r"(?:h|layers|blocks|decoder\.layers|encoder\.layers?|language_model\.layers)\."
_IN_A_BLOCK = re.compile(rf"(?:(?:{_ROOTS})?{_BLOCKS})?(\d+)(?:\.(.+))?")
_ATTENTIONS = ("attn", "self_attn", "attention")

# TransformerLens's short names, as patterns of whole names, and the names that they have on the hub.
_HUB_NAMES = {
    "gpt2(-small)?": "openai-community/gpt2",
    "gpt2-(medium|large|xl)": r"openai-community/\g<0>",
    "distill?-?gpt2|gpt2-xs": "distilbert/distilgpt2",
    r"(pythia-\d|gpt-neox?-\d|gpt-j-\d).*": r"EleutherAI/\g<0>",
    "(med)?gemma-.*": r"google/\g<0>",
    r"opt-\d.*": r"facebook/\g<0>",
    "bloom-.*": r"bigscience/\g<0>",
    "bert-(base|large)-.*": r"google-bert/\g<0>",
    "phi-(1|1_5|2|4)": r"microsoft/\g<0>",
    r"qwen(\d[\d.]*-[\d.]+)b": r"Qwen/Qwen\1B",
    r"qwen(\d[\d.]*-[\d.]+)b-instruct": r"Qwen/Qwen\1B-Instruct",
    r"Llama-2-\d+b(-chat)?": r"meta-llama/\g<0>-hf",
    "mistral-7b": "mistralai/Mistral-7B-v0.1",
    "mistral-7b-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    r"tiny-stories-(\d+M)": r"roneneldan/TinyStories-\1",
    "tiny-stories-1L-21M": "roneneldan/TinyStories-1Layer-21M",
    "tiny-stories-2L-33M": "roneneldan/TinyStories-2Layers-33M",
}


class _Family(NamedTuple):
    """The paths of a kind of host. `attn_out` and `mlp_out` are the last modules before the residual stream."""

    root: str = "model"
    blocks: str = "layers"
    attention: str = "self_attn"
    attn_out: str = "attn"
    mlp_out: str = "mlp"


# By a pattern in the host's name, or in the `model_type` of its folder. Any other host is taken to be like Llama.
_FAMILIES = {
    "pythia|neox": _Family("gpt_neox", attention="attention"),
    "gpt-?[2j]|gpt[-_](neo|bigcode)|tinystories": _Family("transformer", "h", "attn"),
    "bloom|falcon": _Family("transformer", "h", "self_attention"),
    r"\bopt\b": _Family(blocks="decoder.layers"),
    "bert|dinov2": _Family("", "encoder.layer", "attention"),
    r"gemma-?[2-4](?!b)|olmo-?[23](?!b)": _Family(
        attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm"
    ),
}


def hub_name(name: str) -> str:
    """A host that TransformerLens knows by this name, as the hub knows it."""
    matches = ((re.fullmatch(short, name), full) for short, full in _HUB_NAMES.items())
    return next((match.expand(full) for match, full in matches if match), name)


def lens_name(host: str) -> str:
    """TransformerLens takes the hub's names, but lists GPT-2 under those that it had before it had an owner."""
    return re.sub("^(openai-community/(?=gpt2)|distilbert/(?=distilgpt2$))", "", host)


def require_layer(layer: str) -> None:
    """Refuse what cannot be the name of one layer."""
    if not _PATH.fullmatch(layer.removesuffix(INPUT)):
        raise ValueError(f"`layer=` must be a block's number, a part such as 3.mlp, or a module's path, not {layer!r}.")


def is_block_path(name: str) -> bool:
    """Whether a folder's name is, beyond doubt, the path of a module."""
    return name == "embed_tokens" or bool(re.fullmatch(rf"{_BLOCKS}\d+(\.\w+)*", name, re.ASCII))


def lens_hook(point: Hookpoint) -> str | None:
    """TransformerLens's name for the layer, if it has one."""
    found = _IN_A_BLOCK.fullmatch(str(point.layer).removesuffix(INPUT))
    if not found:
        return None
    part = ("attn" if found[2] in _ATTENTIONS else found[2] or "") + INPUT * str(point.layer).endswith(INPUT)
    hook = _lens_hooks(point.host).get(part)
    return hook and f"blocks.{int(found[1])}.{hook}"


def layer_of_lens_hook(name: str, host: str | None) -> str | None:
    """The layer that TransformerLens calls so, if it is what leaves a module or goes into one."""
    found = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    parts = {
        "hook_in": INPUT,
        "hook_out": "",
        "attn.o.hook_in": "heads",
        "attn.hook_out": "attn",
        "mlp.hook_out": "mlp",
    }
    parts |= {hook: part for part, hook in _lens_hooks(host).items()}
    if not found or found[2] not in parts:
        return None
    part = parts[found[2]]
    return found[1] + (part if part in ("", INPUT) else f".{part}")


def module_path(point: Hookpoint) -> str | None:
    """The path, in the base model, of the module whose output the layer is. None if it is no module's."""
    layer, family = str(point.layer), _family(point.host)
    found = _IN_A_BLOCK.fullmatch(layer.removesuffix(INPUT))
    if found and found[2] == "heads":
        return None
    path = point.module or re.sub(f"^{re.escape(point.root) + '[.]' if point.root else _ROOTS}", "", layer)
    path = path.removesuffix(INPUT)
    if found and path[0].isdigit():
        part = family.attention if found[2] == "attn" else found[2]
        path = f"{family.blocks}.{int(found[1])}" + (f".{part}" if part else "")
    if layer.endswith(INPUT):  # What goes into a block is what left the one before.
        if not found or found[2] or not int(found[1]):
            return None
        path = f"{path.rpartition('.')[0]}.{int(found[1]) - 1}"
    return path if _PATH.fullmatch(path) else None


def whole_path(point: Hookpoint) -> str | None:
    """`module_path`, from the top of the host with its head."""
    path, root = module_path(point), _family(point.host).root if point.root is None else point.root
    return f"{root}.{path}" if root and path else path


def output_of(point: Hookpoint) -> Hookpoint | None:
    """Where a transcoder's output belongs: at the end of the module whose input it takes."""
    if not str(point.layer).endswith(INPUT):
        return None
    return replace(point, "layer", str(point.layer).removesuffix(INPUT))


def _lens_hooks(host: str | None) -> dict[str, str]:
    family = _family(host)
    hooks = {"": "hook_resid_post", INPUT: "hook_resid_pre", "heads": "attn.hook_z", f"mlp{INPUT}": "mlp.hook_in"}
    # Where a normalisation follows these parts, their usual names stand for what leaves that.
    hooks |= {"attn": "attn.hook_out", "mlp": "mlp.hook_out"}
    return hooks | {family.attn_out: "hook_attn_out", family.mlp_out: "hook_mlp_out"}


def _family(host: str | None) -> _Family:
    try:
        name = str(json.loads(Path(str(host), "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        name = Path(host or "").name
    return next((family for pattern, family in _FAMILIES.items() if re.search(pattern, name, re.I)), _Family())
