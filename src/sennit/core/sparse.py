"""The fixed pattern of a sparse parameter. It lives in the layout, so only the values are leaves."""

import sys
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from sennit.core.arrays import committed_device, is_traced
from sennit.core.views import View, view_shape

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


def is_sparse(value: object) -> bool:
    """Whether it is a `BCOO` matrix. None can exist until its module has been imported."""
    return isinstance(value, getattr(sys.modules.get("jax.experimental.sparse"), "BCOO", ()))


class Pattern:
    """The positions of the stored values, as an `(entries, rank)` matrix, and the dense shape."""

    def __init__(self, indices: ArrayLike, shape: tuple[int, ...]) -> None:
        self.indices = np.array(indices, np.int32)
        self.indices.flags.writeable = False
        self.shape = tuple(int(length) for length in shape)
        self._key = (self.shape, self.indices.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def viewed(self, view: View) -> "Pattern":
        """Where the same values, in the same order, lie after a view."""
        if not view:
            return self
        indices, shape = self.indices, self.shape
        # BCOO pads with entries past the edge, and those must stay past it.
        padding = (indices >= shape).any(axis=1, keepdims=True)
        for step in view:
            axes, new_shape = list(step.argument), view_shape(shape, (step,))
            if step.name == "transpose":
                indices = indices[:, axes]
            elif step.name == "reshape":
                offsets = np.ravel_multi_index(tuple(indices.T), shape, mode="clip")
                indices = np.stack(np.unravel_index(offsets, new_shape), axis=1)
            else:
                indices = indices.copy()
                indices[:, axes] = np.array(shape)[axes] - 1 - indices[:, axes]
            shape = new_shape
        return Pattern(np.where(padding, shape, indices), shape)

    def matrix(self, values: jax.Array) -> "BCOO":
        from jax.experimental.sparse import BCOO

        with jax.ensure_compile_time_eval():
            device = None if is_traced(values) else committed_device(values)
            indices = jnp.asarray(self.indices, device=device)
        stack = values.shape[:-1]
        return BCOO((values, indices.reshape((1,) * len(stack) + indices.shape)), shape=stack + self.shape)


def split_sparse(matrix: "BCOO") -> tuple[jax.Array, Pattern]:
    if matrix.n_batch or matrix.n_dense:
        raise ValueError(
            "A sparse parameter must have no batch or dense axes. "
            "Convert it with matrix.update_layout(n_batch=0, n_dense=0)."
        )
    if is_traced(matrix.indices):
        raise TypeError(
            "The pattern of a sparse parameter must be known outside jit. "
            "Wrap the matrix in sn.Param before passing it in."
        )
    return matrix.data, Pattern(matrix.indices, matrix.shape)
