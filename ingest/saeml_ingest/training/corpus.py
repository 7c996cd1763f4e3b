"""Tokenizes the training inputs into context windows, which it stores in a temporary file.

So the inputs are validated and counted before the model loads, a pipe can be repeated, and windows
can be shuffled across the whole input.
"""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain
from typing import IO

import numpy as np

from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.sentences import Sentence, parse_sentences
from saeml_ingest.inputs.source_resolver import Source
from saeml_ingest.model.batch_planner import Window, split_into_windows
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.run.read_ahead import iter_row_batches
from saeml_schema.errors import SaedbError, option

_HELD_OUT_FRACTION, _MAX_HELD_OUT_TOKENS = 0.05, 16_384


def iter_sentence_batches(sources: list[Source], options: ReadOptions) -> Iterator[list[Sentence]]:
    sentences = chain.from_iterable(
        parse_sentences(source.iter_rows(), source.name, options.text_column, {}, options.turns)
        for source in sources
    )
    return iter_row_batches(filter(None, sentences), lambda sentence: sentence.character_count)


def iter_windows(
    batches: Iterable[list[Sentence]], tokenizer: Tokenizer, context_length: int
) -> Iterator[Window]:
    for sentences in batches:
        lengths, tokens = tokenizer(sentences)
        ids = tokens["token_id"].to_numpy()
        yield from split_into_windows(ids, lengths, tokenizer.affixes, context_length)


class WindowCorpus:
    """Writes `windows` to `file` until it has `max_tokens`. Only encoded tokens count, not BOS."""

    def __init__(self, file: IO[bytes], windows: Iterable[Window], max_tokens: int) -> None:
        self._file, self._offsets = file, array("q", [0])
        token_counts, hashes, self.token_count = array("q"), bytearray(), 0
        for window in windows:
            # A token that is not encoded is stored as the bitwise complement of its ID.
            data = np.where(window.rows >= 0, window.ids, ~window.ids).astype(np.int32).tobytes()
            self._offsets.append(self._offsets[-1] + file.write(data))
            hashes += blake2b(data, digest_size=8).digest()
            token_counts.append(int(np.count_nonzero(window.rows >= 0)))
            self.token_count += token_counts[-1]
            if self.token_count >= max_tokens:
                break
        self.token_counts = np.array(token_counts)  # by window
        self._hashes = np.frombuffer(hashes, np.uint64)

    def split_held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training and the held-out windows, which share no window.

        The split is by content hash, so a duplicate of a held-out window is never trained on.
        """
        indices = np.flatnonzero(self.token_counts)
        _, first_indices, groups = np.unique(self._hashes[indices], True, True)
        if len(first_indices) < 2:
            raise SaedbError(
                "Training needs at least 2 different context windows, to hold one out, but the "
                f"input has 1. Add texts, or pass a smaller {option('context')}."
            )
        cumulative_tokens = np.bincount(groups, self.token_counts[indices]).cumsum()
        target = min(_HELD_OUT_FRACTION * self.token_count, _MAX_HELD_OUT_TOKENS)
        group_count = max(int(np.searchsorted(cumulative_tokens, target, "right")), 1)
        return indices[groups >= group_count], indices[first_indices[:group_count]]

    def read_windows(self, indices: np.ndarray) -> list[Window]:
        """Return windows whose rows number their encoded tokens consecutively, from 0."""
        windows, row_count = [], 0
        for index in indices.tolist():
            self._file.seek(start := self._offsets[index])
            ids = np.frombuffer(self._file.read(self._offsets[index + 1] - start), np.int32)
            rows = np.where(ids >= 0, row_count + np.cumsum(ids >= 0) - 1, -1)
            windows.append(Window(np.where(ids >= 0, ids, ~ids), rows))
            row_count += int(self.token_counts[index])
        return windows
