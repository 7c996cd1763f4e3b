"""Reproduce Karne's study of script invariance, with additional robustness checks."""

import re
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from saeml.api.queries import PathLike, StoreReader
from saeml.data.settings import DATA_DIRECTORY
from saeml.experiments.sentence_filters import wrap_condition
from saeml.studies import script_checks, script_findings
from saeml.studies.reporting.figures import create_panel_figure
from saeml.studies.reporting.report import Report, average_over_models, strip_model_namespace
from saeml.studies.reporting.tables import FormattedCell, format_fixed
from saeml.studies.script_design import ScriptStudy, resolve_design
from saeml.studies.script_findings import SAME_SCRIPT_KINDS, format_row_label, format_series_label
from saeml_query.arguments import Names, Numbers, Pool, to_list
from saeml_query.render.charts import add_legend
from saeml_schema.errors import SaedbError, format_list, warn

_COMPARISON_COLUMNS = [
    *("sae", "model", "layer", "left", "right", "jaccard", "ci_low", "ci_high", "baseline"),
    *("pairs", "empty", "unpaired", "retrieval", "published", "distinct"),
    *("excess", "excess_ci_low", "excess_ci_high"),
]
_SWEEP_SETTINGS: list[dict[str, Any]] = [
    *({"pool": pool} for pool in ("last", "last-word", "any", "mean")),
    *({"threshold": threshold} for threshold in (1.0, 10.0)),
    *({"max_density": density} for density in (0.1, 0.02)),
]


def write_report(
    store: StoreReader,
    output_directory: Path,
    *,
    design: PathLike | None,
    on: Names,
    pool: Pool,
    threshold: float,
    embeddings: str | None,
    where: str | None,
    sae: Names,
    layer: Numbers,
) -> Path:
    description = (
        "After Karne, “One Language, Two Scripts”. Sentences are compared by the Jaccard overlap "
        f"of their features (pooling: {pool}; threshold: {threshold}). Means are over pairs, then "
        "layers, then models. A baseline is the same mean over mismatched pairs."
    )
    design_path, pool = Path(design) if design else None, "any" if pool == "max" else pool
    with Report(output_directory, "Script invariance", description) as report:
        with report.capture_warnings():
            saes = store.info(sae=sae, layer=layer, where=where).df()
            resolved, where = resolve_design(store, design_path, to_list(on), wrap_condition(where))
            if resolved.list_comparisons().empty:
                raise SaedbError("The design has no comparisons. See: saedb study scripts --help")
            pooling = {"pool": pool, "threshold": threshold}
            filters = {"where": where, "sae": sae, "layer": layer}
            study = ScriptStudy(store, resolved, saes, pooling, filters)
            settings = [row for row in _SWEEP_SETTINGS if not row.items() <= pooling.items()]
            sweep = _sort_by_model_size(study.compare_sides(variants=[{}, *settings]))
            pairs = _sort_by_model_size(study.compare_sides(per_pair=True))
        is_default = (sweep["pool"] == pool) & (sweep["threshold"] == threshold)
        results = sweep[is_default & sweep["max_density"].isna()]
        published = read_published_overlaps(results["model"], is_paper_design=design is None)
        results = results.merge(published, "left", ["model", "left", "right"])
        report.save_csv("comparisons", results[_COMPARISON_COLUMNS])
        internal_columns = ["pool", "threshold", "max_density", "row", "kind"]
        report.save_csv("pairs", pairs.drop(columns=internal_columns))

        with report.capture_warnings():
            sae_names = _select_complete_saes(results)
        results, sweep, pairs = (df[df["sae"].isin(sae_names)] for df in (results, sweep, pairs))
        pairs = pairs.assign(item=pairs["left_sentence"].map(study.assign_item_ids()))
        means = script_findings.compute_row_means(results, pairs)
        script_findings.add_findings(report, means, results, pairs)
        script_findings.add_overview_figure(report, means)

        with report.open_section("Across scripts"):
            _add_cross_script_table(report, means)
        with report.open_section("Paraphrase against unrelated"):
            _add_same_script_tables(report, means, results)
        with report.open_section("Each model"):
            _add_model_tables(report, results)
        with report.open_section("Model size and depth"):
            _draw_by_model(report, results)
            _draw_by_layer(report, results)
        with report.open_section("Does script matter less than paraphrase?"):
            script_checks.add_paired_test(report, pairs)
        with report.open_section("Other settings"):
            script_checks.add_settings_sweep(report, sweep)
        with report.open_section("Tokens"):
            script_checks.add_token_checks(report, study, pairs)
        with report.open_section("The most and least script-invariant features"):
            script_checks.add_invariant_features(report, study, results)
        if embeddings:
            with report.open_section("The sentences, by a sentence-embedding model"):
                script_checks.add_embeddings(report, study, pairs, embeddings)
        with report.open_section("The SAEs"):
            report.describe_saes(saes)
    return report.html_path


