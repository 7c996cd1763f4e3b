"""Reproduce Cho and Hockenmaier's study of instruction (TF) and heading (HF) features."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from saeml.api.queries import StoreReader
from saeml.experiments import sentence_filters
from saeml.studies import segment_features
from saeml.studies.outcome_reader import check_single_benchmark, read_outcomes
from saeml.studies.outcome_tables import add_accuracy_tables, add_intervention_effects
from saeml.studies.reporting.figures import create_panel_figure, draw_bar_panels, label_points
from saeml.studies.reporting.report import Report, select_middle_saes, strip_model_namespace
from saeml.studies.reporting.tables import format_fixed, format_interval
from saeml.studies.segment_features import SEGMENT_BY_FEATURE_TYPE, SegmentStudy
from saeml_query.arguments import Average, Names, Numbers, check_choice, to_list
from saeml_query.engine.statistics import compute_pearson
from saeml_schema.errors import SaedbError, format_list, option

_FEATURE_TYPES = list(SEGMENT_BY_FEATURE_TYPE)


def write_report(
    store: StoreReader,
    output_directory: Path,
    *,
    low: Names,
    top: int,
    p: float,
    average: Average,
    outcomes: str | None,
    where: str | None,
    sae: Names,
    layer: Numbers,
) -> Path:
    description = (
        "After Cho and Hockenmaier, “Analyzing Multilingualism in Large Language Models with "
        f"Sparse Autoencoders”. Among a language's {top or 'all'} most often active features, a "
        f"TF feature has a focus ratio above {p} on the instruction, and an HF feature on the "
        f"headings (average: {average})."
    )
    if outcomes:
        description += f" Accuracies are computed from the outcomes where {outcomes}."
    with Report(output_directory, "Instruction and heading features", description) as report:
        saes = store.info(sae=sae, layer=layer, where=where).df()
        zero_shot_where = sentence_filters.build_zero_shot_filter(store, where)
        has_reminder = sentence_filters.build_segment_filter("reminder")
        reminder_where = f"{sentence_filters.wrap_condition(where)} AND {has_reminder}"
        study = SegmentStudy(store, saes, zero_shot_where, reminder_where, top, p, average)
        with report.capture_warnings():
            counts = _count_features(study)
            study.saes = saes[saes["sae"].isin(counts["sae"])]  # drops SAEs without any prompts
            outcome_rows = read_outcomes(store, where, outcomes)
        for language in to_list(low) if len(outcome_rows) else ():
            languages = list(outcome_rows["language"].unique())
            check_choice(f"language in {option('low')}:", language, languages)
        with report.open_section("TF and HF features against accuracy"):
            _add_accuracy_correlations(report, study, counts, outcome_rows)
        with report.open_section("Accuracy by condition"):
            add_accuracy_tables(report, outcome_rows, to_list(low))
        if (
            len(outcome_rows)
            and (outcome_rows["is_feature_edit"] & outcome_rows["control_for"].isna()).any()
        ):
            with report.open_section("Do the features matter?"):
                add_intervention_effects(report, outcome_rows)
        with report.open_section("TF features across languages"):
            segment_features.add_shared_tf_features(report, study)
        with report.open_section("Strict and lenient HF features"):
            segment_features.add_heading_features(report, study)
        with report.open_section("On, off, on"):
            segment_features.add_on_off_on_features(report, study)
        with report.open_section("Label bias"):
            segment_features.add_label_bias(report, study)
        with report.open_section("Confounds"):
            _add_confounds(report, study, counts)
        with report.open_section("The SAEs"):
            report.describe_saes(study.saes)
    return report.html_path


def _count_features(study: SegmentStudy) -> pd.DataFrame:
    tf = study.query_focus("TF", count=True).rename(columns={"features": "TF"})
    hf = study.query_focus("HF", count=True).rename(columns={"features": "HF"})
    keys = ["sae", "layer", "language"]
    return tf.merge(hf[[*keys, "HF"]], on=keys).merge(study.saes[["sae", "model"]], on="sae")


def _select_baseline_outcomes(study: SegmentStudy, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Select each model's unmodified run, preferring the ingest's chat setting, then generation."""
    rows = outcomes[outcomes["intervention"].isna()]
    if (rows["condition"] == "ZS").any():
        rows = rows[rows["condition"] == "ZS"]
    else:
        prompts = study.store.sql(f"SELECT sentence FROM sentences WHERE {study.where}").df()
        rows = rows[rows["sentence"].isin(prompts["sentence"])]
    sql = "SELECT DISTINCT model, chat_template IS NOT NULL AS chat FROM saes"
    ingest_chat = rows["model"].map(study.store.sql(sql).df().set_index("model")["chat"])
    rank = 2 * (rows["chat"] != ingest_chat) + (rows["scoring"] != "generate")
    return rows[rank == rank.groupby(rows["model"]).transform("min")]


