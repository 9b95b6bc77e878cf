"""Running the `after_step` methods of a model's modules."""

from collections.abc import Collection
from typing import Any

from sennit.core.layout import Branch, Layout, is_module
from sennit.core.module import Module
from sennit.core.stateful import private_copy, written
from sennit.core.traversal import Builder


def constraint_writes(layout: Layout, arrays: list[Any], trained: Collection[int]) -> dict[int, Any]:
    """What `after_step` writes, by slot, to `State` and to the `trained` parameters."""
    with private_copy(layout, arrays, parameters=True) as model:
        builder = Builder(model.cells)
        for node in dict.fromkeys(layout.nodes.values()):
            if isinstance(node, Branch) and is_module(node) and node.kind.detail.after_step is not Module.after_step:
                builder.build(node, "", False).after_step()
    return {index: array for index, array in written(model).items() if index in trained or layout.slots[index].is_state}
