"""Samples from a `Stream` of activations, which pass through a buffer and are never all at hand."""

import functools
import itertools
import logging
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.data.errors import DataError
from sennit.data.streams import Passage, Stream, in_groups
from sennit.unsup.fit import datasets
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.outliers import MOST_OUTLIERS_FITTED, Fence, OutlierUnits
from sennit.unsup.fit.row_samples import one_in_each_stretch
from sennit.unsup.fit.settings import Options, Settings

# Passages are shuffled within stretches of this many rows, of which only the tokens are kept.
_STRETCH_ROWS = 1 << 22
_LEAST_BUFFER_ROWS, _BATCHES_IN_A_BUFFER = 1 << 14, 16
_FEWEST_ROWS, _FEWEST_PASSAGES = 500, 2
_MOST_VALIDATION_ROWS = 1 << 14
_MOST_SPLICED_ROWS = 2500
_PICTURES_CHECKED = 16
_BATCH_SIZE = 512
# The host costs far more than a step, so by default each of its rows is used more than once.
_REUSE = 2
_FEWEST_STEPS = 200


class Buffer:
    """Fills with shuffled passages of a stream, round after round. The layers of one pass share it."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._contents: tuple[list[int], list[jax.Array]] | None = None

    @functools.cached_property
    def first_stretch(self) -> list[Passage]:
        """The passages of which some are held out."""
        stretch = next(in_groups(self.stream.passages(), _STRETCH_ROWS), [])
        rows = sum(passage.length for passage in stretch)
        if rows < _FEWEST_ROWS or len(stretch) < _FEWEST_PASSAGES:
            raise DataError(
                f"{self.stream.name} is too short: it gives {rows:,} tokens in {len(stretch):,} sequences, but "
                f"training and holding out need {_FEWEST_ROWS} in at least {_FEWEST_PASSAGES}."
            )
        return stretch

    @functools.cached_property
    def held_out(self) -> list[Passage]:
        """A tenth of the passages or fewer, spread over the first stretch."""
        stretch = self.first_stretch
        most = max(1, datasets.MOST_HELD_OUT * len(stretch) // sum(passage.length for passage in stretch))
        return [stretch[number] for number in one_in_each_stretch(len(stretch), most)]

    @functools.cached_property
    def beginning(self) -> list[Passage]:
        """The passages that a model is judged on, if this stream is its validation data."""
        if not (passages := next(in_groups(self.stream.passages(), _MOST_VALIDATION_ROWS), None)):
            raise DataError(f"{self.stream.name} gives no tokens.")
        return passages

    @property
    def may_go_on(self) -> bool:
        """Whether the first stretch is long enough for another to follow it."""
        return sum(passage.length for passage in self.first_stretch) > _STRETCH_ROWS // 2

    def count(self, most: float) -> int:
        """How many rows the stream has. The count stops at the first stretch that passes `most`."""
        total = 0
        for stretch in self._stretches():
            if (total := total + sum(passage.length for passage in stretch)) >= most:
                break
        return total

    def rounds(self, left_out: list[Passage], capacity: int, seed: int) -> Iterator[list[Passage]]:
        """The passages of one filling after another, through the stream again and again."""
        skipped = {passage.number for passage in left_out}
        for epoch in itertools.count():
            rng = np.random.default_rng([seed, epoch])
            shuffled = (stretch[at] for stretch in self._stretches() for at in rng.permutation(len(stretch)))
            for passages in in_groups((each for each in shuffled if each.number not in skipped), capacity):
                yield sorted(passages, key=lambda passage: passage.number)

    def rows(self, passages: list[Passage], capacity: int) -> list[jax.Array]:
        """`Stream.read_roughly`, which is not done again for the passages of the last call."""
        numbers = [passage.number for passage in passages]
        if self._contents is None or self._contents[0] != numbers:
            self._contents = None
            self._contents = numbers, self.stream.read_roughly(passages, capacity)
        return self._contents[1]

    @functools.cached_property
    def held_out_rows(self) -> list[np.ndarray]:
        """Of each layer."""
        return list(map(np.asarray, self.stream.read(self.held_out)))

    @functools.cached_property
    def beginning_rows(self) -> list[np.ndarray]:
        """Of each layer."""
        return list(map(np.asarray, self.stream.read(self.beginning)))

    def _stretches(self) -> Iterator[list[Passage]]:
        yield self.first_stretch
        if self.may_go_on:
            yield from itertools.islice(in_groups(self.stream.passages(), _STRETCH_ROWS), 1, None)


class Layer:
    """One layer of a stream, as the data of a run."""

    def __init__(self, buffer: Buffer, index: int = 0) -> None:
        self.buffer = buffer
        self.index = index
        self.hookpoint = buffer.stream.hookpoints[index]

    def options(self) -> Options:
        """What a run records of it, to open it again."""
        point = self.hookpoint
        of_host = {"host": point.host, "layer": point.layer, "context": point.context}
        return {"rows": True, **(of_host if self.buffer.stream.runs_host else {})}


class StreamSampler(Sampler):
    """Each token's row is a sample."""

    kind = "stream"
    foreign_options = (*datasets.IMAGE_OPTIONS, "columns", "exclude", "missing", "target")
    refusal = "{option} has no use for a stream of activations, such as that of {data}."

    def __init__(self, layer: Layer, given: Options) -> None:
        stream = layer.buffer.stream
        several = len(stream.hookpoints) > 1
        super().__init__(f"layer {layer.hookpoint.layer} of {stream.name}" if several else stream.name)
        self.width = stream.widths[layer.index]
        self._layer = layer
        batch_size = given.get("batch_size", _BATCH_SIZE)
        self.defaults = {"model": "topk", "whiten": False, "batch_size": batch_size, "reuse": 1}
        if "steps" not in given:
            reuse, rows = given.get("reuse", _REUSE), layer.buffer.count(math.inf) - self._held_out_rows(given)
            self.defaults |= {"reuse": reuse, "steps": max(_FEWEST_STEPS, reuse * rows // batch_size)}

    def outline(self) -> object:
        if jax.process_count() > 1:
            raise ValueError("A stream trains in one process. For several machines, give them its arrays.")
        return None

    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        return (self.width,)

    def dataset(self, settings: Settings, validation: Sampler | None = None) -> Dataset:
        layer, buffer = self._layer, self._layer.buffer
        if validation and not (isinstance(validation, StreamSampler) and validation.width == self.width):
            raise DataError(f"{validation.name} is no stream of width {self.width}, as {self.name} is.")
        judge = validation._layer if isinstance(validation, StreamSampler) else None
        batches = _Batches(layer, judge, settings)
        passages = next(batches.rounds())
        lengths = np.array([passage.length for passage in passages])
        rows = np.asarray(buffer.rows(passages, batches.capacity)[layer.index])[: lengths.sum()]
        held_out = judge.buffer.beginning_rows[judge.index] if judge else buffer.held_out_rows[layer.index]

        outliers = 0
        if not settings.keep_outliers:
            are_first = np.isin(np.arange(len(rows)), np.cumsum(lengths) - lengths)
            every = math.ceil(len(rows) / datasets.MOST_HELD_OUT) | 1
            fence = Fence.around(rows[::every], by_column=bool(settings.standardize), are_first=are_first[::every])
            is_outlier, is_held_outlier = fence.excludes(rows), fence.excludes(held_out)
            units = OutlierUnits.of(rows[~is_outlier], rows[is_outlier][:MOST_OUTLIERS_FITTED], settings)
            batches.fence, batches.units = fence, units
            rows, held_out, outliers = rows[~is_outlier], held_out[~is_held_outlier], int(is_held_outlier.sum())
            if is_outlier.any():
                logging.getLogger("sennit").info(
                    f"{is_outlier.mean():.1%} of the rows of {self.name} are outliers, far from all the rest. They "
                    + ("get units of their own, and are left out of" if units else "are left out of training,")
                    + " the scale and the variance explained."
                )
        if not len(held_out):
            raise DataError(f"{self.name}: every held-out row is an outlier. Pass `keep_outliers=True`.")
        fitting = np.array(rows[:: math.ceil(len(rows) / datasets.MOST_FITTED)])
        dataset = Dataset(self.name, (self.width,), fitting, held_out, fitting, _checksum(layer), outliers=outliers)
        return dataset._replace(outlier_units=batches.units, stream=batches)

    def _held_out_rows(self, given: Options) -> int:
        return 0 if "validation" in given else sum(passage.length for passage in self._layer.buffer.held_out)


class _Batches:
    """The batch of each step, which depends on nothing but its number and the settings."""

    def __init__(self, layer: Layer, judge: Layer | None, settings: Settings) -> None:
        self.hookpoint = layer.hookpoint
        self.fence: Fence | None = None
        self.units: OutlierUnits | None = None
        self._layer, self._judge, self._settings = layer, judge, settings
        self._left_out = [] if judge else layer.buffer.held_out
        self._reuse = settings.reuse or 1
        self._taken = 0
        wanted = math.ceil(settings.steps * settings.batch_size / self._reuse)
        held = sum(passage.length for passage in self._left_out)
        available = layer.buffer.count(wanted + held) - held
        self.size = min(wanted, available)
        longest = max(passage.length for passage in layer.buffer.first_stretch)
        self.capacity = max(_LEAST_BUFFER_ROWS, _BATCHES_IN_A_BUFFER * settings.batch_size, 4 * longest)

    def rounds(self) -> Iterator[list[Passage]]:
        return self._layer.buffer.rounds(self._left_out, self.capacity, self._settings.seed)

    def __iter__(self) -> Iterator[Any]:
        size, uses = self._settings.batch_size, 0
        for number, passages in enumerate(self.rounds()):
            first = uses // size
            uses += self._reuse * sum(passage.length for passage in passages)
            if uses // size > self._taken:
                yield from self._of_round(number, passages, range(self._taken - first, uses // size - first))

    def host_figures(self, model: Any) -> dict[str, float]:
        layer = self._judge or self._layer
        passages = layer.buffer.beginning if self._judge else layer.buffer.held_out
        if not self._judge:  # A token's logits cost ten times as much as training on it.
            passages = passages[:: math.ceil(sum(passage.length for passage in passages) / _MOST_SPLICED_ROWS)]
        return layer.buffer.stream.figures(layer.index, model, passages)

    def state(self) -> int:
        return self._taken

    def restore(self, taken: int) -> None:
        self._taken = int(taken)

    def _of_round(self, number: int, passages: list[Passage], steps: range) -> Iterator[Any]:
        size, rng = self._settings.batch_size, np.random.default_rng([self._settings.seed, number, 1])
        rows = self._layer.buffer.rows(passages, self.capacity)[self._layer.index]
        is_left_out = np.asarray(_left_out(rows, self.fence, self.units))
        kept = np.flatnonzero(~is_left_out[: sum(passage.length for passage in passages)])
        if not len(kept):
            raise DataError(f"Every row of some sequences of {self._layer.buffer.stream.name} is an outlier.")
        order = np.concatenate([rng.permutation(kept) for _ in range(math.ceil(steps.stop * size / len(kept)))])
        for step in steps:
            self._taken += 1
            yield _batch(rows, order[step * size : (step + 1) * size], self.units)


@jax.jit
@jax.default_matmul_precision("highest")
def _left_out(rows: jax.Array, fence: Fence | None, units: OutlierUnits | None) -> jax.Array:
    if fence is None:
        return jnp.zeros(len(rows), bool)
    return jax.lax.map(lambda row: fence.excludes(_rest(row[None], units))[0], rows, batch_size=256)


@jax.jit
@jax.default_matmul_precision("highest")
def _batch(rows: jax.Array, numbers: np.ndarray, units: OutlierUnits | None) -> jax.Array:
    return _rest(rows[numbers], units)


def _rest(rows: jax.Array, units: OutlierUnits | None) -> jax.Array:
    return rows if units is None else units.rest_of(rows)


def _checksum(layer: Layer) -> int:
    """Of the host's input, since the last bits of its rows differ from one machine to the next."""
    stream, stretch = layer.buffer.stream, layer.buffer.first_stretch
    facts = [layer.hookpoint.layer, len(stretch)]
    if layer.buffer.may_go_on:
        facts.append(sum(file.stat().st_size for file in stream.files if file.is_file()))
    inputs = (passage.tokens for passage in stretch)
    if stretch[0].tokens is None:
        inputs = (
            stream.picture(each.number).pixels for each in stretch[:: math.ceil(len(stretch) / _PICTURES_CHECKED)]
        )
    total = zlib.crc32(repr(facts).encode())
    for values in inputs:
        total = zlib.crc32(np.array(values, np.int32).tobytes(), total)
    return total
