"""Operators: the linear maps from codes to signals."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sennit.core.types import ArrayInput
from sennit.layers.conv_primitive import correlate, correlate_adjoint
from sennit.layers.conv_xla import Geometry
from sennit.unsup.solvers.arguments import owned_array
from sennit.unsup.solvers.pytrees import ArrayHolder

# The power iteration approaches a norm from below, so its result is raised by a margin.
_POWER_ITERATIONS, _MARGIN = 50, 1.03
# With this many squarings, the bound on the norm of a matrix of rank r is at most r^(1/256) times too large.
_SQUARINGS = 6


class Operator(ArrayHolder):
    """A linear map D from a batch of codes to a batch of signals. `lasso` takes one in place of a dictionary.

    Subclass it for a map that is quicker to apply than to store, and write `apply` and `adjoint` in `jax.numpy`.
    Arrays that are stored as attributes move with the problem, and can be differentiated.

    Example:
        >>> class Steps(sn.unsup.Operator):
        ...     def apply(self, codes):
        ...         return jnp.cumsum(codes, axis=1)
        ...
        ...     def adjoint(self, signals):
        ...         return jax.lax.cumsum(signals, axis=1, reverse=True)
        >>> sn.unsup.lasso(jnp.array([[0.0, 0.0, 3.0, 3.0]]), Steps(), 1.0, tol=1e-8).round(2).tolist()
        [[0.0, 0.0, 2.5, 0.0]]
    """

    @abc.abstractmethod
    def apply(self, codes: Array) -> Array:
        """D codes.

        Args:
            codes: `(samples, ...)`.

        Returns:
            The signals that they stand for, `(samples, ...)`.
        """

    @abc.abstractmethod
    def adjoint(self, signals: Array) -> Array:
        """Dᵀ signals: the product of each signal with each atom.

        Args:
            signals: `(samples, ...)`.

        Returns:
            An array of the shape of their codes.
        """

    def gram(self, codes: Array) -> Array:
        """DᵀD codes.

        Args:
            codes: `(samples, ...)`.

        Returns:
            An array of the same shape.
        """
        return self.adjoint(self.apply(codes))

    def norm(self, shape: Sequence[int]) -> Array:
        """The most by which D lengthens a code, or a little more. It sets FISTA's step.

        By default it is estimated by the power iteration on `gram`.

        Args:
            shape: The shape of one signal.

        Returns:
            A scalar.
        """

        def normalised(codes: Array) -> Array:
            largest = jnp.abs(codes).max()
            return codes / jnp.where(largest > 0, largest, 1)

        codes = normalised(self.adjoint(jax.random.normal(jax.random.key(0), (1, *shape))))
        codes = jax.lax.fori_loop(0, _POWER_ITERATIONS, lambda _, codes: normalised(self.gram(codes)), codes)
        return _MARGIN * jnp.linalg.norm(self.apply(codes)) / jnp.maximum(jnp.linalg.norm(codes), 1)

    def _code_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the codes for a batch of signals of this shape."""
        return jax.eval_shape(lambda: self.adjoint(jnp.zeros(shape))).shape


class DenseOperator(Operator):
    """The map z ↦ zD of a dictionary.

    Args:
        atoms: The dictionary D, `(atoms, features)`.

    Example:
        >>> sn.unsup.DenseOperator([[1.0, 2.0]]).apply(jnp.array([[3.0]])).tolist()
        [[3.0, 6.0]]
    """

    def __init__(self, atoms: ArrayInput) -> None:
        self.atoms = owned_array(atoms, "the dictionary")
        if self.atoms.ndim != 2 or not self.atoms.size:
            raise ValueError(f"A dictionary must have the shape (atoms, features), got {self.atoms.shape}.")

    def apply(self, codes: Array) -> Array:
        """Codes `(samples, atoms)` to signals `(samples, features)`."""
        return jnp.matmul(codes, self.atoms)

    def adjoint(self, signals: Array) -> Array:
        """Signals `(samples, features)` to `(samples, atoms)`."""
        return jnp.matmul(signals, self.atoms.T)

    def norm(self, shape: Sequence[int]) -> Array:
        """A close upper bound on the largest singular value of the dictionary."""
        return _norm_bound(jnp.asarray(self.atoms))

    def _code_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[1:] != self.atoms.shape[1:]:
            raise ValueError(f"A dictionary of shape {self.atoms.shape} does not fit samples of shape {shape}.")
        return shape[0], len(self.atoms)

    def _squared_lengths(self) -> Array:
        return jnp.square(self.atoms).sum(1)

    def _divided(self, lengths: Array) -> "DenseOperator":
        return jax.tree.map(lambda atoms: atoms / lengths.reshape(-1, 1), self)


