"""Orders the versions of a label across copies of a store, without clocks or hashes of labels.

The hidden column `_revision` has a random ID for the write of a label, after the IDs of the
versions that it replaces. So one version descends from another exactly if it has the other's last
ID. Labels that were written or edited independently are not ordered, and a merge keeps both. The
IDs of a deleted label move to `cleared_labels`, and the feature's next label inherits them.

A label from release 0.2.0 has no revision, and takes the random name of its file, which only the
copies of that label share.
"""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from saeml_schema.database import connect
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.format.table_schemas import get_side_table_schema
from saeml_schema.read.parquet_reader import read_side_table, read_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.side_tables import is_in, write_side_table

REVISION_COLUMN = "_revision"
_ID_LENGTH = 8  # hexadecimal digits
_ID_PATTERN = "." * _ID_LENGTH
_CLEARED_TABLE = "cleared_labels"
_SAME_KEY_SQL = "l.sae = r.sae AND l.feature = r.feature AND l.source IS NOT DISTINCT FROM r.source"


def fill_revisions(table_name: str, rows: pa.Table, file: FileEntry) -> pa.Table:
    """Return the `rows` of `file`. If they are labels, give a revision to each that lacks one."""
    if table_name != "labels":
        return rows
    if REVISION_COLUMN not in rows.column_names:
        rows = rows.append_column(REVISION_COLUMN, pa.nulls(len(rows), pa.string()))
    if file.sha256.startswith(stem := Path(file.path).stem):  # it would confirm the old labels
        return rows
    revisions = rows[REVISION_COLUMN].cast(pa.string()).fill_null(stem[:_ID_LENGTH])
    return rows.set_column(rows.column_names.index(REVISION_COLUMN), REVISION_COLUMN, revisions)


def read_versioned_table(
    snapshot: Snapshot, name: str, saes: Collection[str] | None = None
) -> pa.Table:
    """Like `read_side_table`, with `fill_revisions`. For rows that will move to another file."""
    files = snapshot.manifest.get_table_files(name, saes).values()
    tables = [fill_revisions(name, read_table(snapshot, file), file) for file in files]
    empty_table = get_side_table_schema(name).empty_table()
    return pa.concat_tables([empty_table, *tables], promote_options="default")


def assign_label_revisions(base: Snapshot, rows: pa.Table) -> pa.Table:
    """Return `rows` with the revisions that follow those in `base`. An equal row keeps its own."""
    sae_names = rows["sae"].unique().to_pylist()
    stored_rows = read_versioned_table(base, "labels", sae_names)
    sql = f"""
        WITH replaced AS (
            SELECT l.index, string_agg(r.revision, '') AS revision,
                count(*) = 1
                    AND bool_and(r.label = l.label AND r.score IS NOT DISTINCT FROM l.score)
                    AS is_equal
            FROM l JOIN r ON {_SAME_KEY_SQL} GROUP BY l.index
        ), inherited AS (
            SELECT sae, feature, string_agg(revision, '') AS revision FROM cleared GROUP BY ALL
        )
        SELECT CASE WHEN is_equal THEN replaced.revision ELSE concat(
            array_to_string(list_sort(list_distinct(regexp_extract_all(
                concat(replaced.revision, inherited.revision), '{_ID_PATTERN}'))), ''),
            '{os.urandom(_ID_LENGTH // 2).hex()}')
        END FROM l LEFT JOIN replaced USING (index) LEFT JOIN inherited USING (sae, feature)
        ORDER BY index"""
    cleared_rows = read_side_table(base, _CLEARED_TABLE, sae_names)
    revisions = _query(sql, rows, stored_rows, cleared_rows).column(0)
    return rows.append_column(REVISION_COLUMN, revisions.cast(pa.string()))


def record_cleared_labels(directory: Path, base: Snapshot, pending: Snapshot) -> None:
    """Add to `cleared_labels` the IDs of the labels that `pending` lost without a replacement."""
    manifest = pending.manifest
    sae_names = [
        name
        for name in manifest.saes
        if (old_files := base.manifest.get_table_files("labels", [name]))
        and old_files != manifest.get_table_files("labels", [name])
    ]
    if not sae_names:
        return
    old_rows, rows = (read_versioned_table(side, "labels", sae_names) for side in (base, pending))
    cleared_rows = read_side_table(pending, _CLEARED_TABLE, sae_names)
    sql = f"""
        SELECT sae, feature, unnest(regexp_extract_all(revision, '{_ID_PATTERN}')) AS revision
        FROM l ANTI JOIN r ON {_SAME_KEY_SQL} UNION FROM cleared ORDER BY ALL"""
    new_rows = _query(sql, old_rows.filter(is_in(old_rows["sae"], sae_names)), rows, cleared_rows)
    if len(new_rows) > len(cleared_rows):
        write_side_table(directory, manifest, _CLEARED_TABLE, new_rows, sae_names)


def drop_superseded_labels(rows: pa.Table, other_rows: pa.Table) -> pa.Table:
    """Return the `rows` of which `other_rows` has no later version."""
    sql = f"""
        SELECT index FROM l ANTI JOIN r
        ON {_SAME_KEY_SQL} AND r.revision <> l.revision
            AND contains(r.revision, right(l.revision, {_ID_LENGTH}))
        ORDER BY index"""
    return rows.take(_query(sql, rows, other_rows)[0]) if len(rows) and len(other_rows) else rows


def _query(sql: str, left: pa.Table, right: pa.Table, cleared: pa.Table | None = None) -> pa.Table:
    """Run `sql` on `cleared`, and on tables `l` and `r` that gain `revision` and `index`."""
    with connect() as database:
        if cleared is not None:
            database.register("cleared", cleared)
        for name, rows in (("l", left), ("r", right)):
            has_revisions = REVISION_COLUMN in rows.column_names
            revisions = rows[REVISION_COLUMN] if has_revisions else pa.nulls(len(rows), pa.string())
            rows = rows.append_column("revision", revisions)
            database.register(name, rows.append_column("index", [np.arange(len(rows))]))
        return database.sql(sql).to_arrow_table()
