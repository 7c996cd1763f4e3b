"""Fault injection: crashes, full disks, corrupt files and concurrent writers."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import duckdb
import numpy as np
import pytest

import saeml
from random_stores import create_random_store, dump_store
from saeml_schema.format import csr_block
from saeml_schema.format.manifest import read_manifest
from saeml_schema.write.index_builder import IndexBuilder
from sampling import sample_parameters

OPERATIONS = ["ingest", "annotate", "merge", "compact", "pull", "pull into a store"]
_write_hooks = []


def _on_audit_event(event, arguments):
    """Audit hook: Python calls it before each file operation, from any library."""
    if not _write_hooks or event not in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        return
    if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _write_hooks[0](str(arguments[0]))


sys.addaudithook(_on_audit_event)


@contextmanager
def call_before_writes(root, callback):
    lock = threading.RLock()
    active_calls = []

    def on_write(path):
        with lock:
            # A shard's arrays share one code path, so only `data` triggers the callback.
            is_redundant = any(
                f".zarr/{name}" in path for name in ("sentences", "lengths", "indptr", "indices")
            )
            if path.startswith(str(root)) and not (
                active_calls or is_redundant or path.endswith(".lock")
            ):
                active_calls.append(True)
                try:
                    callback()
                finally:
                    active_calls.clear()

    _write_hooks.append(on_write)
    try:
        yield
    finally:
        _write_hooks.clear()


@pytest.fixture(scope="module")
def small_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    store = create_random_store(directory / "store", item_count=4, append_count=2).store
    other = saeml.create(directory / "other")
    other.append(["x", "y"], [np.eye(40)[:3]] * 2, sae="L1", layer=1, lossless=True)
    other.pack(directory / "other.zip")
    return store


@pytest.fixture
def operation(request, small_store, monkeypatch):
    """Return the initial store, or None, and a function that mutates a copy of it."""
    spans = [{"segment": "new", "start": 0, "stop": 1}]
    if request.param == "ingest":
        factory = request.getfixturevalue("tiny_factory")
        monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 400)
        texts = ["The river flooded the fields.", "Wolves rarely come down."]
        return None, lambda root: saeml.ingest(root, texts, sae=factory.sae())
    return {
        "annotate": (
            small_store,
            lambda root: saeml.open(root).annotate(
                [{"sentence": 0, "a": 2, "segments": spans}], "sentence"
            ),
        ),
        "merge": (
            small_store,
            lambda root: saeml.open(root).merge(small_store.path.with_name("other")),
        ),
        "compact": (small_store, lambda root: saeml.open(root).compact()),
        "pull": (None, lambda root: saeml.pull(small_store.path.with_name("other.zip"), root)),
        "pull into a store": (
            small_store,
            lambda root: saeml.pull(small_store.path.with_name("other.zip"), root),
        ),
    }[request.param]


def copy_store(initial_store, path):
    return shutil.copytree(initial_store.path, path) if initial_store else path


def read_rows(root):
    sql = "FROM activations JOIN sentences USING (sentence) ORDER BY ALL"
    return saeml.open(root).sql(sql).fetchall()


def check_recovers(root, run, expected):
    if (root / "manifest.json").exists():
        if not (root / "catalog.duckdb").exists():  # killed at the end of the first commit
            assert not read_rows(root)
        else:
            saeml.open(root).verify()
    run(root)
    assert read_rows(root) == expected
    saeml.open(root).verify()


@pytest.mark.parametrize(
    "operation", sample_parameters(OPERATIONS, "ingest", "annotate"), indirect=True
)
def test_operation_killed_before_any_write_recovers(operation, tmp_path):
    initial_store, run = operation
    root, states = copy_store(initial_store, tmp_path / "store"), []

    def save_crash_state():  # the files that a kill at this point would leave
        if root.exists():
            with suppress(shutil.Error):  # a background thread may be moving a staged file
                shutil.copytree(root, state := tmp_path / f"state-{len(states)}")
            states.append(state)

    with call_before_writes(root, save_crash_state):
        run(root)
    assert len(states) > 15
    expected, seen_states = read_rows(root), set()
    for state in states:
        # Staging directories are discarded, so states that differ only in them are equivalent.
        files = frozenset(
            (path.relative_to(state), path.stat().st_size)
            for path in state.rglob("*")
            if path.is_file() and "writer-" not in str(path)
        )
        if files not in seen_states:
            seen_states.add(files)
            check_recovers(state, run, expected)
    assert len(seen_states) > 3


@pytest.mark.parametrize(
    ("operation", "fault"),
    sample_parameters(
        itertools.product(OPERATIONS, [saeml.SaedbError, KeyboardInterrupt]),
        ("ingest", KeyboardInterrupt),
        ("merge", saeml.SaedbError),
        ("compact", saeml.SaedbError),
        ("pull", KeyboardInterrupt),
    ),
    indirect=["operation"],
)
def test_operation_with_full_disk_or_sigint_recovers(operation, tmp_path, fault):
    initial_store, run = operation
    root, step_counter = copy_store(initial_store, tmp_path / "uninterrupted"), itertools.count()
    with call_before_writes(root, lambda: next(step_counter)):
        run(root)
    expected, step_count = read_rows(root), next(step_counter)
    cleanup_step_count = 8  # the last steps are best-effort cleanup, which may ignore a failure
    rng = np.random.default_rng(0)
    for failure_step in rng.choice(step_count - cleanup_step_count, 2, replace=False):
        root = copy_store(initial_store, tmp_path / str(failure_step))
        step_counter = itertools.count()

        def fail(step_counter=step_counter, failure_step=failure_step):
            if (step := next(step_counter)) >= failure_step and fault is saeml.SaedbError:
                raise OSError(errno.ENOSPC, "No space left on device")
            if step == failure_step:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        with pytest.raises(fault) as error_info, call_before_writes(root, fail):
            run(root)
        assert fault is KeyboardInterrupt or "No space left" in str(error_info.value)
        check_recovers(root, run, expected)


def corrupt_file(path, mode, rng):
    data = bytearray(path.read_bytes())
    if mode == "delete":
        path.unlink()
    elif mode == "truncate":
        path.write_bytes(data[: rng.integers(len(data))])
    else:
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)


@pytest.mark.parametrize("mode", sample_parameters(["delete", "truncate", "flip"], "flip"))
def test_query_with_corrupt_file_raises_or_returns_same_result(
    small_store, tmp_path, monkeypatch, mode
):
    root = copy_store(small_store, tmp_path / "store")
    saeml.open(root).import_labels([{"feature": 0, "label": "a"}], layer=1)
    monkeypatch.setattr("saeml_schema.write.summary_builder.MIN_SUMMARY_ACTIVATIONS", 1)
    saeml.open(root).append(["z"], [np.eye(40)[:3]], sae="L1", layer=1, lossless=True)
    queries = [
        lambda store: store.top(0).fetchall(),
        lambda store: store.sql(
            "FROM activations JOIN tokens USING (sentence, position) ORDER BY ALL"
        ).fetchall(),
        lambda store: store.sql("FROM segments ORDER BY ALL").fetchall(),
        lambda store: store.features().fetchall(),
        lambda store: store.matrix(layer=1).values.toarray().tolist(),
    ]
    reader, rng = saeml.open(root), np.random.default_rng(0)
    expected = [query(reader) for query in queries]
    manifest_paths = [file.path for file in read_manifest(root).list_files()]
    for path in sorted(
        root / name for name in [*manifest_paths, "manifest.json", "catalog.duckdb"]
    ):
        original = path.read_bytes()
        corrupt_file(path, mode, rng)
        with pytest.raises(saeml.SaedbError, match=path.name):
            saeml.open(root).verify()
        for query, expected_result in zip(queries, expected, strict=True):
            try:
                assert query(reader) == expected_result
            except saeml.SaedbError as error:
                assert path.name in str(error)
        path.write_bytes(original)


def test_repair_missing_indexes_rebuilds_derived_files(store_copy, reference_store):
    shutil.rmtree(store_copy.path / "index")
    (store_copy.path / "catalog.duckdb").write_bytes(b"x")
    with pytest.raises(saeml.DamagedStoreError, match="--repair"):
        store_copy.sql("FROM activations")
    assert len(store_copy.verify(repair=True).repaired) == 8
    assert dump_store(store_copy) == dump_store(reference_store.store)


def test_verify_index_differing_from_shard_raises(tmp_path, monkeypatch):
    store, iter_tables = saeml.create(tmp_path / "store"), IndexBuilder.iter_tables
    with monkeypatch.context() as patch:
        patch.setattr(
            IndexBuilder, "iter_tables", lambda self: (table[1:] for table in iter_tables(self))
        )
        store.append(["a"], [np.eye(3)], sae="s")
    with pytest.raises(saeml.DamagedStoreError, match="does not match its shard"):
        store.verify()
    store.verify(repair=True)
    assert len(store.sql("FROM activations")) == 3


_WRITER_SCRIPT = """
import sys, warnings, numpy as np, saeml
warnings.simplefilter("ignore")
store = saeml.create(sys.argv[1])
for index in range(8):
    store.append([f"{sys.argv[2]} {index}", f"both {index}"], [np.eye(3)] * 2, sae="s")
    if index % 4 == 3:
        store.compact()
"""


def test_read_during_concurrent_writers_sees_consistent_commits(tmp_path):
    root = saeml.create(tmp_path / "store").path
    with duckdb.connect(root / "catalog.duckdb", read_only=True):
        writers = [
            subprocess.Popen([sys.executable, "-c", _WRITER_SCRIPT, root, name]) for name in "ab"
        ]
        while any(writer.poll() is None for writer in writers):
            counts = saeml.open(root).sql(
                "SELECT (SELECT count(*) FROM sentences), count(*) FROM activations"
            )
            ((sentence_count, activation_count),) = counts.fetchall()
            assert activation_count == 3 * sentence_count
    assert [writer.returncode for writer in writers] == [0, 0]
    store = saeml.open(root)
    counts = store.sql("SELECT count(*), count(DISTINCT text) FROM sentences")
    assert counts.fetchall() == [(32, 24)]
    store.verify()
