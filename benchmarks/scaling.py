"""Measures how latency scales with the numbers of shards, SAEs and activations in a store."""

import itertools
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

import saeml
from harness import SAEDB, WORK_DIRECTORY, measure_process, print_header, print_row, time_call
from saeml_schema.format import csr_block
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.write import tiered_compaction
from saeml_schema.write.batch import TOKEN_SCHEMA, Batch
from saeml_schema.write.writer import open_writer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from file_server import serve_directory

_SMALL_WIDTH = 512
_SENTENCE_LENGTH = 16  # in tokens of 8 characters each
_SHARDS_PER_COMMIT = 100
_CONSTANT_COLUMNS = {"language": "en", "script": "Latn", "source": "repeated"}


def disable_compaction():
    """Keep small parts separate, to simulate the full-size parts of a much larger store."""
    return patch.object(tiered_compaction, "find_full_tier", lambda tree: [])


def build_random_batch(first_id, count, saes):
    """Return `count` sentences of 16 tokens, each with about 10 of 512 features active."""
    rng, n_tokens = np.random.default_rng(first_id), count * _SENTENCE_LENGTH
    sentence_ids = range(first_id, first_id + count)
    texts = {
        "_key": [f"{sentence_id:024x}-1" for sentence_id in sentence_ids],
        "text": [f"{sentence_id:07d} " * _SENTENCE_LENGTH for sentence_id in sentence_ids],
        "language": ["en"] * count,
        "script": ["Latn"] * count,
        "source": ["random"] * count,
        "line": [sentence_id + 1 for sentence_id in sentence_ids],
    }
    starts = np.tile(8 * np.arange(_SENTENCE_LENGTH), count)
    words = [f"{sentence_id:07d} " for sentence_id in sentence_ids for _ in range(_SENTENCE_LENGTH)]
    tokens = pa.table([starts, words, starts, starts + 8, [False] * n_tokens], schema=TOKEN_SCHEMA)
    shape = n_tokens, _SMALL_WIDTH
    values = {
        sae.name: csr_array(rng.random(shape, "f4") * (rng.random(shape) < 0.02)) for sae in saes
    }
    lengths = np.full(count, _SENTENCE_LENGTH)
    spans = SPAN_SCHEMA.empty_table()
    return Batch(pa.table(texts), spans, Model("unknown"), lengths, tokens, saes, values)


def get_or_create_store(name, fill):
    """Return the path of the store `name`, creating it with `fill(writer)` if it is missing."""
    if not (path := WORK_DIRECTORY / name).exists():
        shutil.rmtree(temp_path := WORK_DIRECTORY / f"unfinished-{name}", ignore_errors=True)
        with open_writer(temp_path, create=True) as writer:
            fill(writer)
        temp_path.rename(path)
    return path


def create_many_part_store(n_shards, n_saes=1, shard_size=4):
    """Return a store with `n_shards` shards of `shard_size` sentences for each SAE."""
    saes = [
        Sae(f"sae-{layer}", "unknown", layer, "unknown", _SMALL_WIDTH) for layer in range(n_saes)
    ]

    def fill(writer):
        for first_shard in range(0, n_shards, _SHARDS_PER_COMMIT):
            stop_shard = min(first_shard + _SHARDS_PER_COMMIT, n_shards)
            first_ids = range(first_shard * shard_size, stop_shard * shard_size, shard_size)
            batches = (
                (build_random_batch(first_id, shard_size, saes), first_id + np.arange(shard_size))
                for first_id in first_ids
            )
            writer.commit_appends([writer.prepare_append(batch, ids) for batch, ids in batches])

    with disable_compaction():
        return get_or_create_store(f"{n_shards}-shards-{n_saes}-saes", fill)


def build_operations(path, feature=7):
    """Return the operations to time, by name. Each reopens the store, as a command does."""
    open_store, counter = partial(saeml.open, path), itertools.count()
    (sae, *_) = open_store().sql("SELECT sae, model, layer, hook, width FROM saes LIMIT 1").rows()
    sae_option = {"sae": sae["sae"]}

    def append():
        values = np.zeros((1, sae["width"]))
        values[0, 0] = 1e-3
        metadata = {name: sae[name] for name in ("sae", "model", "layer", "hook")}
        open_store().append([f"appended {os.getpid()} {next(counter)}"], [values], **metadata)

    return {
        "open": open_store,
        "`info`": lambda: (open_store().overview(), open_store().info().rows()),
        "`top`": lambda: open_store().top(feature, **sae_option).rows(),
        "`show`": lambda: open_store().show(123, **sae_option).rows(),
        "`features`": lambda: open_store().features(**sae_option).numpy(),
        "SQL by sentence": lambda: (
            open_store()
            .sql("FROM activations WHERE sentence = 123 AND sae = ?", [sae["sae"]])
            .numpy()
        ),
        "one `append`": append,
    }


