"""`Host`: a model of `transformers`, with what turns text or pictures into its input."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import device_name
from sennit.interpret.products import through_onednn


def torch_and_transformers() -> tuple[ModuleType, ModuleType]:
    """The two libraries, which nothing else in Sennit needs."""
    try:
        return importlib.import_module("torch"), importlib.import_module("transformers")
    except ImportError as error:
        raise ValueError(
            f"Running a host needs {error.name or 'PyTorch'}. Run: pip install 'sennit[transformers]'"
        ) from None


class Host:
    """A model that is loaded by name, or one that the user has.

    Attributes:
        name: Its name on the hub, or its folder.
        model: The whole PyTorch module.
        body: The part of it that gives the activations: its base model, or the encoder if it has a decoder too.
        root: The path of `body` in `model`.
    """

    def __init__(
        self, host: Any, *, tokenizer: Any = None, device: Any = None, trust_remote_code: bool = False
    ) -> None:
        self._trust = {"trust_remote_code": trust_remote_code}
        self._tokenizer = tokenizer
        if isinstance(host, str | os.PathLike):
            self.name = str(Path(host).absolute()) if Path(host).is_dir() else str(host)
            self.model = self._loaded(device)
        elif isinstance(host, torch_and_transformers()[1].PreTrainedModel):
            self.name, self.model = host.name_or_path or type(host).__name__, host
        else:
            raise TypeError(f"A host is a name, a folder or a model of `transformers`, not a {type(host).__name__}.")
        self.body = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.base_model
        self.root = next(path for path, module in self.model.named_modules() if module is self.body)

    @property
    def sees_pictures(self) -> bool:
        """Whether its input is pictures, and not text."""
        return bool(self.model.main_input_name == "pixel_values")

    @property
    def predicts_tokens(self) -> bool:
        """Whether it gives the next token's logits, so that it has a loss and can write."""
        return self.model.can_generate() and not (self.model.config.is_encoder_decoder or self.sees_pictures)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or for pictures the image processor."""
        if self._tokenizer is not None:
            return self._tokenizer
        _, transformers = torch_and_transformers()
        kind = "image processor" if self.sees_pictures else "tokenizer"
        with self._loading(f"The {kind} of {self.name}"):
            auto = transformers.AutoImageProcessor if self.sees_pictures else transformers.AutoTokenizer
            tokenizer = auto.from_pretrained(self.name, **self._trust)
        # For a folder without its files, `transformers` makes one that knows no word.
        if not self.sees_pictures and len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{self.name} has no tokenizer. Save one in its folder.")
        return tokenizer

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        """The text of each token. It is decoded after a word, since alone it may lose the space before it."""
        word = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        texts = (self.tokenizer.decode([*word, int(token)], clean_up_tokenization_spaces=False) for token in tokens)
        start = len(self.tokenizer.decode(word))
        return [text[start:] for text in texts]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """In test mode and without gradients. A model of the user's is left as it was."""
        torch, _ = torch_and_transformers()
        in_training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            with torch.no_grad(), through_onednn(torch, self.model):
                yield
        except torch.OutOfMemoryError as error:
            raise ValueError(f"{self.name} has run out of memory. Lower `context=`. {error}") from None
        finally:
            for module in in_training:
                module.training = True

    def tensor(self, array: np.ndarray) -> Any:
        """An array of its input, on its device and in its precision."""
        tensor = torch_and_transformers()[0].as_tensor(array, device=self.model.device)
        return tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor

    def _loaded(self, device: Any) -> Any:
        torch, transformers = torch_and_transformers()
        # JAX would take three quarters of the card that the host shares.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        place = _torch_device(device)
        with self._loading(f"The host {self.name}"):
            config = transformers.AutoConfig.from_pretrained(self.name, **self._trust)
            auto = transformers.AutoModelForCausalLM if _is_causal(config) else transformers.AutoModel
            dtype = torch.float32 if place == "cpu" else "auto"
            model = auto.from_pretrained(self.name, dtype=dtype, **self._trust).to(place).eval()
        # GPT-2's activation is this function, spelt out in eight passes over memory.
        for module in list(model.modules()):
            for name, child in module.named_children():
                if type(child).__name__ == "NewGELUActivation":
                    setattr(module, name, torch.nn.GELU("tanh"))
        return model

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        """Without the library's bars and reports, and with its many kinds of error as one line."""
        log = torch_and_transformers()[1].utils.logging
        verbosity, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
        log.set_verbosity_error()
        log.disable_progress_bar()
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause:
                cause = "It comes with code of its own, which is run only if you pass `trust_remote_code=True`."
            elif isinstance(error, OSError) and not Path(self.name).is_dir():
                cause = f"It is no folder, and Hugging Face's hub did not give it. {cause:.200}"
            raise ValueError(f"{what} cannot be loaded. {cause:.400}") from error
        finally:
            log.set_verbosity(verbosity)
            if has_bars:
                log.enable_progress_bar()


def to_jax(tensor: Any) -> jax.Array:
    """A float32 array that shares a tensor's memory, if JAX has its device."""
    tensor = tensor.detach().float().contiguous()
    return jnp.from_dlpack(tensor if jax.default_backend() == "gpu" else tensor.cpu())


def to_torch(array: jax.Array, like: Any) -> Any:
    """An array on the device and in the precision of the tensor `like`."""
    torch, _ = torch_and_transformers()
    is_within_reach = torch.cuda.is_available() or next(iter(array.devices())).platform == "cpu"
    return torch.from_dlpack(array if is_within_reach else np.array(array)).to(like, copy=True)


def _is_causal(config: Any) -> bool:
    """BERT has a class for predicting the next token too, but was never trained for that."""
    from transformers.models.auto import modeling_auto

    saved_as = set(config.architectures or ())
    if config.is_encoder_decoder or any(name.endswith("ForCausalLM") for name in saved_as):
        return not config.is_encoder_decoder
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in saved_as


def _torch_device(device: Any) -> str:
    name = "gpu" if device is None else device if isinstance(device, str) else device_name(device)
    if name.startswith("cpu") or not torch_and_transformers()[0].cuda.is_available():
        return "cpu"
    return name.replace("gpu", "cuda")
