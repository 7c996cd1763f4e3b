"""Report instruction (TF), heading (HF), on-off-on and label-biased features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from saeml.api.queries import StoreReader
from saeml.experiments.sentence_filters import has_sentences
from saeml.studies.reporting.figures import draw_bar_panels
from saeml.studies.reporting.report import UNKNOWN_LANGUAGE, Report, select_middle_saes
from saeml_query.arguments import Average
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError

SEGMENT_BY_FEATURE_TYPE = {"TF": "instruction", "HF": "heading"}
_HEADING_GROUPS = {"Headings": ["heading"], "Instruction and question": ["instruction", "question"]}
_LENIENT_RATIO = 0.5  # a lenient HF feature has a focus ratio above this, but not above `p`
_MAX_LABEL_MEAN_RATIO = 0.5  # for label bias: lowest per-label mean / second-lowest per-label mean
_MIN_ON_FRACTION = 0.5  # an "on" feature fires in this fraction of the prompts or label tokens
_MAX_OFF_RATIO = 0.1  # a feature's density where it is "off" / its lowest density where it is "on"


@dataclass
class SegmentStudy:
    """The store and the options that all sections of the report share."""

    store: StoreReader
    saes: pd.DataFrame
    where: str  # selects the monolingual zero-shot prompts
    reminder_where: str  # selects the prompts with a reminder
    top: int
    p: float
    average: Average

    @property
    def filters(self) -> dict[str, Any]:
        return {"where": self.where, "sae": self.saes["sae"].tolist()}

    def query_focus(self, feature_type: str, **overrides: Any) -> pd.DataFrame:
        options: dict[str, Any] = {"top": self.top, "p": self.p, "average": self.average}
        options |= self.filters | overrides
        result = self.store.focus(SEGMENT_BY_FEATURE_TYPE[feature_type], by="language", **options)
        return result.df().fillna(UNKNOWN_LANGUAGE)

    def query_features(self, **overrides: Any) -> pd.DataFrame:
        result = self.store.features(by="language", **(self.filters | overrides))
        return result.df().fillna(UNKNOWN_LANGUAGE)

    def select_middle_saes(self, table: pd.DataFrame) -> list[str]:
        """Return each model's middle SAE among those in `table["sae"]`."""
        return select_middle_saes(self.saes[self.saes["sae"].isin(table["sae"])])


def _add_heatmaps(
    report: Report, study: SegmentStudy, table: pd.DataFrame, where: str, caption: str
) -> None:
    """Add a heatmap of each model's first feature in `table`, on one prompt per language."""
    id_column = "id" if "id" in study.store.sql("FROM sentences").columns else "line"
    for sae in study.select_middle_saes(table):
        rows = study.store.sql(f"""
            SELECT arg_min(sentence, (-language_count, max_length, question_id, sentence)) FROM (
                SELECT sentence, language, {id_column}::VARCHAR AS question_id,
                    max(length(text)) OVER translations AS max_length,
                    count(DISTINCT language) OVER translations AS language_count
                FROM sentences WHERE {where} AND sentence IN (SELECT sentence
                    FROM tokens JOIN saes USING (model) WHERE sae = {quote_literal(sae)})
                WINDOW translations AS (PARTITION BY {id_column})
            ) GROUP BY language ORDER BY language <> 'en', language""").fetchall()
        feature = table.loc[table["sae"] == sae, "feature"].iloc[0]
        heatmap = study.store.show([row[0] for row in rows], feature=feature, sae=sae)
        report.add_heatmap(heatmap, f"{sae}: {caption}")


