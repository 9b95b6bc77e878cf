"""Dictionary learning, PSD and the sparse autoencoder as scikit-learn transformers.

Each gives standardised rows to `fit`, and then rewrites the model to take the rows as they are.
"""

import functools
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from sennit.core.arrays import committed_device
from sennit.core.param import Param
from sennit.core.surgery import replace
from sennit.core.types import ArrayInput
from sennit.devices.placement import to
from sennit.files.pickles import stable_pickles
from sennit.layers.chain import Chain
from sennit.training.batches import in_blocks
from sennit.unsup.coding.coding import SparseCoder
from sennit.unsup.fit.fitting import fit
from sennit.unsup.fit.runs import FitError
from sennit.unsup.preprocessing.affine import Standardize
from sennit.unsup.preprocessing.moments import Units, natural_units
from sennit.unsup.preprocessing.samples import require_unmasked
from sennit.unsup.preprocessing.whitening import as_state
from sennit.unsup.sae.autoencoders import SparseAutoEncoder
from sennit.unsup.solvers.lassos import lasso
from sennit.unsup.solvers.penalties import Penalty, is_built_in

Coder: TypeAlias = SparseCoder | SparseAutoEncoder
RandomState: TypeAlias = int | np.random.RandomState | None

# Rows are coded this many at a time, so that any number of them needs one compilation.
_BLOCK = 256
_ROWS_TO_JUDGE_BY = 512
_DIVERGED = 1.05
# A mean this many times as long as the rows' distance from it draws every atom towards itself.
_DOMINANT_MEAN = 5


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the estimators share. A subclass stores its settings and writes `_learn`."""

    n_components: int | None
    alpha: float | None
    penalty: Penalty | None
    steps: int
    batch_size: int
    random_state: RandomState

    def fit(self, X: ArrayInput, y: object = None) -> Self:
        """Learn the model.

        Args:
            X: Rows `(n, features)`. If they are a JAX array that was put on a device, so is the model.
            y: Ignored.

        Returns:
            This estimator, which then has `model_`, a Sennit module that takes the rows as they are; its unit atoms
            `components_`, `(n_components, features)`; `intercept_`, `(features,)`, which every reconstruction
            adds; and `alpha_`, the penalty's weight in the data's units.
        """
        require_unmasked("X", X)
        rows = validate_data(self, X, dtype=jnp.result_type(float))
        n_code = rows.shape[1] if self.n_components is None else self.n_components
        for name, count in {"n_components": n_code, "steps": self.steps, "batch_size": self.batch_size}.items():
            check_scalar(count, name, Integral, min_val=1)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        device = committed_device(X)

        def learn(units: Units, model: str, **options: Any) -> Any:
            x = units.standardized(rows)
            options |= {"atoms": n_code, "steps": self.steps, "batch_size": min(self.batch_size, len(x)), "seed": seed}
            # The caller has its own held-out data, so every row is trained on.
            some = x[:: math.ceil(len(x) / _ROWS_TO_JUDGE_BY)]
            options |= {"validation": some, "keep_outliers": True, "penalty": self.penalty, "device": device}
            try:
                fitted = fit(x, model, preprocess=False, progress_bar=False, **options).model
            except FitError as error:
                fitted = error.model
                # As with scikit-learn's own, a high alpha may leave every code at zero. Only divergence is an error.
                if not np.square(fitted(some) - some).sum() <= _DIVERGED * np.square(some).sum():
                    message = str(error).replace("`lam=`", "`alpha=`").replace("`rate=`", "`learning_rate=`")
                    raise FitError(message.replace("held-out ", "")) from None
            return to(fitted.model, device)

        self.model_ = model = to(self._learn(rows, learn), device)
        self.components_ = np.array(model.atoms)
        bias = model.decoder.bias
        self.intercept_ = np.zeros_like(self.components_[0]) if bias is None else np.array(bias)
        self.alpha_ = model.lam
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: ArrayInput) -> np.ndarray:
        """Code some rows.

        Args:
            X: Rows `(n, features)`.

        Returns:
            Their codes, `(n, n_components)`, in the model's dtype.
        """
        check_is_fitted(self, "model_")
        require_unmasked("X", X)
        rows = validate_data(self, X, dtype=self.components_.dtype, reset=False)
        return _in_full_precision(self._encode, rows)

    def inverse_transform(self, X: ArrayInput) -> np.ndarray:
        """Reconstruct rows from their codes, as `X @ components_ + intercept_`.

        Args:
            X: Codes `(n, n_components)`.

        Returns:
            Rows `(n, features)`, in the data's units.
        """
        check_is_fitted(self, "model_")
        require_unmasked("X", X)
        codes = check_array(X, dtype=self.components_.dtype)
        if codes.shape[1] != len(self.components_):
            raise ValueError(f"X has {codes.shape[1]} columns, but there are {len(self.components_)} components.")
        return _in_full_precision(functools.partial(_decode, self.model_), codes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [jnp.result_type(float).name]
        return tags

    def _learn(self, rows: np.ndarray, learn: Callable[..., Any]) -> Coder:
        raise NotImplementedError

    def _encode(self, rows: np.ndarray) -> jax.Array:
        return _encode(self.model_, rows)

    def _alpha(self, default: float, *, may_be_zero: bool = False) -> float:
        if self.alpha is None:
            return default
        _require_weight("alpha", self.alpha, may_be_zero=may_be_zero)
        return float(self.alpha)

    def _units(self, rows: np.ndarray, center: bool | None, *, keep_origin: bool = False) -> Units:
        """The rows' own units, with the origin left at zero unless they are to be centred."""
        if center is not None:
            check_scalar(center, "center", (bool, np.bool_))
        mean, scale = natural_units(rows)
        if center is None:
            is_mean_dominant = np.linalg.norm(mean) > _DOMINANT_MEAN * scale * math.sqrt(len(mean))
            center = not keep_origin and (self.alpha is None or bool(is_mean_dominant))
        return Units(mean if center else np.zeros_like(mean), self._scale(scale))

    def _scale(self, scale: float) -> float:
        """A penalty that is no norm would mean something else in other units."""
        return scale if self.penalty is None or is_built_in(self.penalty) else 1.0


