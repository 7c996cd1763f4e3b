"""The Numba kernels, for large jobs. `numpy_kernels` documents their results.

Pooling uses a sparse accumulator: dense per-feature scratch arrays, and a list of the features
touched so far, so that only those are read and reset. Appending to the list is branchless (always
write, advance only for a new feature), since the branch would be mispredicted half the time.
Indices are cast to unsigned types, which removes Numba's check for negative indices.
"""

import numba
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

# A feature's counters are contiguous, so that an activation touches one cache line.
_COUNTER_DTYPE = np.dtype(
    [(name, np.int32) for name in ("last_sentence", "n_sentences", "count", "count_in_sentence")]
)


@numba.njit(nogil=True, cache=True)
def pool_by_sentence(
    chunk: ChunkArrays, selected: np.ndarray, width: int, is_mean: bool, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    row_offsets, roles, indptr, indices, data = chunk
    capacity = 1
    for sentence in selected:
        for row in range(row_offsets[sentence], row_offsets[sentence + 1]):
            capacity += (indptr[row + 1] - indptr[row]) * (roles[row] != ROLE_SKIP)
    sizes = np.zeros(len(selected), np.int64)
    features, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    initial = 0.0 if is_mean else -np.inf
    pooled, is_seen = np.full(width, initial), np.zeros(width, np.uint8)
    n_kept = 0
    for index, sentence in enumerate(selected):
        start, stop, n_tokens = n_kept, np.uint64(n_kept), 0
        for row in range(row_offsets[sentence], row_offsets[sentence + 1]):
            if roles[row] == ROLE_SKIP:
                continue
            n_tokens += 1
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                features[stop] = feature = indices[entry]
                stop += np.uint64(1 - is_seen[feature])
                is_seen[feature] = 1
                current = pooled[feature]
                pooled[feature] = current + data[entry] if is_mean else max(current, data[entry])
        for entry in range(np.uint64(start), stop):
            feature = np.uint32(features[entry])
            value = np.float32(pooled[feature] / n_tokens if is_mean else pooled[feature])
            pooled[feature], is_seen[feature] = initial, 0
            features[n_kept], values[n_kept] = feature, value
            n_kept += int(value > threshold)
        sizes[index] = n_kept - start
    return sizes, features[:n_kept], values[:n_kept]


@numba.njit(nogil=True, cache=True)
def list_active_features(chunk: ChunkArrays, selected: np.ndarray, width: int) -> ArrayPair:
    row_offsets, roles, indptr, indices, _ = chunk
    sizes, features = np.zeros(len(selected), np.int64), np.empty(len(indices) + 1, np.int32)
    last_sentence, stop = np.full(width, -1, np.int32), np.uint64(0)
    for index, sentence in enumerate(selected):
        start = stop
        for row in range(row_offsets[sentence], row_offsets[sentence + 1]):
            if roles[row] != ROLE_SKIP:
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    features[stop] = feature = indices[entry]
                    stop += np.uint64(last_sentence[feature] != index)
                    last_sentence[feature] = index
        sizes[index] = stop - start
    return sizes, features[:stop]


@numba.njit(nogil=True, cache=True, error_model="numpy")
def pool_by_group(
    chunk: ChunkArrays,
    selected: np.ndarray,
    group_ids: np.ndarray,
    width: int,
    threshold: float,
    with_values: bool,
) -> np.ndarray:
    row_offsets, roles, indptr, indices, data = chunk
    n_groups = 1 + np.count_nonzero(group_ids[1:] != group_ids[:-1])
    result = np.empty(min(int(n_groups) * width, len(indices)), POOLED_DTYPE)
    # The current group's accumulators, flushed to `result` after its last sentence.
    counters, touched = np.zeros(width, _COUNTER_DTYPE), np.empty(width + 1, np.uint32)
    sums, maxima, shares = np.zeros(width), np.full(width, -np.inf, np.float32), np.zeros(width)
    inside, inside_in_sentence = np.zeros(width, np.int32), np.zeros(width, np.int32)
    n_results, n_touched, are_all_active = 0, np.uint64(0), len(data) == 0
    for index, sentence in enumerate(selected):
        rows = range(row_offsets[sentence], row_offsets[sentence + 1])
        for row in rows:
            if roles[row] == ROLE_SKIP:
                continue
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                if not (are_all_active or data[entry] > threshold):
                    continue
                touched[n_touched] = feature = indices[entry]
                counter = counters[feature]
                n_touched += np.uint64(counter.count == 0)
                is_repeat = np.int32(counter.last_sentence == index + 1)
                counter.last_sentence = index + 1
                counter.n_sentences += 1 - is_repeat
                counter.count += 1
                counter.count_in_sentence = counter.count_in_sentence * is_repeat + 1
                if with_values:
                    sums[feature] += data[entry]
                    maxima[feature] = max(maxima[feature], data[entry])
        # Only features active at ROLE_INSIDE rows have a share, so only those rows are reread.
        for row in rows:
            if roles[row] == ROLE_INSIDE:
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    inside_in_sentence[indices[entry]] += are_all_active or data[entry] > threshold
        for row in rows:
            if roles[row] == ROLE_INSIDE:
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    feature = indices[entry]
                    n_inside, inside_in_sentence[feature] = inside_in_sentence[feature], 0
                    inside[feature] += n_inside
                    shares[feature] += n_inside / max(counters[feature].count_in_sentence, 1)
        if index + 1 == len(selected) or group_ids[index + 1] != group_ids[index]:
            for column in touched[:n_touched]:
                pooled, counter = result[n_results], counters[column]
                pooled.group_id, pooled.feature = group_ids[index], column
                pooled.n_sentences, pooled.count = counter.n_sentences, counter.count
                pooled.inside, pooled.share = inside[column], shares[column]
                pooled.sum, pooled.max = sums[column], maxima[column]
                counter.n_sentences = counter.count = inside[column] = 0
                shares[column], sums[column], maxima[column] = 0.0, 0.0, -np.inf
                n_results += 1
            n_touched = np.uint64(0)
    return result[:n_results].copy()


@numba.njit(nogil=True, cache=True)
def count_shared_features(
    indptr: np.ndarray, features: np.ndarray, left: np.ndarray, right: np.ndarray, width: int
) -> np.ndarray:
    shared, last_pair = np.zeros(len(left), np.int64), np.full(width, -1, np.int32)
    for pair in range(len(left)):
        for feature in features[indptr[left[pair]] : indptr[left[pair] + 1]]:
            last_pair[np.uint32(feature)] = pair
        count = 0
        for feature in features[indptr[right[pair]] : indptr[right[pair] + 1]]:
            count += last_pair[np.uint32(feature)] == pair
        shared[pair] = count
    return shared


@numba.njit(nogil=True, cache=True)
def count_features(
    indptr: np.ndarray,
    features: np.ndarray,
    rows: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> None:
    for index, row in enumerate(rows):
        cell_counts = counts[cells[index]]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            cell_counts[np.uint32(features[entry])] += 1


@numba.njit(nogil=True, cache=True)
def count_feature_pairs(
    indptr: np.ndarray,
    features: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> None:
    last_pair = np.full(counts.shape[2], -1, np.int32)
    for pair, cell in enumerate(cells):
        on_left, on_right, on_both = counts[cell, 0], counts[cell, 1], counts[cell, 2]
        for feature in features[indptr[left[pair]] : indptr[left[pair] + 1]]:
            last_pair[np.uint32(feature)] = pair
            on_left[np.uint32(feature)] += 1
        for feature in features[indptr[right[pair]] : indptr[right[pair] + 1]]:
            on_right[np.uint32(feature)] += 1
            on_both[np.uint32(feature)] += last_pair[np.uint32(feature)] == pair


@numba.njit(nogil=True, cache=True)
def sum_weighted(
    matrix: SparseArrays, rows: np.ndarray, cells: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    (indptr, features, values), last = matrix, np.uint64(weights.shape[1] - 1)
    for index, row in enumerate(rows):
        table, row_weights = sums[cells[index]], weights[index]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            feature, value = np.uint32(features[entry]), np.float64(values[entry])
            for column in range(last):
                table[feature, column] += value * row_weights[column]
            table[feature, last] += value * value * row_weights[last]
            table[feature, last + np.uint64(1)] += 1


@numba.njit(nogil=True, cache=True)
def combine_rows(
    matrix: SparseArrays, rows: np.ndarray, weights: np.ndarray, offsets: np.ndarray, width: int
) -> SparseArrays:
    (indptr, indices, data), stop = matrix, np.uint64(0)
    capacity = 1 + (indptr[rows + 1] - indptr[rows]).sum()
    features, values = np.empty(capacity, np.int32), np.empty(capacity)
    stops, totals, is_seen = np.zeros_like(offsets), np.zeros(width), np.zeros(width, np.uint8)
    for group in range(len(offsets) - 1):
        start = stop
        for index in range(offsets[group], offsets[group + 1]):
            for entry in range(np.uint64(indptr[rows[index]]), np.uint64(indptr[rows[index] + 1])):
                features[stop] = feature = np.uint32(indices[entry])
                stop += np.uint64(1 - is_seen[feature])
                is_seen[feature] = 1
                totals[feature] += weights[index] * data[entry]
        for entry in range(start, stop):
            feature = np.uint32(features[entry])
            values[entry], totals[feature], is_seen[feature] = totals[feature], 0.0, 0
        stops[group + 1] = stop
    return stops, features[:stop], values[:stop]


@numba.njit(nogil=True, cache=True)
def accumulate_products(
    products: np.ndarray, start: int, source_csc: SparseArrays, target_csr: SparseArrays
) -> None:
    source_indptr, source_rows, source_values = source_csc
    indptr, features, values = target_csr
    for index in range(len(products)):
        sums = products[index]
        for source_entry in range(source_indptr[start + index], source_indptr[start + index + 1]):
            row, value = source_rows[source_entry], np.float64(source_values[source_entry])
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                sums[np.uint32(features[entry])] += value * values[entry]


@numba.njit(nogil=True, cache=True)
def update_best_matches(
    products: np.ndarray,
    features: np.ndarray,
    source: ArrayPair,
    target: ArrayPair,
    forward: ArrayPair,
    backward: ArrayPair,
) -> None:
    (scaled_sums, inverse_norms), (backward_scores, backward_matches) = target, backward
    for index, feature in enumerate(features):
        dots, scaled_sum, inverse_norm = products[index], source[0][feature], source[1][feature]
        best_score, best_match = -np.inf, -1
        for candidate in range(len(dots)):
            # A constant feature scores NaN, which fails both comparisons.
            centered_dot = dots[candidate] - scaled_sum * scaled_sums[candidate]
            score, dots[candidate] = centered_dot * inverse_norm * inverse_norms[candidate], 0
            if score - TIE_TOLERANCE > best_score:
                best_score, best_match = score, candidate
            if score - TIE_TOLERANCE > backward_scores[candidate]:
                backward_scores[candidate], backward_matches[candidate] = score, feature
        forward[0][feature], forward[1][feature] = best_score, best_match


@numba.njit(nogil=True, cache=True)
def count_coactivations(
    source: SparseArrays, target: SparseArrays, matches: np.ndarray, width: int
) -> np.ndarray:
    counts, last_row = np.zeros(len(matches), np.int64), np.full(width + 1, -1)
    for row in range(len(source[0]) - 1):
        for feature in target[1][target[0][row] : target[0][row + 1]]:
            last_row[feature] = row
        for feature in source[1][source[0][row] : source[0][row + 1]]:
            counts[feature] += last_row[matches[feature]] == row
    return counts
