"""Short forms of the programs in `examples/`."""

import struct

import jax
import numpy as np
import optax
import pytest
from scipy.integrate import solve_bvp
from tensorboardX.proto.event_pb2 import Event

import sennit as sn
from examples import digits, export, gan, image_to_action, lora, pinn, tensorboard_log, transformer, vae, weight_average
from tests.models import assert_same


@pytest.mark.slow
@pytest.mark.parametrize("under_tf32", [False, True])
def test_the_network_finds_the_exact_solution_of_the_boundary_value_problem(under_tf32, request):
    if under_tf32:
        request.getfixturevalue("tf32")
    x = np.linspace(0, 1, 101)
    numerical = solve_bvp(lambda x, y: [y[1], -np.exp(y[0])], lambda a, b: [a[0], b[0]], x, np.zeros((2, len(x))))
    np.testing.assert_allclose(pinn.exact(x), numerical.sol(x)[0], atol=1e-6)

    solve = jax.jit(jax.vmap(pinn.solution, (None, 0)))
    rough, polished = (np.abs(solve(model, x) - pinn.exact(x)).max() for model in pinn.main(adam_steps=50, width=8))
    assert polished < min(1e-5, rough / 10)


@pytest.mark.slow
def test_the_classifier_reads_held_out_digits():
    assert digits.main(epochs=3) > 0.97


@pytest.mark.slow
def test_the_transformer_learns_and_stays_tied():
    model, accuracy = transformer.main(steps=200, length=4, depth=1)
    assert accuracy > 0.9
    assert sn.ties(model) == [["embed.weight", "head.weight"]]


@pytest.mark.slow
def test_images_drive_neurons_on_another_device():
    result = image_to_action.main(steps=50)
    model, rng = result.model, np.random.default_rng(1)
    films, actions = image_to_action.moving_spots(16, rng)
    # Below the variance, the decoder must be using what the encoder saw.
    assert np.mean(result.losses[-10:]) < min(result.losses[0], actions.var(0).mean()) / 2

    def homes(part):
        return {device for leaf in jax.tree.leaves(part) for device in leaf.devices()}

    vector, rebuild = sn.destructure(model)
    rebuilt = rebuild(np.asarray(vector))
    assert_same(rebuilt, model)
    for copy in (model, rebuilt):
        assert homes(copy.circuit) == homes(copy.decoder) == {jax.devices("cpu")[0]}
        assert homes(copy.encoder) == vector.devices() != homes(copy.circuit)
    assert sn.params(rebuilt)["circuit.rhs.synapses.weight"].size == 4 * image_to_action.NEURONS
    assert image_to_action.loss(rebuilt, films, actions) < actions.var(0).mean() / 2


@pytest.mark.slow
def test_the_vae_warms_up_and_its_bound_beats_independent_pixels():
    result = vae.main(steps=300, warm_up=100)
    elbo, kl, weight = (result.metrics[name] for name in ("elbo", "kl", "kl_weight"))
    np.testing.assert_allclose(weight, np.minimum(np.arange(300) / 100, 1), atol=1e-6)
    np.testing.assert_allclose(result.losses, -elbo - (1 - weight) * kl, rtol=1e-4)

    images, held_out = vae.black_and_white_digits()
    on = (images.sum(0) + 1) / (len(images) + 2)
    independent = np.log(np.where(held_out, on, 1 - on)).sum(1).mean()
    best = result.validation_metrics["elbo"].max()
    assert best > independent + 2

    def bound(seed):
        def loss(model, x, *, key):
            return vae.loss(model, x, key=key, step=1, warm_up=1)

        return sn.evaluate(loss, result.model, [held_out], key=jax.random.key(seed)).metrics["elbo"]

    assert bound(0) == pytest.approx(best, rel=1e-5)
    assert 1e-4 < abs(bound(1) - best) < 1


@pytest.mark.slow
def test_the_gan_draws_the_cloud_with_its_running_statistics():
    generator, discriminator = gan.main(steps=600)
    points = np.asarray(gan.sample(generator, jax.random.key(1), 10_000))
    np.testing.assert_allclose(points.mean(0), gan.MEAN, atol=0.15)
    np.testing.assert_allclose(np.cov(points.T), gan.COVARIANCE, atol=0.2)

    # Each BatchNorm follows a linear map: of unit noise, and of points that are by now all like the real ones.
    lift, look = np.asarray(generator[0].weight), np.asarray(discriminator[0].weight)
    np.testing.assert_allclose(generator[1].running_var, (lift**2).sum(0), rtol=0.15)
    np.testing.assert_allclose(discriminator[1].running_mean, gan.MEAN @ look, atol=0.15)


