import collections

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from tests.models import Counter, import_nnx, normal, tied_autoencoder

ONE, TWO = jnp.ones(1), jnp.full(1, 2.0)


def test_fmap_calls_once_per_parameter_and_skips_state():
    paths = []
    model = sn.fmap_with_path(lambda path, a: paths.append(path) or a + 1, (tied_autoencoder(), Counter()))
    assert paths == ["[0].layers[0].weight", "[0].layers[0].bias", "[0].layers[1].bias", "[1].gain"]
    assert (float(model[1].calls), model[1].gain.tolist(), len(sn.ties(model))) == (0, [3], 1)


def test_fmap_passes_none_for_a_missing_leaf_or_branch():
    tree = {"a": ONE, "b": (TWO, ONE + 2), "c": ONE + 3}
    result = sn.fmap(lambda x, y: x if y is None else x + y, tree, {"a": None, "b": None, "c": TWO})
    assert [leaf.item() for leaf in jax.tree.leaves(result)] == [1, 2, 3, 6]


@pytest.mark.parametrize(("others", "total"), [((ONE, TWO, ONE), 4), ((TWO, TWO, TWO), 6), ((None, TWO, ONE), 3)])
def test_merge_adds_every_site_of_a_tie(others, total):
    result = sn.fmap(lambda _, other: other, (ONE, ONE, ONE), others, merge="sum")
    assert result[0] is result[2]
    assert result[0] == total


def test_no_site_is_dropped_in_silence():
    for others in ((ONE, TWO), (None, TWO)):
        with pytest.raises(sn.TieError, match="merge='sum'"):
            sn.fmap(jnp.add, (ONE, ONE), others)
    with pytest.raises(ValueError, match="array at bias"):
        sn.fmap(jnp.add, sn.Dense(1, 1, bias=False), sn.Dense(1, 1))
    with pytest.raises(ValueError, match="b is in the first tree"):
        sn.fmap(jnp.add, {"a": ONE, "b": TWO}, {"a": ONE})


def test_merge_undoes_views_and_counts_a_structural_tie_once():
    model = tied_autoencoder()
    weight = model[0].weight.value
    for other, expected in ((sn.untie(model), 2 * weight), (model, weight)):
        np.testing.assert_array_equal(sn.fmap(lambda _, o: o, model, other, merge="sum")[0].weight, expected)


def dictionary():
    w = normal(3, 3)
    return {"a": w, "b": w, "steps": jnp.arange(2), "act": jnp.tanh}, lambda m, x: m["act"](x @ m["a"]) @ m["b"], 9


def named_tuple():
    w = normal(3, 3)
    return collections.namedtuple("Pair", "first second")(w, w), lambda m, x: jnp.tanh(x @ m.first) @ m.second, 9


def equinox_module():
    mlp = eqx.nn.MLP(3, 3, 3, 1, jnp.tanh, key=jax.random.key(0))
    return eqx.tree_at(lambda m: m.layers[1].weight, mlp, mlp.layers[0].weight), lambda m, x: jax.vmap(m)(x), 15


def linen_parameters():
    network = flax.linen.Sequential([flax.linen.Dense(3), jnp.tanh, flax.linen.Dense(3)])
    variables = network.init(jax.random.key(0), jnp.ones((1, 3)))
    variables["params"]["layers_2"]["kernel"] = variables["params"]["layers_0"]["kernel"]
    return variables, network.apply, 15


def nnx_module():
    nnx = import_nnx()
    first, second = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(1))
    second.kernel = first.kernel
    return nnx.Sequential(first, jnp.tanh, second), lambda m, x: m(x), 15


