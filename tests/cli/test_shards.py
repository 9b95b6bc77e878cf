"""`train --shard`, on simulated devices."""

import re
import sys

import numpy as np
import pytest

import sennit as sn
from sennit.cli.main import run
from sennit.devices import cluster
from sennit.unsup.fit import fitting
from sennit.unsup.fit.row_samples import RowSampler
from tests.cli.test_processes import environment, finish, on_loopback, pair, python  # noqa: F401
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

    def watched(*arguments, **options):
        result = sn.train(*arguments, **options)
        engines.append(result.trainer._engine)
        return result

    monkeypatch.setattr(fitting, "train", watched)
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


@on_loopback
@pytest.mark.slow
def test_two_processes_share_the_weights_and_resume(python, sennit, matrix, unsplit, tmp_path):  # noqa: F811
    def start(out, *flags):
        program = "from sennit.cli.main import main; main()"
        return python(program, "train", matrix, "--out", out, *OPTIONS, "--device", "cpu", "--shard", *flags)

    assert sennit("train", matrix, "--out", tmp_path / "0", *OPTIONS, "--steps", 4)[0] == 0
    for status, printed in map(finish, pair(start, tmp_path, "--resume", "--steps", 12)):
        assert status == 0, printed
    assert_same(sn.load(tmp_path / "0/model.safetensors"), unsplit, atol=1e-4)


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
