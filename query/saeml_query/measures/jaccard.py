"""The `jaccard` and `compare` measures: feature overlap of paired sentences, and its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import chain, product
from typing import Any, Unpack

import numpy as np

from saeml_query.arguments import Names, Pool, check_choice, check_number
from saeml_query.engine.comparison.overlaps import (
    Comparisons,
    FeatureSetBuilder,
    OverlapEstimator,
    OverlapOptions,
    PoolingConfig,
)
from saeml_query.engine.comparison.pairs import (
    JoinSides,
    build_no_pairs_error,
    join_sides,
    match_pairs,
    query_join_sides,
    select_sides,
)
from saeml_query.engine.groups import GroupKeys, Groups, check_group_count, group_sentences
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.vectors import iter_pairwise_jaccard
from saeml_query.render.result import Result
from saeml_schema.database import quote_literal
from saeml_schema.errors import DamagedStoreError, SaedbError, format_count, option, warn
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae

MAX_ALL_PAIRS_SENTENCES = 20_000  # per side


def compute_jaccard(
    selection: Selection,
    left: str,
    right: str,
    on: Names,
    by: Names,
    pool: Pool,
    threshold: float,
    max_density: float | None,
    all_pairs: bool,
    **options: Unpack[OverlapOptions],
) -> Result:
    config = PoolingConfig(pool, threshold, max_density)
    if all_pairs:
        arguments = {**options, "by": by}
        for option_name in ("retrieval", "by", "unlike", "cluster"):
            if arguments[option_name]:
                raise SaedbError(
                    f"{option(option_name)} requires the pairs of {option('on')}, "
                    f"so it cannot be combined with {option('all_pairs', True)}."
                )
        return _compute_all_pairs(selection, left, right, config)
    if columns := selection.resolve_columns(by):
        sides = query_join_sides(selection, left, right, on)
        groups = group_sentences(selection, columns)
        comparisons, keys = _join_per_group(selection, sides, groups, columns), groups.keys
    else:
        comparisons, keys = {0: match_pairs(selection, left, right, on)}, None
    pool_column = f", {quote_literal(pool)} AS pool"
    return _estimate_overlaps(selection, comparisons, [config], keys, options, pool_column)


def compute_comparisons(
    selection: Selection,
    comparisons: Mapping[str, tuple[str, str]],
    on: Names,
    pool: Pool,
    threshold: float,
    max_density: float | None,
    variants: Sequence[Mapping[str, Any]],
    strict: bool,
    **options: Unpack[OverlapOptions],
) -> Result:
    for key in chain.from_iterable(variants):
        check_choice("variant key", key, [field.name for field in fields(PoolingConfig)])
    configs = [
        replace(PoolingConfig(pool, threshold, max_density), **changes) for changes in variants
    ]
    selection.resolve_columns(on)  # an unknown column must raise, even without `strict`
    pairs = {}
    for name, sides in comparisons.items():
        if isinstance(sides, str) or len(sides) != 2:
            raise SaedbError(f"Comparison {name!r} must be (left, right), got {sides!r:.60}.")
        left, right = sides
        try:
            pairs[name] = match_pairs(selection, left, right, on, f"{name}: ")
        except SaedbError as error:
            if strict or isinstance(error, DamagedStoreError):
                raise
            warn(f"Comparison {name} is skipped: {error}")
    if not pairs:
        raise SaedbError(f"None of the comparisons could be made: {list(comparisons)}.")
    rows = ", ".join(
        f"({group_id}, {quote_literal(name)}, {quote_literal(config.pool)}, "
        f"{quote_literal(float(config.threshold))}, {quote_literal(config.max_density)}::DOUBLE)"
        for group_id, (config, name) in enumerate(product(configs, pairs))
    )
    sql = f"FROM (VALUES {rows}) AS _(group_id, by_0, by_1, by_2, by_3)"
    table = selection.context.create_temp_table("group_keys", sql)
    keys = GroupKeys(["comparison", "pool", "threshold", "max_density"], table)
    return _estimate_overlaps(selection, dict(enumerate(pairs.values())), configs, keys, options)


def _estimate_overlaps(
    selection: Selection,
    comparisons: Comparisons,
    configs: list[PoolingConfig],
    keys: GroupKeys | None,
    options: OverlapOptions,
    extra_columns: str = "",
) -> Result:
    check_number("seed", options["seed"], integer=True)
    if options["retrieval"]:
        _check_side_size("retrieval", max(len(pairs.left) for pairs in comparisons.values()))
    estimator = OverlapEstimator(selection, comparisons, configs, options)
    if options["per_pair"]:
        return build_result(selection, estimator.query_per_pair, "left_sentence", keys)
    query_means = partial(estimator.query_means, extra_columns=extra_columns)
    return build_result(selection, query_means, "pairs", keys)


def _join_per_group(
    selection: Selection, sides: JoinSides, groups: Groups, columns: list[str]
) -> Comparisons:
    """Pair sentences within each group.

    A side with only one group is broadcast to every group of the other side, so that English can
    be compared with each other language.
    """
    group_ids = [groups.get_group_ids(side.ids) for side in sides[:2]]
    is_broadcast = [len(sort_unique(ids)) == 1 for ids in group_ids]
    non_broadcast_ids = [ids for index, ids in enumerate(group_ids) if not is_broadcast[index]]
    compared_groups = sort_unique(*(non_broadcast_ids or group_ids[1:])).tolist()
    check_group_count(len(compared_groups), columns)
    comparisons, unpaired_count = {}, 0
    for group_id in compared_groups:
        left, right = (
            side if is_broadcast[index] else side.filter_rows(group_ids[index] == group_id)
            for index, side in enumerate(sides[:2])
        )
        pairs = join_sides(selection, JoinSides(left, right, sides.on))
        unpaired_count += pairs.unpaired_count
        if len(pairs.left):
            comparisons[group_id] = pairs
    if not comparisons:
        raise build_no_pairs_error([*sides.on, *columns])
    if unpaired_count:
        count = format_count(unpaired_count, "sentence is", "sentences are")
        on = ", ".join(sides.on)
        warn(f"{count} excluded, with no match on {on} within their {', '.join(columns)}.")
    return comparisons


def _check_side_size(option_name: str, n_sentences: int) -> None:
    if n_sentences > MAX_ALL_PAIRS_SENTENCES:
        raise SaedbError(
            f"{option(option_name, True)} compares at most {MAX_ALL_PAIRS_SENTENCES:,} sentences "
            f"per side, got {n_sentences:,}. Filter them with {option('where')}."
        )


def _compute_all_pairs(
    selection: Selection, left: str, right: str, config: PoolingConfig
) -> Result:
    context, sides = selection.context, select_sides(selection, left, right)
    _check_side_size("all_pairs", max(map(len, sides)))

    def build_sql(sae: Sae) -> str | None:
        left_ids, right_ids = (selection.filter_ingested(sae, side) for side in sides)
        if not (len(left_ids) and len(right_ids)):
            return None
        if selection.limit:  # rows are in left order, so later left sentences are not returned
            left_ids = left_ids[: 1 + selection.limit // len(right_ids)]
        ids = sort_unique(left_ids, right_ids)
        builder = FeatureSetBuilder(selection, sae, [config], len(ids))
        (vectors,) = builder.build_sets(ids, in_parallel=True)
        schema = "0::BIGINT AS left_sentence, 0::BIGINT AS right_sentence, 0::DOUBLE AS jaccard"
        table = context.create_temp_table("all_pairs", f"SELECT {schema} LIMIT 0")
        blocks = iter_pairwise_jaccard(vectors.take(left_ids), vectors.take(right_ids), sae.width)
        for start, scores in blocks:
            columns = {
                "left_sentence": np.repeat(left_ids[start : start + len(scores)], len(right_ids)),
                "right_sentence": np.tile(right_ids, len(scores)),
                "jaccard": scores.ravel(),
            }
            with context.open_temp_scope():
                block = context.register_arrays("scores", columns, "pairwise Jaccard indices")
                context.execute(f"INSERT INTO {table} FROM {block}")
        return f"FROM {table}"

    return build_result(selection, build_sql, "left_sentence, right_sentence")