def _select_complete_saes(results: pd.DataFrame) -> list[str]:
    """Return the SAEs that have every comparison, so that all rows average over the same SAEs."""
    comparisons = results.groupby("sae", sort=False)["comparison"].agg(frozenset)
    largest_set = max(comparisons, key=len)
    if incomplete_saes := [sae for sae, names in comparisons.items() if names != largest_set]:
        names = format_list(incomplete_saes)
        warn(f"SAEs excluded from the means, for lack of some comparisons: {names}.")
    return [str(sae) for sae in comparisons.index if sae not in incomplete_saes]


def parse_parameter_count(model: str) -> float:
    """Return the parameter count in a model name such as gemma-3-270m, or infinity if absent."""
    match = re.search(r"(?<![\w.])(\d+(?:\.\d+)?)([mb])\b", strip_model_namespace(model).lower())
    return float(match[1]) * {"m": 1e6, "b": 1e9}[match[2]] if match else np.inf


def _sort_by_model_size(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.iloc[np.argsort(rows["model"].map(parse_parameter_count).to_numpy(), kind="stable")]


def read_published_overlaps(models: pd.Series, is_paper_design: bool = True) -> pd.DataFrame:
    published = pd.read_csv(DATA_DIRECTORY / "karne.csv", comment="#")
    published = published.melt(["left", "right"], None, "size", "published")
    sizes = models.drop_duplicates().to_frame("model")
    sizes["size"] = sizes["model"].str.lower().str.extract(r"gemma-3-(\d+[mb])(?:-pt|-it)?$")[0]
    matches = sizes.merge(published if is_paper_design else published[:0], on="size")
    return matches.drop(columns="size")


def _add_cross_script_table(report: Report, means: pd.DataFrame) -> None:
    if (rows := means[~means["kind"].isin(SAME_SCRIPT_KINDS)]).empty:
        raise SaedbError("no comparison crosses scripts or languages.")
    report.add_table(
        "table1",
        rows.drop(columns="kind").rename(columns={"row": "comparison"}),
        caption="Table 1. The 95% interval is a bootstrap over items. Retrieval is how often a "
        "sentence is closer to its paired sentence than to any other sentence.",
    )


def _add_same_script_tables(report: Report, means: pd.DataFrame, results: pd.DataFrame) -> None:
    if (means := means[means["kind"].isin(SAME_SCRIPT_KINDS)]).empty:
        report.add_text("These sentences have no paraphrases, so Tables 2 and 3 do not apply.")
        return
    rows: dict[str, dict[str, Any]] = {}
    for record in means.to_dict("records"):
        row, kind = rows.setdefault(record["row"], {"condition": record["row"]}), record["kind"]
        for column in means.columns.intersection(["jaccard", "ci_low", "ci_high", "published"]):
            row[kind if column == "jaccard" else f"{kind} {column}"] = record[column]
    report.add_table("table2", pd.DataFrame(rows.values()), caption="Table 2. Within one script.")
    overlaps = results.pivot_table("jaccard", ["row", "sae"], "kind", sort=False)
    overlaps = overlaps.reindex(columns=SAME_SCRIPT_KINDS).dropna()
    wins = (overlaps["paraphrase"] > overlaps["unrelated"]).groupby("row", sort=False)
    table = wins.agg(model_layers="size", share="mean").rename_axis("condition").reset_index()
    caption = "The fraction of SAEs in which a paraphrase is closer than an unrelated sentence."
    report.add_table("paraphrase_wins", table, caption=caption)


def _add_model_tables(report: Report, results: pd.DataFrame) -> None:
    is_same_script = results["kind"].isin(SAME_SCRIPT_KINDS)
    has_published = results["published"].notna().any()
    note = " Published values are in parentheses below each overlap." if has_published else ""
    for name, rows, caption in (
        ("table3", results[is_same_script], "Table 3. Overlap within a script, by model."),
        ("table4", results[~is_same_script], "Table 4. Overlap across scripts, by direction."),
    ):
        if rows.empty:
            continue
        means = average_over_models(rows, ["model", "left", "right"], ["jaccard", "published"])
        sides = means[["left", "right"]].drop_duplicates()
        table, display = sides.copy(), sides.copy()
        for model, model_means in means.groupby("model", sort=False):
            aligned = sides.merge(model_means, "left").set_index(sides.index)
            table[model], short_name = aligned["jaccard"], strip_model_namespace(model)
            if aligned["published"].notna().any():
                table[f"{short_name} published"] = aligned["published"]
            cells = list(map(_format_overlap, aligned["jaccard"], aligned["published"]))
            heading = model if short_name in display else short_name
            display[heading] = pd.Series(cells, sides.index, object)
        report.add_table(name, table, display, caption=caption + note)


def _format_overlap(jaccard: float, published: float) -> FormattedCell:
    suffix = "" if pd.isna(published) else f"\n({format_fixed(published)})"
    return FormattedCell("" if pd.isna(jaccard) else format_fixed(jaccard) + suffix)


def _draw_by_model(report: Report, results: pd.DataFrame) -> None:
    models = list(results["model"].unique())
    is_same_script = results["kind"].isin(SAME_SCRIPT_KINDS)
    masks = {"Across scripts": ~is_same_script, "Within a script": is_same_script}
    panels = {title: results[mask] for title, mask in masks.items() if mask.any()}
    markers = dict(zip(results.loc[is_same_script, "row"].unique(), cycle("s^vD"), strict=False))
    figure, axes = create_panel_figure(list(panels), 4.4)
    for axis, panel in zip(axes, panels.values(), strict=True):
        means = average_over_models(panel, ["row", "kind", "model"], ["jaccard", "published"])
        for (row, kind), series in means.groupby(["row", "kind"], sort=False):
            x, label = series["model"].map(models.index), format_row_label(row, kind)
            color = report.assign_color(format_series_label(row, kind))
            axis.plot(x, series["jaccard"], marker=markers.get(row, "o"), color=color, label=label)
            axis.plot(x, series["published"], "x:", color=color)
        tick_labels = map(strip_model_namespace, models)
        axis.set_xticks(range(len(models)), tick_labels, rotation=30, ha="right")
        axis.set(ylabel="Jaccard", ylim=(0, 1), xlim=(-0.4, len(models) - 0.6))
    add_legend(figure)
    note = " Dotted lines are the published values." if results["published"].notna().any() else ""
    caption = f"Overlap by model, in order of parameter count if the model name states it.{note}"
    report.add_figure("by_model", figure, caption)


def _draw_by_layer(report: Report, results: pd.DataFrame) -> None:
    results = results.assign(label=list(map(format_series_label, results["row"], results["kind"])))
    panels = dict(list(results.groupby("model", sort=False)))
    figure, axes = create_panel_figure([strip_model_namespace(str(name)) for name in panels], 3.2)
    for axis, panel in zip(axes, panels.values(), strict=True):
        for label, rows in panel.groupby("label", sort=False):
            means = rows.groupby("layer")["jaccard"].mean()
            axis.plot(means.index, means, "o-", color=report.assign_color(str(label)), label=label)
        rows, label = panel[panel["kind"] == "script"], "Mismatched pairs, across scripts"
        if rows.empty:
            rows, label = panel, "Mismatched pairs"
        baseline = rows.groupby("layer")["baseline"].mean()
        axis.plot(baseline.index, baseline, "k|--", label=label)
        ticks = baseline.index[:: len(baseline) // 9 + 1]  # at most 9 ticks
        axis.set(xlabel="Layer", ylabel="Jaccard", ylim=(0, 1), xticks=ticks)
    add_legend(figure)
    report.add_figure("by_layer", figure, "Overlap by layer.")
