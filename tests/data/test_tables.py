"""A table as a spreadsheet really saves it gives the clean table's rows, or a message that names the cause."""

import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.data import DataError, open_data
from sennit.data.tables import numbers, parsing

CLEAN = "depth,mass,flux\n1.5,1200,-3\n2.25,1350.5,4e-3\n0.5,900,7\n"
VALUES = np.float32([[1.5, 1200, -3], [2.25, 1350.5, 4e-3], [0.5, 900, 7]])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text, name="x.csv", **options):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return open_data(name, **options)


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac, no last line end": CLEAN.replace("\n", "\r").strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  "),
    "numpy": "# " + CLEAN,
    "spaces around cells": CLEAN.replace(",", " , "),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "points between thousands": GERMAN.replace("1200", "1.200").replace("1350", "1.350"),
    "spaces between thousands": GERMAN.replace("1200", "1\u00a0200").replace(";-3", ";−3"),
    "commas between thousands": CLEAN.replace("1200", '"1,200"').replace("1350.5", '"1,350.5"'),
    "blank rows": "\n" + CLEAN.replace("-3\n", "-3\n\n  \n,,\n") + ",,\n",
    "title": "Survey of 2024,,\n,,\n" + CLEAN,
    "title with a comma": "Survey, in full\n\n" + GERMAN,
    "notes above": "# Exported: 2024-01-02\n# Rows: 3\nsep=,\n" + CLEAN,
    "an instrument's notes": "Model,X200\nRun,17\nGain,2.5\n\n" + CLEAN,
    "a year for a title": "2024,,\n" + CLEAN,
    "blank columns": GERMAN.replace("\n", ";;;\n"),
    "units": CLEAN.replace("flux\n", "flux\nm,kg,1/s\n"),
    "units and an identifier": "id,depth,mass,flux\n,m,-,\nA,1.5,1200,-3\nB,2.25,1350.5,4e-3\nC,0.5,900,7\n",
    "no units": CLEAN.replace("flux\n", "flux\n-,-,-\n"),
    "repeated groups above the names": "Size,Size,Result\n" + CLEAN,
    "a name over two rows": "depth,Results,\n" + CLEAN.removeprefix("depth"),
    "accountants' minus": CLEAN.replace(",-3", ",(3)"),
    "currency and percent": CLEAN.replace("1200", '"$1,200"').replace("0.5,900", "50%,900 €"),
    "mean and deviation": CLEAN.replace("\n", ",s\n") + "1.42,1150.17,1.33,Mean\n0.88,229.35,5.13,SD\n",
    "statistics in another language": CLEAN.replace("\n", ",s\n") + "1.42,1150.17,1.33,Media\n0.88,229.35,5.13,DE\n",
    "statistics without labels": CLEAN + "\n1.417,1150.167,1.335\n",
    "footnotes": CLEAN + "\nMeasured twice\n* a guess\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "groups above the names": "Sample,,Result\n" + CLEAN,
    "separator at each end of line": CLEAN.replace("\n", ",\n"),
    "index of pandas": ",depth,mass,flux\n0,1.5,1200,-3\n1,2.25,1350.5,4e-3\n2,0.5,900,7\n",
    "text columns": 'id,depth,mass,note,flux\n1_1,1.5,1200,"a,\nb",-3\n1_2,2.25,1350.5,7,4e-3\n2_1,0.5,900,c,7\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_table(form):
    rows = table(FORMS[form])
    assert rows.columns == ("depth", "mass", "flux")
    np.testing.assert_array_equal(rows[:], VALUES, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("900", ""), "an empty cell in line 4, in the column 'mass'"),
        (CLEAN.replace(",7", ""), "an empty cell in line 4, in the column 'flux'"),
        (CLEAN.replace("1.5,1200,-3", "1.5,,"), "an empty cell in line 2, in the column 'mass'"),
        (CLEAN.replace("1.5,1200,-3", "?,?,?"), r"'\?' in line 2"),
        ("Title\n\n" + CLEAN.replace("2.25", "n/a"), "'n/a' in line 5, in the column 'depth'"),
        (CLEAN.replace("900", "NaN"), "'NaN' in line 4"),
        (CLEAN.replace("900", "#DIV/0!"), "'#DIV/0!' in line 4"),
        (GERMAN.replace("0,5;900", "0.5;900"), "'0.5' in line 4"),
        (CLEAN.replace("flux\n", "flux\n<0.1,n.d.,n.d.\n"), "'<0.1' in line 2"),
        ("x\nbroken\n1\n2\n3\n", "'broken' in line 2"),
        ("x\n1\n\n3\n4\n", "an empty cell in line 3"),
        (CLEAN.encode("utf-16"), "not UTF-8.*Save it as 'CSV UTF-8'"),
        (CLEAN.replace("mass", "Größe").encode("cp1252"), r"not UTF-8.*Gr\\xf6\\xdfe.*Save it as 'CSV UTF-8'"),
        (CLEAN.replace("900", "9,00"), "4 cells in line 4, but 3 columns"),
        ("a;b\n1,200;3\n4,500;6\n", "'4,500', whose comma may mark decimals or thousands"),
        (CLEAN.replace("mass", "depth"), "2 columns named 'depth'"),
        ("a;b\n1.200;3\n900;6\n", "'1.200', whose point may mark decimals or thousands"),
        ('a,b,note\n1,2,x\n3,4,"5 inch\n6,7,y\n', "a quote in line 3 that is never closed"),
        ("a,b,c\n1,,\n" + "a,b,c\n1,2,3\n", "'a' in line 3"),
        (CLEAN.replace("mass", "質量、").encode("shift_jis"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("depth,mass\n", "no rows of numbers"),
        ("name,town\nAda,Bath\n", "no column of numbers"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(DataError, match=f"x.csv .*{message}"):
        table(text)


def test_blank_columns_get_no_warning(caplog):
    table(GERMAN.replace("\n", ";;\n"))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1\n\n\n4\n\n\n", [1, np.nan, np.nan, 4]),
        ('x\n""\n2\n""\n', [np.nan, 2, np.nan]),
        ("x;\n1,5;\n;\n3;\n", [1.5, np.nan, 3]),
        ("x\n1,5\n\n2,25\n", [1.5, np.nan, 2.25]),
        ("x\r\r\n1\r\r\n2\r\r\n3\r\r\n", [1, 2, 3]),
    ],
)
def test_a_blank_line_in_a_single_column_is_an_empty_cell(text, expected):
    np.testing.assert_array_equal(table(text, "x.txt", missing="keep")[:].ravel(), expected)


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        *((name, range(1, 31), False) for name in ("sample_id", "Sample No.", "Probe", "#", "Unnamed: 0", "")),
        *((name, [7, 3, 3] * 10, False) for name in ("patientID", "subject", "ID", "class", "Cell type")),
        ("target", np.arange(30) / 7, False),
        ("Date", range(45300, 45330), False),
        *((name, range(1, 31), True) for name in ("dose", "Depth (m)", "t", "age_years")),
        *((name, [7, 3, 3] * 10, True) for name in ("NO", "lipid", "body mass index", "number of cells", "Probe")),
        ("ID", np.arange(30) / 7, True),
        ("sample_id", np.arange(30) // 3 + 0.1, False),
        ("Tree No.", range(300, 330), False),
        ("Mouse", [7, 3, 3] * 10, False),
        ("sampled", range(20240101, 20240131), False),
        ("reads", range(20240111, 20240141), True),
        *((name, [7, 3, 3] * 10, True) for name in ("ID (mm)", "serum NO")),
        ("year", range(1990, 2020), True),
    ],
)
def test_identifiers_labels_and_dates_are_told_from_measurements(caplog, name, values, is_feature):
    caplog.set_level("INFO", "sennit")
    text = f"{name},a\n" + "".join(f"{value},{row % 7}.5\n" for row, value in enumerate(values))
    assert table(text).columns == ((name, "a") if is_feature else ("a",))
    assert (f"not learned: {name!r}" in caplog.text) != is_feature
    assert table(text, columns=[name])[:].ravel() == pytest.approx(list(values))


