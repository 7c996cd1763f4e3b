"""Finds each source feature's most correlated feature in a target SAE, in bounded memory.

The two SAEs give two sparse matrices with the same rows, which are tokens or sentences. With zeros
included, the correlation of columns x and y over n rows is

    (x·y - scaled_sum(x) scaled_sum(y)) inverse_norm(x) inverse_norm(y)
    scaled_sum(x) = sum(x) / √n,   inverse_norm(x) = 1 / √(x·x - scaled_sum(x)²)

so only the dot products need both matrices. They do not fit in memory (4 billion for two SAEs of
width 65k), so they are computed one tile of features at a time, keeping only the best matches.

If the activations fit in memory, they are read once and the tiles fit the CPU cache. Otherwise
they are reread for each tile, so the tiles are as large as memory allows.

A rare feature's row of dot products is mostly zero, so it stays sparse (see `sparse_matches`).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from operator import add
from types import ModuleType
from typing import TypeVar

import numpy as np
from scipy.sparse import csc_array, csr_array

from saeml_query.engine.comparison.sparse_matches import (
    BestMatches,
    MatchesPair,
    Moments,
    SparseMatcher,
)
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.group_tiles import split_by_cost
from saeml_query.engine.kernels import SparseArrays, numpy_kernels
from saeml_query.engine.pooling import SentencePooler, estimate_sentence_activations
from saeml_query.engine.scan import read_token_matrix
from saeml_query.engine.selection import Selection
from saeml_query.engine.tasks import map_in_threads, map_tasks
from saeml_schema.format.csr_block import get_index_dtype
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import get_tile_bytes

T = TypeVar("T")
Operands = tuple[SparseArrays, SparseArrays]  # of one block of rows: source CSC and target CSR

BLOCK_ACTIVATIONS = 6_000_000  # per block of rows, summed over both SAEs
MAX_IN_MEMORY_ACTIVATIONS = 150_000_000  # at 6 to 8 bytes each
SMALL_TILE_SIZE, LARGE_TILE_SIZE = 2**19, 2**27  # dot products, at 8 bytes each
MAX_NUMPY_ACTIVATIONS, _MAX_NUMPY_FEATURE_PAIRS = 1_500_000, 2**24
_TILES_PER_TASK = 32
SPARSE_COST_RATIO = 32  # the time of a sparse dot product, over that of a dense one
SPARSE_TILE_SIZE = 2**20  # dot products of a task, when the activations are in memory
_BYTES_PER_SPARSE_PRODUCT, _BYTES_PER_BLOCK_ACTIVATION = 80, 40


class ActivationMatrix:
    """One SAE's activation matrix, with a row per token or per pooled sentence."""

    def __init__(self, selection: Selection, sae: Sae, by_token: bool, n_sentences: int) -> None:
        selection = replace(selection, features=FeatureFilter())
        self.selection, self.sae = selection, sae
        self._pooler = None if by_token else SentencePooler(selection, sae, "any", 0.0, n_sentences)

    def read_rows(self, sorted_ids: np.ndarray) -> csr_array:
        if self._pooler:
            vectors = self._pooler.pool_sentences(sorted_ids, in_parallel=False)
            return vectors.take(sorted_ids).to_csr(self.sae.width)
        snapshot, tokens = self.selection.context.snapshot, self.selection.tokens
        return read_token_matrix(snapshot, self.sae, sorted_ids, tokens, in_parallel=False)


