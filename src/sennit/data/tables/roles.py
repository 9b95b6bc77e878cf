"""Telling the columns of numbers that are not measurements: identifiers, labels and dates."""

import re
import unicodedata

from sennit.data.tables.records import Role

_IDENTIFIERS = {"id", "uid", "uuid", "identifier", "barcode", "zip", "zipcode", "postcode", "mrn", "accession"}
# These name an identifier only after a thing, as in `sample_no`. Alone or after other words they can be measured:
# NO is a gas, and there are refractive indices and numbers of cells.
_NUMBERINGS = {"no", "nr", "num", "number", "index", "idx", "code", "key", "#"}
_THINGS = {
    *("sample", "specimen", "subject", "patient", "participant", "respondent", "customer", "user", "animal"),
    *("record", "row", "case", "item", "serial", "run", "trial", "batch", "lot", "plate", "well", "site", "station"),
    *("replicate", "observation", "obs", "name", "mouse", "rat", "cage", "plot", "tube", "vial", "donor"),
}
_OUTCOMES = {"target", "label", "class"}
_CATEGORIES = {*_OUTCOMES, "category", "group", "cluster", "type", "species", "cultivar", "diagnosis", "outcome"}
_DATES = {"date", "datum", "fecha", "datetime"}
# What an experiment may well step through as 1, 2, 3.
_QUANTITIES = {
    *("x", "y", "z", "age", "dose", "depth", "height", "length", "width", "distance", "position", "angle", "size"),
    *("mass", "weight", "volume", "concentration", "conc", "temperature", "temp", "pressure", "ph", "speed", "load"),
    *("voltage", "current", "frequency", "level", "count", "score", "value", "t", "time", "duration", "day", "days"),
    *("hour", "hours", "week", "month", "year", "years", "s", "ms", "min", "m", "cm", "mm", "g", "kg", "mg", "ml"),
}
_FEWEST_COUNTED = 20


def role_of(name: str | None, *, is_whole: bool, is_rising: bool, counted_rows: int) -> Role:
    """What a column of numbers is for.

    Args:
        name: Its header, or None if the table has none.
        is_whole: Whether it holds only whole numbers.
        is_rising: Whether each is greater than the last.
        counted_rows: The number of rows if it is the first column and counts them from 0 or 1, or else 0.
    """
    if name is not None and re.fullmatch(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__", name):
        return "identifier"
    words = _words(name or "") or [""]
    if _DATES & {words[0], words[-1]} and "to" not in words and "since" not in words:
        return "dates"
    if len(words) == 1 and words[0] in _OUTCOMES:
        return "label"
    if len(words) == 2 and words[0] in _THINGS and words[1] == "id":  # Its parts may be numbered, as in 12.1.
        return "identifier"
    # With a unit, ID is an inner diameter.
    if not is_whole or any(_QUANTITIES.issuperset(_words(unit)) for unit in re.findall(r"[(\[](\w+)", name or "")):
        return "feature"
    is_numbering = words[-1] in (_NUMBERINGS if len(words) == 1 else ("no", "nr", "#"))
    if _names_an_identifier(words) or (is_rising and is_numbering):
        return "identifier"
    if words[-1] in _CATEGORIES:
        return "label"
    is_quantity = _QUANTITIES.intersection(words) or re.search(r"[(\[]", name or "")
    return "identifier" if counted_rows >= _FEWEST_COUNTED and not is_quantity else "feature"


def is_heading(text: str) -> bool:
    """Whether this is a usual name for a column that holds no measurement."""
    words = _words(text)
    is_plain = bool(words) and not any(map(str.isdigit, text))
    return is_plain and (_names_an_identifier(words) or " ".join(words) in _CATEGORIES | _DATES | {"time", "country"})


def _names_an_identifier(words: list[str]) -> bool:
    if _IDENTIFIERS & {words[0], words[-1]}:
        return True
    joined = "".join(words)
    return any(joined.removesuffix(ending) in _THINGS for ending in ("", "id", *_NUMBERINGS)) or (
        words[0] in _THINGS and words[-1] in _NUMBERINGS
    )


def _words(name: str) -> list[str]:
    """Those of `sample_id`, `Sample ID` or `sampleId`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+|#", spaced.casefold())
