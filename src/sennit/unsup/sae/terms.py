"""The terms of an autoencoder's loss. Each takes a `Pass` and returns one number."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.arrays import widened
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import State
from sennit.core.surgery import replace
from sennit.devices.placement import on_device_of
from sennit.layers.conv import Conv, ConvTranspose
from sennit.layers.dense import Dense
from sennit.unsup.sae.passes import Pass, mean_of_sums, mean_penalty
from sennit.unsup.solvers.penalties import Penalty, StoredPenalty

Term: TypeAlias = Callable[[Pass], Array | float]


class CodePenalty(Module):
    """The term λ · penalty(codes), which `AutoEncoder(lam=, penalty=)` builds. None stands for `Pass.l1`."""

    def __init__(self, lam: float, penalty: Penalty | Callable[[Array], Array] | None) -> None:
        self.lam = float(lam)
        self.penalty = StoredPenalty(penalty) if isinstance(penalty, Penalty) else penalty

    def __call__(self, batch: Pass) -> Array:
        if isinstance(self.penalty, StoredPenalty):
            return self.lam * mean_penalty(self.penalty.unpacked(), batch.codes)
        return self.lam * (batch.l1 if self.penalty is None else self.penalty)(batch.codes)


class Nested(Module):
    """A loss term that asks the first units to reconstruct on their own: Σⱼ misfit(d(z[:sizes[j]])).

    It orders a dictionary from general features to specific ones. This is also called a Matryoshka loss.

    Args:
        sizes: How many units each of the smaller dictionaries has, in rising order.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        require_sizes("Nested", **{f"sizes[{number}]": size for number, size in enumerate(sizes)})
        if any(first >= second for first, second in itertools.pairwise(sizes)):
            raise ValueError(f"Nested: sizes must rise, but they are {list(sizes)}.")
        self.sizes = tuple(map(int, sizes))

    def __call__(self, batch: Pass) -> Array | float:
        return sum(batch.misfit(batch.decode(batch.first_units(size))) for size in self.sizes)


class DeadUnits(Module):
    """A loss term that has dead units explain what the live ones leave: weight · ½‖d(max(dead scores, 0)) + error‖².

    A unit with no positive score in the batch would get no gradient, so it is charged for how far its best score
    lies below zero, times the error's root mean square.
    Each step takes as many dead units as half the target's width, in turn, and costs next to nothing while there are
    none. The term counts only in training mode, and needs one `Dense` or one convolution on each side.

    Args:
        n_code: The number of units.
        after: A unit is dead when it has been zero for this many steps.
        weight: The term's weight. It is scaled down while there are fewer dead units than a step could take.
    """

    def __init__(self, n_code: int, *, after: int = 100, weight: float = 1 / 32) -> None:
        require_sizes("DeadUnits", n_code=n_code, after=after)
        self.idle = State(jnp.zeros(n_code), full_precision=True)
        self.turn = State(0.0, full_precision=True)
        self.after = int(after)
        self.weight = float(weight)
        self.training = False

    def __call__(self, batch: Pass) -> Array | float:
        model = batch.model
        if not can_revive(model.encoder, model.decoder):
            raise TypeError("DeadUnits needs one Dense or one convolution on each side, with real, dense weights.")
        if not self.training:
            return 0.0
        self.idle.value = jnp.where(on_device_of(batch.is_active, self.idle), 0, self.idle.value + 1)
        x, error = jax.lax.stop_gradient((model.centered(batch.input), batch.error))
        if isinstance(model.encoder, Dense):
            units, is_dead = self._take_turn(max(1, min(batch.target.shape[-1] // 2, self.idle.size)))
            encode, decode = _some_units(model.encoder, model.decoder, units)
        else:
            is_dead = self.idle.value >= self.after
            encode, decode = _linear_parts(model.encoder, model.decoder, error.shape[1:-1])

        def misfit() -> Array:
            scores = widened(encode(x))
            codes = jnp.where(jnp.broadcast_to(is_dead, scores.shape), jax.nn.relu(scores), 0)
            shortfalls = jnp.where(is_dead, jax.nn.relu(-scores.reshape(-1, len(is_dead)).max(0)), 0)
            lift = jnp.sqrt(jnp.square(error).mean()) * on_device_of(shortfalls.sum(), error)
            return (mean_of_sums(jnp.square(decode(codes) + error)) / 2 + lift).astype(error.dtype)

        def unless_idle() -> Array:
            return jax.lax.cond(is_dead.any(), misfit, lambda: jnp.zeros((), error.dtype))

        # A GPU would wait for the host to take the branch, which costs more than a few dense units do.
        on_gpu = misfit if isinstance(model.encoder, Dense) else unless_idle
        return self.weight * is_dead.mean() * jax.lax.platform_dependent(cuda=on_gpu, default=unless_idle)

    def _take_turn(self, count: int) -> tuple[Array, Array]:
        """The next `count` dead units, going round, and which of them are real."""
        n_code = self.idle.size
        order = (jnp.arange(n_code) + self.turn.value.astype(jnp.int32)) % n_code
        so_far = jnp.cumsum(self.idle.value[order] >= self.after)
        is_real = jnp.arange(count) < so_far[-1]
        units = order[jnp.where(is_real, jnp.searchsorted(so_far, jnp.arange(1, count + 1)), 0)]
        self.turn.value = (units[-1] + 1).astype(jnp.float32)
        return units, is_real


Map: TypeAlias = Callable[[Array], Array]


def can_revive(encoder: object, decoder: object) -> bool:
    """Whether `DeadUnits` can tell each unit's filter and atom."""
    is_dense = isinstance(encoder, Dense) and isinstance(decoder, Dense)
    if not (is_dense or (isinstance(encoder, Conv) and isinstance(decoder, ConvTranspose))):
        return False
    weights = [layer.weight for layer in (encoder, decoder)]  # type: ignore[attr-defined]
    are_plain = all(not weight.pattern and jnp.issubdtype(weight.dtype, jnp.floating) for weight in weights)
    return are_plain and not (is_dense and weights[0].ndim > 2)


def _some_units(encoder: Dense, decoder: Dense, units: Array) -> tuple[Map, Map]:
    """The two layers for these units alone, without their activations or the decoder's bias."""
    filters, atoms = encoder.weight.T.value[units], decoder.weight.value[on_device_of(units, decoder.weight)]
    bias = jnp.zeros(len(units)) if encoder.bias is None else encoder.bias.value[units]

    def encode(x: Array) -> Array:
        scores = on_device_of(x, filters) @ filters.T
        return scores + jnp.broadcast_to(bias, scores.shape)

    return encode, lambda codes: on_device_of(codes, atoms) @ atoms


def _linear_parts(encoder: Conv, decoder: ConvTranspose, size: tuple[int, ...]) -> tuple[Map, Map]:
    """The two layers without their activations or the decoder's bias."""
    linear = replace(replace(decoder, "activation", None), "bias", None)
    return replace(encoder, "activation", None), lambda codes: linear(codes, size)
