"""The panels of the segments page. Its parameter `group` is the selected group's condition."""

from itertools import groupby
from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row, get_heatmap_panels
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table
from saeml_schema.database import quote_identifier, quote_literal

_GROUPS_PER_PAGE, _CHIPS_PER_GROUP, _PROMPTS_PER_PAGE = 10, 3, 6


def _build_group_condition(column: str, value: object) -> str:
    test = "IS NULL" if value is None else f"= {quote_literal(str(value))}"
    return f"{quote_identifier(column)} {test}"


@register_panel
def render_focus(context: RequestContext) -> str:
    """Render each group's count of focused features, with the first few."""
    store, by = context.store, context.params.get("by", "language")
    arguments: dict[str, Any] = {
        "segment": context.params.get("segment"),
        "by": by,
        **context.scope,
    }
    counts = context.call(cached(store.focus), **arguments, count=True)
    (key,) = counts.group_columns  # differs from `by` if that collides with a built-in column

    def attach_features(rows: list[Row]) -> list[Row]:
        features = context.call(cached(store.focus), **arguments, limit=_CHIPS_PER_GROUP)
        groups = groupby(features, lambda row: repr(row[features.group_columns[0]]))
        # A grouping column named `label` would otherwise be shown as the features' label.
        get_rows = context.attach_labels if "label" in features.group_columns else list
        features_by_group = {value: get_rows(list(group)) for value, group in groups}
        return [
            row
            | {
                "most_focused": features_by_group.get(repr(row[key]), []),
                "group_condition": _build_group_condition(by, row[key]),
            }
            for row in rows
        ]

    return render_table(
        context,
        counts,
        [key, "features", "token_share", "most_focused"],
        "No sentence is selected.",
        bar="features",
        page_size=_GROUPS_PER_PAGE,
        extend_page=attach_features,
        template="focus",
        headers={"most_focused": "the most focused"},
        text_columns=[key, "most_focused"],
    )


@register_panel
def render_focused_features(context: RequestContext) -> str:
    conditions = [context.parse_condition(name) for name in ("where", "group")]
    where = " AND ".join(condition for condition in conditions if condition != "true") or None
    segment = context.params.get("segment")
    return render_table(
        context,
        context.call(
            cached(context.store.focus), segment=segment, where=where, sae=context.sae.name
        ),
        "feature ratio n_tokens n_sentences",
        "No feature keeps to this segment.",
        is_highlighting=True,
    )


@register_panel
def render_prompts(context: RequestContext) -> str:
    """Render the sentences that have the segment: one of each group in turn, the selected first."""

    def attach_lines(rows: list[Row]) -> list[Row]:
        ids = [row["sentence"] for row in rows]
        # With no feature selected, this is feature 0, whose shading the template removes.
        result = context.call(
            store.show, sentence=ids, feature=context.feature, sae=context.sae.name
        )
        (panel,) = get_heatmap_panels(result)
        lines = dict(
            zip(dict.fromkeys(row["sentence"] for row in result), panel.lines, strict=True)
        )
        return [row | {"panel": panel, "line": lines.get(row["sentence"])} for row in rows]

    store, by = context.store, quote_identifier(context.params.get("by", "language"))
    segment = quote_literal(context.params.get("segment", ""))
    sql = (
        f'SELECT sentence, {by} AS "group", text FROM sentences WHERE {context.parse_condition()} '
        f"AND sentence IN (SELECT sentence FROM segments WHERE segment = {segment}) "
        f"ORDER BY row_number() OVER (PARTITION BY {by} ORDER BY sentence), "
        f"{context.parse_condition('group')} IS NOT TRUE, {by}"
    )
    return render_table(
        context,
        context.call(store.sql, query=sql),
        "sentence group",
        "None of the selected sentences has this segment.",
        page_size=_PROMPTS_PER_PAGE,
        extend_page=attach_lines,
        template="prompts",
    )
