"""`Activations`: the stream of a host's rows on some text or pictures."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from sennit.data.errors import DataError
from sennit.data.folders import data_files
from sennit.data.hookpoints import Hookpoint
from sennit.data.images import Images
from sennit.data.opening import open_data
from sennit.data.streams import Passage, Picture, Stream
from sennit.data.texts import Texts, in_pieces, is_text
from sennit.interpret.hosts import Host, to_jax, torch_and_transformers
from sennit.interpret.inputs import Inputs, PictureInputs, TextInputs
from sennit.interpret.products import in_bfloat16
from sennit.interpret.sites import Site
from sennit.interpret.splicing import host_losses
from sennit.unsup.fit.datasets import first_and_count
from sennit.unsup.fit.saved_models import files_of_models

# Few enough that a batch stays in a processor's cache.
_TOKENS_AT_ONCE_ON_A_CPU, _TOKENS_AT_ONCE_ON_A_GPU = 1024, 8192


class _Enough(Exception):
    """Stops the host at the last layer that is wanted."""


class Activations(Stream):
    """What `activations` returns. A host's rows are computed only when they are read.

    Attributes:
        host: The `Host`.
        sites: The `Site` of each layer.
        inputs: What it is run on.
    """

    runs_host = True

    def __init__(
        self,
        host: Host,
        data: Any,
        layers: Sequence[str | int],
        *,
        context: int | None = None,
        prepend_bos: bool | None = None,
        centered: bool = False,
    ) -> None:
        self.host = host
        self.sites = [Site(host, layer, centered=centered) for layer in layers]
        if len({site.layer for site in self.sites}) != len(layers) or not layers:
            raise ValueError(f"`layer=` must name one layer or more, each once, got {','.join(map(str, layers))}.")
        paths = as_paths(data)
        self.paths = [str(path.absolute()) for path in paths or []]
        self.name = first_and_count(str(paths[0]), len(paths)) if paths else "the data"
        self.inputs, self.files = _inputs(host, data, paths, context, prepend_bos)
        examples = self._tensors([self.inputs.example()])
        self.widths = tuple(example.shape[-1] for example in examples)
        self._positions = examples[0].shape[1]
        if len({example.shape[1] for example in examples}) > 1:
            raise ValueError("These layers have different numbers of positions. Take them one at a time.")
        shared: dict[str, Any] = {"context": self.inputs.context, "prepend_bos": self.inputs.prepend_bos}
        self.hookpoints = tuple(
            Hookpoint(host.name, site.layer, module=site.path, root=host.root, centered=centered, **shared)
            for site in self.sites
        )

    def passages(self) -> Iterator[Passage]:
        return self.inputs.passages(self._positions)

    def read(self, passages: Sequence[Passage], capacity: int | None = None) -> list[jax.Array]:
        torch, _ = torch_and_transformers()
        ends = np.cumsum([passage.length for passage in passages]).tolist()
        rows = [torch.zeros(capacity or ends[-1], width, device=self.host.model.device) for width in self.widths]
        for places in self._batches(passages):
            for result, tensor in zip(rows, self._tensors([passages[place] for place in places])):
                for place, sequence in zip(places, tensor):
                    result[ends[place] - passages[place].length : ends[place]] = sequence[: passages[place].length]
        for site, result in zip(self.sites, rows):
            if not result.sum(1).isfinite().all():
                raise DataError(f"{self.host.name} gives activations that are not finite at layer {site.layer}.")
        return list(map(to_jax, rows))

    def read_roughly(self, passages: Sequence[Passage], capacity: int) -> list[jax.Array]:
        with in_bfloat16(torch_and_transformers()[0], self.host.model):
            return self.read(passages, capacity)

    def batches_for_logits(self, passages: Sequence[Passage]) -> Iterator[dict[str, Any]]:
        """The host's arguments, in smaller batches, since a token has far more logits than activations."""
        for places in self._batches(passages, share=0.25):
            yield self.inputs.arguments([passages[place] for place in places])

    def _batches(self, passages: Sequence[Passage], share: float = 1) -> Iterator[list[int]]:
        """Which of these to run together. Passages of like length need little padding."""
        is_on_cpu = self.host.model.device.type == "cpu"
        tokens = share * (_TOKENS_AT_ONCE_ON_A_CPU if is_on_cpu else _TOKENS_AT_ONCE_ON_A_GPU)
        order, first = sorted(range(len(passages)), key=lambda place: -passages[place].length), 0
        while first < len(order):
            count = max(1, int(tokens // passages[order[first]].length))
            yield order[first : first + count]
            first += count

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        return self.host.token_texts(tokens)

    def picture(self, number: int) -> Picture:
        assert isinstance(self.inputs, PictureInputs)
        return self.inputs.picture(number)

    def of_only(self, files: list[Path]) -> Self:
        part = copy.copy(self)
        part.inputs, part.files = _inputs(self.host, files, files, self.inputs.context, self.inputs.prepend_bos)
        return part

    def figures(self, layer: int, model: Any, passages: Sequence[Passage]) -> dict[str, float]:
        return host_losses(self.host, self.sites[layer], model, self.batches_for_logits(passages))

    def _tensors(self, passages: Sequence[Passage]) -> list[Any]:
        """Each layer's `(passages, positions, width)`."""
        found: dict[Site, Any] = {}

        def keeper(site: Site) -> Any:
            def keep(tensor: Any) -> None:
                # A later module may write over it.
                found.setdefault(site, tensor if len(found) + 1 == len(self.sites) else tensor.clone())
                if len(found) == len(self.sites):
                    raise _Enough

            return keep

        arguments = self.inputs.arguments(passages)
        with contextlib.ExitStack() as stack, contextlib.suppress(_Enough):
            for context in (self.host.running(), *(site.hooked(keeper(site)) for site in self.sites)):
                stack.enter_context(context)
            self.host.body(**arguments)
        return [self._by_position(site, found.get(site), next(iter(arguments.values())).shape) for site in self.sites]

    def _by_position(self, site: Site, tensor: Any, of_input: Sequence[int]) -> Any:
        if tensor is None:
            raise ValueError(f"{self.host.name} never runs its layer {site.layer} on this input.")
        leading = tuple(of_input[:1] if self.host.sees_pictures else of_input)
        if tensor.ndim == 2 and len(leading) == 2 and len(tensor) == leading[0] * leading[1]:
            tensor = tensor.reshape(*leading, -1)
        if tensor.ndim != 3 or tuple(tensor.shape[: len(leading)]) != leading:
            raise ValueError(
                f"Layer {site.layer} of {self.host.name} has the shape {tuple(tensor.shape)}, not one row for each "
                "token or patch. Choose another `layer=`."
            )
        return tensor


def as_paths(data: Any) -> list[Path] | None:
    """The files and folders that `data` names. None for pictures in memory, or for a list of texts themselves."""
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if not isinstance(data, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in data):
        return None
    if not data:
        raise DataError("A host needs some text, or pictures, to run on.")
    are_texts = all(isinstance(item, str) and not os.path.exists(item) for item in data)  # noqa: PTH110
    if are_texts and any(len(item.split()) > 1 and not item.lower().endswith((".txt", ".jsonl")) for item in data):
        return None
    return list(map(Path, data))


def _inputs(
    host: Host, data: Any, paths: list[Path] | None, context: int | None, prepend_bos: bool | None
) -> tuple[Inputs, list[Path]]:
    """What the host is run on, and the files of it."""
    if host.sees_pictures:
        files = paths and data_files(paths, skip=files_of_models)
        images = None if files and is_text(files[0]) else open_data(files or data, rows=False)
        if not isinstance(images, Images):
            raise DataError(f"{host.name} takes pictures, but {paths[0] if paths else 'the data'} holds none.")
        if context is not None:
            raise ValueError(f"`context=` is for text, but {host.name} takes pictures.")
        return PictureInputs(host, images), files or []
    if host.model.main_input_name != "input_ids":
        raise ValueError(f"{host.name} takes {host.model.main_input_name}, but a host must take text or pictures.")
    if paths:
        texts = Texts(paths)
        return TextInputs(host, texts, context, prepend_bos), texts.files
    if not isinstance(data, list | tuple) or not all(isinstance(text, str) for text in data):
        raise TypeError(f"{host.name} takes paths of text files, or a list of strings, not a {type(data).__name__}.")
    return TextInputs(host, [list(in_pieces([text])) for text in data], context, prepend_bos), []


def activations(
    host: Any,
    text: Any,
    layer: str | int | Sequence[str | int],
    *,
    context: int | None = None,
    tokenizer: Any = None,
    device: Any = None,
    trust_remote_code: bool = False,
) -> Activations:
    """A model's activations on some text, as data for `unsup.fit`. They are computed as they are needed.

    Args:
        host: A name on Hugging Face's hub, a folder, or a model of `transformers`.
        text: `.txt`, `.jsonl` or `.parquet` files, folders of them, or a list of strings. For a vision model, pictures.
        layer: A number n for the stream that leaves block n, a part such as `"3.mlp"`, or a module's path. With
            `":input"` after it, what goes in. Several, in a list or with commas between them, share one pass.
        context: The most tokens in a sequence; by default 128.
        tokenizer: By default the one that has the host's name. For pictures, an image processor.
        device: Where a host that is loaded by name runs. By default, on a GPU if there is one.
        trust_remote_code: Run code that comes with the model.

    Returns:
        The stream. `stream.read(list(stream.passages()))` gives each layer's rows all at once.
    """
    require_present(text)
    loaded = Host(host, tokenizer=tokenizer, device=device, trust_remote_code=trust_remote_code)
    return Activations(loaded, text, layer_names(layer), context=context)


def layer_names(layer: str | int | Sequence[str | int]) -> list[str]:
    """Each of the layers that an argument names."""
    items = layer if isinstance(layer, Iterable) and not isinstance(layer, str) else [layer]
    return [name.strip() for item in items for name in str(item).split(",")]


def require_present(data: Any) -> None:
    """A host is slow to load, so a mistyped path should be found first."""
    for path in as_paths(data) or []:
        if not (path.exists() or Path(str(path).rpartition(":")[0] or path).exists()):
            raise DataError(f"{path} does not exist.")
