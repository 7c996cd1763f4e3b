"""Writes the results of `analyze` as a page of findings."""

from collections.abc import Mapping
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from scipy.special import ndtri

from saeml_query.engine.comparison.differences import has_unequal_lengths
from saeml_query.engine.comparison.splits import Split
from saeml_query.engine.comparison.targets import Target
from saeml_query.engine.feature_descriptions import DescriptionRequest, describe_features
from saeml_query.engine.pooled_features import read_pooled_columns
from saeml_query.engine.selection import Selection
from saeml_query.measures.analysis import page_parts
from saeml_query.measures.analysis.confirmation import DISCOVERY_FDR, HELD_OUT_HALF, Confirmation
from saeml_query.measures.analysis.page_parts import MAX_GROUPS, format_rate, list_keys
from saeml_query.render.findings import (
    FeatureDescription,
    FeatureKey,
    FindingGroup,
    FindingsPage,
    ProbeScore,
    format_number,
    list_sae_caveats,
)
from saeml_query.render.result import Result
from saeml_schema.errors import format_count, format_list, option, resolve_options

_MIN_LENGTH_CORRELATION = 0.1  # that is reported as a caveat
_MIN_HELD_OUT_UNITS = 100  # fewer are reported as a caveat


def build_analysis_page(
    selection: Selection,
    confirmation: Confirmation,
    probe: Result | None,
    *,
    new_labels: Mapping[FeatureKey, str],
    warnings: list[str],
    call: str,
) -> FindingsPage:
    """`new_labels` are used for the features that have no label in the store."""
    target, confirmed = confirmation.target, confirmation.confirmed
    saes = [sae for sae in selection.saes if sae.name in confirmation.splits]
    split = max(confirmation.splits.values(), key=lambda split: len(split.folds))
    labels = {**new_labels, **page_parts.read_labels(selection)}
    is_numeric = target.target_type == "numeric"
    groups = (_build_numeric_groups if is_numeric else _build_class_groups)(
        selection, confirmation, labels
    )
    probe_rows = [] if probe is None else probe.fetchall()
    scores = [ProbeScore(*row[: len(ProbeScore._fields)]) for row in probe_rows]
    caveats = [
        *list_sae_caveats({sae.name: sae.explained_variance for sae in saes}),
        *warnings,
        *_list_design_caveats(confirmation, split),
    ]
    if (group_count := confirmed["group_id"].nunique()) > MAX_GROUPS:
        caveats.append(
            f"Of the {group_count:,} classes with findings, this page shows the {MAX_GROUPS} with "
            "the strongest. findings.csv has them all."
        )
    if any(finding.effect.label for group in groups for finding in group.findings):
        caveats.append(
            "The tests confirm each feature, not its label. Check it against the examples."
        )
    text_count = format_count(len(split.folds), "text")
    scope = f" where {selection.where[1:-1].strip()}" if selection.is_filtered else ""
    return FindingsPage(
        title=f"What goes with “{target.column}”",
        subtitle=f"{text_count}{scope} · {page_parts.format_saes(saes)}",
        conclusion=_format_conclusion(confirmation),
        summary=[_format_design(confirmation, split), *_format_probe(confirmation, scores)],
        note=resolve_options(_format_target_type(target)),
        groups=groups,
        effect_name="held-out partial correlation"
        if is_numeric
        else "held-out difference, % points",
        effect_format="+.2f" if is_numeric else "+.1%",
        caveats=list(dict.fromkeys(map(resolve_options, caveats))),
        method=[*_list_method(selection, confirmation), f"The analysis was: {call}"],
        probe_scores=scores,
    )


def _build_class_groups(
    selection: Selection, confirmation: Confirmation, labels: Mapping[FeatureKey, str]
) -> list[FindingGroup]:
    target, confirmed = confirmation.target, confirmation.confirmed
    codes = sorted(confirmed["group_id"].unique()[:MAX_GROUPS])
    tables = [confirmed[confirmed["group_id"] == code] for code in codes]
    requests = [
        DescriptionRequest(target.sentence_ids[target.values == code], list_keys(rows))
        for code, rows in zip(codes, tables, strict=True)
    ]

    def format_statement(row: pd.Series) -> str:
        return (
            f"Fires in {format_rate(row['left_rate'])} of the held-out texts whose {target.column} "
            f"is {row['group']}, and in {format_rate(row['right_rate'])} of the others."
        )

    return [
        page_parts.build_group(
            f"{target.column} = {rows['group'].iloc[0]}",
            rows,
            descriptions,
            labels,
            format_statement,
        )
        for rows, descriptions in zip(tables, describe_features(selection, requests), strict=True)
    ]


