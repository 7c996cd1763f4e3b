"""The baseline of the Jaccard index: the overlap of sentences that are not a pair.

Long sentences have large feature sets, which overlap by chance, and partners have similar lengths.
So each left sentence is compared with the non-partners that are nearest to its partner in length.
Without lengths, it is compared with every right observation once, or with a sample of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from saeml_query.engine.comparison.observations import is_first_occurrence
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.vectors import SentenceVectors, compute_jaccard_index, iter_pairwise_jaccard

MAX_EXACT_BASELINE_PAIRS = 500  # distinct pairs; above this, the mismatches are sampled
_BASELINE_FEATURE_BUDGET, _MAX_SHIFTS = 4e6, 20  # a sampled baseline's features and cyclic shifts
_MAX_NEIGHBOURS, _PAIRS_PER_NEIGHBOUR = 7, 20  # few pairs have few neighbours of similar length
_MIXED_CATEGORY = -1  # of an observation whose sentences are in several categories


class Baseline(NamedTuple):
    """The arrays have a value per pair, which is NaN if its left sentence has no mismatch."""

    mean: float
    by_pair: np.ndarray  # the mean overlap of the left sentence's mismatches
    # How much the right sentence raises other pairs' baselines. The excess does not vary with it.
    right_influence: np.ndarray


@dataclass(frozen=True)
class ObservedPairs:
    """Matched pairs. A 2-D array has shape (2, pair count): the left side, then the right."""

    sentence_ids: np.ndarray
    observation_ids: np.ndarray
    categories: np.ndarray | None  # group IDs by `--unlike`, in which a mismatch must differ
    right_lengths: np.ndarray | None  # None if mismatches are not matched by length

    def compute_baseline(
        self, pooler: SentencePooler, feature_sets: SentenceVectors, sample: np.ndarray, seed: int
    ) -> Baseline:
        """Return the Jaccard index of mismatches among the pairs with indices `sample`."""
        if len(sample) <= MAX_EXACT_BASELINE_PAIRS:
            i, j, scores = self._score_all_mismatches(pooler, feature_sets, sample)
        else:
            i, j, scores = self._score_sampled_mismatches(pooler, feature_sets, sample, seed)
        (left, right), id_count = self.observation_ids, int(self.observation_ids.max()) + 1
        counts = np.bincount(left[i], minlength=id_count)
        with np.errstate(invalid="ignore"):
            means = np.bincount(left[i], scores, id_count) / counts
        influence = np.bincount(right[j], (scores - means[left[i]]) / counts[left[i]], id_count)
        return Baseline(float(scores.mean()) if len(i) else np.nan, means[left], influence[right])

    def _score_all_mismatches(
        self, pooler: SentencePooler, feature_sets: SentenceVectors, sample: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mismatches' left and right pair indices, and their Jaccard indices."""
        i, j = (sample[is_first_occurrence(side[sample])] for side in self.observation_ids)
        sets = map(feature_sets.take, (self.sentence_ids[0, i], self.sentence_ids[1, j]))
        blocks = iter_pairwise_jaccard(next(sets), next(sets), pooler.sae.width)
        scores = np.concatenate([block for _, block in blocks])
        is_valid = self._are_mismatched(i[:, None], j) & ~np.isnan(scores)
        if (lengths := self.right_lengths) is not None:
            distances = np.where(is_valid, np.abs(lengths[i, None] - lengths[j]), np.inf)
            count = min(max(len(j) // _PAIRS_PER_NEIGHBOUR, 2), _MAX_NEIGHBOURS, len(j))
            is_valid &= distances <= np.partition(distances, count - 1)[:, [count - 1]]  # with ties
        rows, columns = np.nonzero(is_valid)
        return i[rows], j[columns], scores[is_valid]

    def _score_sampled_mismatches(
        self, pooler: SentencePooler, feature_sets: SentenceVectors, sample: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Use each sentence equally often. Smaller feature sets allow more mismatches."""
        features_per_shift = len(sample) * (feature_sets.sizes.mean() + 1)
        n_shifts = int(np.clip(_BASELINE_FEATURE_BUDGET // features_per_shift, 1, _MAX_SHIFTS))
        order, ranks = np.random.default_rng(seed).permutation(sample), np.arange(len(sample))
        shifts = np.arange(1, n_shifts + 1)[:, None]
        if self.right_lengths is None:
            others = (ranks - shifts) % len(sample)
        else:  # exclusive-or exchanges neighbours, and does not wrap from longest to shortest
            order = order[np.argsort(self.right_lengths[order], kind="stable")]
            others = np.minimum(ranks ^ shifts[:_MAX_NEIGHBOURS], len(sample) - 1)
        i, j = np.tile(order, len(others)), order[others.ravel()]
        sides = self.sentence_ids[0, i], self.sentence_ids[1, j]
        scores = compute_jaccard_index(*pooler.count_overlaps(feature_sets, sides))
        is_valid = self._are_mismatched(i, j) & ~np.isnan(scores)
        return i[is_valid], j[is_valid], scores[is_valid]

    def _are_mismatched(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Return whether the left of pair `i` and the right of pair `j` are a valid mismatch."""
        (left, right), id_count = self.observation_ids, int(self.observation_ids.max()) + 1

        def pack_unordered(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return np.asarray(np.minimum(x, y) * id_count + np.maximum(x, y))

        matched, keys = np.sort(pack_unordered(left, right)), pack_unordered(left[i], right[j])
        is_valid = matched.take(np.searchsorted(matched, keys), mode="clip") != keys
        if self.categories is not None:
            left, right = map(_mark_mixed_categories, self.observation_ids, self.categories)
            is_valid &= (left[i] != right[j]) | (left[i] == _MIXED_CATEGORY)
        return np.asarray(is_valid)


def _mark_mixed_categories(observation_ids: np.ndarray, categories: np.ndarray) -> np.ndarray:
    n_categories = np.bincount(observation_ids[is_first_occurrence(observation_ids, categories)])
    return np.where(n_categories[observation_ids] > 1, _MIXED_CATEGORY, categories)
