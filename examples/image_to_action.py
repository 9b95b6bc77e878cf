"""One model on two devices: from a film of a moving spot, through neurons, to where the spot will be next.

A convolutional encoder on the GPU turns each frame into voltages. At the frames' times these overwrite those of the
sensory neurons in a sparsely coupled circuit, which is solved on the CPU. A dense layer reads the solution.
Without a GPU, a second CPU device stands in for it. Needs `pip install 'sennit[ode]'`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse import BCOO

import sennit as sn

PIXELS, NEURONS, SENSORY = 10, 12, 4
FRAME_TIMES, READ_TIMES = (0.0, 1.0, 2.0), (2.5, 3.0)


class Encoder(sn.Module):
    """`(batch, frames, height, width, 1)` to `(batch, frames, SENSORY)`."""

    def __init__(self):
        self.frame = sn.Chain(
            sn.Conv((3, 3), 1, 4, jax.nn.relu), sn.MaxPool(2), sn.flatten, sn.Dense(64, SENSORY, jnp.tanh)
        )

    def __call__(self, films):
        return self.frame(films.reshape(-1, *films.shape[2:])).reshape(*films.shape[:2], SENSORY)


class Neurons(sn.Module):
    """Morris-Lecar neurons with graded synapses, in units of about 100 mV. The state is voltages, then gates."""

    def __init__(self, rng, fan_in=4):
        pairs = [(source, n) for n in range(NEURONS) for source in rng.choice(NEURONS, fan_in, replace=False)]
        strengths = jnp.asarray(rng.uniform(0.2, 1.0, len(pairs)))
        coupling = BCOO((strengths, jnp.array(pairs)), shape=(NEURONS, NEURONS))
        self.synapses = sn.Dense.from_weights(sn.Param(coupling), bias=False, activation=jnp.abs)
        self.reversal = sn.Param(jnp.asarray(rng.choice([-0.8, 0.8], NEURONS)))

    def __call__(self, state):
        v, gate = jnp.split(state, 2)
        leak = 0.5 * (-0.5 - v)
        calcium = 0.5 * jax.nn.sigmoid((v + 0.01) / 0.15) * (1 - v)
        potassium = 2 * gate * (-0.7 - v)
        synaptic = self.synapses(jax.nn.sigmoid(4 * v)) * (self.reversal - v)
        gating = 0.3 * (jax.nn.sigmoid((v - 0.1) / 0.15) - gate)
        return jnp.concatenate([leak + calcium + potassium + synaptic, gating])


def build(encoder_device, rng):
    rest = sn.State(jnp.repeat(jnp.array([-0.5, 0.0]), NEURONS))
    circuit = sn.ODE(
        Neurons(rng), READ_TIMES, initial=rest, input_times=FRAME_TIMES, input_indices=range(SENSORY), solver="bosh3"
    )
    return sn.Chain(
        encoder=sn.to(Encoder(), encoder_device),
        move=sn.cpu,
        circuit=sn.cpu(circuit),
        flatten=sn.flatten,
        decoder=sn.cpu(sn.Dense(len(READ_TIMES) * 2 * NEURONS, 2)),
    )


def moving_spots(count, rng):
    """Films of a spot that moves in a straight line, and its position one frame after each film ends."""
    start, velocity = rng.uniform(-0.5, 0.5, (count, 1, 2)), rng.uniform(-0.15, 0.15, (count, 1, 2))
    path = start + velocity * np.arange(len(FRAME_TIMES) + 1)[:, None]
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, PIXELS)] * 2), -1)
    films = np.exp(-10 * np.sum((grid - path[:, :-1, None, None]) ** 2, -1, keepdims=True))
    return films.astype(np.float32), path[:, -1].astype(np.float32)


def loss(model, films, actions):
    return sn.losses.mse(model(films), actions)


def main(steps=300):
    """Return the result of training, which has `.model` and `.losses`."""
    sn.seed(0)
    rng = np.random.default_rng(0)
    device = jax.devices()[0] if jax.default_backend() == "gpu" else jax.devices("cpu")[-1]
    films, actions = moving_spots(1024, rng)
    batches = sn.DataLoader(films, actions, batch_size=16, shuffle=True)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))
    result = sn.train(loss, build(device, rng), batches, optimizer, steps=steps)

    first, last = result.losses[0], np.mean(result.losses[-10:])
    print(f"Encoder on {device}, neurons and decoder on {jax.devices('cpu')[0]}")
    print(f"Loss {first:.4f} at first and {last:.4f} at last. Ignoring the films gives {actions.var(0).mean():.4f}")
    return result


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    main()
