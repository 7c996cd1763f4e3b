"""End-to-end tests of what each page shows, in Chromium."""

import csv
import shutil
import sys
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from explorer_pages import (
    ARABIC,
    HTML_INJECTION,
    assert_panels_match_cli,
    attach_page,
    click,
    download_csv,
    get_url_params,
    go_back,
    list_ids,
    run_panel_command,
    send_key,
)
from saeml.explorer.worker_pool import WorkerPool
from saeml_query.render.tables import format_value

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")

ENDLESS_QUERY = "SELECT sum(hash(range)) FROM range(10_000_000_000_000)"


def test_search_lists_features_sentences_and_labels_of_every_sae(page, run_cli, store):
    store.label(60, "don’t (a+b)", sae="my-other-sae")
    page.open_page("", q="/fish\\w+/")
    assert_panels_match_cli(page, run_cli, "feature-search")
    assert page.inner_text("#feature-search mark") == "fisherman"
    assert page.inner_text("#sentences mark") == "fisherman"
    page.fill("#q", "don't (a+b)")
    send_key(page, "Enter", "#q")
    assert page.locator("#label-search td").all_inner_texts()[:2] == [
        "60 don’t (a+b)",
        "my-other-sae",
    ]


def test_features_table_has_total_pages_both_orders_and_csv(page, run_cli, store):
    width = store.info(sae="my-sae").rows()[0]["width"]
    page.open_page("features")
    assert page.inner_text("#features .row-range") == f"1–50 of {width}"
    click(page, "th >> text=max")
    assert_panels_match_cli(page, run_cli, "features")
    send_key(page, "Enter")  # the header keeps the focus after the table is re-rendered
    send_key(page, "]")
    expected = {"sae": "my-sae", "features.sort": "asc:max", "features.page": "2"}
    assert get_url_params(page) == expected
    assert_panels_match_cli(page, run_cli, "features")
    assert len(list(csv.DictReader(download_csv(page, "features").splitlines()))) == width
    click(page, ".tabs >> text=Dense")
    assert "features.page" not in get_url_params(page)
    go_back(page)
    assert page.inner_text("#features .row-range").startswith("51–")
    page.open_page("features", sae="<b>odd", **{"features.page": 9})
    assert sorted(list_ids(page, "features")) == [0, 1, 2, 3]
    click(page, ".tabs >> text=Dead")
    assert list_ids(page, "features") == [2]


def test_set_page_ranks_texts(page, run_cli, store, feature):
    store.save_set("ranked", [feature, feature + 1], sae="my-sae")
    page.open_page("set", only="ranked", **{"ranked-texts.page": 2})
    assert_panels_match_cli(page, run_cli, "ranked-texts", "set-features")
    expected = [row["sentence"] for row in store.rank(only="ranked", limit=0)]
    assert list_ids(page, "ranked-texts") == expected[10:20]
    assert page.inner_text("#ranked-texts .row-range") == f"11–20 of {len(expected)}"


def test_feature_page_panels_match_queries(page, run_cli, store, feature):
    where = "language = 'sr' -- only"
    page.open_page("feature", feature=feature, other="my-other-sae", by="script", where=where)
    assert_panels_match_cli(page, run_cli, "statistics", "top-tokens", "logits", "split")
    assert_panels_match_cli(page, run_cli, "cooccurrences", "neighbours", "best-match")
    top = store.top(feature, sae="my-sae", where=where, limit=0).rows()
    assert list_ids(page, "examples") == [row["sentence"] for row in top[:15]]
    assert page.inner_text("#examples .row-range") == f"1–15 of {len(top)}"
    assert page.inner_text("#examples .value") == format_value(top[0]["value"])
    bars = page.locator(".histogram title").all_text_contents()
    assert sum(int(bar.split()[0]) for bar in bars) == int(
        page.inner_text("[data-column=n_tokens]")
    )

    click(page, ".expand-button")
    ((text,),) = store.sql(
        f"SELECT text FROM sentences WHERE sentence = {top[0]['sentence']}"
    ).fetchall()
    expect(page.locator(".example-row .slot .heatmap-text")).to_have_text(text)
    click(page, "#examples .list-header >> text=value")
    assert page.inner_text("#examples .value") == format_value(top[-1]["value"])
    click(page, "text=By band of strength")
    assert page.locator(".quantile-header").count() == 5
    page.select_option("#select-by", "segment")
    expect(page.locator("#split th").first).to_have_text("segment")
    page.locator("#examples .id").first.click()
    expect(page.locator("#heatmap a[aria-current].positive")).to_have_count(1)


