import numpy as np
import pytest

from sennit.cli.main import run


@pytest.fixture
def sennit(capsys):
    """Runs the command in this process, and gives its status and all that it printed."""

    def call(*arguments):
        status = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call


@pytest.fixture(scope="session")
def matrix(tmp_path_factory):
    """Rows of 20 features that lie in a space of 3, far from the origin and in large units."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("data") / "rows.npy"
    np.save(path, 500 + 100 * rng.normal(size=(600, 3)) @ rng.normal(size=(3, 20)))
    return path


@pytest.fixture(scope="session")
def matrix_run(tmp_path_factory, matrix):
    out = tmp_path_factory.mktemp("run")
    assert run(["train", str(matrix), "--out", str(out), "--atoms", "16", "--lam", "0.1", "--steps", "1500"]) == 0
    return out
