import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import sennit as sn
from sennit import losses
from tests.layers.test_agreement import assert_agrees, normal

P, Q = (special.softmax(normal(4, 3, seed=seed), -1) for seed in (4, 5))
Z = 2 * normal(4, 3)
SIGNS = np.sign(normal(4, 3, seed=6))


def bernoulli(p, y):
    return -special.xlogy(y, p) - special.xlog1py(1 - y, -p)


# For each loss: its options, a prediction, a target and its unreduced formula.
CASES = {
    "mse": ({}, Z, Q, lambda p, y: (p - y) ** 2),
    "mae": ({}, Z, Q, lambda p, y: abs(p - y)),
    "msle": ({}, P, Q, lambda p, y: np.log(p / y) ** 2),
    "huber": ({"delta": 0.7}, Z, Q, lambda p, y: special.huber(0.7, p - y)),
    "crossentropy": ({}, P, Q, lambda p, y: -special.xlogy(y, p).sum(-1)),
    "logit_crossentropy": ({}, Z, Q, lambda p, y: -special.xlogy(y, special.softmax(p, -1)).sum(-1)),
    "binary_crossentropy": ({}, P, Q, bernoulli),
    "logit_binary_crossentropy": ({}, Z, Q, lambda p, y: bernoulli(special.expit(p), y)),
    "kl_divergence": ({}, P, Q, lambda p, y: special.rel_entr(y, p).sum(-1)),
    "poisson": ({}, P, Q, lambda p, y: -stats.gamma.logpdf(p, y + 1) - special.gammaln(y + 1)),
    "hinge": ({}, Z, SIGNS, lambda p, y: (1 - p * y).clip(0)),
    "squared_hinge": ({}, Z, SIGNS, lambda p, y: (1 - p * y).clip(0) ** 2),
    "focal": ({"gamma": 0.5}, P, Q, lambda p, y: -(y * np.sqrt(1 - p) * np.log(p)).sum(-1)),
    "binary_focal": ({}, P, Q, lambda p, y: -y * (1 - p) ** 2 * np.log(p) - (1 - y) * p**2 * np.log(1 - p)),
    "contrastive": ({"margin": 0.4}, P, Q, lambda p, y: (1 - y) * p**2 + y * (0.4 - p).clip(0) ** 2),
    "dice": ({}, P, Q, lambda p, y: ((p - y) ** 2).sum() / ((p**2 + y**2).sum() + 1)),
    "tversky": ({}, P, Q, lambda p, y: 1 - ((p * y).sum() + 1) / (0.3 * p.sum() + 0.7 * y.sum() + 1)),
}


def test_every_loss_has_a_case():
    assert {*CASES, "label_smoothing"} == set(losses.__all__)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name):
    options, p, y, formula = CASES[name]
    loss = functools.partial(getattr(losses, name), **options)
    reductions = [{}] if name in ("dice", "tversky") else [{}, {"agg": jnp.sum}, {"agg": None}]

    def expected(_, p, y):
        each = formula(p, y)
        return np.hstack([each.mean(), each.sum(), each.ravel()][: len(reductions)])

    assert_agrees(
        sn.Chain(), expected, p, y, call=lambda _, p, y: jnp.hstack([loss(p, y, **how).ravel() for how in reductions])
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(3,), (4, 1), (4,), ()])
def test_shapes_that_would_broadcast_are_refused(name, shape):
    with pytest.raises(ValueError, match=rf"{name}: .*\(4, 3\)"):
        getattr(losses, name)(P, np.zeros(shape))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_finite_at_probabilities_zero_and_one(dtype):
    def summed(name):
        options = {**CASES[name][0], **({} if name in ("dice", "tversky") else {"agg": jnp.sum})}
        return jax.value_and_grad(functools.partial(getattr(losses, name), **options), (0, 1))

    p, y = np.array([[0, 1], [0, 1]], dtype), np.array([[1, 0], [0, 1]], dtype)
    results = jax.jit(lambda p, y: {name: summed(name)(p, y) for name in CASES})(p, y)
    for name, result in results.items():
        assert all(np.isfinite(np.asarray(leaf, float)).all() for leaf in jax.tree.leaves(result)), name
    # A prediction that is certain and wrong must still be pushed back.
    assert results["crossentropy"][1][0][0, 0] < -1000


def test_class_indices():
    labels = np.array([2, 0, 1, 1])
    loss = jax.jit(losses.logit_crossentropy)
    assert loss(Z, labels) == pytest.approx(-special.log_softmax(Z, -1)[range(4), labels].mean(), rel=1e-5)
    assert np.isnan(loss(Z, labels + 1))
    with pytest.raises(ValueError, match="label 3"):
        losses.logit_crossentropy(Z, labels + 1)


