"""Stages the state of a store that a pack or a push ships, without changing the store."""

from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple, cast

import msgspec

from saeml_schema.format.checksums import rename_by_content
from saeml_schema.format.format_1 import needs_rewrite
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import FORMAT_VERSION, FileEntry
from saeml_schema.maintain.side_tables import filter_side_tables
from saeml_schema.read.local_storage import LocalStorage, Storage
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.copy_on_write import drop_columns, resolve_user_column, rewrite_parts
from saeml_schema.write.erasure import erase_derived_data


class PublishedStore(NamedTuple):
    manifest: Manifest
    manifest_bytes: bytes


class _OverlayStorage:
    """Reads the Parquet files staged in `directory` from there, even for a remote store."""

    def __init__(self, storage: Storage, directory: Path) -> None:
        self._storage, self._directory = storage, directory

    def get_arrow_source(self, file: FileEntry) -> str | IO[bytes]:
        is_staged = (self._directory / file.path).exists()
        storage = LocalStorage(self._directory) if is_staged else self._storage
        return storage.get_arrow_source(file)

    def __getattr__(self, name: str) -> object:
        return getattr(self._storage, name)


def open_staged_snapshot(snapshot: Snapshot, manifest: Manifest, directory: Path) -> Snapshot:
    """Return a snapshot of `manifest`, whose files are in `directory` or else in `snapshot`."""
    staged = Snapshot(snapshot.root, manifest)
    staged.storage = cast(Storage, _OverlayStorage(snapshot.storage, directory))
    return staged


def stage_published_store(
    snapshot: Snapshot,
    directory: Path,
    dropped_columns: Collection[str] = (),
    subset: Manifest | None = None,
    *,
    keeps_model_labels: bool = False,
) -> PublishedStore:
    """Stage `snapshot`, or its `subset`, without `dropped_columns` and what derives from them.

    A file of the result is in `directory` if it exists there, and otherwise in the store. Staged
    files are named by their content, so that an unchanged part has the same path in a later push.
    """
    names = [resolve_user_column(snapshot.manifest, name) for name in dropped_columns]
    manifest = subset or snapshot.manifest.clone()
    staged = open_staged_snapshot(snapshot, manifest, directory)
    drop_columns(directory, staged, names)
    erase_derived_data(
        directory, snapshot, staged, is_purge=True, keeps_model_labels=keeps_model_labels
    )
    if manifest.needs_migration:
        old_parts = list(filter(needs_rewrite, manifest.texts))
        new_parts = [rewrite_parts(directory, staged, [part]) for part in old_parts]
        manifest.update_parts(new_parts, old_parts)
        for tree in manifest.list_trees():  # so that no unwritten node is shared with `snapshot`
            manifest.update_parts(tree, tree)
        filter_side_tables(directory, staged, manifest)
        manifest.format = FORMAT_VERSION
    _rename_staged_files(directory, manifest)
    # These hash the catalog, which names the columns and is not shipped.
    manifest.catalog_hashes, manifest.catalog_views_hash = [], ""
    root = manifest.write_nodes(directory, is_named_by_content=True)
    return PublishedStore(manifest, root.to_bytes())


def _rename_staged_files(directory: Path, manifest: Manifest) -> None:
    def rename(file: FileEntry) -> FileEntry:
        return rename_by_content(directory, file) if (directory / file.path).exists() else file

    replace = msgspec.structs.replace
    for part in list(manifest.texts):
        new_part = replace(
            part, file=rename(part.file), segments=part.segments and rename(part.segments)
        )
        if new_part != part:
            manifest.update_parts([new_part], [part])
    for shard in manifest.shards:
        if shard.index and shard.stats and (directory / shard.index.path).exists():
            new_shard = replace(shard, index=rename(shard.index), stats=rename(shard.stats))
            manifest.update_parts([new_shard], [shard])
    manifest.tables = {
        name: {partition: rename(file) for partition, file in files.items()}
        for name, files in manifest.tables.items()
    }
