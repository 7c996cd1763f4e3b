"""Scans the selected sentences' activations: a map over chunks of bounded size, and a merge."""

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from saeml_query.arguments import Pool
from saeml_query.engine.kernels import ROLE_INSIDE, ROLE_OUTSIDE, ROLE_SKIP, ChunkArrays
from saeml_query.engine.query_context import Columns, QueryContext
from saeml_query.engine.tasks import map_tasks
from saeml_query.engine.token_filter import TokenFilter, TokenPositions
from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.id_ranges import compute_offsets, count_sentences, expand_ranges, to_ids
from saeml_schema.format.manifest_schema import Sae, Shard
from saeml_schema.read.shard_reader import plan_chunks, read_block
from saeml_schema.read.snapshot import Snapshot

if TYPE_CHECKING:
    from scipy.sparse import csr_array

T = TypeVar("T")

# True for a token with a letter, digit or combining mark, or with an escaped partial UTF-8 byte.
HAS_LETTER_SQL = r"regexp_matches(token, '[\p{L}\p{N}\p{M}]|\\x[0-9a-f]{2}|<0x')"
_LARGE_CHUNK_RATIO = 100  # a large chunk holds at least 1/100 of its shard's sentences
_MAX_CACHED_SHARDS = 8
_MIN_TASK_COUNT, _MAX_CHUNKS_PER_TASK = 64, 16


class TokenRoleAssigner:
    """Assigns ROLE_SKIP, ROLE_OUTSIDE or ROLE_INSIDE to each token of a chunk."""

    def __init__(
        self,
        tokens: TokenFilter,
        inside: TokenFilter | None = None,
        pool: Pool = "any",  # "last" and "last-word" select one token per sentence
        positions: TokenPositions | None = None,  # selects exactly these tokens
    ) -> None:
        self.tokens, self.inside, self.pool, self.positions = tokens, inside, pool, positions
        self._default_role = ROLE_SKIP if tokens.segments or positions else ROLE_OUTSIDE
        self._cache: dict[str, Columns] = {}  # role overrides by shard path
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TokenRoleAssigner, (self.tokens, self.inside, self.pool, self.positions)

    def assign_roles(
        self, snapshot: Snapshot, shard: Shard, block: CsrBlock, ids: np.ndarray
    ) -> np.ndarray:
        roles = np.full(len(block.indptr) - 1, self._default_role, np.uint8)
        if self.positions is not None:
            sentence_ids, positions = self.positions
            starts, stops = np.searchsorted(sentence_ids, [ids, ids + 1])
            indices = expand_ranges(starts, stops - starts)
            roles[block.find_row_indices(sentence_ids[indices], positions[indices])] = ROLE_OUTSIDE
            return roles
        skips_special = shard.n_special and not self.tokens.special
        if skips_special or self.tokens.segments or self.inside or self.pool == "last-word":
            overrides = self._get_overrides(snapshot, shard, ids)
            span = slice(*np.searchsorted(overrides["sentence"], [ids[0], ids[-1] + 1]))
            rows = block.find_row_indices(overrides["sentence"][span], overrides["position"][span])
            roles[rows] = overrides["role"][span]
        if self.pool.startswith("last"):
            rows = np.flatnonzero(roles)
            row_sentences = np.searchsorted(compute_offsets(block.lengths), rows, side="right")
            roles[rows[:-1][row_sentences[:-1] == row_sentences[1:]]] = ROLE_SKIP
        return roles

    def _get_overrides(self, snapshot: Snapshot, shard: Shard, ids: np.ndarray) -> Columns:
        """Return the role overrides, cached per shard for large chunks to avoid a query each."""
        n_sentences = count_sentences([shard])
        if len(ids) == n_sentences or len(ids) * _LARGE_CHUNK_RATIO < n_sentences:
            return self._query_overrides(snapshot, shard, ids)
        with self._lock:
            if shard.path not in self._cache:
                self._cache[shard.path] = self._query_overrides(snapshot, shard, to_ids([shard]))
                self._cache = dict(list(self._cache.items())[-_MAX_CACHED_SHARDS:])
            return self._cache[shard.path]

    def _query_overrides(self, snapshot: Snapshot, shard: Shard, ids: np.ndarray) -> Columns:
        """Return (sentence, position, role) of tokens with a non-default role, by sentence ID."""
        context, sae = QueryContext(snapshot), snapshot.manifest.saes[shard.sae]
        selected = self.tokens.build_condition(context, sae, ids)
        if self.pool == "last-word":
            selected += f" AND {HAS_LETTER_SQL}"
        inside = self.inside.build_condition(context, sae, ids) if self.inside else "false"
        where = selected if self._default_role == ROLE_SKIP else f"NOT ({selected}) OR {inside}"
        overrides = context.fetch_arrays(
            f"SELECT sentence, position, CASE WHEN NOT ({selected}) THEN {ROLE_SKIP} "
            f"WHEN {inside} THEN {ROLE_INSIDE} ELSE {ROLE_OUTSIDE} END AS role "
            f"FROM {context.select_tokens(sae, ids)} WHERE {where}"
        )
        order = np.argsort(overrides["sentence"], kind="stable")
        return {name: column[order] for name, column in overrides.items()}


