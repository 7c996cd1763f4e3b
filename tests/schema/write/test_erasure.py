"""However data leaves a store, no file keeps it or a hash that confirms it, and sources resume."""

import json
import os
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import saeml
from leak_detection import find_leaks, hash_filename, hash_row, hash_settings, hash_text
from saeml_schema.format.lineage import SIDE_TABLE_LINEAGE, build_evidence, compute_text_digest
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.table_schemas import SIDE_TABLES
from saeml_schema.maintain.publish import stage_published_store
from saeml_schema.read.local_storage import LocalStorage
from saeml_schema.read.parquet_reader import read_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import transaction
from saeml_schema.write.erasure import Erasure
from saeml_schema.write.erasure_queries import find_quoting_queries
from saeml_schema.write.erasure_source_records import read_settings
from saeml_schema.write.writer import Writer, open_writer

ROWS = [
    {"text": "The river rose.", "diagnosis": "zqflu", "ward": 1},
    {"text": "zqwolves come down", "diagnosis": "zqgout", "ward": 2},
    {"text": "Yes.", "diagnosis": None, "ward": 3},
]
DIAGNOSES = ["zqflu", "zqgout"]
ACTIVATIONS = [np.eye(3)[[index]] for index in range(3)]  # feature n is active in sentence n


def fetch_sorted(store, sql):
    return store.refresh().sql(f"{sql} ORDER BY ALL").fetchall()


def upsert_rows(store, name, *rows):
    with open_writer(store.path) as writer:
        writer.upsert_rows(name, pa.Table.from_pylist(list(rows)))


def list_keys(store):
    snapshot = Snapshot(store.path)
    tables = (read_table(snapshot, part.file) for part in snapshot.manifest.texts)
    return [key for table in tables for key in table["_key"].to_pylist()]


def hash_rows(source, rows=ROWS[:2], **settings):
    return [
        hash_row(source, row["text"], {key: row[key] for key in ("diagnosis", "ward")} | settings)
        for row in rows
    ]


@pytest.fixture
def store(tmp_path):
    (store := saeml.create(tmp_path / "store")).append(ROWS, ACTIVATIONS, sae="a")
    return store


