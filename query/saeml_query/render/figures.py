"""Plots each measure's result. Intervals and baselines are read from the rows, not estimated."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from saeml_query.render import charts
from saeml_query.render.charts import COLORS, GRAY, Marker, add_facets, plot_dots, to_float_array
from saeml_schema.errors import SaedbError, format_count, format_list, option

Row = dict[str, Any]
_MAX_DOT_ROWS = 40  # per panel; `features` and `match` plot more rows as a histogram
_MAX_HEATMAP_SENTENCES = 2_000  # per side
_MAX_HEATMAP_TOKENS, _MAX_HEATMAP_FEATURES = 60, 2 * charts.MAX_ROWS


def plot_result(measure_name: str, rows: pd.DataFrame, side_names: Sequence[str] = ()) -> Figure:
    """Plot a result of the named measure, on a figure that is not registered with pyplot."""
    if measure_name not in _PLOTTERS:
        raise SaedbError(f"{measure_name} has no figure. Supported: {format_list(_PLOTTERS)}.")
    if rows.empty:
        raise SaedbError("The result has no rows to plot.")
    figure = charts.PaperFigure(layout="constrained")
    _PLOTTERS[measure_name](figure, rows.reset_index(drop=True))
    if side_names:
        left, right = (charts.format_label(name, 60) for name in side_names)
        lines = [f"Left: {left}", f"Right: {right}", figure.get_suptitle()]
        figure.suptitle("\n".join(filter(None, lines)))
        figure.set_figheight(figure.get_figheight() + 0.3)
    charts.add_legend(figure)
    figure.align_ylabels([axes for axes in figure.axes if axes.get_subplotspec()])
    figure.apply_fonts()
    return figure


def _get_by_columns(rows: pd.DataFrame, first_measure_column: str) -> list[str]:
    """Return the columns of `--by`, which lie between `layer` and `first_measure_column`."""
    return list(rows.columns[2 : rows.columns.get_loc(first_measure_column)])


def _format_with_id(text: object, identifier: object, max_width: int) -> str:
    """Left-to-right marks (U+200E) keep `identifier` after `text`, even if `text` is RTL."""
    return f"\u200e{charts.format_label(text, max_width)}\u200e  {identifier}"


def _format_feature(row: Row) -> str:
    label, feature = row.get("label"), row["feature"]
    return _format_with_id(label, feature, 22) if pd.notna(label) else str(feature)


def _needs_histogram(rows: pd.DataFrame, keys: list[str]) -> bool:
    return bool(rows.groupby(keys, dropna=False).size().max() > _MAX_DOT_ROWS)


def _plot_by_feature(figure: Figure, rows: pd.DataFrame, xlabel: str, *markers: Marker) -> None:
    keys = ["sae", *_get_by_columns(rows, "feature")]
    plot_dots(figure, rows, keys, _format_feature, markers, xlabel, "Feature")


def _plot_by_group(
    figure: Figure, rows: pd.DataFrame, by: list[str], xlabel: str, *markers: Marker
) -> None:
    """Plot a panel per SAE with a row per group, or without `by`, one panel with a row per SAE."""

    def format_row(row: Row) -> str:
        return charts.format_group_key([row[column] for column in by or ["sae"]])

    plot_dots(figure, rows, ["sae"] if by else [], format_row, markers, xlabel, limit=_MAX_DOT_ROWS)


def _plot_jaccard(figure: Figure, rows: pd.DataFrame) -> None:
    if "pairs" not in rows:  # not aggregated: the result of `per_pair` or `all_pairs`
        (_plot_per_pair if "left_size" in rows else _plot_all_pairs)(figure, rows)
        return
    by = [name for name in _get_by_columns(rows, "pairs") if rows[name].astype(str).nunique() > 1]
    layers = rows.drop_duplicates("sae")["layer"]
    if len(layers) > 2 and layers.notna().all() and (layers.diff().iloc[1:] > 0).all():
        _plot_by_layer(figure, rows, by)  # a layer axis needs strictly increasing layers
        return
    baseline = Marker("baseline", "mismatched pairs", GRAY, "|")
    markers = Marker("jaccard", "matched pairs"), baseline
    _plot_by_group(figure, rows, by, "Jaccard overlap", *markers)


def _plot_by_layer(figure: Figure, rows: pd.DataFrame, by: list[str]) -> None:
    y_max = np.nan_to_num(rows[["jaccard", "ci_high", "baseline"]].astype(float)).max()
    columns, color = ("layer", "jaccard", "ci_low", "ci_high", "baseline"), COLORS[0]
    for axes, group in add_facets(figure, rows, by, lambda _: 1.7):
        layers, means, low, high, baseline = (to_float_array(group[name]) for name in columns)
        axes.plot(layers, means, "o-", color=color, markersize=4, label="matched pairs")
        axes.fill_between(layers, low, high, color=color, alpha=0.2, lw=0, label="95% interval")
        axes.plot(layers, baseline, ".--", color=GRAY, label="mismatched pairs")
        axes.set(xlabel="Layer", ylabel="Jaccard overlap", ylim=(0, 1.1 * y_max or 1))
        axes.set_xticks(layers[:: math.ceil(len(layers) / 8)])  # at most 8 ticks


def _plot_per_pair(figure: Figure, rows: pd.DataFrame) -> None:
    keys, bins = ["sae", *_get_by_columns(rows, "left_sentence")], np.linspace(0, 1, 26)
    for axes, group in add_facets(figure, rows, keys, lambda _: 1.4):
        charts.plot_histogram(axes, {"": to_float_array(group["jaccard"])}, bins, "Pairs")
        axes.set_xlabel("Jaccard overlap")


def _plot_all_pairs(figure: Figure, rows: pd.DataFrame) -> None:
    sentence_count = max(rows["left_sentence"].nunique(), rows["right_sentence"].nunique())
    if sentence_count > _MAX_HEATMAP_SENTENCES:
        raise SaedbError(
            f"A heatmap has at most {_MAX_HEATMAP_SENTENCES:,} sentences per side, but the result "
            f"has {sentence_count:,}. Filter them with {option('where')}."
        )
    vmax = np.nan_to_num(to_float_array(rows["jaccard"])).max()
    for axes, group in add_facets(figure, rows, ["sae"], lambda _: 2.4, max_columns=2):
        table = group.pivot(index="left_sentence", columns="right_sentence", values="jaccard")
        charts.plot_heatmap(axes, table, "Jaccard overlap", 0, vmax)
        for axis, sentence_ids in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
            ticks = range(0, len(sentence_ids), math.ceil(len(sentence_ids) / 5))  # at most 5
            axis.set_ticks(ticks, [str(sentence_ids[tick]) for tick in ticks])
        axes.set(xlabel="Right sentence", ylabel="Left sentence")


def _plot_features(figure: Figure, rows: pd.DataFrame) -> None:
    if "specificity" in rows:
        _plot_by_feature(figure, rows, "Specificity to the group", Marker("specificity"))
        return
    keys, densities = ["sae", *_get_by_columns(rows, "feature")], to_float_array(rows["density"])
    if not (_needs_histogram(rows, keys) and (densities > 0).any()):
        _plot_by_feature(figure, rows, "Share of tokens", Marker("density"))
        return
    bins = np.linspace(np.floor(np.log10(densities[densities > 0].min()) - 1e-9), 0, 25)
    for axes, group in add_facets(figure, rows, keys, lambda _: 1.4):
        log_densities = np.log10(to_float_array(group["density"][group["density"] > 0]))
        charts.plot_histogram(axes, {"": log_densities}, bins, "Features")
        dead_count = len(group) - len(log_densities)
        dead_note = f"\n({format_count(dead_count, 'never fires', 'never fire')})"
        axes.set_xlabel("Share of tokens" + (dead_note if dead_count else ""))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda exponent, _: f"{10**exponent:g}"))


def _plot_focus(figure: Figure, rows: pd.DataFrame) -> None:
    if "ratio" in rows:
        baseline = Marker("token_share", "the segment's share of tokens", GRAY, "|")
        _plot_by_feature(figure, rows, "Focus ratio", Marker("ratio", "focus ratio"), baseline)
        return
    _plot_by_group(figure, rows, _get_by_columns(rows, "features"), "Features", Marker("features"))


def _plot_effects(
    figure: Figure, rows: pd.DataFrame, format_row: Callable[[Row], str], column: str, xlabel: str
) -> None:
    keys = ["sae", *_get_by_columns(rows, "feature")]
    plot_dots(figure, rows, keys, format_row, [Marker(column)], xlabel, "Feature")
    for axes in figure.axes:
        axes.axvline(0, color=GRAY, linewidth=0.8, zorder=1)


def _plot_diff(figure: Figure, rows: pd.DataFrame) -> None:
    def format_row(row: Row) -> str:
        if "left_mean" in row:
            return f"{_format_feature(row)} ({row['left_mean']:.3g} vs {row['right_mean']:.3g})"
        return f"{_format_feature(row)} ({row['left_rate']:.0%} vs {row['right_rate']:.0%})"

    measure = "Mean activation" if "left_mean" in rows else "Share of sentences"
    sides = "this group − the rest" if _get_by_columns(rows, "feature") else "left − right"
    rows = rows.assign(ci_low=rows["adjusted_ci_low"], ci_high=rows["adjusted_ci_high"])
    _plot_effects(figure, rows, format_row, "adjusted_difference", f"{measure},\n{sides}, adjusted")


def _plot_correlate(figure: Figure, rows: pd.DataFrame) -> None:
    _plot_effects(figure, rows, _format_feature, "r", "Partial correlation with the target")


def _plot_probe(figure: Figure, rows: pd.DataFrame) -> None:
    xlabel = "Held-out AUC" if rows["metric"][0] == "auc" else "Held-out R²"
    markers = Marker("score", "probe"), Marker("baseline", "length and covariates", GRAY, "|")
    if rows["sae"].nunique() > 1:  # a panel per k, with a row per SAE
        rows = rows.assign(k="k = " + rows["k"].astype(str))
        plot_dots(figure, rows, ["k"], lambda row: row["sae"], markers, xlabel, limit=_MAX_DOT_ROWS)
    else:
        plot_dots(figure, rows, ["sae"], lambda row: f"k = {row['k']}", markers, xlabel)


def _plot_shared(figure: Figure, rows: pd.DataFrame) -> None:
    markers = Marker("n_both", "observed"), Marker("expected", "expected by chance", GRAY, "|")
    _plot_by_feature(figure, rows, "Pairs that share it", *markers)


def _plot_find(figure: Figure, rows: pd.DataFrame) -> None:
    markers = Marker("precision", "precision"), Marker("recall", "recall", COLORS[1], "s")
    _plot_by_feature(figure, rows, "Score", *markers, Marker("f1", "F1", "#000000", "|"))


def _plot_sentences(column: str, figure: Figure, rows: pd.DataFrame) -> None:
    def format_row(row: Row) -> str:
        return _format_with_id(row["text"], f"#{row['sentence']}", 56)

    plot_dots(figure, rows, ["sae"], format_row, [Marker(column)], column.capitalize())


def _plot_top(figure: Figure, rows: pd.DataFrame) -> None:
    def format_row(row: Row) -> str:
        return _format_with_id(row["token"], f"#{row['sentence']}", 20)

    titles = [
        f"feature {row['feature']}" + (f": {row['label']}" if pd.notna(row.get("label")) else "")
        for row in rows.to_dict("records")
    ]
    rows, keys = rows.assign(feature=titles), ["sae", "feature"]
    plot_dots(figure, rows, keys, format_row, [Marker("value")], "Activation", limit=20)


def _plot_match(figure: Figure, rows: pd.DataFrame) -> None:
    def format_row(row: Row) -> str:
        best_match = "none" if pd.isna(row["other_feature"]) else int(row["other_feature"])
        return f"{_format_feature(row)} {'↔' if row['mutual'] else '→'} {best_match}"

    rows = rows.assign(sae=rows["sae"] + " → " + rows["other_sae"])
    markers = Marker("correlation", "correlation"), Marker("jaccard", "Jaccard", COLORS[1], "s")
    if not _needs_histogram(rows, ["sae"]):
        xlabel = "Agreement (↔ is mutual)"
        plot_dots(figure, rows, ["sae"], format_row, markers, xlabel, limit=_MAX_DOT_ROWS)
        return
    for axes, group in add_facets(figure, rows, ["sae"], lambda _: 1.8):
        values, is_mutual = to_float_array(group["correlation"]), group["mutual"].to_numpy(bool)
        bins = np.linspace(min(np.nan_to_num(values).min(), 0), 1, 41)
        series = {"mutual": values[is_mutual], "one way": values[~is_mutual]}
        charts.plot_histogram(axes, series, bins, "Features")
        axes.set_xlabel("Correlation with the best partner")


def _plot_tokens(figure: Figure, rows: pd.DataFrame) -> None:
    """Plot a feature-by-token heatmap of each sentence's max-activating features."""
    if (rows := rows.dropna(subset="feature")).empty:
        raise SaedbError("No feature is active on these tokens, so there is nothing to plot.")
    keys = ["sae"]
    if "sentence" in rows:
        keys, rows = ["sae", "sentence"], rows.assign(sentence="#" + rows["sentence"].astype(str))
    elif rows["position"].nunique() == 1:
        keys, rows = ["sae", "token"], rows.assign(token="«" + rows["token"] + "»")
        plot_dots(figure, rows, keys, _format_feature, [Marker("value")], "Activation", "Feature")
        return

    def get_height(group: pd.DataFrame) -> float:
        return 0.5 + 0.15 * min(group["feature"].nunique(), _MAX_HEATMAP_FEATURES)

    for axes, group in add_facets(figure, rows, keys, get_height, max_columns=1):
        tokens = group.drop_duplicates("position").set_index("position")["token"].sort_index()
        if len(tokens) > _MAX_HEATMAP_TOKENS:
            axes.set_xlabel(f"The first {_MAX_HEATMAP_TOKENS} of {len(tokens):,} tokens")
        tokens = tokens.head(_MAX_HEATMAP_TOKENS)
        cells = group[group["position"].isin(tokens.index)].sort_values("value", ascending=False)
        maxima = cells.drop_duplicates("feature")
        top = maxima.head(_MAX_HEATMAP_FEATURES).sort_values(["position", "feature"])
        table = cells.pivot(index="feature", columns="position", values="value")
        table = table.loc[top["feature"], tokens.index].fillna(0)
        charts.plot_heatmap(axes, table, "Activation", rows["value"].min(), rows["value"].max())
        axes.set_yticks(range(len(top)), [_format_feature(row) for row in top.to_dict("records")])
        labels = [charts.format_label(token, 14) for token in tokens]
        axes.set_xticks(range(len(tokens)), labels, rotation=90)
        note = f" (strongest {len(top)} of {len(maxima):,})" if len(maxima) > len(top) else ""
        axes.set_ylabel(f"Feature{note}")


def _plot_cooccur(figure: Figure, rows: pd.DataFrame) -> None:
    def format_pair(row: Row) -> str:
        other = {"feature": row["other_feature"], "label": row.get("other_label")}
        return f"{_format_feature(row)} + {_format_feature(other)}"

    format_row = format_pair if "other_feature" in rows else _format_feature
    markers = Marker("npmi", "NPMI"), Marker("jaccard", "Jaccard", COLORS[1], "s")
    plot_dots(figure, rows, ["sae"], format_row, markers, "Co-occurrence", "Feature")


_PLOTTERS: dict[str, Callable[[Figure, pd.DataFrame], None]] = {
    "jaccard": _plot_jaccard,
    "compare": _plot_jaccard,
    "features": _plot_features,
    "focus": _plot_focus,
    "diff": _plot_diff,
    "correlate": _plot_correlate,
    "probe": _plot_probe,
    "shared": _plot_shared,
    "cooccur": _plot_cooccur,
    "similar": partial(_plot_sentences, "similarity"),
    "rank": partial(_plot_sentences, "score"),
    "top": _plot_top,
    "show": _plot_tokens,
    "find": _plot_find,
    "token": _plot_tokens,
    "match": _plot_match,
}
