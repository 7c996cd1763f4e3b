"""`Store.annotate`: join keys, column and segment updates, and the files that it rewrites."""

import shutil

import numpy as np
import pytest

import saeml
from saeml_schema.format.column_values import from_arrow_column
from saeml_schema.format.manifest import read_manifest
from saeml_schema.write import copy_on_write, sentence_edits
from saeml_schema.write.writer import open_writer


def test_annotate_matching_rows_adds_columns_and_segments(store_copy, reference_store, tmp_path):
    (file := tmp_path / "topics.csv").write_text(
        "Topics\n\nITEM;topic;language\n0;a;\n1;b;de\n99;c;\n"
    )
    with pytest.warns(saeml.SaedbWarning, match="topics.csv, line 6"):
        assert store_copy.annotate(file, on="item") == (4, 4, 1)
    actual = store_copy.sql(
        "SELECT DISTINCT item, topic, language FROM sentences WHERE item < 3 ORDER BY ALL"
    )
    assert actual.fetchall() == [(0, "a", "xx"), (1, "b", "de"), (2, None, "en")]

    sentence_id = max(
        reference_store.find_ids(), key=lambda id_: len(reference_store.segments[id_])
    )
    spans = [{"segment": "opening", "start": 0, "stop": 2}]
    with pytest.warns(saeml.SaedbWarning, match="replaced heading, instruction"):
        store_copy.annotate([{"sentence": sentence_id, "segments": spans}], on="sentence")
    names = store_copy.sql(
        f"SELECT segment FROM tokens WHERE sentence = {sentence_id} ORDER BY position"
    ).fetchall()
    assert [name for (name,) in names] == [
        "special",
        "opening",
        *["text"] * (len(names) - 3),
        "special",
    ]
    actual = store_copy.sql(
        "SELECT feature FROM activations WHERE segment = 'opening' AND layer = 2 ORDER BY ALL"
    )
    assert [feature for (feature,) in actual.fetchall()] == np.flatnonzero(
        reference_store.activations[2][sentence_id][1]
    ).tolist()
    store_copy.verify()
    assert (
        store_copy.annotate([{"sentence": sentence_id, "segments": spans}], on="sentence").changed
        == 0
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"item": 99, "a": 1}], "No row matches"),
        ([{"item": 1, "a": 1}, {"item": 1, "a": 2}], "row 2: same item as row 1"),
        ([{"id": 1}], "no column 'item'"),
        ([{"item": 1, "text": "other"}], "cannot change"),
        (
            [
                {"item": 0, "a": 1},
                {"item": 9, "segments": [{"segment": "a", "start": 0, "stop": 999}]},
            ],
            "row 2: the span",
        ),
    ],
)
def test_annotate_invalid_rows_raises_and_changes_nothing(
    store_copy, reference_store, rows, message
):
    with pytest.raises(saeml.SaedbError, match=message):
        store_copy.annotate(rows, on="item")
    assert (store_copy.path / "manifest.json").read_bytes() == (
        reference_store.store.path / "manifest.json"
    ).read_bytes()


def test_annotate_typed_keys_matches_by_column_type_and_keeps_other_values(tmp_path):
    store = saeml.create(tmp_path / "store")
    rows = [
        {
            "text": "a",
            "id": "1",
            "dose": 0.5,
            "Žanr": "x",
            "source": "web",
            "info": {"n": np.int64(3)},
        },
        {"text": "b", "id": "1.0", "dose": 1.0, "žanr": np.nan},
    ]
    for row in rows:
        store.append([row], [[[1]]], sae="s", model=str(tmp_path / "model"))
    assert store.info().rows()[0]["model"] == "model"
    store.sql("FROM sentences").save(file := tmp_path / "file.csv")
    assert store.annotate(file, on="sentence").changed == 0
    for on, content in (("id", "id,a\n1.0,7"), ("dose", "dose,b\n0.50,8\n1.00,")):
        file.write_text(content)
        store.annotate(file, on=on)
    store.annotate([{"line": 1, "Žanr": np.nan}], on="line")
    actual = store.sql('SELECT a, b, "Žanr", info FROM sentences ORDER BY sentence').fetchall()
    assert actual == [(None, 8, "x", '{"n": 3}'), (7, None, None, None)]


