"""An autoencoder at work in a live PyTorch model: splicing, steering and ablating."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from sennit.data.streams import in_groups
from sennit.interpret.hosts import Host, torch_and_transformers
from sennit.interpret.inputs import TextInputs
from sennit.interpret.opening import hookpoint_of, open_autoencoder, stream_for
from sennit.interpret.sites import Site
from sennit.interpret.splicing import Edit, through_jax
from sennit.unsup.fit.outliers import Fence
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.usage import usual_peaks

_ROWS_FOR_PEAKS = 1 << 14


class Continuations(NamedTuple):
    """What `steer` returns.

    Attributes:
        plain: What the host writes after the prompt.
        steered: What it writes, with the same random draws, while the unit is held at its new value.
        peak: The unit's usual peak, in which the strength counts.
    """

    plain: str
    steered: str
    peak: float


@contextlib.contextmanager
def attach(
    host: Any,
    run: Any,
    *,
    unit: int | None = None,
    strength: float | None = None,
    layer: str | int | None = None,
    text: Any = None,
) -> Iterator[Any]:
    """Put an autoencoder into a PyTorch model, for as long as the block lasts.

    Without `unit`, the layer's output gives way to its reconstruction, through which no gradient passes. With one, only
    that unit's part of it changes: its direction is added until its activation is `strength` times its usual peak.

    Args:
        host: A model of `transformers`, or a name or a folder to load one from.
        run: A run's folder, a peer's folder, or what `fit`, `load` or `load_sae` returns.
        unit: The unit to steer with.
        strength: How far. 0 ablates the unit.
        layer: By default, the one that the run records.
        text: Some text on which to find the unit's peak. Only a model that `fit` did not make needs it.

    Yields:
        The model.
    """
    pipeline = open_autoencoder(run)
    host, layer, point = hookpoint_of(pipeline, host, layer)
    if (unit is None) != (strength is None):
        raise ValueError("Give both `unit=` and `strength=`, or neither. A strength of 0 ablates the unit.")
    loaded = Host(host)
    edit: Edit = functools.partial(through_jax, Pipeline.__call__, pipeline)
    if unit is not None and strength is not None:
        _require_sound(pipeline, unit, strength)
        edit = _holding(pipeline, unit, strength and strength * _peak(pipeline, unit, loaded, layer, text))
    with Site(loaded, layer, centered=point.centered).hooked(edit):
        yield loaded.model


def steer(
    run: Any,
    prompt: str,
    unit: int,
    strength: float,
    *,
    length: int = 40,
    temperature: float = 0.7,
    seed: int = 0,
    host: Any = None,
    layer: str | int | None = None,
    text: Any = None,
    **loading: Any,
) -> Continuations:
    """Have the host go on from a prompt, without and with one unit's direction added. This is `sennit steer`.

    Args:
        run: As for `attach`.
        prompt: The text to go on from.
        unit: The unit to steer with.
        strength: Its activation, in its usual peaks. 0 ablates it.
        length: The most tokens to write.
        temperature: Of the sampling. 0 always takes the likeliest token.
        seed: Fixes the draws.
        host: By default, the one that the run records.
        layer: Likewise.
        text: As for `attach`.
        **loading: `tokenizer`, `device` and `trust_remote_code`, as for `activations`.

    Returns:
        Both continuations.
    """
    pipeline = open_autoencoder(run)
    host, layer, point = hookpoint_of(pipeline, host, layer)
    _require_sound(pipeline, unit, strength)
    if length < 1 or not 0 <= temperature < math.inf:
        raise ValueError(f"`length=` must be positive and `temperature=` not negative, got {length} and {temperature}.")
    loaded = Host(host, **loading)
    if not loaded.predicts_tokens:
        raise ValueError(f"{loaded.name} does not write text, so it has no continuations to steer.")
    site, inputs = Site(loaded, layer, centered=point.centered), TextInputs(loaded, [], None, point.prepend_bos)
    tokens = inputs.prompt(prompt)
    if not 0 < len(tokens) <= inputs.longest - length:
        raise ValueError(
            f"With `length={length}`, the prompt must have 1 to {inputs.longest - length} tokens, not {len(tokens)}."
        )
    peak = _peak(pipeline, unit, loaded, layer, text)
    with site.hooked(_holding(pipeline, unit, strength * peak)):
        steered = _continuation(loaded, tokens, length, temperature, seed)
    return Continuations(_continuation(loaded, tokens, length, temperature, seed), steered, peak)


def _continuation(host: Host, tokens: list[int], length: int, temperature: float, seed: int) -> str:
    torch, _ = torch_and_transformers()
    prompt = host.tensor(np.array([tokens]))
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"max_new_tokens": length, "max_length": None, "pad_token_id": host.tokenizer.eos_token_id}
    with host.running(), torch.random.fork_rng():
        torch.manual_seed(seed)
        written = host.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0]
    before, after = (host.tokenizer.decode(part, skip_special_tokens=True) for part in (tokens, written))
    return str(after[len(before) :])


def _require_sound(pipeline: Pipeline, unit: int, strength: float) -> None:
    count = pipeline.model.decoder.weight.shape[0]
    if not 0 <= unit < count:
        raise ValueError(f"`unit=` must be from 0 to {count - 1}, got {unit}.")
    if not math.isfinite(strength):
        raise ValueError(f"`strength=` must be a finite number, got {strength}.")


def _peak(pipeline: Pipeline, unit: int, host: Host, layer: str, text: Any) -> float:
    if text is None:
        if pipeline.peaks is None:
            raise ValueError("This autoencoder does not record its units' peaks. Pass `text=`, to find them on.")
        return float(pipeline.peaks.value[unit])
    stream = stream_for(pipeline, text, host=host, layer=layer)
    passages = next(in_groups(stream.passages(), _ROWS_FOR_PEAKS), None)
    if not passages:
        raise ValueError(f"{stream.name} gives no tokens.")
    rows = np.asarray(stream.read(passages)[0])
    return float(usual_peaks(pipeline, rows[~Fence.around(rows).excludes(rows)])[unit])


def _holding(pipeline: Pipeline, unit: int, value: float) -> Edit:
    return lambda tensor: tensor + through_jax(_change, pipeline, tensor, unit, float(value))


def _change(pipeline: Pipeline, rows: jax.Array, unit: jax.Array, value: jax.Array) -> jax.Array:
    codes = pipeline.encode(rows)
    return pipeline.decode(codes.at[:, unit].set(value), rows) - pipeline.decode(codes, rows)
