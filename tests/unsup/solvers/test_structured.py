"""The elastic net, the weighted and the group lasso, and filters for signals and volumes."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sennit.unsup import ConvergenceWarning, conv_lasso, lasso
from tests.unsup.solvers.problems import filter_matrix, flat, normal, reference

X, ATOMS, LAM = normal(0, 3, 8), normal(1, 12, 8) / 3, 0.3
WEIGHTS = np.float32(np.linspace(0.1, 0.6, 12))
GROUPS = np.array([7, 7, 2, 7, 2, 5, 5, 9, 9, 9, 9, 0])
SEEN = np.arange(8) % 3 > 0
every_method = pytest.mark.parametrize("method", ["cd", "fista", "admm"])


def weighted_elastic(x, rows, lams, l2, **options):
    """By scikit-learn's lasso: a ridge is more features with a target of zero, and a weight a shorter atom."""
    rows = np.hstack([rows, np.sqrt(l2) * np.eye(len(rows))]) / np.float64(lams)[:, None]
    return reference(np.pad(flat(x), [(0, 0), (0, len(rows))]), rows, 1.0, **options) / lams


def group_reference(x, rows, lams, groups, nonnegative=False):
    """By many plain proximal gradient steps in float64."""
    x, rows = flat(x), np.float64(rows)
    codes, step, together = np.zeros((len(x), len(rows))), np.linalg.norm(rows, 2) ** -2, groups[:, None] == groups
    for _ in range(4000):
        codes = (codes + step * (x - codes @ rows) @ rows.T).clip(0 if nonnegative else None)
        codes *= 1 - step * lams / np.maximum(np.sqrt(codes**2 @ together), step * lams)
    return codes


@pytest.mark.slow
@every_method
def test_weights_and_l2_agree_with_scikit_learn(method):
    codes, info = lasso(X, ATOMS, WEIGHTS, l2=0.2, tol=1e-9, method=method, init=normal(2, 3, 12), return_info=True)
    expected = weighted_elastic(X, ATOMS, WEIGHTS, 0.2)
    np.testing.assert_allclose(codes, expected, atol=2e-4)
    charges = (WEIGHTS * np.abs(expected) + 0.1 * expected**2).sum(1)
    np.testing.assert_allclose(info.objective, ((X - expected @ ATOMS) ** 2).sum(1) / 2 + charges, rtol=1e-5)
    holed = np.where(SEEN, X, np.nan)
    codes = lasso(holed, ATOMS, WEIGHTS, l2=0.2, tol=1e-9, method=method, mask=SEEN, nonnegative=True)
    np.testing.assert_allclose(
        codes, weighted_elastic(X[:, SEEN], ATOMS[:, SEEN], WEIGHTS, 0.2, positive=True), atol=2e-4
    )


def test_l2_with_a_warm_start_and_few_rows_of_the_gram_matrix():
    atoms, start = normal(1, 600, 8), normal(2, 3, 600) * (np.arange(600) < 5) / 10
    codes = np.float64(lasso(X, atoms, 2.0, l2=0.5, tol=1e-9, init=start))
    slope = (X - codes @ atoms) @ atoms.T - 0.5 * codes
    np.testing.assert_allclose(slope[codes != 0], 2 * np.sign(codes[codes != 0]), atol=1e-3)
    assert np.abs(slope).max() <= 2.001


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fista", "admm"])
def test_groups_with_weights_a_mask_and_atoms_of_any_length(method):
    lams, atoms = np.float32(0.3 + GROUPS / 20), ATOMS * np.float32(np.linspace(0.5, 2, 12))[:, None]
    nonnegative = method == "admm"
    options = {"groups": GROUPS, "mask": SEEN, "nonnegative": nonnegative, "method": method}
    codes = lasso(X, atoms, lams, tol=1e-10, **options)
    expected = group_reference(X[:, SEEN], atoms[:, SEEN], lams, GROUPS, nonnegative)
    np.testing.assert_allclose(codes, expected, atol=1e-3)
    np.testing.assert_array_equal(codes == 0, expected == 0)


@pytest.mark.slow
def test_the_gap_of_the_group_lasso_brackets_the_minimum():
    def objective(codes):
        lengths = [np.linalg.norm(codes[:, label == GROUPS], axis=1) for label in set(GROUPS)]
        return ((X - codes @ ATOMS) ** 2).sum(1) / 2 + LAM * sum(lengths)

    with pytest.warns(ConvergenceWarning):
        codes, info = lasso(X, ATOMS, LAM, groups=list(map(str, GROUPS)), max_iter=3, method="fista", return_info=True)
    least = objective(group_reference(X, ATOMS, LAM, GROUPS))
    np.testing.assert_allclose(info.objective, objective(np.float64(codes)), rtol=1e-5)
    assert np.all(info.objective - info.gap <= least)
    assert np.all(least < info.objective)


