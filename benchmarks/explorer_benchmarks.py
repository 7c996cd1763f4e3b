"""Times the explorer's start-up, pages and panels on a store of 300 million activations.

A worker caches its latest results, so a repeated request would time only that cache. Each page is
therefore visited in three variants, with different features, words and sentences: to warm up the
workers, to time each panel, and to time the whole page.
"""

import html
import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import query_benchmarks
from harness import SAEDB, print_header, print_row, time_call

TARGET_SECONDS = 0.3  # for every panel except `SCAN_PANELS`
# These panels scan every activation of many sentences, and show a progress bar.
SCAN_PANELS = {
    *("cooccurrences", "similar", "overlap", "differences", "shared", "pairs"),
    *("findings", "candidates", "effect", "focus", "focused-features", "ranked-texts"),
}
_OPENER = build_opener(ProxyHandler({}))


def fetch_text(url):
    with _OPENER.open(url) as response:
        return response.read().decode()


def load_panel(url):
    """Return the number of progress messages."""
    *progress_lines, last_line = fetch_text(url).splitlines()
    assert 'class="error"' not in (markup := json.loads(last_line)["html"]), markup
    return len(progress_lines)


@contextmanager
def run_explorer(store):
    """Start the server, and yield its base URL once the home page and its panels have loaded."""
    command = [SAEDB, "explore", store.path, "--no-browser", "--read-only"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            base_url = process.stdout.readline().split()[-1].decode()
            load_page(base_url, "")
            yield base_url
        finally:
            process.send_signal(signal.SIGINT)


def fetch_panel_urls(base_url, page_path):
    """Fetch a page, and return the URL of each panel that it loads automatically, by slot ID."""
    pattern = r'id="([^"]*)" data-source="([^"]*)"(?! data-on-demand)'
    slots = re.findall(pattern, fetch_text(base_url + page_path))
    urls = {slot_id: base_url + html.unescape(path) for slot_id, path in slots}
    for name, value in parse_qsl(urlsplit(page_path).query):  # as the browser adds a table's state
        if match := re.fullmatch(r"(.+)\.(sort|page)", name):
            separator = "&" if "?" in urls[match[1]] else "?"
            urls[match[1]] += separator + urlencode({f"table_{match[2]}": value})
    return urls


def load_page(base_url, page_path):
    """Load a page and its panels except `SCAN_PANELS`, over six connections as a browser does."""
    panel_urls = fetch_panel_urls(base_url, page_path)
    urls = [url for slot_id, url in panel_urls.items() if slot_id not in SCAN_PANELS]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(load_panel, urls))


def build_page_paths(store, variant):
    """Return each page's path by title. Saves a feature set, if the store lacks it."""
    features = [row["feature"] for row in store.features().rows()[2000 + 20 * variant :][:20]]
    ((word,),) = store.sql(
        "SELECT lower(trim(token)) AS word FROM tokens "
        "WHERE regexp_full_match(token, ' [a-z]{6,}') GROUP BY word HAVING count(*) <= 700 "
        f"ORDER BY count(*) DESC, word LIMIT 1 OFFSET {variant}"
    ).fetchall()
    if (set_name := f"explored-{variant}") not in [row["name"] for row in store.sets()]:
        store.save_set(set_name, features[10:])
    sentence_id, where = 120 + 10 * variant, f"item <> {variant}"
    segments = {"left_segment": "instruction", "right_segment": "heading", "where": where}
    pages = {
        "Home": ("", {}),
        "Home, filtered": ("", {"where": where}),
        "Search for a word": ("", {"q": word}),
        "Features": ("features", {}),
        "Features, sorted, page 40": (
            "features",
            {"features.sort": "desc:max", "features.page": 40 + variant},
        ),
        "Feature": ("feature", {"feature": features[0]}),
        "Feature, by band": ("feature", {"feature": features[1], "bands": 1}),
        "Feature, filtered": (
            "feature",
            {"feature": features[2], "where": f"side = 0 AND {where}"},
        ),
        "Feature, with a target": ("feature", {"feature": features[3], "target": "side"}),
        "Set": ("set", {"only": set_name}),
        "Sentence": ("sentence", {"sentence": sentence_id}),
        "Token": ("sentence", {"sentence": sentence_id + 1, "position": 40}),
        "Pair": ("sentence", {"sentence": sentence_id + 2, "beside": sentence_id + 3}),
        "Compare, suggestions": ("compare", {"where": f"{where} AND true"}),
        "Compare, conditions": ("compare", query_benchmarks.SIDES | {"on": "item", "where": where}),
        "Compare, a target": ("compare", {"mode": "target", "target": "side", "where": where}),
        "Compare, segments": ("compare", {"mode": "segments", **segments}),
        "Segments": ("segments", {"by": "script", "where": where}),
        "SQL": ("sql", {"q": f"FROM activations WHERE feature = {features[4]}"}),
    }
    return {title: f"{route}?{urlencode(query)}" for title, (route, query) in pages.items()}


def print_latency(title, panel_name, seconds, verdict=None):
    verdict = verdict or ("yes" if seconds <= TARGET_SECONDS else "no")
    print_row(title, panel_name, f"{1000 * seconds:,.0f}", verdict)


def measure_pages(store):
    variants = [build_page_paths(store, variant) for variant in range(3)]
    start = time.perf_counter()
    with run_explorer(store) as base_url:
        print_header("Explorer", "Seconds", "Target")
        print_row("From the command to a full home page", f"{time.perf_counter() - start:.2f}", 2)
        print_header("Page", "Panel", "Milliseconds", f"Within {TARGET_SECONDS} s")
        for title in variants[0]:
            warm_up_path, panels_path, page_path = (paths[title] for paths in variants)
            load_page(base_url, warm_up_path)
            for slot_id, url in fetch_panel_urls(base_url, panels_path).items():
                seconds, progress_count = time_call(partial(load_panel, url))
                verdict = f"a scan, with {progress_count} progress updates"
                print_latency(title, slot_id, seconds, verdict if slot_id in SCAN_PANELS else None)
            seconds, _ = time_call(partial(load_page, base_url, page_path))
            print_latency(title, "**all but the scans**", seconds)


def benchmark_explorer(options):
    measure_pages(query_benchmarks.open_scaled_store(300, options)[0])
