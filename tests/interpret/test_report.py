"""What the report finds in a stream, against NumPy on all the rows at once."""

import base64
import io
import logging
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sennit as sn
from sennit.data import Rows
from sennit.data.sources import Opened
from sennit.interpret.report import directions, reporting
from sennit.interpret.report.corpora import ArrayCorpus, StreamCorpus
from sennit.interpret.report.reporting import features
from sennit.interpret.report.statistics import Histograms, Leaders, gather_statistics
from tests.interpret.report_cases import ListedStream, contents, explained, linear_model, top

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(2, 60, 300)
FIRSTS = np.cumsum(LENGTHS) - LENGTHS
# They grow, so that a sample of the early rows would not do for all.
ROWS = np.float32(RANDOM.normal(size=(LENGTHS.sum(), 4)) * np.linspace(1, 3, LENGTHS.sum())[:, None])
ROWS[FIRSTS, 0] = 1000
ORDINARY = np.delete(ROWS, FIRSTS, 0).astype(float)
ATOMS = np.eye(4) + 0.2 * RANDOM.normal(size=(4, 4))
WEIGHTS = np.float32(RANDOM.normal(3, size=(50, 4)))
MODEL = linear_model(ATOMS)


def text():
    return ListedStream(np.split(ROWS, FIRSTS[1:]))


@pytest.fixture(autouse=True)
def _no_host(monkeypatch):
    monkeypatch.setattr(reporting, "logit_weights", lambda stream: None if stream.pictures else WEIGHTS)


@pytest.fixture
def report(tmp_path):
    def made(model=MODEL, data=None, **options):
        figures = features(model, data or text(), tmp_path / "x.html", **options)
        page = contents(tmp_path / "x.html")
        assert figures == page["figures"]
        return page

    return made


def test_the_figures_of_a_stream_leave_out_its_first_tokens(report):
    assert report()["figures"] == {
        "rows": len(ORDINARY),
        "outliers": 300,
        "padding": 0,
        "variance_explained": pytest.approx(explained(ORDINARY.clip(0) @ ATOMS, ORDINARY), rel=1e-5),
        "l0": pytest.approx((ORDINARY > 0).sum(1).mean()),
        "dead_fraction": 0,
        "always_on_fraction": 0,
    }


def test_columns_count_in_their_own_deviations_if_the_model_has_them(report):
    scale = np.float32([1, 1000, 0.01, 5])
    stream = ListedStream([ORDINARY * scale])
    page = report(linear_model(ATOMS, column_scale=sn.State(scale)), stream)
    assert page["figures"]["variance_explained"] == pytest.approx(explained(ORDINARY.clip(0) @ ATOMS, ORDINARY), 1e-5)
    assert page["nearest"] == report()["nearest"]


def test_each_example_has_its_value_its_place_and_its_text(report):
    page = report(examples=3, context=4)
    rows, shown = np.array(page["rows"]), page["text"]
    np.testing.assert_allclose(top(page, "values"), np.sort(ORDINARY, 0)[:-4:-1].T.ravel(), rtol=1e-3)
    np.testing.assert_allclose(page["values"], ROWS[rows, np.repeat(range(4), page["counts"])], rtol=1e-3)
    assert (FIRSTS[page["sequences"]] + page["positions"]).tolist() == page["rows"]
    numbers = np.array([int(shown["vocabulary"][token]) for token in shown["tokens"]])
    assert numbers[shown["places"]].tolist() == page["rows"]
    assert set(numbers) == {near for row in rows for near in range(row - 4, row + 5) if 0 <= near < len(ROWS)}
    assert set(numbers) & set(FIRSTS) <= set(numbers[shown["beginnings"]])


def test_lower_examples_lie_near_their_percentiles(report):
    page = report(examples=1)
    for unit, values in enumerate(np.reshape(page["values"], (4, 9))):
        active = ORDINARY[ORDINARY[:, unit] > 0, unit]
        ranks = [100 * np.mean(active <= value) for value in values]
        np.testing.assert_allclose(ranks, page["percentiles"][:9], atol=12)
    assert page["percentiles"][:9] == [100, 75, 75, 50, 50, 25, 25, 5, 5]


def test_a_rare_unit_shows_no_row_twice(report):
    page = report(data=ListedStream([np.float32([[3, 0, 0, 0], [2, 5, 0, 0], [1, 0, 0, 0]])]), examples=1)
    assert (page["counts"], page["values"]) == ([3, 1, 0, 0], [3, 2, 1, 5])


def test_each_histogram_counts_every_activation(report):
    histograms = report()["histograms"]
    for column, width, counts in zip(ORDINARY.T, histograms["widths"], histograms["counts"]):
        assert counts == np.histogram(column[column > 0], width * np.arange(len(counts) + 1))[0].tolist()
        assert (sum(counts), len(counts) > 16) == ((column > 0).sum(), True)


