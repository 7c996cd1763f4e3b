"""Under the null hypothesis, at most about 5% of p-values are below 0.05."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import calibration
import saeml

SAE_WIDTH = 400
SIDE_CONDITIONS = "side = 0", "side = 1"
# The nominal 0.05, plus about three standard errors of a rate over SAE_WIDTH features.
MAX_FALSE_POSITIVE_RATE = 0.08


def create_store(path, text_ids, active, **columns):
    """Create one-token sentences. Each text ID selects a row of `active` as the features."""
    rows = [
        {"text": f"w{text_id}"} | {name: int(values[index]) for name, values in columns.items()}
        for index, text_id in enumerate(text_ids)
    ]
    store = saeml.create(path / "store")
    values, tokens = active[text_ids, None].astype("f4"), [[row["text"]] for row in rows]
    store.append(rows, values, tokens=tokens, sae="s")
    return store


def compute_false_positive_rate(result):
    return (result.df()["p"].astype(float) < 0.05).mean()


def test_diff_repeated_texts_on_unequal_sides_is_calibrated(tmp_path):
    # Half of the sentences on either side repeat ten texts, which have distinctive features.
    rng = np.random.default_rng(1)
    text_ids = np.where(rng.random(900) < 0.5, rng.integers(10, size=900), 10 + np.arange(900))
    active = rng.random((910, SAE_WIDTH)) < np.where(np.arange(910) < 10, 0.8, 0.02)[:, None]
    store = create_store(tmp_path, text_ids, active, side=np.arange(900) >= 60)
    assert compute_false_positive_rate(store.diff(*SIDE_CONDITIONS)) < MAX_FALSE_POSITIVE_RATE


def test_diff_pairs_of_few_distinct_texts_is_calibrated(tmp_path):
    # Eight distinct texts per side make 64 different pairs, but are only sixteen observations.
    item, side = np.divmod(np.arange(128), 2)
    text_ids = np.where(side, 8 + item // 8, item % 8)
    active = np.random.default_rng(2).random((16, SAE_WIDTH)) < 0.5
    store = create_store(tmp_path, text_ids, active, side=side, item=item)
    assert (
        compute_false_positive_rate(store.diff(*SIDE_CONDITIONS, "item")) < MAX_FALSE_POSITIVE_RATE
    )
    (row,) = store.jaccard(*SIDE_CONDITIONS, "item", where="item < 8")  # one text on the right
    assert (row["pairs"], row["distinct"], row["ci_low"]) == (8, 1, None)


def test_diff_unbalanced_clusters_is_calibrated(tmp_path):
    item, language = np.divmod(np.arange(600), 10)
    active = np.random.default_rng(3).random((600, SAE_WIDTH)) < 0.3
    active[:, 0] = language == 0
    store = create_store(tmp_path, np.arange(600), active, side=language > 0, item=item)
    result = store.diff(*SIDE_CONDITIONS, cluster="item")
    assert compute_false_positive_rate(result) < MAX_FALSE_POSITIVE_RATE
    assert [row["feature"] for row in result if row["significant"]] == [0]


def test_diff_unequal_cluster_sizes_is_calibrated(tmp_path):
    document = np.repeat(np.arange(35), [2] * 5 + [20] * 30)
    active = np.random.default_rng(4).random((610, SAE_WIDTH)) < 0.3
    store = create_store(tmp_path, np.arange(610), active, side=document >= 5, document=document)
    assert (
        compute_false_positive_rate(store.diff(*SIDE_CONDITIONS, cluster="document"))
        < MAX_FALSE_POSITIVE_RATE
    )


@pytest.mark.parametrize("on", [None, "item"])
def test_diff_interval_has_nominal_coverage(tmp_path, on):
    rng = np.random.default_rng(5)
    item, side = np.divmod(np.arange(160), 2)
    probability = (
        rng.choice([0.1, 0.7], (80, SAE_WIDTH))[item] if on else 0.3
    )  # pairs are correlated
    active = rng.random((160, SAE_WIDTH)) < probability + 0.2 * (side == 0)[:, None]
    store = create_store(tmp_path, np.arange(160), active, side=side, item=item)
    rows = store.diff(*SIDE_CONDITIONS, on).df()
    coverage = ((rows["ci_low"] < 0.2) & (rows["ci_high"] > 0.2)).mean()
    assert coverage == pytest.approx(0.95, abs=0.03)


@pytest.fixture(scope="module")
def calibration_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("calibration")


@pytest.mark.parametrize(
    "scale",
    [calibration.QUICK_SCALE, pytest.param(calibration.FULL_SCALE, marks=pytest.mark.exhaustive)],
    ids=["quick", "full"],
)
@pytest.mark.parametrize(
    "case", calibration.CASES, ids=lambda case: f"{case.name}: {case.condition}"
)
def test_calibration_case_has_nominal_error_rates_and_power(calibration_directory, case, scale):
    rates = calibration.run_case(case, calibration_directory / str(scale.width), scale)

    def compute_limit(nominal_rate):
        """Return the rate that a calibrated statistic exceeds in one run of a thousand."""
        return stats.binom.isf(0.001, rates.trial_count, nominal_rate) / rates.trial_count

    assert (rates.false_positives or 0) <= compute_limit(0.05)
    assert (rates.tail or 0) <= compute_limit(0.001)
    assert (rates.discoveries or 0) <= 2
    assert rates.coverage is None or 1 - rates.coverage <= compute_limit(0.06)
    assert rates.power is None or rates.power >= case.min_power


def test_ignore_length_unequal_lengths_reports_length_as_findings(calibration_directory):
    corpus, scale = calibration.Corpus(2), calibration.QUICK_SCALE
    run = partial(calibration.run_diff, corpus, {"ignore_length": True})
    case = calibration.Case("", "One side twice as long", run)
    assert (
        calibration.run_case(case, calibration_directory / str(scale.width), scale).discoveries
        > 100
    )
