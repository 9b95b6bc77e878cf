"""`examples/activations.py` on a tiny random GPT-2, with a token for each letter."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from examples import activations, gpt2
from sennit.cli.main import run

CONFIG = {"vocab_size": 4, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 1, "layer_norm_epsilon": 1e-5}
LETTERS = "ab <"


class Tokenizer:
    def encode(self, text):
        return types.SimpleNamespace(ids=[LETTERS.index(letter) for letter in text])

    def decode(self, numbers, skip_special_tokens):
        return "".join(LETTERS[number] for number in numbers)


class Gain(sn.Module):
    def __init__(self, gain):
        self.gain = sn.Param(jnp.float32(gain))

    def __call__(self, rows):
        return self.gain * rows


@pytest.mark.slow
def test_from_a_text_to_a_report_and_the_loss_recovered(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "sennit", lambda *arguments: run(list(map(str, arguments))))
    model, text = gpt2.GPT2(CONFIG), "b< aab" * 8 + "<<<<<<" * 4 + "ab"
    share = activations.study(
        model, Tokenizer(), text, tmp_path, block=0, length=6, sequences=9, atoms=8, k=4, steps=300
    )
    assert share == pytest.approx(1, abs=0.1)
    assert (tmp_path / "held-out.jsonl").read_text() == '["b", "<", " ", "a", "a", "b"]\n' * 4
    embedded = model.wte.weight[np.array([1, 3, 2, 0, 0, 1])] + model.wpe.weight
    np.testing.assert_allclose(np.load(tmp_path / "held-out.npy"), [embedded] * 4, atol=1e-4)
    assert '"rows":24' in (tmp_path / "report.html").read_text("utf-8")

    tokens = np.array([[1, 3, 2, 0, 0, 1]] * 4)
    shares = [activations.loss_recovered(model, Gain(gain), tokens, 0) for gain in (0, 1)]
    assert shares == pytest.approx([0, 1], abs=1e-3)


def test_a_short_text_is_refused():
    with pytest.raises(SystemExit, match="8 sequences of 6 tokens"):
        activations.sequences_of("ab" * 20, Tokenizer(), 6, 100)
