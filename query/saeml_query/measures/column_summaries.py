"""Summarizes the columns of the selected sentences, and finds those that divide them in two."""

from typing import NamedTuple

from saeml_query.arguments import Names, TargetType
from saeml_query.engine.groups import MAX_COMPARED_GROUPS
from saeml_query.engine.query_context import QueryContext, load_sql_templates
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.format.column_types import get_user_column_types

format_sql = load_sql_templates(__file__)
_BUILT_IN_COLUMNS = ("language", "script", "source")
# A side needs 5% of the sentences that have a value, clipped to these bounds.
_MIN_SIDE_FRACTION, _MIN_SIDE_BOUNDS = 0.05, (4, 30)
_MAX_SCALE_STEPS = 20  # more integers than this, if equally frequent, are IDs


class Division(NamedTuple):
    """Two disjoint SQL conditions on a column, and the number of sentences that each selects."""

    left: str
    right: str
    left_count: int
    right_count: int


class ColumnSummary(NamedTuple):
    name: str
    target_type: TargetType  # as `analyze` would treat it
    n_sentences: int  # that have a value
    n_values: int
    division: Division | None  # None for IDs, free text, and columns that are nearly constant


def summarize_columns(selection: Selection, column: Names) -> list[ColumnSummary]:
    types = get_user_column_types(selection.context.manifest)
    names = selection.resolve_columns(column) or [*types, *_BUILT_IN_COLUMNS]
    all_types = {"sentence": "integer", "line": "integer", **types}
    return [_summarize_column(selection, name, all_types.get(name, "text")) for name in names]


def _summarize_column(selection: Selection, name: str, column_type: str) -> ColumnSummary:
    context, column = selection.context, quote_identifier(name)
    is_number = column_type in ("integer", "float")
    has_value = f"isfinite({column}::DOUBLE)" if is_number else f"{column} IS NOT NULL"
    counts = format_sql("value_counts", column=column, has_value=has_value, where=selection.where)
    is_integral = "bool_and(value % 1 = 0)" if is_number else "false"
    sql = format_sql("summary", counts=counts, is_integral=is_integral)
    ((value_count, total, singleton_count, max_count, has_integers, commonest),) = (
        context.execute_with_pushdown(sql).fetchall()
    )
    min_side = min(max(_MIN_SIDE_FRACTION * total, _MIN_SIDE_BOUNDS[0]), _MIN_SIDE_BOUNDS[1])
    identifier, division = _format_identifier(context, name), None
    if is_number and value_count > (2 if has_integers else 1):
        sql = format_sql("balanced_threshold", counts=counts)
        ((threshold, below_count),) = context.execute_with_pushdown(sql).fetchall()
        is_uniform = max_count <= -(-total // value_count)
        is_id = column_type == "integer" and value_count > _MAX_SCALE_STEPS and is_uniform
        if not is_id and min(below_count, total - below_count) >= min_side:
            left, right = (f"{identifier} {operator} {threshold}" for operator in (">=", "<"))
            division = Division(left, right, total - below_count, below_count)
        return ColumnSummary(name, "numeric", total, value_count, division)
    if 2 <= value_count <= MAX_COMPARED_GROUPS and singleton_count <= value_count / 2:
        (left, left_count), (right, right_count) = commonest
        if not (is_number or column_type == "boolean"):
            left, right = quote_literal(left), quote_literal(right)
        if right_count >= min_side:
            conditions = f"{identifier} = {left}", f"{identifier} = {right}"
            division = Division(*conditions, left_count, right_count)
    return ColumnSummary(name, "categorical", total, value_count, division)


def _format_identifier(context: QueryContext, name: str) -> str:
    """Quote `name` only if it needs quotes, as a user would write it."""
    is_word = name.isascii() and name.isidentifier()
    is_reserved = context.fetch_scalar(format_sql("is_reserved", name=quote_literal(name.lower())))
    return name if is_word and not is_reserved else quote_identifier(name)
