"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from sennit.core.errors import require_sizes

Sizes: TypeAlias = int | Sequence[int]
"""One number for all spatial axes, or one for each."""

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
"""`"valid"`, `"same"`, `"full"`, a number, or a number or a `(before, after)` pair for each spatial axis."""

PerAxis: TypeAlias = tuple[int, ...]
"""One number for each spatial axis."""

Margins: TypeAlias = tuple[tuple[int, int], ...]
"""The padding before and after each spatial axis."""


def rank_of(sizes: Sizes) -> int:
    """The number of spatial axes that `sizes` describes, where a lone number describes one."""
    return len(sizes) if isinstance(sizes, Sequence) else 1


def per_axis(layer: str, name: str, value: Sizes, rank: int) -> PerAxis:
    """The argument `name` of a layer as `rank` positive integers."""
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
        sides = cast(Sequence[Sizes], padding) if isinstance(padding, Sequence) else [padding] * rank
        pairs: list[Sequence[int]] = [side if isinstance(side, Sequence) else (side, side) for side in sides]
        if len(pairs) == rank and all(map(_is_margin, pairs)):
            return tuple((int(before), int(after)) for before, after in pairs)
    raise ValueError(
        f"{layer}: padding must be 'valid', 'same', 'full', a number, or a number or pair for each of {rank} axes, "
        f"not {padding!r}."
    )


def _is_margin(pair: Sequence[object]) -> bool:
    return len(pair) == 2 and all(isinstance(side, int | np.integer) and side >= 0 for side in pair)


def margins(padding: str | Margins, lengths: Sequence[int], spans: Sequence[int], stride: Sequence[int]) -> Margins:
    """The padding of an input with these lengths, for windows that cover `spans`."""
    if not isinstance(padding, str):
        return padding
    if padding == "same":
        return tuple(map(_same_margin, lengths, spans, stride))
    if padding == "full":
        return tuple((span - 1, span - 1) for span in spans)
    return ((0, 0),) * len(spans)


def _same_margin(length: int, span: int, step: int) -> tuple[int, int]:
    """Just enough for `⌈length / step⌉` windows. An odd zero goes at the end."""
    last_start = (divide_up(length, step) - 1) * step
    total = max(last_start + span - length, 0)
    return total // 2, total - total // 2


def positions(lengths: Sequence[int], spans: Sequence[int], stride: Sequence[int], pads: Margins) -> PerAxis:
    """How many windows fit along each axis."""
    axes = zip(lengths, spans, stride, pads)
    return tuple((length + sum(pad) - span) // step + 1 for length, span, step, pad in axes)


def spans_of(size: Sequence[int], dilation: Sequence[int]) -> PerAxis:
    """How much of each axis a dilated kernel covers."""
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(size, dilation))


def divide_up(numerator: int, denominator: int) -> int:
    """The quotient, rounded up."""
    return -(-numerator // denominator)
