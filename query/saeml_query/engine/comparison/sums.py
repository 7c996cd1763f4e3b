"""Accumulates the sufficient statistics of all tests in one scan.

A row is a sentence or a pair of sentences. Rows are pooled in blocks, and each `Accumulator` adds a
block to a dense table with one entry per feature. A task is a run of blocks that holds whole
clusters, so the tables of different tasks merge by addition.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from saeml_query.engine import pooling
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.tasks import map_tasks
from saeml_query.engine.vectors import SentenceVectors
from saeml_schema.format.id_ranges import mark_run_starts, sort_unique
from saeml_schema.read.shard_reader import plan_chunks

Task = list[np.ndarray]  # the row indices of each block
_MIN_BLOCKS_PER_TASK = 2


@dataclass(frozen=True)
class PooledBlock:
    rows: np.ndarray  # the indices of the block's rows among all rows; clusters are consecutive
    vectors: SentenceVectors
    vector_indices: np.ndarray  # shape (1 or 2 sentences per row, len(rows))
    kernels: ModuleType


class Accumulator(ABC):
    """A table of per-feature sums. `scan_sums` stores the total over all rows in `sums`."""

    sums: np.ndarray

    def __init__(self, shape: tuple[int, ...], dtype: type) -> None:
        self.shape, self._dtype = shape, dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(self._dtype).itemsize

    def create_table(self) -> np.ndarray:
        return np.zeros(self.shape, self._dtype)

    @abstractmethod
    def add_block(self, sums: np.ndarray, block: PooledBlock) -> None:
        """Add `block` to a task's `sums`. This runs under the rules of `map_tasks`."""

    def finish_cluster(self, sums: np.ndarray) -> None:  # noqa: B027
        """Complete the `sums` of a task that is one cluster, which may span several blocks."""


class CellCounts(Accumulator):
    """`sums[cell, feature]` counts the sentences with the feature. `cells` is -1 to skip a row."""

    def __init__(self, cells: np.ndarray, cell_count: int, width: int) -> None:
        super().__init__((cell_count, width), np.int32)
        self._cells = cells

    def add_block(self, sums: np.ndarray, block: PooledBlock) -> None:
        cells, vectors = self._cells[block.rows], block.vectors
        indices = block.vector_indices[0, cells >= 0]
        block.kernels.count_features(
            vectors.indptr, vectors.features, indices, cells[cells >= 0], sums
        )


class PairCounts(Accumulator):
    """`sums[cell, :, feature]` counts pairs with the feature on the left, the right and both."""

    def __init__(self, cells: np.ndarray, cell_count: int, width: int) -> None:
        super().__init__((cell_count, 3, width), np.int32)
        self._cells = cells

    def add_block(self, sums: np.ndarray, block: PooledBlock) -> None:
        arrays = block.vectors.indptr, block.vectors.features, *block.vector_indices
        block.kernels.count_feature_pairs(*arrays, self._cells[block.rows], sums)


class CellTotals(Accumulator):
    """`sums[cell, feature]` totals the values, their squares and 1. A pair has two `cells`."""

    def __init__(self, cells: np.ndarray, cell_count: int, width: int) -> None:
        super().__init__((cell_count, width, 3), np.float64)
        self._cells = np.atleast_2d(cells)

    def add_block(self, sums: np.ndarray, block: PooledBlock) -> None:
        indices, cells = block.vector_indices.ravel(), self._cells[:, block.rows].ravel()
        weights = np.ones((len(indices), 2))
        block.kernels.sum_weighted(block.vectors.csr_arrays, indices, cells, weights, sums)


