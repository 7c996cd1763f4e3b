"""Matches an input's rows to stored sentences, and reports the differences.

A named source is append-only. A streaming merge join on the line number compares it with the
stored rows, so no new row is yielded until every stored row has matched.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from saeml_ingest.inputs.sentences import Sentence
from saeml_ingest.sources.legacy_digests import has_stored_digest, list_candidate_digests
from saeml_ingest.sources.source_state import (
    PartsByDtype,
    SourceRecord,
    StoredRow,
    StoredSources,
    collect_non_null_columns,
    redact_digest,
)
from saeml_schema.errors import SaedbError, format_count, format_list, option
from saeml_schema.format.id_ranges import filter_parts_by_ids
from saeml_schema.format.row_identity import match_rows, normalize_boolean

RowPair = tuple[Sentence | None, StoredRow | None]  # a row of the full outer join

_MAX_DIFF_ROWS = 200_000  # the number of rows that are compared after the first difference
_MAX_DRIFT_SAMPLES = 1000  # the first few values reveal a column that has become text


class KeyedSentence(NamedTuple):
    sentence: Sentence
    key: str
    stored_id: int | None  # the sentence ID, or None for a new sentence


def match_named_source(
    name: str,
    sentences: Iterable[Sentence],
    stored: StoredSources,
    skip_removed: bool,
    is_complete: bool = True,
) -> Iterator[KeyedSentence]:
    """Assign keys, or raise at the first difference. `is_complete` is False for a prefix."""
    record, last_line = stored.build_record(name), stored.get_last_ingested_line(name)
    pairs = _merge_join(sentences, stored.iter_rows(name), stored.float_columns, is_complete)
    drift_detector = _SchemaDriftDetector(stored.parts_by_dtype)
    for sentence, row in pairs:
        if sentence and row:
            drift_detector.record(sentence, row)
            yield KeyedSentence(sentence, row.key, row.sentence_id)
        elif sentence and sentence.line > last_line:
            drift_detector.check(name)
            yield KeyedSentence(sentence, record.build_key(sentence), None)
        elif not (sentence and skip_removed):
            raise _build_diff_error(name, stored, chain([(sentence, row)], pairs), is_complete)


def check_source_unchanged(
    name: str,
    sentences: Iterable[Sentence],
    stored: StoredSources,
    skip_removed: bool,
    is_complete: bool,
) -> None:
    """Read an input up to its first new row, and raise if it differs from the stored source."""
    last_line = stored.get_last_ingested_line(name)
    for entry in match_named_source(name, sentences, stored, skip_removed, is_complete):
        if entry.sentence.line > last_line:
            return


def _merge_join(
    sentences: Iterable[Sentence],
    rows: Iterator[StoredRow],
    float_columns: set[str],
    is_complete: bool,
) -> Iterator[RowPair]:
    """Outer-join on line and digest. Both inputs must be sorted by line."""
    row = next(rows, None)
    for sentence in sentences:
        match = None
        while row and row.line <= sentence.line:
            is_candidate = not match and row.line == sentence.line
            if is_candidate and has_stored_digest(sentence, row, float_columns):
                match = row
            elif row.is_certain:
                yield None, row
            row = next(rows, None)
        yield sentence, match
    if row and is_complete:
        yield from ((None, row) for row in chain([row], rows) if row.is_certain)


class _SchemaDriftDetector:
    """Detects a float or boolean column that has become text, through a new value such as `NA`.

    The stored rows still match, but would read `0.5` for `0.50` and `true` for `TRUE`, unlike new
    rows. Call `record` for each matched row, and `check` before accepting a new row.
    """

    def __init__(self, parts: PartsByDtype) -> None:
        self._parts = parts
        self._lossy_rows: dict[tuple[str, str, str], StoredRow] = {}  # by column, dtype and value

    def record(self, sentence: Sentence, row: StoredRow) -> None:
        if self._parts and len(self._lossy_rows) < _MAX_DRIFT_SAMPLES:
            for column, value in sentence.columns.items():
                if type(value) is str:
                    for dtype in self._parts.get(column.lower(), ()):
                        if _round_trip(value, dtype) != value:
                            self._lossy_rows.setdefault((column, dtype, value), row)

    def check(self, source: str) -> None:
        for (column, dtype, value), row in self._lossy_rows.items():
            if filter_parts_by_ids(self._parts[column.lower()][dtype], np.array([row.sentence_id])):
                raise SaedbError(
                    f"The column {column} of {source} is now text, but was stored as {dtype}s, so "
                    f"{value!r} at line {row.line:,} would read {_round_trip(value, dtype)!r}. "
                    f"Correct the new values, or add {option('replace', True)} to store it as text."
                )
        self._lossy_rows.clear()


def _round_trip(text: str, dtype: str) -> str:
    with suppress(ValueError):
        return normalize_boolean(text) if dtype == "boolean" else repr(float(text))
    return text


class UnnamedSourceMatcher:
    """Matches in-memory rows by digest alone, regardless of their position.

    The n-th occurrence of a row matches its n-th stored duplicate, as in `match_rows`. Here both
    sides are unbounded, so the input is streamed and the stored keys are a compact sorted array.
    """

    def __init__(self, name: str, stored: StoredSources) -> None:
        self._digests, self._keys, self._ids = stored.read_keys_by_digest(name)
        self._column_sets = stored.list_hashed_column_sets(name)
        self._match_counts = np.zeros(len(self._ids), np.int32)  # at each digest's first index
        self._row_count = 0

    def match(self, sentence: Sentence) -> KeyedSentence:
        self._row_count += 1
        key = f"{sentence.digest}-{self._row_count}"
        digests = list_candidate_digests(sentence) if len(self._ids) else []
        redacted_digests = (redact_digest(sentence, columns) for columns in self._column_sets)
        for digest in map(str.encode, chain(digests, redacted_digests)):
            start = int(self._digests.searchsorted(digest))
            stop = int(self._digests.searchsorted(digest, "right"))
            if start < stop and (index := start + self._match_counts[start]) < stop:
                self._match_counts[start] += 1
                return KeyedSentence(sentence, self._keys[index].decode(), int(self._ids[index]))
            while key.encode() in self._keys[start:stop]:  # stored by an earlier ingest
                key += "+"
        return KeyedSentence(sentence, key, None)


def _build_diff_error(
    name: str, stored: StoredSources, pairs: Iterable[RowPair], is_complete: bool
) -> SaedbError:
    """Summarize `pairs`, which starts at the first difference."""
    if conflicts := stored.find_conflicting_records(name):
        return build_ambiguous_source_error(name, conflicts)
    input_only, stored_only, columns = [], [], set[str]()
    for index, (sentence, row) in enumerate(pairs):
        if index > _MAX_DIFF_ROWS:
            is_complete = False
            break
        if sentence:
            columns |= collect_non_null_columns([sentence])
            if not row:
                input_only.append((sentence.digest, sentence.line))
        elif row:
            stored_only.append((row.digest, row.line))
    # Among unmatched rows, an equal digest means a moved row, and an equal line a changed row.
    moves = match_rows(((digest, i) for i, (digest, _) in enumerate(stored_only)), input_only)
    new_lines = {line for _, line in input_only} - set(moves.values())
    missing_lines = [line for index, (_, line) in enumerate(stored_only) if index not in moves]
    changed_count = len(new_lines.intersection(missing_lines))
    counts = {
        "changed": changed_count,
        "moved": len(moves),
        "missing": len(missing_lines) - changed_count,
        "new": len(new_lines) - changed_count,
    }
    changes = {change: count for change, count in counts.items() if count}
    summary = ", ".join(f"{format_count(changes[change], 'row')} {change}" for change in changes)
    hint = f"To keep both, name it with {option('source', 'NAME')}."
    cause = _describe_cause(name, stored, columns)
    if set(changes) == {"new"}:  # the other rows match, so no column is the cause
        cause = (
            f"{_describe_cause(name, stored, set())} To skip rows removed from the store, add "
            f"{option('skip_removed', True)}."
        )
        hint = f"That also restores any removed rows and values. {hint}"
    first_line = min(line for _, line in input_only + stored_only)
    return SaedbError(
        f"{name} differs from the stored source of that name, from line {first_line:,} on: "
        f"{'' if is_complete else 'so far, '}{summary}.{cause} "
        f"To make the store match it, add {option('replace', True)}. {hint}"
    )


def _describe_cause(name: str, stored: StoredSources, input_columns: set[str]) -> str:
    if not (record := next(iter(stored.get_stored_records(name)), None)):
        return ""
    if record.is_redacted:
        return f" Its {option('set')} values were removed, so they no longer identify it."
    if record.settings != stored.settings:
        return f" It was stored with {_format_settings(record)}."
    if new_columns := input_columns - record.columns:
        return f" It has new columns: {format_list(sorted(new_columns))}."
    path_hashes = {record.path_hash, stored.build_record(name).path_hash}
    has_other_path = len(path_hashes) > 1 and all(path_hashes)
    return " The stored source came from another path." if has_other_path else ""


def build_ambiguous_source_error(name: str, conflicts: list[SourceRecord]) -> SaedbError:
    if any(record.is_redacted for record in conflicts):
        return SaedbError(
            f"The store has {name} more than once, with {option('set')} values that were removed, "
            f"and the input matches none of them. Name it with {option('source', 'NAME')}."
        )
    settings = "; with ".join(map(_format_settings, conflicts))
    return SaedbError(
        f"The store has {name} more than once: with {settings}. "
        f"Select one with {option('set')}, or rename the input with {option('source', 'NAME')}."
    )


def _format_settings(record: SourceRecord) -> str:
    pairs = [f"{name}={value}" for name, value in record.settings.items()]
    return f"{option('set')} {format_list(pairs)}" if pairs else f"no {option('set')}"
