"""Writes `catalog.duckdb`, the store's tables as views for stock DuckDB. saedb never reads it.

The views glob directories and filter by the files that the manifest lists at query time, so only a
commit that adds an SAE, a column or a side table must rewrite the catalog.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from saeml_schema.database import Connection, connect, get_duckdb_safe_directory, quote_literal
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Part, Shard, TextPart, TokenPart
from saeml_schema.format.manifest_tree import PartTree
from saeml_schema.format.table_schemas import SIDE_TABLES, SQL_TABLE_NAMES, Columns
from saeml_schema.read.views import Features, LayoutScan, ViewBuilder, build_union

# A glob names the manifest, since DuckDB resolves a plain name in the working directory first.
_MANIFEST_PARTS_SQL = """
    WITH RECURSIVE sections AS MATERIALIZED (
        SELECT parse_filename(filename) AS name, content FROM read_text('sections/*.json')
    ), listed(name) AS (
        SELECT parse_filename(unnest(flatten([
            [json_extract_string(content, '$.texts.file.path')],
            json_extract_string(content, '$.tokens.*.file.path'),
            json_extract_string(content, '$.shards.*.file.path')
        ]))) FROM read_text('manifest.jso[n]')
        UNION ALL
        SELECT parse_filename(unnest(json_extract_string(content, '$.sections[*].file.path')))
        FROM listed JOIN sections USING (name)
    )
    SELECT unnest(json_extract(content, '$.parts[*]')) AS part
    FROM listed JOIN sections USING (name)"""


class _CatalogViews(ViewBuilder):
    def _select_from_parts(
        self, columns: Columns, parts: Iterable[Part], directory: str, features: Features = None
    ) -> str:
        assert isinstance(parts, PartTree)
        # Format 1 keeps the files of all models or SAEs in one directory.
        first_part, where = next(iter(parts), None), ""
        if isinstance(first_part, Shard):
            where = f"WHERE (part ->> 'sae') = {quote_literal(first_part.sae)}"
        elif isinstance(first_part, TokenPart):
            where = f"WHERE (part ->> 'model') = {quote_literal(first_part.model)}"
        paths = [path for path in parts.stats.directories if path.partition("/")[0] == directory]
        scans = [f"SELECT {', '.join(columns)} FROM {_build_scan(path, where)}" for path in paths]
        return build_union(scans, columns)

    def _build_layout_scans(self, parts: Iterable[TextPart]) -> list[LayoutScan]:
        layouts = self._manifest.texts.stats.layouts
        return [(columns, _build_scan(directory)) for directory, columns in layouts]

    def _build_partial_stats_sql(self, sae: str) -> tuple[str, str]:
        token_count_sql = f"""(
            SELECT sum((part ->> 'n_tokens')::BIGINT - (part ->> 'n_special')::BIGINT)
            FROM _parts WHERE (part ->> 'sae') = {quote_literal(sae)})"""
        shards = self._manifest.get_shards(sae)
        return self.select_shard_stats(shards), token_count_sql if shards else "0"


def _build_scan(directory: str, where: str = "") -> str:
    """Return SQL that scans the manifest's files in `directory`. `where` filters `_parts`."""
    top_directory = directory.partition("/")[0]
    file_key = "file" if top_directory in ("sentences", "tokens") else top_directory
    filenames_sql = f"SELECT parse_filename(part ->> '$.{file_key}.path') FROM _parts"
    return f"""(
        FROM read_parquet(
            '{directory}/*.parquet', filename = '_key_of_file', hive_partitioning = false
        )
        WHERE parse_filename(_key_of_file) IN ({filenames_sql} {where}))"""


def write_catalog(
    root: Path, manifest: Manifest, path: Path, staging_directory: Path | None = None
) -> None:
    """Write the catalog to `path`. The files of `manifest` are in `root` or `staging_directory`."""
    views = _CatalogViews(manifest, lambda files, _: [file.path for file in files])
    definitions = {"_parts": _MANIFEST_PARTS_SQL} if manifest.texts else {}
    definitions |= {name: views.select_table(name) for name in SQL_TABLE_NAMES}
    with create_portable_database(path, block_size=16_384) as database:  # DuckDB's minimum
        # DuckDB opens a view's files when the view is created.
        directories = [staging_directory, root] if staging_directory else [root]
        search_path = ",".join(get_duckdb_safe_directory(str(parent)) for parent in directories)
        database.execute(f"SET file_search_path = {quote_literal(search_path)}")
        for name, sql in definitions.items():
            database.execute(f"CREATE VIEW {name} AS {sql}")


def get_catalog_dependencies(manifest: Manifest) -> object:
    """Return every input of the catalog's SQL. Hashing them is faster than building the SQL."""
    layouts = [(tree.stats.directories, tree.stats.layouts) for tree in manifest.list_trees()]
    return SQL_TABLE_NAMES, SIDE_TABLES, manifest.models, manifest.saes, manifest.tables, layouts


def hash_catalog_dependencies(manifest: Manifest) -> str:
    return hashlib.sha256(msgspec.json.encode(get_catalog_dependencies(manifest))).hexdigest()


@contextmanager
def create_portable_database(path: Path, block_size: int = 262_144) -> Iterator[Connection]:
    """Create a database file that any DuckDB 1.x can open, and fill it in one transaction."""
    # Use a temporary directory, so that a failure leaves no write-ahead log beside `path`. DuckDB
    # writes that log to the wrong path if the directory has a `?`, even behind a symlink.
    parent = None if "?" in str(path.parent) else path.parent
    with tempfile.TemporaryDirectory(prefix=".saedb-", dir=parent) as temp_directory:
        temp_path = f"{temp_directory}/database"
        with connect() as database:
            database.execute(
                f"ATTACH {quote_literal(temp_path)} AS portable "
                f"(STORAGE_VERSION 'v1.0.0', BLOCK_SIZE {block_size}); USE portable; BEGIN"
            )
            yield database
            database.execute("COMMIT; CHECKPOINT portable")
        shutil.move(temp_path, path)
