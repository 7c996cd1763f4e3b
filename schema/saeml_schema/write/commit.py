"""The atomic commit, and the deletion of unreferenced files by tombstones and vacuum."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from saeml_schema.errors import SaedbError
from saeml_schema.format.checksums import hash_file, is_managed_path
from saeml_schema.format.manifest import CATALOG_FILENAME, MANIFEST_FILENAME, Manifest
from saeml_schema.format.manifest_schema import (
    SIDE_TABLE_DIRECTORIES,
    STORE_DIRECTORIES,
    FileEntry,
    StorePath,
)
from saeml_schema.read.local_storage import LocalStorage
from saeml_schema.write.atomic_write import fsync_path, replace_file
from saeml_schema.write.catalog import hash_catalog_dependencies, write_catalog
from saeml_schema.write.history import record_commit

TOMBSTONE_RETENTION_COMMITS = 32
STAGING_DIRECTORY = ".staging"  # contains the three entries below
PULL_LOCK, PULL_DIRECTORY_PREFIX = "pull.lock", "pull-"
VACUUM_MARKER = "sweep-required"  # an empty file that exists until a required vacuum completes


def commit_manifest(
    root: Path, staging_directory: Path, base: Manifest, pending: Manifest
) -> list[FileEntry]:
    """Commit `pending` as the successor of `base`, and return the files that it tombstoned.

    The new files are fsynced and moved from `staging_directory` into the store. The commit point
    is the atomic rename of `manifest.json`: a crash before it leaves only unreferenced files. The
    caller must hold the commit lock.
    """
    pending.commit = base.commit + 1
    manifest_root = pending.write_nodes(staging_directory)
    added_files, dropped_files = pending.list_files_not_in(base), base.list_files_not_in(pending)
    _move_staged_files(root, staging_directory, added_files)

    staged_catalog, catalog_hash = staging_directory / CATALOG_FILENAME, hash_catalog(root)
    views_hash = hash_catalog_dependencies(pending)
    manifest_root.catalog_views_hash, manifest_root.catalog_hashes = views_hash, [catalog_hash]
    is_outdated = views_hash != base.catalog_views_hash or [catalog_hash] != base.catalog_hashes[:1]
    if is_outdated:
        write_catalog(root, pending, staged_catalog)
        fsync_path(staged_catalog)
        manifest_root.catalog_hashes.insert(0, hash_file(staged_catalog))
    staged_manifest = staging_directory / MANIFEST_FILENAME
    staged_manifest.write_bytes(manifest_root.to_bytes())
    fsync_path(staged_manifest)
    record_commit(root, base.commit, base.checksum)
    replace_file(staged_manifest, root / MANIFEST_FILENAME)  # the commit point
    fsync_path(root)

    # Best-effort cleanup: a later writer redoes whatever fails here.
    if is_outdated:
        with suppress(OSError):  # Windows cannot replace a file that another program has open
            # DuckDB would replay the old catalog's write-ahead log on the new catalog.
            (root / f"{CATALOG_FILENAME}.wal").unlink(missing_ok=True)
            staged_catalog.replace(root / CATALOG_FILENAME)
    with suppress(OSError):
        _write_tombstones(root, pending.commit, dropped_files)
    return dropped_files


def hash_catalog(root: Path) -> str:
    return hash_file(root / CATALOG_FILENAME) if (root / CATALOG_FILENAME).is_file() else ""


def _move_staged_files(root: Path, staging_directory: Path, files: list[FileEntry]) -> None:
    directories = {root / parent for file in files for parent in Path(file.path).parents}
    for directory in sorted(directories):
        if directory.is_symlink():
            raise SaedbError(f"{directory} is a symlink, not a directory. Nothing was written.")
        directory.mkdir(exist_ok=True)
    for file in files:
        fsync_path(staging_directory / file.path)
        (staging_directory / file.path).replace(root / file.path)
        LocalStorage(root).mark_verified(file)
    for directory in directories:
        fsync_path(directory)


def _write_tombstones(root: Path, commit: int, files: list[FileEntry]) -> None:
    """Tombstone the `files` that `commit` dropped, and delete files with expired tombstones.

    Readers take no lock and may still use a dropped file, so it is deleted only
    `TOMBSTONE_RETENTION_COMMITS` commits later. The tombstone lists form a ring buffer of that
    size. A reader that finds a file missing retries on the latest commit.
    """
    if expired_paths := _read_tombstones(root, commit - TOMBSTONE_RETENTION_COMMITS):
        delete_files(root, expired_paths)
    (path := _get_tombstone_path(root, commit)).unlink(missing_ok=True)
    path.write_bytes(msgspec.json.encode((commit, [file.path for file in files])))


def _read_tombstones(root: Path, commit: int) -> list[str]:
    """Return the paths that `commit` dropped, or none if its list is gone."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        data = _get_tombstone_path(root, commit).read_bytes()
        list_commit, paths = msgspec.json.decode(data, type=tuple[int, list[StorePath]])
        # If an older manifest was restored manually, a later commit's tombstones name live files.
        if list_commit == commit:
            return paths
    return []


