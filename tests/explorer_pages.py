"""Helpers for the tests that drive the explorer in a browser."""

import json
import shlex
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from saeml.explorer.worker_main import PanelRequest, render_response
from saeml_query.render.tables import format_value

HTML_INJECTION = "<img src=x onerror=alert(1)><b>'\"{{ 7*7 }}</textarea>"
ARABIC = "مرحبا بالعالم"
VIEWPORT = {"width": 1200, "height": 4000}  # all panels load
_PENDING = "[aria-busy], .slot:not([data-loaded], [hidden], [data-on-demand])"


class WriterProcess:
    """A second process, which calls methods of `Store`."""

    _SCRIPT = """if True:
        import json, os, sys, saeml
        os.fsync = lambda descriptor: None
        for line in sys.stdin:
            path, method, kwargs = json.loads(line)
            getattr(saeml.open(path), method)(**kwargs)
            print("committed", flush=True)
    """

    def __init__(self):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self.process = subprocess.Popen([sys.executable, "-c", self._SCRIPT], text=True, **pipes)

    def start_call(self, store, method, **kwargs):
        print(json.dumps([str(store.path), method, kwargs]), file=self.process.stdin, flush=True)

    def wait_for_commit(self):
        assert self.process.stdout.readline() == "committed\n"

    def call(self, store, method, **kwargs):
        self.start_call(store, method, **kwargs)
        self.wait_for_commit()


def render_panel(store, name, **params):
    """Return the panel's response as a worker renders it, without starting a server."""
    params = {key: str(value) for key, value in params.items()}
    return render_response(store.confined, PanelRequest(name, params, True, store.path))


@contextmanager
def attach_page(shared_page, explorer, sae):
    """Adds `open_page`. Fails on a console error, or on a request outside the explorer's URL."""
    errors = []

    def check_request(request):
        if not request.url.startswith(explorer.address):
            errors.append(request.url)

    def check_message(message):
        # Chromium logs this when a page with an autofocus control keeps the user's focus.
        if not message.text.startswith("Autofocus processing was blocked"):
            errors.append(message.text)

    def open_page(name, **params):
        shared_page.goto(f"{explorer.address}{name}?{urlencode({'sae': sae} | params)}")
        wait_until_loaded(shared_page)

    shared_page.open_page, shared_page.errors = open_page, errors
    listeners = {
        "console": check_message,
        "pageerror": lambda error: errors.append(error),
        "request": check_request,
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    yield shared_page
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    shared_page.unroute_all(behavior="ignoreErrors")
    shared_page.set_viewport_size(VIEWPORT)
    if shared_page.url.startswith(explorer.address):
        shared_page.evaluate("sessionStorage.clear()")  # the drafts
        shared_page.goto("about:blank")  # stops the polling, since the server may stop next
    assert not errors, errors


def wait_until_loaded(page):
    # `wait_for_function` evaluates a string, which the page's CSP forbids, and `expect` backs off.
    page.evaluate(
        """async (selector) => {
            const deadline = performance.now() + 90_000;
            for (let element; (element = document.querySelector(selector)); ) {
                if (performance.now() > deadline) throw new Error(element.outerHTML.slice(0, 300));
                await new Promise((resolve) => setTimeout(resolve, 20));
            }
        }""",
        _PENDING,
    )


def get_url_params(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def go_back(page):
    page.go_back()
    wait_until_loaded(page)


def select_option(page, selector, value):
    page.select_option(selector, value)
    wait_until_loaded(page)


def download_csv(page, slot):
    with page.expect_download() as download:
        page.click(f"#{slot} .table-footer >> text=CSV")
    return download.value.path().read_text()


def list_ids(page, slot):
    texts = page.locator(f"#{slot} .id").all_inner_texts()
    return [int(text.split()[0].strip("#")) for text in texts]


def read_labels(store, feature, sae="my-sae"):
    sql = "SELECT source, label FROM labels WHERE sae = ? AND feature = ?"
    return dict(store.refresh().sql(sql, [sae, feature]).fetchall())


def read_members(store, name):
    sql = "SELECT feature FROM feature_sets WHERE name = ? ORDER BY 1"
    return [feature for (feature,) in store.refresh().sql(sql, [name]).fetchall()]


def send_key(page, key, selector=None):
    page.press(selector, key) if selector else page.keyboard.press(key)
    wait_until_loaded(page)


def click(page, selector):
    page.locator(selector).first.click()
    wait_until_loaded(page)


@contextmanager
def delay_responses(page, pattern):
    """Hold the requests whose URL matches `pattern` until the block ends. Yields their routes."""
    routes, is_released = [], False
    page.route(pattern, lambda route: route.continue_() if is_released else routes.append(route))
    yield routes
    is_released = True
    for route in routes:
        route.continue_()
    wait_until_loaded(page)
    page.unroute(pattern)


def run_panel_command(page, run_cli, slot):
    """Return the rows of the first command that the slot displays."""
    commands = page.locator(f"#{slot} > .snippets pre").first.text_content()
    _, *arguments = shlex.split(commands.split("\nsaedb ")[0])
    return json.loads(run_cli(*arguments, "--format", "json"))


def assert_panels_match_cli(page, run_cli, *slot_ids, allows_errors=False):
    """Assert that each slot's numbers equal its command's, in the URL's order and on its page."""
    assert allows_errors or page.locator(".error:not(.neutral)").all_inner_texts() == []
    for slot in slot_ids:
        rows = run_panel_command(page, run_cli, slot)
        if order := get_url_params(page).get(f"{slot}.sort"):
            direction, key = order.split(":")
            ranked = [row for row in rows if row[key] is not None]
            ranked.sort(key=lambda row: row[key], reverse=direction == "desc")
            rows = ranked + [row for row in rows if row[key] is None]
        row_range = "".join(page.locator(f"#{slot} .row-range").all_text_contents())
        if "–" in row_range:
            rows = rows[int(row_range.partition("–")[0].replace(",", "")) - 1 :]
        cells = page.locator(f"#{slot} [data-column]").evaluate_all(
            "cells => cells.map(cell => [cell.dataset.column, cell.textContent])"
        )
        assert cells, slot
        for name in dict(cells):
            cell_texts = [text.replace(",", "") for column, text in cells if column == name]
            display_values = {"NULL": "–", "True": "yes", "False": "no"}
            # JSON formats float32 values and integral floats differently from the page.
            for text, row in zip(cell_texts, rows, strict=False):
                if text != display_values.get(format_value(row[name]), format_value(row[name])):
                    assert float(text) == pytest.approx(row[name], rel=1e-3), (slot, name)
            assert len(rows) >= len(cell_texts)
