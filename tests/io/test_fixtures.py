"""Files that released versions wrote. They are never regenerated."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit.cli.main import run
from sennit.io.container import FORMAT_VERSION

FIXTURES = Path(__file__).parent.parent / "fixtures"
VERSIONS = pytest.mark.parametrize(
    "folder", [FIXTURES / f"v{n}" for n in range(1, FORMAT_VERSION + 1)], ids=lambda p: p.name
)


@VERSIONS
def test_every_built_in_model_still_gives_the_output_that_was_saved_with_it(folder):
    cases = sn.load(folder / "models.safetensors")
    assert len(cases) > 40
    outputs = jax.jit(lambda cases: {name: model(x) for name, (model, x, _) in cases.items()})(cases)
    for name, (_, _, expected) in cases.items():
        for found, saved in zip(jax.tree.leaves(outputs[name]), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(found, saved, atol=0.02 if "solver" in name else 1e-4, err_msg=name)


@VERSIONS
def test_a_checkpoint_still_resumes(folder, tmp_path):
    # It holds two steps of SGD at rate 1 and momentum 0.5 down a slope of 1: w = −1 − 1.5, and the next step is 1.75.
    path = shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    shared = sn.Param(jnp.zeros((1, 2)))
    model, resume = sn.Group(w=shared, tied=shared.T), sn.Checkpoint(path, resume=True)
    result = sn.train(lambda m: m.w.sum(), model, [()] * 3, optax.sgd(1.0, momentum=0.5), callbacks=[resume])
    assert (result.losses.tolist(), result.model.tied.tolist()) == ([0, -2, -5], [[-4.25], [-4.25]])


@VERSIONS
def test_a_run_of_the_command_line_still_encodes_and_resumes(folder, tmp_path):
    out = shutil.copytree(folder / "run", tmp_path / "run")
    rows = str(folder / "rows.npy")
    assert run(["encode", str(out), rows, "--out", str(tmp_path / "codes.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "codes.npy"), np.load(folder / "codes.npy"), atol=1e-4)
    assert run(["train", rows, "--out", str(out), "--resume", "--steps", "12"]) == 0
