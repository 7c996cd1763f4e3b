"""Runs every query as a command on stores that are each extreme along one axis.

A query passes if its peak RSS is at most `SAEDB_MEMORY_LIMIT` plus 300 MB, and it either answers
or is refused with a memory estimate.
"""

import os
import shlex
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from harness import SAEDB, WORK_DIRECTORY, print_header, print_row, run_measured_process
from saeml.cli.query import query_group
from synthetic_stores import append_batches, build_batch, create_staged_store

ALLOWANCE_MB = 300
_TEXTS_PER_BATCH = 1_000_000


class Shape(NamedTuple):
    title: str
    text_count: int
    text_length: int = 10
    l0: int = 10
    width: int = 16_384
    group_count: int = 4
    first_text_length: int | None = None
    removed_where: str | None = None


SHAPES = {
    "sentences": Shape("10 million sentences", 10_000_000, text_length=2, l0=1),
    "features": Shape("A million features", 20_000, width=2**20),
    "groups": Shape("1,000 groups", 40_000, width=65_536, group_count=1_000),
    "text": Shape("A million-token text", 400, l0=5, first_text_length=1_000_000),
    "removals": Shape("Half of a million removed", 10**6, 2, 1, removed_where="sentence % 2 = 1"),
}

_SIDES = "--sae a --left 'side = 0' --right 'side = 1'"
QUERIES = [
    "features --sae a",
    "features --sae a --by topic --limit 5",
    "features --sae a --by topic --sort specificity --limit 5",
    "find w0007 --sae a",
    "find w0 --regex --sae a",
    "token 0 --sae a --limit 3",
    "focus --sae a --segment heading",
    "tf --sae a",
    "hf --sae a --by topic --count",
    "top 7 --sae a",
    "top 7 --sae a --where 'side = 0'",
    "excerpts 3 5 7 --sae a",
    "histogram 7 --sae a",
    "split 7 --sae a --by topic",
    "split 7 --sae a --by token",
    "logits 7 --sae a",
    "neighbours 7 --sae a",
    "cooccur 7 --sae a",
    "cooccur --sae a --min-count 2 --limit 1000",
    "match a b",
    f"diff {_SIDES}",
    "diff --sae a --by topic --limit 1",
    "correlate --sae a --target score",
    "probe --sae a --target side",
    f"jaccard {_SIDES} --on item --pool any",
    f"shared {_SIDES} --on item",
    "rank --sae a --feature 3 --feature 7 --limit 20",
    "similar 0 --sae a",
    "containing w0007",
    "show 0 --sae a",
]


def build_matrix(token_count, l0, width, rng):
    """Return rows of `l0` features, one from each of `l0` equal ranges, so that they are sorted."""
    stride = width // l0
    features = stride * np.arange(l0) + rng.integers(stride, size=(token_count, l0))
    values, indptr = 0.5 + rng.random(features.size, np.float32), l0 * np.arange(token_count + 1)
    return csr_array((values, features.ravel(), indptr), shape=(token_count, width))


def generate_batches(shape):
    rng = np.random.default_rng(0)
    for start in range(0, shape.text_count, _TEXTS_PER_BATCH):
        ids = np.arange(start, min(start + _TEXTS_PER_BATCH, shape.text_count))
        lengths = np.where(ids, shape.text_length, shape.first_text_length or shape.text_length)
        columns = {
            "item": ids // 4 * 2 + ids % 2,  # a pair has one parity, so removals keep pairs whole
            "side": ids // 2 % 2,
            "topic": ids // 4 % shape.group_count,
            "score": rng.random(len(ids)).round(2),
        }
        matrices = {name: build_matrix(lengths.sum(), shape.l0, shape.width, rng) for name in "ab"}
        yield build_batch(ids, lengths, columns, matrices, rng, with_segments=True)


def get_store_path(axis):
    """Return the path of the cached store of `axis`, after building it if it is missing."""
    if not (path := WORK_DIRECTORY / f"memory-{axis}.saedb").exists():
        with create_staged_store(path) as store:
            append_batches(store, generate_batches(SHAPES[axis]))
            if where := SHAPES[axis].removed_where:
                store.remove(where=where)
    return path


def measure_command(arguments, limit_mb):
    """Return a table cell, and whether the command passes."""
    seconds, peak_mb, error = run_measured_process(SAEDB, *arguments)
    is_refused = bool(error) and "of memory, but the limit is" in error
    cell = f"{peak_mb:,.0f} MB, {seconds:.1f} s{', refused' if is_refused else ''}"
    if error and not is_refused:
        return f"**{cell}, failed: {error.strip().splitlines()[-1][:80]}**", False
    return (cell, True) if peak_mb <= limit_mb + ALLOWANCE_MB else (f"**{cell}**", False)


def benchmark_memory(options):
    missing_names = set(query_group.commands) - {query.split()[0] for query in QUERIES}
    assert not missing_names, f"QUERIES lacks {missing_names}"
    axes, limit_mb = options.axis or list(SHAPES), options.memory_limit
    paths, failure_count = list(map(get_store_path, axes)), 0
    os.environ["SAEDB_MEMORY_LIMIT"] = f"{limit_mb}MB"
    title = f"Peak RSS, against {limit_mb:,} + {ALLOWANCE_MB} MB"
    print_header(title, *(SHAPES[axis].title for axis in axes))
    commands = {query: (["query"], *shlex.split(query)) for query in QUERIES}
    sql = "SELECT segment, avg(value) FROM activations GROUP BY segment"
    commands |= {"info": ([], "info"), "sql, a full scan": ([], "sql", sql)}
    for label, (group, name, *arguments) in commands.items():
        if options.query and name not in options.query:
            continue
        runs = [measure_command([*group, name, path, *arguments], limit_mb) for path in paths]
        print_row(f"`{label}`", *(cell for cell, _ in runs))
        failure_count += sum(not has_passed for _, has_passed in runs)
    del os.environ["SAEDB_MEMORY_LIMIT"]
    print(f"\n{failure_count} over the limit or failed, in bold.")
