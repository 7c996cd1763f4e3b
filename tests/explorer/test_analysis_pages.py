"""End-to-end tests of the questions, the comparisons and the findings, in Chromium."""

import csv

import pytest
from playwright.sync_api import expect

from explorer_pages import (
    assert_panels_match_cli,
    click,
    download_csv,
    get_url_params,
    go_back,
    list_ids,
    read_members,
    select_option,
    send_key,
    wait_until_loaded,
)
from labelled_stores import GOAL, GOAL_DUPLICATE, KICK, STOCK, VOTE
from saeml_query.render.tables import format_value

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")

ANY_POOLING = "Pooling: any token (the maximum)"
PAIRED_SIDES = {"left": "side = 'a'", "right": "side = 'b'", "on": "item"}


@pytest.fixture
def page(labelled_page):
    return labelled_page


@pytest.fixture
def store(labelled_store):
    return labelled_store.refresh()


def list_cells(page, slot, column):
    return page.locator(f"#{slot} [data-column={column}]").all_inner_texts()


def test_home_question_shows_findings_of_analyze_and_saves_set(page, store):
    store.label(KICK, "kicking", sae="base")
    page.open_page("", where="author < 25")
    click(page, "text=What goes with topic?")
    analysis = store.analyze("topic", sae="base", where="author < 25", save=False)
    assert page.inner_text(".conclusion") == analysis.page.conclusion
    findings = [finding for group in analysis.groups for finding in group.findings]
    cards = page.locator("[data-finding]")
    assert cards.locator(".effect b").all_inner_texts() == [
        analysis.page.format_effect(finding.effect.value) for finding in findings
    ]
    card = page.locator(f"[data-finding='{KICK}']").first
    assert card.locator("h3").inner_text() == "kicking"
    assert card.locator(".excerpt .positive").first.inner_text().strip() == "kick"
    assert "Pooling: " in page.inner_text("#summary")
    rows = analysis.findings.rows()
    assert list_cells(page, "candidates", "effect") == [
        format_value(row["effect"]) for row in rows[:10]
    ]
    assert f"{KICK} kicking" in page.locator("#candidates .id").all_inner_texts()

    click(page, ".save-set button")
    confirmed = sorted({row["feature"] for row in rows if row["confirmed"]})
    assert {GOAL, KICK, STOCK, VOTE} <= set(confirmed)
    assert read_members(store, "topic-findings") == confirmed
    store.edit_set("topic-findings", drop=GOAL, sae="base")
    click(page, ".save-set button")
    assert "“Replace”" in page.inner_text("#toast")
    assert GOAL not in read_members(store, "topic-findings")
    page.check("#set-overwrite")
    click(page, ".save-set button")
    assert read_members(store, "topic-findings") == confirmed
    click(page, ".saved-set")
    expected = store.rank(only="topic-findings", sae="base", where="author < 25", limit=10)
    assert list_ids(page, "ranked-texts") == [row["sentence"] for row in expected]


def test_finding_opens_feature_with_effect_across_target(page, store):
    page.open_page("compare", mode="target", target="score")
    click(page, f"[data-finding='{STOCK}'] > a")
    (row,) = [row for row in store.correlate("score", sae="base") if row["feature"] == STOCK]
    assert list_cells(page, "effect", "r") == [format_value(row["r"])] and row["r"] < 0
    assert page.inner_text("#effect .pooling") == ANY_POOLING
    select_option(page, "#select-target", "topic")
    rows = [row for row in store.diff(by="topic", sae="base") if row["feature"] == STOCK]
    assert list_cells(page, "effect", "adjusted_difference") == [
        format_value(row["adjusted_difference"]) for row in rows
    ]
    assert page.inner_text("#split th") == "topic"


def test_numeric_findings_save_each_direction_and_pass_covariate_to_effect(page, store):
    page.open_page("compare", mode="target", target="score", covariate="author")
    click(page, ".save-set:has(#set-name-lower) button")
    rows = store.analyze("score", covariate="author", sae="base", save=False).findings.rows()
    expected = sorted(row["feature"] for row in rows if row["confirmed"] and row["effect"] < 0)
    assert read_members(store, "score-lower") == expected and STOCK in expected
    click(page, f"[data-finding='{STOCK}'] > a")
    rows = store.correlate("score", covariate="author", sae="base")
    (r,) = [row["r"] for row in rows if row["feature"] == STOCK]
    assert list_cells(page, "effect", "r") == [format_value(r)]


def test_compare_suggestions_come_from_columns_that_divide_selection(page, run_cli, store):
    page.open_page("compare")
    suggestions = download_csv(page, "suggestions")
    assert "stars >= " in suggestions and "Jpan" not in suggestions  # which one text has
    page.fill("#where", "topic = 'sport'")
    send_key(page, "Enter", "#where")
    rows = {
        row["column"]: row for row in csv.DictReader(download_csv(page, "suggestions").split("\n"))
    }
    assert "topic" not in rows
    where = f"topic = 'sport' AND {rows['stars']['left']}"
    assert int(rows["stars"]["left_count"]) == len(store.sql(f"FROM sentences WHERE {where}"))
    click(page, "#suggestions >> text=stars >=")
    assert page.input_value("#left") == rows["stars"]["left"]
    assert_panels_match_cli(page, run_cli, "differences")
    assert "topic = 'sport'" in page.text_content("#differences .snippets")


