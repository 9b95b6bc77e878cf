"""Showing an Optax optimiser the trainable parameters, each once, and nothing else."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sennit.core.constants import Constant
from sennit.core.errors import TieError
from sennit.core.layout import Layout, Node, Site
from sennit.core.maps import merged_values
from sennit.core.paths import Where
from sennit.core.traversal import KEEP, Flat, flatten, unflatten
from sennit.core.views import apply_view, invert
from sennit.training.gradients import gradient_tree, substituted


class Trainables:
    """Converts between the values of some slots and the model-shaped tree that an optimiser works on.

    The tree has None for everything else, so masks and labels can be written against the model's own paths.
    """

    def __init__(self, layout: Layout, where: Where = None) -> None:
        self.layout, self.indices = layout, layout.trainable(where)
        self._order = jax.tree.leaves(self.tree(range(len(self.indices))))

    def tree(self, values: Sequence[Any]) -> Any:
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
            return None if path != layout.paths[node.slot] else arrays[node.slot] if node.bare else KEEP

        return Flat.of(layout, arrays).build(once)

    def values(self, tree: Any) -> list[Any]:
        return substituted(self._order, self._order, jax.tree.leaves(tree))


def trainable_only(optimizer: optax.GradientTransformation, where: Where = None) -> optax.GradientTransformation:
    """For hand-written loops: `optimizer`, leaving frozen parameters and `State` alone, weight decay included.

    >>> model = sn.freeze(sn.Dense(2, 2), "weight")
    >>> optimizer = sn.trainable_only(optax.adamw(0.1, weight_decay=0.5))
    >>> gradients = jax.tree.map(jnp.ones_like, model)
    >>> updates, _ = optimizer.update(gradients, optimizer.init(model), model)
    >>> bool(updates.weight.any()), bool(updates.bias.all())
    (False, True)
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(model: Any) -> Any:
        flat = flatten(model)
        part = Trainables(flat.layout, where)
        # The ties ride along as the keys of a dict with no leaves.
        return inner.init(part.tree([flat.cells[index].array for index in part.indices])), _ties(flat.layout)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        # The parameters say what is tied and frozen; a gradient from plain JAX may have forgotten.
        flat = flatten(updates if params is None else params)
        layout, arrays = flat.layout, flat.arrays
        part, (state, ties) = Trainables(layout, where), state
        if lost := ties.keys() - _ties(layout).keys():
            raise TieError(f"Plain JAX has untied {min(lost)}. Wrap the model in sn.Adopt, which keeps its ties.")

        def narrowed(tree: Any) -> Any:
            shown = merged_values(layout, tree, part.indices, None)
            return part.tree([apply_view(v, invert(layout.view(i))) for i, v in zip(part.indices, shown)])

        if "grad" in extra:
            extra["grad"] = narrowed(extra["grad"])
        if whole := extra.get("value_fn"):
            extra["value_fn"] = lambda tree, **kwargs: whole(
                unflatten(layout, substituted(arrays, part.indices, part.values(tree))), **kwargs
            )
        steps, state = inner.update(narrowed(updates), state, None if params is None else narrowed(params), **extra)
        return gradient_tree(layout, arrays, part.indices, part.values(steps)), (state, ties)

    return optax.GradientTransformationExtraArgs(init, update)


def _ties(layout: Layout) -> dict[str, None]:
    return {" and ".join(path for path, _ in uses): None for uses in layout.uses if len(uses) > 1}


def carrying_rounding(dtypes: Sequence[Any], part: Trainables) -> optax.GradientTransformation:
    """Keep what a half-precision parameter cannot take of an update, so that small updates still add up."""

    def init(params: Any) -> list[Any]:
        return [jnp.zeros_like(p) if dtype.itemsize < 4 else None for p, dtype in zip(part.values(params), dtypes)]

    def update(updates: Any, remainders: Any, params: Any = None) -> tuple[Any, list[Any]]:
        steps, remainders = part.values(updates), list(remainders)
        for index, (value, dtype) in enumerate(zip(part.values(params), dtypes)):
            if remainders[index] is not None:
                wanted, limits = steps[index] + remainders[index], jnp.finfo(dtype)
                # XLA may skip a cast that is undone at once, but not this.
                rounded = jax.lax.reduce_precision(value + wanted, limits.nexp, limits.nmant)
                steps[index] = jnp.where(jnp.isfinite(value), rounded - value, wanted)
                remainders[index] = wanted - steps[index]
        return part.tree(steps), remainders

    return optax.GradientTransformation(init, update)
