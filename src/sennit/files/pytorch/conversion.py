"""`from_torch` and `to_torch`."""

from collections.abc import Mapping, Sequence

import numpy as np

from sennit.core.traversal import flatten
from sennit.core.types import Model, PyTree
from sennit.files.container import Tensors, write_tensors
from sennit.files.pytorch.counterparts import Correspondence
from sennit.files.pytorch.filling import filled
from sennit.files.pytorch.parts import parameter_at
from sennit.files.pytorch.rules import Patterns, Rules, listed, matching
from sennit.files.pytorch.state_dicts import Source, read_state_dict
from sennit.files.writing import PathLike
from sennit.layers.weights import dense_value


def from_torch(
    source: Source,
    like: Model,
    *,
    ignore: Patterns = (),
    transpose: Patterns = (),
    split: Mapping[str, Sequence[str]] | None = None,
    join: Mapping[tuple[str, ...], str] | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Patterns = (),
    channels: Mapping[str, int] | None = None,
) -> Model:
    """Fill a model with PyTorch's weights, each laid out for the layer that receives it.

    The model expects the names and shapes that `to_torch(like)` gives: `0.weight` goes to `layers[0].weight`. Where the
    source differs, the rules apply in the order below. Each takes patterns: dotted names in which `*` stands for any
    text without a dot, and which match all names below them too. A tie is filled from any one of its sites.

    Args:
        source: A state dict, a safetensors file, or a Hugging Face folder, sharded or not. Files need no PyTorch, and
            no pickle is ever loaded.
        like: The model to fill. It supplies classes, settings, ties, dtypes and devices, and is not changed. To skip
            drawing its weights, build it under `jax.eval_shape`.
        ignore: Tensors of the source to drop.
        transpose: Matrices of the source that lie `(in, out)`, unlike those of `nn.Linear`.
        split: For a pattern, the patterns that get equal parts of its rows.
        join: For a tuple of patterns, the pattern that gets their rows, one after another.
        rename: For a pattern, its replacement. The first that matches a name applies.
        keep: Names that the model expects, but whose arrays are to stay as they are in `like`.
        channels: For a layer that reads a flattened image, by its name, the image's channels. PyTorch flattens by
            channel first, so the layer's inputs are reordered; 1 leaves them. After a convolution in a
            `Chain` this is worked out. Where it cannot be, leaving it out is an error.

    Returns:
        A model of the type of `like`.

    Raises:
        ValueError: One error lists every missing, unused and misshapen tensor. It is a `TieError` if two sites of a
            tie get different values.
        FormatError: A file is damaged, or is a pickle.

    Example:
        >>> state = {"fc.weight": jnp.array([[1.0, 2.0], [3.0, 4.0]])}
        >>> model = sn.from_torch(state, sn.Chain(sn.Dense(2, 2, bias=False)), rename={"fc": "0"})
        >>> model[0].weight.tolist()
        [[1.0, 3.0], [2.0, 4.0]]
    """
    template = flatten(like)
    correspondence = Correspondence(template, channels or {})
    rules = Rules(ignore, transpose, split or {}, join or {}, rename or {})
    tensors = rules.forwards(read_state_dict(source))
    kept = {name for pattern in listed(keep) for name in matching(correspondence.names, pattern)}
    return filled(template, correspondence, tensors, kept)


def to_torch(
    model: PyTree,
    path: PathLike | None = None,
    *,
    ignore: Patterns = (),
    transpose: Patterns = (),
    split: Mapping[str, Sequence[str]] | None = None,
    join: Mapping[tuple[str, ...], str] | None = None,
    rename: Mapping[str, str] | None = None,
    channels: Mapping[str, int] | None = None,
) -> dict[str, np.ndarray]:
    """Give a model's weights as the state dict of its PyTorch counterpart.

    The rules are written as for `from_torch` and applied backwards, so one set serves both ways. A tie appears at each
    of its sites, and a sparse weight is made dense.

    Args:
        model: The model, which is not changed.
        path: A safetensors file to write as well, for `safetensors.torch.load_file`.
        ignore: Tensors to leave out.
        transpose: As for `from_torch`.
        split: As for `from_torch`.
        join: As for `from_torch`.
        rename: As for `from_torch`.
        channels: As for `from_torch`.

    Returns:
        New NumPy arrays by name, for `torch.from_numpy`. That refuses bfloat16: write a file, or cast with `sn.f32`.

    Example:
        >>> state = sn.to_torch(sn.Chain(sn.Conv((3, 3), 1, 8), jax.nn.relu))
        >>> {name: tensor.shape for name, tensor in state.items()}
        {'0.weight': (8, 1, 3, 3), '0.bias': (8,)}
    """
    flat = flatten(model)
    correspondence = Correspondence(flat, channels or {})
    tensors: Tensors = {}
    for counterpart in correspondence.counterparts:
        arrays = [np.asarray(dense_value(parameter_at(flat, at))) for at in counterpart.paths]
        tensors.update(zip(counterpart.names, correspondence.tensors(counterpart, arrays)))
    rules = Rules(ignore, transpose, split or {}, join or {}, rename or {})
    state = {name: np.array(tensor, order="C") for name, tensor in rules.backwards(tensors).items()}
    if path is not None:
        write_tensors(path, state, {"format": "pt"})
    return state
