"""How much of a language model's activations `sennit train` explains with its defaults, beside tuned peers.

Sennit is given the raw activations. The peers are given them without first tokens, centred and scaled, and are shown
at the best of several learning rates. All are judged on the same other text, without its first tokens.

SENNIT_BENCH_TEXT names a text file of 62,000 tokens or more, and SENNIT_BENCH_CACHE a folder for its activations.
"""

import contextlib
import functools
import importlib
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sennit as sn
from benchmarks import activations
from sennit.cli.main import run

TRAINING_SEQUENCES, VALIDATION_SEQUENCES = 432, 48


class Size(NamedTuple):
    units: int
    k: int
    steps: int
    batch: int


# From rows to their codes and their reconstructions.
Trained = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@contextlib.contextmanager
def recorded() -> Iterator[Path]:
    """A folder that holds `training.npy` and `validation.npy`."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(os.environ.get("SENNIT_BENCH_CACHE", temporary))
        if not (folder / "validation.npy").exists():
            if "SENNIT_BENCH_TEXT" not in os.environ:
                raise SystemExit("Set SENNIT_BENCH_TEXT to a text file of 62,000 tokens or more.")
            rows = activations.record(Path(os.environ["SENNIT_BENCH_TEXT"]), TRAINING_SEQUENCES + VALIDATION_SEQUENCES)
            folder.mkdir(parents=True, exist_ok=True)
            np.save(folder / "training.npy", rows[:TRAINING_SEQUENCES])
            np.save(folder / "validation.npy", rows[TRAINING_SEQUENCES:])
        yield folder


def train_sennit(file: Path, size: Size, model: str) -> Trained:
    flags = {"model": model, "atoms": size.units, "k": size.k, "steps": size.steps, "batch-size": size.batch}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()) as printed:
        status = run(["train", str(file), "--rows", "--out", out, *(f"--{name}={flags[name]}" for name in flags)])
        assert status == 0, printed.getvalue()
        pipeline = sn.load(Path(out) / "model.safetensors")
    return lambda x: (np.asarray(pipeline.encode(x)), np.asarray(pipeline(x)))


def batches(rows: np.ndarray, size: Size) -> Iterator[Any]:
    import torch

    loader = sn.DataLoader(rows, batch_size=size.batch, shuffle=True, drop_last=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return map(torch.from_numpy, itertools.islice(epochs, size.steps))


def train_sparsify(rows: np.ndarray, size: Size, rate: float, optimizer_name: str) -> Trained:
    """The steps of its `Trainer`, which cannot itself be given stored activations."""
    import torch
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD
    from transformers import get_linear_schedule_with_warmup

    torch.manual_seed(0)
    model = SparseCoder(rows.shape[1], SparseCoderConfig(num_latents=size.units, k=size.k))
    schedule = None
    if optimizer_name == "adam":
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, size.steps // 20, size.steps)
    else:
        optimizer = ScheduleFreeWrapper(SignSGD(model.parameters(), rate), momentum=0.95)
        optimizer.train()
    for batch in batches(rows, size):
        model.set_decoder_norm_to_unit_norm()
        model(batch).fvu.backward()
        model.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
    if not schedule:
        optimizer.eval()

    @torch.no_grad()
    def trained(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        output = model(torch.from_numpy(x))
        codes = torch.zeros(len(x), size.units).scatter(1, output.latent_indices, output.latent_acts)
        return codes.numpy(), output.sae_out.numpy()

    return trained


def train_saelens(rows: np.ndarray, size: Size, rate: float, architecture: str) -> Trained:
    import sae_lens
    import torch
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(0)
    config = getattr(sae_lens, f"{architecture}TrainingSAEConfig")(d_in=rows.shape[1], d_sae=size.units, k=size.k)
    model = getattr(sae_lens, f"{architecture}TrainingSAE")(config)
    schedule = {"lr": rate, "lr_end": rate / 10, "lr_decay_steps": size.steps // 5}
    settings = SAETrainerConfig(size.steps * size.batch, size.batch, **schedule)
    with contextlib.redirect_stderr(io.StringIO()):
        SAETrainer(settings, model, batches(rows, size)).fit()

    @torch.no_grad()
    def trained(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = model.encode(torch.from_numpy(x))
        return codes.numpy(), model.decode(codes).numpy()

    return trained


# Each has the module that it needs, its training, and its learning rates.
PEERS = {
    "sparsify, Adam": ("sparsify", functools.partial(train_sparsify, optimizer_name="adam"), (0.001, 0.003, 0.01)),
    "sparsify, Signum": ("sparsify", functools.partial(train_sparsify, optimizer_name="signum"), (0.001, 0.003, 0.01)),
    "SAELens, TopK": ("sae_lens", functools.partial(train_saelens, architecture="TopK"), (0.001, 0.003)),
    "SAELens, BatchTopK": ("sae_lens", functools.partial(train_saelens, architecture="BatchTopK"), (0.001, 0.003)),
}


def figures(trained: Trained, rows: np.ndarray) -> tuple[float, float, float]:
    """The share of the variance explained, the mean number of active units, and the share of dead ones."""
    codes, output = trained(rows)
    explained = 1 - np.square(output - rows).sum(dtype=float) / np.square(rows - rows.mean(0)).sum(dtype=float)
    return explained, (codes > 0).sum(1).mean(), (codes <= 0).all(0).mean()


def show(name: str, explained: float, active: float, dead: float, note: str) -> None:
    print(f"  {name:22}{explained:>10.3f}{active:>8.1f}{dead:>8.1%}  {note}", flush=True)


def ordinary_rows(file: Path) -> np.ndarray:
    sequences = np.load(file)
    return sequences[:, 1:].reshape(-1, sequences.shape[-1])


def compare(size: Size) -> None:
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    print(f"\n{size.units:,} units, k = {size.k}, {size.steps} steps of {size.batch} rows")
    print(f"  {'':22}{'explained':>10}{'active':>8}{'dead':>8}")
    with recorded() as folder:
        training, validation = ordinary_rows(folder / "training.npy"), ordinary_rows(folder / "validation.npy")
        for model in ("topk", "batch-topk"):
            show(
                f"Sennit, {model}", *figures(train_sennit(folder / "training.npy", size, model), validation), "defaults"
            )
    mean, scale = training.mean(0), np.sqrt(training.var(0).mean())
    training, validation = (training - mean) / scale, (validation - mean) / scale
    for name, (module, train, rates) in PEERS.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            print(f"  {name:22}skipped: {error}")
            continue
        by_rate = {rate: figures(train(training, size, rate), validation) for rate in rates}
        tried = ", ".join(f"{result[0]:.3f} at {rate}" for rate, result in by_rate.items())
        show(name, *max(by_rate.values()), f"best of {tried}")


PARTS = {
    "large": lambda: compare(Size(units=2048, k=32, steps=400, batch=512)),
    "small": lambda: compare(Size(units=512, k=8, steps=600, batch=128)),
}
