"""Robustness checks for the script study: chance, pooling, thresholds and tokenization."""

from typing import Any

import pandas as pd

from saeml.studies.reporting.figures import create_panel_figure, draw_bar_panels
from saeml.studies.reporting.report import (
    Report,
    average_over_models,
    select_middle_saes,
    strip_model_namespace,
)
from saeml.studies.script_design import ScriptStudy
from saeml.studies.script_findings import format_series_label, select_script_and_paraphrase_pairs
from saeml_ingest.process import preserve_environment
from saeml_query.engine.statistics import bootstrap_interval, compute_pearson, run_sign_flip_test
from saeml_schema.errors import SaedbError, require_extra

_SENTENCE_COLUMNS = ["left_sentence", "right_sentence"]
_MAX_EXAMPLE_TOKENS, _MAX_SCATTER_POINTS = 12, 2000


def add_paired_test(report: Report, pairs: pd.DataFrame) -> None:
    script, paraphrase = select_script_and_paraphrase_pairs(pairs)
    if script.empty or paraphrase.empty:
        report.add_text("This test requires the same sentences in two scripts, and paraphrases.")
        return
    pairs = pd.concat([script, paraphrase])
    means = pairs.pivot_table("jaccard", ["model", "sae", "item"], "kind", sort=False)
    means = means.reindex(columns=["script", "paraphrase"]).dropna()
    means = means.groupby(["model", "item"], sort=False).mean()
    rows = []
    for model, items in means.groupby("model", sort=False):
        deltas = (items["script"] - items["paraphrase"]).to_numpy()
        interval, p = bootstrap_interval(deltas, bounds=(-1, 1)), run_sign_flip_test(deltas)
        rows.append((model, len(items), *items.mean(), deltas.mean(), *interval, p))
    columns = ["model", "items", "script", "paraphrase", "difference", "ci_low", "ci_high", "p"]
    report.add_table(
        "script_vs_paraphrase",
        pd.DataFrame(rows, columns=columns),
        caption="A positive difference means that changing the script keeps more features than "
        "rewording does. Each item is one observation, averaged over layers; p is from a "
        "two-sided sign-flip test.",
    )


def add_settings_sweep(report: Report, sweep: pd.DataFrame) -> None:
    report.save_csv("settings_by_sae", sweep.drop(columns=["comparison", "row", "kind"]))
    keys = ["model", "pool", "threshold", "max_density"]
    primary_kind = "script" if (sweep["kind"] == "script").any() else sweep["kind"].iloc[0]
    rows = sweep[sweep["kind"] == primary_kind]
    table = average_over_models(rows, keys, ["jaccard", "baseline", "retrieval"])
    table = table.rename(columns={"jaccard": primary_kind})
    for kind in ("paraphrase", "unrelated"):
        if kind != primary_kind and len(rows := sweep[sweep["kind"] == kind]):
            means = average_over_models(rows, keys, ["jaccard"]).rename(columns={"jaccard": kind})
            table = table.merge(means, "left", keys)
    report.add_table(
        "settings",
        table,
        caption="The result is robust to a setting if the overlap across scripts remains above its "
        "baseline. last-word is the last token that is not punctuation; max_density excludes "
        "features with a higher density.",
    )


