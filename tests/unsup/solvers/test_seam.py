"""A user's own penalty or operator, written with public names alone, gets a certified gap and right gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft, optimize
from sklearn.linear_model import ElasticNet, Lasso

from sennit import unsup

RNG = np.random.default_rng(0)
X, ATOMS = np.float32(RNG.normal(size=(3, 8))), np.float32(RNG.normal(size=(12, 8)) / 3)
LAM = 0.3
in_jax = pytest.mark.parametrize("method", ["fista", "admm"])


class Elastic(unsup.Penalty):
    """‖z‖₁ + ½ ratio ‖z‖²."""

    separable = True

    def __init__(self, ratio):
        self.ratio = ratio

    def value(self, code):
        return jnp.sum(jnp.abs(code) + self.ratio / 2 * code**2)

    def prox(self, point, step):
        return (point - jnp.clip(point, -step, step)) / (1 + step * self.ratio)

    def dual(self, slope):
        return 1.0, jnp.sum(jnp.maximum(jnp.abs(slope) - 1, 0) ** 2) / (2 * self.ratio)


class Pairs(unsup.Penalty):
    """The sum of the lengths of neighbouring pairs of codes."""

    def value(self, code):
        return jnp.linalg.norm(code.reshape(-1, 2), axis=1).sum()

    def prox(self, point, step):
        pairs = point.reshape(-1, 2)
        lengths = jnp.sqrt(jnp.maximum(jnp.sum(pairs**2, 1, keepdims=True), step**2))
        return (pairs * (1 - step / lengths)).reshape(point.shape)

    def dual(self, slope):
        return 1 / jnp.maximum(1, jnp.linalg.norm(slope.reshape(-1, 2), axis=1).max()), 0.0


@dataclasses.dataclass(frozen=True, slots=True)
class Box(unsup.Penalty):
    """A constraint, whose value is zero for the codes that it allows."""

    low: jax.Array
    high: jax.Array

    def value(self, code):
        return 0.0

    def prox(self, point, step):
        return jnp.clip(point, self.low, self.high)

    def dual(self, slope):
        return 1.0, jnp.sum(jnp.maximum(slope * self.low, slope * self.high))


class Cosines(unsup.Operator):
    def __init__(self, gain):
        self.gain = gain

    def apply(self, codes):
        return self.gain * jax.scipy.fft.idct(codes, norm="ortho")

    def adjoint(self, signals):
        return self.gain * jax.scipy.fft.dct(signals, norm="ortho")


def elastic_reference(x, atoms, lam, ratio):
    alpha = lam * (1 + ratio) / x.shape[1]
    fit = ElasticNet(alpha, l1_ratio=1 / (1 + ratio), fit_intercept=False, tol=1e-13, max_iter=100_000)
    return fit.fit(np.float64(atoms).T, np.float64(x).T).coef_


def elastic_objective(codes, ratio):
    codes = np.float64(codes)
    return ((X - codes @ ATOMS) ** 2).sum(1) / 2 + LAM * (np.abs(codes) + ratio / 2 * codes**2).sum(1)


@in_jax
def test_a_users_penalty_agrees_with_scikit_learn(method):
    codes = unsup.lasso(X, ATOMS, LAM, penalty=Elastic(0.5), tol=1e-10, method=method)
    np.testing.assert_allclose(codes, elastic_reference(X, ATOMS, LAM, 0.5), atol=1e-4)


@pytest.mark.slow
def test_its_gap_brackets_the_minimum_in_any_units():
    least = elastic_objective(elastic_reference(X, ATOMS, LAM, 0.5), 0.5)
    for unit in (1.0, 1e-6):
        codes, info = unsup.lasso(X * unit, ATOMS, LAM * unit, penalty=Elastic(0.5 / unit), tol=0.3, return_info=True)
        found = elastic_objective(codes / unit, 0.5)
        np.testing.assert_allclose(info.objective / unit**2, found, rtol=1e-5)
        assert np.all(found - least <= info.gap / unit**2 + 1e-6)
        assert np.all(info.gap <= 0.3 * info.objective)


@pytest.mark.slow
def test_its_gradients_are_those_of_the_exact_solution():
    pull = np.float32(RNG.normal(size=(3, 12)))

    def total(x, atoms, lam, ratio):
        return jnp.sum(pull * unsup.lasso(x, atoms, lam, penalty=Elastic(ratio)))

    point = [X, ATOMS, np.float32(LAM), np.float32(0.5)]
    for index, gradient in enumerate(jax.jit(jax.grad(total, (0, 1, 2, 3)))(*point)):
        step = 1e-5 * np.random.default_rng(index).normal(size=gradient.shape)
        moved = (
            [np.float64(value) + sign * step if n == index else value for n, value in enumerate(point)]
            for sign in (1, -1)
        )
        up, down = (np.sum(pull * elastic_reference(x, atoms, float(lam), float(r))) for x, atoms, lam, r in moved)
        np.testing.assert_allclose(np.sum(gradient * step), (up - down) / 2, rtol=5e-3)


@pytest.mark.slow
def test_a_penalty_that_ties_codes_together_by_hand():
    # With orthonormal atoms, a pair v becomes (1 − λ / ‖v‖) v.
    def codes(x):
        return unsup.lasso(x, np.eye(4), 1.0, penalty=Pairs())

    x = jnp.array([3.0, 4.0, 0.3, 0.4])
    np.testing.assert_allclose(codes(x), [2.4, 3.2, 0, 0], atol=1e-3)
    expected = np.zeros((4, 4))
    expected[:2, :2] = 0.8 * np.eye(2) + np.outer([3, 4], [3, 4]) / 125
    np.testing.assert_allclose(jax.jit(jax.jacrev(codes))(x), expected, atol=1e-4)


@pytest.mark.slow
def test_a_constraint_that_excludes_zero_and_its_gradients():
    atoms = ATOMS[:5]

    def reference(high):
        fits = [optimize.lsq_linear(np.float64(atoms).T, np.float64(row), (0.1, high), "bvls") for row in X]
        return np.array([fit.x for fit in fits]), sum(fit.cost for fit in fits)

    def solve(high):
        codes, info = unsup.lasso(X, atoms, 1.0, penalty=Box(0.1, high), tol=1e-4, return_info=True)
        return codes, info.objective.sum()

    found, change = jax.jit(lambda high: jax.jvp(solve, (high,), (1.0,)))(0.4)
    assert np.any(reference(0.4)[0] == 0.4)
    for value, slope, exact, up, down in zip(found, change, reference(0.4), reference(0.4001), reference(0.3999)):
        np.testing.assert_allclose(value, exact, atol=5e-3)
        np.testing.assert_allclose(slope, (up - down) / 2e-4, atol=5e-3)


@pytest.mark.slow
def test_a_users_penalty_with_filters():
    x, filters = np.float32(RNG.normal(size=(2, 9, 1))), np.float32(RNG.normal(size=(3, 1, 2)))
    matrix = np.reshape(unsup.ConvOperator(filters).apply(jnp.eye(14).reshape(14, 7, 2)), (14, 9))
    codes = unsup.conv_lasso(x, filters, LAM, penalty=Elastic(0.5), tol=1e-10)
    np.testing.assert_allclose(codes.reshape(2, 14), elastic_reference(x[..., 0], matrix, LAM, 0.5), atol=1e-2)


@pytest.mark.slow
def test_an_eager_call_runs_the_penalty_as_it_is_now():
    settings = {}

    class Changing(Elastic):
        def __init__(self):
            pass

        ratio = property(lambda self: settings["ratio"])

    penalty = Changing()
    for settings["ratio"], expected in ((1.0, 1.0), (3.0, 0.5)):
        np.testing.assert_allclose(unsup.lasso([3.0], [[1.0]], 1.0, penalty=penalty), [expected], atol=1e-3)


def test_a_subclass_of_l1_is_not_taken_for_l1():
    class Doubled(unsup.L1):
        def value(self, code):
            return 2 * super().value(code)

        def prox(self, point, step):
            return super().prox(point, 2 * step)

        def dual(self, slope):
            return super().dual(slope / 2)

    np.testing.assert_allclose(unsup.lasso([3.0], [[1.0]], 1.0, penalty=Doubled()), [1], atol=1e-3)
    assert unsup.lasso([3.0, -3.0], np.eye(2), 1.0, penalty=unsup.L1(nonnegative=True)).tolist() == [2, 0]


def test_a_dual_that_proves_too_much_certifies_nothing():
    class Wrong(Pairs):
        def dual(self, slope):
            return 1.0, -1.0

    with pytest.warns(unsup.ConvergenceWarning, match="Wrong's prox and dual"):
        _, info = unsup.lasso(X, ATOMS, LAM, penalty=Wrong(), max_iter=20, method="fista", return_info=True)
    assert not info.converged.any()


@pytest.mark.slow
def test_a_dual_that_forgets_its_scale_does_not_certify_codes_of_zero():
    class Unscaled(Pairs):
        def dual(self, slope):
            return 1.0, 0.0

    with pytest.warns(unsup.ConvergenceWarning, match="Unscaled's prox and dual"):
        _, info = unsup.lasso(X, ATOMS, LAM, penalty=Unscaled(), max_iter=1, method="fista", return_info=True)
    assert not info.converged.any()


@pytest.mark.slow
def test_a_users_operator_with_a_mask_and_its_gradient():
    seen, matrix = np.arange(8) != 2, 2 * fft.idct(np.eye(8), norm="ortho")
    fit = Lasso(LAM / 7, fit_intercept=False, tol=1e-13, max_iter=100_000).fit(
        matrix[:, seen].T, np.float64(X[:, seen]).T
    )
    np.testing.assert_allclose(unsup.lasso(X, Cosines(2.0), LAM, mask=seen, tol=1e-9), fit.coef_, atol=1e-3)
    # An active code is c / g − λ sign(c) / g², where c is the sample's transform and g the gain.
    transform = fft.dct(X, norm="ortho")
    expected = np.sum((np.abs(2 * transform) > LAM) * (-transform / 4 + 2 * LAM * np.sign(transform) / 8))
    slope = jax.jit(jax.grad(lambda gain: unsup.lasso(X, Cosines(gain), LAM).sum()))(2.0)
    np.testing.assert_allclose(slope, expected, rtol=1e-3)


@pytest.mark.parametrize("shape", [(5,), (6, 1), (4, 5, 2), (3, 4, 3, 2)], ids=str)
def test_the_built_in_operators_against_their_matrices(shape):
    rng = np.random.default_rng(1)
    if len(shape) == 1:
        operator = unsup.DenseOperator(np.float32(rng.normal(size=(7, 5))))
    else:
        operator = unsup.ConvOperator(np.float32(rng.normal(size=(*[2] * (len(shape) - 1), shape[-1], 3))), "circular")

    @jax.jit
    def facts(operator):
        with jax.default_matmul_precision("highest"):
            columns = operator.adjoint(jnp.eye(np.prod(shape)).reshape(-1, *shape))
            return columns, operator.apply(columns), operator.gram(columns), operator.norm(shape)

    *arrays, norm = facts(operator)
    matrix, applied, gram = (np.float64(array).reshape(len(array), -1) for array in arrays)
    np.testing.assert_allclose(applied, matrix @ matrix.T, atol=1e-4)
    np.testing.assert_allclose(gram, matrix @ matrix.T @ matrix, atol=1e-3)
    assert 1 - 1e-5 <= norm / np.linalg.norm(matrix, 2) <= 1.01


class Lopsided(Cosines):
    def adjoint(self, signals):
        return self.apply(signals)


class Unsummed(Pairs):
    def value(self, code):
        return jnp.abs(code)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"penalty": Pairs}, TypeError, "instance of"),
        ({"penalty": Pairs(), "nonnegative": True}, ValueError, "cannot be combined"),
        ({"penalty": Pairs(), "lam": np.ones(12)}, ValueError, "cannot be combined"),
        ({"penalty": Pairs(), "method": "cd"}, ValueError, "takes an L1 penalty"),
        ({"penalty": Unsummed()}, ValueError, r"Unsummed.value .* \(\) for it, not \(12,\)"),
        ({"dictionary": Cosines(1.0), "method": "admm"}, ValueError, "no other operator"),
        ({"dictionary": Lopsided(1.0)}, ValueError, "not the transpose"),
    ],
)
def test_errors_name_the_fault(change, error, message):
    with pytest.raises(error, match=message):
        unsup.lasso(**{"x": X, "dictionary": ATOMS, "lam": LAM, **change})


def test_a_dual_of_one_number_is_told_what_to_return():
    class Lone(Pairs):
        def dual(self, slope):
            return super().dual(slope)[0]

    with pytest.raises(TypeError, match=r"Lone.dual must return a pair, \(scale, conjugate\)"):
        unsup.lasso(np.eye(2, 4), np.eye(4), 0.1, penalty=Lone())
