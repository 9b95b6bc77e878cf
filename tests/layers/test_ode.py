import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import sennit as sn
from sennit.layers import ode as ode_module
from sennit.layers.ode_tracing import Trace
from tests.layers.test_agreement import assert_agrees, normal

pytest.importorskip("diffrax")

Y0 = normal(2, 3)


def linear_system(saves, times, indices):
    """The exact solution of dy/dt = y @ weight, stepped from event to event."""

    def solve(p, y, inputs):
        now, saved = 0.0, []
        for time in sorted({*saves, *times}):
            y, now = y @ expm((time - now) * p["rhs.weight"]), time
            if time in times:
                y[:, indices] = inputs[:, times.index(time)]
            if time in saves:
                saved.append(y)
        return np.stack(saved, 1)

    return solve


@pytest.mark.slow
def test_overwrites_and_all_gradients_against_the_matrix_exponential():
    # Overwrites at the start, between saves, and at a save; legs with no, one and two saves inside.
    saves, times, indices = (0.0, 0.1, 0.2, 0.7, 0.9, 1.0), (0.0, 0.4, 0.7), [2, 0]
    ode = sn.ODE(sn.Dense(3, 3, bias=False), saves, input_times=times, input_indices=indices, rtol=1e-6)
    assert_agrees(ode, linear_system(saves, times, indices), Y0, normal(2, 3, 2, seed=5))


@pytest.mark.slow
def test_forward_mode_with_a_held_initial_state_and_a_last_overwrite():
    weight, inputs = normal(3, 3), normal(2, 2, 1, seed=5)
    ode = sn.ODE(
        sn.Dense.from_weights(sn.Param(weight), False),
        (0.2, 7 * 0.1, 1.0),
        input_times=(0.7000001, 1.0),
        input_indices=[1],
        initial=sn.Param(Y0[0]),
        forward_mode=True,
        rtol=1e-6,
    )
    y, tangent = jax.jit(lambda x: jax.jvp(ode, (x,), (x,)))(inputs)
    solve, p = linear_system((0.2, 0.7, 1.0), (0.7, 1.0), [1]), {"rhs.weight": weight}
    np.testing.assert_allclose(y, solve(p, Y0[[0, 0]], inputs), atol=1e-4)
    np.testing.assert_allclose(tangent, solve(p, 0 * Y0, inputs), atol=1e-4)


@pytest.mark.slow
def test_each_trajectory_has_its_own_steps_and_failure_is_loud():
    ode = sn.ODE(jnp.square, [0.5, 1.0], solver="bosh3", rtol=1e-2, max_steps=64)
    calm, hard = (np.asarray(ode(np.float32([[0.3], [other]]))) for other in (0.0, 0.95))
    np.testing.assert_array_equal(calm[0], hard[0])
    np.testing.assert_allclose(calm[0].ravel(), 0.3 / (1 - 0.3 * np.array([0.5, 1])), rtol=1e-2)
    with pytest.raises(RuntimeError, match="ODE failed for batch item 1"):
        ode(np.float32([[0.3], [2.0]]))


@pytest.mark.slow
def test_failure_is_loud_in_a_compiled_gradient():
    ode = sn.ODE(jnp.square, [1.0], solver="euler", step=0.01, max_steps=4)
    with pytest.raises(RuntimeError, match="ODE failed.*max_steps=4"):
        jax.jit(jax.grad(lambda y: ode(y).sum()))(Y0).block_until_ready()


def test_time_fixed_steps_half_precision_and_device(device):
    clock = sn.ODE(lambda t, y: t + 0 * y, [2.0], t0=1, time_dependent=True, solver="euler", step=0.5)
    y = clock(sn.to(np.zeros((1, 1), np.float16), device))
    assert (y.item(), y.dtype, y.devices()) == (0.5 * 1 + 0.5 * 1.5, jnp.float16, {device})


@pytest.mark.slow
def test_a_stiff_system_is_solved_in_float32_with_a_large_atol():
    ode = sn.ODE(lambda y: 1e5 * (1 - y), [1.0], solver="kvaerno3", rtol=1e-2, atol=1e-2, max_steps=100)
    np.testing.assert_allclose(ode(Y0), 1, atol=1e-2)


