"""Dictionary learning, PSD and the sparse autoencoder as scikit-learn transformers."""

import functools
import threading
from numbers import Integral, Real
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from sennit.core.param import Param
from sennit.layers.dense import Dense
from sennit.training.batches import in_blocks
from sennit.training.trainer import Trainer
from sennit.unsup.models.autoencoders import SparseAutoEncoder
from sennit.unsup.models.coding import dense_decoder
from sennit.unsup.models.online import learn_dictionary
from sennit.unsup.models.psd import LinearPSD

_BLOCK = 256
_encode = jax.jit(lambda model, x: model.encode(x))
_decode = jax.jit(lambda model, codes: model.decoder(codes))


class _Coder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    n_components: int | None
    steps: int
    batch_size: int
    random_state: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn `model_` and its atoms, `components_`, from the rows of `X`. `y` is ignored."""
        X = validate_data(self, X, dtype=jnp.result_type(float))
        n_code = X.shape[1] if self.n_components is None else self.n_components
        for name, count in {"n_components": n_code, "steps": self.steps, "batch_size": self.batch_size}.items():
            check_scalar(count, name, Integral, min_val=1)
        self.model_ = self._fitted(X, int(n_code), int(check_random_state(self.random_state).randint(2**31 - 1)))
        self.components_ = np.array(self.model_.atoms)
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The codes of the rows of `X`, in the model's dtype."""
        check_is_fitted(self, "model_")
        return self._codes(validate_data(self, X, dtype=self.components_.dtype, reset=False))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The reconstructions from the codes in the rows of `X`."""
        check_is_fitted(self, "model_")
        codes = check_array(X, dtype=self.components_.dtype)
        if codes.shape[1] != len(self.components_):
            raise ValueError(f"X has {codes.shape[1]} columns, but there are {len(self.components_)} components.")
        return in_blocks(functools.partial(_decode, self.model_), codes, _BLOCK)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [jnp.result_type(float).name]
        return tags

    def _fitted(self, x: np.ndarray, n_code: int, seed: int) -> Any:
        raise NotImplementedError

    def _codes(self, x: np.ndarray) -> np.ndarray:
        return in_blocks(functools.partial(_encode, self.model_), x, _BLOCK)

    def _trained(self, model: Any, x: np.ndarray, learning_rate: float, seed: int) -> Any:
        check_scalar(learning_rate, "learning_rate", Real, min_val=0, include_boundaries="neither")
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model))
        spares = _spare_trainers(jax.tree.structure(model), shapes, learning_rate, self.steps, threading.get_ident())
        if spares:
            trainer, first_state = spares.pop()
            trainer.restore(model, first_state, 0)
        else:
            trainer = Trainer(_loss, model, optax.adam(optax.cosine_decay_schedule(learning_rate, self.steps)))
            first_state = trainer.optimizer_state
        rng = np.random.default_rng(seed)
        for _ in range(self.steps):
            trainer.step(x[rng.integers(len(x), size=self.batch_size)])
        spares.append((trainer, first_state))
        return trainer.model


class DictionaryEstimator(_Coder):
    """`learn_dictionary` as a transformer. Codes minimise ½‖x − z components_‖² + alpha ‖z‖₁.

    Args:
        n_components: The number of atoms; by default, of features.
        steps: How many batches of `batch_size` rows to learn from.
        tol: The relative error of the objective that `transform` allows.

    >>> sn.unsup.DictionaryEstimator(6, alpha=0.1, steps=5).fit_transform(jnp.eye(4)).shape
    (4, 6)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1.0,
        nonnegative: bool = False,
        steps: int = 200,
        batch_size: int = 512,
        tol: float = 1e-3,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.alpha, self.nonnegative = n_components, alpha, nonnegative
        self.steps, self.batch_size, self.tol, self.random_state = steps, batch_size, tol, random_state

    def _fitted(self, x: np.ndarray, n_code: int, seed: int) -> Any:
        check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")
        return learn_dictionary(
            x, n_code, self.alpha, steps=self.steps, batch_size=self.batch_size, nonnegative=self.nonnegative, seed=seed
        )

    def _codes(self, x: np.ndarray) -> np.ndarray:
        return in_blocks(functools.partial(self.model_.infer, tol=self.tol), x, _BLOCK)


class PSDEstimator(_Coder):
    """`LinearPSD` as a transformer, with `alpha` for λ. Codes come from one pass of the encoder.

    Adam takes `steps` steps on random batches, at a rate that falls from `learning_rate` to zero.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        encoder: str = "tanh_shrink",
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.02,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.alpha, self.beta, self.encoder = n_components, alpha, beta, encoder
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate
        self.random_state = random_state

    def _fitted(self, x: np.ndarray, n_code: int, seed: int) -> Any:
        check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")
        key = jax.random.key(seed)
        model = LinearPSD(x.shape[1], n_code, lam=self.alpha, beta=self.beta, encoder=self.encoder, key=key)
        return self._trained(model, x, self.learning_rate, seed)


class SparseAutoEncoderEstimator(_Coder):
    """An untied `SparseAutoEncoder` with rectified codes as a transformer, trained as `PSDEstimator` is.

    Args:
        alpha: The weight of the L1 penalty: 0.1 by default, or 0 if `k` is given.
        k: Keep only this many entries of each code.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        k: int | None = None,
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.02,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.alpha, self.k = n_components, alpha, k
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate
        self.random_state = random_state

    def _fitted(self, x: np.ndarray, n_code: int, seed: int) -> Any:
        if self.alpha is not None:
            check_scalar(self.alpha, "alpha", Real, min_val=0)
        atoms = dense_decoder(x.shape[1], n_code, jax.random.key(seed)).weight
        encoder = Dense.from_weights(Param(atoms.value.T), activation=jax.nn.relu)
        model = SparseAutoEncoder(encoder, Dense.from_weights(atoms), lam=self.alpha, k=self.k)
        return self._trained(model, x, self.learning_rate, seed)


def _loss(model: Any, x: Any) -> jax.Array:
    return model.loss(x)


@functools.lru_cache(maxsize=8)
def _spare_trainers(*setting: Any) -> list[tuple[Trainer, Any]]:
    """Cross-validation fits one kind of model many times, and compiling its step can take longer than a fit."""
    return []
