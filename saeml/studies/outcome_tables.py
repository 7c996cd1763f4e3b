"""Report accuracy (Cho and Hockenmaier's Tables 1 and 2) and intervention effects from outcomes."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from saeml.data.settings import DATA_DIRECTORY
from saeml.experiments.outcomes import attach_baseline_deltas, compute_accuracy, compute_effects
from saeml.experiments.variants import attach_intervention_fields
from saeml.studies.outcome_reader import (
    LIKELIHOOD_SUFFIX,
    check_single_benchmark,
    format_control_condition,
    select_mixed_benchmarks,
)
from saeml.studies.reporting.report import Report, strip_model_namespace
from saeml.studies.reporting.tables import FormattedCell, format_fixed, format_interval
from saeml_query.engine.statistics import (
    UNBOUNDED,
    adjust_benjamini_hochberg,
    bootstrap_interval,
    run_mcnemar_test,
)
from saeml_schema.errors import SaedbError, format_count, format_list, option

_SIGNIFICANCE_LEVEL = 0.05
_MIN_REPORTED_UNPARSED_RATE = 0.1
# (column, description, bounds) of the effect under generation and under likelihood scoring.
_ACCURACY_EFFECT = "accuracy_change", "accuracy", (-1.0, 1.0)
_LOG_PROBABILITY_EFFECT = "log_probability_change", "correct-option log-probability", UNBOUNDED
_CONDITION_KEY = ["run", "language", "condition"]
_COMPARISON_KEY = ["model", "language", "condition", "against"]
_RUN_AS_MODEL = {"run": "model"}
_CONDITION_SUFFIX = r"(?: \(.*\))?(?: #\d+)*$"
_PAPER_TABLES = {
    "table1": (
        "Table 1. English headings (EHP) and amplified TF features (ATF).",
        ("ZS", "EHP", "ZS+ATF", "ZS+control", "EHP+ATF", "EHP+control"),
    ),
    "table2": (
        "Table 2. English headings against an English instruction (ETI).",
        ("ZS", "EHP", "ETI", "EHP+ETI"),
    ),
}


def add_accuracy_tables(report: Report, outcomes: pd.DataFrame, low_resource: list[str]) -> None:
    if outcomes.empty:
        raise SaedbError(
            "the store has no outcomes. Save them with: saedb eval PROMPTS --store STORE"
        )
    # The controls of ablations and clamps are reported by `add_intervention_effects`.
    outcomes = outcomes[~outcomes["is_feature_edit"] | outcomes["control_for"].isna()]
    if not (mixed := select_mixed_benchmarks(outcomes)).empty:
        table = compute_accuracy(mixed, [*_CONDITION_KEY, "source"]).rename(columns=_RUN_AS_MODEL)
        caption = "Accuracy by prompt file, where the files contain different questions."
        report.add_table("accuracy_by_source", table, caption=caption)
    check_single_benchmark(outcomes)
    others = [name for name in outcomes["language"].unique() if name not in ("en", *low_resource)]
    groups = {"high": others, "low": low_resource} if low_resource else {"mean": others}

    scores = compute_accuracy(outcomes, [*_CONDITION_KEY, "intervention"])
    scores = scores.rename(columns=_RUN_AS_MODEL)
    scores["alpha"] = attach_intervention_fields(scores)["alpha"]
    base_conditions = scores["condition"].str.replace(_CONDITION_SUFFIX, "", regex=True)
    for name, (title, conditions) in _PAPER_TABLES.items():
        order = base_conditions.map({value: index for index, value in enumerate(conditions)})
        if len(selected := scores.assign(order=order).dropna(subset="order")):
            report.add_table(
                name,
                *_build_language_table(selected, conditions, groups),
                caption=f"{title} Below each accuracy are its 95% interval and any strength α. "
                "Means exclude English, and are blank if a language is missing.",
            )
    answers = _pair_answers(outcomes)
    tests = _run_paired_tests(answers)
    report.add_table(
        "paired_tests",
        tests,
        caption="Each condition against its baseline or control, over their common questions. "
        "p is from McNemar's exact test; q controls the false discovery rate across this table.",
    )
    report.add_table(
        "accuracy",
        scores,
        scores.drop(columns="intervention").dropna(axis="columns", how="all"),
        caption="Accuracy in every condition, with 95% Wilson intervals. An output that names no "
        "option counts as incorrect. The CSV also describes each intervention in full.",
    )
    if len(zero_shot_scores := scores[scores["condition"] == "ZS"]):
        _add_zero_shot_findings(report, zero_shot_scores)
    _add_condition_findings(report, tests, answers)
    _add_scoring_comparison(report, outcomes)


def _build_language_table(
    scores: pd.DataFrame, conditions: Sequence[str], groups: dict[str, list[str]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the numeric table and its display form, with published rows for the paper's models."""
    rows, display_rows = [], []
    for model, model_scores in scores.groupby("model", sort=False):
        ordered = model_scores.sort_values("order", kind="stable").set_index("language")
        measured = list(ordered.groupby("condition", sort=False))
        for condition, table in measured + _read_published_scores(str(model), conditions):
            accuracy = table["accuracy"]
            values = accuracy.reindex(scores["language"].unique())
            means = {name: accuracy.reindex(groups[name]).mean(skipna=False) for name in groups}
            rows.append({"model": model, "condition": condition, **values, **means})
            cells = {name: _format_score(row) for name, row in table.iterrows() if name in values}
            display_rows.append(rows[-1] | cells | {"model": strip_model_namespace(str(model))})
    if len(chance := scores.groupby("language", sort=False)["chance"].mean().dropna()):
        display_rows.append({"condition": "chance", **chance.map(format_fixed).map(FormattedCell)})
    display = pd.DataFrame(display_rows)
    display["model"] = display["model"].where(display["model"] != display["model"].shift())
    return pd.DataFrame(rows), display


def _format_score(row: pd.Series) -> FormattedCell:
    lines = [format_fixed(row["accuracy"])]
    if "ci_low" in row:
        lines.append(f"{row['ci_low']:.2f}–{row['ci_high']:.2f}")
        if pd.notna(row["alpha"]):
            lines.append(f"α {row['alpha']:g}")
    return FormattedCell("\n".join(lines))


def _read_published_scores(model: str, conditions: Sequence[str]) -> list[tuple[str, pd.DataFrame]]:
    published = pd.read_csv(DATA_DIRECTORY / "cho.csv", comment="#", index_col=[0, 1, 2]) / 100
    model_name = re.sub(r"^meta-| \(.*", "", strip_model_namespace(model).lower())
    return [
        (f"{condition}, published on {benchmark}", row.dropna().to_frame("accuracy"))
        for (name, benchmark, condition), row in published.iterrows()
        if name == model_name and condition in conditions
    ]


def _pair_answers(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return the `change` in correctness on each question of a condition and its reference."""
    tables = []
    for (run, language), rows in outcomes.groupby(["run", "language"], sort=False):
        # A question that is repeated with permuted options counts as two questions.
        rows = rows.assign(repeat=rows.groupby(["condition", "question_hash"]).cumcount())
        correct = rows.pivot_table("correct", ["question_hash", "repeat"], "condition", "first")
        ids = rows.groupby("question_hash")["id"].first()  # translations share an ID
        for condition in rows["condition"].unique():
            for reference in _list_references(condition, rows):
                paired = correct[[condition, reference]].dropna().astype(int)
                hashes = paired.index.get_level_values("question_hash").to_series()
                key = run, language, condition, reference
                table = dict(zip(_COMPARISON_KEY, key, strict=True))
                table["question"] = hashes.map(ids).fillna(hashes).to_numpy()
                table["change"] = (paired[condition] - paired[reference]).to_numpy()
                tables.append(pd.DataFrame(table))
    columns = [*_COMPARISON_KEY, "question", "change"]
    return pd.concat(tables) if tables else pd.DataFrame(columns=columns)


def _list_references(condition: str, outcomes: pd.DataFrame) -> list[str]:
    """Return ZS for a prompt condition, or an intervention's baseline and its controls."""
    names = outcomes["condition"]
    rows = outcomes[names == condition]
    if rows["intervention"].isna().all():
        baselines = [f"ZS{rows['design'].iloc[0]}", "ZS"]
        return [name for name in baselines if name in names.unique() and name != condition][:1]
    is_baseline = outcomes["intervention"].isna() & outcomes["text_md5"].isin(rows["text_md5"])
    controls = names[outcomes["control_for"].isin(rows["intervention"])].unique()
    pattern = re.compile(re.escape(format_control_condition(condition)) + r"( #\d+)?")
    return [*names[is_baseline].mode()[:1], *filter(pattern.fullmatch, controls)]


def _run_paired_tests(answers: pd.DataFrame) -> pd.DataFrame:
    """Run McNemar's test per language, because translations of a question are not independent."""
    answers = answers.assign(gained=answers["change"] > 0, lost=answers["change"] < 0)
    table = answers.groupby(_COMPARISON_KEY, sort=False).agg(
        questions=("change", "size"),
        gained=("gained", "sum"),
        lost=("lost", "sum"),
        change=("change", "mean"),
    )
    table["p"] = run_mcnemar_test(*table[["gained", "lost"]].to_numpy(np.int64).T)
    table["q"] = adjust_benjamini_hochberg(table["p"].to_numpy())
    return table.reset_index()


def _add_zero_shot_findings(report: Report, scores: pd.DataFrame) -> None:
    def format_accuracy(row: pd.Series) -> str:
        model = f" with {strip_model_namespace(row['model'])}" if has_several_models else ""
        interval = format_interval(row["ci_low"], row["ci_high"])
        return f"{format_fixed(row['accuracy'])} in {row['language']}{model} ({interval})"

    has_several_models = scores["model"].nunique() > 1
    worst, best = scores.loc[scores["accuracy"].idxmin()], scores.loc[scores["accuracy"].idxmax()]
    summary = f"ranges from {format_accuracy(worst)} to {format_accuracy(best)}"
    if worst.name == best.name:
        summary = f"is {format_accuracy(best)}"
    verdict = "No accuracy is clearly above chance."
    if above_count := (scores["ci_low"] > scores["chance"]).sum():
        verdict = f"It is clearly above chance in {above_count} of {len(scores)} cases."
    chance = scores["chance"].mean()  # NULL in outcomes from the first release
    suffix = "." if pd.isna(chance) else f", where chance is {format_fixed(chance)}. {verdict}"
    report.add_finding(f"Zero-shot accuracy {summary}{suffix}")
    unparsed_rates = scores["no_option"] / scores["questions"]
    max_rates = unparsed_rates.groupby(scores["language"], sort=False).max()
    if len(high_rates := max_rates[max_rates >= _MIN_REPORTED_UNPARSED_RATE]):
        rates = (f"{rate:.0%} in {name}" for name, rate in high_rates.items())
        report.add_caveat(
            f"Many outputs name no option: {format_list(rates)}. In these languages, accuracy and "
            "its gains partly measure whether the model answers at all. Likelihood scoring "
            "separates answering from answering correctly."
        )


def _add_condition_findings(report: Report, tests: pd.DataFrame, answers: pd.DataFrame) -> None:
    paper_conditions = {name for _, names in _PAPER_TABLES.values() for name in names}
    # The scoring methods measure different things, so their changes are not averaged together.
    tests, answers = (
        table.assign(is_likelihood=table["model"].astype("string").str.endswith(LIKELIHOOD_SUFFIX))
        for table in (tests, answers)
    )
    keys = ["condition", "against", "is_likelihood"]
    for (condition, reference, is_likelihood), group in tests.groupby(keys, sort=False):
        if condition not in paper_conditions or "control" in condition:
            continue
        paired = answers.groupby(keys).get_group((condition, reference, is_likelihood))
        changes = paired["change"].to_numpy(float)
        name = f"{condition}{LIKELIHOOD_SUFFIX}" if is_likelihood else condition
        if not changes.any():  # the bootstrap interval would have zero width
            text = f"{name} gains and loses none of {len(changes):,} answers against {reference}."
            report.add_finding(text)
            continue
        significant = group.loc[group["q"] < _SIGNIFICANCE_LEVEL, "change"]
        gain_count, loss_count = (significant > 0).sum(), (significant < 0).sum()
        tests_text = format_count(len(group), "test")
        verdict = f"No change is significant in {tests_text}"
        if len(significant):
            verdict = f"The gain is significant in {gain_count} of {tests_text}"
            verdict += f", and a loss in {loss_count}" if loss_count else ""
        clusters = pd.factorize(paired["question"])[0]
        interval = bootstrap_interval(changes, clusters=clusters, bounds=(-1, 1))
        report.add_finding(
            f"{name} changes accuracy against {reference} by {format_fixed(changes.mean())} "
            f"({format_interval(*interval)}). {verdict} (McNemar, q < {_SIGNIFICANCE_LEVEL})."
        )


def _add_scoring_comparison(report: Report, outcomes: pd.DataFrame) -> None:
    baseline, keys = outcomes[outcomes["intervention"].isna()], ["model", "chat", "text_md5"]
    likelihood = baseline[baseline["scoring"] == "likelihood"].drop_duplicates(keys)
    paired = baseline[baseline["scoring"] == "generate"].merge(
        likelihood[[*keys, "prediction", "correct"]], on=keys, suffixes=("", "_by_likelihood")
    )
    if paired.empty:
        return
    paired["differs"] = paired["prediction"].fillna("") != paired["prediction_by_likelihood"]
    table = paired.groupby(_CONDITION_KEY, sort=False).agg(
        questions=("correct", "size"),
        generate=("correct", "mean"),
        likelihood=("correct_by_likelihood", "mean"),
        disagree=("differs", "sum"),
    )
    caption = "Accuracy by scoring method, and the number of prompts whose predictions differ."
    report.add_table("scorings", table.reset_index().rename(columns=_RUN_AS_MODEL), caption=caption)
    if paired["differs"].any():
        report.add_caveat(
            f"The scoring methods disagree on {paired['differs'].mean():.0%} of the prompts scored "
            f"by both: accuracy is {format_fixed(paired['correct'].mean())} by generation, "
            f"and {format_fixed(paired['correct_by_likelihood'].mean())} by likelihood."
        )


def add_intervention_effects(report: Report, outcomes: pd.DataFrame) -> None:
    check_single_benchmark(outcomes[outcomes["is_feature_edit"]])
    deltas = attach_baseline_deltas(outcomes)
    table = compute_effects(deltas[deltas["is_feature_edit"]], _CONDITION_KEY)
    groups, intervals = deltas.groupby(_CONDITION_KEY), []
    for row in table.itertuples():
        group = groups.get_group((row.run, row.language, row.condition))
        column, _, bounds = _ACCURACY_EFFECT if pd.isna(row.kl) else _LOG_PROBABILITY_EFFECT
        values, clusters = group[column].to_numpy(float), pd.factorize(group["question_hash"])[0]
        intervals.append(bootstrap_interval(values, clusters=clusters, bounds=bounds))
    table[["ci_low", "ci_high"]] = intervals
    p_values = table["p"].dropna()
    table["q"] = pd.Series(adjust_benjamini_hochberg(p_values.to_numpy()), p_values.index)
    table = table.rename(columns=_RUN_AS_MODEL)
    report.add_table(
        "interventions",
        table,
        # The LaTeX table would otherwise merge ci_low and ci_high into the preceding column.
        table.drop(columns="intervention").rename(columns={"ci_low": "from", "ci_high": "to"}),
        caption="Mean changes from the unmodified model. p is (1 + controls with at least as large "
        "an absolute change) / (1 + controls). p, q, the controls' mean change and the 95% "
        "interval (from, to) refer to the correct option's log-probability, or to accuracy if "
        "answers were generated.",
    )
    # p is at least 1 / (1 + controls), so too few controls guarantee a null result.
    control_counts = table.loc[p_values.index, "controls"]
    required_count = round(len(p_values) / _SIGNIFICANCE_LEVEL)
    if len(p_values) and (min_count := int(control_counts.min())) < required_count:
        report.add_caveat(
            f"With {format_count(min_count, 'control')} and {format_count(len(p_values), 'test')}, "
            f"an effect in just one group cannot reach q < {_SIGNIFICANCE_LEVEL}, however large it "
            f"is. That takes {option('controls', required_count)}."
        )
    conditions = table["condition"].str.replace(r" \([^()]*\)", "", regex=True)
    for (model, condition), effects in table.groupby(["model", conditions], sort=False):
        report.add_finding(_describe_effect(strip_model_namespace(str(model)), condition, effects))


def _describe_effect(model: str, condition: str, effects: pd.DataFrame) -> str:
    column, metric, _ = _ACCURACY_EFFECT if effects["kl"].isna().any() else _LOG_PROBABILITY_EFFECT
    row = effects.loc[effects[column].abs().idxmax()]
    # If no answer changed, the bootstrap interval has zero width and would imply false certainty.
    low, high = row["ci_low"], row["ci_high"]
    interval = f"; {format_interval(low, high)}" if low < high else ""
    effect_size = f"{format_fixed(row[column])} ({row['language']}{interval})"
    qualifier = "in the group with the largest effect, " if len(effects) > 1 else ""
    text = f"In {model}, {qualifier}{condition} changes {metric} by {effect_size}"
    if not row["controls"]:
        return f"{text}. Without controls, this is not evidence about these features."
    verdict = "That is no evidence that these features matter more than others like them"
    if significant_count := int((effects["q"] < _SIGNIFICANCE_LEVEL).sum()):
        verdict = f"The effect exceeds its controls in {significant_count} of {len(effects)} groups"
    min_p, min_q = format_fixed(effects["p"].min()), format_fixed(effects["q"].min())
    return (
        f"{text}, against {format_fixed(row['control_change'])} for its {row['controls']} "
        f"controls. {verdict} (smallest p {min_p}, smallest q {min_q})."
    )
