"""Tests of querying a remote store without downloading it, against servers on 127.0.0.1."""

import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

import saeml
from file_server import serve_directory
from mock_services import HUB_URL, serve_hub
from random_stores import create_large_store, dump_store
from saeml_schema.read import local_storage, remote_storage, retry
from saeml_schema.read.filesystems import open_filesystem
from saeml_schema.user_cache import MIN_ENTRY_BYTES

FORMAT_1 = Path(__file__).parents[2] / "format-1"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "saedb" / "blocks"


@pytest.fixture
def server(large_store):
    with serve_directory(large_store.path) as server:
        yield server


def run_queries(store):
    return [
        store.top(7).rows(),
        store.top(7, where="line > 100").rows(),
        store.features(limit=5).rows(),
        store.sentence(300).toarray().tolist(),
        store.sql("FROM activations WHERE sentence = 5 ORDER BY ALL").fetchall(),
    ]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_query_over_http_matches_local_store(server, large_store, has_ranges):
    server.has_ranges = has_ranges
    assert run_queries(saeml.open(server.url)) == run_queries(large_store)


def test_dump_and_scan_over_http_match_local_store(reference_store, kernel_backend, run_cli):
    with serve_directory(reference_store.store.path) as server:
        assert dump_store(server.url) == dump_store(reference_store.store)
        expected = run_cli("query", "tf", reference_store.store.path)
        assert run_cli("query", "tf", f"{server.url}/") == expected


def test_dump_format_1_over_http_matches_local_store():
    with serve_directory(FORMAT_1) as server:
        assert dump_store(server.url) == dump_store(FORMAT_1)


def test_lookup_fetches_few_blocks_and_caches_them(server, large_store):
    saeml.open(server.url).top(7).rows()
    assert server.bytes_sent < 600_000
    assert not any("index/" in name for name in server.requested_paths)
    server.requested_paths.clear()
    saeml.open(server.url).top(7).rows()
    assert server.requested_paths == ["manifest.json"]


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1], lambda data: bytes([data[0] ^ 1]) + data[1:]]
)
@pytest.mark.parametrize("directory", ["sections", "checksums", "summaries", "index", "shards"])
def test_query_corrupt_block_raises(server, directory, corrupt):
    server.transform_body = lambda name, data: corrupt(data) if name.startswith(directory) else data
    with pytest.raises(saeml.SaedbError, match=f"{directory}/.* does not match its checksums"):
        run_queries(saeml.open(server.url))


def test_query_with_corrupt_cache_refetches_blocks(server, large_store, cache_directory):
    run_queries(saeml.open(server.url))
    for path in cache_directory.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert run_queries(saeml.open(server.url)) == run_queries(large_store)


def test_scan_larger_than_cache_limit_evicts_blocks(server, cache_directory, monkeypatch):
    monkeypatch.setenv("SAEDB_CACHE_MB", "1")
    saeml.open(server.url).matrix()
    assert server.bytes_sent > 2e6
    assert 0 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 1e6


def test_fetch_transient_error_is_retried(server, large_store):
    server.get_error_status = lambda name: 503 if server.requested_paths.count(name) == 1 else None
    assert saeml.open(server.url).top(7).rows() == large_store.top(7).rows()


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, r"refused \(401\)"), (403, r"refused \(403\)"), (404, "No store at"), (503, "503")],
)
def test_open_persistent_http_error_raises_with_cause(server, status, message):
    server.get_error_status = lambda name: status
    with pytest.raises(saeml.SaedbError, match=message):
        saeml.open(server.url)


def test_remote_store_after_compaction_reads_latest_commit_and_rejects_writes(
    store_copy, reference_store
):
    with serve_directory(store_copy.path) as server:
        remote_store = saeml.open(server.url)
        store_copy.compact()
        assert remote_store.top(9).rows() == reference_store.store.top(9).rows()
        for write in (remote_store.compact, lambda: remote_store.append(["a"], [[[1]]], sae="s")):
            with pytest.raises(saeml.SaedbError, match="read in place cannot be changed"):
                write()
    assert "catalog.duckdb" not in server.requested_paths


def test_query_after_deletion_reported_as_403_reads_latest_commit(store_copy):
    with serve_directory(store_copy.path) as server:
        server.get_error_status = lambda name: None if (store_copy.path / name).exists() else 403
        remote_store = saeml.open(server.url)
        store_copy.remove(where="sentence = 0")
        assert len(remote_store.sql("FROM sentences").fetchall()) == 47


def test_query_gzipping_server_matches_local_store(server, large_store):
    server.has_gzip = True
    assert saeml.open(server.url).top(7).rows() == large_store.top(7).rows()


