"""The lasso solvers, judged in float64 on an explicit matrix and against other libraries."""

import functools
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sennit import cpu
from sennit.unsup import ConvergenceWarning, DenseOperator, conv_lasso, lasso
from sennit.unsup.solvers import dispatch as solvers
from sennit.unsup.solvers.problem import Problem
from tests.unsup.solvers.problems import filter_matrix, flat, normal, reference

every_method = pytest.mark.parametrize("method", ["cd", "fista", "admm"])
every_kind = pytest.mark.parametrize("kind", ["dense", "valid", "circular"])
LAM = 0.3


def example(kind):
    if kind == "dense":
        return normal(0, 3, 8), normal(1, 12, 8) / 3
    return normal(0, 3, 6, 7, 2), normal(1, 3, 2, 2, 4) / 3


def solver(kind):
    return lasso if kind == "dense" else functools.partial(conv_lasso, boundary=kind)


def matrix(kind, x, atoms):
    """A row for each entry of a code: what it adds to a flattened sample."""
    if kind == "dense":
        return np.asarray(atoms, float)
    return filter_matrix(kind, x, atoms)


def objective(x, rows, codes, lam):
    return ((flat(x) - flat(codes) @ rows) ** 2).sum(1) / 2 + lam * np.abs(flat(codes)).sum(1)


def assert_optimal(x, rows, codes, lam, mask=1.0, nonnegative=False):
    codes = flat(codes)
    slope = (mask**2 * (flat(x) - codes @ rows)) @ rows.T / lam
    assert (slope if nonnegative else np.abs(slope)).max() <= 1.002
    np.testing.assert_allclose(slope[codes != 0], np.sign(codes[codes != 0]), atol=2e-3)


@every_method
@every_kind
class TestEverySolver:
    def test_agrees_with_scikit_learn_down_to_the_zeros(self, kind, method):
        x, atoms = example(kind)
        codes, rows = solver(kind)(x, atoms, LAM, tol=1e-8, method=method), matrix(kind, x, atoms)
        expected = reference(x, rows, LAM)
        assert codes.dtype == jnp.float32
        np.testing.assert_allclose(flat(codes), expected, atol=1e-3)
        np.testing.assert_array_equal(flat(codes) == 0, expected == 0)
        assert_optimal(x, rows, codes, LAM)

    def test_zero_duplicate_and_unnormalised_atoms(self, kind, method):
        x, atoms = example(kind)
        each = atoms if kind == "dense" else np.moveaxis(atoms, -1, 0)
        each[0], each[1], each[3] = 0, 20 * each[1], each[2]
        x[1] = 0
        cold = solver(kind)(x, atoms, LAM, tol=1e-8, method=method)
        warm = solver(kind)(x, atoms, LAM, tol=1e-8, method=method, init=normal(2, *cold.shape))
        for codes in (np.asarray(cold), np.asarray(warm)):
            assert_optimal(x, matrix(kind, x, atoms), codes, LAM)
            assert not codes[..., 0].any()
            assert not codes[1].any()

    def test_a_very_large_lambda_gives_zeros_at_once(self, kind, method):
        x, atoms = example(kind)
        for lam in (1e3, 1e12, 1e30):
            codes, info = solver(kind)(x, atoms, lam, method=method, return_info=True)
            assert not np.any(codes)
            assert not np.any(info.iterations)
            np.testing.assert_allclose(info.objective, (flat(x) ** 2).sum(1) / 2, rtol=1e-5)

    @pytest.mark.parametrize(("unit", "lam"), [(1, LAM), (2.0**-70, LAM), (2.0**40, LAM), (1, 0.01)])
    def test_tol_bounds_the_relative_error(self, kind, method, unit, lam):
        x, atoms = example(kind)
        rows = matrix(kind, x, atoms)
        least = objective(x, rows, reference(x, rows, lam), lam)
        for tol in (1e-2, 1e-4, 1e-6, 1e-8):
            codes = solver(kind)(x * unit, atoms, lam * unit, tol=tol, method=method)
            assert (objective(x, rows, flat(codes) / unit, lam) / least - 1).max() <= tol

    def test_the_report_brackets_the_minimum(self, kind, method):
        x, atoms = example(kind)
        rows = matrix(kind, x, atoms)
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            codes, info = solver(kind)(x, atoms, 0.05, method=method, max_iter=1, return_info=True)
        assert not np.all(info.converged)
        assert np.max(info.iterations) == 1
        np.testing.assert_allclose(info.objective, objective(x, rows, codes, 0.05), rtol=1e-4)
        assert np.all(info.objective - info.gap <= objective(x, rows, reference(x, rows, 0.05), 0.05))

    def test_a_warm_start_is_used_and_left_alone(self, kind, method):
        x, atoms = example(kind)
        start = np.array(solver(kind)(x, atoms, LAM, tol=1e-8, method=method))
        codes, info = solver(kind)(x, atoms, LAM, method=method, init=start, return_info=True)
        assert not np.any(info.iterations)
        np.testing.assert_allclose(codes, start, rtol=1e-5)
        before = start.copy()
        solver(kind)(x, atoms, 2 * LAM, method=method, init=start)
        np.testing.assert_array_equal(start, before)

    def test_nonnegative_codes_under_a_mask_that_hides_nan(self, kind, method):
        x, atoms = example(kind)
        mask = np.random.default_rng(3).choice([0, 0.5, 1, 2], x.shape)
        mask[2] = 0
        holed = np.where(mask == 0, np.nan, x)
        codes = solver(kind)(holed, atoms, LAM, tol=1e-8, method=method, mask=mask, nonnegative=True)
        assert np.min(codes) == 0 < np.max(codes)
        assert_optimal(x, matrix(kind, x, atoms), codes, LAM, flat(mask), nonnegative=True)

    def test_an_empty_batch(self, kind, method):
        x, atoms = example(kind)
        codes, info = solver(kind)(x[:0], atoms, LAM, method=method, return_info=True)
        assert codes.shape == {"dense": (0, 12), "valid": (0, 4, 6, 4), "circular": (0, 6, 7, 4)}[kind]
        assert info.gap.shape == (0,)


