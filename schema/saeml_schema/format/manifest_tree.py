"""A persistent (copy-on-write) B-tree of parts, keyed by first sentence ID.

There is one tree (a "series" in docs/format.md) for the texts, one for each model's tokens and one
for each SAE's shards. Adding or dropping a part copies only the nodes on the path to it, so the
cost of a commit or a lookup grows only with the depth of the tree.

A removal can leave a part with nearly one ID range per sentence. Such a fragmented part gets a leaf
of its own, which only a lookup or an edit of its sentences loads.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Generic, Self

import numpy as np

from saeml_schema.errors import DamagedStoreError
from saeml_schema.format import id_ranges
from saeml_schema.format import manifest_schema as schema
from saeml_schema.format.manifest_schema import FileEntry, NodeStats, PartT, get_first_sentence_id

FAN_OUT = 32  # the maximum number of entries in a node
MAX_LEAF_RANGE_BYTES = 2**14  # of the ID ranges in a leaf of several parts: about 1,000 ranges
_EMPTY_STATS = NodeStats(0, 0, last_start=0, n_parts=0, n_sentences=0, n_bytes=0, directories=[])

NodeReader = Callable[[FileEntry], schema.NodeContents[PartT]]
NodeWriter = Callable[[schema.NodeContents[PartT]], FileEntry]


@dataclass(eq=False)
class _Node(Generic[PartT]):
    depth: int
    stats: NodeStats
    file: FileEntry | None = None  # None until written
    contents: "tuple[list[_Node[PartT]], list[PartT]] | None" = None  # None until loaded

    def is_same(self, other: "_Node[PartT]") -> bool:
        return self is other or (self.file is not None and self.file == other.file)

    @property
    def is_fragmented(self) -> bool:
        """Whether this is a written leaf of one part whose ID ranges are costly to load."""
        is_large = self.file is not None and self.file.size > MAX_LEAF_RANGE_BYTES
        return is_large and not self.depth and self.stats.n_parts == 1 and self.stats.has_gaps


def _group_into_leaves(parts: list[PartT]) -> list[list[PartT]]:
    groups: list[list[PartT]] = []
    range_bytes = 0  # of the last group
    for part in sorted(parts, key=get_first_sentence_id):
        range_bytes += len(part.ranges_json)
        if not groups or len(groups[-1]) == FAN_OUT or range_bytes > MAX_LEAF_RANGE_BYTES:
            groups.append([])
            range_bytes = len(part.ranges_json)
        groups[-1].append(part)
    return groups


def _build_leaves(parts: list[PartT]) -> Iterator[_Node[PartT]]:
    for leaf_parts in _group_into_leaves(parts):
        stats = schema.merge_node_stats([schema.compute_part_stats(part) for part in leaf_parts])
        yield _Node(0, stats, contents=([], leaf_parts))


def _build_parents(nodes: list[_Node[PartT]]) -> Iterator[_Node[PartT]]:
    for start in range(0, len(nodes), FAN_OUT):
        children = nodes[start : start + FAN_OUT]
        stats = schema.merge_node_stats([child.stats for child in children])
        yield _Node(children[0].depth + 1, stats, contents=(children, []))


@dataclass(frozen=True, eq=False)
class PartTree(Generic[PartT]):
    """An immutable B-tree of parts. Each node is loaded on first access."""

    _read_node: NodeReader[PartT]
    _root: _Node[PartT] | None = None

    @classmethod
    def from_root_node(cls, read_node: NodeReader[PartT], root: schema.ManifestNode | None) -> Self:
        return cls(read_node, _Node(root.depth, root.stats, root.file) if root else None)

    @property
    def stats(self) -> NodeStats:
        return self._root.stats if self._root else _EMPTY_STATS

    @property
    def n_parts(self) -> int:
        return self.stats.n_parts

    @property
    def n_sentences(self) -> int:
        return self.stats.n_sentences

    @property
    def n_tokens(self) -> int:
        return self.stats.n_tokens

    @property
    def n_special(self) -> int:
        return self.stats.n_special

    @property
    def n_activations(self) -> int:
        return self.stats.n_activations

    @property
    def n_bytes(self) -> int:
        return self.stats.n_bytes

    def is_same(self, other: "PartTree[PartT]") -> bool:
        return self._root is other._root

    def __len__(self) -> int:
        return self.n_parts

    def __iter__(self) -> Iterator[PartT]:
        return self.filter_parts(lambda _: True)

    def filter_parts(self, should_visit: Callable[[NodeStats], object]) -> Iterator[PartT]:
        """Yield parts in key order, pruning each subtree whose stats fail `should_visit`."""
        return chain.from_iterable(self._iter_leaves(lambda node: should_visit(node.stats)))

    def get_last_parts(self, count: int) -> list[PartT]:
        """Return the last `count` parts, not counting those in fragmented leaves."""
        leaves = self._iter_leaves(lambda node: not node.is_fragmented, reverse=True)
        return list(islice(chain.from_iterable(map(reversed, leaves)), count))[::-1]

    def find_parts(self, sorted_ids: np.ndarray) -> list[PartT]:
        """Return the parts that contain at least one of `sorted_ids`."""
        candidates = self.filter_parts(lambda stats: _has_overlap(stats, sorted_ids))
        return id_ranges.filter_parts_by_ids(candidates, sorted_ids)

    def list_parts_of_oversized_leaves(self) -> list[PartT]:
        """Return the parts of the leaves that releases up to 0.2.0 left over the range limit."""
        leaves = self._iter_leaves(lambda node: node.stats.has_gaps and not node.is_fragmented)
        return [part for parts in leaves if len(_group_into_leaves(parts)) > 1 for part in parts]

    def get_bounds(self, sorted_ids: np.ndarray | None = None) -> np.ndarray:
        """Return the sentence IDs as sorted `(start, stop)` rows, loading only nodes with gaps.

        With `sorted_ids`, omit the subtrees that cannot contain any of them.
        """
        gapless_ranges: list[list[tuple[int, int]]] = []

        def should_visit(stats: NodeStats) -> bool:
            if not stats.has_gaps:
                gapless_ranges.append([(stats.start, stats.stop)])
            return stats.has_gaps and (sorted_ids is None or _has_overlap(stats, sorted_ids))

        part_bounds: list[np.ndarray] = [part.sentences for part in self.filter_parts(should_visit)]
        bounds = id_ranges.merge_bounds([*part_bounds, *gapless_ranges])
        if (bounds[:-1, 1] > bounds[1:, 0]).any():
            raise DamagedStoreError("The manifest has parts with overlapping sentence ID ranges.")
        return bounds

    def get_ids(self) -> np.ndarray:
        return id_ranges.expand_bounds(self.get_bounds())

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the sentence `ids` that are in the tree."""
        sorted_ids = np.sort(ids) if self.stats.has_gaps else None
        return id_ranges.is_in_bounds(self.get_bounds(sorted_ids), ids)

    def apply_changes(self, added: Iterable[PartT] = (), dropped: Iterable[PartT] = ()) -> Self:
        """Return a new tree, which shares all unchanged nodes with this one."""
        if self._root:
            nodes = self._update_node(self._root, list(added), list(dropped))
        else:
            nodes = list(_build_leaves(list(added)))
        while len(nodes) > 1:
            nodes = list(_build_parents(nodes))
        return type(self)(self._read_node, nodes[0] if nodes else None)

    def write_nodes(self, write_node: NodeWriter[PartT]) -> schema.ManifestNode | None:
        """Write the nodes that have no file yet, children first, and return the root node."""

        def write_subtree(node: _Node[PartT]) -> schema.ManifestNode:
            if node.file is None:
                children, parts = self._load_node(node)
                contents = schema.NodeContents([write_subtree(child) for child in children], parts)
                node.file = write_node(contents)
            return schema.ManifestNode(node.file, node.depth, node.stats)

        return write_subtree(self._root) if self._root else None

    def find_entries_not_in(self, other: Self | None = None) -> tuple[list[FileEntry], list[PartT]]:
        """Return the node files and parts that `other` lacks. Shared subtrees are not loaded."""
        other = other or type(self)(self._read_node)
        nodes, other_nodes = ([tree._root] if tree._root else [] for tree in (self, other))
        files: list[FileEntry] = []
        parts: list[PartT] = []
        other_parts: dict[int, PartT] = {}
        for depth in range(max((node.depth for node in nodes + other_nodes), default=0), -1, -1):
            other_level = {node.stats.start: node for node in other_nodes if node.depth == depth}
            for node in [node for node in nodes if node.depth == depth]:
                if (other_node := other_level.get(node.stats.start)) and node.is_same(other_node):
                    del other_level[node.stats.start]
                    continue
                children, leaf_parts = self._load_node(node)
                files += [node.file] if node.file else []
                nodes += children
                parts += leaf_parts
            for children, leaf_parts in map(other._load_node, other_level.values()):
                other_nodes += children
                other_parts |= {get_first_sentence_id(part): part for part in leaf_parts}
        return files, [
            part for part in parts if other_parts.get(get_first_sentence_id(part)) != part
        ]

    def _iter_leaves(
        self, should_visit: Callable[[_Node[PartT]], object], reverse: bool = False
    ) -> Iterator[list[PartT]]:
        stack = [self._root] if self._root else []
        while stack:
            if should_visit(node := stack.pop()):
                children, parts = self._load_node(node)
                stack += children if reverse else reversed(children)
                if parts:
                    yield parts

    def _update_node(
        self, node: _Node[PartT], added: list[PartT], dropped: list[PartT]
    ) -> list[_Node[PartT]]:
        """Return the replacements for `node`: none if it becomes empty, several if it splits."""
        if not (added or dropped):
            return [node]
        is_append = not dropped and min(map(get_first_sentence_id, added)) > node.stats.last_start
        if is_append and node.is_fragmented:
            return list(chain([node], _build_leaves(added)))
        children, parts = self._load_node(node)
        if not node.depth:
            dropped_keys = set(map(get_first_sentence_id, dropped))
            parts = [part for part in parts if get_first_sentence_id(part) not in dropped_keys]
            return list(_build_leaves(parts + added))
        separator_keys = [child.stats.start for child in children[1:]]

        def partition_by_child(changed_parts: list[PartT]) -> list[list[PartT]]:
            partitions: list[list[PartT]] = [[] for _ in children]
            for part in changed_parts:
                partitions[bisect_right(separator_keys, get_first_sentence_id(part))].append(part)
            return partitions

        updates = zip(children, partition_by_child(added), partition_by_child(dropped), strict=True)
        new_children = [child for update in updates for child in self._update_node(*update)]
        return list(_build_parents(new_children))

    def _load_node(self, node: _Node[PartT]) -> tuple[list[_Node[PartT]], list[PartT]]:
        if node.contents is None:
            assert node.file
            contents = self._read_node(node.file)
            if inconsistency := _find_inconsistency(node, contents):
                raise DamagedStoreError(f"{node.file.path} is damaged: {inconsistency}.")
            children: list[_Node[PartT]]
            children = [_Node(child.depth, child.stats, child.file) for child in contents.children]
            node.contents = children, contents.parts
        return node.contents


def _has_overlap(stats: NodeStats, sorted_ids: np.ndarray) -> bool:
    start, stop = sorted_ids.searchsorted((stats.start, stats.stop))
    return bool(start < stop)


def _find_inconsistency(node: _Node[PartT], contents: schema.NodeContents[PartT]) -> str | None:
    """Return why `contents` is invalid for `node`, or None. The depth check rules out cycles."""
    children, parts = contents.children, contents.parts
    entries = [child.stats for child in children] + list(map(schema.compute_part_stats, parts))
    if (node.depth and parts) or any(child.depth != node.depth - 1 for child in children):
        return f"its entries are invalid for a node of depth {node.depth}"
    if any(left.last_start >= right.start for left, right in pairwise(entries)):
        return "its entries are not strictly sorted by sentence ID"
    if not entries or schema.merge_node_stats(entries) != node.stats:
        return "its entries do not add up to the totals in its parent"
    return None
