"""Runs the calibration cases of `probe` and `analyze`. The benchmarks run them at full scale."""

import pytest
from scipy.stats import binom

from analysis_calibration import CASES
from calibration import QUICK_SCALE, run_case

DEFAULT_CASES = {
    ("analyze, classes", "One side twice as long"),
    ("analyze --cluster, numbers", "60 clusters"),
    ("probe, numbers", "A third are duplicates"),
    ("probe: AUC interval", "20 clusters"),
}


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case,
            id=f"{case.name}: {case.condition}",
            marks=() if case[:2] in DEFAULT_CASES else pytest.mark.exhaustive,
        )
        for case in CASES
    ],
)
def test_null_and_planted_effects_have_nominal_error_rates(case, corpus_directory):
    rates = run_case(case, corpus_directory, QUICK_SCALE)
    max_error_rate = binom.ppf(0.99, rates.trial_count, 0.05) / rates.trial_count
    assert rates.false_positives <= max_error_rate
    assert rates.coverage is None or rates.coverage >= 1 - max_error_rate
    assert rates.power is None or rates.power >= case.min_power
