"""Bringing the mean number of active units, or L0, to k: during training, and exactly once it is over."""

from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from sennit.core.arrays import widened
from sennit.core.module import Module
from sennit.core.param import State, as_array
from sennit.core.surgery import replace
from sennit.core.types import ArrayInput
from sennit.devices.shards import fetched

AnyAutoEncoder = TypeVar("AnyAutoEncoder", bound=Module)

# A step moves the cutoff by this share of L0's relative error. That is stable while a cutoff 1% higher takes away less
# than 40% of L0. For Gaussian scores, of which 1 in 30,000 passes, it takes away 17%.
_GAIN = 0.05
_LARGEST_ERROR = 3.0
# Where k is out of reach, the cutoff stays within this factor of its start.
_RANGE = 1e4
_SCORES_AT_ONCE = 1 << 22


class CountControl(Module):
    """The feedback that holds a sparsifier's L0 at k. Its `cutoff` sets both what a score must pass, and λ.

    The weights answer a change of λ only over hundreds of steps, so steering by λ alone would swing. L0 answers the
    cutoff at once, and the weights then settle where that λ would have put them.
    """

    def __init__(self, cutoff: float) -> None:
        self.cutoff = State(cutoff, full_precision=True)
        self.start = State(0.0, full_precision=True)  # The first cutoff that came from scores.
        self.training = False

    def cutoff_for(self, scores: Array, k: int) -> Array:
        """The first batch of training sets its own cutoff, so that a poor λ does not spoil even one step."""
        cutoff = self.cutoff.value.astype(jnp.float32)
        if self.training:
            cutoff = jax.lax.cond(self.start.value > 0, lambda: cutoff, lambda: self._guess(scores, k, cutoff))
        return jax.lax.stop_gradient(cutoff)

    def update(self, cutoff: Array, codes: Array, k: int) -> None:
        """Take a step from the cutoff that gave these codes."""
        if not self.training:
            return
        count = (codes != 0).sum(-1).mean(dtype=jnp.float32)
        start = jnp.where(self.start.value > 0, self.start.value, cutoff)
        moved = cutoff * jnp.exp(_GAIN * jnp.minimum(count / k - 1, _LARGEST_ERROR))
        self.cutoff.value = jnp.clip(moved, start / _RANGE, start * _RANGE).astype(self.cutoff.dtype)
        self.start.value = start.astype(self.start.dtype)

    def at(self, cutoff: float) -> Self:
        """The same control, from this cutoff on."""
        moved = replace(self, "cutoff", State(cutoff, full_precision=True))
        return replace(moved, "start", State(cutoff, full_precision=True))

    def _guess(self, scores: Array, k: int, otherwise: Array) -> Array:
        """What k of a row's scores would pass if they were Gaussian."""
        scores = widened(jax.lax.stop_gradient(scores))
        spread = scores.std()
        guess = jnp.maximum(scores.mean() - spread * ndtri(k / (scores.shape[-1] + 1)), spread / 10)
        return jnp.where(guess > 0, guess, otherwise).astype(jnp.float32)


@runtime_checkable
class _HasCutoff(Protocol):
    """A sparsifier whose unit is active where its strength passes one cutoff."""

    @property
    def k(self) -> int | None: ...

    def strengths(self, scores: Array) -> Array: ...

    def with_cutoff(self, cutoff: float) -> Self: ...


def has_cutoff_to_set(model: Module) -> bool:
    """Whether `calibrated` has anything to do."""
    rule = getattr(model, "sparsifier", None)
    return isinstance(rule, _HasCutoff) and rule.k is not None


def calibrated(model: AnyAutoEncoder, rows: ArrayInput) -> AnyAutoEncoder:
    """Set the cutoff of a `BatchTopK`, or of a `JumpReLU` or `Gated` that has a `k`, so that these rows use k units.

    Training leaves L0 only near k, and averaging the weights moves it. The scores are computed a block at a time.

    Args:
        model: A `SparseAutoEncoder`. With any other sparsifier it comes back as it is.
        rows: Some thousands of samples, as the model takes them. Those that it was not trained on are best.

    Returns:
        The model whose mean L0 on `rows`, in test mode, is k, or as near as its positive scores allow.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (100, 6))
        >>> model = sn.unsup.calibrated(sn.unsup.sparse_autoencoder(6, 24, sn.unsup.JumpReLU(5.0, k=3)), x)
        >>> int((model.encode(x) > 0).sum())
        300
    """
    parts: Any = model
    if not has_cutoff_to_set(model):
        return model
    rule = parts.sparsifier
    samples = rows if isinstance(rows, np.ndarray) else as_array(rows)
    if parts.encoder.weight.ndim == 2:
        samples = samples.reshape(-1, samples.shape[-1])
    if not len(samples):
        raise ValueError("calibrated needs at least one row.")
    shape = jax.eval_shape(parts.scores, as_array(samples[:1])).shape
    wanted = rule.k * len(samples) * int(np.prod(shape[:-1]))
    size = max(1, _SCORES_AT_ONCE // int(np.prod(shape)))

    # The largest strengths so far are cut back to one more than are wanted, whenever there are twice as many.
    kept, floor = [np.zeros(1, np.float32)], 0.0
    for first in range(0, len(samples), size):
        strengths = fetched(_strengths(model, as_array(samples[first : first + size])))
        if np.isnan(strengths).any():
            raise ValueError("calibrated: some scores of these rows are NaN. Leave out rows that are not finite.")
        kept.append(strengths[strengths > floor])
        if sum(map(len, kept)) > 2 * wanted:
            kept = [np.partition(np.concatenate(kept), -wanted - 1)[-wanted - 1 :]]
            floor = kept[0][0]
    largest = np.sort(np.concatenate(kept))[-wanted - 1 :]
    finite = largest[np.isfinite(largest)]
    cutoff = float(finite[:2].mean(dtype=float)) if len(finite) else 0.0
    return replace(model, "sparsifier", rule.with_cutoff(cutoff)) if cutoff > 0 else model


@jax.jit
def _strengths(model: Any, rows: Array) -> Array:
    return model.sparsifier.strengths(widened(model.scores(rows)))
