"""The mean of a run's late weights, which is as good as a rate that falls to zero, and needs no last step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

# Step t counts in proportion to about this power of t, so the last tenth of a run has three fifths of the say.
_POWER = 8


class Average(NamedTuple):
    steps: jax.Array
    params: optax.Params


def keep_average() -> optax.GradientTransformation:
    """For the end of an `optax.chain`. It changes no update."""

    def init(params: optax.Params) -> Average:
        return Average(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params))

    def update(updates: optax.Updates, state: Average, params: optax.Params) -> tuple[optax.Updates, Average]:
        share = (_POWER + 1) / (state.steps + _POWER + 1)
        mean = optax.incremental_update(optax.apply_updates(params, updates), state.params, share)
        return updates, Average(state.steps + 1, mean)

    return optax.GradientTransformation(init, update)
