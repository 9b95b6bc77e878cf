"""A stream and a model whose codes can be read off its rows, for the tests of the report."""

import json
import re

import jax.numpy as jnp
import numpy as np

import sennit as sn
from sennit.data.hookpoints import Hookpoint
from sennit.data.streams import Passage, Picture, Stream
from sennit.unsup.fit.pipeline import Pipeline
from sennit.unsup.fit.preprocessor import Preprocessor

HOSTILE = [
    "</script>",
    "<!--<script>",
    "<b>bold</b>",
    "&amp;$data",
    "<img src=x onerror=alert(1)>",
    "\n",
    "\u202e",
    "é\ud83d",
]


class ListedStream(Stream):
    """Passages whose rows are given. Row r of them all has the token `words[r]`, unless they are of `pictures`."""

    name, paths, hookpoints, runs_host = "book.txt", (), (Hookpoint(),), False

    def __init__(self, passages, words=None, pictures=None, grid=None):
        self.rows, self.words, self.pictures, self.grid = passages, words, pictures, grid
        self.widths = (passages[0].shape[1],)
        self.passages_read = set()

    def passages(self):
        first = 0
        for number, rows in enumerate(self.rows):
            yield Passage(number, len(rows), None if self.pictures else first + np.arange(len(rows)))
            first += len(rows)

    def read(self, passages, capacity=None):
        self.passages_read |= {passage.number for passage in passages}
        rows = np.concatenate([self.rows[passage.number] for passage in passages], dtype=np.float32)
        return [jnp.asarray(np.pad(rows, [(0, (capacity or len(rows)) - len(rows)), (0, 0)]))]

    def token_texts(self, tokens):
        return [self.words[token] if self.words else f" {token}" for token in tokens]

    def picture(self, number):
        return Picture(self.pictures[number], self.grid)


def linear_model(atoms, encoder=None, **preprocessing):
    """By default, unit i is the positive part of feature i."""
    atoms = np.float32(atoms)
    encoder = np.eye(*atoms.T.shape) if encoder is None else encoder
    encoder, decoder = (sn.Dense.from_weights(sn.Param(np.float32(weight))) for weight in (encoder, atoms))
    scale = Preprocessor.unchanged(atoms.shape[1]).scale
    model = sn.unsup.SparseAutoEncoder(encoder, decoder, sparsifier=sn.unsup.ReLU(0.1))
    return Pipeline(Preprocessor(atoms.shape[1:], None, None, scale, **preprocessing), model)


def contents(page):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page.read_text("utf-8"))[1])


def top(page, name):
    return [entry for entry, percentile in zip(page[name], page["percentiles"]) if percentile == 100]


def explained(output, target):
    return 1 - np.square(output - target).sum() / np.square(target - target.mean(0)).sum()
