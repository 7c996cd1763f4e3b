"""Buffers the start of each input, so that an invalid row fails before the model loads.

The buffer is bounded, and holds all of a small input. The rest of a large input is streamed during
encoding, so it is never copied and may be infinite. `TokenLimit` truncates that stream.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from saeml_ingest.inputs.sentences import CHARACTERS_PER_TOKEN, Sentence, parse_sentences
from saeml_ingest.sources.source_diff import KeyedSentence
from saeml_ingest.sources.source_names import ResolvedInput
from saeml_schema.errors import SaedbError

if TYPE_CHECKING:
    from saeml_ingest.model.tokenizer import Tokenizer

MAX_BUFFERED_ROWS = 100_000
MAX_BUFFERED_BYTES = 64_000_000
_LARGE_INPUT_BUFFERED_ROWS = 4_000  # for an input that exceeds the buffer or has no known size
_ROW_BATCH_SIZE = 1024
_ROW_BATCH_CHARACTERS = 250_000
_CALIBRATION_SENTENCES = 16  # the sample is halved whenever it reaches twice this size
_CALIBRATION_CHARACTERS = 2000  # per sentence
_TOKEN_SAMPLE_STRIDE = 7  # prime, so that rows that alternate between languages are all sampled

T = TypeVar("T")


def iter_row_batches(rows: Iterable[T], count_characters: Callable[[T], int]) -> Iterator[list[T]]:
    batch, character_count = [], 0
    for row in rows:
        batch.append(row)
        character_count += count_characters(row)
        if len(batch) == _ROW_BATCH_SIZE or character_count > _ROW_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


@dataclass
class InputReader:
    """Yields one input's sentences: first the buffered ones, then the rest of the stream."""

    input: ResolvedInput
    text_column: str | int | None
    constant_columns: Mapping[str, Any]
    turn_columns: Sequence[tuple[str, str]]

    def __post_init__(self) -> None:
        self.empty_row_count = self._buffered_rows = self._buffered_characters = 0
        self._is_fully_buffered = False
        self._buffer: list[bytes] = []  # row batches, pickled to be compact and measurable
        self._stream = iter_row_batches(self._parse(), lambda sentence: sentence.character_count)

    def _parse(self) -> Iterator[Sentence]:
        name, rows, has_text = self.input.name, self.input.source.iter_rows(), False
        settings = self.text_column, self.constant_columns, self.turn_columns
        for sentence in parse_sentences(rows, name, *settings):
            if sentence is None:
                self.empty_row_count += 1
            else:
                has_text = True
                yield sentence
        if not has_text:
            raise SaedbError(f"{name} holds no text.")

    def read_ahead(self) -> Iterator[tuple[list[Sentence], int]]:
        """Buffer one row batch per iteration, and yield it with its size in bytes."""
        for batch in self._stream:
            try:
                self._buffer.append(pickle.dumps(batch))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                message = f"{self.input.name} has a value that cannot be serialized: {error}."
                raise SaedbError(message) from None
            self._buffered_rows += len(batch)
            self._buffered_characters += sum(sentence.character_count for sentence in batch)
            yield batch, len(self._buffer[-1])
        self._is_fully_buffered = True

    def estimate_character_count(self) -> float:
        """Return the input's size: exact if it is fully buffered, and infinity if unknown."""
        source, characters = self.input.source, self._buffered_characters
        if self._is_fully_buffered:
            return characters
        if source.row_count is not None and self._buffered_rows:
            return source.row_count * characters / self._buffered_rows
        return math.inf if source.size_bytes is None else max(source.size_bytes, characters)

    def estimate_buffer_fraction(self) -> float:
        """Return the input's size as a fraction of the buffer's capacity."""
        source = self.input.source
        if source.row_count is not None:
            return source.row_count / MAX_BUFFERED_ROWS
        return math.inf if source.size_bytes is None else source.size_bytes / MAX_BUFFERED_BYTES

    def iter_buffered(self) -> Iterator[Sentence]:
        return chain.from_iterable(map(pickle.loads, self._buffer))

    def iter_sentences(self) -> Iterator[Sentence]:
        """Yield every sentence. This consumes the stream."""
        return chain(self.iter_buffered(), chain.from_iterable(self._stream))

    def peek_sentences(self, reread: bool) -> tuple[Iterator[Sentence], bool]:
        """Return sentences without consuming the stream, and whether they are the complete input.

        With `reread`, a local or in-memory input that exceeds the buffer is opened a second time.
        """
        source = self.input.source
        can_reread = source.is_repeatable and (source.path or source.row_count)
        if reread and can_reread and not self._is_fully_buffered:
            return replace(self).iter_sentences(), True  # the copy opens a new stream
        return self.iter_buffered(), self._is_fully_buffered

    @property
    def file_signature(self) -> str | None:
        """The size and modification time of a file that exceeds the buffer, else None."""
        path = self.input.source.path
        if self._is_fully_buffered or not (path and path.is_file()):
            return None
        return f"{path.stat().st_size}-{path.stat().st_mtime_ns}"


