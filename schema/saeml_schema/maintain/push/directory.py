"""A directory as the destination of a push."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from saeml_schema.errors import SaedbError
from saeml_schema.maintain.push.destination import Destination, ProgressCallback, check_unchanged
from saeml_schema.write import commit
from saeml_schema.write.atomic_write import fsync_path, is_store, replace_file
from saeml_schema.write.locks import StoreLock


class DirectoryDestination(Destination):
    """From its first write until `cleanup` closes, it holds the mirror's commit lock."""

    def __init__(self, path: Path, store_root: Path, cleanup: ExitStack) -> None:
        self.name, self._root, self._cleanup = str(path), path.expanduser().resolve(), cleanup
        if self._root.is_relative_to(store_root):
            raise SaedbError(f"{path} is the store or is inside it. Choose another destination.")
        for parent in filter(is_store, self._root.parents):
            raise SaedbError(f"{path} is inside the store {parent}. Choose a path outside it.")
        if self._root.exists() and not self._root.is_dir():
            raise SaedbError(f"{path} is a file, but the destination must be a directory.")
        self._staging_root = self._root / commit.STAGING_DIRECTORY
        self._is_locked = False

    def iter_files(self) -> Iterator[tuple[str, int]]:
        directories = [self._root] if self._root.exists() else []
        while directories:
            with os.scandir(directories.pop()) as entries:
                for entry in entries:
                    path = Path(entry).relative_to(self._root).as_posix()
                    if entry.is_symlink() and not path.startswith("."):
                        raise SaedbError(f"{entry.path} is a symlink, so nothing was pushed.")
                    if not entry.is_dir(follow_symlinks=False):
                        yield path, entry.stat(follow_symlinks=False).st_size
                    elif not path.startswith("."):
                        directories.append(Path(entry))

    def read_file(self, path: str) -> bytes | None:
        return (self._root / path).read_bytes() if (self._root / path).exists() else None

    def replace_file(
        self, path: str, *, expected: bytes | None, data: bytes, companions: Mapping[str, bytes]
    ) -> None:
        temporary_path = self._acquire_lock()
        check_unchanged(self.name, actual=self.read_file(path), expected=expected)
        for name, contents in {path: data, **companions}.items():
            temporary_path.write_bytes(contents)
            self._move_into_mirror(temporary_path, name)
            fsync_path(self._root)

    def upload_files(self, sources: Mapping[str, Path], on_progress: ProgressCallback) -> None:
        temporary_path = self._acquire_lock()
        for path, source in sources.items():
            shutil.copyfile(source, temporary_path)
            on_progress(temporary_path.stat().st_size)
            self._move_into_mirror(temporary_path, path)
        for directory in {parent for path in sources for parent in Path(path).parents}:
            fsync_path(self._root / directory)

    def delete_files(self, paths: Collection[str]) -> None:
        self._acquire_lock()
        commit.delete_files(self._root, paths)

    def _acquire_lock(self) -> Path:
        """Lock the mirror, and return the path at which the lock's holder stages a file."""
        temporary_path = self._staging_root / "push.part"
        if not self._is_locked:
            if self._staging_root.is_symlink():
                raise SaedbError(f"{self._staging_root} is a symlink, not a directory. Remove it.")
            self._staging_root.mkdir(parents=True, exist_ok=True)
            self._cleanup.enter_context(StoreLock(self._staging_root / "commit.lock"))
            self._cleanup.callback(temporary_path.unlink, missing_ok=True)
            temporary_path.unlink(missing_ok=True)  # a killed push may have left deleted text
            self._is_locked = True
        return temporary_path

    def _move_into_mirror(self, temporary_path: Path, path: str) -> None:
        fsync_path(temporary_path)
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        replace_file(temporary_path, self._root / path)
