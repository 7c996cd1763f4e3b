"""`Store.remove` deletes exactly its target, and leaves no trace of it on disk."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import saeml
from leak_detection import find_leaks
from random_stores import dump_store
from saeml.cli import main
from saeml_schema.format.manifest import read_manifest
from saeml_schema.write import summary_builder
from saeml_schema.write.writer import Writer, open_writer

SECRET = "xyzzyplugh"
SENTENCE_TABLES = ("sentences", "segments", "tokens", "activations")


def fetch_sorted(store, sql):
    return store.sql(f"{sql} ORDER BY ALL").fetchall()


def upsert_rows(store, name, *records):
    with open_writer(store.path) as writer:
        writer.upsert_rows(name, pa.Table.from_pylist(list(records)))
    store.refresh()


def make_outcome(text):
    return {"model": "m", "text_md5": hashlib.md5(text.encode()).hexdigest(), "output": text}


def find_directories_containing(path, text=SECRET):
    return {name.partition("/")[0] for name, _ in find_leaks(path, [text])}


@pytest.fixture
def secret_store(store_copy, monkeypatch):
    """A store with `SECRET` in every type of file that can contain user text."""
    monkeypatch.setattr(summary_builder, "MIN_SUMMARY_ACTIVATIONS", 1)
    monkeypatch.setattr(summary_builder, "MIN_ACTIVATIONS_PER_CONTEXT", 0)
    text, values = f"say {SECRET}", np.full((2, 40), 99.0)
    options = {"sae": "L1", "layer": 1, "lossless": True, "source": "secret"}
    store_copy.append([text], [values], tokens=[text.split()], **options)
    store_copy.compact()
    store_copy.annotate([{"text": text, "note": SECRET}], on="text")  # leaves a tombstoned file
    upsert_rows(store_copy, "outcomes", make_outcome(text), make_outcome("another"))
    upsert_rows(store_copy, "sources", {"source": "secret", "settings": f'{{"a": "{SECRET}"}}'})
    for leftover in ("writer-dead", "pull-0123"):
        shutil.copytree(store_copy.path / "sentences", store_copy.path / ".staging" / leftover)
    assert find_directories_containing(store_copy.path) == {
        "sentences",
        "tokens",
        "summaries",
        "tables",
        ".staging",
    }
    return store_copy


def test_remove_sentence_erases_text_from_files_and_packs(secret_store, reference_store, tmp_path):
    removal = secret_store.remove(where=f"text LIKE '%{SECRET}'")
    assert removal.counts == {"sentences": 1, "outcomes": 1, "sources": 1}
    assert not find_directories_containing(secret_store.path)
    assert not find_directories_containing(secret_store.pack(tmp_path / "pack.zip"))
    assert fetch_sorted(secret_store, "SELECT output FROM outcomes") == [("another",)]
    assert secret_store.top(9).rows() == reference_store.store.top(9).rows()
    secret_store.verify()


@pytest.fixture
def interrupted_store(secret_store, monkeypatch):
    """A store whose removal was interrupted between the commit and the vacuum."""

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "vacuum", raise_interrupt)
        secret_store.remove(where="source = 'secret'")
    assert find_directories_containing(secret_store.path)
    return secret_store


def test_remove_rerun_after_interrupt_deletes_remaining_files(interrupted_store):
    with pytest.raises(saeml.SaedbError, match="selects no sentences"):
        interrupted_store.remove(where="source = 'secret'")
    assert not find_directories_containing(interrupted_store.path)


def test_write_after_interrupted_remove_vacuums_once(interrupted_store, monkeypatch):
    interrupted_store.annotate([{"sentence": 0, "topic": "work"}], on="sentence")
    assert not find_directories_containing(interrupted_store.path)
    interrupted_store.verify()
    monkeypatch.setattr(Writer, "vacuum", lambda _: pytest.fail("The store was already vacuumed."))
    interrupted_store.annotate([{"sentence": 1, "topic": "rest"}], on="sentence")


def test_remove_sentences_keeps_other_ids_and_outcome_of_duplicate_text(
    store_copy, reference_store
):
    text = reference_store.rows[reference_store.find_ids(script="Cyrl")[0]]["text"]
    store_copy.append([text], [np.ones((1, 3))], sae="other", model="other")
    upsert_rows(store_copy, "outcomes", make_outcome(text))
    kept_condition = "sentence NOT IN (SELECT sentence FROM sentences WHERE script = 'Cyrl')"
    expected = [
        fetch_sorted(store_copy, f"FROM {name} WHERE {kept_condition}") for name in SENTENCE_TABLES
    ]
    cyrillic = "sentence IN (SELECT sentence FROM activations WHERE script = 'Cyrl')"
    assert store_copy.remove(where=f"{cyrillic} OR script = 'Cyrl'").counts == {"sentences": 24}
    assert [fetch_sorted(store_copy, f"FROM {name}") for name in SENTENCE_TABLES] == expected
    assert fetch_sorted(store_copy, "SELECT sentence FROM outcomes") == [(48,)]
    store_copy.remove(where="true")
    store_copy.append(["new"], [np.ones((1, 3))], sae="other", model="other")
    assert fetch_sorted(store_copy, "SELECT sentence FROM sentences") == [(49,)]
    assert len(store_copy.info()) == 3
    store_copy.verify()


def test_remove_sae_cascades_to_side_tables_and_last_sae_to_tokens(store_copy):
    for name in ("L1", "L2"):
        store_copy.import_labels([{"feature": 0, "label": "a"}], sae=name)
        upsert_rows(
            store_copy, "feature_logits", {"sae": name, "feature": 0, "rank": 1, "token": "a"}
        )
    upsert_rows(
        store_copy,
        "feature_sets",
        *({"name": "s", "sae": sae, "feature": 1} for sae in ("L1", "L2")),
    )
    expected, tokens = (
        fetch_sorted(store_copy, "FROM activations WHERE layer = 2"),
        fetch_sorted(store_copy, "FROM tokens"),
    )
    assert store_copy.remove(sae="L1").counts.keys() == {
        *("activations", "labels", "feature_logits", "feature_sets")
    }
    for name in ("saes", "labels", "feature_logits", "feature_sets"):
        assert fetch_sorted(store_copy, f"SELECT sae FROM {name}") == [("L2",)]
    assert (
        fetch_sorted(store_copy, "FROM activations"),
        fetch_sorted(store_copy, "FROM tokens"),
    ) == (
        expected,
        tokens,
    )
    assert store_copy.remove(sae="L2").counts["tokens"] == len(tokens)
    assert {path.name for path in store_copy.path.iterdir()} == {
        *(".staging", "manifest.json", "catalog.duckdb", "sections", "sentences", "segments")
    }
    store_copy.append(["x"], [np.eye(2)], sae="L1")  # the name is free for another SAE
    assert len(fetch_sorted(store_copy, "FROM sentences")) == 49
    store_copy.verify()


def test_remove_column_segment_labels_or_set_keeps_other_data(store_copy):
    expected = fetch_sorted(store_copy, "SELECT * EXCLUDE (item) FROM sentences")
    assert store_copy.remove(column="ITEM").counts == {"cells": 48}
    assert fetch_sorted(store_copy, "FROM sentences") == expected

    without_heading = "REPLACE (if(segment = 'heading', 'text', segment) AS segment)"
    expected = [
        fetch_sorted(store_copy, f"SELECT * {without_heading} FROM {name}")
        for name in ("tokens", "activations")
    ]
    store_copy.remove(segment="heading")
    assert [
        fetch_sorted(store_copy, f"FROM {name}") for name in ("tokens", "activations")
    ] == expected
    assert fetch_sorted(store_copy, "SELECT DISTINCT segment FROM segments") == [("instruction",)]

    for name in ("a", "b"):
        store_copy.import_labels([{"feature": 0, "label": "x"}], layer=1, source=name)
        upsert_rows(store_copy, "feature_sets", {"name": name, "sae": "L1", "feature": 1})
    store_copy.remove(labels="a")
    store_copy.remove(set="b")
    assert fetch_sorted(store_copy, "SELECT source, name FROM labels, feature_sets") == [("b", "a")]
    store_copy.verify()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of"),
        ({"sae": "L1", "where": "true"}, "one of"),
        ({"where": " "}, "must be a non-empty string"),
        ({"where": "item = 99"}, "selects no sentences"),
        ({"where": "nothing = 1"}, "Unknown column"),
        ({"sae": "L3"}, "no SAE 'L3', so nothing was removed. It has: L1, L2"),
        ({"column": "Text"}, "cannot be removed"),
        ({"column": "topic"}, "no column"),
        ({"segment": "text"}, "It has: heading, instruction"),
        ({"labels": "a"}, "no source of labels"),
        ({"set": "a"}, "no feature set"),
    ],
)
def test_remove_invalid_target_raises_and_changes_nothing(
    store_copy, reference_store, arguments, message
):
    with pytest.raises(saeml.SaedbError, match=message):
        store_copy.remove(**arguments)
    assert (
        read_manifest(store_copy.path).checksum
        == read_manifest(reference_store.store.path).checksum
    )


def test_remove_command_without_yes_prompts_for_confirmation(store_copy, reference_store):
    def run_remove(*arguments, answer=""):
        return CliRunner().invoke(main, ["remove", str(store_copy.path), *arguments], input=answer)

    for answer in ("", "n\n"):
        result = run_remove("--where", "item < 2", answer=answer)
        assert result.exit_code == 1 and "would remove 4 of 48 sentences" in result.stderr
    assert run_remove("--where", "item = 1", "--where", "true", "--yes").exit_code == 1
    assert dump_store(store_copy) == dump_store(reference_store.store)
    assert run_remove("--where", "item < 2", answer="y\n").exit_code == 0
    assert "Removed the SAE L1" in run_remove("--sae", "L1", "--yes").stderr
    assert len(fetch_sorted(store_copy.refresh(), "FROM sentences")) == 44


def test_remove_concurrent_write_during_confirmation_raises(store_copy):
    def confirm_after_write(_):
        return saeml.open(store_copy.path).annotate([{"script": "Cyrl", "item": 1}], on="script")

    with pytest.raises(saeml.SaedbError, match="changed meanwhile"):
        store_copy.remove(where="item = 1", yes=confirm_after_write)
    assert len(fetch_sorted(store_copy.refresh(), "FROM sentences")) == 48


def test_remove_from_format_1_store_erases_text(tmp_path):
    store = saeml.open(shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "store"))
    assert find_directories_containing(store.path, "добар")
    store.remove(where="sentence = 0")
    assert not find_directories_containing(store.path, "добар") and not fetch_sorted(
        store, "FROM outcomes"
    )
    assert store.remove(sae="narrow").counts["labels"] == 1
    store.verify()
