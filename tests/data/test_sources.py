from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image

from sennit.data import DataError, Rows, open_data
from sennit.data.folders import data_files
from sennit.data.opening import bundled_photos, read_image
from sennit.unsup.fit import runs

STACK = np.random.default_rng(0).integers(0, 256, (5, 8, 10, 3), np.uint8)
UNIT = np.float32(STACK / 255)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(name, samples=STACK[0]):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(samples).save(name)
    return Path(name)


def array(name, values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    np.save(name, values)
    return Path(name)


def names(images):
    return [images.name(i) for i in range(len(images))]


def contents(images, color=True):
    return np.stack([images.read(i, color=color) for i in range(len(images))])


def test_folders_are_walked_in_order_past_clutter():
    wanted = ["d/a.PNG", "d/b/c/x.JPG", "d/b/été.webp", "d/z.tif"]
    for name in [*wanted[::-1], "d/.cache/x.png", "d/__MACOSX/b/x.png"]:
        picture(name)
    for name in ("d/._a.PNG", "d/.DS_Store", "d/b/notes.txt", "d/README"):
        Path(name).write_text("no image")
    array("d/labels.npy", np.arange(4))
    assert names(open_data([Path("d")])) == wanted


def test_named_paths_keep_their_order_and_may_be_hidden():
    paths = [picture("z.png", STACK[1]), picture(".data/a.png").parent]
    np.testing.assert_array_equal(contents(open_data(paths)), UNIT[[1, 0]])


def test_links_are_followed_but_not_round_a_loop():
    picture("elsewhere/a.png")
    Path("d").mkdir()
    Path("d/link").symlink_to("../elsewhere")
    Path("d/loop").symlink_to(".")
    assert names(open_data([Path("d")])) == ["d/link/a.png"]


def test_a_broken_image_is_named_when_it_is_read():
    picture("d/a.png")
    Path("d/b\nc.png").write_text("no image")
    images = open_data([Path("d")])
    np.testing.assert_array_equal(images.read(0, color=True), UNIT[0])
    with pytest.raises(DataError, match="d/b c.png is damaged"):
        images.read(1, color=True)
    with pytest.raises(IndexError):
        images.read(2, color=True)


def test_each_tiff_page_is_an_image_but_a_thumbnail_is_not():
    with tifffile.TiffWriter("x.tif") as file:
        file.write(STACK[0], photometric="rgb")
        file.write(STACK[0, ::2, ::2], photometric="rgb", subfiletype=1)
        file.write(STACK[1], photometric="rgb")
    images = open_data([Path("x.tif"), picture("y.png", STACK[2])])
    assert names(images) == ["x.tif (page 1)", "x.tif (page 3)", "y.png"]
    np.testing.assert_array_equal(contents(images), UNIT[:3])


def test_a_tiff_that_has_lost_pages_is_refused():
    tifffile.imwrite(path := Path("x.tif"), STACK, photometric="rgb")
    path.write_bytes(path.read_bytes()[:800])
    with pytest.raises(DataError, match="x.tif.*truncated"):
        open_data([path])


def test_a_folder_without_images_gives_its_arrays():
    array("d/2.npy", np.ones((1, 3)))
    array("d/1.npy", np.zeros((2, 3)))
    np.savez("e.npz", a=np.full((1, 3), 2), b=np.ones((1, 3)))
    rows = open_data([Path("d"), Path("e.npz:a")])
    assert isinstance(rows, Rows)
    assert rows[:][:, 0].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    "stack",
    [
        STACK,
        STACK.astype(">u2") * 257,
        STACK.astype(np.int64),
        STACK.astype(np.int32) * 257,
        STACK / 255,
        np.asfortranarray(STACK),
        np.moveaxis(STACK, -1, 1),
        np.concatenate([STACK, np.full((5, 8, 10, 1), 255, np.uint8)], axis=-1),
    ],
)
def test_a_colour_stack_equals_its_image_files(stack):
    images = open_data([array("x.npy", stack)])
    assert images.name(4) == "x.npy[4]"
    np.testing.assert_array_equal(contents(images), UNIT, strict=True)
    np.testing.assert_array_equal(images.read(0, color=False), read_image(picture("x.png"), color=False))


