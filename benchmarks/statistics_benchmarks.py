"""Times the length-adjusted tests against NumPy and SciPy, and runs the calibration suite."""

import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats
from scipy.sparse import csr_array, vstack

import saeml
from harness import WORK_DIRECTORY, print_header, print_row, time_call
from numpy_baseline import TEXT_LENGTH, NumpyBaseline, write_delphi_files
from query_benchmarks import WIDTH, open_real_store
from saeml_query.engine.comparison.samples import assign_strata
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import analysis_calibration
import calibration
import score_calibration

_TEXTS_PER_APPEND = 2_000


def open_labelled_store(millions, options):
    """Return a store of distinct texts of unequal lengths, its baseline, and the texts' columns.

    A text is a random run of real tokens. Delphi's files pad every text to `TEXT_LENGTH`.
    """
    if not (directory := WORK_DIRECTORY / f"{millions}-million-labelled").exists():
        matrix, rng = open_real_store(options).matrix().values, np.random.default_rng(0)
        sides = np.arange(int(millions * 1e6 * matrix.shape[0] / matrix.nnz / 85)) % 2
        lengths = rng.integers(32, TEXT_LENGTH - 15, len(sides)) + 16 * sides
        starts = rng.integers(matrix.shape[0] - TEXT_LENGTH, size=len(sides))
        scores = sides + rng.normal(size=len(sides))
        shutil.rmtree(staging_directory := WORK_DIRECTORY / "unfinished", ignore_errors=True)
        store, padded = saeml.create(staging_directory / "store"), []
        for ids in np.array_split(np.arange(len(sides)), 1 + len(sides) // _TEXTS_PER_APPEND):
            values = matrix[expand_ranges(starts[ids], lengths[ids])]
            rows = [
                {"text": f"{'a' * lengths[i]} {i}", "side": int(sides[i]), "score": scores[i]}
                for i in ids
            ]
            store.append(rows, values, tokens=[["a"] * n for n in lengths[ids]], sae="sae")
            sizes = np.zeros(len(ids) * TEXT_LENGTH, np.int32)
            sizes[expand_ranges(np.arange(len(ids)) * TEXT_LENGTH, lengths[ids])] = np.diff(
                values.indptr
            )
            arrays = values.data, values.indices, compute_offsets(sizes).astype(np.int32)
            padded.append(csr_array(arrays, shape=(len(sizes), WIDTH)))
        write_delphi_files(staging_directory / "delphi", vstack(padded, format="csr"))
        np.savez(staging_directory / "columns.npz", sides=sides, lengths=lengths, scores=scores)
        staging_directory.rename(directory)
    columns = dict(np.load(directory / "columns.npz"))
    baseline = NumpyBaseline(directory / "delphi", len(columns["sides"]), WIDTH)
    return saeml.open(directory / "store"), baseline, columns


def compute_stratified_diff(baseline, sides, lengths):
    """Return the Mantel-Haenszel differences and the CMH p-values, without intervals."""
    strata = assign_strata(lengths, len(lengths), baseline.width)
    cells = csr_array((np.ones(len(sides)), (2 * strata + sides, np.arange(len(sides)))))
    tables = []
    for _, width, texts, _, features, _ in baseline.iter_splits():
        entries = np.ones(len(texts), bool), (texts, features)
        tables.append((cells @ csr_array(entries, shape=(len(sides), width))).toarray())
    counts, sizes = np.hstack(tables), cells.sum(axis=1)[:, None]
    active, n, n_left = counts[::2] + counts[1::2], sizes[::2] + sizes[1::2], sizes[1::2]
    deviations, weights = (
        (counts[1::2] - active * n_left / n).sum(axis=0),
        n_left * (n - n_left) / n,
    )
    variances = (weights * active * (n - active) / (n * np.maximum(n - 1, 1))).sum(axis=0)
    z = (np.abs(deviations) - 0.5) / np.sqrt(np.maximum(variances, 1e-12))
    return deviations / weights.sum(), 2 * stats.norm.sf(z)


def compute_partial_correlations(baseline, scores, lengths):
    """Return the partial correlations of the texts' maxima, and classical p-values."""
    design = np.column_stack([np.log1p(lengths)[:, None] ** np.arange(4), scores])
    basis, triangle = np.linalg.qr(design)
    correlations = []
    for _, width, texts, _, features, values in baseline.iter_splits():
        maxima = np.zeros((len(scores), width), np.float32)  # faster than sorting the entries
        np.maximum.at(
            maxima.ravel(), texts.astype(np.int64) * width + features, values.astype(np.float32)
        )
        fit = basis.T.astype(np.float32) @ maxima
        squares = np.einsum("ij,ij->j", maxima, maxima) - (fit[:-1] ** 2).sum(axis=0)
        correlations.append(
            np.sign(triangle[-1, -1]) * fit[-1] / np.sqrt(np.maximum(squares, 1e-12))
        )
    r, dof = np.concatenate(correlations), len(scores) - design.shape[1]
    return r, 2 * stats.t.sf(np.abs(r) * np.sqrt(dof / (1 - r * r)), dof)


def benchmark_statistics(options):
    print_header("Million activations", "Query", "ms", "NumPy, ms", "Against NumPy")
    for millions in options.millions:
        store, baseline, columns = open_labelled_store(millions, options)
        sides, lengths, scores = (columns[name] for name in ("sides", "lengths", "scores"))
        cases = (
            (
                partial(store.diff, *calibration.SIDES),
                "adjusted_difference",
                partial(compute_stratified_diff, baseline, sides),
            ),
            (
                partial(store.correlate, "score"),
                "r",
                partial(compute_partial_correlations, baseline, scores),
            ),
        )
        for query, column, run_baseline in cases:
            seconds, actual = time_call(lambda query=query: query().numpy(), 4)
            baseline_seconds, (expected, _) = time_call(partial(run_baseline, lengths), 2)
            assert np.ma.allclose(actual[column], expected[actual["feature"]], atol=2e-3)
            durations = f"{1000 * seconds:,.0f}", f"{1000 * baseline_seconds:,.0f}"
            print_row(
                millions,
                f"`{query.func.__name__}`",
                *durations,
                f"{baseline_seconds / seconds:.1f}×",
            )


def benchmark_calibration(options):
    print_calibration()
    print_score_calibration()
    print_real_nulls(open_real_store(options))


def print_calibration(cases=(*calibration.CASES, *analysis_calibration.CASES)):
    print_header("Statistic", "Null", "p < .05", "p < .001", "Discoveries", "Coverage", "Power")
    with tempfile.TemporaryDirectory() as directory:
        for case in cases:
            rates = calibration.run_case(case, Path(directory), calibration.FULL_SCALE)
            formats = ".1%", ".2%", "d", ".1%", ".0%"
            values = (
                "" if x is None else format(x, spec)
                for x, spec in zip(rates, formats, strict=False)
            )
            print_row(f"`{case.name}`", case.condition, *values)


def print_score_calibration():
    print_header("Score", "Null", "Chance", "Mean", "95th percentile", "Planted, mean", "Power")
    with tempfile.TemporaryDirectory() as directory:
        for case in score_calibration.CASES:
            scores = calibration.run_case(case, Path(directory), calibration.FULL_SCALE)
            values = case.chance, scores.null.mean(), scores.critical_value, scores.planted.mean()
            cells = *(f"{value:.3f}" for value in values), f"{scores.power:.0%}"
            print_row(f"`{case.name}`", case.condition, *cells)


def print_real_nulls(store):
    """Print the significant features under nulls made from the distinct texts of a real `store`."""
    rng, rows = (
        np.random.default_rng(0),
        store.matrix(where="sentence IN (SELECT min(sentence) FROM sentences GROUP BY text)"),
    )
    lengths = np.unique(rows.keys["sentence"], return_counts=True)[1]
    count, starts = len(lengths) // 2 * 2, compute_offsets(lengths)[:-1]
    lengths, starts, sides = lengths[:count], starts[:count], rng.permutation(count) % 2
    halved = np.maximum(lengths // (2 - sides), 1)
    shared_lengths, paired_sides = lengths[: count // 2].repeat(2), np.arange(count) % 2
    log_lengths = np.log(lengths)
    logits = 2 * (log_lengths - log_lengths.mean()) / (log_lengths.std() or 1)
    length_sides = (logits + np.random.default_rng(1).logistic(size=count) > 0).astype(int)
    # A cut that depends on a text's own length compares long texts with short ones. These do not.
    max_length = int(np.quantile(lengths, 1 / 3))
    cut_lengths = np.ceil(max_length * 2 ** (sides - np.random.default_rng(2).uniform(1, 3, count)))
    cut_lengths = cut_lengths.astype(int) * (lengths >= max_length)  # 0 excludes a text
    nulls = {  # lengths, sides, and the method and its `on`
        "Real texts, a random half cut to half their length": (halved, sides, "diff", None),
        "Real texts, cut to random lengths, one side twice as long": (
            cut_lengths,
            sides,
            "diff",
            None,
        ),
        "Real texts, labelled at random given their length": (lengths, length_sides, "diff", None),
        "Tokens dealt into texts of 120 and of 60": (60 * (1 + sides), sides, "diff", None),
        "Tokens dealt, one side 1.25 times as long": (
            lengths * (4 + sides) // 4,
            sides,
            "diff",
            None,
        ),
        "Tokens dealt into pairs, one side 1.5 times as long": (
            shared_lengths * (2 + paired_sides) // 2,
            paired_sides,
            "diff",
            "item",
        ),
        "Tokens dealt into pairs of one length": (shared_lengths, paired_sides, "shared", "item"),
    }
    print_header("Query", "Null", "Features", "Significant", "With `--ignore-length`")
    for name, (null_lengths, null_sides, method, on) in nulls.items():
        if name.startswith("Real texts"):
            tokens = expand_ranges(starts, null_lengths)
        else:
            tokens = rng.integers(rows.values.shape[0], size=null_lengths.sum())
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            text_ids = np.flatnonzero(null_lengths)
            arrays = Path(directory, "store"), null_lengths[text_ids], rows.values[tokens]
            null_store = calibration.create_store(
                *arrays, side=null_sides[text_ids], item=text_ids // 2
            )
            query = partial(getattr(null_store, method), *calibration.SIDES, on)
            counts = (len(query(significant=True, ignore_length=flag)) for flag in (False, True))
            print_row(f"`{method}{' --on' * bool(on)}`", name, f"{len(query()):,}", *counts)


def print_shuffled_targets(store, column, shuffle_count=20):
    """Print how many shuffles of `column` among the distinct texts give a confirmed feature."""
    where = "sentence IN (SELECT min(sentence) FROM sentences GROUP BY text)"
    rows, rng = store.matrix(where=where), np.random.default_rng(0)
    lengths = np.unique(rows.keys["sentence"], return_counts=True)[1]
    values = store.sql(f'SELECT "{column}" FROM sentences WHERE {where}').df()[column].to_numpy()
    targets = {f"shuffle_{index}": rng.permutation(values) for index in range(shuffle_count)}
    with tempfile.TemporaryDirectory() as directory:
        shuffled = calibration.create_store(
            Path(directory, "store"), lengths, rows.values, **targets
        )
        count = sum(bool(shuffled.analyze(name, save=False).groups) for name in targets)
    print(f"{count} of {shuffle_count} shuffles of {column} gave a confirmed feature")
