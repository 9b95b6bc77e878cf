"""The data that a run trains on, and the data that it is judged on."""

import itertools
import logging
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sennit.data.captures import open_capture
from sennit.data.errors import DataError
from sennit.data.folders import data_files
from sennit.data.formats import split_member
from sennit.data.images import Images
from sennit.data.opening import bundled_photos, open_data
from sennit.data.rows import Rows
from sennit.data.streams import Stream
from sennit.unsup.fit.datasets import Sampler
from sennit.unsup.fit.defaults import recipe_for
from sennit.unsup.fit.patch_samples import PatchSampler
from sennit.unsup.fit.row_samples import RowSampler
from sennit.unsup.fit.runs import RunFolder, files_of_run
from sennit.unsup.fit.settings import IN_MEMORY, PATHS, Options
from sennit.unsup.fit.signal_samples import SignalSampler, clock_columns
from sennit.unsup.fit.stream_samples import Buffer, Layer, StreamSampler

_log = logging.getLogger("sennit")


class Inputs(NamedTuple):
    """Without `validation`, part of `training` is held out."""

    training: Sampler
    validation: Sampler | None

    def outline(self) -> object:
        """Enough to tell that two processes have different data."""
        return [sampler and sampler.outline() for sampler in self]


def recorded(source: Any) -> list[str]:
    """What `settings.json` says of an argument: paths that hold from any folder."""
    if isinstance(source, Layer):
        return source.buffer.stream.paths or [IN_MEMORY]
    paths = _as_paths(source)
    return [IN_MEMORY] if paths is None else [str(path.absolute()) for path in paths]


def layers_of(source: Any) -> list[Layer] | None:
    """The layers of a stream, or of a folder that holds a captured one. None for any other data."""
    source = open_capture(_as_paths(source) or []) or source
    if not isinstance(source, Stream):
        return None
    buffer = Buffer(source)
    return [Layer(buffer, index) for index in range(len(source.hookpoints))]


def open_inputs(given: Mapping[str, Any], options: Options, folder: RunFolder | None) -> Inputs:
    """Open each of the `PATHS` as the user gave it, or else as the run that is resumed had it."""
    _require_whole_transcoder(options)
    if streams := _streams(given, options):
        return streams
    sources, rows = _sources(given, options, folder), options.get("rows")
    if "target" in sources and options.get("missing"):
        raise ValueError("A transcoder cannot learn from rows with empty cells. Remove them from both sides.")
    slides = recipe_for(options).slides

    def opened(name: str, **choices: Any) -> Rows | Images:
        takes_gaps = "target" not in sources and options.get("preprocess", True)
        data = open_data(sources[name], missing="keep" if takes_gaps else "error", **choices)
        # An empty cell is plainly a gap. In an array, NaN is more often a fault.
        is_strict = isinstance(data, Rows) and not (data.is_table or options.get("missing"))
        return data.refusing_nan() if is_strict else data  # type: ignore[union-attr]

    def sampler_for(data: Rows | Images) -> Sampler:
        if isinstance(data, Images):
            return PatchSampler(data)
        return SignalSampler(data) if slides else RowSampler(data)

    if "data" in sources:
        columns, exclude = options.get("columns"), options.get("exclude", [])
        data = opened("data", rows=rows, columns=columns, exclude=exclude)
        may_have_clock = slides and isinstance(data, Rows) and data.is_table and data is not sources["data"]
        if may_have_clock and not columns and (clocks := clock_columns(data)):  # type: ignore[arg-type]
            _log.info(f"{', '.join(map(repr, clocks))} rises steadily, so it is taken for the time.")
            data = opened("data", rows=rows, exclude=[*exclude, *clocks])
        training = sampler_for(data)
    else:
        training = PatchSampler(bundled_photos(), "the bundled photos")
    if rows and training.kind in ("images", "signal"):
        raise ValueError(training.refusal.format(option="`rows=True`", data=training.name))
    validation = None
    if "validation" in sources:
        columns = _columns_to_take(sources["validation"], training.columns)
        validation = sampler_for(opened("validation", rows=bool(rows), columns=columns))
    if "target" not in sources:
        return Inputs(training, validation)
    training = _with_target(training, sources["target"], rows, None)
    assert training.target is not None
    if validation:
        validation = _with_target(validation, sources["validation_target"], rows, training.target.columns)
    return Inputs(training, validation)


