"""Denoising and inpainting against their peers. For photos of your own, run `python -m benchmarks.restoration FOLDER`.

The `bm3d` package has a non-commercial licence, so it is no dependency, and takes part only where it is installed.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import numpy as np
import skimage.data
from skimage.restoration import denoise_nl_means, inpaint_biharmonic

import sennit as sn
from benchmarks.families import optional
from benchmarks.timing import race
from sennit.data.folders import data_files
from sennit.data.images import Images
from sennit.data.pixels import with_channels

BUNDLED = ("astronaut", "camera", "chelsea", "coffee", "coins", "brick")


def photos(folder: str | None) -> list[np.ndarray]:
    """Grey, from 0 to 255."""
    if folder is None:
        pictures = [np.atleast_3d(getattr(skimage.data, name)()) / 255 for name in BUNDLED]
    else:
        images = Images(data_files([folder]))
        pictures = [images.read(index) for index in range(len(images))]
    return [255 * np.float64(with_channels(picture, color=False)[..., 0]) for picture in pictures]


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    return 10 * np.log10(255**2 / np.mean((result - clean) ** 2))


def compare(title: str, methods: dict[str, Callable], cases: list[tuple], clean: list[np.ndarray], timed: bool) -> None:
    """Each method's mean PSNR over all cases, and its time on the largest."""
    print(f"\n{title}: mean PSNR of {len(clean)} photos")
    for name, method in methods.items():
        scores = [psnr(method(*case), photo) for case, photo in zip(cases, clean)]
        print(f"  {name:34}{statistics.mean(scores):>7.2f} dB   {' '.join(f'{score:.2f}' for score in scores)}")
    if timed:
        largest = max(cases, key=lambda case: case[0].size)
        contenders = {name: functools.partial(method, *largest) for name, method in methods.items()}
        race(f"{title}: {'×'.join(map(str, largest[0].shape))}", contenders, lambda results: None, rounds=5)


def denoising(folder: str | None = None, timed: bool = True) -> None:
    methods: dict[str, Callable] = {
        "Sennit": sn.unsup.denoise,
        "scikit-image, non-local means": lambda x, sigma: denoise_nl_means(x, 5, 10, 0.6 * sigma, sigma=sigma),
    }
    if bm3d := optional("bm3d"):
        methods["bm3d"] = bm3d.bm3d
    clean = photos(folder)
    for sigma in (15, 25, 50):
        rng = np.random.default_rng(0)
        cases = [(photo + rng.normal(0, sigma, photo.shape), sigma) for photo in clean]
        compare(f"Denoising, σ = {sigma}", methods, cases, clean, timed)


def inpainting(folder: str | None = None, timed: bool = True) -> None:
    methods = {"Sennit": sn.unsup.inpaint, "scikit-image, biharmonic": lambda x, known: inpaint_biharmonic(x, ~known)}
    clean = photos(folder)
    rng = np.random.default_rng(0)
    masks = [rng.random(photo.shape) < 0.5 for photo in clean]
    cases = [(photo * known, known) for photo, known in zip(clean, masks)]
    compare("Inpainting, half the pixels missing", methods, cases, clean, timed)


PARTS = {"denoise": denoising, "inpaint": inpainting}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restoration")
    parser.add_argument("folder", nargs="?", help="clean photos; by default, six from scikit-image")
    parser.add_argument("--untimed", action="store_true", help="report only the PSNR")
    arguments = parser.parse_args()
    for part in PARTS.values():
        part(arguments.folder, timed=not arguments.untimed)
