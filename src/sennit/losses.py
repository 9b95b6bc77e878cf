"""Loss functions. Each takes the prediction first and refuses shapes that would broadcast by accident.

Classes lie on the last axis. `agg` reduces the losses of the elements, or of the examples where a loss sums over
classes; `agg=None` returns them all. Integers and half precision are widened to float32 first.

Logarithms of probabilities add the machine epsilon, 1.2e-7 in float32, so that values and gradients stay finite at
0 and 1. For a float16 prediction, the logarithm's slope is also capped so that the gradient fits that dtype: below
6.1e-5, or below 9.8e-4 in `msle` and `poisson`. The logit forms need neither.

A target that a loss has no meaning for is a `ValueError`. Under `jit`, which cannot raise, the loss is NaN.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sennit.core.arrays import AnyArray, is_traced, widened
from sennit.core.names import built_in
from sennit.core.param import as_array
from sennit.core.types import ArrayInput
from sennit.devices.placement import on_device_of
from sennit.labels import onehot

__all__ = [
    "binary_crossentropy",
    "binary_focal",
    "contrastive",
    "crossentropy",
    "dice",
    "focal",
    "hinge",
    "huber",
    "kl_divergence",
    "label_smoothing",
    "logit_binary_crossentropy",
    "logit_crossentropy",
    "mae",
    "mse",
    "msle",
    "poisson",
    "squared_hinge",
    "tversky",
]

Aggregate: TypeAlias = Callable[[Array], Array] | None

# A count, or the difference of two logarithms, multiplies the slope of the logarithm by up to about this much.
_HEADROOM = 16


@built_in
def mse(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`|prediction − target|²`, for real or complex values.

    Args:
        prediction: Real or complex values of any shape.
        target: An array of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> float(sn.losses.mse([1.0, 2.0], [1.0, 4.0]))
        2.0
    """
    p, y = _pair("mse", prediction, target, allow_complex=True)
    error = p - y
    if jnp.iscomplexobj(error):
        return _reduced(agg, (error * error.conj()).real)
    return _reduced(agg, optax.squared_error(error))


