"""Every optimiser that Optax exports takes the steps that it takes in a plain loop."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import sennit as sn
from tests.models import assert_same, normal, reconstruction, tied_autoencoder

X = normal(4, 3, seed=2)


def start():
    return {"b": normal(3, seed=1), "w": normal(3, 3)}


def loss(model, x):
    return jnp.mean((jnp.tanh(x @ model["w"] + model["b"][None]) - x) ** 2)


def exported():
    """Each function of Optax that makes a whole optimiser from at most a rate."""
    for module in (optax, contrib):
        for name, make in inspect.getmembers(module, inspect.isfunction):
            parameters = inspect.signature(make).parameters
            required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
            is_whole = make.__module__.endswith(".alias") or (module is contrib and "learning_rate" in parameters)
            if is_whole and required <= {"learning_rate"} and not name.startswith("scale_by"):
                given = {"key": 0} if "key" in parameters else {}
                given |= {"learning_rate": 0.05} if "learning_rate" in parameters and name != "lbfgs" else {}
                yield name, lambda make=make, given=given: make(**given)


def plateau():
    return optax.chain(optax.adam(0.05), contrib.reduce_on_plateau(patience=1, rtol=0.9))


def sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05)), **options)


def lookahead():
    return optax.lookahead(optax.adam(0.05), 2, 0.5)


OPTIMIZERS = dict(exported()) | {
    "dpsgd": lambda: contrib.dpsgd(0.1, l2_norm_clip=0.5, noise_multiplier=0.3, key=0),
    "sam": sam,
    "opaque sam in a chain": lambda: optax.chain(optax.clip(1.0), sam(opaque_mode=True)),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0), s_init=0.1),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(0.05)),
    "accumulated plateau": lambda: optax.MultiSteps(plateau(), 2),
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 10)),
    "flattened": lambda: optax.flatten(optax.adam(0.05)),
    "lookahead": lookahead,
    "lookahead in a chain": lambda: optax.chain(optax.clip(0.1), optax.trace(0.5), lookahead(), optax.scale(0.5)),
    "lookahead accumulated": lambda: optax.MultiSteps(lookahead(), 2),
}
QUICK = {"sophia", "opaque sam in a chain", "lookahead in a chain"}


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def plain_loop(name, optimizer, steps=4):
    """What Optax's documentation asks of the caller of each optimiser."""

    def objective(model):
        return loss(model, X)

    @jax.jit
    def step(params, state):
        model = params.fast if "lookahead" in name else params
        value, gradient = jax.value_and_grad(objective)(model)
        extra = {}
        if name == "dpsgd":
            gradient = jax.vmap(jax.grad(loss), (None, 0))(model, X[:, None])
        elif name == "sophia":
            extra = {"obj_fn": objective}
        elif "opaque" in name:
            extra = {"grad_fn": lambda model, _: jax.grad(objective)(model)}
        elif name in ("lbfgs", "backtracking"):
            extra = {"value": value, "grad": gradient, "value_fn": objective}
        elif name in ("polyak_sgd", "momo", "momo_adam", "accumulated plateau"):
            extra = {"value": value}
        updates, state = optimizer.update(gradient, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(start()) if "lookahead" in name else start()
    state = optimizer.init(start())
    for _ in range(steps):
        params, state = step(params, state)
    return params.fast if "lookahead" in name else params


def test_the_search_finds_the_optimisers():
    assert {"adam", "lbfgs", "polyak_sgd", "noisy_sgd", "sophia", "muon", "prodigy", "dog"} < OPTIMIZERS.keys()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", cases(OPTIMIZERS, QUICK))
def test_train_takes_the_steps_of_plain_optax(name):
    found = sn.train(loss, start(), [X] * 4, OPTIMIZERS[name]()).model
    assert_same(found, plain_loop(name, OPTIMIZERS[name]()), rtol=1e-4, atol=1e-5)
    assert (found["w"] != start()["w"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", cases(["sophia", "dpsgd", "opaque sam in a chain", "accumulated plateau", "lbfgs"], {"accumulated plateau"})
)
def test_trainable_only_hands_on_what_an_optimiser_needs(name):
    expected, optimizer = plain_loop(name, OPTIMIZERS[name]()), sn.trainable_only(OPTIMIZERS[name]())
    assert_same(plain_loop(name, optimizer), expected, rtol=1e-4, atol=1e-5)
    assert_same(sn.train(loss, start(), [X] * 4, optimizer).model, expected, rtol=1e-4, atol=1e-5)


def test_dpsgd_clips_each_example_and_resumes(tmp_path):
    # The examples' gradients are 3, 0.5 and -8, which are clipped to 1, 0.5 and -1.
    data, optimizer = [np.float32([3, 0.5, -8])], contrib.dpsgd(6.0, 1.0, 0.0, key=0)
    for steps in (1, 2):
        saving = sn.Checkpoint(tmp_path / "run", resume=True)
        result = sn.train(
            lambda m, x: (m["w"] * x).mean(), {"w": jnp.zeros(())}, data, optimizer, steps=steps, callbacks=saving
        )
        assert result.model["w"] == pytest.approx(-steps)


@pytest.mark.slow
def test_dpsgd_without_noise_or_clipping_is_sgd_on_a_tied_model():
    model, x = sn.freeze(tied_autoencoder(), "layers[0].bias"), normal(5, 10)
    private, plain = contrib.dpsgd(0.1, 1e9, 0.0, key=0), optax.sgd(0.1)
    assert_same(*(sn.train(reconstruction, model, [x], each).model for each in (private, plain)), atol=1e-6)


@pytest.mark.slow
def test_trainable_only_takes_each_examples_gradient_of_a_weight_that_is_first_used_transposed():
    weight = sn.Param(normal(3, 3))
    model = sn.Group(first=weight.T, second=weight, frozen=sn.freeze(sn.Param(1.0)))

    def loss(model, x):
        return jnp.mean(jnp.tanh(x @ model.first) @ model.second * model.frozen)

    optimizer = sn.trainable_only(contrib.dpsgd(1.0, 1e9, 0.0, key=0))
    gradients = jax.vmap(jax.grad(loss), (None, 0))(model, X[:, None])
    updates, _ = optimizer.update(gradients, optimizer.init(model), model)
    assert_same(updates, sn.fmap(jnp.negative, sn.gradient(loss, model, X)), atol=1e-6)


@pytest.mark.slow
def test_dpsgd_draws_noise_and_a_dropout_mask_for_each_example():
    def loss(model, x, *, key):
        return (model.dropout(x) * model.masked).mean() + model.noisy * jax.random.bernoulli(key)

    model = sn.Group(dropout=sn.Dropout(0.5), masked=sn.Param(0.0), noisy=sn.Param(0.0))
    trained = sn.train(loss, model, [np.ones(400, np.float32)], contrib.dpsgd(1.0, 1e9, 0.0, key=0)).model
    # With one draw for all, these would be 0 or -2, and 0 or -1.
    assert (float(trained.masked), float(trained.noisy)) == pytest.approx((-1, -0.5), abs=0.2)


def test_what_dpsgd_cannot_keep_private_is_refused():
    private = contrib.dpsgd(0.1, 1.0, 1.0, key=0)
    with pytest.raises(ValueError, match="running_mean is written from the whole batch"):
        sn.train(reconstruction, sn.BatchNorm(3), [X], private)
    with pytest.raises(ValueError, match="must share their first axis"):
        sn.train(lambda m, x, scale: scale * loss(m, x), start(), [(X, 2.0)], private)
    partly = optax.partition({"w": private, "b": optax.sgd(0.1)}, {"w": "w", "b": "b"})
    with pytest.raises(ValueError, match="must come first, and get every gradient"):
        sn.train(loss, start(), [X], partly)


def test_lookahead_where_optax_cannot_run_it_is_answered_with_the_way_that_works():
    with pytest.raises(Exception, match="Put those inside it"):
        sn.train(loss, start(), [X], optax.chain(optax.add_decayed_weights(0.1), lookahead()))
    with pytest.raises(ValueError, match="Put trainable_only inside lookahead"):
        sn.trainable_only(lookahead()).init(start())
