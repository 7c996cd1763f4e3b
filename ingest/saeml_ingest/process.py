"""Process-wide settings: the allocator, oneDNN's cache and the environment.

Only the `saedb` command and its workers call `tune_process`. A library call runs in the user's
process, and must leave it unchanged.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Configure oneDNN and glibc for CPU inference. Call before the first forward pass."""
    # The default cache of 1,024 kernels takes hundreds of megabytes, and few shapes repeat.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    # By default glibc unmaps each layer's freed tensors, which causes page faults in the next.
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def release_freed_memory() -> None:
    """Trim the heap, which batches of varying size fragment. No allocator setting changes."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit, because Dask and `torch.compile` modify it."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            os.environ.pop(name, None)
        os.environ.update(original.items() - os.environ.items())
