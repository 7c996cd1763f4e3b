"""The NumPy and SciPy kernels, for jobs too small to amortise loading Numba.

Pooling packs an activation's sentence and feature into one integer key, and sorts the keys. A
feature's activations in one sentence then form a run, and pooling is a reduction over runs.
"""

from typing import TYPE_CHECKING

import numpy as np

from saeml_query.engine.kernels import (
    POOLED_DTYPE,
    ROLE_INSIDE,
    ROLE_SKIP,
    TIE_TOLERANCE,
    ArrayPair,
    ChunkArrays,
    SparseArrays,
)
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges, mark_run_starts

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LOOKUP_TABLE_SIZE = 2**21  # fits in the CPU cache


def pool_by_sentence(
    chunk: ChunkArrays, selected: np.ndarray, width: int, is_mean: bool, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (count per sentence, features, values) of the pooled values above `threshold`."""
    bits = width.bit_length()
    _, sentence_indices, keys, values = _pack_keys(chunk, selected, bits)
    if not is_mean:
        keys, values = keys[values > threshold], values[values > threshold]
    order = _argsort_keys(keys)
    keys, values = keys.take(order), values.take(order)
    starts = np.flatnonzero(mark_run_starts(keys))
    keys = keys.take(starts)
    if is_mean:
        sums = np.add.reduceat(values, starts, dtype=np.float64)
        means = (sums / np.bincount(sentence_indices)[keys >> bits]).astype(np.float32)
        keys, pooled = keys[means > threshold], means[means > threshold]
    else:
        pooled = np.full(len(starts), -np.inf, np.float32)
        runs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
        np.maximum.at(pooled, runs, values)
    return *_unpack_keys(keys, len(selected), bits), pooled


def list_active_features(chunk: ChunkArrays, selected: np.ndarray, width: int) -> ArrayPair:
    """Return (count per sentence, features) of the stored features, regardless of value."""
    bits = width.bit_length()
    _, _, keys, _ = _pack_keys(chunk, selected, bits)
    keys.sort()
    return _unpack_keys(keys.take(np.flatnonzero(mark_run_starts(keys))), len(selected), bits)


def pool_by_group(
    chunk: ChunkArrays,
    selected: np.ndarray,
    group_ids: np.ndarray,
    width: int,
    threshold: float,
    with_values: bool,
) -> np.ndarray:
    """Return a POOLED_DTYPE row per group and feature. `selected` is sorted by `group_ids`.

    The chunk's `data` may be empty if every value is known to exceed `threshold`.
    """
    (_, roles, indptr, _, _), bits = chunk, width.bit_length()
    rows, _, keys, values = _pack_keys(chunk, selected, bits)
    is_inside = np.repeat(roles[rows] == ROLE_INSIDE, indptr[rows + 1] - indptr[rows])
    if len(values) and not (is_active := values > threshold).all():
        keys, values, is_inside = keys[is_active], values[is_active], is_inside[is_active]

    # Adding a sentence's offset converts its (sentence, feature) keys to (group, feature) keys.
    unique_groups, group_indices = np.unique(group_ids, return_inverse=True)
    key_offsets = (group_indices - np.arange(len(selected))) << bits
    unique_keys, counts = _count_keys(keys)
    group_keys, codes = factorize_keys(unique_keys + key_offsets.take(unique_keys >> bits))
    pooled = np.zeros(len(group_keys), POOLED_DTYPE)
    pooled["group_id"] = unique_groups[group_keys >> bits]
    pooled["feature"] = group_keys & (2**bits - 1)
    pooled["n_sentences"], pooled["count"] = np.bincount(codes), np.bincount(codes, counts)
    if is_inside.any():
        inside_keys, inside_counts = _count_keys(keys[is_inside])
        indices = np.searchsorted(unique_keys, inside_keys)
        pooled["inside"] = np.bincount(codes[indices], inside_counts, len(pooled))
        pooled["share"] = np.bincount(codes[indices], inside_counts / counts[indices], len(pooled))
    if with_values:
        _, codes = factorize_keys(keys + key_offsets.take(keys >> bits))
        maxima = np.full(len(pooled), -np.inf, np.float32)
        np.maximum.at(maxima, codes, values)
        pooled["sum"], pooled["max"] = np.bincount(codes, values), maxima
    return pooled


def count_shared_features(
    indptr: np.ndarray, features: np.ndarray, left: np.ndarray, right: np.ndarray, width: int
) -> np.ndarray:
    """Return the intersection size of each pair of rows."""
    *_, pair_indices, is_shared = _intersect_rows(indptr, features, left, right, width)
    return np.bincount(pair_indices[is_shared], minlength=len(left))


def count_features(
    indptr: np.ndarray,
    features: np.ndarray,
    rows: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add 1 to `counts[cells[i], feature]` for each feature of row `rows[i]`."""
    entries, indices = _list_entries(indptr, rows)
    _add_counts(counts, (cells * counts.shape[1]).take(indices) + features.take(entries))


def count_feature_pairs(
    indptr: np.ndarray,
    features: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add pair `i` to `counts[cells[i], :, feature]`: on the left, on the right and on both."""
    width = counts.shape[2]
    on_left, left_pairs, on_right, right_pairs, is_shared = _intersect_rows(
        indptr, features, left, right, width
    )
    offsets = cells * (3 * width)
    right_keys = offsets.take(right_pairs) + on_right + width
    for keys in (offsets.take(left_pairs) + on_left, right_keys, right_keys[is_shared] + width):
        _add_counts(counts, keys)


def sum_weighted(
    matrix: SparseArrays, rows: np.ndarray, cells: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    """Add each value of row `rows[i]` to `sums[cells[i], feature]`, which has a column more than
    `weights`: the value times `weights[i, :-1]`, its square times `weights[i, -1]`, and 1."""
    (indptr, features, data), (cell_count, width, _) = matrix, sums.shape
    entries, indices = _list_entries(indptr, rows)
    keys, values = (cells * width).take(indices) + features.take(entries), data.take(entries)
    terms = [values] * (weights.shape[1] - 1) + [np.square(values, dtype=np.float64)]
    for column, term in enumerate([*terms, None]):
        products = None if term is None else weights[:, column].take(indices) * term
        sums[..., column] += np.bincount(keys, products, cell_count * width).reshape(-1, width)


def combine_rows(
    matrix: SparseArrays, rows: np.ndarray, weights: np.ndarray, offsets: np.ndarray, width: int
) -> SparseArrays:
    """Return a matrix whose row j sums `rows` times `weights` in `offsets[j] : offsets[j + 1]`."""
    (indptr, features, data), group_count = matrix, len(offsets) - 1
    entries, indices = _list_entries(indptr, rows)
    bits, groups = width.bit_length(), np.repeat(np.arange(group_count), np.diff(offsets))
    keys, codes = factorize_keys((groups << bits).take(indices) + features.take(entries))
    sizes, features = _unpack_keys(keys, group_count, bits)
    values = np.bincount(codes, weights.take(indices) * data.take(entries))
    return compute_offsets(sizes), features, values


def accumulate_products(
    products: np.ndarray, start: int, source_csc: SparseArrays, target_csr: SparseArrays
) -> None:
    """Add source column `start + i` dot target column `j` to `products[i, j]`."""
    source = _to_csr(source_csc, len(target_csr[0]) - 1, slice(start, start + len(products)))
    products += (source @ _to_csr(target_csr, products.shape[1])).toarray()


def update_best_matches(
    products: np.ndarray,
    features: np.ndarray,
    source: ArrayPair,
    target: ArrayPair,
    forward: ArrayPair,
    backward: ArrayPair,
) -> None:
    """Convert the `products` of the source `features` to correlations, then zero `products`.

    `source` and `target` are (scaled sums, inverse norms). `forward` and `backward` are the best
    (correlations, matches) so far of the source and target features, and are updated in place.
    """
    scores = products[: len(features)] - np.outer(source[0][features], target[0])
    scores *= np.outer(source[1][features], target[1])
    scores[np.isnan(scores)] = -np.inf
    products[:] = 0
    forward[0][features], forward[1][features] = _find_row_maxima(scores)
    maxima, rows = _find_row_maxima(scores.T)
    is_better = maxima - TIE_TOLERANCE > backward[0]
    backward[0][is_better], backward[1][is_better] = maxima[is_better], features[rows[is_better]]


def count_coactivations(
    source: SparseArrays, target: SparseArrays, matches: np.ndarray, width: int
) -> np.ndarray:
    """Count, per source feature, the rows where its match (-1 for none) is also active."""
    is_active = _to_csr(source, len(matches)) != 0
    is_match_active = _to_csr(target, width)[:, matches] != 0
    return np.asarray(is_active.multiply(is_match_active).sum(axis=0) * (matches >= 0))


def factorize_keys(keys: np.ndarray) -> ArrayPair:
    """Return the sorted unique keys, and each key's index among them."""
    if keys.max(initial=0) >= 4 * len(keys):  # too sparse for a lookup table to be faster
        return np.unique(keys, return_inverse=True)
    is_used = np.zeros(keys.max() + 1, bool)  # dense keys need no sorting
    is_used[keys] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1).take(keys)


def _pack_keys(chunk: ChunkArrays, selected: np.ndarray, bits: int) -> tuple[np.ndarray, ...]:
    """Return the counted rows, their indices in `selected`, and their activations' keys and values.

    A key is `index << bits | feature`. The values are empty if the chunk's `data` is.
    """
    row_offsets, roles, indptr, indices, data = chunk
    sentence_indices = np.full(len(row_offsets) - 1, -1)
    sentence_indices[selected] = np.arange(len(selected))
    row_sentences = np.repeat(sentence_indices, np.diff(row_offsets))
    is_counted, sizes = (row_sentences >= 0) & (roles != ROLE_SKIP), np.diff(indptr)
    rows, mask = np.flatnonzero(is_counted), np.repeat(is_counted, sizes)
    dtype = np.int32 if len(selected) << bits < 2**31 else np.int64  # int32 sorts twice as fast
    row_sentences = row_sentences[rows]
    keys = np.repeat((row_sentences << bits).astype(dtype), sizes[rows])
    keys += indices[mask].astype(dtype)
    return rows, row_sentences, keys, data[mask] if len(data) else data


def _unpack_keys(sorted_keys: np.ndarray, n_sentences: int, bits: int) -> ArrayPair:
    """Return the number of keys per sentence, and the keys' features."""
    boundaries = (np.arange(n_sentences + 1) << bits).astype(sorted_keys.dtype)
    features = (sorted_keys & (2**bits - 1)).astype(np.int32, copy=False)
    return np.diff(np.searchsorted(sorted_keys, boundaries)), features


def _argsort_keys(keys: np.ndarray) -> np.ndarray:
    if keys.dtype != np.int32:
        return np.argsort(keys)
    # Sorting keys with their indices in the low bits is several times faster than argsort.
    packed = keys.astype(np.int64) << 32
    packed |= np.arange(len(keys))
    packed.sort()
    return packed & 0xFFFFFFFF


def _count_keys(keys: np.ndarray) -> ArrayPair:
    keys = np.sort(keys)
    starts = np.flatnonzero(mark_run_starts(keys))
    return keys.take(starts), np.diff(starts, append=len(keys))


def _list_entries(indptr: np.ndarray, rows: np.ndarray) -> ArrayPair:
    """Return the positions of the entries of `rows`, and each entry's index in `rows`."""
    sizes = indptr[rows + 1] - indptr[rows]
    return expand_ranges(indptr[rows], sizes), np.repeat(np.arange(len(rows)), sizes)


def _add_counts(counts: np.ndarray, flat_indices: np.ndarray) -> None:
    np.add.at(counts.reshape(-1), flat_indices, counts.dtype.type(1))  # a Python int is slow


def _intersect_rows(
    indptr: np.ndarray, features: np.ndarray, left: np.ndarray, right: np.ndarray, width: int
) -> tuple[np.ndarray, ...]:
    """Return each side's features and their pair indices, then the right's shared flags.

    For each batch of pairs, the left features are set in a lookup table and the right ones probed.
    """

    def gather_features(rows: np.ndarray) -> ArrayPair:
        entries, indices = _list_entries(indptr, rows)
        return features.take(entries), indices

    (on_left, left_pairs), (on_right, right_pairs) = gather_features(left), gather_features(right)
    step = max(_LOOKUP_TABLE_SIZE // width, 1)
    table, is_shared = np.zeros(min(step, len(left)) * width, bool), np.empty(len(on_right), bool)
    for start in range(0, len(left), step):
        batch = slice(*np.searchsorted(left_pairs, [start, start + step]))
        left_keys = (left_pairs[batch] - start) * width + on_left[batch]
        table[left_keys] = True
        batch = slice(*np.searchsorted(right_pairs, [start, start + step]))
        is_shared[batch] = table.take((right_pairs[batch] - start) * width + on_right[batch])
        table[left_keys] = False
    return on_left, left_pairs, on_right, right_pairs, is_shared


def _to_csr(arrays: SparseArrays, width: int, rows: slice = slice(0, None)) -> "csr_array":
    from scipy.sparse import csr_array

    indptr, indices, data = arrays
    matrix = csr_array((data, indices, indptr), shape=(len(indptr) - 1, width))
    return matrix[rows].astype(np.float64)


def _find_row_maxima(scores: np.ndarray) -> ArrayPair:
    """Return each row's maximum, and the first column that ties with it (-1 if not finite)."""
    maxima = scores.max(axis=1)
    columns = (scores >= maxima[:, None] - TIE_TOLERANCE).argmax(axis=1)
    return maxima, np.where(np.isfinite(maxima), columns, -1)
