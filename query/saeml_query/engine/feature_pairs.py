"""Finds the pairs of features that co-occur most strongly, among all pairs of one SAE.

A width of 65k has two billion pairs, so their counts are never held at once. The activations are
held instead, at two bytes each, and are counted one feature at a time, keeping the best pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from saeml_query.arguments import CooccurrenceLevel, CooccurrenceSort
from saeml_query.engine.group_tiles import split_by_cost
from saeml_query.engine.kernels import ROLE_SKIP
from saeml_query.engine.kernels.cooccurrence_kernels import collect_tails, score_pairs
from saeml_query.engine.pooling import SentencePooler, normalize_threshold
from saeml_query.engine.scan import ScanChunk
from saeml_query.engine.selection import Selection
from saeml_query.engine.tasks import map_in_threads
from saeml_schema.format.csr_block import get_index_dtype
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import get_tile_bytes

TILE_ENTRIES = 2**25  # entries transposed at a time, at 8 bytes each
TASK_PAIRS = 2**21  # candidate pairs per task, at up to 20 bytes each
_BYTES_PER_ROW, _BYTES_PER_KEPT_PAIR = 12, 150


class ScoredPairs(NamedTuple):
    pairs: np.ndarray  # a row of (column, greater column, joint count) per pair
    scores: np.ndarray


@dataclass(frozen=True)
class PresenceMatrix:
    """A boolean CSR matrix with sorted rows, which are tokens or sentences."""

    indptr: np.ndarray
    columns: np.ndarray
    marginals: np.ndarray  # entries per column

    def find_best_pairs(self, sort: CooccurrenceSort, min_count: int, limit: int) -> ScoredPairs:
        """Return up to `limit` pairs, unsorted. Ties go to higher counts, then lower columns."""
        row_count, log_marginals = len(self.indptr) - 1, np.log(self.marginals)
        batches = [ScoredPairs(np.empty((0, 3), np.int32), np.empty(0))]
        min_score, buffered_count = -np.inf, 0

        def score_columns(tails: np.ndarray, task: tuple[int, np.ndarray]) -> ScoredPairs:
            start, offsets = task
            totals = self.marginals, log_marginals, row_count
            bounds = sort == "npmi", min_count, min_score  # a stale `min_score` is only lower
            return ScoredPairs(*score_pairs(self.columns, tails, offsets, start, *totals, *bounds))

        max_row_size = int(np.diff(self.indptr).max(initial=0))
        max_pairs = np.minimum(self.marginals * max_row_size // min_count, len(self.marginals))
        for start, offsets, tails in self._iter_tiles():
            slices = split_by_cost(max_pairs[start : start + len(offsets) - 1], TASK_PAIRS)
            tasks = [(start + part.start, offsets[part.start : part.stop + 1]) for part in slices]
            for batch in map_in_threads(partial(score_columns, tails), tasks, 40 * TASK_PAIRS):
                batches.append(batch)
                if (buffered_count := buffered_count + len(batch.scores)) > 2 * limit:
                    batches, buffered_count = [_select_best(batches, limit)], limit
                    min_score = float(batches[0].scores.min())
            del tails  # free this tile before the next is allocated
        return _select_best(batches, limit)

    def _iter_tiles(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (first column, offsets, tails), as `collect_tails` defines them, for each tile."""
        offsets, cursors = compute_offsets(self.marginals), self.indptr[:-1].copy()
        for part in split_by_cost(self.marginals, _get_tile_entries()):
            start, stop = part.start, part.stop
            tile = offsets[start : stop + 1] - offsets[start]
            yield start, tile, collect_tails(cursors, self.indptr, self.columns, start, tile)


def estimate_pair_bytes(entry_count: int, row_count: float, column_count: int, limit: int) -> float:
    """Estimate the peak memory of `read_presence_matrix` and `find_best_pairs`."""
    matrix_bytes = entry_count * np.dtype(get_index_dtype(column_count)).itemsize
    pair_bytes = _BYTES_PER_KEPT_PAIR * min(limit, column_count**2 // 2)
    tile_bytes = 8 * min(entry_count, _get_tile_entries())
    return matrix_bytes + _BYTES_PER_ROW * row_count + tile_bytes + pair_bytes


def _get_tile_entries() -> int:
    return max(get_tile_bytes(16 * TILE_ENTRIES) // 16, 1)  # half a tile, since tasks need the rest


def _select_best(batches: list[ScoredPairs], limit: int) -> ScoredPairs:
    """Merge `batches`, whose pairs are in ascending order, and keep the best in that order."""
    pairs, scores = map(np.concatenate, zip(*batches, strict=True))
    if len(scores) <= limit:
        return ScoredPairs(pairs, scores)
    cutoff = np.partition(scores, -limit)[-limit]
    is_kept, ties = scores > cutoff, np.flatnonzero(scores == cutoff)
    is_kept[ties[np.argsort(-pairs[ties, 2], kind="stable")[: limit - is_kept.sum()]]] = True
    return ScoredPairs(pairs[is_kept], scores[is_kept])


def read_presence_matrix(
    selection: Selection,
    sae: Sae,
    sorted_ids: np.ndarray,
    *,
    features: np.ndarray,
    by: CooccurrenceLevel,
    threshold: float | None,
    entry_count: int,
) -> PresenceMatrix:
    """Read the sorted `features` as columns. They must be active `entry_count` times in all."""
    pooler = SentencePooler(selection, sae, "any", threshold, len(sorted_ids), with_values=False)

    def read_chunk(chunk: ScanChunk) -> csr_array:
        block, selected = chunk.block, chunk.block_indices
        if by == "sentence":
            sets = pooler.pool_chunk(chunk)
            matrix = _build_boolean_matrix(sets.indptr, sets.features, sae.width)
        else:
            matrix = _build_boolean_matrix(block.indptr, block.indices, sae.width)
            if len(block.data):  # otherwise, all values are known to exceed the threshold
                matrix.data = block.data > normalize_threshold(threshold)
            rows = expand_ranges(compute_offsets(block.lengths)[selected], block.lengths[selected])
            matrix = matrix[rows[chunk.token_roles[rows] != ROLE_SKIP]]
            matrix.eliminate_zeros()
        matrix = matrix if len(features) == sae.width else matrix[:, features]
        matrix.sort_indices()
        return matrix

    columns, offset = np.empty(entry_count, get_index_dtype(len(features))), 0
    row_stops, marginals = [np.zeros(1, np.uint32)], np.zeros(len(features), np.int64)
    for matrix in pooler.map_chunks(sorted_ids, read_chunk):
        columns[offset : offset + matrix.nnz] = matrix.indices
        row_stops.append((matrix.indptr[1:] + offset).astype(np.uint32))
        marginals += np.bincount(matrix.indices, minlength=len(features))
        offset += matrix.nnz
    return PresenceMatrix(np.concatenate(row_stops), columns, marginals)


def _build_boolean_matrix(indptr: np.ndarray, indices: np.ndarray, width: int) -> csr_array:
    arrays = np.ones(len(indices), bool), indices.astype(np.int32), indptr.astype(np.int32)
    return csr_array(arrays, shape=(len(indptr) - 1, width))
