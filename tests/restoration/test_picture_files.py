"""What `denoise_files` and `inpaint_file` keep of a file.

Most tests put a plain function of the planes in the algorithm's place, and read the result with tifffile or Pillow.
"""

import struct
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from sennit.data import DataError
from sennit.unsup import denoise_files, inpaint_file

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (16, 24, 3), np.uint8)
GREY = RGB[..., 0].copy()
STACK = RNG.integers(0, 4096, (2, 3, 4, 16, 24), np.uint16)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RAMP = np.arange(256, dtype=np.uint8)
GREEN = np.stack([0 * RAMP, RAMP, 0 * RAMP])
DATE = "2021:03:04 05:06:07"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def halving(monkeypatch):
    """Denoising halves all but alpha. The list has what each call was given."""
    calls = []

    def halve(planes, sigma, *, shape, alpha, **_):
        def halved(plane):
            half = plane / 2 if plane.dtype.kind == "f" else plane // 2
            return np.dstack([half[..., :-1], plane[..., -1]]) if alpha else half

        calls.append(SimpleNamespace(planes=planes, shape=shape, alpha=alpha))
        return SimpleNamespace(deviation=1.0, planes=(halved(planes[index]) for index in range(len(planes))))

    monkeypatch.setattr("sennit.restoration.files.denoise_planes", halve)
    return calls


@pytest.fixture
def zeroing(monkeypatch):
    """Inpainting fills with zero."""
    monkeypatch.setattr("sennit.restoration.files.inpaint_plane", lambda plane, known, **_: plane * known)


def described(name):
    """All that tifffile finds in a file but the pixels and their places."""
    places = {273, 278, 279, 324, 325}
    with tifffile.TiffFile(name) as file:
        tags = [[(t.name, t.value) for t in page.aspage().tags if t.code not in places] for page in file.pages]
        series = [(s.kind, s.axes, s.shape, s.dtype, s.dataoffset is None) for s in file.series]
        return {"series": series, "tags": tags, "form": (file.byteorder, file.is_bigtiff)}