@every_method
def test_agrees_with_sporco(method):
    x, filters = example("circular")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from sporco.admm.cbpdn import ConvBPDN

        options = ConvBPDN.Options({"MaxMainIter": 500, "RelStopTol": 1e-6, "AutoRho": {"Enabled": False}, "rho": 1})
        expected = ConvBPDN(filters.astype(float), x[0].astype(float), LAM, options, dimK=0).solve()
    codes = conv_lasso(x, filters, LAM, boundary="circular", tol=1e-8, method=method)
    np.testing.assert_allclose(codes[0], expected.squeeze(), atol=2e-3)


@pytest.mark.slow
@every_method
def test_dense_nonnegative_codes_and_signed_masked_codes(method):
    x, atoms = example("dense")
    codes = lasso(x, atoms, LAM, tol=1e-8, method=method, nonnegative=True, init=normal(2, 3, 12))
    np.testing.assert_allclose(codes, reference(x, atoms.astype(float), LAM, positive=True), atol=1e-3)
    seen = np.arange(8) % 3 > 0
    codes = lasso(np.where(seen, x, np.nan), atoms, LAM, tol=1e-8, method=method, mask=seen)
    np.testing.assert_allclose(codes, reference(x[:, seen], atoms[:, seen].astype(float), LAM), atol=1e-3)


@given(
    kind=st.sampled_from(["valid", "circular"]),
    sizes=st.tuples(*[st.integers(1, 4)] * 5, st.integers(1, 19)),
    seed=st.integers(0, 1000),
    nonnegative=st.booleans(),
)
def test_coordinate_descent_is_optimal_for_any_shape(kind, sizes, seed, nonnegative):
    kh, kw, down, across, channels, count = sizes
    x, filters = normal(seed, 2, kh + down - 1, kw + across - 1, channels), normal(seed + 1, kh, kw, channels, count)
    rows = matrix(kind, x, filters)
    for codes in (
        conv_lasso(x, filters, 0.5, boundary=kind, tol=1e-8, nonnegative=nonnegative),
        lasso(flat(x), rows, 0.5, tol=1e-8, nonnegative=nonnegative),
    ):
        assert_optimal(x, rows, codes, 0.5, nonnegative=nonnegative)