@pytest.mark.slow
def test_each_network_of_the_gan_writes_its_statistics_only_in_its_own_step():
    sn.seed(0)
    before = gan.build()
    for old, new in zip(before, gan.main(steps=1)):
        # The variance starts at 1 and takes a tenth of a batch's: 0.9 at least after one write, 0.81 after two.
        assert 0.9 < np.min(new[1].running_var.value) < 0.92
        assert not new[1].training
        assert not np.array_equal(old[0].weight, new[0].weight)


@pytest.mark.slow
def test_the_average_of_the_weights_resumes_and_lies_nearer_the_least_squares_solution(tmp_path):
    weight_average.main(tmp_path / "broken", steps=123)
    _, resumed = weight_average.main(tmp_path / "broken", steps=400)
    last, mean = weight_average.main(tmp_path / "whole", steps=400)
    assert_same(resumed, mean)

    x, y = weight_average.noisy_line()
    best = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0].ravel()
    of_last, of_mean = (np.linalg.norm(sn.destructure(model)[0] - best) for model in (last, mean))
    assert of_mean < of_last / 4


def test_the_average_of_the_weights_is_their_mean():
    average = weight_average.WeightAverage(start=2, every=2)
    sn.train(lambda m: -m["w"], {"w": np.zeros((), np.float32)}, [()] * 9, optax.sgd(1.0), callbacks=[average])
    assert float(average.model["w"]) == pytest.approx((4 + 6 + 8) / 3)


@pytest.mark.slow
def test_lora_trains_one_correction_for_both_sites_of_a_tie_and_merges_it():
    base, adapted, merged = lora.main(steps=300)
    _, rows = lora.old_and_new_rows()
    assert list(sn.params(adapted)) == ["encoder.down", "encoder.up"]
    assert ["encoder.base.weight", "decoder.base.weight"] in sn.ties(adapted)
    assert_same(sn.thaw(sn.Chain(encoder=adapted.encoder.base, decoder=adapted.decoder.base)), base)
    assert lora.loss(adapted, rows) < lora.loss(base, rows) / 100

    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert np.linalg.matrix_rank(np.asarray(merged.encoder.weight - base.encoder.weight), tol=1e-2) == 1
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(merged(rows), adapted(rows), atol=2e-3)


def logged_curves(folder):
    """`{tag: {step: value}}`. A record of an event file is a length, a checksum, an event and a checksum."""
    (path,) = folder.iterdir()
    data, curves = path.read_bytes(), {}
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event = Event.FromString(data[12 : 12 + length])
        for value in event.summary.value:
            curves.setdefault(value.tag, {})[event.step] = value.simple_value
        data = data[16 + length :]
    return curves


@pytest.mark.slow
def test_tensorboard_gets_the_curves_of_the_run(tmp_path):
    result = tensorboard_log.main(tmp_path, steps=200)

    def means(values):
        return pytest.approx(dict(zip(range(20, 201, 20), values.reshape(10, 20).mean(1))))

    curves = logged_curves(tmp_path)
    assert curves == {
        "train/loss": means(result.losses),
        "train/accuracy": means(result.metrics["accuracy"]),
        "validation/loss": pytest.approx(dict(zip([100, 200], result.validation_losses))),
        "validation/accuracy": pytest.approx(dict(zip([100, 200], result.validation_metrics["accuracy"]))),
    }
    assert curves["validation/accuracy"][200] > 0.9


@pytest.mark.slow
def test_the_exported_file_computes_what_the_model_does_for_any_batch(tmp_path):
    images = np.random.default_rng(1).random((5, *export.IMAGE), np.float32)
    with jax.default_matmul_precision("highest"):
        model = export.main(tmp_path / "model", steps=5)
        expected = jax.jit(lambda model, x: model(x))(model, images)
        predict = export.load(tmp_path / "model")
        for count in (1, 5):
            np.testing.assert_allclose(predict(images[:count]), expected[:count], atol=1e-5)
