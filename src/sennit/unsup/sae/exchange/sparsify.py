"""The format of EleutherAI's sparsify."""

import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sennit.data.hookpoints import Hookpoint
from sennit.files.container import JsonObject
from sennit.unsup.sae.exchange import places
from sennit.unsup.sae.exchange.reading import Arrays, Settings, notes_in, typed
from sennit.unsup.sae.exchange.weights import Contents, Weights
from sennit.unsup.sae.sparse_codes import Scores, SparseCodes
from sennit.unsup.sae.sparsifiers import Sparsifier, TopK

FORMAT = "sparsify"
FILE = "sae.safetensors"
RUN_FILE = "config.json"

# With `multi_topk`, sparsify's forward pass gives the codes and the output of this many times k units.
_MULTIPLE = 4
_OF_THE_PLACE = ("model", "revision", "ctx_len")


class GroupMax(Sparsifier):
    """Cut the units into k equal groups, and keep the largest score of each if it is positive."""

    def __init__(self, k: int) -> None:
        self.k = k

    def select(self, scores: Scores) -> SparseCodes:
        rows, n_code = scores.shape
        size = n_code // self.k
        units = scores.matrix.reshape(rows, self.k, size).argmax(2) + jnp.arange(0, n_code, size)[None]
        entries = scores.at(jnp.arange(rows)[:, None], units)
        return entries.with_values(jax.nn.relu(entries.values))


def read(settings: Settings, arrays: Arrays) -> Weights:
    """What a folder holds. An absent setting has sparsify's default."""
    kept = dict(settings.left)
    width = settings.size("d_in")
    by_expansion = width * settings.size("expansion_factor", 32, least=0)
    n_code = settings.size("num_latents", 0, least=0) or by_expansion
    if settings.flag("signed", False):  # Early releases wrote this.
        raise settings.refusal("signed", True, "Today's sparsify has no such rule either.")
    is_transcoder = settings.flag("transcode", False)
    has_skip = settings.flag("skip_connection", False)
    rule = _rule(settings, n_code, has_skip)
    settings.finish({"normalize_decoder"})
    module, run = _module_and_run(settings.path.parent)
    return Weights(
        rule,
        arrays.take("encoder.weight", n_code, width).T,
        arrays.take("encoder.bias", n_code),
        arrays.take("W_dec", n_code, width),
        arrays.take("b_dec", width),
        center=not is_transcoder,
        is_transcoder=is_transcoder,
        skip=arrays.take("W_skip", width, width).T if has_skip else None,
        hookpoint=_hookpoint(module, run, is_transcoder),
    ).keeping(FORMAT, {"settings": kept, "run": run})


def _rule(settings: Settings, n_code: int, has_skip: bool) -> Sparsifier:
    k, is_grouped = settings.k(32, n_code), settings.choice("activation", ["topk", "groupmax"]) == "groupmax"
    if settings.flag("multi_topk", False):
        if has_skip:
            raise settings.refusal("multi_topk", True, "sparsify would leave the skip out. Set it to false.")
        if _MULTIPLE * k > n_code:
            raise settings.refusal("multi_topk", True, f"It takes {_MULTIPLE * k} units, and there are {n_code}.")
        return TopK(_MULTIPLE * k)
    if is_grouped and n_code % k:
        raise settings.refusal("k", k, f"{n_code} units do not make that many equal groups.")
    return GroupMax(k) if is_grouped else TopK(k)


def _module_and_run(folder: Path) -> tuple[str | None, JsonObject]:
    """A run's folder holds its settings, and a folder named after each module, which may hold one for each seed."""
    folder = folder.resolve()
    own = notes_in(folder / RUN_FILE)
    if "sae" in own and len(modules := typed(own, "hookpoints", list) or []) <= 1:
        return next(map(str, modules), None), own
    if re.fullmatch(r"seed\d+", folder.name):
        folder = folder.parent
    run = notes_in(folder.parent / RUN_FILE)
    if folder.name in (typed(run, "hookpoints", list) or []) or places.is_block_path(folder.name):
        return folder.name, run if {"sae", "model"} & run.keys() else {}
    return None, {}


def _hookpoint(module: str | None, run: JsonObject, is_transcoder: bool) -> Hookpoint | None:
    host, layer = typed(run, "model", str), module and module + places.INPUT * is_transcoder
    return Hookpoint(host, layer, module=module, context=typed(run, "ctx_len", int)) if host or layer else None


def written(weights: Weights) -> Contents:
    """What a folder is to hold."""
    n_in, n_code = weights.encoder.shape
    n_out = len(weights.offset)
    rule = weights.sparsifier
    if not (type(rule) is GroupMax or (type(rule) is TopK and not rule.signed)):
        name = "top-k by magnitude" if type(rule) is TopK else type(rule).__name__
        raise ValueError(f"The sparsify format holds only TopK, but this model has {name}. Use saelens.")
    if n_in != n_out:
        raise ValueError(
            f"The sparsify format needs an output as wide as the input, but they have {n_out} and {n_in} features. "
            "Use saelens."
        )
    if weights.row_scaling is not None:
        raise ValueError(f"The sparsify format cannot scale each row by {weights.row_scaling.kind}. Use saelens.")
    kept, is_unchanged = weights.kept(FORMAT)
    weights = weights.with_center(not weights.is_transcoder)
    settings = {
        "d_in": n_in,
        "num_latents": n_code,
        "activation": "topk" if type(rule) is TopK else "groupmax",
        "k": rule.k,
        "transcode": weights.is_transcoder,
        "skip_connection": weights.skip is not None,
        # Otherwise further training would begin by rescaling the atoms, which changes the output.
        "normalize_decoder": bool(np.allclose(np.linalg.norm(weights.atoms, axis=1), 1, atol=1e-4)),
    }
    if is_unchanged:
        settings = kept["settings"]
    tensors = {
        "encoder.weight": weights.encoder.T,
        "encoder.bias": weights.bias,
        "W_dec": weights.atoms,
        "b_dec": weights.offset,
    }
    if weights.skip is not None:
        tensors["W_skip"] = weights.skip.T
    point, run = weights.hookpoint or Hookpoint(), kept.get("run", {})
    if not (point.host or point.layer):
        return Contents(settings, tensors)
    module = _module_of(point, weights.is_transcoder)
    run = {name: value for name, value in run.items() if is_unchanged or name in _OF_THE_PLACE}
    if point.host not in (None, run.get("model")):
        run.pop("revision", None)
    run |= {name: value for name, value in {"model": point.host, "ctx_len": point.context}.items() if value}
    run.setdefault("sae", {name: value for name, value in settings.items() if name != "d_in"})
    run["hookpoints"] = [module] if module else []
    if "layers" in run:  # sparsify takes these or hookpoints, and saves both.
        run |= {"layers": [], "layer_stride": 1}
    return Contents(settings, tensors, {RUN_FILE: run}, module)


def _module_of(point: Hookpoint, is_transcoder: bool) -> str | None:
    end = places.output_of(point) if is_transcoder else point
    module = places.module_path(end) if end and point.layer and not point.centered else None
    if point.layer and not module:
        logging.getLogger("sennit").warning(
            f"sparsify has no name for this use of layer {point.layer}, so none is saved."
        )
    return module
