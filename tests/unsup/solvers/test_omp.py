"""Orthogonal matching pursuit, in Numba and in JAX, against scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from sennit.unsup import ConvergenceWarning, omp
from sennit.unsup.solvers import omp as omp_module
from sennit.unsup.solvers import omp_jax
from tests.unsup.solvers.problems import normal

X, ATOMS = normal(0, 6, 12), normal(1, 30, 12) * np.exp(normal(2, 30, 1))


@pytest.fixture(params=["numba", "jax"])
def each_form(request, monkeypatch):
    if request.param == "jax":
        monkeypatch.setattr(omp_module, "may_use_kernel", lambda problem: False)


def reference(x, atoms, k=None, error=None):
    lengths = np.linalg.norm(np.float64(atoms), axis=1)
    return orthogonal_mp(atoms.T / lengths, np.float64(x).T, n_nonzero_coefs=k, tol=error).T / lengths


def assert_same_codes(found, expected):
    np.testing.assert_array_equal(np.asarray(found) != 0, expected != 0)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("each_form")
class TestEachForm:
    @pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
    def test_the_info_counts_atoms_and_gives_the_error(self, transform):
        x, mask = np.float32([[[3, 4, 1], [5, 0, 1]]]), np.float32([1, 1, 2])
        codes, info = transform(lambda x: omp(x, np.eye(2, 3), k=2, mask=mask, return_info=True))(x)
        np.testing.assert_allclose(codes, [[[3, 4], [5, 0]]], atol=1e-5)
        np.testing.assert_allclose(info.error, [[4, 4]], atol=1e-4)
        assert (info.iterations.tolist(), info.converged.tolist()) == ([[2, 1]], [[True, True]])

    def test_under_jit_the_info_and_no_warning_tells_of_an_error_out_of_reach(self):
        _, info = jax.jit(lambda x: omp(x, np.eye(1, 2), error=0.5, return_info=True))(np.float32([[3, 0], [3, 1]]))
        assert info.converged.tolist() == [True, False]

    def test_to_a_count_or_an_error_or_the_first_of_both(self):
        assert_same_codes(omp(X, ATOMS, k=4), reference(X, ATOMS, k=4))
        to_error = reference(X, ATOMS, error=1.0)
        assert_same_codes(omp(X, ATOMS, error=1.0), to_error)
        is_short = np.count_nonzero(to_error, axis=1, keepdims=True) <= 4
        assert 0 < is_short.sum() < len(X)
        assert_same_codes(omp(X, ATOMS, k=4, error=1.0), np.where(is_short, to_error, reference(X, ATOMS, k=4)))

    def test_masks_with_an_error_for_each_sample(self):
        mask = np.random.default_rng(3).choice(np.float32([0, 0.5, 1, 2]), X.shape)
        mask[0], errors = 0, np.linspace(0.2, 1, 6)
        codes = omp(np.where(mask == 0, np.nan, X), ATOMS, error=errors, mask=mask)
        assert not codes[0].any()
        for row in range(1, 6):
            assert_same_codes(codes[row], reference(mask[row] * X[row], mask[row] * ATOMS, error=errors[row]))

    def test_zero_and_duplicate_atoms_and_exact_fits(self):
        atoms = ATOMS.copy()
        atoms[0], atoms[1] = 0, 3 * atoms[2]
        x = np.zeros_like(X)
        x[1], x[2], x[3] = 2 * atoms[2], atoms[5] - atoms[9], X[3]
        codes = np.asarray(omp(x, atoms, k=1000))
        np.testing.assert_allclose(codes @ atoms, x, atol=1e-4)
        assert np.count_nonzero(codes, axis=1).tolist() == [0, 1, 2, 12, 0, 0]
        np.testing.assert_allclose(np.asarray(omp(X, atoms, error=0)) @ atoms, X, atol=1e-4)

    def test_a_sample_within_the_error_gets_no_atom_and_an_error_out_of_reach_warns(self):
        assert not omp(X, ATOMS, error=1e40).any()
        with pytest.warns(ConvergenceWarning, match="could not reach"):
            codes = omp([1.0, 1.0], [[2.0, 0.0], [1.0, 0.0]], error=0.5)
        np.testing.assert_allclose(codes, [0.5, 0], atol=1e-6)

    def test_units_do_not_matter(self):
        for unit in (1e-25, 1e-6, 1e6, 1e25):
            assert_same_codes(np.float64(omp(X * np.float32(unit), ATOMS, k=4)) / unit, reference(X, ATOMS, k=4))

    def test_a_sample_of_nan_under_jit_leaves_the_others(self):
        x = X.copy()
        x[0, 3] = np.nan
        with pytest.warns(ConvergenceWarning, match="NaN"):
            codes = np.asarray(jax.jit(lambda x: omp(x, ATOMS, k=4))(x))
        assert np.isnan(codes[0]).all()
        assert_same_codes(codes[1:], reference(X[1:], ATOMS, k=4))


@given(st.integers(2, 24), st.integers(2, 700), st.integers(1, 9), st.integers(0, 1000))
def test_the_kernel_agrees_with_scikit_learn_for_any_shape(features, count, k, seed):
    x, atoms, k = normal(seed, 3, features), normal(seed + 1, count, features), min(k, features - 1, count)
    assert_same_codes(omp(x, atoms, k=k), reference(x, atoms, k=k))


def test_nearly_equal_atoms_are_told_apart():
    atoms = np.float32([[1, 0], [1, 1e-3]])
    np.testing.assert_allclose(omp(np.float32([0, 1]), atoms, k=2), [-1000, 1000], rtol=1e-4)


def test_the_jax_form_in_chunks(monkeypatch):
    monkeypatch.setattr(omp_module, "may_use_kernel", lambda problem: False)
    monkeypatch.setattr(omp_jax, "_VALUES_AT_ONCE", 2 * 3 * (12 + 3))
    assert_same_codes(omp(X[:5], ATOMS, k=3), reference(X[:5], ATOMS, k=3))


def test_batch_axes_vmap_and_no_samples():
    expected = reference(X, ATOMS, k=4).reshape(2, 3, 30)
    assert_same_codes(omp(X.reshape(2, 3, 12), ATOMS, k=4), expected)
    assert_same_codes(jax.vmap(lambda x: omp(x, ATOMS, k=4))(X.reshape(2, 3, 12)), expected)
    assert omp(X[:0], ATOMS, k=4).shape == (0, 30)


def test_the_gradient_is_that_of_least_squares_on_the_chosen_atoms():
    chosen = np.flatnonzero(reference(X[0], ATOMS, k=4))

    def by_least_squares(x, atoms):
        with jax.default_matmul_precision("highest"):
            return jnp.sin(jnp.linalg.solve(atoms[chosen] @ atoms[chosen].T, atoms[chosen] @ x)).sum()

    found = jax.jit(jax.grad(lambda x, atoms: jnp.sin(omp(x, atoms, k=4)).sum(), (0, 1)))(X[0], ATOMS)
    for gradient, expected in zip(found, jax.jit(jax.grad(by_least_squares, (0, 1)))(X[0], ATOMS)):
        np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_codes_stay_on_the_device_of_the_input(device):
    x = jax.device_put(X, device)
    for codes in (omp(x, ATOMS, k=4), jax.jit(lambda x: omp(x, ATOMS, error=1e-9, k=4))(x)):
        assert codes.devices() == {device}
        assert_same_codes(codes, reference(X, ATOMS, k=4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": None}, "needs k="),
        ({"k": 0}, "k must be a positive integer"),
        ({"error": -1}, "zero or positive"),
        ({"error": np.ones(5)}, "one for each sample"),
        ({"x": X[:, 1:]}, r"\(6, 11\) and \(30, 12\)"),
        ({"x": X * np.nan}, "need a mask"),
    ],
)
def test_errors_name_the_fault(change, message):
    with pytest.raises(ValueError, match=message):
        omp(**{"x": X, "dictionary": ATOMS, "k": 3, **change})
