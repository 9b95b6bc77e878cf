"""On a CPU, the arithmetic that ends a step is one native routine. That must never change its result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from tests.models import assert_same, normal

SHAPES = {"a": (3, 4), "b": (3, 4), "bias": (4,), "scalar": (), "empty": (0, 2), "large": (370, 370), "wide": (5, 45)}
LABELS = {name: "slow" if name in ("a", "bias") else "fast" for name in SHAPES}


def coupled(updates, _):
    """Mixes arrays of one shape, and scales by a number that only one array has."""
    return updates | {"a": updates["a"] + updates["b"], "b": updates["b"] * updates["scalar"]}


def squashed(update, _, rounds=30):
    """Each round uses the last one twice."""
    for _ in range(rounds):
        update = update / (1 + abs(update) / 30)
    return update


def by_rows(update, _):
    """Sums of rows that depend on one another, and in a square array one that is spread along the other axis."""
    if update.ndim != 2:
        return update
    centred = update - update.mean(1, keepdims=True)
    scaled = centred / (1 + jnp.linalg.norm(centred, axis=1, keepdims=True))
    return scaled + update.mean(1)[None] if update.shape[0] == update.shape[1] else scaled


OPTIMIZERS = {
    "adam": lambda: optax.adam(0.05),
    "masked decay": lambda: optax.adamw(0.05, weight_decay=1.0, mask={name: name == "a" for name in SHAPES}),
    "global clip": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9)),
    "trust ratio": lambda: optax.lamb(0.05),
    "two rates": lambda: optax.multi_transform({"slow": optax.sgd(0.01), "fast": optax.sgd(0.1)}, LABELS),
    "half moments": lambda: optax.adam(0.05, mu_dtype=jnp.bfloat16),
    "noise": lambda: optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0)), optax.sgd(0.1)),
    "coupled": lambda: optax.chain(optax.stateless(coupled), optax.sgd(0.1)),
    "signs": lambda: optax.lion(0.05),
    "running maximum": lambda: optax.amsgrad(0.05),
    "clipped": lambda: optax.chain(optax.clip(0.5), optax.rmsprop(0.05)),
    "iterated": lambda: optax.chain(optax.stateless_with_tree_map(squashed), optax.sgd(0.1)),
    "long chain": lambda: optax.chain(optax.stateless_with_tree_map(lambda u, p: squashed(u, p, 400)), optax.sgd(0.1)),
    "factored": lambda: optax.adafactor(0.05, min_dim_size_to_factor=2),
    "by rows": lambda: optax.chain(optax.scale_by_adam(), optax.stateless_with_tree_map(by_rows), optax.sgd(0.1)),
    "adagrad": lambda: optax.adagrad(0.05),
    "rectified": lambda: optax.radam(0.05),
    "skipping": lambda: optax.chain(optax.zero_nans(), optax.adabelief(0.05)),
    "accumulated": lambda: optax.MultiSteps(optax.adam(0.05), 2),
}


def loss(model):
    return sum(jnp.sum(jnp.cos((1 + number) * array)) for number, array in enumerate(jax.tree.leaves(model)))


QUICK = ("adam", "global clip", "coupled", "by rows")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in OPTIMIZERS])
def test_steps_equal_those_of_plain_optax(name):
    model = {key: normal(*shape, seed=seed) for seed, (key, shape) in enumerate(SHAPES.items())}
    optimizer = OPTIMIZERS[name]()
    trainer, state = sn.Trainer(loss, model, optimizer), optimizer.init(model)

    @jax.jit
    def by_hand(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, updates), state

    for _ in range(2):
        trainer.step()
        model, state = by_hand(model, state)
    assert_same(trainer.model, model, rtol=1e-4, atol=1e-5)


def test_each_array_keeps_its_dtype():
    model = {"a": jnp.ones(2), "b": jnp.ones(3), "half": jnp.ones(2, jnp.bfloat16), "z": jnp.ones(2, jnp.complex64)}
    trainer = sn.Trainer(lambda m: sum(a.real.astype(float).sum() for a in m.values()), model, optax.sgd(0.25))
    trainer.step()
    assert_same(trainer.model, jax.tree.map(lambda array: 0.75 * array, model))


def test_gradients_that_are_one_array_or_the_weights_themselves():
    model = {"a": normal(40, 9), "b": normal(40, 9, seed=1), "c": normal(40, 9, seed=2)}
    trainer = sn.Trainer(lambda m: jnp.sin(m["a"] + m["b"]).sum() + (m["c"] ** 2).sum() / 2, model, optax.sgd(0.25))
    trainer.step()
    slope = np.cos(model["a"] + model["b"])
    assert_same(
        trainer.model, {"a": model["a"] - slope / 4, "b": model["b"] - slope / 4, "c": 0.75 * model["c"]}, atol=1e-6
    )


@pytest.mark.parametrize("spoilt", ["first", "last"])
def test_one_bad_gradient_keeps_every_array(spoilt):
    model = {"first": jnp.ones(2), "middle": jnp.ones(3), "last": jnp.ones(2)} | {spoilt: jnp.array([1.0, 0.0])}
    trainer = sn.Trainer(lambda m: sum(jnp.sqrt(a).sum() for a in m.values()), model, optax.adam(0.1))
    with pytest.raises(sn.NonFiniteError):
        trainer.step()
    np.testing.assert_array_equal(np.hstack(jax.tree.leaves(trainer.model)), np.hstack(jax.tree.leaves(model)))


class UnitRows(sn.Module):
    """Its gains have one value for each row, and it uses its weight twice."""

    def __init__(self, weight, gains):
        self.weight, self.gains = sn.Param(weight), sn.Param(gains)

    def after_step(self):
        self.weight.value = unit_rows(self.weight.value)


def unit_rows(matrix):
    return matrix / jnp.linalg.norm(matrix, axis=1, keepdims=True)


def tied_loss(weight, gains, x):
    return jnp.mean((jnp.tanh(x @ (gains[:, None] * weight).T) @ weight - x) ** 2)


@pytest.mark.parametrize("shape", [(33, 33), pytest.param((2, 32), marks=pytest.mark.slow), (1300, 1000)])
def test_a_constraint_on_rows_equals_the_same_in_plain_optax(shape):
    arrays, x, optimizer = (normal(*shape), normal(shape[0], seed=1)), normal(4, shape[1], seed=2), optax.sgd(0.1, 0.9)
    trainer = sn.Trainer(lambda m, x: tied_loss(m.weight.value, m.gains.value, x), UnitRows(*arrays), optimizer)

    @jax.jit
    def by_hand(arrays, state):
        updates, state = optimizer.update(jax.grad(tied_loss, (0, 1))(*arrays, x), state)
        weight, gains = optax.apply_updates(arrays, updates)
        return (unit_rows(weight), gains), state

    state = optimizer.init(arrays)
    for _ in range(2):
        trainer.step(x)
        arrays, state = by_hand(arrays, state)
    assert_same((trainer.model.weight.value, trainer.model.gains.value), arrays, rtol=1e-3, atol=1e-5)


def test_a_constraint_that_gives_nan_keeps_the_old_rows():
    weight = jnp.full((3, 40), 2.0).at[1].set(1.0)
    trainer = sn.Trainer(lambda m: m.weight.value.sum(), UnitRows(weight, jnp.ones(3)), optax.sgd(1.0))
    with pytest.raises(sn.NonFiniteError, match="update"):
        trainer.step()
    np.testing.assert_array_equal(trainer.model.weight.value, weight)


def test_a_constraint_that_fills_a_parameter_with_one_number():
    class Level(sn.Module):
        def __init__(self):
            self.values = sn.Param(jnp.arange(4.0))

        def after_step(self):
            self.values.value = jnp.full_like(self.values.value, self.values.value.mean())

    trainer = sn.Trainer(lambda m: m.values.value.sum(), Level(), optax.sgd(0.5))
    trainer.step()
    np.testing.assert_array_equal(trainer.model.values.value, np.ones(4))


def test_a_sum_over_empty_rows():
    trainer = sn.Trainer(lambda a, x: (a[:, None] * x).sum() + (a**2).sum(), jnp.ones(4), optax.sgd(0.25))
    trainer.step(jnp.ones((4, 0)))
    np.testing.assert_array_equal(trainer.model, np.full(4, 0.5))


def test_the_two_zeros_are_told_apart():
    against_the_sign = optax.stateless(lambda u, _: jnp.clip(1 / jnp.where(u > 0, -0.0, 0.0), -1, 1))
    trainer = sn.Trainer(lambda a: (a**2).sum(), jnp.array([3.0, -3.0]), against_the_sign)
    trainer.step()
    np.testing.assert_array_equal(trainer.model, [2, -2])
