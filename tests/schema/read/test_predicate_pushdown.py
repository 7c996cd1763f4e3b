"""Tests that predicate pushdown reads and verifies less data without changing any result."""

import shutil

import pytest

import saeml
from saeml_schema.format.manifest import read_manifest
from saeml_schema.read.predicate_pushdown import open_query_cursor
from saeml_schema.read.snapshot import Snapshot


@pytest.mark.parametrize(
    "sql",
    [
        "FROM activations WHERE sentence = 7",
        "FROM activations WHERE 7 = sentence AND layer = 2",
        "FROM activations WHERE sentence IN (1, 30, 999) AND sae = 'L1' AND feature IN (0, 4)",
        "FROM activations WHERE feature = 9 OR sentence = 7",
        "FROM activations WHERE feature = $1 AND sae = $2",
        "FROM activations WHERE sentence = '7' AND feature = 0.0 AND NOT layer = 1",
        "FROM activations a JOIN tokens USING (model, sentence, position) WHERE a.sentence = 7",
        "FROM sentences LEFT JOIN segments USING (sentence) WHERE sentence = 40",
        "FROM sentences a, sentences b WHERE a.sentence = 3 AND b.item = a.item",
        "FROM sentences a JOIN sentences b USING (item) WHERE a.sentence = 3",
        "FROM sentences a FULL JOIN segments USING (sentence) WHERE sentence = 3",
        "FROM sentences POSITIONAL JOIN range(48) WHERE sentence = 40",
        "FROM sentences AS s(line) WHERE line = 3",
        "FROM sentences WHERE sentence = 3 AND line < (SELECT count(*) FROM sentences)",
        "FROM tokens WHERE sentence = 3 UNION ALL FROM tokens WHERE sentence = 44",
        "SELECT count(*) FROM sentences JOIN segments USING (sentence) "
        "JOIN tokens USING (start) WHERE sentences.sentence = 3",
        "SELECT sae, feature, n_tokens FROM feature_stats WHERE layer = 2",
    ],
)
def test_query_with_pushdown_matches_full_scan(reference_store, sql):
    path, parameters = reference_store.store.path, [9, "L2"] if "$1" in sql else None
    snapshot = Snapshot(path)
    snapshot.create_views_for_query("SHOW TABLES")  # creates every view, with no pushdown
    expected = snapshot.open_cursor().execute(sql, parameters).fetchall()
    actual = open_query_cursor(Snapshot(path), sql, parameters).execute(sql, parameters).fetchall()
    assert expected and sorted(actual, key=repr) == sorted(expected, key=repr)


def test_query_without_index_files_fails_only_if_it_needs_them(store_copy):
    shutil.rmtree(store_copy.path / "index")
    assert len(store_copy.info()) == 2
    sql = "SELECT 1 AS activations FROM sentences WHERE text <> '%show%'"
    assert len(store_copy.sql(sql)) == 48
    assert len(store_copy.sql("FROM activations WHERE sentence = 3"))
    with pytest.raises(saeml.DamagedStoreError, match="missing"):
        store_copy.sql("FROM query_table('activations')")


def test_lookup_in_corrupt_file_verifies_only_blocks_it_reads(large_store, tmp_path):
    corrupt_store = saeml.open(shutil.copytree(large_store.path, tmp_path / "store"))
    (shard,) = read_manifest(corrupt_store.path).shards
    for relative_path in (shard.index.path, f"{shard.path}/data/c/0"):
        data = bytearray((path := corrupt_store.path / relative_path).read_bytes())
        data[100] ^= 1
        path.write_bytes(data)

    def fetch_rows(store, condition):
        return store.sql(f"FROM activations WHERE {condition} ORDER BY ALL").fetchall()

    for condition in ("feature = 1000", "sentence = 300"):
        assert fetch_rows(corrupt_store, condition) == fetch_rows(large_store, condition)
    for condition in ("feature = 0", "sentence = 0", "true"):
        with pytest.raises(saeml.DamagedStoreError, match="does not match its checksums"):
            fetch_rows(corrupt_store, condition)
