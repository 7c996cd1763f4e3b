"""The store, the server and the browser that the explorer's page tests share."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import saeml
from browser import launch_playwright_browser
from explorer_pages import ARABIC, HTML_INJECTION, VIEWPORT, WriterProcess, attach_page
from file_server import serve_directory
from labelled_stores import VOTE, create_labelled_store


@pytest.fixture(scope="package")
def store(docs_directory, tmp_path_factory):
    path = shutil.copytree(
        docs_directory / "study.saedb", tmp_path_factory.mktemp("explored") / "a b"
    )
    store = saeml.ingest(
        path, docs_directory / "sentences.csv", sae=docs_directory / "my-other-sae"
    )
    store.lens(sae="my-sae")
    rows = [
        {
            "text": text,
            "language": HTML_INJECTION,
            "segments": [{"segment": "<b>", "start": 0, "stop": 5}],
        }
        for text in (HTML_INJECTION, ARABIC)
    ]
    # Two tokens per character, as a byte-level tokenizer produces.
    tokens = [
        [
            {"token": "<b>", "start": index // 2, "stop": index // 2 + 1}
            for index in range(2 * len(text))
        ]
        for text in (HTML_INJECTION, ARABIC)
    ]
    values = [(1 + np.arange(len(row_tokens))[:, None] % 2) * [1, 2, 0, 1] for row_tokens in tokens]
    for matrix in values:
        matrix[10:, 3] = 0  # feature 3 is active only in the segment
    store.append(rows, values, tokens=tokens, sae="<b>odd", model="zz")
    store.label(1, HTML_INJECTION, sae="<b>odd")
    return store


@pytest.fixture(scope="package")
def feature(store):
    return store.features(sae="my-sae", limit=1).rows()[0]["feature"]


@pytest.fixture(scope="package")
def explorer(store):
    with store.explore(browser=False, say=str) as explorer:
        yield explorer


@pytest.fixture(scope="package")
def labelled_store(tmp_path_factory):
    """Labelled texts in pairs (`item`, `side`), with the segments "opening" and "ending".

    The SAEs "base" and "tuned" have the same width, and differ in the feature `VOTE`. "narrow" has
    the first 8 features in reverse. Each is of another model.
    """
    directory = tmp_path_factory.mktemp("labelled")
    _, rows, tokens, matrices = create_labelled_store(directory / "source")
    for index, (row, words) in enumerate(zip(rows, tokens, strict=True)):
        text, opening_length = row["text"], len(" ".join(words[:2]))
        segments = [
            {"segment": "opening", "start": 0, "stop": opening_length},
            {"segment": "ending", "start": opening_length + 1, "stop": len(text)},
        ]
        rows[index] = row | {
            "item": index // 6 * 3 + index % 3,  # both texts of a pair have the same topic
            "side": "ab"[index // 3 % 2],
            "script": "Jpan" if index == 0 else "Latn",
            "segments": segments,
        }
    store = saeml.create(directory / "store")
    for layer, (sae, columns) in enumerate(
        {"base": slice(None), "tuned": slice(None), "narrow": slice(7, None, -1)}.items()
    ):
        values = [matrix[:, columns].copy() for matrix in matrices]
        for matrix in values if sae == "tuned" else []:
            matrix[:, VOTE] = 0
        store.append(rows, values, tokens=tokens, sae=sae, model=f"{sae}-model", layer=layer)
    return store


@pytest.fixture(scope="package")
def labelled_explorer(labelled_store):
    with labelled_store.explore(browser=False, say=str) as explorer:
        yield explorer


@pytest.fixture(scope="package")
def writer():
    writer = WriterProcess()
    with writer.process:
        yield writer


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=60_000)
    with launch_playwright_browser() as browser:
        yield browser


@pytest.fixture(scope="package")
def shared_page(browser):
    # A low resolution makes software rendering cheaper, and does not change the layout.
    page = browser.new_context(viewport=VIEWPORT, device_scale_factor=0.25).new_page()
    page.set_default_timeout(30_000)
    return page


@pytest.fixture
def page(shared_page, explorer):
    with attach_page(shared_page, explorer, "my-sae") as page:
        yield page


@pytest.fixture
def labelled_page(shared_page, labelled_explorer):
    with attach_page(shared_page, labelled_explorer, "base") as page:
        yield page


@pytest.fixture
def remote_page(shared_page, labelled_store):
    """A page on `labelled_store`, which is read in place from a file server."""
    with (
        serve_directory(labelled_store.path) as server,
        saeml.open(server.url).explore(browser=False, say=str) as explorer,
        attach_page(shared_page, explorer, "base") as page,
    ):
        yield page
