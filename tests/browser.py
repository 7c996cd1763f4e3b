"""Runs headless Chromium, with its background networking disabled."""

import html
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

OFFLINE_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
DUMP_DOM_FLAGS = f"--headless {OFFLINE_FLAGS} --allow-file-access-from-files --dump-dom"


def find_chromium():
    return (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    )


@contextmanager
def launch_playwright_browser():
    """Exit before other tests run, since Playwright runs an event loop in this thread."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_chromium(), args=OFFLINE_FLAGS.split()
        )


def evaluate_javascript(html_path, expression):
    """Load `html_path` and return the value of `expression`, in which `page` is the document."""
    # The page's CSP forbids scripts, so the expression runs in a parent frame.
    (harness := html_path.with_name("harness.html")).write_text(
        f'<meta charset="utf-8"><iframe src="{html_path.name}" width="1200" height="900"></iframe>'
        "<pre></pre><script>onload = () => { const page = frames[0].document; "
        f"document.querySelector('pre').textContent = JSON.stringify({expression}) }}</script>"
    )
    command = [
        find_chromium(),
        *DUMP_DOM_FLAGS.split(),
        f"--user-data-dir={html_path.with_name('profile')}",
        harness.as_uri(),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.S)[1]))
