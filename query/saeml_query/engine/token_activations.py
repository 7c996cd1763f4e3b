"""Reads the per-token values of a few features, for `show` and for token heatmaps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from saeml_query.engine.query_context import QueryContext, load_sql_templates
from saeml_query.engine.result_builder import build_labels_sql, build_neuronpedia_url
from saeml_query.engine.scan import ScanChunk, TokenRoleAssigner, scan_shards
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_filter import TokenFilter
from saeml_query.render.token_heatmap import HeatmapPanel, TokenActivation
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, cli_or_python
from saeml_schema.format.manifest_schema import EXAMPLE_CONTEXT_CHARS, Sae

format_sql = load_sql_templates(__file__)
MAX_HEATMAP_SENTENCES = 2_000
_CONTEXT_TOKENS = 6 * EXAMPLE_CONTEXT_CHARS  # a character may be split into 4 byte tokens


class SentenceActivations(NamedTuple):
    text: str
    tags: str  # language and script
    tokens: list[TokenActivation]


def query_token_activations(
    selection: Selection, sae: Sae, sorted_ids: np.ndarray, features: Sequence[int]
) -> str:
    """Return SQL with a row per selected token and feature. An inactive feature has value 0."""
    context, is_requested = selection.context, np.zeros(sae.width, bool)
    is_requested[list(features)] = True

    def extract_columns(chunk: ScanChunk) -> list[np.ndarray]:
        block = chunk.block
        entries = np.flatnonzero(is_requested.take(block.indices))
        rows = np.searchsorted(block.indptr, entries, side="right") - 1
        keys = [column[rows] for column in block.compute_row_keys()]
        return [*keys, block.indices[entries].astype(np.int32), block.data[entries]]

    roles = TokenRoleAssigner(TokenFilter(special=True))
    chunks = scan_shards(context.snapshot, sae, sorted_ids, roles, extract_columns)
    arrays = map(np.concatenate, zip(*chunks, strict=True))
    columns = dict(zip(("sentence", "position", "feature", "value"), arrays, strict=True))
    return format_sql(
        "token_values",
        features=list(features) or "[NULL]",
        tokens=context.select_tokens(sae, sorted_ids),
        condition=selection.build_token_condition(sae, sorted_ids),
        active=context.register_arrays("active", columns, "read from the Zarr shards"),
    )


def read_sentence_activations(
    selection: Selection,
    sae: Sae,
    sorted_ids: np.ndarray,
    feature: int | None,
    centers: Mapping[int, int] | None = None,
) -> dict[int, SentenceActivations]:
    """With `centers`, a position per sentence ID, read only the tokens of an example's context."""
    if len(sorted_ids) > MAX_HEATMAP_SENTENCES:
        raise SaedbError(
            f"A heatmap shows at most {MAX_HEATMAP_SENTENCES:,} sentences, got "
            f"{len(sorted_ids):,}. Use {cli_or_python('--format csv', '.df()')}."
        )
    if not len(sorted_ids):
        return {}
    context, features = selection.context, [] if feature is None else [feature]
    with context.open_temp_scope():
        sql = "SELECT sentence, text, concat_ws(' ', language, script)"
        texts = context.execute(f"{sql} FROM {context.select_texts(sorted_ids)}").fetchall()
        values = query_token_activations(selection, sae, sorted_ids, features)
        if centers:
            columns = {"sentence": np.array(list(centers)), "center": np.array([*centers.values()])}
            table = context.register_arrays("centers", columns, "the examples' positions")
            values = format_sql(
                "near_centers", values=values, centers=table, radius=_CONTEXT_TOKENS
            )
        sql = "SELECT sentence, position, token, segment, start, stop, value"
        rows = context.execute(f"{sql} FROM ({values}) ORDER BY ALL").fetchall()
    by_id = {sentence_id: SentenceActivations(text, tags, []) for sentence_id, text, tags in texts}
    for sentence_id, *token in rows:
        by_id[sentence_id].tokens.append(TokenActivation(*token))
    return by_id


def create_feature_panel(context: QueryContext, sae: Sae, feature: int | None) -> HeatmapPanel:
    """Return an empty panel with the feature's label and Neuronpedia link."""
    labels, base_url = build_labels_sql(context, sae), build_neuronpedia_url(sae)
    sql = f"SELECT any_value(label) FROM {labels} WHERE feature = {quote_literal(feature)}"
    url = f"{base_url}{feature}" if base_url and feature is not None else None
    return HeatmapPanel(sae.name, feature, context.fetch_scalar(sql), url)
