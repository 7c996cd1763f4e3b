"""The panels of the pages for a stored sentence, a pair of sentences, and an ad hoc text.

The URL parameter `beside` is the second sentence's ID, and `of` is the selected token's sentence.
"""

from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, get_heatmap_panels
from saeml.explorer.panels.table import render_table
from saeml_query.arguments import check_choice
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError

_FEATURES_PER_PAGE, _LAYER_FEATURES_PER_PAGE, _SIMILAR_PER_PAGE = 15, 6, 8
_INACTIVE_MESSAGE = "No feature fires here."
# Conditions on a pair's feature maxima, and the messages for no rows, by the parameter `fires_in`.
_PAIR_SUBSETS = {
    "both": ("first NOTNULL AND second NOTNULL", "They share no feature."),
    "first": ("second IS NULL", "The first has no feature of its own."),
    "second": ("first IS NULL", "The second has no feature of its own."),
}


def _parse_sentence_ids(context: RequestContext) -> list[int]:
    first_id, second_id = context.parse_int("sentence", 0), context.parse_int("beside")
    return [first_id] if second_id is None or second_id == first_id else [first_id, second_id]


def _select_input(context: RequestContext, **stored_input: object) -> dict[str, Any]:
    """Return the keyword argument for the request's ad hoc text, or else `stored_input`."""
    return {"text": context.params["text"]} if "text" in context.params else stored_input


@register_panel
def render_sentence_stepper(context: RequestContext) -> str:
    """Render links to the nearest sentences that exist."""
    sql = (
        "SELECT (SELECT max(sentence) FROM sentences WHERE sentence < {0}), "
        "(SELECT min(sentence) FROM sentences WHERE sentence > {0})"
    )
    ((previous_id, next_id),) = context.store.sql(
        sql.format(context.parse_int("sentence", 0))
    ).fetchall()
    return context.render_panel("sentence_stepper", previous_id=previous_id, next_id=next_id)


@register_panel
def render_heatmap(context: RequestContext) -> str:
    ids, sae, feature = _parse_sentence_ids(context), context.sae.name, context.parse_int("feature")
    source = _select_input(context, sentence=ids)
    result = context.call(context.store.show, **source, feature=feature, sae=sae)
    if len((panel := get_heatmap_panels(result)[0]).lines) < len(ids):
        raise SaedbError(f"Only one of the sentences {ids} was ingested with {sae}.")
    sql = f"FROM sentences WHERE sentence IN ({', '.join(map(str, ids))})"
    rows = {} if "text" in source else {row["sentence"]: row for row in context.store.sql(sql)}
    return context.render_panel("heatmap", panel=panel, rows=list(map(rows.get, ids)))


@register_panel
def render_active_features(context: RequestContext) -> str:
    """Render the features of the selected token, or else of the full text or the pair."""
    store, sae, ids = context.store, context.sae.name, _parse_sentence_ids(context)
    if "position" in context.params:
        return _render_token_features(context, _FEATURES_PER_PAGE)
    if text := context.params.get("text"):
        rows, columns = (
            context.call(store.token, text=text, sae=sae, limit=1),
            "token feature value",
        )
    elif len(ids) == 1:
        rows = context.call(store.features, where=f"sentence = {ids[0]}", sort="max", sae=sae)
        columns = "feature max n_tokens"
    else:
        return _render_pair_features(context, *ids)
    return render_table(
        context,
        rows,
        columns,
        _INACTIVE_MESSAGE,
        bar="value" if text else "max",
        page_size=_FEATURES_PER_PAGE,
        is_highlighting=True,
    )


def _render_token_features(context: RequestContext, page_size: int) -> str:
    position = context.parse_int("position")
    sentence_id = context.parse_int("of", _parse_sentence_ids(context)[0])
    source = _select_input(context, sentence=sentence_id, position=position)
    result = context.call(context.store.token, **source, sae=context.sae.name, limit=0)
    return render_table(
        context,
        [row for row in result if row["position"] == position] if "text" in source else result,
        "feature value",
        _INACTIVE_MESSAGE,
        bar="value",
        page_size=page_size,
        template="token_features",
        is_highlighting=True,
    )


def _render_pair_features(context: RequestContext, first_id: int, second_id: int) -> str:
    store, sae = context.store, context.sae.name
    subset = check_choice("subset", context.params.get("fires_in", "both"), list(_PAIR_SUBSETS))
    condition, message = _PAIR_SUBSETS[subset]
    sql = (
        f"SELECT feature, max(value) FILTER (sentence = {first_id}) AS first, "
        f"max(value) FILTER (sentence = {second_id}) AS second FROM activations "
        f"WHERE sae = {quote_literal(sae)} AND sentence IN ({first_id}, {second_id}) "
        f"AND segment <> 'special' GROUP BY feature HAVING {condition} "
        "ORDER BY least(first, second) DESC, feature"
    )
    return render_table(
        context,
        context.call(store.sql, query=sql),
        "feature first second" if subset == "both" else ["feature", subset],
        message,
        page_size=_FEATURES_PER_PAGE,
        extend_page=context.attach_labels,
        is_highlighting=True,
        selects_first=True,
    )


@register_panel
def render_pair_overlap(context: RequestContext) -> str:
    ids = _parse_sentence_ids(context)
    rows = context.call(
        context.store.jaccard,
        left=f"sentence = {ids[0]}",
        right=f"sentence = {ids[-1]}",
        all_pairs=True,
        pool=context.get_choice("pool", "any"),
    )
    return render_table(context, rows, "sae layer jaccard", "No SAE ran on both.", bar="jaccard")


@register_panel
def render_layer(context: RequestContext) -> str:
    """Render one SAE's features at the selected token, or else its strongest feature."""
    if "position" in context.params:
        return _render_token_features(context, _LAYER_FEATURES_PER_PAGE)
    sentence_id = context.parse_int("of", _parse_sentence_ids(context)[0])
    result = context.call(context.store.show, sentence=sentence_id, sae=context.sae.name)
    return context.render_panel("layer", panel=get_heatmap_panels(result)[0])


@register_panel
def render_similar(context: RequestContext) -> str:
    def count_candidates() -> int:
        others = "" if "text" in source else f" AND sentence <> {source['sentence']}"
        (row,) = store.info(where=context.parse_condition() + others, sae=context.sae.name)
        return int(row["sentences"])

    store, metric = context.store, context.get_choice("metric", "jaccard")
    source = _select_input(context, sentence=context.parse_int("sentence", 0))
    return render_table(
        context,
        lambda limit: context.call(
            store.similar, **source, metric=metric, limit=limit, **context.scope
        ),
        "sentence similarity text" + (" side_by_side" if "sentence" in source else ""),
        "There is no other sentence.",
        bar="similarity",
        page_size=_SIMILAR_PER_PAGE,
        count_rows=count_candidates,
        template="sentences",
        headers={"side_by_side": ""},
    )
