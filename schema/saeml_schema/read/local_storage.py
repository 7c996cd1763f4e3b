"""The storage interface, and its local implementation, which verifies files before they are read.

Neither DuckDB nor Zarr detects corruption reliably. A small file is verified by its SHA-256, and a
large file by per-block checksums, so that a lookup verifies only the blocks that it reads.
"""

import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from saeml_schema.database import Connection, get_duckdb_safe_directory
from saeml_schema.errors import DamagedStoreError
from saeml_schema.format.checksums import (
    CHECKSUM_BLOCK_BYTES,
    CRC32C_BYTES,
    MAX_SMALL_FILE_BYTES,
    compute_crc32c,
    hash_file,
)
from saeml_schema.format.manifest import read_manifest_bytes
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.user_cache import MIN_ENTRY_BYTES, get_cache_path, write_cache

# A file modified twice within its file system's timestamp resolution keeps its timestamps. The
# resolution is a few milliseconds, or up to two seconds if timestamps have no fractional part.
_FINE_RESOLUTION_NS = 50_000_000
_COARSE_RESOLUTION_NS = 2_000_000_000
_MAX_VERIFIED_CACHE_BYTES = 100_000 * MIN_ENTRY_BYTES  # an evicted file is verified again

ByteRanges = Iterable[tuple[int, int]]  # (start, stop)


class Storage(Protocol):
    """Verified access to the files of a store, in a local directory or at a URL."""

    def read_manifest_bytes(self) -> bytes: ...

    def read(self, file: FileEntry, start: int = 0, stop: int | None = None) -> bytes: ...

    def get_duckdb_path(self, file: FileEntry, byte_ranges: ByteRanges | None = None) -> str:
        """Return a path from which DuckDB may read `byte_ranges`, by default the whole file."""

    def get_arrow_source(self, file: FileEntry) -> str | IO[bytes]: ...

    def has_missing_files(self) -> bool:
        """Return whether a file that was requested earlier has been deleted."""

    def needs_byte_ranges(self, file: FileEntry) -> bool:
        """Return whether passing `byte_ranges` to `get_duckdb_path` would save verification."""
        return False

    def register_filesystem(self, database: Connection) -> None:
        """Enable `database` to open the paths that `get_duckdb_path` returns."""
        return

    def track_reads(self) -> AbstractContextManager[None]:
        """Wrap a query, to close its progress bar and to re-raise the cause of a failed read."""
        return nullcontext()


def is_valid_block(file: FileEntry, data: bytes, block_index: int, checksums: bytes) -> bool:
    """Check `data` against a block's checksum. A file without block checksums is one block."""
    if not file.checksum_file:
        return hashlib.sha256(data).hexdigest() == file.sha256
    offset = CRC32C_BYTES * block_index
    return compute_crc32c(data) == checksums[offset : offset + CRC32C_BYTES]