@stable_pickles
class DictionaryEstimator(_Estimator):
    """`fit(x, "dictionary")` as a scikit-learn transformer. The code z of a row x minimises

        ½‖x − intercept_ − z · components_‖² + alpha ‖z‖₁ + ½ l2 ‖z‖²

    With `k` or `error` there is no penalty, and the code comes from `omp`.

    Args:
        n_components: The number of atoms; by default, of features.
        alpha: The penalty's weight, in the data's units. By default it is the deviation of a feature.
        penalty: A `Penalty` in place of the L1 norm.
        l2: The elastic net's weight, which shares a code among like atoms. It applies in `transform` alone.
        k: In place of `alpha`: the most atoms for a row.
        error: In place of `alpha`: the squared residual at which a row takes no more atoms.
        nonnegative: Keep the codes at zero or above.
        nonnegative_atoms: Keep the atoms so. By default they are with `nonnegative`, unless the data is signed.
        center: Whether `intercept_` is the mean row, or zero. By default it is the mean, except if anything is kept
            non-negative, or if `alpha` is given and the mean is at most five times as long as the rows' distance
            from it.
        steps: How many batches to learn from.
        batch_size: Rows to a batch.
        tol: The relative error of the objective that `transform` allows.
        random_state: A seed or a `RandomState`, for a fit that repeats.

    Example:
        >>> sn.unsup.DictionaryEstimator(6, alpha=0.1, steps=5).fit_transform(jnp.eye(4)).shape
        (4, 6)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        penalty: Penalty | None = None,
        l2: float = 0.0,
        k: int | None = None,
        error: float | None = None,
        nonnegative: bool = False,
        nonnegative_atoms: bool | None = None,
        center: bool | None = None,
        steps: int = 200,
        batch_size: int = 512,
        tol: float = 1e-3,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.penalty = penalty
        self.l2 = l2
        self.k = k
        self.error = error
        self.nonnegative = nonnegative
        self.nonnegative_atoms = nonnegative_atoms
        self.center = center
        self.steps = steps
        self.batch_size = batch_size
        self.tol = tol
        self.random_state = random_state

    def _learn(self, rows: np.ndarray, learn: Callable[..., Any]) -> SparseCoder:
        _require_weight("tol", self.tol)
        check_scalar(self.nonnegative, "nonnegative", (bool, np.bool_, Integral))
        _require_weight("l2", self.l2, may_be_zero=True)
        is_pursuit = self.k is not None or self.error is not None
        if is_pursuit and (self.alpha is not None or self.l2):
            raise ValueError("k and error give codes with no penalty, so alpha and l2 must be left out.")
        units = self._units(rows, self.center, keep_origin=bool(self.nonnegative or self.nonnegative_atoms))
        signs = {"nonnegative": bool(self.nonnegative), "nonnegative_atoms": self.nonnegative_atoms}
        if is_pursuit:
            error = None if self.error is None else self.error / units.scale**2
            model = replace(learn(units, "dictionary", k=self.k, error=error, **signs), "error", self.error)
        else:
            alpha = self._alpha(default=units.scale)
            model = replace(learn(units, "dictionary", lam=alpha / units.scale, **signs), "lam", alpha)
        return _with_intercept(model, units.origin)

    def _encode(self, rows: np.ndarray) -> jax.Array:
        model = self.model_
        assert isinstance(model, SparseCoder)
        if not self.l2:
            return model.infer(rows, tol=self.tol)
        centred = rows - self.intercept_
        return lasso(centred, model.atoms, model.lam, l2=self.l2, penalty=model.penalty, tol=self.tol)


@stable_pickles
class PSDEstimator(_Estimator):
    """`fit(x, "psd")` as a scikit-learn transformer. Codes come from one pass of an encoder e, which learns with

        ½‖x − intercept_ − z · components_‖² + alpha ‖z‖₁ + ½ beta ‖z − e(x)‖²

    Args:
        n_components: The number of atoms; by default, of features.
        alpha: The penalty's weight, in the data's units. By default it is the deviation of a feature.
        penalty: A `Penalty` in place of the L1 norm.
        beta: The weight of the encoder's error.
        encoder: `"linear"`, `"tanh"`, `"tanh_shrink"` or `"lista"`.
        center: As for `DictionaryEstimator`.
        steps: How many steps Adam takes, on random batches.
        batch_size: Rows to a batch.
        learning_rate: Adam's first rate, as `fit`'s `rate`.
        random_state: A seed or a `RandomState`, for a fit that repeats.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        penalty: Penalty | None = None,
        beta: float = 1.0,
        encoder: str = "tanh_shrink",
        center: bool | None = None,
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.02,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.penalty = penalty
        self.beta = beta
        self.encoder = encoder
        self.center = center
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state

    def _learn(self, rows: np.ndarray, learn: Callable[..., Any]) -> SparseCoder:
        _require_weight("learning_rate", self.learning_rate)
        units = self._units(rows, self.center)
        alpha = self._alpha(default=units.scale)
        model = learn(
            units, "psd", lam=alpha / units.scale, beta=self.beta, encoder=self.encoder, rate=self.learning_rate
        )

        standardize = Standardize(as_state(units.origin), as_state(np.array(units.scale)))
        rescale = Standardize(None, standardize.scale).inverse()
        model = replace(model, "encoder", Chain(standardize, model.encoder, rescale))
        model = replace(model, "lam", alpha)
        return _with_intercept(model, units.origin)


