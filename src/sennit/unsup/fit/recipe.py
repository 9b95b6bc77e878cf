"""`Recipe`: what one `model` of `fit` means."""

import abc
import math
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax

from sennit.core.param import State
from sennit.core.surgery import replace
from sennit.training.loss import Loss
from sennit.training.trainer import Trainer
from sennit.unsup.fit.datasets import Dataset, Sampler, rows_in_memory
from sennit.unsup.fit.metrics import Outcome, evaluate, prepared
from sennit.unsup.fit.outlier_units import with_outlier_units
from sennit.unsup.fit.pipeline import Pipeline, SparseModel
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.scaling import fit_preprocessor
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.fit.usage import usual_peaks
from sennit.unsup.sae.autoencoders import AutoEncoder, SparseAutoEncoder
from sennit.unsup.sae.calibration import calibrated, has_cutoff_to_set
from sennit.unsup.sae.sparse_codes import Bfloat16Dense, is_plain_dense

_MOST_TABLE_ATOMS = 4096
_ROWS_TO_CALIBRATE = 100
_BYTES_PER_VALUE = 4
# Of each weight: the first one, the current one, its gradient, its update and Adam's two moments.
_COPIES_ON_DEVICE = 6
# Of the weight and its moments, as a checkpoint is fetched. Of shards, the host holds a few copies of one part.
_COPIES_ON_HOST = 3


class Memory(NamedTuple):
    """The bytes that a run needs at its peak, roughly. On a CPU, the two add up."""

    device: int
    host: int


class Training(NamedTuple):
    """The arguments of `train`, but for the model."""

    loss: Loss
    batches: Iterable[Any]
    optimizer: optax.GradientTransformation


class Recipe(abc.ABC):
    """A kind of model, with the settings under which it learns clean filters.

    A subclass needs only `build`, and a row in a table of recipes. The data is scaled to a mean variance of 1, and
    `lam` is in those units.
    """

    defaults: Options = MappingProxyType(
        {"steps": 3000, "atoms": 256, "patch": 12, "lam": 1.2, "batch_size": 256, "rate": 0.003}
    )
    table_lam = 0.05
    """A table's model should keep nearly all of each row, where a patch's should keep only its edges."""
    own_options: tuple[str, ...] = ("rate", "precision")
    """Settings that are an error with a model that does not list them."""
    slides: ClassVar[bool] = False
    """Whether the model is convolutional, so that rows are a signal to it."""
    needs_penalty = False
    matrices: ClassVar[int] = 1
    """How many weights the size of the dictionary the model has."""
    averages: ClassVar[bool] = False
    """Whether the optimiser keeps a mean of the weights too."""
    code_copies = 4
    """How many arrays the size of a batch's codes a step holds at its peak."""

    def defaults_for(self, sampler: Sampler, given: Options) -> Options:
        """The settings that the user may leave out, for this data."""
        if sampler.kind != "table":
            return self.defaults
        # Rectified units need two atoms to span a column. A narrow table can afford many more.
        atoms = min(8 * sampler.width, max(self.defaults["atoms"], 2 * sampler.width), _MOST_TABLE_ATOMS)
        return {**self.defaults, "atoms": atoms, "lam": self.table_lam}

    def require_sound(self, settings: Settings) -> None:
        """Refuse settings that the model cannot be trained with."""
        if not 0 <= settings.lam < math.inf or (self.needs_penalty and settings.lam == 0):
            raise ValueError(f"`lam=` must be a positive number for `model={settings.model!r}`, got {settings.lam}.")
        if settings.rate is not None and not 0 < settings.rate < math.inf:
            raise ValueError(f"`rate=` must be a positive number, got {settings.rate}.")
        if settings.precision not in (None, "f32", "bf16"):
            raise ValueError(f"`precision=` must be f32 or bf16, not {settings.precision!r}.")

    @abc.abstractmethod
    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseModel:
        """The untrained model."""

    def pipeline(self, settings: Settings, dataset: Dataset) -> Pipeline:
        """The untrained model behind its preprocessing."""
        preprocess = fit_preprocessor(dataset, settings)
        return Pipeline(preprocess, self.build(settings, preprocess, dataset))

    def training(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> Training:
        """The model's own loss, on shuffled batches."""

        def loss(pipeline: Pipeline, *batch: jax.Array) -> jax.Array:
            model = _in_bfloat16(pipeline.model) if settings.precision == "bf16" else pipeline.model
            return model.loss(*prepared(pipeline, dataset, *batch))

        return Training(loss, dataset.batches(settings), self.optimizer(settings, dataset.sample_shape))

    def optimizer(self, settings: Settings, sample_shape: tuple[int, ...]) -> optax.GradientTransformation:
        """Adam, at a rate whose decay does not depend on `steps`, so that a finished run can be lengthened."""
        assert settings.rate is not None
        # The rate is for atoms of 144 entries. A longer atom of the same norm has smaller ones.
        rate = settings.rate * min(1.0, 12 / math.sqrt(self.atom_size(settings, sample_shape)))
        return optax.adam(lambda step: rate / (1 + step * rate / 6))

    def trained(self, settings: Settings, trainer: Trainer[Pipeline]) -> Pipeline:
        """The model that a run ends with. Every process must ask, since that may gather it."""
        return trainer.model

    def finished(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> Pipeline:
        """The trained model with what is settled only at the end."""
        if not isinstance(pipeline.model, SparseAutoEncoder):
            return pipeline
        rows = dataset.fitting if dataset.origin is None else dataset.fitting + np.array(dataset.origin)
        if (units := dataset.outlier_units) is not None:
            shift = np.subtract(dataset.origin or 0, pipeline.preprocess.origin or 0).astype(np.float32)
            pipeline = with_outlier_units(pipeline, units._replace(centre=units.centre + shift), rows)
        if has_cutoff_to_set(pipeline.model):
            # A model fits the rows that it has seen with fewer units than new ones.
            unseen = dataset.held_out if len(dataset.held_out) >= _ROWS_TO_CALIBRATE else dataset.fitting
            (x,) = prepared(pipeline, dataset, unseen[:: math.ceil(len(unseen) / rows_in_memory(dataset.sample_shape))])
            pipeline = replace(pipeline, "model", calibrated(pipeline.model, x))
        if settings.rows:
            pipeline = replace(pipeline, "peaks", State(usual_peaks(pipeline, rows), full_precision=True))
        return pipeline

    def metrics(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> dict[str, float]:
        """The figures that judge the trained model, on held-out samples."""
        return evaluate(self.outcome, pipeline, dataset, self.code_size(settings, dataset.sample_shape))

    def outcome(self, pipeline: Pipeline, x: jax.Array) -> Outcome:
        """What the figures are made of, for a batch of prepared samples."""
        model = pipeline.model
        codes = model.encode(x)
        output = model.decode(codes, x) if isinstance(model, AutoEncoder) else model.decoder(codes)
        return Outcome(codes, {"variance_explained": output})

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
        on_host = (_COPIES_ON_HOST + self.averages) * weights // shards
        return Memory(_BYTES_PER_VALUE * on_device, _BYTES_PER_VALUE * on_host)


def _in_bfloat16(model: Any) -> Any:
    """For the loss alone, so that the model which is kept is an ordinary one."""
    encoder = model.encoder
    if not is_plain_dense(encoder, may_rectify=True):
        raise ValueError("`precision='bf16'` needs an encoder that is one Dense layer.")
    bias = False if encoder.bias is None else encoder.bias
    return replace(model, "encoder", Bfloat16Dense.from_weights(encoder.weight, bias, encoder.activation))
