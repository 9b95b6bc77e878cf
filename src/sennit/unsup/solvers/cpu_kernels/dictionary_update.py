"""The dictionary update of online dictionary learning."""

import numpy as np

from sennit.cpu.compiling import kernel


@kernel
def accumulate(x: np.ndarray, codes: np.ndarray, code_products: np.ndarray, data_products: np.ndarray) -> None:
    """Add ZᵀZ and ZᵀX, touching only the codes that are not zero."""
    active = np.empty(codes.shape[1], np.uintp)
    for sample in range(len(x)):
        z, count = codes[sample], 0
        for k in range(len(z)):
            active[count] = k
            count += z[k] != 0
        for k in active[:count]:
            code = z[k]
            for j in active[:count]:
                code_products[k, j] += code * z[j]
            for feature in range(x.shape[1]):
                data_products[k, feature] += code * x[sample, feature]


@kernel
def refit(atoms: np.ndarray, code_products: np.ndarray, data_products: np.ndarray, nonnegative: bool) -> None:
    """Give each used atom in turn the unit direction that fits best while the others stay as they are."""
    direction = np.empty(atoms.shape[1], atoms.dtype)
    for k in range(len(atoms)):
        direction[:] = data_products[k]
        for j in range(len(atoms)):
            weight = code_products[k, j]
            if j != k and weight != 0:
                for feature in range(len(direction)):
                    direction[feature] -= weight * atoms[j, feature]
        if nonnegative:
            for feature in range(len(direction)):
                direction[feature] = max(direction[feature], 0)
        length = np.sqrt(np.sum(direction.astype(np.float64) ** 2))
        if length > 0:
            atoms[k] = direction / length
