"""The report in Chromium, used as a reader would use it."""

import numpy as np
import pytest
from playwright.sync_api import expect

from sennit.interpret.report import reporting
from tests.interpret.report_cases import HOSTILE, ListedStream, linear_model

UNITS = 64
# Each unit's tokens and activations. The stronger a unit, the worse it answers a search for "the".
FIRINGS = {
    0: [(" there", 9.0)],
    1: [(" cat", 8.0), ("the", 7.5)],
    2: [(" The", 7.0)],
    3: [("the", 6.0)],
    4: [(" ", 5.0)],
    5: [("\n", 4.5)],
    6: [(" rope", value) for value in np.linspace(4, 0.1, 40)],
    42: [(" unquestionably", 3.0)],
    63: [(" the", 0.5)],
}
BEFORE, AFTER = (
    [f" {word}" for word in words.split()]
    for words in (
        "Sailors plait long flat cords from dried grass and quite",
        "call them sennit on every ship that sails",
    )
)


def write(path, model, stream, weights=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting, "logit_weights", lambda stream: weights)
        reporting.features(model, stream, path, keep_outliers=True)
    return path.as_uri()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    sentences = [(unit, [*BEFORE, word, *AFTER], 10, value) for unit in FIRINGS for word, value in FIRINGS[unit]]
    sentences += [(7, HOSTILE, 2, 2.0), (8, ["a", "\u200b\xa0\0", "  b"], 1, 1.0)]
    passages = [np.zeros((len(words), UNITS)) for _, words, _, _ in sentences]
    for rows, (unit, _, position, value) in zip(passages, sentences):
        rows[position, unit] = value
    words = [word for _, own, _, _ in sentences for word in own]
    atoms, weights = np.eye(UNITS), np.zeros((len(words), UNITS), np.float32)
    atoms[42, 6] = 0.75
    weights[[words.index(" rope"), words.index(HOSTILE[4]), words.index("\n")], 6] = 2, 1, -3
    stream = ListedStream(passages, words)
    stream.name = "<i>book</i>.txt"
    return write(tmp_path_factory.mktemp("report") / "page.html", linear_model(atoms), stream, weights)


def shows(tab, unit):
    expect(tab.locator("#unit")).to_contain_text(f"Unit {unit} ")
    expect(tab.locator("#unit")).to_be_in_viewport()


def listed(tab):
    return list(map(int, tab.locator("#units .unit > :first-child").all_inner_texts()))


def click_unit(tab, unit):
    tab.locator("#units .unit").nth(listed(tab).index(unit)).click()


def test_the_arrow_keys_step_wherever_the_focus_is(tab, address):
    tab.goto(address)
    for key, unit in [("ArrowUp", 0), ("ArrowDown", 1), ("ArrowDown", 2), ("ArrowUp", 1)]:
        tab.keyboard.press(key)
        shows(tab, unit)
    tab.goto("about:blank")
    tab.goto(f"{address}#42")
    tab.keyboard.press("ArrowDown")
    shows(tab, 7)
    tab.locator(".bin.dead").click()
    for unit in (9, 10):
        tab.keyboard.press("ArrowDown")
        shows(tab, unit)


