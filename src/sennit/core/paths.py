"""Paths such as `layers[0].weight`, and choosing among them with `where`."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

Where = str | Sequence[str] | Callable[[str], bool] | None
"""A path prefix, a list of them, a predicate on the path, or None for all."""


def join(path: str, label: str) -> str:
    return path + label if path else label.removeprefix(".")


def normalise(path: str) -> str:
    """Accept `['a']['b']`, as JAX prints it, for `a.b`."""
    return re.sub(r"""\[['"]([^\W\d]\w*)['"]\]""", r".\1", path).removeprefix(".")


def is_under(path: str, prefix: str) -> bool:
    return not prefix or (path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", ".", "["))


def select(paths: Iterable[str], where: Where) -> set[str]:
    """The paths that `where` picks. A prefix that picks nothing is a mistake."""
    paths = list(paths)
    if where is None:
        return set(paths)
    if callable(where):
        return set(filter(where, paths))
    below: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        ends = {0, len(path), *(boundary.start() for boundary in re.finditer(r"[.[]", path))}
        for end in ends:
            below[path[:end]].append(path)
    chosen: set[str] = set()
    for prefix in map(normalise, [where] if isinstance(where, str) else where):
        if prefix not in below:
            raise unknown_path(prefix, paths)
        chosen.update(below[prefix])
    return chosen


def unknown_path(path: str, paths: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(path, [known for known in paths if known], n=4, cutoff=0)
    return ValueError(f"The path {path!r} matches nothing. The nearest are: {', '.join(nearest) or 'none'}.")
