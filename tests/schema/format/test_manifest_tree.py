"""Tests of `PartTree`, with a sorted list of parts as the reference model."""

from unittest.mock import patch

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import saeml
from saeml_schema.format import id_ranges, manifest_schema, manifest_tree
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.manifest_schema import (
    FileEntry,
    NodeContents,
    TokenPart,
    get_first_sentence_id,
)
from saeml_schema.format.manifest_tree import PartTree
from saeml_schema.write import tiered_compaction


def make_part(ids):
    ranges = id_ranges.encode_ranges(np.array(sorted(ids)))
    return TokenPart(ranges, "m", len(ids), FileEntry(f"tokens/{min(ids)}.parquet", 1, ""))


class FakeNodeStorage:
    """Keeps serialized nodes in memory, and records every read."""

    def __init__(self):
        self.nodes, self.reads = {}, []

    def write(self, contents):
        file = FileEntry(f"sections/{len(self.nodes)}.json", 1, "")
        self.nodes[file] = msgspec.json.encode(contents)
        return file

    def read(self, file):
        self.reads.append(file)
        return msgspec.json.decode(self.nodes[file], type=NodeContents[TokenPart])

    def save_and_reload(self, tree):
        return PartTree.from_root_node(self.read, tree.write_nodes(self.write))


@given(st.data())
def test_apply_changes_random_history_matches_sorted_list(data):
    storage, parts = FakeNodeStorage(), []
    tree = PartTree(storage.read)
    for _ in range(data.draw(st.integers(1, 6))):
        dropped = [part for part in parts if data.draw(st.integers(0, 3)) == 0]
        parts = [part for part in parts if part not in dropped]
        unused_ids = np.setdiff1d(range(60), id_ranges.to_ids(parts))
        group_ids = np.array(data.draw(st.lists(st.integers(0, 20), max_size=len(unused_ids))))
        id_groups = [unused_ids[np.flatnonzero(group_ids == group)] for group in range(14)]
        added = [make_part(group) for group in id_groups if len(group)]
        parts = sorted(parts + added, key=get_first_sentence_id)
        old_tree = tree
        with patch.multiple(manifest_tree, FAN_OUT=3, MAX_LEAF_RANGE_BYTES=30):
            tree = storage.save_and_reload(old_tree.apply_changes(added, dropped))

        ids = id_ranges.to_ids(parts)
        query_ids = np.array(sorted(data.draw(st.sets(st.integers(0, 60), max_size=4))), int)
        assert tree.find_parts(query_ids) == id_ranges.filter_parts_by_ids(parts, query_ids)
        assert tree.contains(query_ids).tolist() == np.isin(query_ids, ids).tolist()
        assert (list(tree), tree.get_last_parts(2), tree.n_tokens) == (parts, parts[-2:], len(ids))
        expected_ids = np.setdiff1d(ids, old_tree.get_ids())
        new_bounds = id_ranges.subtract_bounds(tree.get_bounds(), old_tree.get_bounds())
        assert id_ranges.expand_bounds(new_bounds).tolist() == expected_ids.tolist()
        new_files, new_parts = tree.find_entries_not_in(old_tree)
        files, old_files = tree.find_entries_not_in()[0], old_tree.find_entries_not_in()[0]
        assert set(new_files) == set(files) - set(old_files)
        expected_parts = [part for part in parts if part not in list(old_tree)]
        assert sorted(new_parts, key=get_first_sentence_id) == expected_parts


def test_lookup_and_append_in_large_tree_touch_one_node_per_level():
    storage = FakeNodeStorage()
    parts = [make_part([sentence_id]) for sentence_id in range(15_000)]
    tree = storage.save_and_reload(PartTree(storage.read).apply_changes(parts))
    assert len(tree.get_ids()) == 15_000 and not storage.reads
    assert tree.find_parts(np.array([7000])) == [make_part([7000])] and len(storage.reads) == 3
    old_node_count = len(storage.nodes)
    new_tree = tree.apply_changes([make_part([15_000])])
    new_tree.write_nodes(storage.write)
    assert new_tree.find_entries_not_in(tree)[1] == [make_part([15_000])]
    assert (len(storage.nodes) - old_node_count, len(storage.reads)) == (3, 5)


@pytest.mark.parametrize(
    ("ids", "message"), [([0, 0], "not strictly sorted"), ([0, 2], "do not add up to the totals")]
)
def test_load_inconsistent_node_raises(ids, message):
    storage = FakeNodeStorage()
    tree = PartTree(storage.read).apply_changes([make_part([0]), make_part([1])])
    root = tree.write_nodes(storage.write)
    parts = [make_part([sentence_id]) for sentence_id in ids]
    storage.nodes[root.file] = msgspec.json.encode(NodeContents([], parts))
    with pytest.raises(saeml.DamagedStoreError, match=message):
        list(PartTree.from_root_node(storage.read, root))


@pytest.mark.parametrize(
    "ranges",
    [
        "[]",
        "[1,2]",
        "[[1]]",
        "[[1,2,3]]",
        "[[-1,2]]",
        "[[1,2.5]]",
        '[["1",2]]',
        "[[2,2]]",
        "[[0,3],[2,4]]",
        f"[[0,{10**30}]]",
        "null",
    ],
)
def test_decode_part_with_invalid_ranges_raises(ranges):
    data = msgspec.json.encode(make_part([7]))
    assert msgspec.json.decode(msgspec.json.format(data), type=TokenPart).n_sentences == 1
    with pytest.raises(msgspec.ValidationError, match="a part's sentence"):
        msgspec.json.decode(data.replace(b"[[7,8]]", ranges.encode()), type=TokenPart)


@pytest.mark.parametrize("is_from_earlier_release", [False, True])
def test_show_and_append_after_scattered_removal_skip_other_leaves(
    tmp_path, monkeypatch, is_from_earlier_release
):
    monkeypatch.setattr(manifest_tree, "MAX_LEAF_RANGE_BYTES", 2000)
    monkeypatch.setattr("saeml_schema.write.summary_builder.MIN_SUMMARY_ACTIVATIONS", 1)
    for name in ("TARGET_TEXT_BYTES", "TARGET_TOKENS"):  # every part is full
        monkeypatch.setattr(tiered_compaction, name, 1)
    monkeypatch.setattr("saeml_schema.format.csr_block.TARGET_SHARD_ACTIVATIONS", 1)
    store = saeml.create(tmp_path)
    for _ in range(3):
        store.append(["a"] * 600, np.ones((600, 1)), tokens=[["a"]] * 600, sae="s")
    with monkeypatch.context() as context:
        if is_from_earlier_release:
            context.setattr(manifest_tree, "MAX_LEAF_RANGE_BYTES", 2**30)
        store.remove(where="sentence % 2 = 1")
    store.compact()
    parse_ranges, range_counts = manifest_schema._parse_ranges, []

    def count_ranges(data):
        range_counts.append(len(bounds := parse_ranges(data)))
        return bounds

    monkeypatch.setattr(manifest_schema, "_parse_ranges", count_ranges)
    assert len(saeml.open(tmp_path).show(700)) == 1
    assert range_counts == [300] * 3  # one part of each tree
    range_counts.clear()
    saeml.open(tmp_path).append(["b"], [[[1]]], sae="s")
    assert set(range_counts) == {1}
    assert read_manifest(tmp_path).texts.get_ids().tolist() == [*range(0, 1801, 2)]
    store.verify()
