import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.layers.test_agreement import normal


def sliding(length, size, stride, before=0, after=0):
    return [(start, start + size) for start in range(-before, length + after - size + 1, stride)]


# The kind of layer, its arguments, the image's lengths, and along each axis the bounds of every window.
CASES = {
    "1d tiles": ("{}Pool", {"size": 3}, (7,), [sliding(7, 3, 3)]),
    "2d tiles": ("{}Pool", {"size": 2}, (5, 7), [sliding(5, 2, 2), sliding(7, 2, 2)]),
    "3d tiles": ("{}Pool", {"size": (2, 1, 3)}, (4, 2, 7), [sliding(4, 2, 2), sliding(2, 1, 1), sliding(7, 3, 3)]),
    "big tiles": ("{}Pool", {"size": (5, 6)}, (6, 13), [sliding(6, 5, 5), sliding(13, 6, 6)]),
    "overlap": ("{}Pool", {"size": 3, "stride": (2, 1)}, (6, 5), [sliding(6, 3, 2), sliding(5, 3, 1)]),
    "gaps": ("{}Pool", {"size": 2, "stride": 3}, (9,), [sliding(9, 2, 3)]),
    "same": ("{}Pool", {"size": 2, "padding": "same"}, (5, 4), [sliding(5, 2, 2, 0, 1), sliding(4, 2, 2)]),
    "full": ("{}Pool", {"size": 3, "stride": 1, "padding": "full"}, (4,), [sliding(4, 3, 1, 2, 2)]),
    "pairs": ("{}Pool", {"size": 3, "padding": [(2, 0), 1]}, (5, 7), [sliding(5, 3, 3, 2), sliding(7, 3, 3, 1, 1)]),
    "adaptive": ("Adaptive{}Pool", {"size": (3, 2)}, (5, 6), [[(0, 2), (1, 4), (3, 5)], [(0, 3), (3, 6)]]),
    "adaptive up": ("Adaptive{}Pool", {"size": 3}, (2,), [[(0, 1), (0, 2), (1, 2)]]),
    "adaptive 3d": ("Adaptive{}Pool", {"size": 1}, (2, 3, 2), [[(0, 2)], [(0, 3)], [(0, 2)]]),
    "global 1d": ("Global{}Pool", {}, (5,), [[(0, 5)]]),
    "global 2d": ("Global{}Pool", {}, (3, 5), [[(0, 3)], [(0, 5)]]),
    "global 3d": ("Global{}Pool", {}, (2, 3, 4), [[(0, 2)], [(0, 3)], [(0, 4)]]),
}
kinds = pytest.mark.parametrize("kind", ["Max", "Mean"])


def build(kind, case):
    name, options, lengths, bounds = CASES[case]
    return getattr(sn, name.format(kind))(**options), (2, *lengths, 3), bounds


def pooled(kind, bounds, x):
    """The output and its Jacobian, one window at a time. NumPy's `argmax` finds the first maximum, or NaN."""
    y = np.zeros((len(x), *map(len, bounds), x.shape[-1]))
    jacobian = np.zeros((*y.shape, x.size))
    numbers = np.arange(x.size).reshape(x.shape)
    for place in np.ndindex(y.shape):
        window = [axis[i] for axis, i in zip(bounds, place[1:-1])]
        inside = numbers[(place[0], *(slice(max(a, 0), b) for a, b in window), place[-1])].ravel()
        read = inside[[x.flat[inside].argmax()]] if kind == "Max" else inside
        share = 1 if kind == "Max" else 1 / math.prod(b - a for a, b in window)
        y[place], jacobian[place][read] = share * x.flat[read].sum(), share
    return y, jacobian.reshape(y.size, x.size)


@kinds
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_derivatives_agree_with_numpy(kind, case):
    layer, shape, bounds = build(kind, case)
    direction = normal(*shape, seed=1)

    @jax.jit
    def run(x):
        gradient = jax.grad(lambda x: jnp.sin(layer(x)).sum())
        return *jax.jvp(layer, (x,), (direction,)), *jax.jvp(gradient, (x,), (direction,))

    # Negative values would lose to a padding of zeros, and rounded ones are full of ties.
    for x in (normal(*shape), normal(*shape).round() - 5, np.zeros(shape, np.float32)):
        y, jacobian = pooled(kind, bounds, x)
        tangent = jacobian @ direction.ravel()
        expected = y, tangent, np.cos(y.ravel()) @ jacobian, (-np.sin(y.ravel()) * tangent) @ jacobian
        found = run(x)
        assert found[0].shape == y.shape
        for name, a, b in zip(["output", "forward", "reverse", "second order"], found, expected):
            np.testing.assert_allclose(np.ravel(a), b.ravel(), atol=1e-5, err_msg=name)

    x = normal(*shape)
    x.flat[::7], x[1, ..., 0] = np.nan, -np.inf
    y = pooled(kind, bounds, x)[0]
    for found in (run(x)[0], jax.jit(lambda x: layer(x))(x)):
        np.testing.assert_allclose(found, y, atol=1e-5)


