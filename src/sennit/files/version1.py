"""How each built-in class differs from its description in format version 1: one row a class.

A row edits a `Part` in place. It also serves the subclasses that have no row of their own, users' included.
"""

from collections.abc import Callable
from typing import Any

from sennit.core.names import named
from sennit.files.rewriting import Part, Row, part, retired

StateRow = Callable[[dict[str, Any]], None]

MODULES: dict[str, Row] = {}
OBJECTS: dict[str, StateRow] = {}


def module(*names: str) -> Callable[[Row], Row]:
    """Declare the row of some module classes."""

    def declare(row: Row) -> Row:
        MODULES.update(dict.fromkeys(names, row))
        return row

    return declare


def pickled(*names: str) -> Callable[[StateRow], StateRow]:
    """Declare the row of some other public classes. It edits the `__dict__` that a pickle holds."""

    def declare(row: StateRow) -> StateRow:
        OBJECTS.update(dict.fromkeys(names, row))
        return row

    return declare


def named_then(name: str) -> Any:
    """A built-in by its name in a file. A class that is gone, but has a row, gets a stand-in."""
    try:
        return named(name)
    except KeyError:
        if name.removeprefix("sennit.") not in MODULES:
            raise
    return retired(name.removeprefix("sennit."))


# Layers and preprocessing.


@module("Whitening")
def _whitening(old: Part) -> None:
    old.setdefault("refinements", 0)


# Sparse coders.


@module("SparseCoder")
def _sparse_coder(old: Part) -> None:
    old.rename(nonnegative="stored_penalty")
    old["stored_penalty"] = _l1(old["stored_penalty"])


@module("LISTA")
def _lista(old: Part) -> None:
    old["stored_penalty"] = _l1(False)
    old.arrange("drive lateral threshold stored_penalty steps")


def _l1(nonnegative: bool) -> Part:
    return part("StoredPenalty", penalty_class=named("sennit.L1"), nonnegative=nonnegative)


# Autoencoders.


# Pipelines.


# Objects that only pickles hold.


@pickled("EarlyStopping")
def _early_stopping(old: dict[str, Any]) -> None:
    for name, default in {"_follows_validation": False, "_sign": 1, "_restore_best": False}.items():
        old.setdefault(name, default)


@pickled("DictionaryEstimator")
def _dictionary_estimator(old: dict[str, Any]) -> None:
    for name, default in {"l2": 0.0, "k": None, "error": None, "nonnegative_atoms": None, "center": None}.items():
        old.setdefault(name, default)


@pickled("PSDEstimator")
def _psd_estimator(old: dict[str, Any]) -> None:
    old.setdefault("center", None)