def _streams(given: Mapping[str, Any], options: Options) -> Inputs | None:
    def layer(name: str) -> Layer | None:
        source = given[name] if name in given else options.get(name)
        layers = [source] if isinstance(source, Layer) else source is not None and layers_of(source)
        return layers[0] if layers else None

    training, validation = layer("data"), layer("validation")
    if "host" in options and not (training and training.buffer.stream.runs_host):
        raise ValueError("A host's rows come from `sn.interpret.activations`. Give that as the data.")
    if "validation" in options and (training is None) != (validation is None):
        raise DataError("The data and `validation=` must both be streams of activations, or neither.")
    if training is None:
        return None
    if validation is None:
        return Inputs(StreamSampler(training, options), None)
    if (layer_judged := validation.hookpoint.layer) != training.hookpoint.layer:
        raise DataError(f"The data is of layer {training.hookpoint.layer}, but `validation=` of layer {layer_judged}.")
    stream = training.buffer.stream
    kept = _apart("data", list(stream.files), "validation", list(validation.buffer.stream.files))
    if len(kept) < len(stream.files):
        training.buffer.stream = stream.of_only(kept)
    return Inputs(StreamSampler(training, options), StreamSampler(validation, {"steps": 1}))


def _columns_to_take(source: Any, columns: Sequence[str] | None) -> Sequence[str] | None:
    """The training data's `columns`, unless `source` is open already, and so must have them."""
    if isinstance(source, Rows) and columns and source.columns and source.columns != tuple(columns):
        raise DataError(f"{source.names[0]} has other columns than the training data. Open it with those `columns=`.")
    return None if isinstance(source, Rows | Images) else columns


def _as_paths(source: Any) -> list[Path] | None:
    """The files and folders that an argument names, or None if it is data in memory."""
    items = source if isinstance(source, list | tuple) else [source]
    return list(map(Path, items)) if all(isinstance(item, str | os.PathLike) for item in items) else None


def _sources(given: Mapping[str, Any], options: Options, folder: RunFolder | None) -> dict[str, Any]:
    """For each of the `PATHS` that the run has, its files or its data in memory."""
    sources, files = {}, {}
    for name in PATHS:
        if name not in given and IN_MEMORY in options.get(name, []):
            raise ValueError(f"The run's {name} was in memory, not in a file. Give it again to resume.")
        source = given[name] if name in given else options.get(name, [])
        if isinstance(source, numbers.Number):
            raise TypeError(f"`{name}=` takes paths, an array or a data frame, not the number {source}.")
        if (paths := _as_paths(source)) is None:
            sources[name] = source
        elif name in given and not paths:
            raise DataError(f"`{name}=` is empty.")
        files[name] = data_files(paths or [], skip=files_of_run, rows=options.get("rows"))
    if folder:
        folder.require_apart_from([file for group in files.values() for file in group])
    # Each may lie in the folder of an earlier one, and is then no part of that.
    for earlier, later in itertools.combinations(PATHS, 2):
        files[earlier] = _apart(earlier, files[earlier], later, files[later])
    return sources | {name: group for name, group in files.items() if group}


def _require_whole_transcoder(options: Options) -> None:
    if options.get("skip") and "target" not in options:
        raise ValueError("`skip=True` is for a transcoder, and needs `target=`. An autoencoder's would copy its input.")
    needs_more_targets = "target" in options and "validation" in options
    if needs_more_targets and "validation_target" not in options:
        raise ValueError("With `target=`, `validation=` needs targets of its own. Give them with `validation_target=`.")
    if "validation_target" in options and not needs_more_targets:
        raise ValueError("`validation_target=` needs both `target=` and `validation=`.")


def _with_target(sampler: Sampler, source: Any, rows: bool | None, columns: Sequence[str] | None) -> RowSampler:
    sampler.require_use_for("target")
    assert isinstance(sampler, RowSampler)
    target = open_data(source, rows=bool(rows), columns=_columns_to_take(source, columns))
    if not isinstance(target, Rows):
        name = target.name(0)
        raise DataError(f"A target must be a matrix, but {name} holds images. For sequences, pass `rows=True`.")
    return RowSampler(sampler.rows, target)


def _apart(name: str, files: list[Path], other_name: str, other_files: list[Path]) -> list[Path]:
    """`files` without `other_files`."""
    others = set(map(_identity, other_files))
    kept = [file for file in files if _identity(file) not in others]
    what, use = ("data", "train on") if name == "data" else (f"`{name}=`", "use")
    if files and not kept:
        raise ValueError(f"`{other_name}=` names all of the {what}, which leaves nothing to {use}.")
    if len(kept) < len(files):
        fate = "are trained on" if name == "data" else "are kept"
        _log.info(f"Of the {len(files):,} files of {what}, {len(kept):,} {fate}, and the rest are for `{other_name}=`.")
    return kept


def _identity(path: Path) -> tuple[Path, str | None]:
    file, member = split_member(path)
    return file.resolve(), member
