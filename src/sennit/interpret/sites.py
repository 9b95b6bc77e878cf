"""`Site`: the place in a host that a layer's name stands for, and hooks on it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from sennit.interpret.hosts import Host, torch_and_transformers

_INPUT = ":input"
_ATTENTIONS = ("attn", "self_attn", "attention", "self_attention")
_MIXERS = ("c_proj", "o_proj", "out_proj", "dense", "output.dense", "out_lin")
# The names that a block's parts have in different families of models. The heads are what goes into their mixer.
_PARTS = {
    "mlp": ("mlp", "ffn", "feed_forward"),
    "attn": _ATTENTIONS,
    "heads": tuple(f"{attention}.{mixer}" for attention in _ATTENTIONS for mixer in _MIXERS),
}
_MOST_NAMES_SHOWN = 12


class Site:
    """What leaves one module of a host, or what goes into it.

    Attributes:
        layer: The name of the layer, which is a block's number wherever it can be.
        path: The module's path in the host's body.
        is_residual: Whether the rows are the residual stream, or what is added to it.
    """

    def __init__(self, host: Host, layer: str | int, *, centered: bool = False) -> None:
        self._centered = centered
        name = str(layer).strip()
        self._takes_input = name.endswith(_INPUT)
        name = name.removesuffix(_INPUT)
        modules, (blocks, count) = dict(host.body.named_modules()), _blocks(host)
        candidates = [name, name.removeprefix(f"{host.root}.")]
        if numbered := re.fullmatch(r"(\d+)(?:\.(.+))?", name):
            block, part = f"{blocks}.{int(numbered[1])}", numbered[2]
            candidates = [f"{block}.{each}" for each in _PARTS.get(part, [part])] if part else [block]
        path = next((path for path in candidates if path and path in modules), None)
        if path is None or _is_container(modules[path]):
            fault = f"{host.name} has no layer {layer!r}" if name else f"Say which `layer=` of {host.name} to take"
            raise ValueError(f"{fault}. {_layers_of(modules, blocks, count)}")
        self.path, self._module = path, modules[path]
        inside = path.removeprefix(f"{blocks}.")
        self.layer = (name if numbered else inside if inside != path else path) + _INPUT * self._takes_input
        self.is_residual = inside != path and inside.partition(".")[2] in ("", *_PARTS["mlp"], *_ATTENTIONS)
        self.is_residual &= inside.isdigit() or not self._takes_input
        self._takes_input |= bool(numbered and numbered[2] == "heads")

    @contextlib.contextmanager
    def hooked(self, edit: Callable[[Any], Any]) -> Iterator[None]:
        """While entered, `edit` gets the tensor `(..., width)` at each pass, and gives another, or None to leave it."""

        def edited(tensor: Any) -> Any:
            if not hasattr(tensor, "is_floating_point") or not tensor.is_floating_point():
                raise ValueError(f"Layer {self.layer} holds no activations. Choose another `layer=`.")
            mean = tensor.mean(-1, keepdim=True) if self._centered else None
            result = edit(tensor if mean is None else tensor - mean)
            return tensor if result is None else result if mean is None else result + mean

        def after(module: Any, arguments: Any, output: Any) -> Any:
            return (edited(output[0]), *output[1:]) if isinstance(output, tuple | list) else edited(output)

        def before(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            if arguments:
                return (edited(arguments[0]), *arguments[1:]), named
            return arguments, named | {"hidden_states": edited(named.get("hidden_states"))}

        if self._takes_input:
            handle = self._module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            handle = self._module.register_forward_hook(after)
        with handle:
            yield


def _is_container(module: Any) -> bool:
    torch, _ = torch_and_transformers()
    return isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)


def _blocks(host: Host) -> tuple[str, int]:
    """The path and the length of the list of blocks, which is the list that has the most weights."""
    lists = {path: module for path, module in host.body.named_modules() if _is_container(module)}
    path = max(lists, key=lambda path: sum(weight.numel() for weight in lists[path].parameters()), default="")
    return path, len(lists.get(path, ()))


def _layers_of(modules: dict[str, Any], blocks: str, count: int) -> str:
    def children(path: str) -> list[str]:
        return [name for name, child in modules[path].named_children() if not _is_container(child)]

    others = ", ".join(children("")[:_MOST_NAMES_SHOWN])
    if not count:
        return f"Its modules are {others}, and their parts."
    parts = ", ".join(f"0.{name}" for name in children(f"{blocks}.0")[:_MOST_NAMES_SHOWN])
    return f"Its layers are 0 to {count - 1}; their parts, such as {parts}; and the modules {others}."
