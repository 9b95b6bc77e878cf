"""`Sampler`: from the user's data to samples. Rows, signals and images each have their own."""

import abc
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from sennit.data.hookpoints import Hookpoint
from sennit.data.rows import Rows
from sennit.devices.processes import from_all, own_share
from sennit.training.batches import DataLoader
from sennit.unsup.fit.outliers import OutlierUnits
from sennit.unsup.fit.preprocessor import GapFiller
from sennit.unsup.fit.settings import Options, Settings

MOST_HELD_OUT = 5000
MOST_FITTED = 20_000
IMAGE_OPTIONS = (
    "patch",
    "color",
    "samples",
)
MATRIX_OPTIONS = ("keep_outliers", "standardize", "columns", "exclude", "missing", "target", "preprocess")
STREAM_OPTIONS = ("host", "layer", "context", "reuse")

# The most values that the held-out and the fitting samples may each have.
_MOST_VALUES_IN_MEMORY = 1 << 24
# Checkpoints hold the checksum, so this must not change.
_VALUES_PER_CHECKSUM_BLOCK = 1 << 20


class Matrix(Protocol):
    """Float32 samples, one a row, in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | np.ndarray, /) -> np.ndarray: ...


class Streamed(Protocol):
    """Endless batches of a host's activations, which are too many for a `Matrix`.

    Attributes:
        size: How many distinct rows a run draws on.
    """

    size: int
    hookpoint: Hookpoint

    def __iter__(self) -> Any: ...

    def host_figures(self, model: Any) -> dict[str, float]:
        """What the host makes of the held-out passages with this model spliced in, if it can be asked."""


class Dataset(NamedTuple):
    """The samples of a run, each flattened into a row."""

    name: str
    sample_shape: tuple[int, ...]
    training: Matrix
    held_out: Matrix
    fitting: np.ndarray
    """The part of `training` that preprocessing is fitted on."""
    checksum: int
    window: int | None = None
    """How many rows on disk are shuffled together."""
    outliers: int = 0
    columns: tuple[str, ...] | None = None
    origin: tuple[float, ...] | None = None
    """What has been subtracted from all these samples."""
    fill: GapFiller | None = None
    """What has filled their empty cells."""
    with_gaps: Matrix | None = None
    """The held-out rows as they were before that, if any has an empty cell."""
    target: "Dataset | None" = None
    """What a transcoder should give for each of these rows."""
    outlier_units: OutlierUnits | None = None
    """The units that will give what has been taken off the outliers in `training`."""
    stream: Streamed | None = None
    """What is trained on in place of `training`, which is then only its beginning."""

    @property
    def size(self) -> int:
        """The number of samples to train on."""
        return len(self.training) if self.stream is None else self.stream.size

    def batches(self, settings: Settings) -> Iterable[Any]:
        """What a model is trained on."""
        return self.loader(settings) if self.stream is None else self.stream

    @property
    def sides(self) -> "list[Dataset]":
        """This, and then its target if it has one."""
        return [self] if self.target is None else [self, self.target]

    @property
    def features(self) -> int:
        """The number of values in a sample."""
        return math.prod(self.sample_shape)

    def loader(self, settings: Settings) -> DataLoader:
        """Shuffled batches of the training samples, all of one size."""
        size = min(settings.batch_size, len(self.training))
        window = self.window and max(size, self.window)
        matrices = [side.training for side in self.sides]
        return DataLoader(*matrices, batch_size=size, shuffle=True, seed=settings.seed, drop_last=True, window=window)


class Sampler(abc.ABC):
    """Draws samples from the user's data, to train on and to judge by. Each process reads only its share."""

    kind: Literal["images", "matrix", "table", "signal", "stream"]
    defaults: Options
    foreign_options: ClassVar[tuple[str, ...]]
    """The options that are for the other kind of data."""
    refusal: ClassVar[str]
    """What to say of one, as a format with the fields `option` and `data`."""

    def __init__(self, name: str, width: int = 0, columns: tuple[str, ...] | None = None) -> None:
        self.name = name
        self.width = width
        self.columns = columns

    def require_use_for(self, option: str, wanted_by: str | None = None) -> None:
        """Refuse an option that means nothing for this kind of data."""
        if option in STREAM_OPTIONS and self.kind != "stream":
            raise ValueError(f"`{option}=` is for the activations that a host makes, not for {self.name}.")
        if option in self.foreign_options:
            raise ValueError(self.refusal.format(option=wanted_by or f"`{option}=`", data=self.name))

    @abc.abstractmethod
    def outline(self) -> object:
        """Enough to tell that two processes have different data, at little cost."""

    @abc.abstractmethod
    def sample_shape(self, settings: Settings) -> tuple[int, ...]:
        """`(features,)` for a row, or `(h, w, c)` for a patch."""

    def target_width(self) -> int | None:
        """The number of features that a transcoder puts out, or None if there is no target."""
        return None

    @abc.abstractmethod
    def dataset(self, settings: Settings, validation: "Sampler | None" = None) -> Dataset:
        """Samples to train on, and others to judge by: from `validation`, or else held out from this data."""


def first_and_count(first: str, count: int) -> str:
    """A name for `count` files."""
    return first if count == 1 else f"{first} and {count - 1:,} more"


def name_of(rows: Rows) -> str:
    """What to call the files of these rows."""
    return first_and_count(rows.names[0], len(rows.names))


def rows_in_memory(sample_shape: Sequence[int]) -> int:
    """How many samples may be held out, or fitted on, for their size."""
    return max(16, _MOST_VALUES_IN_MEMORY // math.prod(sample_shape))


def checksum(rows: Matrix, visit: Callable[[int, np.ndarray], None] = lambda first, block: None) -> int:
    """The same for any number of processes. `visit` sees each block that this one reads, and where it starts."""
    step = max(1, _VALUES_PER_CHECKSUM_BLOCK // rows.shape[1])
    total = 0
    for number in own_share(math.ceil(len(rows) / step)):
        block = rows[number * step : (number + 1) * step]
        total += zlib.crc32(block.data, number)
        visit(number * step, block)
    return int(from_all(np.array(total % 2**32, np.uint32)).sum(dtype=np.uint32))