def test_sentence_page_selection_reloads_only_dependent_panels(page, run_cli, store):
    page.open_page("sentence", sentence=3)
    assert_panels_match_cli(page, run_cli, "active-features", "similar")
    assert page.inner_text("#similar .pooling") == "Pooling: any token (the maximum)"
    assert page.inner_text("#similar .row-range") == "1–8 of 29"
    requested_paths = []
    page.on(
        "request", listener := lambda request: requested_paths.append(urlsplit(request.url).path)
    )
    click(page, "#heatmap .heatmap-text a >> nth=2")
    page.remove_listener("request", listener)
    panels = {path.split("/panel/")[1] for path in requested_paths if "/panel/" in path}
    assert panels == {"active_features", "layer"}
    position = int(get_url_params(page)["position"])
    send_key(page, "ArrowRight")
    rows = store.token(3, position + 1, sae="my-sae").rows()
    assert_panels_match_cli(page, run_cli, "active-features", "layer-1", "layer-2")
    click(page, "#active-features .id >> nth=1")
    assert get_url_params(page)["feature"] == str(rows[1]["feature"])
    assert page.get_attribute("#heatmap a[aria-current]", "title") == format_value(rows[1]["value"])
    send_key(page, "Escape")
    assert "position" not in get_url_params(page)


def test_sentence_page_shows_blank_token_missing_sae_and_next_sentence(page, store):
    tokens = [{"token": token, "start": 0, "stop": 1} for token in ("", "鱼")]
    options = {"model": "blank", "sae": "blank-0"}
    store.append(["鱼"], [[[9.0, 0], [0, 1]]], tokens=[tokens], **options)
    store.append(["removed"], [[[1.0, 0]]], tokens=[["removed"]], **options)
    store.append(["last"], [[[1.0, 0]]], tokens=[["last"]], **options | {"sae": "blank-1"})
    store.remove(where="text = 'removed'")
    ((sentence_id,),) = store.sql("SELECT sentence FROM sentences WHERE text = '鱼'").fetchall()
    page.open_page("sentence", sae="blank-0", sentence=sentence_id)
    assert "was ingested with blank-1" in page.inner_text("#layer-2")
    for selector, expected in (("a:has-text('鱼')", [1]), ("a >> nth=0", [0])):
        click(page, f"#heatmap .heatmap-text {selector}")
        assert list_ids(page, "active-features") == expected
    assert "was ingested with blank-1" in page.inner_text("#layer-2")
    for _ in range(2):  # the second has no sentence to go to
        send_key(page, "]")
        assert get_url_params(page)["sentence"] == str(sentence_id + 2)


def test_pair_page_shows_overlap_and_own_features(page, run_cli, store):
    page.open_page("sentence", sentence=0, beside=4)
    assert_panels_match_cli(page, run_cli, "pair-overlap", "active-features")
    assert page.locator("#heatmap .heatmap-text:has(.positive)").count() == 2
    first, second = (
        {row["feature"] for row in store.token(sentence_id, sae="my-sae")} for sentence_id in (0, 4)
    )
    for tab, expected in (("the first", first - second), ("the second", second - first)):
        click(page, f".tabs >> text=Only {tab}")
        rows = run_panel_command(page, run_cli, "active-features")
        assert {row["feature"] for row in rows} == expected
        assert list_ids(page, "active-features") == [row["feature"] for row in rows[:15]]
    click(page, "#heatmap .heatmap-text >> nth=1 >> a")
    assert get_url_params(page)["of"] == "4"


