"""Putting the page together. All that comes from the user goes in as JSON, and its script shows that only as text."""

import json
import string
from importlib import resources
from pathlib import Path

import numpy as np

from sennit.data.rows import Rows
from sennit.data.tokens import read_excerpt
from sennit.files.container import JsonObject
from sennit.files.writing import replacing
from sennit.interpret.statistics import Leaders


def examples_in_context(leaders: Leaders, rows: Rows, tokens: Path | None, context: int) -> JsonObject:
    """The top examples of one unit after another, and the text around them, in which no row occurs twice."""
    is_real = leaders.values != 0
    examples = leaders.rows[is_real]
    contents: JsonObject = {
        "counts": is_real.sum(1).tolist(),
        "values": [float(f"{value:.4g}") for value in leaders.values[is_real].tolist()],
        "rows": examples.tolist(),
        "text": None,
    }
    if tokens:
        around = np.unique(np.unique(examples)[:, None] + np.arange(-context, context + 1))
        around = around[(around >= 0) & (around < len(rows))]
        excerpt = read_excerpt(tokens, around, rows._sequences)
        contents["text"] = {
            "context": context,
            "vocabulary": excerpt.vocabulary,
            "tokens": excerpt.tokens.tolist(),
            "beginnings": np.flatnonzero(excerpt.begins).tolist(),
            "places": np.searchsorted(around, examples).tolist(),
        }
    return contents


def write_page(path: Path, contents: JsonObject) -> None:
    """Write one file that needs no other. An earlier one stands until it is whole."""
    template, style, script = (
        resources.files("sennit.cli.page").joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    # Only a "<" could end the element that holds the data, or open a comment in it.
    data = json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    with replacing(path) as temporary:
        temporary.write_text(string.Template(template).substitute(style=style, script=script, data=data), "utf-8")
