"""The lasso on the CPU, whose atoms come and go on a short list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit.unsup import WeightedL1, lasso
from tests.unsup.solvers.problems import normal


def relative_gap(x, atoms, codes, bounds, nonnegative):
    """By weak duality, from the residual, in double precision."""
    x, atoms, codes = (np.asarray(array, float) for array in (x, atoms, codes))
    residual = x - codes @ atoms
    primal = (residual**2).sum(1) / 2 + (np.abs(codes) * bounds).sum(1)
    slopes = residual @ atoms.T / bounds
    point = residual / np.maximum(1, (slopes if nonnegative else np.abs(slopes)).max(1, keepdims=True))
    return primal / ((point * x).sum(1) - (point**2).sum(1) / 2) - 1


@settings(max_examples=60)
@given(
    seed=st.integers(0, 99),
    count=st.sampled_from([1, 7, 8, 9, 31, 32, 33, 100, 257]),
    features=st.integers(2, 60),
    likeness=st.sampled_from([0, 1, 5]),
    length=st.sampled_from([1e-3, 1, 1e3]),
    share=st.sampled_from([0.02, 0.1, 0.5]),
    nonnegative=st.booleans(),
    is_warm=st.booleans(),
)
def test_the_result_is_within_tol(seed, count, features, likeness, length, share, nonnegative, is_warm):
    x = normal(seed, 20, features)
    atoms = length * (normal(seed + 1, count, features) + likeness * normal(seed + 2, 1, features))
    weights = np.exp(normal(seed + 3, count) / 2)
    lam = share * float(np.abs(x @ atoms.T).max())
    init = normal(seed + 4, 20, count) * (normal(seed + 5, 20, count) > 1) / (10 * length) if is_warm else None
    codes = lasso(x, atoms, lam, penalty=WeightedL1(weights, nonnegative), init=init)
    assert relative_gap(x, atoms, codes, lam * weights, nonnegative).max() < 1.1e-3
    assert not nonnegative or codes.min() >= 0


@pytest.mark.parametrize("is_warm", [False, True])
def test_more_atoms_in_use_than_the_list_holds(is_warm):
    x, atoms = normal(0, 3, 500), normal(1, 400, 500) / 22
    codes = lasso(x, atoms, 0.1, init=normal(2, 3, 400) if is_warm else None)
    assert np.count_nonzero(codes, axis=1).min() > 300
    assert relative_gap(x, atoms, codes, 0.1, False).max() < 1.1e-3


def test_orthonormal_atoms_give_the_soft_threshold():
    x, atoms = normal(0, 5, 96), np.linalg.qr(normal(1, 96, 96))[0]
    products = x @ atoms.T
    np.testing.assert_allclose(lasso(x, atoms, 0.5), products - products.clip(-0.5, 0.5), atol=2e-3)
