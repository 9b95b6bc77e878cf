"""Small models that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import sennit as sn


def import_nnx():
    """Flax NNX imports private names of JAX, so a new JAX can break it until Flax's next release."""
    try:
        from flax import nnx
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        pytest.skip(f"Flax NNX cannot be imported under JAX {jax.__version__}: {error}")
    return nnx


def slow_except(quick, names):
    """Parameters of a test, of which only the `quick` ones are in `make test`."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def param(*values):
    return sn.Param(jnp.array(values, jnp.float32))


def tied_halves():
    encoder = sn.Dense(10, 5, jax.nn.relu)
    return encoder, sn.Dense.from_weights(encoder.weight.T)


def tied_autoencoder():
    return sn.Chain(*tied_halves())


def reconstruction(model, x):
    return sn.losses.mse(model(x), x)


def assert_same(first, second, **tolerance):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second)):
        assert a.dtype == b.dtype
        (np.testing.assert_allclose if tolerance else np.testing.assert_array_equal)(a, b, **tolerance)


class Counter(sn.Module):
    def __init__(self):
        self.gain = param(2.0)
        self.calls = sn.State(0.0)
        self.training = False

    def __call__(self, x):
        if self.training:
            self.calls.value += 1
        return self.gain * x


# Each view as Sennit writes it, and as plain array code does.
VIEWS = [
    (lambda p: p, lambda a: a),
    (lambda p: p.T, lambda a: a.T),
    (lambda p: p.reshape(-1), lambda a: a.reshape(-1)),
    (lambda p: p.flip(0), lambda a: a[::-1]),
    (lambda p: p.T.reshape(2, 3).flip(-1), lambda a: a.T.reshape(2, 3)[:, ::-1]),
    (lambda p: p.reshape(3, 1, 2).transpose(2, 0, 1), lambda a: a.reshape(3, 1, 2).transpose(2, 0, 1)),
]
NESTINGS = [
    (lambda part: part, lambda held: held),
    (lambda part: [None, (part, 1.5)], lambda held: held[1][0]),
    (lambda part: {"z": jnp.tanh, "a": part}, lambda held: held["a"]),
    (lambda part: sn.Group(inner=sn.Group(part=part)), lambda held: held.inner.part),
]
site_plans = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, len(VIEWS) - 1), st.integers(0, len(NESTINGS) - 1)),
    min_size=1,
    max_size=5,
)


def planned_model(plan, parameters):
    """A model that uses `parameters` at the planned sites, each through a view and inside some containers."""
    return sn.Group(sites=[NESTINGS[nest][0](VIEWS[view][0](parameters[which])) for which, view, nest in plan])


def site_values(plan, model):
    return [NESTINGS[nest][1](held).value for (_, _, nest), held in zip(plan, model.sites)]


def hand_tied_values(plan, arrays):
    return [VIEWS[view][1](arrays[which]) for which, view, _ in plan]


def site_loss(values, xp=jnp):
    """Depends on the order of each site's entries, and differently at each site."""
    return sum(xp.sum(xp.sin(v.ravel() + n) * np.arange(1, 7, dtype=np.float32)) for n, v in enumerate(values))
