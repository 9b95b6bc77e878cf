"""The solvers on other devices, in exported programs, in threads and in other processes."""

import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl

import sennit as sn
from sennit import unsup
from sennit.unsup.solvers import lasso_cpu
from tests.unsup.solvers.problems import filter_matrix, flat, normal, reference

X, ATOMS, LAM = normal(0, 3, 8), normal(1, 12, 8) / 3, 0.3
IMAGES, FILTERS = normal(0, 2, 5, 4, 3), normal(1, 2, 2, 3, 4) / 3


def check_full_precision(device):
    exact = reference(X, ATOMS, LAM)
    x, atoms, images = jax.device_put((X, ATOMS, IMAGES), device)

    def loss(codes):
        return jnp.sum((x - codes @ atoms) ** 2) / 2

    result = unsup.fista(loss, lambda codes, step: sn.soft_shrink(codes, step * LAM), jnp.zeros((3, 12)), tol=1e-6)
    np.testing.assert_allclose(result.x, exact, atol=1e-4)

    def total(x):
        codes, info = unsup.lasso(x, atoms, LAM, return_info=True)
        return codes.sum() + info.objective.sum()

    by_codes = [np.linalg.pinv(np.float64(ATOMS[codes != 0])).sum(1) for codes in exact]
    np.testing.assert_allclose(jax.jit(jax.grad(total))(x), by_codes + X - exact @ ATOMS, atol=5e-5)

    codes, info = jax.jit(lambda x: unsup.conv_lasso(x, FILTERS, LAM, method="admm", return_info=True))(images)
    residuals = flat(IMAGES) - flat(codes) @ filter_matrix("valid", IMAGES, FILTERS)
    np.testing.assert_allclose(info.objective, (residuals**2).sum(1) / 2 + LAM * np.abs(flat(codes)).sum(1), rtol=3e-6)


@pytest.mark.slow
def test_the_solvers_keep_their_precision_under_tf32(tf32):
    check_full_precision(jax.devices("cpu")[0])


@pytest.mark.gpu
def test_the_solvers_keep_their_precision_on_a_gpu():
    check_full_precision(jax.devices("gpu")[0])


def test_the_device_of_the_arrays_picks_the_algorithm(device, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if device.platform == "cpu" else "cpu")
    solve = jax.jit(lambda x: unsup.lasso(x, ATOMS, LAM, tol=1e-4))
    for place in (device, jax.devices("cpu")[0]):
        x = jax.device_put(X, place)
        assert ("xla_buffer_python" in solve.lower(x).as_text()) == (place.platform == "cpu")
        assert solve(x).devices() == {place}
        np.testing.assert_allclose(solve(x), reference(X, ATOMS, LAM), atol=5e-3)


@pytest.mark.parametrize("method", ["auto", "cd"])
def test_weights_and_masks_under_jit_on_a_device(method, device):
    seen, x = np.arange(8) > 1, jax.device_put(X, device)
    codes = jax.jit(lambda x: unsup.lasso(x, ATOMS, np.full(12, LAM), tol=1e-4, mask=seen, method=method))(x)
    np.testing.assert_allclose(codes, reference(X[:, seen], ATOMS[:, seen], LAM), atol=1e-2)


