"""Resolves and validates a query's filters on SAEs, sentences, tokens and features."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import duckdb
import numpy as np

from saeml_query.arguments import Names, Numbers, is_in_range, resolve_saes, to_list
from saeml_query.engine.feature_sets import FeatureFilter, build_feature_filter
from saeml_query.engine.query_context import QueryContext
from saeml_query.engine.text_columns import explain_text_column
from saeml_query.engine.token_filter import TokenFilter, build_token_filter
from saeml_schema.errors import SaedbError, format_error, format_list, make_unknown_error, option
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import SENTENCE_COLUMNS
from saeml_schema.read.predicate_pushdown import open_query_cursor
from saeml_schema.read.snapshot import Snapshot, retry_on_stale_snapshot

T = TypeVar("T")
NO_FILTER = "true"
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*""")
_RANDOM_SQL = re.compile(
    r"\b(random|uuid\w*|gen_random_uuid)\s*\(|\b(using\s+|table)sample\b", re.I
)


@dataclass(frozen=True)
class Selection:
    """Created by `build_selection`. Derive a variant with `dataclasses.replace`."""

    context: QueryContext
    saes: list[Sae]
    where: str  # a validated SQL condition on `sentences`
    tokens: TokenFilter
    features: FeatureFilter
    limit: int | None  # rows per SAE and group; 0 for all, None for the measure's default

    @property
    def is_filtered(self) -> bool:
        return self.where != NO_FILTER

    def query_ids(self, condition: str = NO_FILTER) -> np.ndarray:
        """Return the sorted IDs of the selected sentences that also satisfy `condition`."""
        if not self.is_filtered and condition == NO_FILTER:
            return self.context.manifest.texts.get_ids()
        sql = f"SELECT sentence FROM sentences WHERE {self.where} AND {condition} ORDER BY sentence"
        ids = np.asarray(self.context.execute_with_pushdown(sql).fetchnumpy()["sentence"])
        if not len(ids):
            raise SaedbError(f"No sentences match both {option('where')} and {condition}.")
        return ids

    def is_ingested(self, sae: Sae, ids: np.ndarray) -> np.ndarray:
        return self.context.manifest.get_shards(sae.name).contains(ids)

    def filter_ingested(self, sae: Sae, ids: np.ndarray | None = None) -> np.ndarray:
        """Return the `ids` (default: the selected sentences) that were ingested with `sae`."""
        ids = self.query_ids() if ids is None else ids
        return ids if (mask := self.is_ingested(sae, ids)).all() else ids[mask]

    def build_token_condition(self, sae: Sae, sorted_ids: np.ndarray | None) -> str:
        return self.tokens.build_condition(self.context, sae, sorted_ids)

    def list_segments(self) -> list[str]:
        names = self.context.snapshot.list_segment_names()
        return [name for name in names if self.tokens.contains_segment(name)]

    def validate_sentence_ids(self, sentence_ids: Sequence[int]) -> np.ndarray:
        """Return the sorted unique IDs. Raise if one does not exist."""
        texts = self.context.manifest.texts
        # An ID that could overflow int64 becomes -1, which never exists.
        ids = np.array([value if 0 <= value < 2**62 else -1 for value in sentence_ids], np.int64)
        if not (exists := texts.contains(ids)).all():
            raise SaedbError(
                f"Unknown sentence {sentence_ids[int(exists.argmin())]}. "
                f"Sentence IDs range from {texts.stats.start} to {texts.stats.stop - 1}."
            )
        return sort_unique(ids)

    def filter_saes_by_width(self, features: Sequence[int]) -> "Selection":
        """Drop each SAE whose width is at most `min(features)`. Raise on an unknown feature."""
        max_width = max(sae.width for sae in self.saes)
        if unknown := [feature for feature in features if not 0 <= feature < max_width]:
            raise SaedbError(f"Unknown feature {unknown[0]}. Available: 0 to {max_width - 1}.")
        min_feature = min(features, default=0)
        return replace(self, saes=[sae for sae in self.saes if sae.width > min_feature])

    def resolve_columns(self, names: Names) -> list[str]:
        return resolve_columns(self.context.manifest, names)

    def run_with_retry(self, step: Callable[["Selection"], T]) -> T:
        """Run a deferred `step`, retrying if compaction has removed the snapshot's files."""
        return retry_on_stale_snapshot(
            self.context.snapshot, lambda latest: step(replace(self, context=QueryContext(latest)))
        )


