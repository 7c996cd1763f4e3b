"""Parses SQL: its syntax tree, and the tables and equality predicates for predicate pushdown."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import duckdb

from saeml_schema.database import Connection
from saeml_schema.format.table_schemas import SQL_TABLE_NAMES

Node = dict[str, Any]
Predicates = dict[str, set[Any]]  # column -> the values that can match
Parameters = Sequence[object] | None

# These read DuckDB's catalog, or take a table name as a string, so they may access any table.
_INTROSPECTION = re.compile(r"information_schema|pg_\w+|duckdb_\w+|sqlite_\w+|pragma\w*|query\w*")
_IDENTIFIER = re.compile(rb'"?(\w+)')
_KEYWORD_OR_SYMBOL = re.compile(rb"\w+|.", re.S)
_PIVOT_KEYWORDS = ("pivot", "pivot_wider")
_PIVOT_CLAUSE_ENDS = {"using", "group", "order", "limit", "union", "except", "intersect", ";"}
_PUSHDOWN_TYPES = {"sentence": int, "feature": int, "layer": int, "sae": str}  # by column
_MAX_IN_LIST_SIZE = 1000


def parse_sql(cursor: Connection, sql: str) -> tuple[Node, list[Node]]:
    """Return DuckDB's JSON syntax tree and a list of all its nodes, children first.

    The tree's structure changes between DuckDB releases, so the dependency has an upper bound.
    """
    nodes: list[Node] = []

    def collect_node(node: Node) -> Node:
        nodes.append(node)
        return node

    tree_json = cursor.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0]
    return json.loads(tree_json, object_hook=collect_node), nodes


class _Token(NamedTuple):
    offset: int  # in UTF-8 bytes
    text: str  # a lowercase keyword or an operator's first character; empty for other tokens


def _tokenize(sql: str) -> list[_Token]:
    """Return the tokens of `sql` without its comments, followed by a semicolon at its end."""
    data, types, tokens = sql.encode(), duckdb.token_type, []
    for offset, token_type in duckdb.tokenize(sql):
        if token_type != types.comment:
            is_syntax = token_type in (types.keyword, types.operator)
            match = _KEYWORD_OR_SYMBOL.match(data, offset) if is_syntax else None
            tokens.append(_Token(offset, match[0].decode("latin-1").lower() if match else ""))
    return [*tokens, _Token(len(data), ";")]


def strip_terminator(statement: str) -> str:
    """Remove the final semicolons and what follows them, so that DuckDB can nest `statement`."""
    tokens = _tokenize(statement)
    while len(tokens) > 1 and tokens[-2].text == ";":
        tokens.pop()
    return statement.encode()[: tokens[-1].offset].decode() + "\n"  # ends a line comment


def add_pivot_values(cursor: Connection, sql: str) -> str:
    """Return a statement to parse instead of `sql`, in which every PIVOT lists its values.

    DuckDB expands a PIVOT without value lists to several statements, which have no syntax tree.
    This only inserts text, so the result's tree has every table and function that `sql` names.
    """
    try:
        if [item.type for item in cursor.extract_statements(sql)] != [duckdb.StatementType.MULTI]:
            return sql
    except duckdb.Error:
        return sql
    tokens, data, insertions = _tokenize(sql), sql.encode(), set()
    for index, token in enumerate(tokens):
        if token.text in _PIVOT_KEYWORDS:
            for start, stop in _find_unlisted_pivot_columns(tokens, index + 1):
                insertions |= {(start, b" ("), (stop, b"\n) IN (NULL) ")}
    for offset, text in sorted(insertions, reverse=True):
        data = data[:offset] + text + data[offset:]
    return data.decode()


def _find_unlisted_pivot_columns(tokens: list[_Token], first: int) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each ON expression without a value list, for the PIVOT at `first`."""
    depth, start, is_in_clause = 0, None, False
    for index in range(first, len(tokens)):
        offset, text = tokens[index]
        depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
        if depth > 0 or (depth == 0 and text in (")", "]", "}")):
            continue
        is_last = depth < 0 or text in _PIVOT_CLAUSE_ENDS
        if is_last or text == "on" or (text == "," and is_in_clause):
            if start is not None:
                yield start, offset
            if is_last and (is_in_clause or text != "using"):  # a join may have USING too
                return
            start, is_in_clause = (None, False) if is_last else (tokens[index + 1].offset, True)
        elif text == "in":
            start = None


def find_table_predicates(
    cursor: Connection, sql: str, parameters: Parameters = None
) -> dict[str, Predicates]:
    """Return each table that `sql` may use, with the predicates that are safe to push down."""
    try:
        tree, nodes = parse_sql(cursor, sql)
    except RecursionError:
        tree = {"error": True}
    if tree["error"]:  # only a SELECT can be serialized
        return {name: {} for name in _find_tables_by_token(sql)}
    if any(map(_may_access_any_table, nodes)):
        return {name: {} for name in SQL_TABLE_NAMES}
    by_node_id: dict[int, Predicates] = {}
    for node in nodes:
        where = node.get("where_clause")
        if node.get("type") == "SELECT_NODE" and where and not node["sample"]:
            tables, join_keys = _flatten_joins(node["from_table"])
            for table in tables:
                by_node_id[id(table)] = _extract_predicates(table, where, join_keys, parameters)
    by_table: dict[str, Predicates] = {}
    for table in [node for node in nodes if node.get("type") == "BASE_TABLE"]:
        if (name := table["table_name"].lower()) in SQL_TABLE_NAMES:
            # A table that is referenced twice needs the union of both references' rows.
            new = by_node_id.get(id(table), {})
            old = by_table.get(name, new)
            by_table[name] = {column: new[column] | old[column] for column in new if column in old}
    return by_table


