"""Short forms of the programs in `examples/`."""

import jax
import numpy as np
from scipy.integrate import solve_bvp

import sennit as sn
from examples import digits, image_to_action, pinn, transformer
from tests.models import assert_same


def test_the_network_finds_the_exact_solution_of_the_boundary_value_problem():
    x = np.linspace(0, 1, 101)
    numerical = solve_bvp(lambda x, y: [y[1], -np.exp(y[0])], lambda a, b: [a[0], b[0]], x, np.zeros((2, len(x))))
    np.testing.assert_allclose(pinn.exact(x), numerical.sol(x)[0], atol=1e-6)

    solve = jax.jit(jax.vmap(pinn.solution, (None, 0)))
    rough, polished = (np.abs(solve(model, x) - pinn.exact(x)).max() for model in pinn.main(adam_steps=50, width=8))
    assert polished < min(1e-5, rough / 10)


def test_the_classifier_reads_held_out_digits():
    assert digits.main(epochs=3) > 0.97


def test_the_transformer_learns_and_stays_tied():
    model, accuracy = transformer.main(steps=200, length=4, depth=1)
    assert accuracy > 0.9
    assert sn.ties(model) == [["embed.weight", "head.weight"]]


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