def _add_accuracy_correlations(
    report: Report, study: SegmentStudy, counts: pd.DataFrame, outcomes: pd.DataFrame
) -> None:
    baseline = _select_baseline_outcomes(study, outcomes)
    message = "no ZS outcomes of this model are saved. Run: saedb eval PROMPTS --store STORE"
    deferred_error = SaedbError(message)
    try:
        if len(baseline):
            check_single_benchmark(baseline)
    except SaedbError as error:  # the counts are still reported, without accuracies
        baseline, deferred_error = baseline[:0], error
    keys = ["model", "language"]
    scores = baseline.groupby(keys)["correct"].mean().rename("accuracy").astype(float)
    table = counts.join(scores, keys) if len(scores) else counts.assign(accuracy=np.nan)
    confounds = ["sentences", "token_share", "wordings"]
    report.add_table(
        "counts",
        table[["sae", "layer", "language", *_FEATURE_TYPES, "accuracy", *confounds]],
        caption="token_share is the instruction's fraction of tokens. In a causal model, a leading "
        "instruction has the same activations in every prompt, so each wording is a single "
        "observation.",
    )
    middle_rows = table[table["sae"].isin(select_middle_saes(study.saes))]
    _add_count_findings(report, middle_rows)
    if (table := table.dropna(subset="accuracy")).empty:
        by_sae = middle_rows.set_index("language").groupby("sae", sort=False)
        panels = {str(sae): rows[_FEATURE_TYPES] for sae, rows in by_sae}
        figure = draw_bar_panels(panels, report.assign_color, ylabel="Features")
        report.add_figure("counts", figure, "TF and HF features in each language.", is_main=True)
        raise deferred_error
    fits, models = [], middle_rows.set_index("sae")["model"].to_dict()
    for (sae, rows), feature_type in product(table.groupby("sae", sort=False), _FEATURE_TYPES):
        fit, influential = _compute_correlation(rows.set_index("language"), feature_type)
        fits.append({"sae": sae, "kind": feature_type, "languages": len(rows)} | fit)
        if feature_type == "TF" and sae in models:
            model = strip_model_namespace(models[sae])
            report.add_finding(_describe_correlation(model, fits[-1], influential))
    report.add_table(
        "correlations",
        pd.DataFrame(fits),
        caption="Pearson's r, its 95% interval, and its leave-one-out range over languages. The "
        "range is blank if omitting a language makes r undefined.",
    )
    middle_rows = middle_rows.dropna(subset="accuracy")
    plot_rows = middle_rows if len(middle_rows) else table
    chance = (1 / baseline["n_options"].astype(float)).mean()
    _draw_against_accuracy(report, plot_rows, "TF", "features_vs_accuracy", chance)
    _draw_against_accuracy(report, plot_rows, "HF", "hf_vs_accuracy", chance)


def _compute_correlation(table: pd.DataFrame, column: str) -> tuple[dict[str, float], list[str]]:
    """Correlate `column` with accuracy, and list the languages whose removal at least halves r."""

    def compute_fit(rows: pd.DataFrame) -> dict[str, float]:
        return compute_pearson(rows[column].to_numpy(), rows["accuracy"].to_numpy())

    fit = compute_fit(table)
    leave_one_out = pd.Series({name: compute_fit(table.drop(name))["r"] for name in table.index})
    fit["lowest_without_one"] = leave_one_out.min(skipna=False)
    fit["highest_without_one"] = leave_one_out.max(skipna=False)
    is_influential = ~(leave_one_out * fit["r"] > fit["r"] ** 2 / 2)
    return fit, list(leave_one_out.index[is_influential]) if len(table) > 3 else []


def _describe_correlation(model: str, fit: dict[str, Any], influential: list[str]) -> str:
    if np.isnan(fit["r"]):
        return (
            f"In {model}, TF features and accuracy have no defined correlation. It requires at "
            "least three languages, and both the counts and the accuracies must vary."
        )
    interval = format_interval(fit["ci_low"], fit["ci_high"], 2)
    estimate = f"r = {format_fixed(fit['r'], 2)} over {fit['languages']} languages ({interval})"
    relation = "there is no clear relation between TF features and accuracy"
    if fit["p"] < 0.05 and fit["ci_low"] * fit["ci_high"] > 0:
        direction = "more" if fit["r"] > 0 else "less"
        relation = f"languages with more TF features are {direction} accurate"
    text = f"In {model}, {relation}: {estimate}."
    if influential and abs(fit["r"]) >= 0.3:  # a weaker r is not worth qualifying
        text += f" That r rests on one language: without {' or without '.join(influential)}, it is "
        text += "undefined or under half as large."
    return text


