"""What an autoencoder does to its host's predictions."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sennit.devices.shards import fetched, is_cut
from sennit.interpret.hosts import Host, to_jax, to_torch, torch_and_transformers
from sennit.interpret.sites import Site
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.pipeline import Pipeline

Edit = Callable[[Any], Any]


def host_losses(
    host: Host, site: Site, model: Pipeline, batches: Iterable[dict[str, Any]], baselines: Mapping[str, Edit] = {}
) -> dict[str, float]:
    """The mean loss on the next token, as it is and with each edit at every position; and the model's KL.

    There are none for a host that predicts no tokens.
    """
    if not host.predicts_tokens:
        return {}
    torch, _ = torch_and_transformers()
    edits = {"own": None, "spliced": functools.partial(through_jax, Pipeline.__call__, model), **baselines}
    sums: dict[str, float] = collections.defaultdict(float)
    count = 0
    for arguments in batches:
        tokens, mask = arguments["input_ids"], arguments["attention_mask"].bool()
        following, has_next = tokens.roll(-1, 1)[..., None], torch.nn.functional.pad(mask[:, 1:], (0, 1))
        count += int(has_next.sum())
        for name, edit in edits.items():
            with host.running(), site.hooked(edit) if edit else contextlib.nullcontext():
                predicted = torch.log_softmax(host.model(**arguments).logits.float(), -1)
            sums[f"ce_{name}"] -= predicted.gather(-1, following)[has_next].double().sum().item()
            if name == "own":
                own = predicted
            elif name == "spliced":
                # In place, since these are large. A token that is ruled out on both sides would add NaN.
                terms = predicted.sub_(own).mul_(own.exp_()).nan_to_num_(0)
                sums["kl"] -= terms.sum(-1)[has_next].double().sum().item()
    return {name: total / count for name, total in sums.items()} if count else {}


def through_jax(function: Callable[..., jax.Array], model: Pipeline, tensor: Any, *others: Any) -> Any:
    """`function(model, rows, *others)` on a tensor `(..., width)`, a block at a time, in few compiled shapes."""
    torch, _ = torch_and_transformers()
    (width,) = model.preprocess.sample_shape
    if tensor.shape[-1] != width:
        raise ValueError(f"The layer has a width of {tensor.shape[-1]}, but the autoencoder takes {width} features.")
    results = []
    for block in tensor.reshape(-1, width).split(rows_at_once(model.model.decoder.weight.shape[0])):
        padded = torch.nn.functional.pad(block, (0, 0, 0, (1 << (len(block) - 1).bit_length()) - len(block)))
        if is_cut(model.model.decoder.weight.stored):  # Shards cannot work on an array that is tied to one device.
            output = jnp.asarray(fetched(_compiled(function, model, jax.device_get(to_jax(padded)), *others)))
        else:
            output = _compiled(function, model, to_jax(padded), *others)
        results.append(to_torch(output, tensor)[: len(block)])
    return torch.cat(results).reshape(tensor.shape)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(function: Callable[..., jax.Array], model: Pipeline, rows: jax.Array, *others: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(function(model, rows, *others))
