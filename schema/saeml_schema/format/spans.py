"""Assigns each token a segment, from the character spans of its sentence."""

import numpy as np
import pyarrow as pa

from saeml_schema.format import table_schemas
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT

SPAN_SCHEMA = table_schemas.to_arrow_schema(table_schemas.SEGMENT_COLUMNS)
_WHITESPACE_CODE_POINTS = [code for code in range(0x3001) if chr(code).isspace()]  # up to U+3000

Span = tuple[str, int, int]  # (segment, start, stop)


def build_span_table(spans_by_sentence: dict[int, list[Span]]) -> pa.Table:
    rows = [(sentence, *span) for sentence, spans in spans_by_sentence.items() for span in spans]
    columns = [[row[column] for row in rows] for column in range(len(SPAN_SCHEMA))]
    return pa.table(columns, schema=SPAN_SCHEMA)


def assign_token_segments(
    texts: pa.Table, tokens: pa.Table, is_special: np.ndarray, spans: pa.Table
) -> pa.Array:
    """Assign each token the segment of the span that covers most of its non-whitespace characters.

    For an all-whitespace token, whitespace counts. Ties go to the shorter span, then the earlier.
    All three tables have a `sentence` column, by which `texts` and `tokens` are sorted.
    """
    names = pa.array([DEFAULT_SEGMENT, SPECIAL_SEGMENT, *spans["segment"].to_pylist()], pa.string())
    name_indices = is_special.astype(np.int64)
    non_special = np.flatnonzero(~is_special)
    if len(spans) and len(non_special):
        token_indices, span_indices = _match_tokens_to_spans(texts, tokens.take(non_special), spans)
        name_indices[non_special[token_indices]] = span_indices + 2  # after the two built-in names
    return names.take(name_indices)


def _match_tokens_to_spans(
    texts: pa.Table, tokens: pa.Table, spans: pa.Table
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the tokens that match a span, and the indices of their spans.

    The texts are concatenated to vectorize across sentences. Each candidate (token, span) pair is
    scored by its overlap, using prefix sums over the characters. A token's best span matches if the
    overlap is at least the number of the token's characters that no span covers.
    """
    strings = texts["text"].to_pylist()
    text_offsets = compute_offsets(np.array([len(text) for text in strings]))
    characters = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
    is_visible = ~np.isin(characters, _WHITESPACE_CODE_POINTS)
    visible_sums = compute_offsets(is_visible)

    def get_global_offsets(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        text_indices = np.searchsorted(texts["sentence"].to_numpy(), table["sentence"].to_numpy())
        offsets = text_offsets[text_indices]
        return offsets + table["start"].to_numpy(), offsets + table["stop"].to_numpy()

    start, stop = get_global_offsets(tokens)
    # A whitespace token has an empty range if the tokenizer trims offsets, so widen it to 1.
    stop = np.minimum(np.maximum(stop, start + 1), len(characters))
    span_start, span_stop = get_global_offsets(spans)
    # Token offsets are only nearly sorted, so search their running maximum and minimum.
    first_token = np.searchsorted(np.maximum.accumulate(stop), span_start, side="right")
    stop_token = np.searchsorted(np.minimum.accumulate(start[::-1])[::-1], span_stop)
    pair_counts = np.maximum(stop_token - first_token, 0)
    token = expand_ranges(first_token, pair_counts)  # the token index of each pair
    span = np.repeat(np.arange(len(spans)), pair_counts)  # the span index of each pair

    is_whitespace = (visible_sums[stop] == visible_sums[start])[token]
    left = np.maximum(start[token], span_start[span])
    right = np.minimum(stop[token], span_stop[span])
    overlap = np.where(is_whitespace, right - left, visible_sums[right] - visible_sums[left])

    # A character is in a gap if as many spans have stopped as have started.
    depth_changes = np.bincount(span_start, minlength=len(characters) + 1)
    depth_changes -= np.bincount(span_stop, minlength=len(characters) + 1)
    is_gap = np.cumsum(depth_changes)[:-1] == 0
    gap_sums, visible_gap_sums = compute_offsets(is_gap), compute_offsets(is_gap & is_visible)
    gap_size = (gap_sums[stop] - gap_sums[start])[token]
    visible_gap_size = (visible_gap_sums[stop] - visible_gap_sums[start])[token]
    is_match = (overlap > 0) & (overlap >= np.where(is_whitespace, gap_size, visible_gap_size))

    order = np.lexsort((span, (span_stop - span_start)[span], -overlap, token))
    order = order[is_match[order]]
    matched_tokens, best_pairs = np.unique(token[order], return_index=True)
    return matched_tokens, span[order][best_pairs]
