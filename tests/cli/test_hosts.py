"""What the commands for a host say before they need PyTorch. `tests/peers/test_host_jobs.py` has the rest."""

import sys

import pytest

import sennit as sn


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "book.txt").write_text("A rope is plaited.")
    sn.unsup.save_sae("sae", sn.unsup.sparse_autoencoder(8, 16, sn.unsup.TopK(2)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train book.txt --host gpt2 --layer 3 --out run", "needs torch. Run: pip install 'sennit[transformers]'"),
        ("capture gpt2 book.txt --layer 3 --out run", "sennit[transformers]"),
        ("evaluate sae book.txt --host gpt2 --layer 3", "sennit[transformers]"),
        ("train other.txt --host gpt2 --layer 3 --out run", "other.txt does not exist"),
        ("train --host gpt2 --layer 3 --out run", "A host needs some text"),
        ("train book.txt --layer 3 --out run", "Pass --host"),
        ("evaluate sae book.txt", "does not record where its rows come from. Pass --host and --layer"),
        ("evaluate sae book.txt --out sae/cfg.json", "would overwrite a file of the model"),
        ("evaluate sae book.txt --out book.txt", "must name a .json file"),
        ("steer sae rope --unit 16 --host gpt2 --layer 3", "--unit must be from 0 to 15"),
        ("steer sae rope --unit 1 --host gpt2 --layer 3,4", "stands for one layer"),
    ],
)
def test_bad_input_gets_one_line(sennit, tmp_path, command, message):
    status, printed = sennit(*command.split())
    assert (status, printed.count("\n")) == (1, 1)
    assert message in printed
    assert not (tmp_path / "run").exists()
