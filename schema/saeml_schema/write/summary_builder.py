"""Maintains each SAE's summary: per-feature statistics and max-activating examples.

A summary's size depends only on the SAE's width. New shards are *pending*: readers combine them
with the summary until `should_refresh_summary` returns true.

Activations are immutable and sentence IDs are never reused, so rewriting shards invalidates a
summary only if sentences are deleted. The per-shard statistics are then summed again, and the
features that lost an example are rescanned.
"""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.format import csr_block, id_ranges
from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.id_ranges import expand_bounds, mark_run_starts, sort_unique, subtract_ids
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import (
    EXAMPLES_PER_FEATURE,
    FileEntry,
    Sae,
    SaeSummary,
    Shard,
    get_first_sentence_id,
)
from saeml_schema.format.table_schemas import EXAMPLE_COLUMNS, SPECIAL_SEGMENT, to_arrow_schema
from saeml_schema.read.parquet_reader import read_rows, read_segment_codes, read_table
from saeml_schema.read.shard_reader import iter_sorted_blocks
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.read.summary_reader import extract_context
from saeml_schema.read.views import require_derived_file
from saeml_schema.write.parquet_writer import EXAMPLE_ENCODINGS, STATS_ENCODINGS, write_parquet

MAX_PENDING_SHARDS = 8
# Below this many activations the index answers nearly as fast as a summary would.
# Refreshing an existing summary requires at least an eighth as many pending activations.
MIN_SUMMARY_ACTIVATIONS = 8_000_000
# A context takes about 80 bytes, so at this ratio contexts add about 0.4 bytes per activation.
MIN_ACTIVATIONS_PER_CONTEXT = 200
# `old_row` is the example's row in the previous summary, or -1 for a new example.
EXAMPLE_DTYPE = np.dtype(
    [("feature", "i4"), ("position", "i4"), ("sentence", "i8"), ("value", "f4"), ("old_row", "i4")]
)
_EXAMPLE_FIELDS = ("feature", "sentence", "position", "value")  # the first `EXAMPLE_COLUMNS`
_EMPTY_EXAMPLE_TABLE = to_arrow_schema(EXAMPLE_COLUMNS).empty_table()


