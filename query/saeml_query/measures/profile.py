"""The measures of a feature's profile. They read the index or side tables, never a shard."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from saeml_query.arguments import Names, Numbers, parse_integer, parse_integers
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.query_context import build_in_condition, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.span_contexts import query_token_contexts
from saeml_query.engine.token_cache import load_cached_tokens
from saeml_query.engine.token_filter import TokenFilter
from saeml_query.measures.features import compute_features
from saeml_query.render.result import Result
from saeml_query.render.tables import Table
from saeml_query.render.token_heatmap import FeatureProfile
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
_MAX_BINS = 10_000
_PROFILE_BINS, _PROFILE_GROUPS = 24, 12
# `split` prefixes a user's column with "input_" if it has one of these names. "unit" is no longer a
# result column, but stays so that existing callers still get "input_unit".
_RESERVED = ("sae", "layer", "feature", "unit", "n_tokens", "all_tokens", "density", "mean", "max")


def compute_histogram(selection: Selection, feature: int, bins: int) -> Result:
    feature = parse_integer("feature", feature)
    if not 1 <= (bins := parse_integer("bin count", bins)) <= _MAX_BINS:
        raise SaedbError(f"{option('bins')} must be from 1 to {_MAX_BINS:,}, got {bins}.")
    selection = selection.filter_saes_by_width([feature])
    ids = selection.query_ids() if selection.is_filtered else None

    def build_sql(sae: Sae) -> str:
        index = selection.context.select_index_rows(sae, [feature], ids)
        condition = selection.build_token_condition(sae, ids)
        return format_sql("histogram", index=index, condition=condition, bins=bins)

    return build_result(selection, build_sql, "low")


def compute_split(selection: Selection, feature: int, by: Names) -> Result:
    """Aggregate the feature's index rows and all tokens by the same keys, and join the two."""
    feature, context = parse_integer("feature", feature), selection.context
    selection = selection.filter_saes_by_width([feature])
    columns = [str(by)] if by in ("token", "segment") else selection.resolve_columns(by)
    if not columns:
        raise SaedbError(f"{option('by')} must be token, segment or a column, got {by!r}.")
    aliases = {
        f"key_{index}": quote_identifier(f"input_{name}" if name.lower() in _RESERVED else name)
        for index, name in enumerate(columns)
    }
    all_ids = selection.query_ids()

    def build_sql(sae: Sae) -> str | None:
        if not len(ids := selection.filter_ingested(sae, all_ids)):
            return None
        # Materialised, so that DuckDB picks it as the build side of a join.
        sql = f"FROM {context.select_index_rows(sae, [feature], ids)}"
        index = context.create_temp_table("index_rows", sql)
        aggregate, needs_positions = _build_aggregator(selection, sae, ids, by, columns)
        cached = None if needs_positions else load_cached_tokens(context.snapshot, sae, len(ids))
        if not cached:
            tokens = f"(SELECT *, 1 AS weight FROM {context.select_tokens(sae, ids)})"
            if by == "token":
                strings = f"(SELECT sentence, position, token FROM {tokens})"
                index = f"(FROM {strings} JOIN {index} USING (sentence, position))"
        elif by == "token":
            index, tokens = cached.select_token_counts(context, ids, index)
        else:
            tokens = cached.select_sentence_counts(context, ids)
        equalities = (f"totals.{key} IS NOT DISTINCT FROM active.{key}" for key in aliases)
        return format_sql(
            "split",
            active=aggregate(index, "count(*) AS n, sum(value) AS total, max(value) AS max_value"),
            tokens=aggregate(tokens, "sum(weight) AS n"),
            keys=", ".join(aliases),
            key_columns=", ".join(f"totals.{key} AS {alias}" for key, alias in aliases.items()),
            join="JOIN" if by == "token" else "LEFT JOIN",
            join_condition=" AND ".join(equalities),
        )

    order = f"n_tokens DESC, {', '.join(aliases.values())}"
    return build_result(selection, build_sql, order, drop_group_id=False)


