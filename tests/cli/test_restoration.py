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
    if name.endswith(".pgm"):
        with Image.open(name) as image:
            return np.asarray(image)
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
    expected = sn.unsup.denoise(read(f"in{suffix}"), alpha=pixels.shape[2:] in ((2,), (4,)))
    np.testing.assert_array_equal(read(f"out{suffix}"), expected, strict=True)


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
    np.testing.assert_array_equal(read("new/folder/grey.pgm"), sn.unsup.denoise(BYTES[..., 0], 15))
    np.testing.assert_array_equal(read("new/folder/photo.png"), sn.unsup.denoise(BYTES, 15, alpha=True))


@pytest.mark.parametrize("refused", [["d"], ["b", "d"]])
def test_the_rest_of_a_folder_is_done_and_then_what_was_refused_is_named(sennit, refused):
    Path("in").mkdir()
    for name in "abcdef":
        write(f"in/{name}.png", BYTES[: 5 if name in refused else 16, :16, 0])
    status, printed = sennit("denoise", "in", "--out", "out", "--sigma", 0)
    assert status == 1
    assert sorted(file.stem for file in Path("out").iterdir()) == sorted({*"abcdef"} - {*refused})
    assert printed.splitlines()[-1].startswith(f"sennit: error: {6 - len(refused)} of 6 files were written.")
    for name in refused:
        assert f"in/{name}.png" in printed.splitlines()[-1]
        assert f"in/{name}.png: The image is 5×16" in printed


def test_results_inside_the_folder_are_not_taken_for_inputs(sennit):
    for _ in range(2):
        assert sennit("denoise", ".", "--out", "clean", "--sigma", 0)[0] == 0
    assert sorted(file.name for file in Path("clean").iterdir()) == ["mask.png", "photo.png"]


@pytest.mark.parametrize("command", ["denoise photo.png", "inpaint photo.png --mask mask.png"])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(sennit, monkeypatch, command):
    for name in ("denoise_planes", "inpaint_plane"):
        monkeypatch.setattr(f"sennit.restoration.files.{name}", lambda *_, **__: pytest.fail("The work was begun."))
    Path("file").touch()
    status, printed = sennit(*command.split(), "--out", "file/folder")
    assert (status, printed.count("\n"), "file/folder" in printed) == (1, 1, True)

    def refuse(path, mode="r", *arguments, real=Path.open, **options):
        if path.parent.name == "locked" and mode[0] != "r":
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, mode, *arguments, **options)

    Path("locked").mkdir()
    monkeypatch.setattr(Path, "open", refuse)
    assert sennit(*command.split(), "--out", "locked") == (1, "sennit: error: locked/photo.png: Permission denied.\n")


def test_nan_is_the_mask_and_denoising_leaves_it(sennit):
    pixels = np.float32(np.where(HOLES, np.nan, CLEAN[..., 0]))
    write("in.tif", pixels)
    printed = f"Wrote out.tif, with {HOLES.mean():.1%} of the pixels filled.\n"
    assert sennit("inpaint", "in.tif", "--out", "out.tif") == (0, printed)
    np.testing.assert_array_equal(read("out.tif"), sn.unsup.inpaint(pixels, ~HOLES), strict=True)
    assert sennit("denoise", "in.tif", "--out", "out.tif")[0] == 0
    np.testing.assert_array_equal(np.isnan(read("out.tif")), HOLES)


def test_a_stack_is_denoised_as_its_array_is_under_a_progress_bar(sennit, monkeypatch):
    stack = np.uint16(np.moveaxis(NOISY[:24, :24], -1, 0).reshape(2, 2, 24, 24) * 4000)
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    status, printed = sennit("denoise", "in.tif", "--out", "out.tif")
    assert (status, "Denoising" in printed, "100%" in printed) == (0, True, True)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), sn.unsup.denoise(stack, axes="ZCYX"), strict=True)


@pytest.mark.slow
def test_a_trained_model_is_used(sennit):
    preprocess = sn.unsup.Preprocessor((4, 4, 1), None, None, sn.unsup.standardization(np.eye(16)))
    sn.save("model.safetensors", model := sn.unsup.Pipeline(preprocess, sn.unsup.Dictionary(16, 32)))
    assert sennit("denoise", "photo.png", "--out", "out.png", "--model", "model.safetensors")[0] == 0
    np.testing.assert_array_equal(read("out.png"), sn.unsup.denoise(BYTES, model=model, alpha=True))
    assert (read("out.png") != sn.unsup.denoise(BYTES, alpha=True)).any()


def test_white_marks_the_pixels_to_fill(sennit):
    expected = sn.unsup.inpaint(BYTES, ~HOLES, alpha=True)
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
    np.testing.assert_array_equal(read("photo.png"), sn.unsup.denoise(BYTES, alpha=True))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("denoise tiny.png --out out.png", "tiny.png: The image is 5×48, smaller than a patch"),
        ("denoise photo.png --out out.jpg", "cannot hold 4 channel(s) of uint8"),
        ("denoise float.tif --out out.png", "cannot hold 1 channel(s) of float32"),
        ("denoise photo.png --out out.gif", "must end in one of"),
        ("denoise photo.png mask.png --out out.png", "must be a folder"),
        ("denoise photo.png photo.png --out out", "would both be written"),
        ("denoise pages.tif --out out.png", "cannot hold 2 planes"),
        ("denoise film.png --out film.png --overwrite", "is an animation"),
        ("denoise bands.tif --out out.png", "cannot hold 2 channels that are not grey or RGB with alpha"),
        ("denoise four.npy --out out.tif", "--axes ZCYX"),
        ("denoise four.npy --out out.tif --axes ZYX", "which --axes ZYX does not fit"),
        ("denoise pages.tif --out out.tif --axes ZYX", "names its own axes"),
        ("denoise tiny.png --out out/new/x.png", "smaller than a patch"),
        ("inpaint float.tif --out out.tif", "no NaN or no-data pixels to fill. Mark some with --mask"),
        ("inpaint float.tif --out out.tif --invert", "there is no --mask"),
        ("inpaint photo.png --mask pages.tif --out out.png", "pages.tif has 2 pages, but the image has 1 plane"),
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
    write("tiny.png", np.uint8(HOLES[:5]))
    write("float.tif", np.float32(NOISY[..., 0]))
    tifffile.imwrite("pages.tif", np.zeros((2, 9, 9), np.uint8), photometric="minisblack")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:900])
    Path("table.csv").write_text("1,2")
    Image.new("L", (9, 9)).save("film.png", save_all=True, append_images=[Image.new("L", (9, 9), 255)])
    tifffile.imwrite("bands.tif", BYTES[..., :2], photometric="minisblack", planarconfig="contig")
    np.save("four.npy", np.zeros((2, 2, 9, 9)))
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, printed = sennit(*command.split())
    assert (status, printed.count("\n")) == (1, 1)
    assert message in printed
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