@pytest.mark.parametrize("start", ["cold", "sparse", "dense"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_many_atoms_with_room_for_few_rows_of_their_gram_matrix(monkeypatch, start, nonnegative):
    from sennit.unsup.solvers.cpu_kernels import gram

    x, atoms, init = normal(0, 24, 8), normal(1, 600, 8) * normal(2, 600, 1), normal(3, 24, 600) / 10
    atoms[0], atoms[1] = 0, atoms[2]
    init = {"cold": None, "sparse": init * (np.arange(600) < 5), "dense": init}[start]
    monkeypatch.setattr(gram, "_KEPT_VALUES", 0)
    monkeypatch.setattr(gram, "empty_gram" if start == "dense" else "whole_gram", None)
    codes = lasso(x, atoms, 2.0, tol=1e-8, init=init, nonnegative=nonnegative)
    assert_optimal(x, atoms.astype(float), codes, 2.0, nonnegative=nonnegative)


def test_a_dictionary_whose_gram_matrix_would_take_a_terabyte():
    x, atoms = normal(0, 2, 4), normal(1, 500_000, 4)
    assert_optimal(x, atoms.astype(float), lasso(x, atoms, 2.0, tol=1e-8), 2.0)


@pytest.mark.slow
def test_the_gradient_for_very_many_atoms_does_without_their_gram_matrix(monkeypatch):
    from sennit.unsup.solvers.cpu_kernels import gram

    monkeypatch.setattr(gram, "whole_gram", None)
    x, atoms = normal(0, 1, 16), normal(1, 9000, 16)
    rough = functools.partial(lasso, dictionary=atoms, lam=0.5, tol=0.3)
    assert np.count_nonzero(rough(x)) > x.size
    active = atoms[np.flatnonzero(lasso(x, atoms, 0.5, tol=1e-9))].astype(float)
    np.testing.assert_allclose(jax.grad(lambda x: rough(x).sum())(x)[0], np.linalg.pinv(active).sum(1), atol=1e-3)


@pytest.mark.slow
def test_a_sample_of_nan_has_a_gradient_of_nan():
    x = np.array([[3, 0], [np.nan, 1]], np.float32)
    with pytest.warns(ConvergenceWarning, match="NaN"):
        assert np.isnan(jax.grad(lambda x: lasso(x, np.eye(2), 1).sum())(x)[1]).all()


def test_any_batch_axes_and_integers():
    np.testing.assert_allclose(lasso([3, 0], np.eye(2, dtype=int), 1, tol=1e-8), [2, 0], atol=1e-3)
    codes, info = lasso(np.full((2, 3, 2), 3), np.eye(2), 1, tol=1e-8, return_info=True)
    np.testing.assert_allclose(codes, np.full((2, 3, 2), 2), atol=1e-3)
    assert info.gap.shape == (2, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((3, 7))}, r"\(3, 7\) and \(12, 8\)"),
        ({"x": np.full((3, 8), np.nan)}, "need a mask"),
        ({"dictionary": np.full((12, 8), np.inf)}, "dictionary holds NaN"),
        ({"lam": 0}, "least squares"),
        ({"lam": np.ones(5)}, "one positive number"),
        ({"tol": 0}, "tol must be positive"),
        ({"method": "lars"}, "auto, cd, fista, admm"),
        ({"init": np.ones((3, 8))}, r"\(3, 12\)"),
        ({"mask": np.ones(7)}, "mask must have the shape"),
        ({"devices": []}, "distinct devices"),
        ({"devices": ["cpu"], "method": "cd"}, "devices="),
    ],
)
def test_errors_name_the_fault(change, message):
    x, atoms = example("dense")
    with pytest.raises(ValueError, match=message):
        lasso(**{"x": x, "dictionary": atoms, "lam": LAM, **change})