def _build_aggregator(
    selection: Selection, sae: Sae, ids: np.ndarray, by: Names, columns: list[str]
) -> tuple[Callable[[str, str], str], bool]:
    """Return a function of (table, aggregates) that groups selected tokens by key_0, key_1, ...

    Also return whether it may need each token's position, because spans can overlap.
    """
    if by == "segment":
        conditions = {
            name: TokenFilter((name,)).build_condition(selection.context, sae, ids)
            for name in selection.list_segments()
        }
        if all(sql == build_in_condition("segment", [name]) for name, sql in conditions.items()):
            condition = build_in_condition("segment", conditions)
            return partial(_build_group_by, "segment", condition), False
        # Spans overlap, so a token may be in several segments.
        return lambda table, aggregates: " UNION ALL ".join(
            f"SELECT {quote_literal(name)} AS key_0, {aggregates} FROM {table} "
            f"WHERE {condition} HAVING n > 0"
            for name, condition in conditions.items()
        ), True
    condition = selection.build_token_condition(sae, ids)
    needs_positions = bool(selection.tokens.segments)
    if by == "token":
        return partial(_build_group_by, "token", condition), needs_positions
    keys = ", ".join(f"{quote_identifier(name)} AS key_{i}" for i, name in enumerate(columns))
    texts = f"(SELECT sentence, {keys} FROM {selection.context.select_texts(ids)})"

    def aggregate_by_columns(table: str, aggregates: str) -> str:
        sums = f"SELECT sentence, {aggregates} FROM {table} WHERE {condition} GROUP BY sentence"
        return f"FROM ({sums}) JOIN {texts} USING (sentence)"

    return aggregate_by_columns, needs_positions


def _build_group_by(key: str, condition: str, table: str, aggregates: str) -> str:
    return f"SELECT {key} AS key_0, {aggregates} FROM {table} WHERE {condition} GROUP BY {key}"


def read_logits(selection: Selection, feature: int) -> Result:
    return _read_lens_table(selection, feature, "logits", "rank < 0, abs(rank)")


def read_neighbours(selection: Selection, feature: int) -> Result:
    return _read_lens_table(selection, feature, "neighbours", "cosine DESC, feature")


def _read_lens_table(selection: Selection, feature: int, name: str, order: str) -> Result:
    def build_sql(sae: Sae) -> str:
        rows = selection.context.select_side_table(f"feature_{name}", [sae.name])
        return format_sql(name, rows=rows, feature=feature)

    feature = parse_integer("feature", feature)
    result = build_result(selection.filter_saes_by_width([feature]), build_sql, order)
    result.empty_message = "No rows. Compute them with: saedb lens STORE"
    return result


def find_excerpts(selection: Selection, feature: Numbers) -> Result:
    """Without a sentence filter, read the summary and only the shards added after it."""
    requested, context = parse_integers("feature", feature), selection.context
    selection = selection.filter_saes_by_width(requested)
    ids = selection.query_ids() if selection.is_filtered else None

    def build_sql(sae: Sae) -> str:
        features, views = selection.features.filter_features(sae, requested), context.snapshot.views
        select, where = "SELECT feature, sentence, position, value", "WHERE segment <> 'special'"
        if ids is None:
            summary = views.select_examples(sae.name, features)
            new_rows = views.select_index(context.manifest.list_pending_shards(sae.name), features)
            candidates = f"{select} FROM ({summary}) UNION ALL {select} FROM ({new_rows}) {where}"
        else:
            candidates = f"{select} FROM {context.select_index_rows(sae, features, ids)} {where}"
        examples = format_sql("top_example", candidates=candidates)
        return format_sql("excerpts", contexts=query_token_contexts(context, sae, examples))

    return build_result(selection, build_sql, f"list_position({requested}::INTEGER[], feature)")


def build_feature_profile(selection: Selection, sae: Sae, feature: int) -> FeatureProfile:
    selection = replace(selection, saes=[sae], features=FeatureFilter())

    def query(measure: Callable[..., Result], limit: int | None = None, **kwargs: Any) -> list[Any]:
        step = partial(measure, feature=feature, **kwargs)
        return replace(selection, limit=limit).run_with_retry(step).rows()

    def to_table(rows: list[dict[str, Any]], **headings: str) -> Table:
        return Table(list(headings), [tuple(map(row.get, headings.values())) for row in rows])

    bins, logits = query(compute_histogram, bins=_PROFILE_BINS), query(read_logits)
    lens_tables = [
        to_table([row for row in logits if row["rank"] > 0], promotes="token", effect="effect"),
        to_table([row for row in logits if row["rank"] < 0], suppresses="token", effect="effect"),
        to_table(query(read_neighbours), neighbour="feature", cosine="cosine", label="label"),
    ]
    splits, shared = {}, {"density": "density", "mean": "mean"}
    # Scripts are also split by language, or English would be counted with Serbian's Latin.
    for keys in (["token"], ["segment"], ["script", "language"]):
        rows = query(compute_split, _PROFILE_GROUPS, by=",".join(keys))
        splits[keys[0]] = to_table(rows, **{key: key for key in keys}, tokens="n_tokens", **shared)
    rows = query(compute_features)
    summary = to_table(rows, tokens="n_tokens", sentences="n_sentences", **shared, max="max")
    counts = [row["n_tokens"] for row in bins] or [0] * _PROFILE_BINS
    extent = (bins[0]["low"], bins[-1]["high"]) if bins else (0, 0)
    lens_tables = [table for table in lens_tables if table.rows]
    return FeatureProfile(summary, counts, extent, splits, lens_tables)
