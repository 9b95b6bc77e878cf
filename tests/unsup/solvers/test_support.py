"""Codes with about as many atoms as features, which coordinate descent alone would crawl towards."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import lars_path

from sennit.unsup import lasso
from sennit.unsup.solvers.cpu_kernels import support_solve as support
from tests.unsup.solvers.problems import normal


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("copies", [1, 2])
def test_dense_codes_match_the_homotopy_in_few_iterations(nonnegative, copies):
    x, atoms, lam = normal(0, 4, 40), normal(1, 160, 40) / 6, 0.01
    repeated = np.tile(atoms, (copies, 1))
    codes, info = lasso(x, repeated, lam, nonnegative=nonnegative, tol=1e-8, method="cd", return_info=True)
    signed = atoms if nonnegative else np.concatenate([atoms, -atoms])
    for sample, code in zip(x.astype(float), np.asarray(codes)):
        slopes = signed @ (sample - code @ repeated)
        assert slopes.max() < lam * 1.01
        if not nonnegative:
            path = lars_path(atoms.T.astype(float), sample, alpha_min=lam / 40, method="lasso")[2]
            np.testing.assert_allclose(code.reshape(copies, -1).sum(0), path[:, -1], atol=1e-3)
    assert info.converged.all()
    assert info.iterations.max() < 60


@given(st.lists(st.integers(0, 7), min_size=1, max_size=30))
def test_the_inverse_follows_atoms_that_come_and_go(toggled):
    atoms = normal(0, 8, 20).astype(float)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    gram, held = atoms @ atoms.T, support.empty_support(8)
    for atom in toggled:
        if held.is_member[atom]:
            support.remove(held, held.atoms.tolist().index(atom))
        else:
            support.add(held, atom, gram[atom])
    members = held.atoms[: held.size[0]]
    assert set(members) == {atom for atom in toggled if toggled.count(atom) % 2}
    expected = np.linalg.inv(gram[np.ix_(members, members)])
    np.testing.assert_allclose(held.inverse[: len(members), : len(members)], expected, atol=1e-3)
