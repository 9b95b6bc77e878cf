"""A `Stream` that has been saved in a folder."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sennit.data.errors import DataError, reading
from sennit.data.hookpoints import Hookpoint, folder_of_layer
from sennit.data.readers.arrays import open_npy
from sennit.data.streams import Passage, Picture, Stream, in_groups
from sennit.files.writing import growing_npy, new_folder, write_json

_RECORD = "capture.json"
_ACTIVATIONS, _MASK, _TOKENS, _PICTURES = "activations.npy", "mask.npy", "tokens.npy", "pictures.npy"
_VERSION = 1
_ROWS_AT_ONCE = 1 << 12
_PASSAGES_AT_ONCE = 1 << 10


def open_capture(paths: Sequence[Path]) -> "Capture | None":
    """The folder that `write_capture` made, if these paths name one."""
    for path in paths:
        if (path / _RECORD).is_file():
            if len(paths) > 1:
                raise DataError("Give one folder of captured activations, and nothing beside it.")
            return Capture(path)
        if any(path.glob("[!.]*")) and all((inner / _RECORD).is_file() for inner in path.glob("[!.]*")):
            layers = ", ".join(map(str, sorted(path.glob("[!.]*"))))
            raise DataError(f"{path} holds a folder of activations for each layer. Name one: {layers}.")
    return None


def write_capture(stream: Stream, out: Path, passages: Iterable[Passage], progress: Callable[[int], None]) -> int:
    """Save these passages in a new folder, or with several layers in one each inside it. Returns the number of rows."""
    layers = [str(point.layer) for point in stream.hookpoints]
    vocabulary: set[int] = set()
    adders: dict[Path, Callable[[np.ndarray], None]] = {}
    total, positions, grid = 0, stream.hookpoints[0].context or 0, None
    with new_folder(out) as root, contextlib.ExitStack() as files:
        folders = [folder_of_layer(root, name) for name in layers] if len(layers) > 1 else [root]

        def add(path: Path, array: np.ndarray) -> None:
            if path not in adders:
                path.parent.mkdir(exist_ok=True)
                adders[path] = files.enter_context(growing_npy(path, array.shape[1:], array.dtype))
            adders[path](array)

        for group in in_groups(passages, _ROWS_AT_ONCE):
            positions = positions or group[0].length
            mask = np.arange(positions) < np.array([passage.length for passage in group])[:, None]
            if group[0].tokens is None:
                pictures = [stream.picture(passage.number) for passage in group]
                shared, grid = {_PICTURES: np.stack([picture.pixels for picture in pictures])}, pictures[0].grid
            else:
                tokens = np.concatenate([passage.tokens for passage in group])
                vocabulary.update(tokens.tolist())
                shared = {_TOKENS: _padded(tokens.astype(np.int32), mask)}
            for folder, rows in zip(folders, stream.read(group)):
                for name, array in {_ACTIVATIONS: _padded(np.asarray(rows), mask), _MASK: mask, **shared}.items():
                    add(folder / name, array)
            progress(total := total + int(mask.sum()))
        if not total:
            raise DataError(f"{stream.name} gives no tokens.")
        texts = dict(zip(map(str, sorted(vocabulary)), stream.token_texts(sorted(vocabulary)))) if vocabulary else {}
        for folder, point in zip(folders, stream.hookpoints):
            record = {"version": _VERSION, **point.as_json(), "source": stream.paths, "grid": grid, "vocabulary": texts}
            write_json(folder / _RECORD, record)
    return total


class Capture(Stream):
    """One layer's saved activations, which are read on demand."""

    runs_host = False

    def __init__(self, folder: Path) -> None:
        self.name, self.paths = str(folder), [str(folder.absolute())]
        self.files = [folder]
        with reading(folder / _RECORD):
            record = json.loads((folder / _RECORD).read_bytes())
            if record.pop("version") > _VERSION:
                raise DataError(f"{folder} was written by a newer Sennit. Upgrade Sennit to read it.")
            self._vocabulary, self._grid, _ = record.pop("vocabulary"), record.pop("grid"), record.pop("source")
            self.hookpoints = (Hookpoint(**record),)
        arrays = []
        for name in (_ACTIVATIONS, _MASK, _PICTURES if self._grid else _TOKENS):
            with reading(folder / name):
                arrays.append(open_npy(folder / name))
        self._activations, self._mask, self._inputs = arrays
        if self._activations.shape[:2] != self._mask.shape or self._inputs.shape[0] != self._mask.shape[0]:
            raise DataError(f"{folder} is damaged: its arrays do not have the same sequences.")
        self.widths = (self._activations.shape[2],)

    def passages(self) -> Iterator[Passage]:
        count = self._mask.shape[0]
        for first in range(0, count, _PASSAGES_AT_ONCE):
            numbers = np.arange(first, min(count, first + _PASSAGES_AT_ONCE))
            tokens = None if self._grid else self._inputs[numbers]
            for place, length in enumerate(self._mask[numbers].sum(1).tolist()):
                yield Passage(first + place, length, None if tokens is None else tokens[place, :length])

    def read(self, passages: Sequence[Passage], capacity: int | None = None) -> list[jax.Array]:
        rows = np.zeros((capacity or sum(passage.length for passage in passages), *self.widths), np.float32)
        first = 0
        for number, length, _ in passages:
            with reading(self.name):
                rows[first : first + length] = self._activations[np.array([number])][0, :length]
            first += length
        if not np.isfinite(rows).all():
            raise DataError(f"{self.name} is damaged: it holds activations that are not finite.")
        return [jnp.asarray(rows)]

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        return [self._vocabulary.get(str(token), "") for token in tokens]

    def know_tokens(self, tokens: Iterable[int], texts: Iterable[str]) -> None:
        """Add to the saved vocabulary, which has only the tokens that occur."""
        self._vocabulary |= dict(zip(map(str, tokens), texts))

    def picture(self, number: int) -> Picture:
        return Picture(self._inputs[np.array([number])][0], tuple(self._grid))


def _padded(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    result = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    result[mask] = values
    return result