def test_segments_page_lists_prompts_with_segment_shaded_by_listed_feature(page, run_cli, store):
    page.open_page("segments", segment="heading")
    assert_panels_match_cli(page, run_cli, "focus")
    sql = "SELECT DISTINCT sentence FROM segments WHERE segment = 'heading' ORDER BY 1"
    assert page.locator("#prompts h3 .id").all_inner_texts() == [
        f"#{row['sentence']}" for row in store.sql(sql)
    ]
    page.open_page("segments", sae="<b>odd", segment="<b>")
    assert_panels_match_cli(page, run_cli, "focused-features")
    assert page.inner_text("#prompts .panel-footer .id") == get_url_params(page)["feature"] == "3"
    assert list_ids(page, "focused-features") == [3]
    assert page.locator("#prompts .heatmap-text").count() == 2
    assert (
        page.locator("#prompts .heatmap-text .positive").count()
        == page.locator("#prompts .segment .positive").count()
        > 0
    )


def test_sql_page_links_only_ids_and_downloads_csv_of_command(page, store, tmp_path):
    sql = (
        "SELECT sae, sentence, feature, '=1+1' AS sae, 7 AS tokens_per_sentence, "
        "md5_number(sae), [-1e-9] FROM activations ORDER BY ALL LIMIT 250"
    )
    page.open_page("sql")
    assert "feature_neighbours" in page.inner_text("#table-schemas")
    page.fill("#q", sql)
    send_key(page, "Control+Enter", "#q")
    assert page.inner_text("#sql-result .row-range") == "1–200 of 250"
    sae, sentence, feature, *_ = store.sql(sql).fetchall()[0]
    links = page.locator("#sql-result tbody tr").first.locator("a").all()
    assert [link.get_attribute("href").rpartition("/")[2] for link in links] == [
        f"sentence?sae=my-sae&sentence={sentence}",
        f"feature?{urlencode({'sae': sae, 'feature': feature})}",
    ]
    store.sql(sql).save(tmp_path / "expected.csv")
    assert download_csv(page, "sql-result") == (tmp_path / "expected.csv").read_text()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) AS n FROM sentences; -- all of them",
        "PIVOT (SELECT script FROM sentences WHERE sentence < 27) ON script USING count(*)",
    ],
)
def test_sql_page_runs_trailing_comment_and_pivot(page, run_cli, sql):
    page.open_page("sql", q=sql)
    assert_panels_match_cli(page, run_cli, "sql-result")


def test_narrow_table_never_shows_part_of_number(page):
    page.set_viewport_size({"width": 500, "height": 4000})
    page.open_page("sql", q=f"SELECT {', '.join(['6.743e-49 AS p'] * 20)}")
    for scroll_left in (0, 130):
        page.locator("#sql-result .scroll-x").evaluate(f"table => table.scrollLeft = {scroll_left}")
        expect(page.locator("#sql-result td").first).to_have_class(
            "number is-clipped" if scroll_left else "number"
        )
        table = page.locator("#sql-result .scroll-x").bounding_box()
        boxes = [cell.bounding_box() for cell in page.locator("td:not(.is-clipped)").all()]
        assert table["x"] - 1 <= boxes[0]["x"]
        assert boxes[-1]["x"] + boxes[-1]["width"] <= table["x"] + table["width"] + 1


def test_error_names_controls_and_keeps_user_text(page):
    page.open_page("features", where="text = '--where --limit'")
    message = page.inner_text("#features")
    assert "The filter" in message and "--" not in message.replace("'--where --limit'", "")
    page.open_page("features", where='"--where" = 1')
    assert "in the filter: '--where'" in page.inner_text("#features .error")


