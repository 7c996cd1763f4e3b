"""Extracts the text around character spans, for examples.

The texts are sliced in Python. A join in SQL would copy a whole text for each of its spans, and
DuckDB's substring is linear in the text's length.
"""

import numpy as np

from saeml_query.engine.query_context import QueryContext
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import EXAMPLE_CONTEXT_CHARS, Sae

MAX_PEAK_CHARS = 1_000  # a regular expression can match a whole document
_TEXTS_PER_FETCH = 64


def split_context(
    text: str, start: int, stop: int, context_chars: int = EXAMPLE_CONTEXT_CHARS
) -> tuple[str, str, str]:
    """Return the text before, in and after a span. An ellipsis ends a truncated span."""
    peak = text[start : min(stop, start + MAX_PEAK_CHARS)] + "…" * (stop - start > MAX_PEAK_CHARS)
    return text[max(start - context_chars, 0) : start], peak, text[stop : stop + context_chars]


def query_span_contexts(
    context: QueryContext, spans_table: str, context_chars: int = EXAMPLE_CONTEXT_CHARS
) -> str:
    """Return a subquery of `spans_table` (sentence, start, stop, ...) with each span's context.

    The added columns are `before`, `peak` and `after`, their concatenation `context`, and the whole
    text's `text_length`.
    """
    sql = f"SELECT DISTINCT sentence, start, stop FROM {spans_table} ORDER BY ALL"
    spans = context.fetch_arrays(sql)
    ids, starts, stops = spans.values()
    parts, text_lengths = np.empty((3, len(ids)), object), np.empty(len(ids), np.int64)
    cursor = context.execute(f"SELECT sentence, text FROM {context.select_texts(sort_unique(ids))}")
    while batch := cursor.fetchmany(_TEXTS_PER_FETCH):
        for sentence_id, text in batch:
            for row in range(*ids.searchsorted((sentence_id, sentence_id + 1))):
                parts[:, row] = split_context(
                    text, starts.item(row), stops.item(row), context_chars
                )
                text_lengths[row] = len(text)
    columns = spans | dict(zip(("before", "peak", "after"), parts, strict=True))
    columns["text_length"] = text_lengths
    table = context.register_arrays("contexts", columns, "sliced from the texts")
    return (
        "(SELECT *, concat(before, peak, after) AS context\n"
        f"FROM {spans_table} JOIN {table} USING (sentence, start, stop))"
    )


def query_token_contexts(
    context: QueryContext, sae: Sae, examples_sql: str, context_chars: int = EXAMPLE_CONTEXT_CHARS
) -> str:
    """Run `examples_sql` (sentence, position, ...), and select its rows with token and context.

    The query runs eagerly so that only the token and text files of its sentences are opened.
    """
    examples = context.fetch_arrays(examples_sql)
    tokens = context.select_tokens(sae, sort_unique(examples["sentence"]))
    table = context.register_arrays("examples", examples, "the rows of the query above")
    spans = context.create_temp_table(
        "spans", f"FROM {table} JOIN {tokens} USING (sentence, position)"
    )
    return query_span_contexts(context, spans, context_chars)
