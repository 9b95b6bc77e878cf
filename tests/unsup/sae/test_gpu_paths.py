"""The sparse path as a GPU takes it, and as shards do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sennit as sn
from sennit import unsup
from sennit.devices.meshes import DeviceRow
from sennit.unsup.sae.sparse_codes import Bfloat16Dense, DenseScores, decode_entries
from tests.models import assert_same

SPARSIFIERS = {"topk": unsup.TopK(3), "signed": unsup.TopK(3, signed=True), "batch": unsup.BatchTopK(3)}


@pytest.fixture(scope="class")
def branches_of_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *a, default, cpu=None, cuda=None: (cuda or default)(*a))
        yield


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@jax.jit
def decoded_as_on_a_gpu(atoms, codes):
    def decode(atoms):
        return decode_entries(sn.Dense.from_weights(sn.Param(atoms), bias=False), codes)

    return jax.vmap(decode)(atoms[None])[0]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from([(1, 5), (7, 3), (9, 36)]), st.sampled_from([0, 2, 50]), st.integers(0, 2**16))
def test_rows_of_any_length_are_decoded(branches_of_a_gpu, sizes, concentration, seed):
    (count, entries), rng = sizes, np.random.default_rng(seed)
    odds = np.repeat(rng.uniform(0.5, 1, count) ** concentration, 40)
    rows, units = np.divmod(rng.choice(count * 40, entries, replace=False, p=odds / odds.sum()), 40)
    atoms, values = np.float32(rng.normal(size=(40, 3))), np.float32(rng.normal(size=entries))
    values[0] = np.nan  # It must spoil its own row, and no other.
    expected = np.zeros((count, 3))
    np.add.at(expected, rows, values[:, None] * atoms[units])
    found = decoded_as_on_a_gpu(atoms, unsup.SparseCodes(rows, units, values, (count, 40)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", SPARSIFIERS)
def test_a_gpu_sorts_few_scores_and_decodes_with_no_scatter(name):
    model = sn.trainmode(unsup.sparse_autoencoder(4, 48, SPARSIFIERS[name]))
    program = for_cuda(lambda model, x: model(x), model, jnp.ones((10, 4)))
    assert not re.search("scatter|top_?k", program)
    sorts = re.findall(r'"stablehlo.sort".*?\}\) : \(tensor<(\w+?)x[a-z]', program, re.DOTALL)
    assert sorts == (["30"] if name == "batch" else [])


@pytest.mark.parametrize("name", ["topk", *(pytest.param(n, marks=pytest.mark.slow) for n in ("signed", "batch"))])
@pytest.mark.parametrize("units", [pytest.param(4, marks=pytest.mark.slow), 200])
def test_shards_choose_what_a_stable_sort_does(branches_of_a_gpu, name, units):
    row, rng = DeviceRow(jax.devices("cpu")[:2], shard=True), np.random.default_rng(0)
    x, weight = np.float32(rng.integers(-1, 2, (6, 3))), np.float32(rng.integers(-2, 3, (3, units)))
    x[2] *= 3

    @jax.jit
    def select(x, weight):
        with jax.sharding.use_abstract_mesh(row.mesh.abstract_mesh):
            encoder = sn.Dense.from_weights(sn.Param(weight))
            codes = sn.trainmode(SPARSIFIERS[name]).select(DenseScores(encoder, x))
        return codes.rows * units + codes.units

    scores = np.abs(x @ weight) if name == "signed" else x @ weight
    if name == "batch":
        expected = np.argsort(-scores.ravel(), kind="stable")[:18]
    else:
        expected = np.argsort(-scores, kind="stable")[:, :3] + units * np.arange(6)[:, None]
    assert sorted(select(x, jax.device_put(weight, row.cut_along(1))).tolist()) == sorted(expected.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("name", SPARSIFIERS)
def test_several_devices_take_the_steps_of_one(branches_of_a_gpu, name, shard):
    model = unsup.sparse_autoencoder(6, 200, SPARSIFIERS[name], tied=name == "signed", nested=[30], dead_after=2)
    data = list(jax.random.normal(jax.random.key(0), (5, 8, 6)))

    def trained(**options):
        return sn.train(lambda m, x: m.loss(x), model, data, optax.sgd(0.05), **options).model

    assert_same(trained(devices=jax.devices("cpu")[:2], shard=shard), trained(), atol=1e-5)


@pytest.mark.parametrize("name", ["dense", *SPARSIFIERS])
def test_bfloat16_rounds_the_factors_and_not_the_sum(name):
    x, weight = np.float32([[1 + 2**-10, 2**-12]]), np.float32([[1 + 2**-10] * 3, [1] * 3])
    encoder = Bfloat16Dense.from_weights(sn.Param(weight))
    found = encoder(x) if name == "dense" else sn.trainmode(SPARSIFIERS[name]).select(DenseScores(encoder, x)).values
    assert found.dtype == np.float32
    assert found.ravel().tolist() == [1 + 2**-12] * 3


def solver_in_the_loss():
    return sn.Dense(4, 6), lambda model, x: unsup.lasso(x, model.weight.T.value, 0.1).sum()


def own_loss(model):
    return model, lambda model, x: model.loss(x)


STEPS = {
    "topk": lambda: own_loss(unsup.sparse_autoencoder(4, 8, unsup.TopK(2))),
    "psd": lambda: own_loss(unsup.LinearPSD(4, 6)),
    "omp": lambda: own_loss(unsup.OMPCoder(sn.Dense(6, 4), k=2)),
    "nonlinear": lambda: own_loss(unsup.SparseCoder(sn.Dense(6, 4, jnp.tanh))),
    "lasso": solver_in_the_loss,
}


@pytest.mark.parametrize(
    "name", [name if name in ("topk", "psd") else pytest.param(name, marks=pytest.mark.slow) for name in STEPS]
)
def test_a_training_step_never_calls_the_host_from_a_gpu(name):
    model, loss = STEPS[name]()
    engine = sn.Trainer(loss, model, optax.adam(0.1))._engine
    assert "callback" not in for_cuda(engine._one, engine.carry, jnp.ones((2, 4)))


def test_nor_does_a_step_that_is_written_by_hand():
    assert "callback" not in for_cuda(jax.grad(lambda m, x: m.loss(x)), unsup.LinearPSD(4, 6), jnp.ones((2, 4)))
