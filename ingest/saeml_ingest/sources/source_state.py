"""The `sources` side table, and an index of each input's stored sentences.

A name may be stored with several `--set` values, as `dev.txt` with `language=hr` and `language=bs`.
Each combination has a record, and its sentences' keys end in a tag that hashes those values, so
annotating the columns does not affect matching. A stored sentence belongs to an input if it has the
input's name and no conflicting `--set` value. Sentences from format 1 or `Store.append` have no
tag, so their column values are compared instead.

A record whose `--set` values were erased is *redacted*. It conflicts with no input, so if a name
has several, the input's first rows select one.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.sentences import Sentence, sanitize_column_names, to_python_value
from saeml_ingest.sources.source_names import PathHashesBySource, ResolvedInput, hash_source_path
from saeml_schema.database import Connection, quote_identifier
from saeml_schema.errors import DamagedStoreError
from saeml_schema.format.column_types import find_common_type
from saeml_schema.format.manifest_schema import TextPart
from saeml_schema.format.row_identity import (
    DIGEST_LENGTH,
    KEY_DIGEST_SQL,
    KEY_TAG_SQL,
    REDACTION_MARK,
    VARIANT_SETTING,
    Settings,
    compute_redacted_digest,
    compute_settings_tag,
    get_digest,
    get_hashed_columns,
    normalize_value,
)
from saeml_schema.format.table_schemas import KEY_COLUMN, get_side_table_schema
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.append import find_source_parts

_SELECTION_ROWS = 1000  # the input rows that select among redacted records
PartsByDtype = dict[str, dict[str, list[TextPart]]]  # lowercase column -> float or boolean -> parts


class _RecordDetails(msgspec.Struct):
    columns: list[str] = []
    last_line: int = 0
    file_signature: str | None = msgspec.field(default=None, name="stamp")


@dataclass
class SourceRecord:
    """A row of the `sources` table: one name with one combination of `--set` values."""

    name: str
    settings: Settings
    path_hash: str = ""  # see `hash_source_path`
    columns: set[str] = field(default_factory=set)  # input columns; the others are annotations
    last_line: int = 0  # as of the last completed ingest
    file_signature: str | None = None  # see `InputReader.file_signature`

    @cached_property
    def tag(self) -> str:
        return compute_settings_tag(self.settings)

    @property
    def is_redacted(self) -> bool:
        return VARIANT_SETTING in self.settings

    def build_key(self, sentence: Sentence) -> str:
        return f"{sentence.digest}-{sentence.line}-{self.tag}"

    def update(self, sentences: list[Sentence]) -> None:
        self.columns |= collect_non_null_columns(sentences)
        self.last_line = max(self.last_line, sentences[-1].line)


class StoredRow(NamedTuple):
    line: int
    key: str
    sentence_id: int
    # False for an untagged row whose columns conflict with the settings. It still belongs to the
    # input if its digest matches, since the columns may have been annotated.
    is_certain: bool

    @property
    def digest(self) -> str:
        return get_digest(self.key)

    @property
    def is_tagged(self) -> bool:
        return self.key.count("-") == 2


def normalize_settings(values: Mapping[str, Any]) -> Settings:
    pairs = zip(sanitize_column_names(tuple(values)), values.values(), strict=True)
    settings = {name.lower(): normalize_value(to_python_value(value)) for name, value in pairs}
    return {name: value for name, value in sorted(settings.items()) if value}


def has_conflicting_settings(settings: Settings, other: Settings) -> bool:
    return any(other.get(name, value) != value for name, value in settings.items())


def redact_digest(sentence: Sentence, hashed_columns: frozenset[str]) -> str:
    """Return the digest of `sentence` in a key that hashes only `hashed_columns`."""
    columns = sentence.columns | {"language": sentence.language}
    source, text, spans = sentence.source, sentence.text, sentence.spans
    return compute_redacted_digest(source, text, columns, spans, hashed_columns)


def sort_column_sets(digests: Iterable[str]) -> list[frozenset[str]]:
    """Return the distinct column sets of the redacted `digests`, the strictest first."""
    column_sets = {columns for columns in map(get_hashed_columns, digests) if columns is not None}
    return sorted(column_sets, key=lambda columns: (-len(columns), sorted(columns)))


def collect_non_null_columns(sentences: Iterable[Sentence]) -> set[str]:
    names: set[str] = set()
    for sentence in sentences:
        names.update(name for name, value in sentence.columns.items() if value is not None)
        if sentence.language:
            names.add("language")
        if sentence.spans:
            names.add("segments")
    return {name.lower() for name in names}


def read_source_records(snapshot: Snapshot) -> list[SourceRecord]:
    with snapshot.open_cursor() as cursor:
        table = snapshot.views.select_side_table("sources")
        rows = cursor.execute(f"SELECT source, settings, path, details FROM ({table})").fetchall()
    records = []
    for name, settings, path_hash, details in rows:
        try:
            settings = msgspec.json.decode(settings, type=Settings)
            details = msgspec.json.decode(details, type=_RecordDetails)
        except (msgspec.DecodeError, TypeError) as error:
            raise DamagedStoreError(f"The source record of {name} is damaged: {error}.") from None
        record = SourceRecord(name, settings, path_hash or "", set(details.columns))
        record.last_line, record.file_signature = details.last_line, details.file_signature
        records.append(record)
    return records


def build_source_table(records: Iterable[SourceRecord]) -> pa.Table:
    rows = []
    for record in records:
        details = _RecordDetails(sorted(record.columns), record.last_line, record.file_signature)
        row = {"source": record.name, "path": record.path_hash}
        row["settings"] = json.dumps(record.settings, ensure_ascii=False)
        row["details"] = msgspec.json.encode(details).decode()
        rows.append(row)
    return pa.Table.from_pylist(rows, get_side_table_schema("sources"))


def read_path_hashes(snapshot: Snapshot) -> PathHashesBySource:
    """Return the recorded path hashes of each source that has sentences."""
    hashes: dict[str, set[str]] = {name: set() for name in snapshot.get_value_counts("source")}
    for record in read_source_records(snapshot):
        if record.name in hashes and record.path_hash:
            hashes[record.name].add(record.path_hash)
    return hashes


class StoredSources:
    """The keys of the inputs' stored sentences at one commit, indexed in a DuckDB table."""

    def __init__(
        self,
        db: Connection,
        snapshot: Snapshot,
        inputs: list[ResolvedInput],
        settings: Settings,
        first_rows: Mapping[str, Callable[[], Iterable[Sentence]]],
    ) -> None:
        self._first_rows = first_rows  # by input name
        self._db, self._inputs, self.settings = db, inputs, settings
        self.commit = snapshot.manifest.commit
        self._path_hashes = {name: hash_source_path(source) for name, source in inputs}
        self._source_ids = {name: source_id for source_id, name in enumerate(self._path_hashes)}
        layouts = snapshot.manifest.texts.stats.layouts
        types = {(name.lower(), dtype) for _, layout in layouts for name, dtype in layout.items()}
        self.float_columns = {name for name, dtype in types if dtype in ("float", "whole_float")}
        parts = list(find_source_parts(snapshot, self._source_ids))
        self.parts_by_dtype: PartsByDtype = defaultdict(lambda: defaultdict(list))
        for part in parts:
            for name, column_type in part.columns.items():
                if (dtype := find_common_type([column_type])) in ("float", "boolean"):
                    self.parts_by_dtype[name.lower()][dtype].append(part)

        source_ids = {
            "source": list(self._source_ids),
            "source_id": list(self._source_ids.values()),
        }
        db.register("source_ids", pa.table(source_ids))
        # Sorted, so that one source's rows are read in order without scanning the others.
        db.execute(f"""
            CREATE OR REPLACE TABLE stored AS
            SELECT source_id, line, {KEY_COLUMN} AS key, sentence, true AS is_certain,
                {KEY_DIGEST_SQL} AS digest, {KEY_TAG_SQL} AS tag
            FROM ({snapshot.views.select_keys(parts)}) JOIN source_ids USING (source)
            ORDER BY source_id, line, sentence""")
        self._records = self._drop_conflicting_rows(read_source_records(snapshot))
        if settings:
            columns = {"language", "script", *(name for name, _ in types)}
            self._mark_uncertain_rows(snapshot.views.select_sentences(parts), columns)
        sql = "SELECT source_id, coalesce(max(line) FILTER (is_certain), 0) FROM stored GROUP BY 1"
        self._last_lines = dict(db.execute(sql).fetchall())

    def _drop_conflicting_rows(self, records: list[SourceRecord]) -> dict[str, list[SourceRecord]]:
        """Delete the rows whose tag has conflicting settings. Return the remaining records."""
        tags = set(self._db.execute("SELECT DISTINCT source_id, tag FROM stored").fetchall())
        compatible_records, conflicting_tags = defaultdict(list), []
        for record in records:
            if (source_id := self._source_ids.get(record.name), record.tag) in tags:
                if has_conflicting_settings(record.settings, self.settings):
                    conflicting_tags.append(f"{source_id}-{record.tag}")
                else:
                    compatible_records[record.name].append(record)
        for name, candidates in compatible_records.items():
            compatible_records[name] = selected = self._select_records(name, candidates)
            rejected = (record for record in candidates if record not in selected)
            conflicting_tags += [f"{self._source_ids[name]}-{record.tag}" for record in rejected]
        sql = "DELETE FROM stored WHERE source_id || '-' || tag IN (SELECT unnest(?::VARCHAR[]))"
        self._db.execute(sql, [conflicting_tags])
        return compatible_records

    def _select_records(self, name: str, records: list[SourceRecord]) -> list[SourceRecord]:
        """Drop the redacted `records` that belong to another input of the same name."""
        intact = [record for record in records if not record.is_redacted]
        redacted = {record.tag: record for record in records if record.is_redacted}
        if any(record.settings == self.settings for record in intact):
            return intact
        if len(redacted) < 2:
            return records
        column_sets = self.list_hashed_column_sets(name)
        first_rows = islice(self._first_rows[name](), _SELECTION_ROWS)
        digests = [
            (digest, row.line)
            for row in first_rows
            for digest in (row.digest, *(redact_digest(row, columns) for columns in column_sets))
        ]
        # Unchanged rows decide, and moved rows break a tie.
        sql = """
            SELECT tag FROM stored WHERE source_id = ? AND tag IN (SELECT unnest(?::VARCHAR[]))
                AND digest IN (SELECT unnest(?::VARCHAR[]))
            GROUP BY tag ORDER BY count_if(digest || line IN (SELECT unnest(?::VARCHAR[]))) DESC,
                count(*) DESC, min(sentence)"""
        parameters = [self._source_ids[name], [*redacted], [digest for digest, _ in digests]]
        parameters.append([f"{digest}{line}" for digest, line in digests])
        best = self._db.execute(sql, parameters).fetchone()
        return [*intact, redacted[best[0]]] if best else records

    def list_hashed_column_sets(self, name: str) -> list[frozenset[str]]:
        """Return the distinct column sets of the source's redacted keys, strictest first."""
        rows = self._db.execute(f"""
            SELECT DISTINCT digest[{DIGEST_LENGTH + 1}:] FROM stored
            WHERE source_id = {self._source_ids[name]} AND contains(digest, '{REDACTION_MARK}')
        """).fetchall()
        return sort_column_sets(suffix for (suffix,) in rows)

    def _mark_uncertain_rows(self, sentences_sql: str, columns: set[str]) -> None:
        """Clear `is_certain` for the untagged rows whose column values differ from `settings`.

        If a source has no row with equal values, its rows without a conflict stay certain.
        """
        db, names = self._db, [name for name in self.settings if name in columns]
        if not names or not db.execute("FROM stored WHERE tag = '' LIMIT 1").fetchall():
            return
        values_sql = ", ".join(f"{quote_identifier(name)}::VARCHAR" for name in names)
        db.execute(f"""
            CREATE OR REPLACE TABLE untagged AS SELECT source_id, sentence, settings
            FROM (SELECT sentence, [{values_sql}] AS settings FROM ({sentences_sql}))
            JOIN stored USING (sentence) WHERE tag = ''""")
        exact_rows: dict[int, list[object]] = defaultdict(list)
        compatible_rows: dict[int, list[object]] = defaultdict(list)
        rows = db.execute("SELECT DISTINCT source_id, settings FROM untagged").fetchall()
        for source_id, values in rows:
            pairs = zip(names, map(normalize_value, values), strict=True)
            settings = {name: value for name, value in pairs if value}
            if not has_conflicting_settings(settings, self.settings):
                matches = exact_rows if settings == self.settings else compatible_rows
                matches[source_id].append({"source_id": source_id, "settings": values})
        certain_rows = [row for group in (compatible_rows | exact_rows).values() for row in group]
        schema = pa.schema({"source_id": pa.int64(), "settings": pa.list_(pa.string())})
        db.register("certain", pa.Table.from_pylist(certain_rows, schema))
        db.execute("""
            UPDATE stored SET is_certain = false WHERE sentence IN (
                SELECT sentence FROM untagged ANTI JOIN certain USING (source_id, settings))""")
        # A redacted digest may match under any settings, so it only fills a gap in certain rows.
        db.execute(f"""
            DELETE FROM stored WHERE sentence IN (
                SELECT sentence FROM stored
                QUALIFY NOT is_certain AND contains(digest, '{REDACTION_MARK}') AND (
                    bool_or(is_certain) OVER (PARTITION BY source_id, line)
                    OR NOT bool_or(is_certain) OVER (PARTITION BY source_id)))""")

    def reload(self, snapshot: Snapshot) -> "StoredSources":
        """Index `snapshot` in the same database, which invalidates this object."""
        return StoredSources(self._db, snapshot, self._inputs, self.settings, self._first_rows)

    def contains(self, name: str) -> bool:
        return self._source_ids[name] in self._last_lines

    def get_stored_records(self, name: str) -> list[SourceRecord]:
        """Return the records of the source's stored sentences. Untagged sentences have none."""
        return self._records.get(name, [])

    def find_conflicting_records(self, name: str) -> list[SourceRecord]:
        """Return the source's records if any two conflict, which makes the input ambiguous."""
        records = self.get_stored_records(name)
        pairs = combinations((record.settings for record in records), 2)
        return records if any(has_conflicting_settings(*pair) for pair in pairs) else []

    def get_last_ingested_line(self, name: str) -> int:
        """Return the last line that was stored, even if its sentence has since been removed."""
        recorded_lines = (record.last_line for record in self.get_stored_records(name))
        return max([self.get_last_stored_line(name), *recorded_lines])

    def get_last_stored_line(self, name: str) -> int:
        return int(self._last_lines.get(self._source_ids[name], 0))

    def build_record(self, name: str, reset: bool = False) -> SourceRecord:
        """Build the input's record. Unless `reset`, it extends the stored records."""
        record = SourceRecord(name, self.settings, self._path_hashes[name])
        for previous in () if reset else self.get_stored_records(name):
            if previous.is_redacted:  # so that the erased values are not recorded again
                record.settings = previous.settings
            record.columns |= previous.columns
            record.last_line = max(record.last_line, previous.last_line)
        return record

    def iter_rows(self, name: str) -> Iterator[StoredRow]:
        """Yield the source's rows in line order."""
        if self.contains(name):
            sql = "SELECT line, key, sentence, is_certain FROM stored"
            with self._db.cursor() as cursor:
                cursor.execute(f"{sql} WHERE source_id = {self._source_ids[name]}")
                while rows := cursor.fetchmany(2048):  # DuckDB's vector size
                    yield from map(StoredRow._make, rows)

    def read_keys_by_digest(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the digests and keys, as bytes, and the sentence IDs. Sort by digest and ID."""
        columns = self._db.execute(f"""
            SELECT digest, key, sentence FROM stored WHERE source_id = {self._source_ids[name]}
            ORDER BY digest, sentence""").fetchnumpy()
        return columns["digest"].astype("S"), columns["key"].astype("S"), columns["sentence"]
