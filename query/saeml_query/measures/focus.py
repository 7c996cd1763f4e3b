"""The `focus` measure: the fraction of a feature's activations that lie in a segment."""

import math
from dataclasses import replace

from saeml_query.arguments import Average, Names, check_choice, is_in_range
from saeml_query.engine.groups import group_sentences
from saeml_query.engine.pooling import aggregate_by_group
from saeml_query.engine.query_context import build_in_condition, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_filter import TokenFilter
from saeml_query.render.result import Result
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import SPECIAL_SEGMENT

format_sql = load_sql_templates(__file__)
_RATIO_SQL = {
    "firing": "share / n_sentences",
    "all": "share / all_sentences",
    "pooled": "inside / count",
}


def compute_focus(
    selection: Selection,
    by: Names,
    top: int,
    p: float,
    average: Average,
    count: bool,
    threshold: float,
) -> Result:
    """Divide each feature's active tokens in the selected segments by all its active tokens."""
    context, inside = selection.context, selection.tokens
    if not inside.segments:
        available = format_list(context.snapshot.list_segment_names())
        raise SaedbError(f"{option('segment')} is required. Available: {available}.")
    if not is_in_range(top, integer=True):
        raise SaedbError(f"{option('top')} must be a feature count, or 0 for all, got {top!r:.60}.")
    if not is_in_range(p, -math.inf, 1):
        raise SaedbError(f"{option('p')} must be a number of at most 1, got {p!r:.60}.")
    placeholders = {
        "ratio": _RATIO_SQL[check_choice("average", average, list(_RATIO_SQL))],
        "top_filter": format_sql("top_filter", top=int(top)) if top else "",
        "p": quote_literal(float(p)),
    }
    all_tokens = TokenFilter(special=inside.special or SPECIAL_SEGMENT in inside.segments)
    selection = replace(selection, tokens=all_tokens)
    all_groups = group_sentences(selection, selection.resolve_columns(by))

    def build_sql(sae: Sae) -> str | None:
        groups = all_groups.filter_ingested(selection, sae)
        if not len(ids := groups.sentence_ids):
            return None
        pooled, totals = aggregate_by_group(
            selection, sae, groups, threshold, inside=inside, with_values=False
        ).register_tables(context)
        ratios = format_sql("ratios", pooled=pooled, totals=totals, **placeholders)
        if not count:
            return ratios
        members = {"sentence": ids, "group_id": groups.group_ids}
        return format_sql(
            "count",
            ratios=ratios,
            totals=totals,
            members=context.register_arrays("members", members, "each selected sentence's group"),
            spans=context.select_spans(ids),
            texts=context.select_texts(ids),
            inside=build_in_condition("segment", inside.segments),
        )

    order = "features" if count else "round(ratio, 9) DESC, n_tokens DESC, feature"
    return build_result(selection, build_sql, order, all_groups.keys)
