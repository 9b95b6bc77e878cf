"""The documents in files of text, which are never held whole."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from sennit.data.errors import DataError, reading
from sennit.data.folders import walk
from sennit.data.readers.parquet import text_and_nested_columns, texts_in

Document: TypeAlias = Iterable[str]
"""One text in pieces. Each but the first begins with the space before a word, wherever there is one."""

_PIECE = 1 << 16
_USUAL_FIELDS = ("text", "content")


class Texts:
    """A `.txt` file is one document, and so is each line of a `.jsonl` file and each row of a `.parquet` file.

    A path may be a folder, and may end in `:NAME` to say which field or column holds the text.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = [(file, field) for path, field in map(_with_field, paths) for file in _files_of(path)]

    @property
    def files(self) -> list[Path]:
        """A path for each file, with the field that was named."""
        return [Path(f"{file}:{field}") if field else file for file, field in self._files]

    def __iter__(self) -> Iterator[Document]:
        for path, field in self._files:
            yield from _READERS[path.suffix.lower()](path, field)


def is_text(path: Path) -> bool:
    """Whether this is a file in one of the formats of text, or a folder that holds one."""
    path, _ = _with_field(path)
    return any(map(_has_reader, walk(path, lambda _: (), ()) if path.is_dir() else [path]))


def _has_reader(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def _with_field(path: Path) -> tuple[Path, str | None]:
    file, _, field = str(path).rpartition(":")
    return (Path(file), field) if file and not path.exists() and Path(file).exists() else (path, None)


def _files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    files = list(filter(_has_reader, walk(path, lambda _: (), ()) if path.is_dir() else [path]))
    if not files:
        raise DataError(f"{path} is no text: a host of text reads {', '.join(_READERS)} files, or a folder of them.")
    return files


def _lines(path: Path, size: int = -1) -> Iterator[str]:
    """Whole lines, or with `size` that many characters at a time. Every kind of line ending reads as one."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for text in iter(lambda: file.readline() if size < 0 else file.read(size), ""):
                if "\0" in text:
                    raise UnicodeError
                yield text
    except UnicodeError:
        raise DataError(f"{path} is not text in UTF-8. Save it so.") from None


def _plain(path: Path, field: str | None) -> Iterator[Document]:
    if field:
        raise DataError(f"{path} is plain text, so it has no field {field!r}.")
    yield in_pieces(_lines(path, _PIECE))


def in_pieces(parts: Iterable[str]) -> Iterator[str]:
    """The same text, cut anew where a tokenizer would cut it anyway."""
    rest = ""
    for part in parts:
        rest += part
        while len(rest) > _PIECE:
            gaps = (at for at in range(_PIECE - 1, 0, -1) if rest[at] == " " and not rest[at - 1].isspace())
            cut = next(gaps, _PIECE)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _json_lines(path: Path, field: str | None) -> Iterator[Document]:
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            raise DataError(f"Line {number} of {path} is not JSON.") from None
        if isinstance(record, dict):
            names = [name for name, value in record.items() if isinstance(value, str | None)]
            nested = [name for name, value in record.items() if isinstance(value, list | dict)]
            field = _text_field(f"Line {number} of {path}", path, names, nested, field)
            record = record[field] or ""
        if not isinstance(record, str):
            raise DataError(f"Line {number} of {path} is neither a JSON string nor an object with a field of text.")
        # JSON can spell half of a character, which no tokenizer takes.
        yield in_pieces([record.encode(errors="replace").decode()])


def _parquet(path: Path, field: str | None) -> Iterator[Document]:
    with reading(path):
        column = _text_field(str(path), path, *text_and_nested_columns(path), field)
    texts = texts_in(path, column)
    while True:
        with reading(path):
            text = next(texts, None)
        if text is None:
            return
        yield in_pieces([text])


def _text_field(where: str, path: Path, names: Sequence[str], nested: Sequence[str], wanted: str | None) -> str:
    """Beside a `nested` field, such as a chat's messages, the only string is more often an ID than the text."""
    for usual in [wanted] if wanted else _USUAL_FIELDS:
        if found := [name for name in names if name == usual] or [name for name in names if name.lower() == usual]:
            return found[0]
    if len(names) == 1 and not (wanted or nested):
        return names[0]
    repair = f"Its fields of text are {', '.join(names)}: name one, as in {path}:{names[0]}." if names else ""
    if nested:
        repair = f"Text inside {', '.join(nested)} is not read: save it as one string. {repair}"
    raise DataError(f"{where} has no text named {wanted or _USUAL_FIELDS[0]!r}. {repair}".strip())


_READERS: dict[str, Callable[[Path, str | None], Iterator[Document]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
