"""`export` and `pack`: write a subset of a store as DuckDB or Parquet files, or as a zip."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from saeml.operations.dataset_card import render_pack_card
from saeml_query.arguments import Names, Numbers, check_choice, to_list
from saeml_query.engine.query_context import build_in_condition
from saeml_query.engine.selection import Selection, build_selection, list_sentence_columns
from saeml_query.measures.features import compute_features
from saeml_schema.database import Connection, connect, get_duckdb_safe_directory, quote_literal
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.lineage import IS_MODEL_LABEL_SQL
from saeml_schema.format.table_schemas import SQL_TABLE_NAMES
from saeml_schema.maintain.pack import is_pack, is_pack_of_store, write_pack
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.atomic_write import check_not_input, write_atomically
from saeml_schema.write.catalog import create_portable_database

_DATABASE_SUFFIXES = (".duckdb", ".db")
_TABLES_WITH_SENTENCE = ("sentences", "segments", "tokens", "activations", "outcomes")
_TABLES_WITHOUT_SAE = ("sentences", "segments", "tokens", "outcomes")


def export_tables(
    snapshot: Snapshot,
    file: Path,
    table: str | None,
    where: str | None,
    sae: Names,
    layer: Numbers,
    force: bool,
) -> Path:
    suffix = file.suffix.lower()
    if suffix not in (*_DATABASE_SUFFIXES, ".parquet", ""):
        raise SaedbError(f"{file} must end in .duckdb or .parquet, or have no extension.")
    table_names: Sequence[str] = ["activations"] if suffix == ".parquet" else SQL_TABLE_NAMES
    if table:
        table_names = [check_choice("table", table, SQL_TABLE_NAMES)]
    _check_output_path(snapshot, file, where)
    if file.is_dir() and any(file.iterdir()):
        raise SaedbError(f"{file} exists and is not empty. Choose another name.")
    if file.is_file() and not force:
        raise SaedbError(f"{file} exists. Choose another name, or pass {option('force', True)}.")
    selection = build_selection(snapshot, where=where, sae=sae, layer=layer, limit=0)

    with write_atomically(file) as temp_path:
        is_database = suffix in _DATABASE_SUFFIXES
        if not suffix:
            temp_path.mkdir()
        with create_portable_database(temp_path) if is_database else connect() as database:
            snapshot.storage.register_filesystem(database)
            for name in table_names:
                query = _build_table_query(database, selection, name)
                if is_database:
                    database.execute(f"CREATE TABLE {name} AS {query}")
                    continue
                path = f"{get_duckdb_safe_directory(str(temp_path.parent))}/{temp_path.name}"
                target = quote_literal(path if suffix else f"{path}/{name}.parquet")
                database.execute(f"COPY ({query}) TO {target} (FORMAT parquet, COMPRESSION zstd)")
    return file


def _check_output_path(snapshot: Snapshot, file: Path, where: str | None) -> None:
    """Raise if `file` is inside the store, or is a file that the condition `where` reads."""
    target = file.resolve()
    if snapshot.root in (target, *target.parents):
        raise SaedbError(f"{file} is inside the store. Choose another path.")
    check_not_input(file, (), [where])


def _build_table_query(database: Connection, selection: Selection, name: str) -> str:
    """Return the SQL query for the rows of the table `name`, filtered by `selection`."""
    if selection.is_filtered and name == "feature_stats":  # recompute for the selection
        database.register("statistics", compute_features(selection).arrow())
        columns = "sae, layer, feature, n_tokens, n_sentences, density, mean, max"
        return f"SELECT {columns} FROM statistics"
    conditions = ["true"]
    if selection.is_filtered and name in _TABLES_WITH_SENTENCE:
        database.register("selected", {"sentence": selection.query_ids()})
        conditions.append("sentence IN (FROM selected)")
    if name not in _TABLES_WITHOUT_SAE:
        conditions.append(build_in_condition("sae", [sae.name for sae in selection.saes]))
    if name == "tokens":
        conditions.append(build_in_condition("model", [sae.model for sae in selection.saes]))
    snapshot = selection.context.snapshot
    query = f"FROM ({snapshot.views.select_table(name)}) WHERE {' AND '.join(conditions)}"
    may_quote = selection.is_filtered and name in ("labels", "feature_sets")
    if may_quote and len(selection.query_ids()) < snapshot.manifest.texts.n_sentences:
        return _omit_quotations(database, snapshot, name, query)
    return query


def _omit_quotations(database: Connection, snapshot: Snapshot, name: str, query: str) -> str:
    """Return `query`, on the table `name`, without what may quote an unselected sentence."""
    if name == "labels":
        has_quotation, noun = IS_MODEL_LABEL_SQL, "the labels by models"
        safe_query = f"{query} AND NOT {IS_MODEL_LABEL_SQL}"
    else:
        database.register("stored_sets", read_side_table(snapshot, name))
        is_group = "name IN (SELECT name FROM stored_sets WHERE group_key IS NOT NULL)"
        has_quotation = f"(origin IS NOT NULL OR {is_group})"
        noun = "the origins of sets, and any sets of groups"
        safe_query = f"SELECT * REPLACE (NULL::VARCHAR AS origin) {query} AND NOT {is_group}"
    if database.execute(f"{query} AND {has_quotation} LIMIT 1").fetchall():
        warn(
            f"The export omits {noun}, which may quote the sentences that it lacks. To get them, "
            f"export {option('table', name)} without {option('where')}."
        )
    return safe_query


def pack_store(
    snapshot: Snapshot,
    file: Path,
    where: str | None,
    sae: Names,
    layer: Numbers,
    *,
    drop_column: Names,
    model_labels: bool,
    force: bool,
) -> Path:
    _check_output_path(snapshot, file, where)
    if file.exists() and not is_pack(file):
        raise SaedbError(f"{file} exists and is not a pack. Choose another name.")
    if file.exists() and not (force or is_pack_of_store(file, snapshot)):
        raise SaedbError(
            f"{file} is a pack of another store, or of a later state of this one. Choose another "
            f"name, or pass {option('force', True)} to replace it."
        )
    selection = build_selection(snapshot, where=where, sae=sae, layer=layer)
    sentence_ids, sae_names = selection.query_ids(), [entry.name for entry in selection.saes]
    if selection.is_filtered or len(sae_names) < len(snapshot.manifest.saes):
        # A partial pack omits sentences without activations, and SAEs without sentences.
        is_used, sae_names = np.zeros(len(sentence_ids), bool), []
        for entry in selection.saes:
            if (is_ingested := selection.is_ingested(entry, sentence_ids)).any():
                is_used |= is_ingested
                sae_names.append(entry.name)
        if not len(sentence_ids := sentence_ids[is_used]):
            names = format_list(entry.name for entry in selection.saes)
            raise SaedbError(f"None of the selected sentences was ingested with the SAEs {names}.")
    if omitted_count := write_pack(
        snapshot,
        file,
        sae_names,
        sentence_ids,
        render_pack_card,
        dropped_columns=to_list(drop_column, list_sentence_columns(snapshot.manifest)),
        keeps_model_labels=model_labels,
    ):
        warn(
            f"The pack omits {format_count(omitted_count, 'label')} by models, which may quote the "
            f"sentences that it lacks. To include them, add {option('model_labels', True)}."
        )
    return file
