"""Times `find` and `token` on the largest store, and `match` between two wide SAEs."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

import saeml
from harness import SAEDB, WORK_DIRECTORY, measure_process, print_header, print_row, time_call
from query_benchmarks import open_scaled_store

WIDTH, L0 = 65_536, 60
_TOKENS_PER_TEXT, _TEXTS_PER_APPEND = 125, 500


def find_scattered_word(store, max_count):
    """Return `(word, count)` for the word in the most sentences, with at most `max_count` uses."""
    return store.sql(
        rf"""SELECT word, count(*) FROM (
            SELECT sentence, unnest(regexp_extract_all(lower(text), '[\pL\pM\pN_]+')) AS word
            FROM sentences
        ) GROUP BY word HAVING count(*) <= {max_count} AND regexp_full_match(word, '[a-z]+')
        ORDER BY count(DISTINCT sentence) DESC, word LIMIT 1"""
    ).fetchall()[0]


def measure_lookups(store):
    for max_count in (100, 1000):
        word, count = find_scattered_word(store, max_count)
        seconds, result = time_call(lambda word=word: store.find(word).numpy(), 4)
        assert result["occurrences"][0] == count
        cli_seconds, peak_mb = measure_process(SAEDB, "query", "find", store.path, word)
        label = f"find, {count:,} occurrences"
        print_row(label, f"{1000 * seconds:,.0f}", f"{cli_seconds:.2f}", f"{peak_mb:,.0f}")
    seconds, result = time_call(lambda: store.token(123, 7).numpy(), 4)
    assert set(result["feature"]) == set(store.sentence(123)[[7]].indices)
    cli_seconds, peak_mb = measure_process(SAEDB, "query", "token", store.path, "123", "7")
    print_row("token", f"{1000 * seconds:,.0f}", f"{cli_seconds:.2f}", f"{peak_mb:,.0f}")


def open_two_sae_store(token_count):
    """Open a store of random, long-tailed activations, half of which both SAEs share, permuted."""
    if not (path := WORK_DIRECTORY / f"two-wide-{token_count}.saedb").exists():
        staging_path = WORK_DIRECTORY / "unfinished-two-wide.saedb"
        shutil.rmtree(staging_path, ignore_errors=True)
        store, rng = saeml.create(staging_path), np.random.default_rng(0)
        weights = 1 / (np.arange(WIDTH) + 200)
        sample_ranks = partial(rng.choice, WIDTH, p=weights / weights.sum())
        permutations = [rng.permutation(WIDTH) for _ in range(2)]
        row_count = _TOKENS_PER_TEXT * _TEXTS_PER_APPEND
        for start in range(0, token_count // _TOKENS_PER_TEXT, _TEXTS_PER_APPEND):
            ids = range(start, start + _TEXTS_PER_APPEND)
            tokens = [[f"t{text_id}"] * _TOKENS_PER_TEXT for text_id in ids]
            ranks = sample_ranks(size=(row_count, L0 + 1))  # about one rank per row repeats
            for layer, permutation in enumerate(permutations):
                ranks[:, ::2] = sample_ranks(size=ranks[:, ::2].shape)
                values = 0.5 + rng.standard_exponential(ranks.size, np.float32)
                indptr = np.arange(row_count + 1) * (L0 + 1)
                matrix = csr_array((values, permutation[ranks].ravel(), indptr), (row_count, WIDTH))
                matrix.sum_duplicates()
                texts = list(map(" ".join, tokens))
                store.append(texts, matrix, tokens=tokens, sae=f"wide-{layer}", layer=layer)
        staging_path.rename(path)
    return saeml.open(path)


def measure_match(token_count):
    store = open_two_sae_store(token_count)
    store.match(0, 1, feature=0, where="sentence < 10")  # compile the Numba kernels
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "matches.parquet")
        seconds, peak_mb = measure_process(
            SAEDB, "query", "match", store.path, "0", "1", "-o", path
        )
        matches = store.sql(f"FROM '{path}' USING SAMPLE 5 (reservoir, 0)").rows()
    for match in matches:
        dense_values = np.zeros((2, token_count))
        for layer, feature in enumerate((match["feature"], match["other_feature"])):
            activations = store.sql(
                f"SELECT sentence * {_TOKENS_PER_TEXT} + position AS token, value FROM activations "
                f"WHERE layer = {layer} AND feature = {feature}"
            ).numpy()
            dense_values[layer, activations["token"]] = activations["value"]
        assert np.isclose(match["correlation"], np.corrcoef(dense_values)[0, 1])
    label = f"match, two SAEs of 65k, {token_count:,} tokens"
    print_row(label, "", f"{seconds:.1f}", f"{peak_mb:,.0f}")


def benchmark_search(options):
    millions = max(options.millions)
    print_header(f"{millions} million activations", "Python, ms", "Command, s", "Peak MB")
    measure_lookups(open_scaled_store(millions, options)[0])
    measure_match(1_000_000)
