"""Compares `jaccard` and `compare` with set operations on dense activations."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import saeml
from random_stores import create_random_store
from saeml_query.engine.comparison import baselines
from saeml_query.engine.kernels import numpy_kernels
from saeml_query.engine.statistics import bootstrap_interval
from saeml_query.engine.vectors import SentenceVectors, iter_pairwise_jaccard
from saeml_query.measures import jaccard

SIDES = {"left": "script = 'Latn'", "right": "script = 'Cyrl'"}


def compute_expected_scores(
    reference_store, pool, threshold=0.1, segments=None, dropped_features=()
):
    """Return the Jaccard matrix of Latin against Cyrillic sentences, indexed by item."""

    def build_feature_set(item, script):
        sentence_id = reference_store.find_ids(item=item, script=script)[0]
        vector = reference_store.pool_activations(sentence_id, pool, threshold, 1, segments)
        return set(np.flatnonzero(vector)) - set(dropped_features)

    items = range(len(reference_store.rows) // 2)
    left = [build_feature_set(item, "Latn") for item in items]
    right = [build_feature_set(item, "Cyrl") for item in items]
    return np.array([[len(a & b) / len(a | b) if a | b else np.nan for b in right] for a in left])


@pytest.mark.parametrize("pool", ["last", "any", "mean"])
@pytest.mark.parametrize(
    ("threshold", "segments"), [(0.1, None), (0, None), (0.5, ["heading", "text"])]
)
def test_jaccard_equals_dense_sets(reference_store, kernel_backend, pool, threshold, segments):
    expected = compute_expected_scores(reference_store, pool, threshold, segments)
    (row,) = reference_store.store.jaccard(
        **SIDES,
        on="item",
        pool=pool,
        threshold=threshold,
        segment=segments,
        layer=1,
        ignore_length=True,
    )
    pair_scores = np.diag(expected)
    assert (row["pairs"], row["empty"], row["unpaired"]) == (24, np.isnan(pair_scores).sum(), 0)
    assert row["empty"] >= 1
    assert row["jaccard"] == pytest.approx(np.nanmean(pair_scores))
    assert row["baseline"] == pytest.approx(np.nanmean(expected[~np.eye(24, dtype=bool)]))
    assert row["ci_low"] < row["jaccard"] < row["ci_high"]


def test_jaccard_per_pair_all_pairs_and_retrieval_equal_dense_sets(reference_store, kernel_backend):
    expected = compute_expected_scores(reference_store, "any")
    options = SIDES | {"pool": "any", "layer": 1}
    for extra, count in (({"on": "item", "per_pair": True}, 24), ({"all_pairs": True}, 24 * 24)):
        rows = reference_store.store.jaccard(**options, **extra).rows()
        assert len(rows) == count
        for row in rows:
            expected_score = expected[
                tuple(reference_store.rows[row[f"{side}_sentence"]]["item"] for side in SIDES)
            ]
            assert row["jaccard"] == (
                None if np.isnan(expected_score) else pytest.approx(expected_score)
            )
    is_best = np.nan_to_num(expected) == np.nan_to_num(expected).max(1, keepdims=True)
    (row,) = reference_store.store.jaccard(**options, on="item", retrieval=True)
    assert row["retrieval"] == pytest.approx((np.diag(is_best) / is_best.sum(1)).mean())


def test_jaccard_max_density_drops_dense_features(reference_store):
    matrices = map(reference_store.get_token_activations, reference_store.find_ids())
    density = (np.vstack(list(matrices)) != 0).mean(0)
    expected = compute_expected_scores(
        reference_store, "any", dropped_features=np.flatnonzero(density > 0.2)
    )
    (row,) = reference_store.store.jaccard(**SIDES, on="item", pool="any", layer=1, max_density=0.2)
    assert row["jaccard"] == pytest.approx(np.nanmean(np.diag(expected)))


def test_compare_equals_separate_calls(reference_store, kernel_backend):
    comparisons = {
        "all": tuple(SIDES.values()),
        "en": tuple(f"{sql} AND language = 'en'" for sql in SIDES.values()),
    }
    variants = [{}, {"threshold": 1.0}, {"pool": "mean"}, {"max_density": 0.3}]
    rows = reference_store.store.compare(comparisons, "item", pool="any", variants=variants).rows()
    assert len(rows) == 2 * 2 * 4
    for row in rows:
        options = {name: row[name] for name in ("sae", "pool", "threshold", "max_density")}
        (expected_row,) = reference_store.store.jaccard(
            *comparisons[row["comparison"]], "item", **options
        )
        assert expected_row == pytest.approx({name: row[name] for name in expected_row})


def test_jaccard_baseline_uses_non_partners_of_nearest_length(reference_store, kernel_backend):
    scores = compute_expected_scores(reference_store, "any")
    right_ids = [reference_store.find_ids(item=item, script="Cyrl")[0] for item in range(24)]
    lengths = np.array([len(reference_store.get_token_activations(id_)) for id_ in right_ids])
    baselines = []
    for item, row_scores in enumerate(scores):
        is_valid = (np.arange(24) != item) & ~np.isnan(row_scores)
        distances = np.abs(lengths - lengths[item])
        baselines.append(
            row_scores[is_valid & (distances <= np.sort(distances[is_valid])[1])].mean()
        )
    (row,) = reference_store.store.jaccard(**SIDES, on="item", pool="any", layer=1)
    assert row["excess"] == pytest.approx(np.nanmean(np.diag(scores) - baselines))
    assert row["baseline"] == pytest.approx(row["jaccard"] - row["excess"])
    assert row["excess_ci_low"] < row["excess"] < row["excess_ci_high"] and row["pool"] == "any"


@pytest.mark.parametrize("ignore_length", [False, True])
def test_baseline_sampled_approximates_exact(tmp_path, monkeypatch, ignore_length):
    reference_store = create_random_store(
        tmp_path / "store", seed=1, item_count=150, append_count=2
    )
    options = SIDES | {"on": "item", "pool": "any", "layer": 1, "ignore_length": ignore_length}
    (exact,) = reference_store.store.jaccard(**options)
    monkeypatch.setattr(baselines, "MAX_EXACT_BASELINE_PAIRS", 10)
    (sampled,) = reference_store.store.jaccard(**options)
    assert sampled["baseline"] != exact["baseline"]
    assert sampled["baseline"] == pytest.approx(exact["baseline"], abs=0.005)


def test_jaccard_last_word_skips_punctuation(tmp_path):
    store = saeml.create(tmp_path / "store")
    rows = [{"text": "a b.", "side": side, "item": 1} for side in (1, 2)]
    values = [np.eye(4)[[0, 1, 3]], np.eye(4)[[0, 2, 3]]]
    store.append(rows, values, tokens=[["a", " b", "."]] * 2, sae="s")
    actual = [
        store.jaccard("side = 1", "side = 2", "item", pool=pool).rows()[0]["jaccard"]
        for pool in ("last", "last-word")
    ]
    assert actual == [1, 0]


def test_jaccard_unpaired_warns_and_duplicate_key_raises(reference_store, cli_option_style):
    with pytest.warns(saeml.SaedbWarning, match="2 unpaired.*item 0, 1"):
        (row,) = reference_store.store.jaccard(
            "script = 'Latn' AND item > 1", SIDES["right"], "item", layer=1
        )
    assert (row["pairs"], row["unpaired"]) == (22, 2)
    with pytest.raises(saeml.SaedbError, match=r"--on language has duplicates: 'en' is in 11 left"):
        reference_store.store.jaccard(**SIDES, on="language")


@pytest.mark.parametrize("sample_size", [50, 5000])
def test_bootstrap_normal_sample_has_theoretical_width(sample_size):
    values = np.random.default_rng(0).normal(size=sample_size)
    low, high = bootstrap_interval(values)
    assert (high - low) / 2 == pytest.approx(1.96 * values.std() / sample_size**0.5, rel=0.08)


@pytest.mark.parametrize("sample_size", [2, 3, 5, 10, 30])
def test_bootstrap_small_sample_has_nominal_coverage(sample_size):
    samples = np.random.default_rng(0).normal(size=(1000, sample_size))
    lows, highs = np.array(list(map(bootstrap_interval, samples))).T
    assert np.mean((lows < 0) & (highs > 0)) == pytest.approx(0.95, abs=0.03)


def test_bootstrap_with_bounds_is_clipped():
    assert bootstrap_interval(np.array([1.0, -1]), bounds=(-1, 1)) == (-1, 1)


@given(st.lists(st.tuples(*[st.sets(st.integers(0, 199))] * 2), min_size=1, max_size=8))
def test_set_kernels_equal_python_sets(pairs):
    left, right = (
        SentenceVectors(
            np.arange(len(sets)),
            np.array([len(feature_set) for feature_set in sets]),
            features := np.array(
                [feature for feature_set in sets for feature in feature_set], np.int32
            ),
            np.ones(len(features), np.float32),
        )
        for sets in zip(*pairs, strict=True)
    )
    both, rows = SentenceVectors.concatenate([left, right]), np.arange(len(pairs))
    shared = numpy_kernels.count_shared_features(
        both.indptr, both.features, rows, rows + len(pairs), 200
    )
    assert shared.tolist() == [len(x & y) for x, y in pairs]
    ((_, actual),) = iter_pairwise_jaccard(left, right, 200)
    expected = [[len(x & y) / len(x | y) if x | y else np.nan for _, y in pairs] for x, _ in pairs]
    np.testing.assert_allclose(actual, expected)


def test_jaccard_by_column_equals_separate_calls(reference_store, kernel_backend):
    options = SIDES | {"on": "item", "pool": "any", "layer": 1}
    rows = reference_store.store.jaccard(**options, by="language").rows()
    assert [row["language"] for row in rows] == ["en", "sr", "xx"]
    for row in rows:
        (expected_row,) = reference_store.store.jaccard(
            **options, where=f"language = '{row.pop('language')}'"
        )
        assert row == pytest.approx(expected_row)


def test_jaccard_by_column_broadcasts_single_group_side(tmp_path):
    store = saeml.create(tmp_path / "store")
    sets = {"en": [1, 1, 0, 0], "de": [1, 1, 1, 0], "zh": [0, 1, 1, 1]}
    rows = [{"text": name, "language": name, "item": 1} for name in sets]
    store.append(rows, [np.array([values]) for values in sets.values()], sae="s")
    actual = store.jaccard("language = 'en'", "language <> 'en'", "item", by="language")
    assert {row["language"]: row["jaccard"] for row in actual} == {"de": 2 / 3, "zh": 1 / 4}


@pytest.mark.parametrize("limit", [3, 24, 25])
def test_jaccard_all_pairs_with_limit_pools_only_needed_sentences(reference_store, limit):
    options = SIDES | {"pool": "any", "layer": 1, "all_pairs": True}
    expected = reference_store.store.jaccard(**options).fetchall()[:limit]
    with patch.object(jaccard, "iter_pairwise_jaccard", wraps=jaccard.iter_pairwise_jaccard) as spy:
        assert reference_store.store.jaccard(**options, limit=limit).fetchall() == expected
    assert len(spy.call_args.args[0].sizes) <= 2
