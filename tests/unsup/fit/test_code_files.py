"""A table's other columns go with its codes, and come back with its rows."""

import csv
import datetime
from pathlib import Path

import duckdb
import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sennit as sn
from sennit.data import DataError, open_data
from sennit.data.tables.numbers import escaped, unescaped
from sennit.unsup import decode_file, encode_file


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keeping_the_first(*columns):
    """Its one code is the first of two columns, so a row's residual is the square of the second."""
    encoder = sn.Dense.from_weights(sn.Param(np.array([[1.0], [0.0]])), bias=False, activation=jax.nn.relu)
    unchanged = sn.unsup.Preprocessor.unchanged(2)
    preprocess = sn.unsup.Preprocessor((2,), None, None, unchanged.scale, columns=columns)
    return sn.unsup.Pipeline(preprocess, sn.unsup.SparseAutoEncoder(encoder))


def lines(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def encoded(text, model=("a", "b")):
    Path("t.csv").write_text(text, "utf-8")
    encode_file(keeping_the_first(*model), "t.csv", "c.csv")
    return [",".join(line) for line in lines("c.csv")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,2\n,\n3,4\n", ["row,unit_0,residual", "0,1,4", "2,3,16"]),
        ("a,b,class\n1,2,-1\n3,4,1\n", ["row,class,unit_0,residual", "0,-1,1,4", "1,1,3,16"]),
        ("Title\nb;id;a\n2;007;1,5\n\n4;8;3\n", ["id,unit_0,residual", "007,1.5,4", "8,3,16"]),
        ("a,b,site\n1,2,x\n3,4,x\n", ["site,unit_0,residual", "x,1,4", "x,3,16"]),
        ("a,b,site\n1,2,x\n\n3,4,x\n", ["row,site,unit_0,residual", "0,x,1,4", "2,x,3,16"]),
        (",a,b,residual,n,n\n5,1,2,x,y,z\n", ["column_0,residual_,n,n_,unit_0,residual", "5,x,y,z,1,4"]),
    ],
)
def test_each_row_says_where_it_came_from(text, expected):
    assert encoded(text) == expected


def test_rows_of_several_files_and_rows_that_were_kept():
    Path("t.csv").write_text("a,b\n1,2\n3,\n5,6\n")
    np.save("u.npy", [[7, 8]])
    encode_file(keeping_the_first("a", "b"), open_data(["t.csv", "u.npy"], missing="skip"), "c.csv")
    assert [line[:3] for line in lines("c.csv")[1:]] == [["t.csv", "0", "1"], ["t.csv", "2", "5"], ["u.npy", "0", "7"]]


TEXTS = ["=1+1", "+49 30", "-x", "@me", "'=quoted", "#N/A", 'Bä "1";\n2', "\tx"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_text_stays_text_and_all_comes_back(suffix):
    Path("year=2024").mkdir()
    days = [datetime.date(2024, 1, day) for day in range(1, 9)]
    frame = pd.DataFrame({"id": range(11, 19), "=note": TEXTS, "day": days, "year": np.arange(1990, 1998), "-b": 0.5})
    model = keeping_the_first("year", "-b")
    codes, rows = f"year=2024/c{suffix}", f"year=2024/r{suffix}"
    assert encode_file(model, frame, codes) == (8, 1)
    assert decode_file(model, codes, rows) == (8, 2)
    decode_file(model, codes, "r.xlsx")
    sheet = openpyxl.load_workbook("r.xlsx").active
    assert list(sheet.values) == [
        ("id", "=note", "day", "year", "-b"),
        *((11 + n, text, datetime.datetime(2024, 1, n + 1), 1990 + n, 0) for n, text in enumerate(TEXTS)),
    ]
    assert {cell.data_type for cell in [*sheet["B"], *sheet[1]]} == {"s"}
    assert open_data(rows)[:].tolist() == [[year, 0] for year in range(1990, 1998)]
    if suffix == ".csv":
        assert not [cell for line in lines(rows) for cell in line if cell.startswith(tuple("=+-@\t"))]
        assert Path(rows).read_text("utf-8").startswith("\ufeff")
    if suffix == ".parquet":
        types = duckdb.read_parquet(rows, hive_partitioning=False).types
        assert list(map(str, types)) == ["BIGINT", "VARCHAR", "DATE", "FLOAT", "FLOAT"]


@given(st.text("'=+-@ \ta", max_size=5))
def test_escaping_is_undone(text):
    assert unescaped(escaped(text)) == text
    assert not escaped(text).lstrip().startswith(tuple("=+-@"))


def test_neither_row_nor_residual_is_a_code_and_another_models_codes_are_refused():
    encoded("row,b\n5,2\n3,4\n", model=("row", "b"))
    decode_file(keeping_the_first("row", "b"), "c.csv", "r.csv")
    assert lines("r.csv") == [["row_", "row", "b"], ["0", "5", "0"], ["1", "3", "0"]]
    Path("c.csv").write_text("unit_0,unit_1\n1,2\n")
    with pytest.raises(DataError, match="width of 2"):
        decode_file(keeping_the_first("a", "b"), "c.csv", "r.csv")


def test_what_a_format_cannot_hold_is_refused_and_leaves_no_file():
    with pytest.raises(DataError, match="both the columns 't' and 'T'"):
        decode_file(keeping_the_first("t", "T"), np.ones((2, 1)), "r.parquet")
    with pytest.raises(DataError, match="32,767 characters"):
        encode_file(keeping_the_first("a", "b"), pd.DataFrame({"a": [1], "b": 2, "c": "x" * 40000}), "r.xlsx")
    assert not list(Path().iterdir())
