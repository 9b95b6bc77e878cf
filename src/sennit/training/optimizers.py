"""Fitting any Optax optimiser to a model: it sees each trained parameter once, and gets the arguments it needs."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.constants import Constant
from sennit.core.errors import TieError
from sennit.core.gradient_trees import gradient_tree, substituted
from sennit.core.layout import Layout, Node, Site
from sennit.core.maps import merged_values
from sennit.core.paths import Where
from sennit.core.traversal import KEEP, Flat, flatten, unflatten
from sennit.core.types import PyTree
from sennit.core.views import apply_view, invert
from sennit.training.curvature import Curvature


class Trainables:
    """Converts between the values of some slots and the model-shaped tree that an optimiser works on.

    The tree has None for everything else, so masks and labels can be written against the model's own paths.
    """

    def __init__(self, layout: Layout, where: Where = None) -> None:
        self.layout = layout
        self.indices = layout.trainable(where)
        self._order = jax.tree.leaves(self.tree(range(len(self.indices))))

    def tree(self, values: Sequence[Any]) -> PyTree:
        layout = self.layout
        arrays = substituted([None] * len(layout.slots), self.indices, values)
        if layout.is_module:
            return unflatten(layout, arrays)

        # Outside a module JAX would see a tie twice, and a constant as a leaf.
        def once(path: str, node: Node, in_module: bool) -> Any:
            if isinstance(node, Constant):
                return KEEP if in_module else None
            if not isinstance(node, Site):
                return KEEP
            if path != layout.paths[node.slot]:
                return None
            return arrays[node.slot] if node.bare else KEEP

        return Flat.of(layout, arrays).build(once)

    def values(self, tree: PyTree) -> list[jax.Array]:
        return substituted(self._order, self._order, jax.tree.leaves(tree))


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
        self._whole = _for_a_trainer(_taking_extra_arguments(optimizer))
        followers = [] if curvature is None else [curvature.transformation()]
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
        """`extra` holds the loss's `value`, its `value_fn`, and the `diagonal_fn` of a `Curvature`."""
        return self._whole.update(_uphill(gradients), state, params, **extra)

    def own_state(self, state: Any) -> optax.OptState:
        """The part of the state that belongs to the user's optimiser."""
        for _ in range(self._depth):
            state, _ = state
        return state

    def skips_bad_steps(self, state: optax.OptState) -> bool:
        """Whether the user has chosen an optimiser that passes over gradients that are not finite."""
        return any(map(_is_of_a_skipping_optimiser, jax.tree.leaves(state, _is_of_a_skipping_optimiser)))

    def needs_each_example(self, state: optax.OptState) -> bool:
        """Whether the optimiser takes a gradient for each example, along a first axis."""
        return _holds(state, optax.contrib.DifferentiallyPrivateAggregateState)


