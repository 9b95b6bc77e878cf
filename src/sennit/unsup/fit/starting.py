"""`start=`: going on from a trained autoencoder, Sennit's or a peer's, on new data."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.maps import fmap_with_path, ties
from sennit.core.param import Param
from sennit.core.surgery import replace
from sennit.core.traversal import flatten
from sennit.data.errors import DataError
from sennit.training.trainer import Trainer
from sennit.unsup.coding.atoms import unit_atoms
from sennit.unsup.fit.autoencoder_recipes import AUTOENCODERS, keep_average
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.metrics import prepared
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.recipe import Recipe, Training
from sennit.unsup.fit.saved_models import open_model
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.sae.terms import DeadUnits, can_revive

_NAMES = {recipe.sparsifier: name for name, recipe in AUTOENCODERS.items()}
_RATE = 0.01
_STEPS_TO_WARM_UP = 100
_STEPS_TO_HALVE_THE_RATE = 2000
_ROWS_FOR_THE_SIZES = 256


class StartedRecipe(Recipe):
    """The model keeps its own units and preprocessing, so it begins with just the outputs that it had.

    It is the optimiser that takes up the data's scale: `rate` is a share of each parameter's usual size.

    Attributes:
        settings: Those that the model fixes.
    """

    matrices = 2
    averages = True

    def __init__(self, given: Options, sampler: Sampler) -> None:
        self._pipeline, self._source = open_model(Path(given["start"]))
        model, preprocess = self._pipeline.model, self._pipeline.preprocess
        if not isinstance(model, SparseAutoEncoder) or type(model.sparsifier) not in _NAMES:
            raise ValueError(f"`start=` takes an autoencoder with a built-in sparsifier, but {self._source} is none.")
        is_transcoder = isinstance(self._pipeline, TranscoderPipeline)
        if is_transcoder != ("target" in given):
            raise ValueError(f"{self._source} is {'a' if is_transcoder else 'no'} transcoder: check `target=`.")
        self.settings: dict[str, Any] = {"model": _NAMES[type(model.sparsifier)], "atoms": len(model.atoms)}
        self.settings["whiten"] = preprocess.whiten is not None
        if len(preprocess.sample_shape) == 3 and sampler.kind == "images":
            self.settings |= {"patch": preprocess.sample_shape[0], "color": preprocess.sample_shape[2] == 3}
        for name, value in self.settings.items():
            if given.get(name, value) != value:
                raise ValueError(f"{self._source} has `{name}={value}`, not {given[name]}. Leave that option out.")
        k = getattr(model.sparsifier, "k", None)
        self.defaults = {**Recipe.defaults, "rate": _RATE, "lam": model.lam, **({"k": k} if k else {})}
        if k and given.get("lam", model.lam) != model.lam and AUTOENCODERS[self.settings["model"]].needs_penalty:
            raise ValueError(f"{self._source} finds its own `lam=`. Its sparsity is set by `k=`.")
        if "k" in given and not k:
            raise ValueError(f"{self._source} has no `k=` to change. Its sparsity is set by `lam=`.")
        self.needs_penalty = AUTOENCODERS[self.settings["model"]].needs_penalty or self.settings["model"] == "tied"
        if self.needs_penalty and not given.get("lam", model.lam):
            raise ValueError(f"{self._source} does not say what penalty made it sparse. Give it with `lam=`.")
        self.code_copies = 8 if self.needs_penalty else 4

    def defaults_for(self, sampler: Sampler, given: Options) -> Options:
        return self.defaults

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseAutoEncoder:
        model: Any = replace(self._pipeline.model, "sparsifier.lam", settings.lam)
        if settings.k:
            model = replace(model, "sparsifier.control.k" if self.needs_penalty else "sparsifier.k", settings.k)
        if can_revive(model.encoder, model.decoder) and not any(isinstance(term, DeadUnits) for term in model.terms):
            model = replace(model, "terms", (*model.terms, DeadUnits(settings.atoms)))
        return model

    def pipeline(self, settings: Settings, dataset: Dataset) -> Pipeline:
        pipeline = self._pipeline
        for side, own in zip(dataset.sides, (pipeline.preprocess, pipeline.output)):
            if side.sample_shape != own.sample_shape:
                width, wanted = side.features, math.prod(own.sample_shape)
                raise DataError(f"{side.name} has a width of {width}, but {self._source} needs {wanted} features.")
            if side.columns and own.columns and side.columns != own.columns:
                raise DataError(f"{side.name} has other columns than {self._source}. Give its own with `columns=`.")
        return replace(replace(pipeline, "peaks", None), "model", self.build(settings, pipeline.preprocess, dataset))

    def training(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> Training:
        rate = settings.rate or _RATE
        some = [side.fitting[:: math.ceil(len(side.fitting) / _ROWS_FOR_THE_SIZES)] for side in dataset.sides]
        x, *target = prepared(pipeline, dataset, *some)
        spread = _spread((x, *target)[-1])
        of_vectors = {"model.decoder.bias": spread, "model.sparsifier.log_gain": 1.0}
        of_scores = _spread(pipeline.model.scores(x))

        def size_of(path: str, array: jax.Array) -> float:
            if array.ndim < 2:
                return of_vectors.get(path, of_scores)
            return float(np.sqrt(np.square(np.asarray(array), dtype=float).mean())) or spread / _spread(x) / len(array)

        flat = flatten(pipeline)
        by_path = {flat.layout.paths[i]: size_of(flat.layout.paths[i], flat.arrays[i]) for i in flat.layout.trainable()}

        def scaled(factor: float) -> optax.GradientTransformation:
            return optax.stateless(
                lambda tree, _: fmap_with_path(lambda at, a: a * (factor * by_path.get(at, 1)), tree)
            )

        def schedule(step: jax.Array) -> jax.Array:
            return rate * jnp.minimum(1, (step + 1) / _STEPS_TO_WARM_UP) / (1 + step / _STEPS_TO_HALVE_THE_RATE)

        optimizer = optax.chain(scaled(1 / spread**2), optax.adam(schedule), scaled(1.0), keep_average())
        return super().training(settings, pipeline, dataset)._replace(optimizer=optimizer)

    def trained(self, settings: Settings, trainer: Trainer[Pipeline]) -> Pipeline:
        mean = trainer.model_from(lambda state, _: state[-1].params)
        if ties(mean) or not mean.model.normalize:
            return mean
        return replace(mean, "model.decoder.weight", Param(unit_atoms(mean.model.decoder)))


def _spread(rows: jax.Array) -> float:
    """The root of the columns' mean variance."""
    return float(np.sqrt(np.asarray(rows, float).var(0).mean())) or 1.0
