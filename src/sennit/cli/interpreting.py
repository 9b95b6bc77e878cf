"""`sennit capture`, `sennit evaluate` and `sennit steer`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sennit.cli import flags
from sennit.cli.messages import say, show
from sennit.data.folders import is_among
from sennit.devices import cluster
from sennit.files.writing import write_json
from sennit.interpret import jobs, judging, steering
from sennit.unsup.fit.saved_models import files_of_models


def capture(
    host: Annotated[str, Argument(help=flags.HOST_HELP)],
    text: flags.Text,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    layer: Annotated[str, Option(help=f"{flags.LAYER_HELP} 3,6,9 saves each.", show_default=False)] = "",
    context: Annotated[int | None, Option(min=2, help=flags.CONTEXT_HELP, show_default="128")] = None,
    max_tokens: flags.MostTokens = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    device: flags.Device = None,
) -> None:
    """Save a model's activations, to train on them more than once."""
    cluster.keep_to(device)
    options = {"context": context, "device": device, "trust_remote_code": trust_remote_code}
    count = jobs.capture(host, text, layer, out, max_tokens=max_tokens, **options)
    say(f"Wrote the activations of {count:,} tokens to {out}.")


def evaluate(
    model: flags.ModelPath,
    text: flags.Text,
    out: Annotated[Path | None, Option(help="A .json file for the figures.")] = None,
    host: flags.Host = None,
    layer: flags.Layer = None,
    context: Annotated[int | None, Option(min=2, help=flags.CONTEXT_HELP, show_default="the run's")] = None,
    max_tokens: flags.MostTokens = judging.MOST_TOKENS,
    trust_remote_code: flags.TrustRemoteCode = False,
    device: flags.Device = None,
) -> None:
    """Measure a host's loss and KL with an autoencoder spliced in."""
    if out is not None:
        if out.suffix.lower() != ".json" or out.is_dir() or not out.parent.is_dir():
            raise ValueError(f"--out must name a .json file in a folder that exists, got {out}.")
        if is_among(out, [out.parent / name for name in files_of_models(out.parent) if (out.parent / name).exists()]):
            raise ValueError(f"--out {out} would overwrite a file of the model.")
    cluster.keep_to(device)
    options: dict[str, Any] = {"host": host, "layer": layer, "context": context, "device": device}
    most = max_tokens or judging.MOST_TOKENS
    figures = judging.evaluate(model, text, max_tokens=most, trust_remote_code=trust_remote_code, **options)
    show(f"{name:20}{value:{'10,' if isinstance(value, int) else '10.4f'}}" for name, value in figures.items())
    if out is not None:
        write_json(out, figures)
        say(f"Wrote {out}.")


def steer(
    model: flags.ModelPath,
    prompt: Annotated[str, Argument(help="The text to go on from.")],
    unit: Annotated[int, Option(help="The unit to steer with.")],
    strength: Annotated[float, Option(help="Its activation, in its usual peaks. 0 ablates it.")] = 2.0,
    length: Annotated[int, Option(min=1, help="The most tokens to write.")] = 40,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.7,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes the draws.")] = 0,
    text: Annotated[list[Path] | None, Option(metavar="PATH", help="Text to find the peak on, for a peer's.")] = None,
    host: flags.Host = None,
    layer: flags.Layer = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    device: flags.Device = None,
) -> None:
    """Have the host go on from a prompt, without and with one unit's direction added."""
    cluster.keep_to(device)
    writing: dict[str, Any] = {"length": length, "temperature": temperature, "seed": seed, "text": text or None}
    loading: dict[str, Any] = {"host": host, "layer": layer, "device": device, "trust_remote_code": trust_remote_code}
    plain, steered, peak = steering.steer(model, prompt, unit, strength, **writing, **loading)
    change = f"at {strength:g} times its usual peak of {peak:.3g}" if strength else "ablated"
    show(["Without steering:", f"  {prompt}{plain}", f"With unit {unit} {change}:", f"  {prompt}{steered}"])
