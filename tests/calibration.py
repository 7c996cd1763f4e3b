"""The calibration suite: error rates under null hypotheses, and power on planted effects.

The tests run `CASES` at `QUICK_SCALE`, and the benchmarks at `FULL_SCALE`. A simulated corpus has
independent features, so each feature is one replication of a test.
"""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import saeml
from saeml.experiments import outcomes
from saeml_query.engine import statistics
from saeml_schema.format.id_ranges import compute_offsets, expand_ranges

SIDES = "side = 1", "side = 0"
PLANTED_COUNT = 40  # the first features have a real effect
PLANTED_RATES = 0.1, 0.5  # their presence on the right and on the left, at any length


class Scale(NamedTuple):
    text_count: int
    width: int
    replication_count: int  # of a statistic that is one number per corpus


QUICK_SCALE, FULL_SCALE = Scale(400, 400, 40), Scale(1_000, 6_000, 300)


class Rates(NamedTuple):
    """A field is None where it does not apply."""

    false_positives: float | None = None  # the fraction of null p-values below 0.05
    tail: float | None = None  # and below 0.001
    discoveries: int | None = None  # null features at a false discovery rate of 0.05
    coverage: float | None = None  # of 95% intervals
    power: float | None = None  # the fraction of planted effects that are significant
    trial_count: int = 0


class Case(NamedTuple):
    name: str
    condition: str
    run: Callable[[Path, np.random.Generator, Scale], Rates]
    min_power: float = 0.8  # at QUICK_SCALE


def run_case(case, directory, scale):
    """Run `case` on a seed that depends on its condition only, so cases can share a store."""
    seed = zlib.crc32(case.condition.encode())
    with warnings.catch_warnings(action="ignore", category=saeml.SaedbWarning):
        return case.run(directory / str(seed), np.random.default_rng(seed), scale)


def create_store(path, lengths, matrix, text_ids=None, **columns):
    """`matrix` has the token rows of texts with `lengths`. `text_ids` may repeat some texts."""
    text_ids = np.arange(len(lengths)) if text_ids is None else text_ids
    matrix = matrix[expand_ranges(compute_offsets(lengths)[text_ids], lengths[text_ids])]
    rows = [
        {"text": f"{'a' * lengths[text_id]} {text_id}"}
        | {name: values.item(index) for name, values in columns.items()}
        for index, text_id in enumerate(text_ids)
    ]
    store = saeml.create(path)
    store.append(rows, matrix, tokens=[["a"] * length for length in lengths[text_ids]], sae="s")
    return store


def simulate_activations(rng, lengths, counts):
    """Return token rows in which text `i` has `counts[i, feature]` skewed values of a feature."""
    texts, features = np.nonzero(counts)
    sizes = counts[texts, features]
    rows = expand_ranges(compute_offsets(lengths)[texts], sizes)
    values = rng.lognormal(0, 0.7, len(rows)).astype(np.float32)
    shape = lengths.sum(), counts.shape[1]
    return csr_array((values, (rows, np.repeat(features, sizes))), shape=shape)


def draw_lengths(rng, count, sigma=0.4):
    return np.maximum(rng.lognormal(np.log(16), sigma, count), 2)


