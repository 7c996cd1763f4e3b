"""Merges source stores into a target store in one commit.

Each source sentence maps to the ID of the matching target sentence, or else to the next unused ID.
Texts, tokens and shards are then processed part by part: new data is written under the target IDs,
and shared data is compared.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from saeml_schema.errors import SaedbError, format_list
from saeml_schema.format import csr_block, id_ranges
from saeml_schema.format.column_values import RESERVED_COLUMNS, strip_zero_fraction, to_text
from saeml_schema.format.manifest import MANIFEST_FILENAME, Manifest, read_manifest
from saeml_schema.format.manifest_schema import Part, PartT, Sae, Shard, TextPart, TokenPart
from saeml_schema.format.provenance import record_provenance
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.maintain.activation_diff import ActivationDiff
from saeml_schema.maintain.sentence_join import match_sentence_ids
from saeml_schema.maintain.side_tables import merge_side_tables
from saeml_schema.maintain.validation import validate_untrusted_store
from saeml_schema.read import parquet_reader
from saeml_schema.read.parquet_reader import filter_by_sentence, read_row_segments, read_spans
from saeml_schema.read.shard_reader import read_sentences
from saeml_schema.read.snapshot import Snapshot, has_long_prompts, suppress_if_stale
from saeml_schema.write.atomic_write import check_outside_stores
from saeml_schema.write.parquet_writer import write_texts, write_tokens
from saeml_schema.write.sentence_edits import EditableSentence, read_editable_sentences
from saeml_schema.write.shard_writer import ShardChunk, write_shard
from saeml_schema.write.transaction import Transaction
from saeml_schema.write.writer import Writer, check_is_local, open_writer

T = TypeVar("T")

_IMMUTABLE_COLUMNS = RESERVED_COLUMNS - {"language", "script"}


def merge_provenance(target: Manifest, source: Manifest) -> None:
    """Add the models and SAEs of `source` to `target`. Raise on a provenance conflict."""
    for model in source.models.values():
        saes = [sae for sae in source.saes.values() if sae.model == model.name]
        record_provenance(target, model, saes)


def merge_stores(root: Path, source_roots: list[str]) -> None:
    check_is_local(root)
    check_outside_stores(root)
    while True:
        sources = list(map(Snapshot, source_roots))
        with suppress_if_stale(*sources):
            manifest = read_manifest(root) if (root / MANIFEST_FILENAME).exists() else Manifest()
            for source in sources:
                merge_provenance(manifest, source.manifest)
                with source.storage.track_reads():
                    validate_untrusted_store(source, str(source.root))
            with open_writer(root, create=True) as writer:
                return merge_snapshots(writer, sources)


def merge_snapshots(writer: Writer, sources: list[Snapshot]) -> None:
    id_allocator = _IdAllocator(writer)

    def merge(transaction: Transaction) -> None:
        for source in sources:
            _Merger(transaction, source, id_allocator).run()

    writer.run_optimistically(merge, on_conflict=id_allocator.reserve_ids)


class _IdAllocator:
    """Assigns the IDs of new sentences, which every staged file contains.

    The first attempt takes the next unused IDs. If a concurrent append took them too, a commit of
    only `next_sentence` reserves as many, so that the later attempts can share their files.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._reserved_ids = range(0)
        self._unreserved_ids = range(0)  # those that this attempt took from `next_sentence`
        self._allocated_count = 0  # in this attempt

    def reserve_ids(self) -> None:
        """Prepare for the next attempt."""
        latest_id = self._writer.get_latest_snapshot().manifest.next_sentence
        if self._unreserved_ids and latest_id > self._unreserved_ids.start:
            with self._writer.transaction() as transaction:
                start = transaction.manifest.next_sentence
                transaction.manifest.next_sentence += self._allocated_count
            self._reserved_ids = range(start, start + self._allocated_count)
        self._unreserved_ids, self._allocated_count = range(0), 0

    def allocate_ids(self, manifest: Manifest, count: int) -> np.ndarray:
        ids = self._reserved_ids[self._allocated_count : self._allocated_count + count]
        self._allocated_count += count
        if len(ids) < count:
            ids = range(manifest.next_sentence, manifest.next_sentence + count)
            manifest.next_sentence += count
            self._unreserved_ids = self._unreserved_ids or ids
        return np.arange(ids.start, ids.stop)


