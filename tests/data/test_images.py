import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sennit.data import DataError, open_data
from sennit.data.opening import read_image

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., 0].copy()
DEEP = RNG.integers(0, 65536, (24, 40, 3), np.uint16)


def unit(samples, white=255):
    return np.atleast_3d(samples / white).astype(np.float32)


def wide(samples):
    return samples.astype(np.uint16) * 257


def opaque(samples):
    return np.dstack([samples, np.full(samples.shape[:2], np.iinfo(samples.dtype).max, samples.dtype)])


def pillow(samples, mode=None, **options):
    return lambda path: Image.fromarray(samples).convert(mode).save(path, **options)


def tiff(samples, photometric="rgb", **options):
    return lambda path: tifffile.imwrite(path, samples, photometric=photometric, **options)


def deep_png(samples):
    return lambda path: path.write_bytes(imagecodecs.png_encode(samples))


def paletted(path):
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    image.save(path)


GREY_FORMS = {
    "plain.png": pillow(GREY),
    "rgb.png": pillow(GREY, "RGB"),
    "alpha.png": pillow(GREY, "LA"),
    "rgba.png": pillow(GREY, "RGBA"),
    "palette.png": paletted,
    "16.png": pillow(wide(GREY)),
    "16-alpha.png": deep_png(opaque(wide(GREY))),
    "lossless.webp": pillow(GREY, lossless=True),
    "plain.bmp": pillow(GREY),
    "palette.gif": paletted,
    "plain.pgm": pillow(GREY),
    "16.pgm": pillow(wide(GREY)),
    "a-png.tif": pillow(GREY, format="PNG"),
    "a-tiff.png": pillow(GREY, format="TIFF"),
    "plain.TIF": pillow(GREY),
    "lzw.tif": pillow(GREY, compression="tiff_lzw"),
    "alpha.tif": pillow(GREY, "LA"),
    "palette.tif": paletted,
    "int32.tif": pillow(GREY.astype(np.int32)),
    "16-big-endian.tiff": tiff(wide(GREY), "minisblack", byteorder=">"),
    "inverted.tif": tiff(255 - GREY, "miniswhite"),
    "float32.tif": pillow(unit(GREY)[..., 0], compression="tiff_lzw"),
    "float64.tif": tiff(GREY / 255, "minisblack"),
}
COLOR_FORMS = {
    "plain.png": pillow(RGB),
    "alpha.png": pillow(RGB, "RGBA"),
    "16.png": deep_png(wide(RGB)),
    "16-alpha.png": deep_png(opaque(wide(RGB))),
    "lossless.webp": pillow(RGB, lossless=True),
    "plain.ppm": pillow(RGB),
    "lzw.tif": pillow(RGB, compression="tiff_lzw"),
    "alpha.tif": pillow(RGB, "RGBA"),
    "cmyk.tif": pillow(RGB, "CMYK"),
    "planes.tif": tiff(np.moveaxis(RGB, -1, 0), planarconfig="separate"),
    "tiles.tif": tiff(RGB, tile=(16, 16), compression="zlib", bigtiff=True),
    "16-lzw.tif": tiff(wide(RGB), compression="lzw", predictor=True),
    "float.tif": tiff(unit(RGB), compression="lzw", predictor=True),
}


@pytest.fixture
def read(tmp_path, capfd, caplog):
    """Write a file and read it back. No test may leave a word on stderr or in the log."""

    def write_and_read(name, write, color=True):
        write(tmp_path / name)
        return read_image(tmp_path / name, color=color)

    yield write_and_read
    assert capfd.readouterr().err == ""
    assert not caplog.get_records("call")


@pytest.mark.parametrize("name", GREY_FORMS)
def test_a_grey_picture_has_the_same_bits_in_each_form(read, name):
    np.testing.assert_array_equal(read(name, GREY_FORMS[name], color=False), unit(GREY), strict=True)
    np.testing.assert_array_equal(read(name, GREY_FORMS[name]), unit(GREY).repeat(3, -1), strict=True)


