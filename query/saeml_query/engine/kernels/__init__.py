"""The inner loops of pooling and correlation, implemented twice with the same signatures.

`numba_kernels` is several times faster, but Numba takes half a second to load, which is longer
than a whole command on a small store. Small jobs therefore use `numpy_kernels`.

Pooling kernels take a chunk of a shard as CSR arrays with one row per token. `row_offsets` holds
each sentence's first row, `roles` each row's ROLE_ constant, and `selected` the indices of the
sentences to pool.
"""

import numpy as np

# Correlations closer than this differ only by rounding. The lower feature index wins the tie.
TIE_TOLERANCE = 1e-12

ArrayPair = tuple[np.ndarray, np.ndarray]
SparseArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, data
ChunkArrays = tuple[np.ndarray, ...]  # row_offsets, roles, indptr, indices, data

# Tokens outside and inside a segment are both counted; only `focus` distinguishes them.
ROLE_SKIP, ROLE_OUTSIDE, ROLE_INSIDE = 0, 1, 2

# The aggregates of one feature over one group of sentences.
POOLED_DTYPE = np.dtype(
    [
        ("share", np.float64),  # the sum of inside / count over the sentences
        ("sum", np.float64),
        ("group_id", np.int32),
        ("feature", np.int32),
        ("n_sentences", np.int32),
        ("count", np.int32),  # active tokens
        ("inside", np.int32),  # active tokens with ROLE_INSIDE
        ("max", np.float32),
    ]
)
