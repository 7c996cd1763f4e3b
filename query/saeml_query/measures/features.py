"""The `features` measure: per-feature statistics, overall or by group."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple, get_args

import duckdb
import numpy as np

from saeml_query.arguments import (
    Names,
    NoMatchError,
    Numbers,
    Sort,
    check_choice,
    check_number,
    list_twin_names,
    parse_integers,
    to_list,
)
from saeml_query.engine.group_tiles import aggregate_in_tiles
from saeml_query.engine.groups import GroupKeys, Groups, group_sentences
from saeml_query.engine.pooled_features import MAX_INDEX_FEATURES
from saeml_query.engine.pooling import aggregate_by_group
from saeml_query.engine.query_context import QueryContext, build_in_condition, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_filter import TokenFilter
from saeml_query.render.result import Result
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import SaedbError, format_count, format_error, format_list, option, warn
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
MIN_SPECIFICITY_TOKENS = 10  # active tokens, over all groups


class StatisticsTables(NamedTuple):
    features: str  # group_id, feature, n_tokens, n_sentences, density, mean, max
    totals: str  # group_id, all_sentences, all_tokens


def compute_features(
    selection: Selection,
    by: Names = None,
    feature: Numbers = None,
    label: str | None = None,
    threshold: float | None = None,
    sort: Sort = "density",
    ascending: bool = False,
    dead: bool = False,
    min_density: float | None = None,
) -> Result:
    if min_density is not None:
        check_number("min_density", min_density, max_value=1)
    requested, context = parse_integers("feature", feature), selection.context
    selection = selection.filter_saes_by_width(requested)
    check_choice("sort", sort, get_args(Sort))
    tiebreak = "density DESC, feature" if sort == "specificity" else "feature"
    order = f"{sort} {'ASC' if sort == 'feature' or ascending else 'DESC'}, {tiebreak}"
    label_matches = None if label is None else _search_labels(selection, label)
    if by_segment := "segment" in to_list(by):
        by = [name for name in to_list(by) if name != "segment"]
    columns = selection.resolve_columns(by)
    if sort == "specificity":
        if not (columns or by_segment):
            raise SaedbError(f"{option('sort', sort)} compares groups, so it needs {option('by')}.")
        selection = _exclude_null_groups(selection, columns)
    all_groups = group_sentences(selection, columns) if columns or selection.is_filtered else None
    keys, segments = all_groups.keys if all_groups else None, []
    if by_segment:
        segments = selection.list_segments()
        keys = _add_segment_key(context, keys, segments)
    lists_inactive = dead or min_density == 0 or selection.features.only is not None
    can_use_index = not columns and threshold is None and 0 < len(requested) <= MAX_INDEX_FEATURES

    def build_sql(sae: Sae) -> str | None:
        groups = all_groups and all_groups.filter_ingested(selection, sae)
        if groups and not len(groups.sentence_ids):
            return None
        if by_segment:
            rows, totals = _query_segment_statistics(selection, sae, groups, threshold, segments)
        elif groups and can_use_index:
            rows, totals = _query_index_statistics(selection, sae, groups.sentence_ids, requested)
        else:
            rows, totals = query_feature_statistics(selection, sae, groups, threshold)
        features = None if feature is None else requested
        if label_matches is not None:
            matches = label_matches[sae.name]
            features = matches if features is None else sorted(set(matches) & set(features))
        if features is not None:
            table = f"unnest({selection.features.filter_features(sae, features)}::INTEGER[])"
            rows = format_sql("with_inactive", rows=rows, totals=totals, features=table)
        elif lists_inactive:
            table = f"range({sae.width})"
            rows = format_sql("with_inactive", rows=rows, totals=totals, features=table)
        if sort == "specificity":
            is_listed = features is not None or lists_inactive
            rows = format_sql(
                "with_specificity",
                rows=rows,
                min_tokens=MIN_SPECIFICITY_TOKENS,
                condition="true" if is_listed else "is_ranked",
            )
        conditions = [
            selection.features.build_condition(context, sae),
            "n_tokens = 0" if dead else "true",
            "true" if min_density is None else f"density >= {quote_literal(float(min_density))}",
        ]
        return f"FROM {rows} WHERE {' AND '.join(conditions)}"

    return build_result(selection, build_sql, order, keys)


def _exclude_null_groups(selection: Selection, columns: list[str]) -> Selection:
    """Unlabelled sentences are a mixture of the groups, so they would dilute every specificity."""
    if not columns:
        return selection
    has_values = " AND ".join(f"{quote_identifier(name)} IS NOT NULL" for name in columns)
    if null_count := len(selection.query_ids()) - len(selection.query_ids(has_values)):
        subject = format_count(null_count, "sentence has", "sentences have")
        warn(f"{subject} NULL in {format_list(columns)}, and specificity excludes them.")
    return replace(selection, where=f"({selection.where} AND {has_values})")


def query_feature_statistics(
    selection: Selection, sae: Sae, groups: Groups | None, threshold: float | None
) -> StatisticsTables:
    """Aggregate per group, or overall if `groups` is None. Unfiltered queries read the summary."""
    context, is_unfiltered = selection.context, not selection.is_filtered
    if groups is None and threshold is None and is_unfiltered and selection.tokens.is_default:
        shards, stats = context.manifest.get_shards(sae.name), context.select_feature_stats(sae)
        n_sentences, n_tokens = shards.n_sentences, shards.n_tokens - shards.n_special
        return StatisticsTables(
            f"(SELECT 0 AS group_id, * EXCLUDE (sae, layer) FROM {stats})",
            f"(SELECT 0 AS group_id, {n_sentences} AS all_sentences, {n_tokens} AS all_tokens)",
        )
    groups = groups or Groups.create_single(selection.filter_ingested(sae))
    pooled, totals = aggregate_in_tiles(
        selection, sae, groups, lambda tile: aggregate_by_group(selection, sae, tile, threshold)
    )
    return StatisticsTables(format_sql("statistics", pooled=pooled, totals=totals), totals)


def _query_index_statistics(
    selection: Selection, sae: Sae, ids: np.ndarray, features: list[int]
) -> StatisticsTables:
    context, condition = selection.context, selection.build_token_condition(sae, ids)
    tokens, index = context.select_tokens(sae, ids), context.select_index_rows(sae, features, ids)
    sql = format_sql("totals", n_sentences=len(ids), tokens=tokens, condition=condition)
    totals = context.create_temp_table("totals", sql)
    pooled = format_sql("from_index", index=index, condition=condition)
    return StatisticsTables(format_sql("statistics", pooled=pooled, totals=totals), totals)


def _add_segment_key(context: QueryContext, keys: GroupKeys | None, names: list[str]) -> GroupKeys:
    """Split each group by segment. The new ID is `group_id * len(names) + segment_index`."""
    columns, table = keys or ([], "(SELECT 0 AS group_id)")
    sql = format_sql(
        "group_keys_by_segment",
        group_keys=table,
        n_segments=len(names),
        segments=", ".join(f"({index}, {quote_literal(name)})" for index, name in enumerate(names)),
        column=len(columns),
    )
    return GroupKeys([*columns, "segment"], context.create_temp_table("group_keys", sql))


def _query_segment_statistics(
    selection: Selection, sae: Sae, groups: Groups | None, threshold: float | None, names: list[str]
) -> StatisticsTables:
    ids, group_ids, _ = groups or Groups.create_single(selection.filter_ingested(sae))
    results = []
    for index, name in enumerate(names):
        segment_selection = replace(selection, tokens=TokenFilter((name,)))
        segment_groups = Groups(ids, group_ids * len(names) + index)
        results.append(query_feature_statistics(segment_selection, sae, segment_groups, threshold))
    features = " UNION ALL ".join(f"FROM {tables.features}" for tables in results)
    totals = " UNION ALL ".join(f"FROM {tables.totals} WHERE all_tokens > 0" for tables in results)
    return StatisticsTables(f"({features})", f"({totals})")


def _search_labels(selection: Selection, pattern: str) -> dict[str, list[int]]:
    """Return each SAE's features with a label, from any source, that matches `pattern`."""
    context = selection.context
    twins = {sae.name: list_twin_names(context.manifest, sae) for sae in selection.saes}
    saes = sorted(set(chain(*twins.values())))
    labels = f"(FROM {context.require_table('labels')} WHERE {build_in_condition('sae', saes)})"
    sql = format_sql("label_matches", labels=labels, pattern=quote_literal(pattern))
    try:
        matches = context.execute(sql).fetchall()
    except duckdb.InvalidInputException as error:
        raise SaedbError(
            f"{option('label')} is not a regular expression ({format_error(error)}). "
            f"Escape literal punctuation in {pattern!r} with a backslash."
        ) from None
    if not matches:
        rows = context.execute(f"SELECT DISTINCT label FROM {labels} ORDER BY 1").fetchall()
        names = format_list((repr(label[:40]) for (label,) in rows), 10)
        raise NoMatchError(f"No label of {format_list(saes)} matches {pattern!r}. Labels: {names}.")
    return {
        name: sorted({feature for sae, features in matches if sae in names for feature in features})
        for name, names in twins.items()
    }
