"""An ingest's write modes. Each yields the row batches to encode, then finalizes the ingest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.sentences import Sentence, build_sentence_tables
from saeml_ingest.run.config import EncoderInfo, IngestSummary
from saeml_ingest.run.read_ahead import InputReader, ReadAheadBuffer, TokenLimit, iter_row_batches
from saeml_ingest.sources import replace_plan, source_state
from saeml_ingest.sources.source_diff import KeyedSentence, UnnamedSourceMatcher, match_named_source
from saeml_ingest.sources.source_state import SourceRecord, StoredSources, build_source_table
from saeml_schema.errors import SaedbError, option
from saeml_schema.read import parquet_reader
from saeml_schema.write.append import PreparedAppend
from saeml_schema.write.writer import Writer

# Replacing a source loads both its input and its stored rows into memory.
MAX_REPLACED_ROWS = 2_000_000
MAX_REPLACED_CHARACTERS = 1_000_000_000


@dataclass
class WriteMode:
    _writer: Writer
    _buffer: ReadAheadBuffer
    _stored: StoredSources
    _info: EncoderInfo
    _limit: TokenLimit
    _records: dict[str, SourceRecord] = field(default_factory=dict, init=False)

    def _iter_readers(self) -> Iterator[InputReader]:
        return (reader for reader in self._buffer.readers if not self._limit.is_reached)


@dataclass
class AppendMode(WriteMode):
    """Adds missing sentences and activations. Commits incrementally, so that a rerun resumes."""

    _skip_removed: bool

    def iter_row_batches(self) -> Iterator[list[KeyedSentence]]:
        # Commit the records first, because the tags in the new sentences' keys refer to them.
        stored = self._stored
        for reader in self._buffer.readers:
            if reader.input.is_named:
                record = self._records[reader.input.name] = stored.build_record(reader.input.name)
                record.columns |= source_state.collect_non_null_columns(reader.iter_buffered())
                record.file_signature = reader.file_signature
        self._save_records()
        matcher = None
        for reader in self._iter_readers():
            name, sentences = reader.input.name, reader.iter_sentences()
            if stored.list_hashed_column_sets(name):  # a redacted key hashes the decoded text
                sentences = self._decode_token_ids(sentences)
            if reader.input.is_named:
                entries = match_named_source(name, sentences, stored, self._skip_removed)
            else:
                matcher = matcher or UnnamedSourceMatcher(name, stored)
                entries = map(matcher.match, sentences)
            for batch in self._limit.truncate(iter_row_batches(entries, _count_characters)):
                self._check_vocabulary(batch)
                if reader.input.is_named:
                    self._records[name].update([entry.sentence for entry in batch])
                yield batch

    def finish(self, deferred_appends: list[PreparedAppend], summary: IngestSummary) -> None:
        self._save_records()  # every batch is already committed

    def _save_records(self) -> None:
        if self._records:
            self._writer.save_source_records(build_source_table(self._records.values()))

    def _decode_token_ids(self, sentences: Iterator[Sentence]) -> Iterator[Sentence]:
        for batch in iter_row_batches(sentences, lambda sentence: sentence.character_count):
            has_token_ids = any(sentence.token_ids is not None for sentence in batch)
            yield from self._info.tokenizer.tokenize_sentences(batch)[0] if has_token_ids else batch

    def _check_vocabulary(self, batch: list[KeyedSentence]) -> None:
        stored_models = self._writer.initial_snapshot.manifest.models.values()
        if any(model.tokenizer == self._info.model.tokenizer for model in stored_models):
            return
        for sentence, _, stored_id in batch:
            if sentence.token_ids is not None and stored_id is not None:
                raise SaedbError(
                    f"The token IDs of {sentence.source} were stored with another tokenizer, and "
                    f"are invalid for {self._info.model.name}. Ingest their texts instead."
                )


@dataclass
class ReplaceMode(WriteMode):
    """Makes the stored sources match their inputs, in one atomic commit."""

    _plans: dict[str, replace_plan.ReplacePlan] = field(default_factory=dict, init=False)

    def iter_row_batches(self) -> Iterator[list[KeyedSentence]]:
        for reader in self._iter_readers():
            name, sentences, stored = reader.input.name, self._read_sentences(reader), self._stored
            if self._limit.is_reached and sentences[-1].line < stored.get_last_stored_line(name):
                raise SaedbError(
                    f"{option('max_tokens')} ends {name} at line {sentences[-1].line:,}, so "
                    f"{option('replace', True)} would remove the stored rows after it. Raise or "
                    "omit the limit. Nothing was replaced."
                )
            record = self._records[name] = stored.build_record(name, reset=True)
            record.update(sentences)
            with self._writer.commit_lock:  # so that compaction cannot remove the files being read
                snapshot = self._writer.get_latest_snapshot()
                entries, self._plans[name] = replace_plan.plan_replace(
                    snapshot, stored, record, sentences, self._compare_tokens
                )
            yield from iter_row_batches(entries, _count_characters)

    def _read_sentences(self, reader: InputReader) -> list[Sentence]:
        """Load the entire input, and decode any token IDs to text."""
        sentences, character_count = list[Sentence](), 0
        entries = (KeyedSentence(sentence, "", None) for sentence in reader.iter_sentences())
        for batch in self._limit.truncate(iter_row_batches(entries, _count_characters)):
            chunk = [entry.sentence for entry in batch]
            if any(sentence.token_ids is not None for sentence in chunk):
                chunk, _ = self._info.tokenizer.tokenize_sentences(chunk)
            sentences += chunk
            character_count += sum(map(_count_characters, batch))
            if len(sentences) > MAX_REPLACED_ROWS or character_count > MAX_REPLACED_CHARACTERS:
                raise SaedbError(
                    f"{reader.input.name} is too large for {option('replace', True)}, whose limit "
                    f"is {MAX_REPLACED_ROWS:,} rows and {MAX_REPLACED_CHARACTERS:,} characters per "
                    "file. Delete the stored source with `remove`, and ingest it again."
                )
        return sentences

    def _compare_tokens(self, sentences: list[Sentence], ids: np.ndarray) -> list[bool]:
        """Return whether each sentence tokenizes to the tokens stored under its ID in `ids`."""
        snapshot, model = self._writer.get_latest_snapshot(), self._info.model.name
        tokenized_ids = np.sort(ids[snapshot.manifest.get_token_parts(model).contains(ids)])
        if not len(tokenized_ids):
            return [False] * len(ids)
        table = parquet_reader.read_tokens(snapshot, model, tokenized_ids, ["sentence", "token_id"])
        bounds = np.searchsorted(parquet_reader.get_sentence_ids(table), [ids, ids + 1])
        stored_tokens = table["token_id"].to_numpy()
        _, (lengths, tokens) = self._info.tokenizer.tokenize_sentences(sentences)
        expected_ids = np.split(tokens["token_id"].to_numpy(), np.cumsum(lengths)[:-1])
        actual_ids = (stored_tokens[start:stop] for start, stop in bounds.T)
        return list(map(np.array_equal, actual_ids, expected_ids))

    def finish(self, deferred_appends: list[PreparedAppend], summary: IngestSummary) -> None:
        plans = self._plans.values()
        texts, spans = _build_update_tables([row for plan in plans for row in plan.updated_rows])
        removed_ids = np.fromiter(chain.from_iterable(plan.removed_ids for plan in plans), np.int64)
        with self._writer.transaction() as transaction:
            if transaction.base.manifest.commit != self._stored.commit:
                stored = self._stored.reload(transaction.base)
                for name, plan in self._plans.items():
                    sentences = replace_plan.read_stored_sentences(transaction.base, stored, name)
                    if replace_plan.compute_source_fingerprint(sentences) != plan.base_fingerprint:
                        raise SaedbError(
                            f"Another process changed {name} while it was being replaced. "
                            "Nothing was replaced; run the same command again."
                        )
            # Append first: a batch may add an SAE to a stored sentence whose spans change below.
            for prepared in deferred_appends:
                transaction.append_prepared(prepared, match_keys=False)
            transaction.delete_sentences(np.sort(removed_ids))
            transaction.update_sentences(texts, spans)
            transaction.upsert_rows("sources", build_source_table(self._records.values()))

        summary.corrected = sum(plan.corrected_count for plan in plans)
        summary.removed = len(removed_ids)
        missing_counts = sum((Counter(plan.missing_counts) for plan in plans), Counter[str]())
        for sae in self._info.saes:  # this ingest has encoded the new texts with these SAEs
            del missing_counts[sae.name]
        summary.lacking = dict(missing_counts)


def _count_characters(entry: KeyedSentence) -> int:
    return entry.sentence.character_count


def _build_update_tables(rows: list[KeyedSentence]) -> tuple[pa.Table, pa.Table]:
    """Build the `texts` and `spans` tables of stored sentences, keyed and sorted by sentence ID."""
    rows = sorted(rows, key=lambda row: row.stored_id or 0)
    ids = pa.array([row.stored_id for row in rows], pa.int64())
    texts, spans = build_sentence_tables([row.sentence for row in rows], [row.key for row in rows])
    spans = spans.set_column(0, "sentence", ids.take(spans["sentence"]))
    return texts.add_column(0, "sentence", ids), spans
