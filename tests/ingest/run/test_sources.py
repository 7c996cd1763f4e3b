"""Re-ingesting a stored source: naming, resuming, diffing, replacing and concurrent writers."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sae_lens import SAE

import saeml
from random_stores import dump_store
from saeml_ingest.run import pipeline, write_modes
from saeml_ingest.sources import source_state
from saeml_ingest.sources.legacy_digests import normalize_legacy_value
from saeml_schema.format import csr_block
from saeml_schema.format.row_identity import compute_row_digest
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.transaction import Transaction
from saeml_schema.write.writer import Writer
from sampling import sample_parameters
from tiny_models import SENTENCES, assert_same_features, load_reference_model, read_token_ids

A, B, C, D = "Good day.", "The river is wide.", "Yes.", "We ate bread."


@pytest.fixture(scope="module")
def ingest(tiny_factory):
    model, tokenizer = load_reference_model(tiny_factory.model())
    saes = {layer: SAE.load_from_disk(tiny_factory.sae(layer=layer)) for layer in (0, 1)}

    def run_ingest(store, *inputs, layers=(1,), **options):
        selected_saes = {f"L{layer}": saes[layer] for layer in layers}
        return saeml.ingest(
            store,
            *inputs,
            sae=selected_saes,
            model=model,
            tokenizer=tokenizer,
            force=True,
            **options,
        )

    return run_ingest


def write_lines(path, *rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


def select_rows(store, columns="source, line, text"):
    return store.sql(f"SELECT {columns} FROM sentences ORDER BY ALL").fetchall()


def read_manifest_bytes(store):
    return (store.path / "manifest.json").read_bytes()


def assert_matches_fresh_store(store, fresh):
    store.verify()
    actual, expected = dump_store(store), dump_store(fresh)
    for name in ("sentences", "segments", "tokens"):
        assert actual[name] == expected[name]
    query = "SELECT sentence FROM sentences ORDER BY source, line"
    id_pairs = zip(store.sql(query).fetchall(), fresh.sql(query).fetchall(), strict=True)
    for (sentence_id,), (fresh_id,) in id_pairs:
        assert_same_features(
            store.sentence(sentence_id, layer=1).toarray(),
            fresh.sentence(fresh_id, layer=1).toarray(),
        )


def assert_rejected(store, message, *inputs, **options):
    """Assert that the ingest raises before it loads the SAE, and leaves the manifest unchanged."""
    expected_manifest = read_manifest_bytes(store)
    with pytest.raises(saeml.SaedbError, match=message):
        store.ingest(*inputs, sae="never loaded", **options)
    assert read_manifest_bytes(store) == expected_manifest


@pytest.mark.usefixtures("cli_option_style")
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([A, D, C], "from line 2 on: 1 row changed"),
        ([B, A, C], "2 rows moved"),
        ([A, B], "from line 3 on: 1 row missing"),
        ([D, A, B, C], "3 rows moved, 1 row new"),
    ],
)
def test_ingest_modified_file_raises_with_diff(ingest, tmp_path, lines, message):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B, C))
    assert_rejected(store, f"{message}.*--replace.*--source NAME", write_lines(file, *lines))


def test_ingest_new_column_or_setting_raises_but_other_value_adds_source(ingest, tmp_path):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.csv", "text", A, B))
    assert_rejected(store, "2 rows changed.*stored with no set=", file, set={"language": "hr"})
    assert_rejected(
        store,
        "new columns: topic",
        write_lines(tmp_path / "b" / "a.csv", "text,topic", f"{A},x", f"{B},"),
    )
    assert ingest(store, file, set={"language": "hr"}, replace=True).summary.sentences == 0
    ingest(store, file, set={"Language": "bs"})
    assert select_rows(store, "language, sentence") == [("bs", 2), ("bs", 3), ("hr", 0), ("hr", 1)]
    assert_rejected(store, "more than once", file)
    assert_rejected(store, "more than once", file, replace=True)
    ingest(store, write_lines(file, "text", C), set={"language": "bs"}, replace=True)
    assert select_rows(store, "language, text") == [("bs", C), ("hr", A), ("hr", B)]


def test_ingest_integer_column_gaining_null_resumes(ingest, tmp_path):
    file = tmp_path / "a.csv"
    for texts, items in (([A, B], [1, 2]), ([A, B, C], [1, 2, None])):
        pd.DataFrame({"text": texts, "item": items}).to_csv(file, index=False)
        store = ingest(tmp_path / "store", file)
    assert "1.0" in file.read_text()
    assert select_rows(store, "text, item") == [(A, 1), (B, 2), (C, None)]


def test_ingest_large_integers_beside_floats_stay_exact(ingest, tmp_path):
    ids = [1234567890123456789, 1234567890123456790]
    store = ingest(
        tmp_path / "store",
        write_lines(tmp_path / "a.csv", "text,id", *(f"{A},{value}" for value in ids)),
    )
    ingest(store, write_lines(tmp_path / "b.csv", "text,id", f"{B},1.5"))
    assert select_rows(store, "id::VARCHAR") == [("1.5",), *((str(value),) for value in ids)]


def test_ingest_same_basename_gives_distinct_sources(ingest, tmp_path):
    english, german = (
        write_lines(tmp_path / "en/t.txt", C, A),
        write_lines(tmp_path / "de/t.txt", C, B),
    )
    store = ingest(tmp_path / "together", english, german)
    assert select_rows(store) == [
        ("de/t.txt", 1, C),
        ("de/t.txt", 2, B),
        ("en/t.txt", 1, C),
        ("en/t.txt", 2, A),
    ]
    assert ingest(store, german).summary.already_stored == 2
    assert ingest(store, write_lines(tmp_path / "fr/t.txt", C)).summary.sources == ["fr/t.txt"]

    store = ingest(tmp_path / "separately", english)
    assert_rejected(store, "from another path.*source='NAME'", german)
    assert ingest(store, german, english).summary.sources == ["de/t.txt", "t.txt"]
    assert len(select_rows(store)) == 4
    path_hashes = [
        record.path_hash for record in source_state.read_source_records(Snapshot(store.path))
    ]
    assert len(path_hashes) == 2 and tmp_path.name not in str(path_hashes)


def test_ingest_file_with_explicit_name_keeps_it(ingest, tmp_path):
    store = ingest(tmp_path / "store", write_lines(tmp_path / "en/t.txt", C, A))
    ingest(store, german := write_lines(tmp_path / "de/t.txt", C, B), source="german")
    ingest(store, write_lines(german, D), replace=True)
    assert select_rows(store) == [("german", 1, D), ("t.txt", 1, C), ("t.txt", 2, A)]
    ingest(
        store, write_lines(tmp_path / "x.txt", A), write_lines(tmp_path / "y.txt", B), source="v2"
    )
    assert store.summary.sources == ["v2/x.txt", "v2/y.txt"]


def test_ingest_list_appends_and_requires_name_to_replace(ingest, tmp_path):
    store = ingest(tmp_path / "store", [A, B])
    assert ingest(store, [B, B, C]).summary.sentences == 2
    assert_rejected(store, "has no name", [A], replace=True)
    ingest(store, [A, B], source="custom")
    assert_rejected(store, "1 row missing", [A], source="custom")
    assert ingest(store, [B], source="custom", replace=True).summary.removed == 1
    assert select_rows(store, "source, text") == [
        ("custom", B),
        *(("python", text) for text in (A, B, B, C)),
    ]


def test_replace_keeps_ids_and_encodes_only_new_texts(ingest, tmp_path):
    spans = [{"segment": "heading", "start": 0, "stop": 4}]
    file = write_lines(
        tmp_path / "a.jsonl", *({"text": text, "old": 1, "n": "?"} for text in (A, B, C))
    )
    store = ingest(tmp_path / "store", file, layers=(0, 1))
    commit = json.loads(read_manifest_bytes(store))["commit"]
    write_lines(
        file, {"text": C, "n": 1}, {"text": D, "n": 2}, {"text": A, "n": 3, "segments": spans}
    )
    summary = ingest(store, file, replace=True).summary
    assert (summary.sentences, summary.corrected, summary.removed, summary.lacking) == (
        1,
        2,
        1,
        {"L0": 1},
    )
    assert json.loads(read_manifest_bytes(store))["commit"] == commit + 1
    assert select_rows(store, "sentence, line, text") == [(0, 3, A), (2, 1, C), (3, 2, D)]

    assert ingest(store, file, layers=(0, 1)).summary.sentences == 1
    assert_matches_fresh_store(store, ingest(tmp_path / "fresh", file, layers=(0, 1)))
    query = "SELECT count(*) FROM activations WHERE segment = 'heading' AND layer = 0"
    assert store.sql(query).fetchall() != [(0,)]
    expected_manifest = read_manifest_bytes(store)
    assert ingest(store, file, replace=True).summary.corrected == 0
    assert read_manifest_bytes(store) == expected_manifest


def test_replace_from_other_directory_requires_source_name(ingest, tmp_path):
    store = ingest(tmp_path / "store", write_lines(tmp_path / "jan" / "data.txt", A, B))
    february, manifest = write_lines(tmp_path / "feb" / "data.txt", C), read_manifest_bytes(store)
    for path in (february, february.parent):
        with pytest.raises(saeml.SaedbError, match="came from another directory"):
            ingest(store.path, path, replace=True)
    assert read_manifest_bytes(store) == manifest
    store = ingest(store.path, february, replace=True, source="data.txt")
    assert select_rows(store, "text") == [(C,)]


def test_replace_many_chunks_matches_fresh_store(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 3000)
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", *SENTENCES[:24]))
    write_lines(file, *SENTENCES[39:11:-1])
    summary = ingest(store, file, replace=True).summary
    assert (summary.sentences, summary.removed) == (16, 12)
    assert [(summary.activations,)] == store.sql(
        "SELECT count(*) FROM activations WHERE sentence >= 24"
    ).fetchall()
    assert_matches_fresh_store(store, fresh := ingest(tmp_path / "fresh", file))
    feature = fresh.features().rows()[0]["feature"]
    lines = []
    for candidate in (store, fresh):
        line_by_id = dict(select_rows(candidate, "sentence, line"))
        lines.append({line_by_id[row["sentence"]] for row in candidate.top(feature)})
    assert lines[0] == lines[1] != set()


def test_replace_reordered_parallel_file_realigns_lines(ingest, tmp_path):
    left, right = write_lines(tmp_path / "l.txt", A, B, D), write_lines(tmp_path / "r.txt", D, A, B)
    store = ingest(tmp_path / "store", left, right)
    ingest(store, left, write_lines(right, A, B, D), replace=True)
    (row,) = store.jaccard("source = 'l.txt'", "source = 'r.txt'", "line")
    assert (row["jaccard"], store.summary.sentences) == (1, 0)


_ROWS = st.fixed_dictionaries(
    {"text": st.sampled_from([A, B, C, ""])},
    optional={
        "n": st.integers(0, 2),
        "language": st.sampled_from(["en", "de"]),
        "segments": st.just([{"segment": "s", "start": 0, "stop": 3}]),
    },
)


@pytest.mark.exhaustive
@settings(max_examples=10)
@given(st.lists(st.lists(_ROWS, max_size=5), min_size=2, max_size=3))
def test_replace_any_sequence_matches_fresh_store(ingest, tmp_path_factory, versions):
    directory = tmp_path_factory.mktemp("versions")
    for index, version in enumerate(versions):
        file = write_lines(directory / "a.jsonl", *version, {"text": D})
        store = ingest(directory / "store", file, replace=True, layers=(1, 0)[: 1 + index % 2])
    ingest(store, file, layers=(0, 1))
    assert_matches_fresh_store(store, ingest(directory / "fresh", file, layers=(0, 1)))


def test_annotations_do_not_affect_diff_and_survive_replace(ingest, tmp_path):
    file = write_lines(tmp_path / "a.csv", "text,id,old", f"{C},1,x", f"{C},2,x")
    store = ingest(tmp_path / "store", file, set={"corpus": "pilot"})
    spans = [{"segment": "s", "start": 0, "stop": 3}]
    store.annotate([{"id": 2, "topic": "t", "corpus": "main", "segments": spans}], on="id")
    assert ingest(store, file, set={"corpus": "pilot"}).summary.already_stored == 2
    write_lines(file, "text,id", f"{C},3", f"{C},2")
    ingest(store, file, set={"corpus": "pilot"}, replace=True)
    assert select_rows(store, "* EXCLUDE (text, language, script, source)") == [
        (0, 1, 3, "pilot", None),
        (1, 2, 2, "pilot", "t"),
    ]
    assert store.sql("FROM segments").fetchall() == [(1, "s", 0, 3)]


def test_replace_different_token_ids_for_same_text_encodes_again(ingest, tiny_factory, tmp_path):
    tokenizer = load_reference_model(tiny_factory.model())[1]
    canonical_ids = tokenizer("The river", add_special_tokens=False).input_ids
    character_ids = [
        tokenizer(letter, add_special_tokens=False).input_ids[0] for letter in "The river"
    ]
    file = write_lines(
        tmp_path / "a.jsonl", {"input_ids": canonical_ids}, {"input_ids": canonical_ids[:1]}
    )
    store = ingest(tmp_path / "store", file)
    write_lines(file, {"input_ids": character_ids}, {"input_ids": canonical_ids[:1], "n": 1})
    assert ingest(store, file, replace=True).summary.sentences == 1
    assert select_rows(store, "sentence, n") == [(1, 1), (2, None)]
    assert read_token_ids(store, 2) == character_ids != canonical_ids


def test_replace_failure_leaves_manifest_unchanged(ingest, tmp_path, monkeypatch):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B))
    expected_manifest = read_manifest_bytes(store)
    write_lines(file, B, C)

    def fail(*_):
        raise OSError("No space left on device")

    for patch_arguments in (
        (Transaction, "upsert_rows", fail),
        (write_modes, "MAX_REPLACED_ROWS", 1),
    ):
        with monkeypatch.context() as patch, pytest.raises(saeml.SaedbError):
            patch.setattr(*patch_arguments)
            ingest(store, file, replace=True)
        assert read_manifest_bytes(store) == expected_manifest


@pytest.mark.parametrize("modifies_source", [False, True])
def test_replace_with_concurrent_writer_raises_only_on_conflict(
    ingest, tmp_path, monkeypatch, modifies_source
):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B))
    encode_and_commit = pipeline.encode_and_commit

    def encode_with_concurrent_write(*arguments, **options):
        deferred_appends = encode_and_commit(*arguments, **options)
        store.append(["other"], [np.eye(3)], sae="other")
        if modifies_source:
            store.annotate([{"text": B, "topic": "t"}], on="text")
        return deferred_appends

    monkeypatch.setattr(pipeline, "encode_and_commit", encode_with_concurrent_write)
    if modifies_source:
        with pytest.raises(saeml.SaedbError, match="Another process changed"):
            ingest(store, write_lines(file, B, C), replace=True)
        assert select_rows(store.refresh(), "sentence, text") == [(0, A), (1, B), (2, "other")]
    else:
        ingest(store, write_lines(file, B, C), replace=True)
        assert select_rows(store, "sentence, text") == [(1, B), (2, "other"), (3, C)]
    store.verify()


def test_ingest_concurrently_shares_name_only_for_same_file(ingest, tmp_path, monkeypatch):
    english, german = (
        write_lines(tmp_path / "en/t.txt", C, A),
        write_lines(tmp_path / "de/t.txt", C, B),
    )
    encode_and_commit = pipeline.encode_and_commit

    def run_after_concurrent_write(*arguments, **options):
        monkeypatch.setattr(pipeline, "encode_and_commit", encode_and_commit)
        with pytest.raises(saeml.SaedbError, match="Another process is writing the source t"):
            ingest(tmp_path / "store", german)
        ingest(tmp_path / "store", english, layers=(0,))
        return encode_and_commit(*arguments, **options)

    monkeypatch.setattr(pipeline, "encode_and_commit", run_after_concurrent_write)
    store = ingest(tmp_path / "store", english)
    assert select_rows(store) == [("t.txt", 1, C), ("t.txt", 2, A)]
    assert [row["sentences"] for row in store.info()] == [2, 2]


@pytest.mark.parametrize("line", sample_parameters([2, 3], 3))
def test_ingest_removed_row_is_restored_only_by_replace(ingest, tmp_path, line):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B, C))
    store.remove(where=f"line = {line}")
    assert_rejected(store, f"from line {line} on: 1 row new.*skip_removed=True", file)
    ingest(store, write_lines(file, A, B, C, D), layers=(0, 1), skip_removed=True)
    assert [row["sentences"] for row in store.info()] == [3, 3]
    assert ingest(store, file, replace=True).summary.sentences == 1
    assert select_rows(store, "line, text") == list(enumerate([A, B, C, D], 1))
    ingest(store, [A]).remove(where="source = 'a.txt'")
    assert select_rows(ingest(store, write_lines(file, D))) == [("a.txt", 1, D), ("python", 1, A)]


def test_replace_all_sentences_of_layer_keeps_store_valid(ingest, tmp_path):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A), layers=(0, 1))
    assert ingest(store, write_lines(file, B), replace=True).summary.lacking == {"L0": 1}
    store.verify()
    assert {row["sae"] for row in store.features()} == {"L1"}
    assert {row["sae"]: row["sentences"] for row in store.info()}["L1"] == 1
    saeml.pull(store.pack(tmp_path / "pack.zip"), tmp_path / "pulled").verify()
    assert ingest(store, file, layers=(0,)).summary.sentences == 1


@pytest.fixture
def ingest_format_1(ingest, monkeypatch):
    """A function that ingests with format 1 keys and writes no source record."""

    def run_ingest(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(compute_row_digest, "__defaults__", (normalize_legacy_value,))
            patch.setattr(
                source_state.SourceRecord, "build_key", lambda _, sentence: f"{sentence.digest}-1"
            )
            patch.setattr(write_modes.AppendMode, "_save_records", lambda _: None)
            return ingest(*arguments, **options)

    return run_ingest


def test_ingest_format_1_source_resumes_grows_and_replaces(ingest, ingest_format_1, tmp_path):
    file = write_lines(tmp_path / "a.csv", "text,n,dose", f"{A},1,2.0", f"{B},2,0.5")
    for language in ("hr", "bs"):
        store = ingest_format_1(tmp_path / "store", file, set={"language": language})
    replaced = saeml.open(shutil.copytree(store.path, tmp_path / "replaced"))
    store.annotate([{"sentence": 0, "language": "sr"}], on="sentence")
    assert ingest(store, file, set={"language": "bs"}).summary.sentences == 0
    write_lines(file, "text,n,dose", f"{A},1.0,2.0", f"{B},2.0,0.5", f"{C},,")
    for expected in (1, 0):
        assert ingest(store, file, set={"language": "hr"}).summary.sentences == expected
    assert ingest(store, file, set={"language": "sl"}).summary.sentences == 3

    assert_rejected(
        replaced,
        "2 rows changed",
        write_lines(file, "text,n", f"{A},1", f"{B},2"),
        set={"language": "bs"},
    )
    ingest(replaced, file, set={"language": "bs"}, replace=True)
    assert select_rows(replaced, "sentence, dose") == [(0, 2), (1, 0.5), (2, None), (3, None)]


def test_ingest_ambiguous_source_without_path_hash_raises(ingest, ingest_format_1, tmp_path):
    english, german = write_lines(tmp_path / "en/t.txt", A), write_lines(tmp_path / "de/t.txt", B)
    store = ingest_format_1(tmp_path / "store", english)
    assert_rejected(store, "ingest that one alone first", english, german)
    assert ingest(ingest(store, english), english, german).summary.sources == ["t.txt", "de/t.txt"]


def test_cli_ingest_modified_file_requires_replace(tiny_factory, run_cli, tmp_path):
    file, store = write_lines(tmp_path / "a.txt", *SENTENCES[:3]), tmp_path / "store"
    run_cli("ingest", store, file, "--sae", tiny_factory.sae(), "--source", "custom")
    write_lines(file, *SENTENCES[1:4])
    command = ("ingest", store, file, "--sae", tiny_factory.sae(), "--source", "custom")
    assert "add --replace" in run_cli(*command, fails=True)
    run_cli(*command, "--replace")
    assert select_rows(saeml.open(store), "sentence, line, source") == [
        (line, line, "custom") for line in (1, 2, 3)
    ]


@pytest.mark.parametrize("method_name", ["plan_append", "commit_appends"])
def test_ingest_concurrent_removal_is_preserved(ingest, tmp_path, monkeypatch, method_name):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B, C))
    original_method = getattr(Writer, method_name)

    def run_after_concurrent_write(*arguments):
        monkeypatch.setattr(Writer, method_name, original_method)
        store.remove(where="line = 2")
        return original_method(*arguments)

    monkeypatch.setattr(Writer, method_name, run_after_concurrent_write)
    with pytest.raises(saeml.SaedbError, match=r"removed a\.txt, row 2 .* it stays removed"):
        ingest(tmp_path / "store", file, layers=(0,))
    assert select_rows(store.refresh(), "text") == [(A,), (C,)]
    store = ingest(store, file, layers=(0,), skip_removed=True)
    assert [row["sentences"] for row in store.info()] == [2, 2]


def test_replace_with_new_sae_rebases_on_concurrent_commit(ingest, tmp_path, monkeypatch):
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.txt", A, B))
    finish = write_modes.ReplaceMode.finish

    def run_after_concurrent_write(*arguments):
        ingest(tmp_path / "store", [D])
        return finish(*arguments)

    monkeypatch.setattr(write_modes.ReplaceMode, "finish", run_after_concurrent_write)
    store = ingest(store, write_lines(file, A, C), layers=(0, 1), replace=True)
    assert select_rows(store, "text") == [(A,), (D,), (C,)]
    assert sorted(row["sentences"] for row in store.info()) == [2, 3]
    store.verify()


def test_ingest_changing_file_set_under_explicit_name_has_no_duplicates(ingest, tmp_path):
    first = write_lines(tmp_path / "data/x/a.txt", A)
    store = ingest(tmp_path / "store", tmp_path / "data", source="D")
    second = write_lines(tmp_path / "data/w/a.txt", B)
    for inputs in ([tmp_path / "data"], [first], [second]):
        store = ingest(store, *inputs, source="D")
        assert select_rows(store, "source, text") == [("D/a.txt", A), ("D/w/a.txt", B)]
    single_file_store = ingest(tmp_path / "other", first, source="D")
    actual = select_rows(
        ingest(single_file_store, first, write_lines(tmp_path / "b.txt", C), source="D"),
        "source, text",
    )
    assert actual == [("D", A), ("D/b.txt", C)]


def test_ingest_new_sae_rebases_on_concurrent_commit(ingest, tmp_path, monkeypatch):
    store, commit_appends = ingest(tmp_path / "store", [A]), Writer.commit_appends

    def run_after_concurrent_write(*arguments):
        monkeypatch.setattr(Writer, "commit_appends", commit_appends)
        store.append([D], [np.ones((1, 3))], tokens=[[D]], sae="external", layer=5)
        return commit_appends(*arguments)

    monkeypatch.setattr(Writer, "commit_appends", run_after_concurrent_write)
    store = ingest(tmp_path / "store", write_lines(tmp_path / "a.txt", B), layers=(0,))
    assert select_rows(store, "text") == [(A,), (B,), (D,)]
    store.verify()


@pytest.mark.parametrize(
    ("cells", "stored_text"),
    [
        pytest.param(["0.25", "0.50"], "0.5", marks=pytest.mark.exhaustive),
        (["2.5", "1"], "1.0"),
        (["false", "TRUE"], "true"),
    ],
)
def test_ingest_lossy_schema_drift_requires_replace(ingest, tmp_path, cells, stored_text):
    lines = ["text,Dose", f"{A},{cells[0]}", f"{B},{cells[1]}"]
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.csv", *lines))
    write_lines(file, *lines, f"{C},high")
    assert_rejected(store, "line 4: Dose is stored as .*'high'.*column_type={'Dose': 'text'}", file)
    message = f"Dose of a.csv is now text.*line 2 would read '{stored_text}'.*replace=True"
    assert_rejected(store, message, file, column_type={"dose": "text"})
    assert ingest(store, file, replace=True).summary.sentences == 1
    ingest(store, write_lines(file, *lines, f"{C},high", f"{D},NA"))
    assert select_rows(store, "line, dose") == list(enumerate([*cells, "high", "NA"], 1))


def test_ingest_lossless_schema_drift_resumes(ingest, tmp_path):
    lines = ["text,dose,item", f"{A},0.5,1", f"{B},1.0,2"]
    store = ingest(tmp_path / "store", file := write_lines(tmp_path / "a.csv", *lines))
    ingest(store, write_lines(file, *lines, f"{C},NA,NA"), column_type={"dose": "text"})
    assert select_rows(store, "dose, item") == [("0.5", 1), ("1.0", 2), ("NA", None)]


def test_ingest_column_stored_as_text_resumes_until_replaced(ingest, tmp_path):
    lines = ["text,score,Line", f"{A},9.50,2026-03-09", f"{B},NA,2026-11-30"]
    file = write_lines(tmp_path / "a.csv", *lines)
    text_types = {"score": "text", "line": "text"}  # as release 0.2.0 stored them
    other = write_lines(tmp_path / "b.txt", D)
    store = ingest(tmp_path / "store", file, other, column_type=text_types)
    with pytest.warns(saeml.SaedbWarning, match="stays text.*replace=True"):
        assert ingest(store, write_lines(file, *lines, f"{C},10,")).summary.sentences == 1
    assert_rejected(store, "conflicts with the stored column", file, column_type={"score": "float"})
    summary = ingest(store, file, replace=True).summary
    assert (summary.sentences, summary.column_types) == (
        0,
        {"score": "float", "input_Line": "date"},
    )
    assert store.sql("SELECT max(score), count(score) FROM sentences").fetchall() == [(10, 2)]
    assert ingest(store, file).summary.already_stored == 3
    assert_rejected(store, "score is stored as float", [A], set={"score": "high"})


def test_ingest_document_stored_by_line_raises_with_text_unit(ingest, tmp_path):
    store = ingest(
        tmp_path / "store", file := write_lines(tmp_path / "a.md", A, B), text_unit="line"
    )
    assert_rejected(store, "replace=True.*text_unit='line'", file)
    assert ingest(store, file, text_unit="line").summary.already_stored == 2


def test_ingest_dataset_under_two_spellings_is_one_source(ingest, tmp_path):
    directory = write_lines(tmp_path / "corpus/train.jsonl", {"text": A}, {"text": B}).parent
    store = ingest(tmp_path / "store", f"hf:{directory}:train[:1]")
    assert ingest(store, f"hf:{directory}").summary.already_stored == 1
    assert select_rows(store) == [("corpus:train", 1, A), ("corpus:train", 2, B)]
