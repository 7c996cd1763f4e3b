"""Plans the changes with which `--replace` makes a stored source match its input.

An input row reuses a stored sentence with the same text, including its ID, tokens and activations.
The sentence takes the row's line, columns and segments, and keeps its annotations. Unmatched rows
are new, and unmatched stored sentences are removed.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from saeml_ingest.inputs.sentences import Sentence
from saeml_ingest.sources.legacy_digests import has_stored_digest
from saeml_ingest.sources.source_diff import KeyedSentence
from saeml_ingest.sources.source_state import (
    SourceRecord,
    StoredRow,
    StoredSources,
    collect_non_null_columns,
)
from saeml_schema.format.column_values import RESERVED_COLUMNS, infer_value_type
from saeml_schema.format.row_identity import get_hashed_columns, match_rows, normalize_value
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.sentence_edits import read_editable_sentences

StoredSentences = list[tuple[Sentence, StoredRow]]  # with their annotations, in line order
# The join key of each pass, strictest first. Later passes require `StoredRow.is_certain`.
_MATCH_KEYS: tuple[Callable[[Sentence], Hashable], ...] = (
    lambda sentence: (sentence.text, sentence.digest, sentence.line),
    lambda sentence: (sentence.text, sentence.digest),
    lambda sentence: (sentence.text, sentence.line),
    lambda sentence: sentence.text,
)


class ReplacePlan(NamedTuple):
    updated_rows: list[KeyedSentence]  # the reused sentences that must be rewritten
    corrected_count: int  # the `updated_rows` that differ in more than their key or dtypes
    removed_ids: list[int]
    missing_counts: dict[str, int]  # the number of new texts, for each SAE that the source had
    base_fingerprint: str  # of the stored source, to detect a concurrent change


def plan_replace(
    snapshot: Snapshot,
    stored: StoredSources,
    record: SourceRecord,
    sentences: list[Sentence],
    compare_tokens: Callable[[list[Sentence], np.ndarray], list[bool]],
) -> tuple[list[KeyedSentence], ReplacePlan]:
    """Return `sentences` with their keys, and the changes to the stored sentences."""
    old_rows = read_stored_sentences(snapshot, stored, record.name)
    matches = _match_sentences(sentences, _restore_digests(sentences, old_rows))
    # Different token IDs or roles may give the same text, so compare their tokens.
    if unverified_indices := [
        index
        for index, old_index in matches.items()
        if sentences[index].digest != old_rows[old_index][1].digest
        and (sentences[index].conversation or sentences[index].token_ids is not None)
    ]:
        ids = np.array([old_rows[matches[index]][1].sentence_id for index in unverified_indices])
        are_equal = compare_tokens([sentences[index] for index in unverified_indices], ids)
        for index in compress(unverified_indices, np.logical_not(are_equal)):
            del matches[index]

    # Untagged rows have no `SourceRecord`, but a row that matches its digest has no annotations.
    input_columns = collect_non_null_columns(
        sentence
        for sentence, row in old_rows
        if row.is_certain and not row.is_tagged and get_hashed_columns(row.key) is None
        if has_stored_digest(sentence._replace(digest=""), row, stored.float_columns)
    ).union(record.columns, stored.build_record(record.name).columns)
    entries, updated_rows, corrected_count = [], [], 0
    for index, sentence in enumerate(sentences):
        if index not in matches:
            entries.append(KeyedSentence(sentence, record.build_key(sentence), None))
            continue
        previous, row = old_rows[matches[index]]
        entries.append(KeyedSentence(sentence, row.key, row.sentence_id))
        updated = _merge_annotations(sentence, previous, input_columns)
        is_corrected = _normalize_metadata(updated) != _normalize_metadata(previous)
        corrected_count += is_corrected
        key = record.build_key(updated)
        # Correcting one value may change its entire column from text to numbers.
        if is_corrected or key != row.key or _infer_dtypes(updated) != _infer_dtypes(previous):
            updated_rows.append(KeyedSentence(updated, key, row.sentence_id))

    reused_ids = {old_rows[old_index][1].sentence_id for old_index in matches.values()}
    certain_ids = [row.sentence_id for _, row in old_rows if row.is_certain]
    removed_ids = [sentence_id for sentence_id in certain_ids if sentence_id not in reused_ids]
    ids, manifest = np.array([*reused_ids, *removed_ids], np.int64), snapshot.manifest
    sae_names = [name for name in manifest.saes if manifest.get_shards(name).contains(ids).any()]
    missing_counts = dict.fromkeys(sae_names, len(sentences) - len(reused_ids))
    fingerprint = compute_source_fingerprint(old_rows)
    plan = ReplacePlan(updated_rows, corrected_count, removed_ids, missing_counts, fingerprint)
    return entries, plan


def read_stored_sentences(snapshot: Snapshot, stored: StoredSources, name: str) -> StoredSentences:
    rows = {row.sentence_id: row for row in stored.iter_rows(name)}
    ids, sentences = np.sort(np.fromiter(rows, np.int64)), {}
    for part in snapshot.manifest.texts.find_parts(ids):
        for editable in read_editable_sentences(snapshot, part, ids):
            values, row = editable.values, rows[editable.values["sentence"]]
            columns = {
                editable.column_names[column]: value
                for column, value in values.items()
                if column not in RESERVED_COLUMNS and value is not None
            }
            fields = (values[field] for field in ("text", "language", "script", "source", "line"))
            sentences[row.sentence_id] = Sentence(*fields, columns, editable.spans, row.digest)  # type: ignore[call-arg]
    return [(sentences[row_id], row) for row_id, row in rows.items() if row_id in sentences]


def compute_source_fingerprint(sentences: StoredSentences) -> str:
    """Return a hash that changes whenever a sentence is added, removed or annotated."""
    digest = hashlib.sha256()
    for sentence, row in sentences:
        digest.update(repr((row.sentence_id, row.key, _normalize_metadata(sentence))).encode())
    return digest.hexdigest()


def _restore_digests(sentences: list[Sentence], stored: StoredSentences) -> StoredSentences:
    """Give each redacted row the digest of the input row at its line, if the two match."""
    by_line = {sentence.line: sentence for sentence in sentences}
    return [
        (old._replace(digest=new.digest), row)
        if get_hashed_columns(row.key) is not None
        and (new := by_line.get(row.line))
        and has_stored_digest(new, row, ())
        else (old, row)
        for old, row in stored
    ]


def _match_sentences(sentences: list[Sentence], stored: StoredSentences) -> dict[int, int]:
    """Map each index in `sentences` that reuses a stored sentence to its index in `stored`."""
    matches: dict[int, int] = {}
    for key_index, get_key in enumerate(_MATCH_KEYS):
        used_indices = set(matches.values())
        input_rows = ((get_key(row), i) for i, row in enumerate(sentences) if i not in matches)
        stored_rows = (
            (get_key(sentence), i)
            for i, (sentence, row) in enumerate(stored)
            if i not in used_indices and (row.is_certain or key_index == 0)
        )
        matches |= match_rows(input_rows, stored_rows)
    return matches


def _merge_annotations(new: Sentence, old: Sentence, input_columns: set[str]) -> Sentence:
    """Copy to `new` each column of `old` that is not in `input_columns`, including segments."""
    annotations = {
        name: value for name, value in old.columns.items() if name.lower() not in input_columns
    }
    annotated = set(map(str.lower, annotations))
    columns = {name: value for name, value in new.columns.items() if name.lower() not in annotated}
    language = new.language if "language" in input_columns else old.language
    spans = new.spans if "segments" in input_columns else old.spans
    return new._replace(columns=columns | annotations, language=language, spans=spans)


def _iter_non_null_values(sentence: Sentence) -> Iterator[tuple[str, Any]]:
    return ((name.lower(), value) for name, value in sentence.columns.items() if value is not None)


def _normalize_metadata(sentence: Sentence) -> tuple[Any, ...]:
    values = [(name, normalize_value(value)) for name, value in _iter_non_null_values(sentence)]
    return sentence.line, sentence.language, sentence.script, sorted(values), sentence.spans


def _infer_dtypes(sentence: Sentence) -> dict[str, str]:
    return {name: infer_value_type(value) for name, value in _iter_non_null_values(sentence)}
