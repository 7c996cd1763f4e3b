"""Finds the best correlations of rare features, in time proportional to their coactivations.

If two features are never active together, their dot product is 0 and their correlation is
`-offset(x) * offset(y)`, where an offset is `scaled_sum * inverse_norm`. So the best such partner
is the first, in order of offset, that is absent from the feature's sparse row of dot products.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from saeml_query.engine.kernels import TIE_TOLERANCE
from saeml_schema.format.id_ranges import compute_offsets


class Moments(NamedTuple):
    scaled_sums: np.ndarray
    inverse_norms: np.ndarray  # NaN for a constant feature
    active_counts: np.ndarray  # rows in which the feature is active
    row_count: int

    @property
    def offsets(self) -> np.ndarray:
        return np.asarray(self.scaled_sums * self.inverse_norms)

    def bound_disjoint_correlations(self, other_offsets: np.ndarray) -> np.ndarray:
        """Return the highest correlation that each of `other_offsets` can have at dot product 0."""
        low, high = np.fmin.reduce(self.offsets), np.fmax.reduce(self.offsets)
        return np.asarray(np.maximum(-other_offsets * low, -other_offsets * high))


class BestMatches(NamedTuple):
    correlations: np.ndarray  # -inf for a feature without a match
    matches: np.ndarray  # -1 for a feature without a match

    @classmethod
    def create_empty(cls, width: int) -> "BestMatches":
        return cls(np.full(width, -np.inf), np.full(width, -1))

    @classmethod
    def from_pairs(
        cls, width: int, features: np.ndarray, candidates: np.ndarray, scores: np.ndarray
    ) -> "BestMatches":
        """Select each feature's best candidate. A NaN score is ignored."""
        best = cls.create_empty(width)
        np.maximum.at(best.correlations, features, np.where(np.isnan(scores), -np.inf, scores))
        ties = np.flatnonzero(scores >= best.correlations[features] - TIE_TOLERANCE)
        best.matches[features[ties]] = candidates[ties]
        np.minimum.at(best.matches, features[ties], candidates[ties])
        return best

    def update(self, other: "BestMatches") -> None:
        """Take the matches of `other` that are better, or tied and lower."""
        margins = np.where(other.matches < self.matches, -TIE_TOLERANCE, TIE_TOLERANCE)
        is_better = other.correlations - margins > self.correlations
        self.correlations[is_better] = other.correlations[is_better]
        self.matches[is_better] = other.matches[is_better]


MatchesPair = tuple[BestMatches, BestMatches]  # source to target, and target to source


class SparseMatcher:
    def __init__(self, source: Moments, target: Moments) -> None:
        self._source, self._target = source, target
        self._bounds = target.bound_disjoint_correlations(source.offsets)
        self._orders: dict[float, np.ndarray] = {}  # by the sign of a source feature's offset

    def match_tile(self, features: np.ndarray, products: csr_array) -> MatchesPair:
        """Match the source `features`, given a row of dot products for each.

        The matches from target to source consider only the stored products.
        """
        source, target, sizes = self._source, self._target, np.diff(products.indptr)
        source_width, target_width = len(source.scaled_sums), len(target.scaled_sums)
        rows, columns = np.repeat(features, sizes), products.indices.astype(np.intp)
        scores = products.data - source.scaled_sums[rows] * target.scaled_sums[columns]
        scores *= source.inverse_norms[rows] * target.inverse_norms[columns]
        forward = BestMatches.from_pairs(source_width, rows, columns, scores)
        is_uncertain = forward.correlations[features] - TIE_TOLERANCE <= self._bounds[features]
        signs = np.sign(source.offsets[features])
        for sign in np.unique(signs[is_uncertain]):
            indices = np.flatnonzero(is_uncertain & (signs == sign))
            forward.update(self._match_disjoint(features[indices], products[indices], sign))
        return forward, BestMatches.from_pairs(target_width, columns, rows, scores)

    def _match_disjoint(
        self, features: np.ndarray, products: csr_array, sign: float
    ) -> BestMatches:
        """Match each of `features` among the target features that its row of `products` lacks."""
        order, sizes = self._get_order(sign), np.diff(products.indptr)
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order))
        # A row of n entries lacks one of the ranks 0 to n, so it needs n + 1 flags.
        starts = compute_offsets(sizes + 1)
        is_free, entry_ranks = np.ones(starts[-1], bool), ranks[products.indices]
        flags = np.repeat(starts[:-1], sizes) + entry_ranks
        is_free[flags[entry_ranks < np.repeat(sizes, sizes)]] = False
        free_flags = np.flatnonzero(is_free)
        first_ranks = free_flags[np.searchsorted(free_flags, starts[:-1])] - starts[:-1]
        features, candidates = features[sizes < len(order)], order[first_ranks[sizes < len(order)]]
        scores = -self._source.offsets[features] * self._target.offsets[candidates]
        return BestMatches.from_pairs(len(self._bounds), features, candidates, scores)

    def _get_order(self, sign: float) -> np.ndarray:
        """Sort the target features by `sign * offset`, then by index. Constant ones are last."""
        if sign not in self._orders:
            order = np.argsort(keys := sign * self._target.offsets)
            is_new_value = ~(np.diff(keys[order], prepend=-np.inf) <= TIE_TOLERANCE)
            self._orders[sign] = order[np.lexsort((order, np.cumsum(is_new_value)))]
        return self._orders[sign]
