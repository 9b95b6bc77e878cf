"""`train --shard`, on simulated devices."""

import math
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import sennit as sn
from sennit.cli.main import run
from sennit.devices import cluster
from sennit.training import trainer
from sennit.unsup.fit.row_samples import RowSampler
from tests.cli.test_processes import environment, finish, pair, python  # noqa: F401
from tests.models import assert_same

OPTIONS = ["--model", "topk", "--atoms", "88", "--k", "2", "--batch-size", "16"]
SHARDED = ["--devices", "cpu:0,cpu:1", "--shard"]


@pytest.fixture(scope="module")
def unsplit(matrix, tmp_path_factory):
    out = tmp_path_factory.mktemp("unsplit")
    assert run(["train", str(matrix), "--out", str(out), *OPTIONS, "--steps", "12"]) == 0
    return sn.load(out / "model.safetensors")


@pytest.mark.slow
def test_each_device_holds_its_share_and_the_run_resumes_on_any_number(sennit, matrix, unsplit, tmp_path, monkeypatch):
    engines = []

    def watched(*arguments):
        engines.append(build(*arguments))
        return engines[-1]

    build = trainer._engine
    monkeypatch.setattr(trainer, "_engine", watched)
    assert sennit("train", matrix, "--out", tmp_path, *OPTIONS, "--steps", 4, *SHARDED)[0] == 0
    assert sennit("train", "--out", tmp_path, "--resume", "--steps", 8)[0] == 0
    assert sennit("train", "--out", tmp_path, "--resume", "--steps", 12, *SHARDED)[0] == 0
    assert_same(sn.load(tmp_path / "model.safetensors"), unsplit, atol=1e-4)
    for engine in (engines[0], engines[2]):
        matrices = [array for array in engine.carry if array.ndim == 2]
        assert len(matrices) == 2 * 4  # Two weights, each with its mean and Adam's two moments.
        assert [[part.data.shape for part in array.addressable_shards] for array in matrices] == [[(44, 20)] * 2] * 8
    step = engine.one.lower(engine.carry, *engine.place((np.ones((16, 20), np.float32),))).compile().as_text()
    assert "f32[44,20]" in step
    assert not re.search(r"\[(88,20|20,88)\]", step)


@pytest.mark.slow
def test_two_processes_share_the_weights_and_resume(python, sennit, matrix, tmp_path):  # noqa: F811
    def start(out, *flags):
        program = "from sennit.cli.main import main; main()"
        return python(program, "train", matrix, "--out", out, *options, "--device", "cpu", "--shard", *flags)

    options = [*OPTIONS, "--model", "batch-topk"]
    assert sennit("train", matrix, "--out", tmp_path / "whole", *options, "--steps", 12)[0] == 0
    for flags in (["--steps", 4], ["--resume", "--steps", 12]):
        for status, printed in map(finish, pair(start, tmp_path, *flags)):
            assert status == 0, printed
    assert_same(*(sn.load(tmp_path / name / "model.safetensors") for name in ("0", "whole")), atol=1e-4)
    assert not list(tmp_path.glob("1/*"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tied", "batch-topk", "gated", "psd"])
def test_shards_give_the_model_and_the_figures_of_one_device(model, matrix, tmp_path):
    options = {"atoms": 88, "batch_size": 16, "steps": 12, "lam": 0.2}
    whole = sn.unsup.fit(matrix, model, **options)
    sharded = {"out": tmp_path, "devices": ["cpu:0", "cpu:1"], "shard": True}
    sn.unsup.fit(matrix, model, **options | {"steps": 6}, **sharded)
    cut = sn.unsup.fit(matrix, model, **options, **sharded, resume=True)
    assert cut.metrics == pytest.approx(whole.metrics, rel=0.02, abs=2e-3)
    assert_same(sn.load(tmp_path / "model.safetensors"), whole.model, atol=1e-2 if model == "psd" else 1e-4)
    assert_same(sn.load(tmp_path / "model.safetensors", like=cut.model), cut.model, atol=0)


WATCHED = """
import sys, tracemalloc, jax, numpy as np, sennit as sn
from sennit.unsup.fit import metrics
from sennit.unsup.sae import calibration
jax.config.update("jax_num_cpu_devices", 8)
rng, fit = np.random.default_rng(0), sn.unsup.fit
x = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 256))
options = dict(atoms=65536, k=4, batch_size=24, out=sys.argv[1], devices="all", shard=True, rows=True)
# A simulated device may adopt the memory of a NumPy array, which would then count as the host's.
put = jax.device_put
jax.device_put = lambda x, *a, **k: put(x, *a, **k).copy() if type(x) is np.ndarray else put(x, *a, **k)
# Blocks of scores have a fixed size, which is small only beside a large model.
metrics._MOST_VALUES_AT_ONCE = calibration._SCORES_AT_ONCE = 1 << 20
tracemalloc.start()
fit(x, sys.argv[2], steps=2, **options)
fit(x, sys.argv[2], steps=3, resume=True, **options)
print(tracemalloc.get_traced_memory()[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("model", ["topk", "batch-topk"])
def test_no_device_or_host_ever_holds_a_whole_weight(model, tmp_path):
    """Every program that a run compiles is read, from its start to its saved model, and again as it resumes."""
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}/programs --xla_dump_hlo_as_text", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", WATCHED, tmp_path / "run", model]
    peak = int(subprocess.check_output(command, env=os.environ | flags, timeout=600))
    shutil.rmtree(tmp_path / "run")
    largest, steps = {}, []
    for path in tmp_path.glob("programs/*after_optimizations.txt"):
        shapes = set(re.findall(r"\w\[([\d,]+)\]", path.read_text()))
        largest[path.name] = max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
        steps += [shapes] if "jit_step" in path.name else []
    assert [name for name, size in largest.items() if size >= 65536 * 256] == []
    assert steps
    assert all("24,8192" in shapes and not {"24,65536", "65536,24", "1,1572864"} & shapes for shapes in steps)
    assert peak < 4 * 65536 * 256


def test_what_cannot_be_split_is_refused(sennit, matrix, tmp_path):
    assert "Pass --devices all" in sennit("train", matrix, "--out", tmp_path, "--shard")[1]
    assert "7 atoms equally among 2" in sennit("train", matrix, "--out", tmp_path, "--atoms", 7, *SHARDED)[1]


def test_shards_make_room_for_a_dictionary_that_one_card_cannot_hold(sennit, matrix, tmp_path, monkeypatch):
    class Card:
        platform = "gpu"

    # Seven copies of two weights of 20 × 2²² take 4.4 GiB.
    monkeypatch.setattr(cluster, "start", lambda *_: cluster.Placement(Card, [Card] * 4))
    monkeypatch.setattr(cluster, "memory_of", lambda device: 2 << 30)
    monkeypatch.setattr(cluster, "host_memory", lambda: 8 << 30)
    monkeypatch.setattr(RowSampler, "dataset", lambda *_: sys.exit(77))
    options = ("--model", "topk", "--atoms", 1 << 22, "--batch-size", 4, "--devices", "all", "--out", tmp_path)
    assert "or pass --shard" in sennit("train", matrix, *options)[1]
    assert sennit("train", matrix, *options, "--shard")[0] == 77