@pytest.fixture
def ingest(tmp_path, tiny_factory):
    """A function that writes rows to a file, and ingests it into the store."""

    def ingest_rows(rows, name="visit.jsonl", root="ingested", **options):
        (file := tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return saeml.ingest(tmp_path / root, file, sae=tiny_factory.sae(), **options)

    return ingest_rows


def test_lineage_declares_every_side_table_column():
    for name, table in SIDE_TABLES.items():
        assert SIDE_TABLE_LINEAGE.get(name, {}).keys() >= table.stored_columns.keys(), name


def test_replace_deleted_row_is_in_no_file(ingest):
    secrets = ["zqwolves", "zqgout", *hash_rows("visit.jsonl", ROWS[1:2])]
    store = ingest(ROWS)
    assert {secret for _, secret in find_leaks(store.path, secrets)} == set(secrets)
    assert not find_leaks(ingest(ROWS[::2], replace=True).path, secrets)


def test_remove_column_leaves_no_confirming_key_and_source_resumes(ingest, tmp_path):
    store, secrets = ingest(ROWS), [*DIAGNOSES, "diagnosis", *hash_rows("visit.jsonl")]
    store.annotate([{"text": "Yes.", "topic": "work"}], on="text")
    store.remove(column="diagnosis")
    assert not find_leaks(store.path, secrets)
    assert not find_leaks(store.pack(tmp_path / "pack.zip"), secrets)
    assert len({key[24:].split("-")[0] for key in list_keys(store)}) == 1  # none shows a NULL
    ingest([*ROWS, {"text": "No rain"}])
    assert fetch_sorted(store, "SELECT line, ward FROM sentences") == [
        *((1, 1), (2, 2), (3, 3), (4, None))
    ]
    with pytest.raises(saeml.SaedbError, match="1 row changed"):
        ingest([ROWS[0] | {"ward": 9}, *ROWS[1:], {"text": "No rain"}])


@pytest.mark.parametrize("route", ["column", "where", "annotate", "pack", "drop_column"])
def test_delete_set_value_is_in_no_file(ingest, tmp_path, route):
    ingest(ROWS[:2], set={"patient": "zqann"})
    store, path = ingest(ROWS[::-1], set={"patient": "bob"}), tmp_path / "ingested"
    secrets = ["zqann", hash_settings(patient="zqann"), *hash_rows("visit.jsonl", patient="zqann")]
    assert {secret for _, secret in find_leaks(path, secrets)} == set(secrets)
    if route == "annotate":
        store.annotate([{"sentence": n, "patient": "ann"} for n in (0, 1)], on="sentence")
    elif route in ("column", "where"):
        store.remove(**{route: "patient" if route == "column" else "patient = 'zqann'"})
    else:
        options = {"where": "patient = 'bob'"} if route == "pack" else {"drop_column": "patient"}
        path = store.pack(tmp_path / "pack.zip", **options)
    assert not find_leaks(path, secrets)


def test_resume_after_row_and_column_removal_suggests_skipping_first(ingest):
    (store := ingest(ROWS)).remove(column="diagnosis")
    store.remove(where="line = 1")
    with pytest.raises(saeml.SaedbError, match=r"1 row new\. To skip .* restores any removed"):
        ingest(ROWS)


def test_resume_after_set_value_removal_selects_source_by_content(ingest):
    ingest(ROWS[:2], set={"patient": "zqann"})
    store = ingest(ROWS[::-1], set={"patient": "zqbob"})
    store.remove(column="patient")
    ingest(ROWS[::-1], set={"patient": "zqbob"})
    assert not find_leaks(store.path, ["zqann", "zqbob"])
    ingest(ROWS, set={"patient": "zqann"})
    assert fetch_sorted(store, "SELECT sentence, patient FROM sentences WHERE sentence > 3") == [
        *((4, None), (5, "zqann"))
    ]
    for is_replace in (False, True):
        with pytest.raises(saeml.SaedbError, match="matches none of them"):
            ingest([{"text": "Other"}], set={"patient": "eve"}, replace=is_replace)
    ingest(ROWS[:0:-1], set={"patient": "zqbob"}, replace=True)
    assert fetch_sorted(store, "SELECT sentence FROM sentences") == [(0,), (1,), (2,), (3,), (5,)]


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        {"input_ids": [5, 6, 7]},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
    ],
)
def test_resume_tokens_or_chat_after_column_removal_adds_nothing(
    tiny_factory, tmp_path, content, is_named
):
    rows, root = [content | {"diagnosis": "zqflu", "ward": 1}], tmp_path / "store"
    options = {"sae": tiny_factory.sae(), "source": "named" if is_named else None}
    keys = list_keys(store := saeml.ingest(root, rows, **options))
    for topic in ("work", "rest"):
        store.annotate([{"sentence": 0, "topic": topic}], on="sentence")
    assert list_keys(store) == keys  # an annotation was never hashed
    store.remove(column="diagnosis")
    assert not find_leaks(root, ["zqflu", keys[0][:24]]) and "ward" in list_keys(store)[0]
    assert fetch_sorted(saeml.ingest(root, rows, **options), "SELECT ward FROM sentences") == [(1,)]


@pytest.mark.parametrize("value", [None, "cold"])
def test_annotate_overwritten_cell_is_in_no_file_and_row_still_matches(store, value):
    store.annotate([{"sentence": 0, "diagnosis": value}], on="sentence", clear=True)
    assert not find_leaks(store.path, ["zqflu", hash_rows("python")[0]])
    store.append([ROWS[0] | {"ward": 7}, *ROWS], [ACTIVATIONS[0], *ACTIVATIONS], sae="b")
    assert fetch_sorted(store, "SELECT ward FROM sentences") == [(1,), (2,), (3,), (7,)]


def test_merge_copy_from_before_column_removal_adds_no_sentence(ingest, tmp_path):
    store = ingest(ROWS, set={"language": "hr", "patient": "zqann"})
    copy = shutil.copytree(store.path, tmp_path / "copy")
    store.remove(column="patient")
    other = ingest(ROWS, root="other", set={"language": "bs", "patient": "zqann"})
    store.merge(other.path)
    store.merge(copy)
    counts = fetch_sorted(store, "SELECT language, count(*) FROM sentences GROUP BY 1")
    assert counts == [("bs", 3), ("hr", 3)]


