"""From a text file to a language model's activations, a sparse autoencoder, its report and the loss that it recovers.

    python -m examples.activations book.txt --out study

Run it from the repository's root, with `huggingface_hub` and `tokenizers` installed. It needs no PyTorch.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import sennit as sn
from examples import gpt2

BATCH = 4


def sequences_of(text, tokenizer, length, most):
    """Token numbers `(sequences, length)`, in whole batches."""
    numbers = tokenizer.encode(text).ids
    count = min(most, len(numbers) // length) // BATCH * BATCH
    if count < 2 * BATCH:
        raise SystemExit(f"Training and judging need {2 * BATCH} sequences of {length} tokens, but there are fewer.")
    return np.reshape(numbers[: count * length], (count, length))


def record(model, sequences, block, path):
    """Save the stream that enters a block as float16 `(sequences, positions, width)`, a batch at a time."""
    stream_of = jax.jit(gpt2.residual_stream, static_argnums=2)
    streams = np.lib.format.open_memmap(path, "w+", np.float16, (*sequences.shape, model.wte.weight.shape[1]))
    for first in range(0, len(sequences), BATCH):
        streams[first : first + BATCH] = stream_of(model, sequences[first : first + BATCH], block)
    streams.flush()


def write_tokens(tokenizer, sequences, path):
    """A line for each sequence, with the text of each of its tokens."""
    with path.open("w", encoding="utf-8") as file:
        for sequence in sequences.tolist():
            print(json.dumps([tokenizer.decode([number], skip_special_tokens=False) for number in sequence]), file=file)


@functools.partial(jax.jit, static_argnums=3)
def spliced_losses(model, autoencoder, tokens, block):
    """The next-token loss with the stream as it is, with its reconstruction, and with zeros."""
    stream = gpt2.residual_stream(model, tokens[:, :-1], block)
    # First tokens are outliers, which the autoencoder was not trained on, so they stay as they are in all three.
    first, rest = stream[:, :1], stream[:, 1:]
    rebuilt = autoencoder(rest.reshape(-1, rest.shape[-1])).reshape(rest.shape)

    def loss(stand_in):
        logits = gpt2.continue_from(model, jnp.concatenate([first, stand_in], 1), block)
        return sn.losses.logit_crossentropy(logits[:, 1:], tokens[:, 2:])

    return jax.lax.map(loss, jnp.stack([rest, rebuilt, jnp.zeros_like(rest)]))


def loss_recovered(model, autoencoder, sequences, block):
    """1 if the reconstruction serves the model as well as its own stream, and 0 if no better than zeros."""
    batches = sequences.reshape(-1, BATCH, sequences.shape[1])
    own, rebuilt, zeros = np.mean([spliced_losses(model, autoencoder, tokens, block) for tokens in batches], axis=0)
    print(f"Loss: {own:.3f} as it is, {rebuilt:.3f} with the reconstruction and {zeros:.3f} with zeros")
    return float((zeros - rebuilt) / (zeros - own))


def sennit(*arguments):
    """Run a command, as one would in a shell."""
    arguments = list(map(str, arguments))
    print("sennit", *arguments, flush=True)
    if status := subprocess.run([sys.executable, "-m", "sennit", *arguments]).returncode:
        raise SystemExit(status)


def study(model, tokenizer, text, out, *, block, length, sequences, atoms, k, steps):
    """Fill the folder `out`, and return the share of the loss that is recovered."""
    tokens = sequences_of(text, tokenizer, length, sequences)
    held_count = max(1, len(tokens) // BATCH // 10) * BATCH
    training, held_out = tokens[:-held_count], tokens[-held_count:]
    out.mkdir(parents=True, exist_ok=True)
    record(model, training, block, out / "training.npy")
    record(model, held_out, block, out / "held-out.npy")
    write_tokens(tokenizer, held_out, out / "held-out.jsonl")

    data = [out / "training.npy", "--rows", "--validation", out / "held-out.npy"]
    sennit("train", *data, "--model", "topk", "--atoms", atoms, "--k", k, "--steps", steps, "--out", out / "run")
    sennit(
        "features", out / "run", out / "held-out.npy", "--tokens", out / "held-out.jsonl", "--out", out / "report.html"
    )
    return loss_recovered(model, sn.gpu(sn.load(out / "run/model.safetensors")), held_out, block)


def main():
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--out", type=Path, default="study", help="a new folder")
    parser.add_argument("--block", type=int, default=3, choices=range(7), help="record the stream that enters it")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--sequences", type=int, default=2000, help="the most to take")
    parser.add_argument("--atoms", type=int, default=2048, help="units")
    parser.add_argument("--k", type=int, default=32, help="active units")
    parser.add_argument("--steps", type=int, default=2000, help="steps of training")
    options = vars(parser.parse_args())
    path, out = options.pop("text"), options["out"]
    if out.exists():
        parser.error(f"{out} already exists. Choose another --out.")
    if not 3 <= options["length"] <= 1024:
        parser.error("--length must be from 3 to 1024.")
    try:
        text = path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"{path} cannot be read: {error}")

    from tokenizers import Tokenizer

    # The commands run beside this process, which would otherwise claim most of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    folder = gpt2.download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    print(f"Loss recovered: {study(sn.gpu(gpt2.load(folder)), tokenizer, text, **options):.1%}")


if __name__ == "__main__":
    main()
