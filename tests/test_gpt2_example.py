"""`examples/gpt2.py` on a tiny model. `tests/peers` checks it against the published one."""

import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import sennit as sn
from examples import gpt2
from tests.models import assert_same

CONFIG = {"vocab_size": 11, "n_positions": 6, "n_embd": 4, "n_layer": 2, "n_head": 2, "layer_norm_epsilon": 1e-5}
TOKENS = np.array([[1, 7, 3, 10]])


@pytest.mark.slow
def test_one_matrix_after_loading_a_step_a_save_and_a_load(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    original = gpt2.GPT2(CONFIG)
    state = sn.to_torch(original, **gpt2.rules())
    assert state["transformer.h.1.attn.c_attn.weight"].shape == (4, 12)
    del state["lm_head.weight"]
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    model = gpt2.load(tmp_path)
    assert_same(model, original)

    path = tmp_path / "tuned.safetensors"
    sn.save(path, sn.train(gpt2.next_token_loss, model, [TOKENS], optax.sgd(0.1)).model)
    tuned = sn.load(path, like=gpt2.blank(tmp_path))
    assert sn.ties(tuned) == [["wte.weight", "lm_head.weight"]]
    assert [array.size for array in safetensors.numpy.load_file(path).values()].count(11 * 4) == 1
    # Token 0 is in no input, so its row has learned through the output alone.
    assert not np.allclose(tuned.wte.weight[0], model.wte.weight[0])


def test_the_model_goes_on_from_its_stream_at_any_block():
    model = gpt2.GPT2(CONFIG)

    @jax.jit
    def run(model):
        return model(TOKENS), [gpt2.continue_from(model, gpt2.residual_stream(model, TOKENS, b), b) for b in (1, 2)]

    whole, resumed = run(model)
    np.testing.assert_allclose(resumed, [whole, whole], atol=1e-6)
    with pytest.raises(ValueError, match="from 0 to 2"):
        gpt2.residual_stream(model, TOKENS, 3)


def test_a_setting_that_would_change_the_output_is_refused():
    with pytest.raises(ValueError, match="activation_function"):
        gpt2.GPT2({**CONFIG, "activation_function": "relu"})
