"""The format of EleutherAI's sparsify."""

import numpy as np

from sennit.files.container import JsonObject, Tensors
from sennit.unsup.sae.exchange.reading import Arrays, Settings
from sennit.unsup.sae.exchange.weights import Weights
from sennit.unsup.sae.sparsifiers import TopK

FILE = "sae.safetensors"

_OF_TRAINING = {"normalize_decoder", "multi_topk"}


def read(settings: Settings, arrays: Arrays) -> Weights:
    """What a folder holds. An absent setting has sparsify's default."""
    width = settings.size("d_in")
    by_expansion = width * settings.size("expansion_factor", 32, least=0)
    n_code = settings.size("num_latents", 0, least=0) or by_expansion
    settings.choice("activation", ["topk"])
    if settings.flag("signed", False):  # Early releases wrote this.
        raise settings.refusal("signed", True, "Today's sparsify has no such rule either.")
    is_transcoder = settings.flag("transcode", False)
    has_skip = settings.flag("skip_connection", False)
    k = settings.k(32, n_code)
    settings.finish(_OF_TRAINING)
    return Weights(
        TopK(k),
        arrays.take("encoder.weight", n_code, width).T,
        arrays.take("encoder.bias", n_code),
        arrays.take("W_dec", n_code, width),
        arrays.take("b_dec", width),
        center=not is_transcoder,
        is_transcoder=is_transcoder,
        skip=arrays.take("W_skip", width, width).T if has_skip else None,
    )


def written(weights: Weights) -> tuple[JsonObject, Tensors]:
    """The settings and the tensors of a folder."""
    n_in, n_code = weights.encoder.shape
    n_out = len(weights.offset)
    rule = weights.sparsifier
    if type(rule) is not TopK or rule.signed:
        name = "top-k by magnitude" if type(rule) is TopK else type(rule).__name__
        raise ValueError(f"The sparsify format holds only TopK, but this model has {name}. Use saelens.")
    if n_in != n_out:
        raise ValueError(
            f"The sparsify format needs an output as wide as the input, but they have {n_out} and {n_in} features. "
            "Use saelens."
        )
    weights = weights.with_center(not weights.is_transcoder)
    settings = {
        "d_in": n_in,
        "num_latents": n_code,
        "activation": "topk",
        "k": rule.k,
        "transcode": weights.is_transcoder,
        "skip_connection": weights.skip is not None,
        # Otherwise further training would begin by rescaling the atoms, which changes the output.
        "normalize_decoder": bool(np.allclose(np.linalg.norm(weights.atoms, axis=1), 1, atol=1e-4)),
    }
    tensors = {
        "encoder.weight": weights.encoder.T,
        "encoder.bias": weights.bias,
        "W_dec": weights.atoms,
        "b_dec": weights.offset,
    }
    if weights.skip is not None:
        tensors["W_skip"] = weights.skip.T
    return settings, tensors