def test_remove_sentence_leaves_no_segment_name_in_index_dictionary(tmp_path):
    rows = [ROWS[0] | {"segments": [{"segment": "zqspan", "start": 0, "stop": 15}]}, ROWS[1]]
    (store := saeml.create(tmp_path / "store")).append(
        rows, ACTIVATIONS[:2], tokens=[[row["text"]] for row in rows], sae="a"
    )
    assert any(name.startswith("index/") for name, _ in find_leaks(store.path, ["zqspan"]))
    store.remove(where="sentence = 0")
    assert not find_leaks(store.path, ["zqspan"])


def test_clear_label_and_remove_sheet_leave_no_label_or_filename(store, tmp_path):
    store.label(0, "zqold")
    store.label(0, "zqnew")
    assert not find_leaks(store.path, ["zqold"])
    store.label(0, None)
    assert not find_leaks(store.path, ["zqnew"])
    (sheet := tmp_path / "zqsheet.csv").write_text("feature,label\n1,zqlabel\n")
    store.import_labels(sheet)
    secrets = ["zqlabel", sheet.name, hash_filename(sheet.name)]
    assert {secret for _, secret in find_leaks(store.path, secrets)} == set(secrets)
    assert store.remove(labels=sheet.name).counts == {"labels": 1, "label_sheets": 1}
    assert not find_leaks(store.path, secrets)


@pytest.fixture
def labeled_store(store):
    """The model's labels of features 0 and 1 derive from sentence 1; that of feature 2 does not."""
    model_label = {"sae": "a", "source": "model:tiny", "label": "zqwolves", "evidence": None}
    upsert_rows(
        store,
        "labels",
        model_label | {"feature": 0, "evidence": build_evidence(row["text"] for row in ROWS[:2])},
        model_label | {"feature": 1},
        model_label | {"feature": 2, "label": "assent"},
    )
    store.label(1, "animals")
    for name, where in (("hunt", "text LIKE '%ZQWOLV%' OR ward > 0"), ("all", "ward > 0")):
        store.features(where=where).save_set(name)
    return store


def test_remove_sentence_deletes_model_labels_and_origins_and_counts_them(labeled_store):
    preview = labeled_store.remove(where="sentence = 1", yes=False)
    counts = labeled_store.remove(where="sentence = 1").counts
    assert preview.counts == counts == {"sentences": 1, "labels": 2, "origins": 1}
    assert fetch_sorted(labeled_store, "SELECT label FROM labels") == [("animals",), ("assent",)]
    sql = "SELECT name, origin IS NULL, count(*) FROM feature_sets GROUP BY ALL"
    assert fetch_sorted(labeled_store, sql) == [("all", False, 3), ("hunt", True, 3)]
    assert not find_leaks(labeled_store.path, ["zqwolves", "ZQWOLV", hash_text(ROWS[1]["text"])])


def test_remove_duplicate_text_keeps_model_label(labeled_store):
    labeled_store.append(ROWS[1:2], [np.zeros((1, 3))], sae="a")
    assert labeled_store.remove(where="sentence = 3").counts == {"sentences": 1}


def test_annotate_overwritten_value_clears_quoting_origin_and_warns(store):
    store.features(where="diagnosis = 'zqflu'").save_set("sick")
    with pytest.warns(saeml.SaedbWarning, match="1 origin of a feature set"):
        store.annotate([{"sentence": 0, "diagnosis": "cold"}], on="sentence")
    assert not find_leaks(store.path, ["zqflu"])


@pytest.mark.parametrize(
    ("query", "is_quoting"),
    [
        ("""where="text LIKE '%Ann Lee%'\"""", True),  # each word alone remains
        (r"find '\bO''Neil\b'", True),
        ("""where="text ~ 'HIV|flu'\"""", True),
        ("find 肝炎", True),
        ("""where="text LIKE '%Ann%'\"""", False),
        ("top --feature 3", False),
        ("saedb query features STORE --limit 250 --threshold 0.47", False),
        ("store.features(limit=250, dead=True).limit(47) (edited)", False),
        ("""store.features(where='(age=47)')""", True),
        ("saedb query features STORE --where age=47", True),
        ("""saedb query features STORE --where "text LIKE '%--limit%'\"""", True),
    ],
)
def test_find_quoting_queries_flags_only_fragments_that_no_data_has(query, is_quoting):
    deleted, remaining = ["Ann Lee has hiv", "O'Neil", "他有肝炎。"], ["Lee met Ann", "O"]
    deleted += ["The store's query features are unlimited, like 250 dead or 47 edited ones."]
    queries = find_quoting_queries([query], [pa.array(deleted)], [pa.array(remaining)])
    assert bool(queries) == is_quoting


