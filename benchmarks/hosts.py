"""From text to a saved top-k autoencoder: `sennit train` with its defaults, beside the peers' own runners.

All have the same host, text, units, k and tokens. Each peer is shown at the best of three learning rates, and is timed
by its quickest run. `interpret.evaluate` judges them all on the end of the text, which none has seen.

SENNIT_BENCH_TEXT names the text, and SENNIT_BENCH_CACHE a folder in which finished runs are kept.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sennit as sn
from benchmarks.scale import measure, run_python

HOST, LAYER, UNITS, K = "distilbert/distilgpt2", 3, 3072, 32
RATES = {"sparsify": (0.001, 0.003, 0.01), "SAELens": (0.001, 0.003, 0.01), "SAELens-bf16": (0.003,)}
HELD_OUT_CHARACTERS = 36_000
FIGURES = ("ce_own", "ce_spliced", "kl", "variance_explained")


@contextlib.contextmanager
def texts() -> Iterator[Path]:
    """A folder with `training.txt`, `tenth.txt` of it, and `held-out.txt`."""
    if "SENNIT_BENCH_TEXT" not in os.environ:
        raise SystemExit("Set SENNIT_BENCH_TEXT to a text file of about a megabyte.")
    text = Path(os.environ["SENNIT_BENCH_TEXT"]).read_text("utf-8")
    training, held_out = text[:-HELD_OUT_CHARACTERS], text[-HELD_OUT_CHARACTERS:]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(os.environ.get("SENNIT_BENCH_CACHE", temporary))
        folder.mkdir(parents=True, exist_ok=True)
        for name, part in {
            "training": training,
            "tenth": training[: len(training) // 10],
            "held-out": held_out,
        }.items():
            (folder / f"{name}.txt").write_text(part, "utf-8")
        yield folder


def result(folder: Path, name: str, rate: float | None = None, text: str = "training") -> dict[str, float]:
    """The time, the peak memory and the figures of one run."""
    out = folder / f"{name}-{rate or text}"
    if not (record := out.parent / f"{out.name}.json").exists():
        data = folder / f"{text}.txt"
        if rate is None:
            flags = ["--host", HOST, "--layer", LAYER, "--atoms", UNITS, "--k", K, "--overwrite"]
            seconds, memory = measure("train", data, *flags, "--out", out)
        else:
            script = Path(__file__).with_name("peer_runners.py")
            seconds, memory = run_python(script, name, data, out, HOST, LAYER, UNITS, K, rate)
        model = out / f"h.{LAYER}" if name == "sparsify" else out
        figures = sn.interpret.evaluate(model, folder / "held-out.txt", host=HOST, layer=LAYER, context=128)
        record.write_text(json.dumps(figures | {"seconds": seconds, "memory": memory}))
    return json.loads(record.read_text())


def show(name: str, found: dict[str, float]) -> None:
    figures = "".join(f"{found[figure]:>20.3f}" for figure in FIGURES)
    print(f"  {name:24}{found['seconds']:>6.0f} s{found['memory']:>6.0f} MiB{figures}", flush=True)


def against_peers() -> None:
    print(f"\n{HOST}, layer {LAYER}, {UNITS:,} units, k = {K}\n{'':44}{''.join(f'{name:>20}' for name in FIGURES)}")
    with texts() as folder:
        show("Sennit", result(folder, "Sennit"))
        for peer, rates in RATES.items():
            for rate in rates:
                show(f"{peer} at {rate}", result(folder, peer, rate))


def tenfold() -> None:
    print("\nTen times the text")
    with texts() as folder:
        show("A tenth", result(folder, "Sennit", text="tenth"))
        show("All", result(folder, "Sennit"))


PARTS = {"peers": against_peers, "scale": tenfold}
