import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify, jet
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import sennit as sn
from sennit.cpu import ffi
from sennit.cpu.loop_plans import Registers
from sennit.layers import conv_cpu
from sennit.layers.conv_primitive import correlate
from sennit.layers.conv_xla import Correlation, Geometry, Part, by_convolution, by_rearrangement
from tests.layers.test_agreement import normal
from tests.layers.test_conv import correlated, taps
from tests.models import reconstruction

native = pytest.mark.skipif(ffi.registers(np.dtype("float32")) is None, reason="needs AVX2")
PLAIN = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1))


@st.composite
def tasks(draw):
    """Channel counts lie on both sides of a vector's length, and some images are enough work for two threads."""
    rank = draw(st.integers(1, 3))

    def per_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    size, stride, dilation = per_axis(1, 4), per_axis(1, 3), per_axis(1, 2)
    pads = tuple(zip(per_axis(0, 2), per_axis(0, 2)))
    lengths = [(k - 1) * d + extra for k, d, extra in zip(size, dilation, per_axis(1, (40, 14, 4)[rank - 1]))]
    groups = draw(st.sampled_from([1, 1, 2, 19]))
    n_in, n_out = (draw(st.sampled_from([1, 2] if groups > 2 else [1, 3, 8, 17, 70])) for _ in range(2))
    images = (draw(st.integers(1, 11)), *lengths, groups * n_in)
    return Correlation(images, (*size, n_in, groups * n_out), Geometry(stride, pads, dilation, groups), Part.RESPONSES)


def by_numpy(task, images, kernel, responses):
    """Each of the three arrays from the other two."""
    stride, pads, dilation, groups = task.geometry
    padded = np.pad(images, [(0, 0), *pads, (0, 0)])
    spread, matched = np.zeros_like(padded), np.zeros_like(kernel)
    every_tap = (taps(array, responses.shape[1:-1], stride, dilation, groups) for array in (kernel, matched))
    for (matrix, read, outputs), (gradient, _, _) in zip(*every_tap):
        spread[read] += responses[..., outputs] @ matrix.T
        gradient += np.tensordot(padded[read], responses[..., outputs], [range(images.ndim - 1)] * 2)
    inside = (slice(None), *(slice(pad[0], pad[0] + length) for pad, length in zip(pads, images.shape[1:])))
    return spread[inside], matched, correlated(images, kernel, pads, stride, dilation, groups)


def assert_all_three_agree_with_numpy(method, task, dtype, tolerance):
    arrays = [normal(*task.shape(part), seed=part).astype(dtype) for part in Part]

    @jax.jit
    def all_three(arrays):
        turns = (task._replace(wanted=part) for part in Part)
        return [method(*(arrays[part] for part in turn.given), turn) for turn in turns]

    for found, expected in zip(all_three(arrays), by_numpy(task, *(array.astype(float) for array in arrays))):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=tolerance * max(1, np.abs(expected).max()))


@pytest.mark.slow
@native
@settings(max_examples=20)
@given(tasks())
def test_machine_code_agrees_with_numpy(task):
    assert_all_three_agree_with_numpy(conv_cpu.by_machine_code, task, np.float32, 1e-5)


