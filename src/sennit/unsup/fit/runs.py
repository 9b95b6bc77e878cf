"""The folder of a run."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sennit.data.folders import is_among
from sennit.files.locks import claimed
from sennit.files.run_settings import read_settings, write_settings
from sennit.files.writing import remove_leftovers, replacing, sync_folder
from sennit.training.trainer import NonFiniteError
from sennit.unsup.fit.defaults import RECIPES
from sennit.unsup.fit.settings import MAY_CHANGE, Options, Settings, as_json, checked

MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
SETTINGS = "settings.json"
FILTERS = "filters.png"
RECONSTRUCTIONS = "reconstructions.png"
LOSS = "loss.png"
METRICS = "metrics.json"

RESULTS = (MODEL, FILTERS, RECONSTRUCTIONS, LOSS, METRICS)
# In the order in which they are written. The metrics come last, and so mark a finished run.
FILES = (CHECKPOINT, SETTINGS, *RESULTS)

_log = logging.getLogger("sennit")

_LOCK = ".lock"
# A run that is to replace another grows in the first of these, which takes the second name once it is whole.
_NEXT = ".next"
_WHOLE = ".whole"


def model_file(path: Path) -> Path:
    """A file, or the model in a run's folder: the checkpoint if the run has not finished."""
    if not path.is_dir():
        return path
    is_finished = (path / METRICS).exists() and (path / MODEL).exists()
    if not is_finished and (path / CHECKPOINT).exists():
        return path / CHECKPOINT
    return path / MODEL


def latest_settings(out: Path) -> Path | None:
    """The settings of the run that resuming `out` would most likely go on with, if there is one."""
    return next((file for file in (out / _NEXT / SETTINGS, out / SETTINGS) if file.is_file()), None)


def files_of_run(folder: Path) -> Sequence[str]:
    """The names in a folder that are a run's, and so are not data even if they lie among it."""
    is_run = (folder / SETTINGS).exists() and model_file(folder).exists()
    return FILES if is_run else ()


class FitError(ValueError):
    """Training ended in a model that is no better than the mean. No model is saved, and any earlier run stands.

    Attributes:
        model: That model.
    """

    def __init__(self, message: str, model: Any = None) -> None:
        super().__init__(message)
        self.model = model


class RunFolder:
    """One call's work in the folder `out`.

    Attributes:
        folder: Where its files go: `out`, or a hidden folder in it until they can replace an earlier run's.
        options: What the user gave, and the rest from the run that is resumed.
        is_writer: False in every process but the first.
    """

    def __init__(self, out: Path, given: Options, *, resume: bool, overwrite: bool, is_writer: bool) -> None:
        self.out = out
        self.resumes = resume
        self.is_writer = is_writer
        earlier = [name for name in (*RESULTS, CHECKPOINT, SETTINGS) if (out / name).exists()]
        if is_writer and earlier and not (resume or overwrite):
            raise ValueError(
                f"{out} already holds a run's {earlier[0]}. Pass `resume=True`, another `out=`, or `overwrite=True`."
            )
        is_replacement = (overwrite and bool(earlier)) or (resume and _goes_on_with_replacement(out, given))
        self.folder = out / _NEXT if is_replacement else out
        self.options: Options = given
        if resume and (self.folder / SETTINGS).exists():
            self.options = _resumed_options(self.folder, given)
        if is_writer and resume and (self.folder / MODEL).exists() and not self.checkpoint.exists():
            raise ValueError(
                f"{out} holds a model but no checkpoint to resume from. Pass `overwrite=True` to replace it."
            )
        # A finished run is lengthened in a copy, so that it stands if that fails.
        self._lengthens = resume and self.folder == out and all((out / name).exists() for name in (METRICS, CHECKPOINT))
        if self._lengthens and not (out / _NEXT).exists():
            self.folder = out / _NEXT

    @property
    def checkpoint(self) -> Path:
        """The file that the run is saved in as it goes."""
        return self.folder / CHECKPOINT

    def require_apart_from(self, data: Sequence[Path]) -> None:
        """Refuse to write over any of these files."""
        for name in FILES:
            if is_among(self.out / name, data):
                raise ValueError(f"The run would overwrite the data in {self.out / name}. Choose another `out=`.")

    def prepare(self) -> None:
        """Make the folder ready for a first checkpoint."""
        if not self.is_writer:
            return
        if not self.resumes:
            _discard_replacement(self.out)
        self.folder.mkdir(exist_ok=True)
        for name in FILES:
            remove_leftovers(self.folder / name)
        if self._lengthens and self.folder != self.out:
            with replacing(self.checkpoint) as copy:
                shutil.copyfile(self.out / CHECKPOINT, copy)

    def begin(self, settings: Settings) -> None:
        """Record that the run is under way. Call this once its checkpoint, if it has one, has been accepted."""
        if not self.is_writer:
            return
        if self.folder == self.out and (self.out / _NEXT).exists():
            _log.info(f"The unfinished run in {self.out / _NEXT} is dropped: these options are the earlier run's.")
            _discard_replacement(self.out)
        (self.folder / METRICS).unlink(missing_ok=True)
        write_settings(self.folder / SETTINGS, settings.options())

    def finish(self) -> None:
        """Put a finished run in the place of the earlier one."""
        if self.folder != self.out:
            self.folder.rename(self.out / _WHOLE)
            _move_into_place(self.out)


