"""A workload is a family of shapes, drawn with a seed, and is judged by its geometric mean and its worst case."""

import contextlib
import functools
import importlib
import importlib.metadata
import math
import os
import platform
import statistics
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

SEED_VARIABLE = "SENNIT_BENCH_SEED"
_PACKAGES = ("jax", "optax", "numba", "torch", "equinox", "flax", "spams-bin", "sporco", "scikit-learn")
_PACKAGES += ("eai-sparsify", "sae-lens", "scikit-image", "bm3d")


def generator() -> np.random.Generator:
    """The source of a family's shapes, which `--seed` sets."""
    return np.random.default_rng(int(os.environ.get(SEED_VARIABLE, "0")))


def between(rng: np.random.Generator, low: int, high: int, multiple: int = 1) -> int:
    """A whole number whose logarithm is uniform."""
    return multiple * round(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple)


def summarise(title: str, races: Iterable[dict[str, float]]) -> None:
    """Print each peer's time over that of the first contender, for the whole family.

    What follows a semicolon in a peer's name is its tuning, which may differ from shape to shape.
    """
    ratios: dict[str, list[float]] = {}
    for times in races:
        (_, ours), *others = times.items()
        for name, seconds in others:
            ratios.setdefault(name.partition(";")[0], []).append(seconds / ours)
    print(f"\n{title}\n  {'':34}{'mean':>8}{'least':>8}{'most':>8}")
    for name, values in ratios.items():
        print(f"  {name:34}{statistics.geometric_mean(values):>8.2f}{min(values):>8.2f}{max(values):>8.2f}")


@functools.cache
def optional(name: str) -> ModuleType | None:
    """A peer; or None, with a line that says why it takes no part."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # One that is built for another JAX can fail in any way.
        print(f"{name} takes no part, since it cannot be imported: {error}")
        return None


def machine() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    device = jax.devices()[0].device_kind
    return (
        f"{processor}, {os.cpu_count()} cores; default device {device}\nPython {platform.python_version()}, {versions}"
    )
