import jax.numpy as jnp
import optax
import pytest

import sennit as sn


def test_one_checkpoint_cannot_serve_several_models(tmp_path):
    models = [sn.unsup.AutoEncoder(sn.Dense(2, 2)) for _ in range(2)]
    checkpoint = sn.Checkpoint(tmp_path / "run.safetensors", resume=True)
    with pytest.raises(ValueError, match="a file of its own"):
        sn.unsup.train_stack(models, [jnp.eye(2)], optax.sgd(0.1), callbacks=[checkpoint])