@native
@settings(max_examples=6)
@given(tasks())
def test_machine_code_in_double_precision_and_with_narrow_registers(task):
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(True):
        patch.setattr(ffi, "registers", lambda dtype: Registers(16, 32 // dtype.itemsize))
        assert_all_three_agree_with_numpy(conv_cpu.by_machine_code, task, np.float64, 1e-12)


@settings(max_examples=10)
@given(tasks())
def test_xlas_forms_for_the_cpu_agree_with_numpy(task):
    assert_all_three_agree_with_numpy(by_rearrangement, task, np.float32, 1e-5)


def derivatives(method, geometry, x, kernel):
    """The output, forward mode, reverse mode, both kinds of second order, and gradients by sample and by kernel."""

    def output(pair):
        return method(*pair, geometry)

    gradient = jax.grad(lambda pair: jnp.sin(output(pair)).sum())
    pair, direction = (x, kernel), (jnp.cos(x), jnp.cos(kernel))
    return (
        jax.jvp(output, (pair,), (direction,)),
        jax.jvp(gradient, (pair,), (direction,)),
        jax.vjp(gradient, pair)[1](direction),
        jax.vmap(lambda sample: gradient((sample[None], kernel)))(x),
        jax.vmap(lambda kernel: gradient((x, kernel)), in_axes=2)(jnp.stack([kernel, kernel**2, -kernel], 2)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "size", "groups", "is_native"),
    [((2, 5, 6, 2), (3, 2), 2, True), ((13, 5, 8, 2), (2, 5), 1, True), ((3, 5, 6, 2), (3, 2), 2, False)],
)
def test_it_equals_xlas_convolution_to_second_order(monkeypatch, shape, size, groups, is_native):
    if not is_native:
        monkeypatch.setattr(ffi, "registers", lambda dtype: None)
    geometry = Geometry((2, 1), ((1, 0), (0, 1)), (1, 1), groups)
    x, kernel = normal(*shape), 0.3 * normal(*size, 2 // groups, 4, seed=1)
    found, expected = (
        jax.tree.leaves(jax.jit(derivatives, static_argnums=(0, 1))(method, geometry, x, kernel))
        for method in (correlate, by_convolution)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def test_a_nan_spoils_only_the_windows_that_hold_it():
    x, kernel = normal(3, 9, 9, 3), normal(3, 3, 3, 5)
    x[1, 4, 8, 2] = np.nan
    expected = np.zeros((3, 9, 9, 5), bool)
    expected[1, 3:6, 7:] = True
    np.testing.assert_array_equal(np.isnan(correlate(x, kernel, PLAIN)), expected)


@native
def test_the_platform_that_runs_it_picks_the_method(monkeypatch):
    layer, x = sn.Conv((3, 3), 2, 4, stride=2), normal(64, 7, 7, 2)
    step = jax.jit(jax.grad(lambda m: reconstruction(sn.Chain(m, m.transposed()), x)))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    traced = step.trace(layer)
    assert "stablehlo.convolution" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    on_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.convolution" in on_gpu
    assert "stablehlo.custom_call" not in on_gpu


@pytest.mark.parametrize("batch", ["2", "n"])
def test_an_export_holds_none_of_our_code(batch):
    x, kernel = normal(2, 5, 5, 2), normal(3, 3, 2, 3)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 5, 5, 2"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: correlate(x, kernel, PLAIN)))(shape)
    assert "sennit_" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(x), correlated(x, kernel, PLAIN.pads), atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "by hand"])
def test_images_split_between_devices_stay_split(kind):
    x, kernel = normal(4, 5, 5, 2), normal(3, 3, 2, 3)
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto if kind == "by hand" else kind,), devices=jax.devices("cpu"))
    respond = functools.partial(correlate, kernel=kernel, geometry=PLAIN)
    if kind == "by hand":
        respond = jax.shard_map(respond, mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec("rows"))
    with jax.set_mesh(mesh):
        y = jax.jit(respond)(jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows"))))
    assert y.addressable_shards[0].data.shape == (2, 5, 5, 3)
    np.testing.assert_allclose(y, correlated(x, kernel, PLAIN.pads), atol=1e-5)


@pytest.mark.parametrize("options", [{"dilation": 1000, "padding": "same"}, {"stride": 1000, "padding": 1000}])
def test_padding_that_is_never_read_takes_no_memory(options):
    layer, x = sn.Conv((3, 3), 16, 16, bias=False, **options), normal(2, 8, 8, 16)
    step = jax.jit(jax.value_and_grad(lambda layer, x: jnp.sum(layer(x) ** 2), (0, 1))).lower(layer, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < 8 * x.nbytes
    kernel = np.asarray(layer.weight)
    y = x @ kernel[1, 1] if "dilation" in options else np.tensordot(x[:, :3, :3], kernel, 3)
    np.testing.assert_allclose(step(layer, x)[0], np.sum(y**2), rtol=1e-4)


@pytest.mark.parametrize("kind", [sn.Conv, sn.ConvTranspose])
def test_checkify_blames_the_convolution_for_its_nan(kind):
    layer = kind.from_weights(sn.Param(np.float32([[[1], [-1]]])))
    checked = jax.jit(checkify.checkify(lambda x: jnp.sin(layer(x)), checkify.float_checks))
    assert checked(jnp.ones((2, 3, 2)))[0].get() is None
    assert "primitive: conv_general_dilated" in checked(jnp.full((2, 3, 2), jnp.inf))[0].get()


@pytest.mark.parametrize(("policy", "count"), [("dots_saveable", 2), ("dots_with_no_batch_dims_saveable", 3)])
def test_a_checkpoint_policy_saves_it_as_it_does_xlas_convolution(policy, count):
    x, kernel = normal(2, 5, 5, 2), normal(3, 3, 2, 3)

    def step(method):
        def loss(x):
            return jnp.sin(method(x, kernel, PLAIN)).sum()

        return jax.value_and_grad(jax.checkpoint(loss, policy=getattr(jax.checkpoint_policies, policy)))

    for method in (correlate, by_convolution):
        assert len(re.findall(r"= conv(?:olution|_general_dilated)\[", str(jax.make_jaxpr(step(method))(x)))) == count
    np.testing.assert_allclose(jax.jit(step(correlate))(x)[1], jax.jit(step(by_convolution))(x)[1], atol=1e-4)


def test_jet_gives_the_taylor_series_of_xlas_convolution():
    x, kernel = normal(2, 5, 5, 2), normal(3, 3, 2, 3)
    series = [x, 2 * x], [-kernel, kernel**2]
    found, expected = (
        jax.jit(lambda method=method: jet.jet(functools.partial(method, geometry=PLAIN), (x, kernel), series))()
        for method in (correlate, by_convolution)
    )
    np.testing.assert_allclose(found[1], expected[1], atol=1e-4)
