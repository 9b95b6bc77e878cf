"""State dicts written by hand. `tests/peers` checks every layer against PyTorch itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import sennit as sn
from tests.layers.test_agreement import normal, randomised
from tests.layers.test_every_layer import LAYERS
from tests.models import assert_same

SQUARE = np.float32([[1, 2], [3, 4]])


def dense(n_in=2, n_out=2):
    return sn.Dense(n_in, n_out, bias=False)


def test_a_square_weight_is_transposed_and_takes_the_templates_dtype_and_device(device):
    like = sn.to(sn.f16(sn.freeze(sn.Chain(jnp.tanh, dense()))), device)
    source = {"1.weight": SQUARE.astype(float)}
    model = sn.from_torch(source, like)
    source["1.weight"][:] = 0
    np.testing.assert_array_equal(model[1].weight, np.float16([[1, 3], [2, 4]]), strict=True)
    assert model[1].weight.frozen
    assert model[1].weight.devices() == {device}


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_goes_there_and_back(name):
    model = randomised(LAYERS[name][0]())
    blank = sn.fmap(np.zeros_like, model)
    assert_same(sn.from_torch(sn.to_torch(model), blank), model)


def test_a_template_of_shapes_gets_a_working_dropout():
    like = jax.eval_shape(lambda: sn.Chain(dense(), sn.Dropout(0.5)))
    y, _ = jax.jit(sn.apply)(sn.trainmode(sn.from_torch({"0.weight": SQUARE}, like)), np.ones((20, 2)))
    assert set(np.asarray(y[:, 0]).tolist()) == {0, 6}
    with pytest.raises(ValueError, match="only its shape"):
        sn.from_torch({}, like, keep="0")


def test_one_error_lists_every_problem():
    like = sn.Chain(sn.Dense(2, 3), sn.Dense(3, 1), sn.f16(dense()), dense())
    source = {"0.weight": np.ones((2, 3)), "1.weight": np.ones((1, 3)), "1.bias": np.ones(2), "9.weight": SQUARE}
    with pytest.raises(ValueError, match="does not fit") as caught:
        sn.from_torch({**source, "2.weight": 1e5 * SQUARE, "3.weight": np.int8(SQUARE)}, like)
    assert str(caught.value).splitlines()[1:-1] == [
        "  missing: 0.bias",
        "  unused: 9.weight",
        "  misshapen: 0.weight has shape (2, 3), but the model needs (3, 2). Name it in transpose=, with any square "
        "ones of its kind",
        "  misshapen: 1.bias has shape (2,), but the model needs (1,)",
        "  unfit: 2.weight has values beyond the range of the model's float16",
        "  unfit: 3.weight is int8, but the model has float32 there",
    ]


def test_a_tie_is_filled_from_either_site_and_refuses_two_values():
    embed = sn.Embedding(2, 2)
    like = sn.Chain(embed=embed, head=embed.transposed(bias=False))
    for names in (["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]):
        model = sn.from_torch(dict.fromkeys(names, SQUARE), like)
        assert (model.embed.weight.tolist(), sn.ties(model)) == (SQUARE.tolist(), sn.ties(like))
    with pytest.raises(sn.TieError, match="embed.weight and head.weight get different values"):
        sn.from_torch({"embed.weight": SQUARE, "head.weight": SQUARE.T}, like)


def test_a_sparse_weight_takes_only_values_that_it_has_room_for():
    like = sn.Conv(1, 2, 2, bias=False, table=[(0, 1), (1, 1)])
    kernel = np.float32([[0, 0], [5, 7]])[..., None]
    assert sn.from_torch({"weight": kernel}, like).weight.stored.tolist() == [5, 7]
    with pytest.raises(ValueError, match="no connection"):
        sn.from_torch({"weight": kernel + 1}, like)


def test_a_grus_last_hidden_bias_stays_apart():
    weights = dict.fromkeys(["weight_ih_l0", "weight_hh_l0"], np.ones((3, 1)))
    biases = {"bias_ih_l0": np.float32([1, 2, 3]), "bias_hh_l0": np.float32([10, 20, 30])}
    cell = sn.from_torch(weights | biases, sn.GRU(1, 1)).cell
    assert (cell.bias.tolist(), cell.hidden_bias.tolist()) == ([11, 22, 3], [30])


def test_the_rules_apply_in_order_and_backwards():
    like = sn.Group(blocks=[sn.Chain(a=dense(2, 1), b=dense(2, 1), both=dense())])
    rules = {
        "ignore": "net.*.mask",
        "transpose": "net.*.fused",
        "split": {"net.*.fused": ("net.*.a", "net.*.b")},
        "join": {("net.*.top", "net.*.bottom"): "net.*.both"},
        "rename": {"net.h*": "blocks.*"},
    }
    source = {"net.h0.fused.weight": SQUARE, "net.h0.top.weight": SQUARE[1:], "net.h0.bottom.weight": SQUARE[:1]}
    model = sn.from_torch({**source, "net.h0.mask": SQUARE}, like, **rules)
    assert [layer.weight.tolist() for layer in model.blocks[0]] == [[[1], [3]], [[2], [4]], [[3, 1], [4, 2]]]
    np.testing.assert_equal(sn.to_torch(model, **rules), source)


def test_a_prefix_can_be_dropped_and_a_head_kept():
    like = sn.Chain(body=dense(), head=dense(2, 5))
    model = sn.from_torch({"net.body.weight": SQUARE, "net.head.weight": SQUARE}, like, rename={"net": ""}, keep="head")
    assert_same(model.head, like.head)
    assert list(sn.to_torch(model, rename={"net": ""})) == ["net.body.weight", "net.head.weight"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"rename": {"a.w": "0"}}, "'a.w' matches no tensor"),
        ({"transpose": "c"}, "'c' matches no tensor"),
        ({"keep": "c"}, "'c' matches no tensor"),
        ({"rename": {"a": "b"}}, "two tensors the name 'b.weight'"),
        ({"rename": {"*": "0"}}, r"as many \*"),
        ({"split": {"a": ("x", "y", "z")}}, "cannot be split equally"),
        ({"join": {("a", "c"): "0"}}, "'c.weight': 'missing'"),
        ({"channels": {"c": 2}}, "channels= names 'c'"),
        ({"channels": {"0": 3}}, "no image with 3 channels"),
    ],
)
def test_a_mistaken_rule_is_named(rules, message):
    with pytest.raises(ValueError, match=message):
        sn.from_torch({"a.weight": SQUARE, "b.weight": SQUARE}, sn.Chain(dense()), **rules)


def reader_weight(model, name, **rules):
    """What a layer that reads three pixels of two channels makes of the inputs 0 to 5."""
    state = sn.to_torch(model, **rules) | {f"{name}.weight": np.arange(6.0)[None]}
    return list(sn.params(sn.from_torch(state, model, **rules)).values())[-1].ravel().tolist()


def test_a_flattened_image_is_reordered_in_a_chain():
    features = sn.Chain(sn.Conv(1, 1, 2, jax.nn.relu), sn.BatchNorm(2), sn.MaxPool(2))
    model = sn.Chain(features, sn.flatten, sn.Dropout(0.5), dense(6, 1))
    assert reader_weight(model, "3") == [0, 3, 1, 4, 2, 5]
    assert reader_weight(model, "3", channels={"3": 1}) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "build",
    [
        lambda: sn.Group(conv=sn.Conv(1, 1, 2), fc=dense(6, 1)),
        lambda: sn.Chain(conv=sn.Conv(1, 1, 2), flat=lambda x: x.reshape(len(x), -1), fc=dense(6, 1)),
        lambda: sn.Chain(conv=sn.SkipConnection(sn.Conv(1, 1, 1), jnp.concatenate), flat=sn.flatten, fc=dense(6, 1)),
        lambda: sn.Chain(flat=sn.flatten, fc=dense(6, 1)),
        lambda: sn.Chain(pool=sn.MaxPool(2), flat=sn.flatten, drop=sn.Dropout(0.5), fc=dense(6, 1)),
    ],
)
def test_where_the_image_cannot_be_followed_its_channels_are_asked_for(build):
    with pytest.raises(ValueError, match="'fc' may read a flattened image"):
        sn.to_torch(build())
    assert reader_weight(build(), "fc", channels={"fc": 2}) == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("first", [sn.GlobalMeanPool, lambda: sn.Embedding(5, 2), dense])
def test_what_is_flattened_but_is_no_image_keeps_its_order(first):
    assert reader_weight(sn.Chain(first(), sn.flatten, dense(6, 1)), "2") == [0, 1, 2, 3, 4, 5]


@pytest.fixture
def sharded(tmp_path):
    files = {"0.weight": "model-1.safetensors", "1.weight": "model-2.safetensors"}
    for number, (name, file) in enumerate(files.items(), 1):
        safetensors.numpy.save_file({name: (number * SQUARE).astype(jnp.bfloat16)}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def test_a_sharded_folder(sharded):
    model = sn.from_torch(sharded, sn.Chain(dense(), dense()))
    assert [layer.weight.tolist() for layer in model] == [[[1, 3], [2, 4]], [[2, 6], [4, 8]]]


@pytest.mark.parametrize("name", ["model", "diffusion_pytorch_model"])
def test_a_whole_file_is_preferred_to_a_stale_index(sharded, name):
    (sharded / "model.safetensors.index.json").rename(sharded / f"{name}.safetensors.index.json")
    safetensors.numpy.save_file({"0.weight": -SQUARE, "1.weight": SQUARE}, sharded / f"{name}.safetensors")
    assert sn.from_torch(sharded, sn.Chain(dense(), dense()))[0].weight.tolist() == [[-1, -3], [-2, -4]]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "not an index"),
        ('{"weight_map": {"0.weight": "parts/model-1.safetensors"}}', "not a file beside it"),
        ('{"weight_map": {"0.weight": "model-3.safetensors"}}', "model-3.safetensors, which is missing"),
        ('{"weight_map": {"0.weight": "model-2.safetensors"}}', "disagree on whether it holds '0.weight'"),
    ],
)
def test_a_damaged_index(sharded, index, message):
    (sharded / "model.safetensors.index.json").write_text(index)
    with pytest.raises(sn.FormatError, match=message):
        sn.from_torch(sharded, sn.Chain(dense(), dense()))


def test_a_written_file_is_read_as_pytorchs_and_not_as_sennits(tmp_path):
    model, path = sn.Dense.from_weights(sn.Param(normal(2, 2))), tmp_path / "weights.safetensors"
    sn.to_torch(model, path)
    for source in (path, str(tmp_path)):
        assert_same(sn.from_torch(source, sn.Dense(2, 2)), model)
    with pytest.raises(sn.FormatError, match="from_torch"):
        sn.load(path, like=model)
    sn.save(path, model)
    with pytest.raises(sn.FormatError, match="sn.load"):
        sn.from_torch(path, model)


def test_what_is_no_state_dict(tmp_path):
    with pytest.raises(sn.FormatError, match="no safetensors file"):
        sn.from_torch(tmp_path, dense())
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04 as torch.save begins")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(sn.FormatError, match="pickle.*weights_only"):
            sn.from_torch(source, dense())
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        sn.from_torch(tmp_path / "someone" / "model", dense())
    with pytest.raises(TypeError, match="dict at 'model'"):
        sn.from_torch({"model": {"weight": SQUARE}}, dense())
    with pytest.raises(TypeError, match="state_dict"):
        sn.from_torch([SQUARE], dense())
