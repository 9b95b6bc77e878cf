"""Draws the pictures of first-dictionary.md, choosing.md and restoration.md, and prints the tables of choosing.md."""

import contextlib
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import skimage
from PIL import Image

import sennit as sn

DOCS = Path(__file__).parent.resolve()


def run_page(name):
    """The variables that a page's examples leave behind."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / name).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    variables = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(blocks), variables)
    return SimpleNamespace(**variables)


def sheet(tiles, columns, signed=True):
    """Tiles of 12×12 side by side. Signed ones are each scaled about mid-grey."""
    tiles = np.reshape(np.asarray(tiles), (-1, 12, 12))
    if signed:
        tiles = 0.5 + 0.5 * tiles / np.abs(tiles).max(axis=(1, 2), keepdims=True)
    return skimage.util.montage(tiles, fill=1, grid_shape=(len(tiles) // columns, columns), padding_width=1)


def save(name, panels, zoom):
    gap = np.ones_like(panels[0][:, :6])
    picture = np.hstack([part for panel in panels for part in (gap, panel)][1:])
    pixels = np.uint8(np.round(picture.clip(0, 1) * 255)).repeat(zoom, axis=0).repeat(zoom, axis=1)
    Image.fromarray(pixels).save(DOCS / "pictures" / name, optimize=True)


def draw_the_walk(page):
    save("photos-patches.png", [sheet(page.patches[:64], 16, signed=False)], 3)
    save("photos-prepared.png", [sheet(page.rows[:64], 16)], 3)
    save("photos-atoms.png", [sheet(page.model.atoms, 16)], 3)
    used = np.count_nonzero(page.codes, axis=1).reshape(58, 58)
    use = np.pad(np.kron(used / used.max(), np.ones((4, 4))), 4, mode="edge")
    save("photos-codes.png", [page.photo, page.rebuilt, use], 1)


def draw_restoration(page):
    save("restoration-denoise.png", [image / 255 for image in (page.noisy, page.denoised, page.photo)], 1)
    save("restoration-inpaint.png", [image / 255 for image in (page.damaged, page.filled, page.photo)], 1)


def sweep(page):
    others = [skimage.img_as_float(getattr(skimage.data, name)()) for name in ("camera", "coins")]
    held_out = np.asarray(page.prepare(sn.unsup.sample_patches(others, 12, 5000, min_std=0.02))).reshape(-1, 144)

    def report(setting, estimator):
        codes = estimator.set_params(random_state=0).fit(page.rows).transform(held_out)
        explained = 1 - np.sum((estimator.inverse_transform(codes) - held_out) ** 2) / np.sum(held_out**2)
        active = np.count_nonzero(codes, axis=1).mean()
        print(f"| {setting} | {active:.1f} | {explained:.0%} | {np.sum(~codes.any(axis=0))} |")
        return estimator.components_

    sheets = {}
    for lam in (0.2, 0.5, 1.0, 1.5, 3.0, 6.0):
        sheets[lam] = sheet(report(f"λ {lam}", sn.unsup.DictionaryEstimator(128, alpha=lam))[:25], 5)
    save("choosing-lambda.png", [sheets[lam] for lam in (0.2, 1.5, 6.0)], 3)
    for atoms in (32, 64, 256, 512):
        report(f"{atoms} atoms", sn.unsup.DictionaryEstimator(atoms, alpha=1.5))
    for k in (2, 4, 8, 16, 32):
        report(f"k {k}", sn.unsup.SparseAutoEncoderEstimator(256, k=k))


if __name__ == "__main__":
    walk = run_page("first-dictionary.md")
    draw_the_walk(walk)
    sweep(walk)
    draw_restoration(run_page("restoration.md"))
