"""`hf:` datasets, from local directories and from a mock Hub on 127.0.0.1."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest

from saeml import SaedbError
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources

README = """---
dataset_info:
  features: [{name: text, dtype: string}]
  splits: [{name: train, num_examples: 20}]
---
"""


@pytest.fixture
def dataset_directory(tmp_path):
    lines = "\n".join(json.dumps({"text": f"Row {number}."}) for number in range(1, 21))
    (directory := tmp_path / "corpus").mkdir()
    (directory / "train.jsonl.zst").write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))
    (directory / "README.md").write_text(README)
    return directory


@pytest.mark.parametrize(
    ("suffix", "name", "lines"),
    [
        ("", "corpus", range(1, 21)),
        (":train[:10]", "corpus:train", range(1, 11)),
        (":default:train[5:50%]", "corpus:default:train[5:]", range(6, 11)),
        (":train[-2:]", "corpus:train[18:]", range(19, 21)),
    ],
)
def test_open_compressed_dataset_slice_gives_rows(dataset_directory, suffix, name, lines):
    (source,) = open_sources([f"hf:{dataset_directory}{suffix}"], ReadOptions())
    assert source.name == name
    rows = [(row.line, row.get("text")) for row in source.iter_rows()]
    assert rows == [(line, f"Row {line}.") for line in lines]


def test_open_dataset_any_spelling_is_one_source(dataset_directory):
    specs = [f"hf:{dataset_directory}{suffix}" for suffix in ("", ":train", ":default:train")]
    (source,) = open_sources(specs, ReadOptions())
    assert source.use_stored_alias({"corpus:train"}).name == "corpus:train"
    assert source.use_stored_alias({"corpus:test"}).name == "corpus"
    with pytest.raises(SaedbError, match="are the same source"):
        list(open_sources([specs[0], f"{specs[1]}[:3]"], ReadOptions()))


def test_open_forbidden_revision_requests_it_and_names_token(monkeypatch):
    import datasets.config

    paths = []

    class ForbiddenHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            self.send_error(403)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), ForbiddenHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(
            datasets.config, "HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        try:
            with pytest.raises(SaedbError, match=r"refused access.*HTTP 403.*token"):
                list(open_sources(["hf:owner/corpus@v2:test"], ReadOptions()))
        finally:
            server.shutdown()
    assert paths[0] == "/datasets/owner/corpus/resolve/v2/README.md"
