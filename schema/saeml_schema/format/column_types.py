"""Type promotion for columns of `sentences` whose type differs between parts."""

from collections.abc import Iterable
from typing import cast

from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import ColumnType, PartColumnType

SQL_TYPES: dict[ColumnType, str] = {
    "null": "VARCHAR",
    "boolean": "BOOLEAN",
    "integer": "BIGINT",
    "float": "DOUBLE",
    "text": "VARCHAR",
    "json": "JSON",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
}


def find_common_type(column_types: Iterable[PartColumnType]) -> ColumnType:
    """Return the type that represents the values of all `column_types` without loss.

    A float cannot represent every big integer. So integers mixed with integral floats are promoted
    to "integer", and big integers mixed with fractional floats to "text".
    """
    types = set(column_types) - {"null"}
    if types and types <= {"integer", "big_integer", "whole_float", "float"}:
        if "float" in types:
            return "text" if "big_integer" in types else "float"
        return "float" if types == {"whole_float"} else "integer"
    if len(types) > 1:
        return "text"
    return cast(ColumnType, types.pop()) if types else "null"


def get_user_column_types(manifest: Manifest) -> dict[str, ColumnType]:
    """Return the type of each user-defined column. As in SQL, names are case-insensitive."""
    canonical_names: dict[str, str] = {}
    types: dict[str, set[PartColumnType]] = {}
    for _, columns in manifest.texts.stats.layouts:
        for name, column_type in columns.items():
            types.setdefault(canonical_names.setdefault(name.lower(), name), set()).add(column_type)
    return {name: find_common_type(part_types) for name, part_types in types.items()}
