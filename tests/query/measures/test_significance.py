"""Compares `diff`, `shared` and `correlate` with SciPy and statsmodels on dense arrays."""

from functools import reduce
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse import csr_array
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import StratifiedTable

import saeml
from calibration import SIDES, create_store
from saeml_query.engine import statistics
from saeml_query.engine.comparison import differences, stratified, sums
from saeml_query.engine.comparison.samples import assign_strata
from saeml_schema.write.writer import open_writer

TEXT_COUNT, WIDTH, DENSE_FEATURE = 160, 8, 0
pytestmark = pytest.mark.filterwarnings("ignore:The sides cannot be compared at equal length")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The left texts are longer. The first cluster is larger than a block of the Numba backend."""
    rng, index = np.random.default_rng(0), np.arange(TEXT_COUNT)
    side, item = index % 2, index // 2
    lengths = rng.integers(4, 16, TEXT_COUNT) + 2 * side
    rates = np.array([1, *np.geomspace(0.01, 0.2, WIDTH - 1)])
    tokens = [
        (rng.lognormal(0.3 * is_left, size=(n, WIDTH)) * (rng.random((n, WIDTH)) < rates)).astype(
            "f2"
        )
        for n, is_left in zip(lengths, side, strict=True)
    ]
    tokens = [values.astype("f4") for values in tokens]
    columns = {"side": side, "item": item, "document": np.where(item < 25, 0, item % 14)}
    columns |= {
        "score": side + rng.normal(size=TEXT_COUNT),
        "age": rng.normal(size=TEXT_COUNT) + side,
    }
    columns |= {"topic": rng.choice(["a", "b", "c"], TEXT_COUNT), "constant": 0 * side}
    columns["sparse"] = np.where(index < 5, 1.0 * index, np.nan)
    columns["label"] = np.array([(["x", "y/z"][i % 2] if i % 3 == 0 else None) for i in index])
    path = tmp_path_factory.mktemp("significance") / "store"
    store = create_store(path, lengths, csr_array(np.vstack(tokens)), **columns)
    pooled = {
        "maxima": np.array([values.max(0) for values in tokens], float),
        "means": np.array([values.mean(0, float) for values in tokens]),
        "rates": np.array([(values > 0).mean(0) for values in tokens]),
    }
    powers = np.log1p(lengths)[:, None] ** np.arange(4)
    covariates = np.column_stack([columns["age"], *(columns["topic"] == name for name in "bc")])
    controls = {"length_controls": powers, "controls": np.hstack([powers, covariates])}
    arrays = {"lengths": lengths, "is_left": side == 1, "tokens": tokens}
    return SimpleNamespace(store=store, **arrays, **controls, **pooled, **columns)


def index_by_feature(result):
    return result.df().set_index("feature").sort_index()


def residualize(values, controls):
    return OLS(values, controls).fit().resid


def compute_score_p(values, target, controls):
    """The guard of `Regression`, without clusters: the larger of two null variances."""
    a, e = residualize(target, controls), residualize(values, controls)
    leverages = (
        OLS(values, np.column_stack([controls, target])).fit().get_influence().hat_matrix_diag
    )
    permuted = (a @ a) * (e @ e) / (len(a) - controls.shape[1])
    return 2 * stats.norm.sf(
        abs(a @ e) / np.sqrt(max(permuted, (a * e) ** 2 @ (1 / (1 - leverages))))
    )


def compute_exact_pmf(sizes, first, second):
    pmfs = map(lambda n, x, y: stats.hypergeom.pmf(np.arange(y + 1), n, x, y), sizes, first, second)
    return reduce(np.convolve, pmfs)


def test_diff_unequal_lengths_equals_statsmodels_cmh(corpus, kernel_backend):
    rows = index_by_feature(corpus.store.diff(*SIDES))
    strata = assign_strata(corpus.lengths, TEXT_COUNT, WIDTH)
    for feature in range(1, WIDTH):
        is_active, tables = corpus.maxima[:, feature] > 0, np.zeros((2, 2, strata.max() + 1))
        np.add.at(tables, (1 - corpus.side, 1 - is_active, strata), 1)
        test = StratifiedTable(tables[..., tables.sum((0, 1)) > 1]).test_null_odds(correction=True)
        deviation = (
            tables[0, 0] - tables[0].sum(0) * tables[:, 0].sum(0) / tables.sum((0, 1))
        ).sum()
        assert rows["p"][feature] == pytest.approx(test.pvalue if abs(deviation) > 0.5 else 1)
        design = np.column_stack([corpus.side, np.eye(strata.max() + 1)[strata]])
        effect = OLS(1.0 * is_active, design).fit().params[0]
        assert rows["adjusted_difference"][feature] == pytest.approx(effect)
    lengths = [corpus.lengths[corpus.side == side].mean() for side in (1, 0)]
    assert rows.loc[1, ["left_length", "right_length", "test"]].tolist() == [*lengths, "cmh"]
    unadjusted = index_by_feature(corpus.store.diff(*SIDES, ignore_length=True))
    assert rows[["difference", "ci_low"]].equals(
        unadjusted[["adjusted_difference", "ci_low"]].set_axis(["difference", "ci_low"], axis=1)
    )


@given(st.integers(0, 2**32))
def test_stratified_tests_rare_feature_approximate_exact_tail(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(30, 300, 4)
    first, second = rng.binomial(sizes, 0.05) + 1, rng.binomial(sizes, 0.02) + 1
    tails = compute_exact_pmf(sizes, first, second)[::-1].cumsum()[::-1]
    counts = np.flatnonzero((tails < 0.05) & (tails > 1e-6))
    left, right = (np.repeat(margin[:, None], len(counts), 1) for margin in (first, second))
    one_sided = stratified.run_stratified_overlap_test(counts, left, right, sizes)
    two_sided = stratified.run_cmh_test(counts, right, np.array([first, sizes - first]))
    assert (np.minimum(one_sided, two_sided) > 0.8 * tails[counts]).all()
    assert one_sided[0] < 2 * tails[counts[0]]


@pytest.mark.parametrize("on", [None, "item"])
@pytest.mark.parametrize("pool", ["mean", "last"])
def test_diff_unmatched_lengths_without_rate_test_reports_no_adjustment(tmp_path, pool, on):
    """The feature fires on each text's last token, so its mean is the reciprocal of the length."""
    item, side = np.divmod(np.arange(40), 2)
    lengths = 4 + item % 2 + 8 * side
    values = np.zeros((lengths.sum(), 1), "f4")
    values[lengths.cumsum() - 1] = 1
    store = create_store(tmp_path / "store", lengths, csr_array(values), side=side, item=item)
    with pytest.warns(saeml.SaedbWarning, match="an effect of length alone"):
        result = store.diff(*SIDES, on, pool=pool)
    assert result.rows()[0]["test"].endswith(", length ignored")
    page = result.html()
    assert "may be one of length" in page and "allowing for text length" not in page


