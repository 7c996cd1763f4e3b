"""Reads a remote store without downloading it, by range requests to any URL that fsspec supports.

Only the blocks that a query needs are fetched. Each is verified against the store's checksums,
whether it comes from the server or from the disk cache. DuckDB and Arrow read through these blocks,
so they never see unverified bytes or make requests themselves.
"""

import datetime
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import duckdb
import fsspec

from saeml_schema.database import Connection
from saeml_schema.errors import DamagedStoreError, SaedbError
from saeml_schema.format.checksums import CHECKSUM_BLOCK_BYTES
from saeml_schema.format.manifest import MANIFEST_FILENAME, MAX_MANIFEST_BYTES, parse_manifest
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.read.block_cache import BlockCache
from saeml_schema.read.downloader import Downloader
from saeml_schema.read.local_storage import ByteRanges, Storage, is_valid_block
from saeml_schema.read.retry import RemoteAccessError, RemoteFileNotFoundError

_MAX_MEMORY_CACHE_BYTES = 64 * 2**20
_MAX_BLOCKS_PER_REQUEST = 256

_BlockKey = tuple[FileEntry, int]  # (file, block index)


class RemoteStorage(Storage):
    def __init__(self, url: str) -> None:
        self._url = url
        self._disk_cache = BlockCache(url)
        self._duckdb_files: dict[str, FileEntry] = {}  # the allowlist of `_DuckDbFileSystem`
        self._has_missing_files = False
        self.last_error: SaedbError | None = None  # set by `_RemoteFile`
        self._init_process_state()

    def _init_process_state(self) -> None:
        """Create the state that a forked process cannot inherit."""
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._downloader = Downloader(self._url)
        self._memory_cache: OrderedDict[_BlockKey, bytes] = OrderedDict()
        self._memory_cache_bytes = 0

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._init_process_state()

    def read_manifest_bytes(self) -> bytes:
        if self._url.lower().endswith(".zip"):
            raise SaedbError(f"{self._url} is a pack, not a store. Run: saedb pull URL STORE")
        self._reset_after_fork()
        location = f"{self._url}/{MANIFEST_FILENAME}"
        try:
            data = self._downloader.download_file(MANIFEST_FILENAME, MAX_MANIFEST_BYTES)
        except RemoteFileNotFoundError:
            self._disk_cache.prune(b"", list)
            raise SaedbError(f"No store at {self._url}: it has no {MANIFEST_FILENAME}.") from None
        if len(data) > MAX_MANIFEST_BYTES:
            raise DamagedStoreError(f"{location} exceeds {MAX_MANIFEST_BYTES:,} bytes.")
        self._disk_cache.prune(data, lambda: parse_manifest(data, location, self.read).list_files())
        return data

    def read(self, file: FileEntry, start: int = 0, stop: int | None = None) -> bytes:
        self._reset_after_fork()
        if start >= (stop := min(file.size if stop is None else stop, file.size)):
            return b""
        block_size = CHECKSUM_BLOCK_BYTES if file.checksum_file else file.size
        checksums = self.read(file.checksum_file) if file.checksum_file else b""
        indices = range(start // block_size, -(-stop // block_size))
        blocks = {index: self._read_cached_block(file, index, checksums) for index in indices}
        if misses := [index for index in indices if blocks[index] is None]:
            for first in range(misses[0], misses[-1] + 1, _MAX_BLOCKS_PER_REQUEST):
                batch = range(first, min(first + _MAX_BLOCKS_PER_REQUEST, misses[-1] + 1))
                blocks |= self._fetch_blocks(file, batch, block_size, checksums)
        data = b"".join(blocks[index] or b"" for index in indices)
        return data[start - indices[0] * block_size : stop - indices[0] * block_size]

    def get_duckdb_path(self, file: FileEntry, byte_ranges: ByteRanges | None = None) -> str:
        self._duckdb_files[file.path] = file
        return f"{_DuckDbFileSystem.protocol}://{file.path}"

    def get_arrow_source(self, file: FileEntry) -> IO[bytes]:
        return _RemoteFile(self, file)  # type: ignore[return-value]

    def has_missing_files(self) -> bool:
        return self._has_missing_files

    def register_filesystem(self, database: Connection) -> None:
        database.register_filesystem(_DuckDbFileSystem(self, self._duckdb_files))

    @contextmanager
    def track_reads(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            # DuckDB propagates only the message of an exception raised by a file object.
            if self.last_error and str(self.last_error) in str(error):
                raise self.last_error from None
            raise
        finally:
            self._downloader.close_progress_bar()

    def _read_cached_block(self, file: FileEntry, index: int, checksums: bytes) -> bytes | None:
        with self._lock:
            if (key := (file, index)) in self._memory_cache:
                self._memory_cache.move_to_end(key)
                return self._memory_cache[key]
        block = self._disk_cache.get(file, index)
        if block and is_valid_block(file, block, index, checksums):
            self._cache_in_memory(key, block)
            return block
        return None

    def _fetch_blocks(
        self, file: FileEntry, indices: range, block_size: int, checksums: bytes
    ) -> dict[int, bytes]:
        was_spooled = self._downloader.is_spooled(file)
        blocks = self._download_blocks(file, indices, block_size, checksums)
        for index, block in blocks.items():
            self._cache_in_memory((file, index), block)
        if self._downloader.is_spooled(file) and not was_spooled:  # the server sent the whole file
            for index in range(-(-file.size // block_size)):
                if index not in blocks:
                    self._download_blocks(file, range(index, index + 1), block_size, checksums)
        return blocks

    def _download_blocks(
        self, file: FileEntry, indices: range, block_size: int, checksums: bytes
    ) -> dict[int, bytes]:
        """Download and verify the blocks `indices`, and write them to the disk cache."""
        start, stop = indices.start * block_size, min(indices.stop * block_size, file.size)
        try:
            data = self._downloader.download_range(file, start, stop)
        except RemoteFileNotFoundError:
            self._has_missing_files = True
            raise DamagedStoreError(f"{self._url}/{file.path} is missing.") from None
        except RemoteAccessError:
            self._has_missing_files = True
            raise
        blocks = {
            (start + offset) // block_size: data[offset : offset + block_size]
            for offset in range(0, len(data), block_size)
        }
        are_valid = (is_valid_block(file, blocks[index], index, checksums) for index in blocks)
        if len(data) != stop - start or not all(are_valid):
            raise DamagedStoreError(f"{self._url}/{file.path} does not match its checksums.")
        for index, block in blocks.items():
            self._disk_cache.put(file, index, block)
        return blocks

    def _cache_in_memory(self, key: _BlockKey, block: bytes) -> None:
        with self._lock:
            self._memory_cache_bytes += len(block) - len(self._memory_cache.pop(key, b""))
            self._memory_cache[key] = block
            while self._memory_cache_bytes > _MAX_MEMORY_CACHE_BYTES:
                self._memory_cache_bytes -= len(self._memory_cache.popitem(last=False)[1])


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: RemoteStorage, file: FileEntry) -> None:
        self._storage, self._file, self._offset = storage, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        stop = None if size < 0 else self._offset + size
        try:
            data = self._storage.read(self._file, self._offset, stop)
        except SaedbError as error:
            self._storage.last_error = error
            raise
        self._offset += len(data)
        return data


class _DuckDbFileSystem(fsspec.AbstractFileSystem):
    """A read-only file system that exposes only `files` to DuckDB."""

    protocol = "saedb"
    cachable = False

    def __init__(self, storage: RemoteStorage, files: dict[str, FileEntry]) -> None:
        super().__init__()
        self._storage, self._files = storage, files

    def _get_entry(self, path: str) -> FileEntry:
        if file := self._files.get(self._strip_protocol(path)):
            return file
        raise FileNotFoundError(path)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": (file := self._get_entry(path)).path, "size": file.size, "type": "file"}

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(0, datetime.UTC)  # store files are immutable

    def _open(self, path: str, mode: str = "rb", **_: Any) -> _RemoteFile:
        if mode != "rb":
            raise PermissionError(path)
        return _RemoteFile(self._storage, self._get_entry(path))
