"""Tests every feature of one SAE between groups, or between the sides of pairs.

Rates and means count all sentences, and tests count each observation once. Counts of presence get
an exact or stratified test. Values, covariates and clusters get a regression. Where the sides'
lengths cannot be matched, a feature must also differ in its rate of active tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from saeml_query.arguments import Pool
from saeml_query.engine import statistics
from saeml_query.engine.comparison import stratified
from saeml_query.engine.comparison.observations import select_independent_pairs
from saeml_query.engine.comparison.regression import Regression
from saeml_query.engine.comparison.samples import Sample, assign_strata
from saeml_query.engine.comparison.sums import (
    Accumulator,
    CellCounts,
    CellTotals,
    PairCounts,
    scan_sums,
)
from saeml_query.engine.pooling import SentencePooler, normalize_pool
from saeml_query.engine.query_context import Columns
from saeml_query.engine.selection import Selection
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import get_tile_bytes

MAX_BATCH_BYTES = 2**26  # of the groups that share a scan
# The suffixes of a test's name where the sides cannot be compared at equal length.
RATE_SUFFIX, UNADJUSTED_SUFFIX = " + rate", ", length ignored"
_MAX_SIMILAR_LENGTH_RATIO = 1.1
_MIN_EFFICIENCY = 0.25  # of stratifying by length; below it, the lengths count as not overlapping


class TestOptions(NamedTuple):
    pool: Pool = "any"
    threshold: float = 0.0
    ignore_length: bool = False


class PairSide(NamedTuple):
    selection: Selection
    sae: Sae
    sample: Sample  # one row per pair


class _Test(NamedTuple):
    name: str
    difference: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p: np.ndarray


class _Sides(NamedTuple):
    """Totals of the left and the right side, along the first axis of each array."""

    sizes: np.ndarray
    tokens: np.ndarray  # the sentences' total length
    counts: np.ndarray  # of sentences with each feature
    moments: np.ndarray  # the `CellTotals` of each feature; empty if values are not pooled

    @property
    def means(self) -> np.ndarray:
        return np.asarray(self.moments[..., 0] / self.sizes[:, None])

    def compute_skew_factor(self) -> np.ndarray:
        """Return how far each feature's sample variances understate that of the means' difference.

        A value per token is large and rare in short texts. If they happen to lack the feature, the
        variance that it would have there must be inferred from the long texts.
        """
        sizes, lengths = self.sizes, np.maximum(self.tokens / self.sizes, 1)
        variances = np.maximum(self.moments[..., 1] / sizes[:, None] - self.means**2, 0)
        per_token = sizes * lengths**2 @ variances / (sizes @ lengths)
        pooled = sizes @ variances / sizes.prod()
        observed = np.maximum(1 / sizes @ variances, pooled)
        inferred = per_token * (1 / (sizes * lengths)).sum()
        return np.maximum(inferred / np.where(observed > 0, observed, 1), 1)


@dataclass(frozen=True)
class _Models:
    """The regressions of one comparison. Each is None if the comparison does not need it."""

    name: str
    raw: Regression | None
    adjusted: Regression | None
    rate: Regression | None
    is_length_unmatched: bool  # length should be adjusted for, but the sides do not overlap in it

    @classmethod
    def build(
        cls,
        sample: Sample,
        is_tested: np.ndarray,
        is_left: np.ndarray | None,  # None for pairs
        controls: np.ndarray,
        *,
        width: int,
        pool: Pool,
        is_length_unmatched: bool,
    ) -> "_Models":
        def build_regression(controls: np.ndarray, uses_values: bool) -> Regression:
            clusters = None if sample.cluster_ids is None else sample.cluster_ids[is_tested]
            target = None if is_left is None else is_left[is_tested]
            arrays = is_tested, target, controls[is_tested], clusters
            return Regression(*arrays, width=width, uses_values=uses_values)

        is_mean, with_rate = pool == "mean", is_length_unmatched and pool == "any"
        has_clusters, has_controls = sample.cluster_ids is not None, controls.any()
        name = "regression" if has_controls else "paired t" if is_left is None else "welch"
        raw = build_regression(controls[:, :0], is_mean) if is_mean or has_clusters else None
        adjusted = build_regression(controls, is_mean) if has_controls else raw
        rate = build_regression(controls, True) if with_rate else None
        return cls(
            "cluster-robust" if has_clusters else name, raw, adjusted, rate, is_length_unmatched
        )

    @property
    def accumulators(self) -> list[Accumulator]:
        models = dict.fromkeys(filter(None, [self.raw, self.adjusted, self.rate]))
        return [accumulator for model in models for accumulator in model.accumulators]


def compare_groups(
    selection: Selection,
    sae: Sae,
    sample: Sample,
    group_ids: Sequence[int],
    options: TestOptions = TestOptions(),  # noqa: B008
) -> Iterator[Columns]:
    """Yield the columns of each of `group_ids` against all other `sample.values`.

    Groups share a scan as far as one tile of memory allows. An empty side yields nothing.
    """
    tester, batch_bytes = _GroupTester(selection, sae, sample, options), 0
    batch: list[_Contrast] = []
    for group_id in group_ids:
        if contrast := tester.plan_contrast(group_id):
            batch.append(contrast)
            # A regression also holds about as many numbers per sentence as per feature.
            model_bytes = sum(table.byte_count for table in contrast.models.accumulators)
            batch_bytes += model_bytes * (1 + len(sample.values) // sae.width)
            has_totals = contrast.models.rate or options.pool == "mean"
            batch_bytes += sae.width * (56 if has_totals else 8)  # two cells of counts and totals
        if batch_bytes >= get_tile_bytes(MAX_BATCH_BYTES):
            yield from tester.run_contrasts(batch)
            batch, batch_bytes = [], 0
    if batch:
        yield from tester.run_contrasts(batch)


class _Contrast(NamedTuple):
    group_id: int
    sizes: np.ndarray  # observations by side and stratum; one stratum if lengths do not overlap
    models: _Models


class _GroupTester:
    """Compares groups of a sample with the rest of it."""

    def __init__(
        self, selection: Selection, sae: Sae, sample: Sample, options: TestOptions
    ) -> None:
        self._selection, self._sae, self._sample = selection, sae, sample
        self._options = options._replace(pool=normalize_pool(options.pool))
        self._is_tested = sample.mark_representatives()
        lengths = sample.lengths[self._is_tested] * (not options.ignore_length)
        self._strata = np.full(len(sample.values), -1)
        self._strata[self._is_tested] = assign_strata(lengths, len(lengths), sae.width)
        self._stratum_sizes = np.bincount(self._strata[self._is_tested], minlength=1)
        uses_regression = (
            options.pool == "mean" or sample.cluster_ids is not None or sample.covariates.size > 0
        )
        self._matched_controls = sample.build_controls(
            uses_regression and not options.ignore_length
        )

    def plan_contrast(self, group_id: int) -> _Contrast | None:
        sample, pool, totals = self._sample, self._options.pool, self._stratum_sizes
        if (is_left := sample.values == group_id).all() or not is_left.any():
            return None
        left_sizes = np.bincount(self._strata[is_left & self._is_tested], minlength=len(totals))
        sizes, controls = np.array([left_sizes, totals - left_sizes]), self._matched_controls
        if lacks_overlap := stratified.compute_efficiency(sizes) < _MIN_EFFICIENCY:
            sizes, controls = sizes.sum(axis=1, keepdims=True), sample.covariates
        arguments = sample, self._is_tested, is_left, controls
        models = _Models.build(
            *arguments, width=self._sae.width, pool=pool, is_length_unmatched=lacks_overlap
        )
        return _Contrast(group_id, sizes, models)

    def run_contrasts(self, contrasts: list[_Contrast]) -> Iterator[Columns]:
        sample, options, width = self._sample, self._options, self._sae.width
        slots = np.full(sample.values.max() + 1, len(contrasts))  # other groups share the last
        slots[[contrast.group_id for contrast in contrasts]] = np.arange(len(contrasts))
        cells, cell_count = 2 * slots[sample.values] + self._is_tested, 2 * len(contrasts) + 2
        with_rate = any(contrast.models.rate for contrast in contrasts)
        counts = CellCounts(cells, cell_count, width)
        totals = (
            CellTotals(cells, cell_count, width) if with_rate or options.pool == "mean" else None
        )
        by_stratum = CellCounts(self._strata, len(self._stratum_sizes), width)
        accumulators = [table for contrast in contrasts for table in contrast.models.accumulators]
        accumulators += [counts, totals] if totals else [counts]
        accumulators += [by_stratum] if len(self._stratum_sizes) > 1 else []
        pooler = _create_pooler(self._selection, self._sae, options, len(cells), with_rate)
        scan_sums([pooler], sample.sentence_ids[None], sample.cluster_ids, accumulators)

        arrays: list[np.ndarray] = [
            np.bincount(cells, weights, cell_count) for weights in (None, sample.lengths)
        ]
        arrays += [counts.sums, totals.sums if totals else np.empty((cell_count, width, 0))]
        arrays = [array.reshape(cell_count // 2, 2, *array.shape[1:]) for array in arrays]
        grand_totals = [array.sum(axis=0) for array in arrays]
        for slot, (group_id, sizes, models) in enumerate(contrasts):
            pairs = zip(arrays, grand_totals, strict=True)
            sides = [np.array([array[slot], total - array[slot]]) for array, total in pairs]
            everything, tested = _split_sides(sides)
            stratum_counts = by_stratum.sums if sizes.shape[1] > 1 else None
            tests, count = _test_counts(tested, sizes, stratum_counts, models), int(sizes.sum())
            yield _build_columns(everything, tested, tests, models, options, group_id, count)


def compare_pairs(left: PairSide, right: PairSide, options: TestOptions) -> Columns:
    """Return the columns of the left sentences against the right. The clusters are the left's."""
    pool, width, samples = normalize_pool(options.pool), left.sae.width, (left.sample, right.sample)
    is_tested = select_independent_pairs(*(sample.observation_ids for sample in samples))
    lengths, pair_count = np.array([sample.lengths for sample in samples]), len(is_tested)
    is_unmatched = not options.ignore_length and bool(np.ptp(lengths, axis=0).any())
    arrays = left.sample, is_tested, None, left.sample.covariates - right.sample.covariates
    models = _Models.build(*arrays, width=width, pool=pool, is_length_unmatched=is_unmatched)
    counts, with_rate = PairCounts(is_tested.astype(int), 2, width), models.rate is not None
    cells = is_tested + np.array([[0], [2]])
    totals = CellTotals(cells, 4, width) if with_rate or pool == "mean" else None
    poolers = [_create_pooler(left.selection, left.sae, options, 2 * pair_count, with_rate)] * 2
    if left.selection is not right.selection or left.sae != right.sae:
        poolers[1] = _create_pooler(right.selection, right.sae, options, 2 * pair_count, with_rate)
    sentence_ids = np.array([sample.sentence_ids for sample in samples])
    accumulators = models.accumulators + ([counts, totals] if totals else [counts])
    scan_sums(poolers, sentence_ids, left.sample.cluster_ids, accumulators)

    sums = [
        np.bincount(cells.ravel(), weights, 4).reshape(2, 2) for weights in (None, lengths.ravel())
    ]
    moments = totals.sums.reshape(2, 2, width, -1) if totals else np.empty((2, 2, width, 0))
    everything, tested = _split_sides([*sums, counts.sums[:, :2].swapaxes(0, 1), moments])
    tests = None
    if (n := int(is_tested.sum())) >= 2:
        on_left, on_right, both = counts.sums[1].astype(np.int64)
        interval = statistics.compute_newcombe_interval(on_left, n, on_right, n, both)
        p = statistics.run_mcnemar_test(on_left - both, on_right - both)
        tests = (_Test("mcnemar", (on_left - on_right) / n, *interval, p),) * 2
    return _build_columns(everything, tested, tests, models, options, 0, n)


