"""Cascades a deletion to the side tables, by the `Lineage` of each column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.format.id_ranges import filter_ids_in_part
from saeml_schema.format.lineage import (
    EVIDENCE_DIGEST_LENGTH,
    MODEL_LABEL_PREFIX,
    SIDE_TABLE_LINEAGE,
    Lineage,
    compute_text_digest,
    get_lineage,
    parse_group_key,
)
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.read.parquet_reader import open_parquet, read_side_table, read_table
from saeml_schema.read.shard_reader import iter_sorted_blocks
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import erasure_queries as queries
from saeml_schema.write.erasure_text_loss import (
    TextLoss,
    iter_sentence_tables,
    list_source_names,
    normalize_column,
)
from saeml_schema.write.side_tables import anti_join, is_in, write_side_table

# Takes a table's name, the rows of one of its files, and the name of a column.
Transform = Callable[[str, pa.Table, str], pa.Table]
_WITHOUT_USER_DATA = (Lineage.INDEPENDENT, Lineage.SAE)


class SideTableEditor:
    """Rewrites the side-table files of `pending` that have a column of some lineage."""

    def __init__(self, directory: Path, pending: Snapshot) -> None:
        self._directory, self._pending = directory, pending
        self.deleted_counts = Counter[str]()  # by table name

    def iter_columns(self, lineage: Lineage) -> Iterator[tuple[str, pa.Table, str]]:
        """Yield the arguments that `transform_rows` would pass."""
        for table_name, _, file, columns in self._find_files(lineage):
            rows = read_table(self._pending, file)
            yield from ((table_name, rows, column) for column in columns)

    def collect_values(self, lineage: Lineage) -> set[str]:
        arrays = (rows[column] for _, rows, column in self.iter_columns(lineage))
        return {value for array in arrays for value in array.drop_null().unique().to_pylist()}

    def transform_rows(self, lineage: Lineage, transform: Transform) -> None:
        for table_name, partition, file, columns in self._find_files(lineage):
            rows = old_rows = read_table(self._pending, file)
            for column in columns:
                rows = transform(table_name, rows, column)
            if rows is not old_rows and not rows.equals(old_rows):
                manifest = self._pending.manifest
                write_side_table(self._directory, manifest, table_name, rows, [partition])
                self.deleted_counts[table_name] += len(old_rows) - len(rows)

    def delete_rows(self, lineage: Lineage, values: Collection[str]) -> None:
        if values:
            self.transform_rows(
                lineage, lambda _, rows, name: rows.filter(pc.invert(is_in(rows[name], values)))
            )

    def keep_rows(self, lineage: Lineage, values: Collection[str]) -> None:
        self.transform_rows(lineage, lambda _, rows, name: rows.filter(is_in(rows[name], values)))

    def clear_values(self, lineage: Lineage, values: Collection[str]) -> None:
        def clear(_: str, rows: pa.Table, name: str) -> pa.Table:
            return _set_column(rows, name, pc.if_else(is_in(rows[name], values), None, rows[name]))

        if values:
            self.transform_rows(lineage, clear)

    def _find_files(self, lineage: Lineage) -> list[tuple[str, str, FileEntry, list[str]]]:
        """List the table name, partition, file and columns of each file that has `lineage`."""
        matches = []
        for table_name, files in self._pending.manifest.tables.items():
            if _may_have_lineage(table_name, lineage):
                for partition, file in files.items():
                    with open_parquet(self._pending, file) as parquet:
                        names = parquet.schema_arrow.names
                    if names := [key for key in names if get_lineage(table_name, key) is lineage]:
                        matches.append((table_name, partition, file, names))
        return matches


class Cascade(SideTableEditor):
    """The steps that bring the side tables of `pending` in line with what it lost since `base`."""

    def __init__(self, directory: Path, base: Snapshot, pending: Snapshot, loss: TextLoss) -> None:
        super().__init__(directory, pending)
        self._base, self._loss = base, loss

    def delete_rows_of_texts(self) -> None:
        digests = self.collect_values(Lineage.TEXT_DIGEST)
        self.delete_rows(Lineage.TEXT_DIGEST, self._find_deleted_digests(digests))
        if names := self.collect_values(Lineage.SOURCE_NAME):
            names &= list_source_names(self._base, self._loss.deleted_ids)
            self.clear_values(Lineage.SOURCE_NAME, names - list_source_names(self._pending))

    def delete_model_labels(self, checks_all_evidence: bool) -> None:
        """Delete the labels written from a deleted text, or from any text that is not stored."""
        evidence = self.collect_values(Lineage.EVIDENCE)
        digests = {digest for value in evidence for digest in value.split()}
        if checks_all_evidence:
            digests -= find_text_digests(self._pending, None, digests)
        else:
            digests = self._find_deleted_digests(digests)
        lost_evidence = [value for value in evidence if not digests.isdisjoint(value.split())]
        self.delete_rows(Lineage.EVIDENCE, lost_evidence)
        if len(self._loss.deleted_ids):
            self.transform_rows(Lineage.USER, self._filter_labels_without_evidence)

    def update_copied_cells(self) -> None:
        """Give the copies of changed cells their new values, and clear what those cells implied."""

        def clear_results(_: str, rows: pa.Table, name: str) -> pa.Table:
            is_changed = np.isin(np.arange(len(rows)), [*self._find_new_copies(rows, "answer")])
            return _set_column(rows, name, pc.if_else(is_changed, None, rows[name]))

        def update_copies(_: str, rows: pa.Table, name: str) -> pa.Table:
            if not (new_values := self._find_new_copies(rows, name)):
                return rows
            values = (new_values.get(*entry) for entry in enumerate(rows[name].to_pylist()))
            return _set_column(rows, name, pa.array(values, rows[name].type))

        self.transform_rows(Lineage.ANSWER, clear_results)  # while the copies have the old answers
        self.transform_rows(Lineage.CELL, update_copies)

    def delete_unused_label_sources(self, *, checks_all: bool) -> None:
        """Without `checks_all`, check only the sources that lost a label since the base."""
        if not (sources := self.collect_values(Lineage.LABEL_SOURCE)):
            return
        if not checks_all:
            tables = iter_lost_rows(self._base, self._pending)
            columns = (rows["source"] for name, rows in tables if name == "labels")
            sources &= {source for column in columns for source in column.unique().to_pylist()}
        for file in self._pending.manifest.get_table_files("labels").values():
            if sources:
                column = read_table(self._pending, file, ["source"])["source"]
                sources.difference_update(column.unique().to_pylist())
        self.delete_rows(Lineage.LABEL_SOURCE, sources)

    def rename_groups(self, has_unknown_loss: bool) -> int:
        """Rename each set `NAME/VALUE` of a deleted value to `NAME/#N`. Return their number."""
        groups = {key: parse_group_key(key) for key in self.collect_values(Lineage.GROUP_KEY)}
        lost_values = queries.find_deleted_values(
            {value for _, values in groups.values() for value in values},
            None if has_unknown_loss else queries.iter_lost_values(self._base, self._loss),
            queries.iter_stored_values(self._pending),
        )
        if not lost_values:
            return 0
        used_names = set(read_side_table(self._pending, "feature_sets")["name"].to_pylist())
        new_names, numbers = {}, count(1)
        for key, (parent_name, values) in sorted(groups.items()):
            if lost_values.intersection(values):
                candidates = (f"{parent_name}/#{number}" for number in numbers)
                new_names[key] = next(name for name in candidates if name not in used_names)

        def rename_sets(_: str, rows: pa.Table, name: str) -> pa.Table:
            names = map(new_names.get, rows[name].to_pylist(), rows["name"].to_pylist())
            return _set_column(rows, "name", pa.array(names, pa.string()))

        self.transform_rows(Lineage.GROUP_KEY, rename_sets)
        self.clear_values(Lineage.GROUP_KEY, new_names)
        return len(new_names)

    def clear_queries(self, has_unknown_loss: bool) -> int:
        """Clear the commands that quote deleted data, known or not. Return their number."""
        commands = self.collect_values(Lineage.QUERY)
        if not (self._loss or has_unknown_loss):  # so that a label's edit does not scan the texts
            commands = set(filter(queries.reads_side_tables, commands))
        if commands:
            lost_values = (
                rows[name]
                for table_name, rows in iter_lost_rows(self._base, self._pending)
                for name in rows.column_names
                if get_lineage(table_name, name) is Lineage.USER
            )
            stored_values = (rows[name] for _, rows, name in self.iter_columns(Lineage.USER))
            deleted_values = chain(lost_values, queries.iter_lost_values(self._base, self._loss))
            commands = queries.find_quoting_queries(
                commands,
                None if has_unknown_loss else deleted_values,
                chain(stored_values, queries.iter_stored_values(self._pending)),
            )
        self.clear_values(Lineage.QUERY, commands)
        return len(commands)

    def _find_deleted_digests(self, digests: set[str]) -> set[str]:
        """Return the `digests` of deleted texts that no remaining sentence has."""
        digests = find_text_digests(self._base, self._loss.deleted_ids, digests)
        return digests - find_text_digests(self._pending, None, digests)

    def _filter_labels_without_evidence(self, table: str, rows: pa.Table, name: str) -> pa.Table:
        """Assume that a model saw every text in which the label's feature is active."""
        if (table, name) != ("labels", "source"):
            return rows
        is_suspect = np.array(pc.starts_with(rows["source"], MODEL_LABEL_PREFIX).fill_null(False))
        if "evidence" in rows.column_names:
            is_suspect &= np.asarray(rows["evidence"].is_null())
        for sae_name in rows["sae"].filter(is_suspect).unique().to_pylist():
            is_active = np.isin(rows["feature"], self._list_active_features(sae_name))
            is_suspect &= is_active | np.asarray(pc.not_equal(rows["sae"], sae_name))
        return rows.filter(~is_suspect)

    def _list_active_features(self, sae_name: str) -> np.ndarray:
        """Return the features that are active in a deleted sentence."""
        features, ids = np.zeros(0, np.int64), self._loss.deleted_ids
        for shard in self._base.manifest.get_shards(sae_name).find_parts(ids):
            for block in iter_sorted_blocks(self._base, [shard], filter_ids_in_part(shard, ids)):
                features = np.union1d(features, block.indices)
        return features

    def _find_new_copies(self, rows: pa.Table, name: str) -> dict[int, str | None]:
        """Return, by index, the new value of each of `rows` that copies a lost cell of `name`."""
        if name not in self._loss.changed_ids or {name, "text_md5"} - set(rows.column_names):
            return {}
        ids, new_values = self._loss.changed_ids[name], dict[int, str]()
        for table in iter_sentence_tables(self._pending, ids, name):
            values = normalize_column(table[name])
            new_values |= dict(zip(table["sentence"].to_pylist(), values, strict=True))
        changes = defaultdict[str, dict[str, str]](dict)  # by text digest, then by old value
        for table in iter_sentence_tables(self._base, ids, "text", name):
            columns = table["sentence"].to_pylist(), table["text"].to_pylist()
            for row_id, text, value in zip(*columns, normalize_column(table[name]), strict=True):
                changes[compute_text_digest(text)][value] = new_values[row_id]
        new_copies = {}
        copies = zip(rows["text_md5"].to_pylist(), normalize_column(rows[name]), strict=True)
        for index, (digest, copy) in enumerate(copies):
            old_values = changes.get(digest, {})
            # `eval` appends "+VARIANT" to a condition.
            for old_value in sorted(old_values, key=len):
                if copy == old_value or (name == "condition" and copy.startswith(f"{old_value}+")):
                    parts = old_values[old_value], copy[len(old_value) + 1 :]
                    new_copies[index] = "+".join(filter(None, parts)) or None
        return new_copies

    @cached_property
    def removed_saes(self) -> set[str]:
        return self._base.manifest.saes.keys() - self._pending.manifest.saes.keys()


