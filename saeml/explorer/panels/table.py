"""The table component, which gives every list a total, pages, sorting and a CSV download.

A table's state is in the panel's parameters, which the browser adds for the table's slot:
`table_page`, `table_sort` (`asc:COLUMN` or `desc:COLUMN`) and `table_output` (`total` or `csv`).
"""

import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from saeml.explorer.panels.request_context import RequestContext, Row
from saeml_query.render.result import Result
from saeml_schema.database import quote_identifier

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

LimitedQuery = Callable[[int], Result]  # takes a row limit, or 0 for all rows
_MAX_PAGE_NUMBER = 10**9  # keeps SQL's OFFSET from overflowing


class SortOrder(NamedTuple):
    direction: str  # "asc" or "desc"; any other value keeps the query's order
    column: str


class TablePage(NamedTuple):
    rows: list[Row]
    column_names: dict[str, str]  # by key in `rows`; a repeated name gets a unique key
    number: int  # one-based
    size: int
    has_next: bool
    total: int | None  # None if a second request counts the rows
    order: SortOrder

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size


def render_table(
    context: RequestContext,
    rows: Result | list[Row] | LimitedQuery,
    columns: str | Sequence[str] | None,
    empty_message: str,
    *,
    bar: str | None = None,
    page_size: int = 10,
    extend_page: Callable[[list[Row]], list[Row]] | None = None,
    count_rows: Callable[[], int] | None = None,
    template: str = "table",
    **variables: object,
) -> str:
    """Render the requested page of `rows`, or else their total or their CSV link.

    Args:
        rows: The complete list. A function is run only as far as the requested page, and its total
            is counted in a second request.
        columns: The visible columns, as a sequence or space-separated. None shows them all.
        bar: The column that is also drawn as a bar chart.
        extend_page: Adds keys to the visible rows. They are not sortable, and not in the CSV.
        count_rows: Returns the total of a function, faster than `len(rows(0))`.
        template: A template in panels/ that extends table.html, and receives `variables`.
    """
    if isinstance(rows, list):
        rows = _convert_to_result(rows)
    query: LimitedQuery = rows if callable(rows) else lambda _: rows
    if output := context.params.get("table_output"):
        if output == "csv":
            variables = {"file_name": _save_csv(context, query(0))}
        else:
            variables = {"total": count_rows() if count_rows else len(query(0))}
        context.snippets.clear()  # the enclosing panel shows them
        return context.render_panel("table_output", **variables)

    direction, _, sort_column = context.params.get("table_sort", "").partition(":")
    order = SortOrder(direction, sort_column)
    number = min(max(context.parse_int("table_page", 1), 1), _MAX_PAGE_NUMBER)
    result = query(0 if sort_column else number * page_size + 1)
    page = _read_page(result, order, number, page_size, is_total_deferred=callable(rows))
    if columns is None:
        columns = list(page.column_names)
    return context.render_panel(
        template,
        page=page,
        rows=extend_page(page.rows) if extend_page and page.rows else page.rows,
        columns=columns.split() if isinstance(columns, str) else columns,
        bar_column=bar,
        empty_message=empty_message,
        **variables,
    )


def _convert_to_result(rows: list[Row]) -> Result:
    import pyarrow as pa

    return Result.of(pa.Table.from_pylist(rows) if rows else pa.table({"row": pa.nulls(0)}))


def _make_unique_keys(names: list[str]) -> dict[str, str]:
    """Map a unique key to each name. The second occurrence of `name` has the key `name#2`."""
    counts, names_by_key = Counter[str](), {}
    for name in names:
        counts[name] += 1
        names_by_key[name if counts[name] == 1 else f"{name}#{counts[name]}"] = name
    return names_by_key


def _read_page(
    result: Result, order: SortOrder, number: int, size: int, *, is_total_deferred: bool
) -> TablePage:
    """Read page `number`, or the last page if there are fewer."""
    names, offset = _make_unique_keys(result.columns), (number - 1) * size

    def fetch_rows(relation: "DuckDBPyRelation") -> list[Row]:
        if order.direction in ("asc", "desc") and order.column in names:
            # Ties keep the query's order, so that no row is on two pages.
            key = f"#{list(names).index(order.column) + 1} {order.direction} NULLS LAST"
            relation = relation.project("*, row_number() OVER ()")
            relation = relation.order(f"{key}, #{len(names) + 1}")
        values = relation.limit(size + 1, offset).fetchall()
        return [dict(zip(names, row, strict=False)) for row in values]

    rows = result.using(fetch_rows)
    if number > 1 and not rows:
        last_number = min(max(-(-len(result) // size), 1), number - 1)
        return _read_page(result, order, last_number, size, is_total_deferred=False)
    if has_next := len(rows) > size:
        total = None if is_total_deferred else len(result)
    else:
        total = offset + len(rows)
    return TablePage(rows[:size], names, number, size, has_next, total, order)


def _save_csv(context: RequestContext, result: Result) -> str:
    """Export on a second connection, because a sandboxed one cannot write. Return the file name."""
    names, dtypes = result.using(lambda relation: (relation.columns, relation.types))
    # The values are transferred as text, because Arrow has no lossless type for some (UHUGEINT).
    as_text = ", ".join(f"#{index + 1}::VARCHAR AS c{index}" for index in range(len(names)))
    table = result.using(lambda relation: relation.project(as_text).to_arrow_table())
    as_typed = ", ".join(
        f"c{index}::{dtype} AS {quote_identifier(name)}"
        for index, (name, dtype) in enumerate(zip(names, dtypes, strict=True))
    )
    path = context.download_directory / str(uuid.uuid4())
    Result.of(table, f"SELECT {as_typed} FROM rows").save(path, "csv")
    return path.name
