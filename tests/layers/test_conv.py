import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sennit as sn
from sennit.training.engines import Engine
from tests.layers.test_agreement import assert_agrees, normal, randomised

TABLE = [(0, 0), (2, 0), (1, 1), (0, 3), (1, 3)]


def taps(kernel, counts, stride, dilation, groups):
    """For each tap and group: its matrix, the part of the padded image that it reads, and the outputs it feeds."""
    n_in, n_out = kernel.shape[-2], kernel.shape[-1] // groups
    for tap in np.ndindex(kernel.shape[:-2]):
        steps = [slice(t * d, t * d + (c - 1) * s + 1, s) for t, d, c, s in zip(tap, dilation, counts, stride)]
        for g in range(groups):
            outputs = slice(g * n_out, (g + 1) * n_out)
            yield kernel[tap][:, outputs], (slice(None), *steps, slice(g * n_in, (g + 1) * n_in)), outputs


def correlated(x, kernel, pads, stride=1, dilation=1, groups=1):
    stride, dilation = (np.broadcast_to(value, len(pads)) for value in (stride, dilation))
    x = np.pad(x, [(0, 0), *pads, (0, 0)])
    counts = (np.array(x.shape[1:-1]) - (np.array(kernel.shape[:-2]) - 1) * dilation - 1) // stride + 1
    y = np.zeros((len(x), *counts, kernel.shape[-1]), np.result_type(x, kernel))
    for matrix, read, outputs in taps(kernel, counts, stride, dilation, groups):
        y[..., outputs] += x[read] @ matrix
    return y


def stamped(x, kernel, lengths, pads, stride=1, dilation=1, groups=1):
    """The transposed convolution: each input adds a copy of the kernel, and the margins are cut off."""
    stride, dilation = (np.broadcast_to(value, len(pads)) for value in (stride, dilation))
    y = np.zeros((len(x), *(n + sum(pad) for n, pad in zip(lengths, pads)), kernel.shape[-1]))
    for matrix, (*steps, inputs), outputs in taps(kernel, x.shape[1:-1], stride, dilation, groups):
        y[(*steps, outputs)] += x[..., inputs] @ matrix
    return y[(slice(None), *(slice(pad[0], pad[0] + n) for n, pad in zip(lengths, pads)))]


# Kernel size, image lengths, padding as given, the margins that it means, and other options.
CASES = {
    "1d": ((3,), (7,), "valid", [(0, 0)], {}),
    "1d even same": ((4,), (6,), "same", [(1, 2)], {}),
    "1d dilated full": ((3,), (6,), "full", [(4, 4)], {"dilation": 2, "stride": 3}),
    "2d strided same": ((3, 2), (6, 5), "SAME", [(0, 1), (0, 1)], {"stride": 2}),
    "2d grouped": ((2, 3), (5, 6), 1, [(1, 1), (1, 1)], {"groups": 2, "stride": (1, 2)}),
    "2d pairs": ((2, 2), (5, 6), [(0, 2), 1], [(0, 2), (1, 1)], {"dilation": (2, 1), "stride": (2, 3)}),
    "2d stride skips": ((1, 1), (5, 6), "same", [(0, 0), (0, 0)], {"stride": 3}),
    "2d wide": ((3, 5), (7, 12), [1, (3, 1)], [(1, 1), (3, 1)], {"dilation": (1, 2), "stride": 2}),
    "3d": ((2, 1, 3), (4, 3, 5), (1, 0, 2), [(1, 1), (0, 0), (2, 2)], {"groups": 2, "stride": (2, 1, 2)}),
    "3d wide": ((2, 2, 5), (3, 4, 7), "same", [(0, 1), (0, 1), (2, 2)], {}),
}
cases = pytest.mark.parametrize(("size", "lengths", "padding", "pads", "options"), CASES.values(), ids=CASES)


@cases
def test_conv_agrees_with_numpy(size, lengths, padding, pads, options):
    layer = sn.Conv(size, 4, 6, jnp.tanh, padding=padding, init=lambda _, shape, d: np.zeros(shape, d), **options)

    def reference(p, x):
        return np.tanh(correlated(x, p["weight"], pads, **options) + p["bias"])

    assert_agrees(layer, reference, normal(2, *lengths, 4))