@pytest.mark.slow
def test_groups_agree_with_sporco():
    # SPORCO's joint penalty groups an atom's codes for several signals, which is one signal with block-diagonal atoms.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from sporco.admm.bpdn import BPDNJoint

        options = BPDNJoint.Options({"MaxMainIter": 2000, "RelStopTol": 1e-7})
        expected = BPDNJoint(np.float64(ATOMS.T), np.float64(X.T), 0.0, 0.6, options).solve().T
    codes = lasso(X.ravel(), np.kron(np.eye(3), ATOMS), 0.6, groups=np.tile(np.arange(12), 3), tol=1e-10)
    np.testing.assert_allclose(codes.reshape(3, 12), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["elastic", "groups"])
def test_gradients_match_finite_differences(kind):
    labels, pull = np.unique(GROUPS, return_inverse=True)[1], normal(3, 3, 12)
    point = [X, ATOMS, WEIGHTS[4:9], np.float32(0.2)]

    def total(x, atoms, lams, l2):
        return jnp.sum(pull * lasso(x, atoms, lams[labels], l2=l2, groups=labels if kind == "groups" else None))

    def exact(x, atoms, lams, l2):
        if kind == "elastic":
            return np.sum(pull * weighted_elastic(x, atoms, lams[labels], l2))
        rows = np.hstack([atoms, np.sqrt(l2) * np.eye(12)])
        return np.sum(pull * group_reference(np.pad(x, [(0, 0), (0, 12)]), rows, lams[labels], labels))

    for index, gradient in enumerate(jax.jit(jax.grad(total, (0, 1, 2, 3)))(*point)):
        step = 1e-5 * np.random.default_rng(index).normal(size=gradient.shape)
        up, down = ([np.float64(v) + (s if n == index else 0) for n, v in enumerate(point)] for s in (step, -step))
        np.testing.assert_allclose(np.sum(gradient * step), (exact(*up) - exact(*down)) / 2, rtol=2e-3)


@pytest.mark.slow
def test_duplicate_groups_share_their_derivative_and_a_zero_sample_has_none():
    atoms, x = np.float32([[1, 0], [1, 0], [0, 1]]), np.float32([[3, 0.5], [0, 0]])
    jacobian = jax.jit(jax.jacrev(lambda x: lasso(x, atoms, 1.0, groups=[0, 1, 2]).sum(0)))(x)
    np.testing.assert_allclose(jacobian[:, 0], [[0.5, 0], [0.5, 0], [0, 0]], atol=1e-4)
    np.testing.assert_array_equal(jacobian[:, 1], 0)


def test_an_atom_with_a_huge_lambda_is_left_out():
    for options in ({}, {"mask": np.ones(2)}, {"method": "fista"}):
        np.testing.assert_allclose(lasso([3.0, 3.0], np.eye(2), [1.0, 1e40], **options), [2, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "boundary", "method"),
    [
        ((11, 2), "valid", "cd"),
        ((11, 2), "circular", "cd"),
        ((11, 1), "valid", "admm"),
        ((7, 3), "circular", "admm"),
        ((7, 5), "valid", "admm"),
        ((3, 4, 3, 1), "valid", "auto"),
        ((3, 4, 3, 2), "circular", "fista"),
    ],
    ids=str,
)
def test_signals_and_volumes_agree_with_scikit_learn(shape, boundary, method):
    x, filters = normal(0, 2, *shape), normal(1, *(3, 2, 2)[: len(shape) - 1], shape[-1], 3) / 3
    lams = np.float32([0.2, 0.3, 0.4])
    codes = conv_lasso(x, filters, lams, l2=0.1, boundary=boundary, method=method, tol=1e-9)
    rows = filter_matrix(boundary, x, filters)
    np.testing.assert_allclose(flat(codes), weighted_elastic(x, rows, np.resize(lams, len(rows)), 0.1), atol=1e-3)


@pytest.mark.slow
def test_groups_of_filters_are_tied_at_each_position():
    x, filters = normal(0, 2, 7, 2), normal(1, 3, 2, 4) / 3
    codes = conv_lasso(x, filters, 0.5, groups=[0, 0, 1, 1], tol=1e-10)
    expected = group_reference(x, filter_matrix("valid", x, filters), 0.5, np.arange(20) // 2)
    np.testing.assert_allclose(flat(codes), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l2": -1}, "l2 must be"),
        ({"l2": np.ones(12)}, "l2 must be one number"),
        ({"lam": np.arange(12)}, "lam must be positive"),
        ({"groups": [[0, 1], [2, 3]]}, "one label for each of 12"),
        ({"groups": GROUPS, "lam": WEIGHTS}, "the same lam"),
        ({"groups": GROUPS, "method": "cd"}, "L1 penalty"),
    ],
)
def test_errors_name_the_fault(change, message):
    with pytest.raises(ValueError, match=message):
        lasso(**{"x": X, "dictionary": ATOMS, "lam": LAM, **change})


def test_a_weight_of_zero_is_named():
    with pytest.raises(ValueError, match="atom 1 has 0"):
        lasso(np.ones((1, 3)), np.eye(3), np.array([1.0, 0, 1]))