@pytest.mark.parametrize("layer", [sn.MaxPool(2), sn.MaxPool(3, stride=2), sn.AdaptiveMaxPool(2), sn.GlobalMaxPool()])
def test_nan_is_not_lost_in_an_image_large_enough_for_vector_code(layer):
    x = normal(8, 33, 33, 16)
    x[np.arange(8), np.arange(8) * 4, np.arange(8) * 3 + 1] = np.nan
    assert np.isnan(jax.jit(lambda x: layer(x))(x)).any((1, 2)).all()


@pytest.mark.parametrize(
    ("size", "shape"), [(8, (1, 32, 32, 4)), (7, (32, 7, 7, 64)), (32, (8, 512, 16)), (4, (2, 16, 16, 16, 8))]
)
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_nan_is_not_lost_in_a_large_window(size, shape, padding):
    x = normal(*shape)
    x.flat[::1001] = np.nan
    tiles = x.reshape(shape[0], *(n for length in shape[1:-1] for n in (length // size, size)), shape[-1])
    expected = tiles.max(tuple(range(2, tiles.ndim - 1, 2)))
    np.testing.assert_array_equal(sn.MaxPool(size, padding=padding)(x), expected)


@kinds
@pytest.mark.parametrize("case", ["2d tiles", "pairs", "adaptive", "global 2d"])
def test_half_precision_stays_half_and_integers_become_floats(kind, case):
    layer, shape, bounds = build(kind, case)
    x = np.random.default_rng(0).integers(100, 250, shape)
    y, jacobian = pooled(kind, bounds, x)

    @jax.jit
    def run(large, pixels):
        return layer(large), jax.grad(lambda x: layer(x).sum())(large), layer(pixels)

    # The sum of two of these overflows float16.
    half, gradient, from_integers = run((256 * x).astype(np.float16), x.astype(np.uint8))
    assert (half.dtype, gradient.dtype, from_integers.dtype) == (jnp.float16, jnp.float16, jnp.float32)
    np.testing.assert_allclose(half, 256 * y, rtol=2e-3)
    np.testing.assert_allclose(gradient.ravel(), jacobian.sum(0), rtol=2e-3)
    np.testing.assert_allclose(from_integers, y, rtol=1e-6)
    assert jax.eval_shape(lambda x: layer(x), x[:0]).shape == (0, *y.shape[1:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sn.MaxPool(0), "MaxPool: size must be a positive integer"),
        (lambda: sn.MeanPool((2, 2), stride=(1, 1, 1)), "MeanPool: stride has 3 entries"),
        (lambda: sn.MaxPool(2, padding=2), "only padding"),
        (lambda: sn.MaxPool(3)(normal(1, 2, 1)), "covers more than"),
        (lambda: sn.MaxPool((2, 2))(normal(4, 4, 1)), "size has 2 entries"),
        (lambda: sn.AdaptiveMeanPool((2, 0)), "AdaptiveMeanPool: size must be"),
        (lambda: sn.GlobalMaxPool()(normal(4, 4)), "GlobalMaxPool needs a batch"),
        (lambda: sn.GlobalMeanPool()(normal(4, 0, 1)), "GlobalMeanPool has nothing to pool"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "lengths", "options"),
    [
        ((3,), (40,), {"activation": jax.nn.relu, "padding": "same"}),
        ((3, 2), (9, 12), {"stride": (1, 2), "dilation": (2, 1), "padding": [(2, 0), 1], "table": [(0, 0), (1, 1)]}),
        ((2, 2, 2), (3, 4, 5), {"bias": False}),
    ],
)
def test_a_convolution_and_its_global_maximum_give_the_same_in_a_chain_as_apart(size, lengths, options):
    conv, pool, x = sn.Conv(size, 2, 3, **options), sn.GlobalMaxPool(), normal(2, *lengths, 2)

    def derivatives(network):
        return jax.jit(jax.value_and_grad(lambda c, x: jnp.sin(network(c, x)).sum(), (0, 1)))(conv, x)

    together, apart = derivatives(lambda c, x: sn.Chain(c, pool)(x)), derivatives(lambda c, x: pool(c(x)))
    for found, expected in zip(jax.tree.leaves(together), jax.tree.leaves(apart), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