@pytest.mark.parametrize(
    ("query", "is_quoting"),
    [
        ("store.save_set('met', ...)", False),
        ("""store.features(where="text LIKE '%Ann%'", limit=5)""", False),
        ("saedb find STORE Ann --limit 20", False),
        ("saedb find STORE flu", True),
        ("""store.features(where='text=47')""", True),
    ],
)
def test_find_quoting_queries_after_unknown_loss_ignores_only_syntax(query, is_quoting):
    assert bool(find_quoting_queries([query], None, [pa.array(["text", "met Ann"])])) == is_quoting


def test_pack_partial_omits_model_labels_unless_requested(labeled_store, tmp_path):
    with pytest.warns(saeml.SaedbWarning, match="omits 3 labels by models"):
        pack = labeled_store.pack(tmp_path / "pack.zip", where="sentence <> 1")
    assert not find_leaks(pack, ["zqwolves", "ZQWOLV", "assent"]) and find_leaks(pack, ["animals"])
    with warnings.catch_warnings(action="error", category=saeml.SaedbWarning):
        labeled_store.pack(pack, where="sentence <> 1", model_labels=True)
        assert find_leaks(pack, ["zqwolves"]) and not find_leaks(pack, [hash_text(ROWS[1]["text"])])
        assert find_leaks(labeled_store.pack(pack), ["assent"])


def test_export_partial_omits_what_may_quote_other_sentences(labeled_store, tmp_path):
    labeled_store.features(by="diagnosis").save_set("by")
    secrets = ["zqwolves", "ZQWOLV", "zqgout"]
    with pytest.warns(saeml.SaedbWarning, match="omits the (labels by models|origins)") as records:
        path = labeled_store.export(tmp_path / "part", where="sentence <> 1")
    assert len(records) == 2 and not find_leaks(path, secrets)
    assert {secret for _, secret in find_leaks(path, ["animals", "hunt"])} == {"animals", "hunt"}
    path = labeled_store.export(tmp_path / "all", where="ward > 0")
    assert {secret for _, secret in find_leaks(path, [*secrets, "assent"])} == {*secrets, "assent"}


def test_remove_column_erases_its_copies_in_outcomes(store):
    store.annotate([{"sentence": 0, "id": "zqid", "answer": "B"}], on="sentence")
    outcome = {"id": "zqid", "answer": "B", "prediction": "B", "correct": True}
    other = outcome | {"id": "other", "text_md5": compute_text_digest("never ingested")}
    upsert_rows(
        store, "outcomes", outcome | {"text_md5": compute_text_digest(ROWS[0]["text"])}, other
    )
    store.remove(column="id")
    store.remove(column="answer")
    assert fetch_sorted(store, "SELECT id, answer, prediction, correct FROM outcomes") == [
        *(("other", "B", "B", True), (None, None, "B", None))
    ]
    assert not find_leaks(store.path, ["zqid"])


def test_annotate_repeated_text_updates_only_exact_copies_in_outcomes(tmp_path):
    rows = [
        {"text": "Yes.", "id": row_id, "condition": condition, "answer": answer}
        for row_id, condition, answer in (("q1", "ZS", "A"), ("q10", "ZS2", "B"))
    ]
    (store := saeml.create(tmp_path / "store")).append(rows, ACTIVATIONS[:2], sae="a")
    shared_values = {"text_md5": compute_text_digest("Yes."), "correct": True}
    outcomes = [*rows, rows[0] | {"condition": "ZS+steer"}]
    upsert_rows(store, "outcomes", *(row | shared_values for row in outcomes))
    edit = {"sentence": 0, "id": "q2", "condition": None, "answer": "C"}
    with pytest.warns(saeml.SaedbWarning, match="Replaced stored values"):
        store.annotate([edit], on="sentence", clear=True)
    assert fetch_sorted(store, "SELECT DISTINCT id, condition, answer, correct FROM outcomes") == [
        *(("q10", "ZS2", "B", True), ("q2", "steer", "C", None), ("q2", None, "C", None))
    ]