MODELS = {
    "dense": lambda: (unsup.LinearPSD(8, 12, lam=LAM), X),
    "grey": lambda: (unsup.ConvDictionary(2, 1, 4), IMAGES[..., :1]),
    "colour": lambda: (unsup.ConvPSD(2, 3, 4), IMAGES),
    "many channels": lambda: (unsup.ConvDictionary((2,), 8, 4), X[None]),
    "steps": lambda: (unsup.ConvPSD(2, 3, 4, steps=3), IMAGES),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_for_a_gpu_needs_no_eigensolver_and_no_host_solver(name):
    model, x = MODELS[name]()
    step = jax.jit(jax.grad(lambda model, x: model.loss(x)))
    program = jax.export.export(step, platforms=["cuda"])(model, x).mlir_module()
    assert "stablehlo.while" in program
    assert not re.findall(r"custom_call @\w*(?:solver|callback|[eE]igh)", program)


def loops(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("while", "scan", "cond"):
            yield equation
        else:
            for inner in jax.tree.leaves(list(equation.params.values())):
                if hasattr(inner, "eqns"):
                    yield from loops(inner)


@pytest.mark.parametrize("method", ["fista", "admm", "backtracking"])
def test_iterations_run_in_loops_of_known_length_for_which_a_gpu_needs_no_host(method):
    def solve(x):
        if method == "backtracking":
            return unsup.fista(lambda z: jnp.sum((z - x) ** 2), sn.soft_shrink, x)
        return unsup.lasso(x, ATOMS, LAM, method=method)

    (outer,) = loops(jax.make_jaxpr(solve)(X))
    (inner,) = loops(outer.params["body_jaxpr"])
    assert inner.params["length"] >= 5
    assert not list(loops(inner.params["jaxpr"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lasso", "nonlinear", "omp"])
def test_a_model_that_runs_a_solver_is_exported_for_any_batch(name):
    decoder = sn.Dense.from_weights(sn.Param(ATOMS), False, jnp.tanh if name == "nonlinear" else None)
    model = unsup.OMPCoder(decoder, k=3) if name == "omp" else unsup.SparseCoder(decoder, lam=LAM)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: model.infer(x, tol=1e-4)))(rows)
    np.testing.assert_allclose(exported.call(X), model.infer(X, tol=1e-4), atol=1e-2)


def test_the_host_solver_cannot_be_exported_by_name():
    with pytest.raises(ValueError, match="method='auto'"):
        jax.export.export(jax.jit(lambda x: unsup.lasso(x, ATOMS, LAM, method="cd")))(X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lasso", "gradient", "omp", "nonlinear"])
def test_a_solver_runs_under_shard_map(name):
    model = unsup.SparseCoder(sn.Dense.from_weights(sn.Param(ATOMS), False, jnp.tanh), lam=LAM)
    solve = {
        "lasso": lambda x: unsup.lasso(x, ATOMS, LAM),
        "gradient": jax.grad(lambda x: unsup.lasso(x, ATOMS, LAM).sum()),
        "omp": lambda x: unsup.omp(x, ATOMS, k=2),
        "nonlinear": lambda x: model.infer(x, tol=1e-5),
    }[name]
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",)), jax.sharding.PartitionSpec("rows")
    split = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=rows, out_specs=rows))
    np.testing.assert_allclose(split(X[:2]), jax.jit(solve)(X[:2]), atol=2e-2)


def test_a_compiled_solver_warns_at_every_call():
    solve = jax.jit(lambda x: unsup.lasso(x, ATOMS, 0.05, max_iter=1))
    for _ in range(3):
        with pytest.warns(unsup.ConvergenceWarning):  # noqa: PT031
            solve(X)
            jax.effects_barrier()


SOLVERS = {
    "lasso": lambda x, **options: unsup.lasso(x, ATOMS, LAM, **options),
    "groups": lambda x, **options: unsup.lasso(x, ATOMS, LAM, groups=np.arange(12) // 2, **options),
    "conv_lasso": lambda x, **options: unsup.conv_lasso(x[None], ATOMS.T[None], LAM, **options),
    "omp": lambda x, **options: unsup.omp(x, ATOMS, error=0.1, **options),
}


@pytest.mark.parametrize(
    "name", ["lasso", "omp", *(pytest.param(n, marks=pytest.mark.slow) for n in ("groups", "conv_lasso"))]
)
def test_a_solver_that_returns_its_info_never_calls_the_host_from_a_gpu(name):
    def program(function):
        return jax.jit(jax.value_and_grad(function)).trace(X).lower(lowering_platforms=("cuda",)).as_text()

    assert "callback" not in program(lambda x: SOLVERS[name](x, return_info=True)[0].sum())
    assert "ffi_python_cpu_callback" in jax.jit(SOLVERS[name]).lower(X).as_text()
    assert "ffi_python_cpu_callback" not in jax.jit(lambda x: SOLVERS[name](x, return_info=True)).lower(X).as_text()


def test_two_solvers_that_overlap_give_blas_its_threads_back(monkeypatch):
    has_begun, may_end = ([threading.Event(), threading.Event()] for _ in range(2))
    on_gram = lasso_cpu._on_gram

    def waiting(problem, *arguments):
        has_begun[len(problem.x) - 1].set()
        may_end[len(problem.x) - 1].wait(60)
        return on_gram(problem, *arguments)

    monkeypatch.setattr(lasso_cpu, "_on_gram", waiting)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        threads = [threading.Thread(target=unsup.lasso, args=(X[:count], ATOMS, LAM)) for count in (1, 2)]
        for thread, event in zip(threads, has_begun):
            thread.start()
            assert event.wait(60)
        for thread, event in zip(threads, may_end):
            event.set()
            thread.join()
        assert threadpoolctl.threadpool_info()[: len(before)] == before


def run(program, **options):
    return subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], text=True, timeout=240, **options)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="cannot fork")
def test_a_solver_in_a_forked_worker_works_or_says_why_not():
    program = """
import multiprocessing, numpy as np, sennit as sn
x, atoms = np.float32([[3, 0]]), np.eye(2, dtype=np.float32)
model = sn.unsup.Dictionary(2, 2)
sn.unsup.lasso(x, atoms, 1.0, method="fista"), sn.unsup.lasso(x, atoms, 1.0)

def work(name):
    try:
        if name == "model":
            return model.infer(x)
        return (sn.unsup.omp(x, atoms, k=1) if name == "omp" else sn.unsup.lasso(x, atoms, 1.0, method=name)).tolist()
    except RuntimeError as error:
        return "spawn" in str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(work, ["auto", "omp", "fista", "model"]))
"""
    assert run(program) == "[[[2.0, 0.0]], [[3.0, 0.0]], True, True]\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Numba's cache is elsewhere")
def test_kernels_compile_with_nowhere_to_keep_them(tmp_path):
    # A file in the place of a folder stops even a user who may write anywhere.
    shutil.copytree(Path(sn.__file__).parent, tmp_path / "sennit", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in (tmp_path / "sennit").rglob("__init__.py"):
        (folder.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {
        "PYTHONPATH": str(tmp_path),
        "HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "home"),
    }
    program = "import sennit as sn; print(sn.__file__, sn.unsup.lasso([3.0], [[1.0]], 1.0).tolist())"
    assert run(program, env=environment, cwd=tmp_path) == f"{tmp_path / 'sennit' / '__init__.py'} [2.0]\n"