def test_errors_of_the_convolutional_solver():
    x, filters = example("valid")
    with pytest.raises(ValueError, match="'valid' or 'circular'"):
        conv_lasso(x, filters, LAM, boundary="same")
    with pytest.raises(ValueError, match="smaller than the filters"):
        conv_lasso(x[:, :2], filters, LAM)
    with pytest.raises(ValueError, match=r"\(n, h, w, c\)"):
        conv_lasso(x[..., :1], filters, LAM)
    with pytest.raises(TypeError, match="real arrays"):
        conv_lasso(x + 1j, filters, LAM)


@every_method
def test_under_jit_and_vmap(method):
    x, atoms = example("dense")
    lams = np.float32([LAM, 0.6])
    codes = jax.jit(jax.vmap(lambda lam: lasso(x, atoms, lam, tol=1e-4, method=method)))(lams)
    for lam, found in zip(lams, codes):
        np.testing.assert_allclose(found, reference(x, atoms.astype(float), float(lam)), atol=5e-3)


def test_devices_are_not_ignored_under_jit():
    with pytest.raises(ValueError, match="Shard the input"):
        jax.jit(lambda x, atoms: lasso(x, atoms, LAM, devices=jax.devices("cpu")))(*example("dense"))


def test_running_out_of_iterations_warns_under_jit():
    with pytest.warns(ConvergenceWarning):  # noqa: PT031
        jax.jit(lambda x, atoms: lasso(x, atoms, 0.05, max_iter=1))(*example("dense"))
        jax.effects_barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"), [("dense", "fista"), ("dense", "admm"), ("valid", "cd"), ("circular", "cd")]
)
def test_gradients_match_finite_differences(kind, method):
    point = [*(array.astype(float) for array in example(kind)), np.float64(LAM)]

    def total(*point, method=method):
        codes, info = solver(kind)(*point, tol=1e-12, method=method, return_info=True)
        return jnp.sin(codes).sum() + info.objective.sum()

    was_x64 = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        gradients = jax.jit(jax.grad(total, (0, 1, 2)))(*point)
        for index, gradient in enumerate(gradients):
            step = 1e-5 * normal(5, *gradient.shape) if gradient.ndim else 1e-5
            up, down = (
                total(*point[:index], point[index] + s, *point[index + 1 :], method="cd") for s in (step, -step)
            )
            np.testing.assert_allclose(np.sum(gradient * step), (up - down) / 2, rtol=1e-3)
    finally:
        jax.config.update("jax_enable_x64", was_x64)


@pytest.mark.slow
@every_method
def test_gradients_at_the_default_tolerance_are_those_of_the_exact_support(method):
    x, atoms, pull = normal(0, 200, 16), normal(1, 32, 16), normal(2, 200, 32)
    assert (np.count_nonzero(lasso(x, atoms, 0.5, method="cd"), axis=1) > 16).any()
    supports = reference(x, atoms.astype(float), 0.5) != 0
    expected = [np.linalg.pinv(atoms[support]) @ row[support] for support, row in zip(supports, pull)]
    found = jax.grad(lambda x: (lasso(x, atoms, 0.5, method=method) * pull).sum())(x)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fista", "admm"])
def test_duplicate_atoms_share_their_derivative(method):
    atoms = np.float32([[1, 0], [1, 0], [0, 1]])
    jacobian = jax.jacrev(lambda x: lasso(x, atoms, 1.0, method=method))(np.float32([3, 0.5]))
    np.testing.assert_allclose(jacobian, [[0.5, 0], [0.5, 0], [0, 0]], atol=1e-5)


@pytest.mark.slow
def test_derivatives_with_a_mask_and_an_anchor_by_hand():
    # With orthogonal atoms of length d, an active code is (m² d x + β a − λ) / (m² d² + β).
    def codes(x, anchor):
        problem = Problem(x, DenseOperator(np.diag([2, 3])), 1.0, mask=np.float32([[1, 2]]), beta=4.0, anchor=anchor)
        return solvers.solve(problem, None, 1e-3, 1000)[0][0]

    by_x, by_anchor = jax.jacfwd(codes, (0, 1))(jnp.ones((1, 2)), jnp.ones((1, 2)))
    np.testing.assert_allclose(by_x[:, 0], np.diag([2 / 8, 12 / 40]), atol=1e-5)
    np.testing.assert_allclose(by_anchor[:, 0], np.diag([4 / 8, 4 / 40]), atol=1e-5)


