"""The worker process pool, and recovery from a killed worker or driver."""

import operator
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import cycle, islice

import psutil
import pytest

import saeml
from devices import assert_same_rows, simulate_gpu
from saeml_ingest.run.chunking import PrefetchTokenizer
from saeml_ingest.run.subprocess_pool import SubprocessPool
from tiny_models import SENTENCES

# A script without a `__main__` guard. It kills its workers at the first commit, then itself.
SCRIPT = """
import os, signal, sys
import psutil, pytest, saeml
from devices import simulate_gpu
from saeml_ingest.run import chunking, executor
from saeml_schema.write.writer import Writer

simulate_gpu(pytest.MonkeyPatch(), subprocess_min_tokens=0, shard_activations=2000)
chunking.count_available_cores = executor.count_available_cores = lambda: 1
original_commit, committed_appends = Writer.commit_appends, []

def commit_and_kill(self, prepared):
    workers = psutil.Process().children()
    if not committed_appends:
        for worker in workers:
            worker.kill()
    elif len(committed_appends) > 6:
        print(*(worker.pid for worker in workers if worker.status() != "zombie"), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    committed_appends.extend(prepared)
    return original_commit(self, prepared)

Writer.commit_appends = commit_and_kill
saeml.ingest(*sys.argv[1:3], sae=sys.argv[3])
"""


def test_ingest_killed_workers_and_driver_resumes_without_loss(tiny_factory, tmp_path):
    (file := tmp_path / "texts.txt").write_text("\n".join(SENTENCES), "utf-8")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, script, tmp_path / "store", file, tiny_factory.sae()],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)},
    )
    assert process.returncode == -signal.SIGKILL and process.stdout.split()
    for pid in map(int, process.stdout.split()):
        assert_process_exits(pid)
    store = saeml.open(tmp_path / "store")
    store.verify()
    assert 6 < store.ingest(file, sae=tiny_factory.sae()).summary.already_stored < len(SENTENCES)
    assert_same_rows(store, saeml.ingest(tmp_path / "expected", file, sae=tiny_factory.sae()))
    assert not list((store.path / ".staging").glob("writer-*"))


def assert_process_exits(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for _ in range(300):  # where nothing reaps orphans, they stay as zombies
            if process.status() == "zombie":
                return
            psutil.wait_procs([process], timeout=0.1)
        raise AssertionError(f"Worker process {pid} still runs 30 seconds after its driver exited.")


def test_prefetch_tokenizer_with_subprocesses_preserves_order(monkeypatch):
    simulate_gpu(monkeypatch)
    batches = [(index, [index] * (index % 3)) for index in range(40)]
    with ExitStack() as cleanup:
        tokenizer = PrefetchTokenizer(sum, cleanup)
        tokenizer.start_subprocesses()
        results = tokenizer(cycle(batches))
        assert list(islice(results, 40)) == [
            (index, sum(rows) if rows else None) for index, rows in batches
        ]


def test_ingest_small_input_starts_no_subprocess(tiny_factory, tmp_path, monkeypatch):
    simulate_gpu(monkeypatch)
    monkeypatch.setattr(SubprocessPool, "__init__", lambda *_: pytest.fail("A subprocess started."))
    assert (
        saeml.ingest(tmp_path / "store", SENTENCES[:9], sae=tiny_factory.sae()).summary.sentences
        == 9
    )


def test_subprocess_pool_propagates_errors_and_worker_deaths():
    with ExitStack() as cleanup:
        pool = SubprocessPool(operator.call, 1, cleanup)
        first_pid = pool.submit(os.getpid).result()
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
        assert pool.submit(os.write, 1, b"\n").result() == 1
        with pytest.raises(saeml.SaedbError, match="died twice"):
            pool.submit(os._exit, 1).result()
        last_pid = pool.submit(os.getpid).result()
        assert len({first_pid, last_pid, os.getpid()}) == 3
        blocked_call = pool.submit(signal.pause)
    assert blocked_call.done() and not psutil.pid_exists(last_pid)
