"""`Transaction`: mutations of a store, collected in a pending manifest and committed atomically."""

import hashlib
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.errors import format_count
from saeml_schema.format import id_ranges
from saeml_schema.format.format_1 import needs_rewrite
from saeml_schema.format.id_ranges import filter_ids_in_part, sort_unique, subtract_ids
from saeml_schema.format.manifest_schema import FORMAT_VERSION, FileEntry, TextPart, list_part_files
from saeml_schema.format.manifest_tree import PartTree
from saeml_schema.format.provenance import check_provenance, record_provenance
from saeml_schema.format.table_schemas import SIDE_TABLES, get_side_table_schema
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import append
from saeml_schema.write.append import PreparedAppend, StagedParts
from saeml_schema.write.atomic_write import fsync_path
from saeml_schema.write.batch import Batch
from saeml_schema.write.commit import (
    STAGING_DIRECTORY,
    VACUUM_MARKER,
    commit_manifest,
    delete_unreferenced_side_tables,
)
from saeml_schema.write.copy_on_write import relabel_tokens, rewrite_parts, rewrite_texts
from saeml_schema.write.erasure import Erasure, erase_derived_data
from saeml_schema.write.label_revisions import (
    assign_label_revisions,
    read_versioned_table,
    record_cleared_labels,
)
from saeml_schema.write.parquet_writer import write_texts
from saeml_schema.write.sentence_edits import EditableSentence, apply_edits, read_editable_sentences
from saeml_schema.write.side_tables import anti_join, write_side_table
from saeml_schema.write.summary_builder import sync_summary_with_shards

T = TypeVar("T")

# The nouns for the counts in `Erasure` that a user should hear of.
_ERASED_NOUNS = {
    "labels": ("model label", "model labels"),
    "outcomes": ("outcome", "outcomes"),
    "set_names": ("value in a feature set's name", "values in feature sets' names"),
    "origins": ("origin of a feature set", "origins of feature sets"),
}


