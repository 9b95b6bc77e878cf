import contextlib
import json
import shutil
import sys
import typing

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from skimage import data as photos

import sennit as sn
from sennit.cli.main import run
from sennit.cli.train import Kind
from sennit.unsup.fit import fitting
from sennit.unsup.fit.defaults import RECIPES
from tests.models import assert_same
from tests.unsup.fit.samples import dataset_of

QUICK = ("--steps", 30, "--atoms", 8, "--patch", 6, "--samples", 600, "--batch-size", 32)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Fotos é")
    (folder / "nested").mkdir()
    Image.fromarray(photos.astronaut()[:60, 200:272]).save(folder / "Ångström.PNG")
    Image.fromarray(photos.camera()[100:148, 200:230]).save(folder / "nested" / "b.jpg")
    (folder / "notes.txt").write_text("not a picture")
    (folder / "._b.jpg").write_bytes(b"\0")
    return folder


@pytest.mark.slow
def test_the_main_job_learns_oriented_edges_from_the_bundled_photos(sennit, tmp_path):
    status, printed = sennit("train", "--out", tmp_path, "--steps", 1500)
    assert (status, "step 1/1500" in printed) == (0, True)
    metrics, model = json.loads((tmp_path / "metrics.json").read_text()), sn.load(tmp_path / "model.safetensors")
    assert metrics["variance_explained"] > 0.5
    assert 0.02 < metrics["active_fraction"] < 0.15
    assert metrics["dead_fraction"] < 0.05
    assert sn.ties(model) == [["model.encoder.weight", "model.decoder.weight"]]
    # The coherence of a filter's gradients is 1 for a straight edge, and about 0.1 for noise.
    dy, dx = np.gradient(np.asarray(model.model.atoms).reshape(-1, 12, 12), axis=(1, 2))
    coherence = np.abs(((dx + 1j * dy) ** 2).sum((1, 2))) / (dx**2 + dy**2).sum((1, 2))
    assert np.median(coherence) > 0.6
    for name in ("filters", "reconstructions", "loss"):
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", typing.get_args(Kind))
def test_every_model_trains_on_a_folder_and_encodes_it(sennit, kind, pictures, tmp_path):
    assert set(typing.get_args(Kind)) == set(RECIPES)
    assert sennit("train", pictures, "--model", kind, "--color", "--out", tmp_path, *QUICK)[0] == 0
    model = sn.load(tmp_path / "model.safetensors")
    with Image.open(pictures / "Ångström.PNG") as picture:
        last_patch = np.asarray(picture)[None, 54:60, 66:72] / np.float32(255)
    has_solver = kind in ("tied", "relu", "dictionary", "psd", "conv-psd")
    for flags, method in [((), model.encode), (("--exact",), model.infer)][: 1 + has_solver]:
        assert sennit("encode", tmp_path, pictures, "--out", tmp_path / "codes.npy", *flags)[0] == 0
        codes = np.load(tmp_path / "codes.npy")
        assert len(codes) == 8 * 5 + 10 * 12
        np.testing.assert_allclose(codes[-1], method(last_patch)[0], atol=0.05)


@pytest.mark.slow
def test_a_matrix_is_reconstructed_in_its_own_units_and_the_metrics_are_of_held_out_rows(sennit, matrix, matrix_run):
    rows, model = np.load(matrix), sn.load(matrix_run / "model.safetensors")
    held = np.flatnonzero(np.isin(np.float32(rows[:, 0]), dataset_of(matrix).held_out[:, 0]))
    held_out, mean = rows[held], np.delete(rows, held, axis=0).mean(0)
    explained = 1 - ((model(held_out) - held_out) ** 2).sum() / ((held_out - mean) ** 2).sum()
    metrics = json.loads((matrix_run / "metrics.json").read_text())
    assert explained > 0.95
    assert metrics["variance_explained"] == pytest.approx(float(explained), abs=1e-4)
    codes = {}
    for name, flags in {"quick": (), "exact": ("--exact",)}.items():
        assert sennit("encode", matrix_run / "model.safetensors", matrix, "--out", matrix_run / "c.npy", *flags)[0] == 0
        codes[name] = np.load(matrix_run / "c.npy")
    assert metrics["active_fraction"] == pytest.approx((codes["quick"][held] > 0).mean(), abs=2e-3)
    norms = np.linalg.norm(model.model.atoms, axis=1)
    quick, exact = (
        ((model.model.decoder(z) - model.prepare(rows)) ** 2).sum() / 2 + 0.1 * (z @ norms).sum()
        for z in codes.values()
    )
    assert exact < quick


