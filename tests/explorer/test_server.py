"""The explorer server's authorization, sandboxing, resource limits and shutdown."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

import saeml
from file_server import serve_directory
from saeml.explorer.worker_pool import WorkerPool
from saeml_schema.progress import create_progress_bar, set_progress_callback

LABEL_EDIT = {"sae": "L1", "feature": 9, "label": "nine"}


@pytest.fixture(scope="module")
def store(reference_store, tmp_path_factory):
    return saeml.open(
        shutil.copytree(reference_store.store.path, tmp_path_factory.mktemp("served") / "s")
    )


@pytest.fixture(scope="module")
def explorer(store):
    with store.explore(browser=False, say=str) as explorer:
        yield explorer


def create_client(base_url):
    return httpx.Client(base_url=base_url, timeout=120, trust_env=False)


@pytest.fixture
def client(explorer):
    with create_client(explorer.address) as client:
        yield client


def fetch_panel(client, name, **params):
    return json.loads(client.get(f"panel/{name}", params=params).text.splitlines()[-1])["html"]


def get_origin_header(explorer):
    return {"Origin": f"http://127.0.0.1:{explorer.port}"}


def test_request_without_token_is_forbidden(client, explorer):
    root, token = get_origin_header(explorer)["Origin"], urlsplit(explorer.address).path.strip("/")
    for path in ("/", "/status", "/panel/saes", "/static/slots.js", f"/{token[:-1]}/", "/é/"):
        response = client.get(root + path)
        assert response.status_code == 403 and token not in response.text
    response = client.get("")
    assert response.status_code == 200 and "set-cookie" not in response.headers
    assert "default-src 'none'" in (policy := response.headers["content-security-policy"])
    assert "unsafe" not in policy and response.headers["referrer-policy"] == "same-origin"


def test_server_binds_loopback_and_rejects_other_hosts(client, explorer):
    listen_addresses = [
        sock.laddr for sock in psutil.Process().net_connections() if sock.status == "LISTEN"
    ]
    assert [ip for ip, port in listen_addresses if port == explorer.port] == ["127.0.0.1"]
    for host, status in (("localhost:9", 200), ("other.test", 403), ("localhost.other.test", 403)):
        assert client.get("", headers={"Host": host}).status_code == status


def test_edit_cross_origin_or_invalid_is_rejected(client, explorer, store):
    for headers in ({}, {"Origin": "null"}, {"Origin": f"http://127.0.0.1:{explorer.port + 1}"}):
        assert client.post("edit", json=LABEL_EDIT, headers=headers).status_code == 403
    assert client.get("edit", params=LABEL_EDIT).status_code == 404
    for invalid_fields in (
        {"feature": 40},
        {"sae": "none"},
        {"feature": "9"},
        {"label": "x" * 30_000},
    ):
        assert client.post(
            "edit", json=LABEL_EDIT | invalid_fields, headers=get_origin_header(explorer)
        ).json()["error"]
    assert not len(store.refresh().sql("FROM labels"))
    reply = client.post("edit", json=LABEL_EDIT, headers=get_origin_header(explorer)).json()
    assert reply["commit"] == client.get("status").json()["commit"]
    assert store.refresh().sql("SELECT feature, label FROM labels").fetchall() == [(9, "nine")]


def test_panels_with_writing_sql_are_rejected(client, store):
    target = store.path / "written.csv"
    write_query = f"WITH w AS (COPY (SELECT 1) TO '{target}') SELECT 1 FROM w"
    params = dict.fromkeys(["where", "left", "right"], f"1 IN ({write_query})")
    params |= {"q": write_query, "on": "item", "other": "L2", "segment": "heading"}
    params |= {"target": "script", "left_sae": "L1", "right_sae": "L2", "only": "set"}
    panel_names = (
        "saes sentences feature_search features statistics examples top_tokens split cooccurrences "
        "best_match similar overlap differences shared pairs focus prompts sql_result questions "
        "findings effect matches ranked_texts focused_features"
    )
    for name in panel_names.split():
        assert "Only read-only SQL is allowed" in fetch_panel(client, name, **params), name
    assert not target.exists()


def test_query_over_time_limit_is_stopped(store):
    with (
        store.explore(browser=False, time_limit=3, say=str) as explorer,
        create_client(explorer.address) as client,
    ):
        sql = "SELECT sum(hash(range)) FROM range(10_000_000_000_000)"
        html = fetch_panel(client, "sql_result", q=sql)
        assert "Stopped after 3 seconds" in html and "a higher time limit" in html
        # On a loaded machine, a cold worker's first query can exceed the time limit too.
        assert any(">42<" in fetch_panel(client, "sql_result", q="SELECT 42") for _ in range(5))


def test_query_over_memory_limit_is_stopped(store):
    # With the default time limit, the query cannot time out before it has allocated the memory.
    with (
        store.explore(browser=False, memory_limit=0.5, say=str) as explorer,
        create_client(explorer.address) as client,
    ):
        html = fetch_panel(client, "sql_result", q="SELECT repeat('x', 900_000_000)")
        assert re.search("Stopped at 0.5 GB|Out of Memory", html)
        assert ">42<" in fetch_panel(client, "sql_result", q="SELECT 42")


def test_panel_over_response_limit_in_bytes_is_rejected(client):
    # 12 million characters, each of which is a 6-byte escape in the JSON response.
    sql = f"SELECT {', '.join(['text'] * 60)} FROM range(200), (SELECT repeat('ж', 1000) AS text)"
    is_rejected = "exceeds 64 MiB" in fetch_panel(client, "sql_result", q=sql)
    assert is_rejected  # a separate variable keeps pytest from printing the response


def test_page_with_invalid_url_returns_404_with_reason(client):
    for url, expected in {
        "nothing": "no such page",
        "feature?feature=40": "L1 has 0 to 39",
        "feature?feature=x": "must be an integer",
        "sentence?sentence=1&position=1.5": "must be an integer",
        "?sae=none": "Available: L1, L2",
    }.items():
        response = client.get(url)
        assert response.status_code == 404 and expected in response.text
    assert "Unknown sentence 999" in fetch_panel(client, "heatmap", sentence=999)
    assert "The filter" in fetch_panel(client, "features", where="false")


def test_explore_remote_store_is_read_only_with_on_demand_panels(reference_store, monkeypatch):
    monkeypatch.setattr(WorkerPool, "start_min_workers", lambda _: None)  # no panel is requested
    with (
        serve_directory(reference_store.store.path) as server,
        saeml.open(server.url).explore(browser=False, say=str) as explorer,
        create_client(explorer.address) as client,
    ):
        assert "read-only" in client.get("").text
        assert client.get("feature").text.count("data-on-demand") == 3
        assert "data-on-demand" not in client.get("features").text
        assert "data-on-demand" in client.get("features", params={"where": "item > 1"}).text
        response = client.post("edit", json=LABEL_EDIT, headers=get_origin_header(explorer))
        assert response.status_code == 403


def test_progress_bar_with_callback_reports_percentages(capfd):
    percentages = []
    set_progress_callback(percentages.append)
    try:
        with create_progress_bar(None, "chunk", 4) as bar:
            bar.mininterval = 0
            for _ in range(4):
                bar.update()
            assert percentages == [0, 25, 50, 75, 100]
    finally:
        set_progress_callback(None)
    assert capfd.readouterr().err == ""


def test_explore_port_in_use_raises_with_port(store, explorer):
    with pytest.raises(saeml.SaedbError, match=f"Cannot listen on port {explorer.port}"):
        store.explore(port=explorer.port, browser=False)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_explore_command_on_signal_removes_workers_and_files(tmp_path, signal_name):
    saeml.create(tmp_path / "empty")
    (temp_directory := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "saeml", "explore", tmp_path / "empty", "--no-browser"]
    with subprocess.Popen(
        [*command, "--read-only"],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temp_directory)},
        text=True,
        # A shell's background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            with create_client(process.stdout.readline().split()[-1]) as client:
                assert "is empty" in (text := client.get("").text) and "read-only" in text
                assert "sentences" in fetch_panel(client, "table_schemas")
            workers = psutil.Process(process.pid).children()
        finally:
            process.send_signal(signal.Signals[signal_name])
    assert process.returncode == 0 and not list(temp_directory.iterdir())
    assert workers and not any(worker.is_running() for worker in workers)
