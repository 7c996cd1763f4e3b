"""Runs the same operations on stores of equal size but different text lengths and sparsity."""

import shutil
from functools import partial

import numpy as np
from scipy.sparse import csr_array

import saeml
from harness import SAEDB, WORK_DIRECTORY, measure_process, print_header, print_row, time_call

_WIDTH = 16_384
_SIDES = {"left": "side = 0", "right": "side = 1"}
# (text count, tokens per text, L0). Each shape has about 32 million activations.
SHAPES = {
    "Sentences": (16_000, 32, 64),
    "Long documents": (64, 8_000, 64),
    "A million short texts": (1_000_000, 2, 16),
    "L0 of 1,000": (1_000, 32, 1_000),
}


def fill_store(path, text_count, text_length, l0):
    """Append random words and activations in eight batches. Return the seconds spent appending."""
    store, rng, seconds = saeml.create(path), np.random.default_rng(0), 0
    for ids in np.array_split(np.arange(text_count), 8):
        token_count, stride = len(ids) * text_length, _WIDTH // l0
        features = stride * np.arange(l0) + rng.integers(stride, size=(token_count, l0))
        values, indptr = rng.random(features.size, "f4") + 0.5, l0 * np.arange(token_count + 1)
        matrix = csr_array((values, features.ravel(), indptr), shape=(token_count, _WIDTH))
        word_ids = rng.integers(5000, size=(len(ids), text_length)).tolist()
        tokens = [[f" w{word_id}" for word_id in row] for row in word_ids]
        rows = [
            {"text": "".join(text_tokens), "item": text_id // 2, "side": text_id % 2}
            for text_id, text_tokens in zip(ids.tolist(), tokens, strict=True)
        ]
        seconds += time_call(partial(store.append, rows, matrix, tokens=tokens, sae="sae"))[0]
    return seconds


def benchmark_shapes(_options):
    paths = [WORK_DIRECTORY / f"shape-{index}" for index in range(len(SHAPES))]
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    print_header("Milliseconds", *SHAPES)
    timings = (fill_store(path, *shape) for path, shape in zip(paths, SHAPES.values(), strict=True))
    print_row("`append`, all of it", *(f"{1000 * seconds:,.0f}" for seconds in timings))
    arguments_by_case = {  # the first word of a case is its method
        "top": {"feature": 7},
        "top of 100 features": {"feature": range(100)},
        "show": {"sentence": 5},
        "token": {"sentence": 5, "position": 1},
        "find": {"pattern": "w7"},
        "split": {"feature": 7, "by": "side"},
        "cooccur": {"feature": 7},
        "similar": {"sentence": 5},
        "features": {"by": "side"},
        "diff": _SIDES,
        "jaccard": _SIDES | {"on": "item", "pool": "any"},
    }
    for case, arguments in arguments_by_case.items():
        calls = (partial(getattr(saeml.open(path), case.split()[0]), **arguments) for path in paths)
        print_row(f"`{case}`", *(f"{1000 * time_call(call, 2)[0]:,.0f}" for call in calls))
    flags = "--left", _SIDES["left"], "--right", _SIDES["right"]
    runs = (measure_process(SAEDB, "query", "diff", path, *flags) for path in paths)
    results = (f"{1000 * seconds:,.0f}; {peak_mb:,.0f} MB" for seconds, peak_mb in runs)
    print_row("`saedb query diff`", *results)
