"""The Numba kernels that count all pairs of features: the upper triangle of a boolean XᵀX.

X is a CSR matrix with sorted rows. The partners of one entry are therefore the rest of its row,
which is called its tail here, and each pair is visited once.
"""

import numba
import numpy as np

_PREFETCH_TAILS = 32
_RARE_COLUMN_RATIO = 8


@numba.njit(nogil=True, cache=True)
def collect_tails(
    cursors: np.ndarray, indptr: np.ndarray, columns: np.ndarray, start: int, offsets: np.ndarray
) -> np.ndarray:
    """Return the (start, stop) of the tails of a tile of columns, grouped by column.

    Column `start + i` gets the rows `offsets[i]` to `offsets[i + 1]`. `cursors` has each row's
    first entry at or after column `start`, and is advanced past the tile.
    """
    tails, next_rows = np.empty((offsets[-1], 2), np.uint32), offsets[:-1].copy()
    for row in range(len(cursors)):
        entry, stop = np.int64(cursors[row]), np.int64(indptr[row + 1])
        while entry < stop and columns[entry] < start + len(next_rows):
            index = np.int64(columns[entry]) - start
            entry += 1
            tails[next_rows[index], 0], tails[next_rows[index], 1] = entry, stop
            next_rows[index] += 1
        cursors[row] = entry
    return tails


@numba.njit(nogil=True, cache=True, error_model="numpy")
def score_pairs(
    columns: np.ndarray,
    tails: np.ndarray,
    offsets: np.ndarray,
    start: int,
    marginals: np.ndarray,
    log_marginals: np.ndarray,
    row_count: int,
    by_npmi: bool,
    min_count: int,
    min_score: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (column, other column, count) and the score of each pair within both lower bounds.

    Column `start + i` has the tails `offsets[i]` to `offsets[i + 1]`. The score is the NPMI or the
    Jaccard index, and -inf where the NPMI is undefined.
    """
    width, log_total = len(marginals), np.log(row_count)
    visit_counts = np.zeros(len(offsets) - 1, np.int64)
    for index in range(len(visit_counts)):
        for tail in tails[offsets[index] : offsets[index + 1]]:
            visit_counts[index] += tail[1] - tail[0]
    # Only the pages that are written use memory.
    capacity = np.minimum(visit_counts // min_count, width - start).sum()
    pairs, scores = np.empty((capacity, 3), np.int32), np.empty(capacity)
    counts, frequent, pair_count = np.zeros(width, np.int32), np.empty(width, np.uint32), 0
    log_counts = np.log(np.arange(1024.0))
    for column in range(start, start + len(offsets) - 1):
        stop = offsets[column - start + 1]
        for first in range(offsets[column - start], stop, _PREFETCH_TAILS):
            batch = tails[first : min(first + _PREFETCH_TAILS, stop)]
            # Independent loads overlap their cache misses. `counts[column]` is otherwise unused.
            checksum = 0
            for tail in batch:
                checksum += columns[tail[0] - 1] + columns[tail[1] - 1]
            counts[column] = checksum
            for tail in batch:
                for entry in range(np.uint64(tail[0]), np.uint64(tail[1])):
                    counts[columns[entry]] += 1
        counts[column], frequent_count = 0, np.uint64(0)
        # Revisiting a rare column's tails is cheaper than scanning and clearing all the counts.
        is_rare = _RARE_COLUMN_RATIO * visit_counts[column - start] < width - column
        if is_rare:
            for tail in tails[offsets[column - start] : stop]:
                for partner in columns[tail[0] : tail[1]]:
                    if counts[partner] >= min_count:
                        frequent[frequent_count] = partner
                        frequent_count += np.uint64(1)
                        counts[partner] = -counts[partner]  # marks it as listed
                    else:
                        counts[partner] = np.minimum(counts[partner], 0)
            frequent[:frequent_count].sort()
        else:
            for other in range(np.uint64(column + 1), np.uint64(width)):  # branchless
                frequent[frequent_count] = other
                frequent_count += np.uint64(counts[other] >= min_count)
        for other in frequent[:frequent_count]:
            count, counts[other] = abs(counts[other]), 0
            if not by_npmi:
                score = count / (marginals[column] + marginals[other] - count)
            elif count == row_count:
                score = -np.inf
            else:
                log_count = log_counts[count] if count < len(log_counts) else np.log(count)
                pmi = (log_count - log_marginals[column]) + (log_total - log_marginals[other])
                score = pmi / (log_total - log_count)
            if score >= min_score:
                pairs[pair_count, 0], pairs[pair_count, 1] = column, other
                pairs[pair_count, 2], scores[pair_count] = count, score
                pair_count += 1
        if not is_rare:
            counts[column:] = 0
    return pairs[:pair_count].copy(), scores[:pair_count].copy()
