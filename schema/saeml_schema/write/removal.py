"""Removes sentences, SAEs, columns, segments or side-table rows from a store.

Each `plan_*_removal` function reads a snapshot and returns a `RemovalPlan`, which deletes only its
target. The commit then erases whatever derives from it, as it does for every mutation.
"""

from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.errors import SaedbError, format_count, format_list
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT
from saeml_schema.read.parquet_reader import read_side_table, read_spans, read_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.copy_on_write import drop_columns, resolve_user_column
from saeml_schema.write.erasure_text_loss import iter_sentence_tables
from saeml_schema.write.side_tables import is_in
from saeml_schema.write.transaction import DryRun, Transaction
from saeml_schema.write.writer import Writer, open_writer

Mutation = Callable[[Transaction], None]


class RemovalPlan(NamedTuple):
    description: str  # names the removed data, for the user
    row_counts: dict[str, int]  # the number of rows to delete, by table name
    apply: Mutation


def execute_removal(
    root: Path,
    build_plan: Callable[[Snapshot], RemovalPlan],
    confirm: Callable[[RemovalPlan], bool] | None,
) -> RemovalPlan:
    """Apply a plan in one commit. `confirm` is called first. Only the commit holds the lock."""
    with open_writer(root) as writer:
        snapshot, preview = writer.initial_snapshot, None
        if confirm:
            preview = _preview_plan(writer, snapshot, first_plan := build_plan(snapshot))
            if not confirm(preview):
                return preview

        def remove(transaction: Transaction) -> tuple[RemovalPlan, Transaction]:
            base = transaction.base
            is_previewed = base.manifest.commit == snapshot.manifest.commit
            plan = first_plan if preview and is_previewed else build_plan(base)
            if preview and not is_previewed:
                row_counts = _preview_plan(writer, base, plan).row_counts
                if row_counts != preview.row_counts:
                    raise SaedbError(
                        "The store changed meanwhile, so nothing was removed: the row counts are "
                        f"now {row_counts}, but you confirmed {preview.row_counts}."
                    )
            _apply_plan(plan, transaction)
            return plan, transaction

        return _add_erased_counts(*writer.run_optimistically(remove))


def _apply_plan(plan: RemovalPlan, transaction: Transaction) -> None:
    transaction.is_purge, transaction.warns_of_erasure = True, False
    plan.apply(transaction)


def _preview_plan(writer: Writer, snapshot: Snapshot, plan: RemovalPlan) -> RemovalPlan:
    _apply_plan(plan, dry_run := DryRun(snapshot, writer.staging_directory, needs_rebase=False))
    dry_run.erase_derived_data()
    return _add_erased_counts(plan, dry_run)


def _add_erased_counts(plan: RemovalPlan, transaction: Transaction) -> RemovalPlan:
    row_counts = Counter(plan.row_counts)
    row_counts.update(transaction.erased_counts)
    return plan._replace(row_counts=dict(row_counts))


def plan_sentence_removal(snapshot: Snapshot, sorted_ids: np.ndarray) -> RemovalPlan:
    tables = iter_sentence_tables(snapshot, sorted_ids, "source")
    sources = dict.fromkeys(name for rows in tables for name in rows["source"].unique().to_pylist())
    description = (
        f"{len(sorted_ids):,} of {format_count(snapshot.manifest.texts.n_sentences, 'sentence')} "
        f"from {format_list(sources, 5)}, with their tokens and activations"
    )
    row_counts = {"sentences": len(sorted_ids)}
    return RemovalPlan(
        description, row_counts, lambda transaction: transaction.delete_sentences(sorted_ids)
    )


def plan_sae_removal(snapshot: Snapshot, name: str) -> RemovalPlan:
    """Delete an SAE, and its model and tokens if no other SAE uses them. Keep all sentences."""
    manifest = snapshot.manifest
    _check_exists("SAE", name, manifest.saes)
    model = manifest.saes[name].model
    is_last_sae = sum(sae.model == model for sae in manifest.saes.values()) == 1
    row_counts = {"activations": manifest.get_shards(name).n_activations}
    if is_last_sae:
        row_counts["tokens"] = manifest.get_token_parts(model).n_tokens

    def apply(transaction: Transaction) -> None:
        transaction.manifest.drop_parts(*manifest.get_shards(name))
        del transaction.manifest.saes[name]
        if is_last_sae:
            transaction.manifest.drop_parts(*manifest.get_token_parts(model))
            del transaction.manifest.models[model]

    return RemovalPlan(f"the SAE {name}", row_counts, apply)


def plan_column_removal(snapshot: Snapshot, name: str) -> RemovalPlan:
    lower_name = (name := resolve_user_column(snapshot.manifest, name)).lower()
    arrays = (rows[lower_name] for rows in iter_sentence_tables(snapshot, None, lower_name))
    value_count = sum(len(array) - array.null_count for array in arrays)

    def apply(transaction: Transaction) -> None:
        drop_columns(transaction.staging_directory, transaction.pending, [name])

    return RemovalPlan(f"the column {name}", {"cells": value_count}, apply)


def plan_segment_removal(snapshot: Snapshot, name: str) -> RemovalPlan:
    """Delete a segment's spans. Their tokens take the enclosing or the default segment."""
    if name == SPECIAL_SEGMENT:
        raise SaedbError(f"The segment {name} marks tokens such as BOS, and cannot be removed.")
    parts, sentence_ids = [], []
    for part in snapshot.manifest.texts:
        if len(spans := read_spans(snapshot, [part]).filter(pc.field("segment") == name)):
            parts.append(part)
            sentence_ids.append(spans["sentence"].to_numpy())
    if not parts:
        names = set(snapshot.list_segment_names()) - {DEFAULT_SEGMENT, SPECIAL_SEGMENT}
        _check_exists("segment", name, sorted(names))

    def apply(transaction: Transaction) -> None:
        for part in parts:
            kept_spans = read_spans(snapshot, [part]).filter(pc.field("segment") != name)
            transaction.replace_text_part(part, read_table(snapshot, part.file), kept_spans)
        transaction.relabel_tokens(*sentence_ids)

    return RemovalPlan(f"the segment {name}", {"spans": sum(map(len, sentence_ids))}, apply)


def plan_label_removal(snapshot: Snapshot, source: str) -> RemovalPlan:
    deletion = _plan_deletion_by_value(snapshot, "labels", "source", source, "source of labels")
    return RemovalPlan(f"the labels from {source}", *deletion)


def plan_feature_set_removal(snapshot: Snapshot, name: str) -> RemovalPlan:
    deletion = _plan_deletion_by_value(snapshot, "feature_sets", "name", name, "feature set")
    return RemovalPlan(f"the feature set {name}", *deletion)


def _plan_deletion_by_value(
    snapshot: Snapshot, table_name: str, column: str, value: str, noun: str
) -> tuple[dict[str, int], Mutation]:
    values = read_side_table(snapshot, table_name)[column]
    _check_exists(noun, value, sorted(pc.unique(values).drop_null().to_pylist()))

    def delete_rows(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(is_in(rows[column], [value])))

    row_counts = {table_name: pc.sum(is_in(values, [value])).as_py()}
    return row_counts, lambda transaction: transaction.update_rows(table_name, delete_rows)


def _check_exists(noun: str, name: str, names: Collection[str]) -> None:
    if name not in names:
        raise SaedbError(
            f"The store has no {noun} {name!r}, so nothing was removed. "
            f"It has: {format_list(names)}."
        )
