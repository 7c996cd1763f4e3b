"""Full compaction: merge all small parts, refresh the summaries, purge and vacuum."""

from pathlib import Path
from typing import NamedTuple

from saeml_schema.write.commit import iter_store_files
from saeml_schema.write.tiered_compaction import plan_compaction_groups
from saeml_schema.write.writer import open_writer


class Compaction(NamedTuple):
    files_before: int
    files_after: int
    bytes_freed: int


def compact_store(root: Path) -> Compaction:
    with open_writer(root) as writer:
        with writer.commit_lock:
            old_sizes = [path.lstat().st_size for path in iter_store_files(writer.root)]
            # A migration and a purge rewrite the text parts, so they must precede their grouping.
            manifest = writer.get_latest_snapshot().manifest
            with writer.transaction(allow_empty=not manifest.is_purged) as transaction:
                transaction.is_purge = True
                for tree in manifest.list_trees():
                    if parts := tree.list_parts_of_oversized_leaves():
                        transaction.manifest.update_parts(parts, parts)
            manifest = writer.get_latest_snapshot().manifest
            trees = manifest.list_trees()
            groups = [group for tree in trees for group in plan_compaction_groups(tree)]
        for group in groups:  # one commit each, so that other writers can interleave
            writer.compact_parts(group)
        writer.refresh_summaries(list(manifest.saes))
        with writer.commit_lock:
            writer.vacuum()
            new_sizes = [path.lstat().st_size for path in iter_store_files(writer.root)]
    return Compaction(len(old_sizes), len(new_sizes), sum(old_sizes) - sum(new_sizes))
