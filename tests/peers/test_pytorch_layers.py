"""Every layer with a counterpart computes what PyTorch's does, on weights that went either way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import normal

torch = pytest.importorskip("torch")
nn = torch.nn


def plain(module, *inputs):
    return module(*inputs)


def channels_first(module, x):
    y = module(x.movedim(-1, 1))
    return y.movedim(1, -1)


def first(module, *inputs):
    return module(*inputs)[0]


def attend(module, x, *others):
    return module(x, *(others or (x, x)))[0]


ROWS, SEQUENCES, IMAGES, VOLUMES = [(3, 4)], [(3, 5, 4)], [(3, 6, 7, 4)], [(2, 4, 3, 5, 4)]
# PyTorch's layer, Sennit's, the shapes of the inputs, and how PyTorch's is called. Sizes are equal wherever they can
# be, so that a wrong order of axes would still fit.
CASES = {
    "Linear": (lambda: nn.Linear(4, 4), lambda: sn.Dense(4, 4), ROWS, plain),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 4), lambda: sn.Bilinear(4, 4, 4), ROWS * 2, plain),
    "Conv1d": (lambda: nn.Conv1d(4, 4, 4), lambda: sn.Conv(4, 4, 4), SEQUENCES, channels_first),
    "Conv2d": (
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        lambda: sn.Conv((3, 3), 4, 6, stride=2, padding=1, groups=2),
        IMAGES,
        channels_first,
    ),
    "Conv3d": (lambda: nn.Conv3d(4, 2, 2), lambda: sn.Conv((2, 2, 2), 4, 2), VOLUMES, channels_first),
    "ConvTranspose1d": (
        lambda: nn.ConvTranspose1d(4, 4, 4, dilation=2),
        lambda: sn.ConvTranspose(4, 4, 4, dilation=2),
        SEQUENCES,
        channels_first,
    ),
    "ConvTranspose2d": (
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, groups=2),
        lambda: sn.ConvTranspose((3, 3), 4, 6, stride=2, padding=1, groups=2),
        IMAGES,
        channels_first,
    ),
    "ConvTranspose3d": (
        lambda: nn.ConvTranspose3d(4, 2, 2),
        lambda: sn.ConvTranspose((2, 2, 2), 4, 2),
        VOLUMES,
        channels_first,
    ),
    "BatchNorm": (lambda: nn.BatchNorm2d(4), lambda: sn.BatchNorm(4), IMAGES, channels_first),
    "InstanceNorm": (
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: sn.InstanceNorm(4, affine=True, track_stats=True),
        IMAGES,
        channels_first,
    ),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), lambda: sn.GroupNorm(4, 2), IMAGES, channels_first),
    "LayerNorm": (lambda: nn.LayerNorm((5, 4)), lambda: sn.LayerNorm((5, 4)), SEQUENCES, plain),
    "RMSNorm": (lambda: nn.RMSNorm(4), lambda: sn.RMSNorm(4), ROWS, plain),
    "RNNCell": (lambda: nn.RNNCell(4, 4), lambda: sn.RNNCell(4, 4), ROWS * 2, plain),
    "LSTMCell": (lambda: nn.LSTMCell(4, 4), lambda: sn.LSTMCell(4, 4), ROWS, first),
    "GRUCell": (lambda: nn.GRUCell(4, 4), lambda: sn.GRUCell(4, 4), ROWS * 2, plain),
    "RNN": (lambda: nn.RNN(4, 4, bias=False, batch_first=True), lambda: sn.RNN(4, 4, bias=False), SEQUENCES, first),
    "LSTM": (lambda: nn.LSTM(4, 4, batch_first=True), lambda: sn.LSTM(4, 4), SEQUENCES, first),
    "GRU": (lambda: nn.GRU(4, 4, batch_first=True), lambda: sn.GRU(4, 4), SEQUENCES, first),
    "self-attention": (
        lambda: nn.MultiheadAttention(4, 2, dropout=0.1, batch_first=True),
        lambda: sn.MultiHeadAttention(4, 2, dropout=0.1),
        SEQUENCES,
        attend,
    ),
    "cross-attention": (
        lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=4, batch_first=True),
        lambda: sn.MultiHeadAttention(4, 2, n_context=3, n_values=4),
        [(3, 5, 4), (3, 2, 3), (3, 2, 4)],
        attend,
    ),
    "classifier": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 12)
        ),
        lambda: sn.Chain(
            sn.Conv((3, 3), 4, 3), jax.nn.relu, sn.MaxPool(2), sn.flatten, sn.BatchNorm(12), sn.Remat(sn.Dense(12, 12))
        ),
        IMAGES,
        channels_first,
    ),
}


def with_random_weights(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.5)
    return module.eval()


def assert_both_ways(build, like, inputs, call, **rules):
    module = with_random_weights(build())
    expected = call(module, *map(torch.from_numpy, inputs)).detach().numpy()
    model = sn.from_torch(module.state_dict(), like, **rules)
    found = jax.tree.leaves(jax.jit(sn.apply)(model, *inputs)[0])[0]
    np.testing.assert_allclose(found, expected, atol=2e-5)

    fresh = build().eval()
    fresh.load_state_dict({name: torch.from_numpy(array) for name, array in sn.to_torch(model, **rules).items()})
    np.testing.assert_allclose(call(fresh, *map(torch.from_numpy, inputs)).detach(), expected, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_layer(name):
    build, like, shapes, call = CASES[name]
    assert_both_ways(build, like(), [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)], call)


def test_an_embedding_tied_to_its_head():
    def build():
        module = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
        module[1].weight = module[0].weight
        return module

    embed = sn.Embedding(4, 4)
    assert_both_ways(build, sn.Chain(embed, embed.transposed()), [np.array([[3, 0, 1]])], plain)


def test_two_recurrent_layers_in_both_directions():
    def both_ways(n_in):
        return sn.Parallel(jnp.concatenate, sn.GRU(n_in, 3), sn.GRU(n_in, 3, reverse=True))

    rename = {
        "*_l0": "0.layers.0.*_l0",
        "*_l0_reverse": "0.layers.1.*_l0",
        "*_l1": "1.layers.0.*_l0",
        "*_l1_reverse": "1.layers.1.*_l0",
    }
    assert_both_ways(
        lambda: nn.GRU(4, 3, 2, batch_first=True, bidirectional=True),
        sn.Chain(both_ways(4), both_ways(6)),
        [normal(2, 5, 4)],
        first,
        rename=rename,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_in_memory_and_in_a_file(dtype, tmp_path):
    import safetensors.torch

    state = {"weight": torch.from_numpy(normal(3, 3)).to(getattr(torch, dtype))}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    for source in (state, tmp_path):
        model = sn.from_torch(source, sn.Dense(3, 3, bias=False))
        np.testing.assert_array_equal(model.weight, state["weight"].float().T)
    sn.to_torch(sn.bf16(model), tmp_path / "back.safetensors")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "back.safetensors")["weight"], state["weight"].bfloat16())


def test_a_real_pickle_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(sn.FormatError, match="pickle"):
        sn.from_torch(tmp_path / "model.pt", sn.Dense(2, 2))
