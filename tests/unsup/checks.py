"""Small models and data, and the checks that every unsupervised model must pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


ROWS, IMAGES = normal(0, 4, 6), normal(0, 4, 6, 5, 2)


def loss(model, *batch):
    return model.loss(*batch)


jitted_loss = jax.jit(loss)


class Loss(sn.Module):
    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.model.loss(x)


def assert_unit_atoms(model):
    atoms = np.asarray(model.atoms, float)
    np.testing.assert_allclose((atoms**2).sum(1 if atoms.ndim == 2 else (0, 1, 2)), 1, rtol=1e-5)


def assert_same(found, expected, atol=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=1e-4, atol=atol)


def check_training_mode_drops_only_the_gradient_along_each_atom(model, x):
    differentiate = jax.jit(jax.value_and_grad(lambda m: sn.apply(Loss(m), x)[0]))
    (value, plain), (same, found) = map(differentiate, (model, sn.trainmode(model)))
    axes = 1 if x.ndim == 2 else (0, 1, 2)
    along = (plain.atoms * model.atoms).sum(axes, keepdims=True) / (model.atoms**2).sum(axes, keepdims=True)
    assert np.abs(along).max() > 0.01
    assert_same((same, found.atoms), (value, plain.atoms - along * model.atoms))
    assert_same(found.decoder.bias, plain.decoder.bias)


def check_training_on_a_mesh_equals_one_device(model, x, shard):
    fit = functools.partial(sn.train, loss, model, [x] * 3 + [x[:3]], optax.sgd(0.02))
    result = fit(devices=jax.devices("cpu"), shard=shard)
    assert_same(result.model, fit().model, atol=1e-4)
    assert_unit_atoms(result.model)


def check_a_moved_model_flattens_trains_and_has_curvature(original, x, device):
    model = sn.to(original, device)
    vector, rebuild = sn.destructure(model)
    curvature = jax.jit(sn.diag_hessian)(model, x)
    rule = sn.Curvature(every=4, clip=(0.5, 50))
    result = sn.train(loss, model, sn.DataLoader(x, batch_size=2), optax.sgd(0.03), epochs=6, curvature=rule)
    for tree in (model, vector, rebuild(vector), sn.params(curvature), result.model, model.encode(x)):
        assert {place for leaf in jax.tree.leaves(tree) for place in leaf.devices()} == {device}
    assert sum(result.losses[-2:]) < sum(result.losses[:2])
    assert_unit_atoms(result.model)


def check_curvature_agrees_with_a_full_jacobian(model, x):
    vector, rebuild = sn.destructure(model)
    blocks = jax.tree.leaves(jax.jit(jax.jacfwd(lambda vector: rebuild(vector).residuals(x)))(vector))
    expected = sum((np.reshape(block, (-1, vector.size)) ** 2).sum(0) for block in blocks) / len(x)
    found = rebuild.flatten(sn.diag_hessian(model, x))
    assert_same(found, expected, 1e-3)
    assert found.min() >= 0 < found.max()


def check_half_precision_survives_saving(model, x, tmp_path, *, needs_like=False):
    half = sn.bf16(model)
    sn.save(tmp_path / "model.safetensors", half)
    loaded = sn.load(tmp_path / "model.safetensors", **({"like": half} if needs_like else {}))
    assert type(loaded) is type(model)
    assert sn.ties(loaded) == sn.ties(model)
    assert {array.dtype for array in sn.params(loaded).values()} == {jnp.dtype(jnp.bfloat16)}
    assert jitted_loss(loaded, x) == jitted_loss(half, x)
    np.testing.assert_allclose(jitted_loss(loaded, x), jitted_loss(model, x), rtol=0.05)


def check_encoder_and_decoder_may_lie_on_different_devices(kind, device):
    encoder, decoder = sn.Dense(6, 8), sn.Dense(8, 6)
    assert_same(kind(sn.to(encoder, device), sn.cpu(decoder)).loss(ROWS), kind(encoder, decoder).loss(ROWS))
