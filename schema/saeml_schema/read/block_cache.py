"""The disk cache of the blocks of remote stores: size-limited, LRU, and shared by processes.

An entry is named `STORE-FILE-INDEX`, by hashes of the store's URL and of the file's path and
contents. So one store cannot poison the cache of another, and the blocks of a file that a store no
longer lists, which may hold deleted text, can be found and dropped.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from saeml_schema.errors import SaedbError
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.user_cache import (
    MIN_ENTRY_BYTES,
    get_cache_directory,
    get_cache_path,
    write_cache,
)

_DEFAULT_MAX_MB = 2000
_MAX_STORE_COUNT = 10_000  # of the records that say which manifest a store's blocks belong to


class BlockCache:
    def __init__(self, url: str) -> None:
        megabytes = os.environ.get("SAEDB_CACHE_MB", str(_DEFAULT_MAX_MB))
        if not megabytes.isdecimal():
            raise SaedbError(f"SAEDB_CACHE_MB must be a whole number of MB, got {megabytes!r}.")
        self._max_bytes = int(megabytes) * 10**6
        self._directory, self._prefix = get_cache_directory("blocks"), _hash_name(url) + "-"
        self._version_path = get_cache_path("manifest-versions", url)
        self._version: bytes | None = None  # the hash of the manifest that this reader uses

    def get(self, file: FileEntry, index: int) -> bytes | None:
        with suppress(OSError):
            data = (path := self._directory / f"{self._get_stem(file)}-{index}").read_bytes()
            os.utime(path)
            return data
        return None

    def put(self, file: FileEntry, index: int, data: bytes) -> None:
        # A reader of an older commit must not restore the blocks that `prune` has dropped.
        is_current = self._version is None or self._version == self._read_version()
        if is_current and len(data) <= self._max_bytes // 2:
            path = self._directory / f"{self._get_stem(file)}-{index}"
            write_cache(path, data, max_bytes=self._max_bytes)

    def prune(self, manifest_bytes: bytes, list_files: Callable[[], Iterable[FileEntry]]) -> None:
        """Drop the store's blocks that its latest manifest, `manifest_bytes`, does not list.

        `list_files` loads the whole manifest tree, so it is called only if the manifest has changed
        and the cache has blocks of the store.
        """
        if (version := hashlib.sha256(manifest_bytes).digest()) != self._read_version():
            listed_stems: set[str] = set()
            if self._list_entries():
                with suppress(SaedbError):  # nothing is known to be listed, so drop every block
                    listed_stems = set(map(self._get_stem, list_files()))
            for name in self._list_entries():
                if name.rpartition("-")[0] not in listed_stems:
                    with suppress(OSError):
                        (self._directory / name).unlink()
            write_cache(self._version_path, version, max_bytes=_MAX_STORE_COUNT * MIN_ENTRY_BYTES)
        self._version = self._version or version

    def _list_entries(self) -> list[str]:
        """List the store's entries, and those of release 0.2.0, whose names identify no store."""
        with suppress(OSError):
            names = os.listdir(self._directory)  # noqa: PTH208
            return [name for name in names if name.startswith(self._prefix) or "-" not in name]
        return []

    def _read_version(self) -> bytes | None:
        with suppress(OSError):
            return self._version_path.read_bytes()
        return None

    def _get_stem(self, file: FileEntry) -> str:
        return self._prefix + _hash_name(f"{file.path} {file.sha256}")


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