class ConvOperator(Operator):
    """The map of a bank of filters, for signals, images or volumes.

    The code at `[*position, k]` adds filter `k` to the signal, with its first corner at `position`.

    Args:
        atoms: The filters, `(*size, channels, atoms)`, with one to three entries in `size`.
        boundary: With `"valid"`, filters lie wholly inside the signal, so an axis of length n has n − size + 1
            positions. With `"circular"` they wrap around, and it has n.

    Example:
        >>> operator = sn.unsup.ConvOperator(jnp.array([1.0, 2.0]).reshape(2, 1, 1))
        >>> operator.apply(jnp.array([1.0, 0.0, -1.0]).reshape(1, 3, 1)).ravel().tolist()
        [1.0, 2.0, -1.0, -2.0]
    """

    def __init__(self, atoms: ArrayInput, boundary: str = "valid") -> None:
        if boundary not in ("valid", "circular"):
            raise ValueError(f"boundary must be 'valid' or 'circular', not {boundary!r}.")
        self.atoms = owned_array(atoms, "the filters")
        self.boundary = boundary
        if not 3 <= self.atoms.ndim <= 5 or not self.atoms.size:
            raise ValueError(
                f"Filters must have the shape (*size, channels, atoms), with 1 to 3 sizes, got {self.atoms.shape}."
            )

    def apply(self, codes: Array) -> Array:
        """Codes `(samples, *positions, atoms)` to signals `(samples, *lengths, channels)`."""
        if self.boundary == "valid":
            lengths = tuple(count + taps - 1 for count, taps in zip(codes.shape[1:-1], self._size))
            return correlate_adjoint(codes, jnp.asarray(self.atoms), self._geometry, lengths)
        signals = jnp.zeros((*codes.shape[:-1], self.atoms.shape[-2]), jnp.result_type(codes, self.atoms))
        _, transpose = jax.vjp(self._correlate, signals)
        return transpose(codes.astype(signals.dtype))[0]

    def adjoint(self, signals: Array) -> Array:
        """Signals `(samples, *lengths, channels)` to `(samples, *positions, atoms)`."""
        return self._correlate(signals)

    def norm(self, shape: Sequence[int]) -> Array:
        """A close upper bound on the norm of the circular map, of which the valid one is a part."""
        return _norm_bound(self._spectra(shape[:-1]))

    @property
    def _size(self) -> tuple[int, ...]:
        return self.atoms.shape[:-2]

    @property
    def _geometry(self) -> Geometry:
        rank = len(self._size)
        return Geometry(stride=(1,) * rank, pads=((0, 0),) * rank, dilation=(1,) * rank)

    def _correlate(self, signals: Array) -> Array:
        if self.boundary == "circular":
            signals = jnp.pad(signals, [(0, 0), *((0, taps - 1) for taps in self._size), (0, 0)], mode="wrap")
        return correlate(signals, jnp.asarray(self.atoms), self._geometry)

    def _spectra(self, lengths: Sequence[int]) -> Array:
        """The circular map at each frequency, `(*frequencies, channels, atoms)`."""
        return jnp.fft.rfftn(self.atoms, lengths, axes=range(len(lengths)))

    def _code_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *size, channels, count = self.atoms.shape
        if len(shape) != self.atoms.ndim or shape[-1] != channels:
            raise ValueError(
                "conv_lasso needs signals (n, t, c), images (n, h, w, c) or volumes (n, d, h, w, c), and filters "
                f"(*size, c, atoms) with as many axes. Got {shape} and {self.atoms.shape}."
            )
        lengths = shape[1:-1]
        if any(length < taps for length, taps in zip(lengths, size)):
            raise ValueError(f"The samples, {lengths}, are smaller than the filters, {self._size}.")
        if self.boundary == "circular":
            return shape[0], *lengths, count
        return shape[0], *(length - taps + 1 for length, taps in zip(lengths, size)), count

    def _squared_lengths(self) -> Array:
        return jnp.square(self.atoms).reshape(-1, self.atoms.shape[-1]).sum(0)

    def _divided(self, lengths: Array) -> "ConvOperator":
        return jax.tree.map(lambda atoms: atoms / lengths, self)


def _norm_bound(matrices: Array) -> Array:
    """An upper bound on the largest singular value in a stack of matrices, from products alone.

    The Frobenius norm of a Gram matrix bounds its largest eigenvalue, and does so ever more closely as the matrix is
    squared. An eigensolver would make every training step on a GPU wait for the host.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mT
    if matrices.shape[-2] == 1:
        return jnp.linalg.norm(matrices, axis=-1).max()
    power = jnp.matmul(matrices, matrices.mT.conj(), precision="highest")
    bound = jnp.ones((), power.real.dtype)
    for squarings in range(_SQUARINGS + 1):
        if squarings:
            power = jnp.matmul(power, power, precision="highest")
        size = jnp.linalg.norm(power, axis=(-2, -1)).max()
        bound *= size ** (0.5**squarings)
        power /= jnp.where(size > 0, size, 1)
    return jnp.sqrt(bound)