@dataclass(frozen=True)
class FeatureCorrelator:
    source: ActivationMatrix
    target: ActivationMatrix
    ids: np.ndarray  # sorted IDs of the sentences ingested with both SAEs

    def swap_sides(self) -> "FeatureCorrelator":
        return FeatureCorrelator(self.target, self.source, self.ids)

    def compute_source_moments(self) -> Moments:
        width = self.source.sae.width

        def sum_block(ids: np.ndarray) -> tuple[int, np.ndarray]:
            matrix = self.source.read_rows(ids)
            features, values = matrix.indices.astype(np.intp), matrix.data.astype(np.float64)
            powers = None, values, values * values  # bincount treats None as weights of 1
            return matrix.shape[0], np.array([np.bincount(features, x, width) for x in powers])

        n_rows, totals = 0, np.zeros((3, width))
        for n_block_rows, block_sums in self._map_blocks(sum_block):
            n_rows, totals = n_rows + n_block_rows, totals + block_sums
        counts, sums, squares = totals
        scaled_sums = sums / np.sqrt(max(n_rows, 1))
        centered_squares = squares - scaled_sums**2
        centered_squares[centered_squares <= 1e-9 * squares] = np.nan  # constant, up to rounding
        return Moments(scaled_sums, 1 / np.sqrt(centered_squares), counts, n_rows)

    def find_best_matches(
        self, features: np.ndarray, source: Moments, target: Moments
    ) -> MatchesPair:
        """Match the sorted source `features` against all target features, in both directions.

        From target to source, a pair whose dot product is 0 may be missed.
        """
        target_count = target.active_counts.sum()
        product_counts = source.active_counts[features] * (target_count / max(target.row_count, 1))
        is_sparse = product_counts * SPARSE_COST_RATIO < self.target.sae.width
        n_activations = source.active_counts[features].sum() + target_count
        is_in_memory = 8 * n_activations <= get_tile_bytes(8 * MAX_IN_MEMORY_ACTIVATIONS)
        search = _TileSearch(self, source, target, is_in_memory)
        forward, backward = search.create_matches()
        for tile_forward, tile_backward in chain(
            search.match_sparse(features[is_sparse], product_counts[is_sparse]),
            search.match_dense(features[~is_sparse]),
        ):
            forward.update(tile_forward)
            backward.update(tile_backward)
        return forward, backward

    def read_blocks(self, features: np.ndarray) -> Iterator[Operands]:
        return self._map_blocks(partial(self._read_operands, features))

    def count_coactivations(self, matches: np.ndarray) -> np.ndarray:
        """Count, per source feature, the rows in which the feature and its match are active."""
        # The kernel is linear in the activations, so their count alone decides on Numba.
        kernels, width = self.select_kernels(0), self.target.sae.width

        def count_block(ids: np.ndarray) -> np.ndarray:
            sides = (_to_kernel_arrays(side.read_rows(ids)) for side in (self.source, self.target))
            return np.asarray(kernels.count_coactivations(*sides, matches, width))

        return sum(self._map_blocks(count_block), np.zeros(len(matches), np.int64))

    def _read_operands(self, features: np.ndarray, ids: np.ndarray) -> Operands:
        indptr, indices, data = _to_kernel_arrays(self.target.read_rows(ids))
        target_csr = indptr, indices.astype(get_index_dtype(self.target.sae.width)), data
        return _to_kernel_arrays(self.source.read_rows(ids)[:, features].tocsc()), target_csr

    @property
    def _activations_per_sentence(self) -> float:
        sides = self.source, self.target
        return sum(estimate_sentence_activations(side.selection, side.sae) for side in sides)

    def select_kernels(self, n_feature_pairs: int) -> ModuleType:
        n_activations = len(self.ids) * self._activations_per_sentence
        if n_feature_pairs <= _MAX_NUMPY_FEATURE_PAIRS and n_activations <= MAX_NUMPY_ACTIVATIONS:
            return numpy_kernels
        from saeml_query.engine.kernels import numba_kernels

        return numba_kernels

    def _map_blocks(self, process: Callable[[np.ndarray], T]) -> Iterator[T]:
        # Several blocks are in flight, so one gets a third of a tile.
        block_bytes = get_tile_bytes(3 * _BYTES_PER_BLOCK_ACTIVATION * BLOCK_ACTIVATIONS) // 3
        step = max(
            int(block_bytes / _BYTES_PER_BLOCK_ACTIVATION / self._activations_per_sentence), 1
        )
        blocks = [self.ids[start : start + step] for start in range(0, len(self.ids), step)]
        return map_tasks(self.source.selection.context.snapshot, process, blocks, block_bytes)


