"""Backward compatibility: every release must read the frozen store of each format version."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import saeml
from random_stores import dump_store
from saeml_schema.format.manifest import read_manifest

FORMAT_1 = Path(__file__).parents[2] / "format-1"
FORMAT_2 = Path(__file__).parents[2] / "format-2"
FIRST_ROW = {
    "text": "Say: добар дан",
    "language": "sr",
    "item": 1,
    "score": 0.5,
    "info": {"tags": ["a"]},
    "segments": [{"segment": "instruction", "start": 0, "stop": 3}],
}
TOKENS = [{"token": "<s>", "special": True}, "Say", ":", " добар", " дан"]
VALUES = np.array([[0, 0, 0], [1.5, 0, 0], [0, 0, 0], [0, 70_016, -2], [0.25, 0, 4]])


@pytest.fixture
def store(tmp_path):
    return saeml.open(shutil.copytree(FORMAT_1, tmp_path / "store"))


def fetch_sorted(store, sql):
    return store.sql(f"{sql} ORDER BY ALL").fetchall()


def test_read_format_1_returns_original_rows(store):
    assert store.verify().files > 20
    assert fetch_sorted(store, "FROM sentences") == [
        (0, "Say: добар дан", "sr", "Cyrl", "python", 1, 1, 0.5, '{"tags": ["a"]}'),
        (1, "Say: dobar dan", "sr", "Latn", "python", 1, 1, None, None),
    ]
    assert fetch_sorted(store, "FROM segments") == [(0, "instruction", 0, 3)]
    assert fetch_sorted(store, "SELECT sae, model, layer, width, lossless FROM saes") == [
        ("narrow", "toy", 2, 3, False),
        ("wide", "toy", 5, 70_000, True),
    ]
    sql = "SELECT position, token, start, stop, segment FROM tokens WHERE sentence = 0"
    assert fetch_sorted(store, sql)[:2] == [
        (0, "<s>", 0, 0, "special"),
        (1, "Say", 0, 3, "instruction"),
    ]
    assert fetch_sorted(
        store, "SELECT feature, position, value FROM activations WHERE layer = 5"
    ) == [(69_999, 1, np.float32(0.1))]
    assert fetch_sorted(store, "SELECT sae, feature, label, source FROM labels") == [
        ("narrow", 0, "a greeting", "python")
    ]
    assert fetch_sorted(store, "SELECT sentence, condition, prediction, correct FROM outcomes") == [
        (0, "ZS", "A", True)
    ]
    np.testing.assert_array_equal(store.sentence(0, layer=2).toarray(), VALUES)


def test_query_append_and_pack_on_format_1_succeed(store, tmp_path):
    (row,) = store.jaccard("script = 'Latn'", "script = 'Cyrl'", "item", pool="any", layer=2)
    assert row["jaccard"] == pytest.approx(2 / 3)
    store.append([FIRST_ROW], [VALUES], sae="new", tokens=[TOKENS], model="toy")
    assert len(store.sql("FROM sentences")) == 2  # the row is deduplicated by its key
    pulled_store = saeml.pull(store.pack(tmp_path / "pack.zip"), tmp_path / "pulled")
    assert pulled_store.features().rows() == store.features().rows()


def test_first_write_to_format_1_migrates_without_rewriting_shards(store):
    def get_shard_inodes():
        return {path: path.stat().st_ino for path in (store.path / "shards").rglob("*")}

    expected_rows, expected_inodes = dump_store(store), get_shard_inodes()
    assert (store.path / "manifest.json").read_bytes() == (FORMAT_1 / "manifest.json").read_bytes()
    store.save_set("first", [0], sae="narrow")
    assert read_manifest(store.path).format == 2
    assert (dump_store(store), get_shard_inodes()) == (expected_rows, expected_inodes)
    store.verify()


def test_pull_format_1_pack_returns_same_rows(store, tmp_path):
    pack = shutil.make_archive(tmp_path / "pack", "zip", FORMAT_1)
    assert dump_store(saeml.pull(pack, tmp_path / "pulled")) == dump_store(store)


def test_read_format_2_returns_original_rows(tmp_path):
    """The store has a two-level tree, a removed sentence, block checksums and a pending shard."""
    store = saeml.open(shutil.copytree(FORMAT_2, tmp_path / "store"))
    store.verify()
    assert fetch_sorted(store, "FROM sentences") == [
        (0, "Say: добар дан", "sr", "Cyrl", "python", 1, 1, 0.5, '{"tags": ["a"]}'),
        (2, "Say: dobar dan", "sr", "Latn", "python", 3, 2**60 + 1, None, None),
        (3, "late", None, "Latn", "python", 4, 3, None, None),
    ]
    assert fetch_sorted(store, "FROM segments") == [(0, "instruction", 0, 3)]
    assert fetch_sorted(
        store, "SELECT feature, position, value FROM activations WHERE layer = 5"
    ) == [(69_999, 1, np.float32(0.1))]
    assert [(row["value"], row["token"], row["context"]) for row in store.top(0, layer=2)] == [
        (2, "Say:", "Say: dobar dan"),
        (1.75, "late", "late"),
        (1.5, "Say", "Say: добар дан"),
    ]
    assert fetch_sorted(store, "SELECT feature, n_tokens FROM feature_stats WHERE layer = 2") == [
        (0, 4),
        (1, 2),
        (2, 2),
    ]
    assert fetch_sorted(store, "SELECT sae, feature, label, score FROM labels") == [
        ("narrow", 0, "a greeting", 0.75)
    ]
    assert fetch_sorted(store, "SELECT name, sae, feature FROM feature_sets") == [
        ("greetings", "narrow", 0)
    ]
    assert fetch_sorted(store, "SELECT feature, rank, token, effect FROM feature_logits") == [
        (0, 1, " hello", 0.5)
    ]
    assert fetch_sorted(store, "SELECT feature, neighbour, cosine FROM feature_neighbours") == [
        (0, 2, 0.25)
    ]
    assert fetch_sorted(store, "SELECT sentence, prediction, scoring, kl FROM outcomes") == [
        (0, "A", "likelihood", 0.5)
    ]
    np.testing.assert_array_equal(store.sentence(0, layer=2).toarray(), VALUES)

    store.append([FIRST_ROW], [VALUES], sae="new", tokens=[TOKENS], model="toy")
    assert len(store.sql("FROM sentences")) == 3  # the row is deduplicated by its key
    pulled_store = saeml.pull(store.pack(tmp_path / "pack.zip"), tmp_path / "pulled")
    assert dump_store(pulled_store) == dump_store(store)
