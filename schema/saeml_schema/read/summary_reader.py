"""Reads max-activating examples from an SAE's summary, merged with those of its pending shards."""

from collections.abc import Collection
from itertools import groupby, islice, starmap
from typing import NamedTuple

import numpy as np

from saeml_schema.database import Connection
from saeml_schema.format.manifest_schema import EXAMPLE_CONTEXT_CHARS, EXAMPLES_PER_FEATURE, Sae
from saeml_schema.format.table_schemas import SPECIAL_SEGMENT
from saeml_schema.read.snapshot import Snapshot

# Up to this many features get one query each, since a query scans its whole feature range.
_MAX_POINT_LOOKUPS = 8


class Example(NamedTuple):
    """A sentence, with the first token at which a feature reaches its maximum in that sentence."""

    feature: int
    sentence: int
    position: int
    value: float
    token: str | None = None
    start: int = 0
    stop: int = 0
    context: str | None = None


def read_top_examples(
    snapshot: Snapshot, sae: Sae, features: Collection[int], count: int = EXAMPLES_PER_FEATURE
) -> list[Example]:
    """Return each feature's top `count` examples by value, then ID, excluding special tokens."""
    assert 0 < count <= EXAMPLES_PER_FEATURE
    views, rows = snapshot.views, []
    is_point_lookup = len(features) <= _MAX_POINT_LOOKUPS
    with snapshot.open_cursor() as cursor:
        for batch in [[feature] for feature in features] if is_point_lookup else [features]:
            if sae.name in snapshot.manifest.summaries:
                rows += cursor.execute(views.select_examples(sae.name, batch)).fetchall()
            if shards := snapshot.manifest.list_pending_shards(sae.name):
                rows += cursor.execute(f"""
                    SELECT feature, sentence, arg_min(position, (-value, position)),
                        max(value) AS max_value
                    FROM ({views.select_index(shards, batch)}) WHERE segment <> '{SPECIAL_SEGMENT}'
                    GROUP BY feature, sentence QUALIFY row_number() OVER (
                        PARTITION BY feature ORDER BY max_value DESC, sentence
                    ) <= {count}""").fetchall()
        examples = list(starmap(Example, rows))
        examples.sort(key=lambda example: (example.feature, -example.value, example.sentence))
        groups = groupby(examples, lambda example: example.feature)
        examples = [example for _, group in groups for example in islice(group, count)]
        _fill_tokens(snapshot, cursor, sae, examples)
        _fill_contexts(snapshot, cursor, examples)
    return examples


def _fill_tokens(snapshot: Snapshot, cursor: Connection, sae: Sae, examples: list[Example]) -> None:
    """Look up the tokens of the examples that come from pending shards."""
    keys = [(example.sentence, example.position) for example in examples if example.token is None]
    if not keys:
        return
    ids, positions = np.array(keys).T
    cursor.register("token_keys", {"sentence": ids.copy(), "position": positions.copy()})
    view = snapshot.views.select_token_parts(snapshot.require_token_parts(sae.model, np.sort(ids)))
    rows = cursor.execute(f"""
        SELECT sentence, position, token, start, stop
        FROM ({view}) SEMI JOIN token_keys USING (sentence, position)
        WHERE sentence IN ({", ".join(map(str, set(ids.tolist())))})""").fetchall()
    tokens = {row[:2]: {"token": row[2], "start": row[3], "stop": row[4]} for row in rows}
    for index, example in enumerate(examples):
        if example.token is None:
            examples[index] = example._replace(**tokens[example.sentence, example.position])


def _fill_contexts(snapshot: Snapshot, cursor: Connection, examples: list[Example]) -> None:
    """Look up missing contexts. A summary stores them only if they add little to the store size."""
    if not (ids := sorted({example.sentence for example in examples if example.context is None})):
        return
    view = snapshot.views.select_sentences(snapshot.manifest.texts.find_parts(np.array(ids)))
    sql = f"SELECT sentence, text FROM ({view}) WHERE sentence IN ({', '.join(map(str, ids))})"
    texts = dict(cursor.execute(sql).fetchall())
    for index, example in enumerate(examples):
        if example.context is None:
            context = extract_context(texts[example.sentence], example.start, example.stop)
            examples[index] = example._replace(context=context)


def extract_context(text: str, start: int, stop: int) -> str:
    return text[max(start - EXAMPLE_CONTEXT_CHARS, 0) : stop + EXAMPLE_CONTEXT_CHARS]