class ReadAheadBuffer:
    """One `InputReader` per input, sharing a buffer limit, and a calibration `sample` of rows."""

    def __init__(
        self,
        inputs: list[ResolvedInput],
        text_column: str | int | None,
        columns: Mapping[str, Any],
        turn_columns: Sequence[tuple[str, str]] = (),
    ) -> None:
        if not inputs:
            raise SaedbError("Nothing to ingest: expected at least one input.")
        self.readers = [
            InputReader(source, text_column, columns, turn_columns) for source in inputs
        ]
        self.sample: list[str | Sentence] = []  # every `_sample_stride`-th buffered sentence
        self._sample_stride = 1
        self._row_count = self._byte_count = 0
        # Smallest first, so that a large input does not prevent the validation of a small one.
        for reader in sorted(self.readers, key=InputReader.estimate_buffer_fraction):
            # An input of unknown size may be a missing file, which should fail now.
            if self._has_capacity() or reader.input.source.size_bytes is None:
                self._read_ahead(reader)

    def estimate_character_count(self, max_tokens: int | None) -> int | None:
        """Estimate how many characters the ingest will read. Return None if it is unknown."""
        limit = math.inf if max_tokens is None else CHARACTERS_PER_TOKEN * max_tokens
        count = min(sum(reader.estimate_character_count() for reader in self.readers), limit)
        return None if count == math.inf else int(count)

    def _has_capacity(self) -> bool:
        return self._row_count <= MAX_BUFFERED_ROWS and self._byte_count <= MAX_BUFFERED_BYTES

    def _read_ahead(self, reader: InputReader) -> None:
        is_large = reader.estimate_buffer_fraction() > 1
        max_rows = self._row_count + _LARGE_INPUT_BUFFERED_ROWS if is_large else math.inf
        for batch, byte_count in reader.read_ahead():
            self._byte_count += byte_count
            for sentence in batch:
                if self._row_count % self._sample_stride == 0:
                    self.sample.append(sentence.truncate(_CALIBRATION_CHARACTERS))
                    if len(self.sample) == 2 * _CALIBRATION_SENTENCES:
                        self.sample, self._sample_stride = self.sample[::2], self._sample_stride * 2
                self._row_count += 1
            if not self._has_capacity() or self._row_count > max_rows:
                return


class TokenLimit:
    """Truncates the input after about `max_tokens` tokens.

    The count includes rows that are already stored, so a limit ends at the same sentence whichever
    SAEs run, and a larger limit resumes from there. To keep resuming fast, a row batch's token
    count is estimated from a sample, and is exact only if the batch may reach the limit.
    """

    def __init__(self, max_tokens: int | None, tokenizer: "Tokenizer") -> None:
        self._remaining_tokens, self._tokenizer = max_tokens, tokenizer
        self.is_reached = False

    def truncate(self, batches: Iterable[list[KeyedSentence]]) -> Iterator[list[KeyedSentence]]:
        """Yield `batches` up to the row that reaches the limit. The count persists across calls."""
        if self._remaining_tokens is None:
            yield from batches
            return
        for rows in () if self.is_reached else batches:
            sample = rows[::_TOKEN_SAMPLE_STRIDE]
            sample_tokens = int(self._count_tokens(sample).sum())
            token_count = sample_tokens * _count_characters(rows) // _count_characters(sample)
            if 2 * token_count >= self._remaining_tokens:  # allows for an underestimate
                cumulative_tokens = np.cumsum(self._count_tokens(rows))
                rows = rows[: np.searchsorted(cumulative_tokens, self._remaining_tokens) + 1]
                token_count = int(cumulative_tokens[len(rows) - 1])
            self._remaining_tokens -= token_count
            self.is_reached = self._remaining_tokens <= 0
            yield rows
            if self.is_reached:
                return

    def _count_tokens(self, rows: list[KeyedSentence]) -> np.ndarray:
        return self._tokenizer.tokenize_sentences([row.sentence for row in rows])[1].lengths


def _count_characters(rows: list[KeyedSentence]) -> int:
    return sum(row.sentence.character_count for row in rows)
