"""Tests and estimates from a 2x2 table per stratum, given only the tables' margins.

Under the null hypothesis a table's count is hypergeometric. The tests need just the total count and
its cumulants, so no table of groups by strata by features is ever built.
"""

from typing import NamedTuple

import numpy as np

from saeml_query.engine import statistics

_FEATURES_PER_BATCH = 512  # keeps the temporaries in the CPU cache


class _Cumulants(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    right_skew: np.ndarray  # the sum of the strata's positive third cumulants
    left_skew: np.ndarray  # and that of the negative ones, negated


def run_cmh_test(left: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return two-sided p-values of the Cochran-Mantel-Haenszel test, with continuity correction.

    `left` is each feature's total on the left, `counts` has shape (strata, features) for both sides
    together, and `sizes` has shape (2, strata). The normal approximation fails for a rare feature
    in a small group, so a p-value is at least the saddlepoint estimate of its one tail.
    """
    mean, variance, right_skew, left_skew = _compute_cumulants(
        sizes[0, :, None], counts, sizes.sum(0)
    )
    deviation = np.abs(left - mean)
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.where(deviation > 0.5, (deviation - 0.5) / np.sqrt(variance), 0)
    tail = _estimate_tail(deviation, variance, np.where(left > mean, right_skew, left_skew))
    return np.maximum(2 * statistics.compute_normal_tail(z), tail)


def run_stratified_overlap_test(
    both: np.ndarray, left: np.ndarray, right: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return one-sided p-values of `both`. `left` and `right` have shape (strata, features)."""
    mean, variance, right_skew, _ = _compute_cumulants(left, right, sizes)
    return _estimate_tail(both - mean, variance, right_skew)


def estimate_mantel_haenszel(
    left: np.ndarray, counts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Mantel-Haenszel rate difference and its bounds. See `run_cmh_test`.

    The interval is Newcombe's, for the two sides' weighted rates and effective sample sizes.
    """
    shares = sizes / np.maximum(sizes.sum(axis=0), 1)
    weights = sizes[0] * shares[1]
    total = weights.sum()
    expected, pooled = np.array([shares[0], shares[0] * shares[1] / total]) @ counts
    difference = (left - expected) / total
    left_share, right_share = shares @ weights / total
    n_left, n_right = total**2 / (weights**2 / np.maximum(sizes, 1)).sum(axis=1)
    rates = np.clip([pooled + difference * right_share, pooled - difference * left_share], 0, 1)
    bounds = statistics.compute_newcombe_interval(
        rates[0] * n_left, n_left, rates[1] * n_right, n_right
    )
    low, high = np.clip(np.array(bounds) + difference - (rates[0] - rates[1]), -1, 1)
    return difference, low, high


def compute_efficiency(sizes: np.ndarray) -> float:
    """Return the fraction of the information on a difference that remains within strata."""
    within = (sizes.prod(axis=0) / np.maximum(sizes.sum(axis=0), 1)).sum()
    return float(within * sizes.sum() / max(sizes.sum(axis=1).prod(), 1))


def _compute_cumulants(first: np.ndarray, second: np.ndarray, sizes: np.ndarray) -> _Cumulants:
    """`first` and `second` are the two margins, and broadcast to shape (strata, features)."""
    n, cumulants = np.maximum(sizes, 1.0)[:, None], np.empty((4, second.shape[1]))
    for start in range(0, second.shape[1], _FEATURES_PER_BATCH):
        batch = slice(start, start + _FEATURES_PER_BATCH)
        x, y = (first if first.shape[1] == 1 else first[:, batch]) / n, second[:, batch] / n
        mean = x * n * y
        variance = (1 - x) * (n / np.maximum(n - 1, 1)) * mean * (1 - y)
        third = (1 - 2 * x) * (n / np.maximum(n - 2, 1)) * variance * (1 - 2 * y)
        positive = np.maximum(third, 0)
        cumulants[:, batch] = [
            term.sum(axis=0) for term in (mean, variance, positive, positive - third)
        ]
    return _Cumulants(*cumulants)


def _estimate_tail(deviation: np.ndarray, variance: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """Return the probability that an integer count exceeds its mean by at least `deviation`.

    This is the saddlepoint approximation, in Barndorff-Nielsen's form with Daniels' lattice
    correction, for the scaled Poisson variable with this `variance` and third cumulant `skew`.
    """
    excess = deviation - 0.5
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        step = np.clip(skew / variance, 1e-3, 1)
        growth = excess * step / variance  # relative to the Poisson mean
        log_ratio = np.log1p(growth)
        root = np.sqrt(2 * variance * ((1 + growth) * log_ratio - growth)) / step
        wald = 2 * np.sinh(log_ratio / step / 2) * np.sqrt(variance * (1 + growth))
        # The correction is bounded, since sinh explodes for a count near the end of its support.
        z = root + np.minimum(np.log(wald / root) / root, 1)
        z = np.where(excess > 0.1 * np.sqrt(variance), z, excess / np.sqrt(variance))
    return np.where(variance > 0, statistics.compute_normal_tail(z), 1)
