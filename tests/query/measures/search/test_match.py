"""Compares `match` with NumPy's correlations of the dense matrices."""

import numpy as np
import pytest
from scipy.sparse import random_array

import saeml
from saeml_query.engine.comparison import correlations
from saeml_query.engine.kernels import numpy_kernels


@pytest.fixture(
    params=[
        "single-tile",
        "numpy-tiles",
        "in-memory",
        "out-of-core",
        "sparse",
        "sparse-out-of-core",
        "mixed",
    ]
)
def tiling_mode(request, monkeypatch):
    if request.param != "single-tile":
        monkeypatch.setattr(correlations, "BLOCK_ACTIVATIONS", 2500)
        monkeypatch.setattr(correlations, "SMALL_TILE_SIZE", 120)
        monkeypatch.setattr(correlations, "_TILES_PER_TASK", 2)
    if request.param in ("in-memory", "out-of-core"):
        monkeypatch.setattr(correlations, "MAX_NUMPY_ACTIVATIONS", 0)
    if request.param.startswith("sparse") or request.param == "mixed":
        monkeypatch.setattr(correlations, "SPARSE_COST_RATIO", 0.1 * (request.param == "mixed"))
        monkeypatch.setattr(correlations, "SPARSE_TILE_SIZE", 3000)
    if request.param.endswith("out-of-core"):
        monkeypatch.setattr(correlations, "MAX_IN_MEMORY_ACTIVATIONS", 0)
        monkeypatch.setattr(
            correlations, "LARGE_TILE_SIZE", 600 if request.param == "out-of-core" else 60_000
        )


def compute_expected_matches(source, target):
    width = source.shape[1]
    with np.errstate(all="ignore"):
        scores = np.corrcoef(source, target, rowvar=False, dtype="f8")[:width, width:]
    scores = np.nan_to_num(scores.round(10), nan=-np.inf)  # a constant feature has no match
    expected = {}
    for feature in np.flatnonzero(np.isfinite(scores.max(1))):
        best_match = scores[feature].argmax()
        left, right = source[:, feature] != 0, target[:, best_match] != 0
        shared = (left & right).sum()
        jaccard = shared / (left | right).sum()
        is_mutual = bool(scores[:, best_match].argmax() == feature)
        expected[feature] = best_match, scores[feature, best_match], jaccard, is_mutual, shared
    return expected


def assert_matches(result, expected, across):
    rows = result.rows()
    assert {row["feature"] for row in rows} == set(expected)
    for row in rows:
        names = "other_feature", "correlation", "jaccard", "mutual", "n_shared"
        actual = [row[name] for name in names]
        assert actual == pytest.approx(expected[row["feature"]], abs=1e-9)
        assert row["across"] == across
    sort_keys = [(min(row["n_shared"], 10), row["correlation"]) for row in rows]
    assert sort_keys == sorted(sort_keys, reverse=True)


def stack_activations(reference_store, ids, segments=None):
    return [
        np.concatenate(
            [
                reference_store.get_token_activations(sentence_id, layer, segments)
                for sentence_id in ids
            ]
        )
        for layer in (1, 2)
    ]


def test_match_same_model_correlates_tokens(reference_store, tiling_mode):
    assert_matches(
        reference_store.store.match("L1", 2),
        compute_expected_matches(*stack_activations(reference_store, reference_store.find_ids())),
        "tokens",
    )
    expected = compute_expected_matches(
        *stack_activations(reference_store, reference_store.find_ids(script="Latn"), ["heading"])
    )
    assert_matches(
        reference_store.store.match(1, "2", where="script = 'Latn'", segment="heading"),
        expected,
        "tokens",
    )


def test_match_feature_subset_gives_same_rows(store_copy):
    all_rows = store_copy.match(1, 2).rows()
    features = [row["feature"] for row in all_rows[::3]]
    assert {row["mutual"] for row in all_rows[::3]} == {True, False}
    store_copy.save_set("some", features, layer=1)
    assert store_copy.match(1, 2, feature=features).rows() == all_rows[::3]
    assert store_copy.match(1, 2, only="some").rows() == all_rows[::3]
    assert store_copy.match(1, 2, without="some").rows() == [
        row for row in all_rows if row not in all_rows[::3]
    ]
    (dead,) = store_copy.match(1, 2, feature=1)
    assert (dead["other_feature"], dead["correlation"], dead["mutual"]) == (None, None, False)


