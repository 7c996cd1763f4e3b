"""Estimates the Jaccard overlap of matched pairs and its baseline, for `jaccard` and `compare`.

All comparisons share one blockwise scan, so a sentence is pooled once per pooling method. Each pair
retains only its intersection, left and right sizes. A sample of pairs also retains feature sets,
for the baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypedDict

import numpy as np

from saeml_query.arguments import Names, Pool, check_number
from saeml_query.engine import pooling
from saeml_query.engine.comparison.baselines import (
    MAX_EXACT_BASELINE_PAIRS,
    Baseline,
    ObservedPairs,
)
from saeml_query.engine.comparison.observations import (
    ObservationIndex,
    is_first_occurrence,
    select_independent_pairs,
)
from saeml_query.engine.comparison.pairs import Pairs
from saeml_query.engine.comparison.samples import LengthIndex
from saeml_query.engine.groups import group_by_option
from saeml_query.engine.pooling import SentencePooler, normalize_threshold
from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.selection import Selection
from saeml_query.engine.statistics import bootstrap_interval
from saeml_query.engine.vectors import SentenceVectors, compute_jaccard_index, iter_pairwise_jaccard
from saeml_schema.database import quote_literal
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
Comparisons = dict[int, Pairs]

_MAX_SAMPLE_PAIRS, _MAX_SAMPLE_ACTIVATIONS = 2_000, 9_000_000  # retained for the baseline


class OverlapOptions(TypedDict):
    """The keyword arguments that `jaccard` and `compare` share."""

    unlike: Names
    cluster: Names
    per_pair: bool
    retrieval: bool
    seed: int
    ignore_length: bool


def compute_retrieval_accuracy(feature_sets: SentenceVectors, pairs: Pairs, width: int) -> float:
    """Return the top-1 accuracy of retrieving each left sentence's match. Ties share the credit."""
    n_correct, has_distractors = 0.0, False
    left_sets, right_sets = feature_sets.take(pairs.left), feature_sets.take(pairs.right)
    for start, scores in iter_pairwise_jaccard(left_sets, right_sets, width):
        diagonal = np.arange(len(scores)), start + np.arange(len(scores))
        finite_scores = np.nan_to_num(scores)
        is_best = finite_scores == finite_scores.max(axis=1, keepdims=True)
        n_correct += (is_best[diagonal] / is_best.sum(axis=1)).sum()
        scores[diagonal] = np.nan
        has_distractors = has_distractors or bool(np.isfinite(scores).any())
    return n_correct / len(pairs.left) if has_distractors else np.nan


@dataclass(frozen=True)
class PoolingConfig:
    """The parameters that convert a sentence to a feature set."""

    pool: Pool
    threshold: float
    max_density: float | None

    def __post_init__(self) -> None:
        pooling.normalize_pool(self.pool)
        normalize_threshold(self.threshold)
        if self.max_density is not None:
            check_number("max_density", self.max_density, max_value=1)


class FeatureSetBuilder:
    """Builds sentences' feature sets under each config, pooling once per pooling method."""

    def __init__(
        self, selection: Selection, sae: Sae, configs: Sequence[PoolingConfig], n_sentences: int
    ) -> None:
        self._configs, context = configs, selection.context
        self.poolers: dict[Pool, SentencePooler] = {}
        self._is_dense: dict[float, np.ndarray] = {}  # a feature mask per max_density
        for config in sorted(configs, key=lambda config: config.threshold):
            if config.pool not in self.poolers:
                # Pool at the lowest threshold, and keep the values if a higher one needs them.
                thresholds = {other.threshold for other in configs if other.pool == config.pool}
                self.poolers[config.pool] = SentencePooler(
                    selection, sae, config.pool, config.threshold, n_sentences, len(thresholds) > 1
                )
            if config.max_density is not None:
                where = f"density > {quote_literal(float(config.max_density))}"
                sql = f"SELECT feature FROM {context.select_feature_stats(sae)} WHERE {where}"
                dense_features = context.fetch_arrays(sql)["feature"]
                self._is_dense[config.max_density] = np.isin(np.arange(sae.width), dense_features)

    def build_sets(self, ids: np.ndarray, in_parallel: bool) -> list[SentenceVectors]:
        poolers = self.poolers.items()
        pooled = {pool: pooler.pool_sentences(ids, in_parallel) for pool, pooler in poolers}
        sets_by_config = []
        for config in self._configs:
            sets, threshold = pooled[config.pool], normalize_threshold(config.threshold)
            if threshold > self.poolers[config.pool].threshold:
                sets = sets.filter_entries(sets.values > threshold)
            if config.max_density is not None:
                sets = sets.filter_entries(~self._is_dense[config.max_density][sets.features])
            sets_by_config.append(sets)
        return sets_by_config