def find_text_digests(
    snapshot: Snapshot, sorted_ids: np.ndarray | None, digests: Collection[str]
) -> set[str]:
    """Return the `digests`, full or as in evidence, of the texts of `sorted_ids` or of all."""
    missing = set(digests)
    for rows in iter_sentence_tables(snapshot, sorted_ids, "text") if missing else ():
        stored = list(map(compute_text_digest, rows["text"].to_pylist()))
        missing.difference_update(stored, (digest[:EVIDENCE_DIGEST_LENGTH] for digest in stored))
        if not missing:
            break
    return set(digests) - missing


def iter_lost_rows(base: Snapshot, pending: Snapshot) -> Iterator[tuple[str, pa.Table]]:
    """Yield each table's rows of `base` whose user data `pending` deleted or overwrote."""
    for table_name in filter(_has_user_data, base.manifest.tables):
        if old_files := _list_table_files_not_in(base.manifest, pending.manifest, table_name):
            new_files = _list_table_files_not_in(pending.manifest, base.manifest, table_name)
            old_tables = [read_table(base, file) for file in old_files]
            tables = [*old_tables, *(read_table(pending, file) for file in new_files)]
            rows = pa.concat_tables(tables, promote_options="permissive")
            columns = [
                name
                for name in rows.column_names
                if get_lineage(table_name, name) is not Lineage.INDEPENDENT or name == "feature"
            ]
            old_count = sum(map(len, old_tables))
            if len(lost_rows := anti_join(rows[:old_count], rows[old_count:], columns)):
                yield table_name, lost_rows


def _list_table_files_not_in(manifest: Manifest, other: Manifest, name: str) -> list[FileEntry]:
    other_files = set(other.get_table_files(name).values())
    return [file for file in manifest.get_table_files(name).values() if file not in other_files]


def _has_user_data(table_name: str) -> bool:
    lineages = SIDE_TABLE_LINEAGE.get(table_name, {"": Lineage.USER}).values()
    return any(lineage not in _WITHOUT_USER_DATA for lineage in lineages)


def _may_have_lineage(table_name: str, lineage: Lineage) -> bool:
    """Rule out a table without opening its files, which may have columns of a later release."""
    if lineage in (Lineage.USER, Lineage.TEXT_DIGEST):
        return _has_user_data(table_name)
    return lineage is Lineage.SAE or lineage in SIDE_TABLE_LINEAGE.get(table_name, {}).values()


def _set_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), rows.field(name), values)
