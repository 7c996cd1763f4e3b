"""A sandbox for untrusted SQL, which may not modify the store, open other files or use the network.

Two guards are needed. DuckDB's settings confine SQL to the store's directory, but allow writes
there, even from a SELECT: through a COPY in a WITH clause, or a table function such as
`enable_logging`. So the SQL must also pass the allowlist in `check_read_only_select`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from saeml_schema.database import Connection, get_duckdb_safe_directory, quote_literal
from saeml_schema.errors import SaedbError, format_list
from saeml_schema.read.snapshot import Snapshot, is_url
from saeml_schema.read.sql_parser import add_pivot_values, parse_sql

_READ_ONLY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "repeat", "unnest")
_SANDBOX_SETTINGS = """
    SET GLOBAL max_temp_directory_size = '8GB';
    SET GLOBAL autoinstall_known_extensions = false;
    SET GLOBAL autoload_known_extensions = false;
    SET GLOBAL allow_community_extensions = false;
    SET GLOBAL enable_external_access = false;
    SET GLOBAL lock_configuration = true"""


class _SqlSyntaxError(SaedbError):
    """DuckDB's parser rejected the SQL."""


class SandboxedSnapshot(Snapshot):
    """A snapshot whose database can open only the store's files and its temporary directory."""

    _is_pinned = False

    @contextmanager
    def pin(self) -> Iterator[None]:
        """Make a read of a deleted file raise, instead of retrying on a later commit."""
        was_pinned, self._is_pinned = self._is_pinned, True
        try:
            yield
        finally:
            self._is_pinned = was_pinned

    def is_stale(self) -> bool:
        return not self._is_pinned and super().is_stale()

    def _connect(self) -> Connection:
        database, root = super()._connect(), str(self.root)
        prefix = "saedb://" if is_url(root) else f"{get_duckdb_safe_directory(root)}/"
        database.execute(f"SET GLOBAL allowed_directories = [{quote_literal(prefix)}]")
        database.execute(_SANDBOX_SETTINGS)
        return database


def check_read_only_select(snapshot: Snapshot, sql: str) -> None:
    """Raise `SaedbError` unless `sql` is a single read-only SELECT."""
    if "\0" in sql:
        raise SaedbError("SQL cannot contain a NUL character.")
    try:
        with snapshot.open_cursor() as cursor:
            tree, nodes = parse_sql(cursor, add_pivot_values(cursor, sql))
    except RecursionError:
        raise SaedbError("This SQL is nested too deeply.") from None
    for node in nodes:
        node_type = str(node.get("type"))
        if node_type.endswith("_NODE") and node_type not in _READ_ONLY_NODES:
            raise SaedbError(f"Only read-only SQL is allowed here, got {node_type.split('_')[0]}.")
        if str(node.get("function_name")).lower() == "json_serialize_plan":
            raise SaedbError("json_serialize_plan is not allowed here, since it takes nested SQL.")
        if node_type == "TABLE_FUNCTION":
            name = str(node["function"].get("function_name")).lower()
            if name not in _TABLE_FUNCTIONS:
                raise SaedbError(
                    f"{name} is not allowed here, where SQL may read only the store's tables. "
                    f"Allowed table functions: {format_list(_TABLE_FUNCTIONS)}."
                )
    if tree["error"] and tree["error_type"] == "parser":
        raise _SqlSyntaxError(f"This is not valid SQL: {tree['error_message']}")
    if tree["error"] or len(tree["statements"]) != 1:
        limit = "Only one SELECT is allowed here"
        if "pivot" in sql.lower():
            limit += ", and the values of a PIVOT cannot come from a subquery"
        raise SaedbError(f"{limit}. For other SQL, use: saedb sql")


def check_read_only_condition(snapshot: Snapshot, option_name: str, condition: str) -> None:
    """Raise `SaedbError` unless `condition` is a read-only SQL expression."""
    try:
        # Both statements parse only if the parentheses in `condition` are balanced. Unbalanced
        # parentheses could inject SQL into the enclosing query.
        check_read_only_select(snapshot, f"SELECT 1 WHERE {condition}")
        check_read_only_select(snapshot, f"SELECT 1 WHERE ({condition}\n)")
    except SaedbError as error:
        hint = " Strings need 'single quotes'." if isinstance(error, _SqlSyntaxError) else ""
        raise SaedbError(f"{option_name}: {str(error).rstrip('.')}.{hint}") from None