def test_query_server_without_ranges_fetches_each_file_once(server, large_store, monkeypatch):
    monkeypatch.setenv("SAEDB_CACHE_MB", "0")
    monkeypatch.setattr(remote_storage, "_MAX_MEMORY_CACHE_BYTES", 0)
    server.has_ranges = False
    remote_store, where = saeml.open(server.url), "line > 100"
    for feature in (7, 1900):
        expected = large_store.top(feature, where=where).rows()
        assert remote_store.top(feature, where=where).rows() == expected
    assert max(Counter(server.requested_paths).values()) == 1


@pytest.mark.parametrize(
    "get_headers",
    [
        lambda: {"Retry-After": 240},
        lambda: {"Retry-After": formatdate(time.time() + 240, usegmt=True)},
        lambda: {"RateLimit": '"pages";r=7;t=900, "api";r=0;t=239'},
    ],
)
def test_open_rate_limited_waits_as_told_and_says_so(server, get_headers, monkeypatch, capsys):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=(delays := []).append))
    server.error_headers = get_headers()
    server.get_error_status = lambda name: None if delays else 429
    saeml.open(server.url)
    assert delays == [pytest.approx(240, abs=30)]
    assert f"Waiting {delays[0]:.0f} s for the server's rate limit" in capsys.readouterr().err


def test_open_rate_limited_for_a_day_raises_without_waiting(server):
    server.error_headers, server.get_error_status = {"Retry-After": 86_400}, lambda name: 429
    with pytest.raises(saeml.SaedbError, match="a wait of 86,400 s"):
        saeml.open(server.url)


def test_open_oversized_manifest_raises(server, monkeypatch):
    monkeypatch.setattr(remote_storage, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(saeml.SaedbError, match="exceeds 100 bytes"):
        saeml.open(server.url)


def test_open_after_removal_drops_only_unlisted_blocks(store_copy, cache_directory):
    def read_blocks():
        return {path.read_bytes() for path in cache_directory.iterdir()}

    def read_store_files():
        return {path.read_bytes() for path in store_copy.path.rglob("*") if path.is_file()}

    with serve_directory(store_copy.path) as server:
        saeml.open(server.url).sql("FROM sentences, tokens").fetchall()
        (cache_directory / ("0" * 64)).write_bytes(b"a block that release 0.2.0 cached")
        old_blocks = read_blocks()
        store_copy.remove(where="sentence = 0")
        saeml.open(server.url)
        assert read_blocks() <= read_store_files()
        assert set() < old_blocks & read_store_files() == old_blocks & read_blocks() < old_blocks
        (store_copy.path / "manifest.json").unlink()
        with pytest.raises(saeml.SaedbError, match="No store at"):
            saeml.open(server.url)
        assert not read_blocks()


def test_query_of_older_commit_caches_no_blocks(store_copy, cache_directory):
    with serve_directory(store_copy.path) as server:
        old_store = saeml.open(server.url)
        store_copy.label(0, "newer", layer=1)
        saeml.open(server.url)
        assert len(old_store.sql("FROM sentences").fetchall()) == 48
    assert not list(cache_directory.glob("*"))


def test_mark_verified_beyond_limit_evicts_entries(store_copy, cache_directory, monkeypatch):
    monkeypatch.setattr(local_storage, "MAX_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(local_storage, "_MAX_VERIFIED_CACHE_BYTES", 10 * MIN_ENTRY_BYTES)
    for file in store_copy.snapshot.manifest.list_files():
        store_copy.snapshot.storage.mark_verified(file)
    assert 0 < len(list(cache_directory.with_name("checked-files").iterdir())) <= 10


def test_query_and_pull_over_hub_send_no_api_request(tmp_path, monkeypatch):
    store = create_large_store(tmp_path / "store", sentence_count=100)
    paths = filter(Path.is_file, store.path.rglob("*"))
    files = {path.relative_to(store.path).as_posix(): path.read_bytes() for path in paths}
    files["packs/study.zip"] = store.pack(tmp_path / "study.zip").read_bytes()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login dummy password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve_hub() as hub:
        hub.create_repository(files)
        hub.lfs_filenames = {oid: "" for oid, data in hub.blobs.items() if b"\0" in data}
        assert saeml.open(HUB_URL).top(7).rows() == store.top(7).rows()
        for index, url in enumerate([f"{HUB_URL}@{hub.head}", f"{HUB_URL}/packs/study.zip"]):
            assert saeml.pull(url, tmp_path / str(index)).top(7).rows() == store.top(7).rows()
        assert {bucket for bucket, _, _ in hub.requests} == {"resolvers"}
        with monkeypatch.context() as patch, pytest.raises(saeml.SaedbError, match="refused"):
            patch.setenv("HF_TOKEN", "hf_other")
            saeml.open(HUB_URL)


def test_open_filesystem_http_sets_only_read_timeout():
    timeout = open_filesystem("http://127.0.0.1/store")[0].client_kwargs["timeout"]
    assert timeout.total is None and timeout.sock_read