def has_unequal_lengths(*mean_lengths: float) -> bool:
    return max(mean_lengths) > _MAX_SIMILAR_LENGTH_RATIO * min(mean_lengths)


def _create_pooler(
    selection: Selection, sae: Sae, options: TestOptions, n_sentences: int, with_rate: bool
) -> SentencePooler:
    with_values = with_rate or options.pool == "mean"
    arguments = selection, sae, options.pool, options.threshold, n_sentences, with_values
    return SentencePooler(*arguments, as_rates=with_rate)


def _split_sides(arrays: list[np.ndarray]) -> tuple[_Sides, _Sides]:
    """Return the totals of all sentences and of the tested ones, which axis 1 of `arrays` has."""
    return _Sides(*(array.sum(axis=1) for array in arrays)), _Sides(
        *(array[:, 1] for array in arrays)
    )


def _test_counts(
    tested: _Sides, sizes: np.ndarray, counts: np.ndarray | None, models: _Models
) -> tuple[_Test, _Test] | None:
    """Return the raw and the adjusted test of presence, for strata with `sizes` and `counts`."""
    (left, right), (n_left, n_right) = tested.counts.astype(np.int64), tested.sizes.tolist()
    if min(n_left, n_right) < 2:
        return None
    interval = statistics.compute_newcombe_interval(left, n_left, right, n_right)
    raw = _Test("fisher", left / n_left - right / n_right, *interval, np.ones(len(left)))
    if models.adjusted:
        return raw, raw
    if counts is None:  # one stratum
        return raw, raw._replace(p=statistics.run_fisher_test(left, n_left, right, n_right))
    estimate = stratified.estimate_mantel_haenszel(left, counts, sizes)
    return raw, _Test("cmh", *estimate, stratified.run_cmh_test(left, counts, sizes))


