"""The `info` measure and the store overview: sizes and sparsity per SAE."""

import numpy as np

from saeml_query.engine.kernels import ROLE_SKIP
from saeml_query.engine.result_builder import Rows, build_result_from_rows
from saeml_query.engine.scan import ScanChunk, TokenRoleAssigner, scan_shards
from saeml_query.engine.selection import Selection, list_sentence_columns
from saeml_query.render.result import Result
from saeml_query.render.tables import escape_controls
from saeml_schema.errors import format_count, format_list
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import parse_columns
from saeml_schema.read.snapshot import Snapshot

_COLUMNS = parse_columns(
    "model VARCHAR, hook VARCHAR, width INTEGER, sentences BIGINT, tokens BIGINT,"
    "activations BIGINT, l0 DOUBLE, explained_variance DOUBLE"
)


def _format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # a larger size would round to 1e+03
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_totals(manifest: Manifest) -> str:
    counts = {
        "sentence": manifest.texts.n_sentences,
        "token": sum(manifest.get_token_parts(model).n_tokens for model in manifest.models),
        "activation": sum(manifest.get_shards(sae).n_activations for sae in manifest.saes),
    }
    return ", ".join([*map(format_count, counts.values(), counts), _format_bytes(manifest.n_bytes)])


def compute_info(selection: Selection) -> Result:
    context, snapshot = selection.context, selection.context.snapshot
    all_ids = selection.query_ids() if selection.is_filtered else None

    def read_rows(sae: Sae) -> Rows | None:
        if all_ids is None:
            shards = context.manifest.get_shards(sae.name)
            counts = [shards.n_sentences, shards.n_tokens, shards.n_activations]
            l0_tokens = shards.n_tokens - shards.n_special
            l0_activations = shards.stats.n_non_special_activations
            if l0_activations is None:  # format 1 did not record it
                sql = f"SELECT coalesce(sum(n_tokens), 0) FROM {context.select_feature_stats(sae)}"
                l0_activations = int(context.fetch_scalar(sql))
        elif len(ids := selection.filter_ingested(sae, all_ids)):
            roles = TokenRoleAssigner(selection.tokens)
            chunks = scan_shards(snapshot, sae, ids, roles, _count_rows, presence_threshold=-np.inf)
            n_tokens, n_activations, l0_tokens, l0_activations = map(int, np.sum(list(chunks), 0))
            counts = [len(ids), n_tokens, n_activations]
        else:
            return None
        l0 = l0_activations / max(l0_tokens, 1)
        return [(sae.model, sae.hook, sae.width, *counts, l0, sae.explained_variance)]

    return build_result_from_rows(selection, read_rows, _COLUMNS)


def _count_rows(chunk: ScanChunk) -> list[int]:
    """Return the token and activation counts, then both counts without special tokens."""
    sizes, is_counted = np.diff(chunk.block.indptr), chunk.token_roles != ROLE_SKIP
    columns = np.ones_like(sizes), sizes, is_counted, sizes * is_counted
    return [int(chunk.sum_by_sentence(column).sum()) for column in columns]


def format_overview(snapshot: Snapshot) -> str:
    lines = [format_totals(snapshot.manifest)]
    if snapshot.manifest.saes:
        lines.append(f"Columns:   {format_list(list_sentence_columns(snapshot.manifest), 40)}")
        for column in ("language", "script", "source"):
            if counts := snapshot.get_value_counts(column):
                values = format_list((f"{name} ({count:,})" for name, count in counts.items()), 12)
                lines.append(f"{column.capitalize() + 's:':<11}{values}")
        lines.append(f"Segments:  {format_list(snapshot.list_segment_names())}")
    return "\n".join(map(escape_controls, lines))
