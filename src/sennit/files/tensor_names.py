"""What a model's arrays are called in a file."""

from collections.abc import Iterator

from sennit.core.layout import Branch, Layout, Node, Site
from sennit.core.paths import join

INDICES_SUFFIX = ":indices"


def tensor_names(layout: Layout) -> list[str]:
    """A distinct name for each slot: its dotted name if that is free, and otherwise its path."""
    dotted = dotted_names(layout)
    paths = [path or "array" for path in layout.paths]
    taken = set(paths)
    names = []
    for path in paths:
        name = dotted.get(path, path)
        if name in taken or _is_reserved(name):
            name = path
        while _is_reserved(name) or (name != path and name in taken):
            name = f"[{name!r}]"
        taken.add(name)
        names.append(name)
    return names


def dotted_names(layout: Layout) -> dict[str, str]:
    """For the path of each site, the same with every text key as it stands: `a.b` for `['a.b']`."""
    return dict(_dotted(layout.root, "", ""))


def _dotted(node: Node, path: str, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Site):
        yield path, name
    if not isinstance(node, Branch):
        return
    for key, label, child in zip(node.kind.keys, node.labels, node.children):
        is_quoted = isinstance(key, str) and label.startswith("[")
        yield from _dotted(child, join(path, label), join(name, f".{key}" if is_quoted else label))


def _is_reserved(name: str) -> bool:
    """The container, checkpoints and sparse parameters have names of their own, and a name must be UTF-8."""
    if name in ("", "__metadata__") or not name.isprintable():
        return True
    return name.startswith("training:") or name.endswith(INDICES_SUFFIX)
