"""The data that a run trains on, and the data that it is judged on."""

from pathlib import Path
from typing import NamedTuple

from sennit.cli import runs
from sennit.cli.messages import say
from sennit.data.folders import data_files
from sennit.data.formats import split_member
from sennit.data.opening import bundled_photos, open_data
from sennit.recipes.datasets import Sampler
from sennit.recipes.patches import PatchSampler
from sennit.recipes.samplers import sampler_for
from sennit.recipes.settings import Options


class Inputs(NamedTuple):
    """Without `validation`, part of `training` is held out."""

    training: Sampler
    validation: Sampler | None

    def outline(self) -> object:
        """Enough to tell that two processes have different data."""
        return [sampler and sampler.outline() for sampler in self]


def open_inputs(run: runs.Run, data: list[Path] | None, validation: list[Path] | None) -> Inputs:
    """Open the paths as the user typed them, or else those of the run that is resumed."""
    rows = run.options.get("rows")
    assert isinstance(rows, bool | None)
    columns, exclude = _texts(run.options, "columns"), _texts(run.options, "exclude")
    files = data_files(data or _texts(run.options, "data"), skip=runs.files_of_run, rows=rows)
    held_files = data_files(validation or _texts(run.options, "validation"), skip=runs.files_of_run, rows=rows)
    run.require_apart_from([*files, *held_files])
    if files:
        files = _apart(files, held_files)
        training = sampler_for(open_data(files, rows=rows, columns=columns or None, exclude=exclude))
    else:
        training = PatchSampler(bundled_photos(), "the bundled photos")
    if rows:
        training.require_use_for("sequences", wanted_by="--rows")
    if not held_files:
        return Inputs(training, None)
    return Inputs(training, sampler_for(open_data(held_files, rows=bool(rows), columns=training.columns)))


def _texts(options: Options, name: str) -> list[str]:
    texts = options.get(name, [])
    assert isinstance(texts, list)
    return texts


def _apart(files: list[Path], held_files: list[Path]) -> list[Path]:
    """The validation files often lie in the data's folder, and must not be trained on."""
    held = set(map(_identity, held_files))
    kept = [file for file in files if _identity(file) not in held]
    if not kept:
        raise ValueError("--validation names all of the data, which leaves nothing to train on.")
    if len(kept) < len(files):
        say(f"Of the {len(files):,} files of data, {len(kept):,} are trained on, and the rest are for --validation.")
    return kept


def _identity(path: Path) -> tuple[Path, str | None]:
    file, member = split_member(path)
    return file.resolve(), member
