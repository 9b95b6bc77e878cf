"""`Hookpoint`: the place in another library's model from which activations come."""

from pathlib import Path
from typing import Any

from sennit.core.module import Module


class Hookpoint(Module):
    """Where the rows of an autoencoder come from. None stands for what is not known.

    Args:
        host: The model's name on Hugging Face's hub, or its folder.
        layer: `"3"` for the stream that leaves block 3; `"3.mlp"` or `"3.attn"` for what that part of the block adds to
            it; `"3.heads"` for the attention's heads side by side; or a module's path. With `":input"` after it, it
            stands for what goes in.
        module: The path of that module in the host's base model, such as `"h.3"`.
        root: The path of the base model in the whole host, such as `"transformer"`, or `""` if they are one.
        context: The most tokens in a sequence.
        prepend_bos: Whether each sequence begins with the tokenizer's first special token.
        centered: Whether each row has its own mean subtracted, as TransformerLens's `center_writing_weights` does.
    """

    def __init__(
        self,
        host: str | None = None,
        layer: str | int | None = None,
        *,
        module: str | None = None,
        root: str | None = None,
        context: int | None = None,
        prepend_bos: bool | None = None,
        centered: bool = False,
    ) -> None:
        self.host = host
        self.layer = None if layer is None else str(layer)
        self.module = module
        self.root = root
        self.context = context
        self.prepend_bos = prepend_bos
        self.centered = centered

    def as_json(self) -> dict[str, Any]:
        """The arguments that build it again.

        Returns:
            Each by its name.
        """
        names = ("host", "layer", "module", "root", "context", "prepend_bos", "centered")
        return {name: getattr(self, name) for name in names}


def folder_of_layer(out: Path, layer: str) -> Path:
    """Where the run or the capture of one among several layers lies."""
    return out / layer.replace(":", "-")
