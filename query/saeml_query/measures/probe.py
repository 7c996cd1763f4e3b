"""The `probe` measure: how well a few features predict a target, by cross-validation.

The result is that of scikit-learn's `SelectKBest`, `StandardScaler` and `LogisticRegression` or
`Ridge` in each fold. The matrix of all features is never built: one scan sums each fold's moments,
from which the F statistics follow, and a second reads only the selected features.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from saeml_query.arguments import Names, Numbers, Pool, TargetType, check_number, parse_integers
from saeml_query.engine.comparison.probe_scores import FOLD_COUNT, Score, score_auc, score_r2
from saeml_query.engine.comparison.samples import SampleLoader
from saeml_query.engine.comparison.splits import Split, count_units_by_class, split_sample
from saeml_query.engine.comparison.targets import Target, check_covariates, load_target
from saeml_query.engine.pooled_features import read_pooled_columns
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.result_builder import Rows, build_result_from_rows
from saeml_query.engine.selection import Selection
from saeml_query.render.result import Result
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import parse_columns
from saeml_schema.memory import check_memory

DEFAULT_FEATURE_COUNTS = 1, 5, 20
# The sample, its folds and their temporaries; and the copies that scaling and fitting make.
_BYTES_PER_SENTENCE, _BYTES_PER_DENSE_VALUE = 250, 48
_MAX_ITERATIONS = 1_000
_COLUMNS = parse_columns(
    "k INTEGER, metric VARCHAR, score DOUBLE, ci_low DOUBLE, ci_high DOUBLE, baseline DOUBLE,"
    "features INTEGER[]"
)


def compute_probe(
    selection: Selection,
    column: str,
    *,
    target_type: TargetType | None,
    k: Numbers,
    covariate: Names,
    cluster: Names,
    pool: Pool,
    threshold: float,
    seed: int,
) -> Result:
    feature_counts = sorted(set(parse_integers("k", k) or DEFAULT_FEATURE_COUNTS))
    if feature_counts[0] < 1 or feature_counts[-1] >= 2**31:
        raise SaedbError(f"{option('k')} must be at least 1, got {format_list(feature_counts)}.")
    check_number("seed", seed, integer=True)
    target = load_target(selection, column, target_type, min_class_size=FOLD_COUNT)
    if target_type is None and target.may_be_class_codes:
        warn(
            f"{target.column} is treated as numeric. If its values are class codes, pass "
            f"{option('target_type', 'categorical')}."
        )
    check_covariates(selection, covariate, [target.column])
    _check_probe_memory(selection, target, feature_counts[-1])
    loader = SampleLoader(
        selection, target.sentence_ids, target.values, covariate=covariate, cluster=cluster
    )
    return run_probes(target, loader, feature_counts, pool=pool, threshold=threshold, seed=seed)


def run_probes(
    target: Target,
    loader: SampleLoader,
    feature_counts: Sequence[int],
    *,
    pool: Pool,
    threshold: float,
    seed: int,
) -> Result:
    """Fit a probe for each SAE and each of the sorted `feature_counts`."""
    selection = loader.selection
    _check_probe_memory(selection, target, feature_counts[-1])

    def read_rows(sae: Sae) -> Rows | None:
        if not selection.is_ingested(sae, target.sentence_ids).any():
            return None
        split = split_sample(loader.load(sae, pool), target, fold_count=FOLD_COUNT, seed=int(seed))
        probe = _Probe.create(split, target)
        ids, max_count = split.sample.sentence_ids, min(feature_counts[-1], sae.width)
        pooler = SentencePooler(selection, sae, pool, threshold, len(ids))
        *fold_rankings, ranking = probe.rank_features(pooler, max_count)
        features = sort_unique(*fold_rankings)
        values = read_pooled_columns(
            selection, sae, ids, features=features, pool=pool, threshold=threshold
        )
        controls = split.sample.build_controls()
        baseline, rows = probe.cross_validate([controls] * FOLD_COUNT).value, []
        for count in feature_counts:
            columns = (np.searchsorted(features, best[:count]) for best in fold_rankings)
            score = probe.cross_validate(values[:, indices].toarray() for indices in columns)
            rows.append((count, probe.metric, *score, baseline, ranking[:count].tolist()))
        return rows

    return build_result_from_rows(selection, read_rows, _COLUMNS)


def _check_probe_memory(selection: Selection, target: Target, max_k: int) -> None:
    width, class_count = max(sae.width for sae in selection.saes), len(target.class_names)
    sentence_count, column_count = len(target.sentence_ids), min(max_k, width) + class_count
    row_bytes = sentence_count * (_BYTES_PER_SENTENCE + _BYTES_PER_DENSE_VALUE * column_count)
    # Three or four float64 sums per fold, class and feature, and the temporaries of ranking.
    moment_bytes = 8 * width * (FOLD_COUNT + 2) * max(3 * class_count, 4)
    if moment_bytes > row_bytes:
        subject = (
            f"probe of {format_count(max(class_count, 1), 'class', 'classes')} at width {width:,}"
        )
        hint = f"Choose fewer classes with {option('where')}"
    else:
        subject = f"probe of {sentence_count:,} sentences with {option('k', max_k)}"
        hint = f"Lower {option('k')}, sample with {option('where', 'hash(sentence) % 10 = 0')}"
    check_memory(row_bytes + moment_bytes, subject, hint=hint)


class _Probe(NamedTuple):
    split: Split
    y: np.ndarray  # class codes without gaps, or standardized numbers
    class_count: int  # 0 for a numeric target

    @classmethod
    def create(cls, split: Split, target: Target) -> "_Probe":
        values = split.sample.values
        if target.target_type == "numeric":
            values = values / np.abs(values).max()  # so that no square overflows
            return cls(split, (values - values.mean()) / values.std(), 0)
        classes, codes = np.unique(values, return_inverse=True)
        fold_counts = count_units_by_class(split.folds, codes, len(classes))
        if fold_counts.min() < 2:
            name = target.class_names[classes[fold_counts.argmin()]]
            raise SaedbError(f"The class {name!r} has too few clusters to be in several folds.")
        return cls(split, codes, len(classes))

    @property
    def metric(self) -> str:
        return "auc" if self.class_count else "r2"

    def rank_features(self, pooler: SentencePooler, max_count: int) -> list[np.ndarray]:
        """Return the best features by F statistic, for each training set and then for all rows.

        Over one set of rows, F increases with the fraction of a feature's variance that the target
        explains, so that fraction is ranked.
        """
        sums, squares = self._sum_moments(pooler)
        total_sums, total_squares, rankings = sums.sum(axis=0), squares.sum(axis=0), []
        for fold in range(FOLD_COUNT + 1):  # the last is empty, so its training set is all rows
            y, training_sums = self.y[self.split.folds != fold], total_sums - sums[fold]
            if self.class_count:
                x_sums = training_sums.sum(axis=0)
                explained = (1 / np.bincount(y)) @ training_sums**2 - x_sums**2 / len(y)
            else:
                x_sums, products = training_sums
                explained = (products - x_sums * y.mean()) ** 2
            variances = total_squares - squares[fold] - x_sums**2 / len(y)
            features = np.flatnonzero(variances > 1e-10 * total_squares)  # not constant
            order = np.argsort(-explained[features] / variances[features], kind="stable")
            rankings.append(features[order[:max_count]])
        return rankings

    def cross_validate(self, fold_inputs: Iterable[np.ndarray]) -> Score:
        """Score out-of-fold predictions. Each fold's inputs have a row for every sentence."""
        (_, units, folds), y = self.split, self.y
        predictions = np.empty((len(y), self.class_count) if self.class_count else len(y))
        for fold, inputs in enumerate(fold_inputs):
            is_test = folds == fold
            inputs = inputs if inputs.shape[1] else np.zeros((len(y), 1))  # fits only an intercept
            scaler = StandardScaler()
            training, test = (
                scaler.fit_transform(inputs[~is_test]),
                scaler.transform(inputs[is_test]),
            )
            if self.class_count:
                model = LogisticRegression(max_iter=_MAX_ITERATIONS).fit(training, y[~is_test])
                predictions[is_test] = model.predict_proba(test)
            else:
                predictions[is_test] = Ridge().fit(training, y[~is_test]).predict(test)
        if self.class_count:
            return score_auc(predictions, y, folds=folds, units=units)
        return score_r2(predictions, y, units=units)

    def _sum_moments(self, pooler: SentencePooler) -> tuple[np.ndarray, np.ndarray]:
        """Return, per fold and feature, Σx of each class (or Σx and Σxy), and Σx²."""
        ids, width = self.split.sample.sentence_ids, pooler.sae.width
        group_count, column_count = (self.class_count, 3) if self.class_count else (1, 4)
        weights, cells = np.ones((len(ids), column_count - 1)), self.split.folds * group_count
        if self.class_count:
            cells += self.y
        else:
            weights[:, 1] = self.y
        sums = np.zeros(((FOLD_COUNT + 1) * group_count, width, column_count))
        for vectors in pooler.map_chunks(ids, pooler.pool_chunk):
            rows = np.searchsorted(ids, vectors.sentence_ids)
            order = np.argsort(cells[rows], kind="stable")  # keeps one cell's sums in the CPU cache
            arrays = vectors.csr_arrays, order, cells[rows[order]], weights[rows[order]]
            pooler.kernels.sum_weighted(*arrays, sums)
        tables = sums.reshape(FOLD_COUNT + 1, group_count, width, column_count)
        if self.class_count:
            return tables[..., 0], tables[..., 1].sum(axis=1)
        return tables[:, 0, :, :2].swapaxes(1, 2), tables[:, 0, :, 2]
