"""Validates an untrusted store before a pull or merge commits any of it.

A matching hash proves only that a file is the one that its manifest names. So each table is also
streamed once: it must be valid Parquet, have the expected schema, and not be a decompression bomb.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from saeml_schema.errors import DamagedStoreError, SaedbError, format_error, format_list
from saeml_schema.format import id_ranges, table_schemas
from saeml_schema.format.column_values import ARROW_TYPES
from saeml_schema.format.csr_block import MAX_SHARD_ACTIVATIONS
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.format.table_schemas import KEY_COLUMN, SIDE_TABLES, Columns, to_arrow_type
from saeml_schema.maintain.verify import find_table_problems, format_mismatch
from saeml_schema.read.parquet_reader import open_parquet, read_spans, read_table
from saeml_schema.read.snapshot import Snapshot

# Far above the ratios of real stores: activations compress about 2x, and repetitive text 100x.
_MAX_COMPRESSION_RATIO = 1_000
_EXPANSION_SLACK_BYTES = 256 * 2**20
# Encodings that store a string in full or as a dictionary index, so its decoded size is known.
_SAFE_ENCODINGS = ["PLAIN", "RLE", "RLE_DICTIONARY", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"]


class _ExpectedSchema(NamedTuple):
    types: Columns
    required_columns: list[str]
    non_null_columns: list[str]


def _build_schema(types: Columns, nullable: Collection[str] = ()) -> _ExpectedSchema:
    return _ExpectedSchema(types, list(types), [name for name in types if name not in nullable])


_TEXT_COLUMNS = table_schemas.SENTENCE_COLUMNS | {KEY_COLUMN: "VARCHAR"}
_TEXT_SCHEMA = _build_schema(_TEXT_COLUMNS, ["language", "script"])
_SPAN_SCHEMA = _build_schema(table_schemas.SEGMENT_COLUMNS)
_TOKEN_SCHEMA = _build_schema(table_schemas.TOKEN_COLUMNS, ["token_id", "token"])


@dataclass
class _DecompressionBudget:
    """Limits decompressed bytes. The slack is shared, so many small files cannot multiply it."""

    source_name: str
    remaining_bytes: int = _EXPANSION_SLACK_BYTES

    def update(self, path: str, stored_bytes: int, unpacked_bytes: int) -> None:
        if stored_bytes:  # a new file does not inherit the previous file's surplus
            self.remaining_bytes = min(self.remaining_bytes, _EXPANSION_SLACK_BYTES)
        self.remaining_bytes += _MAX_COMPRESSION_RATIO * stored_bytes - unpacked_bytes
        if self.remaining_bytes < 0:
            raise SaedbError(
                f"{path} in {self.source_name} would unpack to far more than its size: "
                f"at least {-self.remaining_bytes:,} bytes over the limit."
            )


def validate_shard_sizes(manifest: Manifest, source_name: str) -> None:
    """Check the shards' compression ratios from the manifest alone, before any download."""
    budget = _DecompressionBudget(source_name)
    for shard in manifest.shards:
        value_count = shard.n_activations + shard.n_tokens + id_ranges.count_sentences([shard])
        is_oversized = shard.n_activations > MAX_SHARD_ACTIVATIONS  # always over the budget
        stored_bytes = 0 if is_oversized else sum(file.size for file in shard.files)
        budget.update(shard.path, stored_bytes, 8 * value_count)  # at most 8 bytes per entry


def validate_untrusted_store(snapshot: Snapshot, source_name: str) -> None:
    """Raise at the first problem in `snapshot`, which error messages call `source_name`."""
    validate_shard_sizes(snapshot.manifest, source_name)
    budget = _DecompressionBudget(source_name)
    for file, schema in _iter_table_files(snapshot.manifest):
        location = f"{file.path} in {source_name}"
        try:
            if mismatch := _find_table_mismatch(snapshot, file, schema, budget):
                raise DamagedStoreError(format_mismatch(location, *mismatch))
        except (pa.ArrowException, OSError, ValueError) as error:
            reason = format_error(error)
            raise DamagedStoreError(f"{location} is not valid Parquet: {reason}") from None
    if problems := find_table_problems(snapshot) or list(_iter_reference_problems(snapshot)):
        raise DamagedStoreError(problems[0].replace(str(snapshot.root), source_name))