@pytest.mark.parametrize("name", COLOR_FORMS)
def test_a_colour_picture_has_the_same_bits_in_each_form(read, name):
    np.testing.assert_array_equal(read(name, COLOR_FORMS[name]), unit(RGB), strict=True)


def test_grey_from_colour_agrees_with_pillow(read):
    expected = unit(np.asarray(Image.fromarray(RGB).convert("L")))
    np.testing.assert_allclose(read("x.png", pillow(RGB), color=False), expected, atol=0.51 / 255)


@pytest.mark.parametrize(("name", "write"), [("x.png", deep_png(DEEP)), ("x.tif", tiff(DEEP, compression="lzw"))])
def test_sixteen_bit_colour_keeps_its_low_byte(read, name, write):
    np.testing.assert_array_equal(read(name, write), unit(DEEP, 65535))


@pytest.mark.parametrize(
    ("name", "options"), [("x.png", {}), ("x.pbm", {}), ("x.tif", {}), ("fax.tif", {"compression": "group4"})]
)
def test_one_bit_pictures(read, name, options):
    np.testing.assert_array_equal(read(name, pillow(GREY > 127, **options), color=False), unit(GREY > 127, 1))


def test_float_pixels_keep_their_range(read):
    values = np.float32([[-3.5, 1e6]])
    np.testing.assert_array_equal(read("x.tif", pillow(values), color=False)[..., 0], values)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [("x.jpg", "RGB", {}), ("x.JPEG", "CMYK", {}), ("x.webp", "RGB", {}), ("x.tif", "YCbCr", {"compression": "jpeg"})],
)
def test_lossy_forms_keep_a_flat_colour(read, name, mode, options):
    flat = np.tile(np.uint8([200, 100, 30]), (16, 16, 1))
    np.testing.assert_allclose(read(name, pillow(flat, mode, quality=95, **options)), unit(flat), atol=0.02)


def test_black_ink_darkens(read):
    inks = np.uint8([[[0, 51, 255, 51]]])
    np.testing.assert_allclose(read("x.tif", tiff(inks, "separated")), [[[0.8, 0.64, 0]]], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.png", pillow(np.uint8([[[255, 255], [255, 51], [255, 0]]]))),
        ("x.png", deep_png(wide(np.uint8([[[255, 255], [255, 51], [255, 0]]])))),
        ("x.tif", tiff(np.uint8([[[255, 255], [255, 51], [255, 0]]]), "minisblack", extrasamples=["unassalpha"])),
        ("x.tif", tiff(np.uint8([[[255, 255], [51, 51], [0, 0]]]), "minisblack", extrasamples=["assocalpha"])),
    ],
)
def test_transparent_pixels_lie_over_mid_grey(read, name, write):
    np.testing.assert_allclose(read(name, write, color=False).ravel(), [1, 0.6, 0.5], rtol=1e-6)


def test_a_transparent_palette_entry(read):
    write = pillow(np.uint8([[0, 255]]), "P", transparency=255)
    assert read("x.png", write, color=False).ravel().tolist() == [0, 0.5]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.webp", "x.tif"])
def test_orientation_agrees_with_pillow(read, tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    found = read(name, pillow(RGB, exif=exif))
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(found, unit(np.asarray(ImageOps.exif_transpose(image))))
    assert found.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))


def test_pages(read, tmp_path):
    first = read("x.tif", tiff(np.stack([GREY, 255 - GREY]), "minisblack"), color=False)
    np.testing.assert_array_equal(first, unit(GREY))
    np.testing.assert_array_equal(read_image(tmp_path / "x.tif", color=False, page=1), unit(255 - GREY))


def contents(path):
    images = open_data(path)
    return np.stack([images.read(index) for index in range(len(images))])


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True, "compression": "zlib"}]
)
def test_each_channel_of_each_plane_of_a_stack_is_an_image(tmp_path, options):
    stack = RNG.integers(0, 65536, (2, 3, 4, 9, 10), np.uint16)
    tiff(stack, "minisblack", metadata={"axes": "TZCYX"}, **options)(tmp_path / "x.tif")
    np.testing.assert_array_equal(contents(tmp_path / "x.tif"), np.float32(stack / 65535).reshape(24, 9, 10, 1))