def _build_columns(
    everything: _Sides,
    tested: _Sides,
    count_tests: tuple[_Test, _Test] | None,  # None if a side has under two observations
    models: _Models,
    options: TestOptions,
    group_id: int,
    distinct_count: int,
) -> Columns:
    """Return a row for each feature that is active on either side."""
    is_mean, features = options.pool == "mean", np.flatnonzero(everything.counts.sum(axis=0))

    def run_regression(model: Regression) -> _Test:
        is_skewed = is_mean and not options.ignore_length
        estimates = model.estimate(tested.compute_skew_factor() if is_skewed else 1.0)
        low, high = np.clip(estimates.interval, *statistics.UNBOUNDED if is_mean else (-1, 1))
        return _Test(models.name, estimates.coefficient, low, high, estimates.p)

    raw, adjusted = (
        count_tests or (_Test("none", *np.full((4, tested.counts.shape[1]), np.nan)),) * 2
    )
    if count_tests and models.raw:
        raw = adjusted = run_regression(models.raw)
    if count_tests and models.adjusted and models.adjusted is not models.raw:
        adjusted = run_regression(models.adjusted)
    if count_tests and models.rate:
        adjusted = _require_rate_difference(adjusted, models.rate, tested)
    means = rates = everything.counts / everything.sizes[:, None]
    columns = {"left_rate": rates[0], "right_rate": rates[1]}
    if is_mean:
        means = everything.means
        columns |= {"left_mean": means[0], "right_mean": means[1]}
    columns |= {"difference": means[0] - means[1], "ci_low": raw.low, "ci_high": raw.high}
    columns |= {"adjusted_difference": adjusted.difference, "p": adjusted.p}
    columns |= {"adjusted_ci_low": adjusted.low, "adjusted_ci_high": adjusted.high}
    columns = {name: column[features] for name, column in columns.items()}
    left_length, right_length = everything.tokens / everything.sizes
    is_unequal = has_unequal_lengths(left_length, right_length)
    if count_tests and models.is_length_unmatched and is_unequal and not models.rate:
        adjusted = adjusted._replace(name=adjusted.name + UNADJUSTED_SUFFIX)
    constants: dict[str, float | str] = {
        "group_id": group_id,
        "distinct": distinct_count,
        "test": adjusted.name,
    }
    constants |= {"left_length": left_length, "right_length": right_length}
    columns |= {name: np.broadcast_to(value, len(features)) for name, value in constants.items()}
    q = statistics.adjust_benjamini_hochberg(columns["p"])
    return columns | {"feature": features.astype(np.int32), "q": q}


def _require_rate_difference(presence: _Test, model: Regression, tested: _Sides) -> _Test:
    """Combine `presence` with the test of active tokens per token: both must point one way.

    The rates' difference is scaled to units of presence by the feature's overall ratio of presence
    to rate. The estimate, and each bound, is then the one nearer zero, or 0 if their signs differ.
    """
    estimates, rates = model.estimate(tested.compute_skew_factor()), tested.means.sum(axis=0)
    scale = 1 / tested.sizes @ tested.counts / np.where(rates > 0, rates, 1)
    rate = scale * np.array([estimates.coefficient, *estimates.interval])
    difference, low, high = np.median([np.array(presence[1:4]), rate, np.zeros_like(rate)], axis=0)
    p = np.maximum.reduce([presence.p, estimates.score_p, difference == 0])
    return _Test(presence.name + RATE_SUFFIX, difference, low, high, p)
