"""The `token` measure: the active features at one position of a sentence, or at every position."""

from dataclasses import replace

import numpy as np

from saeml_query.arguments import parse_integer
from saeml_query.engine.pooling import normalize_threshold
from saeml_query.engine.query_context import Columns
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.render.result import Result
from saeml_schema.errors import SaedbError, format_list
from saeml_schema.format.csr_block import CsrBlock
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.read.shard_reader import read_sentences


def read_token_features(
    selection: Selection, sentence: int, position: int | None, threshold: float | None
) -> Result:
    sentence, context = parse_integer("sentence", sentence), selection.context
    ids, threshold = selection.validate_sentence_ids([sentence]), normalize_threshold(threshold)
    saes = [sae for sae in selection.saes if selection.is_ingested(sae, ids).all()]
    blocks = {sae.name: read_sentences(context.snapshot, sae.name, ids) for sae in saes}
    if position is not None and blocks:
        position = parse_integer("position", position)
        last = max(int(block.lengths[0]) for block in blocks.values()) - 1
        if not 0 <= position <= last:
            raise SaedbError(f"Unknown position {position}. Sentence {sentence} has 0 to {last}.")
        # An explicit position selects its token even if that is a special token.
        selection = replace(selection, tokens=replace(selection.tokens, special=True))
        if selection.tokens.segments:
            _check_in_segment(selection, ids, position)

    def build_sql(sae: Sae) -> str | None:
        if (block := blocks.get(sae.name)) is None:
            return None
        mask = selection.features.build_mask(sae)
        columns = _select_activations(block, position, threshold, mask, selection.limit)
        active = context.register_arrays("active", columns, "read from the Zarr shards")
        return (
            "SELECT position, token, feature, value\n"
            f"FROM {active} JOIN {context.select_tokens(sae, ids)} USING (position)\n"
            f"WHERE {selection.build_token_condition(sae, ids)}"
        )

    # The limit has been applied per position.
    return build_result(replace(selection, limit=None), build_sql, "position, value DESC, feature")


def _select_activations(
    block: CsrBlock,
    position: int | None,
    threshold: float,
    feature_mask: np.ndarray | None,
    limit: int | None,
) -> Columns:
    """Filter one sentence's activations, and keep the `limit` highest of each position."""
    positions = np.repeat(block.compute_row_keys()[1], np.diff(block.indptr))
    is_kept = block.data > threshold
    if position is not None:
        is_kept &= positions == position
    if feature_mask is not None:
        is_kept &= feature_mask[block.indices]
    positions, features, values = positions[is_kept], block.indices[is_kept], block.data[is_kept]
    if limit:
        order = np.lexsort((-values, positions))  # stable, and a row's features are ascending
        is_best = np.ones(len(order), bool)
        is_best[limit:] = positions[limit:] != positions[:-limit]
        best = order[is_best]
        positions, features, values = positions[best], features[best], values[best]
    return {"position": positions, "feature": features.astype(np.int32), "value": values}


def _check_in_segment(selection: Selection, ids: np.ndarray, position: int) -> None:
    context, segments = selection.context, format_list(selection.tokens.segments)
    for sae in selection.saes:
        condition = f"position = {position} AND {selection.build_token_condition(sae, ids)}"
        if context.execute(f"FROM {context.select_tokens(sae, ids)} WHERE {condition}").fetchall():
            return
    raise SaedbError(f"Position {position} of sentence {ids[0]} is not in the segment {segments}.")
