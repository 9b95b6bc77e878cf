"""`sennit export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from sennit.cli import flags
from sennit.cli.messages import say
from sennit.data.hookpoints import Hookpoint
from sennit.devices import cluster
from sennit.unsup.fit.saved_models import open_model
from sennit.unsup.sae.exchange.conversion import save_sae


def export(
    model: flags.ModelPath,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Annotated[Literal["saelens", "sparsify"], Option(help="The library that is to load it.")] = "saelens",
    host: flags.Host = None,
    layer: flags.Layer = None,
) -> None:
    """Write an autoencoder for SAELens or sparsify, to take raw rows."""
    cluster.keep_to("cpu")
    pipeline, source = open_model(model)
    save_sae(out, pipeline, format, hookpoint=Hookpoint(host, layer))
    say(f"Wrote {source} to {out}, for {format}.")
    if layer is None and not any(getattr(pipeline.model, name, None) for name in ("hookpoint", "peer")):
        say("It records no layer, so it cannot be hooked into a model. For that, pass `host=` and `layer=`.")
