"""Native code gives what plain JAX gives, and gives way to it when switched off or when JAX differs."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit import unsup
from sennit.cpu import ffi, switch
from tests.layers.test_conv import correlated
from tests.unsup.solvers.problems import normal, reference

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or ffi.registers(np.dtype(np.float32)) is None, reason="no native code here"
)
X, ATOMS = normal(0, 3, 8), normal(1, 12, 8) / 3
IMAGES, FILTERS = normal(0, 64, 5, 4, 3), normal(1, 2, 2, 3, 4) / 3
HEADER = Path("xla", "ffi", "api", "c_api.h")


def native_calls(lowered):
    return re.findall(r"custom_call @(sennit_|\w*buffer_python)", lowered.as_text())


def run(function, *arguments):
    """The result, and whether the program that gave it calls native code of ours."""
    lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments)
    return lowered.compile()(*arguments), bool(native_calls(lowered))


def convolve(images):
    return sn.Conv.from_weights(sn.Param(FILTERS), False)(images)


def conv_step():
    encoder = sn.Conv((3, 3), 3, 4, jnp.tanh, stride=2, padding="same")
    model = sn.Chain(encoder, sn.MaxPool(1), encoder.transposed())
    return jax.value_and_grad(lambda model: jnp.mean(model(IMAGES) ** 2)), model


def sparse_step(sparsifier):
    return jax.value_and_grad(lambda model: model.loss(X)), unsup.sparse_autoencoder(8, 20, sparsifier)


def conv_psd_step():
    return jax.grad(lambda model: model.loss(IMAGES[:2])), unsup.ConvPSD(2, 3, 4, steps=3)


def objective_of(solver, x, atoms, **options):
    return lambda x: solver(x, atoms, 0.3, tol=1e-4, return_info=True, **options)[1].objective, x


slow = pytest.mark.slow
PROGRAMS = [
    pytest.param(conv_step, id="convolution"),
    pytest.param(lambda: sparse_step(unsup.TopK(3)), id="top-k"),
    pytest.param(lambda: objective_of(unsup.lasso, X, ATOMS), id="lasso"),
    pytest.param(lambda: (lambda x: unsup.omp(x, ATOMS, k=3), X), id="omp"),
    pytest.param(lambda: sparse_step(unsup.BatchTopK(3)), id="batch top-k", marks=slow),
    pytest.param(lambda: objective_of(unsup.lasso, X, ATOMS, method="cd"), id="lasso by name", marks=slow),
    pytest.param(lambda: objective_of(unsup.conv_lasso, IMAGES[:2], FILTERS), id="conv lasso", marks=slow),
    pytest.param(lambda: (jax.vmap(lambda x: unsup.omp(x, ATOMS, error=0.5)), X), id="mapped omp", marks=slow),
    pytest.param(conv_psd_step, id="fixed steps", marks=slow),
]


@pytest.mark.parametrize("build", PROGRAMS)
def test_the_switch_removes_native_code_and_keeps_the_result(build, monkeypatch):
    function, argument = build()
    monkeypatch.delenv("SENNIT_PLAIN_JAX", raising=False)
    native, is_native = run(function, argument)
    monkeypatch.setenv("SENNIT_PLAIN_JAX", "1")
    plain, is_still_native = run(function, argument)
    assert (is_native, is_still_native) == (True, False)
    for found, expected in zip(jax.tree.leaves(native), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-5)


def test_a_large_step_has_no_workspace_when_switched_off(monkeypatch):
    monkeypatch.setenv("SENNIT_PLAIN_JAX", "1")
    x = np.ones((1 << 17, 2), np.float32)
    model = sn.Chain(sn.Dense(2, 32, jnp.tanh), sn.Dense(32, 32, jnp.tanh), sn.Dense(32, 2))
    trainer = sn.Trainer(lambda model, x: jnp.mean(model(x) ** 2), model, optax.sgd(0.1))
    trainer.step(x)
    assert not native_calls(trainer._engine.one.lower(trainer._engine.carry, x))


@pytest.fixture
def warnings_of_a_new_process(monkeypatch, caplog):
    monkeypatch.delenv("SENNIT_PLAIN_JAX", raising=False)
    monkeypatch.setattr(switch, "_verdicts", {})
    monkeypatch.setattr(logging.getLogger("sennit"), "propagate", True)
    return lambda: [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def check_convolution(*, is_native):
    result, calls = run(convolve, IMAGES)
    np.testing.assert_allclose(result, correlated(IMAGES, FILTERS, ((0, 0), (0, 0))), atol=1e-5)
    assert calls == is_native


def check_lasso(*, is_native):
    result, calls = run(lambda x: unsup.lasso(x, ATOMS, 0.3, tol=1e-4), X)
    np.testing.assert_allclose(result, reference(X, ATOMS, 0.3), atol=1e-2)
    assert calls == is_native


def test_the_installed_jax_passes_every_check(warnings_of_a_new_process):
    check_convolution(is_native=True)
    check_lasso(is_native=True)
    assert warnings_of_a_new_process() == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("API_MAJOR 0", "API_MAJOR 1", "version is 1."),
        (r"API_MINOR \d+", "API_MINOR 2", "version is 0.2"),
        (r"  XLA_FFI_Args args;", r"  void* more;\g<0>", "XLA_FFI_CallFrame"),
        (r"  void\*\* args;", r"\g<0> int64_t more;", "XLA_FFI_Args"),
        (r"XLA_FFI_DataType dtype;\s+void\* data;", "void* data; XLA_FFI_DataType dtype;", "XLA_FFI_Buffer"),
        (r"int minor_version;", "int64_t minor_version;", "XLA_FFI_Api_Version"),
        (r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_State_Set\);", "", "XLA_FFI_Api "),
        ("Extension_Metadata = 1", "Extension_Metadata = 2", "metadata"),
    ],
)
def test_another_layout_of_xlas_structures_is_seen(old, new, cause, tmp_path, monkeypatch, warnings_of_a_new_process):
    (tmp_path / HEADER).parent.mkdir(parents=True)
    (tmp_path / HEADER).write_text(re.sub(old, new, (jax.ffi.include_dir() / HEADER).read_text("utf-8")), "utf-8")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    for _ in range(2):
        check_convolution(is_native=False)
    (warning,) = warnings_of_a_new_process()
    assert "plain JAX" in warning
    assert cause in warning


def refuse(*arguments, **options):
    raise TypeError("takes other arguments now")


@pytest.mark.parametrize(
    ("name", "value", "convolution", "lasso"),
    [
        ("jax.ffi.include_dir", lambda: "nowhere", False, True),
        ("jax.ffi.ffi_call", refuse, False, True),
        ("jax.experimental.buffer_callback.buffer_callback", refuse, True, False),
        ("jax.experimental.buffer_callback.buffer_callback", lambda *_, **__: jnp.zeros_like, True, False),
        ("jax.interpreters.mlir.lower_fun", refuse, False, False),
        ("jax.interpreters.batching.primitive_batchers", None, False, False),
        ("jax._src.checkify.error_checks", {}, False, False),
    ],
)
def test_a_name_that_has_changed_costs_only_speed(
    name, value, convolution, lasso, monkeypatch, warnings_of_a_new_process
):
    monkeypatch.setattr(name, value)
    check_convolution(is_native=convolution)
    check_lasso(is_native=lasso)
    assert len(warnings_of_a_new_process()) == 1


def in_a_new_process(program, **environment):
    environment = {**os.environ, "SENNIT_PLAIN_JAX": "", **environment}
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, env=environment)


SMALL_JOBS = """
import jax, numpy as np, sennit as sn
x, atoms = np.float32([[3, 0]]), np.eye(2, dtype=np.float32)
conv = sn.Conv.from_weights(sn.Param(np.ones((2, 1, 1), np.float32)))
results = conv(np.ones((64, 3, 1), np.float32))[0], sn.unsup.TopK(1)(x), sn.unsup.omp(x, atoms, k=1)
results += sn.unsup.lasso(x, atoms, 1.0, method="cd"), jax.jit(lambda x: sn.unsup.lasso(x, atoms, 1.0))(x)
print([round(float(result.sum()), 1) for result in results])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['llvmlite'] = sys.modules['numba'] = None",
        "import numba.core.cgutils; del numba.core.cgutils.false_bit",
        "import jax.interpreters.ad; del jax.interpreters.ad.is_undefined_primal",
    ],
)
def test_a_process_with_other_libraries_works_and_says_so_once(damage, tmp_path):
    process = in_a_new_process(f"import sys; {damage}{SMALL_JOBS}", NUMBA_CACHE_DIR=str(tmp_path))
    assert process.stdout == "[4.0, 3.0, 3.0, 2.0, 2.0]\n"
    assert process.stderr.count("falls back to plain JAX") == 1


