"""Layers that run several paths side by side."""

from typing import Any

from sennit.core.module import Module
from sennit.layers.chain import Layer, require_layers


class Split(Module):
    """Give one input to several paths and return the tuple of their outputs.

    >>> [y.shape for y in sn.Split(sn.Dense(4, 3), sn.Dense(4, 7))(jnp.ones((2, 4)))]
    [(2, 3), (2, 7)]
    """

    def __init__(self, *paths: Layer) -> None:
        require_layers("Split", dict(enumerate(paths)))
        self.paths = paths

    def __getitem__(self, index: int) -> Layer:
        return self.paths[index]

    def __call__(self, x: Any) -> tuple[Any, ...]:
        return tuple(path(x) for path in self.paths)
