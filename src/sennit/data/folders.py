"""From the files and folders that a user names to a list of files."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from sennit.data.errors import DataError, reading
from sennit.data.formats import FAMILIES, FORMATS, Family, format_of, split_member

Skip = Callable[[Path], Collection[str]]
"""From a folder to the names in it that are not data."""


def data_files(
    paths: Iterable[str | os.PathLike[str]], *, skip: Skip = lambda folder: (), rows: bool | None = None
) -> list[Path]:
    """The files that these files and folders stand for, in order. With `rows`, a folder's images come last."""
    families = sorted(FAMILIES, key=lambda family: bool(rows) and family == "images")
    files = []
    for path in map(Path, paths):
        with reading(path):
            if path.is_dir():
                files += _files_in(path, skip, families)
            else:
                _require_known(path)
                files.append(path)
    return files


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether writing to `path` would overwrite one of these `data_files`."""
    return path.exists() and any(path.samefile(split_member(file)[0]) for file in files)


def warn_if_out_of_order(files: Iterable[str | Path]) -> None:
    """For a job whose rows are matched with others: by name, `part10` comes before `part2`."""
    for first, second in itertools.pairwise(map(str, files)):
        # The even pieces are text, and the odd ones numbers.
        before, after = re.split("([0-9]+)", first), re.split("([0-9]+)", second)
        if first < second and before[::2] == after[::2] and [*map(int, before[1::2])] > [*map(int, after[1::2])]:
            logging.getLogger("sennit").warning(
                "%r is read before %r. If the numbers give the order, pad them with zeros or list the files in order.",
                first,
                second,
            )
            return


def _require_known(path: Path) -> None:
    file, _ = split_member(path)
    if not file.exists():
        raise DataError(f"{file} does not exist.")
    format_of(file)


def _files_in(folder: Path, skip: Skip, families: list[Family]) -> list[Path]:
    """The files of one family only, since labels often lie beside the data in another format."""
    known = [file for file in walk(folder, skip, above=()) if file.suffix.lower() in FORMATS]
    if not known:
        raise DataError(f"{folder} is a folder with no images, arrays or tables in it ({' '.join(FORMATS)}).")
    by_family = {family: [file for file in known if format_of(file).family == family] for family in families}
    chosen, *others = [family for family in families if by_family[family]]
    for family in (other for other in others if other != "text"):  # Beside other data, a text file is a README.
        example = str(by_family[family][0])
        logging.getLogger("sennit").warning("%r and any other %s beside the %s are skipped.", example, family, chosen)
    return by_family[chosen]


def walk(folder: Path, skip: Skip, above: tuple[Path, ...]) -> Iterator[Path]:
    """Visible files in the order of their names, following links unless they lead back up."""
    real = folder.resolve()
    if real in above:
        return
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    skipped = {"__MACOSX", *skip(folder)}
    for name, is_folder in entries:
        if name.startswith((".", "~$")) or name in skipped:
            continue
        if is_folder:
            yield from walk(folder / name, skip, (*above, real))
        else:
            yield folder / name
