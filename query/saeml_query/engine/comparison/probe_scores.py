"""Scores out-of-fold predictions, with 95% intervals.

A score's variance comes from its influence function, summed within each unit of dependent
sentences. The folds' models share training data, so their scores are correlated, and the variance
is inflated by Nadeau and Bengio's factor, 1 + folds × test size / training size.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from saeml_query.engine.comparison.splits import count_units_by_class

FOLD_COUNT = 5
_VARIANCE_INFLATION = 1 + FOLD_COUNT / (FOLD_COUNT - 1)


class Score(NamedTuple):
    value: float
    ci_low: float
    ci_high: float


def score_auc(
    probabilities: np.ndarray, codes: np.ndarray, *, folds: np.ndarray, units: np.ndarray
) -> Score:
    """Return the one-vs-rest AUC, averaged over folds and then classes, with a Wilson interval."""
    class_count = probabilities.shape[1]
    classes = [1] if class_count == 2 else range(class_count)  # two classes have the same AUC
    auc, influences = 0.0, np.zeros(len(codes))
    fold_rows = [np.flatnonzero(folds == fold) for fold in range(FOLD_COUNT)]
    for code in classes:
        sides = [(rows[codes[rows] == code], rows[codes[rows] != code]) for rows in fold_rows]
        sides = [side for side in sides if len(side[0]) and len(side[1])]
        weight, scores = 1 / (len(sides) * len(classes)), probabilities[:, code]
        wins = [_compute_placements(scores[left], scores[right]) for left, right in sides]
        # Centering on each fold's own AUC would erase the variance of folds with few clusters.
        class_auc = float(np.mean([fold_wins.mean() for fold_wins in wins]))
        auc += class_auc / len(classes)
        for (positives, negatives), fold_wins in zip(sides, wins, strict=True):
            losses = 1 - _compute_placements(scores[negatives], scores[positives])
            influences[positives] += weight * (fold_wins - class_auc) / len(positives)
            influences[negatives] += weight * (losses - class_auc) / len(negatives)
    auc = min(auc, 1.0)
    variance, quantile = _estimate_variance(influences, units)
    if variance > 1e-20:
        sample_size = auc * (1 - auc) / variance
    else:  # perfect or constant predictions: use the upper bound of an AUC's variance
        sample_size = count_units_by_class(units, codes, class_count).min()
    ratio = quantile**2 / sample_size
    margin = np.sqrt(ratio * auc * (1 - auc) + ratio**2 / 4)
    low, high = np.clip((auc + ratio / 2 + np.array([-margin, margin])) / (1 + ratio), 0, 1)
    return Score(float(auc), float(low), float(high))


def score_r2(predictions: np.ndarray, values: np.ndarray, *, units: np.ndarray) -> Score:
    """Return the R² of all folds' predictions together, with an interval on log(1 - R²)."""
    errors, deviations = (values - predictions) ** 2, (values - values.mean()) ** 2
    if not (unexplained := float(errors.sum() / deviations.sum())):
        return Score(1.0, 1.0, 1.0)
    influences = errors / errors.sum() - deviations / deviations.sum()
    variance, quantile = _estimate_variance(influences, units)
    factor = float(np.exp(quantile * np.sqrt(variance)))
    return Score(1 - unexplained, 1 - unexplained * factor, 1 - unexplained / factor)


def _compute_placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the fraction of `others` below each score, with ties counted as half."""
    others = np.sort(others)
    ranks = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return np.asarray(ranks / (2 * len(others)))


def _estimate_variance(influences: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Return the variance, and the quantile of Student's t for a 95% interval."""
    unit_count = np.count_nonzero(np.bincount(units))
    variance = np.square(np.bincount(units, influences)).sum() * unit_count / (unit_count - 1)
    return float(variance * _VARIANCE_INFLATION), float(stdtrit(unit_count - 1, 0.975))
