"""Encoding and decoding any number of samples with a fitted model, in blocks of one compiled shape."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from sennit.core.surgery import replace
from sennit.data.errors import DataError
from sennit.data.images import Images
from sennit.data.rows import Rows
from sennit.devices.shards import fetched
from sennit.unsup.fit.datasets import name_of
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.patch_samples import grid_blocks
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.scaling import pixel_range
from sennit.unsup.sae.autoencoders import AutoEncoder
from sennit.unsup.sae.sparse_codes import SparseCodes

_MOMENTS_AT_ONCE = 1 << 13


class Encoded(NamedTuple):
    """The codes of some samples, `(n, ...)`, and the squared error of each, which a transcoder does not know.

    The error is over the sample's known cells. It is in the data's units, or in each column's standard deviations if
    the model standardises them.
    """

    codes: np.ndarray | csr_array
    residuals: np.ndarray | None


class Coder:
    """A fitted model, compiled. With `exact`, codes come from the solver in place of the encoder."""

    def __init__(self, pipeline: Pipeline, exact: bool = False) -> None:
        self.pipeline = pipeline
        self._exact = exact
        self._inner = _without_origins(pipeline)
        self._width = math.prod(pipeline.preprocess.sample_shape)
        if pipeline.is_for_signals:
            self.code_shape: tuple[int, ...] = pipeline.model.atoms.shape[-1:]
        else:
            self.code_shape = jax.eval_shape(Pipeline.encode, pipeline, np.zeros((1, self._width), np.float32)).shape[
                1:
            ]
        self._size = rows_at_once(max(self._width, math.prod(self.code_shape)))

    def blocks(self, data: Rows | Images, stride: int | None = None) -> Iterator[Encoded]:
        """The codes of each row, or of each patch on a grid, in order. A signal's say which shapes begin there."""
        shape = self.pipeline.preprocess.sample_shape
        if isinstance(data, Images):
            patches = _warning_of_units(grid_blocks(data, shape, stride), pixel_range(self.pipeline.preprocess))
            return map(self.encode, _in_multiples(patches, self._size))
        if stride:
            raise ValueError(f"`stride=` is for images, but {name_of(data)} is a matrix.")
        _require_width(data, self._width)
        if self.pipeline.is_for_signals:
            return self._signal_blocks(data)
        read = data.__getitem__ if self.pipeline.preprocess.origin is None else data.precise
        return (self.encode(read(slice(first, first + self._size))) for first in range(0, len(data), self._size))

    def encode(self, rows: np.ndarray) -> Encoded:
        """The codes of one raw row or more, `(n, features)`, with NaN for empty cells."""
        parts = [self._encode_block(rows[first : first + self._size]) for first in range(0, len(rows), self._size)]
        if len(parts) == 1:
            return parts[0]
        codes, residuals = zip(*parts)
        if any(isinstance(part, csr_array) for part in codes):
            return Encoded(sparse.vstack(list(map(csr_array, codes)), "csr"), _joined(residuals))
        return Encoded(np.concatenate(codes), _joined(residuals))

    def reconstruct(self, rows: np.ndarray) -> tuple[csr_array, np.ndarray]:
        """The codes of a block of complete rows, and what the model makes of them."""
        x = self.pipeline.preprocess.centered(rows)
        codes, output = fetched(_codes_and_output(self._inner, _padded(x, self._size), None, exact=self._exact))
        return _as_csr(codes)[: len(rows)], self.pipeline.output.uncentered(np.asarray(output)[: len(rows)])

    def entries(self, rows: np.ndarray) -> Iterator[csr_array]:
        """The codes of complete rows, in blocks, of which only one is ever dense."""
        return (self.reconstruct(rows[first : first + self._size])[0] for first in range(0, len(rows), self._size))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The rows that dense codes `(n, atoms)` stand for. A signal's codes need `decoded`."""
        blocks = (_padded(codes[first : first + self._size], self._size) for first in range(0, len(codes), self._size))
        rows = np.concatenate([_decode(self._inner, block) for block in blocks])[: len(codes)]
        return self.pipeline.output.uncentered(rows)

    def decoded(self, data: Rows | Images) -> Iterator[np.ndarray]:
        """A row for each row of codes, in blocks. For a signal, shapes run on from one block into the next."""
        if not isinstance(data, Rows):
            raise DataError(f"{data.name(0)} holds images, not codes.")
        _require_width(data, self.code_shape[-1])
        blocks = (data[first : first + self._size] for first in range(0, len(data), self._size))
        if not self.pipeline.is_for_signals:
            yield from map(self.decode, blocks)
            return
        overlap = len(self.pipeline.model.atoms) - 1
        earlier = np.zeros((overlap, *self.code_shape), np.float32)
        for block in blocks:
            codes = np.concatenate([earlier, block])
            yield self.pipeline.output.uncentered(np.asarray(_decode(self._inner, codes))[overlap : len(codes)])
            earlier = codes[len(block) :]

    def _encode_block(self, rows: np.ndarray) -> Encoded:
        preprocess = self.pipeline.preprocess
        x = np.asarray(preprocess.centered(rows))
        padded, is_unfilled = _padded(x, self._size), np.isnan(x).any(1)
        codes, output = _codes_and_output(self._inner, np.nan_to_num(padded), None, exact=self._exact)
        dense = None if isinstance(codes, SparseCodes) else np.array(codes)[: len(x)]
        output = np.array(output)[: len(x)]
        if is_unfilled.any():  # The model has no Gaussian to fill the cells with, so the solver passes over them.
            solved = _codes_and_output(self._inner, padded, ~np.isnan(padded), exact=True)
            assert dense is not None
            dense[is_unfilled], output[is_unfilled] = (np.asarray(part)[: len(x)][is_unfilled] for part in solved)
        residuals = self._residuals(rows, x, output) if self.pipeline.output is preprocess else None
        return Encoded(_as_csr(codes)[: len(x)] if dense is None else dense, residuals)

    def _signal_blocks(self, rows: Rows) -> Iterator[Encoded]:
        # Each block has a margin of two filters on both sides, so that its codes hardly depend on where it was cut.
        margin = 2 * len(self.pipeline.model.atoms)
        size = min(_MOMENTS_AT_ONCE, max(rows.file_lengths))
        for start, length in zip(np.cumsum([0, *rows.file_lengths]), rows.file_lengths):
            for first in range(0, length, size):
                raw = rows.precise(start + np.arange(first - margin, first + size + margin).clip(0, length - 1))
                x = np.asarray(self.pipeline.preprocess.centered(raw))
                codes, output = _codes_and_output(self._inner, x, None, exact=self._exact)
                own = slice(margin, margin + min(size, length - first))
                yield Encoded(np.asarray(codes)[own], self._residuals(raw, x, np.asarray(output))[own])

    def _residuals(self, raw: np.ndarray, centered: np.ndarray, output: np.ndarray) -> np.ndarray:
        errors = np.where(np.isnan(raw), 0, np.subtract(output, centered, dtype=float))
        if (column_scale := self.pipeline.preprocess.column_scale) is not None:
            errors /= np.asarray(column_scale)
        return np.einsum("ij,ij->i", errors, errors)