def _find_tables_by_token(sql: str) -> set[str]:
    """Find table names with the SQL tokenizer, ignoring strings, comments and aliases."""
    data, word_types = sql.encode(), (duckdb.token_type.identifier, duckdb.token_type.keyword)
    tokens = [""]
    for offset, token_type in duckdb.tokenize(sql):
        match = _IDENTIFIER.match(data, offset) if token_type in word_types else None
        tokens.append(match[1].decode().lower() if match else "")
    words = {word for previous, word in pairwise(tokens) if previous != "as"}
    is_introspection = "show" in words or any(map(_INTROSPECTION.fullmatch, words))
    return set(SQL_TABLE_NAMES) if is_introspection else words.intersection(SQL_TABLE_NAMES)


def _may_access_any_table(node: Node) -> bool:
    match node.get("type"):
        case "SHOW_REF":
            return not node.get("query")
        case "TABLE_FUNCTION":
            names = [node["function"].get("function_name", "")]
        case "BASE_TABLE":
            names = node["qualified_name"]["path"]
        case _:
            return False
    return any(_INTROSPECTION.fullmatch(name.lower()) for name in names)


def _flatten_joins(source: Node) -> tuple[list[Node], list[set[str]]]:
    """Return a FROM clause's tables and each join's USING columns, if predicate pushdown is safe.

    Pushdown is safe for one table, and for inner and left joins of tables on shared columns.
    """
    if source.get("sample") or source.get("column_name_alias"):
        return [], []
    if source["type"] == "BASE_TABLE" and len(source["qualified_name"]["path"]) == 1:
        return [source], []
    if (
        source["type"] == "JOIN"
        and source["ref_type"] == "REGULAR"
        and source["join_type"] in ("INNER", "LEFT")
        and (keys := {name.lower() for name in source["using_columns"]})
    ):
        left, left_keys = _flatten_joins(source["left"])
        right, right_keys = _flatten_joins(source["right"])
        if left and right:
            return left + right, [keys, *left_keys, *right_keys]
    return [], []


def _extract_predicates(
    table: Node, where: Node, join_keys: list[set[str]], parameters: Parameters
) -> Predicates:
    """Return the `=` and `IN` predicates on `table` among the conjuncts of `where`.

    An unqualified name is attributed to `table`. If `table` has that column, no other meaning would
    be unambiguous. Otherwise the view of `table` ignores the predicate.
    """
    predicates: Predicates = {}
    alias = (table["alias"] or table["table_name"]).lower()
    # A USING column that only some joins list may refer to tables other than `table`.
    partial_keys = set.union(*join_keys) - set.intersection(*join_keys) if join_keys else set()
    for conjunct in _split_conjuncts(where):
        if conjunct["type"] == "COMPARE_EQUAL":
            sides = conjunct["left"], conjunct["right"]
            column, *operands = sorted(sides, key=lambda side: side["type"] != "COLUMN_REF")
        elif conjunct["type"] == "COMPARE_IN" and len(conjunct["children"]) <= _MAX_IN_LIST_SIZE:
            column, *operands = conjunct["children"]
        else:
            continue
        *qualifiers, name = map(str.lower, column.get("column_names", [""]))
        values = [_evaluate_constant(operand, parameters) for operand in operands]
        is_applicable = qualifiers == [alias] or not (qualifiers or name in partial_keys)
        if is_applicable and all(type(value) is _PUSHDOWN_TYPES.get(name) for value in values):
            predicates[name] = set(values)
    return predicates


def _split_conjuncts(condition: Node) -> list[Node]:
    if condition["type"] != "CONJUNCTION_AND":
        return [condition]
    return [conjunct for child in condition["children"] for conjunct in _split_conjuncts(child)]


def _evaluate_constant(node: Node, parameters: Parameters) -> object:
    """Return the value of a bound parameter or of an integer or string literal, or else None."""
    value: object = None
    if node["type"] == "VALUE_PARAMETER" and isinstance(parameters, Sequence):
        by_number = {str(number): argument for number, argument in enumerate(parameters, 1)}
        value = by_number.get(node["identifier"])
    elif node["type"] == "VALUE_CONSTANT" and (literal := node.get("literal")):
        if literal["kind"] == "STRING":
            value = literal["text"]
        elif literal["kind"] == "INTEGER" and literal["text"].isdigit():
            value = int(literal["text"])
    return None if isinstance(value, int) and not 0 <= value < 2**53 else value  # as in `Count`
