import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from tests.models import slow_except

ONES = np.ones((40, 10, 10), np.float32)
apply = jax.jit(sn.apply)


def test_test_mode_changes_nothing():
    np.testing.assert_array_equal(sn.Dropout(0.9)(ONES), ONES)


def test_rate_scale_and_fresh_masks():
    layer, masks = sn.trainmode(sn.Dropout(0.25)), set()
    for _ in range(20):
        y, layer = apply(layer, ONES)
        np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
        assert np.mean(np.asarray(y) == 0) == pytest.approx(0.25, abs=0.03)
        masks.add(np.asarray(y).tobytes())
    assert len(masks) == 20


def test_the_key_decides_the_masks():
    keys = [jax.random.key(1), jax.random.PRNGKey(1), None, None]
    a, b, c, d = (apply(sn.trainmode(sn.Dropout(0.25, key=key)), ONES)[0] for key in keys)
    assert np.array_equal(a, b)
    assert not np.array_equal(c, d)


def test_a_key_in_the_call_needs_no_write():
    layer = sn.trainmode(sn.Dropout(0.25))
    call = jax.jit(lambda key: layer(ONES, key=key))
    assert not np.array_equal(call(jax.random.key(0)), call(jax.random.key(1)))
    with pytest.raises(RuntimeError, match="sn.apply"):
        jax.eval_shape(lambda x: layer(x), ONES)


def test_the_random_state_survives_casts():
    layer = sn.trainmode(sn.Dropout(0.25))
    with jax.enable_x64():
        wide = sn.f32(sn.f64(layer))
    for cast in (sn.f16(layer), sn.bf16(layer), wide):
        np.testing.assert_array_equal(apply(cast, ONES)[0], apply(layer, ONES)[0])
    assert jax.eval_shape(sn.apply, layer, ONES.astype(np.float16))[0].dtype == jnp.float16


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_plain_grad_sees_the_mask(p):
    def total(layer, x):
        y, _ = sn.apply(layer, x)
        return y.sum(), y

    (of_layer, of_x), y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(sn.trainmode(sn.Dropout(p)), ONES)
    np.testing.assert_allclose(of_x, y, equal_nan=False)
    assert np.mean(np.asarray(y) == 0) == pytest.approx(p, abs=0.03)
    assert not np.any(np.asarray(of_layer.random_state))


def test_shared_axes():
    y = np.asarray(apply(sn.trainmode(sn.Dropout(0.5, shared_axes=-2)), ONES)[0])
    assert (y == y[:, :1]).all()
    assert y.std(0).all()
    assert y.std(2).any()


def test_mistakes():
    with pytest.raises(ValueError, match="Dropout: p"):
        sn.Dropout(50)
    with pytest.raises(ValueError, match="Dropout has shared_axes"):
        sn.Dropout(0.5, shared_axes=(3,))(ONES)


def kept(layer, x):
    return sn.apply(layer, x)[0]


def in_a_scan(layer, x):
    return jax.lax.map(lambda x: kept(layer, x), x[None])[0]


def slope(call):
    return lambda layer, x: jax.grad(lambda x: call(layer, x).sum())(x)


CALLS = {"plain": kept, "jit": jax.jit(kept), "scan": in_a_scan, "checkpoint": jax.checkpoint(kept)}


@pytest.mark.parametrize("name", slow_except(["jit"], CALLS))
@pytest.mark.parametrize("wrap", [lambda call: call, slope, lambda call: jax.jit(slope(call))])
def test_each_element_of_a_vmap_has_its_own_mask_even_if_the_input_is_not_mapped(name, wrap):
    layer, x, call = sn.trainmode(sn.Dropout(0.5)), jnp.ones(64), wrap(CALLS[name])
    call(layer, x)  # Cached outside any vmap.
    masks = jax.vmap(jax.vmap(lambda _: call(layer, x)))(jnp.zeros((2, 3)))
    assert len(np.unique(masks.reshape(6, 64), axis=0)) == 6


@pytest.mark.parametrize("name", slow_except(["jit"], CALLS))
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_jacobian_is_that_of_one_mask(name, jacobian):
    layer, x = sn.trainmode(sn.Dropout(0.5)), jnp.ones(16)
    np.testing.assert_array_equal(jacobian(lambda x: CALLS[name](layer, x))(x), np.diag(kept(layer, x)))


@pytest.mark.parametrize("name", slow_except(["jit"], CALLS))
def test_a_hessian_is_that_of_one_mask(name):
    layer, x = sn.trainmode(sn.Dropout(0.5)), jnp.ones(16)
    hessian = jax.hessian(lambda x: (CALLS[name](layer, x) ** 2).sum())(x)
    np.testing.assert_array_equal(hessian, np.diag(2 * kept(layer, x) ** 2))


def test_a_jacobian_with_respect_to_what_follows_the_mask_is_right_or_refused():
    layer, x = sn.trainmode(sn.Dropout(0.5)), jnp.ones(16)
    np.testing.assert_array_equal(jax.jacfwd(lambda w: w * kept(layer, x))(x), np.diag(kept(layer, x)))
    with contextlib.suppress(ValueError):  # In JAX 0.10, a compiled call cannot tell this vmap from any other.
        np.testing.assert_array_equal(jax.jacfwd(lambda w: w * CALLS["jit"](layer, x))(x), np.diag(kept(layer, x)))
