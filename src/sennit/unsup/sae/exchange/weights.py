"""A sparse autoencoder as plain arrays, which every format is read into and written from."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np

from sennit.core.surgery import replace
from sennit.data.hookpoints import Hookpoint
from sennit.files.container import JsonObject, Tensors
from sennit.unsup.sae.row_scaling import RowScaling
from sennit.unsup.sae.sparsifiers import Gated, JumpReLU, ReLU, Sparsifier

# The power of the data's units that λ has, for the sparsifiers that depend on it.
_POWERS_OF_LAM: dict[type, int] = {ReLU: 1, Gated: 1, JumpReLU: 2}


class Contents(NamedTuple):
    """What a format writes: its settings and tensors, other JSON files, and the name that its loaders look for."""

    settings: JsonObject
    tensors: Tensors
    others: Mapping[str, JsonObject] = {}
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Weights:
    """z = sparsifier((x − c) · encoder + bias), and the output is z · atoms + offset + x · skip.

    Attributes:
        sparsifier: A built-in one.
        encoder: `(n_in, n_code)`.
        bias: `(n_code,)`.
        atoms: `(n_code, n_out)`.
        offset: `(n_out,)`.
        center: Whether c is the offset, or else zero.
        is_transcoder: Whether the output is known to stand for something other than the input.
        is_tied: Whether the encoder and the atoms are one parameter.
        skip: `(n_in, n_out)`.
        hookpoint: Where x comes from.
        row_scaling: What is done to x before c is subtracted, and undone before the skip is added.
        peer: What the folder that they came from says besides, as JSON.
    """

    sparsifier: Sparsifier
    encoder: np.ndarray
    bias: np.ndarray
    atoms: np.ndarray
    offset: np.ndarray
    center: bool
    is_transcoder: bool = False
    is_tied: bool = False
    skip: np.ndarray | None = None
    hookpoint: Hookpoint | None = None
    row_scaling: RowScaling | None = None
    peer: str | None = None

    def with_center(self, center: bool) -> Self:
        """The same function, with the offset subtracted from the input, or with that folded into the bias."""
        if center == self.center:
            return self
        change = self.offset.astype(float) @ self.encoder
        return dataclasses.replace(self, center=center, bias=self.bias + change if center else self.bias - change)

    def with_lam(self, lam: float | None) -> Self:
        """The same function, with this weight if a penalty is what makes it sparse. None stands for one not known."""
        if type(self.sparsifier) not in _POWERS_OF_LAM:
            return self
        return dataclasses.replace(self, sparsifier=replace(self.sparsifier, "lam", lam))

    def with_lam_for(self, scale: float | None) -> Self:
        """λ for rows and atoms that have become `scale` times as large. After any other change there is none."""
        lam, power = getattr(self.sparsifier, "lam", None), _POWERS_OF_LAM.get(type(self.sparsifier), 0)
        return self.with_lam(None if lam is None or scale is None else lam * scale**power)

    def keeping(self, format: str, notes: JsonObject, *, is_unchanged: bool = True) -> Self:
        """With what their folder says besides, and a checksum that will tell whether it is still about them."""
        checksum = self._checksum() if is_unchanged else None
        return dataclasses.replace(self, peer=json.dumps({"format": format, "checksum": checksum, **notes}))

    def kept(self, format: str) -> tuple[JsonObject, bool]:
        """What `keeping` was given for this format, if anything, and whether the weights are as they were then."""
        notes = json.loads(self.peer or "{}")
        return (notes, notes["checksum"] == self._checksum()) if notes.get("format") == format else ({}, False)

    def _checksum(self) -> int:
        rule = self.sparsifier
        # A penalty that is not known may have been given as 0.
        facts = getattr(rule, "k", None), getattr(rule, "lam", None) or None, self.center, self.is_transcoder
        checksum = zlib.crc32(repr((type(rule).__name__, *facts)).encode())
        for array in jax.tree.leaves((self.encoder.T, self.bias, self.atoms, self.offset, self.skip, rule)):
            checksum = zlib.crc32(np.ascontiguousarray(array, np.float32).data, checksum)
        return checksum
