"""The `diff` measure: features that differ between two sides, or between a group and the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from saeml_query.arguments import (
    Direction,
    Names,
    check_choice,
    resolve_sae,
    to_list,
)
from saeml_query.engine.comparison.differences import (
    RATE_SUFFIX,
    UNADJUSTED_SUFFIX,
    PairSide,
    compare_groups,
    compare_pairs,
    has_unequal_lengths,
)
from saeml_query.engine.comparison.pairs import Pairs, check_disjoint, select_sides
from saeml_query.engine.comparison.targets import (
    check_covariates,
    load_classes,
)
from saeml_query.engine.groups import Groups
from saeml_query.engine.query_context import Columns, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_filter import build_token_filter
from saeml_query.measures.significance.pair_samples import align_samples, create_pair_loader
from saeml_query.measures.significance.request import TestRequest
from saeml_query.render.result import Result
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, format_count, option, warn
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
_EFFECT_SQL = "coalesce(adjusted_difference, difference)"
_DIRECTION_SQL = {"left": f"{_EFFECT_SQL} > 0", "right": f"{_EFFECT_SQL} < 0", "both": "true"}
_DIFF_ORDER = f"p, abs({_EFFECT_SQL}) DESC, feature"
_UNMATCHED_CONSEQUENCES = {
    RATE_SUFFIX: "a feature must differ in both presence and rate per token. "
    "Effects of token position remain confounded.",
    UNADJUSTED_SUFFIX: "with this pooling a difference may be an effect of length alone.",
}


class DiffSides(NamedTuple):
    """The options of `diff` that define what is compared."""

    left: str | None
    right: str | None
    on: Names
    by: Names
    left_sae: str | None
    right_sae: str | None
    left_segment: Names
    right_segment: Names


def compute_diff(
    selection: Selection, sides: DiffSides, direction: Direction, request: TestRequest
) -> Result:
    direction_sql = _DIRECTION_SQL[check_choice("direction", direction, get_args(Direction))]
    keys, notes = None, _DiffNotes()
    if any([sides.left_sae, sides.right_sae, sides.left_segment, sides.right_segment]):
        selection, compare = _compare_sentence_parts(selection, sides, request)
    elif to_list(sides.on) and not to_list(sides.by):
        compare = _compare_matched_pairs(selection, sides, request)
    else:
        groups = _resolve_groups(selection, sides)
        check_covariates(selection, request.covariate, selection.resolve_columns(sides.by))
        keys, loader = groups.keys, request.create_loader(selection, *groups[:2])
        group_ids = range(groups.group_count if keys else 1)

        def compare(sae: Sae) -> Iterable[Columns]:
            sample = loader.load(sae, request.pool)
            return compare_groups(selection, sae, sample, group_ids, request.options)

    def build_sql(sae: Sae) -> str | None:
        """Collect the groups in a table one by one, so that only their returned rows are kept."""
        context, table = selection.context, None
        for columns in compare(sae):
            notes.add_comparison(columns)
            test = quote_literal(str(names[0]) if len(names := columns.pop("test")) else "")
            means = ", left_mean, right_mean" if "left_mean" in columns else ""
            template = partial(format_sql, "diff", test=test, means=means, direction=direction_sql)
            if not keys:
                return request.build_sql(selection, template, columns)
            if table is None:
                sql = request.build_sql(selection, template, columns)
                table = context.create_temp_table("differences", f"{sql} LIMIT 0")
            with context.open_temp_scope():
                sql = request.build_sql(selection, template, columns)
                limit = (
                    f"\nORDER BY {_DIFF_ORDER} LIMIT {selection.limit}" if selection.limit else ""
                )
                context.execute(f"INSERT INTO {table}\n{sql}{limit}")
        return table and f"FROM {table}"

    result = build_result(selection, build_sql, _DIFF_ORDER, keys)
    notes.emit_warnings()
    return result


def _resolve_groups(selection: Selection, sides: DiffSides) -> Groups:
    """Return the groups of `by`, or `left` as group 0 and `right` as group 1."""
    if columns := selection.resolve_columns(sides.by):
        if sides.left or sides.right or to_list(sides.on):
            raise SaedbError(
                f"{option('by')} compares each group with the rest, so it cannot be combined with "
                f"{option('left')}, {option('right')} or {option('on')}. "
                f"Filter the sentences with {option('where')}."
            )
        return load_classes(selection, columns, "by")
    left_ids, right_ids = select_sides(selection, *_require_conditions(sides))
    check_disjoint(left_ids, right_ids)
    ids = sort_unique(left_ids, right_ids)
    return Groups(ids, np.isin(ids, right_ids).astype(np.int32))


def _require_conditions(sides: DiffSides) -> tuple[str, str]:
    if not (sides.left and sides.right):
        raise SaedbError(f"Pass {option('left')} and {option('right')}, or {option('by')}.")
    return sides.left, sides.right


def _compare_matched_pairs(
    selection: Selection, sides: DiffSides, request: TestRequest
) -> Callable[[Sae], Iterable[Columns]]:
    load_pairs = create_pair_loader(selection, *_require_conditions(sides), sides.on, request)

    def compare(sae: Sae) -> Iterator[Columns]:
        if samples := load_pairs(sae):
            left, right = (PairSide(selection, sae, sample) for sample in samples)
            yield compare_pairs(left, right, request.options)

    return compare


def _compare_sentence_parts(
    selection: Selection, sides: DiffSides, request: TestRequest
) -> tuple[Selection, Callable[[Sae], Iterable[Columns]]]:
    """Pair each sentence with itself, under two SAEs or in two segments."""
    _check_self_pairing(selection, sides, request)
    selections, right_sae = [selection, selection], None
    if sides.left_sae:
        left_sae, right_sae = _resolve_twin_saes(selection, sides)
        selection = replace(selection, saes=[left_sae])
    if sides.left_segment:
        selections = [
            replace(
                selection,
                tokens=build_token_filter(selection.context, name, selection.tokens.special),
            )
            for name in (sides.left_segment, sides.right_segment)
        ]
    ids = selection.query_ids()
    loaders = [request.create_loader(side, ids) for side in selections]

    def compare(sae: Sae) -> Iterator[Columns]:
        saes, pool = (sae, right_sae or sae), request.pool
        samples = [
            loader.load(side_sae, pool) for loader, side_sae in zip(loaders, saes, strict=True)
        ]
        if not (len(samples[0].lengths) or right_sae):
            return
        samples = [sample.take(sample.lengths > 0) for sample in samples]
        if not (samples := align_samples(samples, Pairs(ids, ids, 0))):
            raise SaedbError(f"No selected sentence has tokens on both sides, for {sae.name}.")
        if missing_count := len(ids) - len(samples[0].lengths):
            count = format_count(missing_count, "sentence is", "sentences are")
            warn(f"{count} excluded, of {len(ids):,}, for having no tokens on one side.")
        left, right = map(PairSide, selections, saes, samples)
        yield compare_pairs(left, right, request.options)

    return selection, compare


def _check_self_pairing(selection: Selection, sides: DiffSides, request: TestRequest) -> None:
    arguments = sides._asdict() | {"covariate": request.covariate}
    for suffix in ("sae", "segment"):
        names = f"left_{suffix}", f"right_{suffix}"
        left, right = (to_list(arguments[name]) for name in names)
        if not (left or right):
            continue
        flags = " and ".join(map(option, names))
        if not (left and right) or set(left) & set(right):
            raise SaedbError(f"Pass both {flags}, with different values. Got {left} and {right}.")
        conflicts = [name for name in ("left", "right", "on", "by", "covariate") if arguments[name]]
        if suffix == "segment" and selection.tokens.segments:
            conflicts.append("segment")
        if conflicts:
            raise SaedbError(
                f"{flags} pair each sentence with itself, so they cannot be combined with "
                f"{option(conflicts[0])}. Filter the sentences with {option('where')}."
            )


def _resolve_twin_saes(selection: Selection, sides: DiffSides) -> tuple[Sae, Sae]:
    """Return the two SAEs. Raise unless a feature index means the same in both."""
    manifest = selection.context.manifest
    left, right = (resolve_sae(manifest, name) for name in (sides.left_sae, sides.right_sae))
    if left.width != right.width or left.weights != right.weights:
        raise SaedbError(
            f"{left.name} and {right.name} have different weights, so their feature indices are "
            "unrelated. Ingest both models with one SAE, or relate two SAEs with the query match."
        )
    if left not in selection.saes:
        raise SaedbError(
            f"{option('sae')}, {option('layer')} or {option('only')} excludes "
            f"{option('left_sae', left.name)}."
        )
    if left.weights is None:
        warn(f"The weights of {left.name} and {right.name} are not recorded, and assumed equal.")
    return left, right


class _DiffNotes:
    """Collects the caveats of all comparisons, to warn once of each."""

    def __init__(self) -> None:
        self._untested_count = 0
        self._unmatched_lengths: dict[str, tuple[float, float]] = {}  # by the test's suffix

    def add_comparison(self, columns: Columns) -> None:
        if not len(columns["p"]):
            return
        lengths = columns["left_length"][0], columns["right_length"][0]
        if np.isnan(columns["p"]).all():
            self._untested_count += 1
        for suffix in _UNMATCHED_CONSEQUENCES:
            if columns["test"][0].endswith(suffix) and has_unequal_lengths(*lengths):
                self._unmatched_lengths.setdefault(suffix, lengths)

    def emit_warnings(self) -> None:
        if self._untested_count:
            warn(
                f"{format_count(self._untested_count, 'comparison has', 'comparisons have')} no "
                "p-values: a side is too small, with under two distinct sentences or clusters, or "
                "the covariates determine the sides."
            )
        for suffix, (left, right) in self._unmatched_lengths.items():
            warn(
                f"The sides cannot be compared at equal length ({left:.0f} and {right:.0f} tokens "
                f"on average), so {_UNMATCHED_CONSEQUENCES[suffix]}"
            )
