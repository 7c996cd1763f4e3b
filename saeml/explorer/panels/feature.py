"""The panels of a feature's page."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row, get_heatmap_panels
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table
from saeml_query.render.result import Result

_EXAMPLES_PER_PAGE = 15  # fewer than the summary holds, so that the first page reads no index
_QUANTILE_COUNT, _SAMPLE_SIZE = 5, 25
_INACTIVE_MESSAGE = "It fires on none of the selected tokens."


def _call_for_feature(
    context: RequestContext, query: Callable[..., Result], **kwargs: Any
) -> Result:
    """Call `query` with the page's feature, SAE and filter."""
    return context.call(query, feature=context.feature, **context.scope, **kwargs)


@register_panel
def render_label_editor(context: RequestContext) -> str:
    """Render the stored labels and sets. `shown` lists the chips to keep, as a JSON array."""
    store, sae, feature = context.store, context.sae.name, context.feature
    (row,) = store.features(feature=feature, sae=sae)
    sql = "SELECT source, label FROM labels WHERE sae = ? AND feature = ? ORDER BY source"
    labels = store.sql(sql, [sae, feature]).rows()
    sql = "SELECT name, bool_or(feature = ?) FROM feature_sets WHERE sae = ? GROUP BY 1 ORDER BY 1"
    # An emptied set is deleted, but its chip must not give its position to another.
    memberships = dict.fromkeys(json.loads(context.params.get("shown", "[]")), False)
    memberships.update(store.sql(sql, [feature, sae]).fetchall())
    return context.render_panel("label_editor", row=row, labels=labels, memberships=memberships)


@register_panel
def render_statistics(context: RequestContext) -> str:
    (row,) = _call_for_feature(context, context.store.features)
    bins = _call_for_feature(context, context.store.histogram).rows()
    return context.render_panel("statistics", row=row, bins=bins)


@register_panel
def render_examples(context: RequestContext) -> str:
    store, feature, is_sample = context.store, context.feature, "bands" in context.params
    results: list[Result] = []

    def query_examples(limit: int, **kwargs: int) -> Result:
        results.append(_call_for_feature(context, store.top, limit=limit, **kwargs))
        return results[-1]

    def attach_lines(rows: list[Row]) -> list[Row]:
        if len(result := results[-1]) > len(rows) + 1:  # shade only the visible examples
            where = f"sentence IN ({', '.join(str(row['sentence']) for row in rows)})"
            result = store.top(feature, sae=context.sae.name, where=where, limit=0)
        (panel,) = get_heatmap_panels(result)
        lines = dict(zip((row["sentence"] for row in result), panel.lines, strict=True))
        # Prompts from one template often give identical examples, which are shown once.
        groups = groupby(rows, lambda row: (row.get("quantile"), lines[row["sentence"]].runs))
        return [
            row | {"line": lines[row["sentence"]], "panel": panel, "duplicates": duplicates}
            for _, (row, *duplicates) in groups
        ]

    seed = context.parse_int("seed", 0)
    return render_table(
        context,
        query_examples(_SAMPLE_SIZE, quantiles=_QUANTILE_COUNT, seed=seed)
        if is_sample
        else query_examples,
        "value sentence",
        _INACTIVE_MESSAGE,
        page_size=_SAMPLE_SIZE if is_sample else _EXAMPLES_PER_PAGE,
        extend_page=attach_lines,
        count_rows=lambda: _call_for_feature(context, store.features).rows()[0]["n_sentences"],
        template="examples",
        quantile_count=_QUANTILE_COUNT,
        seed=seed,
    )


@register_panel
def render_full_text(context: RequestContext) -> str:
    store, sentence_id = context.store, context.parse_int("sentence", 0)
    result = _call_for_feature(context, store.show, sentence=sentence_id)
    (row,) = store.sql(f"FROM sentences WHERE sentence = {sentence_id}")
    return context.render_panel("full_text", panel=get_heatmap_panels(result)[0], row=row)


@register_panel
def render_top_tokens(context: RequestContext) -> str:
    rows = _call_for_feature(context, cached(context.store.split), limit=0)
    columns, headers = "token n_tokens density mean", {"n_tokens": "times"}
    return render_table(context, rows, columns, _INACTIVE_MESSAGE, bar="n_tokens", headers=headers)


@register_panel
def render_split(context: RequestContext) -> str:
    by = context.params.get("by", "language")
    rows = _call_for_feature(context, cached(context.store.split), by=by, limit=0)
    # The result renames a `by` column that collides with a built-in column.
    keys = rows.columns[rows.columns.index("layer") + 1 : rows.columns.index("n_tokens")]
    columns = [*keys, "n_tokens", "density", "mean"]
    return render_table(context, rows, columns, _INACTIVE_MESSAGE, bar="density", text_columns=keys)


@register_panel
def render_logits(context: RequestContext) -> str:
    """Render the tokens that the feature promotes, or with `suppressed`, those it suppresses."""
    is_promoted = "suppressed" not in context.params
    result = context.call(context.store.logits, feature=context.feature, sae=context.sae.name)
    rows = [row for row in result if (row["rank"] > 0) == is_promoted]
    message = "None are stored. Run saedb lens, for a model that predicts the next token."
    return render_table(context, rows, "token effect", message, bar="effect")


@register_panel
def render_cooccurrences(context: RequestContext) -> str:
    rows = _call_for_feature(context, cached(context.store.cooccur), limit=0)
    message = "No other feature shares a token with it."
    return render_table(context, rows, "feature jaccard together lift", message, bar="jaccard")


@register_panel
def render_neighbours(context: RequestContext) -> str:
    rows = context.call(context.store.neighbours, feature=context.feature, sae=context.sae.name)
    message = "Run saedb lens to store the neighbours of each feature."
    return render_table(context, rows, "feature cosine", message, bar="cosine")


@register_panel
def render_best_match(context: RequestContext) -> str:
    other_sae = context.params.get("other", "")
    rows = [
        row | {"sae": other_sae, "feature": row["other_feature"], "label": row.get("other_label")}
        for row in _call_for_feature(context, context.store.match, other=other_sae)
        if row["other_feature"] is not None
    ]
    message = "No feature there is correlated with it."
    return render_table(context, rows, "feature correlation jaccard n_shared mutual", message)
