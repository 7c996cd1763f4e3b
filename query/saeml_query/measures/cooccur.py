"""The `cooccur` measure: the features that fire together with one feature, or all such pairs."""

from dataclasses import replace
from typing import get_args

import numpy as np

from saeml_query.arguments import (
    CooccurrenceLevel,
    CooccurrenceSort,
    check_choice,
    is_in_range,
    parse_integer,
)
from saeml_query.engine.feature_sets import FeatureFilter
from saeml_query.engine.groups import Groups
from saeml_query.engine.pooling import aggregate_by_group, normalize_threshold
from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.result_builder import attach_other_labels, build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_filter import TokenPositions
from saeml_query.measures.features import query_feature_statistics
from saeml_query.render.result import Result
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, option, warn
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import check_memory

format_sql = load_sql_templates(__file__)
# These apply to all pairs.
DEFAULT_MIN_COUNT = 10
DEFAULT_PAIR_LIMIT, MAX_PAIRS = 1_000_000, 10_000_000  # rows per SAE
MAX_ENTRIES = 4_000_000_000  # offsets are uint32
_COLUMNS = {
    "token": {"joint": "count", "marginal": "n_tokens", "total": "all_tokens"},
    "sentence": {"joint": "n_sentences", "marginal": "n_sentences", "total": "all_sentences"},
}


def compute_cooccurrence(
    selection: Selection,
    feature: int | None,
    *,
    by: CooccurrenceLevel,
    sort: CooccurrenceSort | None,
    min_count: int | None,
    threshold: float | None,
) -> Result:
    check_choice(option("by"), by, get_args(CooccurrenceLevel))
    if sort is not None:
        check_choice("sort", sort, get_args(CooccurrenceSort))
    if min_count is not None and not is_in_range(min_count, 1, 2**31 - 1, integer=True):
        raise SaedbError(f"{option('min_count')} must be at least 1, got {min_count!r:.60}.")
    if feature is None:
        min_count = int(min_count or DEFAULT_MIN_COUNT)
        return _find_all_pairs(selection, by, sort or "npmi", min_count, threshold)
    feature, min_count = parse_integer("feature", feature), int(min_count or 1)
    return _find_partners(selection, feature, by, sort or "jaccard", min_count, threshold)


def _find_partners(
    selection: Selection,
    feature: int,
    by: CooccurrenceLevel,
    sort: CooccurrenceSort,
    min_count: int,
    threshold: float | None,
) -> Result:
    context, columns = selection.context, _COLUMNS[by]
    selection, all_ids = selection.filter_saes_by_width([feature]), selection.query_ids()
    # `feature` itself needs statistics even if a feature set excludes it.
    all_features = replace(selection, features=FeatureFilter())
    marginal = f"statistics.{columns['marginal']}"
    npmi = format_sql("npmi", first="query_count", second=marginal, total=columns["total"])

    def build_sql(sae: Sae) -> str | None:
        if not len(ids := selection.filter_ingested(sae, all_ids)):
            return None
        groups = Groups.create_single(ids) if selection.is_filtered else None
        statistics, totals = query_feature_statistics(all_features, sae, groups, threshold)
        sql = format_sql(
            "active_positions",
            index=context.select_index_rows(sae, [feature], ids),
            condition=selection.build_token_condition(sae, ids),
            threshold=quote_literal(normalize_threshold(threshold)),
        )
        active = TokenPositions(*context.fetch_arrays(sql).values())
        groups = Groups.create_single(sort_unique(active.sentence_ids))
        positions = active if by == "token" else None
        pooled, _ = aggregate_by_group(
            selection, sae, groups, threshold, positions=positions, with_values=False
        ).register_tables(context)
        tables = {"pooled": pooled, "statistics": statistics, "totals": totals}
        return format_sql(
            "one_feature", feature=feature, min_count=min_count, npmi=npmi, **tables, **columns
        )

    return build_result(selection, build_sql, f"{sort} DESC, feature")


def _find_all_pairs(
    selection: Selection,
    by: CooccurrenceLevel,
    sort: CooccurrenceSort,
    min_count: int,
    threshold: float | None,
) -> Result:
    from saeml_query.engine.feature_pairs import estimate_pair_bytes, read_presence_matrix

    context, all_ids = selection.context, selection.query_ids()
    limit = int(DEFAULT_PAIR_LIMIT if selection.limit is None else selection.limit)
    capacity = min(limit or MAX_PAIRS, MAX_PAIRS)

    def build_sql(sae: Sae) -> str | None:
        if not len(ids := selection.filter_ingested(sae, all_ids)):
            return None
        groups = Groups.create_single(ids) if selection.is_filtered else None
        sql = format_sql(
            "marginals",
            statistics=query_feature_statistics(selection, sae, groups, threshold).features,
            marginal=_COLUMNS[by]["marginal"],
            min_count=min_count,
            condition=selection.features.build_condition(context, sae),
        )
        features, marginals = context.fetch_arrays(sql).values()
        sample = option("where", "hash(sentence) % 10 = 0")
        hint = f"Choose features with {option('only')}, or sample the sentences with {sample}"
        if (entry_count := int(marginals.sum())) > MAX_ENTRIES:
            raise SaedbError(
                f"cooccur over all pairs holds at most {MAX_ENTRIES:,} activations, but {sae.name} "
                f"has {entry_count:,}. {hint}."
            )
        shards = context.manifest.get_shards(sae.name)
        row_count = len(ids) * (shards.n_tokens / shards.n_sentences if by == "token" else 1)
        check_memory(
            estimate_pair_bytes(entry_count, row_count, len(features), capacity),
            f"cooccur over all pairs of {entry_count:,} activations, keeping {capacity:,} pairs,",
            hint=f"{hint}, lower {option('limit')}",
        )
        matrix = read_presence_matrix(
            selection,
            sae,
            ids,
            features=features,
            by=by,
            threshold=threshold,
            entry_count=entry_count,
        )
        # One more than the capacity shows whether pairs were omitted.
        first, second, together = matrix.find_best_pairs(sort, min_count, capacity + 1).pairs.T
        if len(together) > capacity and selection.limit != capacity:
            _report_omitted_pairs(sae, capacity, is_default=selection.limit is None)
        columns = {
            "feature": features[first].astype(np.int32),
            "other_feature": features[second].astype(np.int32),
            "together": together,
            "marginal": matrix.marginals[first],
            "other_marginal": matrix.marginals[second],
        }
        pairs = context.register_arrays("pairs", columns, "counted from the Zarr shards")
        total = len(matrix.indptr) - 1
        npmi = format_sql("npmi", first="marginal", second="other_marginal", total=total)
        sql = format_sql("all_pairs", pairs=pairs, npmi=npmi, total=total)
        return attach_other_labels(context, sae, sql)

    order = f"{sort} DESC, together DESC, feature, other_feature"
    result = build_result(replace(selection, limit=limit), build_sql, order)
    result.empty_message = f"No two features fire together at least {min_count:,} times."
    return result


def _report_omitted_pairs(sae: Sae, capacity: int, *, is_default: bool) -> None:
    problem = f"{sae.name} has more than {capacity:,} co-occurring pairs"
    if not is_default:
        raise SaedbError(
            f"{problem}, which is the maximum. Raise {option('min_count')}, or keep the best with "
            f"{option('limit', capacity)}."
        )
    warn(f"{problem}, and only the best are returned. For more, raise {option('limit')}.")
