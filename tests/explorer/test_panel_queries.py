"""The queries behind the explorer's panels, compared with naive reference implementations."""

import gc
import re
import shlex
import tempfile
from collections import Counter

import numpy as np
import pytest

import saeml
from random_stores import DEAD_FEATURE, WIDTH
from saeml.explorer.panels.request_context import build_snippet


@pytest.mark.parametrize("feature", [3, 4, 9])  # feature 4 has negative values
def test_histogram_matches_numpy(reference_store, feature):
    values = np.vstack(
        [
            reference_store.get_token_activations(sentence_id)
            for sentence_id in reference_store.find_ids(language="sr")
        ]
    )[:, feature]
    values = values[values != 0].astype(np.float64)
    counts, edges = np.histogram(values, 11, (min(values.min(), 0), max(values.max(), 0)))
    actual = reference_store.store.histogram(
        feature, bins=11, layer=1, where="language = 'sr'"
    ).numpy()
    assert actual["n_tokens"].tolist() == counts.tolist()
    assert actual["low"] == pytest.approx(edges[:-1]) and actual["high"] == pytest.approx(edges[1:])
    assert not len(reference_store.store.histogram(DEAD_FEATURE))


def test_containing_matches_regex_search(reference_store):
    sql = "SELECT sentence, text FROM sentences WHERE item > 1 ORDER BY 1"
    texts = reference_store.store.sql(sql).fetchall()
    pattern = re.escape(texts[0][1][-1])
    expected = [
        (sentence, len(matches), *matches[0].span(), text)
        for sentence, text in texts
        if (matches := list(re.finditer(pattern, text, re.I)))
    ]
    for limit in (0, 2):
        rows = reference_store.store.containing(
            pattern, regex=True, where="item > 1", limit=limit
        ).fetchall()
        assert [(row[0], *row[3:]) for row in rows] == expected[: limit or None]


@pytest.mark.parametrize("by", ["segment", "script", "language,script"])
def test_split_by_column_matches_features_scan(reference_store, by):
    def get_statistics(result):
        names = [*by.split(","), "n_tokens", "density", "max"]
        return sorted((*map(row.get, names), round(row["mean"] or 0, 5)) for row in result)

    options = {"by": by, "layer": 2, "where": "item > 1"}
    assert get_statistics(reference_store.store.split(9, **options)) == get_statistics(
        reference_store.store.features(feature=9, **options)
    )


def test_split_overlapping_segments_counts_token_in_both(tmp_path):
    spans = [{"segment": "a", "start": 0, "stop": 3}, {"segment": "b", "start": 2, "stop": 5}]
    store = saeml.create(tmp_path / "store")
    rows = [{"text": "x y z", "segments": spans}]
    store.append(rows, [[[1.0], [3], [0]]], tokens=[["x", "y", "z"]], sae="s")
    actual = [row[2:] for row in store.split(0, by="segment").fetchall()]
    assert actual == [("a", 2, 2, 1, 2, 3), ("b", 1, 2, 0.5, 3, 3)]


def test_split_by_token_matches_counter(reference_store):
    total_counts, active_counts = Counter(), Counter()
    for sentence_id, row in enumerate(reference_store.rows):
        total_counts.update(words := row["text"].split())
        active_counts.update(
            np.array(words)[reference_store.get_token_activations(sentence_id)[:, 9] != 0]
        )
    actual = {
        row["token"]: (row["n_tokens"], row["all_tokens"])
        for row in reference_store.store.split(9, layer=1)
    }
    assert actual == {word: (count, total_counts[word]) for word, count in active_counts.items()}


@pytest.mark.parametrize("options", [{}, {"segment": "heading"}, {"special": True}])
def test_features_subset_matches_full_scan(reference_store, options):
    options = options | {"where": "script = 'Cyrl'", "layer": 1}
    expected = {row["feature"]: row for row in reference_store.store.features(**options)}
    for row in reference_store.store.features(feature=[0, 4, 9], **options):
        assert row == pytest.approx(expected[row["feature"]])


@pytest.mark.parametrize("where", [None, "sentence % 3 = 1"])
def test_excerpts_match_first_rows_of_top(reference_store, large_store, where):
    for store in (reference_store.store, large_store):
        features = list(reversed(range(WIDTH)))
        excerpts = [
            (
                row["feature"],
                row["sentence"],
                row["value"],
                row["before"] + row["peak"] + row["after"],
                row["peak"],
            )
            for row in store.excerpts(features, where=where)
        ]
        names = "feature", "sentence", "value", "context", "token"
        assert excerpts == [
            tuple(map(row.get, names)) for row in store.top(features, limit=1, where=where)
        ]


def test_tables_match_sql_describe(reference_store):
    for name, columns in reference_store.store.tables().items():
        assert columns == dict(
            row[:2] for row in reference_store.store.sql(f"DESCRIBE {name}").fetchall()
        )


def test_edit_set_preserves_other_members(store_copy, run_cli):
    store_copy.features(limit=2, sort="feature").save_set("both")
    run_cli("edit-set", store_copy.path, "both", "--add", 7, "--add", 8, "--drop", 0, "--layer", 1)
    members = [(row["sae"], row["feature"]) for row in store_copy.refresh().sets("both")]
    assert members == [("L1", 3), ("L1", 7), ("L1", 8), ("L2", 0), ("L2", 3)]
    assert [row["origin"].endswith("(edited)") for row in store_copy.sets()] == [True, False]
    with pytest.raises(saeml.SaedbError, match="Expected one SAE"):
        store_copy.edit_set("both", add=1)
    store_copy.edit_set("both", drop=range(WIDTH), layer=1)
    assert [row["sae"] for row in store_copy.sets()] == ["L2"]


def test_build_snippet_quotes_shell_metacharacters():
    pattern, where = "-x $HOME `y`", "text = 'it''s \"$1\"!'"
    snippet = build_snippet(
        saeml.Store.find, "a b", {"pattern": pattern, "where": where, "regex": False}
    )
    assert shlex.split(snippet.command)[3:] == ["a b", "--where", where, "--", pattern]


def test_query_ad_hoc_text_matches_stored_sentence(docs_directory, tmp_path, monkeypatch, run_cli):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = saeml.open(docs_directory / "study.saedb")
    ((text,),) = store.sql("SELECT text FROM sentences WHERE sentence = 2").fetchall()
    ad_hoc, stored = store.show(text=text).numpy(), store.show(2).numpy()
    assert ad_hoc["feature"].tolist() == stored["feature"].tolist()
    assert ad_hoc["value"] == pytest.approx(stored["value"], rel=2e-3)
    first, *others = store.similar(text=text, limit=4, where="sentence < 20")
    assert (first["sentence"], first["similarity"]) == (2, 1)
    assert others == store.similar(2, limit=3, where="sentence < 20").rows()
    assert "not both" in run_cli("query", "show", store.path, 1, "--text", text, fails=True)
    with pytest.raises(saeml.SaedbError, match="is empty"):
        store.similar(text="")
    del store
    gc.collect()
    assert not list(tmp_path.glob("saedb-text-*"))


def test_show_ad_hoc_text_without_weights_raises(reference_store):
    with pytest.raises(saeml.SaedbError, match="needs the weights of L1"):
        reference_store.store.show(text="w1", layer=1)


def test_limit_preserves_empty_message(reference_store):
    assert "saedb lens" in repr(reference_store.store.logits(3).limit(3))
