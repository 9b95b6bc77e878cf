"""Time and peak memory of the command line, at the usual size and at ten times it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import photos

# A child's peak memory starts at its parent's size, so a small process stands in between.
_LAUNCHER = """import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""


def run_python(*arguments: object) -> tuple[float, float]:
    """Seconds, start-up included, and the peak of resident memory in MiB."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, int(finished.stdout.split()[-1]) / units_per_mib


def measure(*arguments: object) -> tuple[float, float]:
    """`run_python` for a command of Sennit."""
    return run_python("-m", "sennit", *arguments)


def write_matrix(folder: Path, factor: int) -> Path:
    """`factor` times 200,000 rows, which are patches of photos."""
    patches = photos.patches()[0]
    rows = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (4 * factor * len(patches), 144))
    for start in range(0, len(rows), len(patches)):
        rows[start : start + len(patches)] = patches
    rows.flush()
    return folder / "rows.npy"


def write_images(folder: Path, factor: int) -> Path:
    """`factor` times 60 photos."""
    (folder / "images").mkdir()
    for number in range(60 * factor):
        photo = np.roll(photos.photos()[number % 6][..., 0], number, axis=1)
        Image.fromarray((255 * photo).astype(np.uint8)).save(folder / "images" / f"{number}.jpg", quality=95)
    return folder / "images"


def write_activations(folder: Path, factor: int) -> Path:
    """`factor` times 4 files of 128 sequences, in float16. A row is a sum of 16 atoms, and first ones are huge."""
    (folder / "activations").mkdir()
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((2048, 768), np.float32)
    for number in range(4 * factor):
        sequences = sum(atoms[rng.integers(len(atoms), size=(128, 128))] for _ in range(16))
        sequences[:, 0, 0] += 3000
        np.save(folder / "activations" / f"{number:02}.npy", sequences.astype(np.float16))
    return folder / "activations"


def compare(
    title: str, write: Callable[[Path, int], Path], flags: str = "", steps: int = 3000, codes: str = "codes.npy"
) -> None:
    print(f"\n{title}; ten times the data gets ten times the steps")
    print(f"  {'':10}{'usual':>20}{'ten times':>20}{'growth':>16}")
    results: dict[str, list[tuple[float, float]]] = {"train": [], "encode": []}
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data = write(folder, factor)
            os.sync()
            options = ["--out", folder / "run", "--steps", steps * factor, *flags.split()]
            results["train"].append(measure("train", data, *options))
            results["encode"].append(measure("encode", folder / "run", data, "--out", folder / codes))
    for command, (usual, tenfold) in results.items():
        cells = "".join(f"{seconds:>9.1f} s{memory:>5.0f} MiB" for seconds, memory in (usual, tenfold))
        print(f"  {command:10}{cells}{tenfold[0] / usual[0]:>8.1f}×{tenfold[1] / usual[1]:>6.2f}×")


PARTS = {
    "matrix": lambda: compare("A matrix of 200,000 rows of 144", write_matrix),
    "images": lambda: compare("A folder of 60 JPEG photos", write_images),
    "activations": lambda: compare(
        "65,536 activations of 768 in float16 files, for 2,048 units with k = 32, encoded to CSR",
        write_activations,
        "--rows --model topk --atoms 2048 --k 32 --batch-size 512",
        steps=128,
        codes="codes.npz",
    ),
}
