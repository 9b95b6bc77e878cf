"""Models with a penalty other than the plain L1 norm."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import Lasso

import sennit as sn
from sennit import unsup

RNG = np.random.default_rng(0)
X = np.float32(2 * RNG.normal(size=(5, 6)))
KEY = jax.random.key(0)


class Capped(unsup.Penalty):
    """The manual's example: Σ z for 0 ≤ z ≤ ceiling."""

    separable = True

    def __init__(self, ceiling):
        self.ceiling = ceiling

    def value(self, code):
        return jnp.sum(code)

    def prox(self, point, step):
        return jnp.clip(point - step, 0, self.ceiling)

    def dual(self, slope):
        return 1.0, jnp.sum(self.ceiling * jnp.maximum(slope - 1, 0))


def capped_by_scipy(x, atoms, lam, ceiling, beta=0.0, anchor=0.0):
    """The least energy of each row, and the codes that have it."""

    def solve(row, anchor):
        def energy(z):
            return np.sum((row - z @ atoms) ** 2) / 2 + lam * z.sum() + beta / 2 * np.sum((z - anchor) ** 2)

        return scipy.optimize.minimize(energy, np.zeros(len(atoms)), bounds=[(0, ceiling)] * len(atoms), tol=1e-12)

    atoms, anchors = np.asarray(atoms, float), np.broadcast_to(np.asarray(anchor, float), (len(x), len(atoms)))
    found = list(map(solve, np.asarray(x, float), anchors))
    return np.array([one.fun for one in found]), np.array([one.x for one in found])


def identity(width, activation=None):
    return sn.Dense.from_weights(sn.Param(jnp.eye(width)), False, activation)


@pytest.mark.slow
@pytest.mark.parametrize("ceiling", [0.5, np.full(4, 0.5)], ids=["number", "array"])
def test_a_dictionary_minimises_the_energy_of_a_users_penalty(ceiling):
    model = unsup.Dictionary(6, 4, lam=0.2, penalty=Capped(ceiling), tol=1e-4, key=KEY)
    energies, codes = capped_by_scipy(X, model.atoms, 0.2, 0.5)
    assert (codes == 0.5).any()
    np.testing.assert_allclose(model.infer(X, tol=1e-6), codes, atol=5e-3)
    np.testing.assert_allclose(jax.jit(lambda m: m.loss(X))(model), energies.mean(), rtol=2e-4)


def test_weights_are_the_lasso_on_rescaled_atoms():
    weights = np.array([1e-2, 0.5, 1, 4])
    model = unsup.Dictionary(6, 4, lam=0.6, penalty=unsup.WeightedL1(weights), key=KEY)
    theirs = Lasso(0.6 / 6, fit_intercept=False, tol=1e-10).fit(np.float64(model.atoms).T / weights, X.T).coef_
    np.testing.assert_allclose(jax.jit(lambda m: m.infer(X, tol=1e-6))(model), theirs / weights, atol=2e-3)


BY_HAND = {
    "weights": (unsup.WeightedL1([0.5, 2, 1]), [5, 4, -2]),
    "groups": (unsup.GroupL1(["a", "a", "b"], [2.5, 0.5]), [3, 4, -3]),
    "nonnegative": (unsup.L1(nonnegative=True), [4, 6, 0]),
    "own": (Capped(5.0), [4, 5, 0]),
}
POINT = np.float32([[6, 8, -4]])


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_HAND)
def test_with_orthonormal_atoms_every_way_to_a_code_gives_the_proximal_map(name):
    penalty, expected = BY_HAND[name]
    filters = sn.ConvTranspose.from_weights(sn.Param(jnp.eye(3)[None]), False)
    found = [
        unsup.SparseCoder(identity(3, lambda y: y), lam=2, penalty=penalty).infer(POINT, tol=1e-6),
        unsup.LISTA(jnp.eye(3), 2, penalty=penalty)(POINT),
    ]
    np.testing.assert_allclose(np.concatenate(found), [expected] * 2, atol=1e-3)
    stepped = unsup.SparseCoder(filters, lam=2, penalty=penalty, steps=30)
    np.testing.assert_allclose(stepped.residuals(POINT[None])[0], expected - POINT, atol=1e-3)


def test_a_convolutional_model_charges_groups_at_each_position():
    model = unsup.ConvDictionary((1,), 2, 2, lam=2, penalty=unsup.GroupL1([0, 0]))
    codes = jnp.array([[[3.0, 4.0], [5.0, -12.0]]])
    np.testing.assert_allclose(model.energy(model.decoder(codes), codes), [36], rtol=1e-6)


