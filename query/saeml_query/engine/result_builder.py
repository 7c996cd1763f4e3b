"""Combines each SAE's rows into a `Result`, and adds the columns that all results share."""

from collections.abc import Callable
from typing import Any

from saeml_query.arguments import list_twin_names
from saeml_query.engine.groups import GroupKeys
from saeml_query.engine.query_context import QueryContext
from saeml_query.engine.selection import Selection
from saeml_query.render.in_memory_result import InMemoryResult
from saeml_query.render.result import HeatmapBuilder, Result
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import SaedbError, format_list
from saeml_schema.format.lineage import IS_MODEL_LABEL_SQL
from saeml_schema.format.manifest_schema import Sae

Rows = list[tuple[Any, ...]]


def build_result(
    selection: Selection,
    build_sql: Callable[[Sae], str | None],
    order: str,
    keys: GroupKeys | None = None,
    build_heatmap: HeatmapBuilder | None = None,
    drop_group_id: bool = True,
) -> Result:
    """Run the SQL from `build_sql(sae)`, which is None if the SAE has no selected sentence.

    Rows are sorted by `order` and limited, per `group_id` if `keys` is passed. Rows with a
    `feature` column gain its label and Neuronpedia link.
    """
    context, statement = selection.context, "CREATE TEMP TABLE result AS"
    for sae in selection.saes:
        with context.open_temp_scope():
            if not (sql := build_sql(sae)):
                continue
            names = context.cursor.sql(sql).columns
            names = [name for name in names if name != "group_id" or not drop_group_id]
            columns, joins = _build_select_list(selection, sae, names, keys)
            suffix = _build_order_and_limit(order, selection.limit, is_grouped=bool(keys))
            context.execute(
                f"{statement}\nSELECT {columns}\nFROM (\n{sql}\n) AS measure{joins}\n{suffix}"
            )
            statement = "INSERT INTO result"
    if statement.startswith("CREATE"):
        raise build_not_ingested_error(selection)
    result = wrap_result_table(context, build_heatmap)
    result.group_columns = result.columns[2 : 2 + len(keys.columns)] if keys else []
    return result


def wrap_result_table(context: QueryContext, build_heatmap: HeatmapBuilder | None = None) -> Result:
    cursor, sql = context.cursor, context.format_log()
    return Result(lambda convert: convert(cursor.table("result")), sql, build_heatmap)


def build_result_from_rows(
    selection: Selection,
    read_rows: Callable[[Sae], Rows | None],
    column_types: dict[str, str],
    build_heatmap: HeatmapBuilder | None = None,
) -> Result:
    """Like `build_result`, for a few sorted rows in memory. Any `feature` must be column 0."""
    context, rows, is_ingested = selection.context, [], False
    extras: dict[str, str] = {}
    for sae in selection.saes:
        with context.open_temp_scope():
            if (sae_rows := read_rows(sae)) is None:
                continue
            is_ingested = True
            extras, join = _build_feature_columns(selection, sae, "feature" in column_types)
            if extras and sae_rows:
                features = f"unnest({sorted({row[0] for row in sae_rows})}) AS _(feature)"
                sql = f"SELECT feature, {', '.join(extras.values())} FROM {features}{join}"
                extra_values = {row[0]: row[1:] for row in context.execute(sql).fetchall()}
                sae_rows = [row + extra_values[row[0]] for row in sae_rows]
        rows += [(sae.name, sae.layer, *row) for row in sae_rows]
    if not is_ingested:
        raise build_not_ingested_error(selection)
    types = {"sae": "VARCHAR", "layer": "INTEGER"} | column_types | dict.fromkeys(extras, "VARCHAR")
    context.log_comment("result: rows read outside SQL.")
    return InMemoryResult(context.cursor, types, rows, context.format_log(), build_heatmap)


def build_not_ingested_error(selection: Selection) -> SaedbError:
    names = format_list(sae.name for sae in selection.saes)
    return SaedbError(f"None of the selected sentences was ingested with {names}.")


def _build_select_list(
    selection: Selection, sae: Sae, names: list[str], keys: GroupKeys | None
) -> tuple[str, str]:
    """Return the result's SELECT list around the measure's columns `names`, and its joins."""
    extras, joins = _build_feature_columns(selection, sae, "feature" in names)
    reserved_names = {"sae", "layer", *names, *extras}
    columns = [f"{quote_literal(sae.name)} AS sae", f"{quote_literal(sae.layer)}::INTEGER AS layer"]
    if keys:
        joins += f" JOIN {keys.table} USING (group_id)"
        for index, name in enumerate(keys.columns):
            alias = f"input_{name}" if name.lower() in reserved_names else name
            columns.append(f"by_{index} AS {quote_identifier(alias)}")
    columns += [f"measure.{quote_identifier(name)}" for name in names]
    columns += [f"{expression} AS {name}" for name, expression in extras.items()]
    return ", ".join(columns), joins


def _build_order_and_limit(order: str, limit: int | None, is_grouped: bool) -> str:
    if not is_grouped:
        return f"ORDER BY {order}" + (f" LIMIT {limit}" if limit else "")
    # `measure.` is required because a user's grouping column may also be called group_id.
    qualify = f"QUALIFY row_number() OVER (PARTITION BY measure.group_id ORDER BY {order})"
    return (f"{qualify} <= {limit} " if limit else "") + f"ORDER BY measure.group_id, {order}"


def _build_feature_columns(
    selection: Selection, sae: Sae, has_feature: bool
) -> tuple[dict[str, str], str]:
    """Return the expressions of `label` and `neuronpedia`, where available, and their join."""
    columns, join = {}, ""
    if has_feature and "labels" in selection.context.manifest.tables:
        columns["label"] = "label"
        join = f" LEFT JOIN {build_labels_sql(selection.context, sae)} USING (feature)"
    if has_feature and any(selected.neuronpedia_id for selected in selection.saes):
        columns["neuronpedia"] = f"{quote_literal(build_neuronpedia_url(sae))}::VARCHAR || feature"
    return columns, join


def build_labels_sql(context: QueryContext, sae: Sae) -> str:
    """Select one (feature, label) per feature, from `sae` or an SAE with the same weights.

    Manual labels precede model-generated ones, then the SAE's own precede others, then the newest.
    """
    labels = context.select_side_table("labels", list_twin_names(context.manifest, sae))
    is_shared = f"sae <> {quote_literal(sae.name)}"
    return (
        f"(SELECT feature, arg_min(label, ({IS_MODEL_LABEL_SQL}, {is_shared}, age)) AS label\n"
        f"FROM (SELECT *, row_number() OVER () AS age FROM {labels})\nGROUP BY feature)"
    )


def attach_other_labels(context: QueryContext, sae: Sae, rows_sql: str) -> str:
    """Add `other_label`, the label of `other_feature` in `sae`, if the store has labels."""
    if "labels" not in context.manifest.tables:
        return rows_sql
    columns = "feature AS other_feature, label AS other_label"
    labels = f"(SELECT {columns} FROM {build_labels_sql(context, sae)})"
    return f"FROM ({rows_sql})\nLEFT JOIN {labels} USING (other_feature)"


def build_neuronpedia_url(sae: Sae) -> str | None:
    """Return the URL prefix to which a feature index is appended."""
    return f"https://neuronpedia.org/{sae.neuronpedia_id}/" if sae.neuronpedia_id else None