@pytest.mark.parametrize("same_tokens", [False, True])
def test_match_different_models_correlates_sentences_unless_tokens_equal(
    tmp_path, tiling_mode, same_tokens
):
    rng, store = np.random.default_rng(0), saeml.create(tmp_path / "store")
    texts = [f"猫{index:02}" for index in range(60)]
    splits = [list(text) for text in texts], [[text[0], text[1:]] for text in texts]
    values = {}
    for name, width, tokens in (("a", 20, splits[0]), ("b", 50, splits[not same_tokens])):
        shape = len(texts), len(tokens[0]), width
        values[name] = (rng.random(shape) * (rng.random(shape) < 0.2)).astype("f4")
        values[name][..., 3] = values[name][..., 2]  # a tie
        # The second model lacks some sentences, and its shards interleave.
        for ids in [slice(None)] if name == "a" else [slice(0, 50, 2), slice(1, 50, 2)]:
            options = {"sae": name, "model": name, "tokens": tokens[ids], "lossless": True}
            store.append(texts[ids], list(values[name][ids]), **options)
    dense = [
        np.vstack(array[:50]) if same_tokens else array[:50].max(1) for array in values.values()
    ]
    across = "tokens" if same_tokens else "sentences"
    assert_matches(store.match("a", "b"), compute_expected_matches(*dense), across)
    assert_matches(store.match("b", "a"), compute_expected_matches(*dense[::-1]), across)


def test_match_features_that_fire_once_rank_below_supported_pair(tmp_path):
    rng, store = np.random.default_rng(0), saeml.create(tmp_path / "store")
    for name in "ab":
        values = np.eye(40, 26, dtype="f4")
        values[:, 25] = np.tile([0, 1], 20) * (1 + rng.random(40))
        store.append(["x" * 40], [values], tokens=[["x"] * 40], sae=name)
    first, *others = store.match("a", "b").rows()
    assert (first["feature"], first["n_shared"]) == (25, 20) and first["correlation"] < 1
    assert {(row["n_shared"], row["correlation"]) for row in others} == {(1, 1)}


@pytest.mark.parametrize("sparse_cost_ratio", [0, 15])
@pytest.mark.parametrize("values", [(1, 2), (-1, 1, 2), (-1,)])
def test_match_rare_features_equal_dense_correlations(
    tmp_path, monkeypatch, values, sparse_cost_ratio
):
    """Many best partners are never active together, and many correlations are tied."""
    monkeypatch.setattr(correlations, "SPARSE_COST_RATIO", sparse_cost_ratio)
    monkeypatch.setattr(correlations, "SPARSE_TILE_SIZE", 50)
    rng, store = np.random.default_rng(0), saeml.create(tmp_path / "store")
    dense = [
        (rng.choice(choices, (60, width)) * (rng.random((60, width)) < 0.03)).astype("f4")
        for width, choices in ((70, values), (30, (1, 3) if len(values) < 3 else values))
    ]
    for name, matrix in zip("ab", dense, strict=True):
        store.append(["x" * 60], [matrix], tokens=[["x"] * 60], sae=name)
    expected = compute_expected_matches(*dense)
    assert any(shared == 0 for *_, shared in expected.values())
    assert_matches(store.match("a", "b"), expected, "tokens")
    assert_matches(store.match("b", "a"), compute_expected_matches(*dense[::-1]), "tokens")


def test_match_wide_saes_compute_no_dense_products(tmp_path, monkeypatch):
    monkeypatch.delattr(numpy_kernels, "update_best_matches")
    monkeypatch.setattr(correlations, "_MAX_NUMPY_FEATURE_PAIRS", np.inf)
    store, width = saeml.create(tmp_path / "store"), 2**17
    matrix = random_array((2000, width), density=5 / width, format="csr", rng=0, dtype="f4")
    for name in "ab":
        store.append(["x" * 2000], matrix, tokens=[["x"] * 2000], sae=name)
    correlations_by_feature = store.match("a", "b").numpy()["correlation"]
    assert correlations_by_feature == pytest.approx(np.ones(len(np.unique(matrix.indices))))


def test_match_cli_prints_both_labels(store_copy, run_cli):
    (row,) = store_copy.match(1, 2, feature=5)
    store_copy.label(5, "before", layer=1)
    store_copy.label(row["other_feature"], "after", layer=2)
    output = run_cli("query", "match", store_copy.path, "L1", "L2", "--feature", 5)
    assert "before" in output and "after" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["L1", "L1"], "two different"),
        (["L1", "L3"], "Available: L1, L2"),
        (["L1", "7"], "Unknown layer"),
        (["L1,L2", "L2"], "several SAEs"),
        (["L1", "L2", "--feature", 40], "0 to 39"),
    ],
)
def test_match_cli_invalid_argument_lists_choices(reference_store, run_cli, arguments, message):
    assert message in run_cli("query", "match", reference_store.store.path, *arguments, fails=True)
