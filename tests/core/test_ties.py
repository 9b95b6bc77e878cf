import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given

import sennit as sn
from sennit.core import traversal
from tests.models import (
    VIEWS,
    assert_same,
    hand_tied_values,
    normal,
    param,
    planned_model,
    reconstruction,
    site_loss,
    site_plans,
    site_values,
    tied_autoencoder,
    tied_halves,
)

TIE = [["layers[0].weight", "layers[1].weight"]]


@pytest.mark.parametrize("way", ["before tying", "after tying", "each half"])
def test_a_transposed_tie_trains_on_a_device_like_one_matrix(way, device):
    encoder, decoder = tied_halves()
    if way == "before tying":
        moved = sn.to(encoder, device)
        model = sn.Chain(moved, sn.Dense.from_weights(moved.weight.T))
    elif way == "after tying":
        model = sn.to(sn.Chain(encoder, decoder), device)
    else:
        model = sn.Chain(sn.to(encoder, device), sn.to(decoder, device))
    batches, optimizer, calls = [normal(4, 10, seed=seed) for seed in range(6)], optax.adam(0.01), []

    result = sn.train(reconstruction, model, batches, optimizer, callbacks=[sn.throttle(calls.append, 1000)])

    def by_hand(p, x):
        return jnp.mean((jax.nn.relu(x @ p[0] + p[1][None]) @ p[0].T + p[2][None] - x) ** 2)

    expected, losses = (encoder.weight.value, jnp.zeros(5), jnp.zeros(10)), []
    state = optimizer.init(expected)
    for x in batches:
        loss, gradient = jax.jit(jax.value_and_grad(by_hand))(expected, x)
        updates, state = optimizer.update(gradient, state)
        expected, losses = optax.apply_updates(expected, updates), [*losses, loss]
    trained = result.model
    assert len(calls) == 1
    assert sn.destructure(trained)[0].size == 65
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(trained))
    np.testing.assert_array_equal(trained[1].weight, np.asarray(trained[0].weight).T)
    np.testing.assert_allclose(result.losses, losses, rtol=1e-5)
    assert_same(tuple(jax.tree.leaves(trained)), expected, atol=1e-6)


def test_plain_jit_and_optax_keep_a_tie():
    shared, optimizer = param(1, 2), optax.sgd(0.1)

    @jax.jit
    def step(model):
        gradient = jax.grad(lambda m: 3 * jnp.sum(m.a) + 13 * jnp.sum(m.b))(model)
        return optax.apply_updates(model, optimizer.update(gradient, optimizer.init(model))[0])

    model = step(sn.Group(a=shared, b=shared))
    assert model.a is model.b
    np.testing.assert_allclose(model.a, [-0.6, 0.4], atol=1e-6)


def test_one_adam_step_moves_a_transposed_tie_once_and_a_cast_keeps_it():
    weight = sn.Param(jnp.ones((2, 3)))
    trainer = sn.Trainer(lambda m: m.a.sum() + m.b.sum(), sn.Group(a=weight, b=weight.T), optax.adam(0.1))
    trainer.step()
    np.testing.assert_allclose(trainer.model.b, np.full((3, 2), 0.9), rtol=1e-5)
    assert sn.ties(sn.f16(trainer.model)) == [["a", "b"]]


@pytest.mark.parametrize(
    "through",
    [
        jax.jit(lambda m: m),
        jax.device_put,
        lambda m: jax.eval_shape(lambda m: m, m),
        copy.copy,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        sn.clone,
        lambda m: sn.fmap(lambda a: a, m),
    ],
)
def test_a_shared_submodule_stays_shared_but_the_copy_is_new(through):
    layer = sn.Dense(2, 2, jax.nn.relu)
    model = sn.Group(a=layer, b=layer)
    result = through(model)
    assert result.a is result.b
    assert jax.tree.structure(result) == jax.tree.structure(model)
    assert len(jax.tree.leaves(sn.Group(old=model, new=result))) == 4


def test_jit_does_not_hand_back_an_old_identity():
    identity = jax.jit(lambda m: m)
    assert sn.ties(sn.Chain(identity(sn.Dense(2, 2)), identity(sn.Dense(2, 2)))) == []


