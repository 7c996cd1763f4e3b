"""Runs the calibration cases of scores. The benchmarks run them at full scale."""

import pytest

from calibration import FULL_SCALE, QUICK_SCALE, run_case
from score_calibration import CASES


@pytest.mark.parametrize(
    "scale",
    [QUICK_SCALE, pytest.param(FULL_SCALE, marks=pytest.mark.exhaustive)],
    ids=["quick", "full"],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}: {case.condition}")
def test_score_under_null_is_at_chance_and_planted_is_above(case, scale, tmp_path):
    scores = run_case(case, tmp_path, scale)
    margin = 3 * scores.standard_error
    assert -margin <= scores.null.mean() - case.chance <= case.max_bias + margin
    assert scores.planted.mean() >= case.chance + 0.45
    assert scores.power >= 0.8
