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


# Each is made anew, so that no test gets another's trace.
STAGED = {
    "jit": lambda: jax.jit(lambda layer, x: kept(layer, x)),
    "scan": lambda: in_a_scan,
    "checkpoint": lambda: jax.checkpoint(lambda layer, x: kept(layer, x)),
}
LAYER = sn.trainmode(sn.Dropout(0.5, key=jax.random.key(0)))


def distinct_masks(call, inputs):
    return len(np.unique(jax.vmap(jax.vmap(call))(inputs).reshape(6, 64), axis=0))


@pytest.mark.parametrize("call", [kept, slope(kept)])
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_each_element_of_a_vmap_has_its_own_mask_even_if_the_input_is_not_mapped(call, compile):
    masks = compile(jax.vmap(jax.vmap(lambda _: call(LAYER, jnp.ones(64)))))(jnp.zeros((2, 3)))
    assert len(np.unique(masks.reshape(6, 64), axis=0)) == 6


@pytest.mark.parametrize("name", slow_except(["jit"], STAGED))
@pytest.mark.parametrize("wrap", [lambda call: call, slope, lambda call: jax.jit(slope(call))])
def test_compiled_code_under_a_vmap_needs_a_mapped_input(name, wrap):
    call, x = wrap(STAGED[name]()), jnp.ones(64)
    call(LAYER, x)  # Cached outside any vmap.
    assert distinct_masks(lambda x: call(LAYER, x), jnp.ones((2, 3, 64))) == 6
    with pytest.raises(RuntimeError, match="does not map its input"):
        distinct_masks(lambda _: call(LAYER, x), jnp.zeros((2, 3)))


@pytest.mark.parametrize("name", slow_except(["plain", "jit"], ["plain", *STAGED]))
def test_derivatives_are_those_of_one_mask(name):
    x, make = jnp.ones(16), STAGED.get(name, lambda: kept)
    mask = np.diag(kept(LAYER, x))
    np.testing.assert_array_equal(jax.jacfwd(lambda x: make()(LAYER, x))(x), mask)
    np.testing.assert_array_equal(jax.hessian(lambda x: (make()(LAYER, x) ** 2).sum())(x), 2 * mask**2)


@pytest.mark.parametrize(
    ("jacobian", "right", "refused"),
    [
        (lambda call, x: jax.jacfwd(lambda w: w * call(LAYER, x))(x), kept, "jit"),
        (lambda call, x: jax.jacrev(lambda x: call(LAYER, x))(x), jax.jit(kept), "checkpoint"),
    ],
)
def test_a_jacobian_is_that_of_one_mask_or_is_refused(jacobian, right, refused):
    x = jnp.ones(16)
    np.testing.assert_array_equal(jacobian(right, x), np.diag(kept(LAYER, x)))
    with pytest.raises(RuntimeError, match="share a mask"):
        jacobian(STAGED[refused](), x)
