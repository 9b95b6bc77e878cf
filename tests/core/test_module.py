import dataclasses
import functools
import io
import logging
import pickle
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from sennit.devices import placement
from tests.models import Counter, normal, param, tied_autoencoder

GLOBAL_LAYER, GAIN = sn.Dense(2, 2), 0.0


@pytest.mark.parametrize(
    "build",
    [
        lambda w: sn.Group(field=w),
        lambda w: sn.Group(field=[{"deep": np.asarray(w)}]),
        sn.Dense.from_weights,
        lambda w: sn.Dense.from_weights(jnp.transpose(sn.Param(w))),
        lambda w: sn.Dense(2, 2, bias=w[0]),
    ],
)
def test_a_bare_array_is_refused_with_both_repairs(build):
    with pytest.raises(TypeError, match=r"sn\.Param\(w\).*other\.weight\.T"):
        build(jnp.ones((2, 2)))


@pytest.mark.parametrize(
    "conceal",
    [
        jax.checkpoint,
        jax.jit,
        jax.vmap,
        lambda layer: layer.__call__,
        lambda layer: functools.partial(layer),
        lambda layer: functools.partial(jnp.dot, b=layer.weight),
        lambda layer: lambda x: layer(x),
        lambda layer: lambda x, layer=layer: layer(x),
        lambda layer: lambda x, w=layer.weight.value: x @ w,
        lambda _: lambda x: GLOBAL_LAYER(x),
        lambda layer: type("Holder", (), {"__init__": lambda s, v: setattr(s, "v", v)})(layer),
    ],
)
def test_a_callable_that_conceals_parameters_is_refused(conceal):
    with pytest.raises(TypeError, match=r"Group.part .*conceals"):
        sn.Group(part=conceal(sn.Dense(2, 2)))


def test_fields_that_would_escape_training_are_refused():
    with pytest.raises(TypeError, match="not hashable"):
        sn.Group(settings=types.SimpleNamespace(rate=1))
    with pytest.raises(TypeError, match="cached_property"):
        type("Cached", (sn.Module,), {"scale": functools.cached_property(lambda self: 1)})
    with pytest.raises(TypeError, match="class attribute"):
        type("Shared", (sn.Module,), {"weight": param(1)})
    with pytest.raises(TypeError, match="sn.State"):
        sn.Param(jnp.arange(3))


def test_a_class_default_does_not_hide_a_field_under_jit():
    @dataclasses.dataclass
    class Shift(sn.Module):
        bias: object = None

        def __call__(self, x):
            return x if self.bias is None else x + self.bias

    for model in (Shift(param(5)), sn.Chain(Shift(param(5))), sn.cpu(Shift(param(5)))):
        assert jax.jit(lambda m: m(1.0))(model) == 6


@pytest.mark.parametrize("through", [lambda m: m, jax.device_put])
def test_a_built_module_cannot_change(through):
    layers = [sn.Dense(1, 1)]
    model = through(sn.Group(layers=layers, table={"b": 1, "a": [2]}))
    layers.append(sn.Dense(1, 1))
    assert (len(model.layers), list(model.table)) == (1, ["b", "a"])
    for change in (lambda: model.layers.append(1), lambda: model.table.update(c=1), lambda: model.table["a"].pop()):
        with pytest.raises(TypeError, match="sn.replace"):
            change()
    with pytest.raises(AttributeError, match="immutable"):
        model.layers = []
    with pytest.raises(AttributeError, match="models are values"):
        model.layers[0].bias.value = jnp.ones(1)


def test_constants_are_told_apart_by_type():
    read = jax.jit(lambda m: jnp.asarray(m.constant))
    assert [read(sn.Group(constant=c)).dtype.kind for c in (1, 1.0, True)] == ["i", "f", "b"]


def test_two_builds_share_a_layout_only_if_they_are_certain_to_compute_the_same():
    def layout(slope):
        leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        return jax.tree.structure(sn.Chain(sn.Dense(1, 1, leaky), lambda x: jnp.tanh(x).reshape(len(x), -1)))

    def with_closure(slope):
        return jax.tree.structure(sn.Chain(lambda x: slope * x))

    assert layout(2) == layout(2)
    assert layout(2) != layout(3)
    assert with_closure(2) != with_closure(3)


