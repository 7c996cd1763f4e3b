"""Writes a DuckDB relation to a CSV, JSON or Parquet file."""

import uuid
from pathlib import Path

from duckdb import DuckDBPyRelation

from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import format_count, option, warn

# Matches text that a spreadsheet would evaluate (CSV injection), but not a signed number.
_FORMULA_PATTERN = r"^\s*([=@]\s*\S|[-+].*[^0-9.,\s])"


def write_rows(rows: DuckDBPyRelation, path: Path, file_format: str) -> None:
    """Write `rows`. The format `csv` prefixes formulas with an apostrophe; `raw-csv` does not."""
    # Columns are referenced by position (#1, #2, ...), since column names need not be unique.
    references = [f"#{index + 1}" for index in range(len(rows.columns))]
    columns = zip(references, rows.columns, map(str, rows.types), strict=True)
    if file_format == "parquet":
        rows.to_parquet(str(path), compression="zstd")
    elif file_format == "json":
        fields: dict[str, str] = {}
        for reference, name, dtype in columns:
            while name.lower() in map(str.lower, fields):
                name += "_1"
            fields[name] = f"{_replace_non_finite(reference, dtype)} AS {quote_identifier(name)}"
        sql = f"COPY json_rows TO {quote_literal(str(path))} (FORMAT json, ARRAY true)"
        rows.project(", ".join(fields.values())).query("json_rows", sql)
    elif file_format == "csv":
        if escaped_count := write_escaped_csv(rows, path):
            warn(
                f"Prefixed an apostrophe to {format_count(escaped_count, 'cell')} that a "
                "spreadsheet would run as a formula. To keep every cell as it is, set "
                f"{option('format')} to raw-csv, json or parquet."
            )
    else:
        rows.to_csv(str(path), header=True)


def write_escaped_csv(rows: DuckDBPyRelation, path: Path) -> int:
    """Write `rows` with formulas escaped, also in the header. Return the escaped cell count."""
    # A sequence counts the cells as they are written, so that the query runs only once.
    counter = f"escaped_cells_{uuid.uuid4().hex}"
    rows.query("csv_rows", f"CREATE TEMP SEQUENCE {counter} MINVALUE 0 START 0")
    select_items, header_count = [], 0
    for number, (name, dtype) in enumerate(zip(rows.columns, rows.types, strict=True), 1):
        column = f"#{number}"
        if str(dtype).startswith(("VARCHAR", "ENUM", "JSON")):
            text = f"{column}::VARCHAR"
            escaped = f"if(nextval('{counter}') >= 0, '''' || {text}, NULL)"
            column = f"if(regexp_matches({text}, '{_FORMULA_PATTERN}', 's'), {escaped}, {text})"
        if name.startswith(tuple("=@+-")):
            name, header_count = f"'{name}", header_count + 1
        select_items.append(f"{column} AS {quote_identifier(name)}")
    rows.project(", ".join(select_items)).to_csv(str(path), header=True)
    counter_rows = rows.query("csv_rows", f"SELECT nextval('{counter}')")
    assert counter_rows is not None  # None only for a statement without rows
    ((cell_count,),) = counter_rows.fetchall()
    return header_count + int(cell_count)


def _replace_non_finite(column: str, dtype: str) -> str:
    """Return an expression with NULL for NaN and infinity, which JSON cannot represent."""
    if dtype in ("FLOAT[]", "DOUBLE[]"):
        return f"[if(isfinite(x), x, NULL) FOR x IN {column}]"
    return f"if(isfinite({column}), {column}, NULL)" if dtype in ("FLOAT", "DOUBLE") else column