def test_a_narrow_window_shows_the_unit_and_whole_examples(tab, address):
    tab.set_viewport_size({"width": 390, "height": 700})
    tab.goto(f"{address}#42")
    shows(tab, 42)
    text, mark = tab.locator(".example .text"), tab.locator("mark")
    expect(text).to_have_text("".join([*BEFORE, " unquestionably", *AFTER]))
    expect(text).to_be_in_viewport(ratio=1)
    assert text.evaluate("node => node.scrollWidth <= node.clientWidth")
    assert text.bounding_box()["height"] > 2 * mark.bounding_box()["height"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    tab.evaluate("scrollTo(0, 0)")
    click_unit(tab, 6)
    shows(tab, 6)


def test_the_box_and_the_list_agree_after_leaving_and_coming_back(tab, address):
    tab.goto(address)
    tab.locator("#search").press_sequentially("rope")
    tab.goto("about:blank")
    tab.go_back()
    expect(tab.locator("#search")).to_have_value("rope")
    assert listed(tab) == [6]
    tab.go_back()
    expect(tab.locator("#search")).to_have_value("")
    assert len(listed(tab)) == UNITS


def test_back_goes_to_the_previous_unit(tab, address):
    tab.goto(address)
    click_unit(tab, 3)
    click_unit(tab, 5)
    for step, unit in [(tab.go_back, 3), (tab.go_back, 0), (tab.go_forward, 3)]:
        step()
        shows(tab, unit)


@pytest.mark.parametrize("width", [1280, 390])
def test_a_message_stands_where_a_missing_result_would_be(tab, address, width):
    tab.set_viewport_size({"width": width, "height": 700})
    for name in ("99999", "64", "-1", "rope"):
        tab.goto(f"{address}#{name}")
        expect(tab.locator("#message")).to_have_text(f"There is no unit {name}. Units are numbered from 0 to 63.")
        expect(tab.locator("#message")).to_be_in_viewport()
        expect(tab.locator("#unit")).to_be_hidden()
    tab.goto(f"{address}#42")
    tab.locator("#search").click()
    tab.locator("#search").fill("<b>zebra")
    expect(tab.locator("#message")).to_have_text("No unit matches “<b>zebra”.")
    expect(tab.locator("#units").get_by_text("No unit matches")).to_be_in_viewport()
    expect(tab.locator("#unit")).to_be_hidden()
    tab.locator("#search").fill("")
    expect(tab.locator("#unit")).to_contain_text("Unit 42 ")


def test_units_that_peak_on_exactly_the_token_come_first(tab, address):
    tab.goto(address)
    searches = {"the": [3, 63, 2, 1, 0], " The": [2, 3, 63, 1, 0], " ": [4, 0, 1, 2, 6, 42, 63]}
    searches |= {"\\n": [5], "↵": [5], "42": [42]}
    for search, units in searches.items():
        tab.locator("#search").fill(search)
        assert listed(tab) == units, search
        shows(tab, units[0])
    tab.locator("#search").fill("the")
    expect(tab.locator("#units > :nth-last-child(2)")).to_have_text("Have it within a longer token")


@pytest.mark.parametrize("undo", ["#clear", ".bin[aria-pressed=true]"])
def test_a_filter_has_a_label_and_is_undone_without_losing_the_unit(tab, address, undo):
    tab.goto(f"{address}#42")
    expect(tab.locator("#filter")).to_be_hidden()
    tab.locator(".bin:enabled").last.click()
    expect(tab.locator("#filter")).to_contain_text("Units that fire on 3.2% to 5.6% of tokens")
    assert listed(tab) == [6]
    tab.locator(undo).click()
    expect(tab.locator("#filter")).to_be_hidden()
    assert len(listed(tab)) == UNITS
    shows(tab, 42)


def test_the_captions_are_plain(tab, address):
    tab.goto(address)
    assert tab.locator("#figures .note").all_inner_texts() == [
        "100% is a perfect reconstruction",
        "units fire on the average token",
        "53 of 64 units never fire",
        "0 of 64 units fire on over 90% of tokens",
    ]


def test_tokens_stay_text_and_can_all_be_seen(tab, address):
    tab.goto(f"{address}#7")
    after = "&amp;$data<img src=x onerror=alert(1)>↵\\u202eé\\ud83d"
    assert tab.locator(".example .text").text_content() == f"</script><!--<script><b>bold</b>{after}"
    assert tab.locator("mark").text_content() == "<b>bold</b>"
    expect(tab.locator("#subtitle")).to_contain_text("<i>book</i>.txt")
    for unit, token in [(8, "\\u200b\\u00a0\\u0000"), (4, "␣"), (5, "↵")]:
        click_unit(tab, unit)
        assert tab.locator("mark").text_content() == tab.locator("[aria-current=true] .chip").text_content() == token
    assert tab.locator("b, i, img").count() == 0


def test_a_unit_has_logits_a_histogram_lower_examples_and_neighbours(tab, address):
    tab.goto(f"{address}#6")
    raised = tab.locator("#raises .logit > *").all_text_contents()
    assert raised == ["␣rope", "2.00", "<img␣src=x␣onerror=alert(1)>", "1.00"]
    assert tab.locator("#lowers .logit > *").all_text_contents() == ["↵", "-3.00"]
    titles = tab.locator("#activations .bar").evaluate_all("bars => bars.map(bar => bar.title)")
    assert (titles[0], sum(int(title.split()[0]) for title in titles)) == ("2 tokens from 0 to 0.250", 40)
    median = tab.locator("#examples section", has_text="Near the 50th percentile")
    assert median.locator(".value").all_inner_texts() == ["2.10", "2.00"]
    neighbour = tab.locator("#nearest .unit").first
    assert neighbour.locator("> *").all_text_contents() == ["42", "␣unquestionably", "0.60"]
    neighbour.click()
    shows(tab, 42)


def test_the_patch_is_marked_in_its_picture(tab, tmp_path):
    rows = np.zeros((7, 4))
    rows[0, 0], rows[5, 0] = 1, 2
    stream = ListedStream([0 * rows, rows], pictures=2 * [np.zeros((60, 90, 3), np.uint8)], grid=(2, 3))
    tab.goto(write(tmp_path / "page.html", linear_model(np.eye(4)), stream))
    expect(tab.locator("figure img").first).to_have_js_property("naturalWidth", 90)
    (x, y, width, height), patch = (tab.locator(name).first.bounding_box().values() for name in ("img", ".patch"))
    assert list(patch) == pytest.approx([x + width / 3, y + height / 2, width / 3, height / 2], abs=0.5)
    expect(tab.locator("figure").last).to_contain_text("Whole picture")
    expect(tab.locator("#raises")).to_have_count(0)


def test_a_large_model_is_drawn_a_page_at_a_time(tab, tmp_path):
    random = np.random.default_rng(0)
    atoms = random.normal(size=(16_000, 4))
    np.save(tmp_path / "rows.npy", random.normal(size=(12, 4)))
    tab.goto(write(tmp_path / "page.html", linear_model(atoms, atoms.T), tmp_path / "rows.npy") + "#15899?order=number")
    assert (listed(tab), tab.locator("*").count() < 1500) == (list(range(15_800, 15_900)), True)
    tab.keyboard.press("ArrowDown")
    shows(tab, 15_900)
    expect(tab.locator("#next")).to_be_disabled()
    tab.locator("#previous").click()
    shows(tab, 15_800)