def test_diff_built_in_column_with_renamed_namesake_warns(tmp_path):
    item, side = np.divmod(np.arange(8), 2)
    arrays = np.full(8, 2), csr_array(np.ones((16, 1), "f4"))
    store = create_store(tmp_path / "store", *arrays, side=side, input_line=item)
    with pytest.warns(saeml.SaedbWarning, match="is named input_line"):
        store.diff(*SIDES, cluster="line")
    with (
        pytest.warns(saeml.SaedbWarning, match="is named input_line"),
        pytest.raises(saeml.SaedbError, match="no pairs"),
    ):
        store.diff(*SIDES, "line")


def test_diff_mean_equals_scipy_t_tests(corpus, kernel_backend):
    options = {"pool": "mean", "ignore_length": True}
    left, right = corpus.means[corpus.is_left], corpus.means[~corpus.is_left]
    welch = stats.ttest_ind(left[:50], right, equal_var=False)
    unpaired = corpus.store.diff("side = 1 AND item < 50", SIDES[1], **options)
    paired = corpus.store.diff(*SIDES, "item", **options)
    for result, test in ((unpaired, welch), (paired, stats.ttest_rel(left, right))):
        rows, interval = index_by_feature(result), np.array(test.confidence_interval())
        assert rows["p"][DENSE_FEATURE] == pytest.approx(test.pvalue[DENSE_FEATURE], rel=1e-4)
        actual = rows.loc[DENSE_FEATURE, ["ci_low", "ci_high"]].tolist()
        assert actual == pytest.approx(interval[:, DENSE_FEATURE], rel=1e-4)
        np.testing.assert_allclose(rows["difference"], interval.mean(0), atol=1e-6)
    is_used = ~corpus.is_left | (corpus.item < 50)
    arrays = corpus.side[is_used] * 1.0, np.ones((is_used.sum(), 1))
    guards = [compute_score_p(values[is_used], *arrays) for values in corpus.means.T[1:]]
    expected = np.maximum(welch.pvalue[1:], guards)
    np.testing.assert_allclose(index_by_feature(unpaired)["p"][1:], expected, rtol=1e-4)


