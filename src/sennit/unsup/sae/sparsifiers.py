"""Sparsifiers: the rules that turn an encoder's scores into sparse codes."""

import math
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.errors import require_sizes
from sennit.core.maps import clone
from sennit.core.module import Module
from sennit.core.param import Param, State
from sennit.core.surgery import replace
from sennit.unsup.sae.calibration import CountControl
from sennit.unsup.sae.passes import Pass, along_units, mean_of_sums, mean_penalty
from sennit.unsup.sae.sparse_codes import Scores, SparseCodes
from sennit.unsup.solvers.penalties import Penalty, StoredPenalty, chosen_penalty

# `sennit.unsup` exports these.
__all__ = ["BatchTopK", "Gated", "JumpReLU", "Penalized", "ReLU", "Sparsifier", "TopK"]

# The share of BatchTopK's running threshold that each step replaces, once there have been many.
_THRESHOLD_RATE = 0.01


class Sparsifier(Module):
    """The part of an autoencoder that turns the encoder's scores into codes.

    Subclass it and write one of two methods. `__call__` maps dense scores to dense codes. `select` picks a fixed number
    of entries, and puts the model on the sparse path: decoding and all gradients then use those entries alone.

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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "select" in vars(cls) and "__call__" not in vars(cls) and cls.__call__ is not Sparsifier.__call__:
            raise TypeError(f"{cls.__name__} overrides select, but inherits a __call__ that would give other codes.")
        if "__call__" in vars(cls) and "select" not in vars(cls) and cls.select is not Sparsifier.select:
            warnings.warn(
                f"{cls.__name__} overrides __call__ but not select, so it trains on dense codes, which is far slower. "
                "Put the change in select.",
                stacklevel=3,
            )

    def __call__(self, scores: Array) -> Array:
        """Make dense codes. By default they are those of `select`.

        Args:
            scores: The encoder's output, `(..., n_code)`.

        Returns:
            Codes of the same shape.
        """
        entries = self.select(Scores(jnp.asarray(scores)))
        if entries is None:
            raise NotImplementedError(f"{type(self).__name__} must define __call__ or select, which return codes.")
        return entries.todense()

    def select(self, scores: Scores) -> SparseCodes | None:
        """Make codes as a list of entries.

        Args:
            scores: The encoder's output, to pick from with its `top` or `at`.

        Returns:
            The entries, whose values `with_values` can change. None, the default, leaves the codes to `__call__`.
        """
        return None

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


def selects(sparsifier: Sparsifier) -> bool:
    """Whether `select` has the last word, and no subclass has since given the sparsifier another `__call__`."""
    latest = next(vars(cls) for cls in type(sparsifier).__mro__ if {"__call__", "select"} & vars(cls).keys())
    return latest.get("select", Sparsifier.select) is not Sparsifier.select


class _WithPenalty(Sparsifier):
    """A sparsifier that charges λ times a penalty, which is L1 unless another is given."""

    def __init__(self, lam: float, *, penalty: Penalty | None = None) -> None:
        name = type(self).__name__
        if not 0 <= lam < math.inf:
            raise ValueError(f"{name}: lam must be zero or positive, got {lam}.")
        if penalty is not None and not lam:
            raise ValueError(f"{name}: a penalty needs a weight. Pass lam too.")
        self.lam: float | None = float(lam)  # None in a model whose folder does not give it.
        self.regularizer = None if penalty is None else StoredPenalty(chosen_penalty(penalty))

    def penalty(self, batch: Pass) -> Array | float:
        lam = self._known_lam()
        if self.regularizer is None and batch.entries is not None:
            return lam and lam * batch.l1(batch.entries)
        return lam and lam * self._size(batch, batch.codes)

    def _size(self, batch: Pass, codes: Array) -> Array:
        return batch.l1(codes) if self.regularizer is None else batch.penalty(self.regularizer.unpacked(), codes)

    def _known_lam(self) -> float:
        if self.lam is None:
            raise ValueError(
                f"This {type(self).__name__} model's folder gives no weight for its penalty, and without one training "
                'would make its codes dense. Pass `lam=` to fit, or use sn.replace(model, "sparsifier.lam", 0.1).'
            )
        return self.lam


class _WithControl(_WithPenalty):
    """A sparsifier whose λ is fixed, or else follows the cutoff that holds its L0 at k."""

    def __init__(self, lam: float, k: int | None, penalty: Penalty | None) -> None:
        super().__init__(lam, penalty=penalty)
        self.k = k
        self.control: CountControl | None = None
        if k is not None:
            require_sizes(type(self).__name__, k=k)
            if not lam:
                raise ValueError(f"{type(self).__name__}: with k, lam is where the weight starts, so it cannot be 0.")
            self.k, self.control = int(k), CountControl(self._cutoff_at(lam))

    @property
    def current_lam(self) -> float | None:
        """λ as it stands. With `k`, `lam` is only where it started."""
        return self.lam if self.control is None else self._lam_at(float(self.control.cutoff.value))

    def with_cutoff(self, cutoff: float) -> Self:
        # For `calibrated`, as is `strengths`.
        assert self.control is not None
        return replace(self, "control", self.control.at(cutoff))

    def _cutoff_at(self, lam: float) -> float:
        raise NotImplementedError

    def _lam_at(self, cutoff: Any) -> Any:
        raise NotImplementedError

    def _steered_lam(self, batch: Pass) -> Array | float:
        """λ for this batch. It moves the control on, so it must be the last thing that a penalty asks for."""
        if self.control is None or self.k is None:
            return self._known_lam()
        cutoff = self._cutoff(batch.scores)
        self.control.update(cutoff, batch.codes, self.k)
        return self._lam_at(cutoff)

    def _cutoff(self, scores: Array) -> Array:
        assert self.control is not None
        assert self.k is not None
        return self.control.cutoff_for(scores, self.k)


class Penalized(_WithPenalty):
    """z = scores, with the penalty λ Σᵢ |zᵢ| ‖atomᵢ‖. Exact zeros must come from the encoder's own activation.

    Args:
        lam: λ, in the units of the data.
        penalty: A `Penalty` in place of L1.
    """

    def __call__(self, scores: Array) -> Array:
        return scores


class ReLU(_WithPenalty):
    """z = max(scores, 0), with the penalty λ Σᵢ zᵢ ‖atomᵢ‖.

    Args:
        lam: λ, in the units of the data.
        penalty: A `Penalty` in place of L1.
    """

    def __call__(self, scores: Array) -> Array:
        return jax.nn.relu(scores)


class TopK(_WithPenalty):
    """Keep the k largest scores of each row, if they are positive. Of equal scores, the lowest unit wins.

    Args:
        k: The most units that a row uses.
        signed: Keep the largest in magnitude, with their signs.
        lam: The weight of an L1 penalty on the entries that are kept.
        penalty: A `Penalty` in place of L1.

    Example:
        >>> sn.unsup.TopK(1)(jnp.array([[1.0, -5.0, 2.0]])).tolist()
        [[0.0, 0.0, 2.0]]
    """

    def __init__(self, k: int, *, signed: bool = False, lam: float = 0.0, penalty: Penalty | None = None) -> None:
        require_sizes(type(self).__name__, k=k)
        super().__init__(lam, penalty=penalty)
        self.k = int(k)
        self.signed = bool(signed)

    def select(self, scores: Scores) -> SparseCodes:
        _require_room(self, scores.shape[1])
        return scores.top(self.k, signed=self.signed)

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        return self


class BatchTopK(_WithPenalty):
    """In training, keep the k · rows largest scores of the whole batch, so that rows use k units on average.

    In test mode a row's codes depend on that row alone: they are the scores above `threshold`, a running mean of
    the least score that training kept. Until it has been trained, it goes by the batch in both modes.

    Args:
        k: The mean number of units that a row uses.
        lam: The weight of an L1 penalty on the entries that are kept.
        penalty: A `Penalty` in place of L1.
    """

    def __init__(self, k: int, *, lam: float = 0.0, penalty: Penalty | None = None) -> None:
        require_sizes(type(self).__name__, k=k)
        super().__init__(lam, penalty=penalty)
        self.k = int(k)
        self.threshold = State(0.0, full_precision=True)
        self.updates = State(0.0, full_precision=True)
        self.training = False

    def __call__(self, scores: Array) -> Array:
        scores = jnp.asarray(scores)
        if self.training:
            return self._largest_of_batch(Scores(scores)).todense()
        return jax.lax.cond(
            self.updates.value > 0,
            lambda: jnp.where(scores <= self.threshold.value, 0, scores),
            lambda: self._largest_of_batch(Scores(scores)).todense(),
        )

    def select(self, scores: Scores) -> SparseCodes | None:
        return self._largest_of_batch(scores) if self.training else None

    def penalty(self, batch: Pass) -> Array | float:
        if self.training:
            values = batch.codes if batch.entries is None else batch.entries.values
            least = jax.lax.stop_gradient(jnp.min(values, where=values > 0, initial=jnp.inf))
            # Early scores change fast, so early steps are forgotten fast.
            rate = jnp.maximum(_THRESHOLD_RATE, 8 / (self.updates.value + 8))
            change = jnp.where(jnp.isfinite(least), least - self.threshold.value, 0)
            self.threshold.value += rate * change
            self.updates.value += 1
        return super().penalty(batch)

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        return clone(self)

    def strengths(self, scores: Array) -> Array:
        # For `calibrated`, as is `with_cutoff`.
        return scores

    def with_cutoff(self, cutoff: float) -> Self:
        rule = replace(self, "threshold", State(cutoff, full_precision=True))
        return replace(rule, "updates", State(jnp.maximum(self.updates.value, 1), full_precision=True))

    def _largest_of_batch(self, scores: Scores) -> SparseCodes:
        _require_room(self, scores.shape[1])
        return scores.top_of_batch(self.k)


class JumpReLU(_WithControl):
    """z = scores where they pass a learned threshold θ of each unit, and 0 elsewhere. The penalty is λ for each zᵢ > 0.

    A step has no slope, so training uses that of a ramp of width √(2λ), for the scores and for θ alike.

    Args:
        lam: λ, in the units of the data squared. A unit is worth using where its score passes about √(2λ).
        k: The mean number of units that a row should use. Training then steers λ, and its start does not matter.
        penalty: A `Penalty` in place of the count. It sees 1 for each active unit, and 0 for the others.

    Attributes:
        threshold: θ, `(n_code,)`, once an autoencoder has been built with it. With `k`, it counts in units of √(2λ).
    """

    def __init__(self, lam: float, *, k: int | None = None, penalty: Penalty | None = None) -> None:
        super().__init__(lam, k, penalty)
        self.threshold: Param | None = None
        self.atom_length = 1.0  # A loaded model's atoms have other lengths, and its scores other units than λ.

    def __call__(self, scores: Array) -> Array:
        # The jump is as high as the threshold. The encoder must feel it, or the penalty alone would sink its scores.
        threshold, passes = self._passes(scores)
        is_on = jax.lax.stop_gradient(passes)
        return is_on * scores + jax.lax.stop_gradient(threshold) * (passes - is_on)

    def penalty(self, batch: Pass) -> Array:
        _, passes = self._passes(batch.scores)
        count = mean_of_sums(passes) if self.regularizer is None else mean_penalty(self.regularizer.unpacked(), passes)
        return self._steered_lam(batch) * count

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        if self.threshold is not None:
            return self
        start = self._cutoff_at(self._known_lam()) if self.control is None else 1.0
        return replace(self, "threshold", Param(jnp.full(n_code, start)))

    def after_step(self) -> None:
        if self.threshold is not None:
            self.threshold.value = jnp.maximum(self.threshold.value, 0)

    def strengths(self, scores: Array) -> Array:
        shares = 1.0 if self.threshold is None else along_units(self.threshold.value, scores)
        return jnp.where(scores <= 0, 0, scores / jnp.maximum(shares, 0))

    def _cutoff_at(self, lam: float) -> float:
        return math.sqrt(2 * lam)

    def _lam_at(self, cutoff: Any) -> Any:
        return cutoff**2 / 2

    def _passes(self, scores: Array) -> tuple[Array, Array]:
        """θ, and 1 where a score is positive and above θ, with the derivative of a ramp."""
        if self.control is None:
            width = jnp.asarray(self._cutoff_at(self.lam or 0.0) / self.atom_length, scores.dtype)
        else:
            width = self._cutoff(scores).astype(scores.dtype)
        threshold = width
        if self.threshold is not None:
            threshold = along_units(self.threshold.value, scores) * (1 if self.control is None else width)
        margin = scores - threshold
        is_on = ((margin > 0) & (scores > 0)).astype(margin.dtype)
        if not self.lam:
            return threshold, is_on
        ramp = jnp.clip(margin / width, -0.5, 0.5)
        return threshold, is_on + jnp.where(jnp.isfinite(ramp), ramp - jax.lax.stop_gradient(ramp), 0)


class Gated(_WithControl):
    """z = max(scores · exp(r) + b, 0) where the score is positive, and 0 elsewhere, with r and b for each unit.

    The penalty is λ‖g‖₁ + misfit(d(g)) on the gates g = max(scores, 0). It shrinks the gates and not the codes.

    Args:
        lam: λ, in the units of the data.
        k: The mean number of units that a row should use. Training then steers λ, and its start does not matter. The
            gates are then max(scores − λ / 2, 0).
        penalty: A `Penalty` in place of L1.

    Attributes:
        log_gain: r, `(n_code,)`, once an autoencoder has been built with it.
        shift: b, `(n_code,)`, likewise.
    """

    def __init__(self, lam: float, *, k: int | None = None, penalty: Penalty | None = None) -> None:
        super().__init__(lam, k, penalty)
        self.log_gain: Param | None = None
        self.shift: Param | None = None

    def __call__(self, scores: Array) -> Array:
        return jnp.where(self._margins(scores) <= 0, 0, jax.nn.relu(self._sizes(scores)))

    def penalty(self, batch: Pass) -> Array:
        gates = jax.nn.relu(self._margins(batch.scores))
        size, misfit = self._size(batch, gates), batch.misfit(batch.decode(gates))
        return self._steered_lam(batch) * size + misfit

    def for_units(self, n_code: int) -> Self:
        _require_room(self, n_code)
        if self.log_gain is not None:
            return self
        return replace(replace(self, "log_gain", Param(jnp.zeros(n_code))), "shift", Param(jnp.zeros(n_code)))

    def strengths(self, scores: Array) -> Array:
        return jnp.where(self._sizes(scores) <= 0, 0, scores)

    def _cutoff_at(self, lam: float) -> float:
        return lam / 2

    def _lam_at(self, cutoff: Any) -> Any:
        return 2 * cutoff

    def _margins(self, scores: Array) -> Array:
        return scores if self.control is None else scores - self._cutoff(scores).astype(scores.dtype)

    def _sizes(self, scores: Array) -> Array:
        if self.log_gain is None or self.shift is None:
            return scores
        return scores * along_units(jnp.exp(self.log_gain.value), scores) + along_units(self.shift.value, scores)


def _require_room(sparsifier: TopK | BatchTopK | _WithControl, n_code: int) -> None:
    if (sparsifier.k or 0) > n_code:
        raise ValueError(f"{type(sparsifier).__name__}: k is {sparsifier.k}, but the code has only {n_code} units.")
