import numpy as np
import pyarrow as pa
import pytest

import saeml
from browser import evaluate_javascript
from file_server import serve_directory
from saeml_schema.write.writer import open_writer

INJECTION = "<script>document.title='x'</script><img src=x> '; DROP TABLE x; \x1b[31m\x9b"
TEXTS = [INJECTION, "مرحبا بالعالم", "नमस्ते 👩‍🔬 e\u0301", "one two three " * 40]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = saeml.create(tmp_path_factory.mktemp("heatmaps") / "store")
    # Two tokens per character, as a byte-level tokenizer produces.
    tokens = [
        [
            {"token": "?", "start": index // 2, "stop": index // 2 + 1}
            for index in range(2 * len(text))
        ]
        for text in TEXTS
    ]
    values = [np.arange(len(spans))[:, None] % 5 * [1, 0] for spans in tokens]
    values[3][501] = 9, 0
    rows = [
        {"text": text, "segments": [{"segment": "<b>", "start": 0, "stop": 2}]} for text in TEXTS
    ]
    store.append(rows, values, tokens=tokens, sae="<i>sae")
    store.import_labels([{"feature": 0, "label": INJECTION}])
    return store


def test_show_html_escapes_text_and_keeps_direction_and_graphemes(store, tmp_path):
    (page := tmp_path / "show.html").write_text(store.show([0, 1, 2], feature=0).html(), "utf-8")
    actual = evaluate_javascript(
        page,
        """{
        lines: [...page.querySelectorAll('.heatmap-text')]
            .map(e => [e.textContent, getComputedStyle(e).direction]),
        runs: [...page.querySelectorAll('.heatmap-text')[2].querySelectorAll('[title]')]
            .map(e => e.textContent),
        injected: page.querySelectorAll('script, img, b, i, link').length,
        heading: page.querySelector('h3').textContent}""",
    )
    assert actual["lines"] == [[TEXTS[0], "ltr"], [TEXTS[1], "rtl"], [TEXTS[2], "ltr"]]
    assert {"स्ते", "👩‍🔬", "e\u0301"} <= set(actual["runs"])
    assert actual["injected"] == 0 and INJECTION in actual["heading"]


def test_top_html_includes_feature_profile(store, tmp_path, run_cli):
    run_cli("query", "top", store.path, 0, "--html", page := tmp_path / "top.html")
    actual = evaluate_javascript(
        page,
        """{
        bars: [...page.querySelectorAll('.histogram title')].map(e => parseInt(e.textContent)),
        tables: [...page.querySelectorAll('th:first-child')].map(e => e.textContent),
        first: page.querySelector('.heatmap-text').textContent}""",
    )
    assert sum(actual["bars"]) == store.features().rows()[0]["n_tokens"]
    assert actual["tables"] == ["tokens", "token", "segment", "script"]
    assert actual["first"] == f"…{TEXTS[3][170:331]}…"  # 80 characters around the maximum
    assert "fires on none" in store.top(1).html()


def test_terminal_output_escapes_user_control_characters(store, run_cli):
    for command in (
        ["query", "top", store.path, 0],
        ["query", "features", store.path],
        ["sql", store.path, "FROM sentences"],
    ):
        output = run_cli(*command)
        assert "\\x1b[31m" in output.replace("[4]", "") or "top" in command
        assert not {"\x1b", "\x9b"} & set(output)
    ansi_text = store.show(0, feature=0).heatmap.render_terminal(colour=True)
    assert "\x1b[38;5;16;48;5;202m" in ansi_text  # the darkest positive background
    assert "\x1b[31m" not in ansi_text and "\x9b" not in ansi_text


def test_notebook_html_escapes_user_text(store):
    for result in (store.top(0), store.features(), store.sql("FROM sentences")):
        assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()


def test_profile_script_split_separates_languages(reference_store):
    (panel,) = reference_store.store.top(9, layer=1).heatmap.panels
    actual = {row[:2]: row[3] for row in panel.profile().splits["script"].rows}
    assert len(actual) == 6
    for (script, language), density in actual.items():
        tokens = np.vstack(
            [
                reference_store.get_token_activations(sentence_id)
                for sentence_id in reference_store.find_ids(script=script, language=language)
            ]
        )
        assert density == pytest.approx((tokens[:, 9] != 0).mean())


def test_top_html_after_lens_includes_logits_and_neighbours(store_copy):
    assert "Run saedb lens" in store_copy.top(9, layer=1).html()
    feature_key = {"sae": "L1", "feature": 9}
    tokens_by_rank = {2: "b", -1: "<z>", 1: " a"}
    tables = {
        "feature_logits": [
            feature_key | {"rank": rank, "token": token, "effect": 1 / rank}
            for rank, token in tokens_by_rank.items()
        ],
        "feature_neighbours": [feature_key | {"neighbour": 7, "cosine": 0.5}],
        "labels": [feature_key | {"feature": 7, "label": "seven", "source": "me"}],
    }
    with open_writer(store_copy.path) as writer:
        for name, rows in tables.items():
            writer.upsert_rows(name, pa.Table.from_pylist(rows))
    result = store_copy.refresh().top(9, layer=1)
    assert [table.rows for table in result.heatmap.panels[0].profile().lens] == [
        [(" a", 1), ("b", 0.5)],
        [("<z>", -1)],
        [(7, 0.5, "seven")],
    ]
    assert "&lt;z&gt;" in result.html() and "Run saedb lens" not in result.html()


def test_top_remote_store_highlights_only_max_activating_token(reference_store):
    local = reference_store.store.top(3, layer=1)
    with serve_directory(reference_store.store.path) as server:
        remote = saeml.open(server.url).top(3, layer=1)
        assert remote.rows() == local.rows()
        assert "<svg" not in remote._repr_html_()
        for row, line in zip(local, remote.heatmap.panels[0].lines, strict=True):
            assert "".join(run.text for run in line.runs) == row["context"]
            assert [run[:2] for run in line.runs if run.value] == [(row["token"], row["value"])]
    assert "<svg" in local._repr_html_()
