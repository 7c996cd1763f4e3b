"""`Writer`: a write session, with its staging directory, commit lock, auto-compaction and vacuum.

Optimistic concurrency: writers stage files concurrently, then acquire `commit.lock`, rebase if
another writer has committed, and replace `manifest.json` atomically.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from saeml_schema.errors import SaedbError, format_error, format_list, warn
from saeml_schema.format import id_ranges
from saeml_schema.format.checksums import MAX_SMALL_FILE_BYTES
from saeml_schema.format.manifest import MANIFEST_FILENAME, Manifest, read_manifest
from saeml_schema.format.manifest_schema import Part, get_first_sentence_id
from saeml_schema.format.provenance import check_provenance
from saeml_schema.format.table_schemas import SIDE_TABLES
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot, is_url, suppress_if_stale
from saeml_schema.write import append, commit, locks, summary_builder, tiered_compaction
from saeml_schema.write.append import AppendPlan, PreparedAppend, StagedParts
from saeml_schema.write.atomic_write import fsync_path
from saeml_schema.write.batch import Batch
from saeml_schema.write.copy_on_write import rewrite_parts
from saeml_schema.write.side_tables import anti_join, is_in
from saeml_schema.write.transaction import Transaction

T = TypeVar("T")

# Thresholds for a summary refresh, in pending activations per example: in a session and at its end.
_REFRESH_THRESHOLD, _FINAL_REFRESH_THRESHOLD = 512, 8
_OPTIMISTIC_ATTEMPTS = 3


def check_is_local(root: Path | str) -> None:
    if is_url(root):
        raise SaedbError(
            "A store that is read in place cannot be changed. "
            "Make a local copy with: saedb pull URL STORE"
        )


def check_can_create(root: Path) -> None:
    """Reject a non-empty directory without a manifest: a damaged store, or unrelated files."""
    check_is_local(root)
    if root.is_file():
        raise SaedbError(f"{root} is a file. The first argument must be the store's directory.")
    manifest_path = root / MANIFEST_FILENAME
    if root.exists() and not manifest_path.exists():
        has_files = any(not path.name.startswith(".") for path in root.iterdir())
        if has_files and not manifest_path.exists():  # a concurrent writer may have created it
            raise SaedbError(
                f"{root} has no {MANIFEST_FILENAME} and is not empty. Choose a new directory."
            )


@contextmanager
def open_writer(root: Path, create: bool = False) -> Iterator["Writer"]:
    if create:
        check_can_create(root)
    else:
        check_is_local(root)
        read_manifest(root)
    try:
        with ExitStack() as cleanup:
            yield (writer := Writer(root.resolve(), cleanup))
            writer.finalize_session()
    except (OSError, duckdb.Error) as error:
        raise SaedbError(
            f"Could not write to {root}: {format_error(error)}. The store is unchanged since its "
            "last commit; fix the cause and run the command again."
        ) from error


class Writer:
    def __init__(self, root: Path, cleanup: ExitStack) -> None:
        self.root = root
        self._staging_root = root / commit.STAGING_DIRECTORY  # shared by all writers
        self._staging_root.mkdir(parents=True, exist_ok=True)
        if self._staging_root.is_symlink():
            raise SaedbError(f"{self._staging_root} is a symlink, not a directory. Remove it.")
        self.commit_lock = locks.StoreLock(self._staging_root / "commit.lock")
        self._is_vacuum_required = False
        self._has_seen_other_commit = False
        self._changed_saes: set[str] = set()
        self._compaction_queue: list[Part] = []  # one part of each tree that has grown
        self._large_tombstones: list[str] = []  # paths that `finalize_session` deletes early
        self._source_records: pa.Table | None = None
        with self.commit_lock:
            locks.remove_abandoned_staging(self._staging_root)
            staging = locks.create_staging_directory(self._staging_root)
            self.staging_directory = cleanup.enter_context(staging)
            if not (root / MANIFEST_FILENAME).exists():
                commit.commit_manifest(root, self.staging_directory, Manifest(), Manifest())
            self.initial_snapshot = self._latest_snapshot = Snapshot(root)
            self._last_commit = self.initial_snapshot.manifest.commit
            # If the last commit failed to replace the catalog, an empty commit replaces it.
            hashes = self.initial_snapshot.manifest.catalog_hashes  # [new, previous] or [current]
            if len(set(hashes)) > 1 and hashes[1] == commit.hash_catalog(root):
                with self.transaction(allow_empty=True):
                    pass
            with suppress(OSError):  # an undeletable file must not block writers
                self._vacuum_if_required()

    @contextmanager
    def transaction(self, allow_empty: bool = False) -> Iterator[Transaction]:
        """Lock, yield a transaction on the latest commit, and commit it unless the block raises.

        A transaction without changes is committed only if `allow_empty`.
        """
        with self.commit_lock:
            yield (transaction := self._begin(self.get_latest_snapshot()))
            self._commit(transaction, allow_empty)

    def run_optimistically(
        self, mutate: Callable[[Transaction], T], on_conflict: Callable[[], None] = lambda: None
    ) -> T:
        """Run `mutate` without the commit lock, and commit unless another writer did meanwhile.

        A conflict calls `on_conflict`, and reruns `mutate` on the latest commit, where
        `Transaction.compute_once` reuses the unaffected results. The last attempt holds the lock,
        so that a busy writer cannot starve it.
        """
        memo: dict[Hashable, object] = {}
        for _ in range(_OPTIMISTIC_ATTEMPTS):
            base = self.get_latest_snapshot()
            transaction = self._begin(base, memo)
            try:
                result = mutate(transaction)
                if transaction.manifest.has_changes_since(base.manifest):
                    transaction.prepare()
                    for file in transaction.manifest.list_files_not_in(base.manifest):
                        fsync_path(self.staging_directory / file.path)  # the slow part of a commit
            except (SaedbError, OSError, duckdb.Error):
                if base.is_latest():  # else the error may be due to a file that was vacuumed
                    raise
            else:
                with self.commit_lock:
                    if base.is_latest():
                        self._commit(transaction)
                        return result
            on_conflict()
        with self.commit_lock:
            result = mutate(transaction := self._begin(self.get_latest_snapshot(), memo))
            self._commit(transaction)
        return result

    def _begin(self, base: Snapshot, memo: dict[Hashable, object] | None = None) -> Transaction:
        return Transaction(base, self.staging_directory, self._needs_rebase(base), memo)

    def _commit(self, transaction: Transaction, allow_empty: bool = False) -> None:
        manifest, base_manifest = transaction.manifest, transaction.base.manifest
        if allow_empty or manifest.has_changes_since(base_manifest):
            for file in transaction.commit():
                if file.size > MAX_SMALL_FILE_BYTES:
                    self._large_tombstones.append(file.path)
            self._last_commit = manifest.commit
            self._changed_saes |= transaction.changed_saes
            for new_tree, old_tree in manifest.iter_changed_trees(base_manifest):
                if new_tree.n_parts > old_tree.n_parts:
                    self._compaction_queue += new_tree.get_last_parts(1)
        self._is_vacuum_required |= transaction.is_vacuum_required
        for message in transaction.warnings:
            warn(message)

    def save_source_records(self, records: pa.Table) -> None:
        """Upsert `records` into `sources`, and keep them there while their sentences are appended.

        Another writer's purge deletes a record that has no sentences yet.
        """
        self._source_records = records
        self.upsert_rows("sources", records)

    def upsert_rows(self, table_name: str, rows: pa.Table) -> None:
        with self.transaction() as transaction:
            transaction.upsert_rows(table_name, rows)

    def get_latest_snapshot(self) -> Snapshot:
        if not (snapshot := self._latest_snapshot).is_latest():
            snapshot = self._latest_snapshot = Snapshot(self.root)
        return snapshot

    def plan_append(self, batch: Batch, ids: np.ndarray | None = None) -> AppendPlan:
        """Plan on the latest commit. `ids`, if known, are sentence IDs as of `initial_snapshot`."""
        with self.commit_lock:  # so that no other writer deletes the files being read
            latest = self.get_latest_snapshot()
            check_provenance(latest.manifest, batch.model, batch.saes)
            plan = append.plan_append(latest, batch, None if self._needs_rebase(latest) else ids)
        if ids is not None:
            was_stored = ids < self.initial_snapshot.manifest.next_sentence
            append.check_not_deleted(batch, was_stored, plan)
        return plan

    def prepare_append(self, batch: Batch, ids: np.ndarray | None = None) -> PreparedAppend:
        plan = self.plan_append(batch, ids)
        staged = append.stage_batch(self.staging_directory, batch, plan)
        return PreparedAppend(batch.replace_activations({}), plan, staged)

    def append_batch(self, batch: Batch) -> StagedParts:
        """Add the unstored data of `batch` in one commit."""
        return self.commit_appends([self.prepare_append(batch)])[0]

    def commit_appends(self, appends: list[PreparedAppend]) -> list[StagedParts]:
        """Commit staged `appends` together, or one at a time if they need a rebase."""
        with self.commit_lock:
            if len(appends) > 1 and self._needs_rebase(self.get_latest_snapshot()):
                return [self.commit_appends([prepared])[0] for prepared in appends]
            with self.transaction() as transaction:
                staged_parts = [transaction.append_prepared(prepared) for prepared in appends]
                if transaction.needs_rebase:  # which implies a single append
                    self._restore_source_records(transaction, appends[0].batch)
        self._auto_compact(_REFRESH_THRESHOLD)
        return staged_parts

    def _restore_source_records(self, transaction: Transaction, batch: Batch) -> None:
        if (records := self._source_records) is None:
            return
        names = batch.texts["source"].unique().to_pylist()
        records = records.filter(is_in(records["source"], names))
        stored_records = read_side_table(transaction.pending, "sources")
        if len(records := anti_join(records, stored_records, SIDE_TABLES["sources"].key_columns)):
            transaction.upsert_rows("sources", records)

    def compact_parts(self, parts: list[Part]) -> bool:
        """Merge `parts` into one part, and return whether the merged part was committed.

        The merged part is written without the commit lock, and discarded if a concurrent commit
        changes one of `parts`, even if only a shard's index. `tiered_compaction` selects `parts`.
        """
        snapshot, ids = self.get_latest_snapshot(), id_ranges.to_ids(parts)

        def has_same_parts(manifest: Manifest) -> bool:
            current_parts = manifest.get_tree(parts[0]).find_parts(ids)
            return current_parts == sorted(parts, key=get_first_sentence_id)

        merged_part = None
        with suppress_if_stale(snapshot):
            if has_same_parts(snapshot.manifest):
                merged_part = rewrite_parts(self.staging_directory, snapshot, parts)
        if merged_part is None:
            return False
        with self.transaction() as transaction:
            if can_commit := has_same_parts(transaction.manifest):
                transaction.manifest.update_parts([merged_part], parts)
        return can_commit

    def refresh_summaries(
        self, sae_names: Iterable[str], min_activations_per_example: int | None = None
    ) -> None:
        """Rebuild the summaries for which `should_refresh_summary` holds.

        As in `compact_parts`, the work is done without the lock, and discarded on a conflict.
        """
        snapshot, directory = self.get_latest_snapshot(), self.staging_directory
        base = snapshot.manifest
        with suppress_if_stale(snapshot):
            summaries = {
                name: summary_builder.build_summary(directory, snapshot, base.saes[name])
                for name in sae_names
                if name in base.saes
                and summary_builder.should_refresh_summary(base, name, min_activations_per_example)
            }
            if summaries:
                with self.transaction() as transaction:
                    for name, summary in summaries.items():
                        summary_builder.install_summary(transaction.manifest, base, name, summary)

    def vacuum(self) -> None:
        """Delete every file that the latest commit does not reference.

        This includes tombstoned files, without waiting for readers, and files left by a crash.
        """
        with self.commit_lock:  # so that no commit is between moving files in and referencing them
            if directories := locks.remove_abandoned_staging(self._staging_root):
                warn(
                    "Uncommitted files of another host's stopped writer are kept for a day: "
                    f"{format_list(directories)}. If that writer has ended, you can delete them."
                )
            commit.delete_unreferenced_files(self.root, self.get_latest_snapshot().manifest)

    def finalize_session(self) -> None:
        """Vacuum if required, auto-compact, and delete this session's large tombstoned files."""
        if self._is_vacuum_required:
            self._vacuum_if_required()
        self._auto_compact(_FINAL_REFRESH_THRESHOLD)
        with self.commit_lock, suppress(OSError):  # on failure, their tombstones expire as usual
            commit.delete_files(self.root, self._large_tombstones)

    def _vacuum_if_required(self) -> None:
        with self.commit_lock:
            if (marker := self._staging_root / commit.VACUUM_MARKER).exists():
                self.vacuum()
                # An interrupted pull's download may contain the deleted texts. A running pull holds
                # the lock, and deletes its download when it finishes.
                with suppress(Timeout), FileLock(self._staging_root / commit.PULL_LOCK, timeout=0):
                    commit.delete_downloads(self.root)
                marker.unlink()

    def _auto_compact(self, min_activations_per_example: int) -> None:
        """Compact full tiers and refresh summaries.

        A failure only warns: the data is committed, and an error would prompt a duplicate append.
        """
        try:
            while self._compaction_queue:
                part = self._compaction_queue.pop()
                while (parts := self._find_full_tier(part)) and self.compact_parts(parts):
                    pass
            self.refresh_summaries(sorted(self._changed_saes), min_activations_per_example)
        except (SaedbError, OSError, duckdb.Error) as error:
            warn(
                f"Your changes are saved, but compaction of {self.root} failed: "
                f"{format_error(error).rstrip('.')}. Once that is fixed, run: saedb compact STORE"
            )

    def _find_full_tier(self, part: Part) -> list[Part]:
        with suppress_if_stale(snapshot := self.get_latest_snapshot()):
            return tiered_compaction.find_full_tier(snapshot.manifest.get_tree(part))
        return []

    def _needs_rebase(self, latest: Snapshot) -> bool:
        """Return whether another writer has committed since `initial_snapshot`."""
        self._has_seen_other_commit |= latest.manifest.commit != self._last_commit
        return self._has_seen_other_commit
