"""A pipeline's codes as a SciPy matrix, for more rows than their dense codes would fit."""

import jax
import numpy as np
from scipy.sparse import csr_array

from sennit.unsup.fit.pipeline import Pipeline, Preprocessor
from sennit.unsup.fit.transcoder_pipeline import TranscoderPipeline
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.sparse_codes import SparseCodes, is_plain_dense
from sennit.unsup.sae.sparsifiers import TopK


def output_side(pipeline: Pipeline) -> Preprocessor:
    """The preprocessing that the model's output is in the units of."""
    return pipeline.target if isinstance(pipeline, TranscoderPipeline) else pipeline.preprocess


def compact_codes(pipeline: Pipeline, x: jax.Array) -> SparseCodes | jax.Array:
    """The codes of raw rows: as entries where their number is known under `jit`, and otherwise dense."""
    model = pipeline.model
    if type(model) is SparseAutoEncoder and type(model.sparsifier) is TopK and is_plain_dense(model.encoder):
        return model.encode_sparse(pipeline.prepare(x))
    return pipeline.encode(x)


def codes_and_output(pipeline: Pipeline, x: jax.Array) -> tuple[SparseCodes | jax.Array, jax.Array]:
    """`compact_codes`, and the rows that the model makes of them, in raw units."""
    codes = compact_codes(pipeline, x)
    if isinstance(pipeline.model, SparseAutoEncoder):
        return codes, output_side(pipeline)._unscaled(pipeline.model.decode(codes, pipeline.prepare(x)))
    assert not isinstance(codes, SparseCodes)
    return codes, pipeline.decode(codes)


def as_csr(codes: SparseCodes | jax.Array) -> csr_array:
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


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """`size` rows, so that a compiled function meets one shape."""
    return np.pad(rows, [(0, size - len(rows)), (0, 0)], "edge")
