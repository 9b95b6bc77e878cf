"""`sennit features`, on a model whose codes can be read off its input."""

import json
import re

import numpy as np
import pytest

import sennit as sn
from sennit import unsup
from sennit.cli.main import run
from sennit.data.sequences import SequenceMap, Sequences
from sennit.data.tokens import read_excerpt
from tests.interpret.report_cases import HOSTILE, contents, explained, top
from tests.unsup.sae.sae_by_hand import forward
from tests.unsup.sae.sae_cases import MODELS

# Units 0 to 2 are the positive parts of the first three features. Unit 2 is always on, and unit 3 is dead.
ROWS = np.random.default_rng(0).normal(size=(150, 8, 4)).astype(np.float32) + np.float32([0, 0, 9, 0])
ROWS[:, 0, 0] = 1000
ROWS[100, 2, 0] = 7
ORDINARY = ROWS[:, 1:].reshape(-1, 4).astype(float)
TOKENS = [HOSTILE if sequence == 100 else [f" {sequence}.{place}" for place in range(8)] for sequence in range(150)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    encoder = sn.Dense.from_weights(sn.Param(np.diag(np.float32([1, 1, 1, 0]))))
    unsup.save_sae(folder / "<i>", unsup.SparseAutoEncoder(encoder, sparsifier=unsup.TopK(3)))
    unsup.save_sae(folder / "transcoder", MODELS["relu-skip"][0]())
    np.save(folder / "rows.npy", ROWS)
    np.save(folder / "flat.npy", ORDINARY)
    np.save(folder / "target.npy", np.random.default_rng(1).normal(size=(150, 8, 5)))
    np.save(folder / "turned.npy", np.zeros((8, 150, 5)))
    np.save(folder / "turned-tokens.npy", np.full((8, 150), "a"))
    (folder / "pairs.jsonl").write_text(75 * (json.dumps(16 * ["a"]) + "\n"))
    np.save(folder / "blank.npy", np.zeros((3, 5, 4)))
    np.save(folder / "short.npy", np.zeros((3, 5)))
    np.save(folder / "huge.npy", np.full((3, 4), [3e38, 3e38, 3e38, 2.9e38]))
    np.save(folder / "numbers.npy", np.zeros((150, 8), int))
    np.save(folder / "objects.npy", np.array(TOKENS, object))
    (folder / "tokens.jsonl").write_text("\n".join(map(json.dumps, TOKENS)))
    (folder / "numbers.jsonl").write_text('["a"]\n[1, 2]')
    (folder / "few.txt").write_text("a\nb\n")
    (folder / "latin.txt").write_bytes(b"\xe9")
    arguments = [
        folder / "<i>",
        folder / "rows.npy",
        "--tokens",
        folder / "tokens.jsonl",
        "--out",
        folder / "page.html",
    ]
    assert run(["features", *map(str, arguments), "--examples", "3", "--context", "6"]) == 0
    return folder


def test_the_figures_are_those_of_the_ordinary_rows(folder):
    page, firings = contents(folder / "page.html"), [*(ORDINARY[:, :3] > 0).sum(0), 0]
    assert page["firings"] == firings
    assert page["figures"] == {
        "rows": 1050,
        "outliers": 150,
        "variance_explained": pytest.approx(explained(ORDINARY.clip(0) * [1, 1, 1, 0], ORDINARY)),
        "padding": 0,
        "l0": pytest.approx(sum(firings) / 1050),
        "dead_fraction": 0.25,
        "always_on_fraction": 0.25,
    }
    assert page["figures"]["variance_explained"] < 0.6


def test_outliers_can_be_kept(sennit, folder, tmp_path):
    printed = sennit("features", folder / "<i>", folder / "rows.npy", "--keep-outliers", "--out", tmp_path / "x.html")[
        1
    ]
    assert "On 1,200 rows, 100.0% of the variance" in printed
    assert contents(tmp_path / "x.html")["rows"][:10] == list(range(0, 80, 8))


def test_each_example_has_its_value_and_its_token(folder):
    page, rows = contents(folder / "page.html"), ROWS.reshape(-1, 4)
    best = np.argsort(np.where(rows[:, :1] == 1000, 0, -rows), axis=0)[:3, :3].T
    assert (page["counts"][3], top(page, "rows")) == (0, best.ravel().tolist())
    np.testing.assert_allclose(page["values"], rows[page["rows"], np.repeat(range(4), page["counts"])], rtol=1e-3)
    text = page["text"]
    tokens = [text["vocabulary"][text["tokens"][place]] for place in text["places"]]
    assert tokens == [TOKENS[row // 8][row % 8] for row in page["rows"]]


def test_tokens_and_names_are_not_markup_and_nothing_is_fetched(folder):
    page = (folder / "page.html").read_text("utf-8")
    assert set(HOSTILE) <= set(contents(folder / "page.html")["text"]["vocabulary"])
    assert (page.count("<script"), page.count("</script")) == (2, 2)
    assert not re.search(r"<b>|<i>|<img|<!--|innerHTML|https?:", page)


def test_a_transcoder_is_judged_on_its_target(sennit, folder, tmp_path):
    data = [folder / "rows.npy", "--target", folder / "target.npy"]
    assert sennit("features", folder / "transcoder", *data, "--out", tmp_path / "x.html")[0] == 0
    expected = explained(forward(folder / "transcoder", ORDINARY)[1], np.load(data[2])[:, 1:].reshape(-1, 5))
    assert contents(tmp_path / "x.html")["figures"]["variance_explained"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("<i> rows.npy --tokens few.txt", "few.txt has 2 tokens, but rows.npy has 1,200 rows"),
        ("<i> rows.npy --tokens numbers.npy", "tokenizer.decode"),
        ("<i> rows.npy --tokens numbers.jsonl", "Line 2 of numbers.jsonl"),
        ("<i> rows.npy --tokens objects.npy", "pickled objects"),
        ("<i> rows.npy --tokens latin.txt", "not in UTF-8"),
        ("<i> rows.npy --tokens absent.txt", "No such file"),
        ("<i> rows.npy --tokens tokens.pt", "formats .jsonl .txt .npy"),
        ("<i> target.npy", "width of 5, but the model needs 4"),
        ("<i> blank.npy", "blank.npy holds only padding"),
        ("<i> rows.npy --target rows.npy", "--target is for a transcoder"),
        ("<i> rows.npy --out rows.npy", "must name an .html file"),
        ("transcoder rows.npy", "Pass --target"),
        ("transcoder rows.npy --target short.npy", "its target short.npy has 3"),
        ("transcoder rows.npy --target turned.npy", "sequences of 8 rows, but its target turned.npy of 150"),
        ("<i> rows.npy --tokens turned-tokens.npy", "sequence of 150 tokens where rows.npy has one of 8"),
        ("<i> rows.npy --tokens pairs.jsonl", "sequence of 16 tokens where rows.npy has one of 8"),
        ("transcoder huge.npy --target short.npy", "sample 0 has values too large"),
    ],
)
def test_bad_input_gets_one_line_and_the_earlier_page_stands(sennit, folder, arguments, cause, monkeypatch):
    monkeypatch.chdir(folder)
    before = sorted(folder.iterdir()), (folder / "page.html").read_bytes()
    status, printed = sennit("features", "--out", "page.html", *arguments.split())
    assert (status, printed.count("\n"), cause in printed) == (1, 1, True), printed
    assert (sorted(folder.iterdir()), (folder / "page.html").read_bytes()) == before


def test_files_of_several_lengths_keep_their_sequences_and_may_lie_beside_their_tokens(sennit, folder, tmp_path):
    np.save(tmp_path / "a.npy", ROWS[:2, 1:4])
    np.save(tmp_path / "b.npy", ROWS[:3, 1:3])
    np.save(tmp_path / "tokens.npy", np.array(list("abcdefghijkl")))
    options = "--tokens", tmp_path / "tokens.npy", "--out", tmp_path / "x.html"
    assert sennit("features", folder / "<i>", tmp_path, *options)[0] == 0
    assert contents(tmp_path / "x.html")["text"]["beginnings"] == [0, 3, 6, 8, 10]


def test_first_tokens_are_outliers_in_short_sequences_too(sennit, folder, tmp_path):
    np.save(tmp_path / "x.npy", ROWS[:, :2])
    assert sennit("features", folder / "<i>", tmp_path / "x.npy", "--out", tmp_path / "x.html")[0] == 0
    assert contents(tmp_path / "x.html")["figures"]["outliers"] == 150


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("real", [slice(0, 3), slice(17, 20)])
def test_padding_is_neither_counted_nor_shown(sennit, folder, tmp_path, real, is_flat):
    padded, tokens = np.zeros((150, 20, 4)), np.full((150, 20), "<pad>")
    padded[:, real], tokens[:, real] = ROWS[:, 1:4] if is_flat else ROWS[:, :3], "word"
    np.save(tmp_path / "x.npy", padded.reshape(-1, 4) if is_flat else padded)
    np.save(tmp_path / "tokens.npy", tokens.ravel())
    options = "--tokens", tmp_path / "tokens.npy", "--out", tmp_path / "x.html"
    assert "padding: 2,550" in sennit("features", folder / "<i>", tmp_path / "x.npy", *options)[1]
    page, rows = contents(tmp_path / "x.html"), ROWS[:, 1 : 4 if is_flat else 3].reshape(-1, 4).astype(float)
    assert (page["figures"]["rows"], page["figures"]["outliers"]) == (len(rows), 450 - len(rows))
    assert page["figures"]["variance_explained"] == pytest.approx(explained(rows.clip(0) * [1, 1, 1, 0], rows))
    assert page["text"]["vocabulary"] == ["word"]
    assert page["text"]["beginnings"] == list(range(0, len(page["text"]["tokens"]), 3))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "padding"), [(["--rows"], 50), ([], 0)])
