"""Compares `probe` with a scikit-learn pipeline on dense arrays, and tests its folds."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import saeml
from labelled_stores import GOAL, GOAL_DUPLICATE, create_labelled_store
from saeml_query.engine.comparison.probe_scores import score_auc
from saeml_query.engine.comparison.samples import Sample
from saeml_query.engine.comparison.splits import assign_folds, assign_units, split_sample
from saeml_query.measures import probe


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    labelled = create_labelled_store(tmp_path_factory.mktemp("probe") / "store")
    labelled.store.save_set("tie", [GOAL_DUPLICATE])  # its F statistic equals that of GOAL
    return labelled


@pytest.fixture
def splits(monkeypatch):
    """The splits that `probe` makes."""
    recorded = []

    def record_split(*args, **kwargs):
        recorded.append(split_sample(*args, **kwargs))
        return recorded[-1]

    monkeypatch.setattr(probe, "split_sample", record_split)
    return recorded


def score_pipeline(steps, inputs, y, folds):
    if y.dtype == float:
        pipeline = make_pipeline(*steps, StandardScaler(), Ridge())
        return r2_score(y, cross_val_predict(pipeline, inputs, y, cv=PredefinedSplit(folds)))
    pipeline = make_pipeline(*steps, StandardScaler(), LogisticRegression())
    return cross_val_score(
        pipeline, inputs, y, cv=PredefinedSplit(folds), scoring="roc_auc_ovr"
    ).mean()


def test_probe_integer_target_without_type_warns_of_class_codes(labelled):
    with pytest.warns(saeml.SaedbWarning, match="stars is treated as numeric"):
        (row,) = labelled.store.probe("stars", k=1)
    assert row["metric"] == "r2"


@pytest.mark.parametrize(("target", "k"), [("topic", 12), ("by_length", 2), ("score", 12)])
def test_probe_equals_scikit_learn_pipeline(labelled, splits, target, k):
    (row,) = labelled.store.probe(target, k=k, covariate="stars", cluster="author", without="tie")
    ((sample, _, folds),), maxima = splits, labelled.maxima[:, :GOAL_DUPLICATE]
    y = np.array([values[target] for values in labelled.rows])
    selector = SelectKBest(f_regression if target == "score" else f_classif, k=k)
    assert row["metric"] == ("r2" if target == "score" else "auc")
    assert row["score"] == pytest.approx(score_pipeline([selector], maxima, y, folds))
    assert row["baseline"] == pytest.approx(score_pipeline([], sample.build_controls(), y, folds))
    assert row["features"] == np.argsort(-selector.fit(maxima, y).scores_)[:k].tolist()
    assert row["ci_low"] < row["score"] < row["ci_high"]
    for name in ("author", "text"):
        pairs = {(values[name], fold) for values, fold in zip(labelled.rows, folds, strict=True)}
        assert len(pairs) == len({values[name] for values in labelled.rows})


def test_probe_target_of_length_does_not_beat_baseline(labelled):
    (row,) = labelled.store.probe("by_length", k=20)
    assert 0.5 < row["ci_low"] < row["score"] < row["baseline"]


def test_probe_k_above_live_features_uses_them_all(labelled):
    labelled.store.save_set("few", [GOAL, GOAL_DUPLICATE + 1])  # the second is dead
    labelled.store.save_set("dead", [GOAL_DUPLICATE + 1])
    result = labelled.store.probe("score", only="few")
    assert [(row["k"], row["features"]) for row in result] == [(k, [GOAL]) for k in (1, 5, 20)]
    assert len(set(result.numpy()["score"])) == 1
    result.plot().savefig(io.BytesIO(), format="svg")
    (row,) = labelled.store.probe("topic", only="dead", k=1)
    assert (row["score"], row["features"]) == (pytest.approx(0.5), [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "source"}, "all have the same source"),
        ({"target": "text"}, "Free text"),
        ({"target": "topic", "where": "sentence < 9"}, "too small"),
        ({"target": "topic", "cluster": "topic"}, "too small to split"),
        ({"target": "score", "cluster": "by_length"}, "too small to split"),
        ({"target": "topic", "covariate": "topic"}, "covariate"),
        ({"target": "topic", "k": 0}, "k= must be at least 1"),
        ({"target": "topic", "seed": -1}, "seed= must be"),
    ],
)
def test_probe_unusable_input_raises(labelled, arguments, message):
    with pytest.raises(saeml.SaedbError, match=message):
        labelled.store.probe(**arguments)


@given(st.lists(st.tuples(*[st.integers(0, n) for n in (20, 20, 2)]), min_size=1), st.booleans())
def test_assign_folds_keeps_duplicates_and_clusters_together(rows, is_numeric):
    observations, clusters, values = np.array(rows).T
    sample = Sample(values, values, values, observations, clusters, np.empty((len(rows), 0)))
    units = assign_units(sample)
    folds = assign_folds(units, values, is_numeric=is_numeric, fold_count=5, seed=0)
    for ids in (observations, clusters):
        assert len(set(zip(ids, folds, strict=True))) == len(set(ids))
    is_linked = (observations[:, None] == observations) | (clusters[:, None] == clusters)
    assert (np.linalg.matrix_power(is_linked, len(rows)) == (units[:, None] == units)).all()
    assert np.ptp(np.bincount(folds[np.unique(units, return_index=True)[1]], minlength=5)) <= 1


def test_score_auc_perfect_predictions_keep_an_interval():
    codes, rows = np.arange(20) % 2, np.arange(20)
    score = score_auc(np.eye(2)[codes], codes, folds=rows % 5, units=rows)
    assert score.value == pytest.approx(1) and 0.5 < score.ci_low < 0.8
