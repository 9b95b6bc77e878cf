"""Check Sennit on this machine's GPU: the founding cases, the `gpu` tests and a short benchmark, in one report.

It needs no network, and ends within eight minutes. With `--simulated`, a second CPU device stands in for the card.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 7.5 * 60
FOUNDING_CASES = [
    "tests/core/test_ties.py::test_a_transposed_tie_trains_on_a_device_like_one_matrix",
    "tests/unsup/sae/test_autoencoders.py::test_a_moved_model_flattens_trains_and_has_curvature",
    "tests/unsup/coding/test_coding.py::test_a_moved_model_flattens_trains_and_has_curvature",
    "tests/layers/test_conv.py::test_a_full_table_is_an_ordinary_convolution",
    "tests/devices/test_devices.py::test_one_model_on_two_devices",
    "tests/layers/test_conv.py::test_no_bias_stays_no_bias",
    "tests/core/test_flat.py",
]
# In a process of its own, so that this one holds none of the card's memory.
FIND_THE_CARD = "import jax; card = jax.devices('gpu')[0]; print(card.device_kind, card.client.platform_version)"


def run(arguments: list[str], seconds: float) -> tuple[bool, str]:
    """Whether Python succeeded with these arguments in time, and what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    # Several processes share the card.
    environment = os.environ | {"PYTHONPATH": paths, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": ROOT, "env": environment}
    try:
        result = subprocess.run([sys.executable, "-u", *arguments], timeout=max(seconds, 1), **options)
    except subprocess.TimeoutExpired as error:
        return False, f"{(error.output or b'').decode(errors='replace')}\nOut of time after {seconds:.0f} s."
    return result.returncode == 0, result.stdout.decode(errors="replace").strip()


def stages(simulated: bool) -> dict[str, list[str]]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "--color=no"]
    if importlib.util.find_spec("xdist"):
        pytest += ["-n", str(min(8, os.cpu_count() or 1)), "--dist", "worksteal"]
    others = [f"--deselect={case}" for case in FOUNDING_CASES]
    return {
        "The founding cases": [*pytest, *FOUNDING_CASES, "-k", "not gpu" if simulated else "not simulated"],
        "A short benchmark": ["-m", "benchmarks", "device", "small" if simulated else "large"],
        "A race with sparsify": ["-m", "benchmarks", "device", "sparsify-small" if simulated else "sparsify"],
        "The other tests of devices": [
            *pytest,
            "tests",
            *others,
            *(["-k", "simulated"] if simulated else ["-m", "gpu"]),
        ],
    }


def versions() -> str:
    found = {package.name: package.version for package in importlib.metadata.distributions()}
    names = sorted(name for name in found if name.startswith("jax") or name in ("optax", "numpy", "numba"))
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {found[name]}" for name in names)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="try this script itself, on a machine with no GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="where to write the report")
    arguments = parser.parse_args()
    deadline = time.monotonic() + SECONDS

    card = "none; a simulated CPU device stands in"
    if not arguments.simulated:
        is_found, card = run(["-c", FIND_THE_CARD], 60)
        if not is_found:
            reason = card.splitlines()[-1]
            sys.exit(f"JAX finds no GPU, so nothing was checked. Install with pip install '.[test,cuda]'.\n{reason}")
    report = ["# GPU check", f"Card: {' '.join(card.split())}", versions()]
    print(*report, sep="\n")

    failed = []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for title, command in stages(arguments.simulated).items():
        has_passed, output = run(command, deadline - time.monotonic())
        if not has_passed:
            failed.append(title)
        report += [f"## {title}: {'passed' if has_passed else 'FAILED'}", f"````\n{output}\n````"]
        print(*report[-2:], sep="\n", flush=True)
        arguments.out.write_text("\n\n".join(report) + "\n", "utf-8")
    print(f"The report is in {arguments.out}.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
