"""`sennit features`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sennit.cli import flags
from sennit.devices import cluster
from sennit.interpret.report import reporting


def features(
    model: flags.ModelPath,
    data: Annotated[list[Path], Argument(help="Text or pictures for the host, or activations, in files or folders.")],
    out: Annotated[Path, Option(help="The page to write, an .html file.")],
    tokens: Annotated[Path | None, Option(metavar="FILE", help="An array's text: .jsonl, .txt or .npy.")] = None,
    target: Annotated[list[Path] | None, Option(metavar="PATH", help="What a transcoder should give.")] = None,
    examples: Annotated[int, Option(min=1, max=100, help="Top examples of each unit.")] = 10,
    context: Annotated[int, Option(min=0, max=100, help="Tokens to show on each side of one.")] = 10,
    keep_outliers: Annotated[bool, Option("--keep-outliers", help="Count rows far from all the rest too.")] = False,
    max_tokens: flags.MostTokens = None,
    host: flags.Host = None,
    layer: flags.Layer = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    rows: Annotated[bool, Option("--rows", hidden=True)] = False,  # It is implied, but users of `train` will type it.
    device: flags.Device = None,
) -> None:
    """Write a page that judges a model and shows what each unit responds to."""
    cluster.keep_to(device)
    reporting.features(
        model,
        data,
        out,
        tokens=tokens,
        target=target,
        examples=examples,
        context=context,
        keep_outliers=keep_outliers,
        max_tokens=max_tokens,
        host=host,
        layer=layer,
        trust_remote_code=trust_remote_code,
        device=device,
    )
