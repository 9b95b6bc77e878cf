"""Running the `after_step` methods of a model's modules."""

from collections.abc import Collection, Sequence

import jax

from sennit.core.layout import Branch, Layout
from sennit.core.module import Module
from sennit.core.stateful import Writes, private_copy, written
from sennit.core.traversal import Builder


def constrained_modules(layout: Layout) -> list[Branch]:
    """The modules that override `after_step`, outer ones first, and each once."""
    return [node for node in dict.fromkeys(layout.modules) if node.kind.detail.after_step is not Module.after_step]


def constraint_writes(layout: Layout, arrays: Sequence[jax.Array], trained: Collection[int]) -> Writes:
    """What `after_step` writes to `State` and to the parameters in the `trained` slots."""
    with private_copy(layout, arrays, parameters=True) as model:
        builder = Builder(model.cells)
        for node in constrained_modules(layout):
            builder.build(node, "", False).after_step()
    return {index: array for index, array in written(model).items() if index in trained or layout.slots[index].is_state}
