"""`annotate`: joins input rows to sentences, and updates their columns and segments."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.read_options import InputSpec, ReadOptions
from saeml_ingest.inputs.rows import Row, find_column
from saeml_ingest.inputs.script_detection import detect_script
from saeml_ingest.inputs.sentences import (
    parse_spans,
    sanitize_column_names,
    to_python_value,
    validate_utf8,
)
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.inputs.type_registry import TypeRegistry
from saeml_query.arguments import Names
from saeml_query.engine.selection import resolve_columns
from saeml_schema.database import quote_identifier
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.column_values import MAX_EXACT_INT, to_text
from saeml_schema.format.manifest_schema import ColumnType
from saeml_schema.format.row_identity import normalize_boolean
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.sentence_edits import EditableSentence
from saeml_schema.write.writer import open_writer

Key = tuple[Any, ...]  # the normalized values of the join columns
TypeMap = defaultdict[str, ColumnType]  # by lowercase column name

_ERASE = object()  # an explicit missing value, such as `n/a`, which unlike an empty one is written


class AnnotationResult(NamedTuple):
    matched: int  # the number of sentences that a row matched
    changed: int  # the number of sentences that were updated
    unmatched_rows: int


def annotate_sentences(
    root: Path, file: InputSpec, on: Names, add_segments: bool, clear: bool, options: ReadOptions
) -> AnnotationResult:
    with open_writer(root) as writer:
        manifest = writer.initial_snapshot.manifest
        if not (on := resolve_columns(manifest, on)):
            raise SaedbError(f"{option('on')} must name the column that joins rows to sentences.")
        types: TypeMap = defaultdict(lambda: "null", sentence="integer", line="integer")
        registry, stored_types = TypeRegistry(options.column_types), get_user_column_types(manifest)
        registry.stored = {
            name.lower(): dtype for name, dtype in stored_types.items() if dtype != "null"
        }
        types |= registry.stored
        requested = {
            name: dtype
            for name, dtype in registry.requested.items()
            if name not in map(str.lower, on)
        }
        retyped = {
            name: dtype for name, dtype in requested.items() if types[name] not in ("null", dtype)
        }
        rows = _read_rows(file, on, types, replace(options, expected_columns=on), registry)
        dropped_segments: set[str] = set()
        replaced_counts = Counter[str]()  # by column

        def edit_sentence(sentence: EditableSentence) -> None:
            previous_segments = {name for name, _, _ in sentence.spans}
            row = rows[matches[sentence.values["sentence"]]]
            previous_values = dict(sentence.values)
            _apply_row(row, sentence, on, types, retyped, add_segments, clear)
            replaced_counts.update(
                sentence.column_names[name]
                for name, value in previous_values.items()
                if value is not None and value is not sentence.values[name] and name not in retyped
            )
            dropped_segments.update(previous_segments - {name for name, _, _ in sentence.spans})

        with writer.transaction() as transaction:
            if not (matches := _match_sentences(transaction.base, rows, on, types)):
                raise SaedbError(
                    f"No row matches a sentence by {option('on', ','.join(on))}. Nothing changed."
                )
            sentence_ids = np.sort(np.fromiter(matches, np.int64))
            changed_count = transaction.edit_sentences(sentence_ids, edit_sentence)
        new_types = get_user_column_types(writer.get_latest_snapshot().manifest) if retyped else {}
    for name, dtype in new_types.items():
        if retyped.get(name.lower(), dtype) != dtype:
            warn(f"The column {name} is {dtype}, since other sentences keep their values.")
    if replaced_counts:
        counts = format_list(f"{count:,} in {name}" for name, count in replaced_counts.items())
        warn(f"Replaced stored values: {counts}.")
    if dropped_segments and not clear:
        names = format_list(sorted(dropped_segments))
        warn(
            f"The new segments replaced {names} in these sentences. To keep both, ingest again "
            f"with {option('replace', True)}, which does not rerun the model, and annotate with "
            f"{option('add_segments', True)}."
        )
    matched_keys = set(matches.values())
    if unmatched_rows := [row.location for key, row in rows.items() if key not in matched_keys]:
        subject = format_count(len(unmatched_rows), "row matches", "rows match")
        warn(f"{subject} no sentence: {format_list(unmatched_rows, 3)}.")
    return AnnotationResult(len(matches), changed_count, len(unmatched_rows))


def _normalize_value(value: Any, dtype: ColumnType) -> Any:
    """Normalize `value` for comparison: 7 equals 7.0 only if `dtype` is numeric."""
    if (text := to_text(to_python_value(value))) is None:
        return None
    if dtype in ("integer", "float"):
        with suppress(ArithmeticError):
            if not (number := Decimal(text)).is_nan():
                return number
    return normalize_boolean(text)


def _read_rows(
    file: InputSpec, on: list[str], types: TypeMap, options: ReadOptions, registry: TypeRegistry
) -> dict[Key, Row]:
    """Return the rows of `file` by join key, with their values in the stored columns' types."""
    registry.missing_value = _ERASE
    registry.retype_hint = f"To convert it, annotate every sentence with {option('column_type')}."
    for name in map(str.lower, on):  # a key of another type is not an error, but matches nothing
        registry.requested[name] = "text" if types[name] in ("null", "json") else types[name]
        registry.stored.setdefault(name, "text")  # `_index_rows` reports a missing key column
        registry.tolerant_columns.add(name)
    sources = list(open_sources([file], replace(options, registry=registry)))
    return registry.read_consistently(
        lambda: _index_rows((row for source in sources for row in source.iter_rows()), on, types),
        all(source.is_repeatable for source in sources),
    )


