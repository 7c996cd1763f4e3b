"""Builds a shard's inverted index: an out-of-core transpose from token order to feature order.

Each chunk is converted to CSC, and spilled to a temporary file when the next one arrives. The index
is then assembled one feature range at a time. Chunks arrive in sentence order, so concatenating
their slices keeps each feature's entries sorted. Memory holds one chunk or one feature range.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges, mark_run_starts
from saeml_schema.format.table_schemas import (
    INDEX_COLUMNS,
    SPECIAL_SEGMENT,
    STATS_COLUMNS,
    to_arrow_schema,
)

if TYPE_CHECKING:
    from scipy.sparse import csc_array

RANGE_ACTIVATIONS = 2**20  # the target activation count of one feature range
MAX_TRANSPOSE_ACTIVATIONS = 6_000_000  # the target activation count of one chunk
INDEX_SCHEMA = to_arrow_schema(INDEX_COLUMNS).set(
    list(INDEX_COLUMNS).index("segment"),
    pa.field("segment", pa.dictionary(pa.int32(), pa.string())),
)
_STATS_SCHEMA = to_arrow_schema(STATS_COLUMNS)

_Entries = tuple[np.ndarray, np.ndarray]  # int32 token rows and float32 values, 4 bytes each


@dataclass
class _TransposedChunk:
    features: np.ndarray  # the features with at least one activation
    offsets: np.ndarray  # the CSC index pointer of `features`
    first_row: int  # the index of the chunk's first token in the shard
    entries: _Entries | None  # None once spilled
    spill_offset: int = 0  # in bytes; the spill file has the rows, then the values


class IndexBuilder:
    def __init__(self, spill_directory: Path | None = None) -> None:
        directory = str(spill_directory) if spill_directory else None
        self._spill_file = tempfile.SpooledTemporaryFile(max_size=1, dir=directory)  # noqa: SIM115
        self._chunks: list[_TransposedChunk] = []
        self._token_keys: list[tuple[np.ndarray, ...]] = []  # sentence ID, position, segment code
        self._segment_codes = {SPECIAL_SEGMENT: 0}
        self._stats: list[pa.Table] = []
        self._token_count = 0
        self.min_value = np.inf

    def add_block(
        self, block: CsrBlock, segments: pa.DictionaryArray, csc: "csc_array | None" = None
    ) -> None:
        """Add the shard's next `block`. Passing its matrix as `csc` skips the transpose."""
        if csc is not None:
            self._add_chunk(csc, self._token_count)
        else:
            # One long text can exceed the chunk size, so chunks are split between tokens.
            matrix = block.to_matrix()
            splits = np.flatnonzero(np.diff(block.indptr[:-1] // MAX_TRANSPOSE_ACTIVATIONS)) + 1
            for start, stop in pairwise([0, *splits.tolist(), matrix.shape[0]]):
                rows = matrix[start:stop] if len(splits) else matrix
                self._add_chunk(rows.tocsc(), self._token_count + start)
        # Parquet stores the entire dictionary, whose unused names may be those of deleted spans.
        codes = np.zeros(len(segments.dictionary), np.int32)
        for index in segments.indices.unique().to_pylist():
            name = segments.dictionary[index].as_py()
            codes[index] = self._segment_codes.setdefault(name, len(self._segment_codes))
        token_codes = codes.take(segments.indices.to_numpy())
        self._token_keys.append((*block.compute_row_keys(), token_codes))
        self._token_count += len(token_codes)
        self.min_value = min(self.min_value, float(block.data.min(initial=np.inf)))

    def iter_tables(self) -> Iterator[pa.Table]:
        """Yield the index by feature range. Call this once, before `get_statistics`."""
        token_keys = [np.concatenate(arrays) for arrays in zip(*self._token_keys, strict=True)]
        max_feature = max(chunk.features.max(initial=0) for chunk in self._chunks)
        counts = np.zeros(max_feature + 1, np.int64)
        for chunk in self._chunks:
            counts[chunk.features] += np.diff(chunk.offsets)
        splits = 1 + np.flatnonzero(np.diff(compute_offsets(counts)[:-1] // RANGE_ACTIVATIONS))
        segment_names = pa.array(list(self._segment_codes), pa.string())
        with self._spill_file:
            for start, stop in pairwise([0, *splits.tolist(), len(counts)]):
                rows, values = self._gather_range(start, counts[start:stop])
                features = np.repeat(np.arange(start, stop, dtype=np.int32), counts[start:stop])
                sentence_ids, positions, codes = (column.take(rows) for column in token_keys)
                is_non_special = codes != self._segment_codes[SPECIAL_SEGMENT]
                self._stats.append(_compute_stats(features, sentence_ids, values, is_non_special))
                segments = pa.DictionaryArray.from_arrays(codes, segment_names, safe=False)
                if len(rows):
                    columns = [features, sentence_ids, positions, segments, values]
                    yield pa.table(columns, schema=INDEX_SCHEMA)

    def get_statistics(self) -> pa.Table:
        return pa.concat_tables(self._stats).combine_chunks()

    def _add_chunk(self, matrix: "csc_array", first_row: int) -> None:
        if self._chunks:
            last_chunk = self._chunks[-1]
            last_chunk.spill_offset = self._spill_file.seek(0, os.SEEK_END)
            for array in last_chunk.entries or ():
                self._spill_file.write(np.ascontiguousarray(array).data)
            last_chunk.entries = None
        counts = np.diff(matrix.indptr)
        features = np.flatnonzero(counts)
        offsets = compute_offsets(counts[features])
        entries = matrix.indices.astype(np.int32, copy=False), matrix.data
        self._chunks.append(_TransposedChunk(features, offsets, first_row, entries))

    def _read_entries(self, chunk: _TransposedChunk, start: int, stop: int) -> _Entries:
        if chunk.entries:
            return chunk.entries[0][start:stop], chunk.entries[1][start:stop]

        def read_array(array_offset: int, dtype: type) -> np.ndarray:
            self._spill_file.seek(chunk.spill_offset + 4 * (array_offset + start))
            return np.frombuffer(self._spill_file.read(4 * (stop - start)), dtype)

        return read_array(0, np.int32), read_array(int(chunk.offsets[-1]), np.float32)

    def _gather_range(self, first_feature: int, counts: np.ndarray) -> _Entries:
        """Return the entries of a feature range. Feature `first_feature + i` has `counts[i]`."""
        write_offsets = compute_offsets(counts)
        rows, values = np.empty(counts.sum(), np.int32), np.empty(counts.sum(), np.float32)
        for chunk in self._chunks:
            start, stop = chunk.features.searchsorted([first_feature, first_feature + len(counts)])
            offsets = chunk.offsets[start : stop + 1]
            chunk_rows, chunk_values = self._read_entries(chunk, offsets[0], offsets[-1])
            if len(self._chunks) == 1:
                return chunk_rows, chunk_values
            features, chunk_counts = chunk.features[start:stop] - first_feature, np.diff(offsets)
            indices = expand_ranges(write_offsets[features], chunk_counts)
            rows[indices], values[indices] = chunk_rows + chunk.first_row, chunk_values
            write_offsets[features] += chunk_counts
        return rows, values


def _compute_stats(
    features: np.ndarray, sentence_ids: np.ndarray, values: np.ndarray, mask: np.ndarray
) -> pa.Table:
    """Aggregate by feature where `mask` is true. The arrays are sorted by (feature, sentence)."""
    if not mask.all():
        features, sentence_ids, values = features[mask], sentence_ids[mask], values[mask]
    is_feature_start = mark_run_starts(features)
    starts = np.flatnonzero(is_feature_start)
    columns = [
        features[starts],
        np.diff(starts, append=len(features)).astype(np.int32),
        np.add.reduceat(is_feature_start | mark_run_starts(sentence_ids), starts, dtype=np.int32),
        np.add.reduceat(values, starts, dtype=np.float64),
        np.maximum.reduceat(values, starts),
    ]
    return pa.table(columns, schema=_STATS_SCHEMA)
