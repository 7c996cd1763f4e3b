"""Filters tokens by segment, and excludes special tokens.

A segment contains every token that a span of its name covers, regardless of spans with other
names, so adding a span never changes another segment.

The store records one segment per token, that of the best-fitting span. This is sufficient unless
a token overlaps two spans, so only sentences with such a token are relabelled at query time.
"""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from saeml_query.arguments import Names, check_choice, to_list
from saeml_query.engine.query_context import QueryContext, build_in_condition, load_sql_templates
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, format_list
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT

if TYPE_CHECKING:
    import pyarrow as pa

format_sql = load_sql_templates(__file__)
_BATCH_TOKENS = 1_000_000
_MAX_CACHED_BATCHES = 4096
# The hashes of the batches that have no ambiguous sentence, which is the usual case.
_unambiguous_batches: set[bytes] = set()


class TokenPositions(NamedTuple):
    sentence_ids: np.ndarray  # sorted
    positions: np.ndarray


@dataclass(frozen=True)
class TokenFilter:
    segments: tuple[str, ...] = ()  # empty selects all
    special: bool = False

    @property
    def is_default(self) -> bool:
        return not (self.segments or self.special)

    def contains_segment(self, segment: str) -> bool:
        if self.segments:
            return segment in self.segments
        return self.special or segment != SPECIAL_SEGMENT

    def build_condition(self, context: QueryContext, sae: Sae, ids: np.ndarray | None) -> str:
        """Return a condition on `tokens` or the index, valid for the sorted `ids` (None: all)."""
        if not self.segments:
            return "true" if self.special else f"segment <> '{SPECIAL_SEGMENT}'"
        condition = build_in_condition("segment", self.segments)
        if set(self.segments) <= {DEFAULT_SEGMENT, SPECIAL_SEGMENT}:
            return condition
        parts = context.manifest.get_token_parts(sae.model)
        ids = parts.get_ids() if ids is None else ids
        step = max(_BATCH_TOKENS * parts.n_sentences // max(parts.n_tokens, 1), 1)
        temp_context, batches = QueryContext(context.snapshot), []  # not logged for --show-sql
        for start in range(0, len(ids), step):
            with temp_context.open_temp_scope():
                ambiguous_ids = _get_ambiguous_ids(temp_context, sae, ids[start : start + step])
                if len(ambiguous_ids):
                    batches.append(self._find_exceptions(temp_context, sae, ambiguous_ids))
        if not any(batch.size for batch in batches):
            return condition
        columns = dict(zip(("sentence", "position"), np.concatenate(batches, axis=1), strict=True))
        comment = "tokens that overlap two spans, for which the stored segment is insufficient"
        exceptions = context.register_arrays("exceptions", columns, comment)
        return format_sql("corrected_condition", condition=condition, exceptions=exceptions)

    def _find_exceptions(self, context: QueryContext, sae: Sae, ids: np.ndarray) -> np.ndarray:
        """Return (sentence IDs, positions) of the tokens that the stored segment misclassifies."""
        from saeml_schema.format.spans import assign_token_segments

        def fetch_table(sql: str) -> "pa.Table":
            return context.cursor.sql(sql).to_arrow_table()

        texts = fetch_table(f"SELECT sentence, text FROM {context.select_texts(ids)} ORDER BY 1")
        tokens = fetch_table(f"FROM {context.select_tokens(sae, ids)} ORDER BY sentence, position")
        stored_names, all_spans = np.asarray(tokens["segment"]), context.select_spans(ids)
        is_selected, is_special = np.zeros(len(tokens), bool), stored_names == SPECIAL_SEGMENT
        for name in self.segments:
            if name in (DEFAULT_SEGMENT, SPECIAL_SEGMENT):
                is_selected |= stored_names == name
            else:
                spans = fetch_table(f"FROM {all_spans} WHERE segment = {quote_literal(name)}")
                labels = assign_token_segments(texts, tokens, is_special, spans)
                is_selected |= labels.to_numpy(zero_copy_only=False) == name
        is_wrong = is_selected != np.isin(stored_names, self.segments)
        return np.array([np.asarray(tokens[name])[is_wrong] for name in ("sentence", "position")])


def _get_ambiguous_ids(context: QueryContext, sae: Sae, sorted_ids: np.ndarray) -> np.ndarray:
    """Call `_find_ambiguous_ids`, unless it found none in the same sentences of the same files."""
    manifest = context.manifest
    files = [part.segments for part in manifest.texts.find_parts(sorted_ids)]
    files += [part.file for part in manifest.get_token_parts(sae.model).find_parts(sorted_ids)]
    hashes = " ".join(file.sha256 for file in files if file).encode()
    if (key := hashlib.sha256(hashes + sorted_ids.tobytes()).digest()) in _unambiguous_batches:
        return sorted_ids[:0]
    if not len(ids := _find_ambiguous_ids(context, sae, sorted_ids)):
        if len(_unambiguous_batches) >= _MAX_CACHED_BATCHES:
            _unambiguous_batches.clear()
        _unambiguous_batches.add(key)
    return ids


def _find_ambiguous_ids(context: QueryContext, sae: Sae, sorted_ids: np.ndarray) -> np.ndarray:
    """Return the sentences in which two spans overlap, or a token crosses the gap between two."""
    tokens, spans = context.select_tokens(sae, sorted_ids), context.select_spans(sorted_ids)
    gaps = context.fetch_arrays(format_sql("short_gaps", spans=spans, tokens=tokens))
    if not len(ids := sort_unique(gaps["sentence"])):
        return ids
    sql = f"SELECT sentence, start, stop FROM {context.select_tokens(sae, ids)}"

    def to_global_offsets(rows: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        base = np.searchsorted(ids, rows["sentence"]) << 32  # keeps sentences disjoint
        return base + rows["start"], base + rows["stop"]

    starts, stops = to_global_offsets(context.fetch_arrays(sql))
    gap_starts, gap_stops = to_global_offsets(gaps)
    order = np.argsort(starts, kind="stable")
    # A gap is crossed if a token starts before the gap's start and stops after the gap's stop.
    max_stops = np.concatenate([[-1], np.maximum.accumulate(stops[order])])
    is_crossed = max_stops[np.searchsorted(starts[order], gap_starts)] > gap_stops
    return sort_unique(gaps["sentence"][is_crossed | (gap_stops < gap_starts)])


def build_token_filter(context: QueryContext, segment: Names, special: bool) -> TokenFilter:
    if segment is None:
        return TokenFilter(special=special)
    available = context.snapshot.list_segment_names()
    if not (names := to_list(segment, available)):
        raise SaedbError(f"Choose at least one segment, from: {format_list(available)}.")
    return TokenFilter(tuple(check_choice("segment", name, available) for name in names), special)