def test_a_class_ruled_out_by_an_infinite_logit():
    value, gradient = jax.jit(jax.value_and_grad(losses.logit_crossentropy))(np.float32([0, 0, -np.inf]), 0)
    assert value == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, [-0.5, 0.5, 0])


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="binary loss"):
        losses.logit_crossentropy(Z[:, :1], Q[:, :1])


def test_nothing_wraps_around_or_overflows():
    assert losses.mse(np.uint8([0]), np.uint8([255])) == 255**2
    assert losses.mae(np.uint8([0]), np.uint8([255])) == 255
    assert losses.mse(np.float16([1000]), np.float16([0])) == 1e6


def test_complex_values():
    p, y = np.complex64([3 + 5j]), np.complex64([1j])
    assert (losses.mse(p, y).item(), losses.mae(p, y).item()) == (25, 5)
    assert losses.mse(p, y).dtype == jnp.float32
    with pytest.raises(TypeError, match="hinge needs real"):
        losses.hinge(p, y)


def test_an_exact_prediction_has_no_gradient():
    assert not np.any(jax.jit(jax.grad(losses.mae))(P, P))


def test_the_target_moves_to_the_prediction(device):
    assert losses.mse(sn.to(P, device), sn.cpu(Q)).devices() == {device}


def test_label_smoothing():
    np.testing.assert_allclose(losses.label_smoothing([[0, 0, 1]], 0.3), [[0.1, 0.1, 0.8]], rtol=1e-6)
    np.testing.assert_allclose(losses.label_smoothing([0, 0, 1], 0.2, binary=True), [0.1, 0.1, 0.9], rtol=1e-6)
    with pytest.raises(ValueError, match="alpha"):
        losses.label_smoothing([[0, 1]], 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_loses_nothing_after_the_rounding_of_its_input(dtype):
    small = np.array([[2e-5, 1e-4, 0.9999], [3e-3, 0.5, 0.497]])
    p, y = small.astype(dtype), Q[:2].astype(dtype)

    @jax.jit
    def every_loss(p, y):
        return {name: getattr(losses, name)(p, y) for name in CASES}

    found, expected = every_loss(p, y), every_loss(p.astype(np.float32), y.astype(np.float32))
    for name in CASES:
        assert found[name].dtype == jnp.float32
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, err_msg=name)


def test_the_float16_gradient_of_a_small_probability_is_exact_while_it_fits():
    gradient = jax.jit(jax.grad(losses.crossentropy))(np.float16([2.0**-13, 1]), 0)
    assert gradient[0] == pytest.approx(-(2.0**13), rel=2e-3)


@pytest.mark.parametrize(
    ("call", "target", "message"),
    [
        (lambda y: losses.hinge([1.0, 1.0], y), [1, 2], "targets of −1 and 1"),
        (lambda y: losses.squared_hinge([1.0, 1.0], y), [-1, 0], "targets of −1 and 1"),
        (lambda y: losses.logit_binary_crossentropy([1.0, 1.0], y), [-1, 1], "from 0 to 1, but got -1"),
        (lambda y: losses.dice([1.0, 1.0], y), np.uint8([0, 255]), "from 0 to 1, but got 255"),
        (lambda y: losses.label_smoothing(y, 0.1).sum(), [0, 2, 1], "sn.onehot"),
    ],
)
def test_targets_in_another_convention_raise_and_under_jit_give_nan(call, target, message):
    with pytest.raises(ValueError, match=message):
        call(target)
    assert np.isnan(jax.jit(call)(np.asarray(target)))


@pytest.mark.parametrize("hinge", [losses.hinge, jax.jit(losses.hinge)])
def test_the_hinge_takes_a_target_of_zero_for_the_negative_class(hinge):
    assert hinge(np.float32([2, 0.5]), np.array([0, 1])) == (3 + 0.5) / 2


@pytest.mark.parametrize(("name", "option"), [("huber", "delta"), ("focal", "gamma"), ("tversky", "beta")])
def test_an_option_out_of_range_is_refused(name, option):
    with pytest.raises(ValueError, match=f"{name}: {option} must lie"):
        getattr(losses, name)(P, Q, **{option: -1})


def test_agg_is_a_function():
    with pytest.raises(TypeError, match="such as jnp.sum"):
        losses.mse(P, Q, agg="sum")
