"""Makes an ingest's inputs keep the column types of the store."""

from collections.abc import Mapping
from dataclasses import replace

from saeml_ingest.inputs.column_conversion import convert_rows
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.rows import Row
from saeml_ingest.inputs.type_registry import TypeRegistry, format_type_option
from saeml_schema.database import quote_identifier
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.column_values import RESERVED_COLUMNS
from saeml_schema.format.manifest_schema import ColumnType
from saeml_schema.read.snapshot import Snapshot


def read_fixed_types(snapshot: Snapshot, replaced_sources: list[str]) -> dict[str, ColumnType]:
    """Return the stored column types, except of columns that only `replaced_sources` have."""
    column_types = get_user_column_types(snapshot.manifest)
    if not (replaced_sources and column_types):
        return column_types
    counts_sql = ", ".join(f"count({quote_identifier(name)})" for name in column_types)
    sentences_sql = snapshot.views.select_sentences()
    sql = f"SELECT {counts_sql} FROM ({sentences_sql}) WHERE source NOT IN (SELECT unnest(?))"
    with snapshot.open_cursor() as cursor:
        (counts,) = cursor.execute(sql, [replaced_sources]).fetchall()
    pairs = zip(column_types.items(), counts, strict=True)
    return {name: dtype for (name, dtype), count in pairs if count}


def apply_stored_types(registry: TypeRegistry, column_types: dict[str, ColumnType]) -> None:
    """Raise if a requested type conflicts with a stored one. Any column may become text."""
    for name, dtype in column_types.items():
        if dtype != "null":
            input_name = name.lower().removeprefix("input_")  # `line` is stored as `input_line`
            registry.stored[input_name if input_name in RESERVED_COLUMNS else name.lower()] = dtype
            registry.stored[name.lower()] = dtype
    registry.retype_hint = (
        f"To convert it, ingest all the files that have it in one command, with "
        f"{option('replace', True)}."
    )
    for name, dtype in registry.requested.items():
        stored_dtype = registry.stored.get(name, dtype)
        if dtype not in (stored_dtype, "text") and {dtype, stored_dtype} != {"integer", "float"}:
            raise SaedbError(
                f"{format_type_option(name, dtype)} conflicts with the stored column, which is "
                f"{stored_dtype}. {registry.retype_hint}"
            )


def convert_constants(constants: Mapping[str, object], options: ReadOptions) -> dict[str, object]:
    """Convert the values of `set` to their columns' requested or stored types."""
    options = replace(options, text_column=None, turns=(), expected_columns=list(constants))
    (row,) = convert_rows(iter([Row(1, option("set"), dict(constants))]), options)
    return row.values