@pytest.mark.parametrize(
    "last",
    ["SD,3,9,good", "Max,3,9,good", "17,3,9,average", "centre,3.5,15.1667,good", "S7,,,"],
)
def test_a_last_sample_is_not_taken_for_a_summary(last):
    lines = [f"S{n},{n},{n * n},good" for n in range(1, 7)]
    assert len(table("\n".join(["name,a,b,rating", *lines, last]), missing="keep")) == 7


def test_summaries_in_a_column_of_identifiers_below_many_rows():
    x = np.random.default_rng(0).normal(size=(9000, 2)).round(3)
    summaries = [("SD", *x.std(0, ddof=1)), ("n", 9000, 9000), ("Median", *np.median(x, 0))]
    lines = [",".join(map(str, row)) for row in [("id", "a", "b"), *zip(range(9000), *x.T), *summaries]]
    np.testing.assert_array_equal(table("\n".join(lines)).precise(slice(None)), x)


@pytest.mark.parametrize("corner", ["id,", "Probe,", ""])
@pytest.mark.parametrize("label", ["S{},", "{},"])
def test_a_few_wavelengths_are_a_header(corner, label):
    lines = [f"{label.format(n) if corner else ''}0.{n},0.5,0.6{n},0.9" for n in range(1, 26)]
    rows = table("\n".join([f"{corner}405,488,561,640", *lines]))
    assert (rows.columns, len(rows)) == (("405", "488", "561", "640"), 25)


