"""The `similar` measure: a sentence's nearest neighbours by Jaccard or cosine similarity."""

from dataclasses import replace
from typing import get_args

import numpy as np

from saeml_query.arguments import Metric, Pool, check_choice, parse_integer
from saeml_query.engine.best_sentences import ScoredSentences, merge_best_sentences
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.scan import ScanChunk
from saeml_query.engine.selection import Selection
from saeml_query.engine.vectors import SentenceVectors, compute_jaccard_index
from saeml_query.render.result import Result
from saeml_schema.errors import warn
from saeml_schema.format.manifest_schema import Sae

_DEFAULT_LIMIT = 20


def find_similar(
    selection: Selection,
    sentence: int,
    metric: Metric,
    pool: Pool,
    threshold: float,
    query_selection: Selection | None = None,
) -> Result:
    """Pass `query_selection` if `sentence` is in another store with the same SAEs."""
    is_cosine = check_choice("metric", metric, get_args(Metric)) == "cosine"
    sentence, context = parse_integer("sentence", sentence), selection.context
    if selection.limit is None:
        selection = replace(selection, limit=_DEFAULT_LIMIT)
    source, candidate_ids = query_selection or selection, selection.query_ids()
    query_ids = source.validate_sentence_ids([sentence])
    if not query_selection:
        candidate_ids = candidate_ids[candidate_ids != sentence]

    def build_sql(sae: Sae) -> str | None:
        if not source.is_ingested(sae, query_ids).all():
            return None
        ids = selection.filter_ingested(sae, candidate_ids)
        pooler = query_pooler = SentencePooler(selection, sae, pool, threshold, len(ids), is_cosine)
        if query_selection:
            query_pooler = SentencePooler(source, sae, pool, threshold, 1, is_cosine)
        vector = query_pooler.pool_sentences(query_ids)
        if not len(vector.features):
            subject = "The text" if query_selection else f"Sentence {sentence}"
            warn(f"{subject} has no features of {sae.name} at these settings.")
        query = np.zeros(sae.width, np.float32)
        query[vector.features] = vector.values if is_cosine else 1
        score = _compute_cosine if is_cosine else _compute_jaccard

        def score_chunk(chunk: ScanChunk) -> ScoredSentences:
            scores = score(pooler.pool_chunk(chunk), query)
            return ScoredSentences(chunk.sentence_ids, scores).select_best(selection.limit)

        ids, scores = merge_best_sentences(pooler.map_chunks(ids, score_chunk), selection.limit)
        columns = {"sentence": ids, "similarity": scores}
        nearest = context.register_arrays("nearest", columns, f"{metric} to sentence {sentence}")
        texts = f"(SELECT sentence, text FROM {context.select_texts(np.sort(ids))})"
        return f"SELECT sentence, similarity, text FROM {nearest} JOIN {texts} USING (sentence)"

    return build_result(selection, build_sql, "similarity DESC, sentence")


def _compute_jaccard(sets: SentenceVectors, query: np.ndarray) -> np.ndarray:
    shared = sets.sum_rows((query != 0).take(sets.features))
    return compute_jaccard_index(shared, sets.sizes, np.count_nonzero(query, axis=0))


def _compute_cosine(vectors: SentenceVectors, query: np.ndarray) -> np.ndarray:
    values, query = vectors.values.astype(np.float64), query.astype(np.float64)
    with np.errstate(invalid="ignore"):
        products = vectors.sum_rows(query.take(vectors.features) * values)
        return np.asarray(products / np.sqrt(vectors.sum_rows(values * values) * (query @ query)))