@stable_pickles
class SparseAutoEncoderEstimator(_Estimator):
    """`fit(x, "relu")`, or with `k` `fit(x, "topk")`, as a scikit-learn transformer. Its codes z learn to lower

        ½‖x − intercept_ − z · components_‖² + alpha ‖z‖₁

    Args:
        n_components: The number of atoms; by default, of features.
        alpha: The penalty's weight, in the data's units. By default it is a tenth of the deviation of a feature, or
            0 if `k` is given.
        penalty: A `Penalty` in place of the L1 norm.
        k: Keep only this many of the largest entries of each code.
        steps: How many steps Adam takes, on random batches.
        batch_size: Rows to a batch.
        learning_rate: Adam's first rate, as `fit`'s `rate`.
        random_state: A seed or a `RandomState`, for a fit that repeats.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        penalty: Penalty | None = None,
        k: int | None = None,
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.02,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.penalty = penalty
        self.k = k
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state

    def _learn(self, rows: np.ndarray, learn: Callable[..., Any]) -> SparseAutoEncoder:
        _require_weight("learning_rate", self.learning_rate)
        units = self._units(rows, center=True)
        alpha = self._alpha(0.1 * units.scale if self.k is None else 0.0, may_be_zero=True)
        # `fit` wants some penalty where there is no k.
        lam = alpha / units.scale if alpha or self.k else float(np.finfo(np.float32).tiny)
        if self.penalty is not None and not lam:
            raise ValueError("With `k=`, a `penalty=` needs a weight. Pass `alpha=` too.")
        model = learn(units, "relu" if self.k is None else "topk", lam=lam, k=self.k, rate=self.learning_rate)

        # Both sparsifiers commute with a positive scale, so only the biases need the data's units.
        model = replace(model, "encoder.bias", Param(units.scale * np.asarray(model.encoder.bias)))
        model = replace(model, "decoder.bias", Param(units.scale * np.asarray(model.decoder.bias) + units.origin))
        return replace(model, "sparsifier.lam", alpha)


@jax.jit
def _encode(model: Coder, rows: jax.Array) -> jax.Array:
    return model.encode(rows)


@jax.jit
def _decode(model: Coder, codes: jax.Array) -> jax.Array:
    return model.decoder(codes)


def _in_full_precision(function: Callable[[np.ndarray], jax.Array], rows: np.ndarray) -> np.ndarray:
    """A GPU's default products would lose the differences between rows that lie far from the origin."""
    with jax.default_matmul_precision("highest"):
        return in_blocks(function, rows, _BLOCK)


def _with_intercept(model: SparseCoder, origin: np.ndarray) -> SparseCoder:
    return replace(model, "decoder.bias", Param(origin)) if origin.any() else model


def _require_weight(name: str, value: float, *, may_be_zero: bool = False) -> None:
    boundaries = "left" if may_be_zero else "neither"
    check_scalar(value, name, Real, min_val=0, max_val=math.inf, include_boundaries=boundaries)
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN.")
