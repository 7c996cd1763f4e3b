"""Times every query from Python and from the CLI, against NumPy over files in Delphi's layout."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import vstack

import saeml
from harness import SAEDB, WORK_DIRECTORY, measure_process, print_header, print_row, time_call
from numpy_baseline import TEXT_LENGTH, NumpyBaseline, write_delphi_files

WIDTH = 24_576
SIDES = {"left": "side = 0", "right": "side = 1"}
_INSTRUCTION_TOKENS = 20
_TEXTS_PER_APPEND = 500


class Case(NamedTuple):
    name: str
    method: str
    arguments: dict
    run_baseline: Callable | None = None
    is_match: Callable | None = None  # (saedb's result, the baseline's result) -> bool


def open_real_store(options):
    """Open a store of GPT-2 activations on distinct texts: 30 million, if `--texts` suffices."""
    if not (path := WORK_DIRECTORY / "real.saedb").exists():
        from workloads import GPT2, create_calibrated_sae, generate_texts

        texts = generate_texts("rows", GPT2, 520_000, options)
        sae = create_calibrated_sae(GPT2, 5, "jumprelu", WIDTH, options)
        staging_path = WORK_DIRECTORY / "unfinished.saedb"
        saeml.ingest(staging_path, texts[: len(texts) // 2 * 2], sae=sae, force=True)
        staging_path.rename(path)
    return saeml.open(path)


def _build_row(sentence_id, text, tokens):
    return {
        "text": text,
        "item": sentence_id // 2,
        "side": sentence_id % 2,
        "script": ("Latn", "Cyrl")[sentence_id % 2],
        "segments": [
            {"segment": "instruction", "start": 0, "stop": tokens[_INSTRUCTION_TOKENS]["stop"]},
            {"segment": "heading", "start": tokens[-4]["start"], "stop": tokens[-1]["stop"]},
        ],
    }


def open_scaled_store(millions, options):
    """Return a store of the real activations, truncated or tiled to size, and its baseline."""
    if not (directory := WORK_DIRECTORY / f"{millions}-million").exists():
        real_store = open_real_store(options)
        matrix = real_store.matrix(special=True).values
        text_rows = real_store.sql("SELECT text FROM sentences ORDER BY sentence").fetchall()
        texts = [text for (text,) in text_rows]
        all_tokens = real_store.sql(
            "SELECT token, token_id, start, stop, segment = 'special' AS special FROM tokens "
            "ORDER BY sentence, position"
        ).rows()
        text_count = int(millions * 1e6 / matrix.nnz * len(texts)) // 2 * 2
        shutil.rmtree(staging_directory := WORK_DIRECTORY / "unfinished", ignore_errors=True)
        store, matrices = saeml.create(staging_directory / "store"), []
        for start in range(0, text_count, _TEXTS_PER_APPEND):
            ids = np.arange(start, min(start + _TEXTS_PER_APPEND, text_count))
            text_indices = ids % len(texts)
            offsets = TEXT_LENGTH * text_indices
            tokens = [all_tokens[offset : offset + TEXT_LENGTH] for offset in offsets]
            rows = list(map(_build_row, ids, [texts[index] for index in text_indices], tokens))
            matrices.append(matrix[(offsets[:, None] + np.arange(TEXT_LENGTH)).ravel()])
            store.append(rows, matrices[-1], tokens=tokens, sae="sae", layer=5)
        write_delphi_files(staging_directory / "delphi", vstack(matrices, format="csr"))
        staging_directory.rename(directory)
    store = saeml.open(directory / "store")
    return store, NumpyBaseline(directory / "delphi", len(store.sql("FROM sentences")), WIDTH)


def is_column_close(column, actual, expected_by_feature, tolerance=1e-6):
    return np.allclose(actual[column], expected_by_feature[actual["feature"]], atol=tolerance)


def build_cases(baseline, feature):
    is_instruction = np.arange(TEXT_LENGTH) <= _INSTRUCTION_TOKENS
    aggregate_sql = "SELECT count(*) AS n, avg(value) FROM activations WHERE"
    return [
        Case(
            "SQL by sentence",
            "sql",
            {"query": "FROM activations WHERE sentence = 123"},
            lambda: baseline.count_sentence_activations(123),
            lambda actual, expected: len(actual["value"]) == expected,
        ),
        Case(
            "top",
            "top",
            {"feature": feature},
            lambda: baseline.find_top_examples(feature),
            lambda actual, expected: set(actual["sentence"]) == set(expected),
        ),
        Case(
            "features",
            "features",
            {},
            baseline.compute_statistics,
            lambda actual, expected: is_column_close("n_tokens", actual, expected[0]),
        ),
        Case(
            "tf",
            "tf",
            {"p": 0.1},
            lambda: baseline.compute_focus(is_instruction),
            # A token that splits a character at the end of the instruction may get either segment.
            partial(is_column_close, "ratio", tolerance=0.005),
        ),
        Case("diff", "diff", SIDES, baseline.compute_diff, partial(is_column_close, "difference")),
        Case(
            "jaccard --pool any",
            "jaccard",
            SIDES | {"on": "item", "pool": "any"},
            baseline.compute_jaccard,
            lambda actual, expected: np.allclose(actual["jaccard"], expected),
        ),
        Case("jaccard", "jaccard", SIDES | {"on": "item"}),
        Case("hf --by side --count", "hf", {"by": "side", "count": True}),
        Case("features --by script", "features", {"by": "script"}),
        Case("show", "show", {"sentence": 123}),
        Case("shared", "shared", SIDES | {"on": "item"}),
        Case("cooccur", "cooccur", {"feature": feature}),
        Case("similar", "similar", {"sentence": 123}),
        Case("info", "info", {}),
        Case("SQL by feature", "sql", {"query": f"{aggregate_sql} feature = {feature}"}),
        Case("SQL by script", "sql", {"query": f"{aggregate_sql} script = 'Cyrl'"}),
        Case("SQL by layer", "sql", {"query": f"{aggregate_sql} layer = 5"}),
    ]


def run_query(store, case):
    return getattr(store, case.method)(**case.arguments).numpy()


def build_command(store, case):
    command_group = [] if case.method in ("sql", "info") else ["query"]
    command = [SAEDB, *command_group, case.method, store.path]
    for option_name, value in case.arguments.items():
        if option_name in ("query", "feature", "sentence"):
            command.append(str(value))
        else:
            command += [f"--{option_name}"] if value is True else [f"--{option_name}", str(value)]
    return command


def benchmark_queries(options):
    os.environ["SAEDB_MEMORY_LIMIT"] = "1GB"
    for millions in options.millions:
        store, baseline = open_scaled_store(millions, options)
        feature = store.features().rows()[2000]["feature"]  # of moderate frequency
        title = f"{millions} million activations"
        print_header(title, "Python, ms", "Against NumPy", "Command, s", "Peak MB")
        seconds, actual = time_call(partial(store.sentence, 123), 5)
        baseline_seconds, expected = time_call(partial(baseline.count_sentence_activations, 123), 2)
        assert actual.nnz == expected
        speedup = f"{baseline_seconds / seconds:.0f}×"
        print_row("`store.sentence`", f"{1000 * seconds:.1f}", speedup, "", "")
        for case in build_cases(baseline, feature):
            seconds, actual = time_call(partial(run_query, store, case), 4)
            speedup = ""
            if case.run_baseline:
                baseline_seconds, expected = time_call(case.run_baseline, 2)
                assert case.is_match(actual, expected), case.name
                speedup = f"{baseline_seconds / seconds:.1f}×"
            cli_seconds, peak_mb = measure_process(*build_command(store, case))
            milliseconds = f"{1000 * seconds:,.0f}"
            print_row(case.name, milliseconds, speedup, f"{cli_seconds:.2f}", f"{peak_mb:,.0f}")


def benchmark_maintenance(options):
    """Time the commands that read or write a whole store."""
    command_names = "verify", "pack", "pull", "export", "merge", "annotate", "compact"
    print_header("Million activations", *command_names)
    for millions in options.millions:
        store, _ = open_scaled_store(millions, options)
        with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
            pack_path, store_copy = Path(directory, "pack.zip"), Path(directory, "copy")
            annotations_path = Path(directory, "annotations.csv")
            store.sql("SELECT sentence, sentence % 7 AS fold FROM sentences").save(annotations_path)
            commands = [
                ["verify", store.path],
                ["pack", store.path, pack_path],
                ["pull", pack_path, store_copy],
                ["export", store.path, Path(directory, "all.parquet")],
                ["merge", Path(directory, "merged"), store.path],
                ["annotate", store_copy, annotations_path, "--on", "sentence"],
                ["compact", store_copy],
            ]
            runs = (measure_process(SAEDB, *command) for command in commands)
            results = (f"{seconds:.1f} s, {peak_mb:,.0f} MB" for seconds, peak_mb in runs)
            print_row(millions, *results)


def benchmark_size(options):
    store = open_real_store(options)
    (info,) = store.info()
    with tempfile.TemporaryDirectory() as directory:
        pack_bytes = store.pack(Path(directory, "pack.zip")).stat().st_size
    store_bytes = sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file())
    print_header("Activations", "L0", "Bytes each, packed", "With the index")
    sizes = (f"{size / info['activations']:.2f}" for size in (pack_bytes, store_bytes))
    print_row(f"{info['activations']:,}", f"{info['l0']:.0f}", *sizes)
