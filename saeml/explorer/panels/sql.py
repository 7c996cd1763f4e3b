"""The panels of the SQL console."""

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext
from saeml.explorer.panels.table import render_table

_ROWS_PER_PAGE = 200


@register_panel
def render_table_schemas(context: RequestContext) -> str:
    return context.render_panel("table_schemas", tables=context.store.tables())


@register_panel
def render_sql_result(context: RequestContext) -> str:
    result = context.call(context.store.sql, query=context.params.get("q", ""))
    # Passed as a function, so that the first rows do not wait for the count of all.
    return render_table(
        context,
        lambda _: result,
        None,
        "No rows.",
        page_size=_ROWS_PER_PAGE,
        template="sql_result",
        has_shortcuts=True,
    )
