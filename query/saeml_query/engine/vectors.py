"""Represents sentences as sparse feature vectors, and computes their Jaccard index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from saeml_schema.format.id_ranges import compute_offsets, expand_ranges

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_BLOCK_ROWS = 256  # left rows per yielded Jaccard matrix
_MAX_CHUNK_WORDS = 2**17  # 64-bit words per bitwise AND, to fit the CPU cache


@dataclass(frozen=True)
class SentenceVectors:
    """A sparse matrix with one row per sentence. Neither rows nor features are sorted."""

    sentence_ids: np.ndarray
    sizes: np.ndarray  # entries per row
    features: np.ndarray
    values: np.ndarray  # empty if the rows are feature sets

    @classmethod
    def concatenate(cls, chunks: Sequence["SentenceVectors"]) -> "SentenceVectors":
        if len(chunks) == 1:
            return chunks[0]
        empty = [np.empty(0, dtype) for dtype in (np.int64, np.int64, np.int32, np.float32)]
        columns = ((rows.sentence_ids, rows.sizes, rows.features, rows.values) for rows in chunks)
        return cls(*map(np.concatenate, zip(empty, *columns, strict=True)))

    @cached_property
    def indptr(self) -> np.ndarray:
        return compute_offsets(self.sizes)

    @property
    def csr_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.indptr, self.features, self.values

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.sentence_ids, kind="stable")

    def find_rows(self, sentence_ids: np.ndarray) -> np.ndarray:
        return self._order[np.searchsorted(self.sentence_ids, sentence_ids, sorter=self._order)]

    def take(self, sentence_ids: np.ndarray) -> "SentenceVectors":
        """Select rows. Consecutive rows are a view, which keeps the full arrays alive."""
        rows = self.find_rows(sentence_ids)
        sizes = self.sizes[rows]
        entries: slice | np.ndarray
        if len(rows) and (np.diff(rows) == 1).all():
            entries = slice(self.indptr[rows[0]], self.indptr[rows[-1] + 1])
        else:
            entries = expand_ranges(self.indptr[rows], sizes)
        return SentenceVectors(sentence_ids, sizes, *self._get_entries(entries))

    def copy(self) -> "SentenceVectors":
        return replace(self, features=self.features.copy(), values=self.values.copy())

    def filter_entries(self, mask: np.ndarray) -> "SentenceVectors":
        return SentenceVectors(self.sentence_ids, self.sum_rows(mask), *self._get_entries(mask))

    def to_csr(self, width: int) -> "csr_array":
        from scipy.sparse import csr_array

        indptr = self.indptr.astype(np.int32) if self.indptr[-1] < 2**31 else self.indptr
        return csr_array((self.values, self.features, indptr), shape=(len(self.sizes), width))

    def sum_rows(self, entry_values: np.ndarray) -> np.ndarray:
        """Sum `entry_values`, which is aligned with `features`, within each row."""
        dtype = np.int64 if entry_values.dtype == bool else np.float64
        sums, is_nonempty = np.zeros(len(self.sizes), dtype), self.sizes > 0
        starts = self.indptr[:-1][is_nonempty]
        sums[is_nonempty] = np.add.reduceat(entry_values, starts, dtype=dtype)
        return sums

    def _get_entries(self, entries: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.features[entries], self.values[entries] if len(self.values) else self.values


def compute_jaccard_index(
    shared: np.ndarray, n_left: np.ndarray, n_right: np.ndarray
) -> np.ndarray:
    """Return the Jaccard index from the intersection and set sizes; NaN for two empty sets."""
    with np.errstate(invalid="ignore"):
        return np.asarray(shared / (n_left + n_right - shared))


def iter_pairwise_jaccard(
    left: SentenceVectors, right: SentenceVectors, width: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, Jaccard matrix) for each block of left rows against all right rows.

    Rows become bitsets of the features on both sides, so an intersection is AND and popcount.
    """
    is_present = np.zeros((2, width), bool)
    is_present[0, left.features] = is_present[1, right.features] = True
    common = np.flatnonzero(is_present[0] & is_present[1])
    left_bits, right_bits = _to_bitsets(left, common, width), _to_bitsets(right, common, width)
    step = max(_MAX_CHUNK_WORDS // max(right_bits.size, 1), 1)
    for start in range(0, len(left_bits), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        rows, sizes = left_bits[block], left.sizes[block, None]
        chunks = (rows[offset : offset + step, None] for offset in range(0, len(rows), step))
        shared = [np.bitwise_count(chunk & right_bits).sum(2, np.int32) for chunk in chunks]
        yield start, compute_jaccard_index(np.concatenate(shared), sizes, right.sizes)


def _to_bitsets(vectors: SentenceVectors, features: np.ndarray, width: int) -> np.ndarray:
    bit_by_feature = np.full(width, -1)
    bit_by_feature[features] = np.arange(len(features))
    vectors = vectors.filter_entries(bit_by_feature[vectors.features] >= 0)
    bits, n_words = bit_by_feature[vectors.features], (len(features) + 63) // 64
    bitsets = np.zeros(len(vectors.sizes) * n_words, np.uint64)
    words = np.repeat(np.arange(len(vectors.sizes)) * n_words, vectors.sizes) + (bits >> 6)
    np.add.at(bitsets, words, np.uint64(1) << (bits & 63).astype(np.uint64))  # bits are unique
    return bitsets.reshape(len(vectors.sizes), n_words)
