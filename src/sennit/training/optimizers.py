"""Fitting any Optax optimiser to the trainer."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.types import PyTree
from sennit.training.curvature import Curvature
from sennit.training.trainables import Trainables, trainable_only

__all__ = ["Optimizer", "trainable_only"]


class Optimizer:
    """The user's optimiser, followed by the `Curvature` rule and by the care that half precision needs, if any."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        trained: Trainables,
        dtypes: Sequence[np.dtype],
        curvature: Curvature | None,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"Expected an Optax optimiser such as optax.adam(1e-3), got {optimizer!r}.")
        self._is_lookahead = getattr(optimizer.init, "__qualname__", "").startswith("lookahead.")
        self._whole = _with_slow_weights(optimizer) if self._is_lookahead else _taking_extra_arguments(optimizer)
        followers = [] if curvature is None else [curvature._rates()]
        if any(dtype.itemsize < 4 for dtype in dtypes):
            followers.append(_carrying_rounding(dtypes, trained))
        for follower in followers:
            self._whole = optax.chain(self._whole, follower)
        self._depth = len(followers)

    def init(self, params: PyTree) -> optax.OptState:
        try:
            return self._whole.init(params)
        except Exception as error:
            error.add_note(
                "The optimiser is shown the model with None for all that is not trained, and Optax would call a model "
                "of labels or masks as a function. Give it a function of that tree, such as "
                "`lambda tree: sn.fmap_with_path(lambda path, array: 'label', tree)`."
            )
            raise

    def update(self, gradients: PyTree, state: optax.OptState, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        return self._whole.update(gradients, state, params, **extra)

    def own_state(self, state: Any) -> optax.OptState:
        """The part of the state that belongs to the user's optimiser."""
        for _ in range(self._depth):
            state, _ = state
        return state

    def skips_bad_steps(self, state: optax.OptState) -> bool:
        """Whether the user has chosen an optimiser that passes over gradients that are not finite."""
        return any(map(_is_of_a_skipping_optimiser, jax.tree.leaves(state, _is_of_a_skipping_optimiser)))


def _is_of_a_skipping_optimiser(state: object) -> bool:
    if isinstance(state, optax.MultiStepsState):
        return isinstance(state.skip_state, dict) and "should_skip" in state.skip_state
    return isinstance(state, optax.ApplyIfFiniteState | optax.ZeroNansState)


def _taking_extra_arguments(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optax.MultiSteps` passes extra arguments on, but is not of the class by which Optax would know that."""
    parameters = inspect.signature(optimizer.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        is_marked_plain = type(optimizer) is optax.GradientTransformation
        if not is_marked_plain or isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # type: ignore[arg-type]
    return optax.with_extra_args_support(optimizer)


class LookaheadState(NamedTuple):
    """The state of `optax.lookahead`, and its slow weights. The model holds the fast ones."""

    inner: optax.OptState
    slow: PyTree


def _with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> LookaheadState:
        return LookaheadState(lookahead.init(optax.LookaheadParams(params, params)), params)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, LookaheadState]:
        both: Any
        both, inner = lookahead.update(updates, state.inner, optax.LookaheadParams(params, state.slow))
        return both.fast, LookaheadState(inner, optax.apply_updates(state.slow, both.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def _carrying_rounding(dtypes: Sequence[np.dtype], trained: Trainables) -> optax.GradientTransformation:
    """Keep what a half-precision parameter cannot take of an update, so that small updates still add up."""

    def init(params: PyTree) -> list[jax.Array | None]:
        values = trained.values(params)
        return [jnp.zeros_like(value) if dtype.itemsize < 4 else None for value, dtype in zip(values, dtypes)]

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, list[jax.Array | None]]:
        steps, remainders = trained.values(updates), list(state)
        for index, (value, dtype) in enumerate(zip(trained.values(params), dtypes)):
            if remainders[index] is None:
                continue
            wanted = steps[index] + remainders[index]
            limits = jnp.finfo(dtype)
            # XLA may skip a cast that is undone at once, but not this.
            rounded = jax.lax.reduce_precision(value + wanted, limits.nexp, limits.nmant)
            steps[index] = jnp.where(jnp.isfinite(value), rounded - value, wanted)
            remainders[index] = wanted - steps[index]
        return trained.tree(steps), remainders

    return optax.GradientTransformation(init, update)
