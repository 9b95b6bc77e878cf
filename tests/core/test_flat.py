import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads
from scipy.integrate import solve_ivp

import sennit as sn
from tests.models import (
    assert_same,
    normal,
    planned_model,
    site_loss,
    site_plans,
    site_values,
    tied_autoencoder,
    tied_halves,
)


def shared_tree():
    s = jnp.array([7.0, 7.0])
    return {"x": s, "y": jnp.array([3.0, 4.0]), "z": s}


@pytest.mark.slow
def test_an_unused_head_gets_zeros():
    model = sn.Chain(sn.Dense(5, 11), sn.Split(sn.Dense(11, 3), sn.Dense(11, 7)))
    vector, rebuild = sn.destructure(model)
    x = normal(2, 5)
    gradient = jax.grad(lambda v: rebuild(v)(x)[0].sum())(vector)
    assert gradient.shape == (186,)
    assert gradient[:102].all()
    assert not gradient[-84:].any()
    np.testing.assert_allclose(rebuild.flatten(sn.gradient(lambda m: m(x)[0].sum(), model)), gradient, rtol=1e-6)


def test_a_tie_in_a_dict_is_flattened_once_and_restored():
    vector, rebuild = sn.destructure(shared_tree())
    tree = rebuild([1, 10, 100, 1000])
    assert vector.tolist() == [7, 7, 3, 4]
    assert tree["x"] is tree["z"]
    assert (tree["y"].tolist(), tree["y"].dtype) == ([100, 1000], jnp.float32)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x, y, z: 3 * x + 13 * z, [16, 16, 0, 0]),
        (lambda x, y, z: 4 * (x + z), [8, 8, 0, 0]),
        (lambda x, y, z: 4 * (x + y) + 13 * z, [17, 17, 4, 4]),
    ],
)
def test_gradients_through_rebuild(loss, expected):
    vector, rebuild = sn.destructure(shared_tree())
    assert jax.grad(lambda v: loss(**rebuild(v)).sum())(vector).tolist() == expected
    assert rebuild.flatten(sn.gradient(lambda tree: loss(**tree).sum(), shared_tree())).tolist() == expected


@pytest.mark.slow
def test_both_directions_differentiate_to_any_order_and_transform():
    vector, rebuild = sn.destructure({"w": jnp.array([1.0, 2.0])})

    def loss(v):
        return jnp.sum(rebuild(v)["w"] ** 2)

    assert jax.grad(loss)(vector).tolist() == [2, 4]
    assert jax.hessian(loss)(vector).tolist() == [[2, 0], [0, 2]]
    assert jax.jit(jax.vmap(loss))(jnp.stack([vector, 2 * vector])).tolist() == [5, 20]
    check_grads(lambda m: jnp.sin(sn.destructure(m)[0]), (tied_autoencoder(),), order=2)


def test_a_sparse_parameter_keeps_its_indices():
    matrix = BCOO.fromdense(jnp.diag(jnp.array([1.0, 2.0])))
    for tree, read in (({"w": matrix}, lambda t: t["w"]), (sn.Group(w=sn.Param(matrix)), lambda t: t.w.value)):
        vector, rebuild = sn.destructure(tree)
        result = read(rebuild(vector - 0.1))
        assert (vector.tolist(), result.nse) == ([1, 2], 2)
        np.testing.assert_allclose(result.todense(), np.diag([0.9, 1.9]), rtol=1e-6)


def test_dtypes_come_back_and_the_rest_is_untouched():
    tree = {
        "complex": jnp.array([1 + 2j]),
        "count": np.array([2**40 + 1]),
        "frozen": sn.freeze(sn.Param(jnp.array([jnp.nan]))),
        "half": jnp.array([1.5], jnp.float16),
        "key": jax.random.key(3),
        "single": jnp.array([0.1]),
    }
    vector, rebuild = sn.destructure(tree)
    result = rebuild(2 * vector)
    assert (vector.dtype, vector.size) == (jnp.complex64, 3)
    assert {name: value.dtype for name, value in result.items()} == {name: v.dtype for name, v in tree.items()}
    assert (result["complex"], result["half"], result["single"]) == (2 + 4j, 3, np.float32(0.2))
    assert (result["count"], result["key"], result["frozen"].frozen) == (2**40 + 1, tree["key"], True)


def test_empty_models_and_wrong_vectors():
    vector, rebuild = sn.destructure(sn.Chain(jnp.tanh))
    assert (vector.shape, rebuild(vector)(0.0)) == ((0,), 0)
    rebuild = sn.destructure(tied_autoencoder())[1]
    with pytest.raises(ValueError, match="length 65, got length 115"):
        rebuild(np.zeros(115))
    with pytest.raises(TypeError, match="complex"):
        rebuild(np.zeros(65, complex))


