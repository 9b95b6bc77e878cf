"""The models of `fit` whose codes come from a solver."""

import math
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
import optax

from sennit.training.batches import Gather
from sennit.unsup.coding.coding import SparseCoder, border_weights
from sennit.unsup.coding.online import OnlineLearner
from sennit.unsup.coding.psd import ConvPSD, LinearPSD
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.metrics import Outcome
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.recipe import Recipe, Training
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.solvers.penalties import chosen_penalty

_IMAGE_KERNEL, _SIGNAL_KERNEL = 9, 32
_KERNELS_IN_A_WINDOW = 4


class DictionaryRecipe(Recipe):
    """Atoms for the lasso, or with `k` or `error` for OMP, from the online learner of `learn_dictionary`."""

    defaults: Options = MappingProxyType({"steps": 200, "atoms": 256, "patch": 12, "lam": 1.5, "batch_size": 512})
    table_lam = 0.2
    own_options = ("k", "error", "nonnegative", "nonnegative_atoms")

    def defaults_for(self, sampler: Sampler, given: Options) -> Options:
        return {**super().defaults_for(sampler, given), **({"lam": 0.0} if {"k", "error"} & given.keys() else {})}

    def require_sound(self, settings: Settings) -> None:
        super().require_sound(settings)
        if bool(settings.lam) == _is_pursuit(settings):
            raise ValueError("`model='dictionary'` needs a positive `lam=`, or in its place `k=` or `error=`.")

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        return _learner(settings, preprocess, dataset).model

    def training(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> Training:
        """The learner runs on the host and `train` follows it, which gives it checkpoints, signals and progress."""

        def loss(pipeline: Pipeline, energy: jax.Array, atoms: jax.Array) -> jax.Array:
            # One step of plain descent takes the model to these atoms.
            weight = pipeline.model.decoder.weight.value
            fixed = jax.lax.stop_gradient(weight)
            return energy + ((weight - fixed) * (fixed - atoms)).sum()

        return Training(loss, _Learning(settings, pipeline, dataset), optax.sgd(1.0))


class _Learning:
    """The energy and the atoms after each of the learner's steps, with the state that a checkpoint keeps."""

    def __init__(self, settings: Settings, pipeline: Pipeline, dataset: Dataset) -> None:
        self._learner = _learner(settings, pipeline.preprocess, dataset)
        self._learner.atoms[:] = np.asarray(pipeline.model.atoms)
        self._preprocess = pipeline.preprocess
        self._samples = dataset.training
        self._loader = dataset.loader(settings)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Gather]]:
        transform = jax.jit(Preprocessor.transform)
        while True:
            rows = self._loader.row_numbers(*divmod(self._learner.steps_done, len(self._loader)), 1)
            energy = self._learner.step(transform(self._preprocess, self._samples[rows]))
            atoms = self._learner.atoms.copy()
            # A plain array would be taken for one process's share of the batch.
            yield np.array(energy, np.float32), Gather(atoms, np.arange(len(atoms)))

    def state(self) -> dict[str, np.ndarray]:
        return self._learner.state()

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self._learner.restore(state)


class PSDRecipe(Recipe):
    """Atoms, and an encoder that predicts their codes."""

    defaults: Options = MappingProxyType(
        {**Recipe.defaults, "lam": 1.5, "rate": 0.02, "beta": 0.1, "encoder": "tanh_shrink"}
    )
    table_lam = 0.2
    own_options: tuple[str, ...] = ("rate", "beta", "encoder", "nonnegative")
    needs_penalty = True
    matrices = 2
    code_copies = 12

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        return LinearPSD(dataset.features, settings.atoms, **_psd_options(settings))

    def outcome(self, pipeline: Pipeline, x: jax.Array) -> Outcome:
        """The encoder's outputs are never exactly zero, so sparsity is that of the solver's codes."""
        model: Any = pipeline.model
        codes = model.infer(x, joint=False)
        outputs = {"variance_explained": model.decoder(codes), "encoder_variance_explained": model(x)}
        weights = border_weights(x.shape[1:-1], model.atoms.shape[:-2]) if self.slides else None
        return Outcome(codes, outputs, weights)


class ConvPSDRecipe(PSDRecipe):
    """PSD with filters that slide over a patch, or along a signal."""

    defaults: Options = MappingProxyType(
        dict(PSDRecipe.defaults, steps=2000, atoms=16, patch=25, lam=1.0, batch_size=16, rate=0.01)
    )
    own_options = (*PSDRecipe.own_options, "kernel")
    slides = True

    def defaults_for(self, sampler: Sampler, given: Options) -> Options:
        if sampler.kind == "images":
            return {**self.defaults, "kernel": min(_IMAGE_KERNEL, given.get("patch", self.defaults["patch"]) // 2 + 1)}
        kernel = given.get("kernel", min(_SIGNAL_KERNEL, given.get("patch", 2 * _SIGNAL_KERNEL) // 2 + 1))
        return {**self.defaults, "atoms": 4, "lam": 2.0, "kernel": kernel, "patch": _KERNELS_IN_A_WINDOW * kernel}

    def require_sound(self, settings: Settings) -> None:
        if _kernel(settings) > (settings.patch or 0):
            raise ValueError(f"`kernel=` is {settings.kernel}, larger than the patch of {settings.patch}.")
        super().require_sound(settings)

    def build(self, settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> SparseCoder:
        *sides, channels = dataset.sample_shape
        return ConvPSD((_kernel(settings),) * len(sides), channels, settings.atoms, steps=20, **_psd_options(settings))

    def atom_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        return _kernel(settings) ** (len(sample_shape) - 1) * sample_shape[-1]

    def code_size(self, settings: Settings, sample_shape: tuple[int, ...]) -> int:
        return math.prod(side - _kernel(settings) + 1 for side in sample_shape[:-1]) * settings.atoms


DICTIONARIES: dict[str, Recipe] = {"dictionary": DictionaryRecipe(), "psd": PSDRecipe(), "conv-psd": ConvPSDRecipe()}


def _is_pursuit(settings: Settings) -> bool:
    return settings.k is not None or settings.error is not None


def _learner(settings: Settings, preprocess: Preprocessor, dataset: Dataset) -> OnlineLearner:
    return OnlineLearner(
        np.asarray(preprocess.transform(dataset.fitting)),
        settings.atoms,
        None if _is_pursuit(settings) else settings.lam,
        # So that a finished run can be lengthened, its steps depend on their number only where they must.
        steps=settings.steps if settings.k is None and settings.error else DictionaryRecipe.defaults["steps"],
        penalty=chosen_penalty(settings.penalty, bool(settings.nonnegative)),
        k=settings.k,
        error=settings.error,
        nonnegative_atoms=settings.nonnegative_atoms,
        seed=settings.seed,
    )


def _psd_options(settings: Settings) -> dict[str, Any]:
    options = {name: getattr(settings, name) for name in ("lam", "beta", "encoder", "penalty")}
    return options | {"nonnegative": bool(settings.nonnegative), "key": jax.random.key(settings.seed)}


def _kernel(settings: Settings) -> int:
    assert settings.kernel is not None
    return settings.kernel
