import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint

import sennit as sn
from sennit.devices import staging
from tests.models import normal, reconstruction, tied_autoencoder

METHODS = (
    "L-BFGS-B BFGS CG Newton-CG TNC SLSQP trust-ncg trust-krylov trust-exact dogleg trust-constr Powell Nelder-Mead"
)


def rosenbrock(m):
    return 100 * (m["y"] - m["x"] ** 2) ** 2 + (1 - m["x"]) ** 2


def start():
    return {"x": jnp.array(-1.2), "y": jnp.array(1.0)}


@pytest.mark.parametrize(
    "method",
    [m if m in ("L-BFGS-B", "trust-ncg") else pytest.param(m, marks=pytest.mark.slow) for m in METHODS.split()],
)
def test_a_float32_fit_converges_with_every_method(method):
    x, y = normal(30, 2), normal(30, 1, seed=1)
    result = sn.minimize(lambda m, x, y: sn.losses.mse(m(x), y), sn.Dense(2, 1), x, y, method=method)
    expected = np.linalg.lstsq(np.hstack([x, np.ones((30, 1))]), y)[0].ravel()
    assert result.success, result.message
    np.testing.assert_allclose(sn.destructure(result.model)[0], expected, atol=5e-3)


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "trust-ncg"])
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_rosenbrock(method, scale):
    result = sn.minimize(lambda m: scale * rosenbrock(m), start(), method=method)
    assert result.success, result.message
    np.testing.assert_allclose([result.model["x"], result.model["y"]], 1, atol=5e-3)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (rosenbrock, {"options": {"maxiter": 2}}),
        (lambda m: jnp.sqrt(m["x"]), {}),
        (lambda m: m["x"] + m["y"], {"options": {"maxfun": 300}}),
        (lambda m: jnp.log(m["y"]), {}),
        (lambda m: jnp.where(m["y"] < 0.5, jnp.nan, m["y"]), {}),
        (lambda m: 1e-8 * rosenbrock(m), {}),
    ],
)
def test_failure_is_not_reported_as_success(loss, options):
    assert not sn.minimize(loss, start(), **options).success


@pytest.mark.slow
def test_minimize_handles_complex_parameters_bounds_and_two_devices(device):
    result = sn.minimize(
        lambda m: jnp.abs(m["z"] - (1 + 2j)) ** 2 + (m["r"] - 3) ** 2, {"z": jnp.array(0j), "r": jnp.array(0.0)}
    )
    np.testing.assert_allclose([result.model["z"], result.model["r"]], [1 + 2j, 3], atol=1e-3)
    assert sn.minimize(rosenbrock, start(), bounds=[(-2, 0.5), (-2, 2)]).model["x"] == 0.5
    model = sn.Chain(sn.to(sn.Dense(1, 1), device), sn.cpu, sn.cpu(sn.Dense(1, 1)))
    result = sn.minimize(reconstruction, model, normal(8, 1))
    assert (result.success, result.loss < 1e-6, result.model[0].weight.devices()) == (True, True, {device})


def test_hessian_and_its_products_with_a_tie():
    s = jnp.array([1.0, 2.0])
    tree = {"x": s, "z": s}

    def loss(m, scale):
        return scale * m["x"][0] * m["z"][1] ** 2

    assert sn.hessian(loss, tree, 3).tolist() == [[0, 12], [12, 6]]
    assert sn.hvp(loss, tree, [1, -1], 3).tolist() == [-12, 6]


@jax.default_matmul_precision("highest")
def jacobian_diagonal(model, x):
    vector, rebuild = sn.destructure(model)
    return (jax.jacobian(lambda v: rebuild(v)(x).ravel())(vector) ** 2).sum(0) / len(x)


@pytest.mark.slow
def test_diag_hessian_agrees_with_a_full_jacobian_ties_included(device):
    model, x = tied_autoencoder(), normal(7, 10)
    result = sn.diag_hessian(sn.to(model, device), x)
    assert (sn.ties(result), result[0].weight.devices()) == (sn.ties(model), {device})
    np.testing.assert_allclose(sn.destructure(result)[0], jacobian_diagonal(model, x), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_estimate_is_unbiased_and_never_negative():
    model, x = tied_autoencoder(), normal(7, 10)
    rough, fine = (sn.destructure(sn.diag_hessian(model, x, exact=False, probes=n))[0] for n in (1, 3000))
    assert rough.min() >= 0
    assert not np.allclose(rough, fine, rtol=0.1)
    np.testing.assert_allclose(fine, jacobian_diagonal(model, x), rtol=0.1)


def test_the_curvature_rule_clips_anneals_and_re_estimates():
    # The loss is Σw, so the gradient is 1; the curvature of w·x is x².
    rule = sn.Curvature(every=2, clip=(0.5, 8.0), anneal=1.0, residuals=lambda m, x: m["w"][None] * x)
    batches = [jnp.array([[0.1, 2.0, 10.0]]), jnp.ones((1, 3)), jnp.full((1, 3), 2.0)]
    result = sn.train(lambda m, x: m["w"].sum(), {"w": jnp.zeros(3)}, batches, optax.sgd(1.0), curvature=rule)
    np.testing.assert_allclose(result.model["w"], -2 / np.array([0.5, 4, 8]) - 1 / 4 / 2)


@pytest.mark.parametrize("options", [{}, {"bounds": [(None, None), (-50, 50)]}])
def test_a_badly_scaled_problem_is_not_left_on_its_gentle_slope(options):
    def loss(m):
        return jnp.sum(jnp.array([1e8, 1e-2]) * (m["w"] - jnp.array([0.3, 30.0])) ** 2)

    result = sn.minimize(loss, {"w": jnp.zeros(2)}, **options)
    assert result.success, result.message
    np.testing.assert_allclose(result.model["w"], [0.3, 30], rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: sn.Dense(2, 1), lambda: sn.Chain(sn.Dense(2, 4, jnp.tanh), sn.Dense(4, 1))])