def _build_numeric_groups(
    selection: Selection, confirmation: Confirmation, labels: Mapping[FeatureKey, str]
) -> list[FindingGroup]:
    target, confirmed = confirmation.target, confirmation.confirmed
    is_lower = confirmed["effect"] < 0
    tables = {"Lower": confirmed[is_lower], "Higher": confirmed[~is_lower]}
    tables = {direction: rows for direction, rows in tables.items() if len(rows)}

    def format_caption(sentence_id: int) -> str:
        value = target.values[np.searchsorted(target.sentence_ids, sentence_id)]
        return f"{target.column} {value:g} · #{sentence_id}"

    def select_outer_ids(direction: str) -> np.ndarray:
        """Return the outer half of the sentences on one side of the mean."""
        distances = (target.values - target.values.mean()) * (-1 if direction == "Lower" else 1)
        return np.asarray(target.sentence_ids[distances >= np.median(distances[distances >= 0])])

    requests = [
        DescriptionRequest(select_outer_ids(direction), list_keys(rows))
        for direction, rows in tables.items()
    ]
    descriptions = describe_features(selection, requests, format_caption)
    statements = _format_mean_statements(selection, confirmation, list(chain(*descriptions)))
    build_group = partial(
        page_parts.build_group,
        labels=labels,
        format_statement=lambda row: statements[FeatureKey(row["sae"], row["feature"])],
    )
    return [
        build_group(f"{direction} {target.column}", rows, group)
        for (direction, rows), group in zip(tables.items(), descriptions, strict=True)
    ]


def _format_mean_statements(
    selection: Selection, confirmation: Confirmation, descriptions: list[FeatureDescription]
) -> dict[FeatureKey, str]:
    """Compare the target's held-out means where each feature is strong and where it is not."""
    statements, column = {}, confirmation.target.column
    for sae in selection.saes:
        if not (keys := sorted(item.key for item in descriptions if item.key.sae == sae.name)):
            continue
        sample, _, folds = confirmation.splits[sae.name]
        sample, features = sample.take(folds == HELD_OUT_HALF), np.array([k.feature for k in keys])
        maxima = read_pooled_columns(
            selection, sae, sample.sentence_ids, features=features, pool="any", threshold=0.0
        )
        digits = int(np.clip(1 - np.floor(np.log10(sample.values.std())), 0, 12))
        for index, key in enumerate(keys):
            values = maxima[:, [index]].toarray().ravel()
            median = np.median(values)  # 0 unless the feature fires in most texts
            is_strong = values > median if values.max() > median else values >= median
            condition = "is stronger" if values[~is_strong].any() else "fires"
            inside, outside = sample.values[is_strong].mean(), sample.values[~is_strong].mean()
            statements[key] = (
                f"Mean {column} is {inside:,.{digits}f} in the {is_strong.sum():,} held-out texts "
                f"where the feature {condition}, and {outside:,.{digits}f} in the others."
            )
    return statements


def _format_controls(confirmation: Confirmation) -> str:
    return page_parts.join_words(["text length", *confirmation.covariates])


def _format_conclusion(confirmation: Confirmation) -> str:
    count = sum(map(len, confirmation.list_confirmed_features().values()))
    subject = format_count(count, "feature goes", "features go")
    subject = subject if count else "No feature was confirmed to go"
    controls = _format_controls(confirmation)
    text = f"{subject} with “{confirmation.target.column}”"
    if unmatched := confirmation.list_unmatched_classes():
        return f"{text}, but for {format_list(unmatched)} the cause may be text length."
    return f"{text}, allowing for {controls}."


def _format_target_type(target: Target) -> str:
    text = f"“{target.column}” was treated as {target.target_type}"
    if target.target_type == "numeric":
        text += ", and features were tested with correlate."
        is_ambiguous = target.may_be_class_codes
        advice = f" If its values are class codes, pass {option('target_type', 'categorical')}."
    else:
        text += f", and each of its {len(target.class_names):,} classes was tested with diff."
        is_ambiguous = len(target.class_names) > 2 and all(
            name.lstrip("-").replace(".", "").isdecimal() for name in target.class_names
        )
        advice = f" If its values are a scale, pass {option('target_type', 'numeric')}."
    return text + advice if is_ambiguous else text


def _format_design(confirmation: Confirmation, split: Split) -> str:
    held_out_count = int((split.folds == HELD_OUT_HALF).sum())
    candidate_count = len(confirmation.candidates.drop_duplicates(["sae", "feature"]))
    count = sum(map(len, confirmation.list_confirmed_features().values()))
    text = (
        f"A search of {len(split.folds) - held_out_count:,} texts proposed "
        f"{format_count(candidate_count, 'candidate') if candidate_count else 'no candidate'}"
    )
    if candidate_count:
        text += f", and a test on the other {held_out_count:,} confirmed "
        text += f"{count:,}" if count else "none"
    if count:
        return f"{text}, at a false discovery rate of {100 * confirmation.fdr:g}%."
    return f"{text}. This does not show that there is no effect: a small one would need more texts."