def should_refresh_summary(
    manifest: Manifest, sae_name: str, min_activations_per_example: int | None
) -> bool:
    """Return whether the pending shards are too many, or large enough to amortize a refresh.

    A refresh rewrites every example. With `min_activations_per_example=None`, any pending shard
    justifies refreshing an existing summary.
    """
    shards, summary = manifest.list_pending_shards(sae_name), manifest.summaries.get(sae_name)
    threshold = MIN_SUMMARY_ACTIVATIONS
    if summary:
        if min_activations_per_example is None:
            return bool(shards)
        threshold = max(threshold // 8, min_activations_per_example * summary.n_examples)
    activation_count = sum(shard.n_activations for shard in shards)
    return len(shards) > MAX_PENDING_SHARDS or activation_count >= threshold


def build_summary(directory: Path, snapshot: Snapshot, sae: Sae) -> SaeSummary:
    """Write a summary of `sae` that also covers its pending shards."""
    return _write_summary(directory, sae, *compute_summary_tables(snapshot, sae))


def compute_summary_tables(snapshot: Snapshot, sae: Sae) -> tuple[pa.Table, pa.Table]:
    """Return the statistics and examples of the stored summary plus the pending shards."""
    summary = snapshot.manifest.summaries.get(sae.name)
    shards = snapshot.manifest.list_pending_shards(sae.name)
    stats = _sum_stats(snapshot, sae, [summary.stats] if summary else [], shards)
    return stats, _update_examples(snapshot, sae, id_ranges.to_ids(shards), np.empty(0, int))


def install_summary(manifest: Manifest, base: Manifest, sae_name: str, summary: SaeSummary) -> None:
    """Add `summary`, built from `base`, to `manifest`, unless a shard was dropped since `base`."""
    old_shards, new_shards = base.get_shards(sae_name), manifest.get_shards(sae_name)
    if not old_shards.find_entries_not_in(new_shards)[1]:
        starts = sorted(map(get_first_sentence_id, new_shards.find_entries_not_in(old_shards)[1]))
        manifest.summaries[sae_name] = msgspec.structs.replace(summary, pending=starts)


def sync_summary_with_shards(directory: Path, base: Snapshot, updated: Snapshot, sae: Sae) -> None:
    """Adjust the summary of `sae` in `updated` for the shards added and dropped since `base`."""
    summaries = updated.manifest.summaries
    summary = summaries.get(sae.name)
    if summary is None or summary is not base.manifest.summaries.get(sae.name):
        return  # there is no summary, or this transaction has already replaced it
    old_shards = base.manifest.get_shards(sae.name)
    new_shards = updated.manifest.get_shards(sae.name)
    _, added_shards = new_shards.find_entries_not_in(old_shards)
    _, dropped_shards = old_shards.find_entries_not_in(new_shards)
    dropped_starts = set(map(get_first_sentence_id, dropped_shards))  # as in `summary.pending`
    if dropped_starts <= set(summary.pending):
        added_starts = set(map(get_first_sentence_id, added_shards))
        starts = (set(summary.pending) - dropped_starts) | added_starts
        summaries[sae.name] = msgspec.structs.replace(summary, pending=sorted(starts))
        return
    # An added shard may mix summarized and pending sentences, so summarize every pending sentence.
    pending_shards = base.manifest.list_pending_shards(sae.name)
    added_bounds, dropped_bounds = map(id_ranges.collect_bounds, (added_shards, dropped_shards))
    deleted_ids = expand_bounds(id_ranges.subtract_bounds(dropped_bounds, added_bounds))
    added_ids = expand_bounds(id_ranges.subtract_bounds(added_bounds, dropped_bounds))
    new_ids = subtract_ids(sort_unique(id_ranges.to_ids(pending_shards), added_ids), deleted_ids)
    if not (len(deleted_ids) or len(new_ids)):
        return
    if len(deleted_ids) or len(added_ids):
        stats = _sum_stats(updated, sae, [], new_shards)
    else:
        stats = _sum_stats(base, sae, [summary.stats], pending_shards)
    examples = _update_examples(updated, sae, new_ids, deleted_ids)
    summaries[sae.name] = _write_summary(directory, sae, stats, examples)


def _write_summary(directory: Path, sae: Sae, stats: pa.Table, examples: pa.Table) -> SaeSummary:
    # A lookup reads the footer, which lists every row group, so write at most about 200 groups.
    group_size = max(len(examples) // 200, 1024)
    return SaeSummary(
        write_parquet(directory, "summaries", stats, STATS_ENCODINGS, sae.name),
        write_parquet(directory, "summaries", examples, EXAMPLE_ENCODINGS, sae.name, group_size),
        len(examples),
    )


def _sum_stats(
    snapshot: Snapshot, sae: Sae, stats_files: list[FileEntry], shards: Iterable[Shard]
) -> pa.Table:
    dtypes = {"n_tokens": "i8", "n_sentences": "i8", "sum": "f8"}
    totals = {name: np.zeros(sae.width, dtype) for name, dtype in dtypes.items()}
    maxima = np.full(sae.width, -np.inf, np.float32)
    for file in [*stats_files, *(require_derived_file(shard, shard.stats) for shard in shards)]:
        table = read_table(snapshot, file)
        features = table["feature"].to_numpy()
        for name, total in totals.items():
            total[features] += table[name].to_numpy()
        maxima[features] = np.maximum(maxima[features], table["max"].to_numpy())
    active_features = np.flatnonzero(totals["n_tokens"]).astype(np.int32)
    columns = {name: total[active_features] for name, total in totals.items()}
    return pa.table({"feature": active_features, **columns, "max": maxima[active_features]})


def _update_examples(
    snapshot: Snapshot, sae: Sae, new_ids: np.ndarray, deleted_ids: np.ndarray
) -> pa.Table:
    """Return the stored summary's examples after adding `new_ids` and deleting `deleted_ids`."""
    summary = snapshot.manifest.summaries.get(sae.name)
    old_table = read_table(snapshot, summary.examples) if summary else _EMPTY_EXAMPLE_TABLE
    examples = np.empty(len(old_table), EXAMPLE_DTYPE)
    for name in _EXAMPLE_FIELDS:
        examples[name] = old_table[name].to_numpy()
    examples["old_row"] = np.arange(len(examples))
    needs_rescan = np.zeros(sae.width, bool)
    needs_rescan[examples["feature"][np.isin(examples["sentence"], deleted_ids)]] = True
    accumulator = TopKAccumulator(sae.width, examples[~needs_rescan[examples["feature"]]])

    shards = snapshot.manifest.get_shards(sae.name)
    scans: list[tuple[np.ndarray, np.ndarray | None]] = [(new_ids, None)]
    if needs_rescan.any():
        scans.append((subtract_ids(shards.get_ids(), new_ids), needs_rescan))
    for ids, feature_mask in scans:
        for shard in shards.find_parts(ids):
            shard_ids = id_ranges.filter_ids_in_part(shard, ids)
            for block in iter_sorted_blocks(snapshot, [shard], shard_ids):
                segments, codes = read_segment_codes(snapshot, sae.name, block)
                token_mask = np.array([segment != SPECIAL_SEGMENT for segment in segments])[codes]
                accumulator.add_block(block, token_mask, feature_mask)

    examples = accumulator.get_top_k()
    is_new = examples["old_row"] < 0
    rows = pa.concat_tables([old_table, _join_tokens(snapshot, sae, examples[is_new])])
    rows = rows.take(np.where(is_new, len(old_table) + np.cumsum(is_new) - 1, examples["old_row"]))
    if shards.n_activations < MIN_ACTIVATIONS_PER_CONTEXT * len(rows):
        return rows
    return _fill_contexts(snapshot, rows)


def _join_tokens(snapshot: Snapshot, sae: Sae, examples: np.ndarray) -> pa.Table:
    """Convert `examples` to summary rows in the same order, with their tokens and no context."""
    order = np.argsort(examples["sentence"])
    sorted_ids, tables, table_indices = examples["sentence"][order], [], []
    for part in snapshot.manifest.get_token_parts(sae.model).find_parts(sorted_ids):
        indices = order[expand_bounds(np.searchsorted(sorted_ids, part.sentences))]
        ids, columns = examples["sentence"][indices], ["sentence", "token", "start", "stop"]
        tokens = read_rows(snapshot, part.file, sort_unique(ids), columns)
        first_rows = np.searchsorted(tokens["sentence"].to_numpy(), ids)
        tables.append(tokens.take(first_rows + examples["position"][indices]))
        table_indices.append(indices)
    if not tables:
        return _EMPTY_EXAMPLE_TABLE
    tokens = pa.concat_tables(tables).take(np.argsort(np.concatenate(table_indices)))
    arrays = [np.ascontiguousarray(examples[name]) for name in _EXAMPLE_FIELDS]
    arrays += [*tokens.drop_columns("sentence").columns, pa.nulls(len(examples), pa.string())]
    return pa.table(arrays, schema=_EMPTY_EXAMPLE_TABLE.schema)


def _fill_contexts(snapshot: Snapshot, rows: pa.Table) -> pa.Table:
    """Replace each NULL `context` by the text around the example's token."""
    is_missing = rows["context"].is_null().combine_chunks()
    null_rows = rows.filter(is_missing)
    ids, starts, stops = (null_rows[name].to_numpy() for name in ("sentence", "start", "stop"))
    order, contexts = np.argsort(ids), [""] * len(null_rows)
    sorted_ids = ids[order]
    for part in snapshot.manifest.texts.find_parts(sorted_ids):
        indices = order[expand_bounds(np.searchsorted(sorted_ids, part.sentences))]
        table = read_rows(snapshot, part.file, sort_unique(ids[indices]), ["sentence", "text"])
        texts = dict(zip(*table.to_pydict().values(), strict=True))
        columns = (array[indices].tolist() for array in (ids, starts, stops))
        for index, sentence_id, start, stop in zip(indices.tolist(), *columns, strict=True):
            contexts[index] = extract_context(texts[sentence_id], start, stop)
    old_column = rows["context"].combine_chunks()
    new_column = pc.replace_with_mask(old_column, is_missing, pa.array(contexts, pa.string()))
    return rows.drop_columns("context").append_column("context", new_column)


class TopKAccumulator:
    """A streaming top-k of each feature's max-activating sentences, starting from `examples`.

    A feature's k-th value is a lower bound for new candidates. One comparison with those bounds
    discards nearly all of a block, and only the remainder is sorted.
    """

    def __init__(self, width: int, examples: np.ndarray) -> None:
        self._lower_bounds = np.full(width, -np.inf, np.float32)
        self._candidates = [examples]  # the last top-k, then the candidates added since
        self._prune()

    def add_block(
        self, block: CsrBlock, token_mask: np.ndarray, feature_mask: np.ndarray | None = None
    ) -> None:
        """Add the activations of `block` on the tokens and features that the masks select.

        One sentence can exceed the chunk size, so the maxima of a sentence that continues in the
        next chunk are carried over to it.
        """
        sentence_ids, positions = block.compute_row_keys()
        carry = np.empty(0, EXAMPLE_DTYPE)
        for start in range(0, len(block.data), csr_block.CHUNK_ACTIVATIONS):
            bounds = self._lower_bounds
            if feature_mask is not None:
                bounds = np.where(feature_mask, bounds, np.inf)
            chunk = slice(start, start + csr_block.CHUNK_ACTIVATIONS)
            entries = start + np.flatnonzero(block.data[chunk] >= bounds.take(block.indices[chunk]))
            rows = np.searchsorted(block.indptr, entries, side="right") - 1
            entries, rows = entries[token_mask[rows]], rows[token_mask[rows]]
            maxima = _find_sentence_maxima(
                np.concatenate([carry["feature"], block.indices[entries].astype(np.int32)]),
                np.concatenate([carry["sentence"], sentence_ids[rows]]),
                np.concatenate([carry["position"], positions[rows]]),
                np.concatenate([carry["value"], block.data[entries]]),
            )
            if chunk.stop < len(block.data):
                next_row = np.searchsorted(block.indptr, chunk.stop, side="right") - 1
                is_carried = maxima["sentence"] == sentence_ids[next_row]
                maxima, carry = maxima[~is_carried], maxima[is_carried]
            self._candidates.append(maxima)
            if sum(map(len, self._candidates[1:])) > len(self._candidates[0]) // 2:
                self._prune()

    def get_top_k(self) -> np.ndarray:
        """Return the examples, sorted by feature, descending value and sentence ID."""
        self._prune()
        return self._candidates[0]

    def _prune(self) -> None:
        examples = np.concatenate(self._candidates)
        # Flipping the low 31 bits of positive floats makes integer order equal descending float
        # order, so a single integer sort orders by (feature, -value).
        bits = examples["value"].view(np.uint32)
        value_keys = np.where(bits >> 31, bits, bits ^ 0x7FFFFFFF)
        keys = examples["feature"].astype(np.int64) << 32 | value_keys
        order = np.argsort(keys)
        # Break ties by sentence ID.
        is_run_start = mark_run_starts(keys[order])
        tied_ranks = np.flatnonzero(~(is_run_start & np.append(is_run_start[1:], True)))
        ties = order[tied_ranks]
        order[tied_ranks] = ties[np.lexsort((examples["sentence"][ties], keys[ties]))]

        starts = np.flatnonzero(mark_run_starts(examples["feature"][order]))
        ranks = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
        kth_examples = examples[order[ranks == EXAMPLES_PER_FEATURE - 1]]
        self._lower_bounds[kth_examples["feature"]] = kth_examples["value"]
        self._candidates = [examples[order[ranks < EXAMPLES_PER_FEATURE]]]


def _find_sentence_maxima(
    features: np.ndarray, sentence_ids: np.ndarray, positions: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the first maximum of each (feature, sentence), given activations in token order."""
    order = np.argsort(features.astype(np.int64) << 32 | np.arange(len(features)))
    features, sentence_ids, values = features[order], sentence_ids[order], values[order]
    is_run_start = mark_run_starts(features) | mark_run_starts(sentence_ids)
    run_ids = np.cumsum(is_run_start) - 1
    run_maxima = np.maximum.reduceat(values, np.flatnonzero(is_run_start))
    argmax = np.flatnonzero(values == run_maxima[run_ids])
    argmax = argmax[mark_run_starts(run_ids[argmax])]
    maxima = np.empty(len(argmax), EXAMPLE_DTYPE)
    maxima["feature"], maxima["sentence"] = features[argmax], sentence_ids[argmax]
    maxima["position"], maxima["value"] = positions[order[argmax]], values[argmax]
    maxima["old_row"] = -1
    return maxima