class ScanChunk(NamedTuple):
    block: CsrBlock  # may also hold unselected sentences
    sentence_ids: np.ndarray  # of the selected sentences
    block_indices: np.ndarray  # the index in `block` of each selected sentence
    token_roles: np.ndarray  # one per row of the block

    def get_kernel_arrays(self) -> ChunkArrays:
        block, row_offsets = self.block, compute_offsets(self.block.lengths)
        return row_offsets, self.token_roles, block.indptr, block.indices, block.data

    def sum_by_sentence(self, row_values: np.ndarray) -> np.ndarray:
        cumulative_sums = compute_offsets(row_values)[compute_offsets(self.block.lengths)]
        return np.diff(cumulative_sums)[self.block_indices]


def scan_shards(
    snapshot: Snapshot,
    sae: Sae,
    sorted_ids: np.ndarray,
    roles: TokenRoleAssigner,
    process_chunk: Callable[[ScanChunk], T],
    in_parallel: bool = True,
    presence_threshold: float | None = None,
    merge: Callable[[list[T]], T] | None = None,
) -> Iterator[T]:
    """Yield `process_chunk(chunk)` for each chunk, in deterministic but not sentence ID order.

    `process_chunk` runs under the rules of `map_tasks`. Every sentence must have been ingested with
    `sae`. With `merge`, each task reduces the results of its chunks, so that fewer are yielded.

    Pass `presence_threshold` if `process_chunk` only compares values with that threshold. If all of
    a shard's values exceed it, they are not decoded, and the block's `data` is empty.
    """

    def scan_chunk(shard: Shard, ids: np.ndarray) -> T:
        bound = presence_threshold
        needs_values = bound is None or shard.min_value is None or shard.min_value <= bound
        block = read_block(snapshot, shard, ids, needs_values)
        block_indices = np.searchsorted(block.sentences, ids)
        row_roles = roles.assign_roles(snapshot, shard, block, ids)
        return process_chunk(ScanChunk(block, ids, block_indices, row_roles))

    def run_task(task: list[tuple[Shard, np.ndarray]]) -> T:
        results = [scan_chunk(shard, ids) for shard, ids in task]
        return merge(results) if merge and len(results) > 1 else results[0]

    chunks = list(plan_chunks(snapshot, sae.name, sorted_ids))
    step = count_chunks_per_task(len(chunks)) if merge else 1
    tasks = [chunks[start : start + step] for start in range(0, len(chunks), step)]
    return map_tasks(snapshot, run_task, tasks) if in_parallel else map(run_task, tasks)


def read_token_matrix(
    snapshot: Snapshot, sae: Sae, ids: np.ndarray, tokens: TokenFilter, in_parallel: bool = True
) -> "csr_array":
    """Return a row per selected token of the sorted `ids`, ordered by sentence and position."""
    from scipy.sparse import vstack

    def select_rows(chunk: ScanChunk) -> tuple[np.ndarray, "csr_array"]:
        block, selected, matrix = chunk.block, chunk.block_indices, chunk.block.to_matrix()
        rows = expand_ranges(compute_offsets(block.lengths)[selected], block.lengths[selected])
        rows = rows[chunk.token_roles[rows] != ROLE_SKIP]
        matrix = matrix if len(rows) == matrix.shape[0] else matrix[rows]
        return block.compute_row_keys()[0][rows], matrix

    chunks = scan_shards(snapshot, sae, ids, TokenRoleAssigner(tokens), select_rows, in_parallel)
    chunk_ids, matrices = zip(*chunks, strict=True)
    matrix, sentence_ids = vstack(matrices, format="csr"), np.concatenate(chunk_ids)
    is_sorted = (sentence_ids[1:] >= sentence_ids[:-1]).all()  # shards may interleave
    return matrix if is_sorted else matrix[np.argsort(sentence_ids, kind="stable")]


def count_chunks_per_task(chunk_count: int) -> int:
    """Return how many chunks a task merges. Rounding depends on it, so the machine must not."""
    return min(max(chunk_count // _MIN_TASK_COUNT, 1), _MAX_CHUNKS_PER_TASK)
