"""Where a run computes, and whether it fits there."""

import logging
from collections.abc import Iterable
from typing import Any

import jax

from sennit.core.arrays import device_name
from sennit.devices import cluster
from sennit.unsup.fit.datasets import Dataset, Sampler
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings

_log = logging.getLogger("sennit")


def start_devices(device: Any, devices: Any, *processes: Any) -> cluster.Placement:
    """`cluster.start`, which takes names, for JAX's own devices too."""
    if devices is not None:
        several = devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
        devices = ",".join(_name("devices", each) for each in several)
    return cluster.start(None if device is None else _name("device", device), devices, *processes)


def count_shards(settings: Settings, placement: cluster.Placement, has_devices: bool) -> int:
    """Into how many parts `shard` cuts the weights."""
    count = placement.device_count
    if not has_devices:
        raise ValueError("`shard=True` needs several devices to split over. Pass `devices='all'`, or `coordinator=`.")
    if count == 1:
        _log.warning("There is only one device, so `shard=True` splits nothing.")
    if settings.atoms % count:
        raise ValueError(
            f"`shard=True` cannot split {settings.atoms} atoms equally among {count} devices. "
            "Choose `atoms=`, or a number of devices, so that it can."
        )
    return count


def require_room(
    recipe: Recipe, settings: Settings, sampler: Sampler, placement: cluster.Placement, shards: int
) -> None:
    """Refuse a run that the device or the machine cannot hold."""
    sample_shape = sampler.sample_shape(settings)
    memory = recipe.memory(settings, sample_shape, sampler.target_width(), placement.device_count, shards)
    if placement.home.platform == "cpu":
        needs = {"this machine": (memory.device + memory.host, cluster.host_memory())}
    else:
        needs = {
            "the device": (memory.device, cluster.memory_of(placement.home)),
            "this machine": (memory.host, cluster.host_memory()),
        }
    for place, (needed, available) in needs.items():
        if available is not None and needed > available:
            other = ", or pass `shard=True` with several `devices=`" if place == "the device" and shards == 1 else ""
            raise ValueError(
                f"`atoms={settings.atoms}` with `batch_size={settings.batch_size}` needs about "
                f"{needed / 2**30:,.1f} GiB, but {place} has {available / 2**30:,.1f} GiB. Lower either{other}."
            )


def warn_of_batch_size(given: Options, settings: Settings, dataset: Dataset, placement: cluster.Placement) -> None:
    """Say so if the batches cannot be as the user wants them."""
    size = settings.batch_size if dataset.stream else min(settings.batch_size, dataset.size)
    if "batch_size" in given and size < settings.batch_size:
        _log.warning(
            f"`batch_size=` is {settings.batch_size}, but there are only {size} training samples, so a batch has those."
        )
    if size % placement.device_count:
        _log.warning(
            f"A batch of {size} does not divide among {placement.device_count} devices, so each computes all of it."
        )


def _name(argument: str, device: Any) -> str:
    if not isinstance(device, str | jax.Device):
        raise TypeError(f"`{argument}=` takes JAX's devices or names such as 'gpu:1', not {device!r}.")
    return device if isinstance(device, str) else device_name(device)
