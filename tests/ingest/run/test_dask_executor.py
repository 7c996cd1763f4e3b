"""Concurrent ingests, and ingest on Dask."""

import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from distributed import LocalCluster

import saeml
from devices import assert_same_rows, simulate_gpu
from saeml_ingest.run import dask_executor, encoder, pipeline
from saeml_schema.format import csr_block
from saeml_schema.write.writer import Writer
from tiny_models import SENTENCES


def test_ingest_concurrent_same_input_stores_rows_once(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 3000)
    saes = [[tiny_factory.sae()], [tiny_factory.sae(), tiny_factory.sae(layer=0)]]
    lock, barrier = threading.Lock(), threading.Barrier(2)
    create_executor = pipeline.create_executor

    def create_executor_then_wait(*arguments):  # transformers cannot load two models at once
        with lock:
            executor = create_executor(*arguments)
        barrier.wait()
        return executor

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(pipeline, "create_executor", create_executor_then_wait)
        list(
            threads.map(lambda sae: saeml.ingest(tmp_path / "both", SENTENCES[:30], sae=sae), saes)
        )
    assert_same_rows(
        saeml.open(tmp_path / "both"), saeml.ingest(tmp_path / "one", SENTENCES[:30], sae=saes[1])
    )


@pytest.mark.exhaustive
def test_dask_killed_worker_gives_same_store(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 4000)
    expected = saeml.ingest(tmp_path / "one", SENTENCES, sae=tiny_factory.sae())
    original_commit, killed_workers = Writer.commit_appends, []

    def commit_and_kill(self, prepared):
        if not killed_workers:
            workers = [
                child
                for child in psutil.Process().children()
                if "spawn_main" in " ".join(child.cmdline())
            ]
            killed_workers.append(max(workers, key=lambda child: child.memory_info().rss))
            killed_workers[0].kill()
        return original_commit(self, prepared)

    monkeypatch.setattr(Writer, "commit_appends", commit_and_kill)
    # Simulate a script without a `__main__` guard, which workers must not import.
    script = types.ModuleType("__main__")
    script.__file__ = str(tmp_path / "script.py")
    (tmp_path / "script.py").write_text(f"open({str(tmp_path / 'rerun')!r}, 'w')")
    monkeypatch.setitem(sys.modules, "__main__", script)
    environment = dict(os.environ)
    store = saeml.ingest(tmp_path / "two", SENTENCES, sae=tiny_factory.sae(), workers=2)
    assert killed_workers
    assert not (tmp_path / "rerun").exists()
    assert (dict(os.environ), script.__spec__) == (environment, None)
    assert_same_rows(store, expected)


def test_dask_external_scheduler_gives_same_store(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 8000)
    expected = saeml.ingest(tmp_path / "one", SENTENCES, sae=tiny_factory.sae())
    host_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as cleanup:

        def start_dask_process(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *host_options]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        log = start_dask_process("scheduler", "--port", "0").stderr
        address = next(line for line in log if "Scheduler at:" in line).split()[-1]
        start_dask_process(
            "worker", address, "--no-nanny", "--nthreads", "2", "--memory-limit", "0"
        )
        store = saeml.ingest(tmp_path / "two", SENTENCES, sae=tiny_factory.sae(), scheduler=address)
        assert_same_rows(store, expected)
        with pytest.raises(saeml.SaedbError, match="Unknown hook"):
            store.ingest(["More."], sae=tiny_factory.sae(), hook="nothing", scheduler=address)


@pytest.mark.parametrize(("min_seconds", "expected_sizes"), [(0, [2]), (120, [])])
def test_ingest_long_run_starts_one_worker_per_gpu(
    tiny_factory, tmp_path, monkeypatch, min_seconds, expected_sizes
):
    expected = saeml.ingest(tmp_path / "one", SENTENCES[:20], sae=tiny_factory.sae())
    simulate_gpu(monkeypatch, multi_gpu_min_seconds=min_seconds, shard_activations=4000)
    monkeypatch.setattr(encoder, "find_replica_gpus", lambda *_: [0, 1])
    cluster_sizes = []

    def create_threaded_cluster(n_workers, **options):
        cluster_sizes.append(n_workers)
        return LocalCluster(n_workers=n_workers, processes=False, protocol="tcp://", **options)

    monkeypatch.setattr(dask_executor, "LocalCluster", create_threaded_cluster)
    assert_same_rows(
        saeml.ingest(tmp_path / "two", SENTENCES[:20], sae=tiny_factory.sae()), expected
    )
    assert cluster_sizes == expected_sizes
    dask_executor._unload_worker()
