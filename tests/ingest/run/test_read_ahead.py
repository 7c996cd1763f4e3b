"""Inputs that exceed the read-ahead buffer, or are infinite."""

from itertools import count

import pytest

import saeml
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.run import read_ahead
from saeml_ingest.sources.source_names import assign_source_names
from tiny_models import SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*explained variance")


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    for name, value in (
        ("MAX_BUFFERED_ROWS", 20),
        ("_LARGE_INPUT_BUFFERED_ROWS", 10),
        ("_ROW_BATCH_SIZE", 8),
    ):
        monkeypatch.setattr(read_ahead, name, value)


def read_texts(store):
    return [
        text for (text,) in store.sql("SELECT text FROM sentences ORDER BY sentence").fetchall()
    ]


@pytest.mark.parametrize("source", [None, "stream"])
def test_ingest_infinite_input_stops_at_max_tokens_and_resumes(tiny_factory, tmp_path, source):
    def run_ingest(max_tokens, layer=1):
        rows = (f"Row {index // 2} is here." for index in count())
        options = {"sae": tiny_factory.sae(layer=layer), "source": source, "max_tokens": max_tokens}
        return saeml.ingest(tmp_path / "store", rows, **options).summary

    first = run_ingest(400)
    assert first.reached_max_tokens and 380 <= first.tokens < 440
    assert run_ingest(400).sentences == 0
    assert run_ingest(400, layer=0).sentences == first.sentences
    second = run_ingest(800)
    assert second.already_stored == first.sentences and 760 <= first.tokens + second.tokens < 860
    expected = [f"Row {index // 2} is here." for index in range(first.sentences + second.sentences)]
    assert read_texts(saeml.open(tmp_path / "store")) == expected


def test_ingest_invalid_row_fails_early_only_within_buffer(tiny_factory, tmp_path):
    valid_lines, invalid_line = (
        [f'{{"text": "Row {index}."}}\n' for index in range(60)],
        '{"text": "a", "segments": 1}\n',
    )
    (large_file := tmp_path / "large.jsonl").write_text("".join([*valid_lines, invalid_line]))
    (small_file := tmp_path / "small.jsonl").write_text(valid_lines[0] + invalid_line)
    with pytest.raises(saeml.SaedbError, match=r"small\.jsonl, line 2"):
        saeml.ingest(tmp_path / "store", large_file, small_file, sae="never loaded")
    with pytest.raises(saeml.SaedbError, match=r"large\.jsonl, line 61"):
        saeml.ingest(tmp_path / "store", large_file, sae=tiny_factory.sae())
    large_file.write_text("".join(valid_lines))
    assert read_texts(saeml.ingest(tmp_path / "store", large_file, sae=tiny_factory.sae())) == [
        f"Row {index}." for index in range(60)
    ]


def test_ingest_modified_row_beyond_buffer_raises(tiny_factory, tmp_path):
    (file := tmp_path / "large.txt").write_text("\n".join(SENTENCES[:50]), "utf-8")
    store = saeml.ingest(tmp_path / "store", file, sae=tiny_factory.sae())
    changed_lines = [*SENTENCES[:45], "Another.", *SENTENCES[46:50], "More."]
    file.write_text("\n".join(changed_lines), "utf-8")
    with pytest.raises(saeml.SaedbError, match="from line 46 on: 1 row changed, 1 row new"):
        store.ingest(file, sae="never loaded")
    with pytest.raises(saeml.SaedbError, match="from line 46 on"):
        store.ingest(iter(changed_lines), source="large.txt", sae=tiny_factory.sae())
    assert read_texts(store.refresh()) == SENTENCES[:50]


def test_estimate_character_count_for_each_input_type(tmp_path):
    def estimate_characters(*inputs, max_tokens=None):
        resolved_inputs = assign_source_names(list(open_sources(inputs, ReadOptions())), None, {})
        return read_ahead.ReadAheadBuffer(resolved_inputs, None, {}).estimate_character_count(
            max_tokens
        )

    rows = ["Ten chars."] * 100
    (file := tmp_path / "a.txt").write_text("\n".join(rows))
    assert estimate_characters(rows[:3]) == estimate_characters(rows[:3], max_tokens=500) == 30
    assert estimate_characters(rows) == 1000
    assert estimate_characters(rows, file) == 1000 + file.stat().st_size
    assert estimate_characters(iter(rows)) is None
    assert estimate_characters(iter(rows), max_tokens=50) == 200


def test_replace_with_max_tokens_below_stored_rows_raises(tiny_factory, tmp_path):
    (file := tmp_path / "a.txt").write_text("\n".join(SENTENCES), "utf-8")
    store = saeml.ingest(tmp_path / "store", file, sae=tiny_factory.sae())
    with pytest.raises(saeml.SaedbError, match="would remove the stored rows after it"):
        store.ingest(file, sae=tiny_factory.sae(), max_tokens=5, replace=True)
    assert len(store.refresh().sql("FROM sentences")) == len(SENTENCES)


def test_replace_with_max_tokens_ignores_removed_rows(tiny_factory, tmp_path):
    (file := tmp_path / "a.txt").write_text("\n".join(SENTENCES), "utf-8")
    store = saeml.ingest(tmp_path / "store", file, sae=tiny_factory.sae())
    store.remove(where="line > 1")
    store.ingest(file, sae=tiny_factory.sae(), max_tokens=5, replace=True)
    assert store.sql("SELECT text FROM sentences").fetchall() == [(SENTENCES[0],)]
