"""Predicate pushdown: runs a user's SELECT on only the files that its WHERE clause can match.

`FROM activations WHERE sentence = 7` would otherwise verify and open every index file of the store,
and scan one in full, since an index is sorted by feature. `sql_parser.find_table_predicates`
extracts each table's equality predicates. Here they become a temporary view that shadows the table
and omits only rows that the query would filter out.
"""

from collections.abc import Sequence

import numpy as np

from saeml_schema.database import Connection
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import SIDE_TABLES
from saeml_schema.read.shard_reader import read_sentences
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.read.sql_parser import Predicates, find_table_predicates


def open_query_cursor(
    snapshot: Snapshot, sql: str, parameters: Sequence[object] | None = None
) -> Connection:
    """Open a cursor with predicate pushdown applied. It is valid only for the one SELECT `sql`."""
    cursor = snapshot.open_cursor()
    for table, predicates in find_table_predicates(cursor, sql, parameters).items():
        if view_sql := _push_down_predicates(snapshot, cursor, table, predicates):
            cursor.execute(f"CREATE TEMP VIEW {table} AS {view_sql}")
        else:
            snapshot.create_view(table)
    return cursor


def _push_down_predicates(
    snapshot: Snapshot, cursor: Connection, table: str, predicates: Predicates
) -> str | None:
    """Return the SQL of a pruned view of `table`, or None if `predicates` prune nothing."""
    manifest, views = snapshot.manifest, snapshot.views
    ids = np.array(sorted(predicates.get("sentence", ())), np.int64)
    saes = [sae for sae in manifest.saes.values() if sae.name in predicates.get("sae", [sae.name])]
    saes = [sae for sae in saes if sae.layer in predicates.get("layer", [sae.layer])]
    match table:
        case "sentences" if len(ids):
            return views.select_sentences(manifest.texts.find_parts(ids))
        case "segments" if len(ids):
            return views.select_segments(manifest.texts.find_parts(ids))
        case "tokens" if len(ids):
            return views.select_tokens(ids)
        case "activations" if len(ids):
            scans = {sae.name: _select_from_shards(snapshot, cursor, sae, ids) for sae in saes}
            return views.select_activations(scans, manifest.texts.find_parts(ids))
        case "activations" if predicates:
            features, names = predicates.get("feature"), [sae.name for sae in saes]
            scans = {sae: views.select_index(manifest.get_shards(sae), features) for sae in names}
            return views.select_activations(scans)
        case "feature_stats" if len(saes) < len(manifest.saes):
            return views.select_feature_stats(saes)
    if "sae" in predicates and table in SIDE_TABLES and "sae" in SIDE_TABLES[table].columns:
        return views.select_side_table(table, predicates["sae"])
    return None


def _select_from_shards(snapshot: Snapshot, cursor: Connection, sae: Sae, ids: np.ndarray) -> str:
    """Return SQL for the index rows of the sorted sentence `ids`, decoded from the Zarr shards."""
    block = read_sentences(snapshot, sae.name, ids)
    if not len(block.data):
        return snapshot.views.select_index([])
    row_sizes = np.diff(block.indptr)
    sentences, positions = block.compute_row_keys()
    columns = {
        "feature": block.indices.astype(np.int32),
        "sentence": np.repeat(sentences, row_sizes),
        "position": np.repeat(positions, row_sizes),
        "value": np.ascontiguousarray(block.data),
    }
    table = f"_activations_{list(snapshot.manifest.saes).index(sae.name)}"
    cursor.register(table, columns)
    parts = snapshot.require_token_parts(sae.model, block.sentences)
    return f"""
        SELECT feature, sentence, position, segment, value FROM {table} JOIN (
            SELECT sentence, position, segment FROM ({snapshot.views.select_token_parts(parts)})
            WHERE sentence IN ({", ".join(map(str, block.sentences.tolist()))})
        ) USING (sentence, position)"""
