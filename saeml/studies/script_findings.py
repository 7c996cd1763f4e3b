"""Summarize the script study in its findings and its overview figure."""

from typing import Any

import pandas as pd

from saeml.studies.reporting.figures import create_panel_figure
from saeml.studies.reporting.report import Report, average_over_models
from saeml.studies.reporting.tables import format_fixed, format_interval, format_p_value
from saeml_query.engine.statistics import bootstrap_interval, run_sign_flip_test
from saeml_query.render.charts import add_legend

SAME_SCRIPT_KINDS = ["paraphrase", "unrelated"]
_MIN_RELIABLE_ITEMS = 30


def _compute_item_means(pairs: pd.DataFrame) -> pd.Series:
    """Return each item's overlap. Items are the sampling unit, as layers and models share texts."""
    return average_over_models(pairs, ["item"], ["jaccard"]).set_index("item")["jaccard"].dropna()


def compute_row_means(results: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the paper's tables, with bootstrap intervals over items."""
    keys = ["row", "kind"]
    table = average_over_models(results, keys, ["jaccard", "baseline", "retrieval", "published"])
    groups = pairs.groupby(keys)
    samples = (_compute_item_means(groups.get_group(tuple(key))) for key in table[keys].to_numpy())
    intervals = [bootstrap_interval(sample.to_numpy(), bounds=(0, 1)) for sample in samples]
    table.insert(3, "ci_low", [low for low, _ in intervals])
    table.insert(4, "ci_high", [high for _, high in intervals])
    # The published mean is over the paper's five models, and is not comparable with other models.
    return table if results["published"].notna().all() else table.drop(columns="published")


def format_series_label(row: str, kind: str) -> str:
    """Return the label that determines a series' color in all figures."""
    return f"Same script, {kind}" if kind in SAME_SCRIPT_KINDS else row


def format_row_label(row: str, kind: str) -> str:
    return f"{row}, {kind}" if kind in SAME_SCRIPT_KINDS else row


def add_overview_figure(report: Report, means: pd.DataFrame) -> None:
    order = ["script", "other", *SAME_SCRIPT_KINDS]
    means = means.sort_values("kind", key=lambda kinds: kinds.map(order.index), kind="stable")
    figure, (axis,) = create_panel_figure([""], 1.3 + 0.26 * len(means))
    for y, row in enumerate(means.itertuples()):
        color = report.assign_color(format_series_label(row.row, row.kind))
        axis.plot([row.ci_low, row.ci_high], [y, y], color=color)
        axis.plot(row.jaccard, y, "o", color=color)
    positions = range(len(means))
    axis.plot(means["baseline"], positions, "k|", markersize=10, label="Mismatched pairs")
    if "published" in means:
        axis.plot(means["published"], positions, "kx", label="Published")
    axis.set_yticks(positions, list(map(format_row_label, means["row"], means["kind"])))
    axis.set_xlabel("Jaccard overlap of features")
    axis.set(xlim=(-0.01, 1.01), ylim=(len(means) - 0.4, -0.6))
    add_legend(figure)
    caption = "Each comparison's mean and 95% interval. "
    caption += "The relevant quantity is the mean's margin over the mismatched pairs."
    report.add_figure("overview", figure, caption, is_main=True)


def select_script_and_paraphrase_pairs(pairs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keep only paraphrases in the compared scripts, since another language is a confound."""
    script = pairs[pairs["kind"] == "script"]
    sides = [*script["left"].unique(), *script["right"].unique()]
    return script, pairs[(pairs["kind"] == "paraphrase") & pairs["left"].isin(sides)]


def add_findings(
    report: Report, means: pd.DataFrame, results: pd.DataFrame, pairs: pd.DataFrame
) -> None:
    cross_script = means[means["kind"] == "script"]
    for row in (cross_script if len(cross_script) else means)[:1].itertuples():
        row_results = results[(results["row"] == row.row) & (results["kind"] == row.kind)]
        report.add_finding(_describe_overlap(row, row_results))
    script, paraphrase = select_script_and_paraphrase_pairs(pairs)
    _add_contrast(report, script, paraphrase, "Changing the script", "rewording in one script")
    paraphrase, unrelated = (pairs[pairs["kind"] == kind] for kind in SAME_SCRIPT_KINDS)
    _add_contrast(report, paraphrase, unrelated, "A paraphrase", "an unrelated sentence")
    if (item_count := pairs["item"].nunique()) < _MIN_RELIABLE_ITEMS:
        text = f"There are only {item_count} distinct items, so the intervals are approximate."
        report.add_caveat(text)


def _describe_overlap(row: Any, results: pd.DataFrame) -> str:
    subject = "The same sentence in two scripts" if row.kind == "script" else "A matched pair"
    if pd.isna(row.jaccard):
        return f"{subject} ({row.row}) has no active features at this threshold."
    overlap = f"{format_fixed(row.jaccard)} ({format_interval(row.ci_low, row.ci_high)})"
    text = f"{subject} ({row.row}) has a feature overlap of {overlap}"
    if pd.isna(row.baseline) or pd.isna(row.ci_low):
        return f"{text}. There are too few distinct sentences to compare it with chance."
    verdict = "not clearly above that baseline, so it does not show that features follow meaning"
    if row.ci_low > row.baseline:
        verdict = f"clearly above that baseline, by {format_fixed(row.jaccard - row.baseline)}"
    text += f", against {format_fixed(row.baseline)} for mismatched sentences of similar length. "
    text += f"It is {verdict}."
    if pd.notna(row.retrieval):
        text += f" A sentence is nearest to its own partner {row.retrieval:.0%} of the time, "
        text += f"where chance is {1 / results['pairs'].mean():.1%}, or more if length is a cue."
    return text


def _add_contrast(
    report: Report, left: pd.DataFrame, right: pd.DataFrame, left_name: str, right_name: str
) -> None:
    """Add a finding for the paired difference in overlap between two sets of sentence pairs."""
    if left.empty or right.empty:
        return
    deltas = (_compute_item_means(left) - _compute_item_means(right)).dropna().to_numpy()
    if not len(deltas):
        return
    interval = format_interval(*bootstrap_interval(deltas, bounds=(-1, 1)))
    p = run_sign_flip_test(deltas)
    delta = f"{format_fixed(deltas.mean())} ({interval}; {format_p_value(p)}; {len(deltas)} items)"
    verdict = "does not clearly differ from"
    if p < 0.05:
        verdict = f"keeps {'more' if deltas.mean() > 0 else 'fewer'} features than"
    report.add_finding(f"{left_name} {verdict} {right_name}. The difference in overlap is {delta}.")
