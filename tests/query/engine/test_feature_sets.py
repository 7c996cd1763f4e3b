"""Feature sets are saved with their originating call, and filter every query."""

import json
import shlex
import shutil

import numpy as np
import pytest

import saeml
from random_stores import DEAD_FEATURE, WIDTH

SET_FEATURES = [DEAD_FEATURE, 3, 5, 9, 17, 30]
SIDES = "script = 'Latn'", "script = 'Cyrl'"


@pytest.fixture(scope="module")
def store(reference_store, tmp_path_factory):
    store = saeml.open(
        shutil.copytree(reference_store.store.path, tmp_path_factory.mktemp("sets") / "store")
    )
    assert store.save_set("some", SET_FEATURES, layer=1) == 6
    return store


@pytest.fixture(scope="module", params=["only", "without"])
def filter_case(request, reference_store, tmp_path_factory):
    """The filter options, the mask of kept features, and a store with other features zeroed."""
    mask = np.isin(np.arange(WIDTH), SET_FEATURES) == (request.param == "only")
    tokens = reference_store.store.sql(
        "SELECT list({token: token, special: segment = 'special'} ORDER BY position) FROM tokens "
        "GROUP BY sentence ORDER BY sentence"
    ).fetchall()
    masked = saeml.create(tmp_path_factory.mktemp("masked") / "store")
    values, tokens = (
        [matrix * mask for matrix in reference_store.activations[1]],
        [sentence_tokens for (sentence_tokens,) in tokens],
    )
    masked.append(reference_store.rows, values, tokens=tokens, sae="L1", layer=1, lossless=True)
    return {request.param: "some", "layer": 1}, mask, masked


@pytest.mark.parametrize(
    "query",
    [
        lambda store, **kwargs: store.jaccard(*SIDES, "item", pool="any", **kwargs),
        lambda store, **kwargs: store.tf(top=3, p=-1, **kwargs),
        lambda store, **kwargs: store.features(min_density=1e-9, **kwargs),
        lambda store, **kwargs: store.features(min_density=1e-9, by="script", **kwargs),
        lambda store, **kwargs: store.diff(*SIDES, pool="mean", **kwargs),
        lambda store, **kwargs: store.shared(*SIDES, "item", **kwargs),
        lambda store, **kwargs: store.similar(9, metric="cosine", **kwargs),
        lambda store, **kwargs: store.show([4, 1], **kwargs),
        lambda store, **kwargs: store.top([9, 8], **kwargs),
    ],
)
def test_query_with_feature_filter_equals_masked_store(store, filter_case, query):
    options, _, masked = filter_case
    expected = query(masked).rows()
    assert expected and query(store, **options).rows() == list(map(pytest.approx, expected))


def test_matrix_and_cooccur_with_feature_filter_drop_other_features(store, filter_case):
    options, mask, masked = filter_case
    for pool in (None, "any"):
        assert (
            store.matrix(pool=pool, **options).values != masked.matrix(pool=pool).values
        ).nnz == 0
    expected = [row for row in store.cooccur(9, layer=1) if mask[row["feature"]]]
    assert store.cooccur(9, **options).rows() == expected


def test_only_selects_sae_and_lists_inactive_features(store):
    rows = store.features(only="some", sort="feature")
    assert [(row["sae"], row["feature"]) for row in rows] == [
        ("L1", feature) for feature in SET_FEATURES
    ]
    assert [row["feature"] for row in store.top(only="some", limit=1)] == SET_FEATURES[1:]
    assert (
        store.features(without="some").df().query("layer == 2").size
        == store.features(layer=2).df().size
    )


def test_cli_saved_set_filters_next_query_and_survives_pack(store_copy, run_cli, tmp_path):
    command = "saedb query tf STORE --p 0.3 --where \"language = 'en'\" --limit 2"
    run_cli(*shlex.split(command.replace("STORE", str(store_copy.path)))[1:], "--save-set", "task")
    arguments = "query", "tf", store_copy.path, "--only", "task", "--where", "language = 'sr'"
    filtered_rows = json.loads(run_cli(*arguments, "--format", "json"))
    assert [(row["sae"], row["feature"]) for row in filtered_rows] == [("L1", 5), ("L2", 5)]
    saeml.pull(store_copy.refresh().pack(tmp_path / "pack.zip"), pull_path := tmp_path / "pulled")
    assert json.loads(run_cli("sets", pull_path, "--format", "json")) == [
        {"sae": f"L{layer}", "layer": layer, "name": "task", "features": 2, "origin": command}
        for layer in (1, 2)
    ]


def test_save_set_existing_name_replaces_set(store_copy):
    assert store_copy.features(limit=4).save_set("custom") == 8
    store_copy.features(layer=np.int64(2), sort="feature").limit(2).save_set(
        "custom", overwrite=True
    )
    assert store_copy.sets("custom").fetchall() == [("L2", 2, 0), ("L2", 2, 3)]
    assert (
        store_copy.sets().rows()[0]["origin"] == "store.features(sort='feature', layer=2).limit(2)"
    )
    with pytest.warns(saeml.SaedbWarning, match="not significant.*significant=True"):
        store_copy.diff(*SIDES).save_set("weak")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda store: store.tf(only="sum"), "Unknown feature set 'sum'. Available: some"),
        (lambda store: store.sets("sum"), "Available: some"),
        (lambda store: store.tf(only="some", layer=2), "has features of L1, not of L2"),
        (lambda store: store.matrix(without="some", layer=2), "has features of L1, not of L2"),
        (lambda store: store.top(8, only="some"), "exclude all requested features: 8"),
        (lambda store: store.save_set("x", [40], layer=1), "Unknown feature 40. L1 has 0 to 39"),
        (lambda store: store.save_set("x", [1]), "Choose with sae= or layer= from: L1, L2"),
        (lambda store: store.save_set("", [1], layer=1), "Invalid set name"),
        (lambda store: store.tf(p=1).save_set("some"), "no features to save"),
        (lambda store: store.tf(count=True).save_set("x"), "columns sae and feature"),
    ],
)
def test_invalid_set_raises_and_leaves_store_unchanged(store, query, message):
    with pytest.raises(saeml.SaedbError, match=message):
        query(store)
    assert [row[2:4] for row in store.refresh().sets().fetchall()] == [("some", 6)]


def test_save_set_replaces_only_unedited_set_of_same_query(store_copy, run_cli):
    sae = store_copy.info().rows()[0]["sae"]
    command = "query", "features", store_copy.path, "--sae", sae, "--save-set", "top", "--limit"
    run_cli(*command, 3)
    run_cli(*command, 3)
    message = run_cli(*command, 4, fails=True)
    assert "already has 3 features, from: saedb query features" in message
    assert "--overwrite" in message
    store_copy.edit_set("top", drop=store_copy.refresh().sets("top").rows()[0]["feature"], sae=sae)
    assert "(edited)" in run_cli(*command, 3, fails=True)
    with pytest.raises(saeml.SaedbError, match="overwrite=True"):
        store_copy.save_set("top", [0], sae=sae)
    assert len(store_copy.refresh().sets("top")) == 2
    run_cli(*command, 3, "--overwrite")
    assert len(store_copy.refresh().sets("top")) == 3
