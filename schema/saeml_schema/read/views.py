"""Builds the SQL views of a store's tables, over the Parquet files that its manifest lists.

`catalog.duckdb` uses the same SQL. A commit rewrites it only if `get_catalog_dependencies` changes,
so a change to the SQL alone does not reach existing catalogs.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from saeml_schema.database import build_parquet_scan, quote_identifier, quote_literal
from saeml_schema.errors import DamagedStoreError
from saeml_schema.format import table_schemas as schemas
from saeml_schema.format.column_types import SQL_TYPES, get_user_column_types
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import FileEntry, Part, Sae, Shard, TextPart, TokenPart
from saeml_schema.format.table_schemas import SAE_COLUMNS, SENTENCE_COLUMNS, Columns, parse_columns

Features = Collection[int] | None  # None selects all features
TextParts = Iterable[TextPart] | None  # None selects all text parts
LayoutScan = tuple[Mapping[str, str], str]  # (user column types, SQL)


@dataclass
class ViewBuilder:
    """Builds a SELECT statement for each table of `_manifest`, or for some of its parts.

    `_resolve_paths(files, features)` verifies the row groups of `features`, and returns the paths.
    """

    _manifest: Manifest
    _resolve_paths: Callable[[list[FileEntry], Features], list[str]]

    def select_table(self, name: str) -> str:
        builders: dict[str, Callable[[], str]] = {
            "sentences": self.select_sentences,
            "segments": self.select_segments,
            "saes": self.select_saes,
            "tokens": self.select_tokens,
            "activations": self.select_activations,
            "feature_stats": self.select_feature_stats,
            "outcomes": self.select_outcomes,
        }
        return builders[name]() if name in builders else self.select_side_table(name)

    def select_sentences(self, parts: TextParts = None) -> str:
        column_types = get_user_column_types(self._manifest)
        user_columns = {name: SQL_TYPES[column_type] for name, column_type in column_types.items()}
        scans = []
        # One scan per layout (column types), since union_by_name opens every file to plan a query.
        for layout, scan in self._build_layout_scans(self._get_text_parts(parts)):
            stored_names = [name for name in layout if layout[name] != "null"]
            identifiers = {name.lower(): quote_identifier(name) for name in stored_names}
            casts = [
                f"{identifiers.get(name.lower(), 'NULL')}::{sql_type} AS {quote_identifier(name)}"
                for name, sql_type in user_columns.items()
            ]
            scans.append(f"SELECT {', '.join([*SENTENCE_COLUMNS, *casts])} FROM {scan}")
        return build_union(scans, SENTENCE_COLUMNS | user_columns)

    def select_keys(self, parts: TextParts = None) -> str:
        columns = f"sentence BIGINT, {schemas.KEY_COLUMN} VARCHAR, source VARCHAR, line BIGINT"
        parts = self._get_text_parts(parts)
        return self._select_from_parts(parse_columns(columns), parts, "sentences")

    def select_segments(self, parts: TextParts = None) -> str:
        parts = self._get_text_parts(parts)
        return self._select_from_parts(schemas.SEGMENT_COLUMNS, parts, "segments")

    def select_saes(self) -> str:
        rows = []
        for sae in self._manifest.saes.values():
            values = msgspec.structs.asdict(self._manifest.models[sae.model])
            values |= msgspec.structs.asdict(sae) | {"sae": sae.name}
            values["environments"] = msgspec.json.encode(sae.environments).decode()
            rows.append(f"({', '.join(quote_literal(values[name]) for name in SAE_COLUMNS)})")
        table = f"(VALUES {', '.join(rows)}) AS _({', '.join(SAE_COLUMNS)})"
        scans = [f"SELECT {_build_casts(SAE_COLUMNS)} FROM {table}"] if rows else []
        return build_union(scans, SAE_COLUMNS)

    def select_token_parts(self, parts: Iterable[TokenPart]) -> str:
        return self._select_from_parts(schemas.TOKEN_COLUMNS, parts, "tokens")

    def select_tokens(self, ids: np.ndarray | None = None) -> str:
        """Select all models' tokens, or only the parts that contain the sorted sentence `ids`."""
        scans = []
        for model in self._manifest.models:
            tree = self._manifest.get_token_parts(model)
            sql = self.select_token_parts(tree if ids is None else tree.find_parts(ids))
            scans.append(f"SELECT {quote_literal(model)} AS model, * FROM ({sql})")
        return build_union(scans, {"model": "VARCHAR"} | schemas.TOKEN_COLUMNS)

    def select_index(self, shards: Iterable[Shard], features: Features = None) -> str:
        return self._select_from_parts(schemas.INDEX_COLUMNS, shards, "index", features)

    def select_shard_stats(self, shards: Iterable[Shard]) -> str:
        return self._select_from_parts(schemas.STATS_COLUMNS, shards, "stats")

    def select_examples(self, sae: str, features: Features = None) -> str:
        """Select the max-activating examples in the SAE's summary, which omits pending shards."""
        summary = self._manifest.summaries.get(sae)
        files = [summary.examples] if summary else []
        return self._select_files(schemas.EXAMPLE_COLUMNS, files, features)

    def select_activations(
        self, index_scans: dict[str, str] | None = None, parts: TextParts = None
    ) -> str:
        """Join `index_scans` (SQL by SAE name; default: every index) to the texts in `parts`."""
        saes = self._manifest.saes
        if index_scans is None:
            index_scans = {sae: self.select_index(self._manifest.get_shards(sae)) for sae in saes}
        scans = [
            f"SELECT {quote_literal(saes[name].model)} AS model, {quote_literal(name)} AS sae, "
            f"{quote_literal(saes[name].layer)}::INTEGER AS layer, * FROM ({scan})"
            for name, scan in index_scans.items()
        ]
        columns = parse_columns("model VARCHAR, sae VARCHAR, layer INTEGER") | schemas.INDEX_COLUMNS
        # GROUP BY proves to DuckDB that `sentence` is unique, so it can eliminate an unused join.
        return f"""
            SELECT sentence, language, script, segment, model, sae, layer, position, feature, value
            FROM ({build_union(scans, columns)}) AS a LEFT JOIN (
                SELECT sentence, any_value(language) AS language, any_value(script) AS script
                FROM ({self.select_sentences(parts)}) GROUP BY sentence
            ) AS s USING (sentence)"""

    def select_sae_stats(self, sae: Sae) -> str:
        partial_stats_sql, token_count_sql = self._build_partial_stats_sql(sae.name)
        name, layer = quote_literal(sae.name), quote_literal(sae.layer)
        return f"""
            SELECT {name} AS sae, {layer}::INTEGER AS layer, feature,
                sum(n_tokens)::BIGINT AS n_tokens, sum(n_sentences)::BIGINT AS n_sentences,
                sum(n_tokens) / {token_count_sql} AS density, sum(sum) / sum(n_tokens) AS mean,
                max(max) AS max
            FROM ({partial_stats_sql}) GROUP BY feature"""

    def select_feature_stats(self, saes: Iterable[Sae] | None = None) -> str:
        saes = self._manifest.saes.values() if saes is None else saes
        columns = parse_columns(
            "sae VARCHAR, layer INTEGER, feature INTEGER, n_tokens BIGINT, n_sentences BIGINT,"
            "density DOUBLE, mean DOUBLE, max FLOAT"
        )
        return build_union([self.select_sae_stats(sae) for sae in saes], columns)

    def select_side_table(self, name: str, saes: Collection[str] | None = None) -> str:
        """Select side table `name`. `saes` prunes files, not rows, so other SAEs may remain."""
        columns = schemas.SIDE_TABLES[name].columns
        files = self._manifest.get_table_files(name, saes).values()
        # BY NAME, since a file may predate a column.
        scans = "".join(f" UNION ALL BY NAME FROM {self._build_scan([file])}" for file in files)
        return f"SELECT {_build_casts(columns)} FROM ({build_union([], columns)}{scans})"

    def select_outcomes(self) -> str:
        # The join is on the text's hash, so outcomes can be saved without ingesting their prompts.
        return f"""
            SELECT sentence, o.* REPLACE (coalesce(scoring, 'generate') AS scoring)
            FROM ({self.select_side_table("outcomes")}) AS o LEFT JOIN (
                SELECT md5(text) AS text_md5, min(sentence) AS sentence
                FROM ({self.select_sentences()}) GROUP BY md5(text)
            ) AS s USING (text_md5)"""

    # The catalog overrides the next three methods, to glob directories instead of listing files.

    def _select_from_parts(
        self, columns: Columns, parts: Iterable[Part], directory: str, features: Features = None
    ) -> str:
        """Select from the files of `parts` that are under the top-level `directory`."""
        files = [file for part in parts if (file := _get_part_file(part, directory))]
        return self._select_files(columns, files, features)

    def _build_layout_scans(self, parts: Iterable[TextPart]) -> Sequence[LayoutScan]:
        layouts: dict[tuple[tuple[str, str], ...], list[FileEntry]] = {}
        for part in parts:
            layouts.setdefault(tuple(part.columns.items()), []).append(part.file)
        return [(dict(layout), self._build_scan(files)) for layout, files in layouts.items()]

    def _build_partial_stats_sql(self, sae: str) -> tuple[str, str]:
        """Return SQL for the SAE's partial aggregates, and for its count of non-special tokens."""
        sql = self.select_shard_stats(self._manifest.list_pending_shards(sae))
        if summary := self._manifest.summaries.get(sae):
            summary_sql = self._select_files(schemas.STATS_COLUMNS, [summary.stats], None)
            sql = f"{summary_sql} UNION ALL {sql}"
        shards = self._manifest.get_shards(sae)
        return sql, str(shards.n_tokens - shards.n_special)

    def _get_text_parts(self, parts: TextParts) -> Iterable[TextPart]:
        return self._manifest.texts if parts is None else parts

    def _build_scan(self, files: list[FileEntry], features: Features = None) -> str:
        return build_parquet_scan(self._resolve_paths(files, features))

    def _select_files(self, columns: Columns, files: list[FileEntry], features: Features) -> str:
        if not files or (features is not None and not len(features)):
            return build_union([], columns)
        sql = f"SELECT {', '.join(columns)} FROM {self._build_scan(files, features)}"
        if features is not None:
            # BETWEEN restricts DuckDB to the row groups that were verified.
            sql += f" WHERE feature BETWEEN {int(min(features))} AND {int(max(features))}"
            sql += f" AND feature IN ({', '.join(str(int(feature)) for feature in features)})"
        return sql


def build_union(scans: list[str], columns: Columns) -> str:
    """Return the UNION ALL of `scans`, or an empty table with `columns` if there are none."""
    if scans:
        return " UNION ALL ".join(scans)
    nulls = (f"NULL::{sql_type} AS {quote_identifier(name)}" for name, sql_type in columns.items())
    return f"SELECT {', '.join(nulls)} WHERE false"


def _build_casts(columns: Columns) -> str:
    return ", ".join(f'"{name}"::{sql_type} AS "{name}"' for name, sql_type in columns.items())


def _get_part_file(part: Part, directory: str) -> FileEntry | None:
    if isinstance(part, Shard):
        return require_derived_file(part, part.index if directory == "index" else part.stats)
    return part.segments if isinstance(part, TextPart) and directory == "segments" else part.file


def require_derived_file(shard: Shard, file: FileEntry | None) -> FileEntry:
    if file is None:
        noun = "index" if shard.index is None else "statistics"
        raise DamagedStoreError(f"{shard.path} has no {noun}. Run: saedb verify --repair STORE")
    return file