def test_numbers_in_order_and_far_from_their_columns_are_a_header():
    assert table("405.5,488,561\n10,22,13\n52,3,7\n2,2,9\n").columns == ("405.5", "488", "561")


def test_names_that_differ_in_case_are_kept():
    assert table("t,T\n1.5,2\n3,4\n").columns == ("t", "T")
    duckdb.sql("SELECT 1.5 AS t, [1] AS list, 2.5 AS Q").write_parquet("x.parquet")
    renamed = Path("x.parquet").read_bytes().replace(b"\x01Q", b"\x01T")
    assert table(renamed, "x.parquet").columns == ("t", "T")


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.npy"])
def test_rows_with_missing_values_are_refused_skipped_or_kept(caplog, name):
    values = [[1.5, 2], [np.nan, 3], [4, 5], [6, np.nan]]
    Path("x.csv").write_text("a,b\n1.5,2\n,3\n4,5\n6,N/A\n")
    duckdb.read_csv("x.csv", na_values=["", "N/A"]).write_parquet("x.parquet")
    np.save("x.npy", values)
    with pytest.raises(DataError, match="`missing=`"):
        open_data(name)[:]
    np.testing.assert_array_equal(open_data(name, missing="keep")[:], values)
    assert open_data([name, name], missing="skip")[[3, 0]].tolist() == [[4, 5], [1.5, 2]]
    assert f"2 of the 4 rows of {name}" in caplog.text


def test_a_whole_column_may_be_missing_but_a_word_is_no_missing_value():
    np.testing.assert_array_equal(table("a,b\n,7\n", columns=["a", "b"], missing="keep")[:], [[np.nan, 7]])
    for word in ("#DIV/0!", "inf"):
        with pytest.raises(DataError, match=f"'{word}' in line 4"):
            table(CLEAN.replace("1200", "").replace("900", word), missing="keep")
    with pytest.raises(DataError, match="Every row"):
        table("a,b\n1,\n,2\n", missing="skip")
    with pytest.raises(ValueError, match="missing must be"):
        table(CLEAN, missing=True)


def test_a_fault_far_down_is_found_and_matters_only_if_its_column_is_used(monkeypatch):
    monkeypatch.setattr(parsing, "_CELLS_AT_ONCE", 1)
    text = "a;b\n" + "".join(f"{row};{row * row}\n" for row in range(300)) + "5;1,234\n"
    with pytest.raises(DataError, match="'1,234' in line 302, in the column 'b'"):
        table(text)
    assert table(text, exclude="b")[:].ravel().tolist() == [*range(300), 5]


def test_what_is_left_out_is_named(caplog):
    caplog.set_level("INFO", "sennit")
    lines = [f"row {n},{n},{n * n},2024-01-0{n}" for n in range(1, 8)]
    rows = table("\n".join(["name,a,b,day", *lines, "Total,28,140,"]))
    assert (rows.columns, len(rows)) == (("a", "b"), 7)
    assert "'name' (text, such as 'row 1'), 'day' (dates)" in caplog.text
    assert "From line 9 on, x.csv holds totals" in caplog.text


@pytest.mark.parametrize(
    ("first", "is_header"),
    [
        ("0,1,2,3,4,5", True),
        ("2000,2005,2010,2015,2020,2025", True),
        ("700.5,650,610.2,600,450,400", True),
        ("rain,3,1,4,2,5", True),
        ("3,1,4,1,5,9", False),
    ],
)
def test_a_header_of_numbers_is_told_from_data(caplog, first, is_header):
    rows = table(f"{first}\n2,7,1,8,2,8\n1,4,1,4,2,1\n")
    assert rows.columns == (tuple(first.split(",")) if is_header else None)
    assert (len(rows), "no header" in caplog.text) == (3 - is_header, not is_header)