def test_compare_pairs_are_paged_and_back_restores_position(page, run_cli, store):
    page.open_page("compare", **PAIRED_SIDES)
    assert_panels_match_cli(page, run_cli, "overlap", "differences", "shared", "pairs")
    assert page.locator(".pooling").all_inner_texts() == [ANY_POOLING] * 4
    pair_count = len(store.jaccard(**PAIRED_SIDES, per_pair=True, sae="base"))
    assert page.inner_text("#pairs .row-range") == f"1–10 of {pair_count}"
    for selector in ("th >> text=jaccard", "th >> text=jaccard", "[aria-label='Last page']"):
        click(page, f"#pairs {selector}")
        assert_panels_match_cli(page, run_cli, "pairs")
    assert page.inner_text("#pairs .row-range").endswith(f"–{pair_count} of {pair_count}")

    page.set_viewport_size({"width": 1200, "height": 400})
    (link := page.locator("#pairs >> text=Side by side").last).scroll_into_view_if_needed()
    position, jaccard = page.evaluate("scrollY"), list_cells(page, "pairs", "jaccard")[-1]
    link.click()
    expect(page.locator("#pair-overlap [data-column=jaccard]").first).to_have_text(jaccard)
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == pytest.approx(position, abs=2) and position > 400


def test_compare_models_diffs_same_features_and_matches_other_widths(page, run_cli):
    page.open_page("compare", mode="models")
    click(page, "text=base against tuned")
    assert_panels_match_cli(page, run_cli, "differences")
    assert list_ids(page, "differences")[0] == VOTE
    select_option(page, "#right_sae", "narrow")
    assert_panels_match_cli(page, run_cli, "matches")
    click(page, f"#matches tr:has(td:first-child a:text-is('{GOAL_DUPLICATE}')) td:nth-child(2) a")
    assert get_url_params(page) == {"sae": "narrow", "feature": str(7 - GOAL)}


def test_compare_segments_with_mean_pooling_matches_command(page, run_cli):
    page.open_page("compare")
    page.fill("#left", "a draft")
    click(page, "text=Two segments")
    select_option(page, "#left_segment", "opening")
    select_option(page, "#right_segment", "ending")
    select_option(page, "#pool", "mean")
    assert_panels_match_cli(page, run_cli, "differences")
    assert "--left-segment opening" in page.text_content("#differences .snippets")
    assert page.inner_text("#differences .pooling") == "Pooling: the mean over tokens"
    click(page, "text=Two conditions")
    assert page.input_value("#left") == "a draft"


def test_feature_page_switch_to_narrower_sae_keeps_controls(page, store):
    page.open_page("feature", feature=20, where="stars > 1")
    page.fill("#label", "of base")
    select_option(page, "#sae", "narrow")
    assert "narrow has 0 to 7" in page.inner_text("main")
    assert (page.input_value("#sae"), page.input_value("#where")) == ("narrow", "stars > 1")
    sql = "SELECT sae FROM labels WHERE label = 'of base'"
    assert store.refresh().sql(sql).fetchall() == [("base",)]
    go_back(page)
    assert page.input_value("#label") == "of base"
    assert "404" in page.errors.pop()


def test_panels_loaded_during_removal_have_no_errors_and_update(page, run_cli, store, writer):
    page.open_page("")
    for sentence_id, (name, params, *slots) in enumerate(
        [
            ("feature", {"feature": GOAL}, "statistics", "cooccurrences", "top-tokens"),
            ("compare", PAIRED_SIDES, "overlap", "pairs"),
        ],
        start=280,
    ):
        writer.start_call(store, "remove", where=f"sentence = {sentence_id}")
        page.open_page(name, **params)
        writer.wait_for_commit()
        assert not page.locator(".error").count()
        with page.expect_response("**/status"):
            page.evaluate("dispatchEvent(new Event('focus'))")
        page.locator("#update-button").dispatch_event("click")  # hidden if no panel was earlier
        wait_until_loaded(page)
        assert_panels_match_cli(page, run_cli, *slots)


@pytest.mark.parametrize("page_count", [2, pytest.param(9, marks=pytest.mark.exhaustive)])
def test_remote_store_pages_match_commands(remote_page, run_cli, store, page_count):
    page = remote_page
    store.save_set("remote", [GOAL, KICK], sae="base", overwrite=True)
    for name, params, *slots in [
        ("", {"q": "goal"}, "feature-search"),
        ("features", {"where": "stars > 2"}, "features"),
        ("set", {"only": "remote"}, "ranked-texts"),
        ("sentence", {"sentence": 0, "beside": 3}, "pair-overlap", "active-features", "similar"),
        ("compare", PAIRED_SIDES, "overlap", "differences", "pairs"),
        ("compare", {"mode": "target", "target": "stars"}),
        ("segments", {"by": "topic", "segment": "ending"}, "focus"),
        ("sql", {"q": "SELECT count(*) AS n FROM activations"}, "sql-result"),
        ("feature", {"feature": GOAL, "target": "stars"}, "statistics", "split", "cooccurrences"),
    ][-page_count:]:
        page.open_page(name, **params)
        while page.locator(".card > .slot > .neutral button").count():
            click(page, ".card > .slot > .neutral button")
        assert_panels_match_cli(page, run_cli, *slots)
        assert not page.locator("[data-edit]").count(), name
    click(page, "#split th >> text=density")  # needs no second Run
    assert_panels_match_cli(page, run_cli, "split")