def test_a_minimum_is_still_one_when_the_run_starts_there(build):
    x, model = normal(20, 2), build()
    for _ in range(2):
        result = sn.minimize(lambda m: sn.losses.mse(m(x), x[:, :1] / 2), model)
        model = result.model
        assert (result.success, result.loss < 1e-4) == (True, True), result.message


@pytest.mark.parametrize(
    "constraints",
    [
        {"type": "ineq", "fun": lambda v: 1 - v[0]},
        [{"type": "ineq", "fun": lambda v: 1 - jnp.sum(v)}],
        LinearConstraint([[1.0]], ub=1),
        NonlinearConstraint(lambda v: jnp.tanh(v), -np.inf, np.tanh(1)),
    ],
)
def test_constraints_are_honoured(constraints):
    result = sn.minimize(lambda m: (m["w"] - 2) ** 2, {"w": jnp.zeros(())}, constraints=constraints)
    assert (result.success, float(result.model["w"])) == (True, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize("unit", [1e-6, 1e-9])
def test_tiny_data_is_fitted_like_any_other(unit):
    x = unit * jnp.array([[1.0, -4.0], [3.0, 2.0]])
    result = sn.minimize(lambda m, x: jnp.mean((m["w"][None] - x) ** 2), {"w": jnp.zeros(2)}, x)
    assert result.success
    np.testing.assert_allclose(result.model["w"] / unit, [2, -1], rtol=1e-3)


@pytest.mark.parametrize("start", [0.0, 2.0])
def test_a_tiny_loss_is_minimised_under_constraints(start):
    def loss(model):
        return 1e-8 * jnp.sum((model["w"] - 2) ** 2)

    result = sn.minimize(loss, {"w": jnp.full(2, start)}, constraints=LinearConstraint([[1.0, 0]], ub=1))
    assert (result.success, result.loss) == (True, pytest.approx(1e-8, rel=1e-3))
    np.testing.assert_allclose(result.model["w"], [1, 2], atol=1e-2)


def test_scipys_own_way_to_pass_arguments_is_answered_with_ours():
    with pytest.raises(TypeError, match=r"args= itself.*minimize\(loss, model, \*args\)"):
        sn.minimize(rosenbrock, start(), args=(1,))


def test_a_method_that_would_ignore_a_restriction_is_refused():
    with pytest.raises(ValueError, match="L-BFGS-B would ignore constraints.*SLSQP"):
        sn.minimize(rosenbrock, start(), method="L-BFGS-B", constraints=LinearConstraint([[1.0, 0]], ub=0))
    with pytest.raises(ValueError, match="BFGS would ignore bounds"):
        sn.minimize(rosenbrock, start(), method="BFGS", bounds=[(0, 1)] * 2)


@pytest.mark.slow
def test_a_gpus_default_products_cost_no_accuracy(tf32, device):
    x, y = normal(64, 16), normal(64, 1, seed=1)
    exact_x, model = np.asarray(x, np.float64), sn.to(sn.Dense(16, 1, bias=False), device)

    def loss(m):
        return sn.losses.mse(m(x), y)

    expected = 2 * exact_x.T @ exact_x / 64
    np.testing.assert_allclose(sn.hessian(loss, model), expected, atol=3e-6)
    np.testing.assert_allclose(sn.hvp(loss, model, sn.cpu(x[0])), expected @ exact_x[0], atol=1e-5)
    np.testing.assert_allclose(sn.diag_hessian(model, x).weight[:, 0], np.diag(expected) / 2, rtol=1e-5)
    fitted = sn.minimize(loss, model, method="trust-exact", tol=1e-7).model
    np.testing.assert_allclose(fitted.weight, np.linalg.lstsq(exact_x, y)[0], atol=2e-5)


def test_minimize_computes_where_the_model_is(device, monkeypatch):
    used, compile_stages = set(), staging._compile

    def watch(jaxpr, groups):
        used.update(place for place, steps in groups if any(step.primitive.name == "dot_general" for step in steps))
        return compile_stages(jaxpr, groups)

    monkeypatch.setattr(staging, "_compile", watch)
    result = sn.minimize(reconstruction, sn.to(sn.Dense(2, 2, bias=False), device), sn.cpu(normal(8, 2)))
    assert used == result.model.weight.devices() == {device}