def _index_rows(rows: Iterable[Row], on: list[str], types: TypeMap) -> dict[Key, Row]:
    rows_by_key: dict[Key, Row] = {}
    for row in rows:
        if row.is_empty:
            continue
        for name in on:
            if find_column(row.values, name) is None:
                raise row.build_error(f"no column {name!r}. Available: {format_list(row.values)}.")
            if to_python_value(validate_utf8(row, row.get(name))) is None:
                raise row.build_error(f"{name} is empty.")
        key = tuple(_normalize_value(row.get(name), types[name.lower()]) for name in on)
        if (first := rows_by_key.setdefault(key, row)).values != row.values:
            raise row.build_error(f"same {format_list(on)} as {first.location}, but other values.")
    return rows_by_key


def _match_sentences(
    snapshot: Snapshot, rows: dict[Key, Row], on: list[str], types: TypeMap
) -> dict[int, Key]:
    """Return the join key of each matched sentence, by sentence ID.

    DuckDB prefilters with a looser comparison, so that Python compares only the candidates.
    """
    key_types, conditions = [types[name.lower()] for name in on], ["true"]
    with snapshot.open_cursor() as cursor:
        for index, (name, dtype) in enumerate(zip(on, key_types, strict=True)):
            if dtype in ("integer", "float"):
                numbers = [float(key[index]) for key in rows if isinstance(key[index], Decimal)]
                values, template = pa.array(numbers, pa.float64()), "{}::DOUBLE"
            elif dtype == "timestamp":
                continue  # DuckDB and Python format timestamps differently
            else:
                values = pa.array([key[index] for key in rows], pa.string())
                template = "lower({}::TEXT)"
            cursor.register(f"keys_{index}", pa.table({"value": values}))
            column_sql, key_sql = template.format(quote_identifier(name)), template.format("value")
            conditions.append(f"{column_sql} IN (SELECT {key_sql} FROM keys_{index})")
        columns, sentences = ", ".join(map(quote_identifier, on)), snapshot.views.select_sentences()
        sql = f"SELECT sentence, {columns} FROM ({sentences}) WHERE {' AND '.join(conditions)}"
        candidates = cursor.execute(sql).fetchall()
    keys = ((row[0], tuple(map(_normalize_value, row[1:], key_types))) for row in candidates)
    return {sentence_id: key for sentence_id, key in keys if key in rows}


def _apply_row(
    row: Row,
    edit: EditableSentence,
    on: list[str],
    types: TypeMap,
    retyped: Container[str],
    add_segments: bool,
    clear: bool,
) -> None:
    def is_update(name: str, value: Any) -> bool:
        """Return whether `value` changes the column `name`. Exported rows repeat stored values."""
        dtype = types[name := name.strip().lower()]
        if to_python_value(value) is None:
            return clear and name != "text"
        if value is _ERASE or name in retyped:
            return True
        stored_value = edit.values.get(name)
        return bool(_normalize_value(value, dtype) != _normalize_value(stored_value, dtype))

    key_columns = {find_column(row.values, name) for name in on}
    updates = {
        name: None if value is _ERASE else validate_utf8(row, to_python_value(value))
        for name, value in row.values.items()
        if name not in key_columns and is_update(name, value)
    }
    if find_column(updates, "text"):
        raise row.build_error(f"cannot change the text of sentence {edit.values['sentence']}.")
    for name, value in zip(sanitize_column_names(tuple(updates)), updates.values(), strict=True):
        if name == "segments":
            spans = parse_spans(row, value, len(edit.values["text"]))
            edit.spans = list(dict.fromkeys([*edit.spans, *spans])) if add_segments else spans
        elif name == "script" and value is None:  # script is never null
            edit.set_value(name, detect_script(edit.values["text"]))
        else:
            edit.set_value(
                name, _cast_value(value, "null" if name.lower() in retyped else types[name.lower()])
            )


def _cast_value(value: object, stored_dtype: ColumnType) -> object:
    """Convert `value` so that the column keeps `stored_dtype`: pandas writes 9 as 9.0."""
    if stored_dtype == "integer" and isinstance(value, float) and value.is_integer():
        return int(value) if abs(value) <= MAX_EXACT_INT else value
    return to_text(value) if stored_dtype == "text" else value
