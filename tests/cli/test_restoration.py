"""`sennit denoise` and `sennit inpaint`."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import ExifTags, Image, ImageCms

import sennit as sn

RNG = np.random.default_rng(0)
CLEAN = np.dstack([skimage.data.astronaut()[80:120, 180:228], RNG.integers(256, size=(40, 48))]) / 255
NOISY = (CLEAN + RNG.normal(0, 0.06, CLEAN.shape)).clip(0, 1)
BYTES = np.uint8(NOISY * 255)
HOLES = RNG.random((40, 48)) < 0.3


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_photo_and_a_mask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(BYTES).save("photo.png")
    Image.fromarray(HOLES).save("mask.png")


def write(name, pixels):
    if name.endswith(".tif"):
        tifffile.imwrite(name, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    elif name.endswith(".npy"):
        np.save(name, pixels)
    else:
        imagecodecs.imwrite(name, np.ascontiguousarray(pixels))


def read(name):
    return np.load(name) if name.endswith(".npy") else imagecodecs.imread(name)


@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [
        (".png", BYTES[..., 0]),
        (".png", BYTES[..., 2:]),
        (".png", np.uint16(NOISY * 65535)),
        (".tif", np.uint16(NOISY * 65535)),
        (".tif", np.float32(NOISY[..., :3] * 1e4 - 5)),
        (".tif", np.int16(NOISY[..., 0] * 2000 - 1000)),
        (".webp", BYTES[..., :3]),
        (".npy", NOISY[..., 0]),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.dtype}{value.shape[2:]}",
)
def test_a_file_is_denoised_as_its_array_is(sennit, suffix, pixels):
    write(f"in{suffix}", pixels)
    status, printed = sennit("denoise", f"in{suffix}", "--out", f"out{suffix}")
    assert status == 0, printed
    np.testing.assert_array_equal(read(f"out{suffix}"), sn.unsup.denoise(read(f"in{suffix}")), strict=True)


@pytest.mark.parametrize("out", ["out.png", "out.tif", "out.jpg"])
def test_a_turned_photo_comes_out_upright_with_its_colour_profile(sennit, out):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(BYTES[..., :3]).save("in.jpg", exif=exif, icc_profile=profile)
    assert sennit("denoise", "in.jpg", "--out", out, "--sigma", 0)[0] == 0
    with Image.open(out) as result:
        assert result.info["icc_profile"] == profile
        assert np.abs(np.float64(result) - np.rot90(read("in.jpg"), -1)).mean() < 4


def test_a_deep_ppm_keeps_its_bits(sennit):
    pixels = np.uint16(NOISY[..., :3] * 65535)
    Path("in.ppm").write_bytes(b"P6\n# From a raw converter\n48 40\n65535\n" + pixels.astype(">u2").tobytes())
    assert sennit("denoise", "in.ppm", "--out", "out.png", "--sigma", 0)[0] == 0
    np.testing.assert_array_equal(read("out.png"), pixels, strict=True)


def test_a_palette_becomes_its_colours(sennit):
    picture = Image.fromarray(BYTES[..., :3]).quantize(16)
    for name in ("in.tif", "in.gif", "in.png"):
        picture.save(name)
        assert sennit("denoise", name, "--out", "out.png", "--sigma", 0)[0] == 0
        np.testing.assert_array_equal(read("out.png"), picture.convert("RGB"))


def test_several_images_go_to_a_folder(sennit):
    Path("in").mkdir()
    Image.fromarray(BYTES[..., 0]).save("in/grey.pgm")
    status, printed = sennit("denoise", "in", "photo.png", "--out", "new/folder", "--sigma", 15)
    assert (status, printed.count("deviation 15 ")) == (0, 2)
    np.testing.assert_array_equal(read("new/folder/grey.png"), sn.unsup.denoise(BYTES[..., 0], 15))
    np.testing.assert_array_equal(read("new/folder/photo.png"), sn.unsup.denoise(BYTES, 15))


def test_a_trained_model_is_used(sennit):
    preprocess = sn.unsup.Preprocessor((4, 4, 1), None, None, sn.unsup.standardization(np.eye(16)))
    sn.save("model.safetensors", model := sn.unsup.Pipeline(preprocess, sn.unsup.Dictionary(16, 32)))
    assert sennit("denoise", "photo.png", "--out", "out.png", "--model", "model.safetensors")[0] == 0
    np.testing.assert_array_equal(read("out.png"), sn.unsup.denoise(BYTES, model=model))
    assert (read("out.png") != sn.unsup.denoise(BYTES)).any()


def test_white_marks_the_pixels_to_fill(sennit):
    expected = sn.unsup.inpaint(BYTES, ~HOLES)
    Image.fromarray(np.uint8(~HOLES)).save("known.png")
    np.save("holes.npy", HOLES)
    for mask in (["mask.png"], ["known.png", "--invert"], ["holes.npy"]):
        status, printed = sennit("inpaint", "photo.png", "--out", "out.png", "--mask", *mask)
        assert (status, printed) == (0, f"Wrote out.png, with {HOLES.mean():.1%} of the pixels filled.\n")
        np.testing.assert_array_equal(read("out.png"), expected)


def test_the_soft_edge_of_a_mark_is_filled_but_the_ringing_of_a_jpeg_is_not(sennit):
    soft = np.zeros((40, 48), np.uint8)
    soft[10:14] = [[20], [255], [255], [100]]
    Image.fromarray(soft).save("soft.png")
    Image.fromarray(255 - soft).save("known.png")
    Image.fromarray(soft > 0).save("hard.jpg", quality=30)
    for mask in (["soft.png"], ["known.png", "--invert"], ["hard.jpg"]):
        assert " 10.0% " in sennit("inpaint", "photo.png", "--out", "out.png", "--mask", *mask)[1]


def test_a_mask_that_seems_to_be_the_wrong_way_round_is_questioned(sennit):
    Image.fromarray(~np.eye(40, 48, dtype=bool)).save("mask.png")
    assert "--invert" in sennit("inpaint", "photo.png", "--out", "out.png", "--mask", "mask.png")[1]


def test_an_input_is_replaced_only_when_asked(sennit):
    Path("link.png").symlink_to("photo.png")
    for out in ("photo.png", ".", "link.png"):
        status, printed = sennit("denoise", "photo.png", "--out", out)
        assert (status, "--overwrite" in printed) == (1, True)
    np.testing.assert_array_equal(read("photo.png"), BYTES)
    assert sennit("denoise", "photo.png", "--out", "photo.png", "--overwrite")[0] == 0
    np.testing.assert_array_equal(read("photo.png"), sn.unsup.denoise(BYTES))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("denoise tiny.png --out out.png", "tiny.png: The image is 5×48, smaller than a patch"),
        ("denoise photo.png --out out.jpg", "cannot hold 4 channel(s) of uint8"),
        ("denoise float.tif --out out.png", "cannot hold 1 channel(s) of float32"),
        ("denoise photo.png --out out.gif", "must end in one of"),
        ("denoise photo.png mask.png --out out.png", "must be a folder"),
        ("denoise photo.png photo.png --out out", "would both be written"),
        ("denoise pages.tif --out out.tif", "several pages"),
        ("denoise film.png --out film.png --overwrite", "is an animation"),
        ("denoise negative.tif --out out.tif", "float values in an unusual colour model"),
        ("denoise cut.png --out out.png", "cut.png cannot be read"),
        ("denoise absent.png --out out.png", "does not exist"),
        ("denoise photo.png --out out.png --sigma inf", "sigma must be"),
        ("inpaint photo.png --mask tiny.png --out out.png", "mask has shape (5, 48), but the image is 40×48"),
        ("inpaint photo.png --mask mask.png --out mask.png", "is an input"),
        ("inpaint mask.png --mask photo.png --out out.png", "photo.png is mostly grey, so it is no mask"),
        ("denoise table.csv --out out.png", "table.csv is no picture"),
        ("inpaint . --mask mask.png --out out.png", "is a folder"),
    ],
)
def test_what_cannot_be_done_gets_one_line_and_writes_nothing(sennit, command, message):
    write("tiny.png", BYTES[:5, :, 0])
    write("float.tif", np.float32(NOISY[..., 0]))
    tifffile.imwrite("pages.tif", np.zeros((2, 9, 9), np.uint8), photometric="minisblack")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:900])
    Path("table.csv").write_text("1,2")
    Image.new("L", (9, 9)).save("film.png", save_all=True, append_images=[Image.new("L", (9, 9), 255)])
    tifffile.imwrite("negative.tif", np.float32(NOISY[..., 0]), photometric="miniswhite")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, printed = sennit(*command.split())
    assert (status, printed.count("\n")) == (1, 1)
    assert message in printed
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
