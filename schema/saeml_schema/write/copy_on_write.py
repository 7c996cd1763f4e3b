"""Copy-on-write: parts are immutable, so changing a part writes a new part."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.errors import SaedbError, format_list
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.column_values import RESERVED_COLUMNS, from_arrow_column, to_arrow_column
from saeml_schema.format.id_ranges import filter_ids_in_part, sort_unique, subtract_ids, to_ids
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Part, Shard, TokenPart
from saeml_schema.format.spans import assign_token_segments
from saeml_schema.read.parquet_reader import (
    filter_by_sentence,
    get_sentence_ids,
    is_special,
    read_rows,
    read_spans,
    read_table,
)
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.parquet_writer import write_texts, write_tokens
from saeml_schema.write.shard_writer import read_shard_chunks, rebuild_index, write_shard


def rewrite_parts(
    directory: Path,
    snapshot: Snapshot,
    parts: Sequence[Any],
    kept_ids: np.ndarray | None = None,
    build_index: bool = True,
) -> Part:
    """Merge `parts` of one tree into a new part, keeping only the sorted `kept_ids` if given."""
    if isinstance(first_part := parts[0], Shard):
        chunks = read_shard_chunks(snapshot, list(parts), kept_ids)
        return write_shard(directory, snapshot.manifest.saes[first_part.sae], chunks, build_index)
    if kept_ids is None:
        rows = _concatenate_rows([read_table(snapshot, part.file) for part in parts])
    else:
        rows = _concatenate_rows([read_rows(snapshot, part.file, kept_ids) for part in parts])
    if len(parts) > 1:
        rows = rows.sort_by("sentence")
    if isinstance(first_part, TokenPart):
        return write_tokens(directory, first_part.model, rows)
    spans = filter_by_sentence(read_spans(snapshot, parts), get_sentence_ids(rows))
    return write_texts(directory, rows, spans.sort_by("sentence"))


def rewrite_texts(
    directory: Path, pending: Snapshot, texts: pa.Table, spans: pa.Table
) -> list[np.ndarray]:
    """Implement `Transaction.update_sentences`. Return the IDs whose spans may have changed."""
    ids = get_sentence_ids(texts)
    old_parts = pending.manifest.texts.find_parts(ids)
    new_parts, changed_span_ids = [], []
    for part in old_parts:
        updated_ids = filter_ids_in_part(part, ids)
        kept_ids = subtract_ids(to_ids([part]), updated_ids)
        rows = texts.take(np.searchsorted(ids, updated_ids))
        if len(kept_ids):
            kept_rows = read_rows(pending, part.file, kept_ids)
            rows = _concatenate_rows([kept_rows, rows]).sort_by("sentence")
        old_spans = read_spans(pending, [part]).sort_by("sentence")
        tables = [filter_by_sentence(old_spans, kept_ids), filter_by_sentence(spans, updated_ids)]
        new_spans = pa.concat_tables(tables).sort_by("sentence")
        new_parts.append(write_texts(directory, rows, new_spans))
        if not new_spans.equals(old_spans):
            changed_span_ids.append(updated_ids)
    pending.manifest.update_parts(new_parts, old_parts)
    return changed_span_ids


def resolve_user_column(manifest: Manifest, name: str) -> str:
    """Return the stored spelling of the column `name`. Raise if it is built in or unknown."""
    if name.lower() in RESERVED_COLUMNS:
        raise SaedbError(f"The column {name.lower()} is built in, so it cannot be removed.")
    names = {column.lower(): column for column in get_user_column_types(manifest)}
    if name.lower() not in names:
        raise SaedbError(
            f"The store has no column {name!r}. It has: {format_list(names.values())}."
        )
    return names[name.lower()]


def drop_columns(directory: Path, pending: Snapshot, names: Collection[str]) -> None:
    """Rewrite the text parts without the columns `names`, which are case-insensitive."""
    lower_names = set(map(str.lower, names))
    old_parts, new_parts = [], []
    for part in pending.manifest.texts if names else ():
        if columns := [name for name in part.columns if name.lower() in lower_names]:
            rows = read_table(pending, part.file).drop_columns(columns)
            old_parts.append(part)
            new_parts.append(write_texts(directory, rows, read_spans(pending, [part])))
    pending.manifest.update_parts(new_parts, old_parts)


def _concatenate_rows(tables: list[pa.Table]) -> pa.Table:
    """Concatenate tables by case-insensitive column name. A missing column is NULL."""
    column_names: dict[str, str] = {}
    for name in (name for table in tables for name in table.column_names):
        column_names.setdefault(name.lower(), name)
    arrays_by_table = [
        dict(zip(map(str.lower, table.column_names), table.columns, strict=True))
        for table in tables
    ]
    columns = {}
    for lower_name, name in column_names.items():
        arrays = [
            table_arrays.get(lower_name, pa.chunked_array([pa.nulls(len(table))]))
            for table, table_arrays in zip(tables, arrays_by_table, strict=True)
        ]
        types = [array.type for array in arrays if array.type != pa.null()] or [pa.null()]
        if lower_name in RESERVED_COLUMNS or all(dtype == types[0] for dtype in types):
            chunks = [chunk for array in arrays for chunk in array.cast(types[0]).chunks]
            columns[name] = pa.chunked_array(chunks, types[0])
        else:
            values = [value for array in arrays for value in from_arrow_column(array)]
            columns[name] = to_arrow_column(values)
    return pa.table(columns)


def relabel_tokens(directory: Path, pending: Snapshot, sorted_ids: np.ndarray) -> None:
    """Recompute the denormalized `segment` column of tokens and indexes from the current spans."""
    manifest = pending.manifest
    for model in manifest.models:
        changed_ids = [sorted_ids[:0]]
        for token_part in manifest.get_token_parts(model).find_parts(sorted_ids):
            tokens, ids = read_table(pending, token_part.file), to_ids([token_part])
            text_parts = manifest.texts.find_parts(ids)
            texts = pa.concat_tables(
                read_rows(pending, part.file, ids, ["sentence", "text"]) for part in text_parts
            ).sort_by("sentence")
            spans = filter_by_sentence(read_spans(pending, text_parts), ids)
            segments = assign_token_segments(texts, tokens, is_special(tokens["segment"]), spans)
            is_changed = np.asarray(pc.not_equal(segments, tokens["segment"]))
            if is_changed.any():
                changed_ids.append(sort_unique(get_sentence_ids(tokens)[is_changed]))
                tokens = tokens.drop_columns("segment").append_column("segment", segments)
                manifest.update_parts([write_tokens(directory, model, tokens)], [token_part])
        ids = np.sort(np.concatenate(changed_ids))
        for sae_name in [name for name, sae in manifest.saes.items() if sae.model == model]:
            old_shards = manifest.get_shards(sae_name).find_parts(ids)
            new_shards = [rebuild_index(directory, pending, shard) for shard in old_shards]
            manifest.update_parts(new_shards, old_shards)
