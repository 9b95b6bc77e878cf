"""GPT-2 from Sennit's layers, with Hugging Face's weights and one matrix for both its embedding and its output.

Run it with `huggingface_hub` and `tokenizers` installed. It needs no PyTorch.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sennit as sn

# The settings of Hugging Face's GPT-2 that would change the computation, and the value that this one has.
FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


class Block(sn.Module):
    def __init__(self, width, heads, hidden, eps):
        self.ln_1 = sn.LayerNorm(width, eps=eps)
        self.attn = sn.MultiHeadAttention(width, heads, causal=True)
        self.ln_2 = sn.LayerNorm(width, eps=eps)
        self.mlp = sn.Chain(c_fc=sn.Dense(width, hidden, jax.nn.gelu), c_proj=sn.Dense(hidden, width))

    def __call__(self, stream):
        stream = stream + self.attn(self.ln_1(stream))
        return stream + self.mlp(self.ln_2(stream))


class GPT2(sn.Module):
    """The model that a `config.json` describes, without dropout. Its fields have the names of the published weights."""

    def __init__(self, config):
        for name, value in FIXED_SETTINGS.items():
            if config.get(name, value) != value:
                raise ValueError(f"This GPT-2 has {name}={value!r}, but the model needs {config[name]!r}.")
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        hidden = config.get("n_inner") or 4 * width
        small = jax.nn.initializers.normal(0.02)
        self.wte = sn.Embedding(config["vocab_size"], width, init=small)
        self.wpe = sn.Embedding(config["n_positions"], width, init=small)
        self.h = sn.Chain(*(Block(width, config["n_head"], hidden, eps) for _ in range(config["n_layer"])))
        self.ln_f = sn.LayerNorm(width, eps=eps)
        self.lm_head = self.wte.transposed(bias=False)

    def __call__(self, tokens):
        """The logits `(batch, length, vocabulary)` of the token that follows each of `(batch, length)`."""
        return continue_from(self, residual_stream(self, tokens, 0), 0)


def residual_stream(model, tokens, block):
    """The stream `(batch, length, width)` that enters a block. Block 0 gets the embeddings."""
    require_block(model, block)
    stream = model.wte(tokens) + model.wpe(np.arange(np.shape(tokens)[1])[None])
    return model.h[:block](stream)


def continue_from(model, stream, block):
    """The logits, given the stream that enters a block, or a stand-in for it such as a reconstruction."""
    require_block(model, block)
    return model.lm_head(model.ln_f(model.h[block:](stream)))


def require_block(model, block):
    if not 0 <= block <= len(model.h):
        raise ValueError(f"block must be from 0 to {len(model.h)}, the stream after the last block, got {block}.")


def next_token_loss(model, tokens):
    return sn.losses.logit_crossentropy(model(tokens[:, :-1]), tokens[:, 1:])


def rules(prefix="transformer."):
    """How Hugging Face's tensors differ, for `from_torch` and `to_torch`. openai-community/gpt2 has no prefix."""
    attention = f"{prefix}h.*.attn"
    return {
        # The causal mask, which older checkpoints hold.
        "ignore": [f"{attention}.bias", f"{attention}.masked_bias"],
        # These layers lie (in, out), unlike nn.Linear.
        "transpose": [attention, f"{prefix}h.*.mlp"],
        "rename": {
            f"{attention}.c_attn.*": "h.*.attn.in_proj_*",
            f"{attention}.c_proj": "h.*.attn.out_proj",
            **{f"{prefix}{part}": part for part in ("wte", "wpe", "h", "ln_f")},
        },
    }


def download(name="distilbert/distilgpt2"):
    """The folder of a model on Hugging Face, with its weights, its settings and its tokenizer."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*", "tokenizer.json"]))


def blank(folder):
    """The model of a folder with shapes in place of its weights, as a template."""
    config = json.loads(Path(folder, "config.json").read_text("utf-8"))
    return jax.eval_shape(functools.partial(GPT2, config))


def load(folder, prefix="transformer."):
    return sn.from_torch(folder, blank(folder), **rules(prefix))


def main(out="gpt2.safetensors"):
    """Predict a word, take one step of fine-tuning, save and load. Return the loaded model."""
    from tokenizers import Tokenizer

    folder = download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = sn.gpu(load(folder))

    prompt = "A rope is plaited from several"
    logits = jax.jit(GPT2.__call__)(model, jnp.array([tokenizer.encode(prompt).ids]))
    print(prompt + tokenizer.decode([int(logits[0, -1].argmax())]))

    tokens = jnp.array([tokenizer.encode("Sennit is cord that sailors plait from rope yarns.").ids])
    result = sn.train(next_token_loss, model, [tokens], optax.sgd(1e-4))
    sn.save(out, result.model)
    tuned = sn.load(out, like=blank(folder))
    print(f"Loss: {result.losses[0]:.3f} before the step and {jax.jit(next_token_loss)(tuned, tokens):.3f} after it")
    print(f"Tied: {sn.ties(tuned)}")
    return tuned


if __name__ == "__main__":
    main()
