"""Workbooks as people keep them."""

import datetime

import numpy as np
import openpyxl
import pytest

from sennit.data import DataError, open_data

TABLE = [
    ["id", "day", "depth", "mass"],
    [1, datetime.datetime(2024, 1, 2), 1.234, 1200],
    [2, datetime.datetime(2024, 1, 3), 2.25, "1.350,5"],
    [3, datetime.datetime(2024, 1, 4), 0.5, 900],
]
VALUES = [[1.234, 1200], [2.25, 1350.5], [0.5, 900]]


@pytest.fixture
def book(tmp_path):
    def save(merged=(), **sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for title, rows in sheets.items():
            sheet = workbook.create_sheet(title)
            for row in rows:
                sheet.append(row)
        for area in merged:
            sheet.merge_cells(area)
        workbook.save(tmp_path / "x.xlsx")
        return tmp_path / "x.xlsx"

    return save


def test_a_table_among_notes_titles_and_totals(book):
    rows = [["Survey of 2024"], [], *TABLE, [], ["Total", None, 3.984, 3450.5]]
    opened = open_data(book(["B1:E1"], Notes=[["Version", 2]], Data=[[None, *row] for row in rows]))
    assert (opened.columns, opened.precise(slice(None)).tolist()) == (("depth", "mass"), VALUES)


def test_one_of_several_tables_is_named(book):
    path = book(First=TABLE, Second=TABLE[:3])
    with pytest.raises(DataError, match="several sheets.*'First', 'Second'.*x.xlsx:NAME"):
        open_data(path)
    with pytest.raises(DataError, match="no sheet named 'Third'"):
        open_data(f"{path}:Third")
    assert open_data(f"{path}:second").shape == (2, 2)


def test_a_merged_cell_holds_for_each_of_its_rows(book):
    rows = [["id", "Measured", None], [None, "heat", "mass"], ["a", 20.5, 1], ["b", None, 2], ["c", 30, 3]]
    opened = open_data(book(["A1:A2", "B1:C1", "B3:B4"], Data=rows))
    assert (opened.columns, opened[:].tolist()) == (("heat", "mass"), [[20.5, 1], [20.5, 2], [30, 3]])


def test_an_error_is_named_and_no_value_is_a_gap(book):
    with pytest.raises(DataError, match="'#DIV/0!' in row 5, in the column 'depth'"):
        open_data(book(Data=[*TABLE, [4, None, "#DIV/0!", 7]]), missing="keep")
    np.testing.assert_array_equal(open_data(book(Data=[*TABLE, [4, None, "#N/A"]]), missing="keep")[3:], [[np.nan] * 2])


def test_what_is_no_workbook(tmp_path):
    (tmp_path / "x.xlsx").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match="x.xlsx is damaged, has a password or is another format"):
        open_data(tmp_path / "x.xlsx")
