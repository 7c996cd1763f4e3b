"""Store basics: value rounding, shard reads, ID ranges, spans, paths and compaction."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import saeml
from random_stores import create_random_store, dump_store
from saeml_schema.format import id_ranges
from saeml_schema.format.csr_block import round_values
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.manifest_schema import FileEntry, TokenPart
from saeml_schema.format.spans import assign_token_segments, build_span_table


@given(
    st.floats(width=32, allow_nan=False, allow_infinity=False).filter(
        lambda value: abs(value) > 1e-37
    )
)
def test_round_values_any_magnitude_has_float16_precision(value):
    (rounded,) = round_values(np.array([value], np.float32))
    assert float(rounded) == pytest.approx(value, rel=2**-11)
    if 1e-4 < abs(value) < 6e4:
        assert rounded == np.float16(value)


def test_read_shard_slices_across_chunks_match_reference(tmp_path, monkeypatch, kernel_backend):
    monkeypatch.setattr("saeml_schema.format.zarr_codec.ZARR_CHUNK_SIZE", 50)
    reference = create_random_store(tmp_path / "store", item_count=6, append_count=2)
    for index in reference.find_ids():
        np.testing.assert_array_equal(
            reference.store.sentence(index, layer=2).toarray(), reference.activations[2][index]
        )
    pooled = reference.store.matrix(
        layer=1, pool="mean", where="sentence IN (2, 4, 9)"
    ).values.toarray()
    np.testing.assert_allclose(
        pooled, [reference.get_token_activations(index).mean(0) for index in (2, 4, 9)], rtol=1e-6
    )
    (shard,) = read_manifest(reference.store.path).get_shards("L2")
    zarr_data = zarr.open_group(reference.store.path / shard.path, mode="r")["data"][:]
    np.testing.assert_array_equal(zarr_data, csr_array(np.vstack(reference.activations[2])).data)


def test_query_shard_without_activations_returns_empty_results(tmp_path, kernel_backend):
    store = saeml.create(tmp_path / "store")
    store.append(["a", "b"], [np.zeros((2, 3))] * 2, sae="s")
    assert store.jaccard("line = 1", "line = 2", "source").rows()[0]["empty"] == 1
    assert len(store.features(by="line")) == 0
    assert len(store.features(dead=True)) == 3
    assert len(store.top(0)) == 0
    assert "No feature" in store.show(0).html() and store.sentence(1).shape == (2, 3)
    store.verify()


def test_append_feature_above_uint16_keeps_index(tmp_path, kernel_backend):
    values = np.zeros((2, 70_000))
    values[0, 69_999] = values[1, 3] = 1
    store = saeml.create(tmp_path / "store")
    store.append(["a"], [values], sae="s")
    assert store.matrix(pool="any").values.indices.tolist() == [3, 69_999]


@given(st.sets(st.integers(0, 60), min_size=1))
def test_id_ranges_any_set_round_trips(ids):
    part = TokenPart(id_ranges.encode_ranges(np.array(sorted(ids))), "m", 0, FileEntry("", 0, ""))
    assert id_ranges.to_ids([part]).tolist() == sorted(ids)
    mask = id_ranges.is_in_bounds(id_ranges.collect_bounds([part]), np.arange(70))
    assert set(np.flatnonzero(mask)) == ids


@given(st.data())
def test_assign_token_segments_overlapping_spans_picks_largest_overlap(data):
    text = data.draw(st.text("ab \n", min_size=1, max_size=14))
    boundaries = sorted({0, len(text), *data.draw(st.lists(st.integers(0, len(text))))})
    bounds_strategy = st.lists(st.integers(0, len(text)), min_size=2, max_size=2).map(sorted)
    span_bounds = data.draw(st.lists(bounds_strategy, max_size=4))
    spans = [(f"s{index}", *bounds) for index, bounds in enumerate(span_bounds)]
    span_chars = {name: set(range(start, stop)) for name, start, stop in spans}
    starts, stops, expected = boundaries[:-1], boundaries[1:], []
    for start, stop in zip(starts, stops, strict=True):
        non_space_chars = {index for index in range(start, stop) if text[index].strip()}
        token_chars = non_space_chars or set(range(start, stop))
        uncovered_count = len(token_chars.difference(*span_chars.values()))
        # The largest overlap wins; ties go to the shorter span, then to the first name.
        keys = [(-len(token_chars & chars), len(chars), name) for name, chars in span_chars.items()]
        negative_overlap, _, name = min(keys, default=(0, 0, ""))
        expected.append(name if -negative_overlap >= max(uncovered_count, 1) else "text")
    tokens = pa.table({"sentence": [5] * len(expected), "start": starts, "stop": stops})
    texts = pa.table({"sentence": [2, 5], "text": ["before", text]})
    is_special = np.zeros(len(expected), bool)
    segments = assign_token_segments(texts, tokens, is_special, build_span_table({5: spans}))
    assert segments.to_pylist() == expected


@pytest.mark.parametrize("name", ["lang=sr", "a [b]*", "it's, Љ", "why?", "a\\b[c]"])
def test_read_store_with_special_path_characters_writes_nothing(reference_store, tmp_path, name):
    copied_store = saeml.open(shutil.copytree(reference_store.store.path, tmp_path / name))
    copied_store.compact()
    before = {path: path.stat().st_mtime_ns for path in copied_store.path.rglob("*")}
    assert dump_store(copied_store) == dump_store(reference_store.store)
    assert {path: path.stat().st_mtime_ns for path in copied_store.path.rglob("*")} == before


def test_catalog_header_has_duckdb_1_storage_version(reference_store):
    # After an 8-byte checksum come the magic bytes and the storage version, 64 for DuckDB 1.0.
    header = (reference_store.store.path / "catalog.duckdb").read_bytes()[8:20]
    assert header == b"DUCK" + (64).to_bytes(8, "little")


def test_create_in_non_empty_directory_raises(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(saeml.SaedbError, match="is not empty"):
        saeml.create(tmp_path)


def test_compact_many_parts_reduces_files_and_keeps_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("saeml_schema.write.tiered_compaction.FAN_IN", 100)
    store = create_random_store(tmp_path / "store", append_count=12).store
    before, reader = dump_store(store), saeml.open(store.path)
    lazy_result = reader.sql("SELECT count(*) FROM activations")
    (notes := store.path / "shards" / "notes.txt").touch()
    compaction = store.compact()
    assert compaction.files_before > 250 and compaction.files_after < 40 and notes.exists()
    assert dump_store(store) == before
    assert lazy_result.fetchall() == [(len(before["activations"]),)]
    assert reader.features(where="item > 2").rows() == store.features(where="item > 2").rows()
    store.verify()