@dataclass(frozen=True)
class Corpus:
    """Features fire at random per token, from a few times in the corpus to most texts."""

    length_ratio: float = 1  # of the left side to the right
    length_sigma: float = 0.4
    left_fraction: float = 0.5
    has_duplicates: bool = False
    cluster_count: int = 0  # of unequal sizes; each is on one side, and has its own feature rates
    has_confounder: bool = False  # the column `topic` changes both the side and the features
    is_paired: bool = False  # partners have similar lengths, and the same `item`
    has_outliers: bool = False  # in the column `score`, which otherwise follows the side

    def open_store(self, path, rng, scale):
        if path.exists():
            return saeml.open(path)
        count, width = scale.text_count * (2 if self.cluster_count else 1), scale.width
        items = units = np.arange(count)
        if self.cluster_count:
            shares = rng.dirichlet(np.full(self.cluster_count, 4))
            units = rng.choice(self.cluster_count, count, p=shares)
        sides = ((units + 0.5) / (units.max() + 1) < self.left_fraction).astype(int)
        lengths = draw_lengths(rng, count, self.length_sigma)
        if self.is_paired:
            items = items % (count // 2)
            lengths = lengths[items] * rng.lognormal(0, 0.1, count)
        lengths = np.ceil(lengths * self.length_ratio**sides).astype(int)
        rates = np.exp(rng.uniform(np.log(3 / lengths.sum()), np.log(0.1), width))
        topics = (rng.random(count) < 0.25 + 0.5 * sides).astype(int)
        if self.cluster_count:
            rates = rates * rng.gamma(1, size=(self.cluster_count, width))[units]
        if self.has_confounder:
            rates = rates * rng.gamma(1, size=(2, width))[topics]
        counts = rng.binomial(lengths[:, None], np.minimum(rates, 1))
        planted_rates = np.take(PLANTED_RATES, sides)[:, None]
        is_planted = rng.random((count, PLANTED_COUNT)) < planted_rates
        counts[:, :PLANTED_COUNT] = is_planted * (1 + lengths[:, None] // 12)
        scores = sides + 0.3 * rng.normal(size=count)[units]
        if self.has_outliers:
            scores[rng.choice(count, 3, replace=False)] = 8, 7, -8
        text_ids = np.arange(count)
        if self.has_duplicates:  # a third of each side repeats five of its texts
            originals = np.where(sides, 0, count - 5) + rng.integers(5, size=count)
            text_ids = np.where(rng.random(count) < 1 / 3, originals, text_ids)
        columns = {"side": sides, "item": items, "document": units, "score": scores}
        columns["topic"] = np.take(["a", "b"], topics)
        matrix = simulate_activations(rng, lengths, counts)
        return create_store(path, lengths, matrix, text_ids, **columns)


def summarize_features(result, bounds=None, planted_effect=None):
    """`bounds` is the prefix of the interval's columns. Coverage is of null and planted effects."""
    rows = result.df()
    is_planted, p = rows["feature"].to_numpy() < PLANTED_COUNT, rows["p"].to_numpy(float)
    null_p, coverage = p[~is_planted], None
    if bounds is not None:
        true_effects = np.where(is_planted, np.nan if planted_effect is None else planted_effect, 0)
        is_covered = (rows[f"{bounds}ci_low"] <= true_effects) & (
            true_effects <= rows[f"{bounds}ci_high"]
        )
        coverage = is_covered[~np.isnan(true_effects)].mean()
    discoveries = int((statistics.adjust_benjamini_hochberg(null_p) <= 0.05).sum())
    power = rows["significant"][is_planted].mean()
    rates = (null_p < 0.05).mean(), (null_p < 0.001).mean()
    return Rates(*rates, discoveries, coverage, power, len(null_p))


def run_diff(corpus, options, path, rng, scale):
    result = corpus.open_store(path, rng, scale).diff(*SIDES, **options)
    is_presence = options.get("pool") != "mean" and "rate" not in result.rows()[0]["test"]
    effect = np.diff(PLANTED_RATES)[0] if is_presence else None
    return summarize_features(result, "adjusted_", effect)


def run_raw_interval(corpus, options, path, rng, scale):
    result = corpus.open_store(path, rng, scale).diff(*SIDES, **options)
    rates = summarize_features(result, "", np.diff(PLANTED_RATES)[0])
    return Rates(coverage=rates.coverage, trial_count=rates.trial_count)


def run_correlate(corpus, options, path, rng, scale):
    return summarize_features(corpus.open_store(path, rng, scale).correlate("score", **options), "")


def simulate_pairs(rng, pair_count, rates, shared_rates):
    """Return lengths and activations of pairs that share length, and features at `shared_rates`."""
    lengths = np.tile(draw_lengths(rng, pair_count, 0.6), 2) * rng.lognormal(0, 0.1, 2 * pair_count)
    lengths = np.ceil(lengths).astype(int)
    counts = rng.binomial(lengths[:, None], rates)
    is_shared = np.tile(rng.random((pair_count, len(rates))) < shared_rates, (2, 1))
    return lengths, simulate_activations(rng, lengths, np.maximum(counts, is_shared))


def run_shared(path, rng, scale):
    rates = np.exp(rng.uniform(np.log(0.2 / scale.text_count), np.log(0.1), scale.width))
    rates[:PLANTED_COUNT], shared_rates = 0.01, 0.1 * (np.arange(scale.width) < PLANTED_COUNT)
    sides, items = np.divmod(np.arange(2 * scale.text_count), scale.text_count)
    pairs = simulate_pairs(rng, scale.text_count, rates, shared_rates)
    return summarize_features(
        create_store(path, *pairs, side=sides, item=items).shared(*SIDES, "item")
    )


def run_jaccard(pair_count, path, rng, scale):
    """Each value of `trial` is a replication. In the last sixth, pairs share some features."""
    trial_count = max(scale.replication_count * 30 // pair_count, 6)
    trials, rates = np.arange(trial_count * 6 // 5).repeat(pair_count), np.full(60, 0.02)
    pairs = simulate_pairs(rng, len(trials), rates, 0.1 * (trials >= trial_count)[:, None])
    sides, items = np.divmod(np.arange(2 * len(trials)), len(trials))
    store = create_store(path, *pairs, side=sides, item=items, trial=np.tile(trials, 2))
    rows = store.jaccard(*SIDES, "item", by="trial", pool="any", threshold=0).df()
    null, planted = rows[:trial_count], rows[trial_count:]
    is_covered = (null["excess_ci_low"] <= 0) & (null["excess_ci_high"] >= 0)
    power = (planted["excess_ci_low"] > 0).mean()
    return Rates(
        (null["excess_ci_low"] > 0).mean(), None, None, is_covered.mean(), power, len(null)
    )


def run_bootstrap(has_clusters, path, rng, scale):
    """The mean of 30 skewed overlaps, or of 30 clusters of 1 to 9 correlated ones."""
    is_covered = []
    for _ in range(4 * scale.replication_count):
        clusters = np.arange(30).repeat(rng.integers(1, 10, 30) if has_clusters else 1)
        values = (rng.beta(2, 6, 30)[clusters] + rng.beta(2, 6, len(clusters))) / 2
        low, high = statistics.bootstrap_interval(values, 0, clusters if has_clusters else None)
        is_covered.append(low <= 0.25 <= high)
    return Rates(coverage=np.mean(is_covered), trial_count=len(is_covered))


def run_sign_flip(path, rng, scale):
    differences = rng.laplace(size=(scale.replication_count, 30))
    null = np.array([statistics.run_sign_flip_test(row) for row in differences])
    planted = np.array([statistics.run_sign_flip_test(row + 1) for row in differences[::4]])
    return Rates((null < 0.05).mean(), power=(planted < 0.05).mean(), trial_count=len(null))


def run_pearson(point_count, path, rng, scale):
    x, noise = rng.normal(size=(2, 4 * scale.replication_count, point_count))
    null = list(map(statistics.compute_pearson, x, noise))
    planted = list(map(statistics.compute_pearson, x, 0.8 * x + 0.6 * noise))
    rejected, power = (np.mean([fit["p"] < 0.05 for fit in fits]) for fits in (null, planted))
    coverage = np.mean([fit["ci_low"] <= 0.8 <= fit["ci_high"] for fit in planted])
    return Rates(rejected, coverage=coverage, power=power, trial_count=len(null))


def run_accuracy(path, rng, scale):
    accuracies = rng.uniform(0.02, 0.98, scale.width)
    low, high = statistics.compute_wilson_interval(rng.binomial(50, accuracies), np.array(50))
    is_covered = (low <= accuracies) & (accuracies <= high)
    return Rates(coverage=is_covered.mean(), trial_count=scale.width)


def run_accuracy_gain(path, rng, scale):
    """Two variants answer 200 questions of varying difficulty. The planted gain is 0.15."""
    chances, results = rng.uniform(0.1, 0.8, (200, scale.width)), []
    for gain in (0, 0.15):
        left, right = (rng.random(chances.shape) < chances + shift for shift in (gain, 0))
        p = statistics.run_mcnemar_test((left & ~right).sum(0), (right & ~left).sum(0))
        changes = (left.astype(float) - right).T[: 2 * scale.replication_count]
        low, high = np.array(list(map(statistics.bootstrap_interval, changes))).T
        results.append((p, ((low <= gain) & (gain <= high)).mean()))
    (null_p, _), (planted_p, coverage) = results
    rates = (null_p < 0.05).mean(), (null_p < 0.001).mean()
    return Rates(*rates, None, coverage, (planted_p < 0.05).mean(), len(changes))


def run_controls(path, rng, scale):
    """Each of two interventions has 20 controls. The first is like them, and the second is not."""
    trial_count, names = scale.replication_count // 3, ["null", "planted"]
    runs = [(name, None) for name in names] + [
        (f"{name} {i}", name) for name in names for i in range(20)
    ]
    deltas = pd.DataFrame(runs * trial_count, columns=["intervention", "control_for"])
    trials = np.arange(trial_count).repeat(len(runs))
    changes = rng.normal(size=len(deltas)) + 4 * (deltas["intervention"] == "planted")
    deltas = deltas.assign(**dict.fromkeys(outcomes._PROMPT_KEY, trials))
    deltas = deltas.assign(**dict.fromkeys(outcomes._EFFECT_COLUMNS, changes), trial=trials)
    effects = outcomes.compute_effects(deltas, ["trial"])
    rejected, power = (effects["p"] < 0.05).groupby(effects["intervention"]).mean()[names]
    return Rates(rejected, power=power, trial_count=trial_count)


def build_corpus_cases(condition, corpus, *, min_power=0.8, **options):
    """Return the cases of `diff`, `diff --pool mean` and `correlate`, which share one store."""
    flags = "".join(f" --{name}" for name in options)
    runs = {
        f"diff{flags}": partial(run_diff, corpus, options),
        f"diff --pool mean{flags}": partial(run_diff, corpus, options | {"pool": "mean"}),
    }
    if not corpus.is_paired and corpus.length_sigma:
        runs[f"correlate{flags}"] = partial(run_correlate, corpus, options)
    if corpus.length_ratio == 1 and not (corpus.has_confounder or corpus.has_outliers):
        runs[f"diff{flags}, raw interval"] = partial(run_raw_interval, corpus, options)
    names = list(runs)[2:] if corpus.has_outliers else runs
    return [Case(name, condition, runs[name], min_power) for name in names]


CASES = [
    *build_corpus_cases("Equal lengths", Corpus()),
    *build_corpus_cases("One side 1.25 times as long", Corpus(1.25)),
    *build_corpus_cases("One side twice as long", Corpus(2), min_power=0.5),
    *build_corpus_cases("Lengths that do not overlap", Corpus(2, length_sigma=0)),
    *build_corpus_cases("No overlap, 6 times as long", Corpus(6, length_sigma=0)),
    *build_corpus_cases("A third are duplicates", Corpus(has_duplicates=True)),
    *build_corpus_cases("One side is 5%", Corpus(left_fraction=0.05), min_power=0),
    *build_corpus_cases("A confounder", Corpus(1.25, has_confounder=True), covariate="topic"),
    *build_corpus_cases("60 clusters", Corpus(cluster_count=60), cluster="document"),
    *build_corpus_cases(
        "6 clusters against 34, and longer",
        Corpus(1.25, left_fraction=0.15, cluster_count=40),
        cluster="document",
        min_power=0,
    ),
    *build_corpus_cases(
        "Pairs, one side 1.5 times as long", Corpus(1.5, is_paired=True), on="item"
    ),
    *build_corpus_cases("Pairs, 6 times as long", Corpus(6, is_paired=True), on="item"),
    *build_corpus_cases("Outliers in the target", Corpus(has_outliers=True), min_power=0),
    Case("shared", "Pairs that share only length", run_shared),
    Case("jaccard: excess", "30 pairs that share only length", partial(run_jaccard, 30)),
    Case("jaccard: excess", "600 pairs that share only length", partial(run_jaccard, 600)),
    Case("jaccard, studies: bootstrap", "30 skewed values", partial(run_bootstrap, False)),
    Case("jaccard --cluster: bootstrap", "30 unequal clusters", partial(run_bootstrap, True)),
    Case("studies: sign-flip test", "30 heavy-tailed differences", run_sign_flip),
    Case("studies: Pearson's r", "10 normal points", partial(run_pearson, 10)),
    Case("eval, studies: accuracy", "50 questions", run_accuracy),
    Case("eval: p against controls", "20 exchangeable controls", run_controls),
    Case("studies: gain in accuracy", "200 paired questions", run_accuracy_gain),
]
