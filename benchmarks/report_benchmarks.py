"""Times `study scripts` on random activations of the paper's shape: 270 sentences and 20 SAEs."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from scipy.sparse import random_array

import saeml
from harness import SAEDB, measure_process, print_header, print_row
from saeml.data.settings import DATA_DIRECTORY


def benchmark_report(_options):
    rows, rng = saeml.triplets(DATA_DIRECTORY / "triplets.tsv"), np.random.default_rng(0)
    texts = [row["text"] for row in rows]
    tokens = [[text[start : start + 3] for start in range(0, len(text), 3)] for text in texts]
    with tempfile.TemporaryDirectory() as directory:
        store = saeml.create(Path(directory, "store"))
        for size, layer in product(("270m", "1b", "4b", "12b", "27b"), (5, 9, 12, 15)):
            matrix = random_array((sum(map(len, tokens)), 65_536), density=60 / 65_536, rng=rng)
            matrix.col[::3] //= 300  # make some features frequent
            sae, model = f"{size}-{layer}", f"google/gemma-3-{size}-pt"
            store.append(rows, matrix * 9, tokens=tokens, sae=sae, layer=layer, model=model)
        report_path = Path(directory, "report")
        seconds, _ = measure_process(SAEDB, "study", "scripts", store.path, "--out", report_path)
    print_header("Command", "Seconds")
    print_row("`study scripts`, 270 sentences and 20 SAEs", f"{seconds:.1f}")
    print_row("`--help`", f"{min(measure_process(SAEDB, '--help')[0] for _ in range(5)):.2f}")
