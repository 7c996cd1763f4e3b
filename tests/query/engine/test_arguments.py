"""An invalid argument raises an error that names it, and is never ignored."""

import pytest

import saeml

SIDES = "script = 'Latn'", "script = 'Cyrl'"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda store: store.diff(*SIDES, fdr=None), "fdr= must be a number from 0 to 1"),
        (
            lambda store: store.diff(*SIDES, threshold="0.5"),
            "threshold= must be a number of 0 or more",
        ),
        (lambda store: store.diff(*SIDES, limit=2.5), "limit= must be a row count"),
        (lambda store: store.jaccard(*SIDES, "item", seed=None), "seed= must be an integer"),
        (
            lambda store: store.jaccard(*SIDES, "item", max_density="x"),
            "max_density= must be a number from 0 to 1",
        ),
        (lambda store: store.features(min_density=10), "min_density= must be a number from 0 to 1"),
        (lambda store: store.tf(top=2.5), "top= must be a feature count"),
        (
            lambda store: store.compare({"a": SIDES}, "item", variants=[{"x": 1}]),
            "Unknown variant key",
        ),
        (lambda store: store.compare({"a": SIDES[0]}, "item"), r"must be \(left, right\)"),
        (lambda store: store.features(where=False), "where= must be an SQL string"),
        (lambda store: store.features(only=[5, 6]), "save_set"),
        (lambda store: store.features(without=store.features()), "save_set"),
        (lambda store: store.find("w3", where="RANDOM () < 0.5"), "hash"),
        (lambda store: store.diff("random() < 0.5", "false"), "hash"),
        (
            lambda store: store.features(
                where="item IN (SELECT item FROM sentences USING SAMPLE 3)"
            ),
            "hash",
        ),
    ],
)
def test_query_invalid_argument_raises_with_name(reference_store, query, message):
    with pytest.raises(saeml.SaedbError, match=message):
        query(reference_store.store)


def test_where_random_in_literal_or_comment_is_accepted(reference_store):
    where = "text <> 'it''s random()' -- using sample"
    assert (
        reference_store.store.features(where=where).rows()
        == reference_store.store.features().rows()
    )


def test_feature_filter_excluding_everything_raises(store_copy):
    store_copy.save_set("some", [5, 6], layer=1)
    with pytest.raises(saeml.SaedbError, match="exclude all requested features: 7"):
        store_copy.match(1, 2, feature=7, only="some")
    with pytest.raises(saeml.SaedbError, match="excludes every feature"):
        store_copy.features(only="some", without="some")


def test_token_outside_segment_raises(reference_store):
    with pytest.raises(saeml.SaedbError, match="is not in the segment heading"):
        reference_store.store.token(0, 0, segment="heading")
