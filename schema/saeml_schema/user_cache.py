"""The per-user cache directory, for machine-local state that does not belong in a store."""

import hashlib
import os
import random
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MIN_ENTRY_BYTES = 4096  # what even an empty entry counts for, so that their number is bounded too
_EVICTION_INTERVAL = 0.02  # mean bytes written between evictions, as a fraction of the size limit
_EVICTION_TARGET = 0.8  # the cache size after an eviction, as a fraction of the size limit


def get_cache_directory(namespace: str) -> Path:
    return user_cache_path("saedb") / namespace


def get_cache_path(namespace: str, key: str) -> Path:
    return get_cache_directory(namespace) / hashlib.sha256(os.fsencode(key)).hexdigest()


def write_cache(path: Path, data: bytes, *, max_bytes: int | None = None) -> None:
    """Write an entry. With `max_bytes`, evict the directory's oldest entries beyond that size."""
    with suppress(OSError):  # a failed write only causes a cache miss later
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix("." + os.urandom(6).hex())
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
        # Listing the cache is slow, so evict at random, which needs no cross-process counter.
        fraction = random.SystemRandom().random() * _EVICTION_INTERVAL
        if max_bytes is not None and fraction * max_bytes < max(len(data), MIN_ENTRY_BYTES):
            _evict_oldest(path.parent, _EVICTION_TARGET * max_bytes)


def _evict_oldest(directory: Path, free_bytes: float) -> None:
    entries = [(path.stat(), path) for path in directory.iterdir()]
    for info, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (free_bytes := free_bytes - max(info.st_size, MIN_ENTRY_BYTES)) < 0:
            path.unlink(missing_ok=True)