class OverlapEstimator:
    """Builds rows with `group_id = config_index * n_comparisons + comparison_id`."""

    def __init__(
        self,
        selection: Selection,
        comparisons: Comparisons,
        configs: Sequence[PoolingConfig],
        options: OverlapOptions,
    ) -> None:
        self.selection, self.comparisons, self.configs = selection, comparisons, configs
        self.n_comparisons = max(comparisons) + 1
        self.seed, self.with_retrieval = int(options["seed"]), options["retrieval"]
        self.observations = ObservationIndex(selection, sort_unique(_stack_pairs(comparisons)))
        right_ids = sort_unique(_stack_pairs(comparisons)[1])
        self.lengths = None if options["ignore_length"] else LengthIndex(selection, right_ids)
        self.categories = group_by_option(selection, options["unlike"])
        self.clusters = group_by_option(selection, options["cluster"])

    def query_per_pair(self, sae: Sae) -> str | None:
        if not (comparisons := self._filter_ingested(sae)):
            return None
        counts, _, _ = self._count_overlaps(sae, comparisons, np.empty(0, np.int64))
        return format_sql("per_pair", overlap=self._register_counts(comparisons, counts))

    def query_means(self, sae: Sae, extra_columns: str = "") -> str | None:
        if not (comparisons := self._filter_ingested(sae)):
            return None
        cases = list(product(enumerate(self.configs), comparisons.items()))
        observed = [self._attach_ids(sae, config.pool, pairs) for (_, config), (_, pairs) in cases]
        samples = [self._sample_distinct_pairs(sae, pairs) for pairs in observed]
        kept_ids = [
            (pairs.sentence_ids if self.with_retrieval else pairs.sentence_ids[:, sample]).ravel()
            for pairs, sample in zip(observed, samples, strict=True)
        ]
        counts, config_sets, builder = self._count_overlaps(
            sae, comparisons, sort_unique(*kept_ids)
        )
        case_stops = np.cumsum([len(pairs.left) for _, (_, pairs) in cases])
        scores, rows = np.split(compute_jaccard_index(*counts), case_stops), []
        for case, ((config_index, config), (comparison_id, pairs)) in enumerate(cases):
            feature_sets, pooler = config_sets[config_index], builder.poolers[config.pool]
            is_independent = select_independent_pairs(*observed[case].observation_ids)
            clusters = self.clusters.get_group_ids(pairs.left) if self.clusters else None
            baseline = observed[case].compute_baseline(
                pooler, feature_sets, samples[case], self.seed
            )
            pair_scores = np.where(is_independent, scores[case], np.nan)
            interval = bootstrap_interval(pair_scores, self.seed, clusters, bounds=(0, 1))
            excess = self._estimate_excess(pair_scores, baseline, clusters)
            mean = baseline.mean
            if observed[case].right_lengths is not None and not np.isnan(excess[0]):
                # The sample's baseline varies with the sampled lengths, and its excess does not.
                mean = max(np.nanmean(pair_scores) - excess[0], 0)
            accuracy = np.nan
            if self.with_retrieval:
                accuracy = compute_retrieval_accuracy(feature_sets, pairs, sae.width)
            group_id = config_index * self.n_comparisons + comparison_id
            sizes = pairs.unpaired_count, int(is_independent.sum())
            rows.append((group_id, *interval, mean, *excess, accuracy, *sizes))
        names = ["group_id", "ci_low", "ci_high", "baseline", "excess", "excess_ci_low"]
        names += ["excess_ci_high", "retrieval", "unpaired", "n_distinct"]
        columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        overlap, context = self._register_counts(comparisons, counts), self.selection.context
        estimates = context.register_arrays("estimates", columns, "the bootstrap and the baseline")
        retrieval = ", retrieval" if self.with_retrieval else ""
        tables = {"overlap": overlap, "estimates": estimates}
        return format_sql("means", **tables, retrieval=retrieval, extra_columns=extra_columns)

    def _estimate_excess(
        self, scores: np.ndarray, baseline: Baseline, clusters: np.ndarray | None
    ) -> tuple[float, float, float]:
        """Return the mean excess of `scores` over their own baselines, and its interval."""
        if np.isnan(excesses := scores - baseline.by_pair).all():
            return np.nan, np.nan, np.nan
        excess, terms = float(np.nanmean(excesses)), excesses - baseline.right_influence
        terms += excess - np.nanmean(terms)
        return excess, *bootstrap_interval(terms, self.seed, clusters, bounds=(-1, 1))

    def _filter_ingested(self, sae: Sae) -> Comparisons:
        return {
            comparison_id: ingested
            for comparison_id, pairs in self.comparisons.items()
            if len((ingested := pairs.filter_ingested(self.selection, sae)).left)
        }

    def _attach_ids(self, sae: Sae, pool: Pool, pairs: Pairs) -> ObservedPairs:
        ids = pairs.sentence_ids
        categories = self.categories.get_group_ids(ids) if self.categories else None
        lengths = self.lengths.get_lengths(sae, pairs.right) if self.lengths else None
        lengths = lengths if lengths is not None and np.ptp(lengths) else None
        return ObservedPairs(ids, self.observations.get_ids(sae, pool, ids), categories, lengths)

    def _sample_distinct_pairs(self, sae: Sae, pairs: ObservedPairs) -> np.ndarray:
        """Return the indices of the pairs whose feature sets are retained for the baseline."""
        indices = np.flatnonzero(is_first_occurrence(*pairs.observation_ids))
        pair_activations = 2 * pooling.estimate_sentence_activations(self.selection, sae)
        max_pairs = int(_MAX_SAMPLE_ACTIVATIONS / pair_activations)
        n_pairs = min(len(indices), _MAX_SAMPLE_PAIRS, max(max_pairs, MAX_EXACT_BASELINE_PAIRS + 1))
        rng = np.random.default_rng(self.seed)
        return indices[np.sort(rng.choice(len(indices), n_pairs, replace=False))]

    def _count_overlaps(
        self, sae: Sae, comparisons: Comparisons, kept_ids: np.ndarray
    ) -> tuple[np.ndarray, list[SentenceVectors], FeatureSetBuilder]:
        """Return all pairs' set sizes by config, the feature sets of `kept_ids`, and a builder."""
        pair_ids = _stack_pairs(comparisons)
        builder = FeatureSetBuilder(self.selection, sae, self.configs, len(sort_unique(pair_ids)))
        poolers = [builder.poolers[config.pool] for config in self.configs]

        def count_block(sides: np.ndarray) -> tuple[np.ndarray, list[SentenceVectors]]:
            config_sets = builder.build_sets(ids := sort_unique(sides), in_parallel=False)
            cases = zip(poolers, config_sets, strict=True)
            sizes = np.stack([pooler.count_overlaps(sets, sides) for pooler, sets in cases], axis=1)
            return sizes, [sets.take(ids[np.isin(ids, kept_ids)]).copy() for sets in config_sets]

        counts, blocks = np.empty((3, len(self.configs), pair_ids.shape[1]), np.int32), []
        for rows, block in pooling.map_pair_blocks(self.selection, sae, pair_ids, count_block):
            counts[..., rows] = block[0]
            blocks.append(block[1])
        retained_sets = [SentenceVectors.concatenate(sets) for sets in zip(*blocks, strict=True)]
        return counts.reshape(3, -1), retained_sets, builder

    def _register_counts(self, comparisons: Comparisons, counts: np.ndarray) -> str:
        pair_counts = [len(pairs.left) for pairs in comparisons.values()]
        config_offsets = np.arange(len(self.configs)) * self.n_comparisons
        group_ids = (config_offsets[:, None] + np.repeat(list(comparisons), pair_counts)).ravel()
        sentence_ids = np.tile(_stack_pairs(comparisons), len(self.configs))
        names = "group_id", "left_sentence", "right_sentence", "shared", "left_size", "right_size"
        columns = dict(zip(names, [group_ids, *sentence_ids, *counts], strict=True))
        return self.selection.context.register_arrays("overlap", columns, "each pair's set sizes")


def _stack_pairs(comparisons: Comparisons) -> np.ndarray:
    return np.concatenate([pairs.sentence_ids for pairs in comparisons.values()], axis=1)
