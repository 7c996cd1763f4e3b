"""Queries under a low `SAEDB_MEMORY_LIMIT` give the same rows, or are refused with an estimate."""

import tracemalloc
from itertools import groupby, islice
from operator import itemgetter

import numpy as np
import pytest
from scipy.sparse import csr_array, random_array

import saeml
from saeml_query.engine import group_tiles, span_contexts
from saeml_query.engine.best_sentences import ScoredSentences, merge_best_sentences

TOKEN_COUNT, WIDTH = 40_000, 2_000
TOKENS = [f" слово{position:05}" for position in range(TOKEN_COUNT)]
TEXT, TOKEN_CHARS = "".join(TOKENS), len(TOKENS[0])
STRIDE = TOKEN_COUNT // WIDTH


@pytest.fixture(scope="module")
def document_path(tmp_path_factory):
    """Feature i fires only at position STRIDE * i. A copy of the text for each takes 1.3 GB."""
    store, features = saeml.create(tmp_path_factory.mktemp("document") / "store"), np.arange(WIDTH)
    matrix = csr_array((np.ones(WIDTH), (STRIDE * features, features)), (TOKEN_COUNT, WIDTH))
    store.append([TEXT], matrix, tokens=[TOKENS], sae="sae")
    return store.path


@pytest.fixture
def document_store(document_path, monkeypatch):
    monkeypatch.setenv("SAEDB_MEMORY_LIMIT", "100MB")
    store = saeml.open(document_path)
    store.snapshot.open_cursor().execute("SET GLOBAL max_temp_directory_size = '0B'")
    return store


def test_find_long_document_slices_examples_within_limit(document_store):
    rows = document_store.find(r"слово\d+", regex=True).rows()
    assert len(rows) == WIDTH
    for row in rows[1:]:
        stop = (start := row["feature"] * STRIDE * TOKEN_CHARS + 1) + TOKEN_CHARS - 1
        before, after = TEXT[start - 30 : start], TEXT[stop : stop + 30]
        assert row["example"] == f"…{before}«{TEXT[start:stop]}»{after}…"


def test_find_match_of_whole_document_is_truncated(document_store):
    examples = set(document_store.find(".+", regex=True).numpy()["example"])
    assert examples == {f"«{TEXT[: span_contexts.MAX_PEAK_CHARS]}…»"}


def test_filtered_top_long_document_slices_contexts_within_limit(document_store):
    rows = document_store.top(range(WIDTH), where="sentence = 0").rows()
    starts = np.arange(WIDTH) * STRIDE * TOKEN_CHARS
    expected = [TEXT[max(start - 80, 0) : start + TOKEN_CHARS + 80] for start in starts]
    assert [row["context"] for row in rows] == expected


def test_top_heatmap_long_document_reads_only_nearby_tokens(document_store):
    result = document_store.top(500)
    tracemalloc.start()
    try:
        (line,) = result.heatmap.panels[0].lines
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    center = 500 * STRIDE
    assert [run.text for run in line.runs] == ["…", *TOKENS[center - 7 : center + 8], "…"]
    assert peak_bytes < 200 * TOKEN_COUNT  # a token's Python objects take over 400 bytes


def test_show_heatmap_over_limit_is_refused_but_rows_are_not(document_store, monkeypatch):
    result = document_store.show(0, feature=1)
    monkeypatch.setenv("SAEDB_MEMORY_LIMIT", "10MB")
    with pytest.raises(saeml.SaedbError, match=r"40,000 values needs about 48MB.*\.df\(\)"):
        result.html()
    assert len(result) == TOKEN_COUNT


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("probe", {"target": "script"}, "probe of 48 sentences .* needs about .* Lower"),
        ("cooccur", {}, "cooccur over all pairs of .* needs about .* Choose features"),
        ("containing", {"pattern": ".", "regex": True}, "occurrences needs about .* Filter"),
    ],
)
def test_query_over_limit_is_refused(reference_store, monkeypatch, method, arguments, message):
    reference_store.store.snapshot.open_cursor()  # DuckDB keeps its own, default limit
    monkeypatch.setenv("SAEDB_MEMORY_LIMIT", "20kB")
    with pytest.raises(saeml.SaedbError, match=message):
        getattr(reference_store.store, method)(**arguments)


@pytest.mark.parametrize("options", [{"by": "item"}, {"by": "script,segment", "limit": 2}])
def test_features_in_tiles_of_groups_give_same_rows(reference_store, monkeypatch, options):
    expected = reference_store.store.features(layer=1, **options)
    monkeypatch.setattr(group_tiles, "MAX_TILE_BYTES", 40_000 if options["by"] == "item" else 1)
    actual = reference_store.store.features(layer=1, **options)
    assert "INSERT INTO pooled" in actual.sql and "INSERT INTO pooled" not in expected.sql
    assert actual.fetchall() == expected.fetchall()


@pytest.mark.parametrize("limit", [0, 1, 7, 90, 200])
def test_merge_best_sentences_equals_full_sort(limit):
    rng = np.random.default_rng(0)
    ids, scores = rng.permutation(100), rng.choice([np.nan, -1, 0, 0.5, 2], 100)
    batches = map(ScoredSentences, np.array_split(ids, 3), np.array_split(scores, 3))
    expected = ids[np.lexsort((ids, -scores))[: limit or None]]
    assert sorted(merge_best_sentences(batches, limit).sentence_ids) == sorted(expected)


@pytest.mark.parametrize("min_count", [1, 2])
def test_cooccur_rare_features_equal_dense_counts(tmp_path, min_count):
    store = saeml.create(tmp_path / "store")
    matrix = random_array((100, 400), density=0.015, format="csr", rng=0, dtype="f4")
    store.append(["x" * 100], matrix, tokens=[["x"] * 100], sae="sae")
    is_active = (matrix.toarray() != 0).astype(int)
    counts = np.triu(is_active.T @ is_active, 1)
    expected = {(*pair, counts[*pair]) for pair in np.argwhere(counts >= min_count)}
    rows = store.cooccur(min_count=min_count).rows()
    assert {(row["feature"], row["other_feature"], row["together"]) for row in rows} == expected


@pytest.mark.parametrize("limit", [1, 3, 10_000])
def test_token_limit_keeps_each_positions_first_rows(reference_store, limit):
    sentence_id = int(np.argmax(list(map(len, reference_store.segments))))
    rows = reference_store.store.token(sentence_id, layer=1).rows()
    groups = groupby(rows, itemgetter("position"))
    expected = [row for _, group in groups for row in islice(group, limit)]
    assert reference_store.store.token(sentence_id, layer=1, limit=limit).rows() == expected != []


def test_cli_table_over_limit_is_refused(document_store, monkeypatch, run_cli):
    monkeypatch.setattr("saeml.cli.output._BYTES_PER_CELL", 10_000)
    command = "query", "token", document_store.path, 0, "--limit", 1
    assert "A table of 2,000 rows needs about 120MB" in run_cli(*command, fails=True)
    assert run_cli(*command, "--format", "csv").count("\n") == WIDTH + 1
