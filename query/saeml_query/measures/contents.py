"""Lists a store's SAEs, columns, segments and tables, without reading any activations."""

from typing import NamedTuple

from saeml_query.arguments import resolve_saes
from saeml_query.engine.selection import list_sentence_columns
from saeml_schema.format.column_types import SQL_TYPES, get_user_column_types
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import SQL_TABLE_NAMES
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.read.views import ViewBuilder


class Contents(NamedTuple):
    saes: list[Sae]  # sorted by model and layer
    columns: list[str]  # of `sentences`
    segments: list[str]
    values: dict[str, dict[str, int]]  # sentence counts per language, script and source
    n_sentences: int
    n_activations: int
    commit: int  # increases with every write


def read_contents(snapshot: Snapshot) -> Contents:
    manifest = snapshot.manifest
    return Contents(
        resolve_saes(manifest) if manifest.saes else [],
        list_sentence_columns(manifest),
        snapshot.list_segment_names(),
        {name: snapshot.get_value_counts(name) for name in ("language", "script", "source")},
        manifest.texts.n_sentences,
        sum(manifest.get_shards(name).n_activations for name in manifest.saes),
        manifest.commit,
    )


def describe_tables(snapshot: Snapshot) -> dict[str, dict[str, str]]:
    """Return each table's column types. An empty manifest is used, so no file is opened."""
    empty_views, tables = ViewBuilder(Manifest(), lambda *_: []), {}
    with snapshot.open_cursor() as cursor:
        for name in SQL_TABLE_NAMES:
            relation = cursor.sql(empty_views.select_table(name))
            tables[name] = dict(zip(relation.columns, map(str, relation.types), strict=True))
    user_columns = get_user_column_types(snapshot.manifest)
    tables["sentences"] |= {name: SQL_TYPES[dtype] for name, dtype in user_columns.items()}
    return tables