class _Merger:
    def __init__(self, transaction: Transaction, source: Snapshot, ids: _IdAllocator) -> None:
        self._transaction, self._directory = transaction, transaction.staging_directory
        self._source, self._target = source, transaction.freeze_snapshot()  # before this merge
        self._manifest = manifest = transaction.manifest
        merge_provenance(manifest, source.manifest)
        for name in self._target.manifest.saes.keys() & source.manifest.saes.keys():
            limit = self._choose_whole_context(name)
            manifest.saes[name] = msgspec.structs.replace(manifest.saes[name], whole_context=limit)
        self._source_ids = source.manifest.texts.get_ids()
        self._target_ids = match_sentence_ids(self._target, source, transaction.warnings.append)
        is_new = self._target_ids < 0
        self._target_ids[is_new] = ids.allocate_ids(manifest, int(is_new.sum()))
        self._conflicts: set[str] = set()  # names of columns and side tables

    def run(self) -> None:
        for part in self._source.manifest.texts:
            self._merge_texts(part)
        self._transaction.relabel_tokens()
        for model in self._source.manifest.models:
            self._merge_tokens(model)
        for sae_name in self._source.manifest.saes:
            self._merge_shards(self._manifest.saes[sae_name])
        self._conflicts |= merge_side_tables(self._transaction, self._source)
        if self._conflicts:
            self._transaction.warnings.append(
                f"The stores disagree on {format_list(sorted(self._conflicts))} in some rows. "
                f"The values of {self._transaction.root.name} are kept."
            )

    def _choose_whole_context(self, sae_name: str) -> int | None:
        """Return the `whole_context` used for long prompts. Raise if the stores conflict."""
        target, source = self._target.manifest.saes[sae_name], self._source.manifest.saes[sae_name]
        target_limit, source_limit = (sae.whole_context or sae.context for sae in (target, source))
        if target_limit == source_limit or not has_long_prompts(self._source, source):
            return target.whole_context
        if has_long_prompts(self._target, target):
            raise SaedbError(
                f"For {sae_name}, one store ran long chats and texts with segments whole, and the "
                f"other in windows (limits of {target_limit} and {source_limit} tokens). Remove "
                "that SAE from one store, and ingest it again with the other's settings."
            )
        return source.whole_context

    def _to_target_ids(self, source_ids: np.ndarray) -> np.ndarray:
        return self._target_ids[np.searchsorted(self._source_ids, source_ids)]

    def _split_ids(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return the source IDs of `part` that the target's matching tree has, and the rest."""
        ids = id_ranges.to_ids([part])
        is_shared = self._target.manifest.get_tree(part).contains(self._to_target_ids(ids))
        return ids[is_shared], ids[~is_shared]

    def _remap_rows(self, table: pa.Table, source_ids: np.ndarray) -> pa.Table:
        """Return the rows of `source_ids`, with target IDs and sorted by them."""
        if not len(table := filter_by_sentence(table, source_ids)):
            return table
        ids = self._to_target_ids(parquet_reader.get_sentence_ids(table))
        return table.set_column(0, "sentence", [ids]).take(np.argsort(ids, kind="stable"))

    def _compute_once(
        self,
        compute: Callable[[PartT, np.ndarray], T],
        part: PartT,
        source_ids: np.ndarray,
        *key: Hashable,
    ) -> T:
        """Return `compute(part, source_ids)`, reusing the result of an earlier attempt."""
        ids = np.concatenate([source_ids, self._to_target_ids(source_ids)])
        key = (self._source, *part.files, *key)
        return self._transaction.compute_once(partial(compute, part, source_ids), ids, *key)

    def _merge_texts(self, part: TextPart) -> None:
        """Add the new sentences of `part`, and fill missing values and spans of shared rows."""
        shared_ids, new_ids = self._split_ids(part)
        if len(new_ids):
            self._manifest.add_parts(self._compute_once(self._write_texts, part, new_ids))
        if len(shared_ids) and not self._is_in_target(part, shared_ids):
            ids = self._to_target_ids(shared_ids)
            sentences = read_editable_sentences(self._source, part, shared_ids)
            source_by_id = dict(zip(ids.tolist(), sentences, strict=True))
            self._transaction.edit_sentences(
                np.sort(ids),
                lambda target: self._fill_missing(target, source_by_id[target.values["sentence"]]),
            )

    def _read_texts(self, part: TextPart, source_ids: np.ndarray) -> tuple[pa.Table, pa.Table]:
        rows = self._remap_rows(parquet_reader.read_table(self._source, part.file), source_ids)
        return rows, self._remap_rows(read_spans(self._source, [part]), source_ids)

    def _write_texts(self, part: TextPart, source_ids: np.ndarray) -> TextPart:
        return write_texts(self._directory, *self._read_texts(part, source_ids))

    def _is_in_target(self, source_part: TextPart, source_ids: np.ndarray) -> bool:
        """Return whether the target has identical rows and spans: the common, fast case."""
        rows, spans = self._read_texts(source_part, source_ids)
        target_ids = parquet_reader.get_sentence_ids(rows)
        for part in self._target.manifest.texts.find_parts(target_ids):
            ids = id_ranges.filter_ids_in_part(part, target_ids)
            stored = parquet_reader.read_rows(self._target, part.file, ids).drop_columns(KEY_COLUMN)
            stored_spans = filter_by_sentence(read_spans(self._target, [part]), ids)
            has_same_rows = stored.equals(filter_by_sentence(rows, ids).drop_columns(KEY_COLUMN))
            if not (has_same_rows and stored_spans.equals(filter_by_sentence(spans, ids))):
                return False
        return True

    def _fill_missing(self, target: EditableSentence, source: EditableSentence) -> None:
        """Copy the values and spans that `target` lacks from `source`, and record conflicts."""
        if target.spans and source.spans and sorted(target.spans) != sorted(source.spans):
            self._conflicts.add("segments")
        target.spans = target.spans or source.spans
        for lower_name, value in source.values.items():
            if value is None or lower_name in _IMMUTABLE_COLUMNS:
                continue
            if (old_value := target.values.get(lower_name)) is None:
                target.set_value(source.column_names[lower_name], value)
            elif old_value != value and _to_canonical_text(old_value) != _to_canonical_text(value):
                self._conflicts.add(source.column_names[lower_name])

    def _merge_tokens(self, model: str) -> None:
        added_ids = [self._target_ids[:0]]
        for part in self._source.manifest.get_token_parts(model):
            shared_ids, new_ids = self._split_ids(part)
            if len(shared_ids):
                self._check_tokens(part, shared_ids)
            if len(new_ids):
                self._manifest.add_parts(self._compute_once(self._write_tokens, part, new_ids))
                added_ids.append(self._to_target_ids(new_ids))
        # The added tokens have the source's segments, but existing sentences keep the target's.
        ids = np.concatenate(added_ids)
        self._transaction.relabel_tokens(ids[self._target.manifest.texts.contains(ids)])

    def _check_tokens(self, part: TokenPart, source_ids: np.ndarray) -> None:
        columns = ["sentence", "token_id", "start", "stop"]
        tokens = parquet_reader.read_table(self._source, part.file, columns)
        ids = np.sort(self._to_target_ids(source_ids))
        stored_tokens = parquet_reader.read_tokens(self._target, part.model, ids, columns)
        if not stored_tokens.equals(self._remap_rows(tokens, source_ids)):
            raise SaedbError(
                "The stores split the same sentences into different tokens for the model "
                f"{part.model}, so nothing was merged."
            )

    def _write_tokens(self, part: TokenPart, source_ids: np.ndarray) -> TokenPart:
        tokens = self._remap_rows(parquet_reader.read_table(self._source, part.file), source_ids)
        return write_tokens(self._directory, part.model, tokens)

    def _merge_shards(self, sae: Sae) -> None:
        shards = list(self._source.manifest.get_shards(sae.name))
        splits = list(map(self._split_ids, shards))
        shared_ids = [ids for ids, _ in splits]
        target_ids = self._to_target_ids(np.concatenate([self._source_ids[:0], *shared_ids]))
        target_shards = self._target.manifest.get_shards(sae.name).find_parts(np.sort(target_ids))
        self._transaction.compute_once(
            partial(self._check_activations, sae, shards, shared_ids),
            target_ids,
            *(self._source, sae.name, *(shard.path for shard in target_shards)),
        )
        token_tree = self._manifest.get_token_parts(sae.model)
        for shard, (_, new_ids) in zip(shards, splits, strict=True):
            if len(new_ids):  # the index has the segments of the pending tokens
                token_parts = token_tree.find_parts(np.sort(self._to_target_ids(new_ids)))
                hashes = (part.file.sha256 for part in token_parts)
                new_shard = self._compute_once(self._write_shard, shard, new_ids, *hashes)
                self._manifest.add_parts(new_shard)

    def _check_activations(self, sae: Sae, shards: list[Shard], ids: list[np.ndarray]) -> None:
        """Raise if the target's activations differ on the source `ids` of each of `shards`."""
        diff = ActivationDiff(self._manifest.models[sae.model])
        for shard, shard_ids in zip(shards, ids, strict=True):
            for block in self._iter_remapped_blocks(shard, shard_ids):
                target_block = read_sentences(self._target, sae.name, block.sentences)
                self._raise_on_conflict(sae, diff.find_first_conflict(target_block, block))
        self._raise_on_conflict(sae, diff.find_aggregate_conflict())

    def _write_shard(self, shard: Shard, source_ids: np.ndarray) -> Shard:
        chunks = (
            ShardChunk(block, read_row_segments(self._transaction.pending, shard.sae, block))
            for block in self._iter_remapped_blocks(shard, source_ids)
        )
        return write_shard(self._directory, self._manifest.saes[shard.sae], chunks)

    def _iter_remapped_blocks(self, shard: Shard, ids: np.ndarray) -> Iterator[csr_block.CsrBlock]:
        """Yield the sentences `ids` of a source shard in chunks, under ascending target IDs."""
        ids = ids[np.argsort(self._to_target_ids(ids))]
        sentence_count = id_ranges.count_sentences([shard])
        entry_count = max(shard.n_activations, shard.n_tokens)
        sentences_per_chunk = max(csr_block.CHUNK_ACTIVATIONS * sentence_count // entry_count, 1)
        for start in range(0, len(ids), sentences_per_chunk):
            chunk_ids = np.sort(ids[start : start + sentences_per_chunk])
            block = read_sentences(self._source, shard.sae, chunk_ids)
            target_ids = self._to_target_ids(block.sentences)
            yield replace(block, sentences=target_ids).take(np.argsort(target_ids))

    def _raise_on_conflict(self, sae: Sae, sentence_id: int | None) -> None:
        if sentence_id is not None:
            raise SaedbError(
                f"The stores have different activations of {sae.name} for the same sentences, such "
                f"as sentence {sentence_id} of {self._transaction.root.name}, so nothing was "
                "merged. Remove the wrong ones from one store first, with: saedb remove"
            )


def _to_canonical_text(value: object) -> str:
    """Return `value` as text in which 1, 1.0 and "1.0" are equal."""
    return strip_zero_fraction(to_text(value) or "")