def compare_stores(title, paths):
    print_header(title, *(f"{name}, ms" for name in paths), "Ratio")
    store_operations = [build_operations(path) for path in paths.values()]
    with disable_compaction():
        for name in store_operations[0]:
            durations = [time_call(operations[name], 5)[0] for operations in store_operations]
            milliseconds = [f"{1000 * seconds:.1f}" for seconds in durations]
            print_row(name, *milliseconds, f"{durations[1] / durations[0]:.1f}×")


def benchmark_shards(options):
    compare_stores(
        "Shards", {f"{count:,}": create_many_part_store(count) for count in (100, options.shards)}
    )


def benchmark_saes(options):
    compare_stores(
        "SAEs", {str(count): create_many_part_store(2, count, 100) for count in (30, 300)}
    )


def create_billions_store(options):
    """Return a store that repeats the real activations in full-size shards."""
    from query_benchmarks import open_real_store

    def fill(writer):
        real_store = open_real_store(options)
        matrix = real_store.matrix(special=True).values
        assert matrix.nnz <= csr_block.TARGET_SHARD_ACTIVATIONS
        texts = real_store.sql("SELECT text FROM sentences ORDER BY sentence").arrow()["text"]
        tokens = real_store.sql(
            "SELECT token_id, token, start, stop, segment = 'special' AS special FROM tokens "
            "ORDER BY sentence, position"
        ).arrow()
        sae, count = Sae("sae", "unknown", 5, "unknown", matrix.shape[1]), len(texts)
        lengths, csc = np.full(count, len(tokens) // count), matrix.tocsc()
        for repetition in range(int(np.ceil(options.billions * 1e9 / matrix.nnz))):
            ids = repetition * count + np.arange(count)
            rows = {
                "_key": [f"{sentence_id:024x}-1" for sentence_id in ids.tolist()],
                "text": texts,
            }
            rows |= {name: [value] * count for name, value in _CONSTANT_COLUMNS.items()}
            rows |= {"line": ids + 1, "item": ids // 2, "side": ids % 2}
            spans, model = SPAN_SCHEMA.empty_table(), Model("unknown")
            batch = Batch(pa.table(rows), spans, model, lengths, tokens.cast(TOKEN_SCHEMA), [sae])
            batch = batch.replace_activations({"sae": matrix}, {"sae": csc})
            writer.commit_appends([writer.prepare_append(batch, ids)])

    return get_or_create_store(f"{options.billions:g}-billion", fill)


def benchmark_billions(options):
    path = create_billions_store(options)
    print_header(saeml.open(path).headline, "Python, ms")
    for name, operation in build_operations(path, feature=2000).items():
        print_row(name, f"{1000 * time_call(operation, 5)[0]:.1f}")
    print_header("Command", "Seconds", "Peak MB")
    group_options = ["--left", "side = 0", "--right", "side = 1"]
    for name, *arguments in (
        ["top", "2000"],
        ["diff", *group_options],
        ["jaccard", *group_options, "--on", "item", "--pool", "any"],
    ):
        seconds, peak_mb = measure_process(SAEDB, "query", name, path, *arguments)
        print_row(f"`{name}`", f"{seconds:.2f}", f"{peak_mb:,.0f}")


def benchmark_remote_reads(options):
    """Measure the requests and bytes of one remote `top` with a cold cache."""
    from query_benchmarks import open_scaled_store

    paths = [open_scaled_store(millions, options)[0].path for millions in options.millions]
    print_header("Store", "Requests", "MB")
    for path in [*paths, create_billions_store(options)]:
        with (
            serve_directory(path) as server,
            tempfile.TemporaryDirectory() as cache_directory,
            patch.dict(os.environ, XDG_CACHE_HOME=cache_directory),
        ):
            assert saeml.open(server.url).top(2000).rows() == saeml.open(path).top(2000).rows()
            print_row(
                saeml.open(path).headline,
                len(server.requested_paths),
                f"{server.bytes_sent / 1e6:.2f}",
            )