def _format_probe(confirmation: Confirmation, scores: list[ProbeScore]) -> list[str]:
    if not scores:
        return []
    best = max(scores, key=lambda score: score.score)
    source = f" of {best.sae}" if len(confirmation.splits) > 1 else ""
    reference = max(best.baseline, best.chance)
    # Bonferroni's correction for having selected the best probe, by the normal approximation.
    margin = (best.score - best.ci_low) * ndtri(0.025 / len(scores)) / ndtri(0.025)
    verdict = "no better" if best.score <= reference else "not clearly better"
    verdict = "better" if best.score - margin > reference else verdict
    score, low, high, baseline = map(format_number, best[-4:])
    return [
        f"The best of {len(scores)} probes, on {format_count(best.k, 'feature')}{source}, predicts "
        f"the target with {best.metric_name} {score} ({low} to {high}). That is "
        f"{verdict} than {_format_controls(confirmation)} alone ({baseline}), allowing for "
        "that selection."
    ]


def _list_design_caveats(confirmation: Confirmation, split: Split) -> list[str]:
    target, (sample, units, folds), caveats = confirmation.target, split, []
    if target.target_type == "categorical":
        means = pd.Series(sample.lengths).groupby(sample.values).mean()
        unmatched = confirmation.list_unmatched_classes()
        if has_unequal_lengths(*means) or unmatched:
            consequence = "Effects and tests allow for this, but raw rates do not."
            if unmatched:
                consequence = f"The texts of {format_list(unmatched)} {page_parts.RATE_TEST_CAVEAT}"
            caveats.append(
                f"Mean length ranges from {means.min():,.0f} tokens for "
                f"{target.class_names[means.idxmin()]} to {means.max():,.0f} for "
                f"{target.class_names[means.idxmax()]}. {consequence}"
            )
    else:
        r = np.corrcoef(sample.lengths, sample.values)[0, 1] if np.ptp(sample.lengths) else 0
        if abs(r) > _MIN_LENGTH_CORRELATION:
            caveats.append(
                f"The target correlates with text length (r = {format_number(r)}). Effects and "
                "tests allow for this, but raw means do not."
            )
    if repeat_count := len(folds) - len(np.unique(sample.observation_ids)):
        caveats.append(
            f"{format_count(repeat_count, 'text repeats', 'texts repeat')} another. Duplicates "
            "stay in one half, and the tests count them once."
        )
    if (unit_count := len(np.unique(units[folds == HELD_OUT_HALF]))) < _MIN_HELD_OUT_UNITS:
        noun = "cluster" if confirmation.clusters else "distinct text"
        caveats.append(
            f"The held-out half has only {format_count(unit_count, noun)}, so only large effects "
            "can be confirmed."
        )
    if not confirmation.clusters and len(confirmation.confirmed):
        caveats.append(
            "Distinct texts are assumed to be independent. If several share an author, a document "
            f"or a prompt, name that column with {option('cluster')}."
        )
    return caveats


def _list_method(selection: Selection, confirmation: Confirmation) -> list[str]:
    column, controls = confirmation.target.column, _format_controls(confirmation)
    clusters, discovery_fdr = (
        format_list(confirmation.clusters),
        max(DISCOVERY_FDR, confirmation.fdr),
    )
    dependent = f" or share {clusters}" if confirmation.clusters else ""
    if confirmation.target.target_type == "numeric":
        test = (
            "An effect is the partial correlation of a feature's maximum in a text with "
            f"{column}, given {controls}."
        )
    else:
        test = (
            "An effect is the share of a class's texts in which a feature fires, minus that share "
            f"in the other texts, in percentage points and adjusted for {controls}."
        )
    if selection.tokens.segments:
        test += (
            f" Only the tokens of these segments count: {format_list(selection.tokens.segments)}."
        )
    cards = (
        "The cards show the confirmed features that were strongest in the first half. Their "
        "sentences give raw rates or means, and their tokens and examples come from both halves. "
        "findings.csv lists every candidate."
    )
    return [
        f"{test} An association is not a cause: a feature may track a correlate of {column}.",
        f"The texts were split at random into two halves, balanced on {column}, with texts that "
        f"are duplicates{dependent} kept together. The first half proposed candidates at a false "
        f"discovery rate of {100 * discovery_fdr:g}%. A candidate is confirmed if the "
        f"second half shows the same sign with q ≤ {confirmation.fdr:g} (Benjamini-Hochberg, over "
        "all candidates). Effects, intervals and q come from the second half alone.",
        *([cards] if len(confirmation.confirmed) else []),
    ]