def trainable_only(optimizer: optax.GradientTransformation, where: Where = None) -> optax.GradientTransformation:
    """For hand-written loops: keep an optimiser off frozen parameters and `State`, weight decay included.

    Args:
        optimizer: Any Optax optimiser.
        where: Update only these paths.

    Returns:
        An optimiser that takes the whole model, and gives zero updates for all that is not trained.

    Example:
        >>> model = sn.freeze(sn.Dense(2, 2), "weight")
        >>> optimizer = sn.trainable_only(optax.adamw(0.1, weight_decay=0.5))
        >>> gradients = jax.tree.map(jnp.ones_like, model)
        >>> updates, _ = optimizer.update(gradients, optimizer.init(model), model)
        >>> bool(updates.weight.any()), bool(updates.bias.all())
        (False, True)
    """
    inner = _taking_extra_arguments(optimizer)

    def init(model: PyTree) -> optax.OptState:
        flat = flatten(model)
        part = Trainables(flat.layout, where)
        state = inner.init(part.tree([flat.cells[index].array for index in part.indices]))
        if _holds(state, optax.LookaheadState):
            raise ValueError("Put trainable_only inside lookahead: optax.lookahead(sn.trainable_only(optimizer), ...).")
        return state, _ties(flat.layout)  # The ties ride along as the keys of a dict with no leaves.

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, optax.OptState]:
        # The parameters say what is tied and frozen; a gradient from plain JAX may have forgotten.
        flat = flatten(updates if params is None else params)
        layout, arrays = flat.layout, flat.arrays
        part = Trainables(layout, where)
        state, ties = state
        if lost := ties.keys() - _ties(layout).keys():
            raise TieError(f"Plain JAX has untied {min(lost)}. Wrap the model in sn.Adopt, which keeps its ties.")

        def narrowed(tree: PyTree) -> PyTree:
            shown = merged_values(layout, tree, part.indices, None)
            return part.tree([apply_view(v, invert(layout.view(i))) for i, v in zip(part.indices, shown)])

        def taking_the_part(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda tree, *args, **kwargs: function(
                unflatten(layout, substituted(arrays, part.indices, part.values(tree))), *args, **kwargs
            )

        extra |= {name: taking_the_part(extra[name]) for name in ("value_fn", "obj_fn", "grad_fn") if extra.get(name)}
        if "grad" in extra:
            extra["grad"] = narrowed(extra["grad"])
        if grad_fn := extra.get("grad_fn"):
            extra["grad_fn"] = lambda *args: narrowed(grad_fn(*args))
        steps, state = inner.update(narrowed(updates), state, None if params is None else narrowed(params), **extra)
        return gradient_tree(layout, arrays, part.indices, part.values(steps)), (state, ties)

    return optax.GradientTransformationExtraArgs(init, update)


def _ties(layout: Layout) -> dict[str, None]:
    return {" and ".join(path for path, _ in uses): None for uses in layout.uses if len(uses) > 1}


def _holds(state: optax.OptState, kind: type) -> bool:
    """Optax's optimisers are closures, so only their states show what they are made of."""
    return any(isinstance(part, kind) for part in jax.tree.leaves(state, lambda part: isinstance(part, kind)))


def _uphill(gradients: PyTree) -> PyTree:
    """JAX's gradient of a complex parameter is the conjugate of the uphill direction."""
    return jax.tree.map(lambda gradient: gradient.conj(), gradients)


def _is_of_a_skipping_optimiser(state: object) -> bool:
    if isinstance(state, optax.MultiStepsState):
        return isinstance(state.skip_state, dict) and "should_skip" in state.skip_state
    return isinstance(state, optax.ApplyIfFiniteState | optax.ZeroNansState)


def _taking_extra_arguments(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The optimiser, made to pass over the extra arguments that it does not take."""
    parameters = inspect.signature(optimizer.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # `optax.MultiSteps` passes extra arguments on, but is not of the class by which Optax would know that.
    is_multi_steps = isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps)
    passes_all = takes_any and (is_multi_steps or type(optimizer) is not optax.GradientTransformation)
    names = list(parameters)[3:]

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, optax.OptState]:
        taken = extra if passes_all else {name: extra[name] for name in names if name in extra}
        return optimizer.update(updates, state, params, **taken)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


class LookaheadState(NamedTuple):
    """The state of `optax.lookahead`, and its slow weights. The model holds the fast ones."""

    inner: optax.OptState
    slow: PyTree


def _for_a_trainer(optimizer: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Do for an optimiser what Optax asks of a hand-written loop, given the loss's `value` and `value_fn`."""

    def init(params: PyTree) -> optax.OptState:
        def is_wanted(record: logging.LogRecord) -> bool:  # Lookahead says that it is given only the fast weights.
            return "lookahead init" not in record.getMessage()

        logging.getLogger("absl").addFilter(is_wanted)
        try:
            state = optimizer.init(params)
        finally:
            logging.getLogger("absl").removeFilter(is_wanted)
        return LookaheadState(state, params) if _holds(state, optax.LookaheadState) else state

    def update(updates: PyTree, state: Any, params: PyTree = None, **given: Any) -> tuple[PyTree, optax.OptState]:
        extra = _extra_arguments(state, updates, given["value"], given["value_fn"])
        if isinstance(state, LookaheadState):
            steps, new_state = _look_ahead(optimizer, updates, state, params, extra)
        else:
            steps, new_state = optimizer.update(updates, state, params, **extra)
        if _shapes((steps, new_state)) != _shapes((params, state)):
            raise ValueError(
                "The optimiser's updates are not shaped like the parameters, or its state has changed shape. "
                "Any dpsgd or differentially_private_aggregate in it must come first, and get every gradient."
            )
        return steps, new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _extra_arguments(
    state: optax.OptState, gradients: PyTree, value: jax.Array, value_fn: Callable[[PyTree], jax.Array]
) -> dict[str, Any]:
    """A chain hands each argument to all its parts, and SAM and the line searches refuse those they do not know."""
    if _holds(state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: _uphill(jax.grad(value_fn)(params))}
    extra = {"value": value, "grad": gradients, "value_fn": value_fn}
    if _holds(state, optax.contrib.SophiaState) or _holds(state, optax.contrib.HutchinsonState):
        extra["obj_fn"] = value_fn
    return extra


def _look_ahead(
    optimizer: optax.GradientTransformationExtraArgs,
    gradients: PyTree,
    state: LookaheadState,
    fast: PyTree,
    extra: dict[str, Any],
) -> tuple[PyTree, LookaheadState]:
    both: Any
    try:
        both, inner = optimizer.update(gradients, state.inner, optax.LookaheadParams(fast, state.slow), **extra)
    except Exception as error:
        error.add_note(
            "optax.lookahead takes and gives pairs of fast and slow weights, which Optax's weight decay, masks and "
            "most wrappers cannot handle. Put those inside it: optax.lookahead(optax.chain(...), ...)."
        )
        raise
    return both.fast, LookaheadState(inner, optax.apply_updates(state.slow, both.slow))


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return list(map(jnp.shape, jax.tree.leaves(tree)))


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
