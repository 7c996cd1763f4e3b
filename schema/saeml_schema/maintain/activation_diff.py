"""Compares the activations that two stores have for their shared sentences.

Two runs of one model are rarely bit-identical. Values differ by rounding, and a feature near its
threshold or the top-k cutoff may be active in only one run: a *flip*. So values must agree within a
tolerance, and flips must be rare both per sentence and overall.
"""

import numpy as np

from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.id_ranges import compute_offsets
from saeml_schema.format.manifest_schema import Model

_BASE_FLIPS_PER_SENTENCE = 4  # one swap at the top-k cutoff counts as two flips
_SENTENCE_FLIP_RATE_FACTOR = 5  # how far one sentence may exceed the overall flip rate limit


class ActivationDiff:
    """Accumulates the comparison of one SAE's shared sentences, block by block."""

    def __init__(self, model: Model) -> None:
        is_half_precision = model.dtype in ("bfloat16", "float16")
        self._tolerance = 0.1 if is_half_precision else 0.004  # relative to the token's maximum
        self._max_flip_rate = 0.1 if is_half_precision else 0.002
        self._flip_count = self._activation_count = 0
        self._first_flip_id: int | None = None

    def find_first_conflict(self, target: CsrBlock, source: CsrBlock) -> int | None:
        """Return the ID of the first sentence in which the blocks differ by more than rounding."""
        if not np.array_equal(target.lengths, source.lengths):
            return int(target.sentences[np.argmax(target.lengths != source.lengths)])
        self._activation_count += len(target.data)
        csr_arrays = ([block.indptr, block.indices, block.data] for block in (target, source))
        if all(map(np.array_equal, *csr_arrays)):
            return None
        target_csr, source_csr = target.to_matrix(), source.to_matrix()
        overlap = target_csr.astype(bool).multiply(source_csr.astype(bool))
        max_errors = abs(target_csr - source_csr).multiply(overlap).max(axis=1).toarray().ravel()
        is_outlier = max_errors > self._tolerance * abs(target_csr).max(axis=1).toarray().ravel()

        offsets = compute_offsets(target.lengths)
        target_nnz, source_nnz, overlap_nnz = (
            np.diff(matrix.tocsr().indptr[offsets]) for matrix in (target_csr, source_csr, overlap)
        )
        flip_counts = target_nnz + source_nnz - 2 * overlap_nnz
        self._flip_count += int(flip_counts.sum())
        if self._first_flip_id is None and flip_counts.any():
            self._first_flip_id = int(target.sentences[flip_counts.argmax()])
        max_sentence_flip_rate = _SENTENCE_FLIP_RATE_FACTOR * self._max_flip_rate
        max_flips = _BASE_FLIPS_PER_SENTENCE + max_sentence_flip_rate * target_nnz
        has_outlier = np.diff(compute_offsets(is_outlier)[offsets]) > 0
        conflict_ids = target.sentences[has_outlier | (flip_counts > max_flips)]
        return int(conflict_ids[0]) if len(conflict_ids) else None

    def find_aggregate_conflict(self) -> int | None:
        """Return the ID of a sentence with flips, if the overall flip rate is too high."""
        max_flips = self._max_flip_rate * self._activation_count
        return self._first_flip_id if self._flip_count > max_flips else None
