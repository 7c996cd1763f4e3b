"""Scans with `scheduler=`, on a real Dask scheduler and its workers."""

import shutil
import socket

import numpy as np
import pytest

import saeml
from dask_cluster import run_cluster
from file_server import serve_directory
from saeml_query.engine import dask_tasks, pooling
from saeml_schema.format import csr_block

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
SIDES = "script = 'Latn'", "script = 'Cyrl'"
QUERIES = {
    "diff": lambda store: store.diff(*SIDES, layer=1),
    "paired diff": lambda store: store.diff(*SIDES, "item", pool="mean", layer=1),
    "clustered diff": lambda store: store.diff(by="script", cluster="item", layer=1),
    "correlate": lambda store: store.correlate("item", layer=1),
    "shared": lambda store: store.shared(*SIDES, "item", layer=1),
    "jaccard": lambda store: store.jaccard(*SIDES, "item", pool="any", layer=1),
    "tf": lambda store: store.tf(p=0, layer=1),
    "features": lambda store: store.features(by="language", layer=1),
    "similar": lambda store: store.similar(5, layer=1),
    "match": lambda store: store.match(sae="L1", other="L2"),
}


def assert_same_results(actual, expected):
    assert len(expected)
    np.testing.assert_equal(actual.fetchall(), expected.fetchall())


def check_queries(path, address, names, results):
    for name in names:
        results.clear()
        actual, expected = (
            QUERIES[name](saeml.open(path, scheduler=scheduler)) for scheduler in (address, None)
        )
        assert results, f"{name} did not use the cluster"
        assert_same_results(actual, expected)


def test_scheduler_gives_local_results_or_one_error(store_copy, tmp_path, monkeypatch, run_cli):
    """One test, so that one cluster serves all cases, whichever pytest worker would run them."""
    monkeypatch.setattr(pooling, "BLOCK_ACTIVATIONS", 300)
    monkeypatch.setattr(csr_block, "CHUNK_ACTIVATIONS", 300)
    wait_for_result, results = dask_tasks._wait_for_result, []

    def record_result(*arguments):
        results.append(wait_for_result(*arguments))
        return results[-1]

    def kill_worker_after_first_result(*arguments):
        result = record_result(*arguments)
        if len(results) == 1:
            cluster.kill_worker()
        return result

    monkeypatch.setattr(dask_tasks, "_wait_for_result", record_result)
    with run_cluster() as cluster:
        path, address = store_copy.path, cluster.address
        with monkeypatch.context() as patch:
            patch.setattr(dask_tasks, "WORKER_TIMEOUT_SECONDS", 0.1)
            with pytest.raises(saeml.SaedbError, match="has had no workers"):
                QUERIES["diff"](saeml.open(path, scheduler=address))

        cluster.add_workers(2, XDG_CACHE_HOME=str(tmp_path / "worker-cache"))
        check_queries(path, address, QUERIES, results)
        command = "query", "features", path, "--by", "language"
        results.clear()
        assert run_cli(*command, "--scheduler", address) == run_cli(*command)
        assert results

        with monkeypatch.context() as patch:
            patch.setattr(dask_tasks, "_wait_for_result", kill_worker_after_first_result)
            check_queries(path, address, ["features"], results)
        assert (len(cluster.workers), len(results) > 4) == (1, True)

        with serve_directory(path) as server:
            check_queries(server.url, address, ["diff", "jaccard", "tf"], results)
            # This process then has layer 2 in its cache, and the workers cannot fetch it.
            store = saeml.open(server.url, scheduler=address)
            saeml.open(server.url).diff(*SIDES, layer=2)
            shutil.rmtree(path / "shards")
            with pytest.raises(saeml.SaedbError, match=r"worker .* cannot read the store http"):
                store.diff(*SIDES, layer=2)


def test_open_unreachable_scheduler_raises(reference_store, monkeypatch):
    monkeypatch.setattr(dask_tasks, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # reserves the port, and refuses connections
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(saeml.SaedbError, match=f"Could not reach the Dask scheduler {address}"):
            saeml.open(reference_store.store.path, scheduler=address)


@pytest.mark.parametrize("address", ["", 8786])
def test_open_invalid_scheduler_raises(reference_store, address):
    with pytest.raises(saeml.SaedbError, match="must be an address"):
        saeml.open(reference_store.store.path, scheduler=address)
