"""Builds the parts that the pages of `analyze` and `diff` share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from saeml_query.engine.result_builder import build_labels_sql
from saeml_query.engine.selection import Selection
from saeml_query.render.findings import (
    Effect,
    FeatureDescription,
    FeatureKey,
    Finding,
    FindingGroup,
)
from saeml_schema.errors import format_count, format_list
from saeml_schema.format.manifest_schema import Sae

MAX_GROUPS = 24  # per page
RATE_TEST_CAVEAT = (
    "could not be matched by length, so a feature also had to differ in its share of active "
    "tokens. It may still mark long or short texts, or a position in the text."
)


def list_keys(rows: pd.DataFrame) -> list[FeatureKey]:
    return list(map(FeatureKey, rows["sae"], rows["feature"].tolist()))


def read_labels(selection: Selection) -> dict[FeatureKey, str]:
    context = selection.context
    return {
        FeatureKey(sae.name, feature): label
        for sae in selection.saes
        for feature, label in context.execute(f"FROM {build_labels_sql(context, sae)}").fetchall()
    }


def build_group(
    title: str,
    rows: pd.DataFrame,
    descriptions: Sequence[FeatureDescription],
    labels: Mapping[FeatureKey, str],
    format_statement: Callable[[pd.Series], str],
) -> FindingGroup:
    """`rows` has the columns sae, feature, effect, ci_low, ci_high and q."""
    rows = rows.sort_values("effect", key=abs, ascending=False, kind="stable")
    values = rows[["effect", "ci_low", "ci_high", "q"]].to_numpy(float).tolist()
    by_key = {description.key: description for description in descriptions}
    findings, others = [], []
    for index, key in enumerate(list_keys(rows)):
        effect = Effect(key, labels.get(key), *values[index])
        if description := by_key.get(key):
            description = description._replace(panel=replace(description.panel, label=effect.label))
            findings.append(Finding(description, effect, format_statement(rows.iloc[index])))
        else:
            others.append(effect)
    return FindingGroup(title, findings, others)


def join_words(words: Sequence[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def format_rate(rate: float) -> str:
    """Keep one significant digit of a rate's distance from 0 and from 1."""
    distance = min(rate, 1 - rate)
    digits = next((n for n in range(4) if not 0 < distance < 10 ** -(n + 2)), 4)
    return f"{rate:.{digits}%}"


def format_saes(saes: Sequence[Sae]) -> str:
    models = format_list(dict.fromkeys(sae.model.rpartition("/")[2] for sae in saes), 3)
    if len(saes) > 1:
        return f"{models}, {format_count(len(saes), 'SAE')}"
    layer = "" if saes[0].layer is None else f", layer {saes[0].layer}"
    return f"{models}{layer} · SAE {saes[0].name}, {saes[0].width:,} features"
