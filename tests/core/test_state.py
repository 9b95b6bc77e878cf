"""Writes to `State` reach the running model, whatever copies and transformations lie in between, or raise."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sennit as sn
from tests.models import Counter, normal, slow_except

X = normal(8, 3) + 2
ROWS = jnp.ones((3, 64))

COPIES = {
    "cast": sn.bf16,
    "moved": sn.cpu,
    "mapped": lambda m: sn.fmap(lambda a: a.astype(jnp.bfloat16), m),
    "mapped by JAX": lambda m: jax.tree.map(lambda a: a * 1, m),
    "replaced": lambda m: sn.replace(m, "training", True),
    "rebuilt": lambda m: (lambda vector, rebuild: rebuild(vector))(*sn.destructure(m)),
    "frozen and cast": lambda m: sn.f32(sn.f16(sn.freeze(m))),
}
# Each calls `f` on the rows of an array, and stacks the results.
TRANSFORMATIONS = {
    "scan": lambda f, rows: jax.lax.scan(lambda _, row: (None, f(row)), None, rows)[1],
    "checkpoint": lambda f, rows: jnp.stack([jax.checkpoint(f)(row) for row in rows]),
    "scan of checkpoint": lambda f, rows: jax.lax.map(jax.checkpoint(f), rows),
    "jit": lambda f, rows: jnp.stack(list(map(jax.jit(f), rows))),
    "cond": lambda f, rows: jnp.stack([jax.lax.cond(row.sum() > 0, f, jnp.negative, row) for row in rows]),
    "vmap": lambda f, rows: jax.vmap(f)(rows),
    "vmap of grad": lambda f, rows: jax.vmap(jax.grad(lambda row: (f(row) ** 2).sum()))(rows),
    "scan of vmap": lambda f, rows: jax.lax.map(jax.vmap(f), rows[:, None])[:, 0],
}


def trained(loss, model, steps=2):
    return sn.train(loss, model, [()] * steps, optax.sgd(0.0))


@pytest.mark.parametrize("way", slow_except(["cast", "mapped by JAX"], COPIES))
@pytest.mark.parametrize("call", [lambda m, x: sn.apply(m, x)[0], lambda m, x: m(x)])
def test_statistics_move_in_float32_through_a_copy(way, call):
    model = trained(lambda m: call(COPIES[way](m), X).sum(), sn.BatchNorm(3, momentum=0.5)).model
    assert model.running_mean.dtype == jnp.float32
    np.testing.assert_allclose(model.running_mean, 0.75 * X.mean(0), rtol=1e-5)


def test_a_users_state_is_counted_once_for_each_call_of_any_copy():
    def loss(m):
        half = sn.bf16(m)
        return (sn.apply(half, 1.0)[0] + m(1.0) + sn.apply(half, 1.0)[0] + sn.apply(sn.f16(m), 1.0)[0]).sum()

    assert float(trained(loss, Counter()).model.calls) == 8


def test_a_copy_keeps_its_values_while_the_model_runs_on():
    def loss(m):
        before = jax.tree.map(lambda a: a, m)
        return m(1.0).sum(), {"before": before.calls, "after": m.calls}

    metrics = trained(loss, Counter()).metrics
    assert (metrics["before"].tolist(), metrics["after"].tolist()) == ([0, 1], [1, 2])


def masks_of(run):
    """The masks of two training steps, as numbers."""

    def loss(m):
        y = run(m.drop, m.gain * ROWS)
        return y.sum(), {str(n): (row * normal(64)).sum() for n, row in enumerate(y)}

    metrics = trained(loss, sn.Group(gain=sn.Param(1.0), drop=sn.Dropout(0.5))).metrics
    return np.concatenate(list(metrics.values())).tolist()


@pytest.mark.parametrize("name", slow_except(["scan", "vmap"], TRANSFORMATIONS))
def test_dropout_draws_a_new_mask_for_each_row_and_step_under_any_transformation(name):
    masks = masks_of(lambda drop, rows: TRANSFORMATIONS[name](lambda row: sn.apply(drop, row)[0], rows))
    assert len(set(masks)) == 6


def carry_through(layer, row):
    y, layer = sn.apply(layer, row)
    return layer, y


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda drop, rows: jax.lax.scan(carry_through, drop, rows)[1],
        lambda drop, rows: jax.vmap(sn.apply, (None, 0))(drop, rows)[0],
        lambda drop, rows: jax.checkpoint(sn.apply)(drop, rows)[0],
        lambda drop, rows: jax.vmap(lambda row: jax.lax.scan(carry_through, drop, row[None])[1][0])(rows),
        lambda drop, rows: jax.lax.map(lambda row: sn.apply(sn.bf16(sn.trainmode(drop)), row)[0], rows),
    ],
)
def test_dropout_that_is_passed_as_an_argument_draws_new_masks_even_from_a_cached_trace(run):
    assert [len(set(masks_of(run))) for _ in range(2)] == [6, 6]


class Noisy(sn.Module):
    def __init__(self, transformation):
        self.gain, self.drop, self.transformation = sn.Param(1.0), sn.Dropout(0.5), transformation

    def __call__(self, rows):
        return TRANSFORMATIONS[self.transformation](lambda row: sn.apply(self.drop, self.gain * row)[0], rows).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_except(["checkpoint"], ["scan", "checkpoint", "scan of checkpoint", "vmap"]))
@pytest.mark.parametrize("wrap", slow_except([sn.Chain], [sn.Chain, sn.Remat]))
def test_the_backward_pass_sees_the_masks_of_the_forward_pass(name, wrap):
    # The loss is linear in the gain, which is 1, so the loss is its own gradient.
    model = sn.trainmode(wrap(Noisy(name)))
    result = sn.train(lambda m: m(ROWS), model, [()], optax.sgd(1.0))
    assert list(sn.params(result.model).values()) == [1 - result.loss]
    loss, gradient = jax.value_and_grad(jax.jit(lambda m: sn.apply(m, ROWS)[0]))(model)
    assert list(sn.params(gradient).values()) == [loss] == [result.loss]


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(["scan", "checkpoint", "scan of checkpoint", "jit", "cond"]), st.sampled_from(list(COPIES)))
def test_statistics_under_a_transformation_are_those_of_a_python_loop(name, way):
    batches = normal(3, 4, 3) + 2

    class Looped(sn.Module):
        def __init__(self):
            self.norm = sn.trainmode(sn.BatchNorm(3, momentum=0.5))

        def __call__(self):
            return TRANSFORMATIONS[name](lambda x: sn.apply(COPIES[way](self.norm), x)[0].astype(x.dtype), batches)

    expected = np.array([1 / 8, 1 / 4, 1 / 2]) @ np.asarray(batches).mean(1)
    np.testing.assert_allclose(jax.jit(sn.apply)(Looped())[1].norm.running_mean, expected, rtol=1e-5)


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_a_plain_loop_keeps_the_writes_of_a_scan(compile):
    class Looped(sn.Module):
        def __init__(self):
            self.counter = sn.trainmode(Counter())

        def __call__(self):
            return jax.lax.map(lambda x: sn.apply(self.counter, x)[0], jnp.ones(5))

    def loss(model):
        y, model = compile(sn.apply)(model)
        return y.sum(), model

    gradient, model = jax.grad(loss, has_aux=True)(Looped())
    assert (float(model.counter.calls), float(loss(model)[1].counter.calls)) == (5, 10)
    assert (gradient.counter.gain.tolist(), float(gradient.counter.calls)) == ([5], 0)


@pytest.mark.parametrize(
    "run",
    [
        lambda norm, xs: jax.vmap(lambda x: sn.apply(norm, x)[0])(xs),
        lambda norm, xs: jax.lax.scan(lambda layer, x: carry_through(layer, x), norm, xs)[1],
        lambda norm, xs: jax.vmap(lambda x: jax.lax.map(lambda x: sn.apply(norm, x)[0], x[None]))(xs),
    ],
)
def test_a_write_that_cannot_be_carried_out_is_refused(run):
    with pytest.raises(RuntimeError, match=r"write to the State running_(mean|var) was lost"):
        trained(lambda m: run(m, X.reshape(2, 4, 3)).sum(), sn.BatchNorm(3), steps=1)


def test_a_write_that_the_user_carries_out_is_not_refused():
    def loss(m):
        last, y = jax.lax.scan(lambda layer, x: carry_through(layer, x), m, jnp.ones((3, 1)))
        m.calls.value = last.calls
        return y.sum()

    assert float(trained(loss, Counter()).model.calls) == 6


def test_a_later_call_of_the_layer_does_not_hide_a_lost_write():
    with pytest.raises(RuntimeError, match="calls was lost"):
        trained(lambda m: (jax.jit(sn.apply)(m, 1.0)[0] + m(1.0)).sum(), Counter())


def test_a_loop_in_a_model_on_two_devices_is_right_or_refused(device):
    model = sn.Group(far=sn.to(Counter(), device), near=sn.cpu(sn.Dense(1, 1)))
    with pytest.raises(RuntimeError, match="far.calls was lost"):
        trained(lambda m: m.near(jax.lax.map(lambda x: sn.apply(m.far, x)[0], jnp.ones((2, 1)))).sum(), model)


@pytest.mark.parametrize(
    "duplicate", slow_except([copy.deepcopy], [sn.clone, copy.deepcopy, lambda m: jax.tree.map(jnp.copy, m)])
)
@pytest.mark.parametrize("apply", [sn.apply, jax.jit(sn.apply)])
def test_copies_of_one_dropout_drop_different_values(duplicate, apply):
    layer = sn.Dropout(0.5)
    chain = sn.trainmode(sn.Chain(*[duplicate(layer) for _ in range(4)]))
    y = np.asarray(apply(chain, jnp.ones(20_000))[0])
    assert ((y > 0).mean(), y.mean()) == (pytest.approx(1 / 16, abs=0.01), pytest.approx(1, abs=0.15))


def test_copies_of_one_dropout_differ_in_a_trainer_and_clones_differ_anywhere():
    layer, ones = sn.trainmode(sn.Dropout(0.5)), jnp.ones(20_000)
    model = sn.Group(gain=sn.Param(1.0), chain=sn.Chain(layer, copy.deepcopy(layer)))
    assert trained(lambda m: m.chain(m.gain * ones).mean(), model).loss == pytest.approx(1, abs=0.1)
    assert (sn.apply(sn.clone(layer), ones)[0] != sn.apply(sn.clone(layer), ones)[0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("compile", slow_except([jax.jit], [jax.checkpoint, jax.jit]))
@pytest.mark.parametrize(
    "loop",
    slow_except([jax.lax.map], [lambda f, rows: jnp.stack(list(map(f, rows))), jax.lax.map, TRANSFORMATIONS["vmap"]]),
)
def test_a_helper_that_is_traced_once_draws_new_masks_at_each_call(compile, loop):
    helper = compile(lambda layer, row: sn.apply(layer, row)[0])

    def masks():
        sn.seed(0)
        return masks_of(lambda drop, rows: loop(lambda row: helper(drop, row), rows))

    first = masks()
    assert len(set(first)) == 6
    assert masks() == first


def test_a_clone_that_a_loss_makes_draws_new_masks_at_each_step():
    assert len(set(masks_of(lambda drop, rows: sn.apply(sn.clone(drop), rows)[0]))) == 6


def test_dropout_outside_the_trained_model_is_refused():
    outside = sn.trainmode(sn.Dropout(0.5))
    with pytest.raises(RuntimeError, match="every step would draw the same mask"):
        masks_of(lambda _, rows: sn.apply(outside, rows)[0])


class RunningMean(sn.Module):
    def __init__(self):
        self.gain, self.mean = sn.Param(1.0), sn.State(1.0)

    def __call__(self, x):
        self.mean.value += 0.001 * (x - self.mean)
        return self.gain * x


@pytest.mark.parametrize("call", [lambda m, x: sn.apply(m, x)[0], lambda m, x: m(x)])
def test_a_users_statistics_keep_their_precision_under_a_cast(call):
    model = trained(lambda m: call(sn.bf16(m), 2.0), RunningMean()).model
    assert float(model.mean) == pytest.approx(2 - 0.999**2)


def test_statistics_that_plain_jax_has_rounded_are_refused():
    with pytest.raises(RuntimeError, match="mean was written through a copy of lower precision"):
        trained(lambda m: jax.tree.map(lambda a: a.astype(jnp.bfloat16), m)(2.0), RunningMean())


@pytest.mark.parametrize("compile", [jax.jit, jax.checkpoint, lambda f: jax.jit(jax.jit(f))])
@pytest.mark.parametrize("run", [lambda use, model: trained(use, model), lambda use, m: sn.apply(Calling(use, m))])
def test_a_write_that_a_cached_trace_loses_is_refused_every_time(compile, run):
    helper = compile(lambda layer: sn.apply(layer, jnp.ones(1)))

    def carried_out(m):
        y, last = helper(m)
        m.calls.value = last.calls
        return y.sum()

    model = sn.trainmode(Counter())
    helper(model)  # Traced where nothing is lost.
    run(carried_out, model)
    for use in (lambda m: helper(m)[0].sum(), lambda m: carried_out(m) + helper(m)[0].sum()) * 2:
        with pytest.raises(RuntimeError, match="calls was lost"):
            run(use, model)


class Calling(sn.Module):
    def __init__(self, use, part):
        self.use, self.part = use, part

    def __call__(self):
        return self.use(self.part)


def test_a_helper_that_writes_nothing_is_traced_once():
    traces = []
    helper = jax.jit(lambda layer: traces.append(1) or layer(jnp.ones((2, 3))))
    model = Calling(lambda norm: helper(norm) + helper(norm), sn.Chain(sn.BatchNorm(3), sn.Dropout(0.5)))
    for _ in range(2):
        sn.apply(model)
    assert traces == [1]


@pytest.mark.slow
def test_a_loop_in_a_helper_draws_new_masks_from_the_helpers_argument():
    helper = jax.jit(lambda layer, rows: jax.lax.map(lambda row: sn.apply(layer, row)[0], rows))
    assert len(set(masks_of(helper))) == 6


def test_masks_that_a_loop_in_a_vmap_would_repeat_are_refused():
    def run(drop, rows):
        return jax.vmap(lambda row: jax.lax.map(lambda x: sn.apply(drop, x)[0], jnp.stack([row, row]))[0])(rows)

    with pytest.raises(RuntimeError, match="same mask at each turn"):
        masks_of(run)


def test_a_copy_that_was_made_between_two_loops_counts_every_turn():
    def loss(m):
        def loop(layer):
            return jax.lax.map(lambda x: sn.apply(layer, x)[0], jnp.ones(3)).sum()

        return loop(m) + loop(sn.bf16(m))

    assert float(trained(loss, Counter(), steps=1).model.calls) == 6


class Penalised(sn.Module):
    def __init__(self):
        self.gain, self.penalty = sn.Param(1.0), sn.State(0.0)

    def __call__(self, x):
        self.penalty.value += self.gain**2
        return x


@pytest.mark.parametrize("name", ["scan", "checkpoint", "jit", "cond", "vmap"])
def test_a_gradient_through_state_is_right_in_a_python_loop_and_refused_where_it_would_be_lost(name):
    def step(loop):
        def loss(m):
            return loop(lambda row: sn.apply(m, row)[0], ROWS).sum() + m.penalty

        return sn.train(loss, Penalised(), [()], optax.sgd(1.0)).model

    assert float(step(lambda f, rows: jnp.stack([f(row) for row in rows])).gain) == 1 - 3 * 2
    with pytest.raises(RuntimeError, match="penalty is given a value that has a gradient"):
        step(TRANSFORMATIONS[name])