@built_in
def mae(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`|prediction − target|`, for real or complex values.

    Args:
        prediction: Real or complex values of any shape.
        target: An array of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> float(sn.losses.mae([1.0, 2.0], [1.0, 4.0]))
        1.0
    """
    p, y = _pair("mae", prediction, target, allow_complex=True)
    error = p - y
    # JAX gives `abs` a slope of 1 at zero, which would push an exact prediction away.
    return _reduced(agg, jnp.where(error == 0, 0, jnp.abs(error)))


@built_in
def msle(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`(log prediction − log target)²`, as in Flux. For Keras's form, add 1 to both.

    Args:
        prediction: Positive values of any shape.
        target: An array of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> round(float(sn.losses.msle([jnp.e], [1.0])), 3)
        1.0
    """
    p, y = _pair("msle", prediction, target)
    log = _logarithm_for(prediction, _HEADROOM)
    return _reduced(agg, optax.squared_error(log(p), log(y)))


@built_in
def huber(prediction: ArrayInput, target: ArrayInput, *, delta: float = 1.0, agg: Aggregate = jnp.mean) -> Array:
    """`e²/2` for an error `|e| ≤ delta`, and `delta·(|e| − delta/2)` beyond.

    Args:
        prediction: Real values of any shape.
        target: An array of the same shape.
        delta: The error at which the loss turns from quadratic to linear.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> sn.losses.huber([0.5, 3.0], [0.0, 0.0], agg=None).tolist()
        [0.125, 2.5]
    """
    _require_within("huber", "delta", delta, 0, np.inf)
    p, y = _pair("huber", prediction, target)
    return _reduced(agg, optax.huber_loss(p, y, delta=delta))


@built_in
def crossentropy(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`−Σ target·log(prediction)` of probabilities. `logit_crossentropy` is more accurate.

    Args:
        prediction: Probabilities, of shape `(..., classes)`.
        target: Distributions of the same shape, or integer class indices of shape `(...)`.
        agg: Reduces the losses of the examples. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of shape `(...)`.

    Example:
        >>> round(float(sn.losses.crossentropy([[0.5, 0.5]], [[0, 1]])), 4)
        0.6931
    """
    p, y = _class_pair("crossentropy", prediction, target)
    log = _logarithm_for(prediction)
    return _reduced(agg, -jnp.sum(y * log(p), -1))


@built_in
def logit_crossentropy(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`crossentropy(softmax(prediction), target)`, computed stably. A logit of −∞ rules its class out.

    Args:
        prediction: Logits, of shape `(..., classes)`.
        target: Distributions of the same shape, or integer class indices of shape `(...)`.
        agg: Reduces the losses of the examples. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of shape `(...)`.

    Example:
        >>> round(float(sn.losses.logit_crossentropy([[3.0, 3.0]], [1])), 4)
        0.6931
    """
    logits, y = _class_pair("logit_crossentropy", prediction, target)
    return _reduced(agg, optax.safe_softmax_cross_entropy(logits, y))


@built_in
def binary_crossentropy(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`−target·log(prediction) − (1 − target)·log(1 − prediction)` of probabilities.

    Args:
        prediction: Probabilities of any shape.
        target: Zeros and ones, or probabilities, of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> round(float(sn.losses.binary_crossentropy([0.5], [1])), 4)
        0.6931
    """
    p, y = _binary_pair("binary_crossentropy", prediction, target)
    log = _logarithm_for(prediction)
    return _reduced(agg, -y * log(p) - (1 - y) * log(1 - p))


@built_in
def logit_binary_crossentropy(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`binary_crossentropy(sigmoid(prediction), target)`, computed stably.

    Args:
        prediction: Logits of any shape.
        target: Zeros and ones, or probabilities, of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> float(sn.losses.logit_binary_crossentropy([-1000.0], [1]))
        1000.0
    """
    logits, y = _binary_pair("logit_binary_crossentropy", prediction, target)
    return _reduced(agg, optax.sigmoid_binary_cross_entropy(logits, y))


@built_in
def kl_divergence(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`Σ target·log(target / prediction)` of probabilities, with `0·log 0 = 0`.

    Args:
        prediction: Probabilities, of shape `(..., classes)`.
        target: Distributions of the same shape, or integer class indices of shape `(...)`.
        agg: Reduces the losses of the examples. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of shape `(...)`.

    Example:
        >>> round(float(sn.losses.kl_divergence([[0.5, 0.5]], [[0.0, 1.0]])), 4)
        0.6931
    """
    p, y = _class_pair("kl_divergence", prediction, target)
    log = _logarithm_for(prediction)
    # Optax's gradient with respect to a target of zero is NaN.
    terms = optax.kl_divergence(log(p), jnp.where(y == 0, 1, y), axis=())
    return _reduced(agg, jnp.sum(jnp.where(y == 0, 0, terms), -1))


@built_in
def poisson(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`prediction − target·log(prediction)`, for predicted rates and observed counts.

    Args:
        prediction: Rates of any shape.
        target: Counts of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> round(float(sn.losses.poisson([1.0], [3])), 4)
        1.0
    """
    p, y = _pair("poisson", prediction, target)
    log = _logarithm_for(prediction, _HEADROOM)
    return _reduced(agg, p - y * log(p))


@built_in
def hinge(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`max(0, 1 − prediction·target)`, for targets of −1 and 1. Targets of 0 and 1 stand for those.

    Args:
        prediction: Scores of any shape.
        target: −1 or 1, or else 0 or 1, of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> sn.losses.hinge([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 3.0]
    """
    return _reduced(agg, _hinges("hinge", prediction, target))


@built_in
def squared_hinge(prediction: ArrayInput, target: ArrayInput, *, agg: Aggregate = jnp.mean) -> Array:
    """`max(0, 1 − prediction·target)²`, for targets of −1 and 1. Targets of 0 and 1 stand for those.

    Args:
        prediction: Scores of any shape.
        target: −1 or 1, or else 0 or 1, of the same shape.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> sn.losses.squared_hinge([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 9.0]
    """
    return _reduced(agg, _hinges("squared_hinge", prediction, target) ** 2)


@built_in
def focal(prediction: ArrayInput, target: ArrayInput, *, gamma: float = 2.0, agg: Aggregate = jnp.mean) -> Array:
    """`−Σ target·(1 − prediction)^gamma·log(prediction)` of probabilities, which discounts easy examples.

    Args:
        prediction: Probabilities, of shape `(..., classes)`.
        target: Distributions of the same shape, or integer class indices of shape `(...)`.
        gamma: How strongly easy examples are discounted. Zero gives the cross-entropy.
        agg: Reduces the losses of the examples. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of shape `(...)`.

    Example:
        >>> round(float(sn.losses.focal([[0.5, 0.5]], [1])), 4)
        0.1733
    """
    p, y = _class_pair("focal", prediction, target)
    log = _logarithm_for(prediction)
    return _reduced(agg, -jnp.sum(y * _discount(p, gamma) * log(p), -1))


@built_in
def binary_focal(prediction: ArrayInput, target: ArrayInput, *, gamma: float = 2.0, agg: Aggregate = jnp.mean) -> Array:
    """`focal` over the two classes whose probabilities are `prediction` and `1 − prediction`.

    Args:
        prediction: Probabilities of any shape.
        target: Zeros and ones, or probabilities, of the same shape.
        gamma: How strongly easy examples are discounted. Zero gives the cross-entropy.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> round(float(sn.losses.binary_focal([0.5], [1])), 4)
        0.1733
    """
    p, y = _binary_pair("binary_focal", prediction, target)
    log = _logarithm_for(prediction)
    if_one = _discount(p, gamma) * log(p)
    if_zero = _discount(1 - p, gamma) * log(1 - p)
    return _reduced(agg, -y * if_one - (1 - y) * if_zero)


@built_in
def dice(prediction: ArrayInput, target: ArrayInput, *, smooth: float = 1.0) -> Array:
    """`1 − (2·Σ prediction·target + smooth) / (Σ prediction² + Σ target² + smooth)`, summed over the whole batch.

    Args:
        prediction: Soft masks of any shape.
        target: Masks of the same shape.
        smooth: Added above and below, so that two empty masks have no loss.

    Returns:
        A scalar.

    Example:
        >>> round(float(sn.losses.dice([1.0, 1.0], [1, 0])), 4)
        0.25
    """
    p, y = _binary_pair("dice", prediction, target)
    return 1 - (2 * jnp.sum(p * y) + smooth) / (jnp.sum(p * p) + jnp.sum(y * y) + smooth)


@built_in
def tversky(prediction: ArrayInput, target: ArrayInput, *, beta: float = 0.7, smooth: float = 1.0) -> Array:
    """`1 − (TP + smooth) / (TP + (1 − beta)·FP + beta·FN + smooth)`, with soft counts over the whole batch.

    Args:
        prediction: Soft masks of any shape.
        target: Masks of the same shape.
        beta: The weight of false negatives, from 0 to 1. False positives get the rest.
        smooth: Added above and below, so that two empty masks have no loss.

    Returns:
        A scalar.

    Example:
        >>> round(float(sn.losses.tversky([0.0], [1], beta=1.0)), 4)
        0.5
    """
    _require_within("tversky", "beta", beta, 0, 1)
    p, y = _binary_pair("tversky", prediction, target)
    hits = jnp.sum(p * y)
    false_alarms = jnp.sum(p * (1 - y))
    misses = jnp.sum((1 - p) * y)
    return 1 - (hits + smooth) / (hits + (1 - beta) * false_alarms + beta * misses + smooth)


@built_in
def contrastive(prediction: ArrayInput, target: ArrayInput, *, margin: float = 1.0, agg: Aggregate = jnp.mean) -> Array:
    """`(1 − target)·d² + target·max(0, margin − d)²` of distances `d`. A target of 1 marks a dissimilar pair.

    Args:
        prediction: The distances of pairs, of any shape.
        target: 1 for a dissimilar pair and 0 for a similar one, of the same shape.
        margin: The distance beyond which a dissimilar pair has no loss.
        agg: Reduces the losses of the elements. None keeps them all.

    Returns:
        A scalar, or with `agg=None` an array of the prediction's shape.

    Example:
        >>> sn.losses.contrastive([0.25, 0.25], [0, 1], agg=None).tolist()
        [0.0625, 0.5625]
    """
    distance, y = _binary_pair("contrastive", prediction, target)
    return _reduced(agg, (1 - y) * distance**2 + y * jnp.maximum(0, margin - distance) ** 2)


@built_in
def label_smoothing(target: ArrayInput, alpha: float, *, binary: bool = False) -> Array:
    """`(1 − alpha)·target + alpha / classes`, for one-hot targets, or with `binary=True` for zeros and ones.

    Args:
        target: One-hot vectors of shape `(..., classes)`.
        alpha: The share that is spread evenly over the classes, from 0 to 1.
        binary: Whether `target` holds zeros and ones for two classes, with no axis of classes.

    Returns:
        Floating targets of the same shape.

    Example:
        >>> sn.losses.label_smoothing([[0, 1]], 0.5).tolist()
        [[0.25, 0.75]]
    """
    _require_within("label_smoothing", "alpha", alpha, 0, 1)
    y = _probabilities("label_smoothing", target, widened(as_array(target)), "For class indices, call sn.onehot first.")
    if binary:
        return (1 - alpha) * y + alpha / 2
    if y.ndim == 0 or y.shape[-1] < 2:
        raise ValueError(f"label_smoothing needs two or more classes on the last axis, or binary=True, got {y.shape}.")
    return optax.smooth_labels(y, alpha)


def _pair(loss: str, prediction: ArrayInput, target: ArrayInput, *, allow_complex: bool = False) -> tuple[Array, Array]:
    """Both arrays on the prediction's device and in one dtype, in which nothing wraps around or overflows."""
    p, y = as_array(prediction), as_array(target)
    if p.shape != y.shape:
        raise ValueError(f"{loss}: the prediction has shape {p.shape} but the target {y.shape}.")
    dtype = jnp.result_type(p.dtype, y.dtype, jnp.float32)
    if not allow_complex and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{loss} needs real values, got {dtype}. For complex ones, use mse or mae.")
    return p.astype(dtype), on_device_of(y, p).astype(dtype)


def _binary_pair(loss: str, prediction: ArrayInput, target: ArrayInput) -> tuple[Array, Array]:
    """`_pair`, for targets from 0 to 1."""
    p, y = _pair(loss, prediction, target)
    return p, _probabilities(loss, target, y, "Turn signs, or a mask of 0 and 255, into that with target > 0.")


def _class_pair(loss: str, prediction: ArrayInput, target: ArrayInput) -> tuple[Array, Array]:
    """`_pair`, with class indices turned into one-hot targets."""
    p, y = as_array(prediction), as_array(target)
    if p.ndim == 0 or p.shape[-1] < 2:
        raise ValueError(
            f"{loss} needs two or more classes on the last axis, got a prediction of shape {p.shape}. "
            "For one output, use a binary loss."
        )
    if y.shape == p.shape[:-1] and jnp.issubdtype(y.dtype, jnp.integer):
        # NumPy's own indices, since JAX has wrapped any 64-bit ones around to 32 bits.
        indices = target if isinstance(target, np.ndarray) else y
        y = onehot(indices, p.shape[-1], dtype=jnp.float32)
    elif y.shape != p.shape:
        raise ValueError(
            f"{loss}: the prediction has shape {p.shape} but the target {y.shape} and dtype {y.dtype}. Give "
            f"one-hot targets of shape {p.shape}, or integer class indices of shape {p.shape[:-1]}."
        )
    return _pair(loss, p, y)


def _hinges(loss: str, prediction: ArrayInput, target: ArrayInput) -> Array:
    scores, y = _pair(loss, prediction, target)
    known = _known_values(target)
    is_valid = _are_two_classes(y)
    if not _are_two_classes(known):
        raise ValueError(f"{loss} needs targets of −1 and 1, or of 0 and 1, but got {np.unique(known)[:5].tolist()}.")
    return optax.hinge_loss(scores, jnp.where(y == 0, -1, y)) * jnp.where(is_valid, 1, jnp.nan)


def _are_two_classes(y: AnyArray) -> AnyArray | np.bool_:
    return ((y == -1) | (y == 1)).all() | ((y == 0) | (y == 1)).all()


def _logarithm_for(prediction: ArrayInput, headroom: int = 1) -> Callable[[Array], Array]:
    """`log(p + ε)`, with a slope that fits the prediction's dtype `headroom` times over."""
    floor = headroom * float(jnp.finfo(jnp.result_type(as_array(prediction), float)).tiny)

    def log(p: Array) -> Array:
        shifted = p + _epsilon(p)
        if floor <= _epsilon(p):
            return jnp.log(shifted)
        # The value is that at `shifted`, and the slope that at `floor` or above.
        raised = shifted + jax.lax.stop_gradient(jnp.maximum(floor - shifted, 0))
        return jnp.log(raised) + jax.lax.stop_gradient(jnp.log(shifted / raised))

    return log


def _epsilon(p: Array) -> float:
    return float(jnp.finfo(p.dtype).eps)


def _discount(p: Array, gamma: float) -> Array:
    """The focal weight of a class with probability `p`. The ε keeps its slope finite at 1."""
    _require_within("focal", "gamma", gamma, 0, np.inf)
    return (1 - p + _epsilon(p)) ** gamma


def _reduced(agg: Aggregate, losses: Array) -> Array:
    if agg is None:
        return losses
    if not callable(agg):
        raise TypeError(f"agg must be a function such as jnp.sum, or None for every element's loss, not {agg!r}.")
    return agg(losses)


def _known_values(values: ArrayInput) -> np.ndarray:
    """The values for a check to look at. Under `jit` there are none."""
    if any(map(is_traced, jax.tree.leaves(values))):
        return np.empty(0)
    if isinstance(values, Array) and not values.is_fully_addressable:
        return np.empty(0)
    return np.asarray(values)


def _require_within(loss: str, name: str, value: ArrayInput, low: float, high: float) -> None:
    known = _known_values(value)
    if not ((low <= known) & (known <= high)).all():
        raise ValueError(f"{loss}: {name} must lie between {low} and {high}, got {value}.")


def _probabilities(loss: str, target: ArrayInput, y: Array, repair: str) -> Array:
    """`y`, which is `target` in floats, if it lies from 0 to 1. Masks that were resized may overshoot a little."""
    known = _known_values(target)
    outside = known[abs(known - 0.5) >= 1]
    if outside.size:
        raise ValueError(f"{loss} needs targets from 0 to 1, but got {outside[0]}. {repair}")
    return y if known.size else jnp.where(abs(y - 0.5) >= 1, jnp.nan, y)
