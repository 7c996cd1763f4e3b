"""The steps of a push: claim the mirror, upload, replace the manifest, delete, purge the history.

Replacing the manifest is the commit point, so a reader sees the previous state until then. Every
step is idempotent, and a push that was killed or lost a race starts again from the first.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from saeml_schema.errors import SaedbError, format_error, option, require_extra
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.manifest import (
    CATALOG_FILENAME,
    MANIFEST_FILENAME,
    Manifest,
    read_manifest,
)
from saeml_schema.format.manifest_schema import FileEntry, ManifestRoot
from saeml_schema.maintain.publish import PublishedStore, stage_published_store
from saeml_schema.maintain.push import mirror as mirrors
from saeml_schema.maintain.push.destination import Destination
from saeml_schema.maintain.push.directory import DirectoryDestination
from saeml_schema.maintain.push.mirror import RECORD_FILENAME, Mirror, MirrorRecord
from saeml_schema.progress import create_progress_bar
from saeml_schema.read.local_storage import LocalStorage
from saeml_schema.read.retry import RemoteConflictError
from saeml_schema.read.snapshot import Snapshot, add_repair_hint, is_url
from saeml_schema.write import locks
from saeml_schema.write.catalog import hash_catalog_dependencies, write_catalog
from saeml_schema.write.commit import STAGING_DIRECTORY

_MAX_ATTEMPTS = 20  # each one keeps the files that the previous ones uploaded
_CARD_FILENAME = "README.md"


@dataclass
class PushResult:
    """What `Store.push` did.

    Attributes:
        files_sent: The number of store files that were uploaded, without the manifest and catalog.
        bytes_sent: Their total size.
        files_deleted: The number of files that were deleted from the destination.
        squashed: Whether the history of a Hub repository was squashed.
    """

    files_sent: int = 0
    bytes_sent: int = 0
    files_deleted: int = 0
    squashed: bool = False


@dataclass(frozen=True, kw_only=True)
class PushOptions:
    public: bool
    dropped_columns: Collection[str]
    progress: bool | None
    render_card: Callable[[Manifest], str]
    # Called before an attempt sends anything, with the number of sentences that the mirror loses.
    report_contents: Callable[[Manifest, int], None]


def push_store(root: Path, url: str, options: PushOptions) -> PushResult:
    result, attempt_count = PushResult(), 0
    while True:
        attempt_count += 1
        snapshot = None
        try:
            with ExitStack() as cleanup:
                destination = _open_destination(url, root, options.public, cleanup)
                mirror = mirrors.read_mirror(destination)
                # Opened after the mirror is read, so a concurrent push cannot be ahead of it.
                snapshot = Snapshot(root)
                mirrors.check_is_ancestor(mirror, snapshot)
                directory = _create_staging_directory(root, cleanup)
                _Attempt(snapshot, directory, destination, mirror, options, result).run()
                return result
        except Exception as error:
            # A file that a local commit deletes makes each library fail in its own way.
            is_stale = snapshot is not None and _has_lost_files(snapshot)
            is_race = is_stale or isinstance(error, RemoteConflictError)
            if is_race and attempt_count < _MAX_ATTEMPTS:
                continue
            if isinstance(error, OSError):
                raise SaedbError(
                    f"Could not push to {url}: {format_error(error)}. Its last complete state is "
                    "still readable; fix the cause and run the command again."
                ) from error
            raise


def _create_staging_directory(root: Path, cleanup: ExitStack) -> Path:
    """Stage inside a writable store, whose next writer deletes the texts that a kill leaves."""
    staging_root = root / STAGING_DIRECTORY
    if staging_root.is_symlink() or not os.access(staging_root, os.W_OK):
        return Path(cleanup.enter_context(TemporaryDirectory(prefix="saedb-push-")))
    with locks.StoreLock(staging_root / "commit.lock"):
        locks.remove_abandoned_staging(staging_root)
        return cleanup.enter_context(locks.create_staging_directory(staging_root))


def _has_lost_files(snapshot: Snapshot) -> bool:
    """Return whether a later commit has deleted a file of `snapshot`."""
    if snapshot.is_latest():
        return False
    with suppress(SaedbError):  # a node of the manifest tree is missing
        files = snapshot.manifest.list_files()
        return not all(Path(snapshot.root, file.path).exists() for file in files)
    return True


def _open_destination(url: str, root: Path, public: bool, cleanup: ExitStack) -> Destination:
    if url.startswith("hf://"):
        require_extra("remote", "huggingface_hub")
        from saeml_schema.maintain.push.hub import HubDestination

        return HubDestination(url, public=public)
    if public:
        raise SaedbError(
            f"{option('public', True)} is only for hf:// repositories. Who can read {url} depends "
            "on its own permissions."
        )
    if url.startswith("s3://"):
        from saeml_schema.maintain.push.s3 import S3Destination

        return S3Destination(url)
    if is_url(url) or "://" in url or not url:
        raise SaedbError(
            "The destination must be hf://datasets/NAME/REPOSITORY, s3://BUCKET/PREFIX or a "
            f"directory, got {url!r}."
        )
    return DirectoryDestination(Path(url), root, cleanup)


@dataclass
class _Attempt:
    snapshot: Snapshot
    directory: Path  # for the files that differ from the store's
    destination: Destination
    mirror: Mirror
    options: PushOptions
    result: PushResult

    def run(self) -> None:
        destination, mirror, options = self.destination, self.mirror, self.options
        names = mirrors.filter_dropped_columns(
            mirror, self.snapshot.manifest, options.dropped_columns
        )
        published = stage_published_store(self.snapshot, self.directory, names)
        mirrors.check_columns_stay_dropped(mirror, get_user_column_types(published.manifest))
        paths = {file.path for file in published.manifest.list_files()}
        _check_directory_sizes(destination, paths)
        old_catalog = destination.read_file(CATALOG_FILENAME)
        manifest_bytes, catalog = self._attach_catalog(published, old_catalog)
        checksum = msgspec.json.decode(manifest_bytes, type=ManifestRoot).checksum
        record = mirrors.build_record(mirror, self.snapshot, checksum, options.dropped_columns)
        sources = self._verify_files(self._list_missing_files(published.manifest, mirror.sizes))
        deleted_count = mirrors.count_deleted_sentences(mirror, published.manifest)
        options.report_contents(published.manifest, deleted_count)

        self._write_record(record)
        self._upload_files(sources, published.manifest)
        companions = self._build_card_update(published.manifest)
        if catalog != old_catalog:
            companions[CATALOG_FILENAME] = catalog
        if companions or manifest_bytes != mirror.manifest_bytes:
            self._check_no_new_deletion()
            destination.replace_file(
                MANIFEST_FILENAME,
                expected=mirror.manifest_bytes,
                data=manifest_bytes,
                companions=companions,
            )
        # Only files from before the claim are deleted: newer ones may be a concurrent push's.
        if old_paths := sorted(filter(mirrors.is_store_file, mirror.sizes.keys() - paths)):
            destination.delete_files(old_paths)
            self.result.files_deleted += len(old_paths)
        if record.needs_purge:
            self.result.squashed |= destination.purge_history()
            needs_purge = bool(destination.retaining_refs)  # the user may delete those later
            self._write_record(msgspec.structs.replace(record, needs_purge=needs_purge))
        destination.finish_push()

    def _write_record(self, record: MirrorRecord) -> None:
        if (data := msgspec.json.encode(record)) != (old_data := self.mirror.record_bytes):
            self.destination.replace_file(
                RECORD_FILENAME, expected=old_data, data=data, companions={}
            )
            self.mirror.record_bytes = data

    def _list_missing_files(self, manifest: Manifest, sizes: dict[str, int]) -> list[FileEntry]:
        return [file for file in manifest.list_files() if sizes.get(file.path) != file.size]

    def _verify_files(self, files: list[FileEntry]) -> dict[str, Path]:
        """Check `files` against their checksums, and return their local paths."""
        storage = LocalStorage(Path(self.snapshot.root), self.directory)
        with add_repair_hint():
            return {file.path: Path(storage.get_arrow_source(file)) for file in files}

    def _upload_files(self, sources: dict[str, Path], manifest: Manifest) -> None:
        if not sources:
            return
        byte_count = sum(path.stat().st_size for path in sources.values())
        with create_progress_bar(self.options.progress, "B", byte_count) as bar:
            self.destination.upload_files(sources, bar.update)
        self.result.files_sent += len(sources)
        self.result.bytes_sent += byte_count
        # The Hub, for one, silently skips the files that the repository's .gitignore matches.
        for file in self._list_missing_files(manifest, dict(self.destination.iter_files())):
            raise SaedbError(
                f"{self.destination.name} lacks {file.path} after its upload, so its manifest was "
                "not replaced. Check that no .gitignore matches it, and run the command again."
            )

    def _check_no_new_deletion(self) -> None:
        if read_manifest(Path(self.snapshot.root)).last_deletion > self.snapshot.manifest.commit:
            raise RemoteConflictError(
                f"Data was removed from {self.snapshot.root} during the push."
            )

    def _attach_catalog(
        self, published: PublishedStore, mirror_catalog: bytes | None
    ) -> tuple[bytes, bytes]:
        """Return the manifest to publish, and its catalog.

        DuckDB's files are not reproducible, so an existing catalog with the same views is reused.
        Then an unchanged store gives an unchanged manifest.
        """
        store_root, store_catalog = Path(self.snapshot.root), None
        with suppress(FileNotFoundError):
            store_catalog = (store_root / CATALOG_FILENAME).read_bytes()
        root = msgspec.json.decode(published.manifest_bytes, type=ManifestRoot)
        root.catalog_views_hash = hash_catalog_dependencies(published.manifest)
        candidates = (self.snapshot.manifest, store_catalog), (self.mirror.manifest, mirror_catalog)
        for owner, catalog in candidates:
            if not (owner and catalog and owner.catalog_hashes[:1] == [_hash(catalog)]):
                continue
            if owner.catalog_views_hash == root.catalog_views_hash:
                root.catalog_hashes = owner.catalog_hashes
                return root.to_bytes(), catalog
        path = self.directory / CATALOG_FILENAME
        write_catalog(store_root, published.manifest, path, self.directory)
        root.catalog_hashes = [_hash(catalog := path.read_bytes())]
        return root.to_bytes(), catalog

    def _build_card_update(self, manifest: Manifest) -> dict[str, bytes]:
        """Return the new dataset card by its path, unless the user wrote or edited the old one."""
        if not self.destination.has_dataset_card:
            return {}
        old_card = self.destination.read_file(_CARD_FILENAME)
        card = _sign_card(self.options.render_card(manifest).encode())
        is_generated = old_card is None or old_card == _sign_card(old_card.rpartition(b"\n<!--")[0])
        return {_CARD_FILENAME: card} if is_generated and card != old_card else {}


def _sign_card(text: bytes) -> bytes:
    note = f"saedb push rewrites this file until you edit it. {_hash(text)[:16]}"
    return text + f"\n<!-- {note} -->\n".encode()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _check_directory_sizes(destination: Destination, paths: Iterable[str]) -> None:
    if limit := destination.max_directory_entries:
        entries = {entry for path in map(Path, paths) for entry in (path, *path.parents[:-1])}
        for directory, count in Counter(entry.parent for entry in entries).most_common(1):
            if count > limit:
                raise SaedbError(
                    f"The store's directory {directory} has {count:,} entries, and "
                    f"{destination.name} allows {limit:,}. Merge the store into a new one, compact "
                    "that, and push it: saedb merge NEW STORE; saedb compact NEW"
                )
