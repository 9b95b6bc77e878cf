"""No solver or learner misreads an argument, or depends on the data's units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sennit as sn
from sennit import unsup
from tests.unsup.solvers.problems import normal, reference

X, ATOMS, LAM = normal(0, 3, 8), normal(1, 12, 8) / 3, 0.3
SIGNALS, FILTERS = normal(0, 2, 9, 1), normal(1, 3, 1, 2)
every_method = pytest.mark.parametrize("method", ["cd", "fista", "admm"])


def coder(lam, activation=None):
    return unsup.SparseCoder(sn.Dense.from_weights(sn.Param(ATOMS), False, activation), lam=lam)


def by_fista(x, lam):
    def loss(codes):
        return jnp.sum((x - codes @ ATOMS) ** 2) / 2

    return unsup.fista(loss, lambda codes, step: sn.soft_shrink(codes, step * lam), jnp.zeros((3, 12))).x


def learned(x, **options):
    return unsup.learn_dictionary(x, 6, steps=12, **options).atoms


compiled_fista = jax.jit(by_fista)
MANY = normal(2, 40, 8)
# Each gives its result for data that is multiplied by the unit, with the unit divided out again.
IN_UNITS = {
    "cd": lambda u: unsup.lasso(X * u, ATOMS, LAM * u) / u,
    "masked cd": lambda u: unsup.lasso(X * u, ATOMS, LAM * u, mask=np.arange(8) > 0) / u,
    "long atoms": lambda u: unsup.lasso(X, ATOMS * u, LAM * u) * u,
    "fista": lambda u: unsup.lasso(X * u, ATOMS, LAM * u, method="fista") / u,
    "admm": lambda u: unsup.lasso(X * u, ATOMS, LAM * u, method="admm") / u,
    "admm, long atoms": lambda u: unsup.lasso(X, ATOMS * u, LAM * u, method="admm") * u,
    "groups": lambda u: unsup.lasso(X * u, ATOMS, LAM * u, groups=np.arange(12) // 2, l2=0.1) / u,
    "filters": lambda u: unsup.conv_lasso(SIGNALS * u, FILTERS, LAM * u) / u,
    "backtracking": lambda u: compiled_fista(X * u, LAM * u) / u,
    "omp": lambda u: unsup.omp(X * u, ATOMS, error=u * u) / u,
    "model": lambda u: coder(LAM * u).infer(X * u) / u,
    "lista": lambda u: unsup.LISTA(ATOMS, LAM * u)(X * u) / u,
    "learner": lambda u: learned(MANY * u, lam=LAM * u),
    "omp learner": lambda u: learned(MANY * u, k=2),
}


@pytest.mark.parametrize("name", IN_UNITS)
@settings(max_examples=6)
@given(exponent=st.floats(-6, 6))
def test_scaling_the_data_scales_the_result(name, exponent):
    expected = IN_UNITS[name](1.0)
    assert np.any(expected)
    for unit in (10**exponent, 1e-6, 1e6):
        np.testing.assert_allclose(IN_UNITS[name](unit), expected, atol=0.02)


def test_fista_does_not_mind_the_scale_of_a_loss_that_is_flat_at_the_start():
    @jax.jit
    def solve(scale):
        return unsup.fista(
            lambda x: scale * (x[0] ** 2 + (x[0] - x[1]) ** 2), lambda x, _: x.at[0].max(1), jnp.zeros(2)
        )

    for scale in (1e-12, 1.0, 1e20):
        np.testing.assert_allclose(solve(scale).x, [1, 1], atol=1e-2)


@every_method
def test_a_lambda_beyond_the_range_of_the_data_gives_zeros(method):
    for lam in (1e40, 10**40, np.float64(1e300)):
        codes, info = unsup.lasso(X, ATOMS, lam, method=method, return_info=True)
        np.testing.assert_array_equal(codes, 0)
        np.testing.assert_allclose(info.objective, (X**2).sum(1) / 2, rtol=1e-5)


@pytest.mark.slow
def test_such_a_lambda_in_models_and_learners():
    for model in (coder(1e40), coder(1e40, jnp.tanh)):
        np.testing.assert_allclose(model.loss(X), (X**2).sum(1).mean() / 2, rtol=1e-5)
    stepping = unsup.ConvDictionary((3,), 1, 2, lam=1e40, steps=2, border=False)
    np.testing.assert_allclose(stepping.loss(SIGNALS), (SIGNALS**2).sum() / 4, rtol=1e-5)
    np.testing.assert_array_equal(unsup.LISTA(ATOMS, 1e40)(X), 0)
    with pytest.raises(ValueError, match="nothing was learned"):
        unsup.learn_dictionary(X, 4, 1e40, steps=2)


def test_data_whose_squares_overflow():
    codes = unsup.lasso(X * np.float32(1e25), ATOMS, LAM * 1e25, tol=1e-8)
    np.testing.assert_allclose(np.float64(codes) / 1e25, reference(X, ATOMS, LAM), atol=1e-3)


def test_the_masked_entries_of_a_numpy_array_are_missing():
    hidden, weights = np.broadcast_to(np.arange(8) % 3 == 0, X.shape), np.float32(np.arange(8) > 1)
    x = np.ma.array(np.where(hidden, 1e6, X), mask=hidden)
    expected = reference(X[:, ~hidden[0]], ATOMS[:, ~hidden[0]], LAM)
    for given_x in (x, list(x)):
        np.testing.assert_allclose(unsup.lasso(given_x, ATOMS, LAM, tol=1e-8), expected, atol=1e-3)
    np.testing.assert_array_equal(
        unsup.omp(x, ATOMS, k=2, mask=weights), unsup.omp(X, ATOMS, k=2, mask=weights * ~hidden)
    )
    signals = np.ma.masked_greater(SIGNALS, 0.5)
    expected = unsup.conv_lasso(SIGNALS, FILTERS, LAM, mask=SIGNALS <= 0.5)
    np.testing.assert_array_equal(unsup.conv_lasso(signals, FILTERS, LAM), expected)


TAKERS = {
    "dictionary": lambda spoil: unsup.lasso(X, spoil(ATOMS), LAM),
    "init": lambda spoil: unsup.lasso(X, ATOMS, LAM, init=spoil(X @ ATOMS.T)),
    "mask": lambda spoil: unsup.lasso(X, ATOMS, LAM, mask=spoil(X)),
    "lam": lambda spoil: unsup.lasso(X, ATOMS, spoil(np.linspace(0.1, 1, 12))),
    "filters": lambda spoil: unsup.conv_lasso(SIGNALS, spoil(FILTERS), LAM),
    "omp": lambda spoil: unsup.omp(X, spoil(ATOMS), k=1),
    "learner": lambda spoil: unsup.learn_dictionary(spoil(X), 4, LAM),
    "stream": lambda spoil: unsup.learn_dictionary(iter([spoil(X)]), 4, LAM),
    "model": lambda spoil: coder(LAM).infer(spoil(X)),
    "model's init": lambda spoil: coder(LAM).infer(X, init=spoil(X @ ATOMS.T)),
    "model's mask": lambda spoil: unsup.Dictionary(8, 4, mask=spoil(X[0])),
    "psd": lambda spoil: unsup.LinearPSD(8, 4).encode(spoil(X)),
    "lista": lambda spoil: unsup.LISTA(spoil(ATOMS), LAM),
}


@pytest.mark.parametrize("name", TAKERS)
def test_an_imaginary_part_or_a_mask_is_never_dropped(name):
    with pytest.raises(TypeError, match="real arrays"):
        TAKERS[name](lambda array: array + 1j)
    with pytest.raises(ValueError, match="masked array"):
        TAKERS[name](lambda array: np.ma.masked_greater(array, 0.5))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: unsup.lasso(X, ATOMS, 1e-50), "too small for float32"),
        (lambda: unsup.lasso(np.float64(X) * 1e50, ATOMS, LAM), "too large for float32"),
        (lambda: unsup.lasso(X, ATOMS, LAM, max_iter=np.nan), "max_iter"),
        (lambda: unsup.fista(jnp.sum, lambda x, _: x, np.ma.masked_equal([1.0, 2.0], 1)), "masked array"),
        (lambda: unsup.fista(jnp.sum, lambda x, _: x.sum(), jnp.ones(2)), "prox gave shape"),
        (lambda: coder(LAM, jnp.tanh).infer(X * np.nan), "NaN"),
    ],
)
def test_errors_name_the_fault(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@every_method
def test_a_sample_that_is_not_finite_under_jit_leaves_the_others(method):
    x, start = np.tile(X, (2, 1)), np.zeros((6, 12), np.float32)
    x[3, 0], x[4, 0], start[5, 0] = np.nan, np.inf, np.nan

    @functools.partial(jax.jit, static_argnames="return_info")
    def solve(x, start, return_info=False):
        return unsup.lasso(x, ATOMS, LAM, tol=1e-4, method=method, init=start, return_info=return_info)

    with pytest.warns(unsup.ConvergenceWarning, match="NaN"):
        codes = jax.device_get(solve(x, start))
    _, info = solve(x, start, return_info=True)
    assert info.converged.tolist() == [True] * 3 + [False] * 3
    assert np.isnan(codes[3:]).all()
    np.testing.assert_allclose(codes[:3], reference(X, ATOMS, LAM), atol=5e-3)

    # Nor does a huge sample hide the others' objectives.
    x[3:], start[5] = 1e30, 0
    with pytest.warns(unsup.ConvergenceWarning):
        codes = jax.device_get(solve(x, start))
    np.testing.assert_allclose(codes[:3], reference(X, ATOMS, LAM), atol=5e-3)


@pytest.mark.slow
def test_the_same_with_any_decoder():
    model, x = coder(LAM, jnp.tanh), X.copy()
    x[2] = np.nan
    with pytest.warns(unsup.ConvergenceWarning, match="NaN"):
        codes = np.asarray(jax.jit(lambda x: model.infer(x, tol=1e-5))(x))
    assert np.isnan(codes[2]).all()
    np.testing.assert_allclose(codes[:2], model.infer(X[:2], tol=1e-5), atol=1e-2)


def test_an_eager_fista_runs_the_loss_as_it_is_now():
    target = np.zeros(1, np.float32)

    def loss(x):
        return jnp.sum((x - target) ** 2)

    for target[0] in (1, 2):
        np.testing.assert_allclose(unsup.fista(loss, lambda x, _: x, jnp.zeros(1)).x, target, atol=1e-3)


def test_nothing_keeps_the_callers_buffer():
    memory = np.zeros(4096 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:4096]
    buffer[:] = 1
    model, operator = unsup.Dictionary(4096, 1, mask=buffer), unsup.DenseOperator(buffer[None])
    jax.block_until_ready(model)
    buffer[:] = 0
    assert np.all(model.mask.value)
    assert np.all(operator.atoms)
