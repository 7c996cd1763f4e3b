"""Plans forward passes: context windows, groups for prefix caching, and batches."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A prefix group's cost (an extra forward pass and a partly filled batch), as a fraction of a batch.
_GROUP_COST_FRACTION = 3 / 16
_MIN_PREFIX_LENGTH = 4


class TokenAffixes(NamedTuple):
    """The special tokens before and after a text, such as BOS and EOS."""

    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]


class Window(NamedTuple):
    ids: np.ndarray
    rows: np.ndarray  # each token's row in the activation matrix, or -1 if it is not encoded


def split_into_windows(
    ids: np.ndarray, lengths: np.ndarray, affixes: TokenAffixes, context_length: int | np.ndarray
) -> list[Window]:
    """Split texts into non-overlapping windows of at most `context_length` (scalar or per text).

    `ids` concatenates the texts, and a token's row is its index in `ids`. Every window repeats its
    text's affixes, which pre-tokenized input may lack. The prefix is run but never encoded, and the
    suffix is encoded only in the last window.
    """
    windows, all_rows = [], np.arange(len(ids))
    bounds = pairwise([0, *np.cumsum(lengths).tolist()])
    max_lengths = np.broadcast_to(context_length, len(lengths)).tolist()
    prefix, suffix = map(list, affixes)
    for (start, stop), max_length in zip(bounds, max_lengths, strict=True):
        text_ids, rows = ids[start:stop], all_rows[start:stop]
        prefix_length = len(prefix) if text_ids[: len(prefix)].tolist() == prefix else 0
        rows[:prefix_length] = -1
        if len(rows) <= max_length:
            windows.append(Window(text_ids, rows))
            continue
        suffix_length = len(suffix) if text_ids[-len(suffix) :].tolist() == suffix else 0
        body_stop, stride = len(rows) - suffix_length, max_length - prefix_length - suffix_length
        for window_start in range(prefix_length, body_stop, stride):
            window_stop = min(window_start + stride, body_stop)
            indices = np.r_[:prefix_length, window_start:window_stop, body_stop : len(rows)]
            window = Window(text_ids[indices], rows[indices])
            if window_stop < body_stop:
                window.rows[len(indices) - suffix_length :] = -1
            windows.append(window)
    return windows


def partition_windows(
    windows: list[Window], part_tokens: int, row_count: int
) -> Iterator[tuple[list[Window], range]]:
    """Yield slices of `windows` of about `part_tokens` tokens, each with its range of rows."""
    cumulative_tokens = np.cumsum([len(window.ids) for window in windows])
    boundaries = np.flatnonzero(np.diff(cumulative_tokens // part_tokens)) + 1
    start = start_row = 0
    for stop in boundaries.tolist():
        last_row = np.concatenate([window.rows for window in windows[start:stop]]).max()
        stop_row = max(start_row, int(last_row) + 1)
        yield windows[start:stop], range(start_row, stop_row)
        start, start_row = stop, stop_row
    yield windows[start:], range(start_row, row_count)


def group_by_prefix(
    sequences: Sequence[np.ndarray], batch_tokens: int = 1024
) -> list[tuple[int, list[int]]]:
    """Return `(prefix_length, indices)` groups for prefix caching. `prefix_length` may be 0.

    Sorting makes sequences with a common prefix adjacent, and `lcp` is their longest common prefix
    (LCP) array. The interval that saves the most tokens becomes a group if the saving exceeds the
    group's cost. The search then recurses into that group and into the remaining sequences.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    heads = [sequence[:_MIN_PREFIX_LENGTH].tobytes() for sequence in sequences]
    lcp = [
        _count_common_prefix(sequences[left], sequences[right])
        if heads[left] == heads[right]
        else 0
        for left, right in pairwise(order)
    ]
    groups, pending = [], [(0, order, lcp)]
    while pending:
        base_length, indices, lcp = pending.pop()
        saved_tokens, first, last, prefix_length = _find_best_interval(lcp, base_length)
        if saved_tokens < _GROUP_COST_FRACTION * batch_tokens + prefix_length:
            groups.append((base_length, indices))
            continue
        pending.append((prefix_length, indices[first : last + 1], lcp[first:last]))
        if remaining := indices[:first] + indices[last + 1 :]:
            # The sequences on either side of the interval become adjacent.
            gap_lcp = [min(lcp[first - 1], lcp[last])] if first and last < len(lcp) else []
            remaining_lcp = lcp[: max(first - 1, 0)] + gap_lcp + lcp[last + 1 :]
            pending.append((base_length, remaining, remaining_lcp))
    return groups


def _count_common_prefix(left: np.ndarray, right: np.ndarray) -> int:
    max_length = min(len(left), len(right)) - 1  # every sequence keeps one uncached token
    mismatches = np.flatnonzero(left[:max_length] != right[:max_length])
    return int(mismatches[0]) if len(mismatches) else max_length


def _find_best_interval(lcp: list[int], base_length: int) -> tuple[int, int, int, int]:
    """Return `(saved_tokens, first, last, prefix_length)` of the best interval of `lcp`.

    The saving is the largest rectangle above `base_length` in the histogram (monotonic stack).
    """
    best = (0, 0, 0, 0)
    stack: list[tuple[int, int]] = []
    for index, height in enumerate([*lcp, 0]):
        start = index
        while stack and stack[-1][1] > height:
            start, length = stack.pop()
            best = max(best, ((length - base_length) * (index - start), start, index, length))
        if height >= base_length + _MIN_PREFIX_LENGTH:
            stack.append((start, height))
    return best


def batch_by_length(lengths: list[int], budget: int, prefix_length: int = 0) -> Iterator[list[int]]:
    """Yield indices of `lengths`, longest first, in batches of at most `budget` padded tokens.

    A batch also ends when its padding exceeds `budget / 16`, or its KV cache, which has a copy of
    the prefix per row, exceeds `8 * budget` tokens. A sequence over `budget` gets its own batch.
    """
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            max_length, row_count = lengths[batch[0]], len(batch) + 1
            padding += max_length - lengths[index]
            padded_tokens, cached_tokens = row_count * max_length, row_count * prefix_length
            if padded_tokens > budget or cached_tokens > 8 * budget or padding > budget // 16:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch
