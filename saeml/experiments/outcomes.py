"""Build, save and aggregate outcomes: one row per model response.

An outcome's key is its model, exact prompt, condition, scoring method and `intervention`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from saeml.experiments.inference import Response
from saeml.experiments.prompt_reader import Prompt
from saeml.experiments.variants import BASELINE_VARIANT, Variant, attach_intervention_fields
from saeml_query.arguments import Names, to_list
from saeml_query.engine.statistics import compute_wilson_interval
from saeml_schema.errors import format_list, make_unknown_error, option, warn
from saeml_schema.format.column_values import to_text
from saeml_schema.format.table_schemas import get_side_table_schema
from saeml_schema.write.writer import open_writer

_DESIGN_COLUMNS = ("wording", "instruction_position", "template")  # not part of a condition's name
_BUILTIN_GROUPS = {"language", "condition", "source"}
_PROMPT_FIELDS = ("language", "source", "line", "id", "answer", "n_options", "question_hash")
_PROMPT_KEY = ["model", "chat", "scoring", "text_md5", "answer"]
_EFFECT_COLUMNS = ["accuracy_change", "log_probability_change", "kl"]
_GROUP_PREFIX = "by "  # keeps a grouping column from colliding with an outcome column
_CONDITION_GROUP, _SCORING_GROUP = _GROUP_PREFIX + "condition", _GROUP_PREFIX + "scoring"
_COLUMNS_BY_SCORING = {
    "generate": ["no_option"],
    "likelihood": ["log_probability", "log_probability_change", "kl", "p_accuracy", "p_kl"],
}


def resolve_group_columns(prompts: list[Prompt], by: Names) -> list[str]:
    """Validate `by`. The default is language, condition and each design column that varies."""
    if by is None:
        return ["language", "condition"] + [
            name
            for name in _DESIGN_COLUMNS
            if len({to_text(prompt.columns.get(name)) for prompt in prompts}) > 1
        ]
    columns = _BUILTIN_GROUPS.union(*(prompt.columns for prompt in prompts)) - {"segments"}
    names = list(dict.fromkeys(name.lower() for name in to_list(by)))
    if unknown_names := [name for name in names if name not in columns]:
        raise make_unknown_error(f"column for {option('by')}:", unknown_names[0], sorted(columns))
    return names


def build_outcomes(
    prompts: list[Prompt],
    variants: list[Variant],
    responses: list[list[Response]],
    group_by: list[str],
    name: str | None,
    thinking: bool,
) -> pd.DataFrame:
    """Return a row per variant and prompt. `name` renames the intervention or else the baseline."""
    primary = next((variant for variant in variants if variant.description), BASELINE_VARIANT)
    has_one_condition = len({prompt.condition for prompt in prompts}) == 1
    rows = []
    for variant, variant_responses in zip(variants, responses, strict=True):
        for prompt, response in zip(prompts, variant_responses, strict=True):
            condition = [prompt.condition, "thinking" if thinking else "", variant.name]
            if name and (variant is primary or variant.description):
                suffix = "" if variant is primary else variant.name
                condition = ["" if has_one_condition else prompt.condition, name, suffix]
            row = {field: getattr(prompt, field) for field in (*_PROMPT_FIELDS, "text_md5")}
            row |= response._asdict()
            row |= {key: to_text(prompt.columns.get(key)) for key in ("script", *_DESIGN_COLUMNS)}
            row["condition"] = "+".join(filter(None, condition))
            row["intervention"] = variant.description
            row["correct"] = response.prediction == prompt.answer
            for group in group_by:
                value = row[group] if group in _BUILTIN_GROUPS else prompt.columns.get(group)
                is_nested = isinstance(value, list | dict)
                row[_GROUP_PREFIX + group] = to_text(value) if is_nested else value
            rows.append(row)
    return pd.DataFrame(rows).astype({"log_probability": float, "kl": float})


def _to_arrow(outcomes: pd.DataFrame) -> pa.Table:
    schema = get_side_table_schema("outcomes")
    return pa.Table.from_pandas(outcomes[schema.names], schema, preserve_index=False)


def save_outcomes(store_path: Path, outcomes: pd.DataFrame) -> None:
    # Stores that predate `scoring` have NULL for generate, and a rerun must upsert those rows.
    rows = outcomes.assign(scoring=outcomes["scoring"].replace({"generate": None}))
    with open_writer(store_path, create=True) as writer:
        writer.upsert_rows("outcomes", _to_arrow(rows).replace_schema_metadata())


def build_per_question_table(outcomes: pd.DataFrame, group_by: list[str]) -> pa.Table:
    table = _to_arrow(outcomes).drop_columns(["chat", "question_hash", "model_weights", "text_md5"])
    for name in group_by:
        if name not in table.column_names:
            values = pa.array(outcomes[_GROUP_PREFIX + name], from_pandas=True)
            table = table.append_column(name, values)
    return table


def warn_if_unparsed(outcomes: pd.DataFrame) -> None:
    outcomes = outcomes[outcomes["scoring"] == "generate"]
    if len(unparsed := outcomes.loc[outcomes["prediction"].isna(), "output"]):
        examples = format_list(f"{output[:40]!r}" for output in unparsed.value_counts().index[:3])
        caveat = "The accuracy is therefore meaningless. " if len(unparsed) == len(outcomes) else ""
        warn(
            f"{len(unparsed):,} of {len(outcomes):,} outputs name no option, and count as wrong. "
            f"Examples: {examples}. {caveat}{option('score', 'likelihood')} always selects one."
        )


def summarize_outcomes(outcomes: pd.DataFrame, by: list[str], has_edits: bool) -> pd.DataFrame:
    """Return the summary table of `eval`. Variants and scoring methods are never pooled."""
    keys = [_GROUP_PREFIX + name for name in by]
    if "condition" not in by and outcomes["intervention"].notna().any():
        outcomes = outcomes.assign(**{_CONDITION_GROUP: outcomes["condition"]})
        keys.append(_CONDITION_GROUP)
    if len(scorings := set(outcomes["scoring"])) > 1:
        runs = [outcomes["text_md5"], outcomes["intervention"].fillna("")]
        disagree = outcomes["prediction"].fillna("").groupby(runs).transform("nunique") > 1
        outcomes = outcomes.assign(**{_SCORING_GROUP: outcomes["scoring"]}, disagree=disagree)
        keys.append(_SCORING_GROUP)
    table = _summarize_edits(outcomes, keys) if has_edits else compute_accuracy(outcomes, keys)
    if _SCORING_GROUP in keys and not has_edits:
        table = _sort_by_group(table, keys, _SCORING_GROUP)
    for scoring in _COLUMNS_BY_SCORING.keys() - scorings:
        table = table.drop(columns=_COLUMNS_BY_SCORING[scoring], errors="ignore")
    names = {key: key.removeprefix(_GROUP_PREFIX) for key in keys}
    renames = {key: f"input_{name}" if name in table else name for key, name in names.items()}
    return table.rename(columns=renames)


def _sort_by_group(table: pd.DataFrame, keys: list[str], inner_key: str) -> pd.DataFrame:
    """Stable-sort `table` so that rows whose `keys` differ only in `inner_key` are adjacent."""
    if not (outer_keys := [key for key in keys if key != inner_key]):
        return table
    group_ids = table.groupby(outer_keys, sort=False, dropna=False).ngroup()
    return table.iloc[np.argsort(group_ids.to_numpy(), kind="stable")]


def _summarize_edits(outcomes: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return three rows per group: the baseline, the intervention, and the mean of its controls."""
    deltas = attach_baseline_deltas(attach_intervention_fields(outcomes))
    is_control = deltas["control_for"].notna()
    effects = compute_effects(deltas, keys).drop(columns=["intervention", "control_change"])
    table = compute_accuracy(outcomes[~is_control], keys).merge(effects, "left", keys)
    if is_control.any():
        controls = deltas[is_control].groupby(keys, sort=False, dropna=False)
        means = controls[["correct", "log_probability", *_EFFECT_COLUMNS]].mean()
        means["questions"] = controls.size() // controls["intervention"].nunique()
        table = pd.concat([table, means.rename(columns={"correct": "accuracy"}).reset_index()])
    table = _sort_by_group(table, keys, _CONDITION_GROUP)
    count_columns = table.columns.intersection(["correct", "no_option", "disagree", "controls"])
    return table.astype(dict.fromkeys(count_columns, "Int64"))


def compute_accuracy(outcomes: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Return accuracy per group, with a Wilson interval that counts each distinct question once."""
    groups = outcomes.assign(
        no_option=outcomes["prediction"].isna(), chance=1 / outcomes["n_options"].astype(float)
    ).groupby(list(by), sort=False, dropna=False)
    table = groups["correct"].agg(questions="size", correct="sum", accuracy="mean")
    counts = groups["question_hash"].nunique()
    table["ci_low"], table["ci_high"] = compute_wilson_interval(table["accuracy"] * counts, counts)
    table["chance"], table["no_option"] = groups["chance"].mean(), groups["no_option"].sum()
    if "disagree" in outcomes:
        table["disagree"] = groups["disagree"].sum()
    if outcomes["log_probability"].notna().any():
        table["log_probability"] = groups["log_probability"].mean()
    return table.reset_index()


def attach_baseline_deltas(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Add each outcome's difference from the unmodified model's outcome on the same prompt."""
    baseline = outcomes[outcomes["intervention"].isna()].drop_duplicates(_PROMPT_KEY)
    baseline = outcomes[_PROMPT_KEY].merge(baseline, "left", _PROMPT_KEY).set_index(outcomes.index)
    return outcomes.assign(
        accuracy_change=outcomes["correct"].astype(float) - baseline["correct"].astype(float),
        log_probability_change=outcomes["log_probability"] - baseline["log_probability"],
    )


def compute_effects(deltas: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Return each intervention's mean effects per group, with two-sided empirical p-values.

    `deltas` needs the columns of `attach_baseline_deltas` and `attach_intervention_fields`.
    `p` is (1 + controls with at least as large an absolute effect) / (1 + controls). `p` and
    `control_change` refer to the log-probability if it is available, and otherwise to accuracy.
    """
    deltas = deltas[deltas["intervention"].notna() & deltas["accuracy_change"].notna()]
    control_for, keys, rows = deltas["control_for"], [*by, "intervention"], []
    unique_deltas = deltas.drop_duplicates([*_PROMPT_KEY, "intervention"])
    controls_by_target = dict(list(unique_deltas.groupby(control_for)))
    for key, group in deltas[control_for.isna()].groupby(keys, sort=False, dropna=False):
        group = group.drop_duplicates(_PROMPT_KEY)
        control_rows = controls_by_target.get(key[-1], deltas[:0])
        runs = control_rows.merge(group[_PROMPT_KEY], on=_PROMPT_KEY).groupby("intervention")
        # Only controls that ran on all of the group's prompts are comparable.
        controls = runs[_EFFECT_COLUMNS].mean()[runs.size() == len(group)]
        means = group[_EFFECT_COLUMNS].mean()
        extreme_count = (controls.abs() >= means.abs() * (1 - 1e-9)).sum()  # tolerates rounding
        p = ((1 + extreme_count) / (1 + len(controls))).where(means.notna() & (len(controls) > 0))
        metric = "accuracy_change" if pd.isna(means["kl"]) else "log_probability_change"
        p_values = p[metric], p["accuracy_change"], p["kl"]
        rows.append([*key, *means, len(controls), *p_values, controls[metric].mean()])
    columns = [*keys, *_EFFECT_COLUMNS, "controls", "p", "p_accuracy", "p_kl", "control_change"]
    return pd.DataFrame(rows, columns=columns)
