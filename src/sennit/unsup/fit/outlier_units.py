"""Putting `OutlierUnits` into a trained autoencoder, so that it reconstructs outliers in any library."""

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.maps import fmap, ties
from sennit.core.surgery import replace, with_value
from sennit.unsup.fit.outliers import OutlierUnits
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.usage import energies


def with_outlier_units(pipeline: Pipeline, units: OutlierUnits, rows: np.ndarray) -> Pipeline:
    """The model with these for the units that give least of raw `rows`. The others are blind to their directions."""
    has_unit = np.isfinite([units.highest, units.lowest])
    side, axis = np.nonzero(has_unit)
    signs = (1 - 2 * side).astype(np.float32)
    limits = signs * np.array([units.highest, units.lowest])[has_unit]
    places = np.argsort(energies(pipeline, rows), kind="stable")[: len(axis)]
    is_tied = bool(ties(pipeline.model))
    return jax.jit(_with_units, static_argnames="is_tied")(
        pipeline, units, places, axis, signs, limits, is_tied=is_tied
    )


@jax.default_matmul_precision("highest")
def _with_units(
    pipeline: Pipeline,
    units: OutlierUnits,
    places: jax.Array,
    axis: jax.Array,
    signs: jax.Array,
    limits: jax.Array,
    *,
    is_tied: bool,
) -> Pipeline:
    preprocess, model = pipeline.preprocess, pipeline.model
    centres = jnp.broadcast_to(units.centre, units.directions.shape)
    centres, directions = jax.jvp(preprocess.transform, (centres,), (units.directions,))
    (filters,) = jax.vjp(preprocess.directions, directions)[1](units.filters.T)

    encoder, offset = model.encoder.weight.value, model.decoder.bias.value
    centre = filters @ (centres[0] - offset * model.center)
    responses = directions @ encoder
    lengths = jnp.linalg.norm(directions, axis=1)[axis]
    encoder = (encoder - filters.T @ responses).at[:, places].set(((signs * lengths)[:, None] * filters[axis]).T)
    bias = (model.encoder.bias.value + centre @ responses).at[places].set(-lengths * (signs * centre[axis] + limits))
    model = with_value(with_value(model, model.encoder.weight, encoder), model.encoder.bias, bias)
    if is_tied:
        model = with_value(model, model.decoder.bias, offset - (filters @ (offset - centres[0])) @ directions)
    else:
        atoms = model.decoder.weight.value.at[places].set((signs / lengths)[:, None] * directions[axis])
        model = with_value(model, model.decoder.weight, atoms)
    # With no threshold, gain or shift of its own, a unit's code is its score.
    plain = fmap(lambda array: array.at[places].set(0) if array.shape == bias.shape else array, model.sparsifier)
    return replace(pipeline, "model", replace(model, "sparsifier", plain))
