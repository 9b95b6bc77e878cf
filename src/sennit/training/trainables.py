"""Showing an Optax optimiser the trainable parameters, each once, and nothing else."""

from collections.abc import Sequence
from typing import Any

import jax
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
    inner = optax.with_extra_args_support(optimizer)

    def init(model: PyTree) -> optax.OptState:
        flat = flatten(model)
        part = Trainables(flat.layout, where)
        # The ties ride along as the keys of a dict with no leaves.
        return inner.init(part.tree([flat.cells[index].array for index in part.indices])), _ties(flat.layout)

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
