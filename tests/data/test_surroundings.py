"""Sound pixels are read whatever surrounds them, and unusual samples are read right or refused by name."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from sennit.data import DataError, open_data

GREY = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
HUGE = zlib.compress(b"x" * 2_000_000)


@pytest.fixture
def read(tmp_path, capfd, caplog):
    def write_and_read(name, data):
        (tmp_path / name).write_bytes(data)
        return open_data(tmp_path / name).read(0, color=False)[..., 0]

    yield write_and_read
    assert capfd.readouterr().err == ""
    assert not caplog.get_records("call")


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(lines, bits=8, before=b"", after=b"", end=b"\0\0\0\0IEND\xaeB`\x82", colors=0):
    width = len(lines[0]) * 8 // bits // {0: 1, 2: 3, 3: 1}[colors]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(lines), bits, colors, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(line) for line in lines)))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + end


def pillow(format, **options):
    Image.fromarray(GREY).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def tiff(samples, **options):
    tifffile.imwrite(stream := io.BytesIO(), samples, **{"metadata": None, **options})
    return stream.getvalue()


def with_tag_changed(data, code, place, value):
    """`place` is 2 for the tag's type, and 8 for its value or the offset of that."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        start = file.pages[0].tags[code].offset + place
    return data[:start] + value + data[start + len(value) :]


CAPTIONED = tiff(GREY, description="a caption of some length")
SURROUNDED = {
    "long text.png": png(GREY, before=chunk(b"zTXt", b"Comment\0\0" + HUGE)),
    "long text at the end.png": png(GREY, after=chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + HUGE)),
    "long profile.png": png(GREY, before=chunk(b"iCCP", b"profile\0\0" + HUGE)),
    "text with a bad checksum.png": png(GREY, before=chunk(b"tEXt", b"a\0b")[:-4] + b"oops"),
    "bad exif.png": png(GREY, before=chunk(b"eXIf", b"nonsense")),
    "short resolution.png": png(GREY, before=chunk(b"pHYs", b"\1")),
    "no end.png": png(GREY, end=b""),
    "more after the end.png": png(GREY) + b"an archive",
    "really a png.jpg": png(GREY),
    "really a bmp.png": pillow("BMP"),
    "bad exif.webp": pillow("WEBP", lossless=True, exif=b"Exif\0\0nonsense"),
    "caption beyond the end.tif": with_tag_changed(CAPTIONED, 270, 8, b"\xff\xff\xff\x7f"),
    "caption of no known type.tif": with_tag_changed(CAPTIONED, 270, 2, b"\x63\0"),
    "stale shape.tif": tiff(GREY, description='{"shape": [5, 70, 70]}'),
    "bad json.tif": tiff(GREY, description='{"shape": [5, '),
    "bad imagej.tif": tiff(GREY, description="ImageJ=1.11a\nimages=many\n"),
    "bad ome.tif": tiff(GREY, description="<?xml <OME></OME>"),
    "no number for no data.tif": tiff(GREY, extratags=[(42113, "s", 0, "none")]),
}


@pytest.mark.parametrize("name", SURROUNDED)
def test_sound_pixels_are_read(read, name):
    np.testing.assert_array_equal(read(name, SURROUNDED[name]), np.float32(GREY / 255))


def test_a_jpeg_with_a_damaged_exif_block(read):
    np.testing.assert_array_equal(
        read("a.jpg", pillow("JPEG", exif=b"Exif\0\0nonsense")), read("b.jpg", pillow("JPEG"))
    )


def test_a_png_is_turned_by_its_xmp_even_beside_a_long_text(read):
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", "x" * 2_000_000, zip=True)
    info.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="3"/>')
    np.testing.assert_array_equal(read("x.png", pillow("PNG", pnginfo=info)), np.float32(GREY[::-1, ::-1] / 255))


def test_a_damaged_tag_that_says_what_the_samples_mean_is_damage(read):
    with pytest.raises(DataError, match="x.tif.*damaged"):
        read("x.tif", with_tag_changed(tiff(np.float32(GREY)), 339, 2, b"\x63\0"))


@pytest.mark.parametrize(
    ("bits", "line", "clear", "expected"),
    [
        (1, [0b01000000], 1, [0, 0.5, 0, 0, 0, 0, 0, 0]),
        (2, [0b00011011], 1, [0, 0.5, 2 / 3, 1]),
        (4, [0x03, 0x5F], 3, [0, 0.5, 1 / 3, 1]),
        (8, [0, 3, 51], 3, [0, 0.5, 0.2]),
        (16, [0, 3, 255, 255], 3, [0.5, 1]),
    ],
)
def test_a_transparent_value_at_each_depth(read, bits, line, clear, expected):
    data = png([line], bits, before=chunk(b"tRNS", struct.pack(">H", clear)))
    np.testing.assert_allclose(read("x.png", data), [expected], rtol=1e-6)


def test_a_transparent_colour(read):
    data = png([[1, 2, 3, 255, 255, 255]], before=chunk(b"tRNS", struct.pack(">HHH", 1, 2, 3)), colors=2)
    assert read("x.png", data).tolist() == [[0.5, 1]]


def test_a_compression_without_a_decoder_is_refused_by_name(read):
    with pytest.raises(DataError, match="x.tif has the compression THUNDERSCAN"):
        read("x.tif", with_tag_changed(tiff(GREY), 259, 8, struct.pack("<H", 32809)))


@pytest.mark.parametrize("bits", [20, 24])
def test_integers_between_sixteen_and_thirty_two_bits_are_refused_by_name(read, bits):
    data = with_tag_changed(tiff(np.zeros((4, 4), np.uint32)), 258, 8, bytes([bits]))
    with pytest.raises(DataError, match=f"x.tif has samples of {bits} bits"):
        read("x.tif", data)


@pytest.mark.parametrize(
    ("dtype", "marker", "text", "expected"),
    [
        (np.float32, -9999, "-9999", 51),
        (np.float32, 0.1, "0,1", 51),
        (np.float32, np.nan, "nan", 51),
        (np.float32, np.finfo(np.float32).min, "-3.40282e+38", 51),
        (np.float64, np.finfo(np.float64).min, "-1.7976931348623157e+308", 51),
        (np.int16, -32768, "-32768", 0.2),
        (np.int32, 2**31 - 1, "2147483647", 0.2),
        (np.uint8, 0, "0", 0.2),
    ],
)
def test_the_value_for_no_data_is_a_hole(read, dtype, marker, text, expected):
    data = tiff(np.array([[marker, 51]], dtype), extratags=[(42113, "s", 0, text)])
    np.testing.assert_allclose(read("x.tif", data), [[np.nan, expected]], rtol=1e-6)


def test_pure_red_is_no_hole_where_black_is(read):
    data = tiff(np.uint8([[[0, 0, 0], [255, 0, 0]]]), photometric="rgb", extratags=[(42113, "s", 0, "0")])
    np.testing.assert_allclose(read("x.tif", data), [[np.nan, 0.299]], rtol=1e-6)
