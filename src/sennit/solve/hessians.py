"""The Hessian on the flat vector, and its products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sennit.core.param import as_array
from sennit.core.paths import Where
from sennit.core.types import ArrayInput, PyTree
from sennit.devices.staging import staged
from sennit.solve.objective import Objective


def hessian(loss: Callable[..., Any], model: PyTree, *args: Any, where: Where = None) -> jax.Array:
    """The Hessian Hᵢⱼ = ∂²loss / ∂vᵢ∂vⱼ, where v is the vector of `destructure(model)`. Products use full precision.

    Args:
        loss: `loss(model, *args)`, which returns one real number.
        model: Any model.
        *args: Passed to the loss.
        where: Only these paths.

    Returns:
        `(n, n)`. For a complex vector it is `(2n, 2n)`: the real parts, then the imaginary parts.

    Example:
        >>> sn.hessian(lambda m: jnp.sum(m["w"] ** 2), {"w": jnp.array([1.0, 2.0])}).tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    objective = Objective(loss, model, args, where)
    return staged(objective.hessian)(objective.start, objective.data)


def hvp(loss: Callable[..., Any], model: PyTree, vector: ArrayInput, *args: Any, where: Where = None) -> jax.Array:
    """`hessian(loss, model, *args) @ vector`, at the cost of a few gradients.

    Args:
        loss: `loss(model, *args)`, which returns one real number.
        model: Any model.
        vector: A real vector `(n,)`.
        *args: Passed to the loss.
        where: Only these paths.

    Returns:
        `(n,)`, on the model's device.
    """
    objective = Objective(loss, model, args, where)
    direction = as_array(vector)
    if direction.shape != objective.start.shape or jnp.iscomplexobj(direction):
        raise ValueError(f"hvp needs a real vector of length {len(objective.start)}, got shape {direction.shape}.")
    return objective.product(objective.start, objective.like_start(direction), objective.data)
