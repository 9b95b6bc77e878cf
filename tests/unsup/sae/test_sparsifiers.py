"""Sparsifiers, loss terms, and the sparse path against the dense one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sennit as sn
from sennit import unsup
from sennit.unsup.sae import calibration
from sennit.unsup.solvers.top_k import largest_scores
from tests.models import assert_same, normal

SCORES = jnp.array([[1.0, -5.0, 2.0], [4.0, 3.0, 0.5]])
X = normal(10, 6)


def loss(model, *batch):
    return model.loss(*batch)


def test_each_rule_by_hand():
    gated = sn.replace(unsup.Gated(1).for_units(3), "shift", sn.Param(jnp.array([-2.0, 9.0, 1.0])))
    gated = sn.replace(gated, "log_gain", sn.Param(jnp.log(jnp.array([1.0, 1.0, 2.0]))))
    assert unsup.TopK(1)(SCORES).tolist() == [[0, 0, 2], [4, 0, 0]]
    assert unsup.TopK(3)(SCORES).tolist() == unsup.ReLU(1)(SCORES).tolist() == [[1, 0, 2], [4, 3, 0.5]]
    assert unsup.BatchTopK(1)(SCORES).tolist() == [[0, 0, 0], [4, 3, 0]]
    assert unsup.JumpReLU(0.5).for_units(3)(SCORES).tolist() == [[0, 0, 2], [4, 3, 0]]
    np.testing.assert_allclose(gated(SCORES), [[0, 0, 5], [2, 12, 2]], rtol=1e-6)


def identity_model(sparsifier, **options):
    layers = [sn.Dense.from_weights(sn.Param(jnp.eye(3)), bias=False) for _ in range(2)]
    return unsup.SparseAutoEncoder(*layers, sparsifier=sparsifier, **options)


def test_losses_by_hand():
    x = SCORES[:1]
    assert identity_model(unsup.TopK(1)).loss(x) == (1 + 25) / 2
    assert identity_model(unsup.ReLU(2)).loss(x) == 25 / 2 + 2 * 3
    assert identity_model(unsup.JumpReLU(1.0)).loss(x) == (1 + 25) / 2 + 1
    assert identity_model(unsup.Gated(2)).loss(x) == 25 / 2 + 2 * 3 + 25 / 2
    for sparsifier in (unsup.TopK(2), unsup.ReLU(0)):
        assert identity_model(sparsifier, terms=[unsup.Nested([1])]).loss(x) == 25 / 2 + (25 + 4) / 2
    assert identity_model(unsup.TopK(1)).loss(jnp.stack([x, x])[None]) == (1 + 25) / 2


def test_jump_relu_feels_the_jump_and_the_penalty_in_its_threshold_and_its_encoder_alike():
    # With θ = 2 and a ramp 2 wide, a score of 1.5 is off. Turning on gains θ · 1.5, costs λ = 2, and has a slope of ½.
    gradient = jax.grad(loss)(identity_model(unsup.JumpReLU(2.0)), jnp.array([[1.5, 0.0, 0.5]]))
    np.testing.assert_allclose(gradient.sparsifier.threshold, [0.5, 0, 0])
    np.testing.assert_allclose(gradient.encoder.weight[0], [-0.5 * 1.5, 0, 0])


def test_batch_top_k_goes_by_its_running_threshold_once_trained():
    model = sn.train(loss, identity_model(unsup.BatchTopK(1)), [SCORES] * 3, optax.sgd(0.0)).model
    assert model.encode(jnp.array([[3.5, 2.9, 7.0]])).tolist() == [[3.5, 0, 7]]


def test_a_sparsifier_and_a_loss_term_of_ones_own_train_and_save(tmp_path):
    class Shrink(unsup.Sparsifier):
        def __init__(self, n_code=None):
            self.cut = n_code and sn.Param(jnp.ones(n_code))

        def for_units(self, n_code):
            return Shrink(n_code)

        def __call__(self, scores):
            return jax.nn.relu(scores - self.cut[None])

        def penalty(self, batch):
            return 2 * batch.l1(batch.codes)

    def mean_error(batch):
        return batch.error.mean()

    model = identity_model(Shrink(), terms=[mean_error])
    assert model.loss(SCORES[:1]) == (1 + 25 + 1) / 2 + 2 * 1 + (-1 + 5 - 1) / 3
    trained = sn.train(loss, model, [SCORES[:1]], optax.sgd(0.3)).model
    np.testing.assert_allclose(trained.sparsifier.cut, [1, 1, 1 - 0.3 * (1 - 2 - 1 / 3)], rtol=1e-6)
    sn.save(tmp_path / "model", trained)
    assert_same(sn.load(tmp_path / "model", like=model), trained)


def dense_loss(model, x, k):
    """Written with no part of the sparse path."""
    scores = (x - model.decoder.bias[None]) @ model.encoder.weight + model.encoder.bias[None]
    codes = jnp.where(scores >= jnp.sort(scores, axis=1)[:, -k, None], jax.nn.relu(scores), 0)
    return jnp.square(codes @ model.decoder.weight + model.decoder.bias[None] - x).sum(1).mean() / 2


@pytest.mark.slow
@settings(max_examples=5)
@given(st.integers(1, 9), st.integers(2, 70), st.integers(1, 6), st.booleans())
def test_the_sparse_path_has_the_dense_loss_and_gradient(rows, n_code, k, tied):
    k = min(k, n_code)
    model = unsup.sparse_autoencoder(5, n_code, unsup.TopK(k), tied=tied, key=jax.random.key(0))
    model, x = sn.fmap(lambda a: a + normal(*a.shape) / 10, model), normal(rows, 5, seed=1)
    expected = jax.jit(jax.value_and_grad(dense_loss), static_argnums=2)(model, x, k)
    assert_same(jax.jit(jax.value_and_grad(loss))(model, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_plain_jax_path_agrees_with_the_kernels_for_second_derivatives_vmap_and_export(device):
    model = sn.to(unsup.sparse_autoencoder(6, 12, unsup.TopK(2)), device)
    np.testing.assert_allclose(sn.hessian(loss, model, X), sn.hessian(dense_loss, model, X, 2), atol=1e-4)
    expected = jax.jit(lambda m: m(X))(model)
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda x: model(x)))(X), expected, atol=1e-5)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: model(x)))(spec)
    np.testing.assert_allclose(jax.export.deserialize(exported.serialize()).call(X), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sparsifier", [unsup.TopK, unsup.BatchTopK])
def test_training_on_a_mesh_equals_training_with_the_kernels(sparsifier):
    model = unsup.sparse_autoencoder(6, 40, sparsifier(1), nested=[4], dead_after=1)
    alone, spread = (
        sn.train(loss, model, iter([X] * 3), optax.sgd(0.1), **options).model
        for options in ({}, {"devices": jax.devices("cpu"), "shard": True})
    )
    assert_same(spread, alone, atol=1e-5)


@settings(max_examples=12)
@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 400), st.integers(1, 40), st.integers(1, 50))
def test_the_fused_product_finds_what_sorting_does(rows, width, n_code, k, spread):
    # Small whole numbers make every score exact, and many of them equal.
    rng, k = np.random.default_rng(rows), min(k, n_code)
    x, filters, bias = (np.float32(rng.integers(-spread, spread, s)) for s in [(rows, width), (n_code, width), n_code])
    scores = x @ filters.T + bias
    units, values = map(np.asarray, jax.jit(largest_scores, static_argnums=3)(x, filters, bias, k))
    assert np.array_equal(np.sort(values), np.sort(scores)[:, -k:])
    assert np.array_equal(values, np.take_along_axis(scores, units, 1))
    assert (np.diff(np.sort(units)) > 0).all()


@pytest.mark.parametrize("bad", [np.nan, -np.nan])
def test_a_score_that_is_nan_is_chosen(bad):
    filters = np.array(normal(500, 3))
    filters[321, 1] = bad
    units, values = largest_scores(normal(40, 3), filters, None, 2)
    assert np.array_equal(np.isnan(values), units == 321)
    assert (units == 321).any(1).all()


def test_large_batches_with_equal_and_missing_scores():
    scores = np.asarray(normal(300, 1000)).copy()
    scores[0], scores[1] = 1, np.nan
    codes = np.asarray(unsup.TopK(7)(scores))
    assert (codes[0].sum(), np.isnan(codes[1]).any()) == (7, True)
    np.testing.assert_array_equal(codes[2:], np.where(scores >= np.sort(scores)[:, -7, None], scores, 0)[2:])


@pytest.mark.parametrize("sparsifier", [unsup.TopK(2), unsup.JumpReLU(0.1)])
def test_sparse_codes_are_made_in_blocks_and_decode_as_dense_ones(sparsifier, monkeypatch):
    monkeypatch.setattr("sennit.unsup.sae.autoencoders._SCORES_AT_ONCE", 5 * 12)
    model, x = unsup.sparse_autoencoder(6, 12, sparsifier), X.reshape(2, 5, 6)
    codes = model.encode_sparse(x)
    np.testing.assert_allclose(codes.todense(), model.encode(x), atol=1e-6)
    np.testing.assert_allclose(model.decode(codes), model.decode(model.encode(x)), atol=1e-5)


def planted(count=4096, seed=0):
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(24, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    is_used = rng.random((count, 24)).argsort(1) < 2
    return atoms, ((is_used * rng.uniform(1, 2, (count, 24))) @ atoms).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sparsifier",
    [unsup.TopK(2), unsup.BatchTopK(2), unsup.JumpReLU(0.1), unsup.Gated(0.3), unsup.ReLU(0.3)],
    ids=lambda sparsifier: type(sparsifier).__name__,
)
def test_planted_atoms_are_recovered(sparsifier):
    atoms, x = planted()
    model, data = unsup.sparse_autoencoder(16, 48, sparsifier), sn.DataLoader(x, batch_size=256, shuffle=True)
    model = sn.train(loss, model, data, optax.adam(0.01), steps=1500).model
    assert np.mean((atoms @ np.asarray(model.atoms).T).max(1) > 0.95) >= 0.9
    np.testing.assert_allclose(np.linalg.norm(model.atoms, axis=1), 1, rtol=1e-5)
    assert (np.asarray(model.encode(x[:200])) > 0).sum(1).mean() < 5


@pytest.mark.slow
def test_dead_units_learn_from_the_error_and_live_ones_do_not():
    x = jnp.array([[3.0, 1.0, 0.0]])
    plain, helped = (
        sn.train(loss, identity_model(unsup.TopK(1), terms=terms), [x], optax.sgd(1.0))
        for terms in ([], [unsup.DeadUnits(3, after=1, weight=1.0)])
    )
    assert_same(helped.model.encoder, plain.model.encoder)  # The first dead unit explains the error exactly.
    model = sn.replace(identity_model(unsup.TopK(1), terms=[unsup.DeadUnits(3, after=1, weight=1.0)]), "beta", 0.0)
    model = sn.replace(model, "encoder.weight", sn.Param(jnp.diag(jnp.array([1.0, 0.5, 1.0]))))
    result = sn.train(loss, model, [x], optax.sgd(1.0))
    assert result.loss == 0.5**2 / 2
    assert result.model.encoder.weight.tolist() == [[1, 1.5, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.slow
def test_a_transcoder_with_a_skip_learns_a_linear_map():
    target = X @ normal(6, 4, seed=1)
    model = unsup.sparse_autoencoder(6, 8, unsup.TopK(1), n_out=4, skip=True)
    model = sn.train(loss, model, [(X, target)] * 300, optax.adam(0.05)).model
    np.testing.assert_allclose(model(X), target, atol=0.1)
    np.testing.assert_allclose(model.decode(model.encode(X), X), model(X), atol=1e-5)


def test_a_transcoders_dead_unit_is_revived():
    encoder = sn.Dense.from_weights(sn.Param(jnp.ones((2, 1))), sn.Param(jnp.full(1, -5.0)), jax.nn.relu)
    decoder = sn.Dense.from_weights(sn.Param(jnp.array([[0.6, 0.8]])), bias=False)
    model = unsup.SparseAutoEncoder(encoder, decoder, lam=0.01, revive_after=1)
    x, target = jnp.array([[3.0, 0.0], [0.0, 0.0]]), jnp.array([[0.0, 5.0], [0.0, 0.0]])
    np.testing.assert_allclose(sn.train(loss, model, [(x, target)] * 400, optax.adam(0.05)).model(x), target, atol=0.1)


class BestOfEachPair(unsup.Sparsifier):
    def select(self, scores):
        rows, n_code = scores.shape
        units = scores.matrix.reshape(rows, -1, 2).argmax(2) + jnp.arange(0, n_code, 2)[None]
        entries = scores.at(jnp.arange(rows)[:, None], units)
        return entries.with_values(jnp.tanh(entries.values))


@pytest.mark.slow
def test_a_sparsifier_of_ones_own_can_have_the_sparse_path():
    class Dense(unsup.Sparsifier):
        def __call__(self, scores):
            return jnp.where(scores == scores.reshape(len(scores), -1, 2).max(2).repeat(2, 1), jnp.tanh(scores), 0)

    own, dense = (unsup.sparse_autoencoder(6, 8, rule, key=jax.random.key(0)) for rule in (BestOfEachPair(), Dense()))
    assert (unsup.Pass(own, X, X).entries.values.shape, unsup.Pass(dense, X, X).entries) == ((40,), None)
    np.testing.assert_allclose(own.encode(X), dense.encode(X), atol=1e-6)
    np.testing.assert_allclose(jax.jit(type(own).encode_sparse)(own, X).todense(), dense.encode(X), atol=1e-6)
    found, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(model, X)) for model in (own, dense))
    assert_same(found, expected, atol=1e-5)


def test_a_subclass_cannot_part_the_dense_rule_from_the_sparse_one_in_silence():
    with pytest.warns(UserWarning, match="Doubled overrides __call__ but not select"):

        class Doubled(unsup.TopK):
            def __call__(self, scores):
                return 2 * super().__call__(scores)

    assert identity_model(Doubled(1)).loss(SCORES[:1]) == (1 + 25 + 4) / 2
    with pytest.raises(TypeError, match="inherits a __call__"):
        type("Other", (unsup.ReLU,), {"select": BestOfEachPair.select})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: unsup.sparse_autoencoder(4, 8, unsup.TopK(9)), "only 8 units"),
        (lambda: unsup.sparse_autoencoder(4, 8, unsup.TopK(1), skip=True), "for a transcoder"),
        (lambda: unsup.sparse_autoencoder(4, 8, unsup.TopK(1), n_out=3, tied=True), "n_out to equal n_in"),
        (lambda: unsup.sparse_autoencoder(4, 8, unsup.TopK(1), nested=[9]), "past n_code"),
        (lambda: unsup.sparse_autoencoder(4, 8, unsup.TopK(1))(X), r"4 features.*\(10, 6\)"),
        (lambda: unsup.ReLU(-1), "zero or positive"),
    ],
)
def test_errors_name_the_fault(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize("n_code", [8, 32])
def test_sparse_codes_of_another_model_are_refused(n_code):
    codes = sn.unsup.sparse_autoencoder(4, n_code, sn.unsup.TopK(2)).encode_sparse(np.eye(4))
    with pytest.raises(ValueError, match="codes of 16 units"):
        sn.unsup.sparse_autoencoder(4, 16, sn.unsup.TopK(2)).decode(codes)


def sparse_rows(count, seed=0):
    """Sums of 4 of 48 atoms, with noise."""
    atoms, rng = np.random.default_rng(9).normal(size=(48, 16)) / 4, np.random.default_rng(seed)
    rows = (rng.uniform(1, 3, (count, 4, 1)) * atoms[rng.integers(48, size=(count, 4))]).sum(1)
    return np.float32(rows + rng.normal(size=rows.shape) / 10)


def mean_count(model, x):
    return np.count_nonzero(model.encode(x)) / len(x)


def trained(sparsifier, n_code, steps):
    model = unsup.sparse_autoencoder(16, n_code, sparsifier, key=jax.random.key(0))
    batches = sn.DataLoader(sparse_rows(8192), batch_size=128, shuffle=True)
    return sn.train(loss, model, batches, optax.adam(0.005), steps=steps).model


@pytest.mark.parametrize("rule", [unsup.JumpReLU, unsup.Gated])
@pytest.mark.parametrize(("lam", "k", "steps"), [(1e3, 4, 300), pytest.param(1.0, 8, 30_000, marks=pytest.mark.slow)])
def test_training_steers_the_count_to_k(rule, lam, k, steps):
    model = trained(rule(lam, k=k), 32, steps)
    assert mean_count(model, sparse_rows(2000, seed=1)) == pytest.approx(k, rel=0.06)
    assert 1e-3 < model.lam < 10


@pytest.mark.slow
@pytest.mark.parametrize("rule", [unsup.JumpReLU, unsup.Gated])
def test_a_steered_model_fits_about_as_well_as_one_that_counts(rule):
    x, models = sparse_rows(2000, seed=1), [trained(each, 512, 300) for each in (rule(1e-4, k=2), unsup.BatchTopK(2))]
    assert mean_count(models[0], x) == pytest.approx(2, rel=0.06)
    steered, counted = (np.square(model(x) - x).mean() for model in models)
    assert steered < 1.15 * counted


def test_steered_losses_by_hand():
    # A cutoff of 1.5 leaves only the score of 2. It stands for λ = 1.5² / 2, or for λ = 3 and a gate of 0.5.
    assert identity_model(unsup.JumpReLU(1.125, k=1)).loss(SCORES[:1]) == (1 + 25) / 2 + 1.125
    assert identity_model(unsup.Gated(3, k=1)).loss(SCORES[:1]) == (1 + 25) / 2 + 3 * 0.5 + (1 + 25 + 1.5**2) / 2


@pytest.mark.parametrize("rule", [unsup.JumpReLU, unsup.Gated])
def test_a_count_out_of_reach_leaves_the_model_finite(rule):
    model = sn.train(loss, identity_model(rule(1.0, k=3)), [SCORES], optax.sgd(0.0), steps=3000).model
    assert model.encode(SCORES).tolist() == [[1, 0, 2], [4, 3, 0.5]]
    assert model.lam > 0


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: unsup.Gated(0, k=1), "cannot be 0"),
        (lambda: unsup.JumpReLU(1, k=0), "k"),
        (lambda: identity_model(unsup.JumpReLU(1, k=4)), "only 3 units"),
        (lambda: unsup.calibrated(identity_model(unsup.BatchTopK(1)), SCORES[:0]), "at least one row"),
        (lambda: unsup.calibrated(identity_model(unsup.Gated(1, k=1)), SCORES * np.nan), "NaN"),
    ],
)
def test_a_count_that_makes_no_sense_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize(
    "rule",
    [unsup.BatchTopK(3), unsup.JumpReLU(50.0, k=3), unsup.Gated(1e-3, k=3)],
    ids=lambda rule: type(rule).__name__,
)
def test_calibration_gives_exactly_k_across_blocks(rule, monkeypatch):
    monkeypatch.setattr(calibration, "_SCORES_AT_ONCE", 64 * 50)
    rng, x = np.random.default_rng(0), sparse_rows(400)
    model = sn.fmap(lambda a: np.float32(a * rng.uniform(0.5, 2, a.shape)), unsup.sparse_autoencoder(16, 64, rule))
    assert mean_count(unsup.calibrated(model, x.reshape(20, 20, 16)), x) == 3


def test_calibration_leaves_other_models_alone_and_stops_at_zero():
    for rule in (unsup.TopK(1), unsup.JumpReLU(1.0), unsup.ReLU(1.0)):
        model = identity_model(rule)
        assert unsup.calibrated(model, SCORES) is model
    assert mean_count(unsup.calibrated(identity_model(unsup.BatchTopK(3)), SCORES), SCORES) == 2.5
