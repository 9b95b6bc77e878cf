"""Modules that only hold other things, so that ties between those survive plain JAX."""

from typing import Any

from sennit.core.layout import Node, Site
from sennit.core.module import Module
from sennit.core.param import variable
from sennit.core.paths import Where
from sennit.core.surgery import freeze, wrapped
from sennit.core.traversal import KEEP, Flat, flatten
from sennit.core.types import PyTree


class Group(Module):
    """Named parts in one module. Plain JAX keeps a tie between two models only if they sit in one.

    Args:
        **parts: Anything that a module can hold. Each is a field, and `group[name]` gives it too.

    Example:
        >>> encoder = sn.Dense(4, 2)
        >>> sn.ties(jax.device_put(sn.Group(encoder=encoder, decoder=encoder.transposed())))
        [['encoder.weight', 'decoder.weight']]
    """

    def __init__(self, **parts: Any) -> None:
        vars(self).update(parts)

    def __getitem__(self, name: str) -> Any:
        return self._fields()[name]


class Adopt(Module):
    """Any pytree as a module, in which one array in two places is a tie that plain JAX keeps.

    Calling it calls the tree, `.tree` gives the tree back, and paths are those of the tree.

    Args:
        tree: Such as a dict of arrays or another library's model. Floating arrays become parameters, and other
            arrays become `State`.
        where: Freeze all parameters except these.

    Example:
        >>> s = jnp.ones(2)
        >>> doubled = jax.jit(lambda m: jax.tree.map(lambda a: 2 * a, m))(sn.Adopt({"x": s, "z": s})).tree
        >>> doubled["x"] is doubled["z"]
        True
    """

    _unlabelled = "held"

    def __init__(self, tree: PyTree, where: Where = None) -> None:
        flat = flatten(tree)
        layout = flat.layout
        cells = [cell.holding(array) for cell, array in zip(flat.cells, flat.device_arrays())]
        held = Flat(wrapped(layout, range(len(cells))), cells).build()
        left_out = set(layout.trainable()) - set(layout.trainable(where))
        self.held = freeze(held, [layout.paths[index] for index in left_out])

    @property
    def tree(self) -> PyTree:
        """The adopted tree, with plain arrays."""
        flat = flatten(self.held)
        values: dict[Node, Any] = {}

        def unwrap(_: str, node: Node, in_module: bool) -> Any:
            if in_module or not isinstance(node, Site):
                return KEEP
            if node not in values:
                value = variable(flat.cells[node.slot], node.view).value
                # One object for two parameters would read as a tie.
                values[node] = value.copy() if id(value) in map(id, values.values()) else value
            return values[node]

        return flat.build(unwrap)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tree(*args, **kwargs)
