"""Keeps the highest-scoring sentences of a scan, without sorting all the scores."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class ScoredSentences(NamedTuple):
    sentence_ids: np.ndarray
    scores: np.ndarray

    def select_best(self, limit: int | None) -> "ScoredSentences":
        """Return up to `limit` rows (0 or None: all), unsorted. Lower IDs win ties; NaN is last."""
        if not limit or len(self.scores) <= limit:
            return self
        scores = np.where(np.isnan(self.scores), -np.inf, self.scores)
        cutoff = np.partition(scores, -limit)[-limit]
        rows, ties = np.flatnonzero(scores > cutoff), np.flatnonzero(scores == cutoff)
        tie_count = limit - len(rows)
        ties = ties[np.argpartition(self.sentence_ids[ties], tie_count - 1)[:tie_count]]
        rows = np.concatenate([rows, ties])
        return ScoredSentences(self.sentence_ids[rows], self.scores[rows])


def merge_best_sentences(batches: Iterable[ScoredSentences], limit: int | None) -> ScoredSentences:
    best = [batch.select_best(limit) for batch in batches]
    empty = np.empty(0, np.int64), np.empty(0)
    return ScoredSentences(*map(np.concatenate, zip(empty, *best, strict=True))).select_best(limit)
