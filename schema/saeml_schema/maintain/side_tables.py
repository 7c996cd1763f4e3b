"""Filters and merges side tables for pack, push, pull and merge.

Tables are recognized by their columns, so a table that a later release added is handled too.
"""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from saeml_schema.format.lineage import Lineage, get_lineage
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.format.table_schemas import SIDE_TABLES, get_side_table_schema
from saeml_schema.read.parquet_reader import read_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.erasure_source_records import erase_source_records, read_settings
from saeml_schema.write.label_revisions import drop_superseded_labels, fill_revisions
from saeml_schema.write.side_tables import anti_join, is_in, write_side_table
from saeml_schema.write.transaction import Transaction

_ERASABLE = (Lineage.QUERY, Lineage.EVIDENCE)  # a copy of a row may have lost these


def filter_side_tables(directory: Path, snapshot: Snapshot, subset: Manifest) -> None:
    """Partition the format 1 tables of `subset` by SAE, and keep only the rows of its SAEs."""
    for name in [name for name, files in subset.tables.items() if "" in files]:
        if "sae" in (rows := read_table(snapshot, file := subset.tables[name][""])).column_names:
            rows = fill_revisions(name, rows, file).filter(is_in(rows["sae"], subset.saes))
            write_side_table(directory, subset, name, rows, [""])


def merge_side_tables(transaction: Transaction, source: Snapshot) -> set[str]:
    """Append the rows of `source`. Return the tables with conflicts, in which the target wins."""
    conflicts = set()
    transaction.manifest.is_purged &= source.manifest.is_purged
    for name, files in source.manifest.tables.items():
        for sae, file in files.items():
            target_files = transaction.manifest.get_table_files(name, [sae] if sae else None)
            target_rows = _read_files(transaction.pending, name, target_files.values())
            source_rows = _read_files(source, name, [file])
            target_count = len(target_rows)
            rows = pa.concat_tables([target_rows, source_rows], promote_options="permissive")
            target_rows, source_rows = rows[:target_count], rows[target_count:]
            if name == "labels":
                target_rows = drop_superseded_labels(target_rows, source_rows)
                source_rows = drop_superseded_labels(source_rows, target_rows)
            columns = [key for key in rows.column_names if get_lineage(name, key) not in _ERASABLE]
            changed_rows = anti_join(source_rows, target_rows, columns)
            new_rows = anti_join(changed_rows, target_rows, _get_merge_key(name, rows.column_names))
            if len(new_rows) < len(changed_rows) and name in ("outcomes", "feature_sets"):
                conflicts.add(name)
            if len(new_rows) or len(target_rows) < target_count:
                merged_rows = pa.concat_tables([target_rows, new_rows])
                transaction.overwrite_rows(name, merged_rows, target_files)
    # A shared sentence keeps the target's key, which may leave the source's record unused.
    names = {name for name, _ in read_settings(source)}
    erase_source_records(transaction.staging_directory, transaction.pending, (), names)
    return conflicts


def _get_merge_key(name: str, columns: list[str]) -> list[str]:
    """Return the columns in which a source row must differ from every target row to be added."""
    if name == "labels":  # a feature can have several labels
        return [*SIDE_TABLES[name].key_columns, "label"]
    if name in SIDE_TABLES:  # a set's features of another SAE are not a conflict
        return [column for column in columns if column in ("sae", *SIDE_TABLES[name].key_columns)]
    return columns


def _read_files(snapshot: Snapshot, name: str, files: Iterable[FileEntry]) -> pa.Table:
    empty_table = get_side_table_schema(name).empty_table() if name in SIDE_TABLES else pa.table({})
    tables = [fill_revisions(name, read_table(snapshot, file), file) for file in files]
    return pa.concat_tables([empty_table, *tables], promote_options="default")
