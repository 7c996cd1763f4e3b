"""Runs one query's SQL, and logs it in readable form for `--show-sql`.

Methods that create or select a table return an SQL table expression. Callers pass it on, so no
step depends on the name of another step's table.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from saeml_schema.database import Connection, quote_literal
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.read.predicate_pushdown import open_query_cursor
from saeml_schema.read.snapshot import Snapshot

Columns = dict[str, np.ndarray]
_MAX_INLINE_IDS = 100  # a longer list of sentence IDs is registered as a table


def load_sql_templates(module_file: str) -> Callable[..., str]:
    """Return `format_sql(name, **placeholders)` for the `.sql` file next to `module_file`.

    In that file, a line `-- name: NAME` starts each template.
    """

    @cache
    def read_templates() -> dict[str, str]:
        text = Path(module_file).with_suffix(".sql").read_text(encoding="utf-8")
        sections = re.split(r"^-- name: (\w+)\n", text, flags=re.M)
        return dict(zip(sections[1::2], sections[2::2], strict=True))

    return lambda name, /, **placeholders: read_templates()[name].format(**placeholders).strip()


def build_in_condition(column: str, values: Iterable[str | int]) -> str:
    literals = ", ".join(map(quote_literal, values))
    return f"{column} IN ({literals})" if literals else "false"


class QueryContext:
    """One query's DuckDB cursor, temporary tables and SQL log. Not thread-safe."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.manifest = snapshot.manifest
        self.cursor = snapshot.open_cursor()
        self._log: list[str] = []
        self._log_aliases: dict[str, str] = {}  # SQL that lists files -> its readable equivalent
        self._name_counts: Counter[str] = Counter()
        self._cleanups: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[type, tuple[Snapshot]]:
        """Pickle only the snapshot, so that a Dask worker gets a context without tables."""
        return QueryContext, (self.snapshot,)

    def execute(self, sql: str) -> Connection:
        readable_sql = sql
        for scan_sql, alias in self._log_aliases.items():
            readable_sql = readable_sql.replace(scan_sql, alias)
        self._log.append(f"{readable_sql};")
        return self.cursor.execute(sql)

    def execute_with_pushdown(self, sql: str) -> Connection:
        """Run one SELECT with predicate pushdown. It cannot read the temporary tables."""
        self._log.append(f"{sql};")
        return open_query_cursor(self.snapshot, sql).execute(sql)

    def fetch_scalar(self, sql: str) -> Any:
        return self.execute(sql).fetchall()[0][0]

    def fetch_arrays(self, sql: str) -> Columns:
        """Return the columns of a query that has no NULL values."""
        return {name: np.asarray(column) for name, column in self.execute(sql).fetchnumpy().items()}

    def log_comment(self, text: str) -> None:
        """Log a step that runs outside SQL."""
        self._log.append(f"-- {text}")

    def format_log(self) -> str:
        """Return the SQL so far, ending with the statement that reads the table `result`."""
        return "\n\n".join(self._log) + "\n\nFROM result;"

    def create_temp_table(self, name: str, sql: str) -> str:
        name = self._make_unique_name(name)
        self.execute(f"CREATE TEMP TABLE {name} AS\n{sql}")
        self._cleanups.append(partial(self.cursor.execute, f"DROP TABLE {name}"))
        return name

    def register_arrays(self, name: str, columns: Mapping[str, np.ndarray], comment: str) -> str:
        """Expose NumPy arrays as a table, and log `comment`. NaN becomes NULL."""
        name = self._make_unique_name(name)
        self.log_comment(f"{name}({', '.join(columns)}): {comment}.")
        self.cursor.register(name, {key: np.ascontiguousarray(columns[key]) for key in columns})
        self._cleanups.append(partial(self.cursor.unregister, name))
        return name

    @contextmanager
    def open_temp_scope(self) -> Iterator[None]:
        """Drop the tables created within the scope on exit, to free their memory."""
        cleanup_count, log_aliases = len(self._cleanups), self._log_aliases.copy()
        yield
        self._log_aliases = log_aliases
        while len(self._cleanups) > cleanup_count:
            self._cleanups.pop()()

    def require_table(self, name: str) -> str:
        """Create the view of a store table. The `select_` methods read only the files needed."""
        self.snapshot.create_view(name)
        return name

    def select_texts(self, sorted_ids: np.ndarray) -> str:
        scan_sql = self.snapshot.views.select_sentences(self.manifest.texts.find_parts(sorted_ids))
        return self._build_subquery(scan_sql, "FROM sentences", sorted_ids)

    def select_spans(self, sorted_ids: np.ndarray) -> str:
        scan_sql = self.snapshot.views.select_segments(self.manifest.texts.find_parts(sorted_ids))
        return self._build_subquery(scan_sql, "FROM segments", sorted_ids)

    def select_tokens(self, sae: Sae, sorted_ids: np.ndarray) -> str:
        parts = self.manifest.get_token_parts(sae.model).find_parts(sorted_ids)
        alias = f"FROM tokens WHERE model = {quote_literal(sae.model)}"
        return self._build_subquery(
            self.snapshot.views.select_token_parts(parts), alias, sorted_ids
        )

    def select_index_rows(
        self, sae: Sae, features: Sequence[int], sorted_ids: np.ndarray | None
    ) -> str:
        """Select (feature, sentence, position, segment, value). `sorted_ids` is None for all."""
        all_shards = self.manifest.get_shards(sae.name)
        shards = all_shards if sorted_ids is None else all_shards.find_parts(sorted_ids)
        condition = build_in_condition("feature", features)
        alias = f"FROM activations WHERE sae = {quote_literal(sae.name)} AND {condition}"
        scan_sql = self.snapshot.views.select_index(shards, features)
        return self._build_subquery(scan_sql, alias, sorted_ids)

    def select_side_table(self, name: str, sae_names: Sequence[str]) -> str:
        scan_sql = self.snapshot.views.select_side_table(name, sae_names)
        rows = self._build_subquery(scan_sql, f"FROM {name}")
        return f"(FROM {rows} WHERE {build_in_condition('sae', sae_names)})"

    def select_feature_stats(self, sae: Sae) -> str:
        alias = f"FROM feature_stats WHERE sae = {quote_literal(sae.name)}"
        return self._build_subquery(self.snapshot.views.select_sae_stats(sae), alias)

    def _make_unique_name(self, name: str) -> str:
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}_{self._name_counts[name]}"

    def _build_subquery(self, scan_sql: str, alias: str, ids: np.ndarray | None = None) -> str:
        """Restrict `scan_sql` to the sorted sentence `ids`. The log shows `alias` instead."""
        self._log_aliases[f"({scan_sql})"] = f"({alias})"
        if ids is None:
            return f"({scan_sql})"
        return f"(FROM ({scan_sql}) WHERE {self._build_id_condition(ids)})"

    def _build_id_condition(self, sorted_ids: np.ndarray) -> str:
        if not len(sorted_ids):
            return "false"
        id_range = f"sentence BETWEEN {sorted_ids[0]} AND {sorted_ids[-1]}"
        if sorted_ids[-1] - sorted_ids[0] + 1 == len(sorted_ids):
            return id_range
        if len(sorted_ids) <= _MAX_INLINE_IDS:
            return build_in_condition("sentence", sorted_ids.tolist())
        table = self.register_arrays("selected", {"sentence": sorted_ids}, "the selected sentences")
        return f"{id_range} AND sentence IN (FROM {table})"