@pytest.mark.slow
def test_a_stiff_system_is_solved_in_float64_as_the_error_in_float32_advises():
    ode = sn.ODE(lambda y: 1e5 * (1 - y), [1.0], solver="kvaerno5", max_steps=50)
    with pytest.raises(RuntimeError, match="use float64"):
        ode(Y0)
    with jax.enable_x64(True):
        np.testing.assert_allclose(ode(np.asarray(Y0, np.float64)), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_times": [1, 0.5]}, "increasing"),
        ({"save_times": [0]}, "later than t0"),
        ({"input_times": [2], "input_indices": [0]}, "no effect"),
        ({"input_times": [0.5]}, "together"),
        ({"input_times": [0.5], "input_indices": [0, 0]}, "distinct"),
        ({"input_times": [0.5], "input_indices": [3]}, "component 3"),
        ({"input_times": [0.5], "input_indices": [0]}, r"inputs of shape \(2, 1, 1\)"),
        ({"solver": "rk4"}, "tsit5"),
        ({"solver": "euler"}, "step="),
        ({"rhs": jnp.sum}, r"state's shape \(3,\)"),
        ({"t0": 1e9, "save_times": [1e9 + 1]}, "cannot tell"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=f"ODE.*{message}"):
        sn.ODE(**{"rhs": jnp.negative, "save_times": [1], **options})(Y0)


def test_a_right_hand_side_cannot_write_state():
    with pytest.raises(RuntimeError, match="right-hand side writes State"):
        sn.apply(sn.trainmode(sn.ODE(sn.Dropout(0.5), [1])), Y0)


@pytest.mark.slow
def test_diffrax_is_optional(monkeypatch):
    code = "import sys, sennit.layers.ode; sys.exit('diffrax' in sys.modules or 'equinox' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "diffrax", None)
    with pytest.raises(ImportError, match=r"sennit\[ode\]"):
        sn.ODE(jnp.negative, [1])


EXPORT = """
import jax, numpy as np, sennit as sn
ode = sn.ODE(jax.numpy.negative, [1.0], solver="euler", step=0.5)
any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1"), np.float32)
exported = jax.export.export(jax.jit(lambda y: ode(y)))(any_batch)
assert exported.call(np.float32([[4], [8], [12]])).ravel().tolist() == [1, 2, 3]
assert np.isnan(exported.call(np.float32([[np.inf]]))).all()
"""


@pytest.mark.slow
def test_export_with_any_batch_size_where_errors_become_nan():
    subprocess.run([sys.executable, "-c", EXPORT], check=True, env={**os.environ, "EQX_ON_ERROR": "nan"})


SETTINGS = {}


def decay(y):
    return y @ SETTINGS["matrix"] * SETTINGS["rate"]


@pytest.mark.slow
def test_an_eager_call_sees_what_the_right_hand_side_reads_now_and_compiles_only_for_a_change(monkeypatch):
    ode, compiled, solve_leg = sn.ODE(decay, [1.0], solver="euler", step=0.5), [], ode_module._solve_leg
    monkeypatch.setattr(ode_module, "_solve_leg", lambda *args: compiled.append(True) or solve_leg(*args))
    for matrix, rate in [(-1, 1.0), (-0.5, 1.0), (-0.5, 3.0)]:
        monkeypatch.setitem(SETTINGS, "matrix", matrix * np.eye(3, dtype=np.float32))
        monkeypatch.setitem(SETTINGS, "rate", rate)
        np.testing.assert_allclose(ode(Y0)[:, 0], Y0 * (1 + 0.5 * matrix * rate) ** 2, rtol=1e-6)
    compiled.clear()
    ode(2 * Y0)
    assert not compiled


def test_traces_differ_by_a_number_that_their_text_leaves_out():
    def traced(values):
        return Trace.of(jax.jit(lambda y: y + values), np.zeros(2000, np.float32))

    first, second = np.zeros((2, 2000), np.float32)
    second[1000] = 1
    assert jax.tree.structure(traced(first)) == jax.tree.structure(traced(first.copy()))
    assert jax.tree.structure(traced(first)) != jax.tree.structure(traced(second))


@pytest.mark.slow
def test_a_tight_tolerance_holds_with_a_gpus_short_products(tf32):
    weight = normal(3, 3)
    ode = sn.ODE(sn.Dense.from_weights(sn.Param(weight), False), [1.0], rtol=1e-6, max_steps=64)

    def total(y0):
        y = ode(y0)
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, has_aux=True))(Y0)
    np.testing.assert_allclose(y[:, 0], Y0 @ expm(weight), atol=2e-5)
    np.testing.assert_allclose(gradient, np.ones((2, 3)) @ expm(weight).T, atol=2e-5)


def test_tolerances_beside_a_fixed_step_are_reported():
    with pytest.warns(UserWarning, match="ignores rtol and atol"):
        sn.ODE(jnp.negative, [1], step=0.1, rtol=1e-8)