def add_shared_tf_features(report: Report, study: SegmentStudy) -> None:
    if (tf_features := study.query_focus("TF")).empty:
        raise SaedbError(f"there are no TF features with p = {study.p} and top = {study.top}.")
    tables, overlaps = [], []
    for sae, rows in tf_features.groupby("sae", sort=False):
        features = rows["feature"].unique().tolist()
        stats = study.query_features(sae=sae, feature=features, segment="instruction", threshold=0)
        table = stats.pivot(index="feature", columns="language", values="density")
        languages = rows.groupby("feature")["language"]
        table.insert(0, "tf_in", languages.agg(lambda names: " ".join(map(str, names))))
        table.insert(0, "languages", languages.size())
        table = table.sort_values("languages", ascending=False, kind="stable")
        tables.append(table.reset_index().assign(sae=sae))
        feature_sets = rows.groupby("language")["feature"].agg(set)
        for language, feature_set in feature_sets.items():
            counts = {other: len(feature_set & feature_sets[other]) for other in feature_sets.index}
            overlaps.append({"sae": sae, "language": language} | counts)
    caption = "The number of TF features that each pair of languages shares."
    report.add_table("tf_overlap", pd.DataFrame(overlaps).convert_dtypes(), caption=caption)
    table = pd.concat(tables).set_index("sae").reset_index()
    caption = (
        "For each feature, the languages in which it is a TF feature, and the fraction of each "
        "language's instruction tokens that it fires on."
    )
    report.add_table("tf_features", table, caption=caption)
    caption = "The most widely shared TF feature, on parallel prompts if available."
    _add_heatmaps(report, study, table, study.where, caption)


def add_heading_features(report: Report, study: SegmentStudy) -> None:
    features = study.query_focus("HF", p=min(_LENIENT_RATIO, study.p))
    features.insert(4, "kind", np.where(features["ratio"].round(9) > study.p, "strict", "lenient"))
    counts = features.groupby(["sae", "language"], sort=False, dropna=False)["kind"].value_counts()
    counts = counts.unstack(fill_value=0).reindex(columns=["strict", "lenient"], fill_value=0)
    report.add_table(
        "hf_counts",
        counts.reset_index(),
        caption=f"A strict HF feature has a focus ratio above {study.p}. A lenient HF feature has "
        f"a focus ratio above {_LENIENT_RATIO} and at most {study.p}.",
    )
    report.save_csv("hf_features", features)

    panels = {}
    for sae in study.select_middle_saes(features):
        feature = int(features[features["sae"] == sae].groupby("feature")["ratio"].sum().idxmax())
        densities = {}
        for name, segments in _HEADING_GROUPS.items():
            rows = study.query_features(sae=sae, feature=feature, segment=segments, threshold=0)
            densities[name] = rows.set_index("language")["density"]
        panels[f"{sae}\nfeature {feature}"] = pd.DataFrame(densities)
    if panels:
        figure = draw_bar_panels(
            panels,
            lambda name: report.assign_color("HF" if name == "Headings" else name),
            ylabel="Fraction of tokens with the feature active",
            ylim=(0, 1),
        )
        caption = "The most widely shared HF feature, in each language."
        report.add_figure("heading_feature", figure, caption)
    by_frequency = features.sort_values("n_tokens", ascending=False, kind="stable")
    for strictness, rows in by_frequency.groupby("kind"):
        caption = f"The most frequently active {strictness} HF feature."
        _add_heatmaps(report, study, rows, study.where, caption)


def add_on_off_on_features(report: Report, study: SegmentStudy) -> None:
    if not has_sentences(study.store, study.reminder_where):
        raise SaedbError("no prompt has a reminder. Ingest some from: saedb prompts --reminder")
    options: dict[str, Any] = study.filters | {"where": study.reminder_where, "threshold": 0}
    prompt_counts = study.store.tf(count=True, **options).df().set_index("sae")["sentences"]
    example_segments = ["question", "option"]
    groups = {"instruction": "instruction", "example": example_segments, "reminder": "reminder"}
    stats = {
        group: study.store.features(segment=segments, **options).df().set_index(["sae", "feature"])
        for group, segments in groups.items()
    }
    table = pd.DataFrame({group: stats[group]["density"] for group in groups}).fillna(0)
    on_groups = ["instruction", "reminder"]
    counts = pd.DataFrame({group: stats[group]["n_sentences"] for group in on_groups}, table.index)
    is_on = counts.fillna(0).min(axis="columns").div(prompt_counts, level="sae") >= _MIN_ON_FRACTION
    table["on_density"] = table[on_groups].min(axis="columns")
    table = table[is_on & (table["example"] <= _MAX_OFF_RATIO * table["on_density"])]
    table = table.sort_values("on_density", ascending=False, kind="stable").reset_index()
    report.add_table(
        "on_off_on",
        table.drop(columns="on_density"),
        caption="Density (fraction of tokens active) by segment. Each feature fires on the "
        f"instruction, and on the reminder, in at least {_MIN_ON_FRACTION:.0%} of the prompts. Its "
        f"density on the question and options is at most {_MAX_OFF_RATIO:.0%} of the lower of "
        "those two densities.",
    )
    _add_heatmaps(report, study, table, study.reminder_where, "The top-ranked on-off-on feature.")


