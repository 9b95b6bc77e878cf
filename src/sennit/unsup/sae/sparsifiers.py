"""Sparsifiers: the rules that turn an encoder's scores into sparse codes."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.maps import clone
from sennit.core.module import Module
from sennit.core.param import Param, State
from sennit.core.surgery import replace
from sennit.unsup.sae.passes import Pass, along_units, mean_of_sums
from sennit.unsup.solvers.top_k import largest, largest_scores

# The share of BatchTopK's running threshold that each step replaces, once there have been many.
_THRESHOLD_RATE = 0.01


class Sparsifier(Module):
    """The part of a `SparseAutoEncoder` between its encoder and its decoder. Subclass it and write `__call__`.

    Example:
        >>> class Shrink(sn.unsup.Sparsifier):
        ...     def __call__(self, scores):
        ...         return jax.nn.relu(scores - 1)
        ...
        ...     def penalty(self, batch):
        ...         return 0.1 * batch.l1(batch.codes)
        >>> sn.unsup.sparse_autoencoder(4, 16, Shrink()).encode(jnp.ones((2, 4))).shape
        (2, 16)
    """

    def __call__(self, scores: Array) -> Array:
        """Make codes.

        Args:
            scores: The encoder's output, `(..., n_code)`.

        Returns:
            Codes of the same shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, scores), which returns codes.")

    def penalty(self, batch: Pass) -> Array | float:
        """The sparsifier's own term of the loss. By default there is none.

        Args:
            batch: The scores, the codes and the reconstruction of a batch.

        Returns:
            One number.
        """
        return 0.0

    def for_units(self, n_code: int) -> Self:
        """Override this to make parameters for each unit. An autoencoder calls it when it is built.

        Args:
            n_code: The number of units.

        Returns:
            The sparsifier for a code of that size.
        """
        return self

    def _entry_count(self, rows: int, n_code: int) -> int | None:
        """The length of what `_choose` gives; None if the codes are not the positive part of some chosen scores."""
        return None

    def _choose(self, products: Array, bias: Array | None) -> tuple[Array, Array]:
        """The rows and the units of the chosen entries of `products + bias`."""
        raise NotImplementedError

    def _choose_scores(self, x: Array, filters: Array, bias: Array | None) -> tuple[Array, Array, Array]:
        """The rows, the units and the values of the chosen entries of `x @ filters.T + bias`, with no derivative."""
        x, filters, bias = jax.lax.stop_gradient((x, filters, bias))
        products = x @ filters.T
        rows, units = self._choose(products, bias)
        return rows, units, products[rows, units] + (0 if bias is None else bias[units])


class TopK(Sparsifier):
    """Keep the k largest scores of each row, if they are positive.

    Args:
        k: The most units that a row uses.

    Example:
        >>> sn.unsup.TopK(1)(jnp.array([[1.0, -5.0, 2.0]])).tolist()
        [[0.0, 0.0, 2.0]]
    """

    def __init__(self, k: int) -> None:
        require_sizes(type(self).__name__, k=k)
        self.k = int(k)

    def __call__(self, scores: Array) -> Array:
        return _positive_at_chosen(self, jnp.asarray(scores))

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        return self

    def _entry_count(self, rows: int, n_code: int) -> int | None:
        # A subclass that has its own rule must be asked for its dense codes.
        return rows * self.k if type(self).__call__ is TopK.__call__ else None

    def _choose(self, products: Array, bias: Array | None) -> tuple[Array, Array]:
        _require_room(self, products.shape[1])
        units = largest(products, bias, self.k)
        return jax.lax.broadcasted_iota(jnp.int32, units.shape, 0).ravel(), units.ravel()

    def _choose_scores(self, x: Array, filters: Array, bias: Array | None) -> tuple[Array, Array, Array]:
        _require_room(self, len(filters))
        units, values = largest_scores(x, filters, bias, self.k)
        return jax.lax.broadcasted_iota(jnp.int32, units.shape, 0).ravel(), units.ravel(), values.ravel()


class BatchTopK(Sparsifier):
    """In training, keep the k · rows largest scores of the whole batch, so that rows use k units on average.

    In test mode a row's codes depend on that row alone: they are the scores above `threshold`, a running mean of
    the least score that training kept. Until it has been trained, it goes by the batch in both modes.

    Args:
        k: The mean number of units that a row uses.
    """

    def __init__(self, k: int) -> None:
        require_sizes(type(self).__name__, k=k)
        self.k = int(k)
        self.threshold = State(0.0, full_precision=True)
        self.updates = State(0.0, full_precision=True)
        self.training = False

    def __call__(self, scores: Array) -> Array:
        scores = jnp.asarray(scores)
        if self.training:
            return _positive_at_chosen(self, scores)
        return jax.lax.cond(
            self.updates.value > 0,
            lambda: jnp.where(scores <= self.threshold.value, 0, scores),
            lambda: _positive_at_chosen(self, scores),
        )

    def penalty(self, batch: Pass) -> float:
        if self.training:
            values = batch.codes if batch.entries is None else batch.entries.values
            least = jax.lax.stop_gradient(jnp.min(values, where=values > 0, initial=jnp.inf))
            # Early scores change fast, so early steps are forgotten fast.
            rate = jnp.maximum(_THRESHOLD_RATE, 8 / (self.updates.value + 8))
            change = jnp.where(jnp.isfinite(least), least - self.threshold.value, 0)
            self.threshold.value += rate * change
            self.updates.value += 1
        return 0.0

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        return clone(self)

    def _entry_count(self, rows: int, n_code: int) -> int | None:
        return rows * self.k if self.training and type(self).__call__ is BatchTopK.__call__ else None

    def _choose(self, products: Array, bias: Array | None) -> tuple[Array, Array]:
        rows, n_code = products.shape
        _require_room(self, n_code)
        if isinstance(rows, int) and rows * n_code >= 1 << 31:
            raise ValueError(f"BatchTopK ranks at most 2³¹ scores, not {rows} rows of {n_code}. Use smaller batches.")
        scores = products if bias is None else products + bias[None]
        return jnp.divmod(largest(scores.reshape(1, -1), None, rows * self.k)[0], n_code)


