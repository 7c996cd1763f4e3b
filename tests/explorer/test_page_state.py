"""End-to-end tests of the explorer's state: drafts, edits, links, history and stale panels."""

import re

import pytest
from playwright.sync_api import expect

from explorer_pages import (
    click,
    delay_responses,
    get_url_params,
    go_back,
    read_labels,
    read_members,
    send_key,
    wait_until_loaded,
)

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")

FILTER = "language = 'sr'"


def test_label_draft_survives_chip_and_is_saved_on_leaving(page, store):
    store.edit_set("kept", add=1, sae="my-sae")
    page.open_page("feature", feature=10)
    page.fill("#label", "typed")
    click(page, "[data-set=kept]")
    assert page.inner_text("#toast") == "Added feature 10 to “kept”."
    assert page.input_value("#label") == "typed" and read_members(store, "kept") == [1, 10]
    assert not page.locator("[data-stale]").count()  # the page's own edit changes no figure
    click(page, "[aria-label='Next feature']")
    assert (read_labels(store, 10), page.input_value("#label")) == ({"user": "typed"}, "")


def test_label_typed_before_responses_belongs_to_heading(page, store):
    store.label(20, "twenty", sae="my-sae")
    page.open_page("feature", feature=20)
    with delay_responses(page, re.compile("/feature\\?|/panel/")):
        page.keyboard.type("]]efirst half")
        assert page.inner_text("h1") == "Feature 22"
        page.keyboard.press("Home")
    page.keyboard.type("the ")  # the caret has not moved
    with delay_responses(page, "**/edit"):
        page.keyboard.press("Enter")
        page.locator("#label").blur()
        page.keyboard.press("]")
    labels = [read_labels(store, feature).get("user") for feature in range(20, 24)]
    assert labels == ["twenty", None, "the first half", None]


def test_chip_of_emptied_set_stays_under_pointer(page, store):
    name = "a می\u200cخواهم"  # with a zero-width non-joiner
    store.edit_set("b", add=1, sae="my-sae")
    page.open_page("feature", feature=30)
    page.fill("#new-set", name)
    send_key(page, "Enter", "#new-set")
    assert page.input_value("#new-set") == ""
    page.open_page("feature", feature=30)  # sorts the new chip before b's
    box = page.locator(f"[data-set='{name}']").bounding_box()
    for expected in ([], [30]):
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        wait_until_loaded(page)
        assert (read_members(store, name), read_members(store, "b")) == (expected, [1])


def test_clear_label_reports_remaining_sources(page, store):
    store.label(40, "imported", sae="my-sae", source="sheet")
    store.label(40, "mine", sae="my-sae")
    page.open_page("feature", feature=40)
    assert page.inner_text(".label-text") == "imported sheet Remove"
    page.fill("#label", "")
    send_key(page, "Enter", "#label")
    assert page.inner_text("#toast") == "Removed “mine”. Feature 40 now has “imported” from sheet."
    click(page, "[data-remove-label]")
    assert read_labels(store, 40) == {} and not page.locator(".label-text").count()


def test_label_saved_in_two_tabs_reports_replaced_label(page, store):
    page.open_page("feature", feature=45)
    page.fill("#label", "first tab")
    with page.context.new_page() as other_tab:
        other_tab.goto(page.url)
        other_tab.fill("#label", "second tab")
        other_tab.press("#label", "Enter")
        expect(other_tab.locator("#toast")).to_contain_text("Saved")
    send_key(page, "Enter", "#label")
    assert page.inner_text("#toast").endswith("It replaced “second tab”.")
    assert read_labels(store, 45) == {"user": "first tab"}


def test_long_paste_is_refused_and_kept_whole(page, store):
    text = "ж" * 15_000
    for name, selector, message in (("feature", "#label", "bytes"), ("sql", "#q", "too long")):
        page.open_page(name, feature=50)
        page.focus(selector)
        page.keyboard.insert_text(text)
        send_key(page, "Control+Enter" if name == "sql" else "Enter")
        assert message in page.inner_text("#toast") and page.input_value(selector) == text
    assert read_labels(store, 50) == {}


def test_compare_form_and_filter_keep_each_other(page):
    sides = {"left": "script = 'Latn'", "right": "script = 'Cyrl'"}
    page.open_page("compare")
    for name, condition in sides.items():
        page.fill(f"#{name}", condition)
    page.fill("#where", "item < 9")
    send_key(page, "Enter", "#where")
    assert {name: page.input_value(f"#{name}") for name in sides} == sides
    page.fill("#where", FILTER)
    send_key(page, "Enter", "#left")
    assert (sides | {"where": FILTER}).items() <= get_url_params(page).items()
    assert FILTER in page.text_content("#differences .snippets")


@pytest.mark.parametrize(("name", "selector"), [("sql", "#q"), ("try", "#text")])
def test_draft_and_caret_survive_delayed_layout_and_other_pages(page, name, selector):
    page.open_page(name)
    with delay_responses(page, re.compile(f"/{name}\\?")):
        page.select_option("#sae", "my-other-sae")
        page.fill(selector, "SELECT 1")
        page.press(selector, "ArrowLeft")
    page.keyboard.type("4")
    click(page, "nav >> text=Segments")
    go_back(page)
    assert page.input_value(selector) == "SELECT 41"


def test_link_that_overwrites_draft_leaves_it_in_history(page):
    page.open_page("sql")
    page.fill("#q", "SELECT mine")
    click(page, ".sample-query")
    assert "feature_stats" in page.input_value("#q")
    go_back(page)
    assert page.input_value("#q") == "SELECT mine"


def test_links_keep_filter_and_back_restores_scroll(page):
    page.open_page("sentence", sentence=3, where=FILTER)
    assert "where=" in page.locator(".open-link").first.get_attribute("href")
    click(page, ".open-link")
    assert get_url_params(page)["where"] == FILTER
    page.set_viewport_size({"width": 1200, "height": 400})
    (link := page.locator("#examples .id").last).scroll_into_view_if_needed()
    assert (position := page.evaluate("scrollY")) > 200
    link.click()
    expect(page.locator("h1")).to_contain_text("Sentence")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(page.locator("#examples .id").last).to_be_in_viewport()
    assert page.evaluate("scrollY") == pytest.approx(position, abs=2)


def test_write_by_other_process_marks_panels_stale_until_rerun(page, store, writer):
    row = {"sentences": ["new"], "activations": [[[1.0] * 4]], "tokens": [["new"]]}
    page.open_page("sql", q="SELECT count(*) FROM sentences")
    count = int(page.inner_text("#sql-result td"))
    writer.call(store, "append", **row, sae="<b>odd", model="zz")
    click(page, "button:text-is('Run')")
    assert page.inner_text("#sql-result td") == str(count + 1)

    writer.call(store, "remove", where="text = 'new'")
    page.evaluate("dispatchEvent(new Event('focus'))")  # polls at once
    expect(page.locator("#sql-result[data-stale]")).to_be_visible()
    click(page, "#sql-result th a")  # reloads one panel, so the notice stays for the other
    assert page.inner_text("#sql-result td") == str(count)
    assert page.locator("[data-stale]").count() == 1
    click(page, "#update-button")
    assert not page.locator("[data-stale], #update-button:visible").count()
