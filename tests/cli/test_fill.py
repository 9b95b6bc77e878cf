"""`sennit fill` changes a table's empty cells, and nothing else."""

import csv
import io
import re
import zipfile
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference

import sennit as sn
from sennit.data import open_data
from sennit.data.readers.delimited import copy_delimited

# The second column is twice the first, and 10 more.
A = np.random.default_rng(0).permutation(40) + 0.5
X = np.stack([A, 2 * A + 10], 1)
GAPS = X.copy()
GAPS[[3, 7, 11], [0, 1, 1]] = np.nan


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_filled(name):
    np.testing.assert_allclose(open_data(name)[:], X, atol=0.5)


@pytest.mark.slow
def test_text_is_the_same_to_the_byte(sennit):
    cells = [[f"{value:.2f}".replace(".", ",") for value in row] for row in X]
    cells[3][0], cells[7][1], cells[11][1] = "GAP", "GAP", "GAP"
    lines = [f'{n:03};"=Bä; ""{n}""\r\nx"; {a};{b}\r\n' for n, (a, b) in enumerate(cells)]
    marked = "".join(["\ufeffSurvey\r\n\r\nid;site;a;b\r\n;;m;kg\r\n", *lines[:5], ";;;\n", *lines[5:], "Mean;;20;50"])
    text = marked.replace("GAP", "n/a", 1).replace("GAP", '""', 1).replace(";GAP", "")
    Path("t.csv").write_bytes(text.encode())
    status, printed = sennit("fill", "t.csv", "--out", "f.csv")
    assert (status, "Filled 3 cells" in printed) == (0, True)
    assert float(re.search(r"the error is (\S+)", printed)[1]) < 0.3
    assert re.fullmatch(re.escape(marked).replace("GAP", r"\d+(,\d+)?"), Path("f.csv").read_bytes().decode())
    assert_filled("f.csv")


@pytest.mark.slow
def test_percentages_truths_and_a_single_column_keep_their_manner():
    lines = [f"{a}%,{a},{str(a > 20).upper()}" for a in A]
    Path("t.csv").write_text("\n".join(["p,a,big", *lines, ",38,"]))
    sn.unsup.fill_file("t.csv", "f.csv")
    percentage, _, truth = Path("f.csv").read_text().splitlines()[-1].split(",")
    assert (float(percentage[:-1]), percentage[-1], truth) == (pytest.approx(38, abs=0.5), "%", "TRUE")
    Path("t.txt").write_text("x\n1\n\n3\n")
    sn.unsup.fill_file("t.txt", "f.txt")
    assert Path("f.txt").read_text() == "x\n1\n2\n3\n"


@pytest.mark.slow
@settings(max_examples=40, deadline=None)
@given(st.lists(st.text('a,;" \n\r', max_size=4), min_size=3, max_size=3), st.integers(0, 4))
def test_only_the_chosen_cell_changes(tmp_path_factory, cells, place):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[1, 2, 3, 4, 5], cells, [6, 7, 8, 9, 0]])
    copy_delimited(path, path.with_suffix(".new"), {1: {place: "1,5"}})
    old, new = (
        list(csv.reader(io.StringIO(file.read_bytes().decode(), newline=""), skipinitialspace=True))
        for file in (path, path.with_suffix(".new"))
    )
    old[1] += [""] * (place - 2)
    old[1][place] = "1,5"
    assert new == old


