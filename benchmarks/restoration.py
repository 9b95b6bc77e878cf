"""Denoising and inpainting against their peers. For your own pictures, see `python -m benchmarks.restoration -h`.

The `bm3d` package has a non-commercial licence, so it is no dependency, and takes part only where it is installed.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image
from skimage.restoration import denoise_nl_means, estimate_sigma, inpaint_biharmonic

import sennit as sn
from benchmarks.families import optional
from benchmarks.instruments import camera, microscope, specimen
from benchmarks.timing import race
from sennit.data.folders import data_files
from sennit.data.images import Images
from sennit.data.pixels import with_channels

Pair = tuple[np.ndarray, np.ndarray]

BUNDLED = ("astronaut", "camera", "chelsea", "coffee", "coins", "brick")


def photos(folder: str | None) -> list[np.ndarray]:
    """Grey, from 0 to 255."""
    if folder is None:
        pictures = [np.atleast_3d(getattr(skimage.data, name)()) / 255 for name in BUNDLED]
    else:
        images = Images(data_files([folder]))
        pictures = [images.read(index) for index in range(len(images))]
    return [255 * np.float64(with_channels(picture, color=False)[..., 0]) for picture in pictures]


def real_pairs(folder: str | None) -> dict[str, list[Pair]]:
    """Noisy and true pictures from 0 to 255: each `NAME_real.*` of a folder with its `NAME_mean.*`, or simulations."""
    if folder is None:
        scenes = [getattr(skimage.data, name)()[:300, 100:400] for name in ("astronaut", "chelsea", "coffee")]
        stack = specimen((8, 256, 256))
        return {
            "Simulated camera": [camera(scene, 500, quality=quality) for scene in scenes for quality in (None, 85)],
            "Simulated microscope": [
                microscope(stack[4], photons, gain=160 / photons, offset=20, lag=lag)
                for photons in (10, 100)
                for lag in (0, 0.3)
            ],
        }
    kinds: dict[str, list[Pair]] = {}
    for path in sorted(Path(folder).glob("*_real.*")):
        noisy, mean = (np.array(Image.open(path.with_stem(path.stem[:-4] + end))) for end in ("real", "mean"))
        kinds.setdefault("Real noise, " + ("colour" if noisy.ndim == 3 else "grey"), []).append((noisy, mean))
    if not kinds:
        raise SystemExit(f"{folder} has no pictures named NAME_real beside NAME_mean.")
    return kinds


def psnr(result: np.ndarray, clean: np.ndarray) -> float:
    return 10 * np.log10(255**2 / np.mean((np.float64(result) - clean) ** 2))


def compare(title: str, methods: dict[str, Callable], pairs: list[Pair]) -> None:
    print(f"\n{title}: mean PSNR of {len(pairs)}")
    for name, method in methods.items():
        scores = [psnr(method(damaged), clean) for damaged, clean in pairs]
        print(f"  {name:34}{statistics.mean(scores):>7.2f} dB   {' '.join(f'{score:.2f}' for score in scores)}")


def peers(sigma: float | None) -> dict[str, Callable]:
    """With no `sigma`, both use scikit-image's estimate, since `bm3d` has none."""

    def level(x: np.ndarray) -> float:
        return sigma or float(estimate_sigma(np.float64(x), True, channel_axis=-1 if x.ndim == 3 else None))

    def non_local_means(x: np.ndarray) -> np.ndarray:
        axis, noise = -1 if x.ndim == 3 else None, level(x)
        return denoise_nl_means(np.float64(x), 5, 10, 0.6 * noise, sigma=noise, channel_axis=axis)

    methods = {"scikit-image, non-local means": non_local_means}
    if bm3d := optional("bm3d"):
        methods["bm3d"] = lambda x: (bm3d.bm3d_rgb if x.ndim == 3 else bm3d.bm3d)(np.float64(x), level(x))
    return methods


