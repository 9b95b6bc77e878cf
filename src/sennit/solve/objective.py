"""A loss as a function of one real vector, with its second derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import committed_device, narrowed, widened
from sennit.core.flat import destructure
from sennit.core.param import as_array
from sennit.core.paths import Where
from sennit.core.types import ArrayInput, PyTree

Data = list[jax.Array | None]


class Objective:
    """`loss(model, *args)` on the model's flat vector. A complex vector is its real parts, then its imaginary parts.

    Attributes:
        start: The vector of the model that was given, in at least float32.
        epsilon: The relative rounding error of the model's own dtype.
        data: The arrays among `args`, which the methods take as an argument so that they are not compiled in.
    """

    def __init__(self, loss: Callable[..., Any], model: PyTree, args: tuple[Any, ...], where: Where) -> None:
        vector, self._rebuild = destructure(model, where)
        self._is_complex = jnp.iscomplexobj(vector)
        if self._is_complex:
            vector = jnp.concatenate([vector.real, vector.imag])
        self.start = widened(vector)
        self.epsilon = float(jnp.finfo(self._rebuild.dtype).eps)
        self._loss = loss
        leaves, self._structure = jax.tree.flatten(args)
        self._leaves = [narrowed(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        self.data: Data = [as_array(x) if isinstance(x, jax.Array | np.ndarray) else None for x in self._leaves]

    def like_start(self, vector: ArrayInput) -> jax.Array:
        """A vector in the dtype of `start`, and on its device."""
        with np.errstate(over="ignore"):
            if isinstance(vector, np.ndarray):
                vector = vector.astype(self.start.dtype)
            else:
                vector = as_array(vector).astype(self.start.dtype)
        return jax.device_put(vector, committed_device(self.start))

    def model(self, vector: jax.Array) -> PyTree:
        if self._is_complex:
            vector = jax.lax.complex(*jnp.split(vector, 2))
        return self._rebuild(vector)

    def value(self, vector: jax.Array, data: Data) -> jax.Array:
        leaves = [leaf if array is None else array for leaf, array in zip(self._leaves, data)]
        # A GPU's default products have an error of 1e-3, which hides the slopes that a line search must see.
        with jax.default_matmul_precision("highest"):
            result = self._loss(self.model(vector), *jax.tree.unflatten(self._structure, leaves))
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result[0] if has_metrics else result

    def product(self, vector: jax.Array, direction: jax.Array, data: Data) -> jax.Array:
        """The Hessian at `vector`, times `direction`."""
        # Reverse over reverse also passes through custom_vjp functions, such as ODE solvers.
        with jax.default_matmul_precision("highest"):
            _, pull_back = jax.vjp(lambda vector: jax.grad(self.value)(vector, data), vector)
            return pull_back(direction)[0]

    def hessian(self, vector: jax.Array, data: Data) -> jax.Array:
        rows = jnp.eye(len(vector), dtype=vector.dtype)
        return jax.vmap(lambda row: self.product(vector, row, data))(rows)