@contextlib.contextmanager
def opened(out: Path, given: Options, *, resume: bool, overwrite: bool, is_writer: bool) -> Iterator[RunFolder]:
    """The run in `out`, which no other call may write until the block ends."""
    if resume and overwrite:
        raise ValueError("Give `resume=True` or `overwrite=True`, not both.")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"`out=` must be a folder, but {nearest} is a file.")
    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(claimed(out, out / _LOCK))
            # A crash or Ctrl-C among the moves is made good by the next command, or by this one as it ends.
            _move_into_place(out)
            stack.callback(_move_into_place, out)
        run = RunFolder(out, given, resume=resume, overwrite=overwrite, is_writer=is_writer)
        try:
            yield run
        except FitError:
            if is_writer and (out / MODEL).exists():
                _discard_replacement(out)
            elif is_writer and run.folder == out:  # More steps may mend it, but no command should take it for a model.
                (out / _NEXT).mkdir(exist_ok=True)
                for name in (CHECKPOINT, SETTINGS):
                    (out / name).replace(out / _NEXT / name)
            raise
        except NonFiniteError:
            if is_writer:
                _discard_replacement(out)  # Resuming it would only fail again.
            raise
        except (KeyboardInterrupt, SystemExit):
            if (run.folder / SETTINGS).exists() and run.checkpoint.exists():
                _log.info(f"The run is saved in {run.checkpoint}. Pass `resume=True` to go on.")
            raise
        finally:
            if is_writer and not (out / _NEXT / SETTINGS).exists():
                _discard_replacement(out)  # It never began.


def _move_into_place(out: Path) -> None:
    whole = out / _WHOLE
    if whole.is_dir():
        # The pictures are moved after the model, so while that is here, one that is missing was never drawn.
        for name in (FILTERS, RECONSTRUCTIONS) if (whole / MODEL).exists() else ():
            if not (whole / name).exists():
                (out / name).unlink(missing_ok=True)
        for name in FILES:
            if (whole / name).exists():
                (whole / name).replace(out / name)
        sync_folder(out)
        shutil.rmtree(whole)


def _discard_replacement(out: Path) -> None:
    if (out / _NEXT).is_dir():
        shutil.rmtree(out / _NEXT)


def _goes_on_with_replacement(out: Path, given: Options) -> bool:
    """Whether resuming means a replacement that was stopped. It does, unless the options fit only the earlier run."""
    if not (out / _NEXT / SETTINGS).exists():
        return False
    if not (out / SETTINGS).exists() or not _conflicts(_saved_options(out / _NEXT), given):
        return True
    return bool(_conflicts(_saved_options(out), given))


def _resumed_options(folder: Path, given: Options) -> Options:
    saved = _saved_options(folder)
    for name in _conflicts(saved, given):
        was = f"with `{name}={saved[name]}`, not {as_json(given)[name]}" if name in saved else f"without `{name}=`"
        raise ValueError(f"Cannot resume {folder}: it was run {was}.")
    if "penalty" in saved and "penalty" not in given:
        raise ValueError(f"Cannot resume {folder} without its `penalty=`, a {saved['penalty']}. Give it again.")
    return {**saved, **given}


def _conflicts(saved: Options, given: Options) -> list[str]:
    conflicts = [name for name, value in as_json(given).items() if name not in MAY_CHANGE and saved.get(name) != value]
    # With new validation data the rows that were held out would be trained on, and a new target makes another model.
    return conflicts + [name for name in ("validation", "target") if name in given and name not in saved]


def _saved_options(folder: Path) -> Options:
    path = folder / SETTINGS
    saved = read_settings(path)
    try:
        if saved["model"] not in RECIPES:
            raise ValueError(f"there is no model {saved['model']}")
        return saved | checked({name: value for name, value in saved.items() if name != "penalty"})
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Remove it and give the options again.") from None
