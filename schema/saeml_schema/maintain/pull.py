"""Pulls a pack or a store directory, from a path or an fsspec URL, into a local store.

Files are downloaded to the store's staging directory, where a retry resumes, and are validated as
untrusted input. An empty store then imports them unchanged; any other store merges them.
"""

import io
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from saeml_schema.errors import DamagedStoreError, SaedbError, format_count, format_error, warn
from saeml_schema.format.checksums import hash_file
from saeml_schema.format.manifest import (
    MANIFEST_FILENAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    parse_manifest,
    read_manifest,
)
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.maintain.merge import merge_provenance, merge_snapshots
from saeml_schema.maintain.pack import COPY_CHUNK_BYTES, build_primary_manifest
from saeml_schema.maintain.side_tables import filter_side_tables
from saeml_schema.maintain.validation import validate_shard_sizes, validate_untrusted_store
from saeml_schema.maintain.verify import compare_values, format_mismatch
from saeml_schema.progress import create_progress_bar
from saeml_schema.read.filesystems import open_filesystem, open_stream
from saeml_schema.read.retry import RemoteAccessError, RemoteFileNotFoundError, fetch_with_retry
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import commit
from saeml_schema.write.atomic_write import check_outside_stores
from saeml_schema.write.history import record_commit
from saeml_schema.write.locks import StoreLock
from saeml_schema.write.shard_writer import rebuild_index
from saeml_schema.write.writer import Writer, check_is_local, open_writer

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# Zip bomb limits. A pack's files are already compressed, so a real pack's ratio is near 1.
_MAX_COMPRESSION_RATIO = 20
_EXPANSION_SLACK_BYTES = 32 * 2**20

_ProgressCallback = Callable[[int], object]  # takes a byte count


class PullSource:
    """A store or pack to download from. `open_file` takes a path relative to its root."""

    def __init__(self, name: str, open_file: Callable[[str], IO[bytes]]) -> None:
        self.name, self._open_file = name, open_file
        self.manifest = parse_manifest(
            self._read_bytes(MANIFEST_FILENAME, MAX_MANIFEST_BYTES),
            f"{name}/{MANIFEST_FILENAME}",
            lambda file: self._read_bytes(file.path, file.size),
        )

    def download_file(self, file: FileEntry, path: Path, on_progress: _ProgressCallback) -> None:
        """Download `file` to `path`, unless an earlier attempt already completed it."""
        if path.is_file() and not self._find_mismatch(file, path):
            on_progress(file.size)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as output:
            self._copy_file(file.path, output, file.size, on_progress)
        if message := self._find_mismatch(file, path):
            path.unlink()
            raise DamagedStoreError(message)

    def _find_mismatch(self, file: FileEntry, path: Path) -> str | None:
        location = f"{file.path} in {self.name}"
        if (size := path.stat().st_size) != file.size:
            return format_mismatch(location, "the downloaded size", size, file.size)
        return compare_values(location, "the SHA-256 hash", hash_file(path), file.sha256)

    def _read_bytes(self, path: str, max_bytes: int) -> bytes:
        self._copy_file(path, buffer := io.BytesIO(), max_bytes, lambda _: None)
        if buffer.tell() > max_bytes:
            raise DamagedStoreError(f"{path} in {self.name} exceeds {max_bytes:,} bytes.")
        return buffer.getvalue()

    def _copy_file(
        self, path: str, output: IO[bytes], max_bytes: int, on_progress: _ProgressCallback
    ) -> None:
        """Copy at most `max_bytes + 1` bytes. An interrupted transfer restarts from offset 0."""

        def copy_once() -> None:
            on_progress(-output.tell())
            output.seek(0)
            output.truncate()
            try:
                with self._open_file(path) as stream:
                    while (remaining_bytes := max_bytes + 1 - output.tell()) and (
                        chunk := stream.read(min(COPY_CHUNK_BYTES, remaining_bytes))
                    ):
                        on_progress(_write_chunk(output, chunk))
            except (zipfile.BadZipFile, zlib.error) as error:
                raise DamagedStoreError(f"{path} in {self.name} is damaged: {error}.") from None

        fetch_with_retry(f"{path} from {self.name}", copy_once)