def white_noise(folder: str | None = None) -> None:
    for sigma in (15, 25, 50):
        rng = np.random.default_rng(0)
        ours = {"Sennit": functools.partial(sn.unsup.denoise, sigma=sigma), "Sennit, σ not given": sn.unsup.denoise}
        pairs = [(photo + rng.normal(0, sigma, photo.shape), photo) for photo in photos(folder)]
        compare(f"White noise, σ = {sigma}", ours | peers(sigma), pairs)


def real_noise(folder: str | None = None) -> None:
    for title, pairs in real_pairs(folder).items():
        compare(title, {"Noisy": lambda x: x, "Sennit": sn.unsup.denoise} | peers(None), pairs)
        ratios = [sn.unsup.estimate_noise(x) / np.sqrt(np.mean((np.float64(x) - clean) ** 2)) for x, clean in pairs]
        print(f"  {'Estimate ÷ true deviation':47}{' '.join(f'{ratio:5.2f}' for ratio in ratios)}")


def stacks() -> None:
    methods = {
        "Sennit": lambda x: sn.unsup.denoise(x, axes="ZYX"),
        "Sennit, plane by plane": lambda x: np.stack([sn.unsup.denoise(plane) for plane in x]),
    }
    scenes = {
        "Depth stack": specimen((8, 128, 128)),
        "Moving picture": np.stack([skimage.data.camera()[100 + t :, 180 + 2 * t :][:128, :128] for t in range(8)]),
        "Unrelated planes": np.stack([specimen((4, 128, 128), seed)[2] for seed in range(8)]),
    }
    for title, scene in scenes.items():
        compare(title, methods, [microscope(scene, photons, gain=160 / photons, offset=20) for photons in (10, 100)])


FILLERS = {
    "Sennit": sn.unsup.inpaint,
    "scikit-image, biharmonic": lambda x: inpaint_biharmonic(np.nan_to_num(x), np.isnan(x)),
}


def half_missing(clean: list[np.ndarray]) -> list[Pair]:
    rng = np.random.default_rng(0)
    return [(np.where(rng.random(photo.shape) < 0.5, photo, np.nan), photo) for photo in clean]


def inpainting(folder: str | None = None) -> None:
    compare("Inpainting, half the pixels missing", FILLERS, half_missing(photos(folder)))


def speed() -> None:
    """Sennit's time includes its estimate of the noise. The peers are given σ."""
    photo = np.float64(skimage.data.camera())
    noisy = photo + np.random.default_rng(0).normal(0, 25, photo.shape)
    for title, methods, damaged in (
        ("Denoising 512×512, σ = 25", {"Sennit": sn.unsup.denoise} | peers(25), noisy),
        ("Inpainting half of 512×512", FILLERS, half_missing([photo])[0][0]),
    ):
        contenders = {name: functools.partial(method, damaged) for name, method in methods.items()}
        race(title, contenders, lambda out: {name: f"{psnr(x, photo):.2f} dB" for name, x in out.items()}, rounds=3)


def large() -> None:
    """It takes minutes. Each runs in a process of its own, whose peak includes the input and the result."""
    for name in ("A colour photo of 6000×4000", "A stack of 100×512×512"):
        process = multiprocessing.get_context("spawn").Process(target=denoise_large, args=(name,))
        process.start()
        process.join()


def denoise_large(name: str) -> None:
    if "photo" in name:
        image = np.tile(camera(skimage.data.coffee(), 500, quality=85)[0], (10, 10, 1))
    else:
        image = np.tile(microscope(specimen((100, 128, 128)), 30)[0], (1, 4, 4))
    start = time.perf_counter()
    sn.unsup.denoise(image)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{name}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB")


PARTS = {"speed": speed, "white": white_noise, "real": real_noise, "stack": stacks, "inpaint": inpainting}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restoration")
    parser.add_argument("folder", nargs="?", help="clean photos; by default, six from scikit-image")
    parser.add_argument("--pairs", help="a folder of 8-bit NAME_real and NAME_mean pictures; by default, simulations")
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "large"], default=PARTS, help="by default all but large")
    arguments = parser.parse_args()
    folders = {"white": [arguments.folder], "inpaint": [arguments.folder], "real": [arguments.pairs]}
    for name in arguments.only:
        (PARTS | {"large": large})[name](*folders.get(name, []))
