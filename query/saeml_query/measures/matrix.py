"""Reads activations as a SciPy sparse matrix."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from saeml_query.arguments import Pool, parse_integer, resolve_sae
from saeml_query.engine.pooling import SentencePooler, normalize_threshold
from saeml_query.engine.result_builder import build_not_ingested_error
from saeml_query.engine.scan import read_token_matrix
from saeml_query.engine.selection import Selection
from saeml_schema.errors import SaedbError
from saeml_schema.read.shard_reader import read_block
from saeml_schema.read.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array


class Matrix(NamedTuple):
    values: "csr_array"  # one column per feature
    keys: "pd.DataFrame"  # identifies each row of `values`


def read_matrix(selection: Selection, pool: Pool | None, threshold: float | None) -> Matrix:
    context, limit = selection.context, selection.limit or None
    sae = resolve_sae(context.manifest, [sae.name for sae in selection.saes])
    if not len(ids := selection.filter_ingested(sae)[:limit]):
        raise build_not_ingested_error(selection)
    if pool:
        pooler = SentencePooler(selection, sae, pool, threshold, len(ids))
        values = pooler.pool_sentences(ids).take(ids).to_csr(sae.width)
        values.sort_indices()
        keys = context.execute(f"FROM {context.select_texts(ids)} ORDER BY sentence").df()
        return Matrix(values, keys)
    values = read_token_matrix(context.snapshot, sae, ids, selection.tokens)
    if threshold is not None:
        values.data[values.data <= normalize_threshold(threshold)] = 0
    if (mask := selection.features.build_mask(sae)) is not None:
        values.data[~mask[values.indices]] = 0
    values.eliminate_zeros()
    keys = context.execute(
        f"SELECT sentence, position, token, segment FROM {context.select_tokens(sae, ids)} "
        f"WHERE {selection.build_token_condition(sae, ids)} ORDER BY sentence, position"
    ).df()
    return Matrix(values[:limit], keys[:limit]) if limit else Matrix(values, keys)


def read_sentence_matrix(
    snapshot: Snapshot, sentence: int, sae: str | None, layer: int | None
) -> "csr_array":
    sae_name = resolve_sae(snapshot.manifest, sae, layer).name
    ids = np.array([parse_integer("sentence", sentence)])
    for shard in snapshot.manifest.get_shards(sae_name).find_parts(ids):
        return read_block(snapshot, shard, ids).to_matrix()
    raise SaedbError(f"{sae_name} has no sentence {sentence}.")
