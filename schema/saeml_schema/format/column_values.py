"""Infers column types from Python values, and converts between those values and Arrow columns."""

import datetime
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from saeml_schema.format.column_types import SQL_TYPES, find_common_type
from saeml_schema.format.manifest_schema import ColumnType, PartColumnType
from saeml_schema.format.table_schemas import KEY_COLUMN, SENTENCE_COLUMNS, to_arrow_type

ARROW_TYPES: dict[ColumnType, pa.DataType] = {
    name: pa.null() if name == "null" else to_arrow_type(SQL_TYPES[name]) for name in SQL_TYPES
}
RESERVED_COLUMNS = {*SENTENCE_COLUMNS, KEY_COLUMN}
MAX_EXACT_INT = 2**53  # float64 represents every integer up to this magnitude
# Cells that are NULL in a column that is not text: the markers of R, pandas, SQL and Excel.
MISSING_VALUES = frozenset(
    r"""na n/a n.a. nan -nan nat null none nil missing <na> \n - -- – — . ?
    #n/a #na #div/0! #value! #ref! #name? #num! #null!""".split()  # noqa: SIM905
) | {""}
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+")


class JsonString(str):
    """A string that is already serialized JSON."""


def infer_value_type(value: object) -> ColumnType:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int():
            return "integer" if -(2**63) <= value < 2**63 else "text"
        case Decimal() if value.is_finite() and (
            value.same_quantum(1) or abs(value) > MAX_EXACT_INT
        ):  # an ID, which a float would round
            return infer_value_type(int(value)) if value == value.to_integral() else "text"
        case float() | Decimal():
            return "float"
        case JsonString() | dict() | list() | tuple():
            return "json"
        case datetime.datetime():
            return "text" if value.tzinfo else "timestamp"
        case datetime.date():
            return "date"
    return "text"


def to_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | dict | list | tuple):
        return _encode_json(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _to_serializable(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else to_text(value)


# `json.dumps` would build an encoder for each call.
_encode_json = json.JSONEncoder(ensure_ascii=False, default=_to_serializable).encode


def strip_zero_fraction(text: str) -> str:
    """Normalize `1.0` to `1`, since programs export the same integer in either form."""
    match = text.endswith("0") and _INTEGRAL_FLOAT.fullmatch(text)
    return match[1] if match else text


def to_arrow_column(values: Sequence[Any]) -> pa.Array:
    dtype = find_common_type(map(infer_value_type, values))
    integers = (value for value in values if infer_value_type(value) == "integer")
    if dtype == "float" and any(abs(integer) > MAX_EXACT_INT for integer in integers):
        dtype = "text"  # float64 would lose precision
    if dtype in ("text", "json"):
        values = [to_text(value) for value in values]
    elif dtype in ("float", "integer"):
        convert = float if dtype == "float" else int
        values = [None if value is None else convert(value) for value in values]
    return pa.array(values, ARROW_TYPES[dtype])


def from_arrow_column(column: pa.ChunkedArray) -> list[Any]:
    if column.type == pa.json_():
        return [None if value is None else JsonString(value) for value in column.to_pylist()]
    return list(column.to_pylist())


def infer_user_column_types(table: pa.Table) -> dict[str, PartColumnType]:
    names = [name for name in table.column_names if name not in RESERVED_COLUMNS]
    return {name: _infer_part_column_type(table[name]) for name in names}


def _infer_part_column_type(column: pa.ChunkedArray) -> PartColumnType:
    dtype = next((name for name in ARROW_TYPES if ARROW_TYPES[name] == column.type), None)
    if dtype in ("integer", "float"):
        values = column.drop_null().to_numpy()
        if dtype == "integer" and ((values > MAX_EXACT_INT) | (values < -MAX_EXACT_INT)).any():
            return "big_integer"
        if dtype == "float" and ((values == np.trunc(values)) & (np.abs(values) < 2.0**63)).all():
            return "whole_float"
    return dtype or "null"
