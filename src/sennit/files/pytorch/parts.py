"""A model's parts, each with its path in Sennit and its name in a state dict."""

from collections.abc import Iterator
from types import UnionType
from typing import NamedTuple

from sennit.core.constants import Constant
from sennit.core.layout import Branch, Node, Site, is_module
from sennit.core.param import Variable, variable
from sennit.core.paths import join
from sennit.core.traversal import Flat
from sennit.layers.chain import Chain, Remat
from sennit.layers.recurrent import GRU, LSTM, RNN


class Part(NamedTuple):
    """A node of a layout. The path `layers[0].weight` has the name `0.weight`."""

    node: Node
    path: str = ""
    name: str = ""

    @property
    def is_array(self) -> bool:
        return isinstance(self.node, Site)

    @property
    def constant(self) -> object:
        """The value of a constant, and None for any other part."""
        return self.node.value if isinstance(self.node, Constant) else None

    def is_a(self, classes: type | UnionType) -> bool:
        """Whether this is a module of one of these classes."""
        return isinstance(self.node, Branch) and is_module(self.node) and issubclass(self.node.kind.detail, classes)

    def below(self, name: str) -> str:
        """The name of something inside this part."""
        return f"{self.name}.{name}" if self.name else name

    def children(self) -> dict[str, "Part"]:
        """The parts directly inside this one, by their field, key or index."""
        if not isinstance(self.node, Branch):
            return {}
        found = {}
        for key, label, node in zip(map(str, self.node.kind.keys), self.node.labels, self.node.children):
            is_named = label and key != self._field_that_pytorch_lacks()
            found[key] = Part(node, join(self.path, label), self.below(key) if is_named else self.name)
        return found

    def descend(self) -> Iterator["Part"]:
        """This part and all below it, parents first."""
        yield self
        for child in self.children().values():
            yield from child.descend()

    def _field_that_pytorch_lacks(self) -> str | None:
        if self.is_a(Chain):
            return "layers"
        if self.is_a(Remat):
            return "layer"
        if self.is_a(RNN | LSTM | GRU):
            return "cell"
        return None


def site_at(flat: Flat, path: str) -> Site:
    """The use of a parameter at a path that is known to hold one."""
    site = flat.layout.nodes[path]
    assert isinstance(site, Site)
    return site


def parameter_at(flat: Flat, path: str) -> Variable:
    """The parameter at a path that is known to hold one, even if it is a plain array."""
    site = site_at(flat, path)
    return variable(flat.cells[site.slot], site.view)
