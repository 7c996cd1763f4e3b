"""Compares `cooccur`, `rank` and specificity with dense NumPy computations."""

from itertools import combinations

import numpy as np
import pytest
from scipy.stats import entropy

import saeml
from random_stores import DEAD_FEATURE, NEGATIVE_FEATURE, WIDTH
from saeml_query.engine import feature_pairs
from saeml_query.measures import cooccur


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(feature_pairs, "TILE_ENTRIES", 200)
    monkeypatch.setattr(feature_pairs, "TASK_PAIRS", 100)


def compute_expected_pairs(active, min_count):
    expected = {}
    for first, second in combinations(range(active.shape[1]), 2):
        both, either = active[:, first] & active[:, second], active[:, first] | active[:, second]
        if both.sum() >= min_count:
            lift = both.mean() / active[:, first].mean() / active[:, second].mean()
            npmi = None if both.all() else np.log(lift) / -np.log(both.mean())
            expected[first, second] = npmi, both.sum(), both.sum() / either.sum(), lift
    return expected


def assert_pairs(result, expected):
    actual = {row[2:4]: row[4:8] for row in result.fetchall()}
    assert len(actual) == len(result) and actual.keys() == expected.keys()
    assert all(actual[pair] == pytest.approx(values) for pair, values in expected.items())


@pytest.mark.parametrize(
    ("by", "threshold", "segment", "min_count"),
    [
        ("token", None, None, None),
        ("token", 0.5, "heading", 1),
        ("sentence", None, None, None),
        ("sentence", 1, None, 3),
    ],
)
def test_cooccur_all_pairs_equals_dense_counts(
    reference_store, small_tiles, by, threshold, segment, min_count
):
    where, filters = ("script = 'Latn'", {"script": "Latn"}) if threshold else (None, {})
    values = [
        reference_store.get_token_activations(sentence_id, 2, segment and [segment])
        for sentence_id in reference_store.find_ids(**filters)
    ]
    masks = [tokens > threshold if threshold else tokens != 0 for tokens in values]
    active = np.vstack(masks) if by == "token" else np.array([mask.any(0) for mask in masks])
    result = reference_store.store.cooccur(
        by=by, threshold=threshold, segment=segment, min_count=min_count, where=where, layer=2
    )
    assert len(result) > 20
    assert_pairs(result, compute_expected_pairs(active, min_count or 10))


@pytest.mark.parametrize("seed", range(4))
def test_cooccur_limit_with_ties_returns_prefix_of_all_pairs(tmp_path, small_tiles, seed):
    rng, store = np.random.default_rng(seed), saeml.create(tmp_path / "store")
    active = (rng.random((30, 8)) < rng.random(8))[:, rng.integers(8, size=24)]  # repeated columns
    active[:, :2] = True  # the NPMI of this pair is 0 / 0
    store.append(["x" * 30], [active.astype("f4")], tokens=[["x"] * 30], sae="s")
    assert_pairs(store.cooccur(min_count=2), compute_expected_pairs(active, 2))
    for sort in ("npmi", "jaccard"):
        rows = store.cooccur(sort=sort, min_count=2).rows()
        scores = [row[sort] for row in rows if row[sort] is not None]
        assert scores == sorted(scores, reverse=True)
        for limit in (3, 40):
            assert store.cooccur(sort=sort, min_count=2, limit=limit).rows() == rows[:limit]


def test_cooccur_one_feature_has_same_npmi_as_all_pairs(reference_store):
    store = reference_store.store
    pairs = store.cooccur(layer=1, min_count=8).rows()
    expected = {
        row["feature"] + row["other_feature"] - 9: row["npmi"]
        for row in pairs
        if 9 in (row["feature"], row["other_feature"])
    }
    rows = store.cooccur(9, layer=1, min_count=8, sort="npmi").df()
    assert expected and dict(zip(rows["feature"], rows["npmi"], strict=True)) == pytest.approx(
        expected
    )
    assert rows["npmi"].is_monotonic_decreasing


def test_cooccur_all_pairs_with_set_and_labels_restricts_both_sides(store_copy):
    store_copy.save_set("some", [0, 7, 9], layer=1)
    store_copy.label(9, "nine", layer=1)
    rows = store_copy.cooccur(only="some", min_count=1).rows()
    assert {(row["feature"], row["other_feature"], row["other_label"]) for row in rows} == {
        (0, 7, None),
        (0, 9, "nine"),
        (7, 9, "nine"),
    }
    assert store_copy.cooccur(only="some", min_count=1).save_set("paired") == 3
    assert "No two features" in repr(store_copy.cooccur(min_count=10**6))


