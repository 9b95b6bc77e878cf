"""A language model's activations on a text."""

from pathlib import Path

import numpy as np

MODEL = "distilbert/distilgpt2"
BLOCK = 3
POSITIONS = 128
_SEQUENCES_AT_ONCE = 8


def record(text: Path, sequences: int) -> np.ndarray:
    """The residual stream as it enters `BLOCK`, `(sequences, POSITIONS, 768)`, for the start of the text."""
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text.read_text("utf-8"), verbose=False)["input_ids"]
    if len(tokens) < sequences * POSITIONS:
        raise SystemExit(f"{text} has {len(tokens):,} tokens, but {sequences * POSITIONS:,} are needed.")
    tokens = torch.tensor(tokens[: sequences * POSITIONS]).reshape(sequences, POSITIONS)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    model.h, model.ln_f = model.h[:BLOCK], torch.nn.Identity()
    with torch.no_grad():
        parts = [model(part, use_cache=False).last_hidden_state for part in tokens.split(_SEQUENCES_AT_ONCE)]
    return torch.cat(parts).numpy()
