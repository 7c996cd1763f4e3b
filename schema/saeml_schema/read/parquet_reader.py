"""Reads a store's Parquet files as Arrow tables: sentences, spans, tokens and side tables."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from saeml_schema.errors import DamagedStoreError
from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.manifest_schema import FileEntry, TextPart
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.format.table_schemas import SPECIAL_SEGMENT, get_side_table_schema
from saeml_schema.read.snapshot import Snapshot, add_repair_hint


def open_parquet(
    snapshot: Snapshot, file: FileEntry, dictionary_columns: list[str] | None = None
) -> pq.ParquetFile:
    with add_repair_hint():
        source = snapshot.storage.get_arrow_source(file)
    return pq.ParquetFile(source, read_dictionary=dictionary_columns, arrow_extensions_enabled=True)


def read_table(snapshot: Snapshot, file: FileEntry, columns: list[str] | None = None) -> pa.Table:
    with open_parquet(snapshot, file) as parquet:
        return parquet.read(columns)


def read_rows(
    snapshot: Snapshot,
    file: FileEntry,
    sorted_ids: np.ndarray,
    columns: list[str] | None = None,
    dictionary_columns: list[str] | None = None,
) -> pa.Table:
    """Read the rows of the sentences `sorted_ids`, pruning row groups by min/max statistics."""
    with open_parquet(snapshot, file, dictionary_columns) as parquet:
        row_groups = []
        for index in range(parquet.num_row_groups):
            stats = parquet.metadata.row_group(index).column(0).statistics  # column 0: `sentence`
            # `ptp` subtracts the two insertion points, which counts the IDs in [min, max].
            if not stats or np.ptp(np.searchsorted(sorted_ids, [stats.min, stats.max + 1])):
                row_groups.append(index)
        table = parquet.read_row_groups(row_groups, columns, use_threads=False)
    return filter_by_sentence(table, sorted_ids)


def filter_by_sentence(table: pa.Table, ids: np.ndarray) -> pa.Table:
    rows = np.flatnonzero(np.isin(get_sentence_ids(table), ids))
    is_contiguous = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return table.slice(rows[0], len(rows)) if is_contiguous else table.take(rows)


def get_sentence_ids(table: pa.Table) -> np.ndarray:
    return np.from_dlpack(table["sentence"].combine_chunks())  # `to_numpy` would import pandas


def read_spans(snapshot: Snapshot, parts: Iterable[TextPart]) -> pa.Table:
    tables = [read_table(snapshot, part.segments) for part in parts if part.segments]
    return pa.concat_tables([SPAN_SCHEMA.empty_table(), *tables])


def read_tokens(
    snapshot: Snapshot,
    model: str,
    sorted_ids: np.ndarray,
    columns: list[str] | None = None,
    dictionary_columns: list[str] | None = None,
) -> pa.Table:
    """Read the tokens of `sorted_ids`, sorted by sentence. `columns` must include `sentence`."""
    files = [part.file for part in snapshot.require_token_parts(model, sorted_ids)]
    tables = [read_rows(snapshot, file, sorted_ids, columns, dictionary_columns) for file in files]
    ids = get_sentence_ids(table := pa.concat_tables(tables))
    return table if (ids[1:] >= ids[:-1]).all() else table.take(np.argsort(ids, kind="stable"))


def read_row_segments(snapshot: Snapshot, sae: str, block: CsrBlock) -> pa.DictionaryArray:
    """Return the segment of each row of `block`, dictionary-encoded."""
    model, columns = snapshot.manifest.saes[sae].model, ["sentence", "segment"]
    tokens = read_tokens(snapshot, model, block.sentences, columns, dictionary_columns=["segment"])
    if not np.array_equal(get_sentence_ids(tokens), np.repeat(block.sentences, block.lengths)):
        raise DamagedStoreError(f"The tokens of {snapshot.root} do not match its shards of {sae}.")
    return tokens["segment"].combine_chunks()


def read_segment_codes(
    snapshot: Snapshot, sae: str, block: CsrBlock
) -> tuple[list[str], np.ndarray]:
    """Return the segment names, and an index into them for each row of `block`."""
    segments = read_row_segments(snapshot, sae, block)
    return segments.dictionary.to_pylist(), np.from_dlpack(segments.indices)


def is_special(segments: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.equal(segments, SPECIAL_SEGMENT))


def read_side_table(snapshot: Snapshot, name: str, saes: Collection[str] | None = None) -> pa.Table:
    """Read the files that may contain rows of `saes`. A column missing from a file is NULL."""
    files = snapshot.manifest.get_table_files(name, saes).values()
    tables = [read_table(snapshot, file) for file in files]
    empty_table = get_side_table_schema(name).empty_table()
    return pa.concat_tables([empty_table, *tables], promote_options="default")
