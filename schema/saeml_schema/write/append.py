"""Plans, stages and rebases the append of a batch.

`plan_append` assigns sentence IDs and finds the data that is not stored yet. `stage_batch` writes
it to a staging directory, from any process. `rebase_append` handles a concurrent commit.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from saeml_schema.errors import SaedbError
from saeml_schema.format.csr_block import CsrBlock, compute_row_keys
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import (
    NodeStats,
    Part,
    Shard,
    TextPart,
    TokenPart,
    compute_part_stats,
)
from saeml_schema.format.row_identity import match_rows
from saeml_schema.format.spans import assign_token_segments
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.read.parquet_reader import filter_by_sentence, read_spans, read_tokens
from saeml_schema.read.shard_reader import read_block
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.batch import Batch
from saeml_schema.write.parquet_writer import write_texts, write_tokens
from saeml_schema.write.shard_writer import ShardChunk, write_shard


@dataclass(frozen=True)
class AppendPlan:
    """The ID of each sentence in a batch, and masks of the sentences whose data must be written."""

    ids: np.ndarray
    needs_text: np.ndarray
    needs_tokens: np.ndarray
    needs_shard: dict[str, np.ndarray]  # by SAE name
    spans: pa.Table  # by sentence ID; a stored sentence keeps its stored, possibly annotated, spans

    def is_equivalent(self, other: "AppendPlan") -> bool:
        arrays, other_arrays = (
            [plan.ids, plan.needs_text, plan.needs_tokens, *plan.needs_shard.values()]
            for plan in (self, other)
        )
        return all(map(np.array_equal, arrays, other_arrays)) and self.spans.equals(other.spans)


@dataclass(frozen=True)
class StagedParts:
    texts: list[TextPart] = field(default_factory=list)
    tokens: list[TokenPart] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        return [*self.texts, *self.tokens, *self.shards]


class PreparedAppend(NamedTuple):
    """A staged batch, without its activations, and the plan under which it was staged."""

    batch: Batch
    plan: AppendPlan
    staged: StagedParts


def plan_append(snapshot: Snapshot, batch: Batch, ids: np.ndarray | None = None) -> AppendPlan:
    """Compare `batch` with `snapshot`. Pass `ids` if they were already looked up in `snapshot`."""
    manifest = snapshot.manifest
    if ids is None:
        ids = _lookup_sentence_ids(snapshot, batch)
    is_new = ids >= manifest.next_sentence
    has_tokens = manifest.get_token_parts(batch.model.name).contains(ids)
    if has_tokens.any():
        _check_same_tokens(snapshot, batch, ids, np.flatnonzero(has_tokens))

    span_rows = batch.spans["sentence"].to_numpy()
    new_spans = batch.spans.set_column(0, "sentence", [ids[span_rows]]).filter(is_new[span_rows])
    stored_ids = np.sort(ids[~is_new])
    stored_spans = read_spans(snapshot, manifest.texts.find_parts(stored_ids))
    spans = pa.concat_tables([filter_by_sentence(stored_spans, stored_ids), new_spans])
    needs_shard = {sae.name: ~manifest.get_shards(sae.name).contains(ids) for sae in batch.saes}
    return AppendPlan(ids, is_new, ~has_tokens, needs_shard, spans.sort_by("sentence"))


def stage_batch(directory: Path, batch: Batch, plan: AppendPlan) -> StagedParts:
    """Write the data that `plan` marks as needed to `directory`, sorted by sentence ID."""
    matrices = {sae.name: batch.build_storage_csr(sae) for sae in batch.saes}
    order = np.argsort(plan.ids)
    ids, lengths = plan.ids[order], batch.lengths[order]
    texts = batch.texts.take(order).add_column(0, "sentence", pa.array(ids))
    tokens = batch.tokens.take(batch.get_token_indices(order))
    is_special = np.asarray(tokens["special"])
    token_sentences, positions = compute_row_keys(ids, lengths)
    tokens = tokens.drop_columns("special").add_column(0, "sentence", [token_sentences])
    tokens = tokens.add_column(1, "position", [positions])
    segments = assign_token_segments(texts, tokens, is_special, plan.spans)
    tokens = tokens.append_column("segment", segments)

    staged = StagedParts()
    if (mask := plan.needs_text[order]).any():
        spans = filter_by_sentence(plan.spans, ids[mask])
        staged.texts.append(write_texts(directory, texts.filter(mask), spans))
    if (mask := plan.needs_tokens[order]).any():
        new_tokens = tokens.filter(np.repeat(mask, lengths))
        staged.tokens.append(write_tokens(directory, batch.model.name, new_tokens))
    segments = tokens["segment"].combine_chunks().dictionary_encode()
    for sae in batch.saes:
        if (mask := plan.needs_shard[sae.name][order]).any():
            matrix = matrices.pop(sae.name)
            full_block = CsrBlock.from_matrix(plan.ids, batch.lengths, matrix)
            block = full_block.take(order[mask])
            csc = batch.build_storage_csc(sae, matrix) if block is full_block else None
            chunk = ShardChunk(block, segments.filter(np.repeat(mask, lengths)), csc)
            staged.shards.append(write_shard(directory, sae, [chunk]))
    return staged


def rebase_append(
    directory: Path, snapshot: Snapshot, prepared: PreparedAppend, match_keys: bool
) -> StagedParts:
    """Rebase `prepared` onto `snapshot`: plan it again, and restage it if the plan differs.

    A concurrent commit may have taken the planned IDs, or added the same sentences or SAE. The
    activations are then read back from the staged shards, so the model does not run again. Unless
    `match_keys`, sentences that were planned as new stay new, even if `snapshot` has their keys.
    """
    batch, old_plan, staged = prepared
    ids = None
    if not match_keys:
        ids = assign_new_ids(np.where(old_plan.needs_text, -1, old_plan.ids), snapshot.manifest)
    new_plan = plan_append(snapshot, batch, ids)
    if new_plan.is_equivalent(old_plan):
        return staged
    check_not_deleted(batch, ~old_plan.needs_text, new_plan)
    for sae_name, was_staged in old_plan.needs_shard.items():
        if len(deleted_rows := np.flatnonzero(new_plan.needs_shard[sae_name] & ~was_staged)):
            raise SaedbError(
                f"Another command removed the activations of SAE {sae_name} for "
                f"{batch.describe_row(int(deleted_rows[0]))} meanwhile. Run this command again."
            )
    order = np.argsort(old_plan.ids)
    shapes = {sae.name: (len(batch.tokens), sae.width) for sae in batch.saes}
    activations = {name: csr_array(shape, dtype=np.float32) for name, shape in shapes.items()}
    for shard in staged.shards:
        coo = read_block(snapshot, shard).to_matrix().tocoo()
        rows = batch.get_token_indices(order[old_plan.needs_shard[shard.sae][order]])
        activations[shard.sae] = csr_array((coo.data, (rows[coo.row], coo.col)), shapes[shard.sae])
    return stage_batch(directory, batch.replace_activations(activations), new_plan)


def check_not_deleted(batch: Batch, was_stored: np.ndarray, plan: AppendPlan) -> None:
    """Raise if `plan` would restore a sentence that was deleted after `batch` was built."""
    if len(deleted_rows := np.flatnonzero(was_stored & plan.needs_text)):
        raise SaedbError(
            f"Another command removed {batch.describe_row(int(deleted_rows[0]))} meanwhile, and it "
            "stays removed. Run this command again to finish."
        )


def assign_new_ids(ids: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Return `ids` with each -1 replaced by the next unused sentence ID."""
    return np.where(ids < 0, manifest.next_sentence + np.cumsum(ids < 0) - 1, ids)