def test_equal_values_are_never_a_tie():
    array = jnp.ones(2)
    assert sn.ties(sn.Group(a=sn.Param(array), b=sn.Param(array))) == []
    assert sn.ties(sn.fmap(lambda _: array, {"a": jnp.ones(2), "b": jnp.ones(2)})) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: sn.to(m, "cpu:1"), "cpu:1"),
        (sn.f16, "float16"),
        (lambda m: sn.f32(sn.f16(m)), "rounded to float16"),
        (sn.freeze, "frozen"),
    ],
)
def test_one_parameter_in_two_forms_is_refused_but_in_one_new_form_stays_tied(change, words):
    encoder, decoder = tied_halves()
    with pytest.raises(sn.TieError, match=rf"layers\[0\].weight and .*layers\[1\].weight.*{words}.*sn.clone"):
        sn.Chain(change(encoder), decoder)
    assert sn.ties(sn.Chain(change(encoder), change(decoder))) == TIE


def test_an_ensemble_keeps_its_stack_axis_first():
    def build(key):
        encoder = sn.Dense(10, 5, jax.nn.relu, key=key)
        return sn.Chain(encoder, encoder.transposed())

    keys, x = jax.random.split(jax.random.key(1), 3), normal(2, 10)
    ensemble = jax.vmap(build)(keys)
    assert ensemble[1].weight.shape == ensemble[1].weight.value.shape == (3, 5, 10)
    np.testing.assert_allclose(jax.vmap(lambda m: m(x))(ensemble)[2], build(keys[2])(x), atol=1e-5)


@pytest.mark.slow
@given(site_plans)
def test_gradients_of_random_tied_models_match_a_hand_tied_function(plan):
    arrays = [normal(2, 3, seed=seed) for seed in range(3)]
    model = planned_model(plan, [sn.Param(array) for array in arrays])
    expected = hand_tied_values(plan, jax.grad(lambda a: site_loss(hand_tied_values(plan, a)))(arrays))
    assert len(jax.tree.leaves(model)) == len({which for which, _, _ in plan})
    for differentiate in (sn.gradient, lambda f, m: jax.jit(jax.grad(f))(m)):
        gradient = differentiate(lambda m: site_loss(site_values(plan, m)), model)
        assert_same(site_values(plan, gradient), expected, atol=1e-4)


@pytest.mark.parametrize(("view", "by_hand"), VIEWS)
def test_views_of_a_sparse_parameter(view, by_hand):
    from jax.experimental.sparse import BCOO

    dense = jnp.array([[1.0, 0, 2], [0, 3, 0]])
    np.testing.assert_array_equal(view(sn.Param(BCOO.fromdense(dense, nse=5))).value.todense(), by_hand(dense))


def test_tie_and_untie():
    model = sn.Chain(sn.Dense(10, 5), sn.Dense(5, 10))
    tied = sn.tie(model, "layers[0].weight", "layers[1].weight", view=lambda w: w.T)
    untied = sn.untie(tied)
    assert (sn.ties(model), sn.ties(tied), sn.ties(untied)) == ([], TIE, [])
    np.testing.assert_array_equal(untied[1].weight, model[0].weight.value.T)
    with pytest.raises(ValueError, match=r"\(5, 10\).*\(10, 5\)"):
        sn.tie(model, "layers[0].weight", "layers[1].weight")
    with pytest.raises(sn.TieError, match="tied view"):
        sn.tie(model, "layers[0].weight", "layers[1].weight", view=jnp.transpose)


def test_tie_joins_subtrees_and_plain_arrays():
    tied = sn.tie(sn.Group(a=sn.Dense(2, 2), b=sn.Dense(2, 2)), "a", "b")
    assert sn.ties(tied) == [["a.weight", "b.weight"], ["a.bias", "b.bias"]]
    plain = sn.tie({"a": jnp.ones(2), "b": jnp.zeros(2)}, "a", "b")
    assert plain["a"] is plain["b"]
    turned = sn.tie({"a": normal(2, 3), "b": jnp.zeros((3, 2))}, "a", "b", view=lambda w: w.T)
    assert sn.ties(turned) == [["a", "b"]]


