"""Writes the rows of `diff` as a page of findings, for `diff --html`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd

from saeml_query.arguments import Names, Pool, resolve_saes
from saeml_query.engine.comparison.differences import RATE_SUFFIX, UNADJUSTED_SUFFIX
from saeml_query.engine.feature_descriptions import DescriptionRequest, describe_features
from saeml_query.engine.selection import Selection, validate_condition
from saeml_query.engine.token_filter import build_token_filter
from saeml_query.measures.analysis import page_parts
from saeml_query.measures.analysis.page_parts import MAX_GROUPS, format_rate, list_keys
from saeml_query.measures.significance.request import TestRequest
from saeml_query.render.findings import FeatureKey, FindingGroup, FindingsPage, list_sae_caveats
from saeml_query.render.result import Result, Side
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import format_count, format_list, option, resolve_options

_MEASURES_SQL = (
    "feature, left_rate, right_rate, adjusted_difference AS effect, adjusted_ci_low AS ci_low, "
    "adjusted_ci_high AS ci_high, q, significant, test, left_length, right_length"
)
_POOLED_TOKENS = {"last": "at the last token", "last-word": "at the last word"}


def render_diff_page(
    selection: Selection, result: Result, groups_by: Names, request: TestRequest
) -> str:
    """The cards are the significant rows of `result`."""
    by, pool = selection.resolve_columns(groups_by), request.pool
    assert result.origin
    sides, is_mean = result.origin.sides, pool == "mean"
    keys = [f"#{index + 3}::VARCHAR AS by_{index}" for index in range(len(by))]
    means = ["left_mean", "right_mean"] if is_mean else []
    select_list = ", ".join(["sae", *keys, _MEASURES_SQL, *means])
    all_rows = result.using(lambda rows: rows.project(select_list).df())
    is_unadjusted = all_rows["test"].str.endswith(UNADJUSTED_SUFFIX).any()
    controls = [] if request.ignore_length or is_unadjusted else ["text length"]
    controls += selection.resolve_columns(request.covariate)
    rows = all_rows[all_rows["significant"]]
    rows = rows.sort_values("effect", key=abs, ascending=False, kind="stable")
    labels, caveats = page_parts.read_labels(selection), []
    if sides:
        scope, saes = f"between {sides[0].name} and {sides[1].name}", selection.saes
        groups = _build_side_groups(selection, rows, sides, labels, pool)
        if sides[0].sae:
            saes = resolve_saes(selection.context.manifest, [str(side.sae) for side in sides])
    else:
        scope, saes = f"by {format_list(by)}", selection.saes
        groups = _build_class_groups(selection, rows, by, labels, pool)
        if len(groups) == MAX_GROUPS:
            caveats.append(
                f"This page shows at most {MAX_GROUPS} groups, with the largest effects."
            )
    if groups:
        caveats.append(
            "The features were selected and measured on the same texts, so the largest effects "
            "are overestimates. saedb analyze confirms findings on held-out texts."
        )
    if request.ignore_length:
        caveats.append(f"With {option('ignore_length', True)}, a difference may be one of length.")
    elif is_unadjusted:
        caveats.append(
            "The texts could not be matched by length, so a difference may be one of length."
        )
    elif all_rows["test"].str.endswith(RATE_SUFFIX).any():
        caveats.append(f"The texts {page_parts.RATE_TEST_CAVEAT}")
    count, total = (len(table.drop_duplicates(["sae", "feature"])) for table in (rows, all_rows))
    subject = format_count(count, "differs", "differ") if count else "none differs"
    adjustment = f", allowing for {page_parts.join_words(controls)}" if controls else ""
    measure = "a feature's mean activation" if is_mean else "the share of texts with a feature"
    lengths = all_rows[["left_length", "right_length"]].head(1 if sides else 0).to_numpy()
    page = FindingsPage(
        title=f"What differs {scope}",
        subtitle=page_parts.format_saes(saes),
        conclusion=f"Of {format_count(total, 'feature')} in this result, {subject} significantly"
        f"{adjustment}.",
        summary=[f"The sides' mean lengths are {x:,.1f} and {y:,.1f} tokens." for x, y in lengths],
        groups=groups,
        effect_name="difference of means" if is_mean else "difference, % points",
        effect_format="+.3g" if is_mean else "+.1%",
        caveats=list_sae_caveats({sae.name: sae.explained_variance for sae in saes})
        + list(map(resolve_options, caveats)),
        method=[
            f"An effect is the difference in {measure} between the two sides{adjustment}. The "
            "figures in the cards' sentences are unadjusted. q is corrected for multiple testing "
            f"(Benjamini-Hochberg). The test is: {format_list(all_rows['test'].unique())}.",
            f"The query was: {result.origin.call}",
        ],
    )
    return page.render()


def _build_side_groups(
    selection: Selection,
    rows: pd.DataFrame,
    sides: tuple[Side, Side],
    labels: Mapping[FeatureKey, str],
    pool: Pool,
) -> list[FindingGroup]:
    groups, context = [], selection.context
    for index, side in enumerate(sides):
        table = _swap_sides(rows[rows["effect"] < 0]) if index else rows[rows["effect"] > 0]
        if table.empty:
            continue
        table = table.assign(sae=side.sae) if side.sae else table
        tokens = selection.tokens
        if side.segment:
            tokens = build_token_filter(context, side.segment, tokens.special)
        ids = selection.query_ids(validate_condition(context, "where", side.condition))
        request = DescriptionRequest(ids, list_keys(table))
        (descriptions,) = describe_features(replace(selection, tokens=tokens), [request])
        statement = partial(_format_statement, pool, side.name, sides[1 - index].name)
        title = f"More in {side.name}"
        groups.append(page_parts.build_group(title, table, descriptions, labels, statement))
    return groups


def _swap_sides(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"ci_low": "ci_high", "left_rate": "right_rate", "left_mean": "right_mean"}
    rows = rows.rename(columns=names | {new: old for old, new in names.items()})
    return rows.assign(**{name: -rows[name] for name in ("effect", "ci_low", "ci_high")})


def _build_class_groups(
    selection: Selection,
    rows: pd.DataFrame,
    by: list[str],
    labels: Mapping[FeatureKey, str],
    pool: Pool,
) -> list[FindingGroup]:
    """Show where features are more frequent, or if the result has no such row, less frequent."""
    is_more = bool((rows["effect"] > 0).any())
    rows = rows[rows["effect"] > 0] if is_more else rows
    grouped = rows.groupby([f"by_{index}" for index in range(len(by))], sort=False)
    tables, requests = dict(sorted(list(grouped)[:MAX_GROUPS], key=lambda item: item[0])), []
    for values, table in tables.items():
        condition = " AND ".join(
            f"{quote_identifier(column)}::VARCHAR = {quote_literal(value)}"
            for column, value in zip(by, values, strict=True)
        )
        ids = selection.query_ids(condition if is_more else f"NOT ({condition})")
        requests.append(DescriptionRequest(ids, list_keys(table)))
    groups = []
    for values, descriptions in zip(tables, describe_features(selection, requests), strict=True):
        name = ", ".join(f"{column} = {value}" for column, value in zip(by, values, strict=True))
        title = f"{'More' if is_more else 'Less'} in {name}"
        statement = partial(_format_statement, pool, name, "the rest")
        groups.append(
            page_parts.build_group(title, tables[values], descriptions, labels, statement)
        )
    return groups


def _format_statement(pool: Pool, name: str, other_name: str, row: pd.Series) -> str:
    if pool == "mean":
        means = f"{row['left_mean']:.3g} for {name}, and {row['right_mean']:.3g} for {other_name}"
        return f"Its mean activation is {means}."
    verb = " ".join(filter(None, ["Fires", _POOLED_TOKENS.get(pool)]))
    return (
        f"{verb} in {format_rate(row['left_rate'])} of the texts for {name}, and in "
        f"{format_rate(row['right_rate'])} for {other_name}."
    )