@pytest.mark.parametrize("cluster", [None, "document"])
@pytest.mark.parametrize("pool", ["any", "mean"])
def test_diff_covariates_equal_statsmodels_ols(corpus, kernel_backend, monkeypatch, pool, cluster):
    estimates, estimate = [], differences.Regression.estimate
    monkeypatch.setattr(
        differences.Regression,
        "estimate",
        lambda *args: estimates.append(estimate(*args)) or estimates[-1],
    )
    result = corpus.store.diff(*SIDES, covariate="age,topic", cluster=cluster, pool=pool)
    rows, design = index_by_feature(result), np.column_stack([corpus.side, corpus.controls])
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": corpus.document}}
        if cluster
        else {"cov_type": "HC2"}
    )
    for feature in range(1, WIDTH):
        values = (
            corpus.means[:, feature] if pool == "mean" else 1.0 * (corpus.means[:, feature] > 0)
        )
        fit, row = OLS(values, design).fit(**options, use_t=True), rows.loc[feature]
        assert row["adjusted_difference"] == pytest.approx(fit.params[0], abs=1e-6)
        assert estimates[-1].robust_variance[feature] == pytest.approx(fit.bse[0] ** 2, rel=1e-4)
        assert estimates[-1].t_test_p[feature] == pytest.approx(
            fit.pvalues[0], rel=1e-4 if cluster else 0.1
        )
        assert row["p"] >= estimates[-1].t_test_p[feature]
        assert row["adjusted_ci_high"] >= fit.conf_int()[0, 1] - 1e-4


def test_diff_pairs_of_unequal_length_require_presence_and_rate(corpus, kernel_backend):
    with pytest.warns(saeml.SaedbWarning, match="position remain confounded"):
        rows = index_by_feature(corpus.store.diff(*SIDES, "item"))
    presence = index_by_feature(corpus.store.diff(*SIDES, "item", ignore_length=True))
    left, right = corpus.rates[corpus.is_left], corpus.rates[~corpus.is_left]
    effects = (left - right).mean(0) * (corpus.rates > 0).sum(0) / corpus.rates.sum(0)
    expected = np.clip(
        effects, np.minimum(rows["difference"], 0), np.maximum(rows["difference"], 0)
    )
    np.testing.assert_allclose(rows["adjusted_difference"], expected, atol=1e-6)
    rate_p = stats.ttest_rel(left[:, 1:], right[:, 1:]).pvalue
    assert (rows["p"][1:] >= np.maximum(presence["p"][1:], rate_p - 0.01)).all()
    assert (rows["p"][effects * rows["difference"] < 0] == 1).all()
    assert (rows["test"][0], presence["test"][0]) == ("mcnemar + rate", "mcnemar")


@pytest.mark.parametrize(
    "options", [{}, {"pool": "mean"}, {"cluster": "document", "covariate": "age"}]
)
def test_diff_by_in_batches_equals_separate_calls(corpus, monkeypatch, options):
    rows = corpus.store.diff(by="topic", **options).rows()
    monkeypatch.setattr(differences, "MAX_BATCH_BYTES", 1)
    assert corpus.store.diff(by="topic", limit=2, **options).rows() == [
        row for index, row in enumerate(rows) if index % WIDTH < 2
    ]
    expected = corpus.store.diff("topic = 'b'", "topic <> 'b'", **options).rows()
    assert [row for row in rows if row.pop("topic") == "b"] == list(map(pytest.approx, expected))


def test_shared_unequal_lengths_approximates_exact_stratified_test(corpus, kernel_backend):
    rows = index_by_feature(corpus.store.shared(*SIDES, "item"))
    strata = assign_strata(np.sqrt(corpus.lengths[::2] * corpus.lengths[1::2]), 80, WIDTH)
    for feature in range(1, WIDTH):
        is_active, sizes = corpus.maxima[:, feature] > 0, np.bincount(strata)
        margins = [np.bincount(strata, is_active[side::2]).astype(int) for side in (0, 1)]
        pmf, row = compute_exact_pmf(sizes, *margins), rows.loc[feature]
        assert row["expected"] == pytest.approx(pmf @ np.arange(len(pmf)))
        assert row["p"] == pytest.approx(pmf[row["n_both"] :].sum(), abs=0.1)


def test_correlate_equals_dense_partial_correlation(corpus, kernel_backend):
    rows = index_by_feature(corpus.store.correlate("score", covariate=["age", "topic"]))
    for feature, values in enumerate(corpus.maxima.T):
        residuals = (residualize(array, corpus.controls) for array in (values, corpus.score))
        assert rows["r"][feature] == pytest.approx(stats.pearsonr(*residuals).statistic)
        fit = OLS(values, np.column_stack([corpus.score, corpus.controls])).fit(
            cov_type="HC2", use_t=True
        )
        expected = max(fit.pvalues[0], compute_score_p(values, corpus.score, corpus.controls))
        assert rows["p"][feature] == pytest.approx(expected)
    np.testing.assert_allclose(rows["q"], stats.false_discovery_control(rows["p"]))
    assert rows["n_active"].tolist() == (corpus.maxima > 0).sum(0).tolist()