def _require_width(rows: Rows, width: int) -> None:
    if rows.shape[1] != width:
        raise DataError(f"{name_of(rows)} has a width of {rows.shape[1]}, but the model takes {width} features.")


def _without_origins(pipeline: Pipeline) -> Pipeline:
    """The model for rows that have been centred on the host."""
    if pipeline.output is not pipeline.preprocess:
        pipeline = replace(pipeline, "target.origin", None)
    return replace(pipeline, "preprocess.origin", None)


@functools.partial(jax.jit, static_argnames="exact")
def _codes_and_output(
    pipeline: Pipeline, x: jax.Array, known: jax.Array | None, *, exact: bool
) -> tuple[SparseCodes | jax.Array, jax.Array]:
    model = pipeline.model
    codes: SparseCodes | jax.Array | None = None
    if exact:
        codes = pipeline.infer(x if known is None else jnp.where(known, x, 0), known=known)
    elif isinstance(model, AutoEncoder):
        codes = model.select(pipeline.prepare(x))
    if codes is None:
        codes = pipeline.encode(x)
    return codes, pipeline.decode(codes, x)


@jax.jit
def _decode(pipeline: Pipeline, codes: jax.Array) -> jax.Array:
    return pipeline.decode(codes)


def _as_csr(codes: SparseCodes | jax.Array) -> csr_array:
    """Codes `(rows, n_code)` without any zeros, and with each row's units in order."""
    if isinstance(codes, SparseCodes):
        rows, units, values = jax.device_get((codes.rows, codes.units, codes.values))
    else:
        dense = np.asarray(codes)
        rows, units = np.divmod(np.flatnonzero(dense != 0), dense.shape[1])
        values = dense[rows, units]
    matrix = csr_array((values.astype(np.float32), (rows, units)), shape=codes.shape)
    matrix.eliminate_zeros()
    return matrix


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return np.pad(rows, [(0, size - len(rows)), (0, 0)], "edge")


def _joined(parts: tuple[np.ndarray | None, ...]) -> np.ndarray | None:
    return None if parts[0] is None else np.concatenate(parts)  # type: ignore[arg-type]


def _in_multiples(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same rows, in blocks whose lengths are multiples of `size`, but for the last."""
    pending = None
    for block in blocks:
        pending = block if pending is None else np.concatenate([pending, block])
        if whole := len(pending) // size * size:
            yield pending[:whole]
            pending = pending[whole:]
    if pending is not None and len(pending):
        yield pending


def _warning_of_units(blocks: Iterable[np.ndarray], usual: float | None) -> Iterator[np.ndarray]:
    """The same blocks, and then a warning if they are of pixels whose range is far from the `usual` one."""
    span = 0.0
    for block in blocks:
        if usual and block.size:
            span = max(span, float(block.max()) - float(block.min()))
        yield block
    if usual and not usual / 10 < span < usual * 10:
        logging.getLogger("sennit").warning(
            f"These pixels span {span:.3g}, but the model's spanned {usual:.3g}. Check the units."
        )