def test_blank_rows_of_a_matrix_are_padding_if_they_were_in_training(sennit, tmp_path, options, padding):
    np.save(tmp_path / "x.npy", np.vstack([ORDINARY[:200], np.zeros((50, 4))]))
    options = [*options, "--model", "topk", "--atoms", 8, "--k", 4, "--steps", 100]
    assert sennit("train", tmp_path / "x.npy", *options, "--out", tmp_path / "run")[0] == 0
    assert sennit("features", tmp_path / "run", tmp_path / "x.npy", "--out", tmp_path / "x.html")[0] == 0
    assert contents(tmp_path / "x.html")["figures"]["padding"] == padding


def test_only_the_first_rows_of_an_array_if_asked(sennit, folder, tmp_path):
    printed = sennit("features", folder / "<i>", folder / "rows.npy", "--max-tokens", 80, "--out", tmp_path / "x.html")
    assert "On 70 rows" in printed[1]


@pytest.mark.parametrize(("command", "out"), [("features", "x.html"), ("encode", "x.npz")])
@pytest.mark.parametrize(("names", "is_warned"), [("s9 s10", True), ("s09 s10", False), ("a10 b9", False)])
def test_files_that_are_not_read_in_the_order_of_their_numbers(
    sennit, folder, tmp_path, command, out, names, is_warned
):
    for name in names.split():
        np.save(tmp_path / f"{name}.npy", ORDINARY[:5])
    status, printed = sennit(command, folder / "<i>", tmp_path, "--out", tmp_path / out)
    assert (status, "s10.npy' is read before" in printed, "read before" in printed) == (0, is_warned, is_warned)


