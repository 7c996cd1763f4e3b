"""The `find` measure: the features active on a word, a phrase or a regular expression.

The pattern is matched in the texts, independently of tokenisation, and only the activations of the
tokens that overlap a match are read. Precision also needs each feature's total token count, which
comes from the summary unless the query filters sentences, tokens or values.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from saeml_query.engine.pooling import normalize_threshold
from saeml_query.engine.query_context import Columns, QueryContext, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.span_contexts import query_span_contexts
from saeml_query.engine.tasks import map_in_threads
from saeml_query.engine.text_search import Occurrences, find_occurrences
from saeml_query.measures.features import query_feature_statistics
from saeml_query.render.result import Result
from saeml_schema.errors import SaedbError, format_count, format_list
from saeml_schema.format import csr_block, id_ranges
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges, sort_unique
from saeml_schema.format.manifest_schema import Sae, Shard
from saeml_schema.read.shard_reader import ShardReader

format_sql = load_sql_templates(__file__)
_CONTEXT_CHARS = 30  # on each side of an example
_TASK_BYTES = 80 * csr_block.CHUNK_ACTIVATIONS  # if every token of a chunk overlaps a match

Task = tuple[Shard, np.ndarray]  # a shard, and sorted IDs of sentences in it


class _MatchStats(NamedTuple):
    """Per-feature aggregates over the occurrences that overlap a selected token."""

    n_occurrences: int
    n_active_occurrences: np.ndarray
    n_active_tokens: np.ndarray
    sums: np.ndarray
    maxima: np.ndarray
    argmax: np.ndarray  # the first occurrence with the maximum

    def merge(self, other: "_MatchStats") -> "_MatchStats":
        is_tied = other.maxima == self.maxima
        is_better = np.where(is_tied, other.argmax < self.argmax, other.maxima > self.maxima)
        return _MatchStats(
            self.n_occurrences + other.n_occurrences,
            self.n_active_occurrences + other.n_active_occurrences,
            self.n_active_tokens + other.n_active_tokens,
            self.sums + other.sums,
            np.maximum(self.maxima, other.maxima),
            np.where(is_better, other.argmax, self.argmax),
        )


def find_features(
    selection: Selection, pattern: str, regex: bool, case: bool, threshold: float | None
) -> Result:
    context, min_value = selection.context, normalize_threshold(threshold)
    occurrences = find_occurrences(selection, pattern, regex, case)
    ids, occurrence_counts = sort_unique(occurrences.sentence_ids), []
    aggregate = partial(_aggregate_matches, selection, occurrences, min_value)

    def build_sql(sae: Sae) -> str | None:
        if not (tasks := list(_plan_tasks(context, sae, ids))):
            return None
        stats = reduce(_MatchStats.merge, map_in_threads(aggregate, tasks, _TASK_BYTES))
        occurrence_counts.append(stats.n_occurrences)
        features = np.flatnonzero(stats.n_active_occurrences)
        examples = stats.argmax[features]
        columns = {
            "n_active_occurrences": stats.n_active_occurrences[features],
            "n_active_tokens": stats.n_active_tokens[features],
            "value_sum": stats.sums[features],
            "feature": features.astype(np.int32),
            "sentence": occurrences.sentence_ids[examples],
            "start": occurrences.starts[examples],
            "stop": occurrences.stops[examples],
        }
        table = context.register_arrays("matches", columns, "read from the Zarr shards")
        return format_sql(
            "find",
            matches=query_span_contexts(context, table, _CONTEXT_CHARS),
            n_occurrences=stats.n_occurrences,
            statistics=query_feature_statistics(selection, sae, None, threshold).features,
            condition=selection.features.build_condition(context, sae),
            context_chars=_CONTEXT_CHARS,
        )

    sae_names = format_list(sae.name for sae in selection.saes)
    if not any(selection.is_ingested(sae, ids).any() for sae in selection.saes):
        raise SaedbError(
            f"{pattern!r} occurs only in sentences that were not ingested with {sae_names}."
        )
    result = build_result(selection, build_sql, "f1 DESC, mean DESC, feature")
    if not any(occurrence_counts):
        segments, count = selection.tokens.segments, format_count(len(ids), "sentence")
        scope = f"the segment {format_list(segments)}" if segments else f"the tokens of {sae_names}"
        raise SaedbError(f"{pattern!r} occurs in {count}, but never in {scope}.")
    return result


def _plan_tasks(context: QueryContext, sae: Sae, sorted_ids: np.ndarray) -> Iterator[Task]:
    """Partition the sentences by shard, and into chunks of about CHUNK_ACTIVATIONS."""
    for shard in context.manifest.get_shards(sae.name).find_parts(sorted_ids):
        ids = id_ranges.filter_ids_in_part(shard, sorted_ids)
        # A token's row (sentence, position, start, stop) takes the memory of about 4 activations.
        cost = max(shard.n_activations, 4 * shard.n_tokens) / id_ranges.count_sentences([shard])
        step = max(int(csr_block.CHUNK_ACTIVATIONS / cost), 1)
        yield from ((shard, ids[start : start + step]) for start in range(0, len(ids), step))


def _aggregate_matches(
    selection: Selection, occurrences: Occurrences, threshold: float, task: Task
) -> _MatchStats:
    (shard, ids), snapshot = task, selection.context.snapshot
    context, sae = QueryContext(snapshot), snapshot.manifest.saes[shard.sae]  # one per thread
    condition = selection.tokens.build_condition(context, sae, ids)
    sql = format_sql("tokens", tokens=context.select_tokens(sae, ids), condition=condition)
    tokens = context.fetch_arrays(sql)
    token_indices, occurrence_indices = _join_intervals(occurrences, ids, tokens)
    rows, token_indices = np.unique(token_indices, return_inverse=True)
    keys = tokens["sentence"][rows], tokens["position"][rows]
    sizes, features, values = ShardReader(snapshot, shard).read_token_activations(*keys)
    is_active = values > threshold
    n_tokens = np.bincount(features[is_active], minlength=sae.width)
    sums = np.bincount(features[is_active], values[is_active], sae.width)

    # A token may overlap several occurrences, so its activations are repeated for each of them.
    entries = expand_ranges(compute_offsets(sizes)[token_indices], sizes[token_indices])
    entry_occurrences = np.repeat(occurrence_indices, sizes[token_indices])[is_active[entries]]
    entries = entries[is_active[entries]]
    features, values = features[entries], values[entries]
    pairs = np.sort(entry_occurrences * sae.width + features)
    n_active = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % sae.width, minlength=sae.width)
    maxima = np.full(sae.width, -np.inf, np.float32)
    np.maximum.at(maxima, features, values)
    argmax, is_max = np.full(sae.width, len(occurrences.starts)), values == maxima[features]
    np.minimum.at(argmax, features[is_max], entry_occurrences[is_max])
    n_occurrences = len(sort_unique(occurrence_indices))
    return _MatchStats(n_occurrences, n_active, n_tokens, sums, maxima, argmax)


def _join_intervals(
    occurrences: Occurrences, sorted_ids: np.ndarray, tokens: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """Return the token index and occurrence index of each overlapping pair.

    With the sentence ID in the high bits of each offset, the occurrences are globally sorted, so a
    binary search finds the range of occurrences that overlap each token.
    """
    low, high = np.searchsorted(occurrences.sentence_ids, [sorted_ids[0], sorted_ids[-1] + 1])
    bases = (occurrences.sentence_ids[low:high] - sorted_ids[0]) << 31
    token_bases = (tokens["sentence"] - sorted_ids[0]) << 31
    starts, stops = bases + occurrences.starts[low:high], bases + occurrences.stops[low:high]
    first = np.searchsorted(stops, token_bases + tokens["start"], side="right")
    counts = np.maximum(np.searchsorted(starts, token_bases + tokens["stop"]) - first, 0)
    return np.repeat(np.arange(len(counts)), counts), low + expand_ranges(first, counts)
