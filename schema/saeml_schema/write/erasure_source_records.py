"""Erases from the `sources` table, and from the keys' tags, what no stored sentence holds.

A record is deleted with its last sentence. A `--set` value that none of its sentences has any more
is replaced by a variant number, which keeps the record apart from the others of its name. The tag
hashes the settings, so it is then replaced in every key.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.id_ranges import to_ids
from saeml_schema.format.row_identity import (
    SPANS_COLUMN,
    VARIANT_SETTING,
    Settings,
    compute_settings_tag,
    normalize_value,
)
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.append import find_source_parts
from saeml_schema.write.erasure_row_keys import rewrite_keys
from saeml_schema.write.erasure_text_loss import iter_sentence_tables, normalize_column
from saeml_schema.write.side_tables import write_side_table

_TAG_PATTERN = r"^[^-]*-[^-]*-(?P<tag>[^-]*)$"


@dataclass
class _Record:
    row: dict[str, Any]
    settings: Settings
    unheld_settings: set[str]  # the names whose value was not yet found in a sentence
    first_id: int | None = None  # of the record's sentences; None until one is found

    @property
    def is_intact(self) -> bool:
        return self.first_id is not None and not self.unheld_settings


def read_input_columns(snapshot: Snapshot) -> dict[str, set[str]]:
    """Return the lower-case names of the columns that each named source had in its input."""
    columns = defaultdict(set)
    for row in read_side_table(snapshot, "sources").to_pylist():
        columns[row["source"]].update(_parse_object(row["details"], Any).get("columns", ()))
    return columns


def read_settings(snapshot: Snapshot) -> list[tuple[str, Settings]]:
    """Return the source name and the `--set` values of each record."""
    rows = read_side_table(snapshot, "sources").to_pylist()
    return [(row["source"], _parse_object(row["settings"], str)) for row in rows]


def erase_source_records(
    directory: Path,
    pending: Snapshot,
    edited_sources: Collection[str],
    checked_sources: Collection[str],
) -> int:
    """Update the records of `edited_sources`. Return the number of deleted records.

    A record of `checked_sources` is only deleted if it has no sentences. The other records are left
    alone, since a running ingest commits its record before its sentences.
    """
    table = read_side_table(pending, "sources")
    records, records_by_source = [], defaultdict(list)
    for row in table.to_pylist():
        settings = _parse_object(row["settings"], str)
        is_edited = row["source"] in edited_sources
        names = settings.keys() - {VARIANT_SETTING} if is_edited else set()
        records.append(record := _Record(row, settings, names))
        if is_edited or row["source"] in checked_sources:
            records_by_source[row["source"]].append(record)
    _scan_sentences(pending, records_by_source)

    columns = {"language", SPANS_COLUMN, *map(str.lower, get_user_column_types(pending.manifest))}
    rows, new_tags = [], {}
    for record in records:
        row = record.row
        if row["source"] in records_by_source and record.first_id is None:
            continue
        if row["source"] in edited_sources and (details := _parse_object(row["details"], Any)):
            details["columns"] = [name for name in details.get("columns", ()) if name in columns]
            details["stamp"] = None  # has the size of the file
            row["details"] = msgspec.json.encode(details).decode()
        if record.unheld_settings:
            old_tag = compute_settings_tag(record.settings)
            record.settings = _build_variant(record, records_by_source[row["source"]])
            new_tags[row["source"], old_tag] = compute_settings_tag(record.settings)
            row["settings"] = json.dumps(record.settings, ensure_ascii=False)
        rows.append(row)
    if not (new_table := pa.Table.from_pylist(rows, table.schema)).equals(table):
        write_side_table(directory, pending.manifest, "sources", new_table, [""])

    def replace_tag(_: int, source: str, key: str) -> str:
        prefix, _separator, tag = key.rpartition("-")
        return f"{prefix}-{new_tags[source, tag]}" if (source, tag) in new_tags else key

    if new_tags:
        for part in list(find_source_parts(pending, {source for source, _ in new_tags})):
            rewrite_keys(directory, pending, part, replace_tag)
    return len(table) - len(rows)


def _scan_sentences(snapshot: Snapshot, records_by_source: dict[str, list[_Record]]) -> None:
    """Set `first_id` and `unheld_settings`. Untagged sentences count for every record."""
    unresolved = dict(records_by_source)
    for part in find_source_parts(snapshot, unresolved):  # which sees `unresolved` shrink
        if not unresolved:
            return
        sources = [name for name in part.value_counts.source or unresolved if name in unresolved]
        names = {name for key in sources for row in unresolved[key] for name in row.unheld_settings}
        [rows] = iter_sentence_tables(snapshot, to_ids([part]), KEY_COLUMN, "source", *names)
        tags = pc.struct_field(pc.extract_regex(rows[KEY_COLUMN], _TAG_PATTERN), "tag")
        for source in unresolved.keys() & rows["source"].unique().to_pylist():
            for record in unresolved[source]:
                has_tag = pc.equal(tags, compute_settings_tag(record.settings)).fill_null(True)
                matches = rows.filter(pc.and_(pc.equal(rows["source"], source), has_tag))
                if len(matches) and record.first_id is None:
                    record.first_id = matches["sentence"][0].as_py()
                record.unheld_settings = {
                    name
                    for name in record.unheld_settings
                    if not _has_value(matches[name], record.settings[name])
                }
            if all(record.is_intact for record in unresolved[source]):
                del unresolved[source]


def _has_value(column: pa.ChunkedArray, text: str) -> bool:
    if pa.types.is_floating(column.type):
        with suppress(ValueError):
            text = normalize_value(float(text))  # a setting keeps its spelling, such as 9.50
    return text in normalize_column(column)


def _build_variant(record: _Record, siblings: list[_Record]) -> Settings:
    """Return the settings that remain, and a variant number that is unique among `siblings`."""
    settings = record.settings
    used_numbers = {sibling.settings.get(VARIANT_SETTING) for sibling in siblings}
    number = record.first_id or 0
    while str(number) in used_numbers:
        number += 1
    kept_settings = {name: settings[name] for name in settings.keys() - record.unheld_settings}
    return dict(sorted(({VARIANT_SETTING: str(number)} | kept_settings).items()))


def _parse_object(text: str | None, value_type: Any) -> dict[str, Any]:
    """Parse a JSON object. A damaged record must not block a deletion, and reads as empty."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text or "", type=dict[str, value_type])
    return {}
