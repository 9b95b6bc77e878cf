"""Which tensors of a state dict stand for which arrays of a model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sennit.core.traversal import Flat
from sennit.files.pytorch.axes import Reordering, reorderings
from sennit.files.pytorch.flattening import feature_orders
from sennit.files.pytorch.parts import Part, parameter_at
from sennit.layers.attention import MultiHeadAttention
from sennit.layers.cells import GRUCell, LSTMCell, RNNCell
from sennit.layers.dense import Dense
from sennit.layers.dropout import Dropout
from sennit.layers.normalisation import BatchNorm, InstanceNorm
from sennit.layers.recurrent import GRU, LSTM, RNN

Conversion: TypeAlias = Callable[..., Sequence[np.ndarray]]


def _unchanged(*arrays: np.ndarray) -> Sequence[np.ndarray]:
    return arrays


class Counterpart(NamedTuple):
    """Some arrays of a model, and the tensors that PyTorch has in their place. Most have one of each.

    The conversions only join and divide. They see every array with its axes in PyTorch's order.
    """

    paths: Sequence[str]
    names: Sequence[str]
    to_tensors: Conversion = _unchanged
    to_arrays: Conversion = _unchanged


class Correspondence:
    """All the counterparts of a model, and the conversion of each with its reordering of axes."""

    def __init__(self, flat: Flat, channels: Mapping[str, int]) -> None:
        self._flat = flat
        self._orders = (feature_orders(flat, channels), reorderings(flat.layout))
        self.counterparts = _counterparts(flat)
        self.names = [name for counterpart in self.counterparts for name in counterpart.names]
        for name, count in Counter(self.names).items():
            if count > 1:
                raise ValueError(f"{count} arrays of the model would have the name {name!r} in a state dict.")

    def tensors(self, counterpart: Counterpart, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """PyTorch's tensors for the model's arrays at `counterpart.paths`."""
        reordered = []
        for path, array in zip(counterpart.paths, arrays):
            for order in self._orders_at(path):
                array = order.to_torch(array)
            reordered.append(array)
        return counterpart.to_tensors(*reordered)

    def arrays(self, counterpart: Counterpart, tensors: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The inverse of `tensors`."""
        reordered = []
        for path, array in zip(counterpart.paths, counterpart.to_arrays(*tensors)):
            for order in reversed(self._orders_at(path)):
                array = order.from_torch(array)
            reordered.append(array)
        return reordered

    def shapes(self, counterpart: Counterpart) -> list[tuple[int, ...]]:
        """The shapes that PyTorch's tensors must have."""
        blanks = [np.zeros(parameter_at(self._flat, path).shape, bool) for path in counterpart.paths]
        return [tensor.shape for tensor in self.tensors(counterpart, blanks)]

    def _orders_at(self, path: str) -> list[Reordering]:
        return [orders[path] for orders in self._orders if path in orders]


def _counterparts(flat: Flat) -> list[Counterpart]:
    """A layer claims the arrays that PyTorch names or groups differently. Any other array keeps its name."""
    counterparts = []
    claimed: set[str] = set()
    for part in Part(flat.layout.root).descend():
        for counterpart in _claims(part, flat):
            if claimed.isdisjoint(counterpart.paths):
                counterparts.append(counterpart)
                claimed.update(counterpart.paths)
    return counterparts


def _claims(part: Part, flat: Flat) -> Iterator[Counterpart]:
    children = part.children()
    if part.is_array:
        yield Counterpart([part.path], [part.name])
    elif part.is_a(RNN | LSTM | GRU):
        yield from _of_cell(children["cell"], "_l0")
    elif part.is_a(RNNCell | LSTMCell | GRUCell):
        yield from _of_cell(part, "")
    elif part.is_a(MultiHeadAttention):
        yield from _of_attention(part, flat)
    elif part.is_a(Dropout):
        yield Counterpart([children["random_state"].path], [], to_tensors=lambda state: [])
    elif part.is_a(BatchNorm | InstanceNorm) and children["running_mean"].is_array:
        yield Counterpart([], [part.below("num_batches_tracked")], to_tensors=lambda: [np.zeros((), np.int64)])


def _of_cell(cell: Part, suffix: str) -> Iterator[Counterpart]:
    paths = {field: child.path for field, child in cell.children().items() if child.is_array}
    yield Counterpart([paths["input_weight"]], [cell.below(f"weight_ih{suffix}")])
    yield Counterpart([paths["hidden_weight"]], [cell.below(f"weight_hh{suffix}")])
    if "bias" not in paths:
        return
    names = [cell.below(f"bias_ih{suffix}"), cell.below(f"bias_hh{suffix}")]
    if "hidden_bias" in paths:
        yield Counterpart([paths["bias"], paths["hidden_bias"]], names, _gru_biases_to_tensors, _gru_biases_to_arrays)
    elif not cell.is_a(GRUCell):
        yield Counterpart([paths["bias"]], names, lambda bias: [bias, np.zeros_like(bias)], lambda ih, hh: [ih + hh])


def _gru_biases_to_tensors(bias: np.ndarray, hidden_bias: np.ndarray) -> Sequence[np.ndarray]:
    zeros = np.zeros_like(hidden_bias)
    return [bias, np.concatenate([zeros, zeros, hidden_bias])]


def _gru_biases_to_arrays(bias_ih: np.ndarray, bias_hh: np.ndarray) -> Sequence[np.ndarray]:
    """The last third of `bias_hh` lies inside the reset gate's product, so it cannot be added to the other."""
    reset, update, new = np.split(bias_hh, 3)
    return [bias_ih + np.concatenate([reset, update, np.zeros_like(new)]), new]


def _of_attention(attention: Part, flat: Flat) -> Iterator[Counterpart]:
    """As `nn.MultiheadAttention`. A layer which that cannot express stays four `Linear`s under its own names."""
    projections = [attention.children()[field] for field in ("query", "key", "value", "output")]
    if not all(projection.is_a(Dense) for projection in projections):
        return
    weights = [projection.children()["weight"].path for projection in projections]
    biases = [bias.path for projection in projections if (bias := projection.children()["bias"]).is_array]
    query, key, value, output = (parameter_at(flat, path).shape for path in weights)
    if len(biases) not in (0, 4) or len({*query, key[1], value[1], *output}) > 1:
        return

    if query == key == value:
        yield _stacked(weights[:3], attention.below("in_proj_weight"))
    else:
        for letter, path in zip("qkv", weights):
            yield Counterpart([path], [attention.below(f"{letter}_proj_weight")])
    yield Counterpart([weights[3]], [attention.below("out_proj.weight")])
    if biases:
        yield _stacked(biases[:3], attention.below("in_proj_bias"))
        yield Counterpart([biases[3]], [attention.below("out_proj.bias")])


def _stacked(paths: Sequence[str], name: str) -> Counterpart:
    return Counterpart(
        paths, [name], lambda *arrays: [np.concatenate(arrays)], lambda tensor: np.split(tensor, len(paths))
    )
