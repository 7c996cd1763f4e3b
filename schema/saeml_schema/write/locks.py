"""Coordinates writers: the commit lock, and the liveness of each writer's staging directory.

A live writer holds `alive.lock` in its directory. A free lock proves that a writer of this host has
crashed, but some cluster file systems keep locks per host (Lustre's `localflock`). So a directory's
name identifies its host, and a writer of another host is judged by its heartbeat file too.
"""

import hashlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from saeml_schema.errors import SaedbError, warn

_NOTICE_DELAY_SECONDS = 10.0
_HEARTBEAT_INTERVAL_SECONDS = 2.0
_MISSED_HEARTBEATS = 3  # after which a writer is not running, though it may be suspended
_ABANDONED_AFTER_SECONDS = 24 * 3600
_ALIVE_LOCK, _HEARTBEAT_FILE = "alive.lock", "heartbeat"


class StoreLock:
    """A reentrant file lock that reports its holder to a process that waits for long."""

    def __init__(self, path: Path) -> None:
        self._lock, self._holder_path = FileLock(path), path.with_suffix(".holder")

    def __enter__(self) -> None:
        try:
            self._lock.acquire(timeout=_NOTICE_DELAY_SECONDS)
        except Timeout:
            holder = "another process"
            with suppress(OSError):
                holder = self._holder_path.read_text("utf-8", "replace")
            warn(
                f"Waiting for the lock {self._lock.lock_file}, which {holder} holds. "
                "If that process has ended, delete the lock file."
            )
            self._lock.acquire()
        if self._lock.lock_counter == 1:
            with suppress(OSError):  # the record is only informative
                self._holder_path.unlink(missing_ok=True)
                holder = f"process {os.getpid()} on {socket.gethostname()}"
                self._holder_path.write_text(holder, "utf-8")

    def __exit__(self, *_: object) -> None:
        if self._lock.lock_counter == 1:
            with suppress(OSError):
                self._holder_path.unlink()
        self._lock.release()


@contextmanager
def create_staging_directory(staging_root: Path) -> Iterator[Path]:
    """Yield a new directory that other writers regard as live, and delete it on exit."""
    directory = staging_root / f"writer-{os.urandom(6).hex()}@{_hash_hostname()}"
    is_closed = threading.Event()

    def send_heartbeats() -> None:
        while not is_closed.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                os.utime(directory / _HEARTBEAT_FILE)

    directory.mkdir()
    try:
        with FileLock(directory / _ALIVE_LOCK):
            (directory / _HEARTBEAT_FILE).touch()
            threading.Thread(target=send_heartbeats, daemon=True).start()
            yield directory
    finally:
        is_closed.set()
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_staging(staging_root: Path) -> list[Path]:
    """Delete the directories of crashed writers. Return those of other hosts that may be so.

    Raise if a running writer's lock is free, since the commit lock then excludes nobody either.
    """
    uncertain_directories = []
    for directory in staging_root.glob("writer-*"):
        if directory.is_symlink() or not directory.is_dir():
            continue
        with suppress(Timeout, OSError):
            with FileLock(directory / _ALIVE_LOCK, timeout=0):
                pass
            is_local = directory.name.partition("@")[2] in ("", _hash_hostname())
            if is_local or _check_heartbeat_stopped(directory) > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)
            else:
                uncertain_directories.append(directory)
    return uncertain_directories


def _check_heartbeat_stopped(directory: Path) -> float:
    """Raise if the writer's heartbeat continues, and otherwise return its age in seconds."""
    path = directory / _HEARTBEAT_FILE
    last_time = (path if path.exists() else directory).stat().st_mtime
    timeout = _MISSED_HEARTBEATS * _HEARTBEAT_INTERVAL_SECONDS
    # The factor allows for skew between the clocks of this host and of the file server.
    if (age := time.time() - last_time) < 10 * timeout:
        time.sleep(timeout)
        if path.stat().st_mtime != last_time:
            raise SaedbError(
                f"Another host is writing to {directory.parent.parent}, and its file system does "
                "not share locks between hosts. Wait for that writer, or enable shared locks "
                "(on Lustre, the mount option flock)."
            )
    return age


def _hash_hostname() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