@pytest.mark.parametrize("name", ["topk", "relu-square"])
def test_a_model_from_python_is_judged_as_what_it_is(sennit, folder, tmp_path, name):
    model = MODELS[name][0]()
    sn.save(tmp_path / "model.safetensors", model)
    np.save(tmp_path / "y.npy", -ORDINARY)
    target, options = (-ORDINARY, ["--target", tmp_path / "y.npy"]) if model.transcoder else (ORDINARY, [])
    assert sennit("features", tmp_path, folder / "flat.npy", *options, "--out", tmp_path / "x.html")[0] == 0
    expected = explained(np.asarray(model(ORDINARY)), target)
    assert contents(tmp_path / "x.html")["figures"]["variance_explained"] == pytest.approx(expected, rel=1e-4)


def test_every_format_of_tokens(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff a\r\n\n\u2028\nb\rc\nd".encode())
    (tmp_path / "a.jsonl").write_text('[" a"]\n\n["", "\\u2028"]\n["b\\rc"]\n"d"\n')
    np.save(tmp_path / "a.npy", np.array([[" a", ""], ["\u2028", "b\rc"]]))
    for name, length, begins in [("a.txt", 3, [0, 3]), ("a.jsonl", 1, [0, 1, 3]), ("a.npy", 1, [0, 2])]:
        sequences = SequenceMap([Sequences(np.zeros((2, length, 1)))]) if length > 1 else None
        excerpt = read_excerpt(tmp_path / name, np.arange(4), sequences)
        assert [excerpt.vocabulary[token] for token in excerpt.tokens] == [" a", "", "\u2028", "b\rc"]
        assert np.flatnonzero(excerpt.begins).tolist() == begins