class ReLU(Sparsifier):
    """z = max(scores, 0), with the penalty λ Σᵢ zᵢ ‖atomᵢ‖.

    Args:
        lam: λ, in the units of the data.
    """

    def __init__(self, lam: float) -> None:
        self.lam = _checked_weight(self, lam)

    def __call__(self, scores: Array) -> Array:
        return jax.nn.relu(scores)

    def penalty(self, batch: Pass) -> Array:
        return self.lam * batch.l1(batch.codes)


class JumpReLU(Sparsifier):
    """z = scores where they pass a learned threshold θ of each unit, and 0 elsewhere. The penalty is λ for each zᵢ > 0.

    A step has no slope, so training uses that of a ramp of width √(2λ), for the scores and for θ alike.

    Args:
        lam: λ, in the units of the data squared. A unit is worth using where its score passes about √(2λ).

    Attributes:
        threshold: θ, `(n_code,)`, once an autoencoder has been built with it.
    """

    def __init__(self, lam: float) -> None:
        self.lam = _checked_weight(self, lam)
        self.threshold: Param | None = None

    def __call__(self, scores: Array) -> Array:
        # The jump is as high as the threshold. The encoder must feel it, or the penalty alone would sink its scores.
        passes = self._passes(scores)
        is_on = jax.lax.stop_gradient(passes)
        height = jax.lax.stop_gradient(self._threshold(scores))
        return is_on * scores + height * (passes - is_on)

    def penalty(self, batch: Pass) -> Array:
        return self.lam * mean_of_sums(self._passes(batch.scores))

    def for_units(self, n_code: int) -> Self:
        if self.threshold is not None:
            return self
        return replace(self, "threshold", Param(jnp.full(n_code, math.sqrt(2 * self.lam))))

    def after_step(self) -> None:
        if self.threshold is not None:
            self.threshold.value = jnp.maximum(self.threshold.value, 0)

    def _threshold(self, scores: Array) -> Array:
        if self.threshold is None:
            return jnp.asarray(math.sqrt(2 * self.lam), scores.dtype)
        return along_units(self.threshold.value, scores)

    def _passes(self, scores: Array) -> Array:
        """1 where a score is positive and above its threshold, with the derivative of a ramp."""
        margin = scores - self._threshold(scores)
        is_on = ((margin > 0) & (scores > 0)).astype(margin.dtype)
        if not self.lam:
            return is_on
        ramp = jnp.clip(margin / math.sqrt(2 * self.lam), -0.5, 0.5)
        return is_on + jnp.where(jnp.isfinite(ramp), ramp - jax.lax.stop_gradient(ramp), 0)


class Gated(Sparsifier):
    """z = max(scores · exp(r) + b, 0) where the score is positive, and 0 elsewhere, with r and b for each unit.

    The penalty is λ‖g‖₁ + misfit(d(g)) on the gates g = max(scores, 0). It shrinks the gates and not the codes.

    Args:
        lam: λ, in the units of the data.

    Attributes:
        log_gain: r, `(n_code,)`, once an autoencoder has been built with it.
        shift: b, `(n_code,)`, likewise.
    """

    def __init__(self, lam: float) -> None:
        self.lam = _checked_weight(self, lam)
        self.log_gain: Param | None = None
        self.shift: Param | None = None

    def __call__(self, scores: Array) -> Array:
        sizes = scores
        if self.log_gain is not None and self.shift is not None:
            sizes = scores * along_units(jnp.exp(self.log_gain.value), scores) + along_units(self.shift.value, scores)
        return jnp.where(scores <= 0, 0, jax.nn.relu(sizes))

    def penalty(self, batch: Pass) -> Array:
        gates = jax.nn.relu(batch.scores)
        return self.lam * batch.l1(gates) + batch.misfit(batch.decode(gates))

    def for_units(self, n_code: int) -> Self:
        if self.log_gain is not None:
            return self
        return replace(replace(self, "log_gain", Param(jnp.zeros(n_code))), "shift", Param(jnp.zeros(n_code)))


def _positive_at_chosen(sparsifier: Sparsifier, scores: Array) -> Array:
    matrix = scores.reshape(-1, scores.shape[-1])
    is_chosen = jnp.zeros(matrix.shape, bool).at[sparsifier._choose(matrix, None)].set(True)
    return jnp.where(is_chosen, jax.nn.relu(matrix), 0).reshape(scores.shape)


def _require_room(sparsifier: TopK | BatchTopK, n_code: int) -> None:
    if sparsifier.k > n_code:
        raise ValueError(f"{type(sparsifier).__name__}: k is {sparsifier.k}, but the code has only {n_code} units.")


def _checked_weight(sparsifier: Sparsifier, lam: float) -> float:
    if not 0 <= lam < math.inf:
        raise ValueError(f"{type(sparsifier).__name__}: lam must be zero or positive, got {lam}.")
    return float(lam)