def test_replacing_a_tied_parameter_keeps_the_tie():
    new = normal(5, 10)
    model = sn.replace(tied_autoencoder(), "layers[1].weight", sn.Param(new))
    assert sn.ties(model) == TIE
    np.testing.assert_array_equal(model[0].weight, new.T)
    with pytest.raises(TypeError, match=r"sn.Param\(w\)"):
        sn.replace(model, "layers[1].weight", new)
    with pytest.raises(ValueError, match=r"nearest are: layers\[1\].weight"):
        sn.replace(model, "layers[1].wieght", None)


def test_freezing_one_site_freezes_the_tie_and_a_prefix_must_match():
    model = sn.freeze(tied_autoencoder(), "layers[1].weight")
    assert list(sn.params(model)) == ["layers[0].bias", "layers[1].bias"]
    assert len(sn.params(sn.thaw(model, lambda path: path.endswith("weight")))) == 3
    with pytest.raises(ValueError, match="matches nothing"):
        sn.freeze(model, "layers[0].wei")


def test_turning_one_site_of_a_tie_leaves_the_other():
    weight = sn.Param(normal(2, 2))
    model = sn.tie(sn.Group(a=weight, b=weight), "a", "b", view=lambda w: w.T)
    assert_same([model.a.value, model.b.value], [weight.value, weight.value.T])


def nested_tie():
    encoder = sn.Dense(4, 2)
    return sn.Chain(sn.Chain(encoder, sn.Dropout(0.5)), encoder.transposed())


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda part: sn.replace(part, "layers[0]", sn.Group(base=part[0], extra=param(1))), "layers[0].base.weight"),
        (lambda part: sn.replace(part, "layers[0].bias", None), "layers[0].weight"),
        (lambda part: sn.trainmode(sn.replace(part, "layers[1]", jnp.tanh)), "layers[0].weight"),
        (lambda part: jax.tree.map(lambda array: array, part), "layers[0].weight"),
    ],
)
def test_a_part_that_is_edited_and_put_back_keeps_its_tie_to_the_rest(change, path):
    model = nested_tie()
    assert sn.ties(sn.replace(model, "layers[0]", change(model[0]))) == [[f"layers[0].{path}", "layers[1].weight"]]


def test_a_part_whose_tied_values_were_changed_is_refused_and_a_new_part_is_not():
    model = nested_tie()
    with pytest.raises(sn.TieError, match=r"layers\[0\].layers\[0\].weight was tied to layers\[1\].weight"):
        sn.replace(model, "layers[0]", sn.fmap(jnp.negative, model[0]))
    for new in (sn.Dense(2, 4), sn.clone(model[1]), sn.Dense.from_weights(sn.Param(model[1].weight.value))):
        assert sn.ties(sn.replace(model, "layers[1]", new)) == []


def test_tie_builds_the_model_once_however_many_sites_it_joins(monkeypatch):
    model, builds, build = sn.Group(parts=[param(n) for n in range(50)]), [], vars(traversal.Flat)["build"]
    monkeypatch.setattr(
        traversal.Flat, "build", lambda flat, *args: builds.append(1) or build.__get__(flat, type(flat))(*args)
    )
    tied = sn.tie(model, "parts[7]", *[f"parts[{n}]" for n in range(50)])
    assert (len(builds), len(sn.ties(tied)[0]), tied.parts[49].tolist()) == (1, 50, [7])


def test_a_layer_that_several_replacements_put_in_is_tied():
    shared, first = sn.Dense(1, 1, bias=False), sn.Dense(1, 1, bias=False)
    model = sn.Group(a=None, b=None, c=None, d=first, e=None)
    for path, part in {"a": shared, "b": sn.clone(shared), "c": sn.Chain(shared), "e": first}.items():
        model = sn.replace(model, path, part)
    assert sn.ties(model) == [["a.weight", "c.layers[0].weight"], ["d.weight", "e.weight"]]
    assert not sn.ties([sn.replace(model, "a", None).b, model.b])


def test_a_frozen_tree_does_not_follow_a_numpy_array():
    array = np.ones(2, np.float32)
    frozen = sn.freeze({"w": array})
    array[:] = 5
    assert frozen["w"].value.tolist() == [1, 1]
