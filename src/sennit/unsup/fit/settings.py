"""The settings of a training run. Each is named as its flag is."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Self, TypeAlias

Value: TypeAlias = str | int | float | bool | list[str]
Options: TypeAlias = Mapping[str, Value]
"""Some of the settings, by name."""

VERSION = 2
"""Version 1 holds out single rows, shuffles less widely, trains on outliers, and has a simpler `topk`."""

PATHS = ("data", "validation", "target", "validation_target")
MAY_CHANGE = ("steps", "deterministic", *PATHS)
"""When a run is resumed. The data may have moved, and the checkpoint checks its contents."""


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
    rate: float
    whiten: bool
    validation: list[str] | None = None
    rows: bool | None = None
    deterministic: bool | None = None
    version: int | None = None
    # For some models:
    k: int | None = None
    kernel: int | None = None
    target: list[str] | None = None
    validation_target: list[str] | None = None
    skip: bool | None = None
    # For images:
    patch: int | None = None
    color: bool | None = None
    samples: int | None = None
    # For matrices:
    keep_outliers: bool | None = None
    standardize: bool | None = None
    columns: list[str] | None = None
    exclude: list[str] | None = None
    missing: bool | None = None

    def options(self) -> dict[str, Value]:
        """The settings that are in use."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def fixed(self) -> dict[str, Value]:
        """The settings that a resumed run must share with its checkpoint."""
        return {name: value for name, value in self.options().items() if name not in MAY_CHANGE}

    def replace(self, **changes: Value | None) -> Self:
        """A copy with these settings changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def require_types(options: Mapping[str, object]) -> None:
    """Raise a `TypeError` unless each of these is a setting, with a value of its type."""
    annotations = typing.get_type_hints(Settings)
    for name, value in options.items():
        if name not in annotations:
            raise TypeError(f"{name} is not a setting")
        is_text_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        found = list[str] if is_text_list else type(value)
        if found | annotations[name] != annotations[name]:
            raise TypeError(f"{name} is not of type {getattr(annotations[name], '__name__', annotations[name])}")


def flag(name: str) -> str:
    """The flag for a setting."""
    return "--" + name.replace("_", "-")


def options_among(arguments: Mapping[str, typing.Any]) -> dict[str, Value]:
    """Those of a command's arguments that are settings and were given, with paths that hold from any folder."""
    given = {name: arguments.get(name) for name in typing.get_type_hints(Settings)}
    for name in PATHS:
        given[name] = [str(path.absolute()) for path in arguments[name] or ()] or None
    return {name: value for name, value in given.items() if value is not None}
