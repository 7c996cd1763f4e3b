"""Row-by-row edits of the columns and spans of stored sentences."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from saeml_schema.format.column_values import from_arrow_column, to_arrow_column, to_text
from saeml_schema.format.manifest_schema import TextPart
from saeml_schema.format.spans import Span, build_span_table
from saeml_schema.read.parquet_reader import filter_by_sentence, read_rows, read_spans
from saeml_schema.read.snapshot import Snapshot


@dataclass
class EditableSentence:
    """A mutable copy of a stored sentence. As in SQL, column names are case-insensitive."""

    values: dict[str, Any]  # by lower-case name
    spans: list[Span]
    column_names: dict[str, str] = field(compare=False)  # by lower-case name; shared within a part

    def set_value(self, name: str, value: Any) -> None:
        if value is not None or name.lower() in self.values:
            self.values[name.lower()] = value
            self.column_names.setdefault(name.lower(), name)


def read_editable_sentences(
    snapshot: Snapshot, part: TextPart, sorted_ids: np.ndarray
) -> list[EditableSentence]:
    """Read the sentences of `part` that are in `sorted_ids`."""
    table = read_rows(snapshot, part.file, sorted_ids)
    span_table = filter_by_sentence(read_spans(snapshot, [part]), sorted_ids)
    spans: dict[int, list[Span]] = {}
    for sentence_id, segment, start, stop in zip(*span_table.to_pydict().values(), strict=True):
        spans.setdefault(sentence_id, []).append((segment, start, stop))
    names = {name.lower(): name for name in table.column_names}
    return [
        EditableSentence(dict(zip(names, row, strict=True)), spans.get(row[0], []), names)
        for row in zip(*map(from_arrow_column, table.columns), strict=True)
    ]


def apply_edits(
    sentences: list[EditableSentence], edit: Callable[[EditableSentence], None]
) -> tuple[pa.Table, pa.Table] | None:
    """Return the new rows and spans of the `sentences` that `edit` changes, if there are any."""
    changed_sentences = []
    for sentence in sentences:
        original = EditableSentence(dict(sentence.values), list(sentence.spans), {})
        edit(sentence)
        if sentence != original:
            changed_sentences.append(sentence)
    if not changed_sentences:
        return None
    columns = {}
    for lower_name, name in changed_sentences[0].column_names.items():
        values = [sentence.values.get(lower_name) for sentence in changed_sentences]
        if name in ("language", "script"):
            columns[name] = pa.array(map(to_text, values), pa.string())
        else:
            columns[name] = to_arrow_column(values)
    spans = {sentence.values["sentence"]: sentence.spans for sentence in changed_sentences}
    return pa.table(columns), build_span_table(spans)