def add_token_checks(report: Report, study: ScriptStudy, pairs: pd.DataFrame) -> None:
    store, sides, sides_sql = study.store, list(study.design.sides), study.build_sides_sql()
    from_tokens = f"FROM tokens JOIN ({sides_sql}) USING (sentence) WHERE segment <> 'special'"
    sentences = store.sql(f"""
        SELECT model, side, sentence, count(*) AS tokens, arg_max(token, position) AS last_token
        {from_tokens} GROUP BY ALL ORDER BY ALL""").df()
    from_sides = f"FROM sentences SEMI JOIN ({sides_sql}) USING (sentence)"
    scripts = store.sql(f"SELECT sentence, language, script {from_sides}").df()
    sentences = sentences.merge(scripts, on="sentence")
    sentences = sentences[sentences["model"].isin(study.saes["model"])]
    counts = sentences.pivot_table("tokens", "side", "model").reindex(sides)
    _add_model_table(report, "token_counts", counts, "Mean number of tokens per sentence.")
    _draw_token_counts(report, sentences, sides)

    by_id = sentences.drop_duplicates(["model", "sentence"]).set_index(["model", "sentence"])
    keys = ["model", "comparison", "kind", *_SENTENCE_COLUMNS]
    means = pairs.groupby(keys, sort=False)["jaccard"].mean().reset_index()
    left, right = (
        by_id.reindex(pd.MultiIndex.from_frame(means[["model", column]])).reset_index(drop=True)
        for column in _SENTENCE_COLUMNS
    )
    means["same_last_token"] = left["last_token"].to_numpy() == right["last_token"].to_numpy()
    # The paper's gap is Cyrillic minus Latin, regardless of the order of the design's sides.
    is_reversed = (right["script"] == "Latn") & (left["script"] != "Latn")
    means["gap"] = (right["tokens"] - left["tokens"]) * is_reversed.map({True: -1, False: 1})
    _add_model_table(
        report,
        "same_last_token",
        means.pivot_table("same_last_token", "comparison", "model", sort=False),
        "The fraction of pairs that end in the same token. If it is high, last-token overlap "
        "mostly compares two full stops, and only its margin over the baseline is informative.",
    )

    if (cross_script := means[means["kind"] == "script"].dropna()).empty:
        return
    same_token_rate = cross_script["same_last_token"].mean()
    if study.pooling_options["pool"] == "last" and same_token_rate > 0.5:
        report.add_caveat(
            f"{same_token_rate:.0%} of the pairs across scripts end in the same token, and only "
            "that token is compared. Much of their overlap comes from comparing two full stops, "
            "as the baseline shows. The section on other settings compares whole sentences."
        )
    tokens = store.sql(f"SELECT DISTINCT model, side, token {from_tokens}").df()
    vocabularies = tokens.groupby(["model", "side"])["token"].agg(set)
    comparisons = pairs.loc[pairs["kind"] == "script", ["model", "comparison", "left", "right"]]
    rows = []
    for model, name, left_side, right_side in comparisons.drop_duplicates().to_numpy():
        left, right = vocabularies[model, left_side], vocabularies[model, right_side]
        shared_tokens = sorted(left & right)
        examples = " ".join(shared_tokens[:_MAX_EXAMPLE_TOKENS])
        rows.append((model, name, len(left), len(right), len(shared_tokens), examples))
    columns = ["model", "comparison", "left_tokens", "right_tokens", "shared", "examples"]
    caption = "The number of distinct tokens in each script, and of tokens common to both scripts."
    report.add_table("shared_tokens", pd.DataFrame(rows, columns=columns), caption=caption)
    _add_token_gap(report, cross_script)


def _add_model_table(report: Report, name: str, table: pd.DataFrame, caption: str) -> None:
    """Add a table with a column per model, displayed without the model's namespace."""
    display = table.rename(columns=strip_model_namespace)
    report.add_table(name, table.reset_index(), display.reset_index(), caption=caption)


def _draw_token_counts(report: Report, sentences: pd.DataFrame, sides: list[str]) -> None:
    """Plot mean token counts. Sides named like "Latn original" are grouped by their last word."""
    variants = {side: side.rpartition(" ")[2] for side in sides}
    has_prefixes = all(side.rpartition(" ")[0] for side in sides)
    is_factorial = has_prefixes and len(set(variants.values())) < len(sides) / 2
    series = (sentences["language"].fillna("") + " " + sentences["script"].fillna("")).str.strip()
    groups = sentences["side"].map(variants) if is_factorial else ""
    sentences = sentences.assign(group=groups, series=series)
    by_model = dict(list(sentences.groupby("model", sort=False)))
    titles = [strip_model_namespace(str(model)) for model in by_model]
    if len(set(titles)) < len(titles):  # the short names collide
        titles = list(map(str, by_model))
    tables = [rows.pivot_table("tokens", "group", "series") for rows in by_model.values()]
    panels = dict(zip(titles, tables, strict=True))
    figure = draw_bar_panels(panels, report.assign_color, ylabel="Mean tokens")
    report.add_figure("token_counts", figure, "Token counts by language and script.")


