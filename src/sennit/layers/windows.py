"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sennit.core.errors import require_sizes

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Margins = tuple[tuple[int, int], ...]


def per_axis(layer: str, name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{layer}: {name} has {len(values)} entries, but there are {rank} spatial axes.")
    for item in values:
        require_sizes(layer, **{name: item})
    return tuple(map(int, values))


def checked_padding(layer: str, padding: Padding, rank: int) -> str | Margins:
    """`"valid"`, `"same"`, `"full"`, or the margins before and after each axis."""
    if isinstance(padding, str):
        if padding.lower() in ("valid", "same", "full"):
            return padding.lower()
    else:
        sides = padding if isinstance(padding, Sequence) else [padding] * rank
        pairs: list[Any] = [tuple(side) if isinstance(side, Sequence) else (side, side) for side in sides]
        is_margin = [len(p) == 2 and all(isinstance(n, int | np.integer) and n >= 0 for n in p) for p in pairs]
        if len(pairs) == rank and all(is_margin):
            return tuple((int(before), int(after)) for before, after in pairs)
    raise ValueError(
        f"{layer}: padding must be 'valid', 'same', 'full', a number, or a number or pair for each of {rank} axes, "
        f"not {padding!r}."
    )


def margins(padding: str | Margins, lengths: Sequence[int], spans: Sequence[int], stride: Sequence[int]) -> Margins:
    """The padding of an input with these lengths, for windows that cover `spans`."""
    if not isinstance(padding, str):
        return padding
    if padding == "same":
        totals = [max((-(-n // step) - 1) * step + span - n, 0) for n, span, step in zip(lengths, spans, stride)]
        return tuple((total // 2, total - total // 2) for total in totals)
    return tuple((span - 1, span - 1) if padding == "full" else (0, 0) for span in spans)


def positions(lengths: Sequence[int], spans: Sequence[int], stride: Sequence[int], pads: Margins) -> tuple[int, ...]:
    """How many windows fit along each axis."""
    return tuple((n + sum(pad) - span) // step + 1 for n, span, step, pad in zip(lengths, spans, stride, pads))


def spans_of(size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(size, dilation))
