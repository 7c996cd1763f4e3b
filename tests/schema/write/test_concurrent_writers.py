"""Optimistic concurrency: commits between a writer's steps, and failures of auto-compaction."""

import errno
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock, Timeout
from scipy.sparse import csr_array

import saeml
from saeml_schema.errors import SaedbError, SaedbWarning
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.maintain import merge
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import copy_on_write, summary_builder, tiered_compaction
from saeml_schema.write.batch import TOKEN_SCHEMA, Batch
from saeml_schema.write.transaction import Transaction
from saeml_schema.write.writer import open_writer


def build_batch(*lines):
    """Return a one-token sentence for each line, on which feature 0 equals the line number."""
    row = {"text": "a", "language": "en", "script": "Latn", "source": "s"}
    texts = pa.Table.from_pylist([{"_key": f"{line:024}", **row, "line": line} for line in lines])
    tokens = pa.table(
        [[value] * len(lines) for value in (1, "a", 0, 1, False)], schema=TOKEN_SCHEMA
    )
    lengths, saes = np.ones(len(lines), int), [Sae("s", "m", 0, "hook", 1)]
    batch = Batch(texts, SPAN_SCHEMA.empty_table(), Model("m"), lengths, tokens, saes)
    return replace(batch, activations={"s": csr_array(np.array(lines, np.float32)[:, None])})


def append_lines(root, *lines):
    with open_writer(root, create=True) as writer:
        writer.append_batch(build_batch(*lines))


def remove_sentence(root, sentence_id):
    with open_writer(root) as writer:
        with writer.transaction() as transaction:
            transaction.delete_sentences(np.array([sentence_id]))
        writer.vacuum()


def read_values_by_line(root):
    sql = "SELECT line, value FROM sentences LEFT JOIN activations USING (sentence)"
    saeml.open(root).verify()
    return dict(saeml.open(root).sql(sql).fetchall())


def test_rebase_after_concurrent_removal_raises(tmp_path):
    append_lines(tmp_path, 1, 2)
    with open_writer(tmp_path) as writer:
        prepared = writer.prepare_append(build_batch(2, 3))
        remove_sentence(tmp_path, 1)
        with pytest.raises(SaedbError, match="removed"):
            writer.commit_appends([prepared])
    assert read_values_by_line(tmp_path) == {1: 1}
    append_lines(tmp_path, 2, 3)
    assert read_values_by_line(tmp_path) == {1: 1, 2: 2, 3: 3}


def test_refresh_summaries_with_concurrent_removal_discards_summary(tmp_path, monkeypatch):
    monkeypatch.setattr("saeml_schema.format.manifest_tree.FAN_OUT", 2)
    for line in range(1, 5):
        append_lines(tmp_path, line)
    with open_writer(tmp_path) as writer, monkeypatch.context() as patch:
        patch.setattr(summary_builder, "MIN_SUMMARY_ACTIVATIONS", 1)
        writer.refresh_summaries(["s"])
    append_lines(tmp_path, 5)
    build_summary = summary_builder.build_summary

    def run_with_concurrent_removal(*arguments):
        summary = build_summary(*arguments)
        monkeypatch.setattr(summary_builder, "build_summary", build_summary)
        remove_sentence(tmp_path, 0)
        return summary

    monkeypatch.setattr(summary_builder, "build_summary", run_with_concurrent_removal)
    with open_writer(tmp_path) as writer:
        writer.refresh_summaries(["s"])
    assert read_values_by_line(tmp_path) == {2: 2, 3: 3, 4: 4, 5: 5}


@pytest.mark.filterwarnings("error")
def test_auto_compact_with_concurrent_vacuum_does_not_warn(tmp_path, monkeypatch):
    append_lines(tmp_path, 1)
    find_full_tier = tiered_compaction.find_full_tier

    def run_with_concurrent_removal(tree):
        monkeypatch.setattr(tiered_compaction, "find_full_tier", find_full_tier)
        remove_sentence(tmp_path, 0)
        return find_full_tier(tree)

    monkeypatch.setattr(tiered_compaction, "find_full_tier", run_with_concurrent_removal)
    append_lines(tmp_path, 2)
    assert read_values_by_line(tmp_path) == {2: 2}


def test_append_with_failed_compaction_commits_and_warns(tmp_path, monkeypatch):
    """An error would prompt the user to append the committed rows again."""

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tiered_compaction, "FAN_IN", 2)
    store = saeml.create(tmp_path)
    store.append(["a"], [[[1]]], sae="s")
    with monkeypatch.context() as patch, pytest.warns(SaedbWarning, match="No space"):
        patch.setattr("saeml_schema.write.writer.rewrite_parts", raise_disk_full)
        assert store.append(["b"], [[[1]]], sae="s") == 1
    store.compact()
    shards = read_manifest(tmp_path).get_shards("s")
    assert (shards.n_parts, shards.n_sentences) == (1, 2)