@dataclass(frozen=True)
class _TileSearch:
    """Yields the best matches of each tile of source features."""

    correlator: FeatureCorrelator
    source: Moments
    target: Moments
    is_in_memory: bool

    @property
    def width(self) -> int:
        return self.correlator.target.sae.width

    def create_matches(self) -> MatchesPair:
        source_width = self.correlator.source.sae.width
        return BestMatches.create_empty(source_width), BestMatches.create_empty(self.width)

    def match_dense(self, features: np.ndarray) -> Iterator[MatchesPair]:
        kernels = self.correlator.select_kernels(len(features) * self.width)
        moments = self.source[:2], self.target[:2]
        tile_size = SMALL_TILE_SIZE if self.is_in_memory else self._large_tile_bytes // 8
        height = max(tile_size // self.width, 1)

        def search(blocks: Iterable[Operands], start: int, subset: np.ndarray) -> MatchesPair:
            best, products = self.create_matches(), np.zeros((min(height, len(subset)), self.width))
            for offset in range(0, len(subset), height):
                tile = subset[offset : offset + height]
                for operands in blocks:
                    kernels.accumulate_products(products[: len(tile)], start + offset, *operands)
                kernels.update_best_matches(products, tile, *moments, *map(tuple, best))
            return best

        step = height * _TILES_PER_TASK if self.is_in_memory else height
        tasks = split_by_cost(np.ones(len(features), np.int64), step)
        yield from self._map_tasks(search, features, tasks, 48 * self.width)

    def match_sparse(self, features: np.ndarray, costs: np.ndarray) -> Iterator[MatchesPair]:
        """`costs` estimates each feature's number of non-zero dot products."""
        matcher = SparseMatcher(self.source, self.target)

        def search(blocks: Iterable[Operands], start: int, subset: np.ndarray) -> MatchesPair:
            columns = slice(start, start + len(subset))
            products = (_multiply_sparse(block, columns, self.width) for block in blocks)
            return matcher.match_tile(subset, reduce(add, products))

        max_size = max(self._large_tile_bytes // _BYTES_PER_SPARSE_PRODUCT, 1)
        tile_size = min(SPARSE_TILE_SIZE, max_size) if self.is_in_memory else max_size
        tasks = split_by_cost(costs + 1, tile_size)
        yield from self._map_tasks(search, features, tasks, _BYTES_PER_SPARSE_PRODUCT * tile_size)

    @property
    def _large_tile_bytes(self) -> int:
        return get_tile_bytes(8 * LARGE_TILE_SIZE)

    def _map_tasks(
        self,
        search: Callable[[Iterable[Operands], int, np.ndarray], MatchesPair],
        features: np.ndarray,
        tasks: list[slice],
        task_bytes: int,
    ) -> Iterator[MatchesPair]:
        """Yield `search(blocks, start, subset)`, where `subset[i]` is source column `start + i`."""
        read_blocks = self.correlator.read_blocks
        if not (self.is_in_memory and tasks):
            return (search(read_blocks(features[task]), 0, features[task]) for task in tasks)
        blocks = list(read_blocks(features))
        return map_in_threads(
            lambda task: search(blocks, task.start, features[task]), tasks, task_bytes
        )


def _multiply_sparse(operands: Operands, columns: slice, width: int) -> csr_array:
    """Return the float64 dot products of the source `columns` with each target column."""
    (indptr, rows, values), (target_indptr, features, target_values) = operands
    indptr = indptr[columns.start : columns.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    # Gathering only the needed target rows keeps a tile's cost independent of the block's size.
    used_rows, rows = np.unique(rows[entries], return_inverse=True)
    sizes = target_indptr[used_rows + 1] - target_indptr[used_rows]
    gathered = expand_ranges(target_indptr[used_rows], sizes)
    source = values[entries], rows, indptr - indptr[0]
    target = target_values[gathered], features[gathered], compute_offsets(sizes)
    left = csr_array(source, (len(indptr) - 1, len(used_rows)), np.float64)
    return left @ csr_array(target, (len(used_rows), width), np.float64)


def _to_kernel_arrays(matrix: csr_array | csc_array) -> SparseArrays:
    """Cast the indices to int32, whatever SciPy chose, so that each kernel compiles once."""
    indptr = matrix.indptr.astype(np.int32, copy=False)
    return indptr, matrix.indices.astype(np.int32, copy=False), matrix.data