def _get_block_indices(file: FileEntry, start: int, stop: int) -> range:
    start, stop = max(start, 0), min(stop, file.size)
    return range(start // CHECKSUM_BLOCK_BYTES, -(-stop // CHECKSUM_BLOCK_BYTES))


@dataclass
class _FileState:
    """The verification state of a file, which is valid while its `signature` is unchanged."""

    signature: str
    path: str
    is_verified: bool
    verified_blocks: set[int]


class LocalStorage(Storage):
    """Reads from `staging_directory`, which has uncommitted files, and otherwise from `root`."""

    def __init__(self, root: Path, staging_directory: Path | None = None) -> None:
        self._root, self._staging_directory = root, staging_directory
        self._states: dict[str, _FileState] = {}
        self._requested_paths: set[str] = set()
        self._symlink_free_directories = {""}

    def read_manifest_bytes(self) -> bytes:
        return read_manifest_bytes(self._root)

    def read(self, file: FileEntry, start: int = 0, stop: int | None = None) -> bytes:
        stop = file.size if stop is None else stop
        with open(self._get_verified_path(file, [(start, stop)]), "rb") as stream:  # noqa: PTH123
            stream.seek(start)
            return stream.read(stop - start)

    def get_duckdb_path(self, file: FileEntry, byte_ranges: ByteRanges | None = None) -> str:
        directory = self._get_verified_path(file, byte_ranges).removesuffix(f"/{file.path}")
        return f"{get_duckdb_safe_directory(directory)}/{file.path}"

    def get_arrow_source(self, file: FileEntry) -> str:
        return self._get_verified_path(file)

    def has_missing_files(self) -> bool:
        return not all(map(os.path.lexists, list(self._requested_paths)))

    def needs_byte_ranges(self, file: FileEntry) -> bool:
        return bool(file.checksum_file) and not self._get_state(file).is_verified

    def find_corruption(self, file: FileEntry) -> str | None:
        """Verify every byte of `file`, ignoring cached results. Return any error message."""
        try:
            path = self._get_state(file).path
            _verify_hash(file, path)
            self._verify_blocks(file, path, _get_block_indices(file, 0, file.size))
        except DamagedStoreError as error:
            return str(error)
        return None

    def mark_verified(self, file: FileEntry) -> None:
        """Record in the user cache that a large file is intact, so other processes can trust it."""
        if file.size > MAX_SMALL_FILE_BYTES:
            path = get_cache_path("checked-files", self._get_state(file).signature)
            write_cache(path, b"", max_bytes=_MAX_VERIFIED_CACHE_BYTES)

    def _get_verified_path(self, file: FileEntry, byte_ranges: ByteRanges | None = None) -> str:
        """Verify `byte_ranges`, by default the whole file, and return the file's path."""
        state = self._get_state(file)
        if state.is_verified:
            return state.path
        if file.checksum_file:
            ranges = [(0, file.size)] if byte_ranges is None else byte_ranges
            blocks = {index for extent in ranges for index in _get_block_indices(file, *extent)}
            self._verify_blocks(file, state.path, blocks - state.verified_blocks)
            state.verified_blocks |= blocks
            state.is_verified = len(state.verified_blocks) * CHECKSUM_BLOCK_BYTES >= file.size
        else:
            _verify_hash(file, state.path)
            state.is_verified = True
        if state.is_verified and self._states.get(file.path) is state:
            self.mark_verified(file)
        return state.path

    def _verify_blocks(self, file: FileEntry, path: str, block_indices: Collection[int]) -> None:
        if not (file.checksum_file and block_indices):
            return
        checksums = self.read(file.checksum_file)
        with Path(path).open("rb") as stream:
            for index in sorted(block_indices):
                stream.seek(index * CHECKSUM_BLOCK_BYTES)
                if not is_valid_block(file, stream.read(CHECKSUM_BLOCK_BYTES), index, checksums):
                    raise DamagedStoreError(f"{path} does not match its checksums (block {index}).")

    def _get_state(self, file: FileEntry) -> _FileState:
        """Check the file's type and size. Return its state, which is reset if the file changed."""
        is_staged = self._staging_directory and (self._staging_directory / file.path).exists()
        path = f"{self._staging_directory if is_staged else self._root}/{file.path}"
        self._requested_paths.add(path)
        now = time.time_ns()
        try:
            info = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedStoreError(f"{path} is missing.") from None
        if not (stat.S_ISREG(info.st_mode) and self._is_symlink_free(file.directory)):
            raise DamagedStoreError(f"{path} is not a regular file inside the store.")
        if info.st_size != file.size:
            raise DamagedStoreError(f"{path} has {info.st_size:,} bytes, expected {file.size:,}.")
        signature = f"{path} {file.sha256} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino}"
        if (state := self._states.get(file.path)) and state.signature == signature:
            return state
        is_large = file.size > MAX_SMALL_FILE_BYTES
        is_verified = is_large and get_cache_path("checked-files", signature).exists()
        state = _FileState(signature, path, is_verified, set())
        resolution = _FINE_RESOLUTION_NS if info.st_ctime_ns % 10**9 else _COARSE_RESOLUTION_NS
        if now - info.st_ctime_ns >= resolution and not is_staged:
            self._states[file.path] = state
        return state

    def _is_symlink_free(self, directory: str) -> bool:
        if directory not in self._symlink_free_directories:
            parent = directory.rpartition("/")[0]
            if (self._root / directory).is_symlink() or not self._is_symlink_free(parent):
                return False
            self._symlink_free_directories.add(directory)
        return True


def _verify_hash(file: FileEntry, path: str) -> None:
    if hash_file(Path(path)) != file.sha256:
        raise DamagedStoreError(f"{path} does not match its hash.")
