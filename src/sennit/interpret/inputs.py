"""What a host is run on: text cut into sequences of tokens, or pictures."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from sennit.data.errors import DataError
from sennit.data.images import Images
from sennit.data.streams import Passage, Picture
from sennit.data.texts import Document
from sennit.interpret.hosts import Host

_DEFAULT_CONTEXT = 128
_A_WORD = "a"


class Inputs(abc.ABC):
    """The passages of some data, and the host's arguments for them.

    Attributes:
        context: The most tokens in a passage.
        prepend_bos: Whether each begins with a special token.
    """

    context: int | None = None
    prepend_bos: bool | None = None

    @abc.abstractmethod
    def passages(self, positions: int) -> Iterator[Passage]:
        """In order. `positions` is how many rows the `example` gave."""

    @abc.abstractmethod
    def example(self) -> Passage:
        """One that costs little to find, for measuring the layers."""

    @abc.abstractmethod
    def arguments(self, passages: Sequence[Passage]) -> dict[str, Any]:
        """The keyword arguments for one batch, which is padded on the right."""


class TextInputs(Inputs):
    """Each document is cut into sequences of its own, each with the special tokens that the tokenizer adds."""

    context: int

    def __init__(
        self, host: Host, documents: Iterable[Document], context: int | None, prepend_bos: bool | None = None
    ) -> None:
        self._host, self._documents = host, documents
        tokenizer, config = host.tokenizer, host.model.config.get_text_config()
        self._word, framed = self._tokens(_A_WORD), tokenizer(_A_WORD)["input_ids"]
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(self._word)] == self._word)
        self._prefix, self._suffix = framed[:start], framed[start + len(self._word) :]
        if prepend_bos is not None and prepend_bos != bool(self._prefix):
            first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            self._prefix = [first] if prepend_bos else []
        self.prepend_bos = bool(self._prefix)
        longest = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        self.longest = longest = min(longest, tokenizer.model_max_length)
        shortest = len(self._prefix) + len(self._suffix) + 2
        self.context = min(_DEFAULT_CONTEXT, longest) if context is None else context
        if not shortest <= self.context <= longest:
            raise ValueError(f"`context=` must be from {shortest} to {longest} for {host.name}, got {context}.")

    def prompt(self, text: str) -> list[int]:
        """The tokens with which a sequence of this text would begin."""
        return self._prefix + self._tokens(text)

    def passages(self, positions: int) -> Iterator[Passage]:
        sequences = itertools.chain.from_iterable(map(self._sequences, self._documents))
        return (self._passage(number, tokens) for number, tokens in enumerate(sequences))

    def example(self) -> Passage:
        return self._passage(0, self._word)

    def arguments(self, passages: Sequence[Passage]) -> dict[str, Any]:
        lengths = np.array([passage.length for passage in passages])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self._padding, np.int64)
        tokens[mask] = np.concatenate([passage.tokens for passage in passages])
        if tokens.max() >= self._host.model.get_input_embeddings().num_embeddings:
            raise DataError(f"The tokenizer gives token {tokens.max()}, which {self._host.name} does not have.")
        arguments = {"input_ids": self._host.tensor(tokens), "attention_mask": self._host.tensor(mask.astype(np.int64))}
        return arguments | ({"use_cache": False} if self._host.predicts_tokens else {})

    @property
    def _padding(self) -> int:
        """RoBERTa counts its positions by this token."""
        return getattr(self._host.model.config, "pad_token_id", None) or 0

    def _passage(self, number: int, tokens: list[int]) -> Passage:
        framed = np.array(self._prefix + tokens + self._suffix, np.int32)
        return Passage(number, len(framed), framed)

    def _sequences(self, document: Document) -> Iterator[list[int]]:
        room, pending = self.context - len(self._prefix) - len(self._suffix), []
        for number, piece in enumerate(document):
            # Some tokenizers mark the start of a text, which a later piece is not.
            goes_on = number > 0 and piece.startswith(" ")
            pending += self._tokens(_A_WORD + piece)[len(self._word) :] if goes_on else self._tokens(piece)
            whole = len(pending) // room * room
            yield from (pending[first : first + room] for first in range(0, whole, room))
            pending = pending[whole:]
        if pending:
            yield pending

    def _tokens(self, text: str) -> list[int]:
        return list(self._host.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class PictureInputs(Inputs):
    """Each picture is one passage, at the size that the host's image processor gives it."""

    def __init__(self, host: Host, images: Images) -> None:
        self._host, self._images = host, images

    def passages(self, positions: int) -> Iterator[Passage]:
        return (Passage(number, positions, None) for number in range(len(self._images)))

    def example(self) -> Passage:
        return Passage(0, 0, None)

    def arguments(self, passages: Sequence[Passage]) -> dict[str, Any]:
        pictures = [self._processed(passage.number) for passage in passages]
        if len({picture.shape for picture in pictures}) > 1:
            raise DataError(f"{self._host.name} does not bring pictures to one size. Crop them to one shape first.")
        return {"pixel_values": self._host.tensor(np.stack(pictures))}

    def picture(self, number: int) -> Picture:
        """As the host sees it."""
        pixels = self._processed(number, do_normalize=False, do_rescale=False).transpose(1, 2, 0)
        down, across = np.floor_divide(pixels.shape[:2], self._host.model.config.patch_size).tolist()
        return Picture(pixels.round().clip(0, 255).astype(np.uint8), (down, across))

    def _processed(self, number: int, **options: bool) -> np.ndarray:
        pixels = np.nan_to_num(self._images.read(number, color=True), nan=0.5)
        if pixels.min() < -0.5 or pixels.max() > 1.5:
            raise DataError(f"{self._images.name(number)} has pixels outside 0 to 1, which a host cannot take.")
        levels = (255 * pixels.clip(0, 1)).round().astype(np.uint8)
        processed = self._host.tokenizer(levels, input_data_format="channels_last", **options)
        return np.asarray(processed["pixel_values"][0], np.float32)