@pytest.mark.parametrize("route", ["column", "where", "drop_column"])
def test_delete_grouping_value_renames_its_set(store, tmp_path, route):
    store.features(by="diagnosis").save_set("by")
    store.edit_set("by/zqgout", add=2)
    store.save_set("by/#1", [0])
    sql = "SELECT list(feature ORDER BY feature) FROM feature_sets GROUP BY name"
    members = fetch_sorted(store, sql)
    if route == "drop_column":
        store = saeml.pull(store.pack(tmp_path / "a.zip", drop_column="diagnosis"), tmp_path / "b")
    else:
        counts = store.remove(**{route: "diagnosis" if route == "column" else "ward = 2"}).counts
        assert counts["set_names"] == (2 if route == "column" else 1)
    names = {name for (name,) in fetch_sorted(store, "SELECT name FROM feature_sets")}
    assert names == {"by", "by/#1", "by/#2", "by/NULL", "by/zqflu" if route == "where" else "by/#3"}
    assert fetch_sorted(store, sql) == members and not find_leaks(store.path, ["zqgout"])


def test_edit_label_or_set_reads_no_text_and_vacuums_only_side_tables(store, monkeypatch):
    def read_only_tables(storage, file):
        assert file.path.startswith("tables/")
        return get_arrow_source(storage, file)

    store.features(where="text NOT LIKE '%zqdog%'").save_set("mine")
    store.import_labels([{"feature": 1, "label": os.urandom(300_000).hex()}])  # has block checksums
    store.label(0, "zqdog features")
    store.label(2, "other")
    get_arrow_source = LocalStorage.get_arrow_source
    monkeypatch.setattr(LocalStorage, "get_arrow_source", read_only_tables)
    monkeypatch.setattr(Writer, "vacuum", lambda _: pytest.fail("A vacuum lists every file."))
    store.label(0, "new")
    assert not find_leaks(store.path, ["zqdog features"])
    assert len(list(store.path.rglob("*.crc"))) == 1
    store.edit_set("mine", drop=0)
    assert all(origin for (origin,) in fetch_sorted(store, "SELECT origin FROM feature_sets"))


def test_overwrite_label_after_crash_deletes_file_without_tombstone(store):
    store.label(0, "zqold")
    [path] = (store.path / "tables").iterdir()
    shutil.copyfile(path, path.with_stem("0" * 20))
    store.label(0, "new")
    assert not find_leaks(store.path, ["zqold"])


def test_overwrite_label_during_removal_keeps_its_vacuum(store):
    store.label(0, "old")
    with open_writer(store.path) as writer, open_writer(store.path) as other_writer:
        with writer.transaction() as removal:
            removal.delete_sentences(np.array([1]))
        row = {"sae": "a", "feature": 0, "label": "new", "source": "user"}
        other_writer.upsert_rows("labels", pa.Table.from_pylist([row]))
    assert not find_leaks(store.path, ["zqwolves"])


def test_remove_column_beside_trailing_zeros_keeps_settings_and_detects_changes(
    tiny_factory, tmp_path
):
    def ingest_prices(price):
        (file := tmp_path / "a.csv").write_text(f"text,price,note\nYes.,{price},x\nNo.,1.25,y\n")
        options = {"set": {"dose": "2.50"}, "column_type": {"dose": "float"}}
        return saeml.ingest(tmp_path / "store", file, sae=tiny_factory.sae(), **options)

    (store := ingest_prices("9.50")).remove(column="note")
    assert read_settings(Snapshot(store.path)) == [("a.csv", {"dose": "2.50"})]
    assert fetch_sorted(ingest_prices("9.50"), "SELECT price FROM sentences") == [(1.25,), (9.5,)]
    with pytest.raises(saeml.SaedbError, match="1 row changed"):
        ingest_prices("7.50")


def test_pack_drop_column_omits_it_and_leaves_store_unchanged(store, tmp_path, run_cli):
    checksum, pack = read_manifest(store.path).checksum, tmp_path / "pack.zip"
    run_cli("pack", store.path, pack, "--drop-column", "Diagnosis", "--drop-column", "ward")
    assert not find_leaks(pack, [*DIAGNOSES, "diagnosis", *hash_rows("python")])
    assert read_manifest(store.path).checksum == checksum
    (pulled := saeml.pull(pack, tmp_path / "pulled")).append(ROWS, ACTIVATIONS, sae="b")
    assert len(fetch_sorted(pulled, "FROM sentences")) == 3
    for name, message in (("text", "is built in"), ("age", "no column 'age'. It has: diagnosis")):
        assert message in run_cli("pack", store.path, pack, "--drop-column", name, fails=True)
    assert zipfile.is_zipfile(pack)


