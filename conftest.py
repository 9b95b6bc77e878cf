"""Settings shared by the tests and the docstring examples."""

import contextlib
import gc
import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

# Most of the suite's time is compilation, which is quicker in one piece when the other cores are busy with tests, and
# far quicker with the older code generator that JAX 0.10 still has. Later versions refuse that flag.
older_generator = "--xla_cpu_use_fusion_emitters=false" if jax.__version__.startswith("0.10.") else ""
os.environ.setdefault("XLA_FLAGS", f"--xla_cpu_parallel_codegen_split_count=1 {older_generator}")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")

import sennit as sn  # noqa: E402
from tests.tf32 import imitated_tf32  # noqa: E402

# Tracing makes many short-lived objects, and the usual thresholds spend a tenth of the time collecting them.
gc.set_threshold(100_000, 50, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--tf32", action="store_true", help="Round matrix products as an NVIDIA GPU does by default.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("no GPU")


@pytest.fixture(autouse=True, scope="session")
def _compile_once(tmp_path_factory):
    """Many tests build the same programs anew. With SENNIT_TEST_CACHE set to a folder, later runs reuse them too."""
    folder = os.environ.get("SENNIT_TEST_CACHE") or tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


# Most programs here are so small that optimising them would take most of the time. These run long, or check what
# survives XLA's optimisations.
OPTIMISED = {"test_ode", "test_commands", "test_processes", "test_pooling", "test_trainer", "test_loop"}


@pytest.fixture(autouse=True, scope="module")
def _optimisations(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in OPTIMISED)


# The code that these test must choose its own precision. Ordinary layers keep JAX's default, under which a GPU
# multiplies with ten bits of mantissa, so their comparisons with NumPy ask for more.
CHOOSES_ITS_PRECISION = ("tests/unsup/solvers/", "tests/solve/", "tests/layers/test_ode", "tests/test_examples")


@pytest.fixture(autouse=True)
def _precision(request):
    is_left_alone = request.node.nodeid.startswith(CHOOSES_ITS_PRECISION) or "tf32" in request.fixturenames
    jax.config.update("jax_default_matmul_precision", None if is_left_alone else "highest")


@pytest.fixture(autouse=True, scope="session")
def _tf32_throughout(request):
    with imitated_tf32() if request.config.getoption("tf32") else contextlib.nullcontext():
        yield


@pytest.fixture
def tf32():
    """One test under a GPU's default arithmetic."""
    with imitated_tf32():
        yield


@pytest.fixture(autouse=True)
def _fresh_start(doctest_namespace):
    sn.seed(0)
    doctest_namespace.update(sn=sn, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """A device other than the first CPU."""
    return jax.devices("cpu")[1] if request.param == "simulated" else jax.devices("gpu")[0]
