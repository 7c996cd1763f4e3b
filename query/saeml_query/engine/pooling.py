"""Pools the selected tokens' activations per sentence, per pair or per group.

Every aggregation scans the shards, assigns token roles, and runs a kernel on each chunk. The job
size alone determines whether the kernel is NumPy or Numba.
"""

from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeVar, get_args

import numpy as np

from saeml_query.arguments import Pool, check_choice, check_number
from saeml_query.engine.groups import Groups
from saeml_query.engine.kernels import (
    POOLED_DTYPE,
    ROLE_INSIDE,
    ROLE_OUTSIDE,
    ROLE_SKIP,
    numpy_kernels,
)
from saeml_query.engine.query_context import Columns, QueryContext
from saeml_query.engine.scan import ScanChunk, TokenRoleAssigner, scan_shards
from saeml_query.engine.selection import Selection
from saeml_query.engine.tasks import map_tasks
from saeml_query.engine.token_filter import TokenFilter, TokenPositions
from saeml_query.engine.vectors import SentenceVectors
from saeml_schema.format.manifest_schema import Sae

T = TypeVar("T")

# Above this many activations, the Numba kernels amortise their load time within a few queries.
MAX_NUMPY_ACTIVATIONS = 6_000_000
# Pairs are pooled in blocks of about this many activations, so memory does not grow with the store.
BLOCK_ACTIVATIONS = 2_000_000
_SCATTERED_BLOCK_FACTOR = 8  # see `order_rows`
_MAX_PENDING_ROWS = 300_000  # partial aggregates buffered before a merge


def normalize_threshold(threshold: float | None) -> float:
    """Round to float32, the dtype of activations. None becomes -inf, to keep negative values."""
    if threshold is None:
        return -np.inf
    check_number("threshold", threshold)
    return float(np.float32(min(threshold, 3.4e38)))  # larger values overflow float32


def normalize_pool(pool: Pool) -> Pool:
    return "any" if check_choice("pool", pool, get_args(Pool)) == "max" else pool


def estimate_sentence_activations(selection: Selection, sae: Sae, pool: Pool = "any") -> float:
    """Return the mean number of activations per sentence at the tokens that `pool` reads."""
    shards = selection.context.manifest.get_shards(sae.name)
    divisor = shards.n_tokens if pool.startswith("last") else shards.n_sentences
    return max(shards.n_activations / max(divisor, 1), 1)


def select_kernels(selection: Selection, sae: Sae, n_sentences: int, pool: Pool) -> ModuleType:
    activations_per_sae = n_sentences * estimate_sentence_activations(selection, sae, pool)
    if activations_per_sae * len(selection.saes) <= MAX_NUMPY_ACTIVATIONS:
        return numpy_kernels
    from saeml_query.engine.kernels import numba_kernels

    return numba_kernels