def test_pack_over_pack_of_other_store_requires_force(store, tmp_path):
    data = (path := store.pack(tmp_path / "pack.zip", where="ward = 1")).read_bytes()
    (other := saeml.create(tmp_path / "other")).append(ROWS, ACTIVATIONS, sae="a")
    with pytest.raises(saeml.SaedbError, match="is a pack of another store"):
        other.pack(path)
    assert path.read_bytes() == data
    store.remove(where="ward = 1")
    assert not find_leaks(store.pack(path), ["zqflu"])  # an earlier state, with no file in common
    assert find_leaks(other.pack(path, force=True), ["zqflu"])


def test_stage_published_store_after_append_reproduces_earlier_paths(store, tmp_path):
    def stage_files(name):
        (directory := tmp_path / name).mkdir()
        manifest, _ = stage_published_store(Snapshot(store.path), directory, ["diagnosis"])
        return {file for file in manifest.list_files() if not file.path.startswith("sections/")}

    files = stage_files("first")
    store.append(ROWS[:1], ACTIVATIONS[:1], sae="a")
    assert files < stage_files("second")


def test_append_and_compact_are_not_deletions(store, monkeypatch):
    monkeypatch.setattr(Writer, "vacuum", lambda _: pytest.fail("Nothing was deleted."))
    for ward in range(8):  # fills a tier
        store.append([ROWS[0] | {"ward": ward}], ACTIVATIONS[:1], sae="a")
    store.annotate([{"sentence": 2, "diagnosis": "none"}], on="sentence")
    store.label(0, "rivers")
    manifest = read_manifest(store.path)
    assert manifest.texts.n_parts < 9 and manifest.is_purged and not manifest.last_deletion


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
@pytest.mark.parametrize("route", ["remove", "compact", "pack", "pull", "merge"])
def test_purge_erases_what_an_earlier_release_left(ingest, tmp_path, monkeypatch, route):
    def skip_erasure(_directory, _base, pending, is_purge):
        pending.manifest.is_purged = False
        return Erasure(True, {})

    store = ingest(ROWS, set={"patient": "zqann"})
    store.features(where="diagnosis = 'zqflu'").save_set("sick")
    store.label(0, "kept")
    with monkeypatch.context() as patch:
        patch.setattr(transaction, "erase_derived_data", skip_erasure)
        store.remove(column="patient")
        store.remove(column="diagnosis")
        upsert_rows(store, "label_sheets", {"source": "zqsheet.csv"})
    secrets = ["zqann", "zqflu", "zqsheet", hash_settings(patient="zqann")]
    secrets += hash_rows("visit.jsonl", patient="zqann")
    assert {secret for _, secret in find_leaks(store.path, secrets)} == set(secrets)
    if route == "pull":
        store = saeml.pull(str(store.path), tmp_path / "copy")
    elif route == "merge":
        (copy := saeml.create(tmp_path / "copy")).merge(store.path)
        store = copy
    if route == "pack":
        store = saeml.pull(store.pack(tmp_path / "pack.zip"), tmp_path / "copy")
    elif route == "remove":
        store.remove(labels="user")
    else:
        store.compact()
    assert not find_leaks(store.path, secrets)
    ingest(ROWS, root=store.path.name, set={"patient": "zqann"})
    assert len(fetch_sorted(store, "FROM sentences")) == 3


@pytest.mark.filterwarnings("error::saeml.SaedbWarning")
@pytest.mark.parametrize("version", [1, 2])
def test_purge_frozen_store_keeps_every_key(tmp_path, version):
    frozen = Path(__file__).parents[2] / f"format-{version}"
    keys = list_keys(store := saeml.open(shutil.copytree(frozen, tmp_path / "store")))
    pulled = saeml.pull(store.pack(tmp_path / "pack.zip"), tmp_path / "pulled")
    store.compact()
    assert sorted(list_keys(store)) == sorted(list_keys(pulled)) == sorted(keys)
    assert read_manifest(store.path).is_purged
    store.verify()
