"""Atomic file output: write to a temporary path, fsync, then rename over the target."""

import errno
import glob
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree

from saeml_schema.errors import SaedbError, format_error
from saeml_schema.format.manifest_schema import STORE_DIRECTORIES

_STORE_ENTRIES = {*STORE_DIRECTORIES, "manifest.json", "catalog.duckdb", ".staging"}
_SQL_LITERAL = re.compile(r"""(['"])(.*?)\1""", re.DOTALL)
_REPLACE_RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)  # seconds


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` over `target`, with retries: Windows refuses while a reader has it open."""
    for delay in _REPLACE_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems neither support nor need fsync on a directory.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def check_outside_stores(path: Path) -> None:
    """Raise if the output `path` is, or is under, a file or directory that a store manages."""
    target = path.expanduser().resolve()
    for parent in target.parents:
        if target.relative_to(parent).parts[0].lower() in _STORE_ENTRIES and is_store(parent):
            raise SaedbError(f"{path} is inside the store {parent}. Choose a path outside it.")


def check_not_input(path: Path, inputs: Iterable[object], texts: Iterable[object] = ()) -> None:
    """Raise if the output `path` would replace a file that the same command reads.

    Each of `inputs` is a file, a directory or a glob pattern. Each of `texts` is a file's path, or
    SQL that may quote paths and glob patterns. Values of other types are ignored.
    """
    if not (target := Path(os.path.realpath(path.expanduser()))).is_file():
        return

    def expand(values: Iterable[object]) -> list[str]:
        specs = (os.fspath(value) for value in values if isinstance(value, str | os.PathLike))
        return [os.path.expanduser(spec) for spec in specs if spec and "\0" not in spec]  # noqa: PTH111

    def resolve_matches(pattern: str) -> set[Path]:
        matches = [pattern, *glob.glob(pattern, recursive=True)]  # noqa: PTH207
        return {Path(os.path.realpath(match)) for match in matches}

    texts = expand(texts)
    literals = expand(match[1] for text in texts for match in _SQL_LITERAL.findall(text))
    files = {Path(os.path.realpath(text)) for text in texts + literals}
    # A pattern needs an extension, or a literal such as '*' would match every file.
    files.update(*(resolve_matches(text) for text in literals if Path(text).suffix[1:].isalnum()))
    roots = set[Path]().union(*map(resolve_matches, expand(inputs)))
    if target in files or not roots.isdisjoint((target, *target.parents)):
        raise SaedbError(f"{path} is an input of this command. Choose another output.")


def is_store(directory: Path) -> bool:
    try:
        with (directory / "manifest.json").open("rb") as manifest:
            return bool(re.match(rb'\{"format":\d+,"checksum":', manifest.read(40)))
    except OSError:
        return False


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
        yield path
        return
    check_outside_stores(path)
    target = path.expanduser().resolve()
    stem = target.stem[:100]  # leaves room for the suffix within the file name length limit
    temp_path = target.with_name(f".{stem}-{os.urandom(4).hex()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temp_path
        fsync_path(temp_path)
        replace_file(temp_path, target)
    except OSError as error:
        reason = error.strerror or format_error(error)
        raise SaedbError(f"Could not write {path}: {reason}.") from error
    finally:
        if temp_path.is_dir():
            rmtree(temp_path)
        elif temp_path.exists():
            temp_path.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="")
