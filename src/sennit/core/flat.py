"""A model's trainable values as one vector, and the way back."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import as_jax_array, concrete, first_device, is_array, is_traced, snapshot
from sennit.core.cell import Cell
from sennit.core.layout import Layout, Site, descend
from sennit.core.maps import Merge, merged_values
from sennit.core.packing import join_arrays, real_if, splitter
from sennit.core.param import value_of
from sennit.core.paths import Where
from sennit.core.surgery import find
from sennit.core.traversal import Builder, flatten, unflatten
from sennit.core.types import ArrayInput, PyTree
from sennit.core.views import apply_view, invert, view_shape


def destructure(tree: PyTree, where: Where = None) -> tuple[jax.Array, "Rebuild"]:
    """Flatten the trainable values of any model to one vector, in which a tie stands once.

    Both directions can be differentiated to any order.

    Args:
        tree: Any model.
        where: A path prefix, a list of them, or a predicate on the path. By default, all.

    Returns:
        The vector `(n,)`, in the promoted dtype and on the first parameter's device, and the `Rebuild` that turns
        such a vector back into a model.

    Example:
        >>> s = jnp.array([7.0, 7.0])
        >>> vector, rebuild = sn.destructure({"x": s, "y": jnp.array([3.0, 4.0]), "z": s})
        >>> vector.tolist(), rebuild.slices["y"]
        ([7.0, 7.0, 3.0, 4.0], slice(2, 4, None))
    """
    flat = flatten(tree)
    rebuild = Rebuild(flat.lent_layout(), flat.arrays, flat.layout.trainable(where))
    return rebuild._join(list(rebuild._originals), rebuild._is_spread), rebuild


class Rebuild:
    """Turns a vector back into a model, and names the parts of the vector. `destructure` makes one."""

    def __init__(self, layout: Layout, arrays: list[Any], indices: list[int]) -> None:
        """`indices` are the slots in the vector. A parameter's place among them is called its number."""
        self._layout = layout
        self._arrays = arrays
        self._indices = indices
        self._originals = [arrays[index] for index in indices]
        if any(issubclass(kind, np.ndarray | np.generic) for kind in set(map(type, arrays))):
            self._arrays = [snapshot(array) if isinstance(array, np.ndarray) else array for array in arrays]
            self._originals = [as_jax_array(arrays[index], layout.paths[index]) for index in indices]
        through_views = layout.shown_through_views
        self._viewed = [(number, layout.view(i)) for number, i in enumerate(indices) if i in through_views]

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the vector."""
        return jnp.result_type(*set(self._dtypes) or [float])

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self._starts[-1]

    @functools.cached_property
    def slices(self) -> Mapping[str, slice]:
        """Where each parameter lies in the vector, by the paths of `params`."""
        paths = (self._layout.paths[index] for index in self._indices)
        return MappingProxyType(dict(zip(paths, map(slice, self._starts, self._starts[1:]))))

    def __call__(self, vector: ArrayInput) -> PyTree:
        """Build the model that a vector stands for.

        Args:
            vector: A JAX or NumPy vector `(size,)`.

        Returns:
            The model with these values, each parameter in its own dtype and on its own device.
        """
        values = self._checked(vector)
        if isinstance(values, np.ndarray):
            values = jnp.asarray(snapshot(values))  # A solver may write into its vector again.
        known = concrete(values)
        if known is not None and (known.committed or self._placement):
            values = jax.device_put(values, self._placement or next(iter(self._homes), None))
        pieces = self._split(values)
        for number, view in self._viewed:
            pieces[number] = apply_view(pieces[number], invert(view))
        if self._is_spread:
            pieces = list(map(jax.device_put, pieces, self._homes))
        arrays = list(self._arrays)
        for index, piece in zip(self._indices, pieces):
            arrays[index] = piece
        return unflatten(self._layout, arrays)

    def flatten(self, other: PyTree, *, merge: Merge = None) -> jax.Array:
        """Lay out another tree of the same shape, such as a gradient, as the vector is.

        Args:
            other: The tree, in which None counts as zeros.
            merge: As for `fmap`.

        Returns:
            A vector `(size,)`.
        """
        values = merged_values(self._layout, other, self._indices, merge)
        arrays = []
        for number, (index, value) in enumerate(zip(self._indices, values)):
            view = self._layout.view(index)
            shape = view_shape(self._shapes[number], view)
            if isinstance(value, np.ndarray):
                value = snapshot(value)  # JAX may read it later, when the caller has written to it again.
            value = jnp.zeros(shape, self._dtypes[number]) if value is None else jnp.asarray(value)
            if value.shape != shape:
                raise ValueError(f"{self._layout.paths[index]} should have shape {shape}, but has {value.shape}.")
            arrays.append(apply_view(value, invert(view)))
        return self._join(arrays, self._placement is not None or _lie_apart(arrays + self._originals))

    def get(self, vector: Any, path: str) -> PyTree:
        """Read one part of a vector, without rebuilding the rest.

        Args:
            vector: A JAX or NumPy vector `(size,)`.
            path: The path of a parameter or a sub-tree.

        Returns:
            An array in the parameter's shape, or the sub-tree. Values keep the vector's precision, and a NumPy vector
            gives NumPy arrays.

        Example:
            >>> vector, rebuild = sn.destructure(sn.Chain(sn.Dense(2, 3), sn.Dense(3, 1)))
            >>> rebuild.get(rebuild.set(vector, "layers[0].bias", 5.0), "layers[0].bias").tolist()
            [5.0, 5.0, 5.0]
        """
        vector = self._checked(vector)
        path, node = find(self._layout, path)
        if isinstance(node, Site):
            return apply_view(self._stored(vector, self._number(node, path)), self._layout.view(node.slot, node))
        cells = {}
        for _, site in descend(node):
            if isinstance(site, Site):
                number = self._numbers.get(site.slot)
                array = self._arrays[site.slot] if number is None else self._stored(vector, number)
                cells[site.slot] = Cell(array, self._layout.slots[site.slot])
        return Builder(cells).build(node, path, False)  # type: ignore[arg-type]

    def set(self, vector: Any, path: str, value: PyTree) -> Any:
        """Replace one part of a vector.

        Args:
            vector: A JAX or NumPy vector `(size,)`.
            path: The path of a parameter or a sub-tree.
            value: An array in the parameter's shape, a sub-tree, or one number for every entry.

        Returns:
            A changed copy of `vector`, of the same kind.
        """
        vector = self._checked(vector)
        dtype = vector.dtype if jnp.issubdtype(vector.dtype, jnp.inexact) else self.dtype
        vector = vector.astype(dtype)
        path, node = find(self._layout, path)
        if isinstance(node, Site):
            self._number(node, path)
            if isinstance(value, list | tuple):
                value = np.asarray(value)
        part = Layout(node, self._layout.slots)
        indices = [index for index in self._indices if part.uses[index]]
        is_number = isinstance(value, int | float | complex) or (is_array(value) and value.ndim == 0)
        values = [value] * len(indices) if is_number else merged_values(part, value, indices, None)
        for index, new in zip(indices, values):
            if new is not None:
                vector = self._write(vector, index, value_of(new), part)
        return vector

    def locate(self, index: int) -> tuple[str, tuple[int, ...]]:
        """Find what an entry of the vector is.

        Args:
            index: A place in the vector.

        Returns:
            The path of its parameter, and its position within that.
        """
        if not -self.size <= operator.index(index) < self.size:
            raise IndexError(f"Index {index} is outside a vector of length {self.size}.")
        index = operator.index(index) % self.size
        number = bisect.bisect_right(self._starts, index) - 1
        slot = self._indices[number]
        shape = view_shape(self._shapes[number], self._layout.view(slot))
        return self._layout.paths[slot], tuple(map(int, np.unravel_index(index - self._starts[number], shape)))

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        return {index: number for number, index in enumerate(self._indices)}

    def _number(self, site: Site, path: str) -> int:
        if site.slot not in self._numbers:
            raise ValueError(f"{path} is not trainable, so it is not in the vector.")
        return self._numbers[site.slot]

    def _stored(self, vector: Any, number: int) -> Any:
        view = self._layout.view(self._indices[number])
        piece = real_if(vector[self._starts[number] : self._starts[number + 1]], self._dtypes[number])
        return apply_view(piece.reshape(view_shape(self._shapes[number], view)), invert(view))

    def _write(self, vector: Any, index: int, value: Any, part: Layout) -> Any:
        number, path = self._numbers[index], self._layout.paths[index]
        shape = view_shape(self._shapes[number], part.view(index))
        if np.shape(value) not in (shape, ()):
            raise ValueError(f"{path} needs a value of shape {shape}, got {np.shape(value)}.")
        if jnp.iscomplexobj(value) and not jnp.issubdtype(self._dtypes[number], jnp.complexfloating):
            raise TypeError(f"{path} is real, but the new value is complex.")
        on_host = isinstance(vector, np.ndarray) and not is_traced(value)
        shown = np.broadcast_to(value, shape) if on_host else jnp.broadcast_to(value, shape)
        stored = apply_view(shown, invert(part.view(index)))
        entries = apply_view(stored, self._layout.view(index)).ravel().astype(vector.dtype)
        if on_host:
            vector[self.slices[path]] = entries  # `set` has made a copy.
            return vector
        return jnp.asarray(vector).at[self.slices[path]].set(entries)

    def _checked(self, vector: Any) -> Any:
        if not isinstance(vector, jax.Array | np.ndarray):
            vector = jnp.asarray(vector)
        if vector.shape != (self.size,):
            found = f"length {len(vector)}" if vector.ndim == 1 else f"shape {vector.shape}"
            raise ValueError(f"The model needs a vector of length {self.size}, got {found}.")
        if vector.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError("The vector is complex, but every parameter is real.")
        return vector

    def _join(self, arrays: list[Any], must_move: bool) -> jax.Array:
        for number, view in self._viewed:
            arrays[number] = apply_view(arrays[number], view)
        if not arrays:
            return jnp.zeros(0, self.dtype)
        first = concrete(self._originals[0])
        if first is not None and must_move:
            arrays = jax.device_put(arrays, first_device(first))
        return join_arrays(arrays)

    @functools.cached_property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(operator.attrgetter("shape"), self._originals))

    @functools.cached_property
    def _dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(map(operator.attrgetter("dtype"), self._originals))

    @functools.cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(map(math.prod, self._shapes), initial=0))

    @functools.cached_property
    def _homes(self) -> list[jax.sharding.Sharding | None]:
        return [getattr(concrete(array), "sharding", None) for array in self._originals]

    @functools.cached_property
    def _is_spread(self) -> bool:
        return _lie_apart(self._originals)

    @functools.cached_property
    def _placement(self) -> jax.Device | None:
        """The first parameter's device; None if it lies unplaced on the default device."""
        first = concrete(self._originals[0]) if self._originals else None
        return first_device(first) if first is not None and first.committed else None

    @functools.cached_property
    def _split(self) -> Callable[[jax.Array], list[jax.Array]]:
        shapes = list(self._shapes)
        for number, view in self._viewed:
            shapes[number] = view_shape(shapes[number], view)
        return splitter(tuple(shapes), self._dtypes, self._placement)


def _lie_apart(arrays: list[Any]) -> bool:
    """Whether they are on several devices, as far as that is known."""
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        return False
    homes = [known.sharding for known in map(concrete, arrays) if known is not None]
    distinct = {id(home): home for home in homes}  # Arrays mostly share one object, which is slow to hash.
    return len(set().union(*(home.device_set for home in distinct.values()))) > 1