def test_annotate_with_clear_erases_empty_values(store_copy, tmp_path):
    (file := tmp_path / "topics.txt").write_text("item,topic,language\n2,a,\n3,b,\n")
    store_copy.annotate(file, on="item", read_as="csv")
    file.write_text("item,topic,language,segments,text,unused\n2,,en,,,\n3,b,,,,\n")
    assert store_copy.annotate(file, on="item", read_as="csv").changed == 0
    assert store_copy.annotate(file, on="item", read_as="csv", clear=True).changed == 4
    from_clause = "FROM sentences WHERE item IN (2, 3)"
    actual = store_copy.sql(
        f"SELECT DISTINCT item, topic, language {from_clause} ORDER BY ALL"
    ).fetchall()
    assert actual == [(2, None, "en"), (3, "b", None)]
    assert not store_copy.sql(
        f"FROM segments WHERE sentence IN (SELECT sentence {from_clause})"
    ).fetchall()
    assert "unused" not in store_copy.sql("FROM sentences").rows()[0]
    store_copy.verify()


def test_annotate_one_row_rewrites_only_its_part(store_copy, monkeypatch):
    row_counts, old_manifest = [], read_manifest(store_copy.path)
    monkeypatch.setattr(
        sentence_edits,
        "from_arrow_column",
        lambda column: row_counts.append(len(column)) or from_arrow_column(column),
    )
    store_copy.annotate([{"sentence": 20, "topic": "a"}], on="sentence")
    added_files = read_manifest(store_copy.path).list_files_not_in(old_manifest)
    assert set(row_counts) == {1}
    assert sorted(file.path.split("/")[0] for file in added_files) == [
        *("sections", "segments", "sentences")
    ]


def test_annotate_segments_in_many_parts_rebuilds_index_once(tmp_path, monkeypatch):
    store = saeml.create(tmp_path / "store")
    for text in ("a b", "c d", "e f"):
        store.append([text], [np.ones((2, 3))], tokens=[text.split()], sae="s")
    with open_writer(store.path) as writer:
        writer.compact_parts(list(writer.initial_snapshot.manifest.shards))
    manifest = read_manifest(store.path)
    assert (manifest.texts.n_parts, len(list(manifest.shards))) == (3, 1)
    merge_target = saeml.open(shutil.copytree(store.path, tmp_path / "merge_target"))

    calls, rebuild_index = [], copy_on_write.rebuild_index
    monkeypatch.setattr(
        copy_on_write, "rebuild_index", lambda *args: calls.append(args) or rebuild_index(*args)
    )
    spans = [{"segment": "first", "start": 0, "stop": 1}]
    store.annotate(
        [{"sentence": sentence_id, "segments": spans} for sentence_id in range(3)], on="sentence"
    )
    assert len(calls) == 1
    merge_target.merge(store)
    assert len(calls) == 2
    for updated_store in (store, merge_target):
        actual = updated_store.sql(
            "SELECT position, count(*) FROM activations WHERE segment = 'first' GROUP BY 1"
        )
        assert actual.fetchall() == [(0, 9)]
        updated_store.verify()


def make_segmented_row(text, segment):
    return {"text": text, "segments": [{"segment": segment, "start": 0, "stop": 1}]}


def test_annotate_replacing_segment_warns_with_its_name(tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(
        [make_segmented_row("ab", "instruction")], [[[1.0], [1]]], tokens=[["a", "b"]], sae="s"
    )
    with pytest.warns(saeml.SaedbWarning, match="replaced instruction in these sentences"):
        store.annotate([make_segmented_row("ab", "term")], "text")
    assert store.sql("SELECT segment FROM segments").fetchall() == [("term",)]


def test_annotate_replacing_segment_in_some_sentences_warns(tmp_path):
    store = saeml.create(tmp_path / "store")
    rows = [make_segmented_row(text, "instruction") for text in "ab"]
    store.append(rows, [[[1.0]], [[1.0]]], tokens=[["a"], ["b"]], sae="s")
    with pytest.warns(saeml.SaedbWarning, match="replaced instruction in these sentences"):
        store.annotate(
            [make_segmented_row("a", "term"), make_segmented_row("b", "instruction")], "text"
        )
