"""Running a model whose `State` changes, and switching between training and test mode."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from sennit.core.cell import Scope
from sennit.core.constants import Constant
from sennit.core.layout import Branch, Layout, Node, is_module
from sennit.core.traversal import Flat, flatten, unflatten

T = TypeVar("T")


@contextlib.contextmanager
def private_copy(layout: Layout, arrays: Sequence[Any], *, parameters: bool = False) -> Iterator[Flat]:
    """New cells whose `State`, and on request whose parameters, can be written until the block ends."""
    flat, scope = Flat.of(layout, arrays), Scope(parameters=parameters)
    for cell in flat.cells:
        cell.scope = scope
    try:
        yield flat
    finally:
        scope.open = False


def written(flat: Flat) -> dict[int, Any]:
    return {index: cell.array for index, cell in enumerate(flat.cells) if cell.written}


def apply(model: T, /, *args: Any, **kwargs: Any) -> tuple[Any, T]:
    """Call a model that writes `State`. Returns the output and the model with its new state.

    >>> class Counter(sn.Module):
    ...     def __init__(self):
    ...         self.calls = sn.State(0)
    ...
    ...     def __call__(self, x):
    ...         self.calls.value += 1
    ...         return x
    >>> y, counter = sn.apply(Counter(), 1.0)
    >>> int(counter.calls)
    1
    """
    flat = flatten(model)
    if _is_private(flat):  # Writes to a second copy would never reach the `Trainer` that made the first.
        return model(*args, **kwargs), model  # type: ignore[operator]
    with private_copy(flat.layout, flat.arrays) as copy:
        output = copy.build()(*args, **kwargs)
    return output, unflatten(flat.layout, copy.arrays)


def call_pure(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[int, Any]]:
    """Call a model and return its writes, by slot, for `call_through` to carry out of a transformation."""
    flat = flatten(model)
    with private_copy(flat.layout, flat.arrays) as copy:
        return copy.build()(*args, **kwargs), written(copy)


def call_through(transformed: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model by way of a transformed `call_pure`, such as `jax.checkpoint(call_pure)`, keeping its writes."""
    output, writes = transformed(model, *args, **kwargs)
    cells = flatten(model).cells
    for index, array in writes.items():
        cells[index].write(array)
    return output


def trainmode(model: T) -> T:
    """The model with dropout on and normalisation by batch statistics. Call it through `apply`."""
    return _switched(model, training=True)


def testmode(model: T) -> T:
    """The model with dropout off and normalisation by running statistics, as layers are built."""
    return _switched(model, training=False)


# pytest would otherwise collect this from any test file that imports it.
testmode.__test__ = False  # type: ignore[attr-defined]


def _is_private(flat: Flat) -> bool:
    return any(cell.slot.is_state for cell in flat.cells) and all(cell.is_private for cell in flat.cells)


def _switched(model: Any, *, training: bool) -> Any:
    flat = flatten(model)
    layout = in_mode(flat.layout, training=training)
    return Flat(layout, flat.cells).build() if _is_private(flat) else unflatten(layout, flat.arrays)


def in_mode(layout: Layout, *, training: bool) -> Layout:
    def switch(node: Node) -> Node:
        if not (isinstance(node, Branch) and is_module(node)):
            return node
        children = (
            Constant(training) if key == "training" and child == Constant(not training) else child
            for key, child in zip(node.kind.keys, node.children)
        )
        return node._replace(children=tuple(children))

    return layout.mapped(switch)