def _write_chunk(output: IO[bytes], chunk: bytes) -> int:
    try:
        return output.write(chunk)
    except OSError as error:  # a local failure, which `fetch_with_retry` must not retry
        raise SaedbError(f"Could not save the download: {format_error(error)}.") from error


def _open_source(location: str, cleanup: ExitStack) -> PullSource:
    if "://" in location:
        filesystem, path = open_filesystem(location)
        open_file = partial(open_stream, filesystem)
        is_file, open_seekable = filesystem.isfile, partial(_open_seekable, filesystem, cleanup)
        is_zip = location.partition("?")[0].lower().endswith(".zip")
    else:  # fsspec would interpret some characters of a local path as URL or glob syntax
        path, is_file = str(Path(location).expanduser()), os.path.isfile
        open_file = open_seekable = partial(open, mode="rb")
        is_zip = is_file(path)

    if not is_zip:
        try:
            return PullSource(location, lambda name: open_file(f"{path.rstrip('/')}/{name}"))
        except RemoteFileNotFoundError:
            if not fetch_with_retry(location, lambda: is_file(path)):
                raise SaedbError(f"No pack or store at {location}.") from None
    file = cleanup.enter_context(fetch_with_retry(location, lambda: open_seekable(path)))
    return _open_pack(location, file, cleanup)


def _open_seekable(filesystem: "AbstractFileSystem", cleanup: ExitStack, path: str) -> IO[bytes]:
    """Open `path` with range requests if the server supports them, or else download the file."""
    file: IO[bytes] = filesystem.open(path, "rb", block_size=2**14)
    try:
        file.seek(-1, os.SEEK_END)
        file.read(1)
    except (ValueError, OSError, TypeError):
        file.close()
        file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with open_stream(filesystem, path) as stream:
            shutil.copyfileobj(stream, file, COPY_CHUNK_BYTES)
    return file


def _open_pack(location: str, file: IO[bytes], cleanup: ExitStack) -> PullSource:
    def open_archive() -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise SaedbError(f"{location} is not a pack, or it is truncated.") from None

    max_bytes = _MAX_COMPRESSION_RATIO * file.seek(0, os.SEEK_END) + _EXPANSION_SLACK_BYTES
    archive = cleanup.enter_context(fetch_with_retry(location, open_archive))
    entries = archive.infolist()
    error_prefix = f"{location} could unpack to far more than its size"
    if (unpacked_bytes := sum(entry.file_size for entry in entries)) > max_bytes:
        raise SaedbError(f"{error_prefix}: {unpacked_bytes:,} bytes, limit {max_bytes:,}.")
    for entry in entries:  # `zipfile` cannot bound the output of one bzip2 or LZMA read
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SaedbError(f"{error_prefix}: {entry.filename} is neither stored nor deflated.")
    # A manually zipped store has its files in a subdirectory.
    manifest_paths = [name for name in archive.namelist() if Path(name).name == MANIFEST_FILENAME]
    if not manifest_paths:
        raise SaedbError(f"{location} is not a pack: it has no {MANIFEST_FILENAME}.")
    directory = min(manifest_paths, key=len).removesuffix(MANIFEST_FILENAME)
    return PullSource(location, lambda name: archive.open(directory + name))


def pull_store(
    location: str, root: Path, select_saes: Callable[[Manifest], list[str]], progress: bool | None
) -> None:
    check_is_local(root)
    check_outside_stores(root)
    with ExitStack() as cleanup:
        source = _open_source(location, cleanup)
        while True:
            try:
                _pull_once(source, root, select_saes(source.manifest), progress)
                return _warn_of_removed_sentences(source, root)
            except (RemoteFileNotFoundError, RemoteAccessError):
                # Retry if a commit to the source deleted the file.
                old_checksum, source = source.manifest.checksum, _open_source(location, cleanup)
                if source.manifest.checksum == old_checksum:
                    raise