@cases
def test_transposed_is_the_tied_adjoint_and_agrees_with_numpy(size, lengths, padding, pads, options):
    kernel, x = normal(*size, 4 // options.get("groups", 1), 6), normal(2, *lengths, 4)
    layer = sn.Conv.from_weights(sn.Param(kernel), False, padding=padding, **options)
    adjoint, forward = layer.transposed(), correlated(x, kernel, pads, **options)
    y = normal(*forward.shape, seed=1)
    assert sn.ties(sn.Group(a=layer, b=adjoint)) == [["a.weight", "b.weight"]]
    np.testing.assert_array_equal(adjoint.transposed().weight.value, kernel)
    swapped = np.asarray(adjoint.weight.value)
    assert np.sum(stamped(y, swapped, lengths, pads, **options) * x) == pytest.approx(np.sum(forward * y), abs=1e-3)
    assert_agrees(
        sn.ConvTranspose.from_weights(sn.Param(swapped), padding=padding, **options),
        lambda p, y: stamped(y, p["weight"], lengths, pads, **options) + p["bias"],
        y,
        call=lambda layer, y: layer(y, size=lengths),
    )


def test_a_tied_pair_gets_the_sum_of_both_gradients():
    encoder, x = sn.Conv((3,), 4, 6, bias=False, groups=2), normal(2, 7, 4)

    def reference(p, x):
        kernel = p["layers[0].weight"]
        swapped = np.concatenate([part.swapaxes(1, 2) for part in np.split(kernel, 2, -1)], -1)
        return stamped(correlated(x, kernel, [(0, 0)], groups=2), swapped, (7,), [(0, 0)], groups=2)

    assert_agrees(sn.Chain(encoder, encoder.transposed(bias=False)), reference, x)


@pytest.mark.parametrize(("padding", "usual", "allowed"), [("valid", 9, 10), (1, 7, 8), ("same", 8, 7), ("full", 5, 6)])
def test_the_size_of_a_transposed_output(padding, usual, allowed):
    layer, x = sn.ConvTranspose(3, 2, 1, stride=2, padding=padding), normal(1, 4, 2)
    assert jax.eval_shape(lambda: layer(x)).shape == (1, usual, 1)
    assert jax.eval_shape(lambda: layer(x, size=allowed)).shape == (1, allowed, 1)
    for size in (min(usual, allowed) - 1, max(usual, allowed) + 1):
        with pytest.raises(ValueError, match="ConvTranspose.*cannot turn"):
            layer(x, size=size)


@pytest.mark.parametrize(
    ("weights", "inputs", "result"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("float32", "uint8", "float32"),
        ("float32", "complex64", "complex64"),
    ],
)
def test_dtypes_promote_and_gradients_keep_theirs(weights, inputs, result):
    layer = sn.to(randomised(sn.Conv((2, 2), 2, 3, bias=False)), dtype=jnp.dtype(weights))
    x, pads = np.abs(3 * normal(2, 4, 4, 2)).astype(jnp.dtype(inputs)), [(0, 0)] * 2

    @jax.jit
    def run(layer):
        return layer(x), layer.transposed()(layer(x)), jax.grad(lambda m: m(x).real.sum())(layer)

    y, back, gradient = run(layer)
    assert (y.dtype, back.dtype, gradient.weight.dtype) == (result, result, weights)
    expected = correlated(x.astype(complex), np.asarray(layer.weight.value, float), pads)
    np.testing.assert_allclose(np.asarray(y).astype(complex), expected, rtol=1e-2, atol=1e-2)


def test_a_half_precision_gradient_does_not_stall_over_many_images():
    layer, x = sn.bf16(sn.Conv(1, 1, 1, bias=False)), jnp.ones((1024, 1, 1), jnp.bfloat16)
    assert jax.jit(jax.grad(lambda m: m(x).sum()))(layer).weight.value.item() == 1024


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"dilation": 2}])
@pytest.mark.parametrize("size", [(2, 2), (2, 5)])
def test_an_empty_batch(size, options):
    layer = sn.Conv(size, 2, 4, padding="same", **options)
    assert jax.eval_shape(lambda x: layer.transposed()(layer(x)), normal(0, 6, 6, 2)).shape == (0, 6, 6, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sn.Conv((3, 3), 3, 4, bias=sn.Param(jnp.zeros(1))), r"Conv: the bias must have shape \(4,\)"),
        (lambda: sn.Conv((3, 3), 3, 4, bias=sn.Param(jnp.zeros(5))), r"Conv: the bias must have shape \(4,\)"),
        (lambda: sn.Conv((3, 3), 3, 4, groups=2), "divide the 3 inputs"),
        (lambda: sn.Conv((3, 3), 4, 3, groups=2), "divide the 3 outputs"),
        (lambda: sn.Conv((3, 3), 3, 4, stride=(1, 1, 1)), "stride has 3 entries"),
        (lambda: sn.Conv((3, 3), 3, 4, padding=-1), "padding must be"),
        (lambda: sn.Conv((3, 3), 3, 4, padding="circular"), "padding must be"),
        (lambda: sn.Conv((), 3, 4), "Conv: size must have 1 to 3 entries"),
        (lambda: sn.Conv((1, 1, 1, 1), 3, 4), "Conv: size must have 1 to 3 entries"),
        (lambda: sn.Conv((3, 3), 3, 4)(normal(1, 3, 8, 8)), r"Conv\(\(3, 3\), 3, 4\) needs the shape"),
        (lambda: sn.Conv(3, 3, 4)(normal(1, 8, 8, 3)), r"give a size for each, such as \(3, 3\)"),
        (lambda: sn.Conv((3, 3), 3, 4)(normal(1, 2, 8, 3)), "more than an input"),
        (lambda: sn.Conv(3, 2, 2, table=[]), "one or more"),
        (lambda: sn.Conv(3, 2, 2, table=[(0, 0), (1,)]), "Conv: a table is a list"),
        (lambda: sn.Conv(3, 2, 2, table=[(0, 2)]), "lie within"),
        (lambda: sn.Conv(3, 2, 2, table=[(0, 1), (0, 1)]), "distinct"),
        (lambda: sn.random_table(2, 2, 3), "only 2 inputs"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("uses_lax", [False, True])
def test_train_keeps_xlas_convolution_out_of_loops_on_the_cpu(monkeypatch, uses_lax):
    loops, many = [], Engine._many
    monkeypatch.setattr(Engine, "_many", lambda *args: loops.append(True) or many(*args))
    model = eqx.nn.Conv2d(2, 2, 2, key=jax.random.key(0)) if uses_lax else sn.Conv((2, 2), 2, 2)

    def loss(model, x):
        return jnp.mean((jax.vmap(model) if uses_lax else model)(x) ** 2)

    result = sn.train(loss, sn.cpu(model), [normal(3, 2, 2, 2)] * 8, optax.sgd(0.1))
    assert result.losses[7] < result.losses[0]
    assert bool(loops) != uses_lax


@pytest.mark.slow
def test_no_bias_stays_no_bias(device, tmp_path):
    conv = sn.Conv((3, 3), 3, 64, bias=False)
    model = sn.Chain(conv, sn.GlobalMaxPool(), sn.flatten, sn.Dense(64, 10), jax.nn.softmax)
    batch = normal(4, 32, 32, 3), sn.onehot([8, 5, 9, 2], range(10))

    def trained(model):
        trainer = sn.Trainer(lambda m, x, y: sn.losses.crossentropy(m(x), y), model, optax.adam(1e-3))
        assert trainer.step(*batch) > trainer.step(*batch)
        return trainer.model

    def rebuilt(model):
        vector, rebuild = sn.destructure(model)
        return rebuild(vector)

    def reloaded(model):
        sn.save(tmp_path / "model.safetensors", model)
        return sn.load(tmp_path / "model.safetensors")

    for change in (lambda m: sn.to(m, device), sn.f16, sn.f32, trained, rebuilt, reloaded, sn.cpu):
        model = change(model)
        assert model[0].bias is None
        assert sum(array.size for array in sn.params(model).values()) == 2378


def test_the_three_kinds_of_table():
    assert sn.full_table(2, 2) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert sn.one_to_one_table(2) == [(0, 0), (1, 1)]
    table = sn.random_table(7, 6, 3, key=jax.random.key(0))
    sources = [{source for source, output in table if output == wanted} for wanted in range(6)]
    assert [len(group) for group in sources] == [3] * 6
    assert all(first.isdisjoint(second) for first, second in zip(sources[::2], sources[1::2]))
    assert table == sn.random_table(7, 6, 3, key=jax.random.key(0)) != sn.random_table(7, 6, 3, key=jax.random.key(1))


def connections(table, n_in, n_out):
    mask = np.zeros((n_in, n_out), bool)
    mask[tuple(np.transpose(table))] = True
    return mask


def test_a_table_and_its_adjoint_agree_with_numpy():
    layer, pads = sn.Conv((2, 3), 3, 4, bias=False, table=TABLE), [(0, 0)] * 2

    def reference(p, x):
        kernel = np.zeros((2, 3, 3, 4))
        kernel[..., connections(TABLE, 3, 4)] = p["layers[0].weight"].reshape(2, 3, -1)
        return stamped(np.tanh(correlated(x, kernel, pads)), kernel.swapaxes(2, 3), (4, 5), pads)

    assert_agrees(sn.Chain(layer, jnp.tanh, layer.transposed(bias=False)), reference, normal(2, 4, 5, 3))


@pytest.mark.parametrize("kind", [sn.Conv, sn.ConvTranspose])
def test_an_absent_connection_is_no_parameter_and_stays_absent(kind, device):
    layer = sn.to(kind((2, 2), 3, 4, bias=False, table=TABLE), device)
    assert sn.destructure(layer)[0].size == 4 * len(TABLE)
    optimizer = optax.chain(optax.add_noise(1.0, 0.0, key=0), optax.adamw(0.1))
    trained = sn.train(lambda m, x: jnp.mean((m(x) - 1) ** 2), layer, [normal(2, 4, 4, 3)] * 3, optimizer).model
    assert not np.allclose(trained.weight.stored, layer.weight.stored)
    one_channel_each = np.broadcast_to(np.eye(3, dtype=np.float32)[:, None, None], (3, 2, 2, 3))
    responses = jax.jit(lambda m: m(one_channel_each))(trained)
    np.testing.assert_array_equal(np.asarray(responses).any((1, 2)), connections(TABLE, 3, 4))


def test_a_full_table_is_an_ordinary_convolution(device):
    plain, tabled = (
        sn.to(sn.Conv((2, 2), 2, 3, table=table, key=jax.random.key(1)), device)
        for table in (None, reversed(sn.full_table(2, 3)))
    )
    x = normal(3, 4, 4, 2)
    x -= x.mean()

    def results(layer):
        y, gradient = jax.jit(lambda m: (m(x), jax.grad(lambda m: jnp.sin(m(x)).sum())(m)))(layer)
        return y, sn.destructure(gradient)[0], sn.destructure(sn.diag_hessian(layer, x))[0]

    found = results(tabled)
    for a, b in zip(found, results(plain)):
        assert a.devices() == {device}
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
    # A weight's curvature is the sum of the squares of the inputs that it meets, so it cannot be negative.
    squares = np.lib.stride_tricks.sliding_window_view(x**2, (3, 3), (1, 2)).sum((-1, -2)).mean(0)
    np.testing.assert_allclose(found[2], [*np.repeat(squares.ravel(), 3), 9, 9, 9], rtol=1e-5)


def test_an_eager_call_runs_where_the_layer_lies(device):
    layer, x = sn.Conv(2, 1, 1, bias=False), normal(1, 3, 1)
    y = sn.to(layer, device)(sn.cpu(x))
    assert y.devices() == {device}
    np.testing.assert_allclose(y, correlated(x, np.asarray(layer.weight), [(0, 0)]), atol=1e-6)
