"""`erase_derived_data`, which every commit, pack and push calls.

It compares the pending manifest with its base, so a mutation does not report what it deleted, and
cannot forget to. Releases up to 0.2.0 erased less, and do not keep `Manifest.is_purged`. Without
that flag there is no base to compare with, so a purge checks the whole store against itself.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from saeml_schema.format.id_ranges import sort_unique, to_ids
from saeml_schema.format.lineage import Lineage
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT
from saeml_schema.read.parquet_reader import filter_by_sentence, open_parquet, read_spans
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import erasure_row_keys as row_keys
from saeml_schema.write.erasure_cascade import Cascade, iter_lost_rows
from saeml_schema.write.erasure_source_records import erase_source_records, read_input_columns
from saeml_schema.write.erasure_text_loss import find_text_loss, list_source_names
from saeml_schema.write.shard_writer import rebuild_index


class Erasure(NamedTuple):
    has_deleted_data: bool  # whether a superseded file may hold data that the manifest does not
    counts: dict[str, int]  # deleted rows by side table, cleared `origins` and `set_names`
    is_side_tables_only: bool = False  # whether data was deleted, and only from side tables


def erase_derived_data(
    directory: Path,
    base: Snapshot,
    pending: Snapshot,
    *,
    is_purge: bool = False,
    keeps_model_labels: bool = False,
) -> Erasure:
    """Erase from `pending` what derives from data that only `base` has. Stage in `directory`.

    With `is_purge`, also erase what an earlier release or an interrupted ingest left behind.
    """
    manifest, loss = pending.manifest, find_text_loss(base, pending)
    cascade, counts = Cascade(directory, base, pending, loss), Counter[str]()
    is_side_tables_only = not (loss or is_purge or cascade.removed_saes)
    if is_side_tables_only and not any(iter_lost_rows(base, pending)):
        return Erasure(False, {})
    is_legacy_purge = not manifest.is_purged and (is_purge or bool(loss))
    has_unknown_loss = False  # whether an earlier release deleted data

    cascade.delete_rows(Lineage.SAE, cascade.removed_saes)
    if loss or is_purge:
        input_columns = read_input_columns(base)
        row_keys.redact_edited_keys(directory, base, pending, loss, input_columns)
        sources = list_source_names(base, sort_unique(loss.deleted_ids, loss.list_edited_ids()))
        if is_legacy_purge:
            redacted_count = row_keys.redact_unverified_keys(directory, pending, input_columns)
            has_gaps = base.manifest.texts.n_sentences < base.manifest.next_sentence
            has_unknown_loss = has_gaps or bool(redacted_count)
            sources |= list_source_names(pending)
            _rebuild_leaking_indexes(directory, pending)
        checked_sources = input_columns.keys() if is_purge else ()  # every source with a record
        counts["sources"] = erase_source_records(directory, pending, sources, checked_sources)
        cascade.delete_rows_of_texts()
        cascade.update_copied_cells()
        if not keeps_model_labels:
            cascade.delete_model_labels(checks_all_evidence=is_legacy_purge)
        counts["set_names"] = cascade.rename_groups(has_unknown_loss)
    cascade.delete_unused_label_sources(checks_all=not is_side_tables_only)
    counts["origins"] = cascade.clear_queries(has_unknown_loss)
    manifest.is_purged |= is_legacy_purge
    return Erasure(True, dict(cascade.deleted_counts + counts), is_side_tables_only)


def _rebuild_leaking_indexes(directory: Path, pending: Snapshot) -> None:
    """Rebuild the indexes whose Parquet dictionary names a segment that their sentences lack."""
    manifest = pending.manifest
    for shard in manifest.shards:
        if not shard.index:
            continue
        with open_parquet(pending, shard.index, ["segment"]) as parquet:
            segments = parquet.read_row_groups(range(parquet.num_row_groups)[:1], ["segment"])
        names = {name for chunk in segments[0].chunks for name in chunk.dictionary.to_pylist()}
        if names := names - {DEFAULT_SEGMENT, SPECIAL_SEGMENT}:
            spans = read_spans(pending, manifest.texts.find_parts(ids := to_ids([shard])))
            if names.difference(filter_by_sentence(spans, ids)["segment"].unique().to_pylist()):
                manifest.update_parts([rebuild_index(directory, pending, shard)], [shard])