def test_cooccur_all_pairs_beyond_limits_warns_or_raises(reference_store, monkeypatch):
    store = reference_store.store
    monkeypatch.setattr(cooccur, "DEFAULT_PAIR_LIMIT", 5)
    monkeypatch.setattr(cooccur, "MAX_PAIRS", 10)
    with pytest.warns(saeml.SaedbWarning, match="more than 5 co-occurring pairs"):
        assert len(store.cooccur(layer=1)) == 5
    with pytest.raises(saeml.SaedbError, match="more than 10 co-occurring pairs"):
        store.cooccur(layer=1, limit=0)
    with pytest.raises(saeml.SaedbError, match="min_count= must be at least 1"):
        store.cooccur(min_count=0)
    monkeypatch.setattr(cooccur, "MAX_ENTRIES", 100)
    with pytest.raises(saeml.SaedbError, match="at most 100 activations"):
        store.cooccur(layer=1)


@pytest.mark.parametrize("features", [[3, 9, DEAD_FEATURE, NEGATIVE_FEATURE], list(range(WIDTH))])
def test_rank_equals_dense_sum_of_normalized_maxima(reference_store, features):
    """The long list is read from the shards, and the short one from the index."""
    ids, cyrillic_ids = reference_store.find_ids(), reference_store.find_ids(script="Cyrl")
    maxima = np.max([reference_store.pool_activations(index, "any", 0) for index in ids], axis=0)
    pooled = [reference_store.pool_activations(i, "any", 0, 1, ["heading"]) for i in cyrillic_ids]
    scores = (np.array(pooled, float) / np.where(maxima, maxima, 1))[:, features].sum(1)
    options = {"layer": 1, "segment": "heading", "where": "script = 'Cyrl'"}
    rows = reference_store.store.rank(features, **options).df()
    assert rows["score"].is_monotonic_decreasing
    assert list(rows.sort_values("sentence")["score"]) == pytest.approx(scores)
    assert list(rows["text"]) == [reference_store.rows[i]["text"] for i in rows["sentence"]]
    assert reference_store.store.rank(features, limit=4, **options).df().equals(rows[:4])


def test_rank_by_set_equals_rank_by_features(store_copy):
    store_copy.save_set("some", [7, 9], layer=2)
    assert store_copy.rank(only="some").rows() == store_copy.rank([9, 7], layer=2).rows()
    with pytest.raises(saeml.SaedbError, match="Pass feature=, or a set in only="):
        store_copy.rank()


def test_features_specificity_equals_dense_shares(reference_store):
    masks = {
        language: np.vstack(
            [
                reference_store.get_token_activations(sentence_id) > 2
                for sentence_id in reference_store.find_ids(language=language)
            ]
        )
        for language in ("en", "sr", "xx")
    }
    densities = np.array([mask.mean(0) for mask in masks.values()])
    is_ranked = sum(mask.sum(0) for mask in masks.values()) >= 10
    rows = reference_store.store.features(by="language", sort="specificity", threshold=2, layer=1)
    assert {row["feature"] for row in rows} == set(np.flatnonzero(is_ranked))
    for row in rows:
        shares = densities[:, row["feature"]] / densities[:, row["feature"]].sum()
        expected = shares[list(masks).index(row["language"])], entropy(shares)
        assert (row["specificity"], row["entropy"]) == pytest.approx(expected)


def test_features_specificity_ranks_own_feature_above_shared_and_rare(tmp_path):
    """Feature 0 is the densest in both languages, and feature 3 fires only once."""
    store, languages = saeml.create(tmp_path / "store"), ["de", "en", None]
    values = np.zeros((3, 30, 4), "f4")
    values[..., 0] = values[[0, 2], :12, 1] = values[[1, 2], :12, 2] = values[0, 0, 3] = 1
    rows = [
        {"text": letter * 30, "tongue": name} for letter, name in zip("abc", languages, strict=True)
    ]
    store.append(rows, list(values), tokens=[list(row["text"]) for row in rows], sae="s")
    with pytest.warns(saeml.SaedbWarning, match="1 sentence has NULL in tongue"):
        best = store.features(by="tongue", sort="specificity", limit=1).rows()
        (rare, _) = store.features(by="tongue", sort="specificity", feature=3)
    assert [(row["tongue"], row["feature"], row["specificity"]) for row in best] == [
        ("de", 1, 1),
        ("en", 2, 1),
    ]
    assert (rare["specificity"], rare["entropy"]) == (None, None)
    with pytest.raises(saeml.SaedbError, match="needs by="):
        store.features(sort="specificity")
