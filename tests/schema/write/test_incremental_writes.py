"""Tiered compaction, summaries, tombstones and the catalog over many commits."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import saeml
from random_stores import WIDTH, create_random_store, dump_store
from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.manifest_schema import EXAMPLES_PER_FEATURE, Model, Sae
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.format.table_schemas import SQL_TABLE_NAMES
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.read.summary_reader import read_top_examples
from saeml_schema.write.batch import TOKEN_SCHEMA, Batch
from saeml_schema.write.summary_builder import EXAMPLE_DTYPE, TopKAccumulator
from saeml_schema.write.writer import open_writer


@pytest.fixture
def small_thresholds(monkeypatch):
    for name, value in {
        "format.manifest_tree.FAN_OUT": 2,
        "format.csr_block.CHUNK_ACTIVATIONS": 150,
        "write.tiered_compaction.FAN_IN": 3,
        "write.index_builder.RANGE_ACTIVATIONS": 100,
        "write.index_builder.MAX_TRANSPOSE_ACTIVATIONS": 20,
        "write.summary_builder.MIN_SUMMARY_ACTIVATIONS": 1,
        "write.summary_builder.MAX_PENDING_SHARDS": 2,
        "write.summary_builder.MIN_ACTIVATIONS_PER_CONTEXT": 2,
    }.items():
        monkeypatch.setattr(f"saeml_schema.{name}", value)


def check_summaries(reference, ids):
    snapshot = Snapshot(reference.store.path)
    assert snapshot.manifest.summaries
    sae = snapshot.manifest.saes["L1"]
    all_examples = read_top_examples(snapshot, sae, range(WIDTH))
    for feature in range(0, WIDTH, 4):
        maxima = []
        for sentence_id in ids:
            values = reference.get_token_activations(sentence_id)[:, feature]
            if values.any():
                maximum = values[values != 0].max()
                position = 1 + values.tolist().index(maximum)  # position 0 is BOS
                maxima.append(
                    (-maximum, sentence_id, position, reference.rows[sentence_id]["text"])
                )
        examples = read_top_examples(snapshot, sae, [feature])
        assert examples == [example for example in all_examples if example.feature == feature]
        actual = [(-row.value, row.sentence, row.position, row.context) for row in examples]
        assert actual == sorted(maxima)[:EXAMPLES_PER_FEATURE]
    counts = sum((reference.get_token_activations(sentence_id) != 0).sum(0) for sentence_id in ids)
    stats = reference.store.refresh().sql(
        "SELECT feature, n_tokens FROM feature_stats WHERE layer = 1"
    )
    assert dict(stats.fetchall()) == {
        feature: count for feature, count in enumerate(counts) if count
    }
    reference.store.verify()


def check_catalog(store):
    with contextlib.chdir(store.path), duckdb.connect("catalog.duckdb", read_only=True) as catalog:
        for name in SQL_TABLE_NAMES:
            replace_clause = "REPLACE (round(mean, 9) AS mean)" if name == "feature_stats" else ""
            sql = f"SELECT * {replace_clause} FROM {name} ORDER BY ALL"
            assert catalog.sql(sql).fetchall() == store.refresh().sql(sql).fetchall()


def test_append_many_small_batches_compacts_and_updates_summaries(
    reference_store, tmp_path, small_thresholds
):
    reference = create_random_store(tmp_path / "store", append_count=14)
    manifest = read_manifest(reference.store.path)
    assert all(tree.n_parts <= 5 for tree in manifest.list_trees())
    assert dump_store(reference.store)["L1"] == dump_store(reference_store.store)["L1"]
    check_summaries(reference, reference.find_ids())
    check_catalog(reference.store)

    with open_writer(reference.store.path) as writer, writer.transaction() as transaction:
        transaction.delete_sentences(np.arange(0, 48, 3))
    check_summaries(
        reference, [sentence_id for sentence_id in reference.find_ids() if sentence_id % 3]
    )
    check_catalog(reference.store)


@given(
    st.lists(
        st.lists(st.sampled_from([0, -2, -1, 1, 3]), min_size=2, max_size=2),
        min_size=1,
        max_size=80,
    )
)
def test_top_k_with_ties_and_negative_values_matches_full_sort(sentences):
    values = np.array(sentences, np.float32)
    accumulator = TopKAccumulator(1, np.empty(0, EXAMPLE_DTYPE))
    for ids in np.array_split(np.arange(len(values)), 3)[::-1]:
        block = CsrBlock.from_matrix(
            ids, np.full(len(ids), 2), csr_array(values[ids].reshape(-1, 1))
        )
        accumulator.add_block(block, np.ones(2 * len(ids), bool))
    maxima = [(-max(filter(None, row)), index) for index, row in enumerate(sentences) if any(row)]
    actual = [(-example["value"], example["sentence"]) for example in accumulator.get_top_k()]
    assert actual == sorted(maxima)[:EXAMPLES_PER_FEATURE]


def test_commit_with_open_reader_keeps_tombstoned_files_until_expiry(store_copy, monkeypatch):
    monkeypatch.setattr("saeml_schema.write.commit.TOMBSTONE_RETENTION_COMMITS", 3)
    reader, catalog_inode = saeml.open(store_copy.path), None
    manifest_root = read_manifest(store_copy.path).write_nodes(store_copy.path)
    root_node_path = store_copy.path / manifest_root.texts.file.path
    for index in range(4):
        assert root_node_path.exists()
        store_copy.append([f"new {index}"], [[[1]]], sae="other")
        if not index:
            assert len(reader.sql("FROM sentences")) == 48
            catalog_inode = (store_copy.path / "catalog.duckdb").stat().st_ino
    assert not root_node_path.exists()
    assert (store_copy.path / "catalog.duckdb").stat().st_ino == catalog_inode
    check_catalog(store_copy)


def test_append_batch_with_csc_matrix_verifies(tmp_path):
    matrix = csr_array(np.array([[0, 0.1, 3], [0.7, 0.2, 0]], np.float32))
    row = {"_key": "0" * 24, "text": "a", "language": "en", "script": "Latn", "source": "s"}
    tokens = pa.table([[1, 2], ["a", ""], [0, 1], [1, 1], [False] * 2], schema=TOKEN_SCHEMA)
    texts, sae = pa.Table.from_pylist([row | {"line": 1}]), Sae("s", "m", 0, "hook", 3)
    batch = Batch(texts, SPAN_SCHEMA.empty_table(), Model("m"), np.array([2]), tokens, [sae])
    with open_writer(tmp_path / "store", create=True) as writer:
        writer.append_batch(batch.replace_activations({"s": matrix}, {"s": matrix.tocsc()}))
    assert saeml.open(tmp_path / "store").verify().files


@pytest.mark.parametrize(
    ("last_value", "expected"),
    [
        (7.0, [1234567890123456789, 1234567890123456790, 7]),
        (7.5, ["1234567890123456789", "1234567890123456790", "7.5"]),
    ],
)
def test_append_float_to_big_integer_column_keeps_all_digits(tmp_path, last_value, expected):
    store = saeml.create(tmp_path / "store")
    for value in (1234567890123456789, 1234567890123456790, last_value):
        store.append([{"text": "a", "id": value}], [[[1]]], sae="s")
    for _ in range(2):
        assert [row["id"] for row in store.sql("FROM sentences ORDER BY sentence")] == expected
        check_catalog(store)
        store.compact()


def test_commit_without_directory_fsync_succeeds(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert saeml.create(tmp_path / "store").append(["a"], [[[1]]], sae="s") == 1


def test_commit_with_locked_catalog_leaves_replacement_to_next_writer(store_copy, monkeypatch):
    replace = Path.replace

    def replace_except_catalog(path, target):
        if target.name == "catalog.duckdb":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_except_catalog)
        assert store_copy.append(["a"], [[[1]]], sae="other") == 1
    store_copy.verify()
    check_catalog(saeml.create(store_copy.path))


@pytest.mark.parametrize("name", ["manifest.json", "catalog.duckdb", "index/rows.csv"])
def test_output_path_inside_store_is_rejected(store_copy, run_cli, name):
    arguments = "sql", store_copy.path, "FROM saes", "--format", "csv", "-o", store_copy.path / name
    assert "inside the store" in run_cli(*arguments, fails=True)
    store_copy.verify()


def test_repair_corrupt_indexes_restores_catalog(store_copy):
    """The views open every file in a directory, so repair must delete the corrupt files."""
    for shard in read_manifest(store_copy.path).shards:
        (store_copy.path / shard.index.path).write_bytes(b"damaged")
    (store_copy.path / "catalog.duckdb").unlink()
    store_copy.verify(repair=True)
    check_catalog(store_copy)


@pytest.mark.parametrize("chunk_size", [1, 7, 50, 10_000])
def test_top_k_sentence_across_chunks_yields_one_example(monkeypatch, chunk_size):
    monkeypatch.setattr("saeml_schema.format.csr_block.CHUNK_ACTIVATIONS", chunk_size)
    lengths = np.array([3, 60, *[2] * 30])
    values = np.random.default_rng(0).integers(0, 6, (lengths.sum(), 3)).astype(np.float32)
    accumulator = TopKAccumulator(3, np.empty(0, EXAMPLE_DTYPE))
    accumulator.add_block(
        CsrBlock.from_matrix(np.arange(32), lengths, csr_array(values)), np.ones(len(values), bool)
    )
    expected = []
    for feature in range(3):
        sentences = enumerate(np.split(values[:, feature], np.cumsum(lengths)[:-1]))
        maxima = sorted((-row.max(), index, row.argmax()) for index, row in sentences if row.any())
        for value, index, position in maxima[:EXAMPLES_PER_FEATURE]:
            expected.append((feature, position, index, -value, -1))
    assert accumulator.get_top_k().tolist() == expected


def test_append_rows_with_optional_columns_keeps_few_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("saeml_schema.write.tiered_compaction.FAN_IN", 3)
    values = {"a": 1, "b": "x", "c": 0.5, "d": True, "e": [1]}
    rows = [
        {name: value for bit, (name, value) in enumerate(values.items()) if mask >> bit & 1}
        for mask in (31, 1, 2, 4, 8, 16, 3, 12, 17, 6)
    ]
    rows[3] |= {"a": "one"}  # its part cannot merge with those of integers
    store, reference = saeml.create(tmp_path / "store"), saeml.create(tmp_path / "reference")
    for row in rows:
        store.append([row | {"text": "a"}], [[[1]]], sae="s")
        assert read_manifest(store.path).texts.n_parts <= 5
    monkeypatch.setattr("saeml_schema.write.tiered_compaction.MAX_COLUMN_SETS", 1)
    store.compact()
    assert read_manifest(store.path).texts.n_parts == 2
    reference.append([row | {"text": "a"} for row in rows], [[[1]]] * len(rows), sae="s")
    sql = "FROM sentences ORDER BY sentence"
    assert store.sql(sql).fetchall() == reference.sql(sql).fetchall()
    check_catalog(store)


def test_remove_source_after_compaction_removes_its_columns(tmp_path):
    store = saeml.create(tmp_path / "store")
    for name in ("kept", "removed"):
        store.append([{"text": "a", name: 1}], [[[1]]], sae="s")
    store.compact()
    store.remove(where="removed = 1")
    assert store.tables()["sentences"].keys() & {"kept", "removed"} == {"kept"}
