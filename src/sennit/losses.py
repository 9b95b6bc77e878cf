"""Loss functions. Each takes the prediction first and refuses shapes that would broadcast by accident.

Classes lie on the last axis. `agg` reduces the losses of the elements, or of the examples where a loss sums over
classes; `agg=None` returns them all. Integers and half precision are widened to float32 first. Logarithms of
probabilities add a tiny ε, so that values and gradients stay finite at 0 and 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.names import built_in
from sennit.core.param import as_array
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

_Aggregate = Callable[[jax.Array], Any] | None


@built_in
def mse(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`|prediction − target|²`, for real or complex values.

    >>> float(sn.losses.mse([1.0, 2.0], [1.0, 4.0]))
    2.0
    """
    p, y = _pair("mse", prediction, target, allow_complex=True)
    error = p - y
    return _reduced(agg, (error * error.conj()).real if jnp.iscomplexobj(error) else optax.squared_error(error))


@built_in
def mae(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`|prediction − target|`, for real or complex values.

    >>> float(sn.losses.mae([1.0, 2.0], [1.0, 4.0]))
    1.0
    """
    p, y = _pair("mae", prediction, target, allow_complex=True)
    error = p - y
    # JAX gives `abs` a slope of 1 at zero, which would push an exact prediction away.
    return _reduced(agg, jnp.where(error == 0, 0, jnp.abs(error)))


@built_in
def msle(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`(log prediction − log target)²`, as in Flux. For Keras's form, add 1 to both.

    >>> round(float(sn.losses.msle([jnp.e], [1.0])), 3)
    1.0
    """
    p, y = _pair("msle", prediction, target)
    eps = _epsilon(prediction, headroom=16)
    return _reduced(agg, optax.squared_error(jnp.log(p + eps), jnp.log(y + eps)))


@built_in
def huber(prediction: Any, target: Any, *, delta: float = 1.0, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`e²/2` for an error `|e| ≤ delta`, and `delta·(|e| − delta/2)` beyond.

    >>> sn.losses.huber([0.5, 3.0], [0.0, 0.0], agg=None).tolist()
    [0.125, 2.5]
    """
    return _reduced(agg, optax.huber_loss(*_pair("huber", prediction, target), delta=delta))


@built_in
def crossentropy(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`−Σ target·log(prediction)` of probabilities. `logit_crossentropy` is more accurate.

    The target is a distribution over the classes, or integer class indices without the class axis.

    >>> round(float(sn.losses.crossentropy([[0.5, 0.5]], [[0, 1]])), 4)
    0.6931
    """
    p, y = _class_pair("crossentropy", prediction, target)
    return _reduced(agg, -jnp.sum(y * jnp.log(p + _epsilon(prediction)), -1))


@built_in
def logit_crossentropy(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`crossentropy(softmax(prediction), target)`, computed stably. A logit of −∞ rules its class out.

    >>> round(float(sn.losses.logit_crossentropy([[3.0, 3.0]], [1])), 4)
    0.6931
    """
    return _reduced(agg, optax.safe_softmax_cross_entropy(*_class_pair("logit_crossentropy", prediction, target)))


@built_in
def binary_crossentropy(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`−target·log(prediction) − (1 − target)·log(1 − prediction)` of probabilities.

    >>> round(float(sn.losses.binary_crossentropy([0.5], [1])), 4)
    0.6931
    """
    p, y = _pair("binary_crossentropy", prediction, target)
    eps = _epsilon(prediction)
    return _reduced(agg, -y * jnp.log(p + eps) - (1 - y) * jnp.log(1 - p + eps))


@built_in
def logit_binary_crossentropy(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`binary_crossentropy(sigmoid(prediction), target)`, computed stably.

    >>> float(sn.losses.logit_binary_crossentropy([-1000.0], [1]))
    1000.0
    """
    return _reduced(agg, optax.sigmoid_binary_cross_entropy(*_pair("logit_binary_crossentropy", prediction, target)))


@built_in
def kl_divergence(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`Σ target·log(target / prediction)` of probabilities, with `0·log 0 = 0`.

    >>> round(float(sn.losses.kl_divergence([[0.5, 0.5]], [[0.0, 1.0]])), 4)
    0.6931
    """
    p, y = _class_pair("kl_divergence", prediction, target)
    # Optax's gradient with respect to a target of zero is NaN.
    terms = optax.kl_divergence(jnp.log(p + _epsilon(prediction)), jnp.where(y == 0, 1, y), axis=())
    return _reduced(agg, jnp.sum(jnp.where(y == 0, 0, terms), -1))


@built_in
def poisson(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`prediction − target·log(prediction)`, for predicted rates and observed counts.

    >>> round(float(sn.losses.poisson([1.0], [3])), 4)
    1.0
    """
    p, y = _pair("poisson", prediction, target)
    return _reduced(agg, p - y * jnp.log(p + _epsilon(prediction, headroom=16)))


@built_in
def hinge(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`max(0, 1 − prediction·target)`, for targets of −1 and 1.

    >>> sn.losses.hinge([2.0, 2.0], [1, -1], agg=None).tolist()
    [0.0, 3.0]
    """
    return _reduced(agg, optax.hinge_loss(*_pair("hinge", prediction, target)))


@built_in
def squared_hinge(prediction: Any, target: Any, *, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`max(0, 1 − prediction·target)²`, for targets of −1 and 1.

    >>> sn.losses.squared_hinge([2.0, 2.0], [1, -1], agg=None).tolist()
    [0.0, 9.0]
    """
    return _reduced(agg, optax.hinge_loss(*_pair("squared_hinge", prediction, target)) ** 2)


@built_in
def focal(prediction: Any, target: Any, *, gamma: float = 2.0, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`−Σ target·(1 − prediction)^gamma·log(prediction)` of probabilities, which discounts easy examples.

    >>> round(float(sn.losses.focal([[0.5, 0.5]], [1])), 4)
    0.1733
    """
    p, y = _class_pair("focal", prediction, target)
    return _reduced(agg, jnp.sum(y * _focal_term(p, gamma, _epsilon(prediction)), -1))


@built_in
def binary_focal(prediction: Any, target: Any, *, gamma: float = 2.0, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`focal` over the two classes whose probabilities are `prediction` and `1 − prediction`.

    >>> round(float(sn.losses.binary_focal([0.5], [1])), 4)
    0.1733
    """
    p, y = _pair("binary_focal", prediction, target)
    eps = _epsilon(prediction)
    return _reduced(agg, y * _focal_term(p, gamma, eps) + (1 - y) * _focal_term(1 - p, gamma, eps))


@built_in
def dice(prediction: Any, target: Any, *, smooth: float = 1.0) -> jax.Array:
    """`1 − (2·Σ prediction·target + smooth) / (Σ prediction² + Σ target² + smooth)`, summed over the whole batch.

    >>> round(float(sn.losses.dice([1.0, 1.0], [1, 0])), 4)
    0.25
    """
    p, y = _pair("dice", prediction, target)
    return 1 - (2 * jnp.sum(p * y) + smooth) / (jnp.sum(p * p) + jnp.sum(y * y) + smooth)


@built_in
def tversky(prediction: Any, target: Any, *, beta: float = 0.7, smooth: float = 1.0) -> jax.Array:
    """`1 − (TP + smooth) / (TP + (1 − beta)·FP + beta·FN + smooth)`, with soft counts over the whole batch.

    >>> round(float(sn.losses.tversky([0.0], [1], beta=1.0)), 4)
    0.5
    """
    p, y = _pair("tversky", prediction, target)
    hits, false_alarms, misses = jnp.sum(p * y), jnp.sum(p * (1 - y)), jnp.sum((1 - p) * y)
    return 1 - (hits + smooth) / (hits + (1 - beta) * false_alarms + beta * misses + smooth)


@built_in
def contrastive(prediction: Any, target: Any, *, margin: float = 1.0, agg: _Aggregate = jnp.mean) -> jax.Array:
    """`(1 − target)·d² + target·max(0, margin − d)²` of distances `d`. A target of 1 marks a dissimilar pair.

    >>> sn.losses.contrastive([0.25, 0.25], [0, 1], agg=None).tolist()
    [0.0625, 0.5625]
    """
    distance, y = _pair("contrastive", prediction, target)
    return _reduced(agg, (1 - y) * distance**2 + y * jnp.maximum(0, margin - distance) ** 2)


@built_in
def label_smoothing(target: Any, alpha: float, *, binary: bool = False) -> jax.Array:
    """`(1 − alpha)·target + alpha / classes`, for one-hot targets, or with `binary=True` for zeros and ones.

    >>> sn.losses.label_smoothing([[0, 1]], 0.5).tolist()
    [[0.25, 0.75]]
    """
    if isinstance(alpha, int | float) and not 0 <= alpha <= 1:
        raise ValueError(f"label_smoothing: alpha must lie between 0 and 1, got {alpha}.")
    y = as_array(target)
    y = y.astype(jnp.result_type(y, jnp.float32))
    if binary:
        return (1 - alpha) * y + alpha / 2
    if y.ndim == 0 or y.shape[-1] < 2:
        raise ValueError(f"label_smoothing needs two or more classes on the last axis, or binary=True, got {y.shape}.")
    return optax.smooth_labels(y, alpha)


def _pair(loss: str, prediction: Any, target: Any, *, allow_complex: bool = False) -> tuple[jax.Array, jax.Array]:
    """Both arrays on the prediction's device and in one dtype, in which nothing wraps around or overflows."""
    p, y = as_array(prediction), as_array(target)
    if p.shape != y.shape:
        raise ValueError(f"{loss}: the prediction has shape {p.shape} but the target {y.shape}.")
    dtype = jnp.promote_types(jnp.promote_types(p.dtype, y.dtype), jnp.float32)
    if not allow_complex and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{loss} needs real values, got {dtype}. For complex ones, use mse or mae.")
    return p.astype(dtype), on_device_of(y, p).astype(dtype)


def _class_pair(loss: str, prediction: Any, target: Any) -> tuple[jax.Array, jax.Array]:
    p, y = as_array(prediction), as_array(target)
    if p.ndim == 0 or p.shape[-1] < 2:
        raise ValueError(
            f"{loss} needs two or more classes on the last axis, got a prediction of shape {p.shape}. "
            "For one output, use a binary loss."
        )
    if y.shape == p.shape[:-1] and jnp.issubdtype(y.dtype, jnp.integer):
        y = onehot(target if isinstance(target, np.ndarray) else y, p.shape[-1], dtype=jnp.float32)
    elif y.shape != p.shape:
        raise ValueError(
            f"{loss}: the prediction has shape {p.shape} but the target {y.shape} and dtype {y.dtype}. Give "
            f"one-hot targets of shape {p.shape}, or integer class indices of shape {p.shape[:-1]}."
        )
    return _pair(loss, p, y)


def _epsilon(prediction: Any, headroom: int = 1) -> float:
    """What a logarithm adds. Its slope at zero is 1/ε, which must fit the prediction's dtype with room to spare."""
    dtype = jnp.result_type(as_array(prediction), float)
    return max(float(jnp.finfo(jnp.promote_types(dtype, jnp.float32)).eps), headroom * float(jnp.finfo(dtype).tiny))


def _focal_term(p: jax.Array, gamma: float, eps: float) -> jax.Array:
    return -((1 - p + eps) ** gamma) * jnp.log(p + eps)


def _reduced(agg: _Aggregate, losses: jax.Array) -> jax.Array:
    return losses if agg is None else agg(losses)