def build_selection(
    snapshot: Snapshot,
    *,
    where: str | None = None,
    sae: Names = None,
    layer: Numbers = None,
    segment: Names = None,
    special: bool = False,
    only: Names = None,
    without: Names = None,
    limit: int | None = None,
) -> Selection:
    saes = resolve_saes(snapshot.manifest, sae, layer)
    if limit is not None and not is_in_range(limit, integer=True):
        raise SaedbError(f"{option('limit')} must be a row count, or 0 for all, got {limit!r:.60}.")
    context = QueryContext(snapshot)
    condition = validate_condition(context, "where", where)
    features = build_feature_filter(context, saes, only, without)
    if features.only is not None:
        saes = [candidate for candidate in saes if candidate.name in features.only]
    tokens = build_token_filter(context, segment, special)
    return Selection(context, saes, condition, tokens, features, limit)


def list_sentence_columns(manifest: Manifest) -> list[str]:
    return [*SENTENCE_COLUMNS, *get_user_column_types(manifest)]


def resolve_columns(manifest: Manifest, names: Names) -> list[str]:
    """Resolve `names` to distinct columns of `sentences`, ignoring case."""
    if names is None:
        return []
    columns = {name.lower(): name for name in list_sentence_columns(manifest)}
    requested = to_list(names, columns.values())
    for name in requested:
        if str(name).lower() not in columns:
            raise make_unknown_error("column", name, columns.values())
    return list(dict.fromkeys(columns[name.lower()] for name in requested))


def validate_condition(context: QueryContext, name: str, sql: str | None) -> str:
    """Parenthesize `sql`, passed as the option `name`. Raise unless it selects a sentence."""
    flag = option(name)
    if not isinstance(sql, str | None):
        raise SaedbError(f'{flag} must be an SQL string such as "item < 10", got {sql!r:.60}.')
    if not sql:
        return NO_FILTER
    if _RANDOM_SQL.search(_QUOTED_OR_COMMENT.sub(" ", sql)):
        raise SaedbError(
            f"{flag} must be deterministic, because a query evaluates it several times. "
            "For a reproducible 50% sample, use: hash(sentence) % 2 = 0"
        )
    condition = f"({sql}\n)" if "--" in sql else f"({sql})"
    probe = f"SELECT 1 FROM sentences WHERE {condition} LIMIT 1"
    try:
        if len(context.cursor.extract_statements(probe)) != 1:
            raise SaedbError(f"{flag} must be one SQL condition, got several statements: {sql!r}.")
        rows = open_query_cursor(context.snapshot, probe).execute(probe).fetchall()
    except (duckdb.ProgrammingError, duckdb.DataError) as error:
        raise _translate_condition_error(context.snapshot, flag, sql, error) from None
    if not rows:
        raise SaedbError(f"{flag} {sql!r} selects no sentences.")
    return condition


def _translate_condition_error(
    snapshot: Snapshot, flag: str, sql: str, error: duckdb.Error
) -> SaedbError:
    column = re.search(r'column "([^"]*)" (was )?not found', str(error))
    if column and column[1].lower() in ("sae", "layer", "model"):
        return SaedbError(
            f"{flag} selects sentences, not SAEs: feature indices are not comparable across SAEs. "
            f"Choose with {option('sae')} or {option('layer')}."
        )
    if column:
        return SaedbError(
            f"Unknown column in {flag}: {column[1]!r}. Available: "
            f"{format_list(list_sentence_columns(snapshot.manifest))}. "
            "If it is a string value, put it in 'single quotes'."
        )
    hint = ". Put strings in 'single quotes', and a column such as \"order\" in double quotes."
    suffix = hint if isinstance(error, duckdb.ParserException) else ""
    return SaedbError(
        explain_text_column(snapshot, error, sql, f"{flag}: {format_error(error)}{suffix}")
    )
