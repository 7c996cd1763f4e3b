"""Set operations on sentence IDs, stored as sorted arrays or as half-open ranges.

`bounds` is an array of sorted, disjoint `(start, stop)` rows. Deduplication sorts explicitly: since
NumPy 2.3, `unique`, `union1d`, `setdiff1d` and `intersect1d` hash by default, which is 100 times
slower on a million IDs.
"""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from saeml_schema.format.manifest_schema import Part, PartT


def sort_unique(*arrays: ArrayLike) -> np.ndarray:
    """Return the sorted union of `arrays`. `return_counts` makes NumPy sort instead of hash."""
    return np.unique(np.concatenate(arrays, axis=None), return_counts=True)[0]


def subtract_ids(ids: ArrayLike, removed_ids: ArrayLike) -> np.ndarray:
    return np.setdiff1d(sort_unique(ids), sort_unique(removed_ids), assume_unique=True)


def intersect_ids(left: ArrayLike, right: ArrayLike) -> np.ndarray:
    return np.intersect1d(sort_unique(left), sort_unique(right), assume_unique=True)


def encode_ranges(sorted_ids: np.ndarray) -> msgspec.Raw:
    """Return the `ranges_json` of a part that has `sorted_ids`."""
    gaps = np.flatnonzero(np.diff(sorted_ids) != 1)
    starts = sorted_ids[np.r_[0, gaps + 1]]
    stops = sorted_ids[np.r_[gaps, -1]] + 1
    return msgspec.Raw(msgspec.json.encode(list(zip(starts.tolist(), stops.tolist(), strict=True))))


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each start and length."""
    return np.repeat(starts - compute_offsets(lengths)[:-1], lengths) + np.arange(lengths.sum())


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the prefix sums of `lengths`, from 0 to the total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first element of each run of equal values."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def collect_bounds(parts: Iterable[Part]) -> np.ndarray:
    """Return the ID ranges of `parts` as bounds. The parts must be disjoint, as in one tree."""
    return merge_bounds(part.sentences for part in parts)


def merge_bounds(disjoint_bounds: Iterable[ArrayLike]) -> np.ndarray:
    bounds = np.concatenate([np.empty((0, 2), np.int64), *disjoint_bounds])
    starts = bounds[:, 0]
    return bounds if (starts[:-1] < starts[1:]).all() else bounds[np.argsort(starts, kind="stable")]


def expand_bounds(bounds: np.ndarray) -> np.ndarray:
    return expand_ranges(bounds[:, 0], bounds[:, 1] - bounds[:, 0])


def to_ids(parts: Iterable[Part]) -> np.ndarray:
    return expand_bounds(collect_bounds(parts))


def count_sentences(parts: Iterable[Part]) -> int:
    return sum(part.n_sentences for part in parts)


def is_in_bounds(bounds: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return a mask of the `ids` in `bounds`. An odd number of endpoints is <= such an ID."""
    return np.searchsorted(bounds.ravel(), ids, side="right") % 2 == 1


def subtract_bounds(bounds: np.ndarray, removed_bounds: np.ndarray) -> np.ndarray:
    endpoints = sort_unique(bounds.ravel(), removed_bounds.ravel())
    is_kept = is_in_bounds(bounds, endpoints[:-1]) & ~is_in_bounds(removed_bounds, endpoints[:-1])
    return np.asarray(np.column_stack([endpoints[:-1], endpoints[1:]])[is_kept])


def filter_parts_by_ids(parts: Iterable[PartT], sorted_ids: np.ndarray) -> list[PartT]:
    """Return the parts that contain at least one of `sorted_ids`."""
    return [part for part in parts if len(filter_ids_in_part(part, sorted_ids))]


def filter_ids_in_part(part: Part, sorted_ids: np.ndarray) -> np.ndarray:
    bounds = part.sentences
    start, stop = np.searchsorted(sorted_ids, (bounds[0, 0], bounds[-1, 1]))
    ids = np.asarray(sorted_ids[start:stop])
    if len(bounds) == 1:
        return ids.copy()
    if len(ids) < len(bounds):  # search for the shorter array in the longer
        return np.asarray(ids[is_in_bounds(bounds, ids)])
    return np.asarray(ids[expand_bounds(np.searchsorted(ids, bounds))])