def create_one_token_store(path, values, **columns):
    return create_store(
        path / "store", np.ones(len(values), int), csr_array(values, dtype="f4"), **columns
    )


def test_correlate_single_outlier_is_not_significant(tmp_path):
    scores, values = np.random.default_rng(0).normal(size=200), np.zeros((200, 1))
    scores[0], values[0] = 50, 100
    with pytest.warns(saeml.SaedbWarning, match="over half of the variance of score"):
        (row,) = create_one_token_store(tmp_path, values, score=scores).correlate("score")
    assert row["r"] > 0.9 and row["p"] > 0.05 and row["ci_low"] < 0


def test_diff_cluster_finds_five_separating_features_among_thousands(tmp_path):
    document = np.arange(200) // 5
    values = np.random.default_rng(0).random((40, 8_000))[document] < 0.05
    values[:, :5] = (document < 20)[:, None]
    store = create_one_token_store(tmp_path, values, side=1 * (document < 20), document=document)
    result = store.diff(*SIDES, cluster="document", significant=True)
    assert [(row["feature"], row["test"]) for row in result] == [
        (f, "cluster-robust") for f in range(5)
    ]
    # Three clusters per side separate one feature in 32 by chance.
    assert not len(
        store.diff(*SIDES, cluster="document", where="document BETWEEN 17 AND 22", significant=True)
    )


def test_default_threshold_small_values_keep_features_and_means_are_tested(tmp_path):
    side, item = np.divmod(np.arange(40), 20)
    values = 0.001 * (1.5 + 9 * side + np.tile([-0.5, 0.5], 20))[:, None]
    store = create_one_token_store(tmp_path, values, side=side, item=item)
    (row,) = store.diff(*SIDES, pool="mean")
    assert [row["left_mean"], row["difference"]] == pytest.approx([0.0105, 0.009], rel=1e-3)
    assert row["significant"] and len(store.shared(*SIDES, "item")) == 1
    assert store.similar(0).rows()[0]["similarity"] == 1
    assert store.jaccard(*SIDES, "item").rows()[0]["empty"] == 20


def test_diff_by_null_values_are_excluded_with_warning(corpus):
    with pytest.warns(
        saeml.SaedbWarning, match="106 sentences are excluded, of 160, because label"
    ):
        rows = corpus.store.diff(by="label").rows()
    assert rows == corpus.store.diff(by="label", where="label IS NOT NULL").rows()
    with pytest.warns(
        saeml.SaedbWarning, match="106 sentences are excluded, because the covariate"
    ):
        assert corpus.store.correlate("score", covariate="label").rows()[0]["distinct"] == 54


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("diff", {"by": "score"}, "160 values, 160 of which .* use correlate with --target score"),
        ("diff", {"by": "text"}, "Free text and IDs are not classes"),
        ("diff", {"by": "topic", "covariate": "topic"}, "also the compared column"),
        ("diff", {"by": "topic", "covariate": "text"}, "text has 160 values.* --cluster"),
        ("diff", {"left_sae": "s"}, "Pass both --left-sae and --right-sae"),
        ("diff", {"left_segment": "a", "right_segment": "b", "by": "topic"}, "combined with --by"),
        ("correlate", {"target": "constant"}, "all have the same constant"),
        ("correlate", {"target": "sparse"}, "NULL in 155 of the 160"),
        ("correlate", {"target": "topic"}, "has the type text.* --by topic"),
        ("correlate", {"target": "score,age"}, "exactly one column"),
    ],
)
def test_invalid_target_raises_with_reason(corpus, cli_option_style, method, arguments, message):
    with pytest.raises(saeml.SaedbError, match=message):
        getattr(corpus.store, method)(**arguments)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("correlate", {"target": "score", "where": "item < 1"}),
        ("correlate", {"target": "score", "cluster": "constant"}),
        ("diff", {"left": "sentence = 0", "right": "sentence > 0", "pool": "mean"}),
        ("diff", {"left": SIDES[0], "right": SIDES[1], "covariate": "side"}),
        ("diff", {"left": SIDES[0], "right": SIDES[1], "cluster": "side"}),
    ],
)
def test_too_little_data_gives_null_result_with_warning(corpus, method, arguments):
    with pytest.warns(saeml.SaedbWarning, match="too (few|small)"):
        rows = getattr(corpus.store, method)(**arguments).rows()
    assert {(row["p"], row["significant"]) for row in rows} == {(None, False)}


