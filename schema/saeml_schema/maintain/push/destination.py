"""The operations that `push` needs from a destination. Paths are relative to its root."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from saeml_schema.read.retry import RemoteConflictError

ProgressCallback = Callable[[int], object]  # takes a byte count


class Destination(Protocol):
    """Each write is atomic: a file has either its old or its new contents, even after a kill."""

    name: str
    has_dataset_card: bool = False
    max_directory_entries: int | None = None
    retaining_refs: Collection[str] = ()  # the tags and branches that `purge_history` had to leave

    def iter_files(self) -> Iterator[tuple[str, int]]:
        """Yield the path and size of every file. This is the first call of an attempt to push."""

    def read_file(self, path: str) -> bytes | None:
        """Return a small file's contents, or None if it does not exist."""

    def replace_file(
        self, path: str, *, expected: bytes | None, data: bytes, companions: Mapping[str, bytes]
    ) -> None:
        """Compare and swap: raise `RemoteConflictError` unless `path` still holds `expected`.

        The files `companions` are written with `path` if the destination can, and else after it.
        """

    def upload_files(self, sources: Mapping[str, Path], on_progress: ProgressCallback) -> None: ...

    def delete_files(self, paths: Collection[str]) -> None: ...

    def purge_history(self) -> bool:
        """Delete the earlier versions of files. Return whether the destination keeps any."""
        return False

    def finish_push(self) -> None:
        """Run after the mirror is complete."""
        return


def check_unchanged(location: str, *, actual: bytes | None, expected: bytes | None) -> None:
    if actual != expected:
        raise RemoteConflictError(f"Another process changed {location} during the push.")
