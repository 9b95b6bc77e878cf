"""Going on from the weights of another model, under today's training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sennit.core.layout import Site
from sennit.core.param import Variable, variable
from sennit.core.surgery import with_value
from sennit.core.traversal import flatten
from sennit.devices.processes import from_first
from sennit.files.run_settings import CarriedOver
from sennit.training.checkpoints import Checkpoint
from sennit.training.progress import Progress
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.sae.autoencoders import AutoEncoder


def with_weights_of(pipeline: Pipeline, earlier: Pipeline) -> Pipeline:
    """`pipeline`, with each of its arrays that `earlier` has at the same path. The others keep their first values."""
    values = {path: found.value for path, found in _variables(earlier).items()}
    if pipeline.preprocess.origin != earlier.preprocess.origin:
        values = {path: value for path, value in values.items() if path.startswith("model.")}
    model, old = pipeline.model, earlier.model
    if isinstance(model, AutoEncoder) and isinstance(old, AutoEncoder) and model.center and not old.center:
        shift = jnp.matmul(old.decoder.bias.value, old.encoder.weight.value, precision="highest")
        values["model.encoder.bias"] = values.get("model.encoder.bias", 0) + shift
    for path, own in _variables(pipeline).items():
        if path in values and values[path].shape == own.shape:
            pipeline = with_value(pipeline, own, values[path])
    return pipeline


def require_same_data(earlier: CarriedOver, checksums: Mapping[str, int], path: Path) -> None:
    """Refuse other data than the run began with."""
    for name, was in earlier.checksums.items():
        if checksums.get(name) != was:
            raise ValueError(f"Cannot resume from {path}: {name} was {was}, not {checksums.get(name)}.")


class CheckpointAfter(Checkpoint):
    """A checkpoint that takes the place of one that has been carried over. Only the first process has that."""

    def __init__(self, earlier: CarriedOver | None, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._earlier = earlier or CarriedOver(None, np.zeros(0), [], {})

    def resume(self, progress: Progress[Any]) -> None:
        trainer, feed = progress.trainer, progress.feed
        steps = int(from_first(np.array(len(self._earlier.losses), np.int32)))
        trainer.restore(trainer.model, from_first(self._optimizer_state(trainer.optimizer_state, steps)), steps)
        progress.step = steps
        losses = from_first(np.resize(self._earlier.losses, steps).astype(np.float32))
        progress.history.restore({"losses": losses, "metrics": {}})
        if feed.length:
            feed.restore(*divmod(steps, feed.length), None)

    def _optimizer_state(self, new: Any, steps: int) -> list[np.ndarray]:
        """The earlier state if today's begins with its like, or else a new one that is as far along its schedule."""

        def is_schedule(part: Any) -> bool:
            return isinstance(part, optax.ScaleByScheduleState)

        new = jax.tree.map(
            lambda s: s._replace(count=np.int32(steps)) if is_schedule(s) else s, new, is_leaf=is_schedule
        )
        leaves, earlier = list(map(np.asarray, jax.tree.leaves(new))), self._earlier.optimizer
        is_alike = list(map(np.shape, earlier)) == list(map(np.shape, leaves[: len(earlier)]))
        return [*earlier, *leaves[len(earlier) :]] if is_alike else leaves


def _variables(pipeline: Pipeline) -> dict[str, Variable]:
    layout, cells = flatten(pipeline)
    return {at: variable(cells[node.slot], node.view) for at, node in layout.nodes.items() if isinstance(node, Site)}