def test_a_workbook_keeps_its_formulas_styles_charts_and_other_sheets(caplog):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes & <more>"])
    sheet = workbook.create_sheet("Data")
    for row in [
        ["Survey"],
        ["name", "a", "b"],
        *([f"S{n}", *(None if np.isnan(v) else v for v in GAPS[n])] for n in range(40)),
    ]:
        sheet.append(row)
    sheet["B6"].number_format = "0.000"
    sheet["C14"] = "=NA()"
    chart = BarChart()
    chart.add_data(Reference(sheet, 2, 3, 2, 42))
    sheet.add_chart(chart)
    workbook.save("t.xlsx")
    assert sn.unsup.fill_file("t.xlsx", "f.xlsx").cells == 2
    assert "hold formulas" in caplog.text
    old, new = (openpyxl.load_workbook(name)["Data"] for name in ("t.xlsx", "f.xlsx"))
    changed = {cell.coordinate: cell.value for row in new for cell in row if cell.value != old[cell.coordinate].value}
    assert changed == pytest.approx({"B6": X[3, 0], "C10": X[7, 1]}, abs=0.5)
    assert new["B6"].number_format == "0.000"
    with zipfile.ZipFile("t.xlsx") as before, zipfile.ZipFile("f.xlsx") as after:
        assert [name for name in before.namelist() if before.read(name) != after.read(name)] == [
            "xl/worksheets/sheet2.xml"
        ]


def test_a_blank_row_of_a_workbook_with_one_column():
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"], workbook.active["A4"] = "x", 1, 3
    workbook.save("t.xlsx")
    sn.unsup.fill_file("t.xlsx", "f.xlsx")
    assert list(openpyxl.load_workbook("f.xlsx").active.values) == [("x",), (1,), (2,), (3,)]


def test_parquet_keeps_its_types():
    Path("a=1").mkdir()
    np.savetxt("t.csv", GAPS, delimiter=",", header="a,b", comments="")
    columns = "9007199254740993 AS id, TIMESTAMPTZ '2024-01-02' AS day, a::FLOAT AS a, try_cast(b AS UTINYINT) AS b"
    duckdb.sql(f"SELECT {columns} FROM 't.csv'").write_parquet("a=1/t.parquet")
    sn.unsup.fill_file("a=1/t.parquet", "a=1/f.parquet")
    old, new = (duckdb.read_parquet(f"a=1/{name}.parquet", hive_partitioning=False) for name in "tf")
    assert (new.columns, new.types) == (old.columns, old.types)
    assert new.select("id, day::VARCHAR").fetchall() == old.select("id, day::VARCHAR").fetchall()
    assert_filled("a=1/f.parquet")


def test_an_array_keeps_its_type_and_a_column_with_nothing_known(caplog):
    np.save("t.npy", np.asfortranarray(np.c_[GAPS, np.full(40, np.nan)], np.float16))
    sn.unsup.fill_file("t.npy", "f.npy")
    filled = np.load("f.npy")
    assert (filled.dtype, np.isnan(filled[:, 2]).all(), "stay empty: 2" in caplog.text) == (np.float16, True, True)
    np.testing.assert_allclose(filled[:, :2], X, atol=0.5)
    np.testing.assert_array_equal(filled[:, :2][~np.isnan(GAPS)], X[~np.isnan(GAPS)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t.csv --out t.csv", "--out would overwrite t.csv"),
        ("t.csv --out f.xlsx", "--out must name a .csv file"),
        ("t.npz --out f.npz", "t.npz cannot be filled"),
        ("u.csv --out f.csv", "u.csv does not exist"),
    ],
)
def test_what_cannot_be_filled(sennit, arguments, message):
    Path("t.csv").write_text("a,b\n1,2\n3,\n")
    np.savez("t.npz", GAPS)
    status, printed = sennit("fill", *arguments.split())
    assert (status, message in printed) == (1, True)


def test_a_code_for_a_failed_reading_is_kept_and_not_learned_from(sennit):
    rng = np.random.default_rng(0)
    whole = 7 + rng.normal(size=(80, 2)) @ rng.normal(size=(2, 4))
    given = whole.copy()
    given[:6, 3], given[10::7, 3] = -999, np.nan
    np.save("coded.npy", given)
    assert sennit("fill", "coded.npy", "--out", "filled.npy")[0] == 0
    assert (np.load("filled.npy")[:6, 3] == -999).all()
    np.testing.assert_allclose(np.load("filled.npy")[6:], whole[6:], atol=0.3 * whole[:, 3].std())
