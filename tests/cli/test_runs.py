"""No command loses the work of another."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sennit as sn
from sennit.files import locks
from sennit.unsup.fit import fitting, plots
from tests.models import assert_same

NEW = ("--atoms", 4, "--steps", 25)


@pytest.fixture
def out(matrix_run, tmp_path):
    return shutil.copytree(matrix_run, tmp_path / "run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def atoms_in(folder):
    """According to the model, the checkpoint and the settings."""
    counts = {len(sn.load(folder / f"{name}.safetensors").model.atoms) for name in ("model", "checkpoint")}
    return counts | {json.loads((folder / "settings.json").read_text())["atoms"]}


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture
def stopped_overwrite(sennit, matrix, out, monkeypatch):
    def stop(error=KeyboardInterrupt):
        with monkeypatch.context() as patch:
            patch.setattr(plots, "save_loss_curve", raising(error))
            return sennit("train", matrix, "--out", out, "--overwrite", *NEW)

    return stop


@pytest.mark.slow
def test_an_overwrite_that_diverges_leaves_the_earlier_run_and_nothing_else(sennit, matrix, out):
    before, names = contents(out), sorted(out.iterdir())
    status, printed = sennit("train", matrix, "--out", out, "--overwrite", *NEW, "--rate", 1e30)
    assert (status, "not finite at step" in printed) == (1, True)
    assert (contents(out), sorted(out.iterdir())) == (before, names)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError(errno.ENOSPC, "No space"), 1)])
def test_a_stopped_overwrite_leaves_the_earlier_run_until_it_is_resumed(sennit, out, stopped_overwrite, error, status):
    before = contents(out)
    assert stopped_overwrite(error)[0] == status
    assert contents(out) == before
    assert "float32[20, 16]" in sennit("inspect", out)[1]
    status, printed = sennit("train", "--out", out, "--resume")
    assert (status, "from step 25, to replace the run" in printed) == (0, True)
    assert (atoms_in(out), list(out.glob(".*"))) == ({4}, [])


@pytest.mark.slow
def test_the_earlier_run_can_be_resumed_by_its_own_options(sennit, out, stopped_overwrite):
    stopped_overwrite()
    assert "--atoms 4, not 5" in sennit("train", "--out", out, "--resume", "--atoms", 5)[1]
    status, printed = sennit("train", "--out", out, "--resume", "--atoms", 16, "--steps", 1501)
    assert (status, "from step 1500" in printed, "is dropped" in printed) == (0, True, True)
    assert (atoms_in(out), list(out.glob(".*"))) == ({16}, [])


@pytest.mark.slow
def test_a_crash_among_the_last_moves_is_made_good_by_the_next_command(sennit, matrix, out, monkeypatch):
    replace = Path.replace

    def crash_at_the_model(path, target):
        if target == out / "model.safetensors":
            raise OSError(errno.EIO, "Crash")
        return replace(path, target)

    earlier = sn.load(out / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crash_at_the_model)
        assert sennit("train", matrix, "--out", out, "--overwrite", *NEW)[0] == 1
    assert_same(sn.load(out / "model.safetensors"), earlier)
    assert "already holds a run" in sennit("train", matrix, "--out", out)[1]
    assert (atoms_in(out), list(out.glob(".*"))) == ({4}, [])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
def test_a_second_command_on_a_folder_is_refused(sennit, matrix, tmp_path, monkeypatch, flags):
    second, run_training = [], fitting.under_way

    def meanwhile(*arguments, **options):
        second.extend(sennit("train", matrix, "--out", tmp_path / "link", *flags))
        return run_training(*arguments, **options)

    (tmp_path / "link").symlink_to("run")
    monkeypatch.setattr(fitting, "under_way", meanwhile)
    assert sennit("train", matrix, "--out", tmp_path / "run", *NEW)[0] == 0
    assert (second[0], "Another command is writing" in second[1]) == (1, True)
    assert atoms_in(tmp_path / "run") == {4}


def test_earlier_codes_stand_against_a_failure_and_against_a_second_command(sennit, matrix, matrix_run, tmp_path):
    np.save(tmp_path / "nan.npy", np.full((5, 20), np.nan))
    codes = tmp_path / "out" / "codes.npy"
    assert sennit("encode", matrix_run, matrix, "--out", codes)[0] == 0
    before = contents(codes.parent)
    assert sennit("encode", matrix_run, matrix, tmp_path / "nan.npy", "--out", codes)[0] == 1
    with locks.claimed(codes, codes.with_name(".codes.npy.lock")):
        assert "Another command is writing" in sennit("encode", matrix_run, matrix, "--out", codes)[1]
    assert (contents(codes.parent), list(before)) == (before, ["codes.npy"])


def test_a_file_system_without_locks_gets_a_warning(sennit, matrix, matrix_run, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_lock", raising(OSError(errno.ENOLCK, "No locks available")))
    status, printed = sennit("encode", matrix_run, matrix, "--out", tmp_path / "codes.npy")
    assert (status, "cannot be locked" in printed) == (0, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"atoms": "16"}, "--atoms must be of type int"),
        ({"data": 1.5}, "--data must be of type"),
        ({"k": 1.5}, "--k must be of type"),
        ({"model": "pca"}, "no model pca"),
        ({"version": 99, "novelty": 1}, "newer Sennit"),
    ],
)
def test_settings_that_cannot_be_used_are_named(sennit, out, change, words):
    path = out / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, printed = sennit("train", "--out", out, "--resume")
    assert (status, words in printed) == (1, True)
