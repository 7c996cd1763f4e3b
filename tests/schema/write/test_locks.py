"""Writers on file systems whose locks are stale or per host, and renames that Windows refuses."""

import os
import threading
import time
from pathlib import Path

import pytest

import saeml
from saeml_schema.write import locks
from saeml_schema.write.writer import open_writer


@pytest.fixture
def foreign_directory(store_copy, monkeypatch):
    """The staging directory of another host's writer, whose lock looks free from this host."""
    monkeypatch.setattr(locks, "_HEARTBEAT_INTERVAL_SECONDS", 0.05)
    directory = store_copy.path / ".staging" / "writer-0123@otherhost"
    directory.mkdir()
    (directory / "heartbeat").touch()
    return directory


def test_open_writer_with_live_writer_on_unshared_locks_raises(
    store_copy, foreign_directory, monkeypatch
):
    heartbeat = foreign_directory / "heartbeat"
    os.utime(heartbeat, (time.time() + 60,) * 2)  # that host's clock is ahead
    monkeypatch.setattr(locks.time, "sleep", lambda _: heartbeat.touch())
    with pytest.raises(saeml.SaedbError, match="does not share locks between hosts"):
        store_copy.label(1, "x", sae=store_copy.info().rows()[0]["sae"])
    assert foreign_directory.exists()


def test_vacuum_deletes_other_hosts_staging_only_after_a_day(store_copy, foreign_directory):
    with pytest.warns(saeml.SaedbWarning, match="kept for a day: .*otherhost"):
        store_copy.compact()
    assert foreign_directory.exists()
    os.utime(foreign_directory / "heartbeat", (time.time() - 25 * 3600,) * 2)
    store_copy.compact()
    assert not foreign_directory.exists()


def test_writer_heartbeat_advances(store_copy, foreign_directory):
    with open_writer(store_copy.path) as writer:
        os.utime(heartbeat := writer.staging_directory / "heartbeat", (0, 0))
        while not heartbeat.stat().st_mtime:  # bounded by the test timeout
            time.sleep(0.01)
    assert not heartbeat.exists()


def test_lock_wait_names_lock_and_holder(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_NOTICE_DELAY_SECONDS", 0.01)
    messages, is_reported, is_held = [], threading.Event(), threading.Event()
    monkeypatch.setattr(locks, "warn", lambda text: (messages.append(text), is_reported.set()))

    def hold_lock():
        with locks.StoreLock(tmp_path / "commit.lock"):
            is_held.set()
            is_reported.wait()

    threading.Thread(target=hold_lock).start()
    is_held.wait()
    with locks.StoreLock(tmp_path / "commit.lock"):
        assert f"commit.lock, which process {os.getpid()} on " in messages[0]
    assert not (tmp_path / "commit.holder").exists()


def test_commit_retries_rename_while_reader_has_manifest_open(store_copy, monkeypatch):
    replace, failures = Path.replace, [PermissionError(13, "Access is denied")] * 2

    def replace_as_on_windows(source, target):
        if Path(target).name == "manifest.json" and failures:
            raise failures.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    store_copy.save_set("mine", [1], sae=store_copy.info().rows()[0]["sae"])
    assert not failures and len(store_copy.sets("mine")) == 1
