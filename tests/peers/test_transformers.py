"""`examples/gpt2.py` against Hugging Face's GPT-2."""

import jax
import numpy as np
import pytest

import sennit as sn
from examples import gpt2

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def outputs(module, tokens):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(tokens), output_hidden_states=True)


def test_a_small_model_comes_from_shards_and_goes_back(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    module = transformers.GPT2LMHeadModel(config)
    for tensor in module.state_dict().values():
        tensor.normal_(0, 0.5)
    module.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    tokens = np.array([[1, 7, 3, 3, 0]])
    model, expected = gpt2.load(tmp_path), outputs(module, tokens)
    np.testing.assert_allclose(jax.jit(gpt2.GPT2.__call__)(model, tokens), expected.logits, atol=1e-5)

    fresh = transformers.GPT2LMHeadModel(config)
    state = sn.to_torch(model, **gpt2.rules())
    fresh.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    np.testing.assert_array_equal(outputs(fresh, tokens).logits, expected.logits)


def test_distilgpt2_gives_the_published_models_logits_and_residual_stream():
    folder = gpt2.download()
    tokens = np.random.default_rng(0).integers(50257, size=(2, 24))
    expected = outputs(transformers.GPT2LMHeadModel.from_pretrained(folder), tokens)

    @jax.jit
    def run(model):
        stream = gpt2.residual_stream(model, tokens, 3)
        return stream, gpt2.continue_from(model, stream, 3)

    stream, logits = run(gpt2.load(folder))
    np.testing.assert_allclose(stream, expected.hidden_states[3], rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-3)