def find_source_parts(
    snapshot: Snapshot, sources: Collection[str], id_bounds: np.ndarray | None = None
) -> Iterator[TextPart]:
    """Yield the text parts whose manifest statistics admit sentences from `sources`.

    With `id_bounds`, sorted (start, stop) rows of sentence IDs, a part must also overlap a row.
    """

    def may_match(stats: NodeStats) -> bool:
        if id_bounds is not None:
            index = np.searchsorted(id_bounds[:, 1], stats.start, side="right")
            if index == len(id_bounds) or id_bounds[index, 0] >= stats.stop:
                return False
        source_counts = stats.value_counts.source
        return source_counts is None or any(source in sources for source in source_counts)

    candidates = snapshot.manifest.texts.filter_parts(may_match)
    return (part for part in candidates if may_match(compute_part_stats(part)))


def _lookup_sentence_ids(snapshot: Snapshot, batch: Batch) -> np.ndarray:
    """Match rows to stored sentences by key. Duplicate keys, left by a merge, match in order."""
    keys = batch.texts[KEY_COLUMN].to_pylist()
    # A named source's key is DIGEST-LINE-TAG, which bounds the lines that must be read.
    key_fields = [key.split("-") for key in keys]
    min_line, max_line = 0, 2**63 - 1
    if all(len(fields) == 3 and fields[1].isdecimal() for fields in key_fields):
        lines = [int(fields[1]) for fields in key_fields]
        min_line, max_line = min(lines), max(lines)
    parts = (
        part
        for part in find_source_parts(snapshot, set(batch.texts["source"].unique().to_pylist()))
        if not part.value_counts.last_line or max(part.value_counts.last_line.values()) >= min_line
    )
    with snapshot.open_cursor() as cursor:
        cursor.register("batch_keys", batch.texts.select([KEY_COLUMN]))
        stored_rows = cursor.execute(f"""
            SELECT {KEY_COLUMN}, sentence
            FROM ({snapshot.views.select_keys(parts)}) SEMI JOIN batch_keys USING ({KEY_COLUMN})
            WHERE line BETWEEN {min_line} AND {max_line} ORDER BY sentence""").fetchall()
    id_by_row = match_rows(((key, row) for row, key in enumerate(keys)), stored_rows)
    ids = [id_by_row.get(row, -1) for row in range(len(keys))]
    return assign_new_ids(np.array(ids, np.int64), snapshot.manifest)


def _check_same_tokens(snapshot: Snapshot, batch: Batch, ids: np.ndarray, rows: np.ndarray) -> None:
    rows = rows[np.argsort(ids[rows])]
    columns = ["token_id", "start", "stop"]
    old_tokens = read_tokens(snapshot, batch.model.name, ids[rows], ["sentence", *columns])
    tokens = batch.tokens.select(columns).take(batch.get_token_indices(rows))
    token_sentences = np.repeat(ids[rows], batch.lengths[rows])
    has_same_lengths = np.array_equal(old_tokens["sentence"].to_numpy(), token_sentences)
    if not (has_same_lengths and old_tokens.select(columns).equals(tokens)):
        raise SaedbError(
            f"The store has other tokens under model {batch.model.name} for the sentences from "
            f"{batch.describe_row(int(rows[0]))} on. Use the same tokenizer, or another model name."
        )
