"""Merging stores: sentence matching, conflicts and side tables."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import saeml
from random_stores import build_sentence, dump_store
from saeml_ingest.importers import arrays
from saeml_ingest.sources.legacy_digests import normalize_legacy_value
from saeml_schema.format import csr_block
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.row_identity import compute_row_digest
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.writer import open_writer


def test_merge_overlapping_stores_matches_shared_sentences(tmp_path):
    def build_store(name, parts):
        store = saeml.create(tmp_path / name)
        for sae, indices in parts:
            for index in indices:
                row, tokens = build_sentence([f"w{index}", "x"], ["heading", "text"])
                values = np.eye(4) * (1 + index)
                store.append([row], [values], tokens=[tokens], sae=sae, source=f"part {index}")
        return store

    target = build_store("a", [("s", [0, 1, 2])])
    source = build_store("b", [("s", [3, 2]), ("t", [1, 4])])
    complete = build_store("complete", [("s", [0, 1, 2, 3]), ("t", [1, 4])])
    for store in (source, complete):
        store.annotate([{"text": "w1 x", "topic": "one"}], on="text")
        store.import_labels([{"feature": 1, "label": "first"}], sae="t")
    assert (
        dump_store(target.merge(source))
        == dump_store(complete)
        == dump_store(target.merge(source, target))
    )
    target.verify()
    other = saeml.create(tmp_path / "other")
    other.append(["x"], [np.eye(5)], sae="s")
    with pytest.raises(saeml.SaedbError, match="width is 5, but the store has 4"):
        target.merge(other)


def query_rows(store, sql):
    return store.sql(f"{sql} ORDER BY ALL").fetchall()


def create_store(path, texts, values=None, **options):
    store = saeml.create(path)
    values = [np.eye(4)] * len(texts) if values is None else values
    store.append(texts, values, **{"sae": "s", "lossless": True} | options)
    return store


def generate_dense_values(seed=0):
    """Return non-zero activations of shape (sentences, tokens, features)."""
    return np.random.default_rng(seed).uniform(1, 2, (3, 20, 50)).astype(np.float32)


@pytest.mark.parametrize("change", ["one value", "one sentence's features", "many flips"])
def test_merge_conflicting_activations_raises(tmp_path, change):
    target = create_store(tmp_path / "a", list("abc"), generate_dense_values())
    values = generate_dense_values()
    if change == "one value":
        values[1, 7, 3] *= 1.05
    elif change == "many flips":
        values[1:, :4, 0] = 0
    else:
        values[1, 3] = 0
    source = create_store(tmp_path / "b", list("abc"), values)
    source.append(["new"], generate_dense_values()[:1], sae="s", lossless=True)
    before = (target.path / "manifest.json").read_bytes()
    with pytest.raises(saeml.SaedbError, match=r"different activations of s .* sentence 1 of a"):
        target.merge(source)
    assert (target.path / "manifest.json").read_bytes() == before


def test_merge_with_rounding_error_and_rare_flip_keeps_target(tmp_path):
    target = create_store(tmp_path / "a", list("abc"), generate_dense_values())
    values = generate_dense_values() * 1.001
    values[2, 0, 0] = 0
    expected = dump_store(target)
    assert dump_store(target.merge(create_store(tmp_path / "b", list("abc"), values))) == expected


def test_merge_different_tokens_raises(tmp_path):
    target = create_store(tmp_path / "a", ["ab c"], [np.eye(2)], tokens=[["ab", " c"]])
    source = create_store(tmp_path / "b", ["ab c"], [np.eye(2)], tokens=[["a", "b c"]], sae="t")
    with pytest.raises(saeml.SaedbError, match="different tokens"):
        target.merge(source)


def test_merge_duplicate_rows_matches_in_order_unless_lines_are_disjoint(tmp_path):
    target = create_store(tmp_path / "a", ["yes", "no", "so", "yes"])
    target.merge(create_store(tmp_path / "b", ["fine", "no", "so", *["yes"] * 3], sae="t"))
    sql = "SELECT text, count(DISTINCT sentence) FROM sentences GROUP BY 1"
    assert query_rows(target, sql) == [("fine", 1), ("no", 1), ("so", 1), ("yes", 3)]

    complete = create_store(tmp_path / "complete", ["yes", "no", "yes"])
    for index, where in enumerate(("line = 3", "line < 3")):
        pulled = saeml.pull(
            complete.pack(tmp_path / f"{index}.zip", where=where), tmp_path / "pulled"
        )
    assert dump_store(pulled) == dump_store(complete)


def build_replies(name, count=100):
    """Return separate rows, of which every tenth is "Yes." and one is "Thanks."."""
    rows = [f"{name} {index}" if index % 10 else "Yes." for index in range(count)]
    rows[len(name) + 2] = "Thanks."
    return rows


@pytest.fixture(params=["with a nonce", "as in 0.2.0"])
def append_keys(request, monkeypatch):
    if request.param == "as in 0.2.0":
        monkeypatch.setattr(arrays, "NONCE_SEPARATOR", "")
        monkeypatch.setattr(arrays, "os", SimpleNamespace(urandom=lambda _: b""))


def test_merge_separate_appended_stores_keeps_repeated_rows(tmp_path, append_keys):
    target = create_store(tmp_path / "a", build_replies("a"))
    source = create_store(tmp_path / "b", build_replies("bb"))
    expected = sorted((text,) for text in build_replies("a") + build_replies("bb"))
    assert query_rows(target.merge(source), "SELECT text FROM sentences") == expected
    copy = shutil.copytree(target.path, tmp_path / "copy")
    assert query_rows(target.merge(source, copy), "SELECT text FROM sentences") == expected


def test_merge_separate_appended_stores_keeps_equal_row_at_same_line(tmp_path):
    target = create_store(tmp_path / "a", ["Yes.", "Yes.", "I agree"])
    target.merge(create_store(tmp_path / "b", ["No.", "No.", "I agree"]))
    assert query_rows(target, "SELECT count(*) FROM sentences") == [(6,)]


def test_merge_diverged_copies_stores_common_history_once(tmp_path, append_keys):
    target = create_store(tmp_path / "a", build_replies("common"))
    source = saeml.open(shutil.copytree(target.path, tmp_path / "b"))
    for store, name in ((target, "a"), (source, "bb")):
        store.append(build_replies(name)[1:], [np.eye(4)] * 99, sae="s", lossless=True)
    texts = build_replies("common") + build_replies("a")[1:] + build_replies("bb")[1:]
    actual = query_rows(target.merge(source), "SELECT text FROM sentences")
    assert actual == sorted((text,) for text in texts)


@pytest.mark.parametrize("indices", [range(60, 100), np.random.default_rng(0).permutation(100)])
def test_merge_shifted_or_shuffled_rows_matches_them(tmp_path, indices):
    rows = build_replies("a")
    target = create_store(tmp_path / "a", rows)
    target.merge(create_store(tmp_path / "b", [*(rows[index] for index in indices), "new"]))
    assert query_rows(target, "SELECT text FROM sentences") == sorted(zip([*rows, "new"]))


@pytest.mark.parametrize(("first_dose", "second_dose"), [(1.0, 2.5), (1.0, 3.0), ("1.0", "none")])
def test_merge_legacy_float_digest_matches_integer_row(
    tmp_path, monkeypatch, first_dose, second_dose
):
    target = create_store(tmp_path / "a", [{"text": "x", "dose": 1}, {"text": "y", "dose": 2}])
    with monkeypatch.context() as patch:  # compute digests as format 1 did
        patch.setattr(compute_row_digest, "__defaults__", (normalize_legacy_value,))
        texts = [{"text": "x", "dose": first_dose}, {"text": "y", "dose": second_dose}]
        source = create_store(tmp_path / "b", texts, sae="t")
    assert query_rows(target.merge(source), "SELECT text FROM sentences") == [
        ("x",),
        ("y",),
        ("y",),
    ]


def test_merge_multi_chunk_shards_in_different_order_equals_reference(
    reference_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(csr_block, "CHUNK_ACTIVATIONS", 100)
    pack_path = reference_store.store.pack(tmp_path / "a.zip", where="item % 3 = 1", layer=1)
    saeml.pull(pack_path, tmp_path / "a")
    target = saeml.create(tmp_path / "b").merge(tmp_path / "a")
    assert dump_store(target.merge(reference_store.store)) == dump_store(reference_store.store)
    target.verify()


def test_merge_side_tables_keeps_known_and_unknown_tables(tmp_path):
    target, source = create_store(tmp_path / "a", ["x"]), create_store(tmp_path / "b", ["x"])
    source.append(["x"], [np.eye(4)], sae="t")
    for store, label, feature, saes in ((target, "target", 0, "s"), (source, "source", 2, "st")):
        store.import_labels([{"feature": 0, "label": label}, {"feature": 1, "label": "="}], sae="s")
        with open_writer(store.path) as writer, writer.transaction() as transaction:
            for name, row in {
                "feature_sets": {"name": "set", "feature": feature},
                "feature_logits": {"feature": 0, "rank": 1, "token": label},
            }.items():
                table = pa.Table.from_pylist([row | {"sae": sae} for sae in saes])
                transaction.upsert_rows(name, table)
            record = pa.table({"source": ["python"], "settings": [label]})
            transaction.upsert_rows("sources", record)
            future_rows = pa.table({"sae": list(saes), "note": [label] * len(saes)})
            transaction.overwrite_rows("future_table", future_rows, [])

    def read_future_table(store):
        files = read_manifest(store.path).tables["future_table"].values()
        return [pq.read_table(store.path / file.path)["note"].to_pylist() for file in files]

    for _ in range(2):
        with pytest.warns(saeml.SaedbWarning, match="disagree on feature_sets"):
            saeml.pull(source.refresh().pack(tmp_path / "b.zip"), target.path)
    target.refresh()
    assert query_rows(target, "SELECT feature, label FROM labels") == [
        (0, "source"),
        (0, "target"),
        (1, "="),
    ]
    assert query_rows(target, "SELECT sae, feature FROM feature_sets") == [("s", 0), ("t", 2)]
    assert query_rows(target, "SELECT sae, token FROM feature_logits") == [
        ("s", "target"),
        ("t", "source"),
    ]
    assert len(read_side_table(Snapshot(target.path), "sources")) == 2
    assert read_future_table(target) == [["target", "source"], ["source"]]
    subset = saeml.pull(target.pack(tmp_path / "t.zip", sae="t"), tmp_path / "t")
    assert read_future_table(subset) == [["source"]] and not query_rows(subset, "FROM labels")
    target.remove(sae="s")
    assert read_future_table(target) == [["source"]]


def test_merge_format_1_as_source_or_target_gives_same_contents(tmp_path):
    format_1_path = Path(__file__).parents[2] / "format-1"
    old = saeml.open(shutil.copytree(format_1_path, tmp_path / "old"))
    new = create_store(tmp_path / "new", ["x"])
    new.import_labels([{"feature": 0, "label": "new"}])
    old.merge(new)
    assert (
        dump_store(new.merge(format_1_path))
        == dump_store(old)
        == dump_store(old.merge(format_1_path))
    )
    assert len(query_rows(new, "FROM labels")) == 2 and len(query_rows(new, "FROM outcomes")) == 1
    for store in (old, new, saeml.pull(format_1_path, tmp_path / "pulled", sae="wide")):
        store.verify()
    assert not query_rows(store, "FROM labels")


def test_merge_invalid_paths_creates_no_store(store_copy, run_cli, tmp_path):
    assert "No store" in run_cli("merge", tmp_path / "new", tmp_path / "typo", fails=True)
    assert not (tmp_path / "new").exists()
    output = run_cli("merge", store_copy.path / "shards", store_copy.path, fails=True)
    assert "inside the store" in output
