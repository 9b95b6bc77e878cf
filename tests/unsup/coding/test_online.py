"""Online dictionary learning: from arrays and streams, with the lasso's codes or OMP's, signed or not."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import DictionaryLearning

import sennit as sn
from sennit import unsup
from sennit.unsup.coding.online import OnlineLearner
from tests.unsup.checks import assert_unit_atoms


def planted(nonnegative=False):
    """Twelve atoms, and samples that each hold two of them."""
    rng = np.random.default_rng(0)
    atoms, codes = rng.normal(size=(12, 24)), rng.uniform(1, 2, (1024, 12)) * rng.choice([-1, 1], (1024, 12))
    if nonnegative:
        atoms, codes = (atoms - 0.5).clip(0), np.abs(codes)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    return atoms, np.float32(codes * (rng.random((1024, 12)).argsort(1) < 2) @ atoms)


def assert_recovered(model, atoms):
    assert np.abs(atoms @ np.asarray(model.atoms).T).max(1).min() > 0.97
    assert_unit_atoms(model)


@pytest.mark.parametrize("rule", [{"k": 2}, {"error": 0.3}], ids=str)
def test_planted_atoms_are_recovered_with_omp_codes_which_the_saved_model_keeps(rule, tmp_path):
    atoms, x = planted()
    model = unsup.learn_dictionary(x, 18, steps=100, batch_size=128, **rule)
    assert_recovered(model, atoms)
    sn.save(tmp_path / "model.safetensors", model)
    codes = sn.load(tmp_path / "model.safetensors").encode(x[:5])
    np.testing.assert_array_equal(codes, unsup.omp(x[:5], model.atoms, **rule))
    np.testing.assert_allclose(model.loss(x[:5]), ((x[:5] - codes @ model.atoms) ** 2).sum() / 10, rtol=1e-3, atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_nonnegative_atoms_fit_noisy_data_as_well_as_scikit_learns():
    atoms, x = planted(nonnegative=True)
    x = x[:256] + np.float32(np.random.default_rng(1).normal(0, 0.02, (256, 24)))
    model = unsup.learn_dictionary(x, 14, 0.2, steps=100, nonnegative=True)
    assert x.min() < 0 <= min(model.atoms.min(), model.encode(x).min())
    assert_recovered(model, atoms)
    options = {"positive_code": True, "positive_dict": True, "fit_algorithm": "cd", "transform_algorithm": "lasso_cd"}
    theirs = DictionaryLearning(14, alpha=0.2, max_iter=15, random_state=0, **options).fit(x).components_
    ours, theirs = (
        unsup.lasso(x, found, 0.2, nonnegative=True, return_info=True)[1].objective.mean()
        for found in (model.atoms, theirs)
    )
    assert ours <= 1.01 * theirs


def test_signed_data_keeps_signed_atoms_unless_told_otherwise():
    def least(x, **options):
        return unsup.learn_dictionary(x, 8, 0.2, steps=5, nonnegative=True, **options).atoms.min()

    assert least(planted()[1]) < 0 <= least(planted()[1], nonnegative_atoms=True)
    assert least(planted(nonnegative=True)[1], nonnegative_atoms=False) < 0


@pytest.mark.slow
@pytest.mark.parametrize("rule", [{"lam": 0.3}, {"error": 0.3}], ids=str)
def test_a_restored_learner_goes_on_to_the_same_bits(rule):
    x = 100 * planted()[1]
    batches = np.split(x, 32)
    whole, resumed = (OnlineLearner(x, 60, steps=32, **{key: 100 * rule[key] for key in rule}) for _ in range(2))
    losses = [whole.step(batch) for batch in batches[:5]]
    state = whole.state()
    losses += [whole.step(batch) for batch in batches[5:]]
    resumed.restore(state)
    assert [resumed.step(batch) for batch in batches[5:]] == losses[5:]
    np.testing.assert_array_equal(resumed.model.atoms, whole.model.atoms)
    assert whole.birth_steps.any()


@pytest.mark.parametrize("rule", [{"lam": 30.0, "tol": 1e-4}, {"k": 2}], ids=str)
def test_a_step_returns_the_models_loss(rule):
    x = 100 * planted()[1][:64]
    learner = OnlineLearner(x, 8, steps=5, **rule)
    expected = learner.model.loss(x)
    np.testing.assert_allclose(learner.step(x), expected, rtol=1e-3)


def refilled(x):
    buffer = np.empty((8, x.shape[1]), x.dtype)
    for rows in x.reshape(-1, *buffer.shape):
        buffer[:] = rows
        yield buffer


STREAMS = {
    "list": lambda x: [x[:0], x[:1000], x[1000:]],
    "loader": lambda x: sn.DataLoader(x, batch_size=128, shuffle=True),
    "endless": lambda x: itertools.cycle(np.split(x, 8)),
    "one small buffer": lambda x: refilled(np.tile(x, (2, 1))),
}


@pytest.mark.parametrize("name", STREAMS)
def test_planted_atoms_are_recovered_from_a_stream(name):
    atoms, x = planted()
    assert_recovered(unsup.learn_dictionary(STREAMS[name](x), 18, 0.3, steps=300, batch_size=128), atoms)


def test_a_stream_is_read_no_further_than_the_steps_need():
    batches = iter(np.split(planted()[1], 8))
    unsup.learn_dictionary(batches, 4, 0.3, steps=3)
    assert len(list(batches)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lam": None}, "either lam"),
        ({"k": 2}, "either lam"),
        ({"lam": None, "k": 2, "nonnegative": True}, "codes are signed"),
        ({"lam": None, "k": 2, "data": np.full((4, 3), np.nan)}, "NaN"),
        ({"data": iter([])}, "no samples"),
        ({"data": [np.ones((4, 3)), np.ones((4, 2))]}, "batch 2 has 2 features"),
        ({"data": iter(np.ones((4, 3)))}, "a sample in each row"),
    ],
)
def test_errors_name_the_fault(change, message):
    with pytest.raises(ValueError, match=message):
        unsup.learn_dictionary(**{"data": np.ones((4, 3)), "n_code": 2, "lam": 0.1, **change})


def test_sparse_matrices_and_batches_with_labels_are_refused_by_name():
    with pytest.raises(TypeError, match="toarray"):
        unsup.learn_dictionary(scipy.sparse.eye_array(4, format="csr"), 2, 0.1)
    with pytest.raises(TypeError, match="Leave the labels out"):
        unsup.learn_dictionary(iter([(np.eye(4), np.arange(4))]), 2, 0.1)
