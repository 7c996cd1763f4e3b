"""Writes a store's Parquet files: texts with their spans, tokens, statistics and side tables."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from saeml_schema.format.checksums import create_file_entry, create_unique_path
from saeml_schema.format.column_values import infer_user_column_types
from saeml_schema.format.id_ranges import encode_ranges, sort_unique
from saeml_schema.format.manifest_schema import (
    MAX_DISTINCT_VALUES,
    FileEntry,
    TextPart,
    TokenPart,
    ValueCounts,
)
from saeml_schema.read.parquet_reader import get_sentence_ids

_DELTA, _BYTE_SPLIT, _PLAIN = "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT", "PLAIN"
# Parquet encodings by column. Every other column is dictionary-encoded.
_TOKEN_ENCODINGS = dict.fromkeys(["sentence", "position", "start", "stop"], _DELTA)
_TEXT_ENCODINGS = {"sentence": _DELTA, "line": _DELTA, "text": _PLAIN, "_key": _PLAIN}
STATS_ENCODINGS = {"feature": _DELTA, "sum": _BYTE_SPLIT, "max": _BYTE_SPLIT}
INDEX_ENCODINGS = {"sentence": _DELTA, "value": _BYTE_SPLIT}
EXAMPLE_ENCODINGS = _TOKEN_ENCODINGS | {"value": _BYTE_SPLIT, "token": _PLAIN, "context": _PLAIN}
# A lookup decodes a whole row group, so text and token files have small row groups.
_TEXT_ROW_GROUP_BYTES, _MAX_TEXT_ROW_GROUP_SIZE = 2**17, 2**13
_TOKEN_ROW_GROUP_SIZE = 2**14


def write_parquet(
    directory: Path,
    subdirectory: str,
    rows: pa.Table | Iterable[pa.Table],
    encodings: dict[str, str] | None = None,
    partition: str | None = None,
    row_group_size: int = 65_536,
    schema: pa.Schema | None = None,
) -> FileEntry:
    """Write `rows`, one table or a stream of tables with `schema`, to a new file.

    Files with the same `partition` (an SAE, a model or a column layout) share a directory.
    """
    if isinstance(rows, pa.Table):
        schema, rows = rows.schema, [rows]
    assert schema is not None
    path = create_unique_path(directory, subdirectory, "parquet", partition)
    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in (encodings or ())],
            column_encoding=encodings,
            store_schema=False,
            # Lookups use only these columns. Other statistics would copy texts into the footer.
            write_statistics=["sentence", "feature", "line"],
            max_rows_per_page=row_group_size,  # the default of 20,000 makes an index 7% larger
        ) as writer,
    ):
        for table in rows:
            writer.write_table(table, row_group_size)
    return create_file_entry(directory, path)


def write_texts(directory: Path, texts: pa.Table, spans: pa.Table) -> TextPart:
    columns = infer_user_column_types(texts)
    layout = json.dumps(columns)
    target_row_count = _TEXT_ROW_GROUP_BYTES * len(texts) // texts["text"].nbytes
    row_group_size = min(max(target_row_count, 1), _MAX_TEXT_ROW_GROUP_SIZE)
    return TextPart(
        ranges_json=encode_ranges(get_sentence_ids(texts)),
        columns=columns,
        file=write_parquet(directory, "sentences", texts, _TEXT_ENCODINGS, layout, row_group_size),
        segments=write_parquet(directory, "segments", spans) if len(spans) else None,
        value_counts=_count_values(texts, spans),
    )


def write_tokens(directory: Path, model: str, rows: pa.Table) -> TokenPart:
    file = write_parquet(directory, "tokens", rows, _TOKEN_ENCODINGS, model, _TOKEN_ROW_GROUP_SIZE)
    return TokenPart(encode_ranges(sort_unique(get_sentence_ids(rows))), model, len(rows), file)


def _count_values(texts: pa.Table, spans: pa.Table) -> ValueCounts:
    counters: dict[str, dict[str, int]] = {
        name: dict(Counter(table[name].drop_null().to_pylist()))
        for table, names in ((texts, ["language", "script", "source"]), (spans, ["segment"]))
        for name in names
    }
    last_lines = counters["last_line"] = {}
    for source, line in zip(texts["source"].to_pylist(), texts["line"].to_pylist(), strict=True):
        last_lines[source] = max(last_lines.get(source, 0), line)
    return ValueCounts(
        **{name: counts for name, counts in counters.items() if len(counts) <= MAX_DISTINCT_VALUES}
    )