@pytest.mark.parametrize("count", [2, 4, 6])
def test_each_band_that_is_not_marked_as_alpha_is_an_image(tmp_path, count):
    bands = RNG.integers(0, 256, (9, 10, count), np.uint8)
    tiff(bands, "minisblack", planarconfig="contig")(tmp_path / "x.tif")
    np.testing.assert_array_equal(contents(tmp_path / "x.tif")[..., 0], np.moveaxis(unit(bands), -1, 0))
    assert open_data(tmp_path / "x.tif").name(1).endswith("x.tif (page 1, channel 2)")


def test_a_file_has_one_scale(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        file.write(np.int16([[200, 0]]))
        file.write(np.int16([[200, 300]]))
    np.testing.assert_allclose(contents(tmp_path / "x.tif")[:, 0, 0, 0], 200 / 65535, rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P5 2 1 4095 \x0f\xff\x03\x33", [1, 0.2]),
        (b"P2 2 1 1000\n1000 # A remark\n7\n", [1, 0.007]),
        (b"P3 1 1 65535\n65535 1 257", [1, 1 / 65535, 1 / 255]),
        (b"P6 1 1 65535\n\xff\xff\0\1\1\1", [1, 1 / 65535, 1 / 255]),
    ],
)
def test_netpbm_keeps_all_its_bits(read, data, expected):
    np.testing.assert_allclose(read("x.ppm", lambda path: path.write_bytes(data), None).ravel(), expected, rtol=1e-6)


def test_a_stack_under_one_header_that_was_cut_short(tmp_path):
    tifffile.imwrite(path := tmp_path / "x.tif", np.stack([GREY] * 6), imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[: -2 * GREY.size])
    with pytest.raises(DataError, match="x.tif is truncated: it has 4 of its 6 pages"):
        open_data(path)


def refusal(read, name, write):
    with pytest.raises(DataError, match=name) as caught:
        read(name, write)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
@pytest.mark.parametrize("name", [*COLOR_FORMS, "x.jpg", "x.gif", "x.bmp"])
def test_truncated_files(read, name, kept):
    def write(path):
        COLOR_FORMS.get(name, pillow(RGB))(path)
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])

    assert "damaged" in (message := refusal(read, name, write)) or "truncated" in message


@pytest.mark.parametrize("name", ["plain.png", "16.png", "tiles.tif", "lzw.tif"])
def test_damaged_pixels(read, name):
    def write(path):
        COLOR_FORMS[name](path)
        data = path.read_bytes()
        path.write_bytes(data[:1000] + b"\xff" * 50 + data[1050:])

    assert "damaged" in refusal(read, name, write)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("missing.png", lambda path: None, "No such file"),
        ("text.png", lambda path: path.write_text("a note"), "not the kind of image"),
        ("nan.tif", pillow(np.float32([[0, np.nan]])), "NaN"),
        ("huge.tif", tiff(np.float64([[0, 1e300]]), "minisblack"), "too large for float32"),
        ("lab.tif", tiff(RGB, "cielab"), "CIELAB"),
        ("signed.tif", tiff(np.int16(GREY), "miniswhite"), "signed white-is-zero"),
        ("planes.tif", tiff(np.moveaxis(RGB, -1, 0), "ycbcr", planarconfig="separate", compression="jpeg"), "YCBCR in"),
        ("complex.tif", tiff(GREY * 1j, "minisblack"), "complex"),
    ],
)
def test_unusable_files(read, name, write, cause):
    assert cause in refusal(read, name, write)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_the_pixel_limit_is_applied_to_the_header(read, side):
    def write_png(path):
        Image.fromarray(GREY).save(stream := io.BytesIO(), "PNG")
        data = stream.getvalue()
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])

    def write_tiff(path):
        tifffile.imwrite(path, GREY, metadata=None)
        with tifffile.TiffFile(path, mode="r+") as file:
            for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                file.pages[0].tags[tag].overwrite(side)

    assert "120,000,000 pixels" in refusal(read, "x.png", write_png)
    assert "120,000,000 pixels" in refusal(read, "x.tif", write_tiff)
