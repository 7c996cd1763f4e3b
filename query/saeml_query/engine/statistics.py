"""Confidence intervals and significance tests, vectorised over features."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

_Z = 1.959963984540054  # the 97.5% quantile of the standard normal distribution
UNBOUNDED = (-np.inf, np.inf)
_RESAMPLE_COUNT = 2000
_MAX_RESAMPLE_SIZE = 1000
_BATCH_COUNT, _BATCH_SIZE = 99, 101  # 9,999 permutations, batched to bound memory

Intervals = tuple[np.ndarray, np.ndarray]  # lower and upper bounds
LogPmf = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (counts, test indices) -> log probability


@lru_cache(4)
def _draw_resamples(size: int, seed: int) -> np.ndarray:
    shape = _RESAMPLE_COUNT, min(size, _MAX_RESAMPLE_SIZE)
    return np.random.default_rng(seed).integers(size, size=shape, dtype=np.int32)


def bootstrap_interval(
    values: np.ndarray,
    seed: int = 0,
    clusters: np.ndarray | None = None,
    bounds: tuple[float, float] = UNBOUNDED,
) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of the mean, clipped to `bounds`.

    NaN values are ignored. If `clusters` has a cluster ID per value, whole clusters are resampled.
    """
    is_valid = ~np.isnan(values)
    sums, sizes = values[is_valid], None
    if clusters is not None:
        cluster_indices = np.unique(clusters[is_valid], return_inverse=True)[1]
        sums, sizes = np.bincount(cluster_indices, sums), np.bincount(cluster_indices)
    if len(sums) < 2:
        return np.nan, np.nan
    resamples, mean = _draw_resamples(len(sums), seed), values[is_valid].mean()
    counts = resamples.shape[1] if sizes is None else sizes.take(resamples).sum(axis=1)
    means = np.sort(sums.take(resamples).sum(axis=1) / counts)
    percentiles = means[[_RESAMPLE_COUNT // 40, -1 - _RESAMPLE_COUNT // 40]]  # 2.5% in each tail
    # Plain percentiles undercover in small samples (83% coverage for five values), so they are
    # expanded by Bessel's correction and Student's t. The same square root rescales resamples that
    # are smaller than the data.
    dof = len(sums) - 1
    expansion = np.sqrt(resamples.shape[1] / dof) * estimate_t_quantile(dof) / _Z
    low, high = np.clip(mean + (percentiles - mean) * expansion, *bounds)
    return float(low), float(high)


def estimate_t_quantile(dof: np.ndarray | int) -> np.ndarray:
    """Return the 97.5% quantile to 3 digits. Importing SciPy would double a small query's time."""
    # The Cornish-Fisher expansion in powers of 1 / dof, with two terms fitted to dof = 1 and 2.
    coefficients = 0.7584, 0.6478, 1.5895, 2.5558, 2.8225, 2.3723, _Z
    return np.asarray(np.polyval(coefficients, 1 / np.maximum(dof, 1)))


def compute_normal_tail(z: np.ndarray) -> np.ndarray:
    """Return the probability that a standard normal variable exceeds `z`."""
    return np.fromiter(map(math.erfc, (z / math.sqrt(2)).tolist()), float, len(z)) / 2


def run_sign_flip_test(differences: np.ndarray, seed: int = 0) -> float:
    """Return the two-sided p-value of a zero mean paired difference, from 9,999 random flips."""
    rng, observed = np.random.default_rng(seed), abs(differences.sum()) * (1 - 1e-9)
    signs = (rng.choice([-1.0, 1.0], (_BATCH_SIZE, len(differences))) for _ in range(_BATCH_COUNT))
    n_extreme = sum(int((np.abs(batch @ differences) >= observed).sum()) for batch in signs)
    return (1 + n_extreme) / (1 + _BATCH_COUNT * _BATCH_SIZE)


def compute_wilson_interval(successes: np.ndarray, trials: np.ndarray) -> Intervals:
    """Return the 95% Wilson score interval of a proportion."""
    center = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * np.sqrt(successes * (1 - successes / trials) + _Z**2 / 4) / (trials + _Z**2)
    return np.maximum(center - margin, 0), np.minimum(center + margin, 1)


def compute_newcombe_interval(
    left: np.ndarray,
    n_left: float,
    right: np.ndarray,
    n_right: float,
    both: np.ndarray | None = None,
) -> Intervals:
    """Return Newcombe's 95% interval of a rate difference. Pass `both` for paired samples.

    Each bound combines the two rates' distances to their Wilson limits in quadrature.
    """
    p1, p2 = left / n_left, right / n_right
    low1, high1 = compute_wilson_interval(left, np.asarray(n_left))
    low2, high2 = compute_wilson_interval(right, np.asarray(n_right))
    phi = np.zeros(len(p1))
    if both is not None:
        covariance = both / n_left - p1 * p2
        covariance -= np.clip(covariance, 0, 0.5 / n_left)  # Newcombe's continuity correction
        std_product = np.sqrt(p1 * (1 - p1) * p2 * (1 - p2))
        np.divide(covariance, std_product, out=phi, where=std_product > 0)

    def combine(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(np.maximum(x * x + y * y - 2 * phi * x * y, 0)))

    return p1 - p2 - combine(p1 - low1, high2 - p2), p1 - p2 + combine(high1 - p1, p2 - low2)


def compute_pearson(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return Pearson's r with its 95% interval and p-value, or NaN if they are undefined."""
    from scipy.special import betainc

    if len(x) < 3 or not (np.ptp(x) and np.ptp(y)):
        return dict.fromkeys(["r", "ci_low", "ci_high", "p"], np.nan)
    r = float(np.corrcoef(x, y)[0, 1])
    margin = _Z / np.sqrt(len(x) - 3) if len(x) > 3 else np.inf
    low, high = np.tanh(np.arctanh(r * (1 - 1e-15)) + np.array([-margin, margin])).tolist()
    p = float(betainc(len(x) / 2 - 1, 0.5, 1 - r * r))
    return {"r": r, "ci_low": low, "ci_high": high, "p": p}


def _build_log_binomial(max_n: int) -> Callable[[np.ndarray | int, np.ndarray], np.ndarray]:
    logs = np.log(np.arange(1, max_n + 1)).astype(np.longdouble)
    log_factorials = np.concatenate([[0], np.cumsum(logs)]).astype(np.float64)
    return lambda n, k: log_factorials[n] - log_factorials[k] - log_factorials[n - k]


def _sum_tail(log_pmf: LogPmf, start: np.ndarray, end: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Sum the probabilities from `start` to `end`, away from the mode, until negligible."""
    total = np.zeros(len(start))
    tests = np.flatnonzero((end - start) * step >= 0)
    count = start[tests]
    while len(tests):
        term = np.exp(log_pmf(count, tests))
        total[tests] += term
        is_pending = (count != end[tests]) & (term > total[tests] * 1e-13)
        tests, count = tests[is_pending], (count + step[tests])[is_pending]
    return total


def _build_hypergeometric(
    n_left: np.ndarray, n_right: np.ndarray, n_draws: np.ndarray
) -> tuple[LogPmf, np.ndarray, np.ndarray, np.ndarray]:
    """Return the log PMF, minimum, mode and maximum of the left count among `n_draws` draws."""
    log_binomial = _build_log_binomial(int((n_left + n_right).max(initial=0)))
    log_total = log_binomial(n_left + n_right, n_draws)

    def compute_log_pmf(count: np.ndarray, tests: np.ndarray) -> np.ndarray:
        log_right = log_binomial(n_right[tests], n_draws[tests] - count)
        return np.asarray(log_binomial(n_left[tests], count) + log_right - log_total[tests])

    mode = (n_draws + 1) * (n_left + 1) // (n_left + n_right + 2)
    return compute_log_pmf, np.maximum(n_draws - n_right, 0), mode, np.minimum(n_draws, n_left)


def run_fisher_test(left: np.ndarray, n_left: int, right: np.ndarray, n_right: int) -> np.ndarray:
    """Return two-sided exact p-values for `left` of `n_left` against `right` of `n_right`.

    The p-value sums every count that is no more probable than the observed one. These form two
    tails: one from the observed count outwards, and one beyond the mode, whose start is found by
    bisection. Features with the same two counts are tested once.
    """
    cases, inverse = np.unique(left * (n_right + 1) + right, return_inverse=True)
    left, right = np.divmod(cases, n_right + 1)
    sizes, tests = (np.full(len(left), n_left), np.full(len(left), n_right)), np.arange(len(left))
    log_pmf, minimum, mode, maximum = _build_hypergeometric(*sizes, left + right)
    observed = log_pmf(left, tests) + 1e-7  # equal probabilities may differ by rounding
    step = np.where(left > mode, 1, -1)
    end, opposite_end = np.where(step > 0, maximum, minimum), np.where(step > 0, minimum, maximum)
    inner, outer = mode, opposite_end - step
    while (is_pending := np.abs(outer - inner) > 1).any():
        middle = np.where(is_pending, (inner + outer) // 2, inner)
        is_in_tail = log_pmf(middle, tests) <= observed
        inner = np.where(is_pending & ~is_in_tail, middle, inner)
        outer = np.where(is_pending & is_in_tail, middle, outer)
    p = _sum_tail(log_pmf, left, end, step) + _sum_tail(log_pmf, outer, opposite_end, -step)
    return np.asarray(np.where(log_pmf(mode, tests) <= observed, 1, np.minimum(p, 1))[inverse])


def run_hypergeometric_test(
    both: np.ndarray, left: np.ndarray, right: np.ndarray, n_pairs: int
) -> np.ndarray:
    """Return one-sided p-values for at least `both` pairs having a feature on both sides."""
    log_pmf, minimum, mode, maximum = _build_hypergeometric(left, n_pairs - left, right)
    is_upper = both > mode
    start, end = np.where(is_upper, both, both - 1), np.where(is_upper, maximum, minimum)
    tail = _sum_tail(log_pmf, start, end, np.where(is_upper, 1, -1))
    return np.clip(np.where(is_upper, tail, 1 - tail), 0, 1)


def run_mcnemar_test(only_left: np.ndarray, only_right: np.ndarray) -> np.ndarray:
    """Return exact two-sided p-values from the counts of discordant pairs."""
    total, minority = only_left + only_right, np.minimum(only_left, only_right)
    log_binomial = _build_log_binomial(int(total.max(initial=0)))

    def compute_log_pmf(count: np.ndarray, tests: np.ndarray) -> np.ndarray:
        return np.asarray(log_binomial(total[tests], count) - total[tests] * np.log(2))

    tail = _sum_tail(compute_log_pmf, minority, np.zeros_like(minority), np.full(len(total), -1))
    return np.minimum(2 * tail, 1)


def adjust_benjamini_hochberg(p: np.ndarray) -> np.ndarray:
    """Return q-values, which control the false discovery rate. A NaN is not a test."""
    count, q = int((~np.isnan(p)).sum()), np.full(len(p), np.nan)
    order = np.argsort(p)[:count][::-1]
    q[order] = np.minimum.accumulate(p[order] * count / np.arange(count, 0, -1))
    return q
