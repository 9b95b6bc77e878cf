"""No call of a model runs older code than plain JAX would."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn


def run_script(text):
    """At a script's top level, the names that a function uses are globals."""
    names = {"jax": jax, "jnp": jnp, "np": np, "sn": sn, "functools": functools, "found": []}
    names["call"] = jax.jit(lambda model: model(-1.0))
    exec(text, names)
    return [round(float(value), 3) for value in names["found"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for act in (jax.nn.relu, jnp.tanh):\n found.append(call(sn.Chain(lambda v: act(v))))", [0, -0.762]),
        ("cfg = {}\nfor cfg['s'] in (2, 3):\n found.append(call(sn.Chain(lambda v: cfg['s'] * v)))", [-2, -3]),
        ("for a in (np.ones(()), np.zeros(())):\n found.append(call(sn.Chain(lambda v: a * v)))", [-1, 0]),
        ("class C: pass\nfor C.s in (2, 3):\n found.append(call(sn.Chain(lambda v: C.s * v)))", [-2, -3]),
        ("m = type(sn)('m')\nfor m.s in (2, 3):\n found.append(call(sn.Chain(lambda v: m.s * v)))", [-2, -3]),
        ("def f(v): return s * v\nfor s in (2, 3):\n found.append(call(sn.Chain(f)))", [-2, -3]),
        ("def f(v): return s * v\nfor s in (2, 3):\n found.append(call(sn.Chain(lambda v: f(v))))", [-2, -3]),
        ("for s in (2, 3):\n found.append(call(sn.Chain(lambda v, s=s: s * v)))", [-2, -3]),
        (
            "for act in (jnp.sin, jnp.cos):\n"
            " found.append(call(sn.Chain(functools.partial(lambda v, k: k * act(v), k=1))))",
            [-0.841, 0.54],
        ),
    ],
)
def test_a_new_function_is_never_given_an_old_trace(text, expected):
    assert run_script(text) == expected


def test_a_variable_that_changes_after_the_model_is_built_spoils_no_other_model():
    def build(slopes):
        return [sn.Chain(lambda v: slope * v) for slope in slopes]  # noqa: B023

    call = jax.jit(lambda model: model(1.0))
    assert [call(build([2, 5])[0]), call(build([2])[0])] == [5, 2]


def test_sennits_jit_sees_a_change_in_a_static_argument_and_in_the_precision():
    @dataclasses.dataclass
    class Settings:
        gain: float

    settings, traces = Settings(2.0), []
    scale = sn.jit(lambda x, settings: traces.append(1) or x * settings.gain)
    first = scale(jnp.ones(()), settings)
    settings.gain = 3.0
    assert (first, scale(jnp.ones(()), settings), scale(jnp.ones(()), settings), len(traces)) == (2, 3, 3, 2)
    with jax.default_matmul_precision("bfloat16"):
        scale(jnp.ones(()), settings)
    assert len(traces) == 3


class Noisy(sn.Module):
    def __call__(self, x):
        return x + np.random.default_rng().normal()


def noisy(x):
    return Noisy()(x)


@pytest.mark.parametrize(
    "stage",
    [
        lambda: sn.Chain(noisy),
        Noisy,
        lambda: sn.Dense(1, 1, noisy),
        lambda: sn.SkipConnection(functools.partial(noisy), jnp.add),
    ],
)
def test_an_eager_call_of_a_chain_on_two_devices_runs_the_users_code_each_time(stage, device):
    model = sn.Chain(sn.Dense(1, 1), sn.MoveTo(device), sn.to(stage(), device))
    assert model(jnp.ones((1, 1))) != model(jnp.ones((1, 1)))


def test_a_move_in_a_nested_chain_is_honoured(device):
    assert sn.Chain(sn.cpu, sn.Chain(jnp.tanh, sn.MoveTo(device)))(jnp.ones(1)).devices() == {device}


@pytest.mark.parametrize(
    "function",
    ["lambda v: np.pi * v", "lambda v: sn.losses.mse(v, v)", "lambda v: slope * v", "lambda v: helper(v) * cfg['s']"],
)
def test_two_builds_match_if_their_functions_read_only_plain_values(function):
    text = (
        f"cfg = {{'s': 2}}\ndef helper(v): return v\ndef build(slope): return sn.Chain(sn.Dense(1, 1), {function})\n"
        "found += jax.tree.leaves(jax.tree.map(lambda a, b: a.size + b.size, build(0.5), build(0.5)))"
    )
    assert run_script(text) == [2, 2]


def test_a_function_that_draws_from_numpy_is_traced_for_each_build():
    text = "for _ in range(2):\n found.append(call(sn.Chain(lambda v: np.random.uniform(0, 1e6))))"
    first, second = run_script(text)
    assert first != second


def test_a_trace_made_while_a_variable_differed_is_not_reused_when_it_is_back():
    text = (
        "def build(): return sn.Chain(lambda v: s * v)\n"
        "s = 2; first = build(); s = 5; found.append(call(first)); s = 2; found.append(call(build()))"
    )
    assert run_script(text) == [-5, -2]


def test_a_global_with_the_name_of_an_attribute_is_not_taken_to_be_read():
    text = (
        "norm, mean = sn.Dense(1, 1), jnp.ones(1)\n"
        "found.append(call(sn.Chain(lambda v: jnp.linalg.norm(jnp.array([v])).mean())))"
    )
    assert run_script(text) == [1]


def test_a_function_that_imports_what_it_reads_is_traced_for_each_build():
    text = (
        "def build():\n def f(v):\n  from random import random\n  return 1e6 * random()\n return sn.Chain(f)\n"
        "found += [call(build()), call(build())]"
    )
    first, second = run_script(text)
    assert first != second
