"""Deduplicates sentences into observations, so that tests and intervals count each input once.

Two sentences are one observation if their selected tokens are equal, and so is the context that
the model attended to: the prefix in a causal model, and the whole text in an encoder. A thousand
prompts that start with the same instruction are one observation of that instruction.

A store may not record whether its model is causal, and appended activations need not be a function
of the text. The causal and the encoder rule are then each tested on a sample of the duplicates that
the rule finds, and a rule is used only if their stored activations agree.
"""

from dataclasses import replace

import numpy as np

from saeml_query.arguments import Pool
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.pooling import SentencePooler, normalize_pool
from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.scan import HAS_LETTER_SQL
from saeml_query.engine.selection import Selection
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
_SEED = 1_729  # unlikely to equal the seed with which users split their data
_MAX_TESTED_DUPLICATES = 9
_MAX_RELATIVE_DISTANCE = 0.1  # between equal inputs, from rounding and batching


class ObservationIndex:
    """Maps sentence IDs to observation IDs, cached per model and pooling method."""

    def __init__(self, selection: Selection, sorted_ids: np.ndarray) -> None:
        self._selection, self._ids = selection, sorted_ids
        self._cache: dict[tuple[str, str], np.ndarray] = {}

    def get_ids(self, sae: Sae, pool: Pool, sentence_ids: np.ndarray) -> np.ndarray:
        pool = normalize_pool(pool)
        if self._depends_on_full_text(pool) or pool == "mean":
            pool = "any"
        if (sae.model, pool) not in self._cache:
            self._cache[sae.model, pool] = self._assign_ids(sae, pool)
        return self._cache[sae.model, pool][np.searchsorted(self._ids, sentence_ids)]

    def _depends_on_full_text(self, pool: Pool) -> bool:
        """Return whether `pool` reads the last token, which attends to the whole text."""
        return not self._selection.tokens.segments and pool != "last-word"

    def _assign_ids(self, sae: Sae, pool: Pool) -> np.ndarray:
        is_causal = self._selection.context.manifest.models[sae.model].causal
        if is_causal is not None:
            return self._deduplicate(sae, pool, is_causal)
        for is_causal in (False,) if self._depends_on_full_text(pool) else (True, False):
            first_indices = self._deduplicate(sae, pool, is_causal)
            if self._have_equal_activations(sae, pool, first_indices):
                return first_indices
        return np.arange(len(self._ids))

    def _deduplicate(self, sae: Sae, pool: Pool, is_causal: bool) -> np.ndarray:
        """Return, for each sentence, the index of the first sentence of the same observation."""
        context, ids = self._selection.context, self._ids
        with context.open_temp_scope():
            if self._depends_on_full_text(pool):
                sql = f"SELECT sentence, hash(text) AS key FROM {context.select_texts(ids)}"
            else:
                condition = self._selection.build_token_condition(sae, ids)
                sql = format_sql(
                    "observation_keys",
                    tokens=context.select_tokens(sae, ids),
                    condition=condition + (f" AND {HAS_LETTER_SQL}" if pool == "last-word" else ""),
                    is_pooled="position = last" if pool.startswith("last") else "is_selected",
                    is_attended="position <= last" if is_causal else "true",
                )
            rows = context.fetch_arrays(sql)
        keys = np.zeros(len(ids), np.uint64)
        keys[np.searchsorted(ids, rows["sentence"])] = rows["key"]
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return first_indices[inverse]

    def _have_equal_activations(self, sae: Sae, pool: Pool, first_indices: np.ndarray) -> bool:
        is_ingested = self._selection.is_ingested(sae, self._ids)
        is_duplicate = first_indices != np.arange(len(first_indices))
        duplicates = np.flatnonzero(is_duplicate & is_ingested & is_ingested[first_indices])
        # One duplicate per observation comes first, so that a large observation cannot dominate.
        order = np.argsort(~is_first_occurrence(first_indices[duplicates]), kind="stable")
        if not len(duplicates := duplicates[order][:_MAX_TESTED_DUPLICATES]):
            return False
        pairs = self._ids[np.array([first_indices[duplicates], duplicates])]
        selection = replace(self._selection, features=FeatureFilter())
        pooler = SentencePooler(selection, sae, pool, None, pairs.size)
        vectors, distances = pooler.pool_sentences(sort_unique(pairs)), []
        for pair in pairs.T:
            sparse, dense = vectors.take(pair), np.zeros((2, sae.width))
            dense[np.repeat([0, 1], sparse.sizes), sparse.features] = sparse.values
            if norm := np.linalg.norm(dense, axis=1).max():
                distances.append(np.linalg.norm(dense[0] - dense[1]) / norm)
        return bool(distances) and bool(np.median(distances) <= _MAX_RELATIVE_DISTANCE)


def is_first_occurrence(*columns: np.ndarray) -> np.ndarray:
    """Return a mask of the first row with each combination of values in `columns`."""
    order = np.lexsort(columns)
    is_first = np.ones(len(order), bool)
    is_first[order[1:]] = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    return is_first


def sample_representatives(observation_ids: np.ndarray) -> np.ndarray:
    """Return a mask of one random sentence per observation.

    An observation on both sides is thus assigned to one side, with probability proportional to its
    sentence count there. Counting it twice would overrepresent common texts on the smaller side.
    """
    order = np.random.default_rng(_SEED).permutation(len(observation_ids))
    is_selected = np.empty(len(order), bool)
    is_selected[order] = is_first_occurrence(observation_ids[order])
    return is_selected


def select_independent_pairs(*columns: np.ndarray) -> np.ndarray:
    """Return a mask of pairs such that no ID repeats within a column (a greedy matching).

    `columns` are each side's observation IDs, and optionally cluster IDs. Distinct pairs are
    visited in seeded order, and one is skipped if it shares an ID with a selected pair.
    """
    is_selected = is_first_occurrence(*columns)
    rows = np.flatnonzero(is_selected)
    has_conflict = np.any([np.bincount(ids[rows])[ids[rows]] > 1 for ids in columns], axis=0)
    conflicts = np.random.default_rng(_SEED).permutation(rows[has_conflict])
    used_ids: set[tuple[int, int]] = set()
    for row, row_ids in zip(conflicts, np.array(columns).T[conflicts].tolist(), strict=True):
        if used_ids.isdisjoint(enumerate(row_ids)):
            used_ids.update(enumerate(row_ids))
        else:
            is_selected[row] = False
    return is_selected