def test_inspect_shows_ties_even_of_classes_that_it_does_not_know(sennit, matrix_run, tmp_path):
    assert "tied to model.encoder.weight.T" in sennit("inspect", matrix_run)[1]
    assert "checkpoint at step 1500" in sennit("inspect", matrix_run / "checkpoint.safetensors")[1]
    own = type("Own", (sn.Group,), {})(part=sn.Dense(2, 3), **{"[bold]\x1b[2J": sn.Param([1.0])})
    sn.save(tmp_path / "own", own)
    status, printed = sennit("inspect", tmp_path / "own")
    assert (status, "10 parameters" in printed, "[bold]" in printed, "\x1b" in printed) == (0, True, True, False)


def test_inspect_lists_float8_tensors(sennit, tmp_path):
    save_file({"w": np.zeros((2, 3), jax.numpy.float8_e4m3fn)}, tmp_path / "x.safetensors")
    assert sennit("inspect", tmp_path / "x.safetensors") == (0, "Not written by Sennit.\nw: float8_e4m3fn[2, 3]\n")


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_inspect_draws_its_tree_on_any_terminal(tmp_path, encoding):
    sn.save(tmp_path / "model", sn.Group(λ=sn.Dense(2, 3)))
    with (tmp_path / "screen").open("w", encoding=encoding) as screen, contextlib.redirect_stdout(screen):
        assert run(["inspect", str(tmp_path / "model")]) == 0
    lines = (tmp_path / "screen").read_text(encoding).splitlines()
    assert (lines[1].startswith("`- \\u03bb: Dense"), lines[2].startswith("   |- weight")) == (True, True)


@pytest.mark.slow
def test_the_same_picture_gives_the_same_model_in_each_lossless_form_and_the_seed_matters(sennit, tmp_path):
    grey, models = photos.camera()[100:160, 200:260], []
    forms = {"a.png": grey, "b.tif": grey.astype(np.uint16) * 257, "c.webp": np.dstack([grey] * 3), "d.png": grey}
    for name, pixels in forms.items():
        Image.fromarray(pixels).save(tmp_path / name, lossless=True)
        out = tmp_path / name[0]
        assert sennit("train", tmp_path / name, "--out", out, "--seed", int(name == "d.png"), *QUICK)[0] == 0
        models.append(sn.load(out / "model.safetensors"))
    assert_same(models[1], models[0], atol=1e-5)
    assert_same(models[2], models[0], atol=1e-5)
    assert not np.allclose(models[3].model.atoms, models[0].model.atoms, atol=0.01)


@pytest.mark.slow
def test_an_earlier_run_is_kept_unless_asked_and_a_finished_one_can_go_on(sennit, matrix, tmp_path):
    def train(name, *flags):
        return sennit("train", matrix, "--out", tmp_path / name, "--atoms", 4, *flags)

    assert train("long", "--steps", 40)[0] == train("short", "--steps", 25)[0] == 0
    before = {path: path.read_bytes() for path in (tmp_path / "short").iterdir()}
    assert "already holds a run" in train("short")[1]
    assert "--lam 1.2, not 0.5" in train("short", "--resume", "--lam", 0.5)[1]
    assert "it has taken 25" in train("short", "--resume", "--steps", 10)[1]
    np.save(tmp_path / "other.npy", -np.load(matrix))
    assert "checksum of the data" in sennit("train", tmp_path / "other.npy", "--out", tmp_path / "short", "--resume")[1]
    assert "overwrite the data" in train("short", tmp_path / "short/filters.png", "--overwrite")[1]
    assert sennit("train", "missing.npy", "--out", tmp_path / "short", "--overwrite")[0] == 1
    assert before == {path: path.read_bytes() for path in (tmp_path / "short").iterdir()}
    assert sennit("train", "--out", tmp_path / "short", "--resume", "--steps", 40)[0] == 0
    assert_same(sn.load(tmp_path / "short/model.safetensors"), sn.load(tmp_path / "long/model.safetensors"))
    assert train("short", "--steps", 5, "--overwrite")[0] == 0
    assert json.loads((tmp_path / "short/metrics.json").read_text())["steps"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "dictionary"])