class Transaction:
    """Created by `Writer.transaction` or `Writer.run_optimistically`, which commit it."""

    def __init__(
        self,
        base: Snapshot,
        staging_directory: Path,
        needs_rebase: bool,
        memo: dict[Hashable, object] | None = None,
    ) -> None:
        self.base = base  # the latest commit
        self.root = Path(base.root)
        self.staging_directory = staging_directory  # must contain every new file of `manifest`
        self.needs_rebase = needs_rebase  # true if another writer committed during the session
        self.manifest = base.manifest.clone()  # the pending manifest
        self.pending = Snapshot(self.root, self.manifest, staging_directory)  # reads `manifest`
        self.is_purge = False  # whether to also erase what earlier releases left behind
        self.warns_of_erasure = True  # false if the caller reports `erased_counts`
        self.erased_counts: dict[str, int] = {}  # set by `prepare`
        self.is_vacuum_required = False  # set by `commit`
        self.changed_saes: set[str] = set()  # names of SAEs with changed shards; set by `prepare`
        self.warnings: list[str] = []  # emitted by the writer, unless it discards the transaction
        self._memo = {} if memo is None else memo  # shared by the attempts of one mutation
        self._erasure: Erasure | None = None  # set by `prepare`
        self._changed_span_ids: list[np.ndarray] = []
        self._vacuum_marker = self.root / STAGING_DIRECTORY / VACUUM_MARKER

    def freeze_snapshot(self) -> Snapshot:
        """Return a view of the pending state that later mutations do not affect."""
        return Snapshot(self.root, self.manifest.clone(), self.staging_directory)

    def compute_once(self, compute: Callable[[], T], ids: np.ndarray, *key: Hashable) -> T:
        """Return `compute()`, or its result in an earlier attempt with the same `ids` and `key`."""
        key = (hashlib.sha256(ids.tobytes()).digest(), *key)
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])

    def append_batch(self, batch: Batch, ids: np.ndarray | None = None) -> None:
        """Stage and add the unstored data of `batch`. Without `ids`, rows are matched by key."""
        check_provenance(self.manifest, batch.model, batch.saes)
        plan = append.plan_append(self.pending, batch, ids)
        self._add_staged_parts(batch, append.stage_batch(self.staging_directory, batch, plan))

    def append_prepared(self, prepared: PreparedAppend, match_keys: bool = True) -> StagedParts:
        """Add a batch that was staged earlier, calling `rebase_append` if `needs_rebase`."""
        batch, _, parts = prepared
        if self.needs_rebase:
            record_provenance(self.manifest, batch.model, batch.saes)  # to read the staged shards
            parts = append.rebase_append(self.staging_directory, self.pending, prepared, match_keys)
        self._add_staged_parts(batch, parts)
        return parts

    def delete_sentences(self, sorted_ids: np.ndarray) -> None:
        """Delete sentences with their tokens and activations. The others keep their IDs."""
        directory, snapshot = self.staging_directory, self.freeze_snapshot()
        for tree in self._list_edited_trees():
            old_parts, new_parts = tree.find_parts(sorted_ids), []
            for part in old_parts:
                deleted_ids = filter_ids_in_part(part, sorted_ids)
                if len(kept_ids := subtract_ids(id_ranges.to_ids([part]), deleted_ids)):
                    rewrite = partial(rewrite_parts, directory, snapshot, [part], kept_ids)
                    # A shard's files include its index, which changes with its tokens' segments.
                    new_parts.append(self.compute_once(rewrite, kept_ids, *list_part_files(part)))
            self.manifest.update_parts(new_parts, old_parts)

    def update_sentences(self, rows: pa.Table, spans: pa.Table) -> None:
        """Replace the rows and spans of stored sentences. Their texts must stay the same.

        `rows` has a complete row per sentence, sorted by its first column, `sentence`; a missing
        column becomes NULL. `spans` has all the spans of those sentences.
        """
        if len(rows):
            ids = rewrite_texts(self.staging_directory, self.pending, rows, spans)
            self._changed_span_ids += ids

    def edit_sentences(
        self, sorted_ids: np.ndarray, edit: Callable[[EditableSentence], None]
    ) -> int:
        """Call `edit` on each sentence in `sorted_ids`. Return the number that it changed."""
        changed_count = 0
        for part in self.manifest.texts.find_parts(sorted_ids):
            ids = filter_ids_in_part(part, sorted_ids)
            if tables := apply_edits(read_editable_sentences(self.pending, part, ids), edit):
                self.update_sentences(*tables)
                changed_count += len(tables[0])
        return changed_count

    def replace_text_part(self, part: TextPart, rows: pa.Table, spans: pa.Table) -> None:
        """Rewrite all of `part`. If its spans change, the caller must call `relabel_tokens`."""
        self.manifest.update_parts([write_texts(self.staging_directory, rows, spans)], [part])

    def relabel_tokens(self, *extra_ids: np.ndarray) -> None:
        """Recompute token segments for `extra_ids` and for the sentences with updated spans.

        This rebuilds the index of every affected shard, so it is deferred until `commit`, unless
        the caller must read the new segments earlier.
        """
        if id_arrays := [*self._changed_span_ids, *extra_ids]:
            relabel_tokens(self.staging_directory, self.pending, sort_unique(*id_arrays))
            self._changed_span_ids = []

    def upsert_rows(self, table_name: str, rows: pa.Table) -> None:
        """Prepend `rows` to a side table, replacing rows by key. A missing column becomes NULL."""
        key_columns, schema = SIDE_TABLES[table_name].key_columns, get_side_table_schema(table_name)
        nulls = pa.nulls(len(rows))
        arrays = [rows[name] if name in rows.column_names else nulls for name in schema.names]
        rows = pa.table(arrays, schema.names).cast(schema)
        if table_name == "labels":
            rows = assign_label_revisions(self.base, rows)

        def upsert(stored_rows: pa.Table) -> pa.Table:
            tables = [rows, anti_join(stored_rows, rows, key_columns)]
            return pa.concat_tables(tables, promote_options="default")

        sae_names = pc.unique(rows["sae"]).to_pylist() if "sae" in key_columns else None
        self.update_rows(table_name, upsert, sae_names)

    def update_rows(
        self,
        table_name: str,
        transform: Callable[[pa.Table], pa.Table],
        sae_names: Collection[str] | None = None,
    ) -> None:
        """Replace the rows of a side table, or of its files for `sae_names`, by `transform`."""
        stored_rows = read_versioned_table(self.pending, table_name, sae_names)
        if not (rows := transform(stored_rows)).equals(stored_rows):
            partitions = self.manifest.get_table_files(table_name, sae_names)
            self.overwrite_rows(table_name, rows, partitions)

    def overwrite_rows(self, table_name: str, rows: pa.Table, partitions: Collection[str]) -> None:
        """Replace the files of `partitions` by `rows`. The table may be from a later release."""
        write_side_table(self.staging_directory, self.manifest, table_name, rows, partitions)

    def erase_derived_data(self) -> Erasure:
        erasure = erase_derived_data(
            self.staging_directory, self.base, self.pending, is_purge=self.is_purge
        )
        self.erased_counts = erasure.counts
        return erasure

    def prepare(self) -> Erasure:
        """Erase, migrate the format and update summaries. This needs no lock, and runs once."""
        if self._erasure is not None:
            return self._erasure
        self.relabel_tokens()
        self._erasure = self.erase_derived_data()
        if self._erasure.has_deleted_data:
            record_cleared_labels(self.staging_directory, self.base, self.pending)
        manifest, base_manifest = self.manifest, self.base.manifest
        if needs_migration := manifest.needs_migration:
            self._migrate_format()
        for name in [name for name in manifest.summaries if not manifest.get_shards(name)]:
            del manifest.summaries[name]
        for name, sae in manifest.saes.items():
            is_unchanged = manifest.get_shards(name).is_same(base_manifest.get_shards(name))
            if needs_migration or not is_unchanged:
                self.changed_saes.add(name)
                sync_summary_with_shards(self.staging_directory, self.base, self.pending, sae)
        return self._erasure

    def commit(self) -> list[FileEntry]:
        """Commit under the commit lock, and return the tombstoned files."""
        erasure, base_manifest, manifest = self.prepare(), self.base.manifest, self.manifest
        # An existing marker belongs to an earlier commit, which may have deleted anything.
        is_side_table_vacuum = erasure.is_side_tables_only and not self._vacuum_marker.exists()
        if erasure.has_deleted_data:
            self._require_vacuum()
        dropped_files = commit_manifest(self.root, self.staging_directory, base_manifest, manifest)
        with suppress(OSError):  # the marker then stays, and the writer vacuums the whole store
            if is_side_table_vacuum and delete_unreferenced_side_tables(self.root, manifest):
                self._vacuum_marker.unlink()
                self.is_vacuum_required = False
        if self.warns_of_erasure and (names := self.erased_counts.keys() & _ERASED_NOUNS.keys()):
            counts = (format_count(self.erased_counts[n], *_ERASED_NOUNS[n]) for n in sorted(names))
            self.warnings.append(
                f"Also deleted, as derived from data that the store lost: {', '.join(counts)}."
            )
        return dropped_files

    def _list_edited_trees(self) -> list[PartTree[Any]]:
        return self.manifest.list_trees()

    def _require_vacuum(self) -> None:
        """Require that deleted data remain in no file after the commit, not even a tombstoned one.

        The marker is on disk before the commit, so after a crash the next writer vacuums.
        """
        self.is_vacuum_required = True
        self.manifest.last_deletion = self.base.manifest.commit + 1
        self._vacuum_marker.touch()
        fsync_path(self._vacuum_marker.parent)

    def _migrate_format(self) -> None:
        """Upgrade format 1: rewrite texts to add value counts, and partition labels by SAE."""
        manifest, directory = self.manifest, self.staging_directory
        old_parts = list(filter(needs_rewrite, manifest.texts))
        new_parts = [rewrite_parts(directory, self.pending, [part]) for part in old_parts]
        manifest.update_parts(new_parts, old_parts)
        for tree in manifest.list_trees():  # so that no unwritten node is shared with `base`
            manifest.update_parts(tree, tree)
        if "" in (label_files := manifest.tables.get("labels", {})):
            self.overwrite_rows("labels", read_versioned_table(self.pending, "labels"), label_files)
        manifest.format = FORMAT_VERSION

    def _add_staged_parts(self, batch: Batch, staged: StagedParts) -> None:
        """Add `staged`, whose new sentence IDs must start at `manifest.next_sentence`."""
        record_provenance(self.manifest, batch.model, batch.saes)
        self.manifest.add_parts(*staged.parts)
        self.manifest.next_sentence += id_ranges.count_sentences(staged.texts)


class DryRun(Transaction):
    """Counts what a mutation would erase. It skips tokens and shards, so it must not commit."""

    def relabel_tokens(self, *extra_ids: np.ndarray) -> None:
        pass

    def _list_edited_trees(self) -> list[PartTree[Any]]:
        return [self.manifest.texts]
