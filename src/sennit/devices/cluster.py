"""Choosing devices, and joining other processes."""

import socket
import time
import zlib
from typing import Any

import jax
import numpy as np

from sennit.devices.placement import find_device
from sennit.devices.processes import from_all

_JOIN_SECONDS, _HEARTBEAT_SECONDS = 300, 30


def keep_to(device: str | None) -> None:
    """`--device cpu` must not start a GPU, which would take most of its memory."""
    if device and device.startswith("cpu"):
        jax.config.update("jax_platforms", "cpu")


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if (coordinator, processes, process_id) == (None, None, None):
        return
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("Give --coordinator, --num-processes and --process-id together.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"--coordinator must be HOST:PORT, got {coordinator!r}.")
    if process_id >= processes:
        raise ValueError(f"--process-id must be below --num-processes, {processes}, got {process_id}.")
    # JAX answers a port in use, or a coordinator that never comes, by aborting the process.
    (_wait_for if process_id else _require_free)(host.strip("[]"), int(port))
    # JAX caches only the first process's programs. On CPUs, a cached one can wait for ever for one compiled anew.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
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


def require_agreement(settings: Any) -> None:
    if np.ptp(from_all(np.array(zlib.crc32(repr(settings).encode()), np.uint32))):
        raise ValueError("The processes have different options or data. Give each the whole data and every option.")


def choose(device: str | None, devices: str | None) -> tuple[Any, list[Any] | None]:
    """The one device to put the model on, or the list to train on."""
    if jax.process_count() > 1:
        if devices not in (None, "all") or device not in (None, "cpu", "gpu"):
            raise ValueError("Several processes use all their devices. Leave out --device and --devices.")
        return None, jax.devices()
    if devices is None:
        return device and find_device(device), None
    if device not in (None, "cpu", "gpu"):
        raise ValueError("Give --device or --devices, not both.")
    listed = jax.local_devices() if devices == "all" else [find_device(name.strip()) for name in devices.split(",")]
    return (listed[0], None) if len(listed) == 1 else (None, listed)
