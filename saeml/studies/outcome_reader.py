"""Read saved outcomes with unambiguous condition names, and detect pooled benchmarks.

A `run` is a model with a chat-template setting and a scoring method. Within a run and language, a
`condition` is one prompt design under one intervention. A suffix disambiguates shared stored names.

Outcomes record their prompt file, but not its benchmark. Files that share a question count as one
question set, as a language's ZS and EHP prompts do. Disjoint files may be two benchmarks or two
splits of one, so pooling them requires the user's explicit filter.
"""

import pandas as pd

from saeml.api.queries import StoreReader
from saeml.experiments.multiple_choice.templates import BUNDLED_TEMPLATE, STANDARD_WORDING
from saeml.experiments.sentence_filters import wrap_condition
from saeml.experiments.variants import attach_intervention_fields, format_control
from saeml.studies.reporting.report import UNKNOWN_LANGUAGE
from saeml_schema.errors import SaedbError, format_list, option, warn

LIKELIHOOD_SUFFIX = " (likelihood)"  # appended to the name of a likelihood-scored run
_DEFAULT_DESIGN = {
    "wording": STANDARD_WORDING,
    "instruction_position": "before",
    "template": BUNDLED_TEMPLATE,
}


def read_outcomes(store: StoreReader, where: str | None, predicate: str | None) -> pd.DataFrame:
    """Return the outcomes that satisfy `predicate`, for the questions that `where` selects.

    This adds the columns `run`, `design` (the condition's suffix), `is_filtered` (whether there is
    a `predicate`), and those of `attach_intervention_fields`.
    """
    # A question is selected if any of its prompts is, since not every condition is ingested.
    question_filter = f"""question_hash IN (SELECT question_hash FROM outcomes
        WHERE sentence IN (SELECT sentence FROM sentences WHERE {wrap_condition(where)}))"""
    outcomes = store.sql(f"""
        SELECT *, model
            || if(chat AND count(DISTINCT chat) OVER (PARTITION BY model) > 1, ' (chat)', '')
            || if(scoring = 'likelihood', '{LIKELIHOOD_SUFFIX}', '') AS run,
            {bool(predicate)} AS is_filtered
        FROM outcomes WHERE {question_filter if where else "true"} AND {wrap_condition(predicate)}
        ORDER BY model, chat, scoring, language <> 'en', language, condition, source, line""").df()
    if outcomes.empty and predicate:
        raise SaedbError(f"No saved outcome meets {option('outcomes', predicate)}.")
    if outcomes.empty:
        return outcomes
    outcomes = outcomes.fillna(UNKNOWN_LANGUAGE | _DEFAULT_DESIGN)
    # The first release recorded steering only in the condition name.
    legacy_names = {"ATF": "ATF", "control": format_control("features", "ATF")}
    legacy_interventions = outcomes["condition"].str.rpartition("+")[2].map(legacy_names)
    outcomes["intervention"] = outcomes["intervention"].astype(object).fillna(legacy_interventions)
    outcomes = attach_intervention_fields(outcomes)
    outcomes["design"] = _build_design_suffixes(outcomes)
    outcomes["condition"] = _build_condition_names(outcomes)
    return outcomes


def _build_design_suffixes(outcomes: pd.DataFrame) -> pd.Series:
    """Return suffixes such as " (polite, after)". A default or constant value is omitted."""
    suffixes, runs = pd.Series("", outcomes.index), outcomes.groupby(["run", "language"])
    for column, default in _DEFAULT_DESIGN.items():
        needs_suffix = (runs[column].transform("nunique") > 1) & (outcomes[column] != default)
        suffixes += (", " + outcomes[column]).where(needs_suffix, "")
    # External prompts have no template. If two files word a question differently, add the source.
    keys = [outcomes["run"], outcomes["language"], outcomes["condition"], suffixes]
    questions = outcomes.groupby([*keys, outcomes["question_hash"]])
    is_reworded = (questions[["source", "text_md5"]].transform("nunique") > 1).all(axis="columns")
    is_later_file = outcomes["source"] != outcomes.groupby(keys)["source"].transform("first")
    needs_suffix = is_reworded.groupby(keys).transform("any") & is_later_file
    suffixes += (", " + outcomes["source"]).where(needs_suffix, "")
    return (" (" + suffixes.str[2:] + ")").where(suffixes != "", "")


def _build_condition_names(outcomes: pd.DataFrame) -> pd.Series:
    """Number the interventions that share a name, and name each control after its intervention."""
    names, is_control = outcomes["condition"] + outcomes["design"], outcomes["control_for"].notna()

    def append_numbers(names: pd.Series, mask: pd.Series) -> pd.Series:
        keys = [outcomes["run"][mask], outcomes["language"][mask], names[mask]]
        groups = outcomes["intervention"][mask].fillna("").groupby(keys)
        numbers = groups.transform(lambda group: pd.factorize(group, sort=True)[0] + 1)
        suffixes = (" #" + numbers.astype(str)).where(groups.transform("nunique") > 1, "")
        return names + suffixes.reindex(names.index, fill_value="")

    names = append_numbers(names, ~is_control)
    if not is_control.any():
        return names
    keys = ["run", "text_md5", "control_for"]
    targets = outcomes[keys].assign(control_for=outcomes["intervention"], name=names)[~is_control]
    targets = targets.dropna().drop_duplicates(keys)
    target_names = outcomes.astype({"control_for": object}).merge(targets, "left", keys)["name"]
    control_names = target_names.fillna("").map(format_control_condition)
    return append_numbers(names.where(target_names.isna(), control_names), is_control)


def format_control_condition(condition: str) -> str:
    return condition.replace("+ATF", "+control") if "+ATF" in condition else f"{condition}+control"


def check_single_benchmark(outcomes: pd.DataFrame) -> None:
    """Raise if a language's outcomes mix question sets, or warn if the user's filter does."""
    if (mixed := select_mixed_benchmarks(outcomes)).empty:
        return
    languages, sources = (format_list(mixed[column].unique()) for column in ("language", "source"))
    problem = f"outcomes in {languages} are of different sets of questions, from {sources}"
    if not mixed["is_filtered"].all():
        raise SaedbError(
            f"the {problem}. Select one benchmark with {option('outcomes')} and a SQL condition "
            "on source or id, such as source LIKE 'arc%'. To pool all outcomes, pass "
            f"{option('outcomes', 'true')}."
        )
    warn(f"The chosen {problem}. They are pooled.")


def select_mixed_benchmarks(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return the outcomes of each run and language that has several question sets."""
    outcomes = outcomes[outcomes["control_for"].isna()].fillna({"source": "unknown"})
    keys = [outcomes["run"], outcomes["language"]]
    # Question sets are the connected components of the file-question graph, by label propagation.
    files = outcomes.groupby([*keys, "source"], dropna=False).ngroup()
    questions = outcomes.groupby([*keys, "question_hash"], dropna=False).ngroup()
    labels, previous = files, None
    while not labels.equals(previous):
        previous = labels
        labels = labels.groupby(questions).transform("min").groupby(files).transform("min")
    # All Python lists share one source name, and a file may be rewritten between two runs.
    lines = outcomes.groupby([*keys, "condition", "source", "line"])["question_hash"]
    is_mixed = (labels.groupby(keys).transform("nunique") > 1) | (lines.transform("nunique") > 1)
    return outcomes[is_mixed.groupby(keys).transform("any")]