def _iter_table_files(manifest: Manifest) -> Iterator[tuple[FileEntry, _ExpectedSchema]]:
    for part in manifest.texts:
        yield from zip(part.files, (_TEXT_SCHEMA, _SPAN_SCHEMA), strict=False)
    yield from ((part.file, _TOKEN_SCHEMA) for part in manifest.token_parts)
    for table_name, files in manifest.tables.items():
        types = SIDE_TABLES[table_name].stored_columns if table_name in SIDE_TABLES else {}
        non_null_columns = [name for name in types if name in ("sae", "feature")]
        # Only the first three columns are required, since the file may predate the others.
        schema = _ExpectedSchema(types, list(types)[:3], non_null_columns)
        yield from ((file, schema) for file in files.values())


def _find_table_mismatch(
    snapshot: Snapshot, file: FileEntry, expected: _ExpectedSchema, budget: _DecompressionBudget
) -> tuple[str, object, object] | None:
    """Return (quantity, actual, expected) for the first check that `file` fails, or None."""
    with open_parquet(snapshot, file) as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in row_groups for index in range(metadata.num_columns)]
    budget.update(file.path, file.size, sum(max(chunk.num_values, 0) for chunk in chunks))
    budget.update(file.path, 0, sum(max(chunk.total_uncompressed_size, 0) for chunk in chunks))
    encodings = {name for chunk in chunks for name in chunk.encodings}
    if unsafe_encodings := encodings - set(_SAFE_ENCODINGS):
        return "an encoding", min(unsafe_encodings), f"one of {format_list(_SAFE_ENCODINGS)}"

    names = schema.names
    if missing_names := [name for name in expected.required_columns if name not in names]:
        return "the column list", format_list(names), f"a column {missing_names[0]}"
    if len({name.lower() for name in names}) < len(names):
        return "the column list", format_list(names), "no duplicates"
    if "sentence" in expected.types and names[0] != "sentence":
        return "the first column", names[0], "sentence"
    extra_types = [] if expected is _TEXT_SCHEMA else [pa.int32(), pa.float32()]
    for field in schema:
        sql_type = expected.types.get(field.name)
        types = [to_arrow_type(sql_type)] if sql_type else [*ARROW_TYPES.values(), *extra_types]
        if field.type not in types:
            return f"the type of column {field.name}", field.type, " or ".join(map(str, types))

    # Read strings as dictionaries, so that a long repeated value is in memory only once.
    strings = [column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"]
    source = snapshot.storage.get_arrow_source(file)
    with pq.ParquetFile(source, read_dictionary=strings, arrow_extensions_enabled=False) as parquet:
        for batch in parquet.iter_batches(16_384, use_threads=False):
            budget.update(file.path, 0, sum(map(_count_decoded_bytes, batch.columns)))
            batch.validate(full=True)
            for name in expected.non_null_columns:
                if batch[name].null_count:
                    return f"a value in column {name}", "NULL", "non-NULL"
    return None


def _count_decoded_bytes(column: pa.Array) -> int:
    if not pa.types.is_dictionary(column.type):
        return int(column.nbytes)
    return int(pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0)


def _iter_reference_problems(snapshot: Snapshot) -> Iterator[str]:
    """Check that spans lie within their texts, and that sentences with activations have tokens."""
    manifest = snapshot.manifest
    for part in manifest.texts:
        if part.segments and len(spans := read_spans(snapshot, [part])):
            texts = read_table(snapshot, part.file, ["sentence", "text"])
            rows = pc.index_in(spans["sentence"], texts["sentence"].combine_chunks())
            lengths = pc.utf8_length(texts["text"]).take(rows).fill_null(-1).to_numpy()
            starts, stops = spans["start"].to_numpy(), spans["stop"].to_numpy()
            for row in np.flatnonzero((starts < 0) | (starts > stops) | (stops > lengths))[:1]:
                path, span = f"{snapshot.root}/{part.segments.path}", f"{starts[row]}:{stops[row]}"
                yield format_mismatch(path, f"span {row}", span, f"a range in 0:{lengths[row]}")
    for name, sae in manifest.saes.items():
        token_bounds = manifest.get_token_parts(sae.model).get_bounds()
        shard_bounds = manifest.get_shards(name).get_bounds()
        for start, _ in id_ranges.subtract_bounds(shard_bounds, token_bounds)[:1]:
            yield f"{snapshot.root} has activations of {name} but no tokens for sentence {start}."
