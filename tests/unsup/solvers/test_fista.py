"""FISTA with backtracking, on losses that are not the lasso's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import sennit as sn
from sennit.unsup import ConvergenceWarning, fista

X = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
Y = np.sign(X[:, 0] - X[:, 1] + np.random.default_rng(1).normal(size=40)).astype(np.float32)


def logistic(weights):
    return jax.nn.softplus(-Y * (X @ weights)).sum()


def shrink(values, step):
    return sn.soft_shrink(values, 3 * step)


def identity(values, step):
    return values


@pytest.mark.parametrize("lipschitz", [None, 1e-6])
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")  # Its successor needs scikit-learn 1.10.
def test_sparse_logistic_regression_agrees_with_scikit_learn(lipschitz):
    fit = LogisticRegression(
        C=1 / 3,
        l1_ratio=1,
        solver="saga",
        max_iter=100_000,
        random_state=0,
        fit_intercept=False,
        tol=1e-10,
    )
    expected = fit.fit(X.astype(float), Y).coef_[0]
    result = jax.jit(lambda start: fista(logistic, shrink, start, tol=1e-5, lipschitz=lipschitz))(jnp.zeros(6))
    assert result.converged
    np.testing.assert_allclose(result.x, expected, atol=2e-3)
    np.testing.assert_array_equal(result.x == 0, expected == 0)


def test_a_tree_with_a_projection():
    def loss(tree):
        return jnp.sum(jnp.cosh(tree["a"] - jnp.array([2.0, -1.0]))) + (tree["b"] - tree["a"][0]) ** 2

    def project(tree, step):
        return {"a": tree["a"].clip(0, 1), "b": tree["b"]}

    found = fista(loss, project, {"a": np.zeros(2), "b": 0}, tol=1e-5).x
    np.testing.assert_allclose([*found["a"], found["b"]], [1, 0, 1], atol=1e-3)


def test_a_tree_of_mixed_dtypes_keeps_them():
    start = jnp.zeros(2, jnp.float16), jnp.zeros(2)
    found = fista(lambda pair: sum(jnp.sum((leaf - 1) ** 2) for leaf in pair), identity, start, tol=1e-2).x
    assert [leaf.dtype for leaf in found] == [jnp.float16, jnp.float32]
    np.testing.assert_allclose(np.array(found), 1, atol=0.02)


def test_complex_values():
    found = fista(lambda z: jnp.abs(z - (1 + 2j)) ** 2, identity, jnp.array(0j)).x
    np.testing.assert_allclose(found, 1 + 2j, atol=1e-3)


def test_a_start_at_the_minimum_stops_at_once():
    result = fista(lambda x: jnp.sum(x**2), shrink, jnp.zeros(3))
    assert (result.iterations, result.converged) == (1, True)


@pytest.mark.slow
def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning, match="2 iterations"):
        result = fista(logistic, shrink, jnp.zeros(6), max_iter=2)
    assert (result.iterations, result.converged) == (2, False)
    assert logistic(result.x) < logistic(jnp.zeros(6))


def test_a_loss_that_is_nan_warns_and_keeps_the_start():
    with pytest.warns(ConvergenceWarning):
        assert fista(jnp.sqrt, identity, -1.0).x == -1


@pytest.mark.parametrize("option", [{"tol": -1}, {"lipschitz": 0}, {"max_iter": -1}])
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fista(logistic, shrink, jnp.zeros(6), **option)
