"""Optax's wrappers and other libraries' loaders work as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from tests.models import assert_same, normal, reconstruction

ONE, NAN = np.ones(1, np.float32), np.full(1, np.nan, np.float32)


def slope(model, x):
    return (model["w"] * x).sum()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.sgd(0.1), 3),
        optax.chain(optax.zero_nans(), optax.sgd(0.1)),
        optax.MultiSteps(optax.sgd(0.1), 1, should_skip_update_fn=optax.skip_not_finite),
    ],
)
@pytest.mark.parametrize(("size", "as_data"), [(1, list), (1, iter), (300_000, iter)])
def test_an_optimiser_that_skips_a_bad_batch_goes_on(optimizer, size, as_data):
    result = sn.train(slope, {"w": jnp.ones(size)}, as_data([ONE, NAN, ONE]), optimizer)
    assert float(result.model["w"][0]) == pytest.approx(0.8)
    assert (np.isnan(result.losses).tolist(), result.trainer.steps) == ([False, True, False], 3)


def test_a_skipped_batch_leaves_the_statistics_alone_and_giving_up_is_an_error():
    x, optimizer = normal(4, 2), optax.apply_if_finite(optax.sgd(0.1), 1)
    skipped, clean = (
        sn.train(reconstruction, sn.BatchNorm(2), data, optimizer) for data in ([x, x * np.nan, x], [x, x])
    )
    assert_same(skipped.model, clean.model, atol=1e-6)
    with pytest.raises(sn.NonFiniteError, match="let through.*step 3") as caught:
        sn.train(slope, {"w": jnp.ones(1)}, [ONE, NAN, NAN, ONE], optimizer)
    assert float(caught.value.model["w"][0]) == pytest.approx(0.9)


def test_accumulation_passes_the_loss_on_to_a_plateau_rule():
    plateau = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    for optimizer in (optax.MultiSteps(plateau, 2), optax.MultiSteps(plateau, 2).gradient_transformation()):
        # The loss stays at 1 while its gradient is 1, so each update after the first is half the last.
        model = sn.train(
            lambda m: 1 + m["w"] - jax.lax.stop_gradient(m["w"]), {"w": jnp.zeros(())}, [()] * 6, optimizer
        )
        assert model.model["w"] == -1.75


def test_lookahead_trains_the_fast_weights_and_keeps_the_slow_ones():
    result = sn.train(slope, {"w": jnp.zeros(1)}, [ONE] * 3, optax.lookahead(optax.sgd(1.0), 2, 0.5))
    assert result.model["w"] == -2
    assert result.trainer.model_from(lambda state, _: state.slow)["w"] == -1


def test_the_average_of_a_schedule_free_optimiser_comes_with_the_models_statistics():
    x, model = normal(8, 2), sn.freeze(sn.BatchNorm(2), "bias")
    result = sn.train(reconstruction, model, [x] * 5, optax.contrib.schedule_free_sgd(0.1, b1=0.9))
    averaged = result.trainer.model_from(optax.contrib.schedule_free_eval_params)
    (z,) = jax.tree.leaves(result.trainer.optimizer_state.z)
    np.testing.assert_allclose(averaged.weight, (result.model.weight - 0.1 * z) / 0.9, rtol=1e-5)
    assert_same([averaged.running_mean.value, averaged.bias.value], [result.model.running_mean.value, model.bias.value])


def test_a_model_of_labels_is_answered_with_the_way_that_works():
    model = sn.Dense(2, 2)
    optimizer = optax.partition({"all": optax.sgd(0.1)}, jax.tree.map(lambda _: "all", model))
    with pytest.raises(Exception, match="Give it a function of that tree"):
        sn.Trainer(reconstruction, model, optimizer)


class Tensor:
    """As PyTorch's: JAX does not take it, but NumPy does."""

    def __init__(self, values):
        self.values = np.array(values, np.float32)

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("as_data", [list, iter])
@pytest.mark.parametrize("options", [{}, {"devices": jax.devices("cpu")}])
def test_batches_of_another_librarys_tensors(as_data, options):
    def loss(model, x, y):
        return ((model["w"] * x - y) ** 2).mean()

    batches = [[Tensor([1, 1]), Tensor([0, 0])]] * 2
    model = sn.train(loss, {"w": jnp.ones(())}, as_data(batches), optax.sgd(0.1), **options).model
    assert (model["w"], sn.evaluate(loss, model, as_data(batches))) == (pytest.approx(0.64), pytest.approx(0.64**2))
