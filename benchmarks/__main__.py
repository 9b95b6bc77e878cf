"""Run one suite of benchmarks and print its tables."""

import argparse
import importlib
import os

from benchmarks.families import SEED_VARIABLE, machine

SUITES = {
    "step": "optimiser steps and `train`",
    "sweep": "a few hundred dense, convolutional and top-k steps against hand-written JAX, to find slow shapes",
    "flat": "`destructure` and `rebuild`",
    "conv": "convolutional networks",
    "sparse": "the lasso, the convolutional lasso and OMP",
    "learning": "dictionary learning and a ConvPSD step",
    "autoencoders": "a top-k step against sparsify and SAELens",
    "device": "a short race against plain JAX on the default device",
    "encoders": "PSD and LISTA against the solvers, with pictures",
    "restoration": "denoising and inpainting",
    "tables": "filling empty cells beside scikit-learn, and `fit` on small tables beside PCA",
    "defaults": "each model of the command line with its defaults, with pictures",
    "hosts": "from text to a saved autoencoder, beside the runners of sparsify and SAELens",
    "scale": "time and memory of the command line at ten times the data",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suite", choices=SUITES, help="; ".join(f"{name}: {text}" for name, text in SUITES.items()))
    parser.add_argument("only", nargs="*", help="run only these parts of the suite")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes of the workloads that are families")
    arguments = parser.parse_args()
    os.environ[SEED_VARIABLE] = str(arguments.seed)
    parts = importlib.import_module(f"benchmarks.{arguments.suite}").PARTS
    if unknown := set(arguments.only) - set(parts):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(parts)}")
    print(machine())
    for name in arguments.only or parts:
        parts[name]()


main()
