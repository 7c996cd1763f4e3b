"""The commit log, from which `push` learns whether a mirror holds an ancestor of the store.

Record `n` is a prefix of the checksum of commit `n`'s manifest. It is written before commit
`n + 1`, so the records below the current commit are exactly its ancestors, even after a crash, in a
copy of the directory, or after an older manifest was restored. Record 0 identifies the store that
this one was pulled from. A commit by a release without this log leaves a record of zeros.
"""

import os
from contextlib import suppress
from pathlib import Path

from saeml_schema.format.manifest import Manifest

_LOG_PATH = ".staging/history"
_RECORD_BYTES = 16


def record_commit(root: Path, commit: int, checksum: str) -> None:
    """Record the manifest that the next commit replaces. Requires the commit lock."""
    if (path := root / _LOG_PATH).is_symlink():  # it may lead out of the store
        path.unlink()
    path.touch()
    with path.open("r+b") as log:
        log.seek(commit * _RECORD_BYTES)
        log.write(bytes.fromhex(checksum)[:_RECORD_BYTES])
        log.flush()
        os.fsync(log.fileno())


def find_ancestor(root: Path, manifest: Manifest, checksum: str) -> int | None:
    """Return the commit number of `checksum`, if it is `manifest` or one of its ancestors."""
    if checksum == manifest.checksum:
        return manifest.commit
    with suppress(FileNotFoundError), (root / _LOG_PATH).open("rb") as log:
        for commit in range(manifest.commit):
            if not (record := log.read(_RECORD_BYTES)):
                break
            if record.hex() == checksum[: 2 * _RECORD_BYTES]:
                return commit
    return None