@pytest.mark.slow
def test_second_derivatives_by_hand():
    # z = (d x − λ) / d², so the second derivative by d is 2 x / d³ − 6 λ / d⁴.
    second = jax.grad(jax.grad(lambda d: lasso(jnp.array([5.0]), d.reshape(1, 1), 1.0)[0]))(jnp.array(2.0))
    np.testing.assert_allclose(second, 10 / 8 - 6 / 16, rtol=1e-4)


@every_method
def test_no_limit_on_iterations(method):
    x, atoms = example("dense")
    for limit in (sys.maxsize, np.inf):
        assert_optimal(x, atoms.astype(float), lasso(x, atoms, LAM, tol=1e-8, max_iter=limit, method=method), LAM)


def test_each_line_that_runs_out_of_iterations_is_warned():
    x, atoms = example("dense")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        lasso(x, atoms, 0.05, max_iter=1)
        lasso(x, atoms, 0.04, max_iter=1)
    assert [warning.filename for warning in caught] == [__file__] * 2


@every_method
def test_codes_stay_on_the_device_of_the_input(method, device):
    x, atoms = example("dense")
    x = jax.device_put(x, device)
    assert lasso(x, atoms, LAM, method=method).devices() == {device}
    assert lasso(x[:0], atoms, LAM, method=method).devices() == {device}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "valid"])
def test_samples_are_split_over_devices(kind):
    x, atoms = example(kind)
    devices, rows = jax.devices("cpu"), matrix(kind, x, atoms)
    assert_optimal(x, rows, solver(kind)(x, atoms, LAM, tol=1e-8, devices=devices), LAM)
    sharding = NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))
    sharded = jax.device_put(x[:2], sharding)
    codes = solver(kind)(sharded, atoms, LAM, tol=1e-8)
    assert_optimal(x[:2], rows, codes, LAM)
    assert codes.sharding.is_equivalent_to(sharding, codes.ndim)
    compiled = jax.jit(lambda x: solver(kind)(x, atoms, LAM))
    assert "xla_buffer_python" not in compiled.lower(sharded).as_text()
    assert "xla_buffer_python" in compiled.lower(cpu(x)).as_text()


def test_a_dense_warm_start_leaves_no_tiny_codes_behind():
    codes = lasso(np.array([[3.0, 0.1, 0.1]]), np.eye(3), 1.0, init=np.array([[2, 1e-6, -1e-6]]), method="cd")
    assert codes.tolist() == [[2, 0, 0]]


def test_a_wild_warm_start_does_no_harm():
    rng = np.random.default_rng(0)
    x, atoms, start = rng.normal(size=(5, 16)), rng.normal(size=(32, 16)), 1e5 * rng.normal(size=(5, 32))
    np.testing.assert_allclose(lasso(x, atoms, 2.0, init=start), lasso(x, atoms, 2.0), atol=1e-3)


@pytest.mark.slow
def test_under_jit_each_cpu_of_a_mesh_solves_its_own_samples(monkeypatch):
    rng, sizes, solve = np.random.default_rng(0), [], solvers.solve_descent
    x, atoms = rng.normal(size=(6, 4)).astype(np.float32), rng.normal(size=(8, 4)).astype(np.float32)
    slope = jax.grad(lambda x: lasso(x, atoms, 0.5).sum())
    expected = slope(x)

    def counted(problem, start, **options):
        sizes.append(len(problem.x))
        return solve(problem, start, **options)

    monkeypatch.setattr(solvers, "solve_descent", counted)
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))
    rows = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(slope)(rows), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(slope)(cpu(rows)), expected, atol=1e-4)
    # A gradient solves twice: to `tol`, and on to the exact support.
    assert sizes == [3, 3, 3, 3, 6, 6]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot keep a process to one core")
def test_the_cpu_solver_under_jit_does_not_wait_for_a_second_core():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, optax, sennit as sn
batches = [np.ones((256, 144), np.float32)] * 20
print(sn.train(lambda m, x: m.loss(x), sn.unsup.LinearPSD(144, 256), batches, optax.sgd(0.01)).step)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "20\n"
