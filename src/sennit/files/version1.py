"""How each built-in class differs from its description in format version 1: one row a class.

A row edits a `Part` in place. It also serves the subclasses that have no row of their own, users' included.
"""

from collections.abc import Callable
from typing import Any

from sennit.core.names import named
from sennit.core.param import State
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

_AUTOENCODER = "encoder decoder criterion beta normalize training terms sparsifier center skip transcoder row_scaling"


@module("TopK", "BatchTopK", "ReLU", "JumpReLU", "Gated")
def _sparsifier(old: Part) -> None:
    old.setdefault("lam", 0.0)
    old["regularizer"] = None
    old.arrange("lam regularizer")
    if old.is_a("TopK"):
        old["signed"] = False
        old.arrange("lam regularizer k signed")
    elif old.is_a("JumpReLU") or old.is_a("Gated"):
        old["k"] = old["control"] = None
        old.arrange("lam regularizer k control")
    if old.is_a("JumpReLU"):
        old["atom_length"] = 1.0
        old.arrange("lam regularizer k control threshold atom_length")


@module("AutoEncoder")
def _autoencoder(old: Part) -> None:
    """Its flags `lam`, `penalty`, `k` and `revive_after` become a sparsifier and terms."""
    defaults = {"training": False, "sparsifier": None, "center": False, "skip": None, "transcoder": False}
    for name, default in defaults.items():
        old.setdefault(name, default)
    old["row_scaling"] = None
    terms, lam, penalty = list(old.get("terms", ())), old.pop("lam"), old.pop("penalty")
    if old.is_a("SparseAutoEncoder"):
        old["hookpoint"] = old["peer"] = None
        k, rule = old.pop("k"), old["sparsifier"]
        if k is not None:
            old["sparsifier"] = part("TopK", lam=lam, regularizer=None, k=k, signed=True)
        elif rule is None:
            old["sparsifier"] = part("Penalized", lam=lam, regularizer=None)
        elif isinstance(rule, Part) and rule.cls in map(named, ("sennit.ReLU", "sennit.TopK", "sennit.BatchTopK")):
            rule["lam"] += lam
        elif lam:
            terms.insert(0, part("CodePenalty", lam=lam, penalty=None))
        idle, after, _ = old.pop("idle"), old.pop("revive_after"), old.pop("worst_error")
        if after:
            turn = State(0.0, full_precision=True)
            terms.append(part("DeadUnits", idle=idle, turn=turn, after=after, weight=1 / 32, training=old["training"]))
    elif penalty is not None:
        terms.insert(0, part("CodePenalty", lam=lam, penalty=penalty))
    old["terms"] = tuple(terms)
    old.arrange(_AUTOENCODER + " hookpoint peer" * old.is_a("SparseAutoEncoder"))


# Pipelines.


@module("Pipeline")
def _pipeline(old: Part) -> None:
    old["peaks"] = None
    old.arrange("preprocess model peaks" + " target" * old.is_a("TranscoderPipeline"))


@module("Preprocessor")
def _preprocessor(old: Part) -> None:
    old.rename(column_names="columns")
    for name in ("columns", "column_scale", "origin", "fill"):
        old.setdefault(name, None)
    old.arrange("sample_shape contrast whiten scale columns column_scale origin fill")


# Objects that only pickles hold.


@pickled("EarlyStopping")
def _early_stopping(old: dict[str, Any]) -> None:
    for name, default in {"_follows_validation": False, "_sign": 1, "_restore_best": False}.items():
        old.setdefault(name, default)


@pickled("DictionaryEstimator")
def _dictionary_estimator(old: dict[str, Any]) -> None:
    for name, default in {"l2": 0.0, "k": None, "error": None, "nonnegative_atoms": None, "center": None}.items():
        old.setdefault(name, default)
    old["penalty"] = None


@pickled("PSDEstimator")
def _psd_estimator(old: dict[str, Any]) -> None:
    old.setdefault("center", None)
    old["penalty"] = None


@pickled("SparseAutoEncoderEstimator")
def _sparse_autoencoder_estimator(old: dict[str, Any]) -> None:
    old["penalty"] = None