def scan_sums(
    poolers: Sequence[SentencePooler],
    sentence_ids: np.ndarray,
    cluster_ids: np.ndarray | None,
    accumulators: Sequence[Accumulator],
) -> None:
    """Fill the `accumulators`. `sentence_ids` has shape (len(poolers), row count)."""
    # A task pools several activations per table entry, so that merging the tables costs little.
    table_size = sum(math.prod(accumulator.shape) for accumulator in accumulators)
    blocks_per_task = max(_MIN_BLOCKS_PER_TASK, 16 * table_size // pooling.BLOCK_ACTIVATIONS)

    def run_task(blocks: Task) -> list[np.ndarray]:
        tables = [accumulator.create_table() for accumulator in accumulators]
        for rows in blocks:
            block = _pool_block(poolers, sentence_ids, rows)
            for accumulator, table in zip(accumulators, tables, strict=True):
                accumulator.add_block(table, block)
        if cluster_ids is not None and cluster_ids[blocks[0][0]] == cluster_ids[blocks[-1][-1]]:
            for accumulator, table in zip(accumulators, tables, strict=True):
                accumulator.finish_cluster(table)
        return tables

    tasks = _plan_scan(poolers[0], sentence_ids, cluster_ids, blocks_per_task)
    table_bytes = sum(accumulator.byte_count for accumulator in accumulators)
    totals = [accumulator.create_table() for accumulator in accumulators]
    for tables in map_tasks(poolers[0].selection.context.snapshot, run_task, tasks, table_bytes):
        for total, table in zip(totals, tables, strict=True):
            total += table
    for accumulator, total in zip(accumulators, totals, strict=True):
        accumulator.sums = total


def _plan_scan(
    pooler: SentencePooler,
    sentence_ids: np.ndarray,
    cluster_ids: np.ndarray | None,
    blocks_per_task: int,
) -> list[Task]:
    selection, sae = pooler.selection, pooler.sae
    order, block_size = pooling.order_rows(selection, sae, sentence_ids)
    if cluster_ids is None and len(sentence_ids) == 1:  # a block is then exactly one read
        ids = sentence_ids[0, order]
        chunks = plan_chunks(selection.context.snapshot, sae.name, ids) if len(ids) else []
        blocks = [order[np.searchsorted(ids, chunk_ids)] for _, chunk_ids in chunks]
        return [blocks[i : i + blocks_per_task] for i in range(0, len(blocks), blocks_per_task)]
    is_cluster_start = np.ones(len(order), bool)
    if cluster_ids is not None:  # sort the clusters by first row, to keep reads sequential
        _, firsts, inverse = np.unique(cluster_ids[order], return_index=True, return_inverse=True)
        order = order[np.argsort(firsts[inverse], kind="stable")]
        is_cluster_start = mark_run_starts(cluster_ids[order])
    tasks = _plan_tasks(is_cluster_start, block_size, blocks_per_task)
    return [[order[positions] for positions in task] for task in tasks]


def _plan_tasks(is_cluster_start: np.ndarray, block_size: int, blocks_per_task: int) -> list[Task]:
    """Split row positions into tasks of blocks. A cluster larger than a block is its own task."""
    if not len(positions := np.arange(len(is_cluster_start))):
        return []
    starts = np.flatnonzero(is_cluster_start)
    sizes = np.diff(starts, append=len(positions))
    row_starts, is_large = np.repeat(starts, sizes), np.repeat(sizes > block_size, sizes)
    task_keys = np.where(is_large, -1 - row_starts, row_starts // (block_size * blocks_per_task))
    block_keys = np.where(is_large, positions, row_starts) // block_size
    tasks = np.split(positions, 1 + np.flatnonzero(np.diff(task_keys)))
    return [np.split(task, 1 + np.flatnonzero(np.diff(block_keys[task]))) for task in tasks]


def _pool_block(
    poolers: Sequence[SentencePooler], sentence_ids: np.ndarray, rows: np.ndarray
) -> PooledBlock:
    ids = sentence_ids[:, rows]
    if poolers[0] is poolers[-1]:
        vectors = poolers[0].pool_sentences(sort_unique(ids.ravel()), in_parallel=False)
        return PooledBlock(rows, vectors, vectors.find_rows(ids), poolers[0].kernels)
    left, right = (
        pooler.pool_sentences(sort_unique(side_ids), in_parallel=False)
        for pooler, side_ids in zip(poolers, ids, strict=True)
    )
    indices = np.array([left.find_rows(ids[0]), len(left.sizes) + right.find_rows(ids[1])])
    return PooledBlock(
        rows, SentenceVectors.concatenate([left, right]), indices, poolers[0].kernels
    )
