"""Real processes: killed, signalled, out of room, and two at once on the loopback interface."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import sennit as sn
from sennit.cli.main import run
from sennit.files.container import read_file
from tests.models import assert_same

STEPS = 3000
OPTIONS = ["--atoms", "8", "--batch-size", "16", "--steps", str(STEPS), "--device", "cpu"]
PATIENCE = 240

# On the CPU, JAX's collectives would listen at the address of the host name.
ON_LOOPBACK = """
import functools, jaxlib._jax as runtime
runtime.make_gloo_tcp_collectives = functools.partial(runtime.make_gloo_tcp_collectives, hostname="127.0.0.1")
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The processes share a cache of compiled programs, which a kill may damage, apart from that of the tests."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return kept | cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


@pytest.fixture
def python(environment):
    with contextlib.ExitStack() as stack:

        def launch(program, *arguments):
            command = [sys.executable, "-c", ON_LOOPBACK + program, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment))
            stack.callback(process.kill)
            return process

        yield launch


@pytest.fixture
def start(matrix, python):
    def launch(out, *flags, data=matrix, before=""):
        program = f"{before}\nfrom sennit.cli.main import main\nmain()"
        return python(program, "train", data, "--out", out, *OPTIONS, *flags)

    return launch


@pytest.fixture(scope="module")
def unbroken(matrix, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert run(["train", str(matrix), "--out", str(out), *OPTIONS]) == 0
    return sn.load(out / "model.safetensors")


def saved_step(out):
    path = out / "checkpoint.safetensors"
    return int(read_file(path).tensors["training:step:0:"]) if path.exists() else -1


def wait_for_step(out, step, process):
    deadline = time.monotonic() + PATIENCE
    while saved_step(out) < step:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


@pytest.mark.slow
def test_a_run_that_is_killed_and_signalled_again_and_again_ends_as_an_unbroken_one(start, unbroken, tmp_path):
    # With a checkpoint after every other step, a kill is likely to land in the middle of a write.
    for number, status, ahead in [
        (signal.SIGKILL, -9, 1),
        (signal.SIGKILL, -9, 30),
        (signal.SIGINT, 130, 9),
        (signal.SIGTERM, 143, 9),
    ]:
        goal, process = saved_step(tmp_path) + ahead, start(tmp_path, "--resume", "--checkpoint-every", 2)
        wait_for_step(tmp_path, goal, process)
        assert run(["train", "--out", str(tmp_path), "--resume"]) == 1  # Its lock lasts as long as the process does.
        process.send_signal(number)
        code, errors = finish(process)
        assert (code, "--resume" in errors) == (status, status > 0)
    assert saved_step(tmp_path) < STEPS
    (tmp_path / ".filters.0123abcd.partial.png").touch()
    assert run(["train", "--out", str(tmp_path), "--resume"]) == 0
    assert_same(sn.load(tmp_path / "model.safetensors"), unbroken)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_running_out_of_room_leaves_the_last_checkpoint_whole(start, unbroken, tmp_path, matrix):
    # The checkpoint holds every loss so far, so it outgrows this limit on the size of a file part of the way in.
    limit = (
        "import os, resource, sys; sys.dont_write_bytecode = True; del os.environ['JAX_COMPILATION_CACHE_DIR']; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (14_000,) * 2)"
    )
    code, errors = finish(start(tmp_path, "--checkpoint-every", 200, before=limit))
    assert (code, errors.splitlines()[-1]) == (1, f"sennit: error: {tmp_path}/checkpoint.safetensors: File too large.")
    assert 0 < saved_step(tmp_path) < STEPS
    assert run(["train", "--out", str(tmp_path), "--resume"]) == 0
    assert_same(sn.load(tmp_path / "model.safetensors"), unbroken)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def pair(start, out, *flags, **options):
    cluster = ["--coordinator", free_address(), "--num-processes", 2, "--process-id"]
    # A folder each, as on machines that share no disk.
    return [start(out / str(number), *cluster, number, *flags, **options) for number in range(2)]


@pytest.mark.slow
def test_two_processes_survive_the_death_of_either_and_equal_one(start, matrix, tmp_path):
    # Each process finds the outliers in its own share, and here one share is empty.
    rows, matrix = np.load(matrix), tmp_path / "outliers.npy"
    rows[[5, 300, 599]] *= 100
    np.save(matrix, rows)
    start = functools.partial(start, data=matrix)
    for victim in (1, 0):
        goal, processes = saved_step(tmp_path / "0") + 20, pair(start, tmp_path, "--resume", "--checkpoint-every", 5)
        wait_for_step(tmp_path / "0", goal, processes[0])
        processes[victim].kill()
        code, errors = finish(processes[1 - victim])
        assert code != 0
        assert "another process" in errors
    steps = str(saved_step(tmp_path / "0") + 50)
    assert [finish(process)[0] for process in pair(start, tmp_path, "--resume", "--steps", steps)] == [0, 0]
    assert json.loads((tmp_path / "0/metrics.json").read_text())["outliers"] == 3
    assert run(["train", str(matrix), "--out", str(tmp_path / "one"), *OPTIONS, "--steps", steps]) == 0
    assert_same(sn.load(tmp_path / "0/model.safetensors"), sn.load(tmp_path / "one/model.safetensors"), atol=1e-4)


@pytest.mark.slow
def test_each_process_reads_only_its_own_images_and_a_signal_to_one_stops_both(start, tmp_path):
    from PIL import Image

    rng, folders = np.random.default_rng(0), [tmp_path / name for name in ("whole", "first", "second")]
    for number in range(4):
        picture = Image.fromarray(rng.integers(256, size=(30, 30), dtype=np.uint8))
        for folder in folders:
            folder.mkdir(exist_ok=True)
            picture.save(folder / f"{number}.png")
        (folders[2 - number // 2] / f"{number}.png").write_bytes(b"only the other process may read this")
    flags = ["--patch", "4", "--samples", "200", "--model", "dictionary"]

    def launch(out, *more):
        return start(out, *more, *flags, data=folders[1 + int(out.name)])

    processes = pair(launch, tmp_path, "--checkpoint-every", 5)
    wait_for_step(tmp_path / "0", 10, processes[0])
    processes[1].terminate()
    assert [finish(process)[0] for process in processes] == [143, 143]
    steps = str(saved_step(tmp_path / "0") + 10)
    assert run(["train", str(folders[0]), "--out", str(tmp_path / "0"), "--resume", "--steps", steps]) == 0
    assert run(["train", str(folders[0]), "--out", str(tmp_path / "one"), *OPTIONS, *flags, "--steps", steps]) == 0
    assert json.loads((tmp_path / "0/metrics.json").read_text())["steps"] == int(steps)
    assert_same(sn.load(tmp_path / "0/model.safetensors"), sn.load(tmp_path / "one/model.safetensors"), atol=1e-4)


RESUMED_IN_PYTHON = """
import sys, jax, jax.numpy as jnp, optax, sennit as sn
from sennit.devices import cluster

address, number, path = sys.argv[1:]
cluster.keep_to("cpu")
cluster.join(address, 2, int(number))
for steps in (4, 20):
    stopping = sn.EarlyStopping(lambda m: abs(m["w"] - 3), every=1)
    model, data = {"w": jnp.zeros(()), "key": jax.random.key(7)}, sn.DataLoader(jnp.ones(4))
    callbacks = [stopping, sn.Checkpoint(path, resume=True)]
    result = sn.train(
        lambda m, x: -m["w"] * x.mean(), model, data, optax.sgd(1.0), steps=steps, callbacks=callbacks,
        devices=jax.devices(),
    )
best = stopping.best_model
assert (result.step, best["w"], best["key"], result.model["key"]) == (6, 3, model["key"], model["key"])
"""


@pytest.mark.slow
def test_two_processes_resume_early_stopping_and_a_random_key(python, tmp_path):
    address = free_address()
    processes = [python(RESUMED_IN_PYTHON, address, number, tmp_path / str(number)) for number in range(2)]
    assert [finish(process)[0] for process in processes] == [0, 0]