def test_the_model_does_not_change_when_its_numpy_vector_does():
    vector = np.ones(65, np.float32)
    model = sn.destructure(tied_autoencoder())[1](vector)
    vector[:] = 0
    assert model[0].weight.all()


def test_a_parameter_seen_only_through_a_view_is_laid_out_as_it_is_seen():
    decoder = tied_halves()[1]
    vector, rebuild = sn.destructure(decoder)
    np.testing.assert_array_equal(vector[rebuild.slices["weight"]], decoder.weight.value.ravel())
    np.testing.assert_array_equal(rebuild(jnp.arange(60.0)).weight, np.arange(50).reshape(5, 10))
    assert sn.params(decoder)["weight"].shape == (5, 10)


@pytest.mark.parametrize("xp", [np, jnp])
def test_named_access(xp):
    rebuild = sn.destructure(sn.freeze(tied_autoencoder(), "layers[1].bias"))[1]
    vector, matrix = xp.arange(55.0), np.arange(50.0).reshape(10, 5)
    np.testing.assert_array_equal(rebuild.get(vector, "layers[1].weight"), matrix.T)
    assert rebuild.get(vector, "layers[0]").bias.tolist() == [50, 51, 52, 53, 54]
    changed = rebuild.set(vector, "layers[1].weight", -matrix.T)
    assert type(changed) is type(vector)
    assert (changed.tolist(), vector[1]) == ([*-matrix.ravel(), 50, 51, 52, 53, 54], 1)
    layer = sn.Dense.from_weights(sn.Param(jnp.ones((10, 5))))
    assert rebuild.set(vector, "layers[0]", layer).tolist() == [1] * 50 + [0] * 5
    assert (rebuild.locate(7), rebuild.locate(-1)) == (("layers[0].weight", (1, 2)), ("layers[0].bias", (4,)))
    with pytest.raises(ValueError, match="not in the vector"):
        rebuild.get(vector, "layers[1].bias")
    with pytest.raises(ValueError, match=r"shape \(10, 5\), got \(5,\)"):
        rebuild.set(vector, "layers[0].weight", np.ones(5))


def test_named_access_in_the_right_hand_side_of_an_ode():
    start, parts = sn.destructure({"position": jnp.ones(2), "velocity": jnp.zeros(2)})

    def spring(_, u):
        return parts.set(parts.set(u, "position", parts.get(u, "velocity")), "velocity", -parts.get(u, "position"))

    for field in (spring, jax.jit(spring)):
        end = solve_ivp(field, (0, 1), np.asarray(start, float), rtol=1e-6).y[:, -1]
        np.testing.assert_allclose(parts.get(end, "position"), [np.cos(1)] * 2, rtol=1e-4)


@pytest.mark.slow
@given(site_plans, st.lists(st.sampled_from(["float16", "float32", "float64"]), min_size=3, max_size=3), st.booleans())
def test_random_models_round_trip_and_match_finite_differences(plan, dtypes, freeze_first):
    with jax.enable_x64():
        arrays = [np.round(16 * np.asarray(normal(2, 3, seed=n))).astype(dtype) / 16 for n, dtype in enumerate(dtypes)]
        parameters = [sn.Param(array) for array in arrays]
        parameters[0] = sn.freeze(parameters[0]) if freeze_first else parameters[0]
        model = planned_model(plan, parameters)
        vector, rebuild = sn.destructure(model)
        assert vector.size == 6 * len({which for which, _, _ in plan if which or not freeze_first})
        assert_same(rebuild(vector), model)

        def loss(v, xp):
            return site_loss([xp.asarray(value, float) for value in site_values(plan, rebuild(v))], xp)

        vector = np.asarray(vector, float)
        # A step that float16 holds exactly at these sizes.
        differences = [(loss(vector + h, np) - loss(vector - h, np)) * 128 for h in np.eye(vector.size) / 256]
        np.testing.assert_allclose(jax.grad(loss)(vector, jnp), differences, atol=0.03)


def test_flatten_has_done_with_a_numpy_gradient_when_it_returns():
    gradient = np.empty(1 << 18, np.float32)
    _, rebuild = sn.destructure([jnp.ones(len(gradient))])
    for _ in range(20):
        gradient[:] = 1
        vector = rebuild.flatten([gradient])
        gradient[::-1] = 2
        assert vector.max() == 1