@pytest.mark.slow
@given(st.floats(-1e12, 1e12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_is_read_back_from_each_way_of_writing_it(value, marks):
    cell = f"{value:,.2f}".translate(str.maketrans(",.", marks))
    assert numbers.notation_of("x", [cell]).parse(cell) == round(value, 2)


def test_columns_are_chosen_by_name_in_any_case_or_by_number():
    np.testing.assert_array_equal(table(CLEAN, columns=["FLUX, depth"])[:], VALUES[:, [2, 0]])
    assert table(CLEAN, columns=["FLUX", "mass"], exclude=["mass"]).columns == ("flux",)
    assert table('"mass, dry",b\n1.5,2\n', columns=["mass, dry"]).columns == ("mass, dry",)
    np.save("x.npy", VALUES)
    np.testing.assert_array_equal(open_data("x.npy", exclude=[1])[:], VALUES[:, [0, 2]])
    for options, message in [
        ({"exclude": ["size"]}, "no column 'size'. It has 'id'"),
        ({"columns": ["note"]}, "'note' .text.* of x.csv cannot be used"),
        ({"columns": ["mass,Mass"]}, "named twice"),
        ({"exclude": ["depth,mass,flux"]}, "no column of numbers"),
    ]:
        with pytest.raises(DataError, match=message):
            table(FORMS["text columns"], **options)


def test_files_are_joined_by_name_and_an_array_by_order():
    table(CLEAN, "a.csv")
    table("Flux\tdepth\tmass\n3\t1.5\t2\n", "b.TSV")
    np.save("c.npy", [[4, 5, 6]])
    assert open_data(["a.csv", "b.TSV", "c.npy"])[3:].tolist() == [[1.5, 2, 3], [4, 5, 6]]
    table("flux,depth,mass,more\n3,1.5,2,0\n", "d.csv")
    with pytest.raises(DataError, match="d.csv has 4 columns, but a.csv has 3"):
        open_data(["a.csv", "d.csv"])


def test_tables_beside_arrays_in_a_folder_are_skipped_with_a_warning(caplog):
    table(CLEAN, "labels.csv")
    assert open_data(".").shape == (3, 3)
    np.save("x.npy", np.eye(2))
    assert (open_data(".").shape, "'labels.csv' and any other tables" in caplog.text) == ((2, 2), True)


def test_parquet(caplog):
    caplog.set_level("INFO", "sennit")
    Path("a=1").mkdir()
    cells = "(1.5::FLOAT, 'x', 2, true, DATE '2024-01-02', NULL), (2.5, 'y', 4, false, NULL, 0.25)"
    duckdb.sql(f'FROM (VALUES {cells}) t("a ""b", name, count, flag, day, gaps)').write_parquet("a=1/x[1].parquet")
    rows = open_data("a=1", exclude=["gaps"])
    assert (rows.columns, rows[:].tolist()) == (('a "b', "count", "flag"), [[1.5, 2, 1], [2.5, 4, 0]])
    assert "'name' (text, such as 'x'), 'day' (dates)" in caplog.text
    with pytest.raises(DataError, match="an empty cell in row 0 .*, in the column 'gaps'"):
        open_data("a=1")
    with pytest.raises(DataError, match="x.parquet cannot be read: it is damaged"):
        table(Path("a=1/x[1].parquet").read_bytes()[:-20], "x.parquet")


@pytest.mark.parametrize(("name", "module"), [("x.parquet", "duckdb"), ("x.h5", "h5py")])
def test_a_missing_library_gets_the_line_that_installs_it(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f"{name} needs {module}.*pip install {module}"):
        table("", name)


GROUPS = np.random.default_rng(0).normal(10, 2, (4, 3, 2)).round(2)


@pytest.mark.parametrize(
    "statistics",
    [{"{} Total": np.sum}, {"Total": np.sum}, {"Subtotal": np.sum}, {"Mean": np.mean, "SD": np.std, "n": np.size}],
)
@pytest.mark.parametrize("last", ["", "Grand Total,{:.2f},{:.2f}".format(*GROUPS.sum((0, 1)))])
def test_the_statistics_below_each_group_are_left_out(caplog, statistics, last):
    lines = ["site,a,b"]
    for site, group in zip("ABCD", GROUPS):
        lines += [f"{site},{a},{b}" for a, b in group]
        lines += [
            f"{label.format(site)},{of(group[:, 0]):.2f},{of(group[:, 1]):.2f}" for label, of in statistics.items()
        ]
    np.testing.assert_array_equal(table("\n".join([*lines, last])).precise(slice(None)), GROUPS.reshape(-1, 2))
    assert "The first is line 5" in caplog.text


@pytest.mark.parametrize("labels", [("good", "poor", "average"), ("mean", "sd", "n"), ("free", "bound", "total")])
def test_samples_that_are_labelled_like_statistics_stay(labels):
    lines = [f"{label},{a},{b}" for group in GROUPS for label, (a, b) in zip(labels, group)]
    assert len(table("\n".join(["kind,a,b", *lines]))) == 12


def test_marks_that_first_appear_far_down_between_semicolons():
    whole = "a;b\n" + "".join(f"{row % 7};{row % 5}\n" for row in range(250))
    assert table(whole + "1.234;2,5\n")[-1:].tolist() == [[1234, 2.5]]
    assert table(whole + "1.25;2\n")[-1:].tolist() == [[1.25, 2]]
    with pytest.raises(DataError, match="'1.234', whose point may mark decimals or thousands"):
        table(whole + "1.234;2\n")
