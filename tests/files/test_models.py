import contextlib
import errno
import functools
import itertools
import json
import os
import resource
import signal
import stat
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import example, given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

import sennit as sn
from tests.models import Counter, assert_same, normal, param, tied_autoencoder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    """Edit a file's metadata and make its checksum fit."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    change(metadata)
    metadata["checksum"] = str(zlib.crc32(metadata["sennit"].encode()))
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)


@pytest.mark.slow
def test_a_model_comes_back_whole_with_each_parameter_stored_once(path):
    sparse = sn.Dense.from_weights(sn.Param(BCOO.fromdense(jnp.eye(10)[::-1])).T, bias=False)
    model = sn.Chain(
        tied=sn.bf16(sn.freeze(tied_autoencoder(), "layers[0].bias")),
        move=sn.MoveTo("cpu"),
        sparse=sparse,
        leaky=functools.partial(jax.nn.leaky_relu, negative_slope=0.3),
    )
    sn.save(path, model)
    assert_same(sn.load(path), model)
    assert_same(sn.load(path, like=sn.thaw(sn.f32(model))), model)
    assert sum(a.size for name, a in safetensors.numpy.load_file(path).items() if "indices" not in name) == 75


def test_plain_trees_keep_every_kind_of_array(path):
    shared = np.arange(6.0).reshape(2, 3).T
    tree = {
        "z": shared,
        "a": [shared, None, ("text", 1.5, True)],
        "key": jax.random.key(1),
        "wide": np.array([1 + 2j]),
        "swapped": np.arange(3, dtype=">i2"),
        "tiny": jnp.ones(2, jnp.float8_e4m3fn),
        "scalar": jnp.array(2.0),
        "empty": jnp.zeros((0, 3)),
    }
    sn.save(path, tree)
    for loaded in (sn.load(path), sn.load(path, like=tree)):
        assert list(loaded) == list(tree)
        assert loaded["z"] is loaded["a"][0]
        assert (loaded["z"].tolist(), loaded["a"][1:]) == ([[0, 3], [1, 4], [2, 5]], [None, ("text", 1.5, True)])
        assert (loaded["key"], loaded["wide"], loaded["swapped"].tolist()) == (tree["key"], 1 + 2j, [0, 1, 2])
        assert (loaded["tiny"].dtype, loaded["scalar"].shape, loaded["empty"].shape) == (tree["tiny"].dtype, (), (0, 3))


@pytest.mark.parametrize("build", [Counter, lambda: sn.Chain(sn.Dense(1, 1), lambda x: x)])
def test_a_users_own_code_needs_a_template_which_also_gives_the_device(path, build, device):
    model = sn.fmap(lambda a: a + 1, build())
    sn.save(path, model)
    with pytest.raises(sn.FormatError, match="like="):
        sn.load(path)
    loaded = sn.load(path, like=sn.to(build(), device))
    assert_same(loaded, model)
    assert jax.tree.leaves(loaded)[0].devices() == {device}
    assert_same(sn.load(path, like=jax.eval_shape(build)), model)


def test_a_template_cannot_lose_or_invent_a_tie(path):
    tied = tied_autoencoder()
    sn.save(path, sn.Chain(sn.Dense(10, 5), sn.Dense(5, 10)))
    with pytest.raises(sn.TieError, match="different values"):
        sn.load(path, like=tied)
    sn.save(path, sn.untie(tied))
    assert_same(sn.load(path, like=tied), tied)
    sn.save(path, tied)
    with pytest.raises(sn.TieError, match="not in the template"):
        sn.load(path, like=sn.untie(tied))


def test_a_template_must_have_room_for_every_value(path):
    sn.save(path, sn.Dense(2, 1, bias=param(3)))
    with pytest.raises(ValueError, match="array at bias"):
        sn.load(path, like=sn.Dense(2, 1, bias=False))
    with pytest.raises(ValueError, match=r"weight has shape \(2, 1\).*\(3, 1\)"):
        sn.load(path, like=sn.Dense(3, 1))
    sn.save(path, sn.Dense(2, 1, bias=False))
    with pytest.raises(ValueError, match="template has an array at bias"):
        sn.load(path, like=sn.Dense(2, 1))


def test_equal_models_and_equal_runs_give_equal_bytes(tmp_path):
    for number in range(6):
        sn.seed(0)
        checkpoint = sn.Checkpoint(tmp_path / f"run{number}")
        result = sn.train(lambda m: m.weight.sum(), sn.Dense(2, 2), [()], optax.adam(0.1), callbacks=[checkpoint])
        sn.save(tmp_path / f"model{number}", {"é": result.model})
    for kind in ("run", "model"):
        assert len({path.read_bytes() for path in tmp_path.glob(f"{kind}*")}) == 1


def test_float64_is_not_narrowed(path):
    with jax.enable_x64():
        sn.save(path, sn.f64(sn.Dense(1, 1)))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sn.load(path)


def test_another_programs_file_loads_by_path(path):
    weight = np.asarray(normal(2, 3))
    safetensors.numpy.save_file({"weight": weight}, path)
    np.testing.assert_array_equal(sn.load(path, like=sn.Dense(2, 3, bias=False)).weight, weight)
    with pytest.raises(sn.FormatError, match="not written by Sennit"):
        sn.load(path)


def test_no_damage_to_one_byte_and_no_truncation_loads_as_other_numbers(path):
    model = sn.Dense(2, 2, jax.nn.relu)
    sn.save(path, model)
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with contextlib.suppress(sn.FormatError):
            assert_same(sn.load(path), model)
            assert position < len(whole) - 24
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(sn.FormatError, match="truncated"):
            sn.load(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(format_version="3"), "newer"),
        (lambda m: m.update(sennit="[" * 100_000), "nested too deeply"),
        (lambda m: m.update(sennit=m["sennit"].replace("jax.nn.relu", "this.s")), "'this.s', which this Sennit"),
        (lambda m: m.update(sennit=m["sennit"].replace('"slot": 1', '"slot": 99')), "not valid"),
    ],
)
def test_a_header_that_sennit_did_not_write_is_refused(path, change, words):
    sn.save(path, sn.Dense(2, 2, jax.nn.relu))
    rewrite(path, change)
    with pytest.raises(sn.FormatError, match=words):
        sn.load(path)


def test_huge_sizes_are_refused(path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**6] * 2, "data_offsets": [0, 4 * 10**12]}}).encode()
    for data in ((2**60).to_bytes(8, "little") + b"{}", len(header).to_bytes(8, "little") + header):
        path.write_bytes(data)
        with pytest.raises(sn.FormatError, match="truncated"):
            sn.load(path)


def test_a_write_that_runs_out_of_room_leaves_the_old_file_whole(path):
    model = sn.Dense(2, 2)
    sn.save(path, model)
    large, limits = sn.Dense(1000, 1000), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            sn.save(path, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(path.parent.iterdir()) == [path]
    assert_same(sn.load(path), model)


def test_numbers_beside_a_model_come_from_the_file(path):
    sn.save(path, {"model": Counter(), "step": 500, "rate": 0.1})
    loaded = sn.load(path, like={"model": Counter(), "step": 0, "rate": 1.0})
    assert (loaded["step"], loaded["rate"]) == (500, 0.1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: sn.Dense(4, 4),
        lambda: sn.Group(attention=sn.MultiHeadAttention(4, 2)),
        lambda: sn.Conv((3, 3), 3, 3),
        lambda: sn.ConvTranspose(2, 2, 2),
        lambda: sn.Bilinear(2, 2, 2),
        lambda: sn.RNNCell(2, 3),
    ],
)
def test_a_weight_that_fits_in_pytorchs_order_too_is_not_taken_on_trust(path, layer):
    model = layer()
    tensors = {name: np.asarray(array) for name, array in sn.params(model).items()}
    for metadata in (None, {"format": "pt"}):
        safetensors.numpy.save_file(tensors, path, metadata)
        with pytest.raises(sn.FormatError, match="weight does not show.*from_torch"):
            sn.load(path, like=model)
        assert_same(sn.load(path, like=layer(), check_axes=False), model)


def test_a_square_table_has_one_order_everywhere(path):
    embed, table = sn.Embedding(3, 3), np.asarray(normal(3, 3))
    safetensors.numpy.save_file({"embed.weight": table}, path, {"format": "pt"})
    loaded = sn.load(path, like=sn.Chain(embed=embed, head=embed.transposed(bias=False)))
    np.testing.assert_array_equal(loaded.head.weight, table.T)


def test_keys_with_dots_are_the_names_that_other_readers_see(path):
    tree = {"a.b": np.ones(1), "model": {"h.0.weight": np.ones(2), "7": [np.ones(3)]}, "dense/kernel:0": np.ones(4)}
    sn.save(path, tree)
    tensors = safetensors.numpy.load_file(path)
    sizes = {"a.b": 1, "model.h.0.weight": 2, "model.7[0]": 3, "dense/kernel:0": 4}
    assert {name: array.size for name, array in tensors.items()} == sizes
    safetensors.numpy.save_file(tensors, path)
    assert_same(sn.load(path, like=jax.tree.map(np.zeros_like, tree)), tree)


AWKWARD_KEYS = st.sampled_from(
    ["a", "b", "a.b", "['a.b']", "", ".", "a:indices", "training:a", "__metadata__", "['__metadata__']", "\ud800"]
)


@example({"a": {"b": 0}, "a.b": 0, "['a.b']": 0})
@example({"a": 1, "a:indices": 0})
@example({"__metadata__": 0, "['__metadata__']": 0, "": 0, "\ud800": 0, "training:a": 0})
@given(st.dictionaries(AWKWARD_KEYS, st.integers(0, 1) | st.dictionaries(AWKWARD_KEYS, st.just(0)), max_size=6))
def test_no_two_arrays_share_a_name(tmp_path_factory, plan):
    path, numbers = tmp_path_factory.getbasetemp() / "names.safetensors", itertools.count(1.0)

    def leaf(is_sparse):
        values = np.float32([next(numbers)])
        return sn.Param(BCOO((values, np.int32([[1]])), shape=(2,))) if is_sparse else values

    tree = jax.tree.map(leaf, plan)
    sn.save(path, tree)
    assert_same(sn.load(path), tree)
    assert not any(name.startswith("training:") for name in safetensors.numpy.load_file(path))


def write_by_hand(path, entries):
    """`entries` has the dtype, the shape and the bytes of each tensor."""
    header, data = {}, b""
    for name, (dtype, shape, content) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += bytes(content)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_float8_tensors_are_read(path):
    # A sign, an exponent with a bias of 7 or 15, and a mantissa.
    e4m3, e5m2 = [0b0_0111_000, 0b1_1000_100], [0b0_01110_00, 0b0_10001_01]
    write_by_hand(path, {"a": ("F8_E4M3", [2, 1], e4m3), "b": ("U8", [1], [9]), "c": ("F8_E5M2", [2], e5m2)})
    loaded = sn.load(path, like={"a": jnp.zeros((2, 1)), "b": jnp.zeros(1, int), "c": jnp.zeros(2)})
    assert (loaded["a"].dtype, loaded["c"].dtype) == (jnp.float8_e4m3fn, jnp.float8_e5m2)
    assert [array.tolist() for array in loaded.values()] == [[[1], [-3]], [9], [0.5, 5]]


def test_packed_floats_are_refused_by_name(path):
    write_by_hand(path, {"w": ("F4", [2], [0])})
    with pytest.raises(sn.FormatError, match="'w' as F4"):
        sn.load(path, like={"w": jnp.zeros(2)})


def test_the_file_is_flushed_before_its_rename_and_the_folder_after(path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((stat.S_ISDIR(os.fstat(file).st_mode), path.exists())))
    sn.save(path, {"w": np.ones(1)})
    assert flushed == [(False, False), (True, True)]


def test_a_file_system_that_cannot_flush_folders_still_takes_files(path, monkeypatch):
    def fsync(file):
        if stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    sn.save(path, {"w": np.ones(1)})
    assert sn.load(path)["w"] == 1


def test_a_masked_array_is_not_saved_without_its_mask(tmp_path):
    with pytest.raises(TypeError, match="masked array"):
        sn.save(tmp_path / "a.safetensors", {"a": np.ma.masked_equal([1.0, 2.0], 2)})
    assert not list(tmp_path.iterdir())
