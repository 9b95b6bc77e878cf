"""A sparse autoencoder as plain arrays, which every format is read into and written from."""

import dataclasses
from typing import Self

import numpy as np

from sennit.data.hookpoints import Hookpoint
from sennit.unsup.sae.sparsifiers import Sparsifier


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

    def with_center(self, center: bool) -> Self:
        """The same function, with the offset subtracted from the input, or with that folded into the bias."""
        if center == self.center:
            return self
        change = self.offset.astype(float) @ self.encoder
        return dataclasses.replace(self, center=center, bias=self.bias + change if center else self.bias - change)
