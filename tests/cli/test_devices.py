"""What the command line asks of devices, and says of their errors. No test here needs a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from sennit.devices import cluster
from sennit.unsup.fit.patch_samples import PatchSampler
from sennit.unsup.fit.row_samples import RowSampler

GIB = 2**30


@pytest.fixture
def reaches_the_data(sennit, tmp_path, monkeypatch):
    """Whether `train` gets as far as drawing samples, on a device with so many bytes."""

    def stop(*arguments):
        sys.exit(77)

    def attempt(memory, *arguments):
        monkeypatch.setattr(cluster, "memory_of", lambda device: memory)
        monkeypatch.setattr(cluster, "host_memory", lambda: memory)
        status, printed = sennit("train", *arguments, "--out", tmp_path / "run")
        assert status == 77 or ("--atoms" in printed and f"has {memory / GIB:,.1f} GiB" in printed)
        return status == 77

    monkeypatch.setattr(RowSampler, "dataset", stop)
    monkeypatch.setattr(PatchSampler, "dataset", stop)
    return attempt


def test_the_limit_on_atoms_follows_the_memory_of_the_device(reaches_the_data, tmp_path):
    np.save(tmp_path / "wide.npy", np.eye(4, 4096))
    wide = (tmp_path / "wide.npy", "--atoms", 131_072)  # The weights alone take 2 GiB.
    assert [reaches_the_data(size * GIB, *wide) for size in (4, 80)] == [False, True]
    maps = ("--model", "conv-psd", "--atoms", 100_000)  # One batch of codes takes 1.7 GiB.
    assert [reaches_the_data(size * GIB, *maps) for size in (4, 80)] == [False, True]
    assert not reaches_the_data(4 * GIB, "--batch-size", 50_000, "--atoms", 50_000)


def test_a_card_needs_no_room_for_the_checkpoint_and_its_machine_none_for_the_codes(sennit, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "host_memory", lambda: 4 * GIB)
    monkeypatch.setattr(PatchSampler, "dataset", lambda *_: sys.exit(77))

    def on_a_card(size):
        card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": size * GIB})
        monkeypatch.setattr(cluster, "start", lambda *_: cluster.Placement(card))
        return sennit("train", "--model", "conv-psd", "--atoms", 100_000, "--out", tmp_path)

    assert "but the device has 4.0 GiB" in on_a_card(4)[1]
    assert on_a_card(80)[0] == 77


def test_memory_is_that_of_the_card_or_the_least_of_the_machine_and_its_container(tmp_path, monkeypatch):
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 123})
    assert cluster.memory_of(card) == 123
    monkeypatch.setattr(cluster, "_CONTAINER_LIMITS", [tmp_path / "limit", tmp_path / "absent"])
    (tmp_path / "limit").write_text("max\n")
    assert cluster.memory_of(jax.devices("cpu")[0]) > GIB
    (tmp_path / "limit").write_text("456\n")
    assert cluster.memory_of(jax.devices("cpu")[0]) == 456


@pytest.mark.parametrize(
    ("flags", "gpus"), [((), None), (("--device", "gpu:1"), [1]), (("--devices", "gpu:2, gpu:3"), [2, 3])]
)
def test_each_of_several_processes_takes_only_the_cards_that_it_names(
    sennit, matrix, tmp_path, monkeypatch, flags, gpus
):
    asked = {}

    def initialize(*arguments, **options):
        asked.update(options)
        sys.exit(77)

    monkeypatch.setattr(cluster, "_wait_for", lambda host, port: None)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    joining = ("--coordinator", "127.0.0.1:1", "--num-processes", 2, "--process-id", 1)
    assert sennit("train", matrix, "--out", tmp_path, *joining, *flags)[0] == 77
    assert asked["local_device_ids"] == gpus


@pytest.mark.parametrize(
    ("cause", "is_distributed", "said"),
    [
        ("INTERNAL: NCCL operation failed: invalid usage.\nDuplicate GPU detected", True, "NCCL, which connects"),
        ("INTERNAL: NCCL operation failed: unhandled cuda error", False, "NCCL, which connects"),
        ("UNKNOWN: Gloo all-reduce failed: Connection reset by peer", True, "Lost the connection"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB", True, "Out of memory. Lower"),
        ("INTERNAL: the algorithm is unavailable", True, "INTERNAL"),
    ],
)
def test_a_devices_error_is_reported_as_what_it_is(sennit, tmp_path, monkeypatch, cause, is_distributed, said):
    def fail(*arguments):
        raise jax.errors.JaxRuntimeError(cause)

    monkeypatch.setattr(cluster, "start", fail)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    status, printed = sennit("train", "--out", tmp_path)
    assert (status, printed.count("\n")) == (1, 1)
    assert printed.startswith(f"sennit: error: {said}")
    assert printed.endswith(cause.replace("\n", " ") + "\n")


# XLA ends the process on a flag that it does not know, and reads its flags when the first device starts.
DETERMINISTIC = """
import os, sys
from jax._src import xla_bridge
from sennit.cli.main import run
from sennit.devices import cluster

make_deterministic = cluster.make_deterministic
cluster.make_deterministic = lambda: print(xla_bridge.backends_are_initialized()) or make_deterministic()
print(run(sys.argv[1:]), os.environ["XLA_FLAGS"])
"""


@pytest.mark.slow
def test_deterministic_reaches_xla_before_it_starts_and_keeps_its_other_flags(matrix, tmp_path):
    other = "--xla_cpu_parallel_codegen_split_count=1"
    command = [sys.executable, "-c", DETERMINISTIC, "train", matrix, "--out", tmp_path, "--deterministic"]
    environment = os.environ | {"XLA_FLAGS": other}
    done = subprocess.run([*command, "--atoms", "1", "--steps", "1"], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "0", other, "--xla_gpu_deterministic_ops=true"], done.stderr
    assert '"deterministic": true' in (tmp_path / "settings.json").read_text()


@pytest.mark.slow
def test_a_batch_size_that_cannot_be_honoured_gets_a_warning(sennit, matrix, tmp_path):
    options = ("--atoms", 4, "--steps", 1, "--out", tmp_path, "--overwrite")
    assert "only 540 training samples" in sennit("train", matrix, *options, "--batch-size", 541)[1]
    assert (
        "does not divide among 2" in sennit("train", matrix, *options, "--batch-size", 7, "--devices", "cpu:0,cpu:1")[1]
    )
