"""Writes side tables: the small tables that accompany the activations, such as `labels`.

A table with an `sae` column is partitioned into one file per SAE, so that an update rewrites only
the affected SAEs' rows, and a partial pack can copy whole files.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.database import connect, quote_identifier
from saeml_schema.format.manifest import Manifest
from saeml_schema.write.parquet_writer import write_parquet


def write_side_table(
    directory: Path, manifest: Manifest, name: str, rows: pa.Table, partitions: Collection[str]
) -> None:
    """Replace the `partitions` of table `name` in `manifest` by new files that contain `rows`."""
    old_files = manifest.tables.pop(name, {})
    files = {sae: file for sae, file in old_files.items() if sae not in partitions}
    if "sae" in rows.column_names:
        for sae in pc.unique(rows["sae"]).to_pylist():
            files[sae] = write_parquet(directory, "tables", rows.filter(pc.field("sae") == sae))
    elif len(rows):
        files[""] = write_parquet(directory, "tables", rows)
    if files:
        manifest.tables[name] = files


def is_in(column: pa.ChunkedArray, values: Collection[str]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(list(values), pa.string()))


def anti_join(left: pa.Table, right: pa.Table, columns: list[str]) -> pa.Table:
    """Return the `left` rows with no match in `right` on `columns`, in order. NULL equals NULL."""
    if not (len(left) and len(right)):
        return left
    names = map(quote_identifier, columns)
    condition = " AND ".join(f"lhs.{name} IS NOT DISTINCT FROM rhs.{name}" for name in names)
    with connect() as database:
        database.register("lhs", left.select(columns).append_column("_row", [np.arange(len(left))]))
        database.register("rhs", right.select(columns))
        sql = f"SELECT _row FROM lhs ANTI JOIN rhs ON {condition} ORDER BY _row"
        return left.take(np.asarray(database.execute(sql).fetchnumpy()["_row"]))
