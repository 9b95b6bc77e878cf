import jax
import jax.numpy as jnp
import pytest

import sennit as sn


@pytest.mark.slow
def test_the_imitation_rounds_default_products_and_spares_the_highest(tf32):
    # 1 + 2⁻¹² needs twelve bits of mantissa.
    x, identity = sn.cpu(jnp.full((4, 4), 1 + 2**-12)), sn.cpu(jnp.eye(4))
    assert (x @ identity == 1).all()
    assert (jax.lax.conv(x[None, None], identity[None, None, :1, :1], (1, 1), "VALID") == 1).all()
    assert (jnp.matmul(x, identity, precision="highest") == x).all()
    with jax.default_matmul_precision("highest"):
        assert (x @ identity == x).all()