def test_cancel_running_query_kills_its_worker(page, explorer):
    workers = [
        child for child in psutil.Process().children() if "serve_panels" in str(child.cmdline())
    ]
    page.goto(f"{explorer.address}sql?{urlencode({'q': ENDLESS_QUERY})}")
    expect(page.locator("#sql-result .loading")).to_contain_text("Working for")
    page.click("#sql-result >> text=Cancel")
    expect(page.locator("#sql-result .error")).to_contain_text("Cancelled")
    for _ in range(300):  # up to 30 seconds
        if not all(worker.is_running() for worker in workers):
            break
        page.wait_for_timeout(100)
    assert sum(not worker.is_running() for worker in workers) == 1
    page.open_page("sql", q="SELECT 41 + 1")
    assert page.inner_text("#sql-result td") == "42"


def test_worker_that_cannot_start_is_error(shared_page, store, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with (
        store.explore(browser=False, say=str) as explorer,
        attach_page(shared_page, explorer, "my-sae") as page,
    ):
        page.open_page("features")
        assert "Cannot start a worker process" in page.inner_text("#features .error")


def test_store_without_sae_is_not_called_empty(shared_page, store_copy, monkeypatch):
    monkeypatch.setattr(WorkerPool, "start_min_workers", lambda _: None)  # the page has no panel
    for sae in ("L1", "L2"):
        store_copy.remove(sae=sae)
    with (
        store_copy.explore(browser=False, say=str) as explorer,
        attach_page(shared_page, explorer, "") as page,
    ):
        page.open_page("")
        assert page.inner_text("h1") == "This store has no SAE"
        assert "48 sentences" in page.inner_text("main")


def test_try_page_encodes_text_without_storing_it(page, run_cli, store):
    headline_before = store.refresh().headline
    ((text,),) = store.sql("SELECT text FROM sentences WHERE sentence = 4").fetchall()
    page.open_page("try", metric="cosine")
    page.fill("#text", text)
    send_key(page, "Control+Enter", "#text")
    assert page.inner_text("#heatmap .heatmap-text") == text
    assert page.inner_text("#similar .id") == "#4"
    assert_panels_match_cli(page, run_cli, "active-features", "similar")
    click(page, "#heatmap .heatmap-text a >> nth=1")
    stored_rows = store.token(4, int(get_url_params(page)["position"]), sae="my-sae").rows()
    assert page.inner_text("#active-features .id") == str(stored_rows[0]["feature"])
    assert store.refresh().headline == headline_before
    page.open_page("try", sae="<b>odd")
    assert "computed elsewhere" in page.inner_text("main")


def test_pages_escape_html_fit_viewport_and_render_arabic_rtl(page, store):
    sql = "SELECT DISTINCT sentence FROM tokens WHERE model = 'zz' ORDER BY 1"
    (injection_id,), (arabic_id,) = store.sql(sql).fetchall()
    side_by_side = {"sentence": injection_id, "beside": arabic_id, "of": arabic_id}
    page.set_viewport_size({"width": 680, "height": 4000})
    for name, params in [
        ("", {"q": HTML_INJECTION}),
        ("", {"where": f"sentence = {injection_id}"}),
        ("features", {}),
        ("feature", {"feature": 1}),
        ("segments", {"segment": "<b>", "where": f"sentence >= {injection_id}", "feature": 1}),
        ("sql", {"q": f'SELECT text, label, 1 AS "<b>" FROM sentences, labels --{HTML_INJECTION}'}),
        ("compare", dict.fromkeys(["left", "right", "on", "where"], HTML_INJECTION)),
        ("sentence", side_by_side | {"feature": 1, "position": 3}),
    ]:
        page.open_page(name, sae="<b>odd", **params)
        assert page.locator("b, main img").count() == 0, name
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
        assert name == "compare" or "onerror" in page.inner_text("main")
    lines = page.locator("#heatmap .heatmap-text").evaluate_all(
        "lines => lines.map(line => [line.textContent, line.dir])"
    )
    assert lines == [[HTML_INJECTION, "ltr"], [ARABIC, "rtl"]]
    send_key(page, "ArrowLeft")  # this token shares its character's link with another
    assert get_url_params(page)["position"] == "4"
    assert page.locator("#heatmap [aria-current]").count() == 1
