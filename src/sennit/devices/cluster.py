"""Choosing the devices of a run, and joining other processes."""

import contextlib
import os
import re
import socket
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sennit.devices.placement import find_device
from sennit.devices.processes import from_all

_JOIN_SECONDS = 300
_HEARTBEAT_SECONDS = 30
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Placement(NamedTuple):
    """Where a run computes."""

    home: jax.Device
    """A device of this process."""
    spread: list[jax.Device] | None = None
    """The devices that each batch is split over, if there are several."""

    @property
    def device_count(self) -> int:
        """The number of devices."""
        return len(self.spread) if self.spread else 1


def keep_to(device: str | None) -> None:
    """`device="cpu"` must not start a GPU, which would take most of its memory."""
    if device and device.startswith("cpu"):
        jax.config.update("jax_platforms", "cpu")


def make_deterministic() -> None:
    """Have XLA sum in a fixed order on a GPU. It reads its flags once, so this must precede any computation."""
    flags = os.environ.get("XLA_FLAGS", "")
    if _DETERMINISTIC not in flags.split():
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC}".strip()


def start(
    device: str | None, devices: str | None, coordinator: str | None, processes: int | None, process_id: int | None
) -> Placement:
    """Start the devices that are asked for, together with the other processes if there are any."""
    names = _named_devices(device, devices)
    platforms = {name.partition(":")[0].replace("cuda", "gpu") for name in names}
    if device is not None and devices is not None and (device not in ("cpu", "gpu") or platforms != {device}):
        raise ValueError("Give `device=` or `devices=`, not both.")
    if (coordinator, processes, process_id) != (None, None, None):
        keep_to(device)
        join(coordinator, processes, process_id, _gpu_numbers(names) if processes != 1 else None)
    if jax.process_count() > 1:
        return Placement(jax.local_devices()[0], jax.devices())
    chosen = jax.local_devices() if devices == "all" else list(map(find_device, names))
    if len(chosen) > 1:
        return Placement(chosen[0], chosen)
    return Placement((chosen or jax.local_devices())[0])


def _named_devices(device: str | None, devices: str | None) -> list[str]:
    if devices is not None and devices != "all":
        return [name.strip() for name in devices.split(",")]
    return [device] if device else []


def _gpu_numbers(names: list[str]) -> list[int] | None:
    """The cards that this process takes, of those on its machine. None stands for all its devices."""
    if names in ([], ["cpu"], ["gpu"]):
        return None
    if not all(re.fullmatch(r"(gpu|cuda):\d+", name) for name in names):
        raise ValueError(
            "One of several processes uses all its CPU devices, or the GPUs that it names, as in `device='gpu:1'` "
            f"or `devices='gpu:2,gpu:3'`. It cannot use {','.join(names)}."
        )
    return [int(name.partition(":")[2]) for name in names]


def join(coordinator: str | None, processes: int | None, process_id: int | None, gpus: list[int] | None = None) -> None:
    """Join the other processes at `HOST:PORT`, with only these `gpus` of this machine if any are given."""
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("Give `coordinator=`, `num_processes=` and `process_id=` together.")
    host, port = _host_and_port(coordinator)
    if not 0 <= process_id < processes:
        raise ValueError(f"`process_id=` must be from 0 to below `num_processes=`, {processes}, got {process_id}.")
    # JAX answers a port in use, or a coordinator that never comes, by aborting the process.
    if process_id == 0:
        _require_free(host, port)
    else:
        _wait_for(host, port)
    # JAX caches only the first process's programs. On CPUs, a cached one can wait for ever for one compiled anew.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    if gpus and jax.default_backend() != "gpu":
        raise ValueError(f"This process was given gpu:{gpus[0]}, but JAX finds no GPU.")


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"`coordinator=` must be HOST:PORT, got {address!r}.")
    return host.strip("[]"), int(port)


def _require_free(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(f"Cannot be the coordinator at {host}:{port}: {error}") from None


def _wait_for(host: str, port: int) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), timeout=10).close()
        except OSError as error:
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise OSError(f"Cannot reach the coordinator at {host}:{port}: {error}") from None
            time.sleep(0.2)


def require_agreement(settings: object) -> None:
    """Refuse to go on unless `settings` reads the same in every process."""
    checksums = from_all(np.array(zlib.crc32(repr(settings).encode()), np.uint32))
    if len(set(checksums.tolist())) > 1:
        raise ValueError("The processes have different options or data. Give each the whole data and every option.")


def memory_of(device: jax.Device) -> int | None:
    """The bytes that arrays on this device may take, if that can be told."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    return host_memory()


def host_memory() -> int | None:
    """The bytes of this machine, or of its container if that has fewer."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Not every system has these names.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There may be no file, or "max" in it.
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)
