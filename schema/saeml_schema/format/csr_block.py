"""An in-memory block of one SAE's activations: a CSR matrix with one row per token."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from saeml_schema.errors import DamagedStoreError
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_SHARD_ACTIVATIONS = 500_000_000  # well within the int32 range of `indptr`
TARGET_SHARD_ACTIVATIONS = 32_000_000  # about 100 MB: a few thousand shards per billion tokens
CHUNK_ACTIVATIONS = 2_000_000  # shards are read, scanned and rewritten in chunks, to bound memory
_ROUNDING_BATCH_SIZE = 2**16  # small enough for the temporaries to stay in the CPU cache
_ROUNDING_MASK = np.uint32(0xFFFFE000)


@dataclass(frozen=True)
class CsrBlock:
    """The sentence with ID `sentences[i]` has `lengths[i]` consecutive rows of `width` columns."""

    sentences: np.ndarray
    lengths: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    width: int

    @classmethod
    def from_matrix(cls, sentences: np.ndarray, lengths: np.ndarray, matrix: "csr_array") -> Self:
        return cls(sentences, lengths, matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])

    def to_matrix(self) -> "csr_array":
        from scipy.sparse import csr_array

        arrays = self.data, self.indices.astype(np.int32, copy=False), self.indptr
        return csr_array(arrays, shape=(len(self.indptr) - 1, self.width))

    def find_row_indices(self, sentences: np.ndarray, positions: np.ndarray) -> np.ndarray:
        sentence_indices = np.searchsorted(self.sentences, sentences)
        if (positions >= self.lengths[sentence_indices]).any() or (positions < 0).any():
            raise DamagedStoreError("A token position is outside its sentence. Run: saedb verify")
        return compute_offsets(self.lengths)[sentence_indices] + positions

    def compute_row_keys(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_row_keys(self.sentences, self.lengths)

    def take(self, sentence_indices: np.ndarray) -> "CsrBlock":
        """Return a block of the sentences at `sentence_indices`, in that order."""
        if np.array_equal(sentence_indices, np.arange(len(self.sentences))):
            return self
        lengths = self.lengths[sentence_indices]
        first_rows = compute_offsets(self.lengths)[sentence_indices]
        starts, stops = self.indptr[first_rows], self.indptr[first_rows + lengths]
        entries = expand_ranges(starts, stops - starts)
        row_sizes = np.diff(self.indptr)[expand_ranges(first_rows, lengths)]
        ids, indptr = self.sentences[sentence_indices], compute_offsets(row_sizes).astype(np.int32)
        return CsrBlock(ids, lengths, indptr, self.indices[entries], self.data[entries], self.width)

    @classmethod
    def concatenate(cls, blocks: Sequence["CsrBlock"], width: int) -> "CsrBlock":
        """Merge `blocks` into one block, sorted by sentence ID."""
        if len(blocks) == 1:
            return blocks[0]

        def join_arrays(dtype: str, arrays: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.empty(0, dtype), *arrays])

        merged_block = cls(
            join_arrays("i8", (block.sentences for block in blocks)),
            join_arrays("i8", (block.lengths for block in blocks)),
            compute_offsets(join_arrays("i4", (np.diff(block.indptr) for block in blocks))),
            join_arrays(get_index_dtype(width), (block.indices for block in blocks)),
            join_arrays("f4", (block.data for block in blocks)),
            width,
        )
        return merged_block.take(np.argsort(merged_block.sentences, kind="stable"))


def compute_row_keys(sentences: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sentence ID and the token position of each row."""
    positions = expand_ranges(np.zeros_like(lengths), lengths)
    return np.repeat(sentences, lengths), positions.astype(np.int32)


def round_values(values: np.ndarray) -> np.ndarray:
    """Round float32 to 10 mantissa bits, ties to even.

    The low 13 bits are cleared after adding 0xFFF, or 0x1000 if the lowest retained bit is set.
    """
    result = np.empty_like(values)
    for start in range(0, len(values), _ROUNDING_BATCH_SIZE):
        batch = slice(start, start + _ROUNDING_BATCH_SIZE)
        bits, rounded = values[batch].view(np.uint32), result[batch]
        rounded.view(np.uint32)[:] = (bits + np.uint32(0xFFF) + ((bits >> 13) & 1)) & _ROUNDING_MASK
        # Keep the original value if rounding overflows to infinity or underflows to zero.
        np.copyto(rounded, values[batch], where=np.isinf(rounded) | (rounded == 0))
    return result


def get_index_dtype(width: int) -> str:
    return "<u2" if width <= 2**16 else "<u4"
