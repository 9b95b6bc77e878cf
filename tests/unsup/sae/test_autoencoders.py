"""Autoencoders and their atoms: their energies, their training, and moving and saving them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit import unsup
from tests.unsup import checks
from tests.unsup.checks import IMAGES, ROWS, assert_same, assert_unit_atoms, jitted_loss, loss, normal


class Weighted(sn.Module):
    def __init__(self, weights):
        self.weights = sn.State(jnp.asarray(weights, float))

    def __call__(self, output, target):
        return jnp.mean(((output - target) ** 2) @ self.weights.value)


MODELS = {
    "autoencoder": lambda: unsup.AutoEncoder(sn.Dense(6, 8, jnp.tanh), loss=Weighted(np.arange(6)), normalize=True),
    "top_k": lambda: unsup.SparseAutoEncoder(sn.Dense(6, 8), sn.Dense(8, 6), k=2),
    "conv_sparse": lambda: unsup.SparseAutoEncoder(sn.Conv((3, 2), 2, 3, jax.nn.relu)),
}


def built(name):
    return MODELS[name](), IMAGES if name.startswith("conv") else ROWS


def layer(weight, activation=None):
    return sn.Dense.from_weights(sn.Param(jnp.array(weight, float)), False, activation)


def test_autoencoder_energies_by_hand():
    x, encoder, decoder = jnp.array([[1.0, 1.0], [0.0, 0.0]]), layer([[1], [2]]), layer([[0, 2]])
    # The first code is 3. It decodes to (3, 6) when tied, and otherwise to (0, 6). The second sample costs nothing.
    assert unsup.AutoEncoder(encoder).loss(x) == (4 + 25) / 4
    assert unsup.AutoEncoder(encoder, decoder, beta=3).loss(x) == 3 * (1 + 25) / 4
    assert unsup.AutoEncoder(encoder, decoder).loss(x, 0 * x) == 36 / 4
    assert unsup.AutoEncoder(encoder, decoder, lam=2, penalty=jnp.max).loss(x) == 26 / 4 + 2 * 3
    assert unsup.AutoEncoder(encoder, decoder, loss=Weighted([10, 1])).loss(x) == (10 + 25) / 2
    assert unsup.SparseAutoEncoder(encoder, decoder, lam=4).loss(-x) == 26 / 4 + 4 * 3 / 2
    assert unsup.SparseAutoEncoder(encoder, decoder, lam=4, normalize=False).loss(x) == 26 / 4 + 4 * 2 * 3 / 2


def test_convolutional_energy_by_hand():
    encoder = sn.Conv.from_weights(sn.Param(jnp.array([1.0, 2.0]).reshape(1, 2, 1, 1)), False)
    x = jnp.array([1.0, 0.0, -1.0]).reshape(1, 1, 3, 1)
    # The codes (1, −2) decode to (1, 0, −4).
    assert jitted_loss(unsup.SparseAutoEncoder(encoder, lam=2), x) == 9 / 2 + 2 * 3


def test_a_strided_autoencoder_gives_back_the_size_it_was_given():
    assert jax.eval_shape(unsup.AutoEncoder(sn.Conv((3, 2), 2, 3, stride=2)), IMAGES).shape == IMAGES.shape


def test_top_k_keeps_the_largest():
    model, x = unsup.SparseAutoEncoder(layer(np.eye(3)), k=2), jnp.array([[1.0, -3.0, 2.0]])
    assert model.encode(x).tolist() == [[0, -3, 2]]
    assert model.loss(x) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "untied", "conv", "ReLU"])
def test_units_whose_scores_are_never_positive_are_revived(kind):
    family, shape, x = (sn.Conv, (3, 2, 2, 3), IMAGES) if kind == "conv" else (sn.Dense, (6, 3), ROWS)
    weight, bias = sn.Param(jnp.asarray(normal(1, *shape)) / 4), sn.Param(jnp.array([0.0, -5.0, -5.0]))
    encoder = family.from_weights(weight, bias, None if kind == "ReLU" else jax.nn.relu)
    rule = {"sparsifier": unsup.ReLU(0.1)} if kind == "ReLU" else {}

    def alive(after):
        decoder = sn.Dense(3, 6) if kind == "untied" else None
        model = unsup.SparseAutoEncoder(encoder, decoder, revive_after=after, **rule)
        model = sn.train(loss, model, [x] * 150, optax.adam(0.05)).model
        assert_unit_atoms(model)
        return int(np.reshape(model.encode(x), (-1, 3)).any(0).sum())

    assert (alive(0), alive(3)) == (1, 3)


@pytest.mark.parametrize("flag", [{"lam": 0.1}, {"k": 2}, {"penalty": unsup.L1()}])
def test_a_shorthand_cannot_be_given_with_a_sparsifier(flag):
    with pytest.raises(ValueError, match=f"give {next(iter(flag))} or a sparsifier"):
        unsup.SparseAutoEncoder(sn.Dense(6, 8), sparsifier=unsup.ReLU(0.1), **flag)


@pytest.mark.parametrize("activation", [None, jax.nn.relu])
def test_k_takes_the_sparse_path_with_the_dense_gradient(activation):
    model = unsup.SparseAutoEncoder(sn.Dense(6, 8, activation), sn.Dense(8, 6), k=2, lam=0.3, normalize=False)

    def dense(model, x):
        scores = model.encoder(x)
        codes = jnp.where(abs(scores) >= jnp.sort(abs(scores))[:, -2:-1], scores, 0)
        sizes = codes * jnp.sign(codes) @ jnp.linalg.norm(model.atoms, axis=1)
        return (jnp.square(model.decoder(codes) - x).sum(1) / 2 + 0.3 * sizes).mean()

    assert unsup.Pass(model, ROWS, ROWS).entries.values.shape == (2 * len(ROWS),)
    assert_same(*(jax.jit(jax.value_and_grad(f))(model, ROWS) for f in (loss, dense)))


def test_a_penalty_is_taken_wherever_there_is_a_lam():
    x, eye, groups = jnp.array([[3.0, 4.0, -12.0]]), layer(np.eye(3)), unsup.GroupL1([0, 0, 1])
    options = {"lam": 2, "penalty": groups}
    assert unsup.AutoEncoder(eye, **options).loss(x) == unsup.SparseAutoEncoder(eye, **options).loss(x) == 2 * (5 + 12)
    assert unsup.SparseAutoEncoder(eye, k=2, **options).loss(x) == 9 / 2 + 2 * (4 + 12)
    expected = {unsup.ReLU: 72 + 2 * 5, unsup.Gated: 2 * 72 + 2 * 5, unsup.JumpReLU: 72 + 2 * 2**0.5}
    for kind, value in expected.items():
        assert unsup.SparseAutoEncoder(eye, sparsifier=kind(**options)).loss(x) == pytest.approx(value)


def test_infer_solves_the_lasso_that_the_model_was_trained_on():
    x, eye = jnp.array([[3.0, 0.5, -2.0]]), layer(np.eye(3))
    np.testing.assert_allclose(unsup.SparseAutoEncoder(eye, lam=1).infer(x), [[2, 0, -1]], atol=1e-4)
    np.testing.assert_allclose(unsup.SparseAutoEncoder(eye, sparsifier=unsup.ReLU(1)).infer(x), [[2, 0, 0]], atol=1e-4)
    with pytest.raises(ValueError, match="exact solver"):
        unsup.SparseAutoEncoder(eye, k=1, lam=1).infer(x)


def test_a_subclass_that_decodes_in_its_own_way_is_trained_so():
    class Doubled(unsup.SparseAutoEncoder):
        def decode(self, codes, x=None):
            return 2 * super().decode(codes, x)

    assert Doubled(layer(np.eye(2)), k=1).loss(jnp.array([[3.0, 1.0]])) == (9 + 1) / 2


def test_the_atoms_of_a_grouped_convolution_are_what_each_unit_adds():
    model = unsup.SparseAutoEncoder(sn.Conv((3, 3), 2, 4, groups=2))
    assert_same(np.moveaxis(model.atoms, -1, 0), model.decoder(np.eye(4).reshape(4, 1, 1, 4)))


@pytest.mark.slow
def test_a_stack_trains_each_model_on_the_codes_below_it():
    first, second, third = (unsup.AutoEncoder(sn.Dense(6, 6, jnp.tanh)) for _ in range(3))
    stack = unsup.train_stack([first, second, jnp.abs, third], [ROWS], optax.sgd(0.1), epochs=3)
    below = jnp.abs(stack[1].encode(stack[0].encode(ROWS)))
    assert_same(stack[3], sn.train(loss, third, [below], optax.sgd(0.1), epochs=3).model)
    with pytest.raises(ValueError, match="iterator"):
        unsup.train_stack([first], iter([ROWS]), optax.sgd(0.1))


def test_a_stack_may_span_devices(device):
    models = [unsup.AutoEncoder(sn.Dense(6, 6, jnp.tanh)) for _ in range(2)]
    stack = unsup.train_stack([sn.cpu(models[0]), sn.to(models[1], device)], [ROWS], optax.sgd(0.1))
    assert stack[1].atoms.devices() == {device}
    assert_same(stack, unsup.train_stack(models, [ROWS], optax.sgd(0.1)))


def test_minimize_raises_if_it_leaves_atoms_off_unit_norm():
    model, options = unsup.SparseAutoEncoder(sn.Dense(6, 4), sn.Dense(4, 6), lam=1.0), {"maxiter": 3}
    with pytest.raises(ValueError, match="decoder.weight off its constraint"):
        sn.minimize(loss, model, ROWS, options=options)
    assert sn.minimize(loss, model, ROWS, where="encoder", options=options).loss < model.loss(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top_k", "conv_sparse"])
def test_training_mode_drops_only_the_gradient_along_each_atom(name):
    checks.check_training_mode_drops_only_the_gradient_along_each_atom(*built(name))


def test_encoder_and_decoder_may_lie_on_different_devices(device):
    checks.check_encoder_and_decoder_may_lie_on_different_devices(
        functools.partial(unsup.SparseAutoEncoder, normalize=False), device
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shard"), [("top_k", True)])
def test_training_on_a_mesh_equals_one_device(name, shard):
    checks.check_training_on_a_mesh_equals_one_device(*built(name), shard)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autoencoder"])
def test_a_moved_model_flattens_trains_and_has_curvature(name, device):
    checks.check_a_moved_model_flattens_trains_and_has_curvature(*built(name), device)


@pytest.mark.parametrize("name", ["autoencoder", "top_k"])
def test_curvature_agrees_with_a_full_jacobian(name):
    checks.check_curvature_agrees_with_a_full_jacobian(*built(name))


@pytest.mark.parametrize("name", MODELS)
def test_half_precision_survives_saving(name, tmp_path):
    checks.check_half_precision_survives_saving(*built(name), tmp_path, needs_like=name == "autoencoder")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: unsup.AutoEncoder(sn.Dense(6, 8), lam=1), "lam and penalty"),
        (lambda: unsup.SparseAutoEncoder(sn.Dense(6, 8), k=9), "only 8 units"),
        (lambda: unsup.SparseAutoEncoder(sn.Dense(6, 8), k=2.5), "k must be a positive integer"),
    ],
)
def test_errors_name_the_fault(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize("center", [False, True])
def test_whole_numbers_have_the_gradient_of_their_floats_on_the_sparse_path(center):
    model = sn.unsup.SparseAutoEncoder(sn.Dense(8, 32), sn.Dense(32, 8), sparsifier=sn.unsup.TopK(3), center=center)
    x = jnp.arange(32).reshape(4, 8)
    found, expected = (sn.destructure(sn.gradient(lambda m, x: m.loss(x), model, rows))[0] for rows in (x, 1.0 * x))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_centring_on_a_bias_of_another_width_is_refused_on_the_sparse_path():
    model = sn.unsup.SparseAutoEncoder(sn.Dense(8, 32), sn.Dense(32, 1), sparsifier=sn.unsup.TopK(3), center=True)
    with pytest.raises(ValueError, match="needs 1 features"):
        model(jnp.ones((4, 8)))