@pytest.mark.slow
def test_a_pickle_works_in_another_process():
    model = sn.Chain(sn.Dense(2, 2, jax.nn.relu), functools.partial(jax.nn.gelu, approximate=False))
    program = (
        "import sys, pickle, functools, jax, sennit as sn\n"
        "twin = sn.Chain(sn.Dense(2, 2, jax.nn.relu), functools.partial(jax.nn.gelu, approximate=False))\n"
        "assert jax.tree.structure(pickle.load(sys.stdin.buffer)) == jax.tree.structure(twin)\n"
        "heavy = {'typer', 'rich', 'matplotlib', 'PIL', 'skimage', 'sklearn', 'numba', 'diffrax'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(model), check=True)


def test_a_container_that_holds_itself_is_named():
    loop = [jnp.ones(1)]
    loop.append({"again": loop})
    with pytest.raises(ValueError, match=r"a\[1\].again refers back to a"):
        sn.params({"a": loop})


def test_a_param_works_as_an_array():
    p = param(1, 2)
    assert (np.ones(2, np.float32) @ p, (2 * p - p / 2).tolist(), jnp.sum(p), p[1]) == (3, [1.5, 3], 3, 2)
    assert jax.grad(lambda q: jnp.sum(q**2))(p).tolist() == [2, 4]


@pytest.mark.parametrize("length", [1, 5])
def test_a_bias_of_the_wrong_length_fails_at_construction(length):
    with pytest.raises(ValueError, match=r"bias must have shape \(4,\)"):
        sn.Dense.from_weights(sn.Param(jnp.ones((3, 4))), sn.Param(jnp.zeros(length)))


def test_a_named_chain_has_named_paths_and_tied_slices():
    model = jax.device_put(sn.Chain(up=sn.Dense(2, 3), squash=jnp.tanh, down=sn.Dense(3, 1, bias=False)))
    x = normal(4, 2)
    assert list(sn.params(model)) == ["up.weight", "up.bias", "down.weight"]
    assert sn.ties((model, model[2:])) == [["[0].down.weight", "[1].down.weight"]]
    np.testing.assert_allclose(model(x), np.tanh(x @ model["up"].weight) @ model.down.weight, atol=1e-6)
    with pytest.raises(ValueError, match=r"Dense\(2, 3\) needs 2 features.*\(4, 5\)"):
        model(normal(4, 5))


def test_printing_shows_the_tree_and_counts_a_tie_once():
    assert str(sn.cpu(sn.freeze(tied_autoencoder(), "layers[0].bias"))).splitlines() == [
        "Chain",
        "├─ layers[0]: Dense(activation=relu)",
        "│  ├─ weight: float32[10, 5], cpu:0",
        "│  └─ bias: float32[5], cpu:0, frozen",
        "└─ layers[1]: Dense(activation=None)",
        "   ├─ weight: float32[5, 10], cpu:0, tied to layers[0].weight.T",
        "   └─ bias: float32[10], cpu:0",
        "65 parameters (60 trainable, 5 frozen)",
    ]


def test_state_is_written_only_on_the_copy_inside_apply():
    model = sn.trainmode(Counter())
    for apply in (sn.apply, jax.jit(sn.apply)):
        _, after = apply(sn.Chain(model, model), jnp.ones(1))
        assert (float(model.calls), float(after[0].calls)) == (0, 2)
    for stale in (model, after):
        with pytest.raises(RuntimeError, match="sn.apply"):
            stale(jnp.ones(1))


@pytest.mark.parametrize(
    "inner",
    [
        lambda layer, x: jax.vmap(layer)(x[None]),
        lambda layer, x: jax.jit(lambda m: m(x))(layer),
        lambda layer, x: jax.lax.scan(lambda c, _: (layer(c), None), x, length=2),
    ],
)
def test_a_write_from_an_inner_trace_raises(inner):
    class Outer(sn.Module):
        def __init__(self):
            self.layer = sn.trainmode(Counter())

        def __call__(self, x):
            return inner(self.layer, x)

    with pytest.raises(RuntimeError, match="would be lost"):
        sn.apply(Outer(), jnp.ones(1))


def test_casts_touch_floating_arrays_only_and_never_overflow():
    tree = sn.f16({"real": jnp.ones(1), "complex": jnp.ones(1, jnp.complex64), "count": jnp.arange(2)})
    assert [str(array.dtype) for array in tree.values()] == ["float16", "complex64", "int32"]
    with pytest.raises(ValueError, match="big holds values beyond"):
        sn.f16({"big": jnp.array([1e6])})
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sn.f64(tree)
    with pytest.raises(ValueError, match="w is NumPy float64"):
        sn.cpu({"w": np.array([0.1])})
    with pytest.raises(ValueError, match="no device 'cpu:7'"):
        sn.to(tree, "cpu:7")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_gpu_falls_back_to_the_default_device_and_says_so_once(caplog):
    placement._gpu_or_default.cache_clear()
    with caplog.at_level(logging.WARNING, "sennit"):
        assert sn.gpu(sn.gpu(jnp.ones(1))).devices() == {jax.devices()[0]}
    assert len(caplog.records) == 1


def test_a_function_of_a_global_number_is_compiled_for_each_value(monkeypatch):
    call = jax.jit(lambda model: model(1.0))
    for gain in (1.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert call(sn.Chain(lambda x: GAIN * x)) == gain


@pytest.mark.parametrize("values", [np.array([2**40]), np.array([1e60])])
def test_numpy_values_do_not_overflow_on_the_way_in(values):
    with pytest.raises(ValueError, match="beyond the range"):
        sn.State(values)


def test_a_model_with_numpy_leaves_still_runs():
    model = sn.Embedding(3, 2)
    np.testing.assert_array_equal(jax.device_get(model)(np.array([1])), model.weight[1:2])


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fields_of_a_dataclass_with_slots_are_found(frozen):
    @dataclasses.dataclass(slots=True, frozen=frozen)
    class Pair(sn.Module):
        layer: sn.Dense
        gain: float = 2.0

        def __call__(self, x):
            return self.gain * self.layer(x)

    model = Pair(sn.Dense(1, 1), 3.0)
    assert list(sn.params(model)) == ["layer.weight", "layer.bias"]
    assert jax.grad(lambda m: m(jnp.ones((1, 1))).sum())(model).layer.bias.tolist() == [3]


def test_the_fields_of_a_class_with_slots_are_found():
    class Slotted(sn.Module):
        __slots__ = ("weight",)

        def __init__(self):
            self.weight = param(1)

    assert list(sn.params(Slotted())) == ["weight"]


@pytest.mark.parametrize(
    "hold", [lambda m: [m], lambda m: {"a": (m,)}, lambda m: types.SimpleNamespace(m=m), lambda m: [m.weight]]
)
def test_layers_in_a_class_attribute_are_refused(hold):
    with pytest.raises(TypeError, match="Shared.layers is a class attribute"):
        type("Shared", (sn.Module,), {"layers": hold(sn.Dense(1, 1))})
    later = type("Later", (sn.Module,), {"__annotations__": {"layers": list}, "layers": []})
    later.layers = hold(sn.Dense(1, 1))
    with pytest.raises(TypeError, match="Later.layers is a class attribute"):
        later()


def test_a_default_that_becomes_a_field_and_a_constant_array_may_be_class_attributes():
    @dataclasses.dataclass
    class WithDefault(sn.Module):
        layers: tuple = (sn.Dense(1, 1),)
        kernel = np.ones(3)

    assert len(sn.params(WithDefault())) == 2


def test_a_generator_of_layers_is_refused():
    with pytest.raises(TypeError, match="generator.*Make it a list"):
        sn.Group(layers=(sn.Dense(1, 1) for _ in range(2)))


def test_a_built_in_class_does_not_replace_another_of_its_name():
    with pytest.raises(TypeError, match="both define Dense"):
        type("Dense", (sn.Module,), {"__module__": "sennit.elsewhere"})


def test_a_pickle_names_only_public_paths():
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    model = sn.unsup.SparseAutoEncoder(sn.Dense(4, 8, jax.nn.relu), k=2)
    data = pickle.dumps((model, model.encoder.weight.T, sn.destructure(model)[1]))
    again, weight, _ = Watching(io.BytesIO(data)).load()
    assert {module for module in named if module.startswith("sennit")} == {"sennit"}
    assert type(again) is sn.unsup.SparseAutoEncoder
    assert sn.ties((again, weight)) == [["[0].encoder.weight", "[0].decoder.weight", "[1]"]]