def _warn_of_removed_sentences(source: PullSource, root: Path) -> None:
    """A pull never deletes, so an earlier pull's sentences outlive their removal from `source`."""
    manifest = source.manifest
    has_removal = manifest.last_deletion and manifest.texts.n_sentences < manifest.next_sentence
    extra_count = read_manifest(root).texts.n_sentences - manifest.texts.n_sentences
    if has_removal and extra_count > 0:
        warn(
            f"The store keeps {format_count(extra_count, 'sentence')} that {source.name} lacks, "
            "which may include some that were removed there. For an exact copy, pull into a new "
            "store."
        )


def _pull_once(source: PullSource, root: Path, sae_names: list[str], progress: bool | None) -> None:
    manifest = build_primary_manifest(source.manifest, sae_names)
    validate_shard_sizes(manifest, source.name)
    with open_writer(root, create=True) as writer:
        target = writer.initial_snapshot.manifest
        merge_provenance(target.clone(), manifest)  # raises on a conflict before any download
        # File names are random, so a file that the target lists came from the same source.
        has_files = set(target.list_files()).issuperset
        # The same text files imply the same sentence IDs.
        if all(has_files(part.files) for part in manifest.texts):
            manifest.drop_parts(*(shard for shard in manifest.shards if has_files(shard.files)))
        if manifest.saes.keys() <= target.saes.keys() and has_files(manifest.list_primary_files()):
            return
        staging_root = writer.root / commit.STAGING_DIRECTORY
        # Named after the source's commit, so that a retry reuses the downloaded files.
        directory = staging_root / f"{commit.PULL_DIRECTORY_PREFIX}{source.manifest.checksum[:16]}"
        with StoreLock(staging_root / commit.PULL_LOCK):
            _download_files(source, manifest.list_primary_files(), directory, progress)
            snapshot = Snapshot(directory, manifest)
            try:
                validate_untrusted_store(snapshot, source.name)
                filter_side_tables(directory, snapshot, manifest)
                if not _import_into_empty_store(writer, snapshot):
                    merge_snapshots(writer, [snapshot])
                elif manifest.saes.keys() == source.manifest.saes.keys():
                    with writer.commit_lock:  # a complete copy may be pushed back to its source
                        record_commit(writer.root, 0, source.manifest.checksum)
            except DamagedStoreError:
                commit.delete_downloads(writer.root)
                raise
            commit.delete_downloads(writer.root)


def _download_files(
    source: PullSource, files: list[FileEntry], directory: Path, progress: bool | None
) -> None:
    required_bytes = 2 * sum(file.size for file in files if not (directory / file.path).exists())
    if required_bytes > (free_bytes := shutil.disk_usage(directory.parent).free):
        raise SaedbError(
            f"With its index, the download needs about {required_bytes:,} bytes, "
            f"but only {free_bytes:,} are free in {directory.parent}."
        )
    if any(path.is_symlink() for path in [directory, *directory.rglob("*")]):
        raise SaedbError(f"{directory} has a symlink, which may lead out of the store. Remove it.")
    with create_progress_bar(progress, "B", sum(file.size for file in files)) as bar:
        for file in files:
            source.download_file(file, directory / file.path, bar.update)


def _import_into_empty_store(writer: Writer, download: Snapshot) -> bool:
    """Commit `download` with its files and IDs unchanged. Return False if the store has data."""
    if writer.get_latest_snapshot().manifest.next_sentence:
        return False
    source, directory = download.manifest, writer.staging_directory
    shards = [rebuild_index(directory, download, shard) for shard in source.shards]
    with writer.transaction() as transaction:
        target = transaction.manifest
        if target.next_sentence or target.tables or target.saes:
            return False
        for file in source.list_primary_files():
            (directory / file.path).parent.mkdir(parents=True, exist_ok=True)
            Path(download.root, file.path).replace(directory / file.path)
        # Taking the source's format makes the commit migrate format 1 files.
        target.format, target.next_sentence = source.format, source.next_sentence
        target.models, target.saes, target.tables = source.models, source.saes, source.tables
        target.is_purged = source.is_purged
        target.add_parts(*source.texts, *source.token_parts, *shards)
    return True
