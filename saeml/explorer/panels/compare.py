"""The panels that compare two conditions, two models or two segments."""

from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table

_SIDES = ("left", "right")


def _parse_sides(context: RequestContext) -> dict[str, Any]:
    """Return the arguments that choose the two sides, in the page's `mode`, and their pooling."""
    pool = {"pool": context.get_choice("pool", "any")}
    if suffix := {"models": "sae", "segments": "segment"}.get(context.params.get("mode", "")):
        names = [f"{side}_{suffix}" for side in _SIDES]
        return {name: context.params.get(name) for name in names} | pool
    conditions = {side: context.params.get(side, "true") for side in _SIDES}
    return conditions | {"on": context.params.get("on")} | pool


@register_panel
def render_overlap(context: RequestContext) -> str:
    rows = context.call(cached(context.store.jaccard), **_parse_sides(context), where=context.where)
    columns = "sae layer chart jaccard baseline excess interval pairs"
    return render_table(
        context, rows, columns, "There are no pairs.", template="overlap", page_size=50
    )


@register_panel
def render_differences(context: RequestContext) -> str:
    sides, direction = _parse_sides(context), context.get_choice("direction", "both")
    sae = None if "left_sae" in sides else context.sae.name
    diff = cached(context.store.diff)
    rows = context.call(diff, **sides, direction=direction, where=context.where, sae=sae, limit=0)
    statistic = "mean" if sides["pool"] == "mean" else "rate"
    columns = f"feature adjusted_difference left_{statistic} right_{statistic} q"
    message = "No feature is commoner on this side."
    return render_table(context, rows, columns, message, bar="adjusted_difference", page_size=12)


@register_panel
def render_shared(context: RequestContext) -> str:
    shared = cached(context.store.shared)
    rows = context.call(shared, **_parse_sides(context), **context.scope, limit=0)
    columns, message = "feature phi n_both expected q", "No feature fires on both sides."
    return render_table(context, rows, columns, message, bar="phi", page_size=12)


@register_panel
def render_pairs(context: RequestContext) -> str:
    def attach_texts(rows: list[Row]) -> list[Row]:
        ids = ", ".join(str(row[f"{side}_sentence"]) for row in rows for side in _SIDES)
        sql = f"SELECT sentence, text FROM sentences WHERE sentence IN ({ids})"
        texts = dict(context.store.sql(sql).fetchall())
        return [row | {side: texts[row[f"{side}_sentence"]] for side in _SIDES} for row in rows]

    jaccard = cached(context.store.jaccard)
    rows = context.call(jaccard, **_parse_sides(context), per_pair=True, **context.scope, limit=0)
    columns, message = "left right jaccard link", "There are no pairs."
    return render_table(context, rows, columns, message, extend_page=attach_texts, template="pairs")


@register_panel
def render_matches(context: RequestContext) -> str:
    """Relate two SAEs with different weights, whose feature indices `diff` cannot compare."""
    left, right = (context.params.get(f"{side}_sae", "") for side in _SIDES)
    match = cached(context.store.match)
    rows = context.call(match, sae=left, other=right, where=context.where, limit=0)
    columns = "feature other_feature correlation jaccard n_shared mutual"
    headers = {"feature": left, "other_feature": right, "n_shared": "shared"}
    return render_table(
        context,
        rows,
        columns,
        "No features are correlated.",
        bar="correlation",
        page_size=20,
        template="matches",
        headers=headers,
        text_columns=["other_feature"],
    )