@pytest.mark.parametrize("stack", [STACK[..., 0], STACK[..., :1], STACK[:, None, ..., 0]])
def test_grey_stacks(stack):
    np.testing.assert_array_equal(contents(open_data([array("x.npy", stack)]), color=False), UNIT[..., :1])


def test_wide_integers_share_one_scale_across_the_stack():
    stack = np.stack([np.full((6, 6), 255), np.full((6, 6), 65535)])
    np.testing.assert_allclose(contents(open_data([array("x.npy", stack)]))[:, 0, 0, 0], [1 / 257, 1])


def test_one_picture_saved_as_an_array():
    images = open_data([array("x.npy", STACK[0]), picture("y.png", STACK[1])])
    assert names(images) == ["x.npy", "y.png"]
    np.testing.assert_array_equal(contents(images), UNIT[:2])


def test_three_planes_are_read_as_a_stack_with_a_warning(caplog):
    assert len(open_data([array("x.npy", STACK[:3, ..., 0])])) == 3
    assert "x.npy of shape (3, 8, 10) is read as three grey images" in caplog.text


@pytest.mark.parametrize("shape", [(9, 9, 1), (9, 9, 2), (9, 1, 9), (9, 3, 3), (9, 3, 4, 4), (9, 8, 8, 5), (2,) * 5])
def test_shapes_that_could_be_misread(shape):
    with pytest.raises(DataError, match=r"x.npy has .*shape.*\(n, height, width, channels\)"):
        open_data([array("x.npy", np.zeros(shape))])


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (255, "alpha")])
def test_a_bad_image_in_a_stack_is_named(value, cause):
    stack = np.ones((2, 6, 6, 4))
    stack[1, 2, 2, 3] = value
    with pytest.raises(DataError, match=rf"x.npy\[1\] .*{cause}"):
        contents(open_data([array("x.npy", stack)]))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["nowhere.npz:x"], "nowhere.npz does not exist"),
        (["notes"], "notes is a folder with no images, arrays or tables"),
        (["notes/a.md"], "a.md has an unknown format.*png.*npy"),
        (["x.png", "m.npy"], "m.npy is a matrix, but x.png holds images"),
        (["m.npy", "s.npy"], "m.npy is a matrix, but s.npy holds images"),
        ([], "No data files"),
    ],
)
def test_unusable_paths(paths, message):
    picture("x.png"), array("m.npy", np.eye(3)), array("s.npy", STACK)
    Path("notes").mkdir()
    Path("notes/a.md").write_text("1,2")
    with pytest.raises(DataError, match=message):
        open_data([Path(path) for path in paths])


def test_bundled_photos_are_scikit_images():
    photos = bundled_photos()
    assert [Path(name).stem for name in names(photos)] == [
        "camera",
        "astronaut",
        "chelsea",
        "coffee",
        "rocket",
        "grass",
    ]
    for i, name in enumerate(names(photos)):
        expected = np.atleast_3d(getattr(skimage.data, Path(name).stem)()) / 255
        np.testing.assert_array_equal(photos.read(i, color=expected.shape[-1] == 3), np.float32(expected))


def test_only_the_results_of_a_run_in_the_folder_are_skipped():
    Path("d/run").mkdir(parents=True)
    for name in ("photo.png", "filters.png", "model.safetensors", "settings.json"):
        Path("d/run", name).touch()
    assert data_files([Path("d")], skip=runs.files_of_run) == [Path("d/run/photo.png")]


def test_a_tiff_stack_under_one_header_is_not_taken_for_its_first_frame():
    tifffile.imwrite("s.tif", np.zeros((6, 8, 8), np.uint8), imagej=True, truncate=True)
    assert len(open_data([Path("s.tif")])) == 6


def test_a_tiff_palette_of_eight_bits():
    palette = np.tile(np.arange(256, dtype=np.uint16)[::-1], (3, 1))
    tifffile.imwrite("p.tif", np.zeros((8, 8), np.uint8), photometric="palette", colormap=palette)
    assert (open_data([Path("p.tif")]).read(0, color=True) == 1).all()
