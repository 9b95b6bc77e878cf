"""What makes a short run on activations good: its batches, its first weights, and the mean of its last ones."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import sennit as sn
from sennit.unsup.fit import row_samples
from sennit.unsup.fit.autoencoder_recipes import filters_and_atoms, keep_average
from sennit.unsup.fit.settings import Settings
from tests.unsup.fit.samples import chosen, dataset_of, planted_rows


def test_batches_mix_half_precision_files_that_are_many_windows_long(tmp_path, monkeypatch):
    monkeypatch.setattr(row_samples, "_WIDE_WINDOW_VALUES", 3 * 1024)
    places = np.stack(np.indices((16, 32, 16)), axis=-1)  # Each row holds its file, its sequence and its position.
    for number in range(0, 16, 2):
        np.save(tmp_path / f"{number:02}.npy", places[number].astype(np.float16))
        save_file({"x": places[number + 1].astype(jnp.bfloat16)}, tmp_path / f"{number + 1:02}.safetensors")
    dataset = dataset_of(tmp_path, rows=True)
    settings = Settings(model="topk", data=[], seed=0, steps=1, atoms=1, lam=0, batch_size=64, rate=1, whiten=False)
    batches = list(dataset.loader(settings))
    assert len(dataset.training) > 7 * dataset.window
    assert len(np.unique(np.concatenate(batches), axis=0)) == 64 * len(batches)
    # 64 rows drawn from all of the data would come from 15.7 files and 60 sequences.
    assert np.mean([len(np.unique(batch[:, 0])) for batch in batches]) > 15
    assert np.mean([len(np.unique(batch[:, :2], axis=0)) for batch in batches]) > 52


def test_a_first_unit_ignores_what_all_samples_share_and_gives_its_own_samples_target():
    x = planted_rows(500)
    x[:, 0] *= 100
    x /= x.std()
    filters, atoms = filters_and_atoms(x, np.sign(x[:, :1]), 500, seed=0)
    np.testing.assert_array_max_ulp(np.sort(atoms[:, 0]), np.sort(np.sign(x[:, 0])), 2)
    assert np.mean(np.sign(filters[:, 0]) == np.sign(atoms[:, 0])) > 0.9
    _, sought = filters_and_atoms(x, x, 500, seed=0)
    np.testing.assert_allclose((filters * sought).sum(1), 0.5, rtol=1e-4)
    shared_in_filters, shared_in_samples = (np.abs(a[:, 0]).sum() / np.abs(a).sum() for a in (filters, sought))
    assert shared_in_filters < shared_in_samples / 2


def test_more_units_than_samples_all_differ_even_if_some_samples_are_zero():
    x = np.float32([[0, 0, 0], [1, 2, 3], [-1, -2, -3]])
    filters, atoms = filters_and_atoms(x, x, 20, seed=0)
    np.testing.assert_allclose(np.linalg.norm(atoms, axis=1), 1, rtol=1e-5)
    assert (np.isfinite(filters).all(), len(np.unique(atoms, axis=0))) == (True, 20)


def test_tokens_get_more_atoms_than_features_and_few_active_ones():
    x = np.zeros((4, 768))
    found = [chosen(x, model="topk", **given)[1] for given in ({}, {"rows": True}, {"rows": True, "atoms": 64})]
    assert [(settings.atoms, settings.k) for settings in found] == [(256, 16), (3072, 32), (64, 4)]


def test_the_mean_of_the_weights_by_hand():
    optimizer, weight = optax.chain(optax.sgd(1.0), keep_average()), jnp.array(5.0)
    state = optimizer.init(weight)
    for _ in range(3):
        update, state = optimizer.update(jnp.array(1.0), state, weight)
        weight += update
    # The weights 4, 3 and 2 count as 1, 9 and 45.
    np.testing.assert_allclose([weight, state[-1].params], [2, (4 + 27 + 90) / 55], rtol=1e-6)


@pytest.mark.parametrize("model", ["topk", pytest.param("tied", marks=pytest.mark.slow)])
def test_bfloat16_changes_the_steps_a_little_and_leaves_an_ordinary_model(model):
    options = {"atoms": 32, "steps": 30, "lam": 0.1}
    full, half = (sn.unsup.fit(planted_rows(300), model, precision=p, **options) for p in ("f32", "bf16"))
    assert half.settings["precision"] == "bf16"
    assert 0 < abs(half.losses[0] / full.losses[0] - 1) < 0.01
    assert half.metrics["variance_explained"] == pytest.approx(full.metrics["variance_explained"], abs=0.002)
    assert (type(half.model.model.encoder), half.model.model.encoder.weight.dtype) == (sn.Dense, np.float32)
    assert sn.ties(half.model) == sn.ties(full.model)


def test_a_precision_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="f32 or bf16, not 'fp8'"):
        sn.unsup.fit(planted_rows(300), "topk", precision="fp8")
    with pytest.raises(ValueError, match="`precision=` is for"):
        sn.unsup.fit(planted_rows(300), "psd", precision="bf16")
