"""Runs user-supplied SQL on the store's tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
from duckdb import DuckDBPyRelation

from saeml_query.engine.text_columns import explain_text_column
from saeml_query.render.result import Result
from saeml_schema.database import Connection
from saeml_schema.errors import SaedbError, cli_or_python, format_error, format_list, warn
from saeml_schema.format.table_schemas import SQL_TABLE_NAMES
from saeml_schema.read.predicate_pushdown import open_query_cursor
from saeml_schema.read.snapshot import Snapshot, retry_on_stale_snapshot
from saeml_schema.read.sql_parser import add_pivot_values, parse_sql, strip_terminator


def run_sql(snapshot: Snapshot, query: str, parameters: Sequence[Any] | None = None) -> Result:
    """Run `query`. A final SELECT is evaluated lazily, when its rows are fetched."""
    if isinstance(parameters, Sequence):
        parameters = [value.tolist() if hasattr(value, "tolist") else value for value in parameters]
    cursor = snapshot.open_cursor()
    with translate_duckdb_errors():
        statements = cursor.extract_statements(query)
    if not statements:
        raise SaedbError("The SQL is empty.")
    setup_statements = [statement.query for statement in statements[:-1]]
    last_statement = strip_terminator(statements[-1].query)
    is_select = statements[-1].type == duckdb.StatementType.SELECT or (
        statements[-1].type == duckdb.StatementType.MULTI
        and not parse_sql(cursor, add_pivot_values(cursor, last_statement))[0]["error"]
    )
    cursors: dict[Snapshot, Connection] = {}

    def build_relation(current: Snapshot) -> DuckDBPyRelation | None:
        if is_select and not setup_statements:
            if current not in cursors:
                cursors[current] = open_query_cursor(current, last_statement, parameters)
        else:
            current.create_views_for_query(query)
            if current not in cursors:
                cursors[current] = current.open_cursor()
                for statement in setup_statements:
                    cursors[current].execute(statement)
        return cursors[current].sql(last_statement, params=parameters)

    def fetch(convert: Callable[[Any], Any]) -> Any:
        with translate_duckdb_errors(snapshot, query):
            return retry_on_stale_snapshot(snapshot, lambda latest: convert(build_relation(latest)))

    if is_select:
        fetch(lambda rows: rows.columns)  # bind now, so that an invalid query raises here
        return Result(fetch, query)
    # Other statements have side effects, and must run exactly once.
    existing_tables = _list_user_tables(cursor)
    table = fetch(lambda rows: None if rows is None else rows.to_arrow_table())
    if new_tables := _list_user_tables(cursor) - existing_tables:
        hint = cli_or_python(
            "run the SELECT with --output FILE.parquet", "call .save(FILE) on the SELECT"
        )
        warn(
            f"{format_list(sorted(new_tables))} is not persisted: SQL cannot modify a store, so it "
            f"is dropped when the store is closed or refreshed. To keep the rows, {hint}."
        )
    relation = cursor.sql("SELECT true AS done") if table is None else cursor.from_arrow(table)
    return Result(lambda convert: convert(relation), query)


def _list_user_tables(cursor: Connection) -> set[str]:
    sql = "SELECT table_name FROM information_schema.tables WHERE table_catalog = 'memory'"
    return {name for (name,) in cursor.execute(sql).fetchall()} - set(SQL_TABLE_NAMES)


@contextmanager
def translate_duckdb_errors(snapshot: Snapshot | None = None, sql: str = "") -> Iterator[None]:
    """Re-raise a DuckDB error as a one-line `SaedbError`. `snapshot` explains a type error."""
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error as error:
        hints = [line for line in str(error).splitlines() if line.startswith("Candidate bindings")]
        if isinstance(error, duckdb.CatalogException) and "Table with name" in str(error):
            hints = [f"Tables: {format_list(SQL_TABLE_NAMES)}."]
        message = " ".join([format_error(error), *hints[:1]])
        raise SaedbError(
            explain_text_column(snapshot, error, sql, message) if snapshot else message
        ) from None
