"""The folder of a run of `sennit train`."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sennit.cli.messages import say
from sennit.data.folders import is_among
from sennit.files.locks import claimed
from sennit.files.models import load
from sennit.files.writing import remove_leftovers, sync_folder, write_json
from sennit.training.trainer import NonFiniteError
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.settings import MAY_CHANGE, VERSION, Options, Settings, flag, require_types
from sennit.unsup.fit.table import RECIPES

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


def load_pipeline(file: Path) -> Pipeline:
    """The model in a file that `sennit train` wrote."""
    pipeline = load(file)
    if not isinstance(pipeline, Pipeline):
        raise ValueError(f"{file} holds a {type(pipeline).__name__}, not a model from `sennit train`.")
    return pipeline


def files_of_run(folder: Path) -> Sequence[str]:
    """The names in a folder that are a run's, and so are not data even if they lie among it."""
    is_run = (folder / SETTINGS).exists() and model_file(folder).exists()
    return FILES if is_run else ()


class Run:
    """One command's work in the folder `out`.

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
            raise ValueError(f"{out} already holds a run's {earlier[0]}. Pass --resume, another --out, or --overwrite.")
        is_replacement = (overwrite and bool(earlier)) or (resume and _goes_on_with_replacement(out, given))
        self.folder = out / _NEXT if is_replacement else out
        self.options: Options = {"version": VERSION, **given}
        if resume and (self.folder / SETTINGS).exists():
            self.options = _resumed_options(self.folder, given)
        if is_writer and resume and (self.folder / MODEL).exists() and not self.checkpoint.exists():
            raise ValueError(f"{out} holds a model but no checkpoint to resume from. Pass --overwrite to replace it.")

    @property
    def checkpoint(self) -> Path:
        """The file that the run is saved in as it goes."""
        return self.folder / CHECKPOINT

    def require_apart_from(self, data: Sequence[Path]) -> None:
        """Refuse to write over any of these files."""
        for name in FILES:
            if is_among(self.out / name, data):
                raise ValueError(f"The run would overwrite the data in {self.out / name}. Choose another --out.")

    def prepare(self) -> None:
        """Make the folder ready for a first checkpoint."""
        if not self.is_writer:
            return
        if not self.resumes:
            _discard_replacement(self.out)
        self.folder.mkdir(exist_ok=True)
        for name in FILES:
            remove_leftovers(self.folder / name)

    def begin(self, settings: Settings) -> None:
        """Record that the run is under way. Call this once its checkpoint, if it has one, has been accepted."""
        if not self.is_writer:
            return
        if self.folder == self.out and (self.out / _NEXT).exists():
            say(f"The unfinished run in {self.out / _NEXT} is dropped, since these options are the earlier run's.")
            _discard_replacement(self.out)
        (self.folder / METRICS).unlink(missing_ok=True)
        write_json(self.folder / SETTINGS, settings.options())

    def finish(self) -> None:
        """Put a finished run in the place of the earlier one."""
        if self.folder != self.out:
            self.folder.rename(self.out / _WHOLE)
            _move_into_place(self.out)


@contextlib.contextmanager
def opened(out: Path, given: Options, *, resume: bool, overwrite: bool, is_writer: bool) -> Iterator[Run]:
    """The run in `out`, which no other command may write until the block ends."""
    if resume and overwrite:
        raise ValueError("Give --resume or --overwrite, not both.")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"--out must be a folder, but {nearest} is a file.")
    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(claimed(out, out / _LOCK))
            # A crash or Ctrl-C among the moves is made good by the next command, or by this one as it ends.
            _move_into_place(out)
            stack.callback(_move_into_place, out)
        run = Run(out, given, resume=resume, overwrite=overwrite, is_writer=is_writer)
        try:
            yield run
        except NonFiniteError:
            if is_writer:
                _discard_replacement(out)  # Resuming it would only fail again.
            raise
        except (KeyboardInterrupt, SystemExit):
            if (run.folder / SETTINGS).exists() and run.checkpoint.exists():
                say(f"The run is saved in {run.checkpoint}. Pass --resume to go on.")
            raise


def _move_into_place(out: Path) -> None:
    whole = out / _WHOLE
    if whole.is_dir():
        for name in FILES:
            if (whole / name).exists():
                (whole / name).replace(out / name)
        sync_folder(out)
        shutil.rmtree(whole)


def _discard_replacement(out: Path) -> None:
    if (out / _NEXT).is_dir():
        shutil.rmtree(out / _NEXT)


def _goes_on_with_replacement(out: Path, given: Options) -> bool:
    """Whether `--resume` means a stopped `--overwrite`. It does, unless the options fit only the earlier run."""
    if not (out / _NEXT / SETTINGS).exists():
        return False
    if not (out / SETTINGS).exists() or not _conflicts(_saved_options(out / _NEXT), given):
        return True
    return bool(_conflicts(_saved_options(out), given))


def _resumed_options(folder: Path, given: Options) -> Options:
    saved = _saved_options(folder)
    for name in _conflicts(saved, given):
        was = f"with {flag(name)} {saved[name]}, not {given[name]}" if name in saved else f"without {flag(name)}"
        raise ValueError(f"Cannot resume {folder}: it was run {was}.")
    return {**saved, **given}


def _conflicts(saved: Options, given: Options) -> list[str]:
    conflicts = [name for name, value in given.items() if name not in MAY_CHANGE and saved.get(name) != value]
    # With a new --validation the rows that were held out would be trained on, and a new --target makes another model.
    return conflicts + [name for name in ("validation", "target") if name in given and name not in saved]


def _saved_options(folder: Path) -> Options:
    path = folder / SETTINGS
    try:
        saved = dict(json.loads(path.read_bytes()))
        is_newer = saved.get("version", 1) > VERSION
        if not is_newer:
            require_types(saved)
            if saved["model"] not in RECIPES:
                raise ValueError(f"there is no model {saved['model']}")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Remove it and give the options again.") from None
    if is_newer:
        raise ValueError(f"{folder} was written by a newer Sennit. Upgrade Sennit to resume it.")
    return saved