@given(st.lists(st.lists(st.floats(-(2.0**100), 2.0**100, width=32).filter(bool), max_size=8), min_size=1, max_size=5))
def test_a_histogram_is_exact_in_any_order_and_range(blocks):
    histograms = Histograms(2)
    for block in blocks:
        histograms.add(np.ones(len(block), int), np.float32(block))
    (_, width), (_, negative), (unused, counts) = histograms.as_json().values()
    expected = np.zeros(len(counts), int)
    for value in np.concatenate(blocks):
        expected[negative + int(value // width) if value > 0 else negative - 1 - int(-value // width)] += 1
    assert (unused, counts) == ([], expected.tolist())


def test_leaders_go_by_magnitude_and_then_by_the_earlier_row():
    leaders = Leaders(3, 2)
    leaders.add(np.array([0, 0, 1]), np.array([0, 2, 0]), np.float32([1, 4, 2]))
    leaders.add(np.array([2]), np.array([0]), np.float32([0.5]))
    leaders.add(np.array([3, 4]), np.array([0, 0]), np.float32([2, -3]))
    assert (leaders.values.tolist(), leaders.rows[0].tolist()) == ([[-3, 2], [0, 0], [4, 0]], [4, 1])


def test_the_tokens_that_a_unit_raises_and_lowers(report, monkeypatch):
    monkeypatch.setattr(directions, "_PRODUCTS_AT_ONCE", 100)
    logits, effects = report()["logits"], ATOMS @ WEIGHTS.T
    effects -= effects.mean(1, keepdims=True)
    for name, sign in [("raises", -1), ("lowers", 1)]:
        best = np.argsort(sign * effects)[:, :10]
        assert np.int64(logits["vocabulary"])[logits[name]["tokens"]].tolist() == best.tolist()
        np.testing.assert_allclose(logits[name]["effects"], np.take_along_axis(effects, best, 1), rtol=5e-3)


@pytest.mark.parametrize("scale", [1, 1e-25])
def test_nearest_units_go_by_cosine_and_pass_over_the_unit_itself_and_zeros(scale, monkeypatch):
    monkeypatch.setattr(directions, "_PRODUCTS_AT_ONCE", 200)
    atoms = np.random.default_rng(1).normal(size=(31, 6)) * np.arange(31)[:, None]
    nearest = directions.nearest_units(np.float32(scale * atoms))
    unit_length = atoms[1:] / np.linalg.norm(atoms[1:], axis=1, keepdims=True)
    cosines = unit_length @ unit_length.T - 9 * np.eye(30)
    assert nearest["units"] == [[], *(1 + np.argsort(-cosines)[:, :8]).tolist()]
    np.testing.assert_allclose(nearest["cosines"][1:], np.sort(cosines)[:, :-9:-1], atol=6e-4)


def test_only_the_start_of_a_long_text_is_read_and_that_is_said(report, caplog):
    stream = text()
    with caplog.at_level(logging.INFO, "sennit"):
        figures = report(data=stream, max_tokens=FIRSTS[20] + 1)["figures"]
        assert (figures["rows"] + figures["outliers"], stream.passages_read) == (FIRSTS[20], set(range(20)))
        assert f"Only the first {FIRSTS[20]:,} tokens of book.txt" in caplog.text
        caplog.clear()
        report(max_tokens=len(ROWS))
        assert "Only the first" not in caplog.text


def test_each_picture_of_an_example_is_stored_once_and_small(report):
    passages = np.split(np.float32(ORDINARY[:70]), 10)
    passages[4] = -np.abs(passages[4])
    pictures = [np.full((300, 450, 3), 20 * number, np.uint8) for number in range(10)]
    page = report(data=ListedStream(passages, pictures=pictures, grid=(2, 3)), examples=100)
    assert (page["logits"], "text" in page, "".join(page["pictures"])) == (None, False, "012356789")
    assert [7 * picture + place for picture, place in zip(page["sequences"], page["positions"])] == page["rows"]
    stored = page["pictures"]["5"]
    image = Image.open(io.BytesIO(base64.b64decode(stored["jpeg"])))
    assert (image.size, image.getpixel((9, 9))) == ((128, 85), (100, 100, 100))
    assert (stored["grid"], stored["first_patch"]) == ([2, 3], 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": ListedStream([np.ones((3, 5))])}, "book.txt has a width of 5, but the autoencoder takes 4"),
        ({"data": ListedStream([np.ones((0, 4))])}, "book.txt has no tokens"),
        ({"data": ListedStream([ROWS[:2], *np.split(ORDINARY, [50])]), "examples": 1 << 21}, "A page holds at most"),
        ({"tokens": "tokens.txt"}, "`tokens=` is for arrays"),
        ({"examples": 0}, "`examples=` must be at least 1"),
        ({"max_tokens": 0}, "`max_tokens=` must be at least 1"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(report, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        report(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_stream", [False, True])
def test_memory_does_not_grow_with_the_rows(is_stream):
    def peak(copies):
        sequences = np.tile(ROWS[:9000], (copies, 1)).reshape(-1, 500, 4)
        stream, rows = ListedStream(list(sequences)), Rows([Opened("rows", sequences.reshape(-1, 4))])
        tracemalloc.start()
        try:
            sides = [(rows, MODEL.preprocess)]
            corpus = StreamCorpus(stream, 10**9) if is_stream else ArrayCorpus(sides, None, None, are_tokens=False)
            gather_statistics(MODEL, corpus, examples=3, keep_outliers=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # It compiles.
    assert peak(12) < peak(1) + 11 * 9000