def _compute_label_stats(study: SegmentStudy, sae: str) -> pd.DataFrame:
    """Return each feature's firing rate and mean activation on each option letter."""
    values, keys = study.store.matrix(sae=sae, where=study.where, segment="label", threshold=0)
    letters = keys["token"].str.extract("([A-D])")[0]
    by_letter = {letter: values[tokens.index] for letter, tokens in letters.groupby(letters)}
    rates = pd.DataFrame({letter: (rows > 0).mean(0) for letter, rows in by_letter.items()})
    means = pd.DataFrame({letter: rows.mean(0) for letter, rows in by_letter.items()})
    return pd.concat({"rate": rates, "mean": means}, axis="columns").rename_axis("feature")


def add_label_bias(report: Report, study: SegmentStudy) -> None:
    stats_by_sae = {sae: _compute_label_stats(study, sae) for sae in study.saes["sae"]}
    stats = pd.concat(stats_by_sae, names=["sae"]).dropna()
    if len(stats.columns) < 4:  # a rate and a mean for at least two labels
        raise SaedbError("the prompts have no label segments, or fewer than two of the labels A-D.")
    stats = stats[np.sort(stats["rate"].to_numpy())[:, 1] >= _MIN_ON_FRACTION]  # second-lowest rate
    table = _find_label_outliers(stats["rate"], "silent_on", _MAX_OFF_RATIO)
    report.add_table(
        "label_bias",
        table,
        caption="Features that are nearly inactive on one label, and fire on at least half of the "
        "tokens of every other label. The features in the paper are inactive on label A.",
    )
    _add_heatmaps(report, study, table, study.where, "The first label-biased feature in the table.")

    # The paper's feature is not always inactive on A, but its activation is much lower there.
    table = _find_label_outliers(stats["mean"], "weakest", _MAX_LABEL_MEAN_RATIO)
    report.add_table(
        "label_strength",
        table,
        caption="Mean activation on each label. Each feature's mean on one label is at most "
        f"{_MAX_LABEL_MEAN_RATIO:.0%} of its mean on any other label, and it fires on at least "
        "half of the tokens of all labels but at most one.",
    )
    if saes := study.select_middle_saes(table):
        means = table.set_index(["sae", "feature"])[stats["mean"].columns].add_prefix("Label ")
        panels = {sae: means.loc[sae].head(4) for sae in saes}
        axis_labels = {"xlabel": "Feature", "ylabel": "Mean value"}
        figure = draw_bar_panels(panels, report.assign_color, **axis_labels)
        report.add_figure("label_strength", figure, "Each model's first features in the table.")


def _find_label_outliers(values: pd.DataFrame, label_column: str, max_ratio: float) -> pd.DataFrame:
    """Return the rows whose lowest value is at most `max_ratio` times their second lowest.

    `values` has a column per label. The label with the lowest value is added as `label_column`.
    """
    lowest, second = np.sort(values.to_numpy())[:, :2].T
    table = values.assign(**{label_column: values.idxmin(axis="columns")}, gap=second - lowest)
    table = table[lowest <= max_ratio * second]
    return table.sort_values([label_column, "gap"], ascending=[True, False]).reset_index()
