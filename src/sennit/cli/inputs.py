"""The data that a run trains on, and the data that it is judged on."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sennit.cli import runs
from sennit.cli.messages import say
from sennit.data.errors import DataError
from sennit.data.folders import data_files
from sennit.data.formats import split_member
from sennit.data.opening import bundled_photos, open_data
from sennit.data.rows import Missing, Rows
from sennit.unsup.fit.datasets import Sampler
from sennit.unsup.fit.patches import PatchSampler
from sennit.unsup.fit.rows import RowSampler
from sennit.unsup.fit.samplers import sampler_for
from sennit.unsup.fit.settings import PATHS, Options, flag
from sennit.unsup.fit.table import require_whole_transcoder


class Inputs(NamedTuple):
    """Without `validation`, part of `training` is held out."""

    training: Sampler
    validation: Sampler | None

    def outline(self) -> object:
        """Enough to tell that two processes have different data."""
        return [sampler and sampler.outline() for sampler in self]


def open_inputs(run: runs.Run, typed: Mapping[str, list[Path] | None]) -> Inputs:
    """Open each of the `PATHS` as the user typed it, or else as the run that is resumed had it."""
    rows = run.options.get("rows")
    assert isinstance(rows, bool | None)
    columns, exclude = _texts(run.options, "columns"), _texts(run.options, "exclude")
    files = {
        name: data_files(typed[name] or _texts(run.options, name), skip=runs.files_of_run, rows=rows) for name in PATHS
    }
    run.require_apart_from([file for group in files.values() for file in group])
    # Each may lie in the folder of an earlier one, and is then no part of that.
    for earlier, later in itertools.combinations(PATHS, 2):
        files[earlier] = _apart(earlier, files[earlier], later, files[later])
    missing: Missing = "skip" if run.options.get("missing") else "error"
    if files["target"] and missing == "skip":
        raise ValueError("--missing would part rows from their --target. Remove the incomplete rows from both.")
    if files["data"]:
        data = open_data(files["data"], rows=rows, columns=columns or None, exclude=exclude, missing=missing)
        training = sampler_for(data)
    else:
        training = PatchSampler(bundled_photos(), "the bundled photos")
    if rows:
        training.require_use_for("sequences", wanted_by="--rows")
    require_whole_transcoder(run.options)
    validation = None
    if files["validation"]:
        held_out = open_data(files["validation"], rows=bool(rows), columns=training.columns, missing=missing)
        validation = sampler_for(held_out)
    if not files["target"]:
        return Inputs(training, validation)
    training = _with_target(training, files["target"], rows, None)
    assert training.target is not None
    return Inputs(
        training, validation and _with_target(validation, files["validation_target"], rows, training.target.columns)
    )


def _with_target(sampler: Sampler, files: list[Path], rows: bool | None, columns: Sequence[str] | None) -> RowSampler:
    sampler.require_use_for("target")
    assert isinstance(sampler, RowSampler)
    target = open_data(files, rows=bool(rows), columns=columns)
    if not isinstance(target, Rows):
        raise DataError(f"A target must be a matrix, but {files[0]} holds images. For sequences, pass --rows.")
    return RowSampler(sampler.rows, target)


def _texts(options: Options, name: str) -> list[str]:
    texts = options.get(name, [])
    assert isinstance(texts, list)
    return texts


def _apart(name: str, files: list[Path], other_name: str, other_files: list[Path]) -> list[Path]:
    """`files` without `other_files`."""
    others = set(map(_identity, other_files))
    kept = [file for file in files if _identity(file) not in others]
    what, use = ("data", "train on") if name == "data" else (flag(name), "use")
    if files and not kept:
        raise ValueError(f"{flag(other_name)} names all of the {what}, which leaves nothing to {use}.")
    if len(kept) < len(files):
        fate = "are trained on" if name == "data" else "are kept"
        say(f"Of the {len(files):,} files of {what}, {len(kept):,} {fate}, and the rest are for {flag(other_name)}.")
    return kept


def _identity(path: Path) -> tuple[Path, str | None]:
    file, member = split_member(path)
    return file.resolve(), member
