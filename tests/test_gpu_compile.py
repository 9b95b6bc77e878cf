"""`make gpu-compile` finds what it looks for. These programs are compiled for the CPU, whose text is read alike."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu_compile import Program, judge

SCORES = jax.ShapeDtypeStruct((4, 50), jnp.float32)


def prints(x):
    jax.debug.callback(print, x)
    return x


@pytest.mark.parametrize(
    ("function", "promises", "fault"),
    [
        (lambda x: jnp.sort(x[:, :10]), {"scores": 200, "whole": 201}, None),
        (lambda x: jnp.sort(x[:, :11]), {"scores": 200}, "sorts"),
        (prints, {}, "host"),
        (jnp.sum, {"whole": 200}, "whole"),
        (jnp.sum, {"beside": 80 * 10**9}, "fit"),
        (lambda x: x @ x.T, {"bfloat16": (4, 50)}, "bfloat16"),
    ],
)
def test_a_broken_promise_is_found(function, promises, fault):
    _, faults = judge(Program(jax.jit(function).lower(SCORES), **promises))
    assert [fault in found for found in faults] == ([True] if fault else [])
