"""The panels of the feature list, of the list of sets, and of a set's page."""

from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.search import search_labels
from saeml.explorer.panels.table import render_table

_FEATURES_PER_PAGE, _SET_FEATURES_PER_PAGE = 50, 10
_DENSE_THRESHOLD = 0.1  # fraction of tokens


@register_panel
def render_features(context: RequestContext) -> str:
    return _render_feature_table(context, _FEATURES_PER_PAGE)


@register_panel
def render_set_features(context: RequestContext) -> str:
    return _render_feature_table(context, _SET_FEATURES_PER_PAGE)


def _render_feature_table(context: RequestContext, page_size: int) -> str:
    def attach_excerpts(rows: list[Row]) -> list[Row]:
        if not (features := [row["feature"] for row in rows if row["n_tokens"]]):
            return rows
        result = context.call(context.store.excerpts, feature=features, **context.scope)
        excerpts = {row["feature"]: row for row in result}
        return [row | excerpts.get(row["feature"], {}) for row in rows]

    tab = context.params.get("kind")
    arguments: dict[str, Any] = {
        "only": context.params.get("only"),
        "dead": tab == "dead",
        "min_density": {None: 0.0, "dense": _DENSE_THRESHOLD}.get(tab),  # 0 includes the dead
        **context.scope,
    }
    if label := context.params.get("label"):
        result = search_labels(context, label, **arguments)
    else:
        result = context.call(cached(context.store.features), **arguments)
    return render_table(
        context,
        result,
        "feature density n_sentences mean max example",
        "No feature fits these choices.",
        bar="density",
        page_size=page_size,
        extend_page=attach_excerpts,
        headers={"example": "strongest example"},
        text_columns=["example"],
        has_shortcuts=True,
    )


@register_panel
def render_sets(context: RequestContext) -> str:
    columns = "name sae features" if len(context.contents.saes) > 1 else "name features"
    message = "None yet. Start one on a feature’s page."
    return render_table(
        context, context.call(context.store.sets), columns, message, template="sets"
    )


@register_panel
def render_set_chips(context: RequestContext) -> str:
    return context.render_panel("set_chips", rows=context.store.sets(sae=context.sae.name).rows())


@register_panel
def render_ranked_texts(context: RequestContext) -> str:
    name = context.params.get("only")
    return render_table(
        context,
        lambda limit: context.call(context.store.rank, only=name, limit=limit, **context.scope),
        "sentence score text",
        "No sentence is selected.",
        bar="score",
        count_rows=lambda: context.store.info(**context.scope).rows()[0]["sentences"],
    )
