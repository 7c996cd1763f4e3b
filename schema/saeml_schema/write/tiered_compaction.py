"""Size-tiered compaction: selects the small parts that `Writer.compact_parts` merges into one.

A part's fill ratio is its size over the target size. Parts whose ratios are within a factor of
`FAN_IN` form a tier, and `FAN_IN` parts of one tier merge into a part of the next. This bounds both
the number of small parts in a tree and the write amplification.

Text parts merge only if they have the same columns, so that removing a source removes its columns
too. But each layout costs a scan in every view, so above `MAX_COLUMN_SETS` they merge unless a
column's types conflict, and a column that a part lacks becomes NULL.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from saeml_schema.format import csr_block
from saeml_schema.format.manifest_schema import Part, TextPart, TokenPart
from saeml_schema.format.manifest_tree import PartTree

FAN_IN = 8
MAX_COLUMN_SETS = 4  # distinct sets of column names among the text parts
# An edit rewrites a whole text or token part, so their targets are much smaller than a shard's.
TARGET_TEXT_BYTES = 2_000_000  # the target file size of a text part
TARGET_TOKENS = 500_000  # the target token count of a token part
_MIN_ACTIVATIONS_PER_TOKEN = 16  # assumed when sizing a shard, to bound a sparse shard's tokens
_MAX_TIER_FILL_RATIO = 1 / 4  # auto-compaction ignores parts at or above this ratio
_LAST_TIER = 3  # includes all smaller parts, whose read and write cost is nearly constant
_RECENT_PART_COUNT = 64  # how many of a tree's last parts auto-compaction considers
_BASE_TYPES = {"big_integer": "integer", "whole_float": "float"}


@dataclass
class _Bucket:
    """Parts that can merge with each other."""

    parts: list[Part] = field(default_factory=list)
    column_types: dict[str, str] = field(default_factory=dict)  # by lower-case name


def find_full_tier(tree: PartTree[Any]) -> list[Part]:
    """Return a group of recent parts that is due for compaction, or an empty list."""
    tiers: dict[int, list[Part]] = {}
    for part in tree.get_last_parts(_RECENT_PART_COUNT):
        if (ratio := _compute_fill_ratio(part)) < _MAX_TIER_FILL_RATIO:
            tier = min(int(math.log(_MAX_TIER_FILL_RATIO / ratio, FAN_IN)), _LAST_TIER)
            tiers.setdefault(tier, []).append(part)
    for tier_parts in tiers.values():
        for parts in _group_mergeable_parts(tree, tier_parts):
            if len(parts) >= FAN_IN or sum(map(_compute_fill_ratio, parts)) >= 1:
                return next(_pack_bins(parts))
    return []


def plan_compaction_groups(tree: PartTree[Any]) -> list[list[Part]]:
    """Bin-pack the parts that are under half full into groups that each fit in one part."""
    small_parts = (part for part in tree if _compute_fill_ratio(part) < 1 / 2)
    buckets = _group_mergeable_parts(tree, small_parts)
    return [group for parts in buckets for group in _pack_bins(parts)]


def _pack_bins(parts: list[Part]) -> Iterator[list[Part]]:
    bins: list[list[Part]] = [[]]
    last_bin_ratio = 0.0
    for part in parts:
        if last_bin_ratio + (ratio := _compute_fill_ratio(part)) > 1:
            bins.append([])
            last_bin_ratio = 0
        bins[-1].append(part)
        last_bin_ratio += ratio
    return (group for group in bins if len(group) > 1)


def _group_mergeable_parts(tree: PartTree[Any], parts: Iterable[Part]) -> list[list[Part]]:
    """Put each of `parts` in the first bucket that it can merge with."""
    column_sets = {frozenset(map(str.lower, columns)) for _, columns in tree.stats.layouts}
    allows_new_columns = len(column_sets) > MAX_COLUMN_SETS
    buckets: list[_Bucket] = []
    for part in parts:
        columns = part.columns if isinstance(part, TextPart) else {}
        types = {name.lower(): _BASE_TYPES.get(dtype, dtype) for name, dtype in columns.items()}
        for bucket in buckets:
            has_same_columns = types.keys() == bucket.column_types.keys()
            if (allows_new_columns or has_same_columns) and all(
                dtype == "null" or bucket.column_types.get(name, "null") in ("null", dtype)
                for name, dtype in types.items()
            ):
                break
        else:
            buckets.append(bucket := _Bucket())
        bucket.parts.append(part)
        for name, dtype in types.items():
            if bucket.column_types.get(name, "null") == "null":
                bucket.column_types[name] = dtype
    return [bucket.parts for bucket in buckets]


def _compute_fill_ratio(part: Part) -> float:
    if isinstance(part, TextPart):
        return part.file.size / TARGET_TEXT_BYTES
    if isinstance(part, TokenPart):
        return part.n_tokens / TARGET_TOKENS
    activation_count = max(part.n_activations, _MIN_ACTIVATIONS_PER_TOKEN * part.n_tokens)
    return activation_count / csr_block.TARGET_SHARD_ACTIVATIONS
