"""A GPU's default arithmetic on the CPU.

NVIDIA cards from Ampere on cut the float32 operands of matrix products and convolutions to ten bits of mantissa (TF32),
unless the precision is "highest". This does the same to every such operation when it is compiled for the CPU. A real
card spares some small products, so trust the size of an error and not its digits.
"""

import contextlib

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.interpreters import mlir

PRODUCTS = (primitives.dot_general_p, primitives.conv_general_dilated_p)


def to_ten_bits(operand):
    if operand.dtype != jnp.float32:
        return operand
    return jax.lax.reduce_precision(operand, exponent_bits=8, mantissa_bits=10)


def with_short_operands(exact_rule):
    shorten = mlir.lower_fun(lambda *operands: [to_ten_bits(operand) for operand in operands])

    def rule(context, *operands, **params):
        precision = params["precision"] or ()
        if isinstance(precision, tuple) and jax.lax.Precision.HIGHEST not in precision:
            operands = shorten(context.replace(avals_out=context.avals_in), *operands)
        return exact_rule(context, *operands, **params)

    return rule


@contextlib.contextmanager
def imitated_tf32():
    """JAX has no public way to read a lowering rule, so `test_tf32.py` checks that this still takes effect."""
    exact_rules = [mlir._platform_specific_lowerings["cpu"][product].rule for product in PRODUCTS]

    def use(rules):
        for product, rule in zip(PRODUCTS, rules):
            mlir.register_lowering(product, rule, platform="cpu")
        jax.clear_caches()

    use(map(with_short_operands, exact_rules))
    try:
        yield
    finally:
        use(exact_rules)