def test_all_devices_and_another_device_give_the_same_model(sennit, matrix, tmp_path, kind):
    models = []
    for flags in ((), ("--devices", "all"), ("--device", "cpu:1"))[: 3 if jax.default_backend() == "cpu" else 2]:
        options = ("--model", kind, "--out", tmp_path, "--overwrite", "--atoms", 4, "--steps", 20)
        assert sennit("train", matrix, *options, *flags)[0] == 0
        models.append(sn.load(tmp_path / "model.safetensors"))
    for model in models[1:]:
        assert_same(model, models[0], atol=1e-4)


@pytest.fixture(scope="module")
def bad(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "empty").mkdir()
    (folder / "broken.png").write_bytes((pictures / "Ångström.PNG").read_bytes()[:500])
    (folder / "table\n[red].xls").write_text("1,2")
    Image.new("L", (11, 40)).save(folder / "small.png")
    Image.new("L", (60, 60), 9).save(folder / "flat.png")
    np.save(folder / "constant.npy", np.full((50, 4), 0.1))
    np.save(folder / "nan.npy", np.where(np.arange(200).reshape(50, 4) == 150, np.nan, np.arange(4)))
    np.save(folder / "wide.npy", np.eye(30))
    sn.save(folder / "dense.safetensors", sn.Dense(30, 2))
    return folder


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train empty", ["empty", "no images"]),
        ("train broken.png", ["broken.png"]),
        ("train table\n[red].xls", ["table [red].xls", "unknown format"]),
        ("train small.png", ["small.png", "smaller than a patch"]),
        ("train flat.png", ["flat.png", "constant"]),
        ("train constant.npy", ["constant.npy", "is constant"]),
        ("train nan.npy", ["nan.npy", "NaN"]),
        ("train absent.npy", ["absent.npy", "does not exist"]),
        ("train wide.npy --model conv-psd", ["wide.npy", "too short", "--kernel"]),
        ("train wide.npy --out wide.npy", ["must be a folder"]),
        ("train --model pca", ["--model"]),
        ("train --steps 0", ["--steps"]),
        ("train --lam nan", ["--lam"]),
        ("train --k 3", ["--k", "topk"]),
        ("train --kernel 3 --model psd", ["--kernel", "conv-psd"]),
        ("train --keep-outliers", ["--keep-outliers", "for a matrix"]),
        ("train flat.png --rows", ["--rows", "flat.png holds images"]),
        ("train wide.npy --validation constant.npy", ["constant.npy", "width 30"]),
        ("train wide.npy --validation flat.png", ["flat.png", "width 30"]),
        ("train wide.npy --validation wide.npy", ["nothing to train on"]),
        ("train --validation wide.npy", ["wide.npy is a matrix"]),
        ("encode RUN wide.npy --out c.txt", ["c.txt", ".npz"]),
        ("train --standardize", ["--standardize", "for a matrix"]),
        ("train --exclude a", ["--exclude", "for a matrix"]),
        ("train flat.png --columns a", ["flat.png", "no columns"]),
        ("decode RUN wide.npy --out rows.csv", ["wide.npy", "width of 30", "16"]),
        ("train wide.npy --samples 50", ["--samples", "for images"]),
        ("encode RUN wide.npy --stride 2", ["--stride", "for images"]),
        ("train --patch 100", ["4096"]),
        ("train --atoms 999999999", ["--atoms"]),
        ("train --device tpu:9", ["tpu:9"]),
        ("train --process-id 0", ["together"]),
        ("train --colour", ["--colour"]),
        ("encode RUN wide.npy", ["wide.npy", "width of 30", "20"]),
        ("encode RUN flat.png", ["flat.png", "trained on a matrix"]),
        ("encode RUN wide.npy --out wide.npy", ["overwrite the data"]),
        ("encode broken.png wide.npy", ["broken.png", "not a safetensors"]),
        ("encode dense.safetensors wide.npy", ["dense.safetensors", "Dense"]),
        ("inspect absent", ["absent", "No such file"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(sennit, bad, matrix_run, monkeypatch, arguments, words):
    monkeypatch.chdir(bad)
    before = sorted(bad.iterdir())
    arguments = [matrix_run if word == "RUN" else word for word in arguments.split(" ")]
    out = (
        [] if "--out" in arguments else {"train": ["--out", "run"], "encode": ["--out", "c.npy"]}.get(arguments[0], [])
    )
    status, printed = sennit(*arguments, *out)
    assert status in (1, 2)
    assert (printed.startswith("sennit: error: "), printed.count("\n")) == (True, 1)
    assert all(word in printed for word in words), printed
    assert sorted(bad.iterdir()) == before


@pytest.mark.slow
def test_pixels_in_other_units_train_alike_and_are_noticed_when_encoding(sennit, tmp_path):
    stack, explained = photos.camera()[100:180, 200:240].reshape(2, 40, 40), []
    for name, pixels in {"bytes": stack, "floats": stack.astype(float)}.items():
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", pixels)
        assert sennit("train", tmp_path / name, "--out", tmp_path / name / "run", *QUICK)[0] == 0
        explained.append(json.loads((tmp_path / name / "run/metrics.json").read_text())["variance_explained"])
    assert explained[0] == pytest.approx(explained[1], abs=0.01)
    run_folder, model = tmp_path / "bytes/run", sn.load(tmp_path / "bytes/run/model.safetensors")
    np.testing.assert_allclose(model(stack[:, :6, :6]), 255 * model(stack[:, :6, :6] / 255), rtol=1e-4)
    for name, is_warned in {"bytes": False, "floats": True}.items():
        status, printed = sennit("encode", run_folder, tmp_path / name, "--out", run_folder / "codes.npy")
        assert (status, "(72, 8)" in printed, "Check the units" in printed) == (0, True, is_warned)
    assert "a model of images" in sennit("decode", run_folder, run_folder / "codes.npy", "--out", tmp_path / "x.npy")[1]
    assert (
        "overwrite the data" in sennit("encode", run_folder, tmp_path / "bytes", "--out", tmp_path / "bytes/a.npy")[1]
    )


@pytest.mark.slow
def test_a_finished_run_stands_while_it_is_lengthened(sennit, matrix_run, tmp_path, monkeypatch):
    out = shutil.copytree(matrix_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "write_results", lambda *_, **__: sys.exit(143))
        assert sennit("train", "--out", out, "--resume", "--steps", 1510)[0] == 143
    assert before == {path: path.read_bytes() for path in before}
    assert "from step 1510" in sennit("train", "--out", out, "--resume")[1]
    assert json.loads((out / "metrics.json").read_text())["steps"] == 1510


@pytest.mark.slow
def test_an_unfinished_run_stands_for_its_checkpoint(sennit, matrix, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "write_results", lambda *_, **__: sys.exit(143))
    assert sennit("train", matrix, "--out", tmp_path, "--atoms", 4, "--steps", 25)[0] == 143
    assert "A checkpoint at step 25" in sennit("inspect", tmp_path)[1]


def test_help_is_by_subject(sennit):
    text = sennit("train", "--help")[1]
    places = [text.index(words) for words in ("The model:", "--atoms", "Training:", "--steps", "Devices:", "--shard")]
    assert places == sorted(places)
