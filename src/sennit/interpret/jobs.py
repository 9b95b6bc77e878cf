"""The jobs that run a host over a whole text: training on its activations, and saving them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sennit.data.captures import write_capture
from sennit.data.hookpoints import Hookpoint, folder_of_layer
from sennit.data.streams import beginning, lines_of_progress
from sennit.files.run_settings import read_settings
from sennit.interpret.hosts import Host
from sennit.interpret.opening import is_for_a_host
from sennit.interpret.recording import Activations, activations, layer_names, require_present
from sennit.unsup.fit import runs
from sennit.unsup.fit.fitting import fit
from sennit.unsup.fit.saved_models import open_model
from sennit.unsup.fit.settings import IN_MEMORY


def train(
    data: Any = None,
    *,
    host: Any = None,
    layer: str | int | Sequence[str | int] | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """`unsup.fit` on a host's activations, or without a host on `data` itself. This is `sennit train`.

    Args:
        data: The text, as for `activations`. A run that is resumed has its own.
        host: As for `activations`. By default, that of the run that is resumed, or of the autoencoder in `start`.
        layer: Likewise.
        context: Likewise.
        trust_remote_code: Run code that comes with the host.
        **options: The arguments of `unsup.fit`. `validation` is other text.

    Returns:
        What `unsup.fit` returns.
    """
    out = None if options.get("out") is None else Path(options["out"])
    saved = _recorded(out) if out and options.get("resume") else {}
    given = {"data": data, "validation": options.get("validation"), "host": host, "layer": layer, "context": context}
    chosen = saved | {name: value for name, value in given.items() if value is not None}
    start, point = options.get("start") or chosen.get("start"), Hookpoint()
    if start and ("host" in chosen or is_for_a_host(data)):
        point = getattr(open_model(Path(start))[0].model, "hookpoint", None) or point
        chosen = ({"host": point.host} if point.host else {}) | chosen
    if "host" not in chosen:
        if layer is not None or context is not None or trust_remote_code:
            raise ValueError("`layer=`, `context=` and `trust_remote_code=True` are for a host. Pass `host=`.")
        return fit(data, **options)

    if chosen.get("data") is None:
        raise ValueError("A host needs some text, or pictures, to run on. Give them as the data.")
    require_present(chosen["data"])
    loaded = Host(chosen["host"], device=options.get("device"), trust_remote_code=trust_remote_code)
    # An empty name is no layer, so the error lists those that there are.
    layers = layer_names(chosen.get("layer", point.layer or ""))
    context = chosen.get("context", None if loaded.sees_pictures else point.context)
    streams: dict[str, Any] = {
        name: Activations(
            loaded, chosen[name], layers, context=context, prepend_bos=point.prepend_bos, centered=point.centered
        )
        for name in ("data", "validation")
        if name in chosen
    }
    if out and len(layers) == 1 and len(saved.get("layer", ())) > 1:
        options["out"] = folder_of_layer(out, streams["data"].sites[0].layer)
    return fit(**options | streams)


def capture(
    host: Any,
    text: Any,
    layer: str | int | Sequence[str | int],
    out: str | os.PathLike[str],
    *,
    max_tokens: int | None = None,
    **options: Any,
) -> int:
    """Save a host's activations, with their tokens, their mask and where they came from. This is `sennit capture`.

    Args:
        host: As for `activations`.
        text: Likewise.
        layer: Likewise. Several get a folder each inside `out`.
        out: A new or empty folder, which is written whole or not at all. `fit` and `features` take it as data.
        max_tokens: Take the whole sequences within this many tokens, and at least one.
        **options: `context`, `tokenizer`, `device` and `trust_remote_code`, as for `activations`.

    Returns:
        The number of tokens.
    """
    stream = activations(host, text, layer, **options)
    return write_capture(stream, Path(out), beginning(stream, max_tokens), lines_of_progress())


def _recorded(out: Path) -> dict[str, Any]:
    """What the run in `out`, or those of its layers, say of their host and text. Nothing if there was no host."""
    folders = [out, *sorted(folder for folder in out.glob("[!.]*") if folder.is_dir())]
    files = [file for file in map(runs.latest_settings, folders) if file]
    is_one_run = runs.latest_settings(out) is not None
    found = [settings for settings in map(read_settings, files[:1] if is_one_run else files) if "host" in settings]
    if not found:
        return {}
    saved: dict[str, Any] = {name: found[0][name] for name in ("host", "context", "start") if name in found[0]}
    for name in ("data", "validation"):
        if name in found[0] and IN_MEMORY not in found[0][name]:
            saved[name] = list(map(Path, found[0][name]))
    return saved | {"layer": [settings["layer"] for settings in found]}
