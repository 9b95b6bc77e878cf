"""From a text file to a saved top-k autoencoder, by a peer's own runner. JAX is not imported, so it costs them nothing.

python benchmarks/peer_runners.py PEER TEXT OUT HOST LAYER UNITS K RATE
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")
sys.path.pop(0)  # This folder has modules with the names of others.

CONTEXT = 128
# Their defaults, of 4,096 tokens and more, would leave them few steps on a short text.
BATCH = 1024


def sequences(text: Path, host: str, length: int) -> Any:
    import datasets
    import numpy as np
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(host)(text.read_text("utf-8"), verbose=False)["input_ids"]
    rows = np.reshape(tokens[: len(tokens) // length * length], (-1, length))
    return datasets.Dataset.from_dict({"input_ids": rows}).shuffle(0).with_format("torch")


def with_sparsify(text: Path, out: Path, host: str, layer: int, units: int, k: int, rate: float) -> None:
    import sparsify
    import transformers

    data = sequences(text, host, CONTEXT)
    config = sparsify.TrainConfig(
        sparsify.SparseCoderConfig(num_latents=units, k=k),
        batch_size=BATCH // CONTEXT,
        layers=[layer],
        optimizer="adam",
        lr=rate,
        lr_warmup_steps=len(data) * CONTEXT // BATCH // 20,
        log_to_wandb=False,
        save_dir=str(out.parent),
        run_name=out.name,
    )
    sparsify.Trainer(config, data, transformers.AutoModel.from_pretrained(host)).fit()


def with_saelens(
    text: Path, out: Path, host: str, layer: int, units: int, k: int, rate: float, bfloat16: bool = False
) -> None:
    import sae_lens
    import transformers

    data = sequences(text, host, CONTEXT)
    width = transformers.AutoConfig.from_pretrained(host).hidden_size
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae_lens.TopKTrainingSAEConfig(width, units, k=k, normalize_activations="expected_average_only_in"),
        model_name=host,
        hook_name=f"blocks.{layer}.hook_resid_post",
        dataset_path=str(text),
        context_size=CONTEXT,
        prepend_bos=False,
        training_tokens=len(data) * CONTEXT,
        train_batch_size_tokens=BATCH,
        store_batch_size_prompts=BATCH // CONTEXT,
        n_batches_for_norm_estimate=2,
        autocast_lm=bfloat16,
        lr=rate,
        lr_decay_steps=len(data) * CONTEXT // BATCH // 5,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(out),
    )
    sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=data).run()


if __name__ == "__main__":
    peer, text, out, host, layer, units, k, rate = sys.argv[1:]
    run = {
        "sparsify": with_sparsify,
        "SAELens": with_saelens,
        "SAELens-bf16": functools.partial(with_saelens, bfloat16=True),
    }[peer]
    run(Path(text), Path(out), host, int(layer), int(units), int(k), float(rate))