@pytest.mark.slow
def test_a_routine_runs_on_one_thread_if_malloc_fails(tmp_path):
    handler = ffi._HANDLER.read_text("utf-8").replace("@malloc", "@nothing")
    failing = handler.replace("declare ptr @nothing(i64)", "define internal ptr @nothing(i64 %size) { ret ptr null }")
    assert failing != handler
    (tmp_path / "handler.ll").write_text(failing, "utf-8")
    # The bridge's own trial asks for two threads, and checks the result.
    program = (
        f"import pathlib; from sennit.cpu import ffi; ffi._HANDLER = pathlib.Path({str(tmp_path)!r}, 'handler.ll')"
    )
    assert in_a_new_process(f"{program}; print(ffi.is_available())").stdout == "True\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_new_shapes_cost_next_to_no_memory():
    program = """
import gc, jax, numpy as np, sennit as sn
layer, pages = sn.Conv((3, 3), 3, 16, padding="same"), []
for height in range(8, 32):
    jax.jit(jax.grad(lambda m, x: (m(x) ** 2).sum(), (0, 1))).lower(layer, np.ones((64, height, 8, 3), np.float32))
    jax.clear_caches(), gc.collect()
    pages.append(int(open("/proc/self/statm").read().split()[1]))
print((pages[-1] - pages[7]) / 16 * 4096)
"""
    assert float(in_a_new_process(program).stdout) < 300_000


def test_past_the_limit_on_machine_code_new_shapes_go_to_xla(monkeypatch):
    monkeypatch.delenv("SENNIT_PLAIN_JAX", raising=False)
    check_convolution(is_native=True)
    monkeypatch.setattr(ffi, "_MOST_BYTES", 0)
    images = normal(2, 67, 3, 2, 3)
    result, is_native = run(convolve, images)
    np.testing.assert_allclose(result, correlated(images, FILTERS, ((0, 0), (0, 0))), atol=1e-5)
    assert not is_native
    check_convolution(is_native=True)


def test_the_folder_does_not_hide_the_function_of_its_name():
    assert sn.cpu(jnp.ones(1)).devices() == {jax.devices("cpu")[0]}
