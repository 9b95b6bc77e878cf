"""`Recipe`: what one `--model` means."""

import abc
import math
from typing import ClassVar, NamedTuple

import jax
import optax

from sennit.training.trainer import Trainer
from sennit.unsup.fit import preprocessing
from sennit.unsup.fit.datasets import Dataset
from sennit.unsup.fit.metrics import Measures, evaluate, measures
from sennit.unsup.fit.pipeline import Pipeline, Preprocessor, SparseModel
from sennit.unsup.fit.settings import Options, Settings

_BYTES_PER_VALUE = 4
# Of each weight: the first one, the current one, its gradient, its update and Adam's two moments.
_COPIES_ON_DEVICE = 6
# Of the weight and its moments, as a checkpoint is fetched and then encoded.
_COPIES_ON_HOST = 6


class Memory(NamedTuple):
    """The bytes that a run needs at its peak, roughly. On a CPU, the two add up."""

    device: int
    host: int


class Recipe(abc.ABC):
    """A kind of model, with the settings under which it learns clean filters.

    A subclass needs only `build`, and a row in `RECIPES`. The data is scaled to a mean variance of 1, and `lam` is in
    those units.
    """

    defaults: ClassVar[Options] = {
        "steps": 3000,
        "atoms": 256,
        "patch": 12,
        "lam": 1.2,
        "batch_size": 256,
        "rate": 0.003,
    }
    atoms_per_feature: ClassVar[int | None] = None
    """With `--rows`, the default `atoms` is this many times the data's width."""
    own_options: ClassVar[tuple[str, ...]] = ()
    """Settings that are an error with a model that does not list them."""
    needs_images: ClassVar[bool] = False
    needs_penalty: ClassVar[bool] = False
    matrices: ClassVar[int] = 1
    """How many weights the size of the dictionary the model has."""
    averages: ClassVar[bool] = False
    """Whether the optimiser keeps a mean of the weights too."""
    code_copies: ClassVar[int] = 4
    """How many arrays the size of a batch's codes a step holds at its peak."""

    def completed(self, settings: Settings) -> Settings:
        """The settings, checked, and with the defaults that depend on other settings."""
        if not 0 <= settings.lam < math.inf or (self.needs_penalty and settings.lam == 0):
            raise ValueError(f"--lam must be a positive number for --model {settings.model}, got {settings.lam}.")
        if not 0 < settings.rate < math.inf:
            raise ValueError(f"--rate must be a positive number, got {settings.rate}.")
        return settings

    def preprocessor(self, settings: Settings, dataset: Dataset) -> Preprocessor:
        """The preprocessing, fitted to the data."""
        return preprocessing.fit(dataset, settings)

    @abc.abstractmethod
    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseModel:
        """The untrained model."""

    def pipeline(self, settings: Settings, dataset: Dataset) -> Pipeline:
        """The untrained model behind its preprocessing."""
        preprocess = self.preprocessor(settings, dataset)
        return Pipeline(preprocess, self.build(settings, preprocess, dataset))

    def optimizer(self, settings: Settings, sample_shape: tuple[int, ...]) -> optax.GradientTransformation:
        """Adam, at a rate whose decay does not depend on `steps`, so that a finished run can be lengthened."""
        # The rate is for atoms of 144 entries. A longer atom of the same norm has smaller ones.
        rate = settings.rate * min(1.0, 12 / math.sqrt(self.atom_size(settings, sample_shape)))
        return optax.adam(lambda step: rate / (1 + step * rate / 6))

    def trained(self, settings: Settings, trainer: Trainer[Pipeline]) -> Pipeline:
        """The model that a run ends with. Every process must ask, since that gathers it."""
        return trainer.model

    def metrics(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> dict[str, float]:
        """The figures that judge the trained model, on held-out samples."""
        code_size = self.code_size(settings, dataset.sample_shape)
        return evaluate(self.measure, pipeline, [side.held_out for side in dataset.sides], code_size)

    def measure(self, pipeline: Pipeline, x: jax.Array) -> Measures:
        """What the figures are made of, for a batch of raw samples."""
        return measures(pipeline.prepare(x), pipeline.encode(x), pipeline.model.decoder)

    def atom_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        """The number of entries in one atom."""
        return math.prod(sample_shape)

    def code_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        """The number of entries in one sample's code."""
        return settings.atoms

    def memory(
        self, settings: Settings, sample_shape: tuple[int, ...], target_width: int | None, devices: int, shards: int
    ) -> Memory:
        """What training needs, with each batch split over `devices`, and the weights into `shards`."""
        width = self.atom_size(settings, sample_shape)
        weights = settings.atoms * ((self.matrices - 1) * width + (target_width or width))
        if settings.skip and target_width:
            weights += width * target_width
        codes = self.code_copies * (settings.batch_size // devices) * self.code_size(settings, sample_shape)
        on_device = (_COPIES_ON_DEVICE + self.averages) * weights // shards + codes
        on_host = (_COPIES_ON_HOST + 2 * self.averages) * weights
        return Memory(_BYTES_PER_VALUE * on_device, _BYTES_PER_VALUE * on_host)
