"""Times `probe`, `cooccur` over all pairs and `analyze`, against scikit-learn and SciPy.

saedb is timed as a command, from its start to its exit. The peers are timed on a matrix that is
already in memory, and pooled for the probe.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import saeml
from harness import SAEDB, WORK_DIRECTORY, measure_process, print_header, print_row, time_call
from saeml_query.engine.comparison.splits import assign_folds
from synthetic_stores import append_batches, build_batch, create_staged_store

WIDTH, L0, TOKENS_PER_TEXT = 65_536, 60, 50
PLANTED_FEATURES = np.arange(WIDTH - 30, WIDTH)  # more frequent where `label` is 1
_TEXTS_PER_APPEND, _PAIR_LIMIT, _PEER_TILE_WIDTH = 10_000, 1_000, 1_024


def generate_labelled_batches(text_count):
    """Yield random, long-tailed activations, in which odd texts have the label 1."""
    rng = np.random.default_rng(0)
    permutation = rng.permutation(PLANTED_FEATURES[0]).astype(np.int32)
    log_range = np.float32(np.log1p((len(permutation) - 1) / 200))
    for start in range(0, text_count, _TEXTS_PER_APPEND):
        ids = np.arange(start, min(start + _TEXTS_PER_APPEND, text_count))
        shape = len(ids) * TOKENS_PER_TEXT, L0 + 1  # about one feature per row repeats
        # A feature's density is proportional to 1 / (rank + 200).
        ranks = 200 * np.exp(log_range * rng.random(shape, np.float32)) - 200
        features = permutation[ranks.astype(np.int32)]
        is_planted = rng.random(shape[0]) < np.repeat(0.02 + 0.08 * (ids % 2), TOKENS_PER_TEXT)
        features[is_planted, 0] = rng.choice(PLANTED_FEATURES, is_planted.sum())
        features.sort()
        values = 0.5 + rng.standard_exponential(features.size, np.float32)
        arrays = values, features.ravel(), np.arange(shape[0] + 1, dtype=np.int32) * shape[1]
        (matrix := csr_array(arrays, (shape[0], WIDTH))).sum_duplicates()
        lengths = np.full(len(ids), TOKENS_PER_TEXT)
        yield build_batch(ids, lengths, {"label": ids % 2}, {"wide": matrix}, rng)


def open_labelled_store(text_count):
    if not (path := WORK_DIRECTORY / f"labelled-{text_count}.saedb").exists():
        with create_staged_store(path) as store:
            append_batches(store, generate_labelled_batches(text_count))
    return saeml.open(path)


def run_peer_probe(maxima, labels, folds):
    """Return the AUC with 1, 5 and 20 features. Each fold's features are ranked once."""
    scores = np.zeros((5, 3))
    for fold in range(5):
        training, test = maxima[folds != fold], maxima[folds == fold]
        with warnings.catch_warnings(action="ignore"):  # of constant features
            ranking = np.argsort(-f_classif(training, labels[folds != fold])[0])[:20]
        training, test = training[:, ranking].toarray(), test[:, ranking].toarray()
        for index, k in enumerate((1, 5, 20)):
            model = make_pipeline(StandardScaler(), LogisticRegression())
            model.fit(training[:, :k], labels[folds != fold])
            probabilities = model.predict_proba(test[:, :k])[:, 1]
            scores[fold, index] = roc_auc_score(labels[folds == fold], probabilities)
    return scores.mean(axis=0)


def run_peer_cooccur(active):
    """Return the highest NPMIs. The whole product would not fit in memory, so it is tiled."""
    transposed, best = active.T.tocsr(), np.empty(0)
    rates = np.diff(transposed.indptr) / active.shape[0]
    for start in range(0, WIDTH, _PEER_TILE_WIDTH):
        counts = (transposed[start : start + _PEER_TILE_WIDTH] @ active).tocoo()
        is_kept = (counts.data >= 10) & (counts.row + start < counts.col)
        joint = counts.data[is_kept] / active.shape[0]
        independent = rates[counts.row[is_kept] + start] * rates[counts.col[is_kept]]
        best = np.concatenate([best, np.log(joint / independent) / -np.log(joint)])
        best = best[np.argsort(-best)[:_PAIR_LIMIT]]
    return best


def measure_query(store, name, *arguments):
    """Return the command's seconds, peak MB and rows. A first run fills Numba's cache."""
    with tempfile.TemporaryDirectory() as directory:
        command = SAEDB, "query", name, store.path, *arguments, "-o", Path(directory, "rows.csv")
        measure_process(*command)
        return *measure_process(*command), pd.read_csv(command[-1])


def print_comparison(name, seconds, peak_mb, peer_seconds):
    ratio = f"{peer_seconds / seconds:.1f}×"
    print_row(name, f"{seconds:.1f}", f"{peak_mb:,.0f}", f"{peer_seconds:.1f}", ratio)


def measure_probe(store, text_count):
    seconds, peak_mb, rows = measure_query(store, "probe", "--target", "label")
    ids = np.arange(text_count)
    folds = assign_folds(ids, ids % 2, is_numeric=False, fold_count=5, seed=0)
    maxima = store.matrix(pool="max").values
    peer_seconds, scores = time_call(lambda: run_peer_probe(maxima, ids % 2, folds))
    assert np.allclose(rows["score"], scores, atol=1e-3), (rows["score"], scores)
    print_comparison(f"`probe`, {text_count:,} texts", seconds, peak_mb, peer_seconds)


def measure_cooccur(store, text_count):
    seconds, peak_mb, rows = measure_query(store, "cooccur")
    active = store.matrix().values
    active.data = np.ones(active.nnz, np.int32)
    peer_seconds, scores = time_call(lambda: run_peer_cooccur(active))
    assert np.allclose(rows["npmi"][:_PAIR_LIMIT], scores)
    print_comparison(f"`cooccur`, {text_count:,} texts", seconds, peak_mb, peer_seconds)


def measure_analyze(store, text_count):
    with tempfile.TemporaryDirectory() as directory:
        command = SAEDB, "analyze", store.path, "--target", "label", "--out", directory
        seconds, peak_mb = min(measure_process(*command) for _ in range(2))
        findings = pd.read_csv(Path(directory, "findings.csv"))
    confirmed = findings.loc[findings["confirmed"], "feature"]
    assert confirmed.isin(PLANTED_FEATURES).sum() >= 25, confirmed
    print_row(f"`analyze`, {text_count:,} texts", f"{seconds:.1f}", f"{peak_mb:,.0f}", "", "")


def benchmark_analysis(options):
    text_count = max(options.millions) * 10**6 // (L0 * TOKENS_PER_TEXT)
    store = open_labelled_store(text_count)
    title = f"Width {WIDTH:,}, {TOKENS_PER_TEXT * L0:,} activations a text"
    print_header(title, "Command, s", "Peak MB", "Peer, s", "Speed-up")
    measure_analyze(open_labelled_store(2_000), 2_000)
    for measure in (measure_analyze, measure_probe, measure_cooccur):
        measure(store, text_count)