def _add_token_gap(report: Report, pairs: pd.DataFrame) -> None:
    by_model = dict(list(pairs.groupby("model", sort=False)))
    figure, axes = create_panel_figure([strip_model_namespace(str(model)) for model in by_model])
    fits = []
    for axis, (model, rows) in zip(axes, by_model.items(), strict=True):
        gaps, overlaps = rows["gap"].to_numpy(), rows["jaccard"].to_numpy()
        fits.append({"model": model, "pairs": len(rows)} | compute_pearson(gaps, overlaps))
        points = gaps[:_MAX_SCATTER_POINTS], overlaps[:_MAX_SCATTER_POINTS]
        axis.plot(*points, ".", alpha=0.4, color="#444444")
        axis.set(xlabel="Gap in tokens", ylabel="Jaccard")
    caption = (
        "The gap in token count against overlap across scripts. The gap is Cyrillic minus Latin, "
        "or for other scripts right side minus left. A pair is averaged over layers."
    )
    report.add_table("token_gap", pd.DataFrame(fits), caption=caption)
    report.add_figure("token_gap", figure, "Overlap against token count gap, for each pair.")


def add_invariant_features(report: Report, study: ScriptStudy, results: pd.DataFrame) -> None:
    if (cross_script := results[results["kind"] == "script"]).empty:
        raise SaedbError("no comparison has the same sentences in two scripts.")
    sides = cross_script[["left", "right"]].iloc[0].tolist()
    left, right = map(study.design.build_side_filter, sides)
    threshold = study.pooling_options["threshold"]
    options: dict[str, Any] = study.filters | {"threshold": threshold, "limit": 5}
    shared_features = study.store.shared(left, right, study.design.on, **options).df()
    differing_features = study.store.diff(left, right, study.design.on, **options).df()
    where, names = f"{study.filters['where']} AND (({left}) OR ({right}))", " and ".join(sides)
    for extreme, table, caption in (
        ("most", shared_features, f"Features most shared by {names} above chance, on any token."),
        ("least", differing_features, f"Features that differ most between {names}, given length."),
    ):
        report.add_table(f"{extreme}_invariant", table, caption=caption)
        for sae in select_middle_saes(study.saes):
            for feature in table.loc[table["sae"] == sae, "feature"][:1]:
                examples = study.store.top(feature, sae=sae, where=where, limit=6)
                report.add_heatmap(examples, f"The {extreme} invariant feature of {sae}.")


@preserve_environment()
def add_embeddings(report: Report, study: ScriptStudy, pairs: pd.DataFrame, model: str) -> None:
    require_extra("embeddings", "sentence_transformers")
    from sentence_transformers import SentenceTransformer

    from saeml_ingest.model.loader import wrap_model_loading

    sides_sql = study.build_sides_sql()
    sql = f"SELECT sentence, text FROM sentences SEMI JOIN ({sides_sql}) USING (sentence)"
    texts = study.store.sql(sql).df()
    with wrap_model_loading(model):
        encoder = SentenceTransformer(model)
    vectors = encoder.encode(texts["text"].tolist(), normalize_embeddings=True)
    embeddings = pd.DataFrame(vectors, texts["sentence"])
    pairs = pairs[["comparison", "row", "kind", *_SENTENCE_COLUMNS]].drop_duplicates()
    left, right = (embeddings.loc[pairs[column]].to_numpy() for column in _SENTENCE_COLUMNS)
    pairs = pairs.assign(cosine=(left * right).sum(1))
    by_comparison = pairs.groupby("comparison", sort=False)["cosine"]
    summary = by_comparison.agg(["mean", "std", "min", "max"]).reset_index()
    caption = f"Cosine similarity under {strip_model_namespace(model)}."
    report.add_table("embeddings", summary, caption=caption)

    figure, (histogram, boxes) = create_panel_figure(["By kind of pair", "By comparison"], 3.6)
    limits = min(pairs["cosine"].min(), 0), 1.0001  # rounding can push a cosine above 1
    labels = pd.Series(map(format_series_label, pairs["row"], pairs["kind"]), pairs.index)
    for label, cosines in pairs["cosine"].groupby(labels, sort=False):
        color = report.assign_color(str(label))
        histogram.hist(cosines, bins=30, range=limits, histtype="step", label=label, color=color)
    histogram.set(xlabel="Cosine", ylabel="Pairs")
    histogram.legend(fontsize=7)
    groups = dict(list(by_comparison))
    boxes.boxplot(list(groups.values()), tick_labels=list(groups), orientation="horizontal")
    boxes.set(xlabel="Cosine")
    boxes.invert_yaxis()
    caption = "Cosine similarity should be high for paraphrases, and low for unrelated sentences."
    report.add_figure("embeddings", figure, caption)