def _add_count_findings(report: Report, table: pd.DataFrame) -> None:
    def format_range(counts: pd.Series) -> str:
        low, high = f"{round(counts.min(), 1):g}", f"{round(counts.max(), 1):g}"
        if low == high:
            return high
        return f"from {low} ({counts.idxmin()}) to {high} ({counts.idxmax()})"

    means = table.groupby("language", sort=False)[_FEATURE_TYPES].mean()
    qualifier = ", on average over the models" if table["model"].nunique() > 1 else ""
    report.add_finding(
        f"A language has {format_range(means['TF'])} instruction (TF) features, and "
        f"{format_range(means['HF'])} heading (HF) features{qualifier}. The instruction is "
        f"{table['token_share'].mean():.0%} of the tokens, which is the focus ratio of a "
        "feature that fires uniformly."
    )
    if len(languages := table.loc[table["wordings"] == 1, "language"].unique()):
        report.add_caveat(
            f"The instruction has one wording in {format_list(languages)}. A leading instruction "
            "has the same activations in every prompt, so a TF feature may be specific to that "
            "sentence. To test this, generate prompts with several wordings and a filler."
        )


def _draw_against_accuracy(
    report: Report, table: pd.DataFrame, feature_type: str, name: str, chance: float
) -> None:
    panels = dict(list(table.groupby("sae", sort=False)))
    titles = [f"{strip_model_namespace(panels[sae]['model'].iloc[0])}\n{sae}" for sae in panels]
    figure, axes = create_panel_figure(titles, 3.2)
    color = report.assign_color(feature_type)
    for axis, rows in zip(axes, panels.values(), strict=True):
        axis.plot(rows[feature_type], rows["accuracy"], "o", color=color, markersize=5)
        axis.set(xlabel=f"{feature_type} features", ylabel="Accuracy")
        if not np.isnan(chance):  # NULL in outcomes from the first release
            axis.axhline(chance, color="black", linestyle="--", linewidth=0.8)
        axis.margins(0.15)
        axis.locator_params("x", integer=True, min_n_ticks=1)
    for axis, rows in zip(axes, panels.values(), strict=True):  # needs the final layout
        labels = rows.groupby([feature_type, "accuracy"])["language"].agg(", ".join)
        label_points(axis, labels.tolist(), np.array(labels.index.tolist(), float))
    caption = (
        f"{feature_type} features against accuracy, in each model's middle SAE. A point is a "
        "language, and the dashed line is chance."
    )
    report.add_figure(name, figure, caption, is_main=feature_type == "TF")


def _add_confounds(report: Report, study: SegmentStudy, counts: pd.DataFrame) -> None:
    keys = ["sae", "language"]
    l0 = study.query_features().groupby(keys)["density"].sum().rename("l0")
    report.add_table(
        "confounds",
        counts[[*keys, "TF", "token_share", "wordings"]].join(l0, keys),
        caption="An instruction with more tokens, due to its length or its tokenization, makes "
        "high focus ratios more likely regardless of what the features represent.",
    )
    sweep: list[dict[str, Any]] = [{}, *({"p": p} for p in (0.6, 0.7, 0.9))]
    sweep += [{"top": top} for top in (100, 2000, 0)]
    sweep += [{"average": mode} for mode in ("firing", "all", "pooled") if mode != study.average]
    sweep.append({"special": True})
    defaults = {"top": study.top, "p": study.p, "average": study.average, "special": False}
    tables = []
    for feature_type, overrides in product(_FEATURE_TYPES, sweep):
        rows = study.query_focus(feature_type, count=True, **overrides)
        wide_table = rows.pivot(index="sae", columns="language", values="features").reset_index()
        settings = pd.DataFrame({"kind": feature_type} | defaults | overrides, wide_table.index)
        tables.append(pd.concat([settings, wide_table], axis="columns"))
    table = pd.concat(tables).sort_values("sae", kind="stable")
    report.add_table(
        "other_settings",
        table,
        table.rename(columns={"p": "ratio_above", "special": "chat_tokens"}),
        caption="Feature counts under other settings. top = 0 selects all features. BOS and chat "
        "template tokens are counted only in the rows where chat tokens is true.",
    )
    total = counts["TF"].sum()
    total_with_special = study.query_focus("TF", count=True, special=True)["features"].sum()
    if abs(total_with_special - total) > 0.1 * total:
        report.add_caveat(
            "The counts exclude BOS and chat template tokens. Including them changes the total "
            f"of TF features over all languages from {total:,} to {total_with_special:,.0f}. The "
            "paper does not state whether it includes these tokens."
        )
