"""First weights from the data. Random ones leave a third of the units dead after a short run on activations."""

import numpy as np

# Units that start alike fire together, so each should claim less than all of its sample.
GAIN = 0.5
_MOST_DECORRELATED_FEATURES = 4096


def filters_and_atoms(x: np.ndarray, targets: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`(count, n_in)` and `(count, n_out)`: each unit looks for one prepared sample of `x`, and gives its target."""
    rng = np.random.default_rng(seed)
    chosen = np.resize(rng.permutation(len(x)), count)
    partners = rng.integers(len(x), size=max(0, count - len(x)))
    noise_seed = rng.integers(2**32)

    def directions(rows: np.ndarray) -> np.ndarray:
        # The noise gives a direction to samples that are zero, and parts those that are equal.
        result = 0.05 * np.random.default_rng(noise_seed).standard_normal((count, rows.shape[1]), np.float32)
        result += rows[chosen]
        result[len(x) :] += rows[partners]
        return result / np.linalg.norm(result, axis=1, keepdims=True)

    sought = filters = directions(x)
    if x.shape[1] <= _MOST_DECORRELATED_FEATURES:
        # Otherwise every filter would answer mostly to the few directions in which the data varies most.
        covariance = (x.T @ x / len(x)).astype(float)
        filters = sought @ np.linalg.inv(covariance + np.eye(x.shape[1])).astype(np.float32)
    filters = GAIN * filters / np.einsum("ij,ij->i", filters, sought)[:, None]
    return filters, directions(targets)
