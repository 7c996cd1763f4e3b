"""Reads the pooled values of a few chosen features, for `rank`, `probe` and the reports."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from saeml_query.arguments import Pool
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.pooling import SentencePooler, normalize_pool, normalize_threshold
from saeml_query.engine.scan import ScanChunk
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_literal
from saeml_schema.format.manifest_schema import Sae

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_INDEX_FEATURES = 10  # above this count, one shard scan is cheaper than index lookups


class PooledEntries(NamedTuple):
    rows: np.ndarray  # indices into the sentence IDs
    columns: np.ndarray  # indices into the features
    values: np.ndarray


def iter_pooled_entries(
    selection: Selection,
    sae: Sae,
    sorted_ids: np.ndarray,
    *,
    features: np.ndarray,
    pool: Pool,
    threshold: float | None,
) -> Iterator[PooledEntries]:
    """Yield batches of the pooled values above `threshold`. `features` must be sorted."""
    if normalize_pool(pool) == "any" and len(features) <= MAX_INDEX_FEATURES:
        context = selection.context
        maxima = context.fetch_arrays(
            "SELECT sentence, feature, max(value) AS value\n"
            f"FROM {context.select_index_rows(sae, features.tolist(), sorted_ids)}\n"
            f"WHERE {selection.build_token_condition(sae, sorted_ids)} "
            f"AND value > {quote_literal(normalize_threshold(threshold))}\n"
            "GROUP BY ALL ORDER BY feature"
        )
        rows = np.searchsorted(sorted_ids, maxima["sentence"])
        yield PooledEntries(rows, np.searchsorted(features, maxima["feature"]), maxima["value"])
        return
    selection = replace(selection, features=FeatureFilter({sae.name: features}))
    pooler = SentencePooler(selection, sae, pool, threshold, len(sorted_ids))

    def pool_chunk(chunk: ScanChunk) -> PooledEntries:
        vectors = pooler.pool_chunk(chunk)
        rows = np.repeat(np.searchsorted(sorted_ids, vectors.sentence_ids), vectors.sizes)
        return PooledEntries(rows, np.searchsorted(features, vectors.features), vectors.values)

    yield from pooler.map_chunks(sorted_ids, pool_chunk)


def read_pooled_columns(
    selection: Selection,
    sae: Sae,
    sorted_ids: np.ndarray,
    *,
    features: np.ndarray,
    pool: Pool,
    threshold: float | None,
) -> "csc_array":
    """Return a float64 matrix with a row per sentence, and a column per sorted feature."""
    from scipy.sparse import csc_array

    batches = iter_pooled_entries(
        selection, sae, sorted_ids, features=features, pool=pool, threshold=threshold
    )
    rows, columns, values = map(np.concatenate, zip(*batches, strict=True))
    return csc_array((values, (rows, columns)), (len(sorted_ids), len(features)), np.float64)
