"""Compares each measure with a dense reference computation."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import saeml
from random_stores import (
    ALWAYS_ACTIVE_FEATURE,
    DEAD_FEATURE,
    SPECIAL_ONLY_FEATURE,
    WIDTH,
    build_sentence,
)
from saeml_query.engine import statistics
from saeml_schema.write.writer import open_writer

SIDES = {"left": "script = 'Latn'", "right": "script = 'Cyrl'"}


def index_by_feature(result, *columns):
    return {row["feature"]: [row[name] for name in columns] for row in result}


def assert_rows(actual, expected):
    assert expected and actual.keys() == expected.keys()
    for key, values in expected.items():
        assert actual[key] == pytest.approx(values), key


@pytest.mark.parametrize("average", ["firing", "all", "pooled"])
@pytest.mark.parametrize(("layer", "top", "p"), [(1, 0, -1), (2, 12, 0.5)])
def test_focus_equals_dense_ratios(reference_store, kernel_backend, average, layer, top, p):
    inside = ["instruction", "heading"]
    options = {"by": "language", "average": average, "top": top, "p": p, "layer": layer}
    rows = reference_store.store.focus(inside, **options).rows()
    feature_counts = {
        row["language"]: row["features"]
        for row in reference_store.store.focus(inside, count=True, **options)
    }
    for language in ("en", "sr", "xx"):
        ids = reference_store.find_ids(language=language)
        read_activations = partial(reference_store.get_token_activations, layer=layer)
        all_matrices = [read_activations(sentence_id) for sentence_id in ids]
        inside_matrices = [read_activations(sentence_id, segments=inside) for sentence_id in ids]
        token_share = sum(map(len, inside_matrices)) / sum(map(len, all_matrices))
        total = np.array([(matrix > 0).sum(0) for matrix in all_matrices])
        inside_counts = np.array([(matrix > 0).sum(0) for matrix in inside_matrices])
        shares = (inside_counts / np.maximum(total, 1)).sum(0)
        expected = {}
        for feature in sorted(
            np.flatnonzero(total.any(0)), key=lambda index: -total[:, index].sum()
        )[: top or None]:
            n_sentences, count = (total[:, feature] > 0).sum(), total[:, feature].sum()
            ratio = {
                "firing": shares[feature] / n_sentences,
                "all": shares[feature] / len(ids),
                "pooled": inside_counts[:, feature].sum() / count,
            }[average]
            if round(ratio, 9) > p:
                expected[feature] = [ratio, count, n_sentences, token_share]
        assert feature_counts[language] == len(expected)
        actual = index_by_feature(
            [row for row in rows if row["language"] == language],
            "ratio",
            "n_tokens",
            "n_sentences",
            "token_share",
        )
        if expected or actual:
            assert_rows(actual, expected)


def test_focus_each_average_gives_expected_ratio(tmp_path, kernel_backend):
    names = ["instruction"] + ["question"] * 5
    row, tokens = build_sentence(list("abcdef"), names)
    activations = [[1, 0, 0, 0, 0, 0]] * 4 + [[1] * 6, [0] * 6]
    store = saeml.create(tmp_path / "store")
    store.append(
        [row] * 6,
        [np.array([0, *values, 0])[:, None] for values in activations],
        tokens=[tokens] * 6,
        sae="s",
    )
    actual = [
        store.tf(average=average, p=0).rows()[0]["ratio"] for average in ("firing", "all", "pooled")
    ]
    assert actual == pytest.approx([0.833, 0.694, 0.5], abs=5e-4)
    assert store.tf(count=True).rows()[0]["wordings"] == 1


def test_focus_ratio_equal_to_p_is_excluded(tmp_path, kernel_backend):
    row, tokens = build_sentence(list("abcde"), ["instruction"] * 4 + ["text"])
    store = saeml.create(tmp_path / "store")
    store.append([row] * 3, [np.ones((7, 1))] * 3, tokens=[tokens] * 3, sae="s")
    assert (len(store.tf()), len(store.tf(p=0.79))) == (0, 1)


def compute_expected_statistics(reference_store, ids, layer, segments=None):
    matrices = [
        reference_store.get_token_activations(sentence_id, layer, segments).astype(np.float64)
        for sentence_id in ids
    ]
    tokens = np.vstack(matrices)
    return {
        feature: [
            len(values),
            sum(matrix[:, feature].any() for matrix in matrices),
            len(values) / len(tokens),
            values.mean(),
            values.max(),
        ]
        for feature in range(WIDTH)
        if len(values := tokens[:, feature][tokens[:, feature] != 0])
    }


def test_features_equals_dense_statistics(reference_store, kernel_backend):
    columns = "n_tokens", "n_sentences", "density", "mean", "max"
    expected = compute_expected_statistics(reference_store, reference_store.find_ids(), 2)
    assert_rows(index_by_feature(reference_store.store.features(layer=2), *columns), expected)
    assert_rows(
        index_by_feature(reference_store.store.features(layer=2, where="item >= 0"), *columns),
        expected,
    )
    assert_rows(
        index_by_feature(reference_store.store.sql("FROM feature_stats WHERE layer = 2"), *columns),
        expected,
    )
    rows = reference_store.store.features(layer=2, by=["script", "segment"]).rows()
    for script in ("Latn", "Cyrl"):
        for segment in ("instruction", "heading", "text"):
            group_rows = [
                row for row in rows if (row["script"], row["segment"]) == (script, segment)
            ]
            assert_rows(
                index_by_feature(group_rows, *columns),
                compute_expected_statistics(
                    reference_store, reference_store.find_ids(script=script), 2, [segment]
                ),
            )


def test_features_filter_sort_and_limit_select_expected_rows(reference_store):
    def list_features(**options):
        return [row["feature"] for row in reference_store.store.features(layer=1, **options)]

    assert list_features(dead=True) == [DEAD_FEATURE, SPECIAL_ONLY_FEATURE]
    assert list_features(dead=True, special=True) == [DEAD_FEATURE]
    assert list_features(min_density=0.6) == list_features(limit=1) == [ALWAYS_ACTIVE_FEATURE]
    assert list_features(sort="max", special=True, limit=1) == [SPECIAL_ONLY_FEATURE]
    assert list_features(feature=[]) == []
    assert list_features(feature=np.array([5, 9]), sae=np.array(["L1"]), sort="feature") == [5, 9]
    assert list_features(by="script", limit=1) == [ALWAYS_ACTIVE_FEATURE, ALWAYS_ACTIVE_FEATURE]
    assert list_features(by="language", feature=DEAD_FEATURE) == [DEAD_FEATURE] * 3


@pytest.mark.parametrize("limit", [2, 0])
@pytest.mark.parametrize("feature", [3, 4, 9])
def test_top_equals_dense_maxima(reference_store, feature, limit):
    examples = []
    for sentence_id in reference_store.find_ids():
        values = np.where(
            reference_store.segments[sentence_id] == "special",
            0,
            reference_store.activations[1][sentence_id][:, feature],
        )
        if values.any():
            position = int(np.where(values == 0, -np.inf, values).argmax())
            examples.append(
                (sentence_id, position, values[position], reference_store.rows[sentence_id]["text"])
            )
    rows = reference_store.store.top(feature, layer=1, limit=limit)
    actual = [(row["sentence"], row["position"], row["value"], row["context"]) for row in rows]
    assert actual == sorted(examples, key=lambda example: -example[2])[: limit or None]


def test_top_excludes_special_tokens_and_samples_quantiles(reference_store):
    assert (
        len(reference_store.store.top(SPECIAL_ONLY_FEATURE))
        == len(reference_store.store.top(DEAD_FEATURE, limit=1))
        == 0
    )
    assert len(reference_store.store.top(SPECIAL_ONLY_FEATURE, special=True, layer=1)) == 20
    rows = reference_store.store.top(3, layer=1, quantiles=4, limit=8).rows()
    assert [row["quantile"] for row in rows] == [4, 4, 3, 3, 2, 2, 1, 1]
    assert {
        reference_store.rows[row["sentence"]]["script"]
        for row in reference_store.store.top(9, where=SIDES["left"])
    } == {"Latn"}


def test_show_equals_dense_values(reference_store):
    rows = reference_store.store.show([7, 2], feature=[9, ALWAYS_ACTIVE_FEATURE], layer=2).rows()
    expected = [
        (
            sentence_id,
            position,
            feature,
            reference_store.activations[2][sentence_id][position, feature],
        )
        for sentence_id in (7, 2)
        for position in range(1, len(reference_store.segments[sentence_id]) - 1)
        for feature in (ALWAYS_ACTIVE_FEATURE, 9)
    ]
    assert [
        (row["sentence"], row["position"], row["feature"], row["value"]) for row in rows
    ] == expected


@pytest.mark.parametrize("pool", ["any", "last"])
def test_diff_and_shared_ignoring_length_equal_scipy_tests(reference_store, kernel_backend, pool):
    options = SIDES | {"pool": pool, "threshold": 0.1, "ignore_length": True, "layer": 1}
    left, right = (
        np.array(
            [
                reference_store.pool_activations(
                    reference_store.find_ids(item=item, script=script)[0], pool
                )
                > 0
                for item in range(24)
            ]
        )
        for script in ("Latn", "Cyrl")
    )
    n_left, n_right, both = left.sum(0), right.sum(0), (left & right).sum(0)
    tests = {
        None: lambda f: (
            stats.fisher_exact([[n_left[f], 24 - n_left[f]], [n_right[f], 24 - n_right[f]]]).pvalue
        ),
        "item": lambda f: (
            stats.binomtest(n_left[f] - both[f], n).pvalue
            if (n := n_left[f] + n_right[f] - 2 * both[f])
            else 1
        ),
    }
    features = np.flatnonzero(n_left + n_right)
    for on, test in tests.items():
        p = [test(feature) for feature in features]
        q = stats.false_discovery_control(p)
        expected = {
            f: [(n_left[f] - n_right[f]) / 24, p[index], q[index]]
            for index, f in enumerate(features)
        }
        assert_rows(
            index_by_feature(
                reference_store.store.diff(**options, on=on),
                "difference",
                "p",
                "q",
            ),
            expected,
        )
    expected = {
        f: [
            both[f],
            np.corrcoef(left[:, f], right[:, f])[0, 1],
            stats.hypergeom.sf(both[f] - 1, 24, n_left[f], n_right[f]),
        ]
        for f in np.flatnonzero(n_left * n_right)
    }
    assert_rows(
        index_by_feature(
            reference_store.store.shared(**options, on="item"),
            "n_both",
            "phi",
            "p",
        ),
        expected,
    )


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0, 1), st.floats(0, 1))
def test_fisher_test_random_counts_equals_scipy(n_left, n_right, left_rate, right_rate):
    left, right = round(n_left * left_rate), round(n_right * right_rate)
    (p,) = statistics.run_fisher_test(np.array([left]), n_left, np.array([right]), n_right)
    assert p == pytest.approx(
        stats.fisher_exact([[left, n_left - left], [right, n_right - right]]).pvalue,
        rel=1e-6,
        abs=1e-250,
    )


@pytest.mark.parametrize("by", ["token", "sentence"])
@pytest.mark.parametrize("feature", [ALWAYS_ACTIVE_FEATURE, 9])
def test_cooccur_equals_dense_counts(reference_store, kernel_backend, by, feature):
    masks = [
        reference_store.get_token_activations(sentence_id, 2) != 0
        for sentence_id in reference_store.find_ids(script="Latn")
    ]
    active = np.vstack(masks) if by == "token" else np.array([mask.any(0) for mask in masks])
    is_query_active = active[:, [feature]]
    intersection, union = (active & is_query_active).sum(0), (active | is_query_active).sum(0)
    expected = {
        other: [
            intersection[other],
            intersection[other] / union[other],
            intersection[other] / is_query_active.sum() / active[:, other].mean(),
        ]
        for other in np.flatnonzero(intersection)
        if other != feature
    }
    result = reference_store.store.cooccur(feature, by=by, layer=2, where=SIDES["left"])
    assert_rows(index_by_feature(result, "together", "jaccard", "lift"), expected)
    assert len(reference_store.store.cooccur(DEAD_FEATURE, by=by)) == 0


@pytest.mark.parametrize("metric", ["jaccard", "cosine"])
def test_similar_equals_dense_ranking(reference_store, kernel_backend, metric):
    vectors = np.array(
        [
            reference_store.pool_activations(sentence_id, "any", threshold=0)
            for sentence_id in reference_store.find_ids()
        ],
        np.float64,
    )
    target = int((vectors > 0).sum(1).argmax())
    if metric == "jaccard":
        sets = vectors > 0
        scores = (sets & sets[target]).sum(1) / (sets | sets[target]).sum(1)
    else:
        scores = (
            vectors
            @ vectors[target]
            / np.maximum(np.linalg.norm(vectors, axis=1), 1e-9)
            / np.linalg.norm(vectors[target])
        )
    scores[target] = -1
    best = np.argsort(-scores, kind="stable")[:5]
    rows = reference_store.store.similar(target, metric=metric, layer=1, limit=5).rows()
    assert [row["sentence"] for row in rows] == best.tolist()
    assert [row["similarity"] for row in rows] == pytest.approx(scores[best])


def test_matrix_equals_dense_activations(reference_store, kernel_backend):
    ids = reference_store.find_ids(language="sr")
    values, keys = reference_store.store.matrix(layer=2, where="language = 'sr'")
    np.testing.assert_array_equal(
        values.toarray(),
        np.vstack([reference_store.get_token_activations(sentence_id, 2) for sentence_id in ids]),
    )
    assert keys["sentence"].tolist() == [
        sentence_id
        for sentence_id in ids
        for _ in reference_store.get_token_activations(sentence_id)
    ]
    values, keys = reference_store.store.matrix(layer=2, where="language = 'sr'", pool="mean")
    np.testing.assert_allclose(
        values.toarray(),
        [reference_store.get_token_activations(sentence_id, 2).mean(0) for sentence_id in ids],
        rtol=1e-6,
    )
    assert keys["item"].tolist() == [
        reference_store.rows[sentence_id]["item"] for sentence_id in ids
    ]
    assert values.indices.dtype == np.int32  # as scikit-learn requires


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda store: store.features(by="topic"), "Unknown column 'topic'.*item"),
        (
            lambda store: store.features(where="topic = 1"),
            "Unknown column in --where: 'topic'.*item",
        ),
        (lambda store: store.focus("title"), "Unknown segment 'title'.*heading, instruction"),
        (lambda store: store.features(layer=7), "Unknown layer 7. Available: 1, 2"),
        (lambda store: store.features(sae="x"), "Available: L1, L2"),
        (lambda store: store.top(40), "Unknown feature 40. Available: 0 to 39"),
        (lambda store: store.show(48), "Unknown sentence 48"),
        (lambda store: store.features(where="item > 99"), "selects no sentences"),
        (
            lambda store: store.features(where="true); DROP VIEW sentences; SELECT (1"),
            "one SQL condition",
        ),
        (
            lambda store: store.jaccard("layer = 1", "layer = 2", "item"),
            "not comparable across SAEs",
        ),
        (lambda store: store.diff("item < 5", "item < 9"), "10 sentences are in both"),
        (lambda store: store.matrix(), "Choose with --sae or --layer"),
        (lambda store: store.sql("FROM activation"), "Tables: sentences"),
        (
            lambda store: store.sql("FROM interrupts"),
            "interrupts does not exist.*Tables: sentences",
        ),
        (lambda store: store.similar("text"), "The sentence must be an integer, got 'text'"),
        (lambda store: store.cooccur([1, 2]), "The feature must be exactly one integer"),
        (lambda store: store.top(), "A feature index, or a set in --only, is required"),
        (lambda store: store.diff("item < 5"), "Pass --left and --right, or --by"),
        (lambda store: store.diff(**SIDES, by="language"), "cannot be combined with --left"),
        (lambda store: store.diff(by="source"), "all have the same source"),
        (lambda store: store.jaccard(**SIDES, on="item", unlike="topic"), "Unknown column 'topic'"),
    ],
)
def test_query_invalid_argument_lists_choices(reference_store, cli_option_style, query, message):
    with pytest.raises(saeml.SaedbError, match=message):
        query(reference_store.store)


@pytest.mark.parametrize("pool", ["max", "last"])
def test_diff_by_column_compares_each_group_with_rest(reference_store, kernel_backend, pool):
    active = np.array(
        [
            reference_store.pool_activations(sentence_id, pool.replace("max", "any"), 0) > 0
            for sentence_id in reference_store.find_ids()
        ]
    )
    options = {"by": "language", "pool": pool, "layer": 1, "ignore_length": True}
    rows = reference_store.store.diff(**options).rows()
    for language in ("en", "sr", "xx"):
        is_member = np.isin(reference_store.find_ids(), reference_store.find_ids(language=language))
        (left, n_left), (right, n_right) = (
            (active[side].sum(0), side.sum()) for side in (is_member, ~is_member)
        )
        expected = {
            f: [
                left[f] / n_left,
                right[f] / n_right,
                stats.fisher_exact(
                    [[left[f], n_left - left[f]], [right[f], n_right - right[f]]]
                ).pvalue,
            ]
            for f in np.flatnonzero(left + right)
        }
        group_rows = [row for row in rows if row["language"] == language]
        assert_rows(index_by_feature(group_rows, "left_rate", "right_rate", "p"), expected)
    for direction, sign in (("left", 1), ("right", -1)):
        actual = reference_store.store.diff(**options, direction=direction).rows()
        assert actual == [row for row in rows if sign * row["difference"] > 0]
    actual = reference_store.store.diff(**options, fdr=0.9, significant=True)
    assert len(actual) == sum(row["q"] <= 0.9 for row in rows)


def test_top_several_features_equals_separate_calls(reference_store):
    store, features = reference_store.store, [9, DEAD_FEATURE, 3, 4]
    expected = [row for feature in features for row in store.top(feature, layer=2, limit=3)]
    result = store.top(features, layer=2, limit=3)
    assert "TEMP" not in result.sql and len(result) == 9
    assert result.rows() == result.arrow().to_pylist() == expected
    assert store.top(features, layer=2, limit=3, where="item >= 0").rows() == expected
    assert [len(panel.lines) for panel in result.limit(4).heatmap.panels] == [3, 0, 1, 0]


def test_info_with_where_counts_selected_sentences(reference_store):
    unfiltered = reference_store.store.info().rows()
    assert reference_store.store.info(where="item >= 0").rows() == list(
        map(pytest.approx, unfiltered)
    )
    ids = reference_store.find_ids(language="sr")
    all_tokens, non_special = (
        np.vstack([reference_store.activations[2][sentence_id] for sentence_id in ids]),
        np.vstack([reference_store.get_token_activations(sentence_id, 2) for sentence_id in ids]),
    )
    (row,) = reference_store.store.info(where="language = 'sr'", layer=2)
    assert [row[name] for name in ("sentences", "tokens", "activations", "l0")] == pytest.approx(
        [
            len(ids),
            len(all_tokens),
            np.count_nonzero(all_tokens),
            np.count_nonzero(non_special) / len(non_special),
        ]
    )


def test_labels_manual_takes_precedence_over_generated(store_copy):
    labels = [(3, "Rivers", "me", None), (3, "water", "model:x", None), (3, "wet", "other", 0.9)]
    for feature, label, source, score in [*labels, (DEAD_FEATURE, "riverbanks", "model:x", 0.5)]:
        row = {"sae": "L1", "feature": feature, "label": label, "source": source, "score": score}
        with open_writer(store_copy.path) as writer:
            writer.upsert_rows("labels", pa.Table.from_pylist([row]))
    store_copy.refresh()
    assert index_by_feature(store_copy.features(label="river"), "label") == {
        3: ["Rivers"],
        DEAD_FEATURE: ["riverbanks"],
    }
    assert index_by_feature(store_copy.features(label="^wa"), "label") == {3: ["Rivers"]}
    result = store_copy.top(3, layer=1)
    assert result.rows()[0]["label"] == result.heatmap.panels[0].label == "Rivers"
    with pytest.raises(saeml.SaedbError, match=r"No label of L1, L2 matches 'sea'.*'Rivers'"):
        store_copy.features(label="sea")
    with pytest.raises(saeml.SaedbError, match="not a regular expression"):
        store_copy.features(label="(")


def test_sql_create_table_warns_not_persisted(store_copy):
    with pytest.warns(saeml.SaedbWarning, match=r"scratch is not persisted.*\.save"):
        store_copy.sql("CREATE TABLE scratch AS FROM saes")
    assert len(store_copy.sql("FROM scratch")) == 2


def test_lookups_with_summary_do_not_iterate_all_parts(reference_store, store_copy, monkeypatch):
    monkeypatch.setattr("saeml_schema.write.summary_builder.MIN_SUMMARY_ACTIVATIONS", 1)
    store_copy.compact()
    store = saeml.open(store_copy.path)
    assert set(store.snapshot.manifest.summaries) == {"L1", "L2"}
    for query in (partial(saeml.Store.top, feature=range(WIDTH)), saeml.Store.features):
        assert query(store).rows() == list(
            map(pytest.approx, query(reference_store.store, where="item >= 0"))
        )
    for name in ("__iter__", "get_ids"):
        monkeypatch.delattr(f"saeml_schema.format.manifest_tree.PartTree.{name}")
    for result in (store.info(), store.features(), store.top(9), store.show(7)):
        assert len(result) == len(result.numpy()["sae"]) > 0
        assert result.heatmap is None or result.heatmap.render_terminal(colour=False)
    assert "48 sentences" in store.overview()


def test_grouping_by_user_column_named_group_id_keeps_column_and_order(store_copy):
    store_copy.annotate([{"item": item, "group_id": item % 2} for item in range(24)], "item")
    assert {row["group_id"] for row in store_copy.split(9, by="group_id", layer=1)} == {0, 1}
    rows = store_copy.features(by="script,group_id", layer=1, limit=1)
    keys = [(row["script"], row["group_id"]) for row in rows]
    assert keys == [("Cyrl", 0), ("Cyrl", 1), ("Latn", 0), ("Latn", 1)]