class SentencePooler:
    """Pools each sentence into a vector of its selected features' values above `threshold`."""

    def __init__(
        self,
        selection: Selection,
        sae: Sae,
        pool: Pool,
        threshold: float | None,
        n_sentences: int,  # in the whole job, which may span several calls
        with_values: bool = True,  # False produces feature sets
        *,
        as_rates: bool = False,  # a value is then the fraction of tokens above `threshold`
    ) -> None:
        self._as_rates = as_rates
        self.selection, self.sae, self.with_values = selection, sae, with_values
        self.pool, self.threshold = normalize_pool(pool), normalize_threshold(threshold)
        self.kernels = select_kernels(selection, sae, n_sentences, self.pool)
        self._roles = TokenRoleAssigner(selection.tokens, pool=self.pool)
        selection.context.log_comment(f"Sentences are pooled from the Zarr shards, by {self.pool}.")

    def map_chunks(
        self, sorted_ids: np.ndarray, process: Callable[[ScanChunk], T], in_parallel: bool = True
    ) -> Iterator[T]:
        """Yield `process(chunk)` for each chunk, which is ready for `pool_chunk`."""
        snapshot = self.selection.context.snapshot
        needs_values = (self.with_values and not self._as_rates) or self.pool == "mean"
        bound = None if needs_values else self.threshold
        return scan_shards(snapshot, self.sae, sorted_ids, self._roles, process, in_parallel, bound)

    def pool_sentences(self, sorted_ids: np.ndarray, in_parallel: bool = True) -> SentenceVectors:
        chunk_vectors = self.map_chunks(sorted_ids, self.pool_chunk, in_parallel)
        return SentenceVectors.concatenate(list(chunk_vectors))

    def pool_chunk(self, chunk: ScanChunk) -> SentenceVectors:
        arguments = chunk.get_kernel_arrays(), chunk.block_indices, self.sae.width
        values = chunk.block.data
        if self._as_rates:
            is_active = (
                values > self.threshold if len(values) else np.ones(len(chunk.block.indices), bool)
            )
            arrays = *arguments[0][:-1], is_active.astype(np.float32)
            sizes, features, values = self.kernels.pool_by_sentence(
                arrays, *arguments[1:], True, np.float32(0)
            )
        elif len(values):
            is_mean, threshold = self.pool == "mean", np.float32(self.threshold)
            sizes, features, values = self.kernels.pool_by_sentence(*arguments, is_mean, threshold)
        else:
            sizes, features = self.kernels.list_active_features(*arguments)
        values = values if self.with_values else np.empty(0, np.float32)
        vectors = SentenceVectors(chunk.sentence_ids, sizes, features, values)
        mask = self.selection.features.build_mask(self.sae)
        return vectors if mask is None else vectors.filter_entries(mask[vectors.features])

    def count_overlaps(self, sets: SentenceVectors, pairs: Iterable[np.ndarray]) -> np.ndarray:
        """Return the intersection, left and right sizes for `pairs`: (left IDs, right IDs)."""
        rows, width = [sets.find_rows(side) for side in pairs], self.sae.width
        shared = self.kernels.count_shared_features(sets.indptr, sets.features, *rows, width)
        return np.array([shared, *(sets.sizes[side] for side in rows)])


