"""Compares the texts of two manifests, to find the sentences, cells and spans that were lost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from saeml_schema.format.column_values import from_arrow_column
from saeml_schema.format.id_ranges import filter_ids_in_part, sort_unique, to_ids
from saeml_schema.format.manifest_schema import TextPart
from saeml_schema.format.row_identity import SPANS_COLUMN, normalize_value
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.read.parquet_reader import filter_by_sentence, read_rows, read_spans
from saeml_schema.read.snapshot import Snapshot

NO_IDS = np.zeros(0, np.int64)
_IDENTITY_COLUMNS = ("sentence", KEY_COLUMN, "text", "source", "line")


@dataclass(frozen=True)
class TextLoss:
    deleted_ids: np.ndarray
    # By lower-case column name or `SPANS_COLUMN`: the kept sentences that lost a value or a span.
    changed_ids: dict[str, np.ndarray]
    # By lower-case column name: the kept sentences whose part lost the column, even if it was NULL.
    dropped_ids: dict[str, np.ndarray]

    def __bool__(self) -> bool:
        return bool(len(self.deleted_ids) or self.changed_ids or self.dropped_ids)

    def list_edited_ids(self) -> np.ndarray:
        return sort_unique(NO_IDS, *self.changed_ids.values(), *self.dropped_ids.values())


def find_text_loss(base: Snapshot, pending: Snapshot) -> TextLoss:
    """Read only the parts that `pending` replaced, so that an append reads no file."""
    old_tree, new_tree = base.manifest.texts, pending.manifest.texts
    _, old_parts = old_tree.find_entries_not_in(new_tree)
    old_ids = np.sort(to_ids(old_parts)) if old_parts else NO_IDS
    is_kept = new_tree.contains(old_ids)
    kept_ids = old_ids[is_kept]
    changed_ids, dropped_ids = defaultdict(list), defaultdict(list)
    for new_part in new_tree.find_parts(kept_ids):
        new_ids = filter_ids_in_part(new_part, kept_ids)
        new_rows, new_spans = (
            _read_cells(pending, new_part, new_ids),
            read_spans(pending, [new_part]),
        )
        for old_part in old_tree.find_parts(new_ids):
            ids = filter_ids_in_part(old_part, new_ids)
            new_cells = _index_cells(filter_by_sentence(new_rows, ids))
            for name, old_values in _index_cells(_read_cells(base, old_part, ids)).items():
                if name not in new_cells:
                    dropped_ids[name].append(ids)
                if (is_lost := _mark_lost_values(old_values, new_cells.get(name))).any():
                    changed_ids[name].append(ids[is_lost])
            old_spans = filter_by_sentence(read_spans(base, [old_part]), ids)
            spans = filter_by_sentence(new_spans, ids)
            if not old_spans.equals(spans) and (lost := _to_tuples(old_spans) - _to_tuples(spans)):
                changed_ids[SPANS_COLUMN].append(np.array([span[0] for span in lost]))
    return TextLoss(
        old_ids[~is_kept],
        {name: sort_unique(*arrays) for name, arrays in changed_ids.items()},
        {name: sort_unique(*arrays) for name, arrays in dropped_ids.items()},
    )


def _read_cells(snapshot: Snapshot, part: TextPart, sorted_ids: np.ndarray) -> pa.Table:
    """Read `sentence` and the editable columns. Texts are immutable, and most of a part's bytes."""
    columns = ["sentence", "language", "script", *part.columns]
    return read_rows(snapshot, part.file, sorted_ids, columns)


def _index_cells(rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {name.lower(): rows[name] for name in rows.column_names if name != "sentence"}


def iter_sentence_tables(
    snapshot: Snapshot, sorted_ids: np.ndarray | None, *columns: str
) -> Iterator[pa.Table]:
    """Yield `sentence` and `columns` of `sorted_ids`, or of all sentences, one part at a time.

    `columns` are lower-case names. One that a part lacks is NULL.
    """
    texts = snapshot.manifest.texts
    for part in texts if sorted_ids is None else texts.find_parts(sorted_ids):
        ids = to_ids([part]) if sorted_ids is None else filter_ids_in_part(part, sorted_ids)
        names = {name.lower(): name for name in part.columns}
        names |= {name: name for name in (*_IDENTITY_COLUMNS, "language", "script")}
        selected = list(dict.fromkeys(("sentence", *columns)))
        rows = read_rows(snapshot, part.file, ids, [names[key] for key in selected if key in names])
        nulls = pa.nulls(len(rows))
        yield pa.table({key: rows[names[key]] if key in names else nulls for key in selected})


def list_source_names(snapshot: Snapshot, sorted_ids: np.ndarray | None = None) -> set[str]:
    if sorted_ids is None and (counts := snapshot.manifest.texts.stats.value_counts.source):
        return set(counts)
    tables = iter_sentence_tables(snapshot, sorted_ids, "source")
    return {name for rows in tables for name in rows["source"].unique().to_pylist()}


def normalize_column(column: pa.ChunkedArray) -> list[str]:
    return list(map(normalize_value, from_arrow_column(column)))


def _mark_lost_values(old: pa.ChunkedArray, new: "pa.ChunkedArray | None") -> np.ndarray:
    """Mark the non-empty values that differ in `new`. A change of dtype alone loses nothing."""
    if new is None:
        return np.asarray(old.is_valid())
    if old.equals(new):
        return np.zeros(len(old), bool)
    pairs = zip(normalize_column(old), normalize_column(new), strict=True)
    return np.array([old_value not in ("", new_value) for old_value, new_value in pairs])


def _to_tuples(spans: pa.Table) -> set[tuple[object, ...]]:
    return set(zip(*spans.to_pydict().values(), strict=True))