def test_rebase_new_sae_after_concurrent_append_reassigns_ids(tmp_path):
    with open_writer(tmp_path, create=True) as writer:
        prepared = writer.prepare_append(build_batch(2, 3))
        saeml.open(tmp_path).append(["b"], [[[1]]], sae="other")
        writer.commit_appends([prepared])
    assert read_values_by_line(tmp_path) == {1: 1, 2: 2, 3: 3}


def inject_commits(monkeypatch, root, commits):
    """Run one of `commits` before each commit attempt. Return whether each one was locked out."""
    prepare, commits, lock_states, is_nested = Transaction.prepare, iter(commits), [], False

    def prepare_after_other_commit(transaction):
        nonlocal is_nested
        has_new_shards = transaction.manifest.shards != transaction.base.manifest.shards
        if not is_nested and has_new_shards and transaction._erasure is None:
            is_nested = True
            try:
                with FileLock(root / ".staging" / "commit.lock", timeout=0):
                    lock_states.append(False)
            except Timeout:
                lock_states.append(True)
            else:
                next(commits, lambda: None)()
            is_nested = False
        return prepare(transaction)

    monkeypatch.setattr(Transaction, "prepare", prepare_after_other_commit)
    return lock_states


@pytest.mark.parametrize(
    ("conflict_count", "expected_locks"),
    [(0, [False]), (2, [False] * 3), (3, [False] * 3 + [True])],
)
@pytest.mark.parametrize("operation", ["remove", "merge"])
def test_remove_or_merge_with_concurrent_appends_locks_only_to_commit(
    tmp_path, monkeypatch, operation, conflict_count, expected_locks
):
    append_lines(root := tmp_path / "store", 1, 2)
    append_lines(tmp_path / "other", 2, 3)
    lines = range(11, 11 + conflict_count)
    lock_states = inject_commits(monkeypatch, root, [partial(append_lines, root, n) for n in lines])
    module = copy_on_write if operation == "remove" else merge
    with patch.object(module, "write_shard", wraps=module.write_shard) as write_shard:
        if operation == "remove":
            saeml.open(root).remove(where="line = 1")
        else:
            saeml.open(root).merge(tmp_path / "other")
    assert lock_states == expected_locks
    # A merge writes its shard again for the IDs that it reserves after the first conflict.
    assert write_shard.call_count == 1 + (operation == "merge" and conflict_count > 0)
    expected_lines = [2, *lines] if operation == "remove" else [1, 2, 3, *lines]
    assert read_values_by_line(root) == {line: line for line in expected_lines}


def test_remove_with_concurrent_edits_applies_to_latest_commit(tmp_path, monkeypatch):
    append_lines(tmp_path, 1, 2)
    store, spans = saeml.open(tmp_path), [{"segment": "new", "start": 0, "stop": 1}]
    commits = [
        lambda: store.annotate([{"sentence": 1, "segments": spans}], "sentence"),
        lambda: append_lines(tmp_path, 3),
    ]
    inject_commits(monkeypatch, tmp_path, commits)
    assert saeml.open(tmp_path).remove(where="line <> 2").counts == {"sentences": 2}
    assert store.refresh().sql("SELECT value, segment FROM activations").fetchall() == [(2, "new")]
    store.verify()


def test_merge_with_concurrent_removal_and_merge_stores_each_sentence_once(tmp_path, monkeypatch):
    append_lines(root := tmp_path / "store", 1, 2)
    append_lines(tmp_path / "other", 2, 3, 4)
    commits = [lambda: append_lines(root, 3), lambda: remove_sentence(root, 1)]
    inject_commits(monkeypatch, root, commits)
    store = saeml.open(root).merge(tmp_path / "other")
    assert read_values_by_line(root) == {1: 1, 2: 2, 3: 3, 4: 4}
    assert len(store.sql("FROM sentences")) == 4


def test_append_after_concurrent_purge_restores_source_record(tmp_path):
    records = pa.Table.from_pylist([{"source": name, "settings": "{}"} for name in ("s", "unused")])
    append_lines(tmp_path, 2)
    with open_writer(tmp_path) as writer:
        writer.save_source_records(records)
        saeml.open(tmp_path).remove(where="line = 2")
        assert not len(read_side_table(Snapshot(tmp_path), "sources"))
        writer.append_batch(build_batch(1))
    assert read_side_table(Snapshot(tmp_path), "sources")["source"].to_pylist() == ["s"]
