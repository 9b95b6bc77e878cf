"""`sennit train` with each model's defaults on the bundled photos. Redraws those that the docs show."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import sennit as sn
from benchmarks.encoders import PICTURES, draw
from benchmarks.scale import measure
from sennit.unsup.fit import runs
from sennit.unsup.fit.defaults import RECIPES


def train(kind: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        seconds, memory = measure("train", "--model", kind, "--out", out)
        metrics = json.loads((out / runs.METRICS).read_text())
        atoms = sn.load(out / runs.MODEL).model.atoms
        if kind == "tied":
            shutil.copy(out / runs.FILTERS, PICTURES)
    if (PICTURES / f"{kind}.png").exists():
        draw(kind, atoms.reshape(-1, 12, 12, 1) if atoms.ndim == 2 else np.moveaxis(atoms, -1, 0))
    shares = ", ".join(f"{name} {metrics[name]:.1%}" for name in ("variance_explained", "active_fraction"))
    print(f"  {kind:12}{seconds:>5.0f} s{memory:>6.0f} MiB  {shares}")


PARTS = {kind: functools.partial(train, kind) for kind in RECIPES}