def _get_tombstone_path(root: Path, commit: int) -> Path:
    return root / STAGING_DIRECTORY / f"retired-{commit % TOMBSTONE_RETENTION_COMMITS}.json"


def delete_files(root: Path, relative_paths: Iterable[str]) -> None:
    """Delete the files that have saedb's naming pattern, and the directories that become empty."""
    for path in map(root.joinpath, filter(is_managed_path, relative_paths)):
        if path.parent.resolve() == path.parent:  # never follow a symlink
            path.unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs(path.parent)  # stops at `root`, which contains the manifest


def iter_store_files(root: Path, directories: Iterable[str] = STORE_DIRECTORIES) -> Iterator[Path]:
    """Yield every file under `directories`, whether or not the manifest references it."""
    for name in directories:
        if not (root / name).is_symlink():
            for directory, _, filenames in os.walk(root / name):
                yield from (Path(directory, filename) for filename in filenames)


def delete_unreferenced_files(root: Path, manifest: Manifest) -> None:
    """Delete managed files that `manifest` omits, and all tombstones. Requires the commit lock."""
    referenced_paths = {file.path for file in manifest.list_files()}
    paths = [path.relative_to(root).as_posix() for path in iter_store_files(root)]
    delete_files(root, (path for path in paths if path not in referenced_paths))
    for tombstone_path in (root / STAGING_DIRECTORY).glob("retired-*.json"):
        tombstone_path.unlink()


def delete_unreferenced_side_tables(root: Path, manifest: Manifest) -> bool:
    """Vacuum only the side tables, at a cost that is independent of the store's size.

    Return False if only a full vacuum can find every copy of their old rows: a crash has left a
    file without a tombstone, or a pull its download. Requires the commit lock.
    """
    files = iter_store_files(root, SIDE_TABLE_DIRECTORIES)
    paths = set(filter(is_managed_path, (path.relative_to(root).as_posix() for path in files)))
    paths -= {file.path for files in manifest.tables.values() for file in files.values()}
    tombstoned_paths = set[str]()
    for age in range(TOMBSTONE_RETENTION_COMMITS):
        dropped_paths = _read_tombstones(root, manifest.commit - age)
        if any(path.startswith(SIDE_TABLE_DIRECTORIES) for path in dropped_paths):
            tombstoned_paths.update(dropped_paths)
    if not paths <= tombstoned_paths or _list_downloads(root):
        return False
    delete_files(root, paths | {path for path in tombstoned_paths if path.endswith(".crc")})
    return True


def delete_downloads(root: Path) -> None:
    """Delete the download directories of `pull`. Requires `PULL_LOCK`."""
    for directory in _list_downloads(root):
        shutil.rmtree(directory, ignore_errors=True)


def _list_downloads(root: Path) -> list[Path]:
    return list((root / STAGING_DIRECTORY).glob(f"{PULL_DIRECTORY_PREFIX}*"))
