"""The calibration cases of `probe` and `analyze`, which extend those of `calibration`.

Each gives one answer per corpus, so a replication is a disjoint block of a corpus's features.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from calibration import PLANTED_COUNT, Case, Corpus, Rates
from saeml_query.engine.comparison.probe_scores import FOLD_COUNT, score_auc
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.selection import build_selection
from saeml_query.measures.analysis.confirmation import confirm_features
from saeml_query.measures.probe import compute_probe

# The scores of one planted feature in the population. Its presence is 0.5 against 0.1, and its
# values are log-normal with σ = 0.7. `score` is the side plus noise with σ = 0.3.
_MEAN, _MEAN_SQUARE = np.exp(0.7**2 / 2), np.exp(2 * 0.7**2)
_COVARIANCE, _VARIANCE = 0.25 * 0.4 * _MEAN, 0.3 * _MEAN_SQUARE - (0.3 * _MEAN) ** 2
PLANTED_SCORES = {"side": 0.7, "score": _COVARIANCE**2 / _VARIANCE / (0.25 + 0.3**2)}


def select_blocks(store, blocks):
    for features in blocks:
        yield replace(build_selection(store.snapshot), features=FeatureFilter({"s": features}))


def split_null_features(scale):
    return np.array_split(np.arange(PLANTED_COUNT, scale.width), scale.replication_count // 5)


def run_analyze(corpus, target, options, path, rng, scale):
    """A false positive is a replication with any confirmed feature."""
    store, options = (
        corpus.open_store(path, rng, scale),
        {"covariate": None, "cluster": None} | options,
    )
    blocks = [np.arange(scale.width), *split_null_features(scale)]
    whole, *nulls = (
        confirm_features(selection, target, target_type=None, fdr=0.05, seed=seed, **options)
        for seed, selection in enumerate(select_blocks(store, blocks))
    )
    is_planted = whole.confirmed["feature"].drop_duplicates() < PLANTED_COUNT
    return Rates(
        false_positives=np.mean([len(result.confirmed) > 0 for result in nulls]),
        power=is_planted.sum() / PLANTED_COUNT,
        trial_count=len(nulls),
    )


def run_probe(corpus, target, options, path, rng, scale):
    """A positive is an interval above both the baseline and chance, as in the report."""
    store, options = (
        corpus.open_store(path, rng, scale),
        {"covariate": None, "cluster": None} | options,
    )
    options |= {"target_type": None, "pool": "any", "threshold": 0.0}
    null_blocks, chance = split_null_features(scale), 0.5 if target == "side" else 0

    def fit_probes(blocks, k):
        selections = enumerate(select_blocks(store, blocks))
        return [compute_probe(s, target, k=k, seed=i, **options).rows()[0] for i, s in selections]

    def compute_positive_rate(rows):
        return np.mean([row["ci_low"] > max(row["baseline"], chance) for row in rows])

    nulls = fit_probes(null_blocks, 5)
    singles = fit_probes(np.arange(PLANTED_COUNT)[: len(null_blocks), None], 1)
    expectations = [(row, PLANTED_SCORES[target]) for row in singles]
    if target == "side" and corpus.length_ratio == 1:  # otherwise the null features carry length
        expectations += [(row, chance) for row in nulls]
    return Rates(
        false_positives=compute_positive_rate(nulls),
        coverage=np.mean(
            [row["ci_low"] <= expected <= row["ci_high"] for row, expected in expectations]
        ),
        power=compute_positive_rate(fit_probes(np.arange(PLANTED_COUNT).reshape(2, -1), 20)),
        trial_count=len(nulls),
    )


def run_auc_interval(unit_count, unit_size, path, rng, scale):
    """A linear discriminant on five features, which vary by unit. A unit has one class."""
    units = np.arange(unit_count).repeat(unit_size)
    codes, folds, scores = units % 2, units // 2 % FOLD_COUNT, []
    training_signs = (2 * codes - 1) * (folds != np.arange(FOLD_COUNT)[:, None])
    for _ in range(4 * scale.replication_count):
        inputs = rng.normal(size=(unit_count, 5))[units] + rng.normal(size=(len(units), 5))
        predictions = (inputs * (training_signs @ inputs)[folds]).sum(axis=1)
        scores.append(score_auc(np.outer(predictions, [-1, 1]), codes, folds=folds, units=units))
    _, low, high = np.array(scores).T
    coverage = ((low <= 0.5) & (high >= 0.5)).mean()
    return Rates((low > 0.5).mean(), coverage=coverage, trial_count=len(scores))


def build_cases(condition, corpus, min_power=0.8, **options):
    """`condition` must name the same corpus as in `calibration`, whose store it shares."""
    flags = "".join(f" --{name}" for name in options)
    targets = (
        {"classes": "side", "numbers": "score"}
        if corpus.left_fraction == 0.5
        else {"classes": "side"}
    )
    return [
        Case(f"{name}{flags}, {noun}", condition, partial(run, corpus, target, options), min_power)
        for name, run in (("analyze", run_analyze), ("probe", run_probe))
        for noun, target in targets.items()
    ]


CASES = [
    *build_cases("Equal lengths", Corpus(), min_power=0.7),
    *build_cases("One side twice as long", Corpus(2), min_power=0.15),
    *build_cases("A third are duplicates", Corpus(has_duplicates=True), min_power=0.4),
    *build_cases("One side is 5%", Corpus(left_fraction=0.05), min_power=0),
    *build_cases("60 clusters", Corpus(cluster_count=60), cluster="document"),
    Case("probe: AUC interval", "200 texts", partial(run_auc_interval, 200, 1)),
    Case("probe: AUC interval", "20 clusters", partial(run_auc_interval, 20, 10)),
]