def test_save_set_grouped_result_saves_set_per_value(tmp_path):
    names = np.array(["a", "b/c", " d"]).repeat(4)
    store = create_one_token_store(tmp_path, np.eye(3).repeat(4, 0), name=names)
    assert store.diff(by="name", direction="left").limit(3).save_set("s") == 3
    sets = "SELECT name, list(feature ORDER BY feature) FROM feature_sets GROUP BY name"
    expected = {"s": [0, 1, 2], "s/a": [0], "s/'b/c'": [1], "s/' d'": [2]}
    assert dict(store.sql(sets).fetchall()) == expected
    store.save_set("t/a", [2])
    with pytest.raises(saeml.SaedbError, match="'t/a' already has 1 feature"):
        store.diff(by="name", direction="left").save_set("t")
    assert dict(store.refresh().sql(sets).fetchall()) == expected | {"t/a": [2]}


def test_diff_segments_equals_pairs_of_segments(reference_store, kernel_backend):
    pooled = [
        np.array([reference_store.pool_activations(i, "mean", 0, 1, [name]) for i in range(48)])
        for name in ("instruction", "heading")
    ]
    has_both = [{"instruction", "heading"} <= set(names) for names in reference_store.segments]
    with pytest.warns(saeml.SaedbWarning, match=f"{48 - sum(has_both)} sentences are excluded"):
        result = reference_store.store.diff(
            left_segment="instruction", right_segment="heading", pool="mean", layer=1
        )
    rows = index_by_feature(result)
    expected = (pooled[0] - pooled[1])[has_both].mean(0)
    np.testing.assert_allclose(rows["difference"], expected[rows.index], atol=1e-5)
    assert len(rows) > 20 and set(rows["test"]) == {"paired t"}


def test_diff_twin_saes_pairs_sentences_and_shares_labels_and_sets(store_copy, reference_store):
    def set_weights(**weights):
        with open_writer(store_copy.path) as writer, writer.transaction() as transaction:
            saes = transaction.manifest.saes
            for name, value in weights.items():
                saes[name] = msgspec.structs.replace(saes[name], weights=value)
        store_copy.refresh()

    store_copy.save_set("mine", [0, 3], sae="L2")
    store_copy.label(3, "shared label", sae="L2")
    set_weights(L1="a", L2="b")
    with pytest.raises(saeml.SaedbError, match="different weights"):
        store_copy.diff(left_sae="L1", right_sae="L2")
    assert {row["sae"] for row in store_copy.features(only="mine")} == {"L2"}
    set_weights(L2="a")
    rows = index_by_feature(store_copy.diff(left_sae="L1", right_sae="L2", only="mine"))
    assert rows.index.tolist() == [0, 3] and rows["label"][3] == "shared label"
    assert [(row["sae"], row["name"]) for row in store_copy.sets()] == [
        ("L1", "mine"),
        ("L2", "mine"),
    ]
    left, right = (
        np.array([reference_store.pool_activations(i, "any", 0, layer) > 0 for i in range(48)])
        for layer in (1, 2)
    )
    rows = index_by_feature(store_copy.diff(left_sae="L1", right_sae="L2"))
    np.testing.assert_allclose(rows["difference"], (left.mean(0) - right.mean(0))[rows.index])
    assert set(rows["test"]) == {"mcnemar"}


@given(st.lists(st.integers(1, 12), max_size=20), st.integers(1, 6), st.integers(1, 3))
def test_plan_tasks_random_clusters_splits_only_oversized_ones(sizes, block_size, blocks_per_task):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    tasks = sums._plan_tasks(np.diff(clusters, prepend=-1) > 0, block_size, blocks_per_task)
    blocks = [block.tolist() for task in tasks for block in task]
    assert [row for block in blocks for row in block] == list(range(len(clusters)))
    assert all(len(block) <= 2 * block_size for block in blocks)
    for task in tasks:
        in_task = set(clusters[np.concatenate(task)])
        assert sum(map(len, task)) == sum(sizes[cluster] for cluster in in_task)
        assert len(in_task) == 1 or sum(len(set(clusters[block])) for block in task) == len(in_task)


def test_estimate_t_quantile_equals_scipy_to_three_digits():
    dofs = np.array([1, 1.5, 2, 2.5, 3, 4, 7, 30, 1e4])
    np.testing.assert_allclose(
        statistics.estimate_t_quantile(dofs), stats.t.ppf(0.975, dofs), rtol=2e-3
    )
