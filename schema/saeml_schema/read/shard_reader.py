"""Reads activations from Zarr shards, decoding only the chunks that are needed."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial

import numpy as np

from saeml_schema.errors import DamagedStoreError
from saeml_schema.format import csr_block, id_ranges, zarr_codec
from saeml_schema.format.csr_block import CsrBlock, get_index_dtype
from saeml_schema.format.manifest_schema import Shard
from saeml_schema.read.snapshot import Snapshot


class ShardReader:
    """Validates the CSR arrays that it reads, since the Numba kernels do no bounds checking."""

    def __init__(self, snapshot: Snapshot, shard: Shard) -> None:
        self._snapshot, self.shard = snapshot, shard
        self._width = snapshot.manifest.saes[shard.sae].width
        n_tokens, n_sentences = shard.n_tokens, id_ranges.count_sentences([shard])
        is_in_range = n_sentences <= n_tokens < 2**31
        self._require(is_in_range, f"n_tokens is {n_tokens}, not in [{n_sentences}, 2**31)")
        self._ids = id_ranges.to_ids([shard])
        self._arrays = {  # name -> (dtype, size)
            "sentences": ("<i8", n_sentences),
            "lengths": ("<i4", n_sentences),
            "indptr": ("<i4", n_tokens + 1),
            "indices": (get_index_dtype(self._width), shard.n_activations),
            "data": ("<f4", shard.n_activations),
        }
        self._lengths = self._read_slice("lengths", 0, n_sentences).astype(np.int64)
        self._require(self._lengths.min() >= 0, "its lengths array has a negative value")
        self._row_offsets = id_ranges.compute_offsets(self._lengths)
        row_count = self._row_offsets[-1]
        self._require(row_count == n_tokens, f"sum(lengths) is {row_count}, but {n_tokens=}")

    def read_range(self, sorted_ids: np.ndarray | None, with_values: bool = True) -> CsrBlock:
        """Read the smallest slice that has the shard's subset of `sorted_ids` (None: all IDs)."""
        first, end, total = 0, len(self._ids), self.shard.n_activations
        if sorted_ids is None:
            stored_ids = self._read_slice("sentences", first, end)
            self._require(np.array_equal(stored_ids, self._ids), "its sentence IDs differ")
        else:
            ids = id_ranges.filter_ids_in_part(self.shard, sorted_ids)
            first, end = np.searchsorted(self._ids, [ids[0], ids[-1] + 1]).tolist()
        indptr = self._read_slice("indptr", self._row_offsets[first], self._row_offsets[end] + 1)
        self._validate_indptr(indptr)
        start, stop = int(indptr[0]), int(indptr[-1])
        if end - first == len(self._ids):
            self._require(stop - start == total, f"indptr spans {stop - start}, expected {total}")
        indices = self._validate_indices(self._read_slice("indices", start, stop))
        data = self._read_slice("data", start, stop if with_values else start)
        ids, lengths = self._ids[first:end], self._lengths[first:end]
        return CsrBlock(ids, lengths, indptr - indptr[0], indices, data, self._width)

    def read_sentences(self, sorted_ids: np.ndarray) -> CsrBlock:
        """Read exactly the sentences `sorted_ids`, which must all be in the shard."""
        block = self.read_range(sorted_ids)
        return block.take(np.searchsorted(block.sentences, sorted_ids))

    def read_token_activations(
        self, sentences: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return `(row_sizes, features, values)` of sorted tokens, decoding only their chunks."""
        sentence_indices = np.searchsorted(self._ids, sentences)
        is_valid = (positions >= 0) & (positions < self._lengths[sentence_indices])
        self._require(is_valid.all(), "a token position is outside its sentence's length")
        rows = self._row_offsets[sentence_indices] + positions
        indptr = self._gather("indptr", np.column_stack([rows, rows + 1]).ravel())
        self._validate_indptr(indptr)
        row_sizes = indptr[1::2] - indptr[::2]
        entries = id_ranges.expand_ranges(indptr[::2], row_sizes)
        features = self._validate_indices(self._gather("indices", entries))
        return row_sizes, features, self._gather("data", entries)

    def plan_reads(self, sorted_ids: np.ndarray) -> list[np.ndarray]:
        """Coalesce the shard's subset of `sorted_ids` into batches of one range read each.

        A batch ends at `CHUNK_ACTIVATIONS`, or before a gap of over three Zarr chunks. Offsets are
        estimated from token counts, which avoids reading `indptr`. A token counts as at least 4
        activations, so that batches of very sparse rows stay bounded too.
        """
        ids = id_ranges.filter_ids_in_part(self.shard, sorted_ids)
        mean_row_size = max(self.shard.n_activations / self.shard.n_tokens, 4)
        indices = np.searchsorted(self._ids, ids)
        starts = self._row_offsets[indices] * mean_row_size
        stops = self._row_offsets[indices + 1] * mean_row_size
        is_gap = starts[1:] - stops[:-1] > 3 * zarr_codec.ZARR_CHUNK_SIZE
        is_full = np.diff(starts // csr_block.CHUNK_ACTIVATIONS) > 0
        return np.split(ids, 1 + np.flatnonzero(is_gap | is_full))

    def _read_slice(self, name: str, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, self._arrays[name][0])
        return self._open_array(name)(int(start), int(stop))

    def _gather(self, name: str, sorted_indices: np.ndarray) -> np.ndarray:
        if not len(sorted_indices):
            return self._read_slice(name, 0, 0)
        read = self._open_array(name)
        chunk_indices = sorted_indices // zarr_codec.ZARR_CHUNK_SIZE
        runs = np.split(sorted_indices, 1 + np.flatnonzero(np.diff(chunk_indices)))
        return np.concatenate([read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])

    def _open_array(self, name: str) -> Callable[[int, int], np.ndarray]:
        """Return a function that reads `[start, stop)` of the array `name`."""
        path = f"{self.shard.path}/{name}/c/0"
        files = [file for file in self.shard.files if file.path == path]
        self._require(files, f"the manifest lists no file for its array {name}")
        # Reads alternate between the chunk index and chunks, so the index stays in the cache.
        read = lru_cache(2)(partial(self._snapshot.storage.read, files[0]))
        location, file_size = f"{self._snapshot.root}/{path}", files[0].size
        return partial(zarr_codec.read_zarr_array, read, location, file_size, *self._arrays[name])

    def _validate_indptr(self, indptr: np.ndarray) -> None:
        entry_count = self.shard.n_activations
        is_in_range = not len(indptr) or 0 <= int(indptr[0]) <= int(indptr[-1]) <= entry_count
        self._require(is_in_range, f"indptr has a value outside [0, n_activations={entry_count}]")
        self._require((indptr[1:] >= indptr[:-1]).all(), "indptr is not sorted")

    def _validate_indices(self, indices: np.ndarray) -> np.ndarray:
        feature = indices.max(initial=0)
        self._require(feature < self._width, f"it has feature {feature}, but width={self._width}")
        return indices

    def _require(self, condition: object, reason: str) -> None:
        if not condition:
            location = f"{self._snapshot.root}/{self.shard.path}"
            raise DamagedStoreError(f"{location} does not match the manifest: {reason}.")


def read_block(
    snapshot: Snapshot, shard: Shard, sorted_ids: np.ndarray | None = None, with_values: bool = True
) -> CsrBlock:
    """See `ShardReader.read_range`. `with_values=False` leaves `data` empty, which is faster."""
    return ShardReader(snapshot, shard).read_range(sorted_ids, with_values)


def plan_chunks(
    snapshot: Snapshot, sae: str, sorted_ids: np.ndarray
) -> Iterator[tuple[Shard, np.ndarray]]:
    """Yield `(shard, ids)` batches of `sorted_ids` that `read_block` reads in bounded memory."""
    for shard in snapshot.manifest.get_shards(sae).find_parts(sorted_ids):
        for ids in ShardReader(snapshot, shard).plan_reads(sorted_ids):
            yield shard, ids


def read_sentences(snapshot: Snapshot, sae: str, sorted_ids: np.ndarray) -> CsrBlock:
    """Read the sentences `sorted_ids`, skipping those that are in no shard of `sae`."""
    blocks: list[CsrBlock] = []
    for shard in snapshot.manifest.get_shards(sae).find_parts(sorted_ids):
        reader = ShardReader(snapshot, shard)
        blocks += map(reader.read_sentences, reader.plan_reads(sorted_ids))
    return CsrBlock.concatenate(blocks, snapshot.manifest.saes[sae].width)


def iter_sorted_blocks(
    snapshot: Snapshot, shards: Iterable[Shard], sorted_ids: np.ndarray | None = None
) -> Iterator[CsrBlock]:
    """Yield the sentences `sorted_ids` of `shards`, by default all, as blocks in ID order.

    The ID ranges of shards may interleave, so a new block starts at every shard's read boundaries.
    """
    shards = list(shards)
    ids = id_ranges.to_ids(shards) if sorted_ids is None else sorted_ids
    readers = [ShardReader(snapshot, shard) for shard in id_ranges.filter_parts_by_ids(shards, ids)]
    starts = sorted(batch[0] for reader in readers for batch in reader.plan_reads(ids))
    for batch in np.split(ids, np.searchsorted(ids, starts))[1:]:
        reads = ((reader, id_ranges.filter_ids_in_part(reader.shard, batch)) for reader in readers)
        blocks = [reader.read_sentences(shard_ids) for reader, shard_ids in reads if len(shard_ids)]
        yield CsrBlock.concatenate(blocks, blocks[0].width)
