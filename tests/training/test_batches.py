"""A batch reaches the loss as numbers with their own values, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

import sennit as sn


def model():
    return {"w": jnp.ones(())}


def total(model, x):
    return model["w"] * jnp.sum(x, dtype=jnp.float32)


def train(data, **options):
    return sn.train(total, model(), data, optax.sgd(0.0), **options).losses.tolist()


WAYS_IN = {
    "loader": lambda x: train(sn.DataLoader(x, batch_size=2)),
    "short batch": lambda x: train(sn.DataLoader(x, batch_size=3)),
    "list": lambda x: train([x, x]),
    "iterator": lambda x: train(iter([x])),
    "mesh": lambda x: train(sn.DataLoader(x, batch_size=2), devices=jax.devices("cpu")),
    "step": lambda x: sn.Trainer(total, model(), optax.sgd(0.0)).step(x),
    "scalar": lambda x: sn.Trainer(total, model(), optax.sgd(0.0)).step(x[-1]),
    "evaluate": lambda x: sn.evaluate(total, model(), [x]),
    "minimize": lambda x: sn.minimize(total, model(), x),
    "diag_hessian": lambda x: sn.diag_hessian(model(), x, residuals=total),
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(("value", "dtype"), [(3 * 10**9, "int64"), (-1e39, "float64")])
def test_a_value_that_jax_cannot_hold_is_refused_by_its_type(way, value, dtype):
    with pytest.raises(ValueError, match=f"the {dtype} value .* beyond the range of .*32"):
        WAYS_IN[way](np.array([1, 2, 3, value], dtype))


@pytest.mark.slow
@given(st.sampled_from(["int64", "uint64", ">i8"]), st.integers(-(2**33), 2**33) | st.integers(2**31 - 2, 2**31 + 1))
def test_a_loader_yields_an_integer_only_if_jit_would_keep_it(dtype, value):
    value = abs(value) if dtype == "uint64" else value
    loader = sn.DataLoader(np.array([value], dtype))
    if value in (range(2**32) if dtype == "uint64" else range(-(2**31), 2**31)):
        assert next(iter(loader)).tolist() == [value]
    else:
        with pytest.raises(ValueError, match=str(value)):
            list(loader)


def test_floats_may_be_rounded_or_infinite_and_python_floats_are_checked_too():
    trainer = sn.Trainer(lambda m, x: total(m, jnp.exp(x)), model(), optax.sgd(0.0))
    assert trainer.step(np.array([1e-60, -np.inf, 0.1])) == pytest.approx(1 + np.exp(0.1))
    with pytest.raises(ValueError, match="beyond the range of float32"):
        trainer.step(-1e39)


@pytest.mark.parametrize("values", [[0, -(2**31) - 1], [2**31], [2**62, 2**62], [np.nan, 1e39], [1e300, 1e300]])
def test_a_step_sees_a_value_out_of_range_beside_any_other(values):
    with pytest.raises(ValueError, match="beyond the range"):
        WAYS_IN["step"](np.array(values))


ROWS = np.array([[0.5, 1, 0], [2, 0, 1], [0, 1, 0], [4, 0, 1]])
FRAME = pd.get_dummies(pd.DataFrame({"size": ROWS[:, 0], "kind": list("abab")}, index=[3, 2, 1, 0]))
TABLES = {
    "dummies": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "objects": FRAME.to_numpy(),
    "csr": scipy.sparse.csr_matrix(ROWS),
    "csc": scipy.sparse.csc_array(ROWS),
    "coo": scipy.sparse.coo_matrix(ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_and_sparse_matrices_give_dense_numbers(name):
    batches = list(sn.DataLoader(TABLES[name], batch_size=3))
    assert (np.concatenate(batches).tolist(), type(batches[0]), batches[0].dtype) == (ROWS.tolist(), np.ndarray, float)
    assert train(sn.DataLoader(TABLES[name], batch_size=2)) == [4.5, 6]
    assert train([TABLES[name]]) == [10.5]


@pytest.mark.slow
def test_a_sparse_jax_matrix_is_cut_into_rows():
    assert next(
        iter(sn.DataLoader(BCOO((jnp.array([5.0, 7]), jnp.array([[1, 0], [2, 1]])), shape=(3, 2)), batch_size=2))
    ).tolist() == [[0, 0], [5, 0]]


def test_dummies_alone_serve_as_inputs_and_as_targets():
    dummies, layer = pd.get_dummies(pd.Series(list("abab"))), sn.Dense(2, 2)

    def loss(model, x, y):
        return sn.losses.logit_crossentropy(model(x), y) + sn.losses.mse(model(x), y)

    found, expected = (sn.evaluate(loss, layer, sn.DataLoader(x, x)) for x in (dummies, ROWS[:, 1:]))
    assert found == pytest.approx(expected)


def test_a_series_in_a_dict_is_read_by_position_and_not_by_label():
    (batch,) = sn.DataLoader({"size": FRAME["size"], "row": np.arange(4)}, shuffle=True)
    assert batch["size"].tolist() == ROWS[batch["row"], 0].tolist()


@pytest.mark.parametrize(
    ("column", "words"),
    [(["1", "2"], "text"), (pd.array([True, None]), "missing values"), (pd.to_datetime(["2024", "2025"]), "objects")],
)
def test_what_is_not_a_number_is_named(column, words):
    with pytest.raises(TypeError, match=f"must hold numbers.*{words}"):
        train(sn.DataLoader(pd.DataFrame({"x": [1.0, 2.0], "y": column})))
