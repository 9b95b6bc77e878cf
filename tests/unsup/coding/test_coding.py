"""Dictionaries, PSD and LISTA: their energies, their training, and moving and saving them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit import unsup
from sennit.unsup.coding.coding import border_weights
from sennit.unsup.solvers.dispatch import solve, take_steps
from sennit.unsup.solvers.fista import fista_steps
from sennit.unsup.solvers.problem import Problem
from tests.unsup import checks
from tests.unsup.checks import IMAGES, ROWS, assert_same, assert_unit_atoms, jitted_loss, loss, normal

TABLE = [(0, 0), (0, 1), (1, 1), (1, 2)]
SETTLING = optax.adam(optax.cosine_decay_schedule(0.1, 300))
SEEN = np.arange(6) != 2


def tied_psd():
    decoder = sn.Dense(8, 6)
    return unsup.PSD(decoder.transposed(), decoder)


MODELS = {
    "dictionary": lambda: unsup.Dictionary(6, 8),
    "conv_dictionary": lambda: unsup.ConvDictionary((3, 2), 2, 3, steps=4),
    "psd": lambda: unsup.LinearPSD(6, 8, lam=0.2, encoder="tanh_shrink", mask=SEEN),
    "lista": lambda: unsup.LinearPSD(6, 8, lam=0.2, encoder="lista"),
    "conv_psd": lambda: unsup.ConvPSD((3, 2), 2, 3, lam=0.2, encoder="tanh", table=TABLE),
    "tied_psd": tied_psd,
}


def built(name):
    return MODELS[name](), IMAGES if name.startswith("conv") else ROWS


def assert_stationary(smooth, codes, lam):
    slope, codes = -np.asarray(jax.jit(jax.grad(smooth))(codes)) / lam, np.asarray(codes)
    assert 0 < np.count_nonzero(codes) < codes.size
    assert np.abs(slope).max() <= 1.003
    np.testing.assert_allclose(slope[codes != 0], np.sign(codes[codes != 0]), atol=3e-3)


def planted():
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(12, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    return atoms, np.float32((rng.normal(size=(2048, 12)) * (rng.random((2048, 12)) < 0.15)) @ atoms)


@pytest.mark.parametrize("way", ["train", "online"])
@pytest.mark.slow
def test_a_planted_dictionary_is_recovered(way):
    atoms, x = planted()
    if way == "train":
        data = sn.DataLoader(x, batch_size=128, shuffle=True)
        model = sn.train(loss, unsup.Dictionary(16, 14, lam=0.2), data, SETTLING, steps=300).model
    else:
        model = unsup.learn_dictionary(x, 16, 0.2, steps=100, batch_size=128)
    assert np.abs(atoms @ np.asarray(model.atoms).T).max(1).min() > 0.98
    assert_unit_atoms(model)


@pytest.mark.slow
def test_psd_trains_a_decoder_with_dropout():
    model = unsup.PSD(sn.Dense(6, 8), sn.Chain(sn.Dense(8, 7), sn.Dropout(0.2), sn.Dense(7, 6)))
    trained = sn.train(loss, model, [ROWS], optax.sgd(0.01)).model
    assert_unit_atoms(trained)
    assert (trained.decoder[1].random_state != model.decoder[1].random_state).any()


@pytest.mark.slow
def test_planted_filters_are_recovered():
    rng, filters = np.random.default_rng(0), normal(1, 3, 3, 1, 2)
    filters /= np.sqrt((filters**2).sum((0, 1, 2)))
    codes = np.float32(rng.normal(size=(64, 10, 10, 2)) * (rng.random((64, 10, 10, 2)) < 0.02))
    x = np.asarray(unsup.ConvOperator(filters).apply(codes))
    # Wider filters leave room for a shifted copy, which is as good.
    model = unsup.ConvDictionary(5, 1, 6, lam=0.3)
    model = sn.train(loss, model, sn.DataLoader(x, batch_size=8), SETTLING, steps=300).model
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(model.atoms), (3, 3), (0, 1))
    assert np.abs(np.einsum("yxckij,ijcp->pyxk", windows, filters)).max((1, 2, 3)).min() > 0.95


@pytest.mark.parametrize(
    ("encoder", "function"), [("linear", lambda a: a), ("tanh", np.tanh), ("tanh_shrink", lambda a: a - np.tanh(a))]
)
def test_psd_encoders_and_energy(encoder, function):
    model = unsup.LinearPSD(6, 8, lam=0.2, beta=3, encoder=encoder, tol=1e-8)
    model = sn.fmap(lambda array: array + 0.3 * normal(1, *array.shape), model)
    weight, bias, *gain = map(np.asarray, sn.params(model.encoder).values())
    predicted = function(ROWS @ weight + bias) * (gain[0] if gain else 1)
    assert_same(model.encode(ROWS), predicted)
    codes = np.asarray(model.infer(ROWS, tol=1e-8))
    squares = ((ROWS - codes @ np.asarray(model.atoms)) ** 2).sum() + 3 * ((codes - predicted) ** 2).sum()
    assert_same(jitted_loss(model, ROWS), (squares / 2 + 0.2 * np.abs(codes).sum()) / 4)


def test_border_weights_count_the_filter_positions():
    assert_same(border_weights((6, 3), (3, 2))[..., 0], np.outer([1, 2, 3, 3, 2, 1], [1, 2, 1]) / 6)


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("kind", ["dense", "masked", "conv", "nonlinear"])
def test_inference_is_optimal(kind, joint):
    options, x, weights = {"lam": 0.2, "beta": 0.7, "joint": joint}, ROWS, np.ones(6)
    if kind == "conv":
        mask = normal(1, 6, 5, 2) > -1
        model = unsup.ConvPSD((3, 2), 2, 3, table=TABLE, mask=mask, encoder="tanh_shrink", **options)
        model = sn.fmap(lambda array: array + 0.5 if array.shape == (2,) else array, model)
        x, weights = IMAGES, mask * border_weights((6, 5), (3, 2))
    elif kind == "nonlinear":
        model = unsup.PSD(sn.Dense(6, 8), sn.Chain(sn.Dense(8, 7, jnp.tanh), sn.Dense(7, 6)), **options)
    else:
        weights = SEEN if kind == "masked" else weights
        model = unsup.LinearPSD(6, 8, mask=SEEN if kind == "masked" else None, **options)
    holed = np.where(weights == 0, np.nan, x)
    predicted = model.encode(holed)

    def smooth(codes):
        misfit = weights[None] * (model.decoder(codes) - x)
        return (jnp.sum(misfit**2) + 0.7 * joint * jnp.sum((codes - predicted) ** 2)) / 2

    assert_stationary(smooth, model.infer(holed, tol=1e-8), 0.2)
    if joint:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(jax.grad(loss))(model, holed)))


@pytest.mark.parametrize("method", ["fista", "admm"])
def test_joint_inference_away_from_the_cpu_solver(method):
    problem = Problem(ROWS, unsup.DenseOperator(normal(1, 8, 6)), 0.3, beta=0.7, anchor=normal(2, 4, 8))
    found, expected = (solve(problem, None, 1e-8, 10_000, each)[0] for each in (method, "cd"))
    assert_same(found, expected, 1e-3)


@pytest.mark.parametrize("joint", [True, False])
def test_beta_reaches_the_dictionary_only_through_joint_inference(joint):
    models = (unsup.LinearPSD(6, 8, lam=0.2, beta=beta, joint=joint, key=jax.random.key(0)) for beta in (1, 5))
    first, second = (jax.jit(jax.grad(loss))(model, ROWS) for model in models)
    assert np.array_equal(first.atoms, second.atoms) != joint
    if not joint:
        assert_same(second.encoder, jax.tree.map(lambda leaf: 5 * leaf, first.encoder))


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [True, False])
def test_the_stepping_kernel_equals_fista_in_jax(is_plain):
    extras = (None, None, None) if is_plain else (np.abs(normal(2, *IMAGES.shape)), 0.7, normal(3, 4, 4, 4, 17))
    problem = Problem(IMAGES, unsup.ConvOperator(normal(1, 3, 2, 2, 17)), 0.3, unsup.L1(not is_plain), *extras)
    start = 0.1 * normal(4, *problem.code_shape)
    found, expected = jax.jit(lambda p: (take_steps(p, start, 7), fista_steps(p, start, 7)))(problem)
    assert_same(found, expected)


def test_lista_starts_as_ista_and_shares_its_weights():
    atoms, codes = normal(1, 8, 6), np.zeros((4, 8))
    rate = 1 / np.linalg.norm(atoms, 2) ** 2
    for _ in range(5):
        codes = codes + rate * (ROWS - codes @ atoms) @ atoms.T
        codes = np.sign(codes) * np.maximum(np.abs(codes) - rate * 0.3, 0)
    model = unsup.LISTA(atoms, 0.3, steps=5)
    assert_same(model(ROWS), codes)
    assert sn.destructure(model)[0].size == 6 * 8 + 8 * 8 + 8
    assert not np.any(unsup.LISTA(0 * atoms, 0.3)(ROWS))


def test_curvature_of_a_dictionary_is_the_mean_squared_code():
    model = unsup.Dictionary(6, 8, tol=1e-8)
    squares = np.mean(np.square(model.infer(ROWS, tol=1e-8)), 0)
    assert_same(sn.diag_hessian(model, ROWS).atoms, np.outer(squares, np.ones(6)), 1e-4)


@pytest.mark.slow
def test_a_full_table_changes_nothing():
    @jax.jit
    def facts(model):
        parts = jax.grad(loss)(model, IMAGES), sn.diag_hessian(model, IMAGES)
        return model(IMAGES), [[leaf.ravel() for leaf in jax.tree.leaves(part)] for part in parts]

    tables = sn.full_table(2, 3), None
    tabled, plain = (unsup.ConvPSD((3, 2), 2, 3, lam=0.2, table=table, key=jax.random.key(0)) for table in tables)
    assert_same(tabled.atoms, plain.atoms)
    for found, expected in zip(*(jax.tree.leaves(facts(model)) for model in (tabled, plain)), strict=True):
        # A sparse weight stores its values in an order of its own.
        assert_same(np.sort(found, None), np.sort(expected, None), 1e-4)


def test_a_nonnegative_psd_predicts_no_negative_codes():
    model = unsup.LinearPSD(6, 8, nonnegative=True)
    raw = np.asarray(model.encoder(ROWS))
    assert raw.min() < 0
    np.testing.assert_array_equal(model.encode(ROWS), raw.clip(0))


def test_a_silent_unit_of_a_nonnegative_psd_learns_if_its_atom_is_used():
    encoder = sn.Dense.from_weights(sn.Param(np.zeros((2, 2), np.float32)), sn.Param(np.float32([-1, -1])))
    decoder = sn.Dense.from_weights(sn.Param(np.eye(2, dtype=np.float32)), bias=False)
    model = unsup.PSD(encoder, decoder, lam=1.0, nonnegative=True, tol=1e-6)
    # The codes are (5 − λ) / (1 + β) = 2 and 0, and the first is 3 above its prediction.
    np.testing.assert_allclose(sn.gradient(loss, model, np.float32([[5, -5]])).encoder.bias.value, [-3, 0], atol=1e-2)


def test_the_signature_of_a_model_is_that_of_its_constructor():
    assert list(inspect.signature(unsup.LISTA).parameters) == ["dictionary", "lam", "penalty", "steps"]
    assert unsup.ConvPSD(3, 2, 4, bias=False).decoder.bias is None


@pytest.mark.parametrize("name", ["dictionary", "conv_psd", "tied_psd"])
def test_training_mode_drops_only_the_gradient_along_each_atom(name):
    checks.check_training_mode_drops_only_the_gradient_along_each_atom(*built(name))


def test_encoder_and_decoder_may_lie_on_different_devices(device):
    checks.check_encoder_and_decoder_may_lie_on_different_devices(unsup.PSD, device)


@pytest.mark.parametrize(("name", "shard"), [("psd", True), ("conv_dictionary", False), ("conv_psd", True)])
@pytest.mark.slow
def test_training_on_a_mesh_equals_one_device(name, shard):
    checks.check_training_on_a_mesh_equals_one_device(*built(name), shard)


@pytest.mark.parametrize("name", ["psd", "conv_psd"])
@pytest.mark.slow
def test_a_moved_model_flattens_trains_and_has_curvature(name, device):
    checks.check_a_moved_model_flattens_trains_and_has_curvature(*built(name), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lista", "conv_psd"])
def test_curvature_agrees_with_a_full_jacobian(name):
    checks.check_curvature_agrees_with_a_full_jacobian(*built(name))


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_survives_saving(name, tmp_path):
    checks.check_half_precision_survives_saving(*built(name), tmp_path)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: unsup.LinearPSD(6, 8, encoder="relu"), "linear, tanh, tanh_shrink"),
        (lambda: unsup.LinearPSD(6, 8, beta=-1), "beta"),
        (lambda: unsup.LinearPSD(6, 8, mask=np.ones(5)), "mask"),
        (lambda: unsup.ConvPSD((3, 2), 2, 3, mask=np.ones((4, 4, 2))).loss(IMAGES), "mask"),
        (lambda: unsup.Dictionary(6, 8, lam=0), "lam"),
        (lambda: unsup.Dictionary(6, 8).infer(ROWS[:, :5]), r"\(batch, 6\)"),
        (lambda: unsup.Dictionary(6, 8).infer(ROWS, init=ROWS.tolist()), r"\(4, 8\)"),
        (lambda: unsup.learn_dictionary(ROWS * np.nan, 8, 0.1), "NaN"),
        (lambda: unsup.Dictionary(6, 0), "n_code must be"),
        (lambda: unsup.Dictionary(6, 8, steps=2.5), "steps must be a positive integer"),
    ],
)
def test_errors_name_the_fault(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"), [((7, 2), {}), ((3, 4, 3, 2), {}), ((7, 2), {"stride": 2, "activation": jnp.tanh})]
)
def test_a_convolutional_decoder_of_any_rank_finds_its_codes(shape, options):
    decoder, x = sn.ConvTranspose((3, 2, 2)[: len(shape) - 1], 3, 2, **options), normal(0, 2, *shape)
    codes = unsup.SparseCoder(decoder, lam=0.2).infer(x, tol=1e-8)
    assert_stationary(lambda codes: jnp.sum((decoder(codes) - x) ** 2) / 2, codes, 0.2)


@pytest.mark.slow
def test_planted_filters_are_recovered_from_signals():
    rng, filters = np.random.default_rng(0), normal(1, 6, 1, 2)
    filters /= np.linalg.norm(filters, axis=0)
    codes = np.float32(rng.normal(size=(64, 60, 2)) * (rng.random((64, 60, 2)) < 0.03))
    data = sn.DataLoader(unsup.ConvOperator(filters).apply(codes), batch_size=8)
    model = sn.train(loss, unsup.ConvDictionary((10,), 1, 6, lam=0.3), data, SETTLING, steps=300).model
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(model.atoms), 6, 0)
    assert np.abs(np.einsum("tcki,icp->ptk", windows, filters)).max((1, 2)).min() > 0.95


@pytest.mark.parametrize(("size", "steps"), [((3,), 3), ((2, 2, 2), None)], ids=str)
@pytest.mark.slow
def test_psd_learns_on_signals_and_volumes(size, steps):
    model, x = unsup.ConvPSD(size, 2, 3, lam=0.2, steps=steps), normal(0, 2, *[4] * len(size), 2)
    result = sn.train(loss, model, [x] * 20, optax.adam(0.03))
    assert result.losses[-1] < 0.8 * result.losses[0]
    np.testing.assert_allclose(np.linalg.norm(result.model.atoms.reshape(-1, 3), axis=0), 1, rtol=1e-5)
