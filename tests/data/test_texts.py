"""Text as people save it."""

import itertools
import json

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.data import texts
from sennit.data.errors import DataError
from sennit.data.texts import Texts, in_pieces

DOCUMENTS = ["A rope is plaited.\nSailors call it sennit.\n", "Déjà vu, 縄"]


def read(*paths):
    return ["".join(document) for document in Texts(paths)]


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("a.txt", "utf-8", "\n"), ("A.TXT", "utf-8-sig", "\r\n"), ("a.txt", "utf-8", "\r")],
)
def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text("".join(DOCUMENTS), encoding, newline=newline)
    assert read(tmp_path / name) == read(tmp_path) == ["".join(DOCUMENTS)]


@pytest.mark.parametrize(
    "record",
    [lambda t: t, lambda t: {"id": "7", "text": t}, lambda t: {"url": "x", "Text": t}, lambda t: {"n": 1, "body": t}],
)
def test_each_line_of_json_is_a_document(tmp_path, record):
    (tmp_path / "a.jsonl").write_text("\r\n\n".join(json.dumps(record(text)) for text in DOCUMENTS), "utf-8-sig")
    assert read(tmp_path / "a.jsonl") == DOCUMENTS


def test_each_row_of_parquet_is_a_document_and_a_column_can_be_named(tmp_path):
    query = f"""COPY (SELECT unnest(?) AS "a ""b", 'x' AS title, 1 AS n) TO '{tmp_path}/a.parquet'"""
    duckdb.connect().execute(query, [[DOCUMENTS[0], None, DOCUMENTS[1]]])
    assert read(tmp_path / 'a.parquet:a "b') == DOCUMENTS
    with pytest.raises(DataError, match='Its fields of text are a "b, title: name one'):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_ids_of_chats_are_not_taken_for_their_text(tmp_path, name):
    duckdb.connect().execute(f"COPY (SELECT 'c7' AS id, [{{'content': 'A rope.'}}] AS messages) TO '{tmp_path / name}'")
    with pytest.raises(DataError, match="Text inside messages is not read"):
        read(tmp_path / name)
    assert read(tmp_path / f"{name}:id") == ["c7"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "rope".encode("utf-16"), "not text in UTF-8"),
        ("a.txt", "rope".encode("utf-16-le"), "not text in UTF-8"),
        ("a.txt", "déjà".encode("cp1252"), "not text in UTF-8"),
        ("a.jsonl", b'"a"\n{"text": \n', "Line 2 of .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}', "Line 2 of .* has no text named 'text'"),
        ("a.jsonl", b"[1, 2]", "neither a JSON string nor an object"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.docx", b"", "a host of text reads .txt, .jsonl, .parquet"),
    ],
)
def test_a_file_that_holds_no_text_is_named_with_the_cause(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


@given(st.lists(st.text("ab \n", max_size=30), max_size=6))
def test_pieces_are_short_and_lose_nothing(parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_PIECE", 8)
        pieces = list(in_pieces(parts))
    assert "".join(pieces) == "".join(parts)
    assert max(map(len, pieces)) <= 8
    assert all(after.startswith(" ") or len(before) == 8 for before, after in itertools.pairwise(pieces))
