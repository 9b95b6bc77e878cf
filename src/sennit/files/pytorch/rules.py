"""Rules that turn the names and tensors of one state dict into those of another, and back.

A pattern is a dotted name in which `*` stands for any text without a dot. It matches that name and every name below it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sennit.files.container import Tensors

Patterns: TypeAlias = str | Sequence[str]
"""One pattern, or several."""


@dataclass(frozen=True)
class Rules:
    """The arguments of `from_torch` that have these names, in the order in which they apply."""

    ignore: Patterns
    transpose: Patterns
    split: Mapping[str, Sequence[str]]
    join: Mapping[tuple[str, ...], str]
    rename: Mapping[str, str]

    def __post_init__(self) -> None:
        for name in ("split", "join", "rename"):
            if not isinstance(rule := getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dict, not a {type(rule).__name__}.")

    def forwards(self, tensors: Tensors) -> Tensors:
        """From PyTorch's state dict to the one that the Sennit model expects."""
        tensors = _transposed(_without(tensors, self.ignore), self.transpose)
        for whole, parts in self.split.items():
            tensors = _split(tensors, whole, parts)
        for parts, whole in self.join.items():
            tensors = _joined(tensors, parts, whole)
        return _renamed(tensors, list(self.rename.items()))

    def backwards(self, tensors: Tensors) -> Tensors:
        """The inverse of `forwards`."""
        tensors = _renamed(tensors, [(new, old) for old, new in self.rename.items()])
        for joined_parts, whole in reversed(list(self.join.items())):
            tensors = _split(tensors, whole, joined_parts)
        for whole, parts in reversed(list(self.split.items())):
            tensors = _joined(tensors, parts, whole)
        return _without(_transposed(tensors, self.transpose), self.ignore)


def listed(patterns: Patterns) -> Sequence[str]:
    """A lone pattern as a list of one."""
    return [patterns] if isinstance(patterns, str) else patterns


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a pattern matches. A rule that matches none is a mistake."""
    names = list(names)
    found = [name for name in names if _match(pattern, name)]
    if not found:
        raise ValueError(f"The rule for {pattern!r} matches no tensor. The names begin: {', '.join(names[:8])}.")
    return found


def _match(pattern: str, name: str) -> re.Match[str] | None:
    """Its groups are the text of each `*`, and then the rest of the name."""
    if not pattern:
        return re.fullmatch("(.*)", name)
    start = "([^.]*)".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(rf"{start}(?:\.(.*))?", name)


def _rewritten(name: str, old: str, new: str) -> str:
    """A name that matches `old`, with `new` in its place."""
    if old.count("*") != new.count("*"):
        raise ValueError(f"The rule between {old!r} and {new!r} needs as many * on each side.")
    match = _match(old, name)
    assert match is not None
    *stars, rest = match.groups()
    for text in stars:
        new = new.replace("*", text, 1)
    return ".".join(filter(None, [new, rest]))


def _put(tensors: Tensors, name: str, tensor: np.ndarray) -> None:
    if name in tensors:
        raise ValueError(f"The rules give two tensors the name {name!r}.")
    tensors[name] = tensor


def _without(tensors: Tensors, patterns: Patterns) -> Tensors:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not any(_match(pattern, name) for pattern in listed(patterns))
    }


def _transposed(tensors: Tensors, patterns: Patterns) -> Tensors:
    matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    chosen = {name for pattern in listed(patterns) for name in matching(matrices, pattern)}
    return {name: tensor.T if name in chosen else tensor for name, tensor in tensors.items()}


def _split(tensors: Tensors, whole: str, parts: Sequence[str]) -> Tensors:
    result = dict(tensors)
    for name in matching(tensors, whole):
        tensor = result.pop(name)
        if tensor.ndim == 0 or len(tensor) % len(listed(parts)):
            raise ValueError(f"{name} has shape {tensor.shape}, so its rows cannot be split equally among {parts}.")
        for part, piece in zip(listed(parts), np.split(tensor, len(listed(parts)))):
            _put(result, _rewritten(name, whole, part), piece)
    return result


def _joined(tensors: Tensors, parts: Sequence[str], whole: str) -> Tensors:
    result = dict(tensors)
    parts = listed(parts)
    for first in matching(tensors, parts[0]):
        names = [_rewritten(first, parts[0], part) for part in parts]
        shapes = {name: result[name].shape if name in result else "missing" for name in names}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"The tensors to join must all be there and have one shape, but they are {shapes}.")
        joined = np.concatenate([result.pop(name) for name in names])
        _put(result, _rewritten(first, parts[0], whole), joined)
    return result


def _renamed(tensors: Tensors, rules: list[tuple[str, str]]) -> Tensors:
    new_names: dict[str, str] = {}
    for old, new in rules:
        for name in matching(tensors, old):
            new_names.setdefault(name, _rewritten(name, old, new))
    result: Tensors = {}
    for name, tensor in tensors.items():
        _put(result, new_names.get(name, name), tensor)
    return result
