"""A folder's settings and tensors, each checked as it is taken, so that none goes unheeded."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from sennit.files.container import FormatError, JsonObject, read_file

_MOST_SETTINGS_BYTES = 1 << 24


class Settings:
    """The contents of a `cfg.json`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FormatError(f"{path} is missing. The weights cannot be read without these settings.")
        if path.stat().st_size > _MOST_SETTINGS_BYTES:
            raise FormatError(f"{path} is damaged: settings take less than {_MOST_SETTINGS_BYTES >> 20} MiB.")
        try:
            self.left: dict[str, Any] = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is damaged: it is not JSON ({error}).") from None
        if not isinstance(self.left, dict):
            raise FormatError(f"{path} is damaged: it holds no JSON object.")

    def size(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """Take a whole number."""
        if default is None and name not in self.left:
            raise FormatError(f"{self.path} lacks the setting {name}.")
        value = self.left.pop(name, default)
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        if not is_whole or value < least:
            raise self.refusal(name, value, f"It must be a whole number from {least} up.")
        return int(value)

    def k(self, default: int, n_code: int) -> int:
        """Take the number of units that a row uses."""
        k = self.size("k", default)
        if k > n_code:
            raise self.refusal("k", k, f"There are only {n_code} units.")
        return k

    def flag(self, name: str, default: bool) -> bool:
        """Take true or false."""
        value = self.left.pop(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name, value, "It must be true or false.")
        return value

    def choice(self, name: str, known: Sequence[str], repair: str = "") -> str:
        """Take one of the `known` words, of which the first is the default."""
        value = self.left.pop(name, known[0])
        if value not in known:
            raise self.refusal(name, value, f"It reads only {', '.join(map(json.dumps, known))}. {repair}".strip())
        return str(value)

    def refusal(self, name: str, value: object, reason: str) -> FormatError:
        """The error for a value that cannot be honoured."""
        return FormatError(f"{self.path} sets {name} to {json.dumps(value):.60}, which Sennit cannot honour. {reason}")

    def finish(self, harmless: Collection[str]) -> None:
        """Refuse whatever has not been taken, unless it is known to leave the output alone."""
        if unknown := sorted(self.left.keys() - harmless):
            raise FormatError(
                f"{self.path} has settings that Sennit does not know, and that may change the output: "
                f"{_listed(unknown)}. If they do not, remove them."
            )


class Arrays:
    """The contents of a safetensors file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.left = read_file(path).tensors

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Take a tensor as float32, which holds every half-precision value exactly."""
        if name not in self.left:
            raise FormatError(f"{self.path} lacks the tensor {name}, which its settings call for.")
        stored = self.left.pop(name)
        if stored.shape != shape:
            raise FormatError(f"{self.path} has {name} of shape {stored.shape}, but its settings call for {shape}.")
        if not jnp.issubdtype(stored.dtype, jnp.floating):
            raise FormatError(f"{self.path} has {name} as {stored.dtype}, but Sennit reads only floats.")
        with np.errstate(over="ignore", invalid="ignore"):
            array = stored.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise FormatError(f"{self.path} is damaged: {name} holds values that are not finite in float32.")
        return array

    def finish(self) -> None:
        """Refuse whatever has not been taken."""
        if self.left:
            raise FormatError(f"{self.path} has tensors that its settings have no use for: {_listed(self.left)}.")


def notes_in(path: Path) -> JsonObject:
    """The contents of a JSON file that changes no output. It may be absent, or some other program's."""
    try:
        return Settings(path).left
    except (FormatError, PermissionError):
        return {}


def typed(notes: JsonObject, name: str, kind: type) -> Any:
    """A value that changes no output, or None if it is not of its kind."""
    return notes[name] if type(notes.get(name)) is kind else None


def _listed(names: Collection[str]) -> str:
    return f"{', '.join(map(repr, sorted(names))):.200}"