@pytest.mark.parametrize("build", [dictionary, named_tuple, equinox_module, linen_parameters, nnx_module])
def test_other_peoples_models(build, tmp_path):
    model, call, size = build()
    x, groups = normal(8, 3, seed=1), sn.ties(model)

    def loss(m):
        return jnp.mean((call(m, x) - x) ** 2)

    vector, rebuild = sn.destructure(model)
    gradient = rebuild.flatten(sn.gradient(loss, model))
    direction = normal(size, seed=2) / 1000
    assert (vector.size, len(groups)) == (size, 1)
    change = (loss(rebuild(vector + direction)) - loss(rebuild(vector - direction))) / 2
    np.testing.assert_allclose(gradient @ direction, change, rtol=0.01)

    # Clipping sees a tie once, after its gradients have been summed.
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0))
    trainer = sn.Trainer(loss, model, optimizer)
    trainer.step()
    expected = vector - 0.01 * gradient / jnp.linalg.norm(gradient)
    np.testing.assert_allclose(rebuild.flatten(trainer.model), expected, atol=1e-6)

    adopted = sn.Adopt(model)
    assert list(sn.params(adopted)) == list(sn.params(model))
    plain = jax.jit(jax.grad(lambda m: loss(m.tree), allow_int=True))(adopted)
    np.testing.assert_allclose(sn.destructure(plain)[0], gradient, atol=1e-5)

    sn.save(tmp_path / "model", trainer.model)
    loaded = sn.load(tmp_path / "model", like=model)
    np.testing.assert_array_equal(rebuild.flatten(loaded), rebuild.flatten(trainer.model))
    minimum = sn.minimize(loss, model, options={"maxiter": 5})
    assert minimum.loss < loss(model)
    moved = sn.to(sn.fmap(jnp.negative, model), "cpu:1", jnp.bfloat16)
    for result in (trainer.model, loaded, minimum.model, moved, jax.device_put(adopted).tree):
        assert (type(result), sn.ties(result)) == (type(model), groups)


def test_where_narrows_the_parameters_of_a_plain_tree():
    tree = {"params": {"w": ONE}, "batch_stats": {"mean": TWO}}
    assert sn.destructure(tree, where="['params']")[0].tolist() == [1]
    assert list(sn.params(sn.Adopt(tree, where="params"))) == list(sn.params(sn.freeze(tree, "batch_stats")))
    trainer = sn.Trainer(lambda m: sum(jax.tree.leaves(m)).sum(), tree, optax.sgd(1.0), where="params")
    trainer.step()
    assert (trainer.model["params"]["w"], trainer.model["batch_stats"]["mean"]) == (0, 2)


def nnx_scalar():
    nnx = import_nnx()
    return nnx, nnx.Dict(w=nnx.Param(jnp.ones(())))


def stepped(tree):
    """After one step of SGD on 3a + 13b, from a = b = 1."""

    def loss(m):
        a, b = (part.tree if isinstance(part, sn.Adopt) else part for part in (m["a"], m["b"]))
        return 3 * a.w[...] + 13 * b.w[...]

    result = sn.train(loss, tree, [()], optax.sgd(0.1)).model
    return [round(float(value), 5) for value in sn.params(result).values()], result


@pytest.mark.parametrize("hold", [dict, lambda **parts: sn.Group(**{k: sn.Adopt(v) for k, v in parts.items()})])
def test_nnx_shares_by_the_variable_and_not_by_the_array(hold):
    nnx, a = nnx_scalar()
    assert stepped(hold(a=a, b=nnx.clone(a)))[0] == [0.7, -0.3]
    assert stepped(hold(a=a, b=nnx.Dict(w=a.w)))[0] == [-0.6]


def test_a_shared_nnx_variable_comes_back_as_one_variable():
    nnx, a = nnx_scalar()
    result = stepped({"a": a, "b": nnx.Dict(w=a.w)})[1]
    assert result["a"].w is result["b"].w


def test_surgery_on_nnx_goes_by_the_variable():
    nnx, a = nnx_scalar()
    apart, tied = {"a": a, "b": nnx.clone(a)}, {"a": a, "b": a}
    for tree in (sn.tie(apart, "a", "b"), sn.replace(apart, "b", a), sn.replace(tied, "a.w.value", jnp.ones(()))):
        assert tree["a"].w is tree["b"].w
        assert stepped(tree)[0] == [-0.6]
    for tree in (sn.untie(tied), sn.replace(tied, "b", nnx.clone(a)), sn.replace(apart, "a.w.value", jnp.ones(()))):
        assert stepped(tree)[0] == [0.7, -0.3]


def test_only_nnx_params_are_trained():
    nnx = import_nnx()
    model = nnx.Dict(w=nnx.Param(ONE), mask=nnx.Variable(ONE), mean=nnx.BatchStat(ONE))
    result = sn.train(lambda m: (m.w * m.mask + m.mean).sum(), model, [()], optax.sgd(1.0)).model
    assert (result.w[...], result.mask[...], result.mean[...]) == (0, 1, 1)


def test_a_layer_that_equinox_shares_is_trained_once():
    pair = ({"w": ONE}, {"w": 2 * ONE})
    shared = eqx.nn.Shared(pair, lambda parts: parts[1]["w"], lambda parts: parts[0]["w"])
    result = sn.train(lambda m: (3 * m()[0]["w"] + 13 * m()[1]["w"]).sum(), shared, [()], optax.sgd(0.1)).model
    np.testing.assert_allclose([part["w"][0] for part in result()], [-0.6, -0.6], rtol=1e-6)