def order_rows(selection: Selection, sae: Sae, sentence_ids: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the read order and the block size for `sentence_ids` of shape (1 or 2, row count).

    Nearby sentence IDs are adjacent on disk, so pairs are sorted by their lower ID. If the higher
    IDs are then scattered, each block decodes much unused data, so fewer, larger blocks are used.
    """
    row_activations = estimate_sentence_activations(selection, sae) * len(sentence_ids)
    block_size = max(int(BLOCK_ACTIVATIONS / row_activations), 1)
    order = np.argsort(sentence_ids.min(axis=0), kind="stable")
    gaps = np.abs(np.diff(sentence_ids.max(axis=0)[order]))
    if len(order) > block_size and np.median(gaps) > block_size:
        block_size *= _SCATTERED_BLOCK_FACTOR
    return order, block_size


def map_pair_blocks(
    selection: Selection,
    sae: Sae,
    sentence_ids: np.ndarray,
    process: Callable[[np.ndarray], T],
) -> Iterator[tuple[np.ndarray, T]]:
    """Yield `(pair_indices, process(ids))` for each block of pairs. `ids` has a row per side."""
    order, block_size = order_rows(selection, sae, sentence_ids)
    blocks = np.array_split(order, max(-(-len(order) // block_size), 1))
    tasks = [sentence_ids[:, rows] for rows in blocks]
    return zip(blocks, map_tasks(selection.context.snapshot, process, tasks), strict=True)


class GroupAggregates(NamedTuple):
    features: Columns  # the fields of POOLED_DTYPE, sorted by group_id and feature
    totals: Columns  # group_id, all_sentences, all_tokens, inside_tokens

    def register_tables(self, context: QueryContext) -> tuple[str, str]:
        pooled = context.register_arrays("pooled", self.features, "pooled from the Zarr shards")
        return pooled, context.register_arrays("totals", self.totals, "the size of each group")


def aggregate_by_group(
    selection: Selection,
    sae: Sae,
    groups: Groups,
    threshold: float | None,
    *,
    inside: TokenFilter | None = None,
    positions: TokenPositions | None = None,
    pool: Pool = "any",
    with_values: bool = True,
) -> GroupAggregates:
    """Aggregate each selected feature per group, over the selected tokens or `positions`.

    `pool` determines which sentences have a feature. `inside` adds the columns `inside` and
    `share`, and `with_values` adds `sum` and `max`.
    """
    ids, pool = groups.sentence_ids, normalize_pool(pool)
    pooler = SentencePooler(selection, sae, pool, threshold, len(ids)) if pool == "mean" else None
    threshold = normalize_threshold(threshold)
    if positions is None:
        kernels = select_kernels(selection, sae, len(ids), pool)
    else:  # one token per position, as with "last"
        kernels = select_kernels(selection, sae, len(positions.sentence_ids), "last")

    def aggregate_chunk(chunk: ScanChunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        group_ids = groups.get_group_ids(chunk.sentence_ids).astype(np.int32)
        arrays, selected, n_ids = chunk.get_kernel_arrays(), chunk.block_indices, len(group_ids)
        if pooler:  # treat each sentence's mean vector as its only token
            means = pooler.pool_chunk(chunk)
            selected, mean_roles = np.arange(n_ids), np.full(n_ids, ROLE_OUTSIDE, np.uint8)
            indices = means.features.astype(chunk.block.indices.dtype)
            indptr = means.indptr.astype(chunk.block.indptr.dtype)
            arrays = np.arange(n_ids + 1), mean_roles, indptr, indices, means.values
        order = np.argsort(group_ids, kind="stable")
        rows = kernels.pool_by_group(
            arrays, selected[order], group_ids[order], sae.width, np.float32(threshold), with_values
        )
        masks = chunk.token_roles != ROLE_SKIP, chunk.token_roles == ROLE_INSIDE
        counts = [np.ones(n_ids, np.int64), *map(chunk.sum_by_sentence, masks)]
        return rows, group_ids, np.array(counts)

    names = ["n_sentences", "count"]
    if inside:
        names += ["inside", "share"]
    if with_values:
        names += ["sum", "max"]
    totals = np.zeros((3, groups.group_count), np.int64)
    merged, pending, n_pending = _merge_aggregates([], names, sae.width), [], 0
    snapshot, bound = selection.context.snapshot, None if with_values or pooler else threshold
    roles = TokenRoleAssigner(selection.tokens, inside, pool, positions)
    chunks = scan_shards(snapshot, sae, ids, roles, aggregate_chunk, presence_threshold=bound)
    for rows, group_ids, counts in chunks:
        for total, count in zip(totals, counts, strict=True):
            np.add.at(total, group_ids, count)
        pending.append(rows)
        if (n_pending := n_pending + len(rows)) > max(_MAX_PENDING_ROWS, len(merged["group_id"])):
            merged = _merge_aggregates([merged, *pending], names, sae.width)
            pending, n_pending = [], 0
    merged = _merge_aggregates([merged, *pending], names, sae.width)
    if (mask := selection.features.build_mask(sae)) is not None:
        merged = {name: column[mask[merged["feature"]]] for name, column in merged.items()}
    used_ids = np.flatnonzero(totals[0])  # of the non-empty groups
    names = ["group_id", "all_sentences", "all_tokens", "inside_tokens"]
    return GroupAggregates(merged, dict(zip(names, [used_ids, *totals[:, used_ids]], strict=True)))


def _merge_aggregates(tables: list[np.ndarray | Columns], names: list[str], width: int) -> Columns:
    """Reduce `tables` of partial aggregates to the columns `names`, per group and feature."""

    def get_column(name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, POOLED_DTYPE[name]), *(rows[name] for rows in tables)])

    keys = get_column("group_id").astype(np.int64) * width + get_column("feature")
    keys, codes = numpy_kernels.factorize_keys(keys)
    group_ids, features = np.divmod(keys, width)
    merged = {"group_id": group_ids, "feature": features.astype(np.int32)}
    for name in names:
        if name == "max":
            merged[name] = np.full(len(keys), -np.inf, np.float32)
            np.maximum.at(merged[name], codes, get_column(name))
        else:
            sums = np.bincount(codes, get_column(name), len(keys))
            merged[name] = sums.astype(np.int64 if POOLED_DTYPE[name].kind == "i" else np.float64)
    return merged