@pytest.mark.slow
def test_psd_predicts_allowed_codes_and_infers_jointly():
    model = unsup.LinearPSD(6, 4, lam=0.2, beta=0.7, penalty=Capped(0.3), key=KEY)
    predicted = np.clip(model.encoder(X), 0, 0.3)
    np.testing.assert_allclose(model.encode(X), predicted, atol=1e-6)
    _, codes = capped_by_scipy(X, model.atoms, 0.2, 0.3, 0.7, predicted)
    np.testing.assert_allclose(model.infer(X, tol=1e-6), codes, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [Capped(np.array(0.5)), unsup.GroupL1([0, 0, 1, 1], [1, 2])], ids=["own", "groups"])
@pytest.mark.parametrize("kind", ["lista", "conv"])
def test_training_lowers_the_loss_and_leaves_the_penalty_alone(penalty, kind):
    if kind == "lista":
        model, x = unsup.LinearPSD(6, 4, lam=0.2, penalty=penalty, encoder="lista", key=KEY), X
    else:
        model, x = unsup.ConvPSD((3,), 1, 4, lam=0.2, penalty=penalty, key=KEY), X[..., None]
    trained = sn.train(lambda m, x: m.loss(x), model, [x] * 30, optax.adam(0.03)).model
    assert trained.loss(x) < 0.9 * model.loss(x)
    np.testing.assert_equal(jax.tree.map(np.asarray, vars(trained.penalty)), vars(penalty))


@pytest.mark.parametrize("name", BY_HAND)
def test_a_penalty_is_saved_and_pickled_with_its_model(name, tmp_path):
    penalty, expected = BY_HAND[name]
    model = unsup.SparseCoder(identity(3), lam=2, penalty=penalty)
    sn.save(tmp_path / "model.safetensors", model)
    loaded = sn.load(tmp_path / "model.safetensors", like=model if name == "own" else None)
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert (copy.lam, copy.nonnegative) == (2, name == "nonnegative")
        np.testing.assert_allclose(copy.penalty.prox(POINT[0], 2.0), expected)


def test_a_model_does_not_follow_later_changes_to_its_penalty():
    penalty = Capped(np.full(3, 5.0))
    model = unsup.SparseCoder(identity(3), penalty=penalty)
    penalty.ceiling[:] = 0
    np.testing.assert_array_equal(model.penalty.ceiling, [5, 5, 5])


@pytest.mark.slow
def test_learn_dictionary_finds_the_atom_that_a_users_penalty_favours():
    """Codes of at most 100 gain less from the few long samples than from the many short ones, unlike the lasso's."""
    x = np.float32([[100, 20]] * 15 + [[0, 600]])
    free = unsup.learn_dictionary(x, 1, 1.0, nonnegative=True, steps=30)
    capped = unsup.learn_dictionary(x, 1, 1.0, penalty=Capped(100.0), steps=30)
    angles = np.linspace(0, np.pi / 2, 2000)
    products = x @ [np.cos(angles), np.sin(angles)] - 1
    codes = products.clip(0, 100)
    best = angles[(codes * products - codes**2 / 2).sum(0).argmax()]
    np.testing.assert_allclose(capped.atoms, [[np.cos(best), np.sin(best)]], atol=0.02)
    assert np.abs(free.atoms - capped.atoms).max() > 0.3
    assert capped.encode(2 * x).max() == 100


def test_learn_dictionary_with_equal_weights_is_that_with_a_larger_lam():
    weighted = unsup.learn_dictionary(X, 3, 1.0, penalty=unsup.WeightedL1([0.25] * 3), steps=5)
    np.testing.assert_allclose(weighted.atoms, unsup.learn_dictionary(X, 3, 0.25, steps=5).atoms, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: unsup.Dictionary(6, 4, penalty=unsup.L1), TypeError, "an instance"),
        (lambda: unsup.Dictionary(6, 4, penalty=Capped(1), nonnegative=True), ValueError, "cannot be combined"),
        (lambda: unsup.Dictionary(6, 4, penalty=unsup.WeightedL1([1])), ValueError, "each of 4 atoms"),
        (lambda: unsup.LISTA(jnp.eye(3), 1, penalty=unsup.GroupL1([0, 0])), ValueError, "each of 3 atoms"),
        (lambda: unsup.learn_dictionary(X, 4, k=2, penalty=Capped(1)), ValueError, "no penalty"),
        (lambda: unsup.WeightedL1([1, 0]), ValueError, "positive"),
        (lambda: unsup.GroupL1([0, 0, 1], [1, 1, 1]), ValueError, "each of 2 groups"),
    ],
)
def test_errors_name_the_fault(build, error, message):
    with pytest.raises(error, match=message):
        build()
