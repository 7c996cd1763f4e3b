"""Expansion of directories, glob patterns, saved datasets and in-memory tables into sources."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from saeml import SaedbError, SaedbWarning, create
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources


def read_texts(*inputs, **options):
    sources = open_sources(inputs, ReadOptions(**options))
    return [(source.name, [row.get("text") for row in source.iter_rows()]) for source in sources]


@pytest.fixture
def input_directory(tmp_path):
    files = {"b.csv": "text\nTwo.", "a.en": "One.", "deep/c.jsonl": '"Three."', ".hidden": "No."}
    create(tmp_path / "store").append(["No."], [[[1.0]]], sae="s")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    return tmp_path


def test_open_directory_yields_sorted_data_files(input_directory):
    expected = [("a.en", ["One."]), ("b.csv", ["Two."]), ("c.jsonl", ["Three."])]
    assert read_texts(input_directory, input_directory / "b.csv") == expected
    (input_directory / "README.md").write_text("About.")
    with pytest.warns(SaedbWarning, match="README.md"):
        assert read_texts(input_directory) == expected
    assert read_texts(input_directory / "README.md") == [("README.md", ["About."])]


def test_open_glob_pattern_yields_matches_or_raises(input_directory):
    assert read_texts(f"{input_directory}/**/*.jsonl") == [("c.jsonl", ["Three."])]
    (input_directory / "[a].en").write_text("Literal.")
    assert read_texts(f"{input_directory}/[a].en") == [("[a].en", ["Literal."])]
    with pytest.raises(SaedbError, match="No file matches"):
        read_texts(f"{input_directory}/*.tsv")


def test_open_source_reports_size_without_reading(input_directory):
    inputs = [input_directory / "a.en", ["a", "b"], iter(["a"])]
    actual = [
        (source.path, source.size_bytes, source.row_count, source.is_repeatable)
        for source in open_sources(inputs, ReadOptions())
    ]
    assert actual == [(inputs[0], 4, None, True), (None, None, 2, True), (None, None, None, False)]


def test_open_saved_dataset_yields_source_per_split(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [name, "more"]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "both")
    splits["test"].with_format("numpy").save_to_disk(tmp_path / "one", num_shards=2)
    assert read_texts(tmp_path / "one") == [("one", ["test", "more"])]
    assert [name for name, _ in read_texts(tmp_path / "both")] == ["both/train", "both/test"]
    assert read_texts(tmp_path / "both", rows="test") == [("both/test", ["test", "more"])]


def test_open_in_memory_table_yields_rows():
    frame = pd.DataFrame({"text": ["a", None]}, pd.Index([7, 8], name="id"))
    sources = open_sources([frame, np.array([[1, 2]])], ReadOptions())
    assert [row.values for source in sources for row in source.iter_rows()] == [
        {"id": 7, "text": "a"},
        {"id": 8, "text": None},
        {"input_ids": [1, 2]},
    ]
    assert read_texts(pl.Series(["a"]), pl.DataFrame({"text": ["a"]})) == [("python", ["a"])] * 2