IMAGEJ = {
    "axes": "TZCYX",
    "unit": "um",
    "spacing": 0.3,
    "finterval": 2.5,
    "mode": "composite",
    "Info": "Objective: 60×",
    "Labels": [f"plane {number} µm" for number in range(24)],
    "Ranges": (0.0, 100.0, 5.0, 200.0, 1.0, 300.0, 2.0, 400.0),
    "LUTs": [np.roll(GREEN, shift, 0) for shift in range(4)],
}
OME = {"PhysicalSizeX": 0.108, "PhysicalSizeXUnit": "µm", "PhysicalSizeZ": 0.3, "Name": "Cells"}
COLORS = np.moveaxis(STACK[:, :, :3], 2, -1)
TIFFS = {
    "ImageJ": (STACK, {"imagej": True, "metadata": IMAGEJ, "resolution": (1 / 0.108, 1 / 0.108)}),
    "ImageJ, big-endian floats": (np.float32(STACK), {"imagej": True, "metadata": IMAGEJ, "byteorder": ">"}),
    "ImageJ, compressed": (STACK, {"imagej": True, "metadata": IMAGEJ, "compression": "zlib"}),
    "ImageJ, one header": (STACK, {"imagej": True, "metadata": IMAGEJ, "truncate": True}),
    "ImageJ, RGB": (np.uint8(COLORS), {"imagej": True, "metadata": {"axes": "TZYXS"}, "photometric": "rgb"}),
    "ImageJ, look-up table": (np.uint8(STACK[0, 0]), {"imagej": True, "colormap": GREEN * np.uint16(256)}),
    "OME": (STACK, {"ome": True, "metadata": {"axes": "TZCYX", **OME}}),
    "OME, channels apart": (STACK, {"ome": True, "metadata": {"axes": "CTZYX", **OME}, "compression": "lzw"}),
    "OME, RGB tiles": (COLORS, {"ome": True, "metadata": {"axes": "CZYXS"}, "photometric": "rgb", "tile": (16, 16)}),
    "BigTIFF": (STACK, {"bigtiff": True, "compression": "zstd", "predictor": True}),
    "plain pages": (
        np.int16(STACK[0, 0]) - 99,
        {"metadata": None, "resolution": (300, 600), "compression": "packbits"},
    ),
    "RGB in planes": (STACK[0, :, :3], {"photometric": "rgb", "planarconfig": "separate"}),
    "two channels": (COLORS[0, 0, ..., :2], {"planarconfig": "contig"}),
    "two channels, with rows as pages": (COLORS[0, 0, ..., :2], {}),
    "a stack, with rows as pages": (COLORS[0, ..., :2], {"metadata": {"axes": "ZYXC"}, "compression": "zlib"}),
    "four channels": (np.moveaxis(STACK[0, 0], 0, -1), {"planarconfig": "contig"}),
    "seven bands": (STACK.reshape(-1, 16, 24)[:7], {"planarconfig": "separate"}),
    "RGB and infrared": (np.dstack([RGB, GREY]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    "white is zero": (STACK[0, 0, 0], {"photometric": "miniswhite"}),
    "signed white is zero": (np.int16(GREY) - 99, {"photometric": "miniswhite"}),
    "12 bits": (STACK[0, 0], {"bitspersample": 12}),
    "inks": (np.dstack([RGB, GREY]), {"photometric": "separated"}),
    "look-up table": (GREY, {"photometric": "palette", "colormap": GREEN * np.uint16(257)}),
    "turned": (RGB, {"photometric": "rgb", "iccprofile": PROFILE, "extratags": [(274, "H", 1, 6)], "datetime": DATE}),
    "map": (np.float64(GREY), {"extratags": [(33550, "d", 3, (30, 30, 0)), (65000, "2i", 1, (-1, 3))]}),
}


@pytest.mark.parametrize("out", ["out.tif", "in.tif"])
@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_keeps_all_but_its_values(halving, caplog, kind, out):
    values, options = TIFFS[kind]
    tifffile.imwrite("in.tif", values, **{"photometric": None if "colormap" in options else "minisblack", **options})
    before = described("in.tif")
    denoise_files("in.tif", out, overwrite=True)
    np.testing.assert_equal(described(out), before)
    expected = values / 2 if values.dtype.kind == "f" else values // 2
    np.testing.assert_array_equal(tifffile.imread(out), expected, strict=True)
    assert not caplog.records
    assert sorted(file.name for file in Path().iterdir()) == sorted({"in.tif", out})


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations("TZC"), st.tuples(*[st.integers(1, 3)] * 3), st.sampled_from(["out.tif", "out.npy"]))
def test_a_plane_has_all_the_channels_of_one_place(halving, letters, sizes, out):
    values = RNG.integers(0, 4096, (*sizes, 8, 9), np.uint16)
    tifffile.imwrite("in.tif", values, ome=True, photometric="minisblack", metadata={"axes": "".join(letters) + "YX"})
    denoise_files("in.tif", out)
    planes = np.moveaxis(values, letters.index("C"), -1)
    assert halving[-1].shape == (tuple(size for size in planes.shape[:2] if size > 1) or (1,))
    np.testing.assert_array_equal(list(halving[-1].planes), planes.reshape(-1, *planes.shape[2:]))
    np.testing.assert_array_equal(np.load(out) if out == "out.npy" else tifffile.imread(out), values.squeeze() // 2)


def test_rows_that_are_stored_as_pages_are_one_plane(halving):
    tifffile.imwrite("in.tif", COLORS[0, ..., :2], metadata={"axes": "ZYXC"})
    denoise_files("in.tif", "out.tif")
    np.testing.assert_array_equal(list(halving[0].planes), COLORS[0, ..., :2])


@pytest.mark.parametrize(("colors", "contrast"), [(256, 1), (200, 10), (4, 1)])
def test_the_palette_of_a_photo_is_no_look_up_table(halving, colors, contrast):
    picture = Image.fromarray(skimage.data.chelsea()[::4, ::4] // contrast + 100 * (contrast > 1)).quantize(colors)
    picture.save("in.tif")
    denoise_files("in.tif", "out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), np.asarray(picture.convert("RGB")) // 2)


def test_each_image_of_an_ome_file_is_done_by_itself_and_its_pyramid_is_not_left_stale(halving):
    with tifffile.TiffWriter("in.tif", ome=True) as file:
        file.write(STACK[0, :, 0], photometric="minisblack", metadata={"axes": "ZYX"}, subifds=1)
        file.write(STACK[0, :, 0, ::2, ::2], photometric="minisblack", subfiletype=1)
        file.write(RGB, photometric="rgb")
    denoise_files("in.tif", "out.tif")
    assert [call.shape for call in halving] == [(3,), (1,)]
    with tifffile.TiffFile("out.tif") as file:
        assert [len(series.levels) for series in file.series] == [1, 1]
        np.testing.assert_equal([series.asarray() for series in file.series], [STACK[0, :, 0] // 2, RGB // 2])


def test_pages_keep_their_own_tags_sizes_and_masks(halving):
    with tifffile.TiffWriter("in.tif", shaped=False) as file:
        for number, page in enumerate([GREY, GREY + 1, GREY[:9]]):
            file.write(page, description=f"time {number}")
        file.write(GREY[:9] > 99, subfiletype=4, photometric="mask")
        file.write(GREY[::2, ::2], subfiletype=1)
    denoise_files("in.tif", "out.tif")
    assert [call.shape for call in halving] == [(2,), (1,)]
    with tifffile.TiffFile("out.tif") as file:
        assert [page.description for page in file.pages] == ["time 0", "time 1", "time 2", ""]
        expected = [GREY // 2, (GREY + 1) // 2, GREY[:9] // 2, GREY[:9] > 99]
        np.testing.assert_equal([page.asarray() for page in file.pages], expected)


def write_ome_set(names):
    """Each file holds one channel of two planes, and XML that names them all, as Micro-Manager's does."""
    places = "".join(
        f'<TiffData FirstC="{c}" FirstZ="{z}" IFD="{z}"><UUID FileName="{name}">urn:uuid:{c}</UUID></TiffData>'
        for c, name in enumerate(names)
        for z in range(2)
    )
    sizes = f'SizeX="24" SizeY="16" SizeZ="2" SizeC="{len(names)}" SizeT="1"'
    xml = f'<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYZCT" {sizes}>{places}</Pixels></Image></OME>'
    for c, name in enumerate(names):
        tifffile.imwrite(name, STACK[:, 0, c], description=xml, metadata=None, photometric="minisblack")


def test_ome_xml_does_not_send_readers_back_to_the_input(halving):
    write_ome_set(["in.tif"])
    denoise_files("in.tif", "µ & out.tif")
    with tifffile.TiffFile("µ & out.tif") as file:
        assert file.series[0].axes == "ZYX"
        np.testing.assert_array_equal(file.asarray(), STACK[:, 0, 0] // 2)


def test_an_ome_set_of_several_files_stays_a_set(halving):
    write_ome_set(["a.tif", "b.tif"])
    denoise_files(".", "out")
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), STACK[:, 0, :2].swapaxes(0, 1) // 2)


def test_tags_that_cannot_be_moved_are_never_lost_with_the_original(halving, caplog):
    tifffile.imwrite("in.tif", GREY, extratags=[(33560, "B", 64, bytes(64))])
    with pytest.raises(DataError, match="in.tif has Olympus tags, which would be lost"):
        denoise_files("in.tif", "in.tif", overwrite=True)
    denoise_files("in.tif", "out.tif")
    assert "Olympus tags, which are not copied" in caplog.text


@pytest.mark.parametrize("extras", [["unassalpha"], ["unassalpha", "unspecified"], ["assocalpha", "unspecified"]])
def test_alpha_is_the_channel_that_the_file_marks(halving, extras):
    values = np.dstack([RGB // 4 * 2, GREY | 128, GREY // 4 * 2])[..., : 3 + len(extras)]
    tifffile.imwrite("in.tif", values, photometric="rgb", extrasamples=extras)
    before = described("in.tif")
    denoise_files("in.tif", "out.tif")
    np.testing.assert_equal(described("out.tif"), before)
    np.testing.assert_array_equal(
        tifffile.imread("out.tif"), np.where(np.arange(len(values.T)) == 3, values, values // 2)
    )


def test_premultiplied_colour_is_filled_as_its_true_colour():
    alpha = np.tile(np.uint8([255, 51]), (16, 12))
    tifffile.imwrite("in.tif", np.dstack([alpha // 51 * 40, alpha]), planarconfig="contig", extrasamples=["assocalpha"])
    np.save("mask.npy", np.eye(16, 24))
    np.testing.assert_array_equal(
        tifffile.imread(inpaint_file("in.tif", "out.tif", "mask.npy")), tifffile.imread("in.tif")
    )


def test_no_data_stays_so_in_denoising_and_is_the_mask_in_inpainting(halving):
    heights = np.where(np.eye(16, 24), -9999, 500).astype(np.int16)
    tifffile.imwrite("in.tif", heights, extratags=[(42113, "s", 0, "-9999")])
    denoise_files("in.tif", "out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), np.where(heights < 0, heights, 250), strict=True)
    assert (tifffile.imread(inpaint_file("in.tif", "out.tif")) == 500).all()


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (STACK[0, 0, 0], {"photometric": "miniswhite"}, 65535 - STACK[0, 0, 0] // 2),
        (GREY, {"colormap": GREEN * np.uint16(257)}, GREEN.T[GREY // 2]),
        (np.dstack([RGB, 0 * GREY]), {"photometric": "separated"}, 255 - RGB // 2),
        (np.moveaxis(RGB, -1, 0), {"imagej": True, "metadata": {"axes": "CYX"}}, RGB // 2),
        (RGB, {"extratags": [(274, "H", 1, 6)]}, np.rot90(RGB, -1) // 2),
    ],
)
def test_a_png_looks_as_the_tiff_does(halving, values, options, expected):
    tifffile.imwrite("in.tif", values, **options)
    denoise_files("in.tif", "out.png")
    np.testing.assert_array_equal(imagecodecs.imread("out.png"), expected, strict=True)


@pytest.mark.parametrize("options", [{"compression": "group4", "mode": "1"}, {"compression": "jpeg", "mode": "YCbCr"}])
def test_a_tiff_that_cannot_hold_new_values_gives_one_that_can(halving, options):
    Image.fromarray(RGB).convert(options["mode"]).save("in.tif", compression=options["compression"], dpi=(200, 200))
    denoise_files("in.tif", "out.tif")
    with Image.open("in.tif") as before, Image.open("out.tif") as after:
        assert (after.mode, after.info["dpi"]) == ("L" if before.mode == "1" else "RGB", (200, 200))
        np.testing.assert_array_equal(after, np.asarray(before.convert(after.mode)) // 2)


def camera_exif(orientation=1):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: "Lümen".encode(), ExifTags.Base.Orientation: orientation})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: DATE, ExifTags.Base.ExposureTime: 0.125}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 7.5)}
    return exif.tobytes()


@pytest.mark.parametrize("second", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("first", ["jpg", "png", "tif", "webp"])
def test_a_photo_keeps_its_metadata_from_any_format_to_any(halving, first, second):
    xmp = b'<x:xmpmeta><rdf:Description xmp:Rating="5" tiff:Orientation="6"/></x:xmpmeta>'
    Image.fromarray(RGB).save("in.jpg", exif=camera_exif(6), icc_profile=PROFILE, dpi=(300, 600), xmp=xmp)
    denoise_files("in.jpg", f"between.{first}")
    denoise_files(f"between.{first}", f"out.{second}")
    with Image.open(f"out.{second}") as result:
        exif = result.getexif()
        assert exif[ExifTags.Base.Make].encode("latin-1").decode() == "Lümen"
        assert exif.get_ifd(ExifTags.IFD.Exif) == {
            ExifTags.Base.DateTimeOriginal: DATE,
            ExifTags.Base.ExposureTime: 0.125,
        }
        assert exif.get_ifd(ExifTags.IFD.GPSInfo) == {ExifTags.GPS.GPSLatitude: (51, 30, 7.5)}
        assert (result.info["icc_profile"], result.info["xmp"]) == (PROFILE, xmp.replace(b"6", b"1"))
        assert result.size == ImageOps.exif_transpose(result).size == (16, 24)
        if "webp" not in (first, second):
            assert tuple(map(float, result.info["dpi"])) == pytest.approx((600, 300), abs=0.01)


def test_exif_keeps_each_byte_in_its_place_but_not_the_old_thumbnail(halving):
    def block(second_directory, thumbnail):
        first = struct.pack("<IHHHIHHI", 8, 1, 274, 3, 1, 1, 0, second_directory)
        second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, 6, 0)
        return b"Exif\0\0II*\0" + first + second + thumbnail + b"a maker's notes"

    Image.fromarray(RGB).save("in.jpg", exif=block(26, b"pixels"))
    denoise_files("in.jpg", "in.jpg", overwrite=True)
    assert block(0, bytes(6)) in Path("in.jpg").read_bytes()


def test_texts_stay_in_their_own_format(halving):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("Title", "Ångström", zip=True)
    info.add(b"gAMA", struct.pack(">I", 45455))
    Image.fromarray(RGB).save("a.png", pnginfo=info)
    caption = b"\xff\xed\0\x0aIPTC bit"
    Image.fromarray(RGB).convert("CMYK").save("b.jpg", comment="A remark", extra=caption)
    denoise_files(["a.png", "b.jpg"], "out")
    with Image.open("out/a.png") as png, Image.open("out/b.jpg") as jpeg, Image.open("b.jpg") as before:
        assert (png.info["Title"], png.info["gamma"]) == ("Ångström", 0.45455)
        assert (jpeg.mode, jpeg.info["comment"]) == ("CMYK", b"A remark")
        assert np.abs(np.float64(jpeg) - np.asarray(before) // 2).mean() < 3
    assert caption in Path("out/b.jpg").read_bytes()


@pytest.mark.parametrize("out", ["out.jpg", "out.png", "out.tif", "out.webp"])
def test_damaged_exif_does_not_stop_the_work(halving, out):
    for exif in (b"Exif\0\0nonsense", camera_exif()[:70]):
        Image.fromarray(RGB).save("in.png", exif=exif)
        assert denoise_files("in.png", out)[0].stat().st_size


@pytest.mark.parametrize(("name", "kind", "white"), [("x.pgm", 5, 4095), ("x.pgm", 2, 4095), ("x.ppm", 3, 65535)])
def test_netpbm_keeps_its_counts_and_its_white(halving, name, kind, white):
    values = COLORS[0, 0] if name == "x.ppm" else STACK[0, 0, 0]
    raster = values.astype(">u2").tobytes() if kind == 5 else " ".join(map(str, values.flat)).encode()
    Path(name).write_bytes(f"P{kind}\n# A remark\n24 16\n{white}\n".encode() + raster)
    [out] = denoise_files(name, "out")
    header = f"P{6 if name == 'x.ppm' else 5}\n24 16\n{white}\n".encode()
    assert out.read_bytes() == header + (values // 2).astype(">u2").tobytes()


def test_a_grey_gif_keeps_its_transparency(halving):
    Image.fromarray(GREY).save("in.gif", transparency=int(GREY[0, 0]), optimize=False)
    [out] = denoise_files("in.gif", "out")
    np.testing.assert_array_equal(imagecodecs.imread(out), np.dstack([GREY // 2, 255 * (GREY[0, 0] != GREY)]))


def test_a_png_named_tif_is_read(halving):
    Image.fromarray(RGB).save("in.tif", "PNG")
    np.testing.assert_array_equal(tifffile.imread(denoise_files("in.tif", "out")[0]), RGB // 2)


@pytest.mark.parametrize(
    ("values", "axes", "written", "shape"),
    [
        (STACK.reshape(-1, 16, 24)[:10], None, "ZYX", (10,)),
        (np.asfortranarray(STACK[0, :, 0].astype(">i4")), None, "ZYX", (3,)),
        (STACK, "tzcyx", "TZCYX", (2, 3)),
        (COLORS[0], "TYXC", "TYXS", (3,)),
        (np.moveaxis(STACK[0, 0], 0, -1), None, "YXS", (1,)),
    ],
)
def test_an_array_is_written_as_a_stack(halving, values, axes, written, shape):
    np.save("in.npy", values)
    np.testing.assert_array_equal(np.load(denoise_files("in.npy", "out.npy", axes=axes)[0]), values // 2, strict=True)
    denoise_files("in.npy", "out.tif", axes=axes)
    assert (halving[-1].shape, halving[-1].alpha) == (shape, False)
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].axes, any(file.pages[0].extrasamples)) == (written, False)
        np.testing.assert_array_equal(file.asarray(), values // 2, strict=True)


@pytest.mark.parametrize("name", ["mask.tif", "mask.npy"])
@pytest.mark.parametrize("shape", [(16, 24), (3, 16, 24), (2, 3, 16, 24)])
def test_a_stack_takes_one_mask_or_one_for_each_plane_or_page(zeroing, name, shape):
    tifffile.imwrite("in.tif", STACK[:, :, 0], ome=True, photometric="minisblack", metadata={"axes": "CZYX"})
    marks = np.uint8(RNG.random(shape) < 0.2)
    tifffile.imwrite("mask.tif", marks, photometric="minisblack")
    np.save("mask.npy", marks)
    np.testing.assert_array_equal(
        tifffile.imread(inpaint_file("in.tif", "out.tif", name)), STACK[:, :, 0] * (1 - marks)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "ZCYX"}},
        {"ome": True, "metadata": {"axes": "CZYX"}, "compression": "zlib"},
    ],
)
def test_only_a_few_planes_are_in_memory(halving, options):
    values = np.zeros((25, 2, 256, 256) if "imagej" in options else (2, 25, 256, 256), np.float32)
    tifffile.imwrite("in.tif", values, photometric="minisblack", **options)
    tracemalloc.start()
    try:
        denoise_files("in.tif", "out.tif")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 3


@pytest.mark.parametrize("out", ["in.tif", "earlier.tif"])
def test_a_failure_part_of_the_way_harms_no_file(halving, out):
    tifffile.imwrite("in.tif", STACK[0, 0], photometric="minisblack", compression="zlib")
    with tifffile.TiffFile("in.tif") as file:
        start = file.pages[3].dataoffsets[0] + 20
    data = Path("in.tif").read_bytes()
    Path("in.tif").write_bytes(data[:start] + bytes(50) + data[start + 50 :])
    Path("earlier.tif").write_bytes(b"an earlier result")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(DataError, match="in.tif cannot be read: it is damaged"):
        denoise_files("in.tif", out, overwrite=True)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
