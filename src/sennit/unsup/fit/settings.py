"""The settings of a training run. Each is named as its argument of `fit` and its flag are."""

import dataclasses
import difflib
import math
import numbers
import reprlib
import typing
import zlib
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from sennit.core.constants import Constant
from sennit.core.traversal import flatten
from sennit.unsup.solvers.penalties import Penalty, StoredPenalty

Options: TypeAlias = Mapping[str, Any]
"""Some of the settings, by name."""

PATHS = ("data", "validation", "target", "validation_target")
IN_MEMORY = "(in memory)"
"""What stands for a path where the data was no file."""
MAY_CHANGE = ("steps", "deterministic", "precision", *PATHS)
"""When a run is resumed. The data may have moved, and the checkpoint checks its contents."""

_RANGES = {"seed": (0, 2**32 - 1), "patch": (2, math.inf), "samples": (10, math.inf), "steps": (1, 10**9)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What `settings.json` holds. None stands for a setting that this run has no use for."""

    model: str
    data: list[str]
    seed: int
    steps: int
    atoms: int
    lam: float
    batch_size: int
    whiten: bool
    rate: float | None = None
    validation: list[str] | None = None
    rows: bool | None = None
    preprocess: bool | None = None
    deterministic: bool | None = None
    start: str | None = None
    precision: str | None = None
    # For some models:
    penalty: Penalty | None = None
    k: int | None = None
    error: float | None = None
    nonnegative: bool | None = None
    nonnegative_atoms: bool | None = None
    beta: float | None = None
    encoder: str | None = None
    kernel: int | None = None
    target: list[str] | None = None
    validation_target: list[str] | None = None
    skip: bool | None = None
    # For images, and the first for signals too:
    patch: int | None = None
    color: bool | None = None
    samples: int | None = None
    # For matrices:
    keep_outliers: bool | None = None
    standardize: bool | None = None
    columns: list[str] | None = None
    exclude: list[str] | None = None
    missing: bool | None = None
    # For a stream of activations:
    host: str | None = None
    layer: str | None = None
    context: int | None = None
    reuse: int | None = None

    def options(self) -> dict[str, Any]:
        """The settings that are in use."""
        return as_json(vars(self))

    def fixed(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        return {name: value for name, value in self.options().items() if name not in MAY_CHANGE}

    def replace(self, **changes: Any) -> Self:
        """A copy with these settings changed."""
        return dataclasses.replace(self, **changes)


def as_json(options: Options) -> dict[str, Any]:
    """The options that are not None. Of a penalty, JSON holds only the name and a checksum."""
    named = {name: _described(value) if isinstance(value, Penalty) else value for name, value in options.items()}
    return {name: value for name, value in named.items() if value is not None}


def _described(penalty: Penalty) -> str:
    """A checkpoint would put back its own penalty's arrays, so resuming must be able to tell that they differ."""
    flat = flatten(StoredPenalty(penalty))
    constants = [node.value for node in flat.layout.nodes.values() if isinstance(node, Constant)]
    values = [value for value in constants if isinstance(value, numbers.Number | str)]
    values += [np.asarray(array).tolist() for array in flat.arrays]
    return f"{type(penalty).__name__} with checksum {zlib.crc32(repr(values).encode()):08x}"


def checked(options: Options) -> dict[str, Any]:
    """The options that are not None, each as its setting's own type."""
    annotations = typing.get_type_hints(Settings)
    result = {}
    for name, value in options.items():
        if name not in annotations:
            alike = difflib.get_close_matches(name, annotations, 1, cutoff=0.7)
            raise TypeError(f"{name} is not a setting." + (f" Did you mean {alike[0]}?" if alike else ""))
        if value is not None:
            annotation = annotations[name]
            kind = typing.get_args(annotation)[0] if type(None) in typing.get_args(annotation) else annotation
            result[name] = _as_type(name, value, kind)
    return result


def _as_type(name: str, value: Any, kind: Any) -> Any:
    is_flag = isinstance(value, bool | np.bool_)
    if kind == list[str]:
        items = [value] if isinstance(value, str | numbers.Integral) else value
        if isinstance(items, typing.Iterable) and not is_flag:
            return list(map(str, items))
    elif kind is int and isinstance(value, numbers.Integral) and not is_flag:
        least, most = _RANGES.get(name, (1, math.inf))
        if not least <= int(value) <= most:
            limit = f"at least {least}" if int(value) < least else f"at most {most:,}"
            raise ValueError(f"`{name}=` must be {limit}, got {value}.")
        return int(value)
    elif (kind is bool and is_flag) or (kind is float and isinstance(value, numbers.Real) and not is_flag):
        return kind(value)
    elif kind in (str, Penalty) and isinstance(value, kind):
        return value if kind is Penalty else str(value)
    raise TypeError(f"`{name}=` must be of type {kind.__name__}, not {reprlib.repr(value)}.")
